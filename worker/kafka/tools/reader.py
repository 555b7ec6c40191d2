"""Reading topics for a command. It joins no group and commits nothing."""

import random
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice, product
from typing import Generic, NamedTuple, Self, TypeAlias, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from worker.config.settings import KafkaSettings, Settings
from worker.core.records import Record
from worker.errors import StopError
from worker.kafka.client.cluster import Cluster, failure, stopping
from worker.kafka.client.config import client_config
from worker.kafka.client.fetching import fetch_properties, is_lasting, to_record
from worker.kafka.client.positions import Starts, TopicWatch, offsets_at

T = TypeVar("T")
Offsets: TypeAlias = dict[tuple[str, int], int]  # by topic and partition
# `earliest`, `latest`, a time in milliseconds, or a function of a topic and its partitions' ends.
Start: TypeAlias = str | int | Callable[[Consumer, str, dict[int, int]], dict[int, int]]

_TIMEOUT_S = 30
_RUNS, _SHORTEST_RUN = 20, 100  # of a sample
_DEFAULTS = {
    "fetch.wait.max.ms": 50,
    "fetch.queue.backoff.ms": 10,
    "queued.max.messages.kbytes": 8192,
}
_REQUIRED = {"enable.partition.eof": True, "auto.offset.reset": "earliest"}
_LEADER_MOVING = (KafkaError.NOT_LEADER_FOR_PARTITION, KafkaError.LEADER_NOT_AVAILABLE)


