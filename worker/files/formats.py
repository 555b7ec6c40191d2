"""A file or a pipe: which format it has, by its content, and the reader for it."""

import codecs
import contextlib
import io
import os
import re
import select
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from worker.config.settings import MessageSettings
from worker.core.records import Record
from worker.errors import RefusalError, StopError, UsageError
from worker.files import delimited, jsontext, mail
from worker.files.tables import MAX_ROWS_ABOVE_HEADER, Columns, FileError, Table, Wanted
from worker.messages import jsonvalue
from worker.text.email.mime import detect_encoding

if TYPE_CHECKING:
    from worker.files.xlsx import Workbook

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_ZIP = b"PK\x03\x04"
_EXPORT = "Export the tickets as CSV, xlsx or JSON Lines"
_BINARY_FORMATS = {
    b"\xd0\xcf\x11\xe0": (
        "it is an old .xls, an Outlook .msg, or has a password. Save it as plain xlsx, CSV or .eml"
    ),
    b"\x1f\x8b": "it is compressed. Pipe it through `gunzip -c`, and read `-`",
    b"\x28\xb5\x2f\xfd": "it is compressed. Pipe it through `zstd -dc`, and read `-`",
    b"\xfd7zXZ": "it is compressed. Pipe it through `xz -dc`, and read `-`",
    b"PAR1": f"it is Parquet. {_EXPORT}",
    b"Obj\x01": f"it is Avro. {_EXPORT}",
    b"SQLite format": f"it is an SQLite database. {_EXPORT}",
    b"%PDF": f"it is a PDF. {_EXPORT}",
}
_TEXT_FORMATS = {
    r"(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body|meta|table|style|div)\b|mime-version:"
    r"|<[^?](?s:.{0,5000}?)<(html|table)\b": (
        "it is HTML, whatever its name says. Export CSV, or open it in a spreadsheet and save "
        "it as xlsx"
    ),
    r"<(\?xml|!--|[\w:]+( [^>]*)?>\s*<)": f"it is XML. {_EXPORT}",
    r"\{\\rtf": f"it is RTF. {_EXPORT}",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\ufffd]")
_OPENING_BYTES = 1 << 18
_START_BYTES = 1 << 20
_PIPE_START_BYTES = 16 << 20
_PIPE_PATIENCE_S = 0.5
_SAMPLE_BYTES = 100_000


