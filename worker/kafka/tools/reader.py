"""Reading topics for a command: from outside any group, or as a member that commits its work."""

import contextlib
import random
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice, product
from typing import Generic, NamedTuple, Self, TypeAlias, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from worker.config.settings import Settings
from worker.core.records import Record
from worker.errors import StopError
from worker.kafka.client.cluster import Cluster, ask, failure, stopping
from worker.kafka.client.fetching import consumer_config, is_lasting, to_record
from worker.kafka.client.positions import Backfill, TopicWatch, committed, offsets_at
from worker.threads import CallTimeoutError, call_within

T = TypeVar("T")
Offsets: TypeAlias = dict[tuple[str, int], int]  # by topic and partition
# `earliest`, `latest`, a time in milliseconds, or a function of a topic and its partitions' ends.
Start: TypeAlias = str | int | Callable[[Consumer, str, dict[int, int]], dict[int, int]]

_TIMEOUT_S = 30
_EVERY_S, _MEMBER_TIMEOUT_S = 0.2, 10
_RUNS, _SHORTEST_RUN = 20, 100  # of a sample
_PROMPTLY = {"fetch.wait.max.ms": 50, "fetch.queue.backoff.ms": 10}


class TopicReader:
    """Reads committed records. Unless it follows, it stops at the ends that it saw at first."""

    def __init__(
        self, cluster: Cluster, topics: Iterable[str], start: Start, *, follow: bool = False
    ) -> None:
        self._unread: Offsets = {}  # the ends that it has yet to reach
        self._cluster, self._topics = cluster, list(topics)
        self._names, self._follows = ", ".join(self._topics), follow
        self._consumer = Consumer(consumer_config(cluster, _PROMPTLY))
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
        while self._follows or self._unread:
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
                self._unread.pop((message.topic() or "", message.partition() or 0), None)
            return None
        record = to_record(message)
        end = self._unread.get(place := (record.topic, record.partition), 0)
        if place in self._unread and record.offset + 1 >= end:
            del self._unread[place]
            if not self._follows:
                self._consumer.incremental_unassign([TopicPartition(*place)])
        return record if self._follows or record.offset < end else None

    def offsets(self, where: Start) -> Offsets:
        """In the partitions that there are now."""
        found = {t: ask(f"read {t}", partial(self._offsets_in, t, where)) for t in self._topics}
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
        self._unread = {at: span.stop for at, span in spans.items() if span}
        wanted = spans if self._follows else self._unread
        with stopping(f"read {self._names}"):
            self._consumer.incremental_unassign(self._consumer.assignment())
            self._consumer.incremental_assign([TopicPartition(*p, spans[p].start) for p in wanted])
        return self

    def _offsets_in(self, topic: str, where: Start) -> dict[int, int]:
        if callable(where):
            return where(self._consumer, topic, self._offsets_in(topic, "end"))
        return offsets_at(self._consumer, topic, self._cluster.partitions(topic), where, _TIMEOUT_S)


def read_topic(
    cluster: Cluster, topics: str | Iterable[str], start: Start = "earliest", follow: bool = False
) -> Iterator[Record]:
    names = [topics] if isinstance(topics, str) else topics
    with closing(TopicReader(cluster, names, start, follow=follow)) as reader:
        yield from reader


class Sample(NamedTuple):
    records: list[Record]
    pending: bool  # false if the group had nothing left, and these are the newest it has passed


def sample_records(settings: Settings, count: int) -> Sample:
    """Those that the worker's group would read next."""
    cluster = Cluster(settings.kafka)
    cluster.require_topics(settings.input_topics)

    def next_for_group(consumer: Consumer, topic: str, ends: dict[int, int]) -> dict[int, int]:
        watch = TopicWatch(cluster, topic)
        stored, new = watch.starts(consumer, ends, settings.run.start_from, _TIMEOUT_S)
        return {number: start.offset for number, start in (stored | new).items()}

    def newest(_: Consumer, __: str, ends: dict[int, int]) -> dict[int, int]:
        return {number: max(0, end - count) for number, end in ends.items()}

    def read(start: Start) -> list[Record]:
        return list(islice(read_topic(cluster, settings.input_topics, start), count))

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


def group_starts(
    start_from: str | int, consumer: Consumer, topic: str, partitions: Collection[int]
) -> dict[int, int]:
    points = committed(consumer, topic, partitions, _MEMBER_TIMEOUT_S) if partitions else {}
    new = set(partitions) - points.keys()
    starts = offsets_at(consumer, topic, new, start_from, _MEMBER_TIMEOUT_S)
    return starts | {number: point.offset for number, point in points.items()}


class Follower:
    """Follows the labels in a group, for work on each that is slow and may repeat.

    It commits only as far as `settle` says. Its methods raise KafkaException.
    """

    def __init__(self, cluster: Cluster, start_from: str | int, until: str | None) -> None:
        self._topic, self._start_from = cluster.kafka.output_topic, start_from
        self._read: dict[int, int] = {}  # the next offset of each partition that it owns
        self._settled: dict[int, int] = {}
        self._committed: dict[int, int] = {}
        self._behind: set[int] | None = None  # partitions not read to their end, once it has joined
        self._commit_at_s = 0.0
        self._errors: deque[KafkaError] = deque(maxlen=32)
        cluster.require_topics([self._topic])
        self._backfill = Backfill(cluster, self._topic, until)
        callbacks = {"error_cb": self._errors.append, "on_commit": self._on_commit}
        defaults = {"session.timeout.ms": 10_000} | callbacks
        self._consumer = Consumer(consumer_config(cluster, defaults))
        self._consumer.subscribe(
            [self._topic], on_assign=self._on_assign, on_revoke=self._on_revoke, on_lost=self._drop
        )

    @property
    def is_idle(self) -> bool:
        return self._behind == set()

    def has_ended(self) -> bool:
        """Whether the whole group has settled everything up to `until`."""
        return self._backfill.finished(self._consumer)

    def poll(self, wait_s: float = _EVERY_S) -> Record | None:
        if time.monotonic() >= self._commit_at_s and self._settled != self._committed:
            self._commit(wait=False)
        message = self._consumer.poll(wait_s) if self._backfill.may_read(self._consumer) else None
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
        end = self._backfill.end_of(partition)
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
            call_within(lambda _: self._consumer.close(), _MEMBER_TIMEOUT_S)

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
