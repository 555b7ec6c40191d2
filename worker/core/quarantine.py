"""Finds a ticket that kills or hangs the process, by leaving notes in the commit metadata.

An owner commits a restart count before it runs a partition's first ticket, and progress clears
the count. After CAREFUL_AFTER_RESTARTS such starts, tickets run a group at a time, each group named
in a commit first. A group of one runs with nothing beside it, and a ticket that was named alone
BLAME_AFTER_TRIES times is to blame. Both are 2, so that it takes four kills from outside, the last
two on one ticket, to blame a valid one.
"""

import math
from collections import deque
from collections.abc import Collection
from operator import attrgetter

from worker.core.ledger import Group, Ledger, PartitionLedgers, Suspect
from worker.core.records import Job, one_by_one

CAREFUL_AFTER_RESTARTS = 2
BLAME_AFTER_TRIES = 2
_GROWTH = 4
_PARTS = 16
_LARGEST_GROUP = _PARTS**2


class Search:
    """Chooses which of a partition's tickets run next, after its owners died without progress.

    Groups grow while nothing dies, so that kills from outside cost only a few commits. A group that
    the last owner died in is run in parts, so that two deaths bring the largest down to one ticket.
    """

    def __init__(self, count: int, fatal_group: Group | None) -> None:
        self.left = count  # tickets that must still pass in groups
        self.held: list[Job] = []  # one ticket each, in offset order
        self.out: set[int] = set()  # the offsets of the current group that have no outcome yet
        self._fatal_group = fatal_group
        self._size = 1

    @property
    def is_over(self) -> bool:
        return self.left <= 0 and not self.out

    def hold(self, jobs: list[Job]) -> None:
        self.held = sorted(self.held + one_by_one(jobs), key=attrgetter("first_offset"))

    def take_group(self) -> list[Job]:
        """Empty until the last group is through."""
        if self.out or self.left <= 0 or not self.held:
            return []
        if self._fatal_group and self.held[0].first_offset <= self._fatal_group.last_offset:
            self._size = max(1, math.ceil(self._fatal_group.size / _PARTS))
        group, self.held = self.held[: self._size], self.held[self._size :]
        self._size = min(self._size * _GROWTH, _LARGEST_GROUP)
        self.left -= len(group)
        self.out = {job.first_offset for job in group}
        return group


