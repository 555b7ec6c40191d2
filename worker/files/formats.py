"""Which format a file has, by its content, and the reader for it."""

import codecs
import contextlib
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from worker.config.settings import MessageSettings
from worker.core.records import Record
from worker.errors import RefusalError, StopError, UsageError
from worker.files import delimited, jsontext, mail
from worker.files.source import Source
from worker.files.tables import MAX_ROWS_ABOVE_HEADER, Columns, FileError, Table, Wanted
from worker.messages import jsonvalue, names
from worker.messages.names import FieldPath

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


class OpenFile:
    """It has a `table`, or else `records` of JSON, which mail is turned into."""

    def __init__(self, path: str, wanted: Wanted, settings: MessageSettings) -> None:
        self.name = "standard input" if path == "-" else path
        self.encoding = "utf-8"
        self.is_json = self.is_mail = False
        self._wanted, self._settings = wanted, settings
        self._suffix = Path(path).suffix.lower()
        # Room for an exported dead letter, whose escapes take up to six characters a byte.
        self._max_chars = 6 * settings.max_value_bytes + (1 << 20)
        self._cleanup = contextlib.ExitStack()
        self._book: Workbook | None = None
        with self.closing_on_error():
            self.source = Source(path, self._cleanup)
            self._find_format(self.source.start[:_OPENING_BYTES])

    def table(self) -> Table | None:
        """From the start. None if it is empty, or JSON."""
        if self._book:
            return self._book.table(self._wanted, self._settings.sheet)
        if self.is_json:
            return None
        lines = self.source.lines(self.encoding, self._max_chars)
        return delimited.table(lines, self._wanted, self._max_chars, is_slow=self.source.is_slow)

    def records(self) -> Iterator[Record]:
        """From the start. There are none in a table."""
        if not self.is_json:
            return iter(())
        if self.is_mail:
            return mail.records(self.source.lines("latin-1", self._max_chars))
        lines = self.source.lines(self.encoding, self._max_chars)
        expect_lines = self._suffix in _JSON_LINES_SUFFIXES
        return jsontext.records(lines, self._max_chars, expect_lines=expect_lines)

    def share_read(self) -> float | None:
        return self._book.share_read if self._book else self.source.share_read()

    def close(self) -> None:
        self._cleanup.close()

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """Also turns what went wrong into a StopError that names the file."""
        try:
            try:
                yield
            except BaseException:
                self.close()
                raise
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

    def _find_format(self, start: bytes) -> None:
        for signature, problem in _BINARY_FORMATS.items():
            if start.startswith(signature):
                raise FileError(problem)
        if start.startswith(_ZIP):
            from worker.files.xlsx import Workbook  # openpyxl is slow to import

            self._book = Workbook(self.source, self._cleanup)
        elif self._settings.sheet:
            raise UsageError(f"--sheet needs a workbook, and {self.name} is not one.")
        elif self._suffix in mail.SUFFIXES or mail.is_mail(start):
            self.is_json = self.is_mail = True
        else:
            self._find_text_format(start)

    def _find_text_format(self, start: bytes) -> None:
        named = self._settings.encoding
        self.encoding = codecs.lookup(named or self.source.encoding()).name
        opening = start.decode(self.encoding, "replace").lstrip("\ufeff \t\r\n")
        for pattern, problem in _TEXT_FORMATS.items():
            if re.match(pattern, opening, re.IGNORECASE):
                raise FileError(problem)
        self.is_json = self._is_json(opening)
        if self.is_json and not (named or self.encoding.startswith("utf")):
            self.encoding = "utf-8"  # JSON is Unicode, so another line is refused alone
        if not (self.is_json or named) and len(_CONTROL.findall(opening[:1000])) > 20:
            raise FileError(f"it is not text. {_EXPORT}")

    def _is_json(self, opening: str) -> bool:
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
    """A file whose rows are not tickets: classes, corrections or counts. Raises StopError."""

    def __init__(
        self, path: str, settings: MessageSettings, needed: str, flag: str, others: Sequence[str]
    ) -> None:
        """A table's header has the field `needed`, which `flag` sets, and may have `others`."""
        choices = [FieldPath(field).choices for field in (needed, *others)]
        kinds = [names.Names(*own) for own in choices[1:]]
        super().__init__(path, Wanted(choices[0], flag, others=kinds), settings)
        with self.closing_on_error():
            self._table = self.table()
        self.columns = self._table and Columns(self._table, list(chain.from_iterable(choices)))

    def rows(self, *, with_fractions: bool = False) -> Iterator[Record]:
        """A table's row becomes a JSON object, whose values are text unless `with_fractions`."""
        with self.closing_on_error():
            yield from self.records()
            if (table := self._table) and (columns := self.columns):
                rows = (row for row in table.rows if row.cells != table.header.cells)
                as_record = partial(columns.record, with_fractions=with_fractions)
                yield from filter(None, map(as_record, rows))
        self.close()

    def values(self, *, with_fractions: bool = False) -> Iterator[tuple[int, Any]]:
        """Each row's number and its JSON value."""
        for record in self.rows(with_fractions=with_fractions):
            try:
                yield record.offset, jsonvalue.parse(record.value or b"", self._settings.max_depth)
            except RefusalError as refusal:
                problem = "is not JSON"
                if refusal.reason == "invalid_encoding":
                    problem = "has bytes that don't fit its encoding. Save it as UTF-8"
                raise UsageError(f"Row {record.offset} of {self.name} {problem}.") from None
