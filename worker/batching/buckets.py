"""One lane's waiting tickets, in buckets of similar length."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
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
tokens_of: Callable[[Waiting], int] = attrgetter("tokens")


def bucket_of(tokens: int) -> str:
    return BUCKET_NAMES[bisect_left(BUCKET_BOUNDS, tokens)]


@dataclass
class Bucket(Generic[W]):
    name: str
    # By due time, which is arrival order unless a deadline brings a ticket forward.
    tickets: list[W] = field(default_factory=list)
    due_times_s: list[float] = field(default_factory=list)
    serials: list[int] = field(default_factory=list)  # which settle a tie between buckets
    tokens: int = 0

    @property
    def due_s(self) -> float:
        return self.due_times_s[0] if self.tickets else math.inf


class Buckets(Generic[W]):
    def __init__(self) -> None:
        self.all = [Bucket[W](name) for name in BUCKET_NAMES]
        self.size = 0
        self.tokens = 0
        self._serial = 0

    def push(self, tickets: Iterable[W], due_s: float) -> None:
        buckets, serial, total = self.all, self._serial, 0
        for ticket in tickets:
            tokens = ticket.tokens
            bucket = buckets[bisect_left(BUCKET_BOUNDS, tokens)]
            due_times_s = bucket.due_times_s
            if due_times_s and due_s < due_times_s[-1]:
                place = bisect_right(due_times_s, due_s)
                due_times_s.insert(place, due_s)
                bucket.tickets.insert(place, ticket)
                bucket.serials.insert(place, serial)
            else:
                due_times_s.append(due_s)
                bucket.tickets.append(ticket)
                bucket.serials.append(serial)
            bucket.tokens += tokens
            serial, total = serial + 1, total + tokens
        self.size += serial - self._serial
        self._serial = serial
        self.tokens += total

    def pop(self, bucket: Bucket[W], count: int) -> list[W]:
        tickets = bucket.tickets[:count]
        del bucket.tickets[:count], bucket.due_times_s[:count], bucket.serials[:count]
        tokens = sum(map(tokens_of, tickets))
        bucket.tokens -= tokens
        self.size -= len(tickets)
        self.tokens -= tokens
        return tickets

    def oldest_first(self) -> list[Bucket[W]]:
        filled = [bucket for bucket in self.all if bucket.tickets]
        return sorted(filled, key=lambda bucket: (bucket.due_times_s[0], bucket.serials[0]))

    def remove(self, unwanted: Callable[[W], bool]) -> list[W]:
        entries = [
            e for b in self.all for e in zip(b.due_times_s, b.serials, b.tickets, strict=True)
        ]
        self.all = [Bucket[W](name) for name in BUCKET_NAMES]
        self.size = self.tokens = 0
        removed = []
        for due_s, _, ticket in sorted(entries):
            if unwanted(ticket):
                removed.append(ticket)
            else:
                self.push([ticket], due_s)
        return removed
