"""Results go out at once, and a commit covers those that the broker has acknowledged."""

import time
from collections import deque
from collections.abc import Collection
from functools import partial
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition

from worker.core.ledger import Acknowledgements, Commit
from worker.errors import StopError
from worker.kafka.commit.committer import Committer, offsets_by_topic
from worker.kafka.commit.outputs import JobOutput

# An idempotent librdkafka sends nothing to a partition that has five records unacknowledged, and
# its thread spins for as long as later ones are ready. So results go in rounds, each once the last
# is acknowledged or, lest one slow broker hold up the rest, after this long.
_ROUND_PATIENCE_S = 0.2


class AtLeastOnce(Committer):
    def _open(self) -> None:
        # Giving up on a record would only stop the worker, so wait for as long as Kafka is away.
        self._producer = Producer(self._producer_config({"delivery.timeout.ms": 0}, {}))
        self._reports: list[tuple[JobOutput, KafkaError | None]] = []
        self._waiting: deque[JobOutput] = deque()  # for room in the producer's queue
        self._unfinished = Acknowledgements()
        self._round_s = 0.0
        self._broken = False
        # By topic: the asynchronous commit and its start, or None once a later one replaced it.
        self._unanswered: dict[str, tuple[Commit, float] | None] = {}
        for topic in self.settings.kafka.written_topics:
            self._learn_leaders(topic)

    def consumer_properties(self, topic: str) -> dict[str, Any]:
        return super().consumer_properties(topic) | {"on_commit": partial(self._answered, topic)}

    def use_consumer(self, topic: str, consumer: Consumer) -> None:
        self._unanswered.pop(topic, None)  # a closed consumer answers nothing more
        super().use_consumer(topic, consumer)

    def needs_poll(self, topic: str) -> bool:
        return topic in self._unanswered and self.coordinator.awaits_commit

    def close(self, wait_s: float) -> bool:
        self._producer.purge(blocking=False)  # what is left is not committed, and must not go late
        return super().close(wait_s)

    def _learn_leaders(self, topic: str) -> None:
        """Otherwise the first record waits up to a second for the topic's metadata."""
        try:
            self._producer.list_topics(topic, self.settings.kafka.connect_timeout_s)
        except KafkaException as error:
            self.on_client_error(error.args[0])

    def _send(self) -> None:
        if self._broken:
            return
        self._poll()
        self._read_reports()
        now = time.monotonic()
        if self._waiting:
            self._produce()
        elif self._unfinished and now < self._round_s + _ROUND_PATIENCE_S:
            return
        elif jobs := self._partitions.take_results():
            self._round_s = now
            with self._metrics.stage.labels("produce").time():
                for output in self._outputs.of(jobs):
                    self._unfinished.expect(output.job)
                    self._waiting.append(output)
                self._produce()

    def _produce(self) -> None:
        """In order, until the producer is full or refuses one."""
        while self._waiting:
            output = self._waiting.popleft()
            if not self._partitions.holds(output.job.ledger):
                self._unfinished.withdraw(output.job)
                continue
            try:
                output.produce(self._producer, partial(self._report, output))
            except BufferError:
                self._waiting.appendleft(output)
                return
            except KafkaException as error:
                self._report(output, error.args[0])
                return
            if not output.records:
                self._unfinished.acknowledged(output.job)

    def _report(self, output: JobOutput, error: KafkaError | None, _: object = None) -> None:
        """Notes each refusal as it comes, and an output once all its records are acknowledged."""
        if error is None:
            output.acknowledged += 1
        if error is not None or output.acknowledged == len(output.records):
            self._reports.append((output, error))

    def _read_reports(self) -> None:
        reports, self._reports = self._reports, []
        try:
            for output, error in reports:
                if error is None:
                    self._unfinished.acknowledged(output.job)
                    self._outputs.delivered(output)
                else:
                    self._waiting.append(self._outputs.refused(output, error))
        except Exception:
            self._broken = True  # no later result may overtake the refused one
            raise
        finally:
            finished = self._unfinished.take_finished()
            self.observer.finished(finished)
            self._partitions.finish(finished)

    def _committing(self, topics: Collection[str]) -> bool:
        return any(self._unanswered.get(topic) for topic in topics)

    def _commit(self) -> None:
        for topic in self.consumers.keys() - self._unanswered.keys():
            commit = self._partitions.offsets_commit([topic])
            if commit.commit_points:
                try:
                    self.consumers[topic].commit(offsets=offsets_by_topic(commit)[topic])
                    self._unanswered[topic] = commit, time.monotonic()
                except KafkaException as error:
                    self._ended(commit, time.monotonic(), error.args[0])

    def _commit_during_revoke(self, topic: str) -> None:
        """An asynchronous commit is answered inside `poll`, which a rebalance callback cannot
        call, so this one blocks. It leaves other topics out: their consumers may have asked to
        join already, and their commits would wait behind that, which waits for this callback."""
        partitions = self._partitions
        if superseded := self._unanswered.get(topic):
            partitions.refused(superseded[0])
            self._unanswered[topic] = None
        commit, started_s = partitions.offsets_commit([topic]), time.monotonic()
        if commit.commit_points:
            offsets = offsets_by_topic(commit)[topic]
            try:
                places = self.consumers[topic].commit(offsets=offsets, asynchronous=False)
                refusal = _first_error(places)
            except KafkaException as error:
                refusal = error.args[0]
            self._ended(commit, started_s, refusal)

    def _answered(self, topic: str, error: KafkaError | None, places: list[TopicPartition]) -> None:
        if asked := self._unanswered.pop(topic, None):
            try:
                self._ended(*asked, error or _first_error(places))
            except StopError as stop:
                self.mailbox.fail(stop)


def _first_error(places: list[TopicPartition]) -> KafkaError | None:
    return next((place.error for place in places if place.error), None)
