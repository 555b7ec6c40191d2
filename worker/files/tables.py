"""A table: telling its header and its tickets from the rest, and its rows as JSON objects."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import date, time, timedelta
from itertools import pairwise
from typing import Any, NamedTuple

from worker.core.records import Record
from worker.messages import jsonvalue, names
from worker.messages.jsonvalue import Document
from worker.messages.names import FieldPath, Names

MAX_ROWS_ABOVE_HEADER = 50
_SURE = 2  # a ticket's row hardly ever names two columns by chance
_NUMBER_OR_PROSE = re.compile(r"[\d\W]*\d[\d\W]*$|(\S+\s+){3}\S")
ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d\d", re.IGNORECASE)
# As a data frame saves a column with gaps. "1.000" is more likely a thousand.
_WHOLE_NUMBER = re.compile(r"(\d+)[.,]0{1,2}|(\d{4,})[.,]0+")
FRACTION = re.compile(r"\d+[.,]\d*[1-9]\d*")  # among IDs such as 1.1, the ID 1.0 is not the ID 1

# What a labelled copy says beside a row that is no ticket, and by which it is known again.
PASSED_OVER = "Passed over: a heading, a total or a footer, and not a ticket."
_MAX_FOOTER_ROWS = 50
_TOTAL = re.compile(
    r"((grand|sub) ?)?(totals?|totale|totaal|totaux|sum|summe|gesamt(summe|ergebnis)?|count|"
    r"итого|всего|合計|総計|合计|总计|합계)( (tickets|records|cases|rows|issues|count|général))?"
    r"[\s:(]*([\d.,]+( \w+)?\)?)?",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"[\d\W]*|count|sum|avg|average", re.IGNORECASE)
_SMALL_PRINT = re.compile(
    r"copyright \(c\)|©|confidential information\b|(report )?(generated|exported|printed) "
    r"(by|on|at|from)\b|page \d+ of \d+$|\(?\d+ (rows?|records?|tickets?)( \w+)?\)?\.?$|```$|"
    r"\W*end of (report|export|file|list)\W*$",
    re.IGNORECASE,
)
_CAPTION = re.compile(r"[^\W\d][^\d:]{0,30}:")
_RULE = re.compile(r"[\s:]*[-=]{2}[-=+:|\s]*")  # under the header, from a database or Markdown


class FileError(Exception):
    """What is wrong with a file and what to do. The reader adds the file's name."""

    def __init__(self, problem: str, *, is_wrong_call: bool = False) -> None:
        super().__init__(problem)
        self.is_wrong_call = is_wrong_call


class Formula(str):
    """A workbook's cell that no spreadsheet has worked out."""


class Typed(str):
    """A workbook's cell that is not text, as the text that it is read as."""

    __slots__ = ("number_format", "value")
    value: bool | float | date | time | timedelta
    number_format: str

    @classmethod
    def of(cls, text: str, value: Any, number_format: str) -> "Typed":
        cell = cls(text)
        cell.value, cell.number_format = value, number_format
        return cell


class Row(NamedTuple):
    number: int
    cells: list[str]
    line: str = ""  # of CSV, the last that holds some of it
    is_damaged: bool = False  # it has U+FFFD for bytes that don't fit the file's encoding
    is_joined: bool = False  # from lines that a break outside quotes had parted

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def filled(self) -> list[int]:
        return [column for column, cell in enumerate(self.cells) if cell.strip()]

    def width(self) -> int:
        return len(self.filled())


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
        others: Iterable[str],
        instead: Sequence[Names] = (),
        usual: Sequence[Names] = (),
    ) -> None:
        """A header has one of the fields in `needed`, which `flag` sets, or a name in `instead`.

        The fields in `others` and the names in `usual` make it likelier.
        """
        self._choices, self._flag, self._instead = _choices(needed), flag, instead
        self._needed = set(map(names.loose, self._choices))
        named = [Names(*FieldPath(field).choices) for field in others]
        self._groups = [*instead, *usual, *named, names.OTHERS]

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
        named = " or ".join(self._choices) + ", or has a usual name for that" * bool(self._instead)
        return FileError(
            f"no column is named {named} (columns found: {names.listed(most)}). "
            f"Name the right one with {self._flag}, or add a header row that names it{more}",
            is_wrong_call=self._flag.startswith("--") and not self._instead,
        )


