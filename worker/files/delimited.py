"""CSV and TSV."""

import csv
import logging
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from worker.files.columns import MAX_ROWS_ABOVE_HEADER, Columns
from worker.files.record import FileError, FileRecord

DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a file of one column, whose commas belong to the text
_MAX_HEADER_LINES = 5

_log = logging.getLogger(__name__)


class Header(NamedTuple):
    cells: list[str]
    delimiter: str


def header_in(text: str, columns: Columns) -> Header | None:
    best = max(_readings(text), key=lambda header: columns.fit(header.cells))
    if not columns.fit(best.cells):
        return None
    return best if len(best.cells) > 1 else Header(best.cells, _NO_DELIMITER)


def records(lines: Iterator[str], columns: Columns, max_chars: int) -> Iterator[FileRecord]:
    # Each row is bounded below, with a better message than the module's.
    csv.field_size_limit(max(csv.field_size_limit(), min(2 * max_chars, (1 << 31) - 1)))
    lines = _in_any_encoding(lines)
    above: list[list[str]] = []
    for line in lines:
        for _ in range(_MAX_HEADER_LINES):
            if line.count('"') % 2 == 0 or not any(f'{d}"' in d + line for d in DELIMITERS):
                break
            line += next(lines, "")
        if header := header_in(line, columns):
            rows = _Rows(lines, header, max_chars).read(first_number=len(above) + 2)
            return columns.records(header.cells, rows)
        above.append(max((reading.cells for reading in _readings(line)), key=len))
        if len(above) > MAX_ROWS_ABOVE_HEADER:
            break
    if any(cell.strip() for cells in above for cell in cells):
        raise columns.no_header(above[:10])
    return iter(())


def _readings(text: str) -> Iterator[Header]:
    for delimiter in DELIMITERS:
        try:
            cells = next(csv.reader([text[:100_000]], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            cells = []
        yield Header(cells, delimiter)


def _in_any_encoding(lines: Iterator[str]) -> Iterator[str]:
    """Lines that are not UTF-8 are Windows-1252, which Excel writes in the West."""
    warned = False
    for line in lines:
        try:
            line.encode()
        except UnicodeEncodeError:
            line = line.encode(errors="surrogateescape").decode("cp1252", errors="replace")
            if not warned:
                _log.warning("The file is not UTF-8, so it is read as Windows-1252")
                warned = True
        yield line.removeprefix("\ufeff").removesuffix("\x1a")


class _Rows:
    """Strictly quoted rows: a lenient reader lets one stray quote swallow the rows after it."""

    def __init__(self, lines: Iterator[str], header: Header, max_chars: int) -> None:
        self._lines = lines
        self._header = header
        self._max_chars = max_chars
        self._row_lines: list[str] = []
        self._row_chars = 0
        self._put_back: deque[str] = deque()

    def read(self, first_number: int) -> Iterator[tuple[int, list[str]]]:
        delimiter = self._header.delimiter
        reader = csv.reader(self, delimiter=delimiter, skipinitialspace=True, strict=True)
        number = first_number
        while True:
            self._row_lines, self._row_chars = [], 0
            try:
                cells = next(reader, None)
            except csv.Error:
                cells = self._without_quoting(number)
            if cells is None:
                return
            yield number, cells
            number += 1

    def __iter__(self) -> "_Rows":
        return self

    def __next__(self) -> str:
        line = self._put_back.popleft() if self._put_back else next(self._lines)
        self._row_lines.append(line)
        self._row_chars += len(line)
        if self._row_chars >= self._max_chars:
            raise csv.Error
        return line

    def _without_quoting(self, number: int) -> list[str]:
        """Many programs write TSV with no quoting, so a cell may simply start with a quote."""
        first, *later = self._row_lines
        if len(first) >= self._max_chars:
            raise FileError(f"row {number} is too long. Cut it, or raise --max-value-bytes")
        delimiter = self._header.delimiter
        cells = first.rstrip("\r\n").split(delimiter)
        if delimiter in ("\t", _NO_DELIMITER) and len(cells) == len(self._header.cells):
            self._put_back.extendleft(reversed(later))
            return cells
        if not later and (cells := self._with_padding(first)):
            return cells
        raise FileError(
            f"row {number} has a quote that is not closed, or text after a closing quote. "
            'Write a quote within a cell as ""'
        )

    def _with_padding(self, line: str) -> list[str]:
        """The cells of a line whose only fault is spaces after closing quotes."""
        delimiter = self._header.delimiter
        try:
            next(csv.reader([line.replace(" ", "")], delimiter=delimiter, strict=True))
        except csv.Error:
            return []
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
