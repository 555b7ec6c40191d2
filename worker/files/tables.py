"""A table: telling its header from the titles above it, and its rows as JSON objects."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, time, timedelta
from itertools import pairwise
from typing import NamedTuple

from worker.core.records import Record
from worker.files.record import FileError
from worker.messages import jsonvalue, names
from worker.messages.jsonvalue import Document
from worker.messages.names import FieldPath, Names

MAX_ROWS_ABOVE_HEADER = 50
_SURE = 2  # a ticket's row hardly ever names two columns by chance
_NUMBER_OR_PROSE = re.compile(r"[\d\W]*\d[\d\W]*$|(\S+\s+){3}\S")
ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d\d", re.IGNORECASE)
# As a data frame saves a column with gaps. "1.000" is more likely a thousand.
_WHOLE_NUMBER = re.compile(r"(\d+)[.,]0{1,2}|(\d{4,})[.,]0+")
_FRACTION = re.compile(r"\d+[.,]\d*[1-9]\d*")


class Formula(str):
    """A workbook's cell that no spreadsheet has worked out."""

    __slots__ = ()


class Typed(NamedTuple):
    """A workbook's cell that is not text."""

    text: str
    value: bool | float | date | time | timedelta
    number_format: str


class Row(NamedTuple):
    number: int
    cells: list[str]
    typed: dict[int, Typed] | None = None  # by column
    line: str = ""  # of CSV, the last that holds some of it
    is_damaged: bool = False  # it has U+FFFD for bytes that don't fit the file's encoding
    is_joined: bool = False  # from lines that a break outside quotes had parted

    def as_saved(self) -> Sequence[str | Typed]:
        typed = self.typed or {}
        return [typed.get(column, cell) for column, cell in enumerate(self.cells)]


class Table(NamedTuple):
    """Blank rows are left out, and leave a gap in the numbers."""

    above: list[Row]
    header: Row
    rows: Iterator[Row]
    delimiter: str | None = None  # None in a workbook
    sheet: str | None = None


class Wanted:
    """The columns that a reader looks for."""

    def __init__(
        self,
        needed: Sequence[str],
        flag: str,
        instead: Sequence[Names] = (),
        others: Sequence[Names] = (),
    ) -> None:
        """A header has a name from `needed`, which `flag` sets, or else from `instead`."""
        self._description = " or ".join(needed)
        self._flag = flag
        self._needed = {names.loose(name) for name in needed}
        self._instead = instead
        self._groups = [*instead, *others, names.OTHERS]

    def fit(self, cells: Sequence[str]) -> float:
        """How many kinds of wanted column this row names, or 0 if it cannot be the header."""
        short = [cell for cell in cells if 0 < len(cell) < names.MAX_NAME_CHARS]
        is_exact = not self._needed.isdisjoint(map(names.loose, short))
        if not is_exact and not any(group.among(short) for group in self._instead):
            return 0
        known = {found[0] for group in self._groups if (found := group.among(short))}
        known.update(cell for cell in short if names.loose(cell) in self._needed)
        if len(known) < _SURE and not is_exact and any(map(_NUMBER_OR_PROSE.match, cells)):
            return 0  # a ticket whose type is "Question", or whose channel is "Message"
        return len(known) + is_exact / 2

    def header_among(self, rows: Sequence[Row]) -> int | None:
        """Its place among a table's first rows."""
        best, best_fit = None, 0.0
        for place, row in enumerate(rows):
            fit = self.fit(row.cells)
            if fit and (best is None or _replaces(rows[best:], place - best, fit - best_fit)):
                best, best_fit = place, fit
            elif best_fit >= _SURE and best == place - 1 and _follows(rows[best], row):
                break  # its rows have begun
        if best is not None and best_fit < _SURE and _is_above_another_header(rows[best:]):
            return None
        return best

    def not_found(self, rows: Iterable[Row], more: str = "") -> FileError:
        # A row may be a ticket, so a cell that could be prose is left out.
        each = [[c for c in row.cells if names.looks_like_a_name(c)] for row in rows]
        most: list[str] = max(each, key=len, default=[])
        found = names.listed(most)
        usual = ", or has a usual name for that" if self._instead else ""
        return FileError(
            f"no column is named {self._description}{usual} (columns found: {found}). "
            f"Name the right one with {self._flag}, or add a header row that names it{more}",
            is_wrong_call=self._flag.startswith("--") and not self._instead,
        )


def width(row: Row) -> int:
    return sum(1 for cell in row.cells if cell.strip())


def _follows(row: Row, following: Row) -> bool:
    return following.number == row.number + 1


def _replaces(rows: Sequence[Row], place: int, gain: float) -> bool:
    """Whether `rows[0]` is only a title, and `rows[place]` the header."""
    first, later = rows[0], rows[place]
    is_wider = width(later) > width(first)
    is_set_apart = not _follows(rows[place - 1], later)
    if gain > 0:
        return is_wider or is_set_apart or bool(names.IDS.among(later.cells))
    is_all_names = not any(map(_NUMBER_OR_PROSE.match, later.cells))
    if not (is_wider and is_all_names and gain > -1):
        return False
    below = rows[place + 1 : place + 2]
    return is_set_apart or any(width(row) > width(first) for row in below)


