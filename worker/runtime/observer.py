"""Turns what the loop does into metrics and logs, so that the loop need not."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import compress
from operator import itemgetter
from typing import NamedTuple

from worker.config.settings import Settings
from worker.core.coordinator import Coordinator
from worker.core.records import Classifier, Job, Predictions, Rejection, Skipped, joined, picker
from worker.core.scheduler import MicroBatch, bucket_of
from worker.messages.labels import REASONS, Review
from worker.metrics import Metrics
from worker.runtime.logs import Throttle

_log = logging.getLogger("worker")


class Failure(NamedTuple):
    """Of a batch."""

    cause: str  # holds no ticket text
    out_of_memory: bool


class Observer:
    def __init__(self, metrics: Metrics, settings: Settings) -> None:
        self.metrics = metrics
        self._review = Review(settings.messages)
        self._budget_s = (settings.batching.latency_budget_ms or 0) / 1000
        self._end_to_end = {
            lane.name: metrics.end_to_end.labels(lane.name) for lane in settings.batching.lanes()
        }
        self._warnings = Throttle()
        metrics.latency_budget.set(self._budget_s)
        for reason in REASONS:
            metrics.review_reasons.labels(reason)
        for outcome in ("agreed", "differed"):
            metrics.early_samples.labels(outcome)
        for topic in settings.kafka.routed_topics:
            metrics.routed.labels(topic)

    def warn(self, kind: str, message: str, **fields: object) -> None:
        """At most one line of a kind every few seconds; the metrics have the counts."""
        if self._warnings.allows(kind, time.monotonic()):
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
        if batch.reason == "sample":
            return
        metrics = self.metrics
        metrics.batches.labels(batch.lane, batch.bucket, batch.reason).inc()
        metrics.batch_size.labels(batch.lane, batch.bucket).observe(batch.size)
        metrics.useful_tokens.inc(sum(batch.lengths))
        metrics.processed_tokens.inc(batch.processed_tokens(pads))
        if batch.reason == "quarantine":
            self.warn("quarantine", "Earlier workers died here, so tickets run in small groups")
        if batch.reason != "retry":
            waits_s: defaultdict[str, list[float]] = defaultdict(list)
            for job in batch.jobs:
                waits_s[bucket_of(job.lengths[0])] += [now - job.arrived_s] * job.size
            for bucket, of_bucket in waits_s.items():
                metrics.queue_wait.labels(batch.lane, bucket).observe_all(of_bucket)

    def ran(
        self, batch: MicroBatch[Job], outcome: Predictions | Failure, seconds: float, streams: int
    ) -> None:
        self.metrics.stage.labels("inference").observe(seconds)
        self.metrics.device_busy.inc(seconds / streams)
        if isinstance(outcome, Failure):
            kind, cause = "out_of_memory" if outcome.out_of_memory else "error", outcome.cause
            self.metrics.batch_failures.labels(kind).inc()
            self.warn(
                kind, "A batch failed; looking for the cause", tickets=batch.size, error=cause
            )
        elif batch.reason == "sample" and (early := batch.jobs[0].predictions):
            agreed = early.names[0][0] == outcome.names[0][0]
            self.metrics.early_samples.labels("agreed" if agreed else "differed").inc()

    def finished(self, jobs: Collection[Job]) -> None:
        """The broker has these results."""
        if labelled := [job for job in jobs if job.unlabelled is None]:
            self._count_labels(labelled)
            self._time(labelled)
        for job in jobs:
            if isinstance(job.unlabelled, Rejection):
                self.dead_letter(job, job.unlabelled)
            elif isinstance(job.unlabelled, Skipped):
                self.metrics.skipped.labels(job.unlabelled.reason).inc()
            elif job.unlabelled:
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

    def _count_labels(self, jobs: list[Job]) -> None:
        names = joined(job.predictions.names[0] for job in jobs if job.predictions)
        for label, count in Counter(names).items():
            self.metrics.labels.labels(label).inc(count)
        early = (job.size for job in jobs if job.predictions and job.predictions.linear)
        self.metrics.early_answers.inc(sum(early))
        reasons = list(filter(None, joined(map(self._review.of, jobs))))
        self.metrics.needs_review.inc(len(reasons))
        for reason, count in Counter(joined(reasons)).items():
            self.metrics.review_reasons.labels(reason).inc(count)
        self.metrics.truncated.inc(sum(map(itemgetter(1), joined(job.encoded for job in jobs))))

    def _time(self, jobs: list[Job]) -> None:
        now, epoch_s = time.monotonic(), time.time()
        by_lane: defaultdict[str, list[float]] = defaultdict(list)
        for job in jobs:
            # The sender's clock may be ahead of ours, but the time spent here is certain.
            here_s = now - job.arrived_s
            read_at_ms = (epoch_s - here_s) * 1000
            latencies_s = [
                here_s if sent_ms is None or sent_ms > read_at_ms else epoch_s - sent_ms / 1000
                for sent_ms in picker(job.rows)(job.range.records.timestamps_ms)
            ]
            by_lane[job.lane] += latencies_s
            overdue = job.deadline_s is not None and now > job.deadline_s
            if overdue or (self._budget_s and max(latencies_s) > self._budget_s):
                late = compress(job.lengths, (overdue or s > self._budget_s for s in latencies_s))
                for bucket, count in Counter(map(bucket_of, late)).items():
                    self.metrics.budget_missed.labels(job.lane, bucket).inc(count)
        for lane, latencies_s in by_lane.items():
            self._end_to_end[lane].observe_all(latencies_s)

    def dead_letter(self, job: Job, rejection: Rejection) -> None:
        self.metrics.dead_letters.labels(rejection.stage, rejection.reason).inc()
        record = job.first_record
        if record.topic:  # or it is from a file, whose caller shows the refusal itself
            self.warn(rejection.reason, "Dead letter", reason=rejection.reason, source=record.place)
