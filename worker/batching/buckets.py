"""One lane's waiting tickets, in buckets of similar length."""

import heapq
import itertools
import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

BUCKET_BOUNDS = (16, 32, 64, 128, 256, 512)
BUCKET_NAMES = (*map(str, BUCKET_BOUNDS), "longer")


class Waiting(Protocol):
    """What scheduling needs to know of a ticket."""

    tokens: int
    lane: str
    arrived_s: float
    deadline_s: float | None


W = TypeVar("W", bound=Waiting)


def bucket_of(tokens: int) -> str:
    return BUCKET_NAMES[bisect_left(BUCKET_BOUNDS, tokens)]


@dataclass
class Bucket(Generic[W]):
    name: str
    # By due time, which is arrival order unless a deadline brings a ticket forward.
    heap: list[tuple[float, int, W]] = field(default_factory=list)
    tokens: int = 0

    @property
    def due_s(self) -> float:
        return self.heap[0][0] if self.heap else math.inf

    @property
    def first(self) -> W:
        return self.heap[0][2]


class Buckets(Generic[W]):
    def __init__(self) -> None:
        self.all = [Bucket[W](name) for name in BUCKET_NAMES]
        self.size = 0
        self.tokens = 0
        self._order = itertools.count()

    def push(self, ticket: W, due_s: float) -> None:
        bucket = self.all[bisect_left(BUCKET_BOUNDS, ticket.tokens)]
        heapq.heappush(bucket.heap, (due_s, next(self._order), ticket))
        bucket.tokens += ticket.tokens
        self.size += 1
        self.tokens += ticket.tokens

    def pop(self, bucket: Bucket[W]) -> W:
        ticket = heapq.heappop(bucket.heap)[2]
        bucket.tokens -= ticket.tokens
        self.size -= 1
        self.tokens -= ticket.tokens
        return ticket

    def oldest_first(self) -> list[Bucket[W]]:
        return sorted((b for b in self.all if b.heap), key=lambda bucket: bucket.heap[0])

    def remove(self, unwanted: Callable[[W], bool]) -> list[W]:
        entries = sorted(entry for bucket in self.all for entry in bucket.heap)
        self.all = [Bucket[W](name) for name in BUCKET_NAMES]
        self.size = self.tokens = 0
        removed = []
        for due_s, _, ticket in entries:
            if unwanted(ticket):
                removed.append(ticket)
            else:
                self.push(ticket, due_s)
        return removed
