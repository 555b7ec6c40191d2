"""A report's table, which the terminal and the pages both show."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_NUMBER = re.compile(r"[-+]?[\d,.]+ ?[%×a-z]{0,2}|-")


class Table(NamedTuple):
    title: str
    note: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def holds_numbers(self, column: int) -> bool:
        return all(_NUMBER.fullmatch(row[column]) for row in self.rows)
