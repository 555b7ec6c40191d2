"""The batch limits in force: from the settings, a profile and a latency budget."""

import logging
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker.config.settings import BatchingSettings, Settings
from worker.core.records import Classifier, EngineTraits, Job
from worker.core.scheduler import Limits, MicroBatch
from worker.metrics import Metrics
from worker.runtime.logs import Throttle
from worker.runtime.profile import Knee, Profile

_log = logging.getLogger("worker")

HEADROOM = 0.2  # of the budget, for the queues that bursts leave
_WORTH_SHRINKING = 0.9
_LONGEST_WAIT_MS = 60_000
_REVIEW_EVERY_S = 5.0
_REPEAT_WARNING_AFTER_S = 60.0
_RECENT_BATCHES = 500
_ENOUGH_BATCHES = 30
_ENOUGH_LABELS = 100
_NOTABLE_DRIFT = 1.15


class Delivery(NamedTuple):
    """The parts of a ticket's latency that are spent outside the scheduler and the engine."""

    transit_ms: float
    transaction_ms: float = 0  # how often one commits, under exactly-once

    @classmethod
    def of(cls, settings: Settings) -> "Delivery":
        if settings.run.guarantee != "exactly-once":
            return cls(settings.batching.delivery_ms)
        # A transaction takes about as many trips again.
        return cls(2 * settings.batching.delivery_ms, settings.run.commit_interval_ms)


class Derivation(NamedTuple):
    limits: Limits
    batch_p99_ms: float
    least_budget_ms: float  # what these limits need: their wait, two batches, delivery and headroom


def derive(
    profile: Profile,
    budget_ms: float,
    delivery: Delivery,
    explicit: BatchingSettings,
    drift: float = 1.0,
) -> Derivation:
    """The knee, or the largest batch below it that fits. Limits that were set stay as they are.

    `drift` is how many times longer batches now take than the profile says.
    """
    room_ms = budget_ms - HEADROOM * budget_ms - sum(delivery)
    shapes = [(s, drift * batch_p99_ms(profile, s)) for s in _shrinking(profile, explicit)]
    fitting = (pair for pair in shapes if 2 * pair[1] + (explicit.max_wait_ms or 0) <= room_ms)
    # The longest ticket runs alone at any limit, so past a point smaller batches only cost.
    near_quickest = (pair for pair in shapes if pair[1] * _WORTH_SHRINKING <= shapes[-1][1])
    shape, batch_ms = next(fitting, None) or next(near_quickest)
    wait_ms = explicit.max_wait_ms
    if profile.subject.batches_itself:
        wait_ms = 0
    elif wait_ms is None:
        wait_ms = min(_LONGEST_WAIT_MS, max(0, int(room_ms - 2 * batch_ms)))
    limits = Limits(shape.size, shape.tokens, wait_ms, profile.subject.pads)
    return Derivation(limits, batch_ms, (wait_ms + 2 * batch_ms + sum(delivery)) / (1 - HEADROOM))