def _choices(fields: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(choice for field in fields for choice in FieldPath(field).choices))


def _follows(row: Row, following: Row) -> bool:
    return following.number == row.number + 1


def _replaces(rows: Sequence[Row], place: int, gain: float) -> bool:
    """Whether `rows[0]` is only a title, and `rows[place]` the header."""
    first, later = rows[0], rows[place]
    is_wider = later.width() > first.width()
    is_set_apart = not _follows(rows[place - 1], later)
    if gain > 0:
        return is_wider or is_set_apart or bool(names.IDS.among(later.cells))
    is_all_names = not any(map(_NUMBER_OR_PROSE.match, later.cells))
    if not (is_wider and is_all_names and gain > -1):
        return False
    below = rows[place + 1 : place + 2]
    return is_set_apart or any(row.width() > first.width() for row in below)


def _is_above_another_header(rows: Sequence[Row]) -> bool:
    """A title such as "Summary", over a wider table whose columns are all unknown."""
    first = rows[0]
    for row, below in pairwise(rows[1:5]):
        filled = [cell for cell in row.cells if cell.strip()]
        is_wider = min(len(filled), below.width()) > max(first.width(), 2)
        if is_wider and all(map(names.looks_like_a_name, filled)):
            return True
    return False


class Columns:
    """A column goes by its header, or by each wanted name that differs only in form."""

    def __init__(self, table: Table, fields: Iterable[str]) -> None:
        self._width = len(table.header.cells)
        self._is_text = table.delimiter is not None
        self.places: dict[str, list[int]] = {}  # several where a name is repeated
        for column, cell in enumerate(table.header.cells):
            if name := " ".join(cell.split()):
                self.places.setdefault(name, []).append(column)
        self._keys = {name: [name] for name in self.places}
        wanted = _choices(fields)
        for key in wanted:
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
        filled = (n for n in self.places[name] for row in rows if row.cell(n))
        self.places[name] = [next(filled, self.places[name][0])]

    def _require_saved_values(self, row: Row) -> None:
        for name in self.read:
            if any(type(row.cell(n)) is Formula for n in self.places[name]):
                raise FileError(
                    f"its formulas have no saved values, as under {name!r} in row {row.number}. "
                    "Open it in a spreadsheet, and save it again"
                )

    def values(self, name: str, row: Row) -> list[str]:
        cells = row.cells
        return [text for n in self.places[name] if n < len(cells) and (text := cells[n].strip())]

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
            # In a number that a workbook holds, the point is surely no thousands mark.
            cell = row.cell(places[0]) if with_fractions else ""
            if isinstance(cell, Typed) and isinstance(cell.value, float):
                document |= dict.fromkeys(self._keys[name], cell.value)
        value = jsonvalue.dump(document)
        if row.is_damaged:  # so that it is refused as such a record of a topic is
            value = value.replace("\ufffd".encode(), b"\xff")
        return Record.numbered(row.number, value) if document else None


def restored_id(cell: str, row_number: int, *, among_fractions: bool) -> str:
    """Undoes what a spreadsheet or a data frame does to an ID, or says that it cannot."""
    if ROUNDED_NUMBER.fullmatch(cell.strip()):
        raise FileError(
            f"a spreadsheet has rounded the ID in row {row_number} to {cell}. "
            "Export again with that column formatted as text"
        )
    whole = not among_fractions and _WHOLE_NUMBER.fullmatch(cell.strip())
    return whole[1] or whole[2] if whole else cell


def is_small_print(cell: str) -> bool:
    cell = cell.strip()
    return bool(_SMALL_PRINT.match(cell) or _TOTAL.fullmatch(cell))


def looks_like_an_id(cell: str) -> bool:
    return len(cell.split()) == 1 and any(map(str.isdigit, cell))


