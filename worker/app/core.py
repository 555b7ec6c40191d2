"""The pure core, set up from the settings."""

from worker.batching.scheduler import Limits, Scheduler
from worker.delivery.coordinator import Coordinator
from worker.delivery.job import Job
from worker.delivery.model import Classifier
from worker.delivery.partition_ledgers import PartitionLedgers
from worker.limits.in_flight import SENT_MULTIPLE, default_in_flight_limit
from worker.settings import Settings


def build_coordinator(settings: Settings, model: Classifier, limits: Limits) -> Coordinator:
    run = settings.run
    in_flight_limit = run.max_in_flight or default_in_flight_limit(limits, model.traits.concurrency)
    return Coordinator(
        PartitionLedgers(in_flight_limit, SENT_MULTIPLE[run.guarantee]),
        Scheduler[Job](limits, settings.batching.lanes()),
        model,
        run.max_attempts,
        run.max_dead_letter_share,
    )
