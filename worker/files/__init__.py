"""Files of tickets, as people save them: JSON Lines, a JSON array, CSV, TSV and xlsx."""

import codecs
import contextlib
import io
import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import BinaryIO, cast

from worker.errors import StopError, UsageError
from worker.files import delimited, jsontext
from worker.files.columns import MAX_ROWS_ABOVE_HEADER, Columns
from worker.files.record import FileError, FileRecord
from worker.settings.messages import MessageSettings

__all__ = ["FileRecord", "read_records"]

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_ZIP = b"PK\x03\x04"
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "it is an old .xls or has a password. Save it as plain xlsx or as CSV",
    b"\x1f\x8b": "it is compressed. Pipe it through `gunzip -c`, and read `-`",
    b"PAR1": "it is Parquet. Export it as JSON Lines or CSV",
    b"%PDF": "it is a PDF. Export the tickets as JSON Lines, CSV or xlsx",
}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_records(
    path: str, settings: MessageSettings, extra_fields: Sequence[str] = ()
) -> Iterator[FileRecord]:
    """Each record as soon as it is read. `-` is standard input.

    A row becomes a JSON object. A column that differs only in case or spacing from a field in
    `settings` or `extra_fields` takes that field's name. A bad line of JSON Lines is passed on,
    for the decoder to refuse. Raises StopError when the rest of the file cannot be read.
    """
    name = "standard input" if path == "-" else path
    columns = Columns(settings, extra_fields)
    with _opened(path) as stream:
        try:
            yield from _read(stream, Path(path).suffix.lower(), columns, settings.max_value_bytes)
        except FileError as error:
            raise StopError(f"Cannot read {name}: {error}.") from None
        except UnicodeError:
            raise StopError(
                f"Cannot read {name}: its UTF-16 is broken. Save it as UTF-8."
            ) from None
        except OSError as error:
            raise StopError(f"Cannot read {name}: {error.strerror or error}.") from None


def _opened(path: str) -> contextlib.AbstractContextManager[BinaryIO]:
    if path == "-":
        # Not its buffer: Python aborts at exit if a thread is still waiting inside that.
        raw = getattr(sys.stdin.buffer, "raw", None)
        return contextlib.nullcontext(
            open(raw.fileno(), "rb", closefd=False) if raw else sys.stdin.buffer
        )
    try:
        return Path(path).open("rb")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def _read(stream: BinaryIO, suffix: str, columns: Columns, max_bytes: int) -> Iterator[FileRecord]:
    start = stream.read(4)
    for signature, problem in _UNREADABLE.items():
        if start.startswith(signature):
            raise FileError(problem)
    whole = io.BufferedReader(_Rejoined(start, stream), 1 << 16)
    if start == _ZIP:
        from worker.files import workbook  # openpyxl is slow to import

        return workbook.records(whole, columns)
    # Bytes that are not UTF-8 survive as surrogates, for each format to treat in its own way.
    text = io.TextIOWrapper(whole, _encoding(start), "surrogateescape", newline="")
    # Room for an exported dead letter, whose escapes take up to six characters a byte.
    max_chars = 6 * max_bytes + (1 << 20)
    is_table, lines = _is_table(iter(lambda: text.readline(max_chars), ""), suffix, columns)
    if is_table:
        return delimited.records(lines, columns, max_chars)
    return jsontext.records(lines, max_chars, expect_lines=suffix in _JSON_LINES_SUFFIXES)


def _encoding(start: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    zeros = [byte == 0 for byte in start]
    if zeros == [False, True, False, True]:
        return "utf-16-le"
    return "utf-16-be" if zeros == [True, False, True, False] else "utf-8-sig"


def _is_table(lines: Iterator[str], suffix: str, columns: Columns) -> tuple[bool, Iterator[str]]:
    """Judged by the first lines, then by the name. Also gives all the lines back."""
    seen: list[str] = []
    for line in lines:
        seen.append(line)
        opening = line.lstrip()[:2]
        # Below the first line of a table, JSON is what someone pasted into a cell.
        may_be_json = suffix not in _TABLE_SUFFIXES or not "".join(seen[:-1]).strip()
        if may_be_json and (opening.startswith("{") or opening == "[{"):
            return False, chain(seen, lines)
        if opening.startswith("[") and suffix not in _TABLE_SUFFIXES:
            return False, chain(seen, lines)
        if delimited.header_in(line, columns):
            return True, chain(seen, lines)
        if len(seen) > MAX_ROWS_ABOVE_HEADER:
            break
    named_json = suffix in (".json", *_JSON_LINES_SUFFIXES)
    has_cells = any(mark in line for line in seen for mark in delimited.DELIMITERS)
    return suffix in _TABLE_SUFFIXES or (has_cells and not named_json), chain(seen, lines)


class _Rejoined(io.RawIOBase):
    """A stream with the bytes that were already taken from it, since a pipe cannot seek."""

    def __init__(self, start: bytes, rest: BinaryIO) -> None:
        self._start = start
        self._rest = cast(io.BufferedReader, rest)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data, self._start = self._start or self._rest.read1(len(buffer)), b""
        buffer[: len(data)] = data
        return len(data)
