"""Where reading starts and ends: commit points, --start-from and --until.

Also the two events that give offsets another meaning: a topic made again, and a log that was cut.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from confluent_kafka import Consumer, KafkaException, Message, TopicCollection, TopicPartition, Uuid
from confluent_kafka.admin import OffsetSpec, TopicDescription

from worker.core.ledger import NO_EPOCH, CommitPoint, Ledger, Origin
from worker.kafka.client.cluster import Cluster
from worker.kafka.client.reading import Reading

TIMEOUT_S = 2  # short, since the loop waits meanwhile and tries again
_ASK_EVERY_S = 0.5
_WATCH_TIMEOUT_S = 5
_NO_ID = str(Uuid(0, 0))  # from brokers before Kafka 2.8


class TopicWatch:
    """A topic's ID and ends, and where the group goes on in it.

    A topic that is deleted and made again gets a new ID. librdkafka reads on in it at the old
    offset, and does not say so.
    """

    def __init__(
        self,
        cluster: Cluster,
        topic: str,
        on_replaced: Callable[[], None] = lambda: None,
        reads: Reading | None = None,
    ) -> None:
        """`on_replaced` runs on the thread that learns of it."""
        self.topic = topic
        self.topic_id = _NO_ID if cluster.is_embedded else None  # None until the first answer
        self.first_partitions = 0  # how many it had at the first answer
        # A consumer learns these only by fetching, which it does not while paused or backed up.
        self.end_offsets: dict[int, int] = {}
        self._ends: dict[TopicPartition, Future[Any]] = {}
        self._cluster = cluster
        self._on_replaced = on_replaced
        self._reads = reads
        self._earlier_ids: set[str | None] = set()
        self._lock = threading.Lock()
        self._as_of_s = 0.0
        self._background: tuple[Future[TopicDescription], float] | None = None

    @property
    def replaced(self) -> bool:
        return bool(self._earlier_ids)

    def starts(
        self, consumer: Consumer, numbers: Collection[int], start_from: str | int, timeout_s: float
    ) -> tuple[dict[int, CommitPoint], dict[int, CommitPoint]]:
        """Those that Kafka holds, and those of the other partitions: the beginning, or
        `start_from`. Raises KafkaException."""
        found = committed(consumer, self.topic, numbers, timeout_s)
        if self.topic_id is None or any(self.differs_from(p.origin) for p in found.values()):
            self.refresh(timeout_s)  # it may be our own ID that is out of date
        origin = Origin(self._cluster.metadata.cluster_id, self.topic_id, reads=self._reads)
        stored = {
            number: replace(
                point, origin=origin._replace(first_partitions=point.origin.first_partitions)
            )
            for number, point in found.items()
            if not self.differs_from(point.origin)
        }
        new = {number for number in numbers if number not in stored}
        original: set[int] = set()
        if new and start_from != "earliest":
            first_partitions = self._original_partitions(max(new), timeout_s)
            origin = origin._replace(first_partitions=first_partitions)
            original = {number for number in new if number < first_partitions}
        offsets = offsets_at(consumer, self.topic, original, start_from, timeout_s)
        offsets |= offsets_at(consumer, self.topic, new - original, "earliest", timeout_s)
        return stored, {n: CommitPoint(offset, origin=origin) for n, offset in offsets.items()}

    def differs_from(self, origin: Origin) -> bool:
        """Offsets that were mirrored from another cluster name its topic, and still hold here."""
        same_cluster = origin.cluster_id == self._cluster.metadata.cluster_id
        ids = {origin.topic_id, self.topic_id} - {None, _NO_ID}
        return same_cluster and len(ids) == 2

    def refresh_in_background(self, partitions: Collection[int] = ()) -> None:
        """Take the last answers if they have come, and ask again."""
        admin = self._cluster.admin
        admin.poll(0)
        if all(answer.done() for answer in self._ends.values()):
            answered = {p: answer for p, answer in self._ends.items() if not answer.exception()}
            self.end_offsets = {p.partition: end.result().offset for p, end in answered.items()}
            wanted = {TopicPartition(self.topic, n): OffsetSpec.latest() for n in partitions}
            self._ends = (
                admin.list_offsets(wanted, request_timeout=_WATCH_TIMEOUT_S) if wanted else {}
            )
        if self._cluster.is_embedded:
            return
        if self._background:
            if not self._background[0].done():
                return
            with contextlib.suppress(KafkaException):
                self._learn(*self._background)
        self._background = self._ask(_WATCH_TIMEOUT_S)

    def refresh(self, timeout_s: float) -> None:
        """From any thread. Raises KafkaException if the topic is gone or Kafka is away."""
        try:
            self._learn(*self._ask(timeout_s / 2))
        except KafkaException:
            # The question goes to one broker until an answer from any names another.
            self._cluster.admin.list_topics(self.topic, timeout_s / 4)
            self._learn(*self._ask(timeout_s / 4))

    def _original_partitions(self, highest: int, timeout_s: float) -> int:
        """How many partitions the topic had when the group began. Later ones are newer than it."""
        count = max(self.first_partitions, highest + 1)
        places = [TopicPartition(self.topic, number) for number in range(count)]
        # Unlike a consumer, the admin client does not wait for other workers' transactions.
        answer = self._cluster.ask_offsets(self._cluster.kafka.group, places, timeout_s).result()
        points = commit_points(answer.topic_partitions or [])
        if self.replaced or any(self.differs_from(p.origin) for p in points.values()):
            return 0
        if not points:
            return self.first_partitions
        counts = [point.origin.first_partitions for point in points.values()]
        # Commits with no count are from the first release or another program.
        return min((count for count in counts if count is not None), default=max(points) + 1)

    def _ask(self, timeout_s: float) -> tuple[Future[TopicDescription], float]:
        asked_s, topics = time.monotonic(), TopicCollection([self.topic])
        answers = self._cluster.admin.describe_topics(topics, request_timeout=timeout_s)
        return answers[self.topic], asked_s

    def _learn(self, answer: Future[TopicDescription], asked_s: float) -> None:
        description = answer.result()
        topic_id = str(description.topic_id)
        with self._lock:
            # Answers can cross, and a broker can be behind the others.
            if asked_s < self._as_of_s or topic_id in self._earlier_ids:
                return
            self._as_of_s, before = asked_s, self.topic_id
            if before is None:
                self.topic_id, self.first_partitions = topic_id, len(description.partitions)
            elif before == _NO_ID:
                self.topic_id = topic_id
            elif topic_id not in (before, _NO_ID):
                self._earlier_ids.add(before)
                self.topic_id = topic_id
                self._on_replaced()


def committed(
    consumer: Consumer, topic: str, partitions: Collection[int], timeout_s: float = TIMEOUT_S
) -> dict[int, CommitPoint]:
    """Of the partitions that have one. Waits out a transaction that holds their offsets."""
    places = [TopicPartition(topic, number) for number in partitions]
    return commit_points(consumer.committed(places, timeout_s))


def commit_points(places: list[TopicPartition]) -> dict[int, CommitPoint]:
    return {
        place.partition: replace(
            CommitPoint.from_commit(place.offset, place.metadata),
            leader_epoch=NO_EPOCH if place.leader_epoch is None else place.leader_epoch,
        )
        for place in _checked(places)
        if place.offset >= 0
    }


def offsets_at(
    consumer: Consumer,
    topic: str,
    partitions: Collection[int],
    where: str | int,
    timeout_s: float = TIMEOUT_S,
) -> dict[int, int]:
    """`where` is `earliest`, a time in milliseconds, or any other word for the end."""
    if not partitions:
        return {}
    # In Kafka's protocol these two times stand for the first offset and the end.
    time_ms = max(0, where) if isinstance(where, int) else -2 if where == "earliest" else -1
    asked = [TopicPartition(topic, number, time_ms) for number in partitions]
    offsets = {
        p.partition: p.offset for p in _checked(consumer.offsets_for_times(asked, timeout_s))
    }
    if isinstance(where, int):
        nothing_since = [number for number, offset in offsets.items() if offset < 0]
        offsets |= offsets_at(consumer, topic, nothing_since, "latest", timeout_s)
    return offsets


def _checked(places: list[TopicPartition]) -> list[TopicPartition]:
    for place in places:
        if place.error:
            raise KafkaException(place.error)
    return places


class Backfill:
    """--until: the end of each partition, and whether the group has got there."""

    def __init__(self, cluster: Cluster, topic: str, until: str | int | None) -> None:
        """With no `until`, no partition has an end."""
        self._topic, self._until = topic, until
        self._partitions = [] if until is None else cluster.partitions(topic)
        self._ends: dict[int, int] | None = None
        self._ask_at_s = 0.0
        self._finished = False

    def may_read(self, consumer: Consumer) -> bool:
        """Fixes the ends, as soon as their time has come and the broker answers."""
        in_future = isinstance(self._until, int) and self._until > time.time() * 1000
        if self._until is not None and self._ends is None and not in_future:
            try:
                self._ends = offsets_at(consumer, self._topic, self._partitions, self._until)
            except KafkaException:
                return False
        return True

    def end_of(self, partition: int) -> float:
        return math.inf if self._ends is None else self._ends.get(partition, 0)

    def finished(self, consumer: Consumer) -> bool:
        """The whole group must be there: one that left early could strand another's partitions."""
        if self._ends is not None and not self._finished and time.monotonic() >= self._ask_at_s:
            self._ask_at_s = time.monotonic() + _ASK_EVERY_S
            try:
                reached = committed(consumer, self._topic, self._partitions)
            except KafkaException:
                return False
            self._finished = all(
                number in reached and reached[number].offset >= end
                for number, end in self._ends.items()
            )
        return self._finished