class Notes:
    """Lines below the header that are no ticket: totals, headings and footers."""

    def __init__(self, table: Table, id_column: int | None, text_columns: Collection[int]) -> None:
        self._header = header = table.header
        self._id_column = id_column
        self._text_columns = text_columns
        self._is_text = bool(table.delimiter)  # only then does a row show how many cells it has
        self._names = [names.loose(cell) for cell in header.cells]
        self._first_column = next(n for n, name in enumerate(self._names) if name)
        self._is_one_column = sum(map(bool, self._names)) == 1
        self._key_columns = [n for n in (id_column, *text_columns) if n is not None]

    def marked(self, rows: Iterable[Row]) -> Iterator[tuple[Row, bool]]:
        """Each row, and whether it is a note."""
        held: list[Row] = []  # lone cells and captions, which are a footer if nothing else follows
        last_number = self._header.number
        for row in rows:
            filled = row.filled()
            is_set_apart = row.number > last_number + len(held) + 1
            may_end = len(filled) == 1 or (is_set_apart and self._is_caption(row, filled))
            if may_end and filled[0] <= self._first_column and not self._is_one_column:
                held.append(row)
                if len(held) > _MAX_FOOTER_ROWS:
                    last_number = (oldest := held.pop(0)).number
                    yield oldest, self._is_note(oldest, oldest.filled())
                continue
            yield from ((earlier, self._is_note(earlier, earlier.filled())) for earlier in held)
            held, last_number = [], row.number
            yield row, self._is_note(row, filled)
        yield from self._marked_at_end(held, last_number)

    def _marked_at_end(self, rows: list[Row], last_number: int) -> Iterator[tuple[Row, bool]]:
        in_footer = False
        for place, row in enumerate(rows):
            column, is_set_apart = row.filled()[0], row.number > last_number + 1
            last_number = row.number
            # Without IDs, a ticket that has only its text looks just the same.
            is_short = self._is_text and len(row.cells) < len(self._names)
            is_sure = self._id_column is not None or is_short
            is_sure = is_sure or any(is_small_print("".join(r.cells)) for r in rows[place:])
            is_an_id = column == self._id_column and looks_like_an_id(row.cells[column])
            in_footer |= is_set_apart and is_sure and not is_an_id
            in_footer |= is_small_print(row.cells[column])
            yield row, in_footer or self._is_note(row, row.filled())

    def _is_caption(self, row: Row, filled: list[int]) -> bool:
        """As in `Exported by,Mira` or `Filter:,Open`."""
        first = row.cells[filled[0]].strip()
        if self._id_column is None:
            is_ticket = len(filled) >= sum(map(bool, self._names))
        else:
            is_ticket = self._id_column in filled and looks_like_an_id(row.cells[self._id_column])
        return not is_ticket and (is_small_print(first) or bool(_CAPTION.fullmatch(first)))

    def _is_note(self, row: Row, filled: list[int]) -> bool:
        first = row.cells[filled[0]].strip()
        if row.number == self._header.number + 1 and _RULE.fullmatch("".join(row.cells)):
            return True
        if PASSED_OVER in row.cells:
            return True
        if self._is_one_column:
            return first == "```"
        if self._is_header_again(row):
            return True
        has_text = any(column in self._text_columns for column in filled)
        if len(filled) == 1 and not has_text and filled[0] <= self._first_column:
            return " " in first or is_small_print(first)  # a group's heading
        if len(first) > 40 or not _TOTAL.fullmatch(first):
            return False
        has_id = self._id_column in filled[1:] and filled[0] in self._text_columns
        return not has_id and all(_FIGURE.fullmatch(row.cells[n].strip()) for n in filled[1:])

    def _is_header_again(self, row: Row) -> bool:
        """As where files were joined, or a report has pages."""
        own = list(map(row.cell, self._key_columns))
        if max(map(len, own)) > 40 or any(map(str.isdigit, own)):
            return False
        found = [names.loose(cell) for cell in row.cells]
        if list(filter(None, found)) == list(filter(None, self._names)):
            return True
        if len(self._key_columns) > 1 and all(self._names[n] in found for n in self._key_columns):
            raise FileError(
                f"row {row.number} is the header of another table, with other columns. "
                "Save each table as a file of its own"
            )
        return False
