"""Decides which tickets run next. Ask it only when the device has room for a batch."""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, count
from operator import mul
from typing import Annotated, Generic, Literal, Protocol, Self, TypeVar

import msgspec

BUCKET_BOUNDS = (16, 32, 64, 128, 256, 512)
BUCKET_NAMES = (*map(str, BUCKET_BOUNDS), "longer")


DEFAULT_LANE = "default"


class Lane(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(pattern=r"^[\w.-]{1,40}\Z")]
    topics: tuple[str, ...] = ()
    match: tuple[str, str] | None = None  # a field's path, and the value it must have
    max_wait_ms: Annotated[float, msgspec.Meta(ge=0, le=60_000)] | None = None  # or the worker's
    # Of device time, reserved for as long as the lane has work.
    share: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.1


class Waiting(Protocol):
    """What scheduling needs to know of a job: one or more tickets of one bucket."""

    lengths: Sequence[int]  # in tokens
    lane: str
    arrived_s: float
    deadline_s: float | None

    def split(self, count: int) -> tuple[Self, Self]:
        """Its first `count` tickets, and the rest."""


W = TypeVar("W", bound=Waiting)


def bucket_of(tokens: int) -> str:
    return BUCKET_NAMES[bisect_left(BUCKET_BOUNDS, tokens)]


@dataclass
class Bucket(Generic[W]):
    name: str
    # By due time, which is arrival order unless a deadline brings a ticket forward.
    heap: list[tuple[float, int, W]] = field(default_factory=list)
    size: int = 0
    tokens: int = 0


class _Queue(Generic[W]):
    """One lane's waiting tickets, in buckets of similar length."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.buckets = [Bucket[W](name) for name in BUCKET_NAMES]
        self.size = self.tokens = 0
        self.owed_tokens = 0.0  # its share of what ran while it had work, less what it got
        self._order = count()

    def push(self, job: W, due_s: float) -> None:
        bucket = self.buckets[bisect_left(BUCKET_BOUNDS, job.lengths[0])]
        heapq.heappush(bucket.heap, (due_s, next(self._order), job))
        self._count(bucket, len(job.lengths), sum(job.lengths))

    def pop(self, bucket: Bucket[W], most: int) -> W:
        """Up to `most` tickets of the bucket's first job. The rest keep their place."""
        due_s, order, job = bucket.heap[0]
        if most < len(job.lengths):
            job, rest = job.split(most)
            bucket.heap[0] = due_s, order, rest
        else:
            heapq.heappop(bucket.heap)
        self._count(bucket, -len(job.lengths), -sum(job.lengths))
        return job

    def oldest_first(self) -> list[Bucket[W]]:
        return sorted((b for b in self.buckets if b.heap), key=lambda bucket: bucket.heap[0])

    def remove(self, unwanted: Callable[[W], bool]) -> list[W]:
        entries = sorted(entry for bucket in self.buckets for entry in bucket.heap)
        self.buckets = [Bucket[W](name) for name in BUCKET_NAMES]
        self.size = self.tokens = 0
        for due_s, _, job in entries:
            if not unwanted(job):
                self.push(job, due_s)
        return [job for _, _, job in entries if unwanted(job)]

    def _count(self, bucket: Bucket[W], size: int, tokens: int) -> None:
        bucket.size += size
        bucket.tokens += tokens
        self.size += size
        self.tokens += tokens


CloseReason = Literal["size", "tokens", "age", "deadline", "drain", "retry", "quarantine", "sample"]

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

    def as_settings(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if name != "pads"}


@dataclass(eq=False)
class MicroBatch(Generic[W]):
    jobs: list[W]
    lane: str
    bucket: str
    reason: CloseReason
    lengths: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.lengths = list(chain.from_iterable(job.lengths for job in self.jobs))

    @property
    def size(self) -> int:
        return len(self.lengths)

    def processed_tokens(self, pads: bool) -> int:
        return len(self.lengths) * max(self.lengths) if pads else sum(self.lengths)


class Scheduler(Generic[W]):
    def __init__(self, limits: Limits, lanes: Sequence[Lane] = (Lane(DEFAULT_LANE),)) -> None:
        self.limits = limits
        self.token_ceiling = math.inf  # lowered while the device is short of memory
        self.draining = False  # nothing more will come, so waiting is of no use
        self._queues = {lane.name: _Queue[W](lane) for lane in lanes}
        self._first_lane = lanes[0].name
        self._recent_s = self._recent_tokens = 0.0

    def add(self, job: W) -> None:
        queue = self._queues[job.lane]
        due_s = job.arrived_s + self._wait_s(queue.lane)
        if job.deadline_s is not None:
            # Leave time for its own batch and the one ahead, and for the result's delivery.
            tokens = max(sum(job.lengths), self._token_budget(queue))
            needed_s = 2 * tokens * self._seconds_per_token() + _DEADLINE_MARGIN_S
            due_s = min(due_s, job.deadline_s - needed_s)
        queue.push(job, due_s)

    def next_batch(self, now: float) -> MicroBatch[W] | None:
        ready = [
            (queue, *found)
            for queue in self._queues.values()
            if queue.size and (found := self._ready_bucket(queue, now))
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
        buckets = chain.from_iterable(queue.buckets for queue in self._queues.values())
        return min((b.heap[0][0] for b in buckets if b.heap), default=math.inf)

    def waiting_work_s(self) -> float:
        """How long one stream would take over all that waits, at its recent pace."""
        tokens = sum(queue.tokens for queue in self._queues.values())
        return tokens * self._seconds_per_token()

    def observe(self, tokens: int, seconds: float) -> None:
        """Learn the device's pace from a finished batch."""
        self._recent_s = self._recent_s * _SMOOTHING + seconds
        self._recent_tokens = self._recent_tokens * _SMOOTHING + tokens

    def remove(self, unwanted: Callable[[W], bool]) -> list[W]:
        return [t for queue in self._queues.values() for t in queue.remove(unwanted)]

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
        for bucket in queue.oldest_first():
            # Without padding any lengths can share a batch, so the whole lane counts.
            size = bucket.size if self.limits.pads else queue.size
            tokens = bucket.tokens if self.limits.pads else queue.tokens
            if size >= self.limits.max_batch_size:
                return bucket, "size"
            if tokens >= budget:
                return bucket, "tokens"
            due_s, _, oldest = bucket.heap[0]
            if now >= due_s:
                aged = now >= oldest.arrived_s + self._wait_s(queue.lane)
                return bucket, "age" if aged else "deadline"
            if self.draining:
                return bucket, "drain"
        return None

    def _take(self, queue: _Queue[W], lead: Bucket[W]) -> list[W]:
        budget, pads = self._token_budget(queue), self.limits.pads
        jobs: list[W] = []
        size = total = longest = 0
        for bucket in [lead] if pads else [lead, *queue.oldest_first()]:
            while bucket.heap and (room := self.limits.max_batch_size - size):
                # What the batch would cost before the job's first ticket, and after each.
                lengths = bucket.heap[0][2].lengths[:room]
                if pads:
                    costs = list(map(mul, count(size), accumulate(lengths, max, initial=longest)))
                else:
                    costs = list(accumulate(lengths, initial=total))
                if (fitting := bisect_right(costs, budget) - 1) < 1 and jobs:
                    break
                jobs.append(job := queue.pop(bucket, max(1, fitting)))  # if over, alone
                size, total = size + len(job.lengths), total + sum(job.lengths)
                longest = max(longest, *job.lengths) if pads else 0
        return jobs
