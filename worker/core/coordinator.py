"""Decides what runs next, and what a result or a failure means for each ticket."""

import math
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import groupby
from operator import attrgetter

from worker.core.ledger import Commit, Ledger, PartitionLedgers
from worker.core.quarantine import Quarantine
from worker.core.records import (
    Classifier,
    Job,
    Predictions,
    Prepared,
    Rejection,
    one_by_one,
    sort_records,
)
from worker.core.scheduler import MicroBatch, Scheduler, bucket_of
from worker.errors import StopError

_CEILING_RECOVERY = 1.01  # per good batch: about 70 of them undo one halving
SAMPLE_ONE_IN, _MAX_SAMPLES = 100, 4  # of the early answers; and of those that wait
_SHARE_OF_LAST, _SHARE_OF_AT_LEAST = 1000, 100  # records, for --max-dead-letter-share


def runs_alone(batch: MicroBatch[Job]) -> bool:
    """One ticket with nothing beside it on the device, so that a failure is its own."""
    return batch.size == 1 and batch.reason in ("retry", "quarantine")


class Coordinator:
    def __init__(
        self,
        partitions: PartitionLedgers,
        scheduler: Scheduler[Job],
        model: Classifier,
        max_attempts: int = 3,
        max_dead_letter_share: float | None = None,
        *,
        samples: bool = False,
    ) -> None:
        """With `samples`, a few early answers also go through the encoder, to be compared."""
        self.partitions = partitions
        self.scheduler = scheduler
        self.model = model
        self.running: set[MicroBatch[Job]] = set()
        self._max_attempts = max_attempts
        self._max_dead_letter_share = max_dead_letter_share
        self._records = 0  # counted as they are decoded, since rejections overtake labels
        self._dead_at: deque[int] = deque()  # that count, at each recent dead letter
        self._quarantine = Quarantine(partitions)
        self._retries: deque[MicroBatch[Job]] = deque()
        self._stale: list[Job] = []
        self._samples: list[Job] = []  # one ticket each
        self._max_samples = _MAX_SAMPLES if samples else 0
        self._until_sample = 0  # early answers

    @property
    def awaits_commit(self) -> bool:
        return self._quarantine.awaits_commit

    def prepared(self, prepared: Prepared, now: float) -> None:
        """Each partition's records come in offset order, but for those that are prepared again."""
        again = {job for job in prepared.jobs if job.model is not None}
        for job, parts in sort_records(prepared):
            if not job.ledger.owned:
                continue
            if job not in again:
                job.ledger.keep_order(job)
            counted = job.rows[-1] + 1 if job in again else job.rows[0]
            for part in parts:
                if part.unlabelled:
                    # Up to this record and no further, so that the limit stops at the right one.
                    self._records += max(0, part.rows[0] + 1 - counted)
                    counted = max(counted, part.rows[0] + 1)
                    self._resolve(part)
            self._records += job.rows[-1] + 1 - counted
            tickets = self._drop_expired([part for part in parts if not part.unlabelled], now)
            for answered in filter(attrgetter("predictions"), tickets):
                self._draw_sample(answered)
                self._resolve(answered)
            self._admit([part for part in tickets if not part.predictions])

    def next_batch(self, now: float) -> MicroBatch[Job] | None:
        if self.device_is_taken():
            return None
        self._drop_orphaned_retries()
        if self._quarantine.active:
            batch = self._next_trial()
        elif self._retries:
            must_wait = self.running and runs_alone(self._retries[0])
            batch = None if must_wait else self._retries.popleft()
        else:
            batch = self._next_sample() or self._next_scheduled(now)
        if batch:
            self.running.add(batch)
            for job in batch.jobs:
                job.attempts += 1
        return batch

    def device_is_taken(self) -> bool:
        full = len(self.running) >= self.model.traits.concurrency
        return full or any(map(runs_alone, self.running))

    def backlog_s(self) -> float:
        """How long the device has work for, with no further record or commit."""
        if self._quarantine.active or self.awaits_commit:
            return 0
        return self.scheduler.waiting_work_s() / self.model.traits.concurrency

    def next_due_s(self) -> float:
        """When to ask for a batch again, if no event comes first."""
        blocked = self._quarantine.active or self._retries or self.device_is_taken()
        return math.inf if blocked else self.scheduler.next_due_s()

    def completed(self, batch: MicroBatch[Job], results: Predictions, seconds: float) -> None:
        self._returned(batch)
        self.scheduler.observe(batch.processed_tokens(self.scheduler.limits.pads), seconds)
        self.scheduler.token_ceiling *= _CEILING_RECOVERY
        assert len(results) == batch.size, "the model gave a wrong number of results"
        start = 0
        for job in batch.jobs:
            job.predictions = results.take(range(start, start := start + job.size))
            self._resolve(job)

    def failed(self, batch: MicroBatch[Job], cause: str, *, out_of_memory: bool) -> None:
        """A batch raised. Report one that ran alone only after a known-good probe has passed."""
        self._returned(batch)
        jobs = one_by_one(batch.jobs)
        if len(jobs) > 1:
            if out_of_memory:
                cost = batch.processed_tokens(self.scheduler.limits.pads)
                self.scheduler.token_ceiling = min(self.scheduler.token_ceiling, cost / 2)
            halves = jobs[len(jobs) // 2 :], jobs[: len(jobs) // 2]
            self._retries.extendleft(replace(batch, jobs=h, reason="retry") for h in halves)
            return
        jobs[0].lone_failures += runs_alone(batch)
        if jobs[0].lone_failures < self._max_attempts:
            self._retries.append(replace(batch, reason="retry"))
        else:
            self._blame(
                jobs[0],
                "inference_failed",
                f"The model failed on this ticket alone ({cause}) while a known-good one passed; "
                "fix the model or the ticket, then replay it.",
            )

    def sampled(self, batch: MicroBatch[Job]) -> None:
        """A sample came back or raised. Neither changes a result."""
        self._returned(batch)

    def committed(self, commit: Commit) -> None:
        self.partitions.committed(commit)
        self._admit(self._quarantine.after_commit())

    def give_up(self, ledgers: Collection[Ledger], hanging: Iterable[MicroBatch[Job]] = ()) -> None:
        """Stop work on partitions. What was sent can still be committed, until they are closed."""
        ledgers = [ledger for ledger in ledgers if ledger.owned]
        for ledger in ledgers:
            ledger.owned = False
        self.scheduler.remove(lambda job: not job.ledger.owned)
        self._quarantine.hand_over(ledgers, {job.ledger for b in hanging for job in b.jobs})

    def switch(self, model: Classifier) -> None:
        """Later batches use this model. Those that have begun finish on their own."""
        self.model = model
        self._stale += self.scheduler.remove(lambda _: True)

    def take_stale(self) -> list[Job]:
        """Tickets that were tokenized for an earlier model, to be prepared again."""
        stale, self._stale = self._stale, []
        return stale

    def _admit(self, jobs: list[Job]) -> None:
        for (ledger, model), run in groupby(jobs, attrgetter("ledger", "model")):
            if model is not self.model:
                self._stale += run
                continue
            for job in self._quarantine.screen(ledger, list(run)):
                self.scheduler.add(job)

    def _next_scheduled(self, now: float) -> MicroBatch[Job] | None:
        while batch := self.scheduler.next_batch(now):
            if jobs := self._drop_expired(batch.jobs, now):
                return batch if len(jobs) == len(batch.jobs) else replace(batch, jobs=jobs)
        return None

    def _draw_sample(self, job: Job) -> None:
        drawn = range(self._until_sample, job.size, SAMPLE_ONE_IN)
        self._samples += [job.take([n]) for n in drawn[: self._max_samples - len(self._samples)]]
        self._until_sample = (self._until_sample - job.size) % SAMPLE_ONE_IN

    def _next_sample(self) -> MicroBatch[Job] | None:
        """Only of a ticket that is committed: should it kill the process, it cannot do so again."""
        self._samples = [j for j in self._samples if j.ledger.owned and j.model is self.model]
        for job in self._samples:
            if job.first_offset < job.ledger.committed_offset:
                self._samples.remove(job)
                return MicroBatch([job], job.lane, bucket_of(job.lengths[0]), "sample")
        return None

    def _drop_orphaned_retries(self) -> None:
        """Until the next retry holds tickets, and only of partitions that are still owned."""
        while self._retries:
            batch = self._retries.popleft()
            if jobs := [job for job in batch.jobs if job.ledger.owned]:
                self._retries.appendleft(replace(batch, jobs=jobs))
                return

    def _next_trial(self) -> MicroBatch[Job] | None:
        if self.running:
            return None
        while culprit := self._quarantine.name_next():
            self._blame(
                culprit,
                "crashed_worker",
                "Workers died or hung each time that this ticket ran alone; fix the model or "
                "the ticket, then replay it.",
            )
        job = self._quarantine.next_trial()
        return MicroBatch([job], job.lane, bucket_of(job.lengths[0]), "quarantine") if job else None

    def _returned(self, batch: MicroBatch[Job]) -> None:
        self.running.remove(batch)
        if batch.reason == "quarantine":
            self._quarantine.survived()

    def _drop_expired(self, jobs: list[Job], now: float) -> list[Job]:
        """Dead-letter the tickets whose deadline has passed, and give back the others."""
        in_time = []
        for job in jobs:
            if job.deadline_s is None or now <= job.deadline_s:
                in_time.append(job)
            else:
                detail = "The time in --deadline-field passed before the model could run; "
                detail += "send it again with a later one."
                job.predictions, job.unlabelled = None, Rejection("expired", detail, job.ids[0])
                self._resolve(job)
        return in_time

    def _blame(self, job: Job, reason: str, detail: str) -> None:
        job.unlabelled = Rejection(reason, detail, job.ids[0], "failed")
        self._resolve(job)

    def _resolve(self, job: Job) -> None:
        if not job.ledger.owned:
            return
        if isinstance(job.unlabelled, Rejection) and self._max_dead_letter_share is not None:
            self._count_dead_letter(self._max_dead_letter_share)
        self._quarantine.resolved(job)
        self.partitions.resolve(job)

    def _count_dead_letter(self, max_share: float) -> None:
        """Call before the letter is sent: the one that breaks the limit stays in its topic."""
        self._dead_at.append(self._records)
        while self._dead_at[0] <= self._records - _SHARE_OF_LAST:
            self._dead_at.popleft()
        seen = min(self._records, _SHARE_OF_LAST)
        if min(len(self._dead_at), seen) > max_share * max(seen, _SHARE_OF_AT_LEAST):
            raise StopError(
                f"{len(self._dead_at)} of the last {seen} records were dead letters, which is over "
                f"--max-dead-letter-share {max_share:g}. The rest stay in their topic. See "
                "the reasons with `ticket-worker dlq list` or `ticket-worker run --dry-run 100`."
            )