def _is_above_another_header(rows: Sequence[Row]) -> bool:
    """A title such as "Summary", over a wider table whose columns are all unknown."""
    first = rows[0]
    for row, below in pairwise(rows[1:5]):
        filled = [cell for cell in row.cells if cell.strip()]
        is_wider = min(len(filled), width(below)) > max(width(first), 2)
        if is_wider and all(map(names.looks_like_a_name, filled)):
            return True
    return False


class Columns:
    """A column goes by its header, or by each wanted name that differs only in form."""

    def __init__(self, table: Table, wanted: Sequence[str]) -> None:
        self._width = len(table.header.cells)
        self._is_text = table.delimiter is not None
        self.places: dict[str, list[int]] = {}  # several where a name is repeated
        for column, cell in enumerate(table.header.cells):
            if name := " ".join(cell.split()):
                self.places.setdefault(name, []).append(column)
        self._keys = {name: [name] for name in self.places}
        for key in dict.fromkeys(wanted):
            if own := self.named(key):
                self._keys[own] = [*(k for k in self._keys[own] if k in wanted and k != key), key]
        self.read = list(filter(None, map(self.named, wanted)))  # where a formula needs its value
        self.joined: set[str] = set()  # repeated columns that make one text, and not an array

    def named(self, key: str) -> str | None:
        if key in self.places:
            return key
        return next((name for name in self.places if names.loose(name) == names.loose(key)), None)

    def has(self, path: str) -> bool:
        return any(map(self.named, FieldPath(path).choices))

    def key_of(self, name: str) -> str:
        return self._keys[name][-1]

    def also_call(self, name: str, key: str) -> None:
        for keys in self._keys.values():
            keys[:] = [other for other in keys if other != key]
        self._keys[name].insert(0, key)

    def require_one(self, name: str, rows: Sequence[Row], remedy: str) -> None:
        """Repeats that say the same are no doubt."""
        if any(len(set(self.values(name, row))) > 1 for row in rows):
            raise FileError(f"two columns are named {name}. {remedy}")
        filled = (n for n in self.places[name] for row in rows if "".join(row.cells[n : n + 1]))
        self.places[name] = [next(filled, self.places[name][0])]

    def _require_saved_values(self, row: Row) -> None:
        for name in self.read:
            if any(n < len(row.cells) and type(row.cells[n]) is Formula for n in self.places[name]):
                raise FileError(
                    f"its formulas have no saved values, as under {name!r} in row {row.number}. "
                    "Open it in a spreadsheet, and save it again"
                )

    def values(self, name: str, row: Row) -> list[str]:
        cells = row.cells
        return [text for n in self.places[name] if n < len(cells) and (text := cells[n].strip())]

    def _fractions(self, row: Row) -> dict[str, float]:
        """Those that a workbook holds as numbers, whose point is surely no thousands mark."""
        typed = row.typed or {}
        return {
            key: number
            for name, (place, *_) in self.places.items()
            if place in typed and isinstance(number := typed[place].value, float)
            for key in self._keys[name]
        }

    def record(self, row: Row, *, with_fractions: bool = False) -> Record | None:
        """The row as a JSON object, unless it holds nothing under any name."""
        if not self._is_text:
            self._require_saved_values(row)
        # A note beside a workbook's table is not a row that has slipped, as it would be in CSV.
        elif any(map(str.strip, row.cells[self._width :])):
            raise FileError(
                f"row {row.number} has {len(row.cells)} cells and the header has {self._width}. "
                "Put quotes around cells that hold the delimiter"
            )
        document: Document = {}
        for name, places in self.places.items():
            if values := self.values(name, row):
                is_array = len(places) > 1 and name not in self.joined
                for key in self._keys[name]:
                    document[key] = values if is_array else "\n".join(values)
        value = jsonvalue.dump(document | self._fractions(row) if with_fractions else document)
        if row.is_damaged:  # so that it is refused as such a record of a topic is
            value = value.replace("\ufffd".encode(), b"\xff")
        return Record.numbered(row.number, value) if document else None


class IdSpelling:
    """Undoes what a spreadsheet or a data frame does to an ID, or says that it cannot."""

    def __init__(self, first_ids: Sequence[str]) -> None:
        self._has_fractions = any(map(_FRACTION.fullmatch, first_ids))  # as in 1.0, 1.1, 2.0

    def restored(self, cell: str, row_number: int) -> str:
        if ROUNDED_NUMBER.fullmatch(cell.strip()):
            raise FileError(
                f"a spreadsheet has rounded the ID in row {row_number} to {cell}. "
                "Export again with that column formatted as text"
            )
        whole = not self._has_fractions and _WHOLE_NUMBER.fullmatch(cell.strip())
        return whole[1] or whole[2] if whole else cell
