"""Debezium's change events."""

from typing import Any, Literal, NamedTuple

from worker.messages import jsonvalue

# Stands for a long Postgres column that an update did not touch.
UNAVAILABLE = "__debezium_unavailable_value"
_NOT_ABOUT_A_ROW = ("t", "m")  # a truncated table, and a logical-decoding message


class Change(NamedTuple):
    kind: Literal["write", "delete", "other"]
    fields: dict[str, Any]  # the row's columns, over the fields of the envelope


def read_change(document: dict[str, Any], max_depth: int) -> Change:
    envelope = without_schema(document)
    operation = envelope.get("op")
    if operation in _NOT_ABOUT_A_ROW:
        return Change("other", envelope)
    # `__deleted` marks a delete in a row that ExtractNewRecordState has unwrapped.
    deleted = operation == "d" or envelope.get("__deleted") in ("true", True)
    row = envelope.get("before" if deleted else "after")
    if isinstance(row, str):  # the MongoDB connector's
        row = jsonvalue.parse(row.encode(errors="replace"), max_depth, exact=True)
    fields = {**envelope, **row} if isinstance(row, dict) else dict(envelope)
    if isinstance(source := envelope.get("source"), dict) and fields["source"] is not source:
        fields = {f"source.{name}": value for name, value in source.items()} | fields
    if envelope is not document:
        fields.setdefault("payload", envelope)
    return Change("delete" if deleted else "write", fields)


def without_schema(document: dict[str, Any]) -> dict[str, Any]:
    """What Kafka Connect's JSON converter put under `payload`, when it writes schemas."""
    payload = document.get("payload")
    if isinstance(payload, dict) and document.keys() <= {"schema", "payload"}:
        return payload
    return document


def is_envelope_path(written: str) -> bool:
    """Whether a delete has this field. Of the row, it may hold no more than the primary key."""
    path = written.removeprefix("payload.")
    return path == "op" or path.startswith("source.")
