"""A stretch of load, counted or recorded, from which one replica's arrivals can be drawn."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from worker.capacity.texts import token_counts
from worker.core.records import Record, Rejection, Skipped, Tombstone
from worker.errors import UsageError
from worker.messages.decode import Decoder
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
    return load_stored("trace", path, lambda document: msgspec.convert(document, Trace))
