"""Kafka records as lines of JSON. Latin-1 maps each byte to one character, so nothing is lost."""

import json
from pathlib import Path


def as_record(message):
    """As arguments for `produce`."""
    return {"key": message.key(), "value": message.value(), "headers": message.headers() or []}


def write_records(path, messages):
    lines = (
        json.dumps(as_record(m), default=lambda data: data.decode("latin-1")) for m in messages
    )
    Path(path).write_text("".join(f"{line}\n" for line in lines))


def read_records(path):
    return [
        {
            "key": _bytes(row["key"]),
            "value": _bytes(row["value"]),
            "headers": [(name, _bytes(value)) for name, value in row["headers"]],
        }
        for row in map(json.loads, Path(path).read_text().splitlines())
    ]


def _bytes(text):
    return None if text is None else text.encode("latin-1")
