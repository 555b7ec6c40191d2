"""The client's messages as plain records."""

import operator
from typing import cast

from confluent_kafka import TIMESTAMP_NOT_AVAILABLE, Message

from worker.delivery.records import Headers, Record


def to_record(message: Message) -> Record:
    """Call this once for a message, and never its `headers()`.

    On a header key that is not UTF-8, `headers()` sets an error but still returns a half-built
    list, and using that list crashes the process. Python turns this into a SystemError, except
    on a second call, and at a call site that it has specialised. `operator.call` always checks.
    """
    try:
        headers, dropped = cast("Headers | None", operator.call(message.headers)), False
    except (SystemError, UnicodeDecodeError):
        headers, dropped = None, True
    kind, timestamp_ms = message.timestamp()
    return Record(
        message.topic() or "",
        message.partition() or 0,
        message.offset() or 0,
        None if kind == TIMESTAMP_NOT_AVAILABLE or timestamp_ms < 0 else timestamp_ms,
        message.key(),
        message.value(),
        headers,
        dropped,
    )
