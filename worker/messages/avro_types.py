"""A writer's schema as the Avro specification has it read, where fastavro is stricter or looser.

Defaults play no part in reading with the writer's own schema, and Kafka Connect writes invalid
ones. A logical type that is invalid is ignored. A value that its Python type cannot hold, such
as Postgres's `infinity`, stays as it was written, and does not cost the ticket its label.
"""

from collections.abc import Callable
from typing import Any
from uuid import UUID

from fastavro.read import LOGICAL_READERS

from worker.messages.scalars import to_decimal

_OURS = "ticket-worker-"  # fastavro's table is global, and a program that embeds us may use it
_NEEDED = ("type", "name", "namespace", "symbols", "size", "scale")
_TIMES = (
    "int-date",
    "int-time-millis",
    "long-time-micros",
    "long-timestamp-millis",
    "long-timestamp-micros",
    "long-local-timestamp-millis",
    "long-local-timestamp-micros",
)
_KINDS = ("record", "error", "enum", "array", "map", "fixed")


def for_reading(schema: Any) -> Any:
    if isinstance(schema, list):
        return [for_reading(branch) for branch in schema]
    if not isinstance(schema, dict):
        return schema
    kind, logical = schema["type"], schema.get("logicalType")
    is_read = f"{kind}-{logical}" in _READERS and (logical != "decimal" or _is_decimal(schema))
    if not is_read and kind not in _KINDS:
        return for_reading(kind)  # a primitive or a name, with attributes
    kept = {key: schema[key] for key in _NEEDED if schema.get(key) is not None}
    kept |= {key: for_reading(schema[key]) for key in ("items", "values") if key in schema}
    if "fields" in schema:
        kept["fields"] = [
            {"name": field["name"], "type": for_reading(field["type"])}
            for field in schema["fields"]
        ]
    return kept | {"logicalType": f"{_OURS}{logical}"} if is_read else kept


def _is_decimal(schema: dict[str, Any]) -> bool:
    precision, scale = schema.get("precision"), schema.get("scale", 0)
    return type(precision) is type(scale) is int and precision > 0 and 0 <= scale <= precision


def _or_as_written(read: Callable[..., Any]) -> Callable[..., Any]:
    def lenient(data: Any, *schemas: Any) -> Any:
        try:
            return read(data, *schemas)
        except (ValueError, OverflowError):
            return data

    return lenient


def _decimal(data: bytes, schema: dict[str, Any], _: Any) -> Any:
    return to_decimal(data, schema.get("scale", 0))


# A UUID in a string stays that string, so that it matches the same ID in a key.
_READERS: dict[str, Callable[..., Any]] = {name: LOGICAL_READERS[name] for name in _TIMES}
_READERS |= {"bytes-decimal": _decimal, "fixed-decimal": _decimal}
_READERS["fixed-uuid"] = lambda data, *_: UUID(bytes=data)
LOGICAL_READERS.update(
    {name.replace("-", f"-{_OURS}", 1): _or_as_written(read) for name, read in _READERS.items()}
)
