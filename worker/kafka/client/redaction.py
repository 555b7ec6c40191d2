"""Keep secrets out of text that others wrote: brokers, identity providers and librdkafka."""

import logging
from collections.abc import Callable

from confluent_kafka import KafkaError

_secrets: set[str] = set()
# Blanking every "a" would garble the text, and give the secret away too.
_SHORTEST_SECRET = 4


def keep_secret(value: str) -> None:
    if len(value) >= _SHORTEST_SECRET:
        _secrets.add(value)


def redact(text: str) -> str:
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "[secret]")
    return text


def redact_record(record: logging.LogRecord) -> bool:
    """A logging filter."""
    record.msg, record.args = redact(record.getMessage()), None
    return True


def with_redacted_error(callback: Callable[[KafkaError], object], error: KafkaError) -> None:
    """Wraps a client's `error_cb`, which gets an identity provider's answers word for word."""
    text = redact(error.str())
    callback(error if text == error.str() else KafkaError(error.code(), text, error.fatal()))
