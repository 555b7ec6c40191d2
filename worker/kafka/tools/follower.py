"""Following a topic in a consumer group, for work on each record that is slow and may repeat."""

import contextlib
import time
from collections import deque
from collections.abc import Collection

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from worker.config.settings import KafkaSettings
from worker.core.records import Record
from worker.kafka.client.cluster import Cluster
from worker.kafka.client.config import client_config
from worker.kafka.client.fetching import fetch_properties, is_lasting, to_record
from worker.kafka.client.positions import Backfill, committed, offsets_at
from worker.kafka.commit.committer import CallTimeoutError, call_within

_EVERY_S, _TIMEOUT_S = 0.2, 10
_DEFAULTS = {
    "partition.assignment.strategy": "cooperative-sticky",
    "session.timeout.ms": 10_000,
    "heartbeat.interval.ms": 1000,
    "queued.max.messages.kbytes": 8192,
    "fetch.queue.backoff.ms": 20,
    "fetch.wait.max.ms": 200,
}
_REQUIRED = {"auto.offset.reset": "earliest", "enable.partition.eof": True}


def group_starts(
    start_from: str | int, consumer: Consumer, topic: str, partitions: Collection[int]
) -> dict[int, int]:
    points = committed(consumer, topic, partitions, _TIMEOUT_S) if partitions else {}
    new = offsets_at(consumer, topic, set(partitions) - points.keys(), start_from, _TIMEOUT_S)
    return new | {number: point.offset for number, point in points.items()}


class Follower:
    """Commits only as far as `settle` says. Its methods raise KafkaException."""

    def __init__(
        self, kafka: KafkaSettings, cluster: Cluster, start_from: str | int, *, until_end: bool
    ) -> None:
        self._topic, self._start_from = kafka.output_topic, start_from
        self._read: dict[int, int] = {}  # the next offset of each partition that it owns
        self._settled: dict[int, int] = {}
        self._committed: dict[int, int] = {}
        self._behind: set[int] | None = None  # partitions not read to their end, once it has joined
        self._commit_at_s = 0.0
        self._errors: deque[KafkaError] = deque(maxlen=32)
        partitions = cluster.partitions(self._topic)
        self._backfill = Backfill(self._topic, partitions, "end") if until_end else None
        callbacks = {"error_cb": self._errors.append, "on_commit": self._on_commit}
        defaults = _DEFAULTS | fetch_properties(cluster) | callbacks
        required = _REQUIRED | {"group.id": kafka.group}
        self._consumer = Consumer(client_config("consumer", kafka, defaults, required))
        self._consumer.subscribe(
            [self._topic], on_assign=self._on_assign, on_revoke=self._on_revoke, on_lost=self._drop
        )

    @property
    def is_idle(self) -> bool:
        return self._behind == set()

    def has_ended(self) -> bool:
        """Whether the whole group has settled everything up to `until_end`."""
        return bool(self._backfill and self._backfill.finished(self._consumer))

    def poll(self, wait_s: float = _EVERY_S) -> Record | None:
        if time.monotonic() >= self._commit_at_s and self._settled != self._committed:
            self._commit(wait=False)
        may_read = not self._backfill or self._backfill.may_read(self._consumer)
        message = self._consumer.poll(wait_s) if may_read else None
        error = message.error() if message is not None else None
        if error and error.code() != KafkaError._PARTITION_EOF:
            self._errors.append(error)
            message = None
        while self._errors:
            if is_lasting(lasting := self._errors.popleft()):
                raise KafkaException(lasting)
        if message is None or self._behind is None:
            return None
        partition, offset = message.partition() or 0, message.offset() or 0
        end = self._backfill.end_of(partition) if self._backfill else offset + 1
        if error or offset >= end:
            self._read[partition] = int(min(offset, end))
            self._behind.discard(partition)
            return None
        self._read[partition] = offset + 1
        self._behind.add(partition)
        return to_record(message)

    def stay(self) -> None:
        """Keeps its place in the group during a long wait. A pause would outlive a rebalance."""
        if record := self.poll(0):
            self._read[record.partition] = record.offset
            self._consumer.seek(TopicPartition(self._topic, record.partition, record.offset))

    def settle(self) -> None:
        """Every record that `poll` has given is done with."""
        self._settled = self._read.copy()

    def close(self) -> None:
        """Leaving the group revokes its partitions, which commits them."""
        with contextlib.suppress(CallTimeoutError, KafkaException):
            call_within(lambda _: self._consumer.close(), _TIMEOUT_S)

    def _commit(self, *, wait: bool) -> None:
        self._committed, self._commit_at_s = self._settled.copy(), time.monotonic() + _EVERY_S
        if places := [TopicPartition(self._topic, *place) for place in self._settled.items()]:
            with contextlib.suppress(KafkaException):  # the next owner redoes the work
                self._consumer.commit(offsets=places, asynchronous=not wait)  # type: ignore[call-overload]

    def _on_commit(self, error: KafkaError | None, places: list[TopicPartition]) -> None:
        if failures := list(filter(None, [error, *(place.error for place in places)])):
            self._errors.extend(failures)
            self._committed = {}

    def _on_assign(self, consumer: Consumer, places: list[TopicPartition]) -> None:
        numbers = {place.partition for place in places}
        starts = group_starts(self._start_from, consumer, self._topic, numbers)
        self._behind = (self._behind or set()) | numbers
        consumer.incremental_assign([TopicPartition(self._topic, *at) for at in starts.items()])

    def _on_revoke(self, consumer: Consumer, places: list[TopicPartition]) -> None:
        self._commit(wait=True)
        self._drop(consumer, places)

    def _drop(self, _: Consumer, places: list[TopicPartition]) -> None:
        for place in places:
            self._read.pop(place.partition, None)
            self._settled.pop(place.partition, None)
            (self._behind or set()).discard(place.partition)
