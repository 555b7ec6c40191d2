"""Every consumer's settings, and taking its messages, bounded in decompressed bytes, as records."""

from collections.abc import Iterator, Sequence
from itertools import compress, count, groupby
from operator import sub
from typing import Any

from confluent_kafka import TIMESTAMP_NOT_AVAILABLE, Consumer, KafkaError, Message

from worker.core.records import Record, Records
from worker.kafka.client.cluster import Cluster, explain
from worker.kafka.client.config import client_config

# librdkafka decompresses the whole of a fetch before any limit of its own applies, so only a
# fetch's size bounds that. zstd, the densest codec, packs 1 MiB of repetitive text with its batch's
# header into 140 bytes. So this much can become 700 MiB.
_FETCH_BYTES = 96 << 10
# Brokers are fetched from at the same time, and share it. Smaller shares would slow reading down.
_MAX_SHARES = 3
_DEFAULTS = {
    "partition.assignment.strategy": "cooperative-sticky",
    "heartbeat.interval.ms": 1000,
    "queued.max.messages.kbytes": 8192,
    "fetch.queue.backoff.ms": 20,
    "fetch.wait.max.ms": 200,
}
_REQUIRED = {
    # Starts are always explicit, so this only applies when an offset is out of range.
    "auto.offset.reset": "earliest",
    # The end of a partition comes in order with its records, and shows where gaps end.
    "enable.partition.eof": True,
}
_READ_BYTES = 16 << 20
_MAX_STEP = 256
# librdkafka passes over a batch that it cannot read, which would look like any other gap.
UNREADABLE = (KafkaError._BAD_MSG, KafkaError._BAD_COMPRESSION, KafkaError._NOT_IMPLEMENTED)
_TOPIC_GONE = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_PARTITION)


def consumer_config(cluster: Cluster, defaults: dict[str, Any]) -> dict[str, Any]:
    # A broker sends one whole batch whatever this says, so no record is too large for it.
    share = {"fetch.max.bytes": _FETCH_BYTES // min(len(cluster.metadata.brokers), _MAX_SHARES)}
    required = _REQUIRED | {"group.id": cluster.kafka.group}
    return client_config("consumer", cluster.kafka, _DEFAULTS | share | defaults, required)


def is_lasting(error: KafkaError) -> bool:
    """Whether reading must stop. The client gets over any other error by itself."""
    return error.fatal() or error.code() in (*_TOPIC_GONE, *UNREADABLE) or bool(explain(error))


class BoundedReader:
    """`consume` takes only a count, so this goes in steps, sized by the records that came last."""

    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer
        self._step = 1

    def take(self, limit: int) -> list[Message]:
        """Up to `limit` of the messages that have been fetched. Never waits."""
        messages: list[Message] = []
        taken_bytes = 0
        while len(messages) < limit and taken_bytes < _READ_BYTES:
            wanted = min(self._step, limit - len(messages))
            step = self._consumer.consume(wanted, 0)
            messages += step
            if step:
                step_bytes = sum(map(len, step))
                taken_bytes += step_bytes
                fitting = 1 + _READ_BYTES * len(step) // (1 + step_bytes)
                self._step = min(fitting, 2 * self._step, _MAX_STEP)
            if len(step) < wanted:
                break
        return messages


def consecutive_runs(messages: list[Message]) -> Iterator[list[Message]]:
    """Cut where the partition changes or an offset is missing. An error is a run of its own."""
    start = 0
    for error_at in [*compress(count(), map(Message.error, messages)), len(messages)]:
        plain: list[Any] = messages[start:error_at]
        shifts = map(sub, map(Message.offset, plain), count())
        for _, run in groupby(zip(map(Message.partition, plain), shifts, strict=True)):
            yield messages[start : (start := start + len(list(run)))]
        if error_at < len(messages):
            yield [messages[error_at]]
        start += 1


def to_record(message: Message) -> Record:
    return to_records([message])[0]


def to_records(run: Sequence[Any]) -> Records:
    """Of one of `consecutive_runs`. Call this once for a message, and never its `headers()`.

    On a header key that is not UTF-8, `headers()` sets an error but still returns a half-built
    list, and using that list crashes the process. Python turns this into a SystemError, except
    on a second call, and at a call site that it has specialised. `map` always checks.
    """
    first = run[0]
    offsets = range(first.offset(), first.offset() + len(run))
    headers: list[Any] = []
    unread, dropped = map(Message.headers, run), set()
    while len(headers) < len(run):
        try:
            headers.extend(unread)
        except (SystemError, UnicodeDecodeError):
            dropped.add(offsets[len(headers)])
            headers.append(None)
    timestamps_ms = [
        None if kind == TIMESTAMP_NOT_AVAILABLE or time_ms < 0 else time_ms
        for kind, time_ms in map(Message.timestamp, run)
    ]
    keys, values = list(map(Message.key, run)), list(map(Message.value, run))
    return Records(
        first.topic(), first.partition(), offsets, timestamps_ms, keys, values, headers, dropped
    )
