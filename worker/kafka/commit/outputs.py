"""A finished job as the record to write, and what a refusal of that record means."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from confluent_kafka import KafkaError, Producer

from worker.delivery.job import Job
from worker.delivery.records import Payload, Rejection, Tombstone
from worker.errors import StopError
from worker.kafka.client.cluster import (
    DEAD_LETTER_HEADROOM_BYTES,
    MAX_MESSAGE_BYTES,
    Cluster,
    explain,
)
from worker.kafka.client.config import client_config
from worker.messages.dead_letters import DeadLetterWriter
from worker.messages.labels import LabelWriter
from worker.settings import Settings

_SMALLEST_LETTER_BYTES = 1024
_ANY_PARTITION = -1
_BATCH_BYTES = 256 << 10
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
_RECREATE = "Create it again, or start the worker with --create-topics"
_NO_TOPIC = (
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.UNKNOWN_TOPIC_ID,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError._UNKNOWN_PARTITION,
)


@dataclass(slots=True, eq=False)
class JobOutput:
    job: Job
    topic: str
    records: list[Payload]  # one for each of the job's, or none if that is only counted
    produced: int = 0

    def produce(self, producer: Producer, on_delivery: Callable[..., None] | None) -> None:
        """Goes on from the record that last raised BufferError or KafkaException."""
        produce: Any = producer.produce
        topic, produced = self.topic, self.produced
        try:
            for key, value, headers in self.records[produced:]:
                if headers:
                    produce(topic, value, key, on_delivery=on_delivery, headers=headers)
                else:  # the client takes longer to read keywords than to queue the record
                    produce(topic, value, key, _ANY_PARTITION, on_delivery)
                produced += 1
        finally:
            self.produced = produced


def _label_shape(job: Job) -> object:
    return job.predictions and (id(job.model), job.predictions.shape)


class Outputs:
    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        self._kafka = kafka = settings.kafka
        self._cluster = cluster
        self._labels = LabelWriter(settings.messages)
        self._letters = DeadLetterWriter(settings.messages, kafka.dlq_topic, kafka.group)
        assumed = settings.messages.max_value_bytes + DEAD_LETTER_HEADROOM_BYTES
        self._letter_bytes = cluster.max_message_bytes(kafka.dlq_topic) or assumed
        label_bytes = cluster.max_message_bytes(kafka.output_topic) or assumed
        wanted = {"message.max.bytes": min(max(assumed, self._letter_bytes), MAX_MESSAGE_BYTES)}
        # The service or the user may allow a request less.
        allowed = str(client_config("producer", kafka, wanted)["message.max.bytes"])
        if allowed.isdecimal():
            self._letter_bytes = min(self._letter_bytes, int(allowed))
        self.producer_sizes = wanted | {
            # A topic's limit applies to a whole batch, and librdkafka never splits one.
            "batch.size": min(_BATCH_BYTES, self._letter_bytes, label_bytes),
        }

    def of(self, jobs: Sequence[Job], digest: str) -> list[JobOutput]:
        """`digest` is of the model in use."""
        outputs = []
        for shape, alike in groupby(jobs, _label_shape):
            if shape is None:
                outputs += [self._unlabelled(job, digest) for job in alike]
                continue
            labels, start = self._labels.labels(labelled := list(alike)), 0
            for job in labelled:
                own = labels[start : (start := start + job.size)]
                outputs.append(JobOutput(job, self._kafka.output_topic, own))
        return outputs

    def _unlabelled(self, job: Job, digest: str) -> JobOutput:
        if isinstance(job.unlabelled, Tombstone):
            tombstone = self._labels.tombstone(job.first_record, job.unlabelled)
            return JobOutput(job, self._kafka.output_topic, [tombstone])
        if isinstance(job.unlabelled, Rejection):
            letter = self._letters.letter(
                job.first_record,
                job.unlabelled,
                max_bytes=self._letter_bytes,
                digest=job.model.identity.digest if job.model else digest,
                attempts=job.attempts,
            )
            return JobOutput(job, letter.topic, [(letter.key, letter.value, letter.headers)])
        return JobOutput(job, self._kafka.output_topic, [])

    def check_topics(self) -> bool:
        """Whether every broker that holds a part of the topics is there.

        Records for a deleted topic may only time out, which looks like an outage, so that raises.
        """
        served = True
        for topic in (self._kafka.output_topic, self._kafka.dlq_topic):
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

    def refused(self, output: JobOutput, error: KafkaError) -> None:
        """Return if building the record again can help; else raise why it cannot."""
        too_large = error.code() in _TOO_LARGE
        if too_large and output.topic == self._kafka.dlq_topic:
            # The topic's limit could not be read, or has been lowered.
            ((key, value, headers),) = output.records
            size = len(key or b"") + len(value or b"")
            size += sum(len(name) + len(text or b"") for name, text in headers or ())
            if size > _SMALLEST_LETTER_BYTES:
                self._letter_bytes = min(self._letter_bytes, max(size // 2, _SMALLEST_LETTER_BYTES))
                return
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
