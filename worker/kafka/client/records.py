"""The client's messages as plain records."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from confluent_kafka import TIMESTAMP_NOT_AVAILABLE, KafkaError, Message

from worker.delivery.records import Record


def consecutive_runs(messages: Sequence[Any]) -> Iterator[list[Message]]:
    """Cut where the partition changes or an offset is missing. An error is a run of its own."""
    run: list[Message] = []
    next_partition = next_offset = None
    for message in messages:
        partition, offset, error = message.partition(), message.offset(), message.error()
        if run and (offset != next_offset or partition != next_partition or error is not None):
            yield run
            run = []
        run.append(message)
        next_partition, next_offset = partition, offset + 1 if error is None else math.nan
    if run:
        yield run


# librdkafka passes over a batch that it cannot read, which would look like any other gap.
UNREADABLE = (KafkaError._BAD_MSG, KafkaError._BAD_COMPRESSION, KafkaError._NOT_IMPLEMENTED)


def to_record(message: Message) -> Record:
    return to_records([message])[0]


def to_records(messages: Sequence[Any]) -> list[Record]:
    """Of one partition. Call this once for a message, and never its `headers()`.

    On a header key that is not UTF-8, `headers()` sets an error but still returns a half-built
    list, and using that list crashes the process. Python turns this into a SystemError, except
    on a second call, and at a call site that it has specialised. `operator.call` always checks.
    """
    topic, partition, records = messages[0].topic(), messages[0].partition(), []
    for message in messages:
        try:
            headers, dropped = operator.call(message.headers), False
        except (SystemError, UnicodeDecodeError):
            headers, dropped = None, True
        kind, timestamp_ms = message.timestamp()
        if kind == TIMESTAMP_NOT_AVAILABLE or timestamp_ms < 0:
            timestamp_ms = None
        offset, key, value = message.offset(), message.key(), message.value()
        records.append(Record(topic, partition, offset, timestamp_ms, key, value, headers, dropped))
    return records
