"""Decides what runs next, and what a result or a failure means for each ticket."""

import math
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from worker.batching.buckets import bucket_of
from worker.batching.scheduler import MicroBatch, Scheduler
from worker.delivery.dead_letter_limit import DeadLetterLimit
from worker.delivery.job import Job
from worker.delivery.ledger import Ledger
from worker.delivery.model import Classifier, Prediction
from worker.delivery.partition_ledgers import Commit, PartitionLedgers
from worker.delivery.quarantine import Quarantine
from worker.delivery.records import Rejection, Ticket, Tombstone

_CEILING_RECOVERY = 1.01  # per good batch: about 70 of them undo one halving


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

    @property
    def awaits_commit(self) -> bool:
        return self._quarantine.awaits_commit

    def prepared(self, jobs: Iterable[Job], now: float) -> None:
        """Records were decoded and tokenized. Each partition's come in offset order."""
        for job in jobs:
            if not job.ledger.owned:
                continue
            if job.ordered_by is None:
                self._dead_letter_limit.records += 1
                if isinstance(job.content, Ticket | Tombstone):
                    job.ledger.keep_order(job, job.content.id)
            if not isinstance(job.content, Ticket):
                self._resolve(job)
            elif not self._expire(job, now):
                self._admit(job)

    def next_batch(self, now: float) -> MicroBatch[Job] | None:
        if self.device_is_taken():
            return None
        if self._quarantine.active:
            batch = self._next_trial()
        elif self._has_retry():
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
            self._resolve(job)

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
        for job in self._quarantine.after_commit():
            self._admit(job)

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

    def _admit(self, job: Job) -> None:
        if job.model is not self.model:
            self._stale.append(job)
        elif not self._quarantine.holds_back(job):
            self.scheduler.add(job)

    def _next_scheduled(self, now: float) -> MicroBatch[Job] | None:
        while batch := self.scheduler.next_batch(now):
            batch.tickets = [job for job in batch.tickets if not self._expire(job, now)]
            if batch.tickets:
                return batch
        return None

    def _has_retry(self) -> bool:
        """Drops the tickets of partitions that have left from the next one."""
        while self._retries:
            batch = self._retries[0]
            batch.tickets = [job for job in batch.tickets if job.ledger.owned]
            if batch.tickets:
                return True
            self._retries.popleft()
        return False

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

    def _expire(self, job: Job, now: float) -> bool:
        if job.deadline_s is None or now <= job.deadline_s:
            return False
        detail = "The time in --deadline-field passed before the model could run; send it again "
        job.content = Rejection("expired", detail + "with a later one.", job.ordered_by)
        self._resolve(job)
        return True

    def _blame(self, job: Job, reason: str, detail: str) -> None:
        job.content = Rejection(reason, detail, job.ordered_by, "failed")
        self._resolve(job)

    def _resolve(self, job: Job) -> None:
        if not job.ledger.owned:
            return
        if isinstance(job.content, Rejection):
            self._dead_letter_limit.count_dead_letter()
        self.partitions.outbox.extend(job.ledger.resolve(job))
