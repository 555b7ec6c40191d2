"""What the loop, its sources and its sink share."""

import math
from dataclasses import dataclass

from worker.batching.scheduler import Limits, Scheduler
from worker.delivery.coordinator import Coordinator
from worker.delivery.job import Job
from worker.delivery.model import Classifier
from worker.delivery.partition_ledgers import PartitionLedgers
from worker.limits.governor import Governor
from worker.pipeline.threads import Mailbox
from worker.settings import Settings
from worker.telemetry.health import Health
from worker.telemetry.metrics import Metrics
from worker.telemetry.observer import Observer

_MIN_WINDOW = 256
_WINDOW_BATCHES = 4
# Results wait for a whole transaction, or only for an acknowledgement. In the second case, those
# that wait out a long outage are repeated, so there should be few.
_SENT_WINDOWS = {"exactly-once": 16, "at-least-once": 2}


@dataclass
class Parts:
    settings: Settings
    coordinator: Coordinator
    mailbox: Mailbox
    observer: Observer
    health: Health
    governor: Governor
    stop_by_s: float = math.inf  # set once a stop is asked for

    @classmethod
    def assemble(
        cls,
        settings: Settings,
        model: Classifier,
        metrics: Metrics | None = None,
        health: Health | None = None,
        governor: Governor | None = None,
    ) -> "Parts":
        metrics = metrics or Metrics()
        governor = governor or Governor(settings, metrics)
        limits = governor.use(model)
        window = settings.run.max_in_flight or default_in_flight_limit(
            limits, model.traits.concurrency
        )
        coordinator = Coordinator(
            PartitionLedgers(window, _SENT_WINDOWS[settings.run.guarantee]),
            Scheduler[Job](limits, settings.batching.lanes()),
            model,
            settings.run.max_attempts,
            settings.run.max_dead_letter_share,
        )
        observer = Observer(metrics, settings)
        health = health or Health(settings.run.inference_timeout_s)
        return cls(settings, coordinator, Mailbox(), observer, health, governor)

    @property
    def partitions(self) -> PartitionLedgers:
        return self.coordinator.partitions

    @property
    def metrics(self) -> Metrics:
        return self.observer.metrics

    @property
    def stopping(self) -> bool:
        return self.stop_by_s < math.inf


def default_in_flight_limit(limits: Limits, concurrency: int) -> int:
    return max(_MIN_WINDOW, _WINDOW_BATCHES * limits.max_batch_size * concurrency)
