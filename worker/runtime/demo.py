"""The demo: a file goes through the embedded cluster and the real worker, and is read back."""

import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import orjson

from worker.config.settings import KafkaSettings, RunSettings, Settings, TelemetrySettings
from worker.core.records import Classifier, Record
from worker.errors import StopError
from worker.kafka.client.cluster import Cluster, embedded_cluster
from worker.kafka.tools.publisher import Publisher
from worker.kafka.tools.reader import TopicReader
from worker.messages.routing import Routes
from worker.metrics import Metrics
from worker.runtime.limits import Profiler
from worker.runtime.service import Worker

_KEPT = 200  # labels and dead letters kept for showing
# Well inside what the embedded cluster keeps of a partition.
_ROUND_RECORDS, _ROUND_BYTES = 1000, 1 << 20
_SILENCE_S = 120


class DemoResult:
    def __init__(self, kafka: KafkaSettings, metrics: Metrics) -> None:
        self.metrics = metrics
        self.sent = self.tombstones = 0
        self.too_large: list[int] = []  # lines that were not sent
        self.seconds = 0.0
        self.labels: list[dict[str, Any]] = []
        self.dead_letters: list[dict[str, str]] = []  # their headers
        self.classes, self.reasons = Counter[str](), Counter[str]()
        self.copies, self.due_copies = Counter[str](), Counter[str]()  # by routed topic
        self.sources: set[tuple[int, int]] = set()  # partition and offset, in this round
        self._routes, self._dlq_topic = Routes(kafka), kafka.dlq_topic

    @property
    def skipped(self) -> int:
        return int(self.metrics.total("skipped_total"))

    @property
    def accounted_for(self) -> int:
        return self.classes.total() + self.reasons.total() + self.tombstones + self.skipped

    def count(self, record: Record) -> None:
        if record.topic == self._dlq_topic:
            headers = {k: v.decode() for k, v in record.headers or () if v and k.startswith("dlq.")}
            self._first_time(int(headers["dlq.partition"]), int(headers["dlq.offset"]))
            self.reasons[headers["dlq.reason"]] += 1
            self.dead_letters += [headers] * (len(self.dead_letters) < _KEPT)
        elif record.topic in self._routes.topics:
            self.copies[record.topic] += record.value is not None
        elif record.value is None:
            self.tombstones += 1
        else:
            label = orjson.loads(record.value)
            self._first_time(label["source"]["partition"], label["source"]["offset"])
            self.classes[label["label"]] += 1
            self.labels += [label] * (len(self.labels) < _KEPT)
            reasons = tuple(label.get("review_reasons", ()))
            if topic := self._routes.topic_for(label["label"], reasons):
                self.due_copies[topic] += 1

    def _first_time(self, partition: int, offset: int) -> None:
        if (partition, offset) in self.sources:
            raise StopError(f"The record at {partition}:{offset} came out twice.")
        self.sources.add((partition, offset))


def run_demo(
    records: Iterable[Record],
    settings: Settings,
    model: Classifier,
    profiler: Profiler,
    on_progress: Callable[[int], object],
) -> DemoResult:
    """Raises StopError unless every record that was sent came out once, with its copy."""

    def catch_up() -> None:
        publisher.flush()
        seen.sent, seen.too_large = publisher.delivered, publisher.too_large
        seen.sources, heard_s = set(), time.monotonic()
        while (done := seen.accounted_for) < seen.sent or seen.copies != seen.due_copies:
            check_worker()
            on_progress(done)
            while record := reader.poll(0.02):
                seen.count(record)
                heard_s = time.monotonic()
            if seen.accounted_for == done and time.monotonic() - heard_s > _SILENCE_S:
                raise StopError(
                    f"{done} of {seen.sent} records came out, and "
                    f"{seen.copies.total()} of {seen.due_copies.total()} copies."
                )

    with embedded_worker(settings, model, profiler) as (worker, check_worker):
        kafka = worker.settings.kafka
        publisher, seen = Publisher(kafka, settings.messages), DemoResult(kafka, worker.metrics)
        reader = TopicReader(Cluster(kafka), kafka.written_topics, "earliest", follow=True)
        with contextlib.closing(reader):
            started_s, size = time.monotonic(), 0
            for number, record in enumerate(records, 1):
                publisher.publish(record)
                size += len(record.value or b"")
                if number % _ROUND_RECORDS == 0 or size >= _ROUND_BYTES:
                    catch_up()
                    size = 0
            catch_up()
            seen.seconds = time.monotonic() - started_s
    return seen


@contextlib.contextmanager
def embedded_worker(
    settings: Settings, model: Classifier, profiler: Profiler, fetch_wait_ms: int = 5
) -> Iterator[tuple[Worker, Callable[[], object]]]:
    """Yields the worker, and a call that raises what stopped it early.

    The cluster sits out every idle fetch in full, so a ticket may wait `fetch_wait_ms`.
    """
    # The classic protocol takes 3 s to form a group there.
    properties = (f"fetch.wait.max.ms={fetch_wait_ms}", "consumer.group.protocol=consumer")
    given = settings.kafka
    kafka = KafkaSettings(
        kafka_property=properties, route=given.route, review_topic=given.review_topic
    )
    with embedded_cluster([*kafka.input_topic, *kafka.written_topics]) as brokers:
        settings = dataclasses.replace(
            settings,
            kafka=dataclasses.replace(kafka, brokers=brokers),
            run=RunSettings(),
            telemetry=TelemetrySettings(http_port=0),
            batching=dataclasses.replace(settings.batching, lane=(), urgent_topic=()),
        )
        worker = Worker(settings, profiler, lambda _: model)
        with ThreadPoolExecutor(1, "worker") as pool:
            running = pool.submit(worker.run)
            try:
                while not (running.done() or worker.metrics.total("rebalances_total")):
                    time.sleep(0.01)
                yield worker, lambda: running.done() and running.result()
            finally:
                worker.stop()
        running.result()