def position_of(ledger: Ledger) -> TopicPartition:
    place = ledger.topic, ledger.partition, ledger.next_offset
    return TopicPartition(*place, leader_epoch=ledger.leader_epoch)


def _epoch_of(message: Message) -> int:
    return NO_EPOCH if (epoch := message.leader_epoch()) is None else epoch


class Truncations:
    """Notices that a partition's log was cut, as by an unclean leader election.

    The new log can have grown past the old position, so offsets alone do not show it. Given the
    leader epoch of the last record read, librdkafka asks where that epoch ends now, and goes back
    to there. It does so at a change of leader and at a seek, but not at an assignment.
    """

    def __init__(self) -> None:
        self._checked: WeakSet[Ledger] = WeakSet()
        self._cut_at: dict[Ledger, int] = {}

    def admit(self, consumer: Consumer, ledger: Ledger, run: Sequence[Message]) -> bool:
        """Whether these consecutive records, or this end of the log, continue the ledger's log.

        If not, the partition will be fetched again, and the rest of this fetch must be dropped.
        """
        if ledger in self._cut_at:
            return False
        if ledger not in self._checked and not self._start_holds(consumer, ledger, run[0]):
            return False
        if (offset := run[0].offset() or 0) < ledger.next_offset:
            self._cut_at[ledger] = offset
            return False
        if not run[-1].error() and _epoch_of(run[-1]) > ledger.leader_epoch:
            for message in run:
                if (epoch := _epoch_of(message)) > ledger.leader_epoch:
                    ledger.begin_epoch(epoch, message.offset() or 0)
        return True

    def take_finished(self) -> list[tuple[Ledger, int]]:
        """Ledgers to start again, and from where. Each first finishes what it read before."""
        self._cut_at = {ledger: at for ledger, at in self._cut_at.items() if ledger.owned}
        finished = [a for a in self._cut_at if not (a.open_count or a.sent_count)]
        return [(ledger, self._cut_at.pop(ledger)) for ledger in finished]

    def _start_holds(self, consumer: Consumer, ledger: Ledger, first: Message) -> bool:
        same_log = _epoch_of(first) == ledger.leader_epoch
        same_log &= first.offset() == ledger.next_offset and not first.error()
        if ledger.leader_epoch == NO_EPOCH or same_log:
            self._checked.add(ledger)
            return True
        with contextlib.suppress(KafkaException):  # else the next record tries again
            consumer.seek(position_of(ledger))
            self._checked.add(ledger)
        return False
