"""One assignment of one partition: what is unfinished, what may be sent, what may be committed.

A record is *open* until its result may go out, then *sent* until the broker has it, then *done*.
"""

import heapq
from collections import OrderedDict, deque

from worker.delivery.commit_point import SPAN, CommitPoint, Suspect
from worker.delivery.job import Job
from worker.delivery.records import Record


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
        self.first_end: int | None = None  # no earlier owner can have read past it
        self.open: OrderedDict[int, Job] = OrderedDict()
        self.sent: dict[int, Job] = {}
        self.held_bytes = 0
        self.restart_count = start.restart_count
        self.suspect: Suspect | None = start.suspect
        self.progress_offset: int | None = None  # passing it clears `restart_count`
        self._done = set(start.done)
        self._by_id: dict[str, deque[Job]] = {}
        self._too_far: list[int] = []

    def enter(self, record: Record, now: float) -> Job | None:
        """A job for the record, unless an earlier owner finished it."""
        self.next_offset = record.offset + 1
        if record.offset in self._done:
            return None
        job = self.open[record.offset] = Job(record, self, now)
        self.held_bytes += _size(record)
        return job

    def reach_end(self, offset: int) -> None:
        """Nothing is left to read before `offset`: the rest is markers, aborted or deleted."""
        self.next_offset = max(self.next_offset, offset)
        if self.first_end is None:
            self.first_end = offset

    def keep_order(self, job: Job, ticket_id: str) -> None:
        """Call in offset order. The job's result then waits for earlier ones of that ID."""
        job.ordered_by = ticket_id
        self._by_id.setdefault(ticket_id, deque()).append(job)

    def resolve(self, job: Job) -> list[Job]:
        """The job's outcome is known. Returns the jobs that may now be sent, in order."""
        job.resolved = True
        released: list[Job] = []
        self._release_from(job, released)
        while self._too_far and self._too_far[0] < self._oldest_open() + SPAN:
            self._release_from(self.open[heapq.heappop(self._too_far)], released)
        return released

    def finish(self, job: Job) -> None:
        """The broker has the job's result for good."""
        del self.sent[job.record.offset]
        self._done.add(job.record.offset)
        self.held_bytes -= _size(job.record)

    def commit_point(self, *, with_sent: bool) -> CommitPoint:
        """What to commit. Only a transaction that holds the sent results may count them."""
        unfinished = min(self._oldest_open(), min(self.sent, default=self.next_offset))
        self._done = {offset for offset in self._done if offset >= unfinished}
        offset = self._oldest_open() if with_sent else unfinished
        done = self._done | self.sent.keys() if with_sent else self._done
        if self.progress_offset is not None and offset > self.progress_offset:
            self.restart_count = 0
        return CommitPoint(
            offset,
            frozenset(other for other in done if offset <= other < offset + SPAN),
            self.restart_count,
            self.suspect if self.suspect and self.suspect.offset >= offset else None,
        )

    def _oldest_open(self) -> int:
        return next(iter(self.open), self.next_offset)

    def _release_from(self, job: Job, released: list[Job]) -> None:
        queue = deque([job]) if job.ordered_by is None else self._by_id[job.ordered_by]
        if queue[0] is not job:
            return
        while queue and queue[0].resolved:
            offset = queue[0].record.offset
            if offset >= self._oldest_open() + SPAN:
                # No commit point could record it yet, so the next owner would repeat it.
                heapq.heappush(self._too_far, offset)
                return
            self.sent[offset] = self.open.pop(offset)
            released.append(queue.popleft())
        if not queue and job.ordered_by is not None:
            del self._by_id[job.ordered_by]


def _size(record: Record) -> int:
    size = len(record.value or b"") + len(record.key or b"")
    for name, value in record.headers or ():
        size += len(name) + len(value or b"")
    return size
