"""Decides what runs next, and what a result or a failure means for each ticket."""

import math
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from operator import attrgetter

from worker.batching.buckets import bucket_of
from worker.batching.scheduler import MicroBatch, Scheduler
from worker.delivery.dead_letter_limit import DeadLetterLimit
from worker.delivery.job import Job, PreparedChunk
from worker.delivery.ledger import Ledger
from worker.delivery.model import Classifier, Prediction
from worker.delivery.partition_ledgers import Commit, PartitionLedgers
from worker.delivery.quarantine import Quarantine
from worker.delivery.records import Rejection, Ticket
from worker.settings.lanes import DEFAULT_LANE

_CEILING_RECOVERY = 1.01  # per good batch: about 70 of them undo one halving
_LEDGER, _LEDGER_AND_MODEL = attrgetter("ledger"), attrgetter("ledger", "model")
_EXPIRED = (
    "The time in --deadline-field passed before the model could run; send it again with a later "
    "one."
)


def runs_alone(batch: MicroBatch[Job]) -> bool:
    """One ticket with nothing beside it on the device, so that a failure is its own."""
    return len(batch.tickets) == 1 and batch.reason in ("retry", "quarantine")


class Coordinator:
    def __init__(
        self,
        partitions: PartitionLedgers,
        scheduler: Scheduler[Job],
        model: Classifier,
        max_attempts: int = 3,
        max_dead_letter_share: float | None = None,
    ) -> None:
        self.partitions = partitions
        self.scheduler = scheduler
        self.model = model
        self.running: set[MicroBatch[Job]] = set()
        self._max_attempts = max_attempts
        self._dead_letter_limit = DeadLetterLimit(max_dead_letter_share)
        self._quarantine = Quarantine(partitions)
        self._retries: deque[MicroBatch[Job]] = deque()
        self._stale: list[Job] = []
        self._deadlines_in_use = False

    @property
    def awaits_commit(self) -> bool:
        return self._quarantine.awaits_commit

    def prepared(self, chunk: PreparedChunk, now: float) -> None:
        """Each partition's records come in offset order, but for those that are prepared again."""
        self._fill(chunk)
        for (ledger, model), run in groupby(chunk.jobs, _LEDGER_AND_MODEL):
            if not ledger.owned:
                continue
            jobs = list(run)
            if model is not None:
                self._register(ledger, jobs)
                self._admit(self._drop_expired(jobs, now))
                continue
            for job in jobs:  # one by one, so that the dead-letter limit stops at the right one
                self._register(ledger, [job])
                self._resolve(job)

    def next_batch(self, now: float) -> MicroBatch[Job] | None:
        if self.device_is_taken():
            return None
        self._drop_orphaned_retries()
        if self._quarantine.active:
            batch = self._next_trial()
        elif self._retries:
            batch = (
                None if self.running and runs_alone(self._retries[0]) else self._retries.popleft()
            )
        else:
            batch = self._next_scheduled(now)
        if batch:
            self.running.add(batch)
            for job in batch.tickets:
                job.attempts += 1
        return batch

    def device_is_taken(self) -> bool:
        full = len(self.running) >= self.model.traits.concurrency
        return full or any(map(runs_alone, self.running))

    def next_due_s(self) -> float:
        """When to ask for a batch again, if no event comes first."""
        blocked = self._quarantine.active or self._retries or self.device_is_taken()
        return math.inf if blocked else self.scheduler.next_due_s()

    def completed(
        self, batch: MicroBatch[Job], results: Sequence[Prediction], seconds: float
    ) -> None:
        self._returned(batch)
        self.scheduler.observe(batch.processed_tokens(self.scheduler.limits.pads), seconds)
        self.scheduler.token_ceiling *= _CEILING_RECOVERY
        for job, prediction in zip(batch.tickets, results, strict=True):
            job.prediction = prediction
        for ledger, run in groupby(batch.tickets, _LEDGER):
            if ledger.owned:
                self.partitions.resolve(ledger, list(run))

    def failed(self, batch: MicroBatch[Job], cause: str, *, out_of_memory: bool) -> None:
        """A batch raised. Report one that ran alone only after a known-good probe has passed."""
        self._returned(batch)
        jobs = batch.tickets
        if len(jobs) > 1:
            if out_of_memory:
                cost = batch.processed_tokens(self.scheduler.limits.pads)
                self.scheduler.token_ceiling = min(self.scheduler.token_ceiling, cost / 2)
            halves = jobs[len(jobs) // 2 :], jobs[: len(jobs) // 2]
            self._retries.extendleft(replace(batch, tickets=h, reason="retry") for h in halves)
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

    def committed(self, commit: Commit) -> None:
        self.partitions.committed(commit)
        self._admit(self._quarantine.after_commit())

    def give_up(self, ledgers: Collection[Ledger], hanging: Iterable[MicroBatch[Job]] = ()) -> None:
        """Stop work on partitions. What was sent can still be committed, until they are closed."""
        ledgers = [ledger for ledger in ledgers if ledger.owned]
        for ledger in ledgers:
            ledger.owned = False
        self.scheduler.remove(lambda job: not job.ledger.owned)
        self._quarantine.hand_over(ledgers, {job.ledger for b in hanging for job in b.tickets})

    def switch(self, model: Classifier) -> None:
        """Later batches use this model. Those that have begun finish on their own."""
        self.model = model
        self._stale += self.scheduler.remove(lambda _: True)

    def take_stale(self) -> list[Job]:
        """Tickets that were tokenized for an earlier model, to be prepared again."""
        stale, self._stale = self._stale, []
        return stale

    def _fill(self, chunk: PreparedChunk) -> None:
        model, lane, tokenized = chunk.model, chunk.lane, iter(chunk.encoded)
        for job, content in zip(chunk.jobs, chunk.contents, strict=True):
            job.content = content
            if type(content) is not Ticket:
                job.model = None
                continue
            job.model = model
            job.encoded = encoded = next(tokenized)
            job.tokens = len(encoded.token_ids)
            job.lane = lane or content.lane or DEFAULT_LANE
            if content.deadline_s is not None:
                job.deadline_s = content.deadline_s - chunk.epoch_at_zero_s
                self._deadlines_in_use = True

    def _register(self, ledger: Ledger, jobs: list[Job]) -> None:
        first_timers = [job for job in jobs if job.ordered_by is None]
        self._dead_letter_limit.count_records(len(first_timers))
        ledger.keep_order(first_timers)

    def _admit(self, jobs: list[Job]) -> None:
        for (ledger, model), run in groupby(jobs, _LEDGER_AND_MODEL):
            if model is self.model:
                self.scheduler.add(*self._quarantine.screen(ledger, list(run)))
            else:
                self._stale += run

    def _next_scheduled(self, now: float) -> MicroBatch[Job] | None:
        while batch := self.scheduler.next_batch(now):
            if jobs := self._drop_expired(batch.tickets, now):
                return batch if jobs is batch.tickets else replace(batch, tickets=jobs)
        return None

    def _drop_orphaned_retries(self) -> None:
        """Until the next retry holds tickets, and only of partitions that are still owned."""
        while self._retries:
            batch = self._retries.popleft()
            if jobs := [job for job in batch.tickets if job.ledger.owned]:
                self._retries.appendleft(replace(batch, tickets=jobs))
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
        return MicroBatch([job], job.lane, bucket_of(job.tokens), "quarantine") if job else None

    def _returned(self, batch: MicroBatch[Job]) -> None:
        self.running.remove(batch)
        if batch.reason == "quarantine":
            self._quarantine.survived()

    def _drop_expired(self, jobs: list[Job], now: float) -> list[Job]:
        """Dead-letter the tickets whose deadline has passed, and give back the others."""
        if not self._deadlines_in_use:
            return jobs
        in_time = []
        for job in jobs:
            if job.deadline_s is None or now <= job.deadline_s:
                in_time.append(job)
            else:
                job.content = Rejection("expired", _EXPIRED, job.ordered_by)
                self._resolve(job)
        return in_time

    def _blame(self, job: Job, reason: str, detail: str) -> None:
        job.content = Rejection(reason, detail, job.ordered_by, "failed")
        self._resolve(job)

    def _resolve(self, job: Job) -> None:
        if not job.ledger.owned:
            return
        if isinstance(job.content, Rejection):
            self._dead_letter_limit.count_dead_letter()
        self.partitions.resolve(job.ledger, [job])
