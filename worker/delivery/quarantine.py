"""Finds a ticket that kills or hangs the process, by leaving notes in the commit metadata.

An owner commits a restart count before it runs a partition's first ticket, and progress clears
the count. After CAREFUL_AFTER_RESTARTS such starts, tickets run one at a time with nothing beside
them, each named in a commit first. One that was named BLAME_AFTER_TRIES times is to blame. Both
are 2, so that it takes four kills from outside, the last two on one ticket, to blame a sound one.
"""

from collections import deque
from collections.abc import Collection

from worker.delivery.commit_point import Suspect
from worker.delivery.job import Job, one_by_one
from worker.delivery.ledger import Ledger
from worker.delivery.partition_ledgers import PartitionLedgers

CAREFUL_AFTER_RESTARTS = 2
BLAME_AFTER_TRIES = 2


class Quarantine:
    def __init__(self, partitions: PartitionLedgers) -> None:
        self._partitions = partitions
        self._starting: dict[Ledger, list[Job]] = {}  # until the start is committed
        self._careful_left: dict[Ledger, int] = {}  # of the partitions that have started
        self._waiting: deque[Job] = deque()
        self._named: Job | None = None
        self._running: Job | None = None
        self._unconfirmed: set[Ledger] = set()  # their suspect changed since the last commit

    @property
    def active(self) -> bool:
        """While this holds no other batch may run, or its crash would count against a suspect."""
        return bool(self._waiting or self._named or self._running or self._unconfirmed)

    @property
    def awaits_commit(self) -> bool:
        return bool(self._starting or self._unconfirmed)

    def screen(self, ledger: Ledger, jobs: list[Job]) -> list[Job]:
        """Keep the tickets that may not join a batch, and give back the others."""
        if not jobs or self._careful_left.get(ledger) == 0:
            return jobs
        if ledger not in self._careful_left:
            ledger.restart_count = ledger.inherited.restart_count + 1
            self._starting.setdefault(ledger, []).extend(jobs)
            return []
        in_order = sorted(one_by_one(jobs), key=lambda job: job.first_offset)
        return [job for job in in_order if not self._try_to_hold(job)]

    def _try_to_hold(self, job: Job) -> bool:
        ledger = job.ledger
        careful_left = self._careful_left[ledger]
        suspect = ledger.inherited.suspect
        # Tickets before the last suspect have passed, and naming them would erase its tries.
        if not careful_left or (suspect and job.first_offset < suspect.offset):
            return False
        self._careful_left[ledger] = careful_left - 1
        if careful_left == 1:
            ledger.progress_offset = job.first_offset
        self._waiting.append(job)
        return True

    def after_commit(self) -> list[Job]:
        """The tickets whose partition's start is now on record. Offer them again."""
        self._unconfirmed = {
            ledger
            for ledger in self._unconfirmed
            if not ledger.committed or ledger.committed.suspect != ledger.suspect
        }
        for ledger, left in self._careful_left.items():
            passed = ledger.first_end is not None and ledger.committed_offset >= ledger.first_end
            if left and passed and ledger.committed_offset > ledger.inherited.offset:
                self._careful_left[ledger], ledger.progress_offset = 0, ledger.inherited.offset
        started = []
        for ledger in list(self._starting):
            if ledger.committed and ledger.committed.restart_count == ledger.restart_count:
                jobs = self._starting.pop(ledger)
                careful = ledger.inherited.restart_count >= CAREFUL_AFTER_RESTARTS
                # The culprit was among the records that the last owner had open.
                self._careful_left[ledger] = self._partitions.in_flight_limit if careful else 0
                ledger.progress_offset = None if careful else jobs[0].first_offset
                started += jobs
        return started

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
                if trial and trial.ledger is ledger and ledger.suspect:
                    offset, tries = ledger.suspect
                    ledger.suspect = Suspect(offset, tries - 1) if tries > 1 else None
            if self._named and self._named.ledger is ledger:
                self._named = None
            self._starting.pop(ledger, None)
            self._careful_left.pop(ledger, None)
            self._unconfirmed.discard(ledger)
        self._waiting = deque(job for job in self._waiting if job.ledger.owned)

    def _note(self, ledger: Ledger, suspect: Suspect | None) -> None:
        ledger.suspect = suspect
        self._unconfirmed.add(ledger)
