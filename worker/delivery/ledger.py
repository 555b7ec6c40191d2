"""One assignment of one partition: what is unfinished, what may be sent, what may be committed.

A record is *open* until its result may go out, then *sent* until the broker has it, then *done*.
The records of one read are one range of offsets, with a byte of state for each.
"""

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress, count, repeat
from operator import attrgetter
from typing import Any

from worker.delivery.commit_point import NO_EPOCH, SPAN, CommitPoint, Suspect
from worker.delivery.job import Job
from worker.delivery.records import Record, Ticket, Tombstone

_OPEN, _SENT, _DONE = range(3)
_ONLY_DONE = bytes.maketrans(bytes([_SENT]), b"\0")


@dataclass(slots=True, eq=False)
class OffsetRange:
    ledger: "Ledger"
    offsets: Sequence[int]  # ascending
    states: bytearray
    size: int  # of its records, in bytes
    arrived_s: float

    @property
    def is_done(self) -> bool:
        return _OPEN not in self.states and _SENT not in self.states


class Ledger:
    def __init__(self, topic: str, partition: int, start: CommitPoint, *, stored: bool) -> None:
        """`stored` says whether the broker already holds `start`."""
        self.topic = topic
        self.partition = partition
        self.owned = True
        self.inherited = start
        self.committed = start if stored else None
        self.committed_offset = start.offset  # outlasts `committed`, which a refusal clears
        self.next_offset = start.offset
        self.leader_epoch = start.leader_epoch
        self._last_inherited = max(start.done, default=-1)
        self.first_end: int | None = None  # no earlier owner can have read past it
        self.open_count = self.sent_count = self.held_bytes = 0
        self.restart_count = start.restart_count
        self.suspect: Suspect | None = start.suspect
        self.progress_offset: int | None = None  # a commit past it clears the restart count
        self._ranges: deque[OffsetRange] = deque()  # from the first that is not done
        self._open_ranges: deque[OffsetRange] = deque()  # from the first with an open record
        self._newest_of_id: dict[str | None, Job] = {}  # among the open records
        self._too_far: list[tuple[int, Job]] = []

    @property
    def oldest_arrival_s(self) -> float | None:
        """Of the unfinished records."""
        return self._ranges[0].arrived_s if self._ranges else None

    def enter(self, records: Sequence[Record], now: float) -> list[Job]:
        """A job for each of one or more records, except those that an earlier owner finished."""
        self.next_offset = records[-1].offset + 1
        if done := self.inherited.done:
            records = [record for record in records if record.offset not in done]
        if not records:
            return []
        offsets: Sequence[int] = range(records[0].offset, records[-1].offset + 1)
        if len(offsets) != len(records):
            offsets = [record.offset for record in records]
        entered = OffsetRange(self, offsets, bytearray(len(records)), _size(records), now)
        self._ranges.append(entered)
        self._open_ranges.append(entered)
        self.open_count += len(records)
        self.held_bytes += entered.size
        return list(map(Job, records, repeat(self), repeat(entered), count(), repeat(now)))

    def begin_epoch(self, leader_epoch: int, offset: int) -> None:
        """Call before entering the record at `offset`, which a newer leader wrote."""
        if offset <= self._last_inherited:
            if self.leader_epoch == NO_EPOCH:
                return  # the earlier owner did not say, and may have read later epochs too
            # No earlier owner has seen it, so what they finished here was in a log that is cut.
            done = frozenset(other for other in self.inherited.done if other < offset)
            self.inherited = replace(self.inherited, done=done)
        self.leader_epoch = leader_epoch

    def reach_end(self, offset: int) -> None:
        """Nothing is left to read before `offset`: the rest is markers, aborted or deleted."""
        self.next_offset = max(self.next_offset, offset)
        if self.first_end is None:
            self.first_end = offset

    def keep_order(self, jobs: Iterable[Job]) -> None:
        """Call in offset order. A job's result then waits for the earlier ones of its ID."""
        newest = self._newest_of_id
        for job in jobs:
            content = job.content
            if type(content) is Ticket or type(content) is Tombstone:
                job.ordered_by = ticket_id = content.id
                if ticket_id in newest:
                    newest[ticket_id].next_of_id, job.waits_for_earlier = job, True
                newest[ticket_id] = job

    def resolve(self, jobs: Sequence[Job]) -> list[Job]:
        """The jobs' outcomes are known. Returns the jobs that may now be sent, in order."""
        for job in jobs:
            job.resolved = True
        released = self._release([job for job in jobs if not job.waits_for_earlier])
        while self._too_far and self._too_far[0][0] < self._oldest_open() + SPAN:
            released += self._release([heapq.heappop(self._too_far)[1]])
        return released

    def commit_point(self, *, with_sent: bool) -> CommitPoint:
        """What to commit. Only a transaction that holds the sent results may count them."""
        offset = self._oldest_open() if with_sent else self._oldest_unfinished()
        listable = range(offset, offset + SPAN)
        done = set(self.inherited.done)
        for entered in self._open_ranges if with_sent else self._ranges:
            states = entered.states if with_sent else entered.states.translate(_ONLY_DONE)
            done.update(compress(entered.offsets, states))
        progressed = self.progress_offset is not None and offset > self.progress_offset
        return CommitPoint(
            offset,
            frozenset(filter(listable.__contains__, done)),
            0 if progressed else self.restart_count,
            self.suspect if self.suspect and self.suspect.offset >= offset else None,
            leader_epoch=self.leader_epoch,
        )

    def _oldest_open(self) -> int:
        if not self._open_ranges:
            return self.next_offset
        first = self._open_ranges[0]
        return first.offsets[first.states.index(_OPEN)]

    def _oldest_unfinished(self) -> int:
        if not self._ranges:
            return self.next_offset
        first = self._ranges[0]
        return first.offsets[first.states.translate(_ONLY_DONE).index(0)]

    def _release(self, ready: list[Job]) -> list[Job]:
        released, newest = [], self._newest_of_id
        listable_below = self._oldest_open() + SPAN
        for job in ready:  # which grows, by the jobs that waited for these
            if job.record.offset >= listable_below:
                # No commit could list it as done yet, so the next owner would repeat it.
                heapq.heappush(self._too_far, (job.record.offset, job))
                continue
            job.range.states[job.index] = _SENT
            released.append(job)
            if (later := job.next_of_id) is None:
                newest.pop(job.ordered_by, None)
            else:
                later.waits_for_earlier, job.next_of_id = False, None
                if later.resolved:
                    ready.append(later)
        self.open_count -= len(released)
        self.sent_count += len(released)
        while self._open_ranges and _OPEN not in self._open_ranges[0].states:
            self._open_ranges.popleft()
        return released

    def _count_finished(self, entered: OffsetRange, records: int) -> None:
        self.sent_count -= records
        if entered.is_done:
            self.held_bytes -= entered.size
            while self._ranges and self._ranges[0].is_done:
                self._ranges.popleft()


def is_open(job: Job) -> bool:
    return job.range.states[job.index] == _OPEN


def finish(jobs: Sequence[Job]) -> None:
    """The broker has these jobs' results for good. They may be of any partitions."""
    for job in jobs:
        job.range.states[job.index] = _DONE
    for entered, records in Counter(map(attrgetter("range"), jobs)).items():
        entered.ledger._count_finished(entered, records)


def _size(records: Sequence[Record]) -> int:
    def given(field: str) -> Iterable[Any]:
        return filter(None, map(attrgetter(field), records))

    size = sum(map(len, given("value"))) + sum(map(len, given("key")))
    return size + sum(len(n) + len(v or b"") for headers in given("headers") for n, v in headers)
