"""For each partition: what is unfinished, what may be sent, what may be committed.

A record is *open* until its result may go out, then *sent* until the broker has it, then *done*.
The records of one read are one range of offsets, with a byte of state for each.

From the top: a commit point and its stored form, one partition's ledger, the order of an ID's
results, all ledgers together, and the acknowledgements that finish a job.
"""

import base64
import heapq
import zlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple

import orjson

from worker.core.records import Job, Records, Tombstone, one_by_one
from worker.errors import StopError

FORMAT_VERSION = 1
# Offsets past the committed one that a commit point can mark as done. The bitmap is 2 KiB at
# worst, which in base64 stays inside the 4,095 bytes that a broker stores by default.
SPAN = 16_384
READS_BYTES = 700  # what that leaves, with room to spare, for how the worker reads tickets
NO_EPOCH = -1


class Suspect(NamedTuple):
    """The ticket that is running alone, and how often it has been started that way."""

    offset: int
    tries: int


class Group(NamedTuple):
    """The only tickets of their partition that are running."""

    last_offset: int
    size: int


class Origin(NamedTuple):
    """The topic that an offset belongs to. Commits from the first release say nothing of it."""

    cluster_id: str | None = None
    topic_id: str | None = None
    first_partitions: int | None = None  # how many it had when the group began
    reads: dict[str, Any] | None = None  # how the worker reads its tickets


