"""What the readers of each format give."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, time, timedelta
from typing import NamedTuple

from worker.delivery.records import Headers


@dataclass(frozen=True, slots=True)
class FileRecord:
    line: int  # a line of JSON Lines, a row as a spreadsheet counts them, or a place in an array
    key: bytes | None
    value: bytes | None
    headers: Headers | None = None  # like a key, only in an exported dead letter
    is_exported: bool = False
    row_id: str | None = None  # the line as an ID, in a file that has no IDs at all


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


class FileError(Exception):
    """What is wrong with a file and what to do. The reader adds the file's name."""