class OpenFile:
    """It has a `table`, or else `records` of JSON, which mail is turned into. Raises StopError."""

    def __init__(self, path: str, wanted: Wanted, settings: MessageSettings) -> None:
        """`-` is standard input."""
        self.name = "standard input" if path == "-" else path
        self.settings, self._wanted = settings, wanted
        self.encoding = "utf-8"
        self.is_slow = False  # a pipe that may be fed by hand, so nothing may read ahead
        self._is_json = self._is_mail = False
        self._suffix = Path(path).suffix.lower()
        # Room for an exported dead letter, whose escapes take up to six characters a byte.
        self._max_chars = 6 * settings.max_value_bytes + (1 << 20)
        self._cleanup = contextlib.ExitStack()
        self._book: Workbook | None = None
        with self.closing_on_error():
            self._file = sys.stdin.buffer if path == "-" else self._open(path)
            start = self._start()
            self._can_reread = self._file.seekable()
            self._size = self._file.seek(0, os.SEEK_END) if self._can_reread else 0
            self._find_format(start)
            self.table = self._read_table()

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """Also turns what went wrong into a StopError that names the file."""
        try:
            with contextlib.ExitStack() as on_error:
                on_error.push(self._cleanup)
                yield
                on_error.pop_all()
        except FileError as error:
            kind = UsageError if error.is_wrong_call else StopError
            raise kind(f"Cannot read {self.name}: {error}.") from None
        except UnicodeError:
            raise StopError(
                f"Cannot read {self.name}: its {self.encoding.upper()} is broken. Save it as "
                "UTF-8, or name its encoding with --encoding."
            ) from None
        except OSError as error:
            raise StopError(f"Cannot read {self.name}: {error.strerror or error}.") from None

    def _read_table(self) -> Table | None:
        """From the start. None if it is empty, or JSON."""
        if self._book:
            return self._book.table(self._wanted, self.settings.sheet)
        if self._is_json or self._is_mail:
            return None
        lines = self._lines(self.encoding)
        return delimited.table(lines, self._wanted, self._max_chars, is_slow=self.is_slow)

    def _records(self) -> Iterator[Record]:
        """From the start. There are none in a table."""
        if self._is_mail:
            return mail.records(self._lines("latin-1"))
        if not self._is_json:
            return iter(())
        expect_lines = self._suffix in _JSON_LINES_SUFFIXES
        lines = self._lines(self.encoding)
        return jsontext.records(lines, self._max_chars, expect_lines=expect_lines)

    def _share_read(self) -> float | None:
        if self._book:
            return self._book.share_read
        with contextlib.suppress(ValueError):  # another thread may close it, at its end
            return self._file.tell() / self._size if self._size else None
        return 1

    def _open(self, path: str) -> BinaryIO:
        try:
            return self._cleanup.enter_context(Path(path).open("rb"))
        except OSError as error:
            is_prose = " " in path and "/" not in path
            hint = """ For one ticket, pipe {"text": "..."} to `-`.""" if is_prose else ""
            raise UsageError(f"Cannot read {path}: {error.strerror}.{hint}") from None

    def _start(self) -> bytes:
        """The first bytes, which can be read again. Of a pipe, those that come soon."""
        file = self._file
        if file.seekable() and not file.tell():
            return file.read(_START_BYTES)
        start = bytearray(block := os.read(file.fileno(), _START_BYTES))
        deadline_s = time.monotonic() + _PIPE_PATIENCE_S
        while block and len(start) < _PIPE_START_BYTES:
            if not select.select([file], [], [], max(0, deadline_s - time.monotonic()))[0]:
                self.is_slow = True
                break
            start += (block := os.read(file.fileno(), _START_BYTES))
        taken = io.BytesIO(start)
        self._file = io.BufferedReader(_Rejoined(taken, file), 1 << 16) if block else taken
        return taken.getvalue()

    def _stream(self) -> BinaryIO:
        """From the start, which a pipe allows only once."""
        if self._can_reread:
            self._file.seek(0)
        return self._file

    def _lines(self, encoding: str) -> Iterator[str]:
        """Bytes that don't fit the encoding survive as surrogates, for each format to judge."""
        text = _Borrowed(self._stream(), encoding, "surrogateescape", newline="")
        return iter(partial(text.readline, self._max_chars), "")

    def _find_format(self, start: bytes) -> None:
        for signature, problem in _BINARY_FORMATS.items():
            if start.startswith(signature):
                raise FileError(problem)
        if start.startswith(_ZIP):
            from worker.files.xlsx import Workbook  # openpyxl is slow to import

            self._book = Workbook(self._stream(), self._cleanup)
        elif self.settings.sheet:
            raise UsageError(f"--sheet needs a workbook, and {self.name} is not one.")
        elif self._suffix in mail.SUFFIXES or mail.is_mail(start[:_OPENING_BYTES]):
            self._is_mail = True
        else:
            self._find_text_format(start)

    def _find_text_format(self, start: bytes) -> None:
        named = self.settings.encoding
        self.encoding = codecs.lookup(named or detect_encoding(self._sample(start))).name
        opening = start[:_OPENING_BYTES].decode(self.encoding, "replace").lstrip("\ufeff \t\r\n")
        for pattern, problem in _TEXT_FORMATS.items():
            if re.match(pattern, opening, re.IGNORECASE):
                raise FileError(problem)
        self._is_json = self._opens_as_json(opening)
        if self._is_json and not (named or self.encoding.startswith("utf")):
            self.encoding = "utf-8"  # JSON is Unicode, so another line is refused alone
        if not (self._is_json or named) and len(_CONTROL.findall(opening[:1000])) > 20:
            raise FileError(f"it is not text. {_EXPORT}")

    def _sample(self, start: bytes) -> bytes:
        """The lines that show the encoding. Among many plain ones they would be outvoted."""
        if b"\0" in start[:200]:  # UTF-16, whose lines cannot be told by their bytes
            return start
        stream = self._stream() if self._can_reread else io.BytesIO(start)
        lines: list[bytes] = []
        while sum(map(len, lines)) < _SAMPLE_BYTES and (block := stream.read(_START_BYTES)):
            block += stream.readline(_START_BYTES)
            lines += filterfalse(bytes.isascii, block.splitlines(keepends=True))
        # One character that was cut in half must not decide for the whole file.
        damaged = [line for line in lines if line.decode(errors="ignore").encode() != line]
        return b"".join(damaged) if 2 * len(damaged) > len(lines) else b""

    def _opens_as_json(self, opening: str) -> bool:
        """Judged by the first lines, then by the name."""
        named_table = self._suffix in _TABLE_SUFFIXES
        for place, line in enumerate(islice(opening.splitlines(), MAX_ROWS_ABOVE_HEADER)):
            line = line.lstrip()
            if re.match(r"\{|\[\s*(\{|\]|$)", line) and not (named_table and place):
                return True  # below the first line of a table, it was pasted into a cell
            if delimited.is_header(line, self._wanted):
                return False
        is_array = opening.startswith("[") and self._suffix == ".json"
        return is_array or self._suffix in _JSON_LINES_SUFFIXES


class RowFile(OpenFile):
    """A file whose rows are not tickets: classes, corrections or counts."""

    def __init__(
        self, path: str, settings: MessageSettings, needed: str, flag: str, others: Sequence[str]
    ) -> None:
        """A table's header has the field `needed`, which `flag` sets, and may have `others`."""
        super().__init__(path, Wanted([needed], flag, others), settings)
        self.columns = self.table and Columns(self.table, [needed, *others])

    def rows(self, *, with_fractions: bool = False) -> Iterator[Record]:
        """A table's row becomes a JSON object, whose values are text unless `with_fractions`."""
        with self.closing_on_error(), self._cleanup:
            yield from self._records()
            if (table := self.table) and self.columns:
                rows = (row for row in table.rows if row.cells != table.header.cells)
                as_record = partial(self.columns.record, with_fractions=with_fractions)
                yield from filter(None, map(as_record, rows))

    def values(self, *, with_fractions: bool = False) -> Iterator[tuple[int, Any]]:
        """Each row's number and its JSON value."""
        for record in self.rows(with_fractions=with_fractions):
            try:
                yield record.offset, jsonvalue.parse(record.value or b"", self.settings.max_depth)
            except RefusalError as refusal:
                problem = "is not JSON"
                if refusal.reason == "invalid_encoding":
                    problem = "has bytes that don't fit its encoding. Save it as UTF-8"
                raise UsageError(f"Row {record.offset} of {self.name} {problem}.") from None


class _Borrowed(io.TextIOWrapper):
    def close(self) -> None:
        """The file stays open, to be read again."""


class _Rejoined(io.RawIOBase):
    """A pipe, with the bytes that were already taken from it."""

    def __init__(self, start: io.BytesIO, pipe: BinaryIO) -> None:
        self._start = start
        # Not its buffer: Python aborts at exit if a thread is still waiting inside that.
        self._descriptor = pipe.fileno()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        return self._start.readinto(buffer) or os.readv(self._descriptor, [buffer])