@dataclass(frozen=True, slots=True)
class CommitPoint:
    offset: int
    done: frozenset[int] = frozenset()  # finished already, at or past `offset`
    restart_count: int = 0  # owners in a row that ran tickets here and made no progress
    suspect: Suspect | None = None
    # The same throughout an assignment, so it never calls for a commit.
    origin: Origin = field(default=Origin(), compare=False)
    group: Group | None = field(default=None, kw_only=True)
    # The highest of the records read. Kafka has a field for it, so it is not in the metadata.
    leader_epoch: int = field(default=NO_EPOCH, compare=False, kw_only=True)

    def metadata(self) -> str:
        stored: dict[str, object] = {"ticket_worker": FORMAT_VERSION, "at": self.offset}
        if self.done:
            bitmap = bytearray((max(self.done) - self.offset) // 8 + 1)
            for offset in self.done:
                byte, bit = divmod(offset - self.offset, 8)
                bitmap[byte] |= 1 << bit
            stored["done"] = base64.b64encode(zlib.compress(bitmap)).decode()
        if self.restart_count:
            stored["starts"] = self.restart_count
        if self.suspect:
            stored["suspect"] = list(self.suspect)
        if self.group:
            stored["group"] = list(self.group)
        stored |= {key: value for key, value in self.origin._asdict().items() if value is not None}
        return orjson.dumps(stored).decode()

    @classmethod
    def from_commit(cls, offset: int, metadata: str | None) -> "CommitPoint":
        """Another program's metadata, or ours left beside a moved offset, says nothing."""
        try:
            stored = orjson.loads(metadata or "")
            version = int(stored["ticket_worker"])
        except (ValueError, KeyError, TypeError):
            return cls(offset)
        if version > FORMAT_VERSION:
            raise StopError(
                f"The group's offsets carry metadata of format {version}, and this worker reads "
                f"up to {FORMAT_VERSION}. Upgrade it, or reset the group's offsets."
            )
        if stored.get("at") != offset:
            return cls(offset)
        try:
            bitmap = zlib.decompress(base64.b64decode(stored["done"])) if "done" in stored else b""
            done = frozenset(
                offset + 8 * index + bit
                for index, byte in enumerate(bitmap[: SPAN // 8])
                for bit in range(8)
                if byte >> bit & 1
            )
            suspect = Suspect(*map(int, stored["suspect"])) if "suspect" in stored else None
            group = Group(*map(int, stored["group"])) if "group" in stored else None
            count = int(stored["first_partitions"]) if "first_partitions" in stored else None
            ids = stored.get("cluster_id"), stored.get("topic_id")
            origin = Origin(*ids, count, stored.get("reads"))
            return cls(offset, done, int(stored.get("starts", 0)), suspect, origin, group=group)
        except (ValueError, TypeError, zlib.error):
            raise StopError(
                f"The metadata committed with offset {offset} is damaged. Reset the group to its "
                "current offsets to clear it; some labels may then be repeated."
            ) from None


MAX_HELD_BYTES = 64 << 20
MAX_TRANSACTION_WRITES = 16_384
_OPEN, _SENT, _DONE = range(3)
_ONLY_DONE = bytes.maketrans(bytes([_SENT]), b"\0")
_NO_RECORDS = Records("", 0, (), (), (), (), ())


@dataclass(slots=True, eq=False)
class OffsetRange:
    records: Records  # emptied once all are done
    offsets: Sequence[int]
    states: bytearray
    size: int  # of its records, in bytes
    arrived_s: float

    def mark(self, rows: Iterable[int], state: int) -> None:
        for row in rows:
            self.states[row] = state

    @property
    def is_done(self) -> bool:
        return _OPEN not in self.states and _SENT not in self.states


class Ledger:
    """One assignment of one partition."""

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
        self.group: Group | None = start.group
        self.progress_offset: int | None = None  # a commit past it clears the restart count
        self._ranges: deque[OffsetRange] = deque()  # from the first that is not done
        self._open_ranges: deque[OffsetRange] = deque()  # from the first with an open record
        self._order = IdOrder()
        self._too_far: list[tuple[int, Job]] = []

    @property
    def oldest_arrival_s(self) -> float | None:
        """Of the unfinished records."""
        return self._ranges[0].arrived_s if self._ranges else None

    def enter(self, records: Records, now: float) -> Job | None:
        """A job of the records, less those that an earlier owner finished."""
        self.next_offset = records.offsets[-1] + 1
        if (done := self.inherited.done) and not done.isdisjoint(records.offsets):
            rows = [row for row, offset in enumerate(records.offsets) if offset not in done]
            if not rows:
                return None
            records = records.take(rows)
        count = len(records)
        entered = OffsetRange(records, records.offsets, bytearray(count), records.size(), now)
        self._ranges.append(entered)
        self._open_ranges.append(entered)
        self.open_count += count
        self.held_bytes += entered.size
        return Job(self, entered, range(count), now)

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

    def keep_order(self, job: Job) -> None:
        """Call in offset order. A record's result then waits for the earlier ones of its ID."""
        self._order.enter(job)

    def resolve(self, job: Job) -> list[Job]:
        """The job's outcome is known. Returns the jobs that may now be sent, in order."""
        released = self._release(list(self._order.hold_back(job)))
        while self._too_far and self._too_far[0][0] < self._oldest_open() + SPAN:
            released += self._release([heapq.heappop(self._too_far)[1]])
        return released

    def finish(self, job: Job) -> None:
        """The broker has the job's results for good."""
        entered = job.range
        entered.mark(job.rows, _DONE)
        self.sent_count -= job.size
        if entered.is_done:
            self.held_bytes -= entered.size
            entered.records = _NO_RECORDS  # the range itself stays until all before it are done
            while self._ranges and self._ranges[0].is_done:
                self._ranges.popleft()

    def commit_point(self, *, with_sent: bool, but: Sequence[int] = ()) -> CommitPoint:
        """What to commit. Only a transaction that holds the sent results may count them.

        `but` lists those that it leaves to the next one.
        """
        offset = min([self._oldest_open() if with_sent else self._oldest_unfinished(), *but])
        listable = range(offset, offset + SPAN)
        done = set(self.inherited.done)
        for entered in self._open_ranges if with_sent and not but else self._ranges:
            states = entered.states if with_sent else entered.states.translate(_ONLY_DONE)
            done.update(compress(entered.offsets, states))
        done.difference_update(but)
        progressed = self.progress_offset is not None and offset > self.progress_offset
        return CommitPoint(
            offset,
            frozenset(filter(listable.__contains__, done)),
            0 if progressed else self.restart_count,
            self.suspect if self.suspect and self.suspect.offset >= offset else None,
            group=self.group if self.group and self.group.last_offset >= offset else None,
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
        released, listable_below = [], self._oldest_open() + SPAN
        for job in ready:  # which grows as it goes
            if job.range.offsets[job.rows[-1]] < listable_below:
                job.range.mark(job.rows, _SENT)
                self.open_count -= job.size
                self.sent_count += job.size
                released.append(job)
                ready += self._order.leave(job)
            elif job.size > 1:
                ready += one_by_one([job])
            else:
                # No commit could list it as done yet, so the next owner would repeat it.
                heapq.heappush(self._too_far, (job.first_offset, job))
        while self._open_ranges and _OPEN not in self._open_ranges[0].states:
            self._open_ranges.popleft()
        return released


class IdOrder:
    """An ID with one record in flight is only a member of a set, added and removed in bulk."""

    def __init__(self) -> None:
        self._in_flight: set[str | None] = set()
        self._behind: dict[str | None, deque[int]] = {}  # an ID's later offsets
        self._waiting: dict[int, Job | None] = {}  # those offsets; the job once it has an outcome

    def enter(self, job: Job) -> None:
        """Call in offset order."""
        ids = set(job.ids)
        if len(ids) == job.size and None not in ids and ids.isdisjoint(self._in_flight):
            self._in_flight |= ids
            return
        for ticket_id, offset in zip(job.ids, job.offsets, strict=True):
            if ticket_id in self._in_flight:
                self._behind.setdefault(ticket_id, deque()).append(offset)
                self._waiting[offset] = None
            elif ticket_id is not None:
                self._in_flight.add(ticket_id)

    def hold_back(self, job: Job) -> Sequence[Job]:
        """Keep the results that have an earlier one to wait for, and give back the rest."""
        if not self._waiting or self._waiting.keys().isdisjoint(job.offsets):
            return [job]
        free = []
        for place, offset in enumerate(job.offsets):
            if offset in self._waiting:
                self._waiting[offset] = job.take([place])
            else:
                free.append(place)
        return [job.take(free)] if free else []

    def leave(self, job: Job) -> list[Job]:
        """Its results are out. Returns the held ones that are next."""
        if not self._behind or self._behind.keys().isdisjoint(job.ids):
            self._in_flight.difference_update(job.ids)
            return []
        next_up = []
        for ticket_id in job.ids:
            if not (behind := self._behind.get(ticket_id)):
                self._in_flight.discard(ticket_id)
                continue
            if held := self._waiting.pop(behind.popleft()):
                next_up.append(held)
            if not behind:
                del self._behind[ticket_id]
        return next_up


@dataclass
class Commit:
    commit_points: dict[Ledger, CommitPoint]
    jobs: list[Job] = field(default_factory=list)  # the results inside a transaction
    writes: int = 0  # the records that they make, at most


class PartitionLedgers:
    """All ledgers together: the results that wait to be sent, and what the next commit holds."""

    def __init__(
        self, in_flight_limit: int, sent_multiple: int = 2, routed_topics: int = 0
    ) -> None:
        self.in_flight_limit = in_flight_limit  # open records a topic may have
        self.by_partition: dict[tuple[str, int], Ledger] = {}
        self._sent_multiple = sent_multiple  # of that limit: results that may wait for the broker
        self._routed_topics = routed_topics
        self._outbox: list[Job] = []  # results that no producer has yet
        self._left_some = False  # the last transaction had no room for them

    @property
    def backed_up(self) -> bool:
        """So many results wait that reading would stop before the next commit is due."""
        half = self._sent_multiple * self.in_flight_limit // 2
        return self._left_some or sum(job.size for job in self._outbox) >= half

    def open(self, ledger: Ledger) -> Ledger:
        self.by_partition[ledger.topic, ledger.partition] = ledger
        return ledger

    def of_topic(self, topic: str) -> list[Ledger]:
        return [ledger for ledger in self.by_partition.values() if ledger.topic == topic]

    def room(self, topic: str) -> int:
        """How many more records to read. Each topic has its own, so none hides another."""
        ledgers = self.of_topic(topic)
        if sum(ledger.held_bytes for ledger in ledgers) >= MAX_HELD_BYTES:
            return 0
        waiting = sum(ledger.sent_count for ledger in ledgers)
        if self._routed_topics:
            erasures = [job for job in self._outbox if isinstance(job.unlabelled, Tombstone)]
            waiting += self._routed_topics * sum(job.ledger.topic == topic for job in erasures)
        if waiting >= self._sent_multiple * self.in_flight_limit:
            return 0
        return max(0, self.in_flight_limit - sum(ledger.open_count for ledger in ledgers))

    def unfinished(self) -> int:
        return sum(ledger.open_count + ledger.sent_count for ledger in self.by_partition.values())

    def resolve(self, job: Job) -> None:
        self._outbox += job.ledger.resolve(job)

    def finish(self, jobs: Iterable[Job]) -> None:
        """The broker has their results for good. Their records cannot be read after this."""
        for job in jobs:
            job.ledger.finish(job)

    def take_results(self) -> list[Job]:
        """All that may be sent, in order. Report each to `finish`."""
        jobs, self._outbox = self._outbox, []
        return jobs

    def close(self, ledgers: Collection[Ledger]) -> None:
        """Forget partitions, with those of their results that no producer has yet."""
        for ledger in filter(self.holds, ledgers):
            del self.by_partition[ledger.topic, ledger.partition]
        self._outbox = [job for job in self._outbox if self.holds(job.ledger)]

    def settled(self, ledgers: Collection[Ledger]) -> bool:
        """Whether the broker knows all that was done for these partitions."""
        return all(
            not ledger.sent_count and ledger.committed == ledger.commit_point(with_sent=False)
            for ledger in ledgers
        )

    def offsets_commit(self, topics: Collection[str]) -> Commit:
        """At-least-once: the commit points that changed, counting acknowledged results only."""
        return Commit(self._changed(topics, with_sent=False))

    def transaction(
        self, topics: Collection[str], max_writes: int = MAX_TRANSACTION_WRITES
    ) -> Commit:
        """Exactly-once: the first waiting results of `topics`, and commit points that count them.

        One may be open at a time. Every result changes its partition's commit point, so the
        offsets, which are what fences a stale worker, always travel with it.
        """
        jobs, writes = [], 0
        for job in self.take_results():
            if job.ledger.topic in topics and writes < max_writes:
                jobs.append(job)
                writes += self._writes(job)
            else:
                self._outbox.append(job)
        self._left_some = writes >= max_writes
        return Commit(self._changed(topics, with_sent=True), jobs, writes)

    def committed(self, commit: Commit) -> None:
        self.finish(commit.jobs)
        for ledger, commit_point in commit.commit_points.items():
            ledger.committed, ledger.committed_offset = commit_point, commit_point.offset

    def refused(self, commit: Commit) -> None:
        # They go ahead of later results, so that the order holds.
        self._outbox[:0] = [job for job in commit.jobs if self.holds(job.ledger)]
        for ledger in commit.commit_points:
            ledger.committed = None  # a commit that timed out may have landed all the same

    def holds(self, ledger: Ledger) -> bool:
        return self.by_partition.get((ledger.topic, ledger.partition)) is ledger

    def _writes(self, job: Job) -> int:
        """A label has one routed copy at most, and a tombstone has one in every routed topic."""
        is_tombstone = isinstance(job.unlabelled, Tombstone)
        return job.size * (1 + (self._routed_topics if is_tombstone else self._routed_topics > 0))

    def _changed(self, topics: Collection[str], *, with_sent: bool) -> dict[Ledger, CommitPoint]:
        left_out: dict[Ledger, list[int]] = defaultdict(list)
        for job in self._outbox if with_sent else ():
            left_out[job.ledger] += job.offsets
        ledgers = [ledger for ledger in self.by_partition.values() if ledger.topic in topics]
        latest = {a: a.commit_point(with_sent=with_sent, but=left_out[a]) for a in ledgers}
        return {ledger: new for ledger, new in latest.items() if new != ledger.committed}


class Acknowledgements:
    """A job finishes when all of its outputs are acknowledged, and all earlier jobs have finished.

    A job's records go to several partitions, so a later job can be acknowledged first. Were that
    committed, the next owner would repeat an ID's older result and skip its newer one.
    """

    def __init__(self) -> None:
        self._awaited: OrderedDict[Job, int] = OrderedDict()

    def __len__(self) -> int:
        return len(self._awaited)

    def expect(self, job: Job) -> None:
        """Call for each of its outputs, before any of them is acknowledged."""
        self._awaited[job] = self._awaited.get(job, 0) + 1

    def acknowledged(self, job: Job) -> None:
        if job in self._awaited:
            self._awaited[job] -= 1

    def withdraw(self, job: Job) -> None:
        """Its partition has gone, so the rest of it will not be produced."""
        self._awaited.pop(job, None)

    def take_finished(self) -> list[Job]:
        finished = []
        while next(iter(self._awaited.values()), None) == 0:
            finished.append(self._awaited.popitem(last=False)[0])
        return finished
