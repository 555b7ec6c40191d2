"""What the two guarantees share: when to commit, what a refusal means, and the last commit."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition

from worker.config.settings import Settings
from worker.core.commit_failures import STOP_AFTER_S, CommitFailures
from worker.core.coordinator import Coordinator
from worker.core.ledger import Commit, Ledger
from worker.errors import StopError
from worker.kafka.client.cluster import Cluster, explain
from worker.kafka.client.config import client_config
from worker.kafka.client.positions import TopicWatch
from worker.kafka.commit.outputs import Outputs, Reporter
from worker.threads import Mailbox, Threads

_MIN_RETRY_S, _MAX_RETRY_S = 0.05, 2.0
# What a commit fails with while a broker is away, or its work is moving to another.
OUTAGE = (
    KafkaError._ALL_BROKERS_DOWN,
    KafkaError._DESTROY_BROKER,
    KafkaError._MSG_TIMED_OUT,
    KafkaError._TIMED_OUT,
    KafkaError._TIMED_OUT_QUEUE,
    KafkaError._TRANSPORT,
    KafkaError._WAIT_COORD,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
    KafkaError.NOT_ENOUGH_REPLICAS,
    KafkaError.NOT_ENOUGH_REPLICAS_AFTER_APPEND,
    KafkaError.REQUEST_TIMED_OUT,
)


@dataclass(eq=False)
class Committer(ABC):
    settings: Settings
    cluster: Cluster
    coordinator: Coordinator
    mailbox: Mailbox
    observer: Reporter
    failures: CommitFailures
    _producer: Producer = field(init=False)

    def __post_init__(self) -> None:
        self.closed = False  # the last commit is over, so later callbacks have nothing to do
        self.consumers: dict[str, Consumer] = {}
        self.watches: dict[str, TopicWatch] = {}
        self.on_doubt: list[Callable[[], None]] = []  # each drops a topic's work, and reopens it
        self._partitions, self._metrics = self.coordinator.partitions, self.observer.metrics
        self._outputs = Outputs(self.settings, self.cluster, self.observer)
        # For calls that have no timeout, or that the loop should not wait for.
        self._thread = Threads("commit", self.mailbox)
        self._due_s = self._not_before_s = 0.0
        self._revoked_in: dict[str, bytes] = {}  # by topic, the membership at a revoke's start
        self._open()

    def consumer_properties(self, topic: str) -> dict[str, Any]:
        return {"error_cb": self.on_client_error}

    def use_consumer(self, topic: str, consumer: Consumer) -> None:
        self.consumers[topic] = consumer

    def needs_poll(self, topic: str) -> bool:
        """Whether tickets wait for an answer that only polling this topic's consumer brings."""
        return False

    def tick(self) -> None:
        if self._commit_is_due(self.coordinator.awaits_commit or self._partitions.backed_up):
            self._commit()

    def settle_revoked(self, topic: str, ledgers: Collection[Ledger], wait_s: float) -> bool:
        """Inside a rebalance callback: commit all that was sent. Whether that worked in time."""
        self._revoked_in = {topic: self.consumers[topic].consumer_group_metadata()}

        def turn() -> None:
            if self._commit_is_due(hurry=True):
                self._commit_during_revoke(topic)

        try:
            return self._settle([topic], ledgers, wait_s, turn)
        finally:
            self._revoked_in = {}

    def settle_all(self, wait_s: float) -> bool:
        """The last commit. No read may follow, as records are dropped."""

        def turn() -> None:
            if self._commit_is_due(hurry=True):
                self._commit()
            # Polling keeps a rebalance moving, which a commit may be queued behind.
            for consumer in self.consumers.values():
                with contextlib.suppress(KafkaException):
                    consumer.consume(1, 0)

        ledgers = list(self._partitions.by_partition.values())
        return self._settle(self.consumers, ledgers, wait_s, turn)

    def close(self, wait_s: float) -> bool:
        """Leave the group. Whether that ended in time."""
        self.closed = True
        for consumer in self.consumers.values():
            self._thread.submit(consumer.close, lambda _: None)
        return self._thread.close(wait_s)

    def on_client_error(self, error: KafkaError) -> None:
        """librdkafka retries what it can. Say why the worker waits, or stop if that is in vain."""
        if stop := explain(error) or self._fatal(error):
            self.mailbox.fail(stop)
        else:
            self.observer.warn(f"kafka {error.name()}", "Waiting for Kafka", error=error.str())

    @abstractmethod
    def _open(self) -> None:
        """Make the producer, and the guarantee's own state."""

    @abstractmethod
    def _commit(self) -> None:
        """Begin to commit what has changed, and report to `_ended` later."""

    @abstractmethod
    def _committing(self, topics: Collection[str]) -> bool:
        """Whether a commit for one of these topics has yet to end."""

    def _send(self) -> None:
        """Hand released results to the producer, if that happens between commits."""
        self._poll()

    def _commit_during_revoke(self, topic: str) -> None:
        self._commit()

    def _commit_is_due(self, hurry: bool) -> bool:
        self._send()
        now = time.monotonic()
        if now < self._not_before_s or (now < self._due_s and not hurry):
            return False
        self._due_s = now + self.settings.run.commit_interval_ms / 1000
        return True

    def _settle(
        self,
        topics: Collection[str],
        ledgers: Collection[Ledger],
        wait_s: float,
        turn: Callable[[], None],
    ) -> bool:
        deadline = time.monotonic() + wait_s
        while (ledgers and self._committing(topics)) or not self._partitions.settled(ledgers):
            if time.monotonic() >= deadline or self._group_moved_on():
                self._metrics.handover_failures.inc()
                return False
            turn()
            self.mailbox.handle(0.002)
            ledgers = [ledger for ledger in ledgers if not self._of_deleted_topic(ledger)]
        return True

    def _group_moved_on(self) -> bool:
        """librdkafka may join again during a revoke. The partitions then have their next owner,
        and Kafka would still take a commit for them, since it checks only the generation."""
        return any(
            self.consumers[topic].consumer_group_metadata() != membership
            for topic, membership in self._revoked_in.items()
        )

    def _of_deleted_topic(self, ledger: Ledger) -> bool:
        return self.watches[ledger.topic].differs_from(ledger.inherited.origin)

    def _poll(self) -> None:
        """Serves logs and reports. The client raises a fatal error here, not in its callback."""
        try:
            self._producer.poll(0)
        except KafkaException as failure:
            self.on_client_error(failure.args[0])

    def _fatal(self, error: KafkaError) -> StopError | None:
        if not error.fatal() and error.code() != KafkaError._FATAL:
            return None
        return StopError(
            f"The Kafka client cannot go on ({error.str()}). Unfinished tickets stay in their "
            "topic. If it was fenced, check that no two workers share a group.instance.id."
        )

    def _producer_config(self, defaults: dict[str, Any], required: dict[str, Any]) -> Any:
        shared = {
            "error_cb": self.on_client_error,
            "linger.ms": 2,
            "reconnect.backoff.max.ms": 2000,
        }
        shared |= self._outputs.producer_sizes
        return client_config("producer", self.settings.kafka, shared | defaults, required)

    def _ended(self, commit: Commit, started_s: float, refusal: KafkaError | None) -> None:
        now = time.monotonic()
        self._metrics.stage.labels("commit").observe(now - started_s)
        self._metrics.commits.labels("refused" if refusal else "ok").inc()
        topics = {ledger.topic for ledger in commit.commit_points}
        if refusal is None:
            for topic in topics:
                self.failures.committed(topic)
            self.observer.finished(commit.jobs)
            self.coordinator.committed(commit)
            return
        self._partitions.refused(commit)
        self._not_before_s = now + _MIN_RETRY_S
        if stop := explain(refusal):
            raise stop
        if refusal.code() == KafkaError.OFFSET_METADATA_TOO_LARGE:
            raise StopError("Kafka refused a commit's size. Set offset.metadata.max.bytes to 4096.")
        cause = refusal.str()
        self.observer.warn(
            f"commit {refusal.name()}", "A commit was refused; trying again", error=cause
        )
        if self._is_outage(refusal):
            return
        failing_s = max(self.failures.refused(topic, refusal.name(), now) for topic in topics)
        self._not_before_s += min(failing_s / 10, _MAX_RETRY_S)
        if failing_s >= STOP_AFTER_S:
            raise StopError(
                f"Kafka has refused every commit for {failing_s:.0f} s ({cause}). Unfinished "
                "tickets stay in their topic. Check the brokers' logs."
            )

    def _is_outage(self, refusal: KafkaError) -> bool:
        """A new process would fare no better, so the worker waits and stays healthy."""
        return refusal.code() in OUTAGE


def offsets_by_topic(commit: Commit) -> dict[str, list[TopicPartition]]:
    offsets: dict[str, list[TopicPartition]] = {}
    for ledger, point in commit.commit_points.items():
        metadata = replace(point, origin=ledger.inherited.origin).metadata()
        place = ledger.topic, ledger.partition, point.offset, metadata, point.leader_epoch
        offsets.setdefault(ledger.topic, []).append(TopicPartition(*place))
    return offsets
