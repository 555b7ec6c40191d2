"""Decides which tickets run next. Ask it only when the device has room for a batch."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from operator import attrgetter
from typing import Generic, Literal

from worker.batching.buckets import Bucket, Buckets, W, tokens_of
from worker.settings.lanes import DEFAULT_LANE, Lane

CloseReason = Literal["size", "tokens", "age", "deadline", "drain", "retry", "quarantine"]

# The longest that one batch of a later lane should keep an earlier lane's ticket waiting.
YIELD_WITHIN_S = 0.05
_SMOOTHING = 0.9
_DEADLINE_MARGIN_S = 0.02
_TIMING = attrgetter("lane", "arrived_s", "deadline_s")


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    max_batch_tokens: int
    max_wait_ms: float
    pads: bool = False


@dataclass(eq=False)
class MicroBatch(Generic[W]):
    tickets: list[W]
    lane: str
    bucket: str
    reason: CloseReason
    lengths: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.lengths = list(map(tokens_of, self.tickets))

    @property
    def useful_tokens(self) -> int:
        return sum(self.lengths)

    def processed_tokens(self, pads: bool) -> int:
        return len(self.lengths) * max(self.lengths) if pads else sum(self.lengths)


@dataclass
class _Queue(Generic[W]):
    lane: Lane
    buckets: Buckets[W] = field(default_factory=Buckets)
    owed_tokens: float = 0  # its share of what ran while it had work, less what it got


class Scheduler(Generic[W]):
    def __init__(self, limits: Limits, lanes: Sequence[Lane] = (Lane(DEFAULT_LANE),)) -> None:
        self.limits = limits
        self.token_ceiling = math.inf  # lowered while the device is short of memory
        self.draining = False  # nothing more will come, so waiting is of no use
        self._queues = {lane.name: _Queue[W](lane) for lane in lanes}
        self._first_lane = lanes[0].name
        self._recent_s = self._recent_tokens = 0.0

    def __len__(self) -> int:
        return sum(queue.buckets.size for queue in self._queues.values())

    def set_limits(self, limits: Limits) -> None:
        self.limits = limits

    def set_draining(self, draining: bool) -> None:
        self.draining = draining

    def add(self, *tickets: W) -> None:
        for (lane, arrived_s, deadline_s), alike in groupby(tickets, _TIMING):
            queue = self._queues[lane]
            due_s = arrived_s + self._wait_s(queue.lane)
            if deadline_s is None:
                queue.buckets.push(alike, due_s)
                continue
            for ticket in alike:
                # Leave time for its own batch and the one ahead, and for the result's delivery.
                tokens = max(ticket.tokens, self._token_budget(queue))
                needed_s = 2 * tokens * self._seconds_per_token() + _DEADLINE_MARGIN_S
                queue.buckets.push([ticket], min(due_s, deadline_s - needed_s))

    def next_batch(self, now: float) -> MicroBatch[W] | None:
        ready = [
            (queue, *found)
            for queue in self._queues.values()
            if queue.buckets.size and (found := self._ready_bucket(queue, now))
        ]
        if not ready:
            return None
        most_owed = max(ready, key=lambda candidate: candidate[0].owed_tokens)
        queue, bucket, reason = most_owed if most_owed[0].owed_tokens > 0 else ready[0]
        batch = MicroBatch(self._take(queue, bucket), queue.lane.name, bucket.name, reason)
        cost = batch.processed_tokens(self.limits.pads)
        for waiting, _, _ in ready:
            waiting.owed_tokens += waiting.lane.share * cost
        # Spare capacity is free: a lane never owes more than its last batch.
        queue.owed_tokens = max(queue.owed_tokens - cost, -cost)
        return batch

    def next_due_s(self) -> float:
        """When a bucket that is not full becomes ready; infinity if nothing waits."""
        return min(b.due_s for queue in self._queues.values() for b in queue.buckets.all)

    def observe(self, tokens: int, seconds: float) -> None:
        """Learn the device's pace from a finished batch."""
        self._recent_s = self._recent_s * _SMOOTHING + seconds
        self._recent_tokens = self._recent_tokens * _SMOOTHING + tokens

    def remove(self, unwanted: Callable[[W], bool]) -> list[W]:
        return [t for queue in self._queues.values() for t in queue.buckets.remove(unwanted)]

    def _seconds_per_token(self) -> float:
        return self._recent_s / self._recent_tokens if self._recent_tokens else 0.0

    def _wait_s(self, lane: Lane) -> float:
        return (self.limits.max_wait_ms if lane.max_wait_ms is None else lane.max_wait_ms) / 1000

    def _token_budget(self, queue: _Queue[W]) -> float:
        budget = min(self.limits.max_batch_tokens, self.token_ceiling)
        if queue.lane.name != self._first_lane and (pace := self._seconds_per_token()):
            # The floor keeps a slow device's batches from shrinking until they waste it.
            budget = min(budget, max(YIELD_WITHIN_S / pace, budget / 8))
        return budget

    def _ready_bucket(self, queue: _Queue[W], now: float) -> tuple[Bucket[W], CloseReason] | None:
        budget = self._token_budget(queue)
        for bucket in queue.buckets.oldest_first():
            # Without padding any lengths can share a batch, so the whole lane counts.
            size = len(bucket.tickets) if self.limits.pads else queue.buckets.size
            tokens = bucket.tokens if self.limits.pads else queue.buckets.tokens
            if size >= self.limits.max_batch_size:
                return bucket, "size"
            if tokens >= budget:
                return bucket, "tokens"
            if now >= bucket.due_s:
                aged = now >= bucket.tickets[0].arrived_s + self._wait_s(queue.lane)
                return bucket, "age" if aged else "deadline"
            if self.draining:
                return bucket, "drain"
        return None

    def _take(self, queue: _Queue[W], lead: Bucket[W]) -> list[W]:
        buckets, tokens_left = queue.buckets, self._token_budget(queue)
        if self.limits.pads:
            return buckets.pop(lead, max(1, self._padded_count(lead, tokens_left)))
        tickets: list[W] = []
        for bucket in [lead, *(b for b in buckets.oldest_first() if b is not lead)]:
            room = self.limits.max_batch_size - len(tickets)
            totals = list(accumulate(map(tokens_of, bucket.tickets[:room])))
            # A ticket over the budget runs alone.
            if count := max(bisect_right(totals, tokens_left), not tickets):
                tickets += buckets.pop(bucket, count)
                tokens_left -= totals[count - 1]
        return tickets

    def _padded_count(self, bucket: Bucket[W], budget: float) -> int:
        first = bucket.tickets[: self.limits.max_batch_size]
        longest = accumulate(map(tokens_of, first), max)
        return bisect_right([size * tokens for size, tokens in enumerate(longest, 1)], budget)
