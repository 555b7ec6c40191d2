"""A stretch of load, from which one replica's arrivals can be drawn.

It is a recorded trace, or a table of tickets per minute from a spreadsheet or a monitoring system.
"""

import contextlib
import logging
import math
import re
import warnings
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import accumulate, chain, islice, pairwise
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np
from dateutil import parser
from numpy.typing import NDArray

from worker.config.commands import COUNT_FIELD, TIME_FIELD
from worker.config.settings import MessageSettings
from worker.core.records import Record, Rejection, Skipped, Tombstone
from worker.errors import StopError, UsageError
from worker.files.formats import RowFile
from worker.files.tables import is_small_print
from worker.messages.decode import Decoder
from worker.messages.names import FieldPath
from worker.models.model import Model
from worker.runtime.profile import encode_stored, load_stored

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

HOUR_S = 3600
MAX_DAYS = 8
MAX_SPAN_S = MAX_DAYS * 24 * HOUR_S
MAX_TICKETS_PER_S = 10_000_000
MAX_TICKETS = 20_000_000


class Arrivals(NamedTuple):
    times_s: Floats  # in order
    tokens: Ints


class Span(NamedTuple):
    start_s: int
    end_s: int

    @property
    def seconds(self) -> int:
        return self.end_s - self.start_s


@dataclass(frozen=True)
class Day:
    """It need not be 24 hours long. Times count from its start."""

    starts_at_s: int  # after midnight
    per_second: Floats
    lengths: Ints  # tokens of its tickets, or of tickets like them
    times_s: Floats | None = None  # each ticket's, if they were recorded, so that bursts stay so
    scale: float = 1  # of the recorded tickets

    def __post_init__(self) -> None:
        if self.per_second.sum() < 0.5:
            raise UsageError("There are no tickets to plan for. Check the input and --scale.")
        if self.per_second.max() > MAX_TICKETS_PER_S:
            raise UsageError(f"The load is over {MAX_TICKETS_PER_S:,} a second. Lower --scale.")

    def draw(self, span: Span, share: float, rng: np.random.Generator) -> Arrivals:
        """The tickets in `span` that reach a replica which gets `share` of them."""
        if self.times_s is None:  # only the rate is known, so tickets come independently
            counts = rng.poisson(self.per_second[span.start_s : span.end_s] * share)
            times_s = np.sort(np.repeat(np.arange(*span), counts) + rng.random(counts.sum()))
            return Arrivals(times_s, rng.choice(self.lengths, len(times_s)))
        first, end = np.searchsorted(self.times_s, span)
        copies = np.floor(self.scale * share + rng.random(end - first)).astype(np.int64)
        chosen = np.repeat(np.arange(first, end), copies)
        # More load means more senders, so a ticket's copies do not share its very moment.
        is_copy = np.append(False, chosen[1:] == chosen[:-1])[: len(chosen)]
        times_s = self.times_s[chosen] + is_copy * rng.random(len(chosen))
        order = np.argsort(times_s, kind="stable")
        return Arrivals(times_s[order], self.lengths[chosen[order]])

    @property
    def hours(self) -> list[Span]:
        end_s = len(self.per_second)
        return [Span(start, min(end_s, start + HOUR_S)) for start in range(0, end_s, HOUR_S)]

    def clock(self, at_s: int) -> str:
        minutes = (self.starts_at_s + at_s) // 60
        day = f" +{at_s // 86400}d" if at_s >= 86400 else ""
        return f"{minutes // 60 % 24:02}:{minutes % 60:02}{day}"

    def tickets(self, span: Span) -> float:
        return float(self.per_second[span.start_s : span.end_s].sum())

    def busiest(self, within: Span, seconds: float = 60) -> Span:
        length = max(1, min(within.seconds, math.ceil(seconds)))
        totals = np.append(0, self.per_second[within.start_s : within.end_s].cumsum())
        start_s = within.start_s + int(np.argmax(totals[length:] - totals[:-length]))
        return Span(start_s, start_s + length)

    def peak_per_s(self, within: Span) -> float:
        minute = self.busiest(within)
        return self.tickets(minute) / minute.seconds