def batch_p99_ms(profile: Profile, shape: Knee) -> float:
    """Over full batches of every measured length, each with the measured variation."""
    seconds = [
        profile.costs.uniform_s(max(1, min(shape.size, shape.tokens // length)), length)
        for length in profile.lengths
    ]
    return 1000 * float(np.quantile(np.outer(seconds, profile.variation), 0.99))


def _shrinking(profile: Profile, explicit: BatchingSettings) -> Iterator[Knee]:
    size, tokens = profile.knee
    if profile.subject.batches_itself:
        yield Knee(1, tokens)
        return
    # One limit that was set must not be undercut by the other's knee.
    size = max(size, (explicit.max_batch_tokens or 0) // profile.lengths[0])
    if explicit.max_batch_size:
        tokens = max(tokens, explicit.max_batch_size * profile.lengths[-1])
    while True:
        yield Knee(explicit.max_batch_size or max(1, size), explicit.max_batch_tokens or tokens)
        if tokens < 2 * profile.lengths[0]:
            return
        size, tokens = size // 2, tokens // 2


# Results that wait for the broker, as a multiple of the records that wait for the model. They
# wait for a whole transaction, or only for an acknowledgement. In the second case, those that
# wait out a long outage are repeated, so there should be few.
SENT_MULTIPLE = {"exactly-once": 16, "at-least-once": 2}
_FEWEST_RECORDS = 256
_BATCHES_PER_STREAM = 4


def default_in_flight_limit(limits: Limits, concurrency: int) -> int:
    return max(_FEWEST_RECORDS, _BATCHES_PER_STREAM * limits.max_batch_size * concurrency)


def _given_limits(given: BatchingSettings, traits: EngineTraits, profile: Profile | None) -> Limits:
    """The settings. Where they are silent, the profile's knee or the device's defaults."""
    size, tokens = profile.knee if profile else (traits.max_batch_size, traits.max_batch_tokens)
    if traits.batches_itself:
        return Limits(1, tokens, 0)
    wait_ms = traits.max_wait_ms if given.max_wait_ms is None else given.max_wait_ms
    return Limits(
        given.max_batch_size or size, given.max_batch_tokens or tokens, wait_ms, traits.pads
    )


class Governor:
    """A model's limits, which follow how long its batches really take."""

    def __init__(
        self, model: Classifier, profile: Profile | None, settings: Settings, metrics: Metrics
    ) -> None:
        self.model, self.profile = model, profile
        self.limits = _given_limits(settings.batching, model.traits, profile)
        self._settings, self._metrics = settings, metrics
        self._budget_ms = settings.batching.latency_budget_ms
        self._drift = 1.0
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_BATCHES)
        self._review_at_s = 0.0
        self._warnings = Throttle(_REPEAT_WARNING_AFTER_S)
        if profile and self._budget_ms:
            self._derive(profile, self._budget_ms)
            self._counts_seen = self._label_counts()

    def ran(self, batch: MicroBatch[Job], seconds: float, running: int) -> None:
        if (profile := self.profile) and batch.jobs[0].model is self.model:
            expected_s = profile.costs.mixed_s(batch.lengths, profile.subject.pads)
            expected_s *= profile.mean_variation / profile.speed(running)
            self._recent.append((seconds, expected_s))

    def review(self, now: float) -> Limits:
        if self._budget_ms and self.profile and now >= self._review_at_s:
            self._review_at_s = now + _REVIEW_EVERY_S
            if len(self._recent) >= _ENOUGH_BATCHES:
                measured_s, expected_s = map(sum, zip(*self._recent, strict=True))
                drift = measured_s / expected_s
                if not 1 / _NOTABLE_DRIFT < drift / self._drift < _NOTABLE_DRIFT:
                    self._drift = drift
                    self._derive(self.profile, self._budget_ms)
            self._tell_of_late_labels(now)
        return self.limits

    def _derive(self, profile: Profile, budget_ms: float) -> None:
        batching, delivery = self._settings.batching, Delivery.of(self._settings)
        self.limits, batch_ms, least_ms = derive(
            profile, budget_ms, delivery, batching, self._drift
        )
        limits = self.limits.as_settings()
        fields = {
            "latency_budget_ms": budget_ms,
            "batch_p99_ms": round(batch_ms, 1),
            "delivery_ms": sum(delivery),
            "headroom_ms": round(HEADROOM * budget_ms, 1),
            "drift": round(self._drift, 2),
            "knee_size": profile.knee.size,
            "knee_tokens": profile.knee.tokens,
            **limits,
            "set_explicitly": [name for name in limits if getattr(batching, name) is not None],
        }
        _log.info("Derived limits: wait = budget - 2 batches - delivery - headroom", extra=fields)
        if least_ms > budget_ms:
            _log.warning(
                "The latency budget cannot be met with headroom for long tickets. Raise it, or "
                "lower --max-ticket-tokens, --commit-interval-ms or an explicit --max-* limit, "
                "or use a faster device",
                extra={"least_budget_ms": round(least_ms)},
            )

    def _label_counts(self) -> NDArray[np.float64]:
        return np.array([self._metrics.total(n) for n in ("labels_total", "budget_missed_total")])

    def _tell_of_late_labels(self, now: float) -> None:
        """No limit helps against more load than the device can take, so that is only told."""
        counts = self._label_counts()
        labels, late = (counts - self._counts_seen).tolist()
        if labels < _ENOUGH_LABELS:
            return
        self._counts_seen = counts
        if late / labels > 0.01 and self._warnings.allows("late", now):
            _log.warning(
                "Over 1% of labels are late. If the lag is not falling, add replicas",
                extra={"late_share": round(late / labels, 3)},
            )
