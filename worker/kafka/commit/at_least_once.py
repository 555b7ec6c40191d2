"""Results go out at once, and a commit covers those that the broker has acknowledged."""

import time
from collections.abc import Collection
from functools import partial
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition

from worker.delivery.coordinator import Coordinator
from worker.delivery.job import Job
from worker.delivery.ledger import finish
from worker.delivery.partition_ledgers import Commit
from worker.delivery.records import Output
from worker.errors import StopError
from worker.kafka.commit.committer import Committer, offsets_by_topic
from worker.kafka.commit.outputs import Outputs
from worker.pipeline.threads import Mailbox
from worker.settings import Settings
from worker.telemetry.commit_failures import CommitFailures
from worker.telemetry.observer import Observer


class AtLeastOnce(Committer):
    def __init__(
        self,
        settings: Settings,
        coordinator: Coordinator,
        outputs: Outputs,
        mailbox: Mailbox,
        observer: Observer,
        failures: CommitFailures,
    ) -> None:
        super().__init__(settings, coordinator, outputs, mailbox, observer, failures)
        # Giving up on a record would only stop the worker, so wait for as long as Kafka is away.
        self._producer = Producer(self._producer_config({"delivery.timeout.ms": 0}, {}))
        self._reports: list[tuple[Job, Output | None, KafkaError | None]] = []
        self._broken = False
        # By topic: the asynchronous commit and its start, or None once a later one replaced it.
        self._unanswered: dict[str, tuple[Commit, float] | None] = {}
        kafka = settings.kafka
        for topic in (kafka.output_topic, kafka.dlq_topic):
            self._learn_leaders(topic)

    def consumer_properties(self, topic: str) -> dict[str, Any]:
        return super().consumer_properties(topic) | {"on_commit": partial(self._answered, topic)}

    def use_consumer(self, topic: str, consumer: Consumer) -> None:
        self._unanswered.pop(topic, None)  # a closed consumer answers nothing more
        super().use_consumer(topic, consumer)

    def needs_poll(self, topic: str) -> bool:
        return topic in self._unanswered and self._coordinator.awaits_commit

    def close(self, wait_s: float) -> bool:
        self._producer.purge(blocking=False)  # what is left is not committed, and must not go late
        return super().close(wait_s)

    def _learn_leaders(self, topic: str) -> None:
        """Otherwise the first record waits up to a second for the topic's metadata."""
        try:
            self._producer.list_topics(topic, self._settings.kafka.connect_timeout_s)
        except KafkaException as error:
            self.on_client_error(error.args[0])

    def _send(self) -> None:
        if self._broken:
            return
        if jobs := self._partitions.take_results():
            with self._metrics.stage.labels("produce").time():
                self._partitions.send_again(jobs[self._produce(jobs) :])
        self._poll(self._producer)
        if self._reports:
            self._read_reports()

    def _produce(self, jobs: list[Job]) -> int:
        """How many it has dealt with."""
        produce, report = self._producer.produce, self._report
        outputs = self._outputs.of(jobs, self._coordinator.model.identity.digest)
        for place, (job, output) in enumerate(zip(jobs, outputs, strict=True)):
            if output is None:
                self._reports.append((job, None, None))
                continue
            topic, key, value, headers = output
            on_delivery = partial(report, job, output)
            try:
                produce(topic, value, key, headers=headers, on_delivery=on_delivery)  # type: ignore[arg-type]
            except BufferError:
                return place  # the rest wait, in order, for acknowledgements to make room
            except KafkaException as error:
                self._reports.append((job, output, error.args[0]))
                return place + 1
        return len(jobs)

    def _report(self, job: Job, output: Output, error: KafkaError | None, _: Message) -> None:
        self._reports.append((job, output, error))

    def _read_reports(self) -> None:
        reports, self._reports = self._reports, []
        delivered = []
        try:
            for job, output, error in reports:
                if error and output:
                    self._outputs.refused(output, error)
                    self._partitions.send_again([job])
                else:
                    delivered.append(job)
        except Exception:
            # Counting a later result of the same ID as done would let this one overwrite it.
            self._broken = True
            raise
        finally:
            finish(delivered)
            self._observer.finished(delivered)

    def _committing(self, topics: Collection[str]) -> bool:
        return any(self._unanswered.get(topic) for topic in topics)

    def _commit(self) -> None:
        for topic in self.consumers.keys() - self._unanswered.keys():
            self._commit_in_passing(topic, self._partitions.offsets_commit([topic]))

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

    def _commit_in_passing(self, topic: str, commit: Commit) -> None:
        if commit.commit_points:
            try:
                self.consumers[topic].commit(offsets=offsets_by_topic(commit)[topic])
                self._unanswered[topic] = commit, time.monotonic()
            except KafkaException as error:
                self._ended(commit, time.monotonic(), error.args[0])

    def _answered(self, topic: str, error: KafkaError | None, places: list[TopicPartition]) -> None:
        if asked := self._unanswered.pop(topic, None):
            try:
                self._ended(*asked, error or _first_error(places))
            except StopError as stop:
                self._mailbox.fail(stop)


def _first_error(places: list[TopicPartition]) -> KafkaError | None:
    return next((place.error for place in places if place.error), None)