class Trace(msgspec.Struct, frozen=True):
    """When tickets came, and how many tokens each had. It holds no text, key or ID."""

    digest: str  # of the model whose tokens these are
    start_ms: int  # since the epoch
    gaps_ms: list[Annotated[int, msgspec.Meta(ge=0)]]  # since the ticket before
    tokens: list[Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]]

    def __post_init__(self) -> None:
        if len(self.gaps_ms) != len(self.tokens) or not self.tokens:
            raise ValueError("it needs as many gaps as token counts")
        if self.seconds > MAX_SPAN_S:
            raise ValueError(f"its times must be within {MAX_DAYS} days")

    @property
    def seconds(self) -> float:
        return sum(self.gaps_ms) / 1000

    def day(self, scale: float) -> Day:
        start_s = self.start_ms // 60_000 * 60
        times_s = (self.start_ms - start_s * 1000 + np.cumsum(self.gaps_ms)) / 1000
        minutes = int(times_s[-1] // 60) + 1
        per_second = np.bincount(times_s.astype(np.int64), minlength=60 * minutes).astype(float)
        return Day(start_s % 86400, per_second * scale, np.array(self.tokens), times_s, scale)

    def encode(self) -> bytes:
        return encode_stored("trace", msgspec.structs.asdict(self), indent=False)


def trace_records(
    records: Iterable[Record], decoder: Decoder, model: Model
) -> tuple[Trace | None, Counter[str]]:
    """Also counts, by reason, the records that would never reach the model."""
    times_ms = array("q")
    passed_over: Counter[str] = Counter()

    def texts() -> Iterator[str]:
        earliest_ms, latest_ms = float("inf"), 0
        for record, content in decoder.each(records):
            if isinstance(content, Rejection | Skipped):
                passed_over[content.reason] += 1
            elif isinstance(content, Tombstone):
                passed_over["tombstone"] += 1
            elif (at_ms := record.timestamp_ms) is None:
                passed_over["no_timestamp"] += 1
            else:
                earliest_ms, latest_ms = min(earliest_ms, at_ms), max(latest_ms, at_ms)
                if len(times_ms) == MAX_TICKETS or latest_ms - earliest_ms > 1000 * MAX_SPAN_S:
                    raise UsageError(
                        f"A trace holds up to {MAX_TICKETS:,} tickets over {MAX_DAYS} days. Narrow "
                        "it with --start-from and --until, or give `plan` counts per minute."
                    )
                times_ms.append(at_ms)
                yield content.text

    tokens = token_counts(model, texts())
    if not times_ms:
        return None, passed_over
    order = np.argsort(times_ms, kind="stable")
    ordered_ms = np.array(times_ms)[order]
    gaps_ms = np.diff(ordered_ms, prepend=ordered_ms[0])
    trace = Trace(model.digest, int(ordered_ms[0]), gaps_ms.tolist(), tokens[order].tolist())
    return trace, passed_over


def load_trace(path: str) -> Trace:
    return load_stored("trace", path, Trace)


def token_counts(model: Model, texts: Iterable[str]) -> Ints:
    remaining = iter(texts)
    chunks = iter(lambda: list(islice(remaining, 512)), [])
    encoded = chain.from_iterable(map(model.tokenizer.encode, chunks))
    return np.fromiter((len(one.token_ids) for one in encoded), np.int64)


T = TypeVar("T")
DecimalMark = Literal["point", "comma"]

_DATE_FIELD = "date|day"
_MAX_ROWS = MAX_SPAN_S // 60 + 10
_SUMMARY = re.compile(r"(grand )?(sub)?total\b|sum\b|average\b", re.IGNORECASE)
_GAPS = ("", "-", "–", "null", "none", "nan", "na", "n/a", "#n/a", "undefined", "no data")
_MARKS: dict[DecimalMark, str] = {"point": ".", "comma": ","}
_NUMBERS = {
    name: re.compile(
        rf"\+?(\d*|[1-9]\d{{0,2}}({gap}\d{{2,3}})*{gap}\d{{3}})({mark}\d+)?(?<=\d)(e[+-]?\d\d?)?"
    )
    for name, mark, gap in (("point", r"\.", r"[,\s'’]"), ("comma", ",", r"[.\s'’]"))
}

_log = logging.getLogger(__name__)
_DAY_S = 86400
_SPREADSHEET_DAYS = range(20_000, 80_000)  # a date that has lost its format
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_ANY_DAY = datetime(2000, 1, 1)
_NUMBER = re.compile(r"\d{1,19}([.,]\d+)?")
_PACKED_DATE = re.compile(r"((?:19|20)\d\d[01]\d[0-3]\d)[T _-]?(\d\d|\d{4}|\d{6})?(Z?)")
_PACKED_CLOCK = re.compile(r"([01]\d|2[0-3])([0-5]\d)([0-5]\d)?")
_OTHER_CLOCK = re.compile(r"(^|\s)(\d\d?)[.h](\d\d)(?:\.(\d\d))?( Uhr)?$")
_PERIOD = re.compile(r"((?:.*\D)?(\d\d?):(\d\d))\s*(?:[-–]|to)\s*(\d\d?):(\d\d)")
_HAS_DATE = re.compile(
    r"\d[/-]\d+[/-]\d|\d\.\d+\.\d{4}|\d{8}|[A-Za-z]{3}\.? \d|\d [A-Za-z]{3}.* \d"
)


class Counts(NamedTuple):
    starts_at_s: int  # after midnight
    per_second: Floats


class _Row(NamedTuple):
    row: int
    date: str  # from a column of its own, or empty
    time: str
    column: str  # the time's, whose name may give its unit
    count_cell: str
    is_number: bool  # in JSON or a workbook, where its decimal mark is always a point


class CellError(Exception):
    def __init__(self, row: int, cell: str, remedy: str) -> None:
        super().__init__(f"row {row} has {cell[:40]!a}. {remedy}")
        self.row = row


def read_counts(
    path: str,
    time_field: str = TIME_FIELD,
    count_field: str = COUNT_FIELD,
    decimal_mark: DecimalMark | None = None,
    settings: MessageSettings | None = None,
) -> Counts:
    """Rows may come in any order, or at a longer step. A step with no row has no tickets."""
    try:
        others = [time_field, _DATE_FIELD]
        file = RowFile(path, settings or MessageSettings(), count_field, "--count-field", others)
        rows = list(islice(_rows(file, time_field, count_field), _MAX_ROWS))
    except StopError as error:
        raise UsageError(str(error)) from None
    if all(row.count_cell in _GAPS for row in rows):
        raise UsageError(f"{path} has no rows of counts. Check it, and --count-field.")
    try:
        counts = _counts(rows, decimal_mark)
        minutes, starts_at_s = _minutes(rows)
    except CellError as error:
        raise UsageError(f"Cannot read {path}: {error}.") from None
    step = int(np.gcd.reduce(minutes)) or 1
    if len(rows) == _MAX_ROWS or 60 * (minutes.max() + step) > MAX_SPAN_S:
        raise UsageError(f"{path} covers more than {MAX_DAYS} days. Keep the days to plan for.")
    if gaps := [row.row for row in rows if row.count_cell in _GAPS]:
        _log.warning("Rows with no count are read as 0: %d, from row %d.", len(gaps), gaps[0])
    per_step = np.bincount(minutes // step, counts)
    return Counts(starts_at_s, np.repeat(per_step / (60.0 * step), 60 * step))


def _rows(file: RowFile, time_field: str, count_field: str) -> Iterator[_Row]:
    times = [FieldPath(choice) for choice in FieldPath(time_field).choices]
    dates, hours, counts = FieldPath(_DATE_FIELD), FieldPath("hour"), FieldPath(count_field)
    for number, row in file.values(with_fractions=True):
        if not isinstance(row, dict):
            raise UsageError(f"Line {number} of {file.name} is not a JSON object.")
        name, time = next(((f.written, c) for f in times if (c := _cell(f, row))), ("", ""))
        date = "" if name in dates.choices else _cell(dates, row)
        if name == "minute" and time.isdigit() and (hour := _cell(hours, row)).isdigit():
            time = f"{hour}:{time:0>2}"
        count = _cell(counts, row).lower()
        first = date or time or str(next(iter(row.values()), ""))
        is_note = not re.match(r"\W*\d", first) and (
            not count or not re.search(r"\d", time + count)
        )
        if not (is_note or _SUMMARY.match(first) or is_small_print(first)):
            yield _Row(number, date, time, name, count, isinstance(counts.find(row), float))


def _cell(field: FieldPath, row: dict[str, Any]) -> str:
    return "" if (found := field.find(row)) is None else str(found).strip().removeprefix("'")


def _readings(read: Callable[[T], list[Any]], ways: Iterable[T]) -> list[list[Any]]:
    """Those that fit the whole column. With none, raises the error that came latest."""
    readings, errors = [], []
    for way in ways:
        try:
            readings.append(read(way))
        except CellError as error:
            errors.append(error)
    if not readings:
        raise max(errors, key=lambda error: error.row)
    return readings


def _counts(rows: Sequence[_Row], mark: DecimalMark | None) -> list[float]:
    """One mark is the decimal one in the whole column, and most columns show which."""
    readings = _readings(lambda way: [_count(row, way) for row in rows], [mark] if mark else _MARKS)
    if readings[0] == readings[-1]:
        return readings[0]
    row, point, comma = next(t for t in zip(rows, *readings, strict=True) if t[1] != t[2])
    remedy = f"It is ambiguous: {point:g} with --decimal-mark point, {comma:g} with comma"
    raise CellError(row.row, row.count_cell, remedy)


def _count(row: _Row, mark: DecimalMark) -> float:
    cell = row.count_cell
    if cell in _GAPS:
        return 0
    if row.is_number:
        mark = "point"
    if not _NUMBERS[mark].fullmatch(cell):
        remedy = "Write the count as a number such as 1234 or 12.5, in the same way in every row"
        raise CellError(row.row, cell, remedy)
    digits = re.sub(rf"[^\de+\-{_MARKS[mark]}]", "", cell)
    return float(digits.replace(",", "."))


def _minutes(rows: Sequence[_Row]) -> tuple[np.ndarray, int]:
    """Each row's minutes after the earliest, and that one's time of day.

    Only these matter, so of the ways to read 01/02/03 the one that keeps the rows together serves.
    """
    cells = _whole_times(rows)
    readings = _readings(
        lambda order: [_time(row.row, cell, *order) for row, cell in zip(rows, cells, strict=True)],
        [(False, False), (True, False), (False, True)],
    )
    times = min(readings, key=lambda times: max(times)[0] - min(times)[0])
    if all(re.match(r"\d\d?:", cell) for cell in cells):
        times = _across_midnight(times)
    first_s, starts_at_s = min(times)
    minutes = [round((at_s - first_s) / 60) for at_s, _ in times]
    seen = set()
    for row, cell, minute in zip(rows, cells, minutes, strict=True):
        if minute in seen:
            remedy = "give each one row, in UTC, or name the column of times with --time-field"
            raise CellError(row.row, cell, f"That minute came before: {remedy}")
        seen.add(minute)
    return np.array(minutes), starts_at_s


def _whole_times(rows: Sequence[_Row]) -> list[str]:
    """Each with its date, if it has one, and with colons in its clock."""
    clocks, cells, date = _unpacked_clocks(rows) or _starts_of_periods(rows), [], ""
    for place, row in enumerate(rows):
        time = clocks[place] if clocks else row.time
        date = row.date or date  # a pivot table writes it once for all of its rows
        if row.column == "hour" and re.fullmatch(r"\d\d?", time):
            time += ":00"
        elif re.fullmatch(r"0[.,]\d{3,}|0", time) and date:
            time = str(timedelta(minutes=round(1440 * float(time.replace(",", ".")))))
        elif not re.fullmatch(r"\d\d?\.\d\d\.\d\d", time) or date:
            time = _OTHER_CLOCK.sub(r"\1\2:\3", time)
        if date and not _HAS_DATE.search(time):
            time = f"{_date(date)} {time}"
        if packed := _PACKED_DATE.fullmatch(time):
            time = f"{packed[1]}T{packed[2] or '00'}{packed[3]}"
        cells.append(time)
    return cells


def _unpacked_clocks(rows: Sequence[_Row]) -> list[str] | None:
    """If the column holds times such as 0958 or 95800, and not a count of minutes."""
    times = [row.time for row in rows]
    if not all(re.fullmatch(r"\d{1,6}", time) for time in times) or rows[0].column == "hour":
        return None
    digits = 4 if max(map(len, times)) <= 4 else 6
    found = [clock for time in times if (clock := _PACKED_CLOCK.fullmatch(time.zfill(digits)))]
    if len(found) < len(times):
        return None
    numbers = sorted(map(int, times))
    skips_to_an_hour = any(a % 100 == 59 and b % 100 == 0 for a, b in pairwise(numbers))
    has_zeros = any(len(time) == digits and time[0] == "0" for time in times)
    is_named_so = rows[0].column == "time" and (digits == 4 or all(n % 100 == 0 for n in numbers))
    if has_zeros or skips_to_an_hour or is_named_so or rows[0].date:
        return [f"{clock[1]}:{clock[2]}" for clock in found]
    return None


def _starts_of_periods(rows: Sequence[_Row]) -> list[str] | None:
    """If each is as 09:00-09:15, and as long as the others. Otherwise that is a time zone."""
    found = [period for row in rows if (period := _PERIOD.fullmatch(row.time))]
    lengths = {(60 * (int(p[4]) - int(p[2])) + int(p[5]) - int(p[3])) % 1440 for p in found}
    return [p[1] for p in found] if len(found) == len(rows) and len(lengths) == 1 else None


def _date(cell: str) -> str:
    if cell.isdigit() and int(cell) in _SPREADSHEET_DAYS:
        return (_SPREADSHEET_EPOCH + timedelta(int(cell))).date().isoformat()
    return re.sub(r"[T ]0?0:00(:00)?$", "", cell)


def _across_midnight(times: list[tuple[float, int]]) -> list[tuple[float, int]]:
    """Clock times with no date go on into the next day, if the rows are otherwise in order."""
    steps = [b - a for (a, _), (b, _) in pairwise(times)]
    for sign in (1, -1):
        if all(0 < sign * step % _DAY_S < _DAY_S / 4 for step in steps):
            offsets = accumulate((sign * (sign * step % _DAY_S) for step in steps), initial=0.0)
            return [(offset, clock) for offset, (_, clock) in zip(offsets, times, strict=True)]
    return times


def _time(row: int, cell: str, day_first: bool, year_first: bool) -> tuple[float, int]:
    """Seconds since some epoch, and since midnight."""
    if _NUMBER.fullmatch(cell):
        at_s = float(cell.replace(",", "."))
        if at_s < 1e8:
            at_s *= _DAY_S if int(at_s) in _SPREADSHEET_DAYS or not at_s.is_integer() else 60
        while at_s >= 1e11:
            at_s /= 1000
        return at_s, round(at_s / 60) * 60 % _DAY_S
    try:
        moment = _moment(cell, day_first, year_first)
    except (ValueError, OverflowError):
        remedy = "Write the time as 2026-03-01 09:00, or name its column with --time-field"
        raise CellError(row, cell, remedy) from None
    at_s = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return at_s, moment.hour * 3600 + moment.minute * 60


def _moment(cell: str, day_first: bool, year_first: bool) -> datetime:
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(cell)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a zone's name that it does not know changes no gap
        return parser.parse(cell[:80], default=_ANY_DAY, dayfirst=day_first, yearfirst=year_first)