class Quarantine:
    def __init__(self, partitions: PartitionLedgers) -> None:
        self._partitions = partitions
        self._starting: dict[Ledger, list[Job]] = {}  # until the start is committed
        self._cleared: set[Ledger] = set()  # their tickets run as usual
        self._searches: dict[Ledger, Search] = {}
        self._groups: dict[Ledger, list[Job]] = {}  # until the group's name is committed
        self._waiting: deque[Job] = deque()  # to run alone
        self._named: Job | None = None
        self._running: Job | None = None
        self._unconfirmed: set[Ledger] = set()  # their suspect changed since the last commit

    @property
    def active(self) -> bool:
        """While this holds no other batch may run, or its crash would count against a suspect."""
        return bool(self._waiting or self._named or self._running or self._unconfirmed)

    @property
    def awaits_commit(self) -> bool:
        ending = any(search.is_over for search in self._searches.values())
        return bool(self._starting or self._groups or self._unconfirmed or ending)

    def screen(self, ledger: Ledger, jobs: list[Job]) -> list[Job]:
        """Keep the tickets that may not join a batch yet, and give back the others."""
        if not jobs or ledger in self._cleared:
            return jobs
        if (search := self._searches.get(ledger)) is None:
            ledger.restart_count = ledger.inherited.restart_count + 1
            self._starting.setdefault(ledger, []).extend(jobs)
            return []
        # Tickets before the last suspect have passed, and naming them would erase its tries.
        passed_below = ledger.inherited.suspect.offset if ledger.inherited.suspect else 0
        free: list[Job] = []
        held: list[Job] = []
        for job in one_by_one(jobs):
            may_run = job.first_offset < passed_below or job.first_offset in search.out
            (free if may_run else held).append(job)
        search.hold(held)
        self._name_group(ledger, search)
        return free

    def resolved(self, job: Job) -> None:
        if search := self._searches.get(job.ledger):
            search.out.difference_update(job.offsets)
            self._name_group(job.ledger, search)

    def after_commit(self) -> list[Job]:
        """The tickets whose start or group is now on record. Offer them again."""
        self._unconfirmed = {
            ledger
            for ledger in self._unconfirmed
            if not ledger.committed or ledger.committed.suspect != ledger.suspect
        }
        released = self._end_searches()
        for ledger in list(self._groups):
            if ledger.committed and ledger.committed.group == ledger.group:
                released += self._groups.pop(ledger)
        for ledger in list(self._starting):
            if ledger.committed and ledger.committed.restart_count == ledger.restart_count:
                released += self._start(ledger)
        return released

    def name_next(self) -> Job | None:
        """Name the next suspect. Returns a ticket instead if it has used up its tries."""
        if self._named or self._running or not self._waiting:
            return None
        job = self._waiting.popleft()
        suspect = job.ledger.suspect
        tries = suspect.tries if suspect and suspect.offset == job.first_offset else 0
        if tries >= BLAME_AFTER_TRIES:
            job.attempts = tries
            return job
        self._named = job
        job.ledger.group = None
        self._note(job.ledger, Suspect(job.first_offset, tries + 1))
        return None

    def next_trial(self) -> Job | None:
        """The named ticket, once the broker has its name."""
        if not self._named or self._unconfirmed:
            return None
        self._running, self._named = self._named, None
        return self._running

    def survived(self) -> None:
        if self._running and self._running.ledger.owned:
            self._note(self._running.ledger, None)
        self._running = None

    def hand_over(self, ledgers: Collection[Ledger], hanging: Collection[Ledger]) -> None:
        """An orderly exit counts against no one, unless one of the partition's tickets hangs."""
        trial = self._named or self._running
        for ledger in ledgers:
            if ledger not in hanging:
                ledger.restart_count = min(ledger.restart_count, ledger.inherited.restart_count)
                ledger.group = ledger.inherited.group
                if trial and trial.ledger is ledger and ledger.suspect:
                    offset, tries = ledger.suspect
                    ledger.suspect = Suspect(offset, tries - 1) if tries > 1 else None
            if self._named and self._named.ledger is ledger:
                self._named = None
            for by_ledger in (self._starting, self._searches, self._groups):
                by_ledger.pop(ledger, None)
            self._cleared.discard(ledger)
            self._unconfirmed.discard(ledger)
        self._waiting = deque(job for job in self._waiting if job.ledger.owned)

    def _start(self, ledger: Ledger) -> list[Job]:
        jobs, inherited = self._starting.pop(ledger), ledger.inherited
        if inherited.restart_count >= CAREFUL_AFTER_RESTARTS:
            # The culprit was among the records that the last owner had open.
            self._searches[ledger] = Search(self._partitions.in_flight_limit, inherited.group)
        else:
            self._cleared.add(ledger)
            ledger.progress_offset = jobs[0].first_offset
        return jobs

    def _name_group(self, ledger: Ledger, search: Search) -> None:
        """A group runs beside other partitions' tickets, since a death only makes it smaller."""
        if not (group := search.take_group()):
            return
        if search.left <= 0:
            ledger.progress_offset = group[-1].first_offset
        if len(group) == 1:
            self._waiting += group
        else:
            self._groups[ledger] = group
            ledger.group = Group(group[-1].first_offset, len(group))

    def _end_searches(self) -> list[Job]:
        released = []
        for ledger, search in list(self._searches.items()):
            passed = ledger.first_end is not None and ledger.committed_offset >= ledger.first_end
            if search.left > 0 and passed and ledger.committed_offset > ledger.inherited.offset:
                search.left = 0
                ledger.progress_offset = ledger.inherited.offset
            if search.is_over:
                self._cleared.add(ledger)
                released += self._searches.pop(ledger).held
        return released

    def _note(self, ledger: Ledger, suspect: Suspect | None) -> None:
        ledger.suspect = suspect
        self._unconfirmed.add(ledger)
