"""Keep secrets out of text that others wrote: brokers, identity providers and librdkafka."""

import logging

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
