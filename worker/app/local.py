"""The worker's pipeline without Kafka: records from an iterator, results in the same order."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from worker.app.core import build_coordinator
from worker.delivery.commit_point import CommitPoint
from worker.delivery.coordinator import Coordinator
from worker.delivery.job import Job
from worker.delivery.ledger import Ledger, finish, is_open
from worker.delivery.model import Classifier
from worker.delivery.records import Record
from worker.limits.governor import Governor
from worker.pipeline.loop import Pipeline
from worker.pipeline.shutdown import Shutdown
from worker.pipeline.threads import Mailbox
from worker.settings import Settings
from worker.telemetry.health import Health
from worker.telemetry.metrics import Metrics
from worker.telemetry.observer import Observer

_TOPIC = ""


def label_records(
    records: Iterable[Record],
    settings: Settings,
    model: Classifier,
    emit: Callable[[Record, Job], None],
    *,
    offset_as_id: bool = False,
    metrics: Metrics | None = None,
) -> None:
    """Call `emit` with each record and its finished job. An error from `records` is raised once
    the records before it are done. With `offset_as_id`, that serves where an ID is missing."""
    metrics = metrics or Metrics()
    governor, observer = Governor(settings, metrics), Observer(metrics, settings)
    coordinator = build_coordinator(settings, model, governor.use(model))
    ends = _Ends(records, coordinator, observer, emit)
    pipeline = Pipeline(
        settings,
        coordinator,
        [ends],
        ends,
        mailbox=Mailbox(),
        governor=governor,
        observer=observer,
        health=Health(settings.run.inference_timeout_s),
        shutdown=Shutdown(),
        fallback_id=ends.original_offset if offset_as_id else None,
    )
    try:
        pipeline.run()
    finally:
        ends.close()
        pipeline.close(wait_s=10)
    if ends.failure:
        raise ends.failure


class _Ends:
    """Source and sink in one. A thread reads, so that a slow pipe does not hold up results."""

    topic = _TOPIC

    def __init__(
        self,
        records: Iterable[Record],
        coordinator: Coordinator,
        observer: Observer,
        emit: Callable[[Record, Job], None],
    ) -> None:
        self.failure: Exception | None = None
        self._coordinator = coordinator
        self._observer = observer
        self._emit = emit
        self._ledger = coordinator.partitions.open(Ledger(_TOPIC, 0, CommitPoint(0), stored=True))
        self._incoming: queue.Queue[Record | None] = queue.Queue(
            coordinator.partitions.in_flight_limit
        )
        self._originals: dict[int, Record] = {}
        self._unemitted: deque[Job] = deque()
        self._ended = self._closed = False
        threading.Thread(target=self._pull, args=(records,), name="read", daemon=True).start()

    def read(self, limit: int, wait_s: float) -> list[Job]:
        records: list[Record] = []
        while len(records) < limit and not self._ended:
            try:
                record = self._incoming.get(timeout=0 if records else wait_s)
            except queue.Empty:
                break
            if record is None:
                self._ended = True
            else:
                index = self._ledger.next_offset + len(records)
                self._originals[index] = record
                records.append(Record(_TOPIC, 0, index, None, record.key, record.value))
        jobs = self._ledger.enter(records, time.monotonic()) if records else []
        self._unemitted += jobs
        return jobs

    def exhausted(self) -> bool:
        return self._ended

    def original_offset(self, record: Record) -> str:
        return str(self._originals[record.offset].offset)

    def tick(self) -> None:
        partitions, done = self._coordinator.partitions, []
        partitions.take_results()  # they go out in the order of the input instead
        while self._unemitted and not is_open(self._unemitted[0]):
            done.append(job := self._unemitted.popleft())
            self._emit(self._originals.pop(job.record.offset), job)
        finish(done)
        if done or self._coordinator.awaits_commit:
            self._observer.finished(done)
            self._coordinator.committed(partitions.offsets_commit([_TOPIC]))

    def close(self) -> None:
        self._closed = True
        while not self._incoming.empty():
            self._incoming.get()

    def _pull(self, records: Iterable[Record]) -> None:
        try:
            for record in records:
                self._incoming.put(record)
                if self._closed:
                    return
        except Exception as error:
            self.failure = error
        self._incoming.put(None)