class TopicReader:
    """Reads committed records. Unless it follows, it stops at the ends that it saw at first."""

    def __init__(
        self,
        kafka: KafkaSettings,
        cluster: Cluster,
        topics: Iterable[str],
        start: Start = "earliest",
        *,
        follow: bool = False,
    ) -> None:
        self.unread: Offsets = {}  # the ends that it has yet to reach
        self._cluster, self._topics = cluster, list(topics)
        self._names, self._follows = ", ".join(self._topics), follow
        defaults = _DEFAULTS | fetch_properties(cluster)
        required = _REQUIRED | {"group.id": kafka.group}
        self._consumer = Consumer(client_config("consumer", kafka, defaults, required))
        try:
            ends = self.offsets("end")
            self._assign(
                {at: range(first, ends.get(at, 0)) for at, first in self.offsets(start).items()}
            )
        except StopError:
            self.close()
            raise

    def close(self) -> None:
        self._consumer.close()

    def __iter__(self) -> Iterator[Record]:
        heard_s = time.monotonic()
        while self._follows or self.unread:
            if record := self.poll():
                yield record
                heard_s = time.monotonic()
            elif not self._follows and time.monotonic() - heard_s > _TIMEOUT_S:
                raise StopError(f"{self._names} was silent for {_TIMEOUT_S} s. Check Kafka.")

    def poll(self, wait_s: float = 0.2) -> Record | None:
        if (message := self._consumer.poll(wait_s)) is None:
            return None
        if error := message.error():
            if is_lasting(error):
                raise failure(error, f"read {self._names}")
            if error.code() == KafkaError._PARTITION_EOF:  # the last offsets may be gaps
                self.unread.pop((message.topic() or "", message.partition() or 0), None)
            return None
        record = to_record(message)
        end = self.unread.get(place := (record.topic, record.partition), 0)
        if place in self.unread and record.offset + 1 >= end:
            del self.unread[place]
            if not self._follows:
                self._consumer.incremental_unassign([TopicPartition(*place)])
        return record if self._follows or record.offset < end else None

    def offsets(self, where: Start) -> Offsets:
        """In the partitions that there are now."""
        with stopping(f"read {self._names}"):
            found = {topic: self._offsets_in(topic, where) for topic in self._topics}
        return {(topic, n): offset for topic in found for n, offset in found[topic].items()}

    def sample(
        self, firsts: Offsets, ends: Offsets, most: int
    ) -> tuple[Iterator[Record], int, int]:
        """About `most` records, how many offsets they take up, and how many are skipped.

        They come as evenly spread runs, in which each partition has its share.
        """
        # A partition that is new, or has been cut, is read from its start.
        spans = {
            p: range(firsts[p] if firsts.get(p, end + 1) <= end else 0, end)
            for p, end in ends.items()
        }
        total = sum(map(len, spans.values()))
        count = 1 if total <= most else min(_RUNS, 1 + most // _SHORTEST_RUN)
        share = min(1, most / max(1, total)) / count
        runs: list[dict[tuple[str, int], range]] = [{} for _ in range(count)]
        for (number, run), (place, span) in product(enumerate(runs, 1), spans.items()):
            # Rounding at random is fair to a quiet partition.
            if size := int(len(span) * share + random.random()):
                run[place] = span[: len(span) * number // count][-size:]
        taken = sum(len(span) for run in runs for span in run.values())
        return chain.from_iterable(map(self._assign, runs)), taken, max(0, total - taken)

    def _assign(self, spans: dict[tuple[str, int], range]) -> Self:
        self.unread = {at: span.stop for at, span in spans.items() if span}
        wanted = spans if self._follows else self.unread
        with stopping(f"read {self._names}"):
            self._consumer.incremental_unassign(self._consumer.assignment())
            self._consumer.incremental_assign([TopicPartition(*p, spans[p].start) for p in wanted])
        return self

    def _offsets_in(self, topic: str, where: Start) -> dict[int, int]:
        if callable(where):
            return where(self._consumer, topic, self._offsets_in(topic, "end"))
        numbers, deadline = self._cluster.partitions(topic), time.monotonic() + _TIMEOUT_S
        while True:
            try:
                return offsets_at(self._consumer, topic, numbers, where, _TIMEOUT_S)
            except KafkaException as failed:
                if failed.args[0].code() not in _LEADER_MOVING or time.monotonic() > deadline:
                    raise
            time.sleep(0.1)


def read_topic(
    kafka: KafkaSettings,
    cluster: Cluster,
    topics: str | Iterable[str],
    start: Start = "earliest",
    *,
    follow: bool = False,
) -> Iterator[Record]:
    names = [topics] if isinstance(topics, str) else topics
    with closing(TopicReader(kafka, cluster, names, start, follow=follow)) as reader:
        yield from reader


class Sample(NamedTuple):
    records: list[Record]
    pending: bool  # false if the group had nothing left, and these are the newest it has passed


def sample_records(settings: Settings, count: int) -> Sample:
    """Those that the worker's group would read next."""
    kafka, cluster = settings.kafka, Cluster(settings.kafka)
    cluster.require_topics(settings.input_topics)

    def next_for_group(consumer: Consumer, topic: str, ends: dict[int, int]) -> dict[int, int]:
        starts = Starts(cluster, TopicWatch(cluster, topic), kafka.group, settings.run.start_from)
        stored, new = starts.read(consumer, ends, _TIMEOUT_S)
        return {number: start.offset for number, start in (stored | new).items()}

    def newest(_: Consumer, __: str, ends: dict[int, int]) -> dict[int, int]:
        return {number: max(0, end - count) for number, end in ends.items()}

    def read(start: Start) -> list[Record]:
        return list(islice(read_topic(kafka, cluster, settings.input_topics, start), count))

    pending = read(next_for_group)
    return Sample(pending or read(newest), bool(pending))


class Latest(Generic[T]):
    """The last word on each ID. Offsets order one partition, and timestamps the rest.

    None is a deletion, and wins a tie.
    """

    def __init__(self) -> None:
        self._by_id: dict[str, dict[tuple[str, int], tuple[int, T | None]]] = {}

    def put(self, ticket_id: str, record: Record, value: T | None) -> None:
        """In each partition's order."""
        places = self._by_id.setdefault(ticket_id, {})
        places[record.topic, record.partition] = record.timestamp_ms or 0, value

    def forget(self, ticket_id: str) -> None:
        self._by_id.pop(ticket_id, None)

    def values(self) -> dict[str, T | None]:
        """By ID, oldest first, whatever the order in which the partitions were read."""
        last = {
            ticket_id: max(
                (time_ms, value is None, place, value) for place, (time_ms, value) in places.items()
            )
            for ticket_id, places in self._by_id.items()
        }
        return {key: last[key][3] for key in sorted(last, key=lambda key: (last[key][0], key))}
