"""Turns what the loop does into metrics and logs, so that the loop need not."""

import logging
import time
from collections import Counter
from collections.abc import Collection

from worker.batching.buckets import bucket_of
from worker.batching.scheduler import MicroBatch
from worker.delivery.coordinator import Coordinator
from worker.delivery.job import Job
from worker.delivery.model import Classifier
from worker.delivery.records import Rejection, Skipped, Ticket
from worker.settings import Settings
from worker.telemetry.logs import REPEAT_AFTER_S
from worker.telemetry.metrics import Metrics

_log = logging.getLogger("worker")


class Observer:
    def __init__(self, metrics: Metrics, settings: Settings) -> None:
        self.metrics = metrics
        self._min_confidence = settings.messages.min_confidence
        self._budget_s = (settings.batching.latency_budget_ms or 0) / 1000
        self._end_to_end = {
            lane.name: metrics.end_to_end.labels(lane.name) for lane in settings.batching.lanes()
        }
        self._warned_s: dict[str, float] = {}
        metrics.latency_budget.set(self._budget_s)

    def warn(self, kind: str, message: str, **fields: object) -> None:
        """At most one line of a kind every few seconds; the metrics have the counts."""
        now = time.monotonic()
        if now >= self._warned_s.get(kind, 0):
            self._warned_s[kind] = now + REPEAT_AFTER_S
            _log.warning(message, extra=fields)

    def model_in_use(self, model: Classifier) -> None:
        identity = model.identity
        self.metrics.model.clear()
        self.metrics.model.labels(
            identity.name, identity.digest, identity.engine, model.traits.device
        ).set(1)
        self.metrics.engine_fallbacks.set(len(model.rejected_engines))
        for label in model.labels:
            self.metrics.labels.labels(label)  # so that a rate sees the first one

    def dispatched(self, batch: MicroBatch[Job], pads: bool, now: float) -> None:
        metrics = self.metrics
        metrics.batches.labels(batch.lane, batch.bucket, batch.reason).inc()
        metrics.batch_size.labels(batch.lane, batch.bucket).observe(len(batch.tickets))
        metrics.useful_tokens.inc(batch.useful_tokens)
        metrics.processed_tokens.inc(batch.processed_tokens(pads))
        if batch.reason == "quarantine":
            self.warn("quarantine", "Earlier workers died here, so tickets run one at a time")
        if batch.reason != "retry":
            buckets = [bucket_of(job.tokens) for job in batch.tickets]
            waits = {name: metrics.queue_wait.labels(batch.lane, name) for name in set(buckets)}
            for job, bucket in zip(batch.tickets, buckets, strict=True):
                waits[bucket].observe(now - job.arrived_s)

    def ran(self, seconds: float, concurrency: int) -> None:
        self.metrics.stage.labels("inference").observe(seconds)
        self.metrics.device_busy.inc(seconds / concurrency)

    def batch_failed(self, size: int, cause: str, out_of_memory: bool) -> None:
        kind = "out_of_memory" if out_of_memory else "error"
        self.metrics.batch_failures.labels(kind).inc()
        self.warn(kind, "A batch failed; looking for the cause", tickets=size, error=cause)

    def finished(self, jobs: Collection[Job]) -> None:
        """The broker has these results."""
        now, epoch_s = time.monotonic(), time.time()
        classes: Counter[str] = Counter()
        for job in jobs:
            if isinstance(job.content, Ticket) and job.prediction and job.encoded:
                label, confidence = job.prediction.top[0]
                classes[label] += 1
                if confidence < self._min_confidence:
                    self.metrics.needs_review.inc()
                if job.encoded.truncated:
                    self.metrics.truncated.inc()
                self._time(job, now, epoch_s)
            elif isinstance(job.content, Rejection):
                self._dead_letter(job, job.content)
            elif isinstance(job.content, Skipped):
                self.metrics.skipped.labels(job.content.reason).inc()
            else:
                self.metrics.tombstones.inc()
        for label, count in classes.items():
            self.metrics.labels.labels(label).inc(count)

    def state(self, coordinator: Coordinator, now: float) -> None:
        partitions, scheduler, metrics = coordinator.partitions, coordinator.scheduler, self.metrics
        arrivals = (
            job.arrived_s
            for ledger in partitions.by_partition.values()
            for jobs in (ledger.open, ledger.sent)
            for job in jobs.values()
        )
        metrics.oldest_unfinished.set(now - min(arrivals, default=now))
        metrics.in_flight.set(partitions.unfinished())
        metrics.partitions.set(len(partitions.by_partition))
        metrics.max_batch_size.set(scheduler.limits.max_batch_size)
        metrics.max_batch_tokens.set(
            min(scheduler.limits.max_batch_tokens, scheduler.token_ceiling)
        )
        metrics.max_wait.set(scheduler.limits.max_wait_ms / 1000)

    def _time(self, job: Job, now: float, epoch_s: float) -> None:
        # The sender's clock may be ahead of ours, but the time spent here is certain.
        latency_s = now - job.arrived_s
        if job.record.timestamp_ms is not None:
            latency_s = max(latency_s, epoch_s - job.record.timestamp_ms / 1000)
        self._end_to_end[job.lane].observe(latency_s)
        if 0 < self._budget_s < latency_s or (job.deadline_s is not None and now > job.deadline_s):
            self.metrics.budget_missed.labels(job.lane, bucket_of(job.tokens)).inc()

    def _dead_letter(self, job: Job, rejection: Rejection) -> None:
        self.metrics.dead_letters.labels(rejection.stage, rejection.reason).inc()
        record = job.record
        if not record.topic:
            return  # from a file, whose caller shows the refusal itself
        self.warn(
            rejection.reason,
            "Dead letter",
            reason=rejection.reason,
            source=f"{record.topic}:{record.partition}:{record.offset}",
        )
