"""CSV and TSV."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice, pairwise
from typing import NamedTuple

from worker.files.tables import (
    MAX_ROWS_ABOVE_HEADER,
    FileError,
    Row,
    Table,
    Wanted,
    is_small_print,
    looks_like_an_id,
)
from worker.messages import names
from worker.messages.jsonvalue import without_surrogates

DELIMITERS = ",;\t|"
# What a spreadsheet would take for a formula. An apostrophe before it marks it as text.
FORMULA = re.compile(r"'*\s*[=+\-@＝＋－＠]")
_NO_DELIMITER = "\x1f"  # for a file of one column, whose commas belong to the text
_MAX_HEADER_LINES = 200
_MAX_HEADER_CHARS = 100_000
_MAX_PIECES = 1000
_QUOTED_AS_FORMULA = re.compile(r'="([^"]*)"')  # how exports keep Excel from dropping zeros
_NUMBERED_ID = re.compile(r"([^\d\s\"]*)(\d{1,30})")


class _Reading(NamedTuple):
    cells: list[str]
    delimiter: str
    lines: int


def is_header(line: str, wanted: Wanted) -> bool:
    return bool(wanted.fit(_best_reading([line], wanted).cells))


def table(lines: Iterator[str], wanted: Wanted, max_chars: int, *, is_slow: bool) -> Table | None:
    """None if there is nothing in it."""
    # Each row is bounded below, with a better message than the module's.
    csv.field_size_limit(max(csv.field_size_limit(), min(2 * max_chars, (1 << 31) - 1)))
    lines = (line.removeprefix("\ufeff").removesuffix("\x1a") for line in lines)
    seen: list[str] = []
    rows: list[Row] = []
    ends: list[tuple[int, str]] = []  # for each of those, the line after it, and its delimiter
    start = 0
    for number in range(1, MAX_ROWS_ABOVE_HEADER + 3):
        seen += islice(lines, start + (1 if is_slow else _MAX_HEADER_LINES) - len(seen))
        if start == len(seen):
            break
        reading = _best_reading(seen[start:], wanted)
        start += reading.lines
        if (row := _row(number, reading.cells)).filled():
            rows.append(row)
            ends.append((start, reading.delimiter))
            if is_slow and wanted.fit(row.cells):
                break
    if not rows:
        return None
    if (place := wanted.header_among(rows)) is None:
        raise wanted.not_found(rows[:10])
    header, (start, delimiter) = rows[place], ends[place]
    delimiter = delimiter if len(header.cells) > 1 else _NO_DELIMITER
    below = _Rows(chain(seen[start:], lines), header, delimiter, max_chars).read()
    return Table(rows[:place], header, below, delimiter)


def _best_reading(lines: list[str], wanted: Wanted) -> _Reading:
    """Of the row that these lines start with."""
    readings = []
    for delimiter in DELIMITERS:
        pieces = (line[:_MAX_HEADER_CHARS] for line in lines)
        reader = csv.reader(pieces, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            readings.append(_Reading(next(reader), delimiter, reader.line_num))
        except csv.Error:
            first = lines[0][:_MAX_HEADER_CHARS].rstrip("\r\n")
            cells = next(csv.reader([first], delimiter=delimiter, skipinitialspace=True))
            readings.append(_Reading(cells, delimiter, 1))
    return max(readings, key=lambda one: (wanted.fit(one.cells), one.lines, len(one.cells)))


def _row(number: int, cells: list[str], line: str = "") -> Row:
    whole = "".join(cells)
    is_damaged = not whole.isascii() and without_surrogates(whole) is not whole
    if is_damaged:
        cells, line = list(map(without_surrogates, cells)), without_surrogates(line)
    return Row(number, _unmarked(cells), line, is_damaged)


def _unmarked(cells: list[str]) -> list[str]:
    """Without the marks that only tell a spreadsheet that a cell is text."""
    for column, cell in enumerate(cells):
        if cell.startswith(("'", "=")):
            if cell[0] == "'" and FORMULA.match(cell):
                cells[column] = cell[1:]
            elif quoted := _QUOTED_AS_FORMULA.fullmatch(cell):
                cells[column] = quoted[1]
    return cells


def _carry_on(ids: list[str]) -> bool:
    """Whether these could be the IDs of consecutive rows."""
    if len(set(map(len, ids))) == 1 and len(ids[0]) > 2 and all(map(looks_like_an_id, ids)):
        return True
    parts = [found for one in ids if (found := _NUMBERED_ID.fullmatch(one))]
    if len(parts) < len(ids) or len({found[1] for found in parts}) != 1:
        return False
    steps = {int(b[2]) - int(a[2]) for a, b in pairwise(parts)}
    return min(steps) > 0 or steps == {-1}


class _Rows:
    """Strictly quoted rows: a lenient reader lets one stray quote swallow the rows after it."""

    def __init__(self, lines: Iterator[str], header: Row, delimiter: str, max_chars: int) -> None:
        self._lines = lines
        self._header = header
        self._delimiter = delimiter
        self._max_chars = max_chars
        ids = names.IDS.among(header.cells) or names.POSSIBLE_IDS.among(header.cells)
        self._id_column = header.cells.index(ids[0]) if ids else None
        self._row_lines: list[str] = []
        self._row_chars = 0
        self._has_shown_quoting = False
        self._put_back: deque[str] = deque()

    def read(self) -> Iterator[Row]:
        reader = csv.reader(self, delimiter=self._delimiter, skipinitialspace=True, strict=True)
        number = self._header.number
        while True:
            number += 1
            self._row_lines, self._row_chars = [], 0
            try:
                cells = next(reader, None)
                if len(self._row_lines) > 1 and self._has_swallowed_rows():
                    raise csv.Error
                self._has_shown_quoting |= f'{self._delimiter}"' in "".join(
                    [self._delimiter, *self._row_lines]
                )
            except csv.Error:
                cells = self._without_quoting(number)
            if cells is None:
                return
            if any(map(str.strip, cells)):
                yield _row(number, cells, self._row_lines[-1].rstrip("\r\n"))

    def __iter__(self) -> "_Rows":
        return self

    def __next__(self) -> str:
        line = self._put_back.popleft() if self._put_back else next(self._lines)
        self._row_lines.append(line)
        self._row_chars += len(line)
        if self._row_chars >= self._max_chars:
            raise csv.Error
        return line

    def _has_swallowed_rows(self) -> bool:
        """A later stray quote can close an earlier one. Each line is then a whole row."""
        rows = [self._cells_at_sight(line) for line in self._row_lines if line.strip()]
        if len(rows) < 2 or any(len(cells) != len(self._header.cells) for cells in rows):
            return False
        if rows[0][0].startswith('"') and self._delimiter != "\t":
            return False  # its writer knew of quoting
        ids = [] if self._id_column is None else [cells[self._id_column].strip() for cells in rows]
        if self._delimiter == "\t":
            return not any(" " in one for one in ids)
        # Prose has commas too, so the IDs must carry on from this row's.
        if _carry_on(ids):
            return True
        # A program that quotes cells would have doubled a stray quote.
        if self._has_shown_quoting or '""' in "".join(self._row_lines):
            return False
        if ids and looks_like_an_id(ids[0]) and not all(map(looks_like_an_id, filter(None, ids))):
            return False
        is_prose = any(cell[:1] in (" ", '"') for cells in rows[1:] for cell in cells)
        return not is_prose

    def _cells_at_sight(self, line: str) -> list[str]:
        """With no regard to quotes. If there are too many, a comma before a space is prose."""
        cells = line.split(self._delimiter)
        if len(cells) > len(self._header.cells) and self._delimiter != "\t":
            return re.split(f"{re.escape(self._delimiter)}(?! )", line)
        return cells

    def _without_quoting(self, number: int) -> list[str]:
        """Many programs write TSV with no quoting, so a cell may simply start with a quote."""
        first, *later = self._row_lines
        if len(first) >= self._max_chars:
            raise FileError(f"row {number} is too long. Cut it, or raise --max-value-bytes")
        if not later and (cells := self._with_padding(first)):
            return cells
        cells = first.rstrip("\r\n").split(self._delimiter)
        if len(cells) == len(self._header.cells):
            opened = [cell for cell in cells if cell.startswith('"')]
            # As in `7,"Great" service`, where no quote can hide a delimiter or a line break.
            is_plain = len(opened) == 1 and opened[0].count('"') % 2 == 0 and '\\"' not in first
            if self._delimiter in ("\t", _NO_DELIMITER) or (is_plain and not later):
                self._put_back.extendleft(reversed(later))
                self._row_lines = [first]
                return cells
        raise FileError(
            f"row {number} has a quote that is not closed in that row, or text after a closing "
            'quote. Put quotes around each cell of the row, and write a quote within a cell as ""'
        )

    def _with_padding(self, line: str) -> list[str]:
        """The cells of a line whose only fault is spaces after closing quotes."""
        try:
            next(csv.reader([line.replace(" ", "")], delimiter=self._delimiter, strict=True))
        except csv.Error:
            return []
        return next(csv.reader([line], delimiter=self._delimiter, skipinitialspace=True))


class LineMender:
    """Joins rows that a line break outside quotes has parted. The IDs show where each starts."""

    def __init__(self, table: Table, id_column: int, text_columns: Collection[int]) -> None:
        self._width = len(table.header.cells)
        self._delimiter = table.delimiter or ""
        self._id_column = id_column
        self._ends_in_text = self._width - 1 in text_columns

    def mended(self, rows: Iterable[Row]) -> Iterator[Row]:
        pieces: list[Row] = []
        cells: list[str] = []  # of the pieces together
        for row in rows:
            if pieces and len(pieces) < _MAX_PIECES and self._continues(cells, pieces, row):
                cells = self._joined(cells, pieces[-1], row)
                pieces.append(row)
            else:
                is_last = len(pieces) > 1 and is_small_print(row.cells[0])
                yield from (self._above_footer if is_last else self._settled)(pieces, cells)
                pieces, cells = [row], row.cells
        yield from self._above_footer(pieces, cells)

    def _above_footer(self, pieces: list[Row], cells: list[str]) -> list[Row]:
        """There, what stands apart from a whole row belongs to the footer."""
        if not pieces or len(pieces[0].cells) != self._width:
            return self._settled(pieces, cells)
        count = sum(row.number - n == pieces[0].number for n, row in enumerate(pieces))
        cells = pieces[0].cells
        for before, row in pairwise(pieces[:count]):
            cells = self._joined(cells, before, row)
        return [*self._settled(pieces[:count], cells), *pieces[count:]]

    def _continues(self, cells: list[str], pieces: list[Row], row: Row) -> bool:
        if len(cells) >= self._width and self._has_id(row.cells):
            return False
        if pieces[-1].line.endswith('"') or row.line[:1] == '"' or is_small_print(row.cells[0]):
            return False
        if len(cells) < self._width:
            fits = len(cells) + len(row.cells) - 1 <= self._width
            lacks_id = len(cells) <= self._id_column
            return fits and (lacks_id or (self._has_id(cells) and not self._has_id(row.cells)))
        if not self._has_id(cells) or not (self._ends_in_text or cells[-1].count(" ") > 1):
            return False
        if any(not cell.strip() for cell in row.cells[self._id_column : -1]):
            return False  # a row with no ID, or a heading
        if len(row.cells) != self._width:
            return True
        # Prose has a space after its commas.
        spaced = f"{row.cells[0]}{self._delimiter} "
        is_spaced = (
            row.line.startswith(spaced) and f"{cells[0]}{self._delimiter} " not in pieces[0].line
        )
        return is_spaced or (not row.cells[-1] and not self._id_column)

    def _joined(self, cells: list[str], last: Row, row: Row) -> list[str]:
        breaks = "\n" * (row.number - last.number)
        rest = row.cells if len(cells) < self._width else [row.line]
        return [*cells[:-1], cells[-1] + breaks + rest[0], *rest[1:]]

    def _settled(self, pieces: list[Row], cells: list[str]) -> list[Row]:
        if len(pieces) < 2 or len(cells) != self._width or not self._has_id(cells):
            return pieces
        is_damaged = any(row.is_damaged for row in pieces)
        return [Row(pieces[0].number, cells, is_damaged=is_damaged, is_joined=True)]

    def _has_id(self, cells: list[str]) -> bool:
        return len(cells) > self._id_column and looks_like_an_id(cells[self._id_column])
