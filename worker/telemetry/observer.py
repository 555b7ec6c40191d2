"""Turns what the loop does into metrics and logs, so that the loop need not."""

import logging
import math
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection
from itertools import groupby
from operator import attrgetter

from worker.batching.buckets import BUCKET_BOUNDS, BUCKET_NAMES, bucket_of
from worker.batching.scheduler import MicroBatch
from worker.delivery.coordinator import Coordinator
from worker.delivery.job import Job
from worker.delivery.model import Classifier
from worker.delivery.records import Rejection, Skipped, Tombstone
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
            waits_s: list[list[float]] = [[] for _ in BUCKET_NAMES]
            for job in batch.tickets:
                waits_s[bisect_left(BUCKET_BOUNDS, job.tokens)].append(now - job.arrived_s)
            for bucket, of_bucket in zip(BUCKET_NAMES, waits_s, strict=True):
                if of_bucket:
                    metrics.queue_wait.labels(batch.lane, bucket).observe_all(of_bucket)

    def ran(self, seconds: float, concurrency: int) -> None:
        self.metrics.stage.labels("inference").observe(seconds)
        self.metrics.device_busy.inc(seconds / concurrency)

    def batch_failed(self, size: int, cause: str, out_of_memory: bool) -> None:
        kind = "out_of_memory" if out_of_memory else "error"
        self.metrics.batch_failures.labels(kind).inc()
        self.warn(kind, "A batch failed; looking for the cause", tickets=size, error=cause)

    def finished(self, jobs: Collection[Job]) -> None:
        """The broker has these results."""
        labelled = [job for job in jobs if job.prediction]
        if labelled:
            self._labelled(labelled)
        if len(labelled) == len(jobs):
            return
        for job in jobs:
            if isinstance(job.content, Rejection):
                self._dead_letter(job, job.content)
            elif isinstance(job.content, Skipped):
                self.metrics.skipped.labels(job.content.reason).inc()
            elif isinstance(job.content, Tombstone):
                self.metrics.tombstones.inc()

    def state(self, coordinator: Coordinator, now: float) -> None:
        partitions, scheduler, metrics = coordinator.partitions, coordinator.scheduler, self.metrics
        arrivals = (ledger.oldest_arrival_s for ledger in partitions.by_partition.values())
        metrics.oldest_unfinished.set(now - min(filter(None, arrivals), default=now))
        metrics.in_flight.set(partitions.unfinished())
        metrics.partitions.set(len(partitions.by_partition))
        metrics.max_batch_size.set(scheduler.limits.max_batch_size)
        metrics.max_batch_tokens.set(
            min(scheduler.limits.max_batch_tokens, scheduler.token_ceiling)
        )
        metrics.max_wait.set(scheduler.limits.max_wait_ms / 1000)

    def _labelled(self, jobs: list[Job]) -> None:
        metrics = self.metrics
        best = [job.prediction.top[0] for job in jobs if job.prediction]
        for label, count in Counter([label for label, _ in best]).items():
            metrics.labels.labels(label).inc(count)
        if least := self._min_confidence:
            metrics.needs_review.inc(sum([confidence < least for _, confidence in best]))
        metrics.truncated.inc(sum(map(attrgetter("encoded.truncated"), jobs)))
        lane_of = attrgetter("lane")
        in_lanes = sorted(jobs, key=lane_of) if len(self._end_to_end) > 1 else jobs
        for lane, of_lane in groupby(in_lanes, lane_of):
            self._time(lane, list(of_lane))

    def _time(self, lane: str, jobs: list[Job]) -> None:
        now, epoch_s, budget_s = time.monotonic(), time.time(), self._budget_s or math.inf
        latencies_s, late = [], []
        for job in jobs:
            # The sender's clock may be ahead of ours, but the time spent here is certain.
            latency_s, timestamp_ms = now - job.arrived_s, job.record.timestamp_ms
            if timestamp_ms is not None and (age_s := epoch_s - timestamp_ms / 1000) > latency_s:
                latency_s = age_s
            latencies_s.append(latency_s)
            if latency_s > budget_s or (job.deadline_s is not None and now > job.deadline_s):
                late.append(job.tokens)
        self._end_to_end[lane].observe_all(latencies_s)
        for bucket, count in Counter(map(bucket_of, late)).items():
            self.metrics.budget_missed.labels(lane, bucket).inc(count)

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
