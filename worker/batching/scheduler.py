"""Decides which tickets run next. Ask it only when the device has room for a batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal

from worker.batching.buckets import Bucket, Buckets, W
from worker.settings.lanes import DEFAULT_LANE, Lane

CloseReason = Literal["size", "tokens", "age", "deadline", "drain", "retry", "quarantine"]

# The longest that one batch of a later lane should keep an earlier lane's ticket waiting.
YIELD_WITHIN_S = 0.05
_SMOOTHING = 0.9
_DEADLINE_MARGIN_S = 0.02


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

    @property
    def useful_tokens(self) -> int:
        return sum(ticket.tokens for ticket in self.tickets)

    def processed_tokens(self, pads: bool) -> int:
        if pads:
            return len(self.tickets) * max(ticket.tokens for ticket in self.tickets)
        return self.useful_tokens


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

    def add(self, ticket: W) -> None:
        queue = self._queues[ticket.lane]
        due_s = ticket.arrived_s + self._wait_s(queue.lane)
        if ticket.deadline_s is not None:
            # Leave time for its own batch and the one ahead, and for the result's delivery.
            tokens = max(ticket.tokens, self._token_budget(queue))
            needed_s = 2 * tokens * self._seconds_per_token() + _DEADLINE_MARGIN_S
            due_s = min(due_s, ticket.deadline_s - needed_s)
        queue.buckets.push(ticket, due_s)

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
            size = len(bucket.heap) if self.limits.pads else queue.buckets.size
            tokens = bucket.tokens if self.limits.pads else queue.buckets.tokens
            if size >= self.limits.max_batch_size:
                return bucket, "size"
            if tokens >= budget:
                return bucket, "tokens"
            if now >= bucket.due_s:
                aged = now >= bucket.first.arrived_s + self._wait_s(queue.lane)
                return bucket, "age" if aged else "deadline"
            if self.draining:
                return bucket, "drain"
        return None

    def _take(self, queue: _Queue[W], lead: Bucket[W]) -> list[W]:
        budget, pads = self._token_budget(queue), self.limits.pads
        tickets = [queue.buckets.pop(lead)]
        total = longest = tickets[0].tokens
        for bucket in [lead] if pads else [lead, *queue.buckets.oldest_first()]:
            while bucket.heap and len(tickets) < self.limits.max_batch_size:
                tokens = bucket.first.tokens
                cost = (len(tickets) + 1) * max(longest, tokens) if pads else total + tokens
                if cost > budget:
                    break
                tickets.append(queue.buckets.pop(bucket))
                total, longest = total + tokens, max(longest, tokens)
        return tickets
