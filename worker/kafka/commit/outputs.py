"""A finished job as the records to write, and what a refusal of one means."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import groupby, starmap
from typing import Any, Protocol

from confluent_kafka import KafkaError, Producer

from worker.config.settings import Settings
from worker.core.records import Job, Payload, Places, Rejection, Tombstone, picker
from worker.errors import StopError
from worker.kafka.client.cluster import (
    DEAD_LETTER_HEADROOM_BYTES,
    MAX_MESSAGE_BYTES,
    Cluster,
    explain,
)
from worker.kafka.client.config import client_config
from worker.messages.dead_letters import DeadLetterWriter, record_bytes
from worker.messages.labels import LabelWriter, Review
from worker.messages.routing import Routes, copies_of, for_compaction
from worker.metrics import Metrics

_SMALLEST_LETTER_BYTES = 1024
_ANY_PARTITION, _NOW = -1, 0
_BATCH_BYTES = 256 << 10
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
_RECREATE = "Create it again, or start the worker with --create-topics"
_NO_TOPIC = (
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.UNKNOWN_TOPIC_ID,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError._UNKNOWN_PARTITION,
)


class Reporter(Protocol):
    """Turns what happens into metrics and logs."""

    metrics: Metrics

    def warn(self, kind: str, message: str, **fields: object) -> None: ...
    def finished(self, jobs: Collection[Job]) -> None: ...
    def dead_letter(self, job: Job, rejection: Rejection) -> None: ...


@dataclass(slots=True, eq=False)
class JobOutput:
    """What one topic gets of a job."""

    job: Job
    topic: str
    records: list[Payload]  # none for a job that is only counted
    # For one ticket's copy, or for the dead letter that stands in for it.
    ticket: Job | None = None
    rejection: Rejection | None = None
    produced: int = 0
    acknowledged: int = 0

    def produce(self, producer: Producer, on_delivery: Callable[..., None] | None) -> None:
        """Goes on from the record that last raised BufferError or KafkaException."""
        produce: Any = producer.produce
        topic, produced = self.topic, self.produced
        try:
            for key, value, headers in self.records[produced:]:
                # The client takes longer to read keywords than to queue the record.
                produce(topic, value, key, _ANY_PARTITION, on_delivery, None, _NOW, headers)
                produced += 1
        finally:
            self.produced = produced


def _labelled_by(job: Job) -> object:
    return None if job.unlabelled else job.model


class Outputs:
    def __init__(self, settings: Settings, cluster: Cluster, observer: Reporter) -> None:
        self._kafka = kafka = settings.kafka
        self._cluster = cluster
        self._observer = observer
        self._routes = Routes(kafka)
        self._review = Review(settings.messages)
        self._labels = LabelWriter(settings.messages)
        self._dead_letters = DeadLetterWriter(settings.messages, kafka.group)
        self._compacted = set(filter(cluster.is_compacted, kafka.routed_topics))
        assumed = settings.messages.max_value_bytes + DEAD_LETTER_HEADROOM_BYTES
        limits = {t: cluster.max_message_bytes(t) or assumed for t in kafka.written_topics}
        largest = max([assumed, *(limits[t] for t in limits if t != kafka.output_topic)])
        wanted = {"message.max.bytes": min(largest, MAX_MESSAGE_BYTES)}
        # The service or the user may allow a request less.
        allowed = self._producer_number("message.max.bytes", wanted)
        self._max_bytes = {topic: min(limit, allowed) for topic, limit in limits.items()}
        # A topic's limit applies to a whole batch, and librdkafka never splits one.
        self.producer_sizes = wanted | {"batch.size": min(_BATCH_BYTES, *self._max_bytes.values())}
        self._batch_bytes = self._producer_number("batch.size", self.producer_sizes)

    def _producer_number(self, name: str, defaults: dict[str, int]) -> int:
        value = str(client_config("producer", self._kafka, defaults)[name])
        return int(value) if value.isdecimal() else defaults[name]

    def of(self, jobs: Sequence[Job]) -> list[JobOutput]:
        """At least one for each job, and each topic's in order."""
        outputs: list[JobOutput] = []
        for model, alike in groupby(jobs, _labelled_by):
            if model is None:
                outputs += map(self._unlabelled, alike)
                continue
            labels, start = self._labels.labels(labelled := list(alike)), 0
            for job in labelled:
                own = labels[start : (start := start + job.size)]
                outputs.append(JobOutput(job, self._kafka.output_topic, own))
        for job in jobs if self._routes.topics else ():
            reasons = () if job.unlabelled else self._review.of(job)
            if routed := self._routes.of(job, reasons):
                copies = copies_of(job, reasons)
                for topic, places in routed.items():
                    outputs += self._routed(job, topic, places, copies)
        return outputs

    def delivered(self, output: JobOutput) -> None:
        """The broker has it for good. The observer counts all else from the finished job."""
        if output.ticket and output.rejection:
            self._observer.dead_letter(output.ticket, output.rejection)
        elif output.topic in self._routes.topics and not output.job.unlabelled:
            self._observer.metrics.routed.labels(output.topic).inc(len(output.records))

    def _unlabelled(self, job: Job) -> JobOutput:
        if isinstance(job.unlabelled, Tombstone):
            tombstone = self._labels.tombstone(job.first_record, job.unlabelled)
            return JobOutput(job, self._kafka.output_topic, [tombstone])
        if isinstance(job.unlabelled, Rejection) and self._kafka.writes_dead_letters:
            return JobOutput(job, self._kafka.dlq_topic, [self._letter(job, job.unlabelled)])
        return JobOutput(job, self._kafka.output_topic, [])

    def _routed(
        self, job: Job, topic: str, places: Places, copies: list[Payload]
    ) -> list[JobOutput]:
        own = [copies[place] for place in places]
        if topic in self._compacted:
            own = list(map(for_compaction, own, picker(places)(job.ids)))
        if max(starmap(record_bytes, own)) <= min(self._batch_bytes, self._max_bytes[topic]):
            return [JobOutput(job, topic, own)]
        tickets = (job.take([place]) for place in places)
        return [self._copy(job, one, topic, copy) for one, copy in zip(tickets, own, strict=True)]

    def _copy(self, job: Job, ticket: Job, topic: str, copy: Payload) -> JobOutput:
        """On its own, so that a refusal names its ticket."""
        if record_bytes(*copy) <= self._max_bytes[topic]:
            return JobOutput(job, topic, [copy], ticket)
        detail = (
            f"The result went out, but the routed copy is too large for {topic}; raise that "
            "topic's max.message.bytes, restart, then replay it."
        )
        return self._in_place_of_copy(
            job, ticket, Rejection("too_large", detail, ticket.ids[0], "failed")
        )

    def _in_place_of_copy(self, job: Job, ticket: Job, rejection: Rejection) -> JobOutput:
        letters = [self._letter(ticket, rejection)] if self._kafka.writes_dead_letters else []
        return JobOutput(job, self._kafka.dlq_topic, letters, ticket, rejection)

    def _letter(self, job: Job, rejection: Rejection) -> Payload:
        return self._dead_letters.letter(
            job.first_record,
            rejection,
            max_bytes=self._max_bytes[self._kafka.dlq_topic],
            digest=job.model.identity.digest if job.model else None,
            attempts=job.attempts,
        )

    def check_topics(self) -> bool:
        """Whether every broker that holds a part of the topics is there.

        Records for a deleted topic may only time out, which looks like an outage, so that raises.
        """
        served = True
        for topic in self._kafka.written_topics:
            try:
                described = self._cluster.describe(topic)
            except StopError:
                return False
            if described is None:
                raise StopError(
                    f"The topic {topic} is gone. Unfinished tickets are not committed. {_RECREATE}."
                )
            partitions = described.partitions.values()
            served &= all(p.leader >= 0 and len(p.isrs) == len(p.replicas) for p in partitions)
        return served

    @staticmethod
    def is_about_the_record(error: KafkaError) -> bool:
        """Whether the same record would be refused again, unlike after an abort or an outage."""
        lasting = (KafkaError.INVALID_RECORD, KafkaError.INVALID_TIMESTAMP, *_TOO_LARGE, *_NO_TOPIC)
        return error.code() in lasting or explain(error) is not None

    def refused(self, output: JobOutput, error: KafkaError) -> JobOutput:
        """What to write in its place, as `of` will from now on. Raises if nothing can help."""
        too_large = error.code() in _TOO_LARGE
        if too_large and (smaller := self._within_lower_limit(output)):
            return smaller
        if too_large:
            remedy = "Raise its max.message.bytes, or set -X producer.batch.size below that"
        elif error.code() in _NO_TOPIC:
            remedy = _RECREATE
        else:
            remedy = "Check the topic's settings and the brokers, then start the worker again"
        raise explain(error) or StopError(
            f"Kafka refused a record for {output.topic} ({error.str()}). Its ticket is not "
            f"committed. {remedy}."
        )

    def _within_lower_limit(self, output: JobOutput) -> JobOutput | None:
        """The topic's limit could not be read, or has been lowered."""
        topic, job, ticket = output.topic, output.job, output.ticket
        size = record_bytes(*output.records[0])
        if topic == self._kafka.dlq_topic and size > _SMALLEST_LETTER_BYTES:
            half = max(size // 2, _SMALLEST_LETTER_BYTES)
            self._max_bytes[topic] = min(self._max_bytes[topic], half)
            if ticket and output.rejection:
                return self._in_place_of_copy(job, ticket, output.rejection)
            return self._unlabelled(job)
        # A smaller copy may have been refused for the size of its batch, and not for its own.
        if topic != self._kafka.dlq_topic and ticket and size > self._batch_bytes:
            self._max_bytes[topic] = min(self._max_bytes[topic], size - 1)
            return self._copy(job, ticket, topic, output.records[0])
        return None
