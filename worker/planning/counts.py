"""A table of tickets per minute, as a spreadsheet or a monitoring system exports it."""

import contextlib
import itertools
import re
import warnings
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import orjson
from dateutil import parser

from worker.errors import StopError, UsageError
from worker.files import read_records
from worker.messages.paths import FieldPath
from worker.planning.day import MAX_DAYS, MAX_SPAN_S, Floats
from worker.settings.messages import MessageSettings

TIME_FIELD = "minute|time|timestamp|date"
COUNT_FIELD = "count|tickets"

_MAX_ROWS = MAX_SPAN_S // 60 + 10
_SUMMARY = re.compile(r"(grand )?(sub)?total\b|sum\b|average\b", re.IGNORECASE)
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:([,. '’\u00a0\u202f])\d{2,3})*([,. '’\u00a0\u202f])\d{3}")
_NUMBER = re.compile(r"\+?\d+(\.\d+)?(e\+?\d\d?)?", re.IGNORECASE)
_SPREADSHEET_DAYS = range(20_000, 80_000)  # a date that has lost its format
_ANY_DAY = datetime(2000, 1, 1)


class Counts(NamedTuple):
    starts_at_s: int  # after midnight
    per_second: Floats


class _Row(NamedTuple):
    number: int
    time: str
    count_cell: str


class _CellError(Exception):
    def __init__(self, row: _Row, cell: str, remedy: str) -> None:
        super().__init__(f"row {row.number} has {cell[:40]!a}. {remedy}")
        self.number = row.number


def read_counts(path: str, time_field: str = TIME_FIELD, count_field: str = COUNT_FIELD) -> Counts:
    """Rows may come in any order, or at a longer step. A step with no row has no tickets."""
    rows = list(itertools.islice(_rows(path, time_field, count_field), _MAX_ROWS))
    if not rows:
        raise UsageError(f"{path} has no rows of counts.")
    try:
        counts = [_count(row) for row in rows]
        minutes, starts_at_s = _minutes(rows)
    except _CellError as error:
        raise UsageError(f"Cannot read {path}: {error}.") from None
    step = int(np.gcd.reduce(minutes)) or 1
    if len(rows) == _MAX_ROWS or 60 * (minutes.max() + step) > MAX_SPAN_S:
        raise UsageError(f"{path} covers more than {MAX_DAYS} days. Keep the days to plan for.")
    per_step = np.bincount(minutes // step, counts)
    return Counts(starts_at_s, np.repeat(per_step / (60.0 * step), 60 * step))


def _rows(path: str, time_field: str, count_field: str) -> Iterator[_Row]:
    fields = FieldPath(time_field), FieldPath(count_field)
    try:
        for record in read_records(path, MessageSettings(text_field=(count_field,)), [time_field]):
            row = None
            with contextlib.suppress(ValueError):
                row = orjson.loads(record.value or b"")
            if not isinstance(row, dict):
                raise UsageError(f"Cannot read {path}: line {record.line} is not a row of counts.")
            time, count = ("" if (c := f.find(row)) is None else str(c).strip() for f in fields)
            is_note = not count and not re.match(r"\W*\d", time)
            if not is_note and not _SUMMARY.match(time):
                yield _Row(record.line, time, count)
    except StopError as error:
        raise UsageError(str(error).replace("--text-field", "--count-field")) from None


def _count(row: _Row) -> float:
    """Counts are whole, so three digits after a mark are thousands."""
    cell = row.count_cell.removeprefix("'")
    whole = re.sub(r"[.,]0{1,2}$", "", cell)
    if _GROUPED.fullmatch(whole):
        return float(re.sub(r"\D", "", whole))
    if _NUMBER.fullmatch(plain := whole.replace(",", ".")) and float(plain).is_integer():
        return float(plain)
    raise _CellError(row, cell, "Write the count as a whole number of tickets, or 0")


def _minutes(rows: list[_Row]) -> tuple[np.ndarray, int]:
    """Each row's minutes after the earliest, and that one's time of day.

    Only these matter, so of the ways to read 01/02/03 the one that keeps the rows together serves.
    """
    readings, errors = [], []
    for day_first, year_first in ((False, False), (True, False), (False, True)):
        try:
            times = [_time(row, day_first, year_first) for row in rows]
        except _CellError as error:
            errors.append(error)
            continue
        readings.append((max(times)[0] - min(times)[0], times))
    if not readings:
        raise max(errors, key=lambda error: error.number)
    times = min(readings, key=lambda reading: reading[0])[1]
    first_s, starts_at_s = min(times)
    minutes = [round((at_s - first_s) / 60) for at_s, _ in times]
    seen = set()
    for row, minute in zip(rows, minutes, strict=True):
        if minute in seen:
            raise _CellError(row, row.time, "That minute came before: give each one row, in UTC")
        seen.add(minute)
    return np.array(minutes), starts_at_s


def _time(row: _Row, day_first: bool, year_first: bool) -> tuple[float, int]:
    """Seconds since some epoch, and since midnight."""
    cell = row.time.removeprefix("'")
    if re.fullmatch(r"\d{1,13}([.,]\d+)?", cell) and not re.fullmatch(r"(19|20)\d{10}", cell):
        number = float(cell.replace(",", "."))
        if number >= 1e8:
            at_s = number / 1000 if number >= 1e11 else number
        elif int(number) in _SPREADSHEET_DAYS or not number.is_integer():
            at_s = number * 86400
        else:
            at_s = number * 60
        return at_s, round(at_s / 60) * 60 % 86400
    try:
        moment = _moment(cell, day_first, year_first)
    except (ValueError, OverflowError):
        remedy = "Write the time as 2026-03-01 09:00, or name its column with --time-field"
        raise _CellError(row, cell, remedy) from None
    at_s = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return at_s, moment.hour * 3600 + moment.minute * 60


def _moment(cell: str, day_first: bool, year_first: bool) -> datetime:
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(cell)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a zone's name that it does not know changes no gap
        return parser.parse(cell[:80], default=_ANY_DAY, dayfirst=day_first, yearfirst=year_first)
