"""Avro values, read by fastavro as the specification has it, within the limits that JSON has."""

import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from uuid import UUID

import fastavro
from fastavro import _read_py
from fastavro.read import LOGICAL_READERS

from worker.errors import RefusalError
from worker.messages.jsonvalue import to_decimal, too_deep, unsupported

_OURS = "ticket-worker-"  # fastavro's table is global, and a program that embeds us may use it
_NEEDED = ("type", "name", "namespace", "symbols", "size", "scale")
_UNREADABLE = object()
_KINDS = ("record", "error", "enum", "array", "map", "fixed")


class AvroReader:
    def __init__(self, schema_id: int | UUID, definitions: Sequence[tuple[str, str]]) -> None:
        """`definitions` are named schemas: those that this one refers to, and then itself."""
        self._schema_id = schema_id
        self._named: dict[str, Any] = {}
        try:
            for _, definition in definitions:
                schema = _for_reading(json.loads(definition))
                self._schema = fastavro.parse_schema(schema, self._named)
        except Exception as error:
            problem = f"is not valid Avro ({type(error).__name__}); produce with another schema"
            raise unsupported(schema_id, problem) from None
        types = [
            part for schema in (self._schema, *self._named.values()) for part in _types(schema)
        ]
        if any(_kind(part) == "array" and self._takes_no_bytes(part["items"]) for part in types):
            # Ten bytes could then claim more items than memory holds.
            problem = "has an array whose items hold nothing; produce with another schema"
            raise unsupported(schema_id, problem)
        # The compiled reader recurses on the C stack, which a long enough chain would overflow.
        self._is_recursive = any(name in self._reachable(name) for name in self._named)
        self._read = (_read_py if self._is_recursive else fastavro).schemaless_reader

    def read(self, body: bytes, max_depth: int) -> Any:
        stream = io.BytesIO(body)
        try:
            value = self._read(stream, self._schema)
        except RecursionError:
            raise too_deep(max_depth) from None
        except Exception:
            value = _UNREADABLE
        if value is _UNREADABLE or stream.tell() < len(body):
            detail = (
                f"The value does not fit Avro schema {self._schema_id} near byte {stream.tell()} "
                "of its body; check that the producer uses the same registry."
            )
            raise RefusalError("invalid_avro", detail)
        if self._is_recursive and _is_deeper(value, max_depth):
            raise too_deep(max_depth)
        return value

    def _reachable(self, name: str) -> set[str]:
        found: set[str] = set()
        waiting = [name]
        while waiting:
            used = {part for part in _types(self._named[waiting.pop()]) if isinstance(part, str)}
            waiting += (used & self._named.keys()) - found
            found |= used
        return found

    def _takes_no_bytes(self, schema: Any, levels_left: int = 20) -> bool:
        schema = self._named.get(schema, schema) if isinstance(schema, str) else schema
        if _kind(schema) == "record" and levels_left:
            return all(self._takes_no_bytes(f["type"], levels_left - 1) for f in schema["fields"])
        return _kind(schema) == "null" or (_kind(schema) == "fixed" and not schema["size"])


def _kind(schema: Any) -> Any:
    return schema["type"] if isinstance(schema, dict) else schema


def _types(schema: Any) -> Iterator[Any]:
    """A schema and every type written within it."""
    yield schema
    if isinstance(schema, dict):
        inner = [field["type"] for field in schema.get("fields", ())]
        inner += [schema[key] for key in ("items", "values") if key in schema]
    else:
        inner = schema if isinstance(schema, list) else []
    for part in inner:
        yield from _types(part)


def _is_deeper(value: Any, max_depth: int) -> bool:
    level = [value]
    for _ in range(max_depth + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [v for item in containers for v in (item.values() if type(item) is dict else item)]
    return True


def _for_reading(schema: Any) -> Any:
    """Without defaults, of which Kafka Connect writes invalid ones, or invalid logical types."""
    if isinstance(schema, list):
        return [_for_reading(branch) for branch in schema]
    if not isinstance(schema, dict):
        return schema
    kind, logical = schema["type"], schema.get("logicalType")
    is_read = f"{kind}-{logical}" in _READERS and (logical != "decimal" or _is_decimal(schema))
    if not is_read and kind not in _KINDS:
        return _for_reading(kind)  # a primitive or a name, with attributes
    kept = {key: schema[key] for key in _NEEDED if schema.get(key) is not None}
    kept |= {key: _for_reading(schema[key]) for key in ("items", "values") if key in schema}
    if "fields" in schema:
        kept["fields"] = [
            {"name": field["name"], "type": _for_reading(field["type"])}
            for field in schema["fields"]
        ]
    return kept | {"logicalType": f"{_OURS}{logical}"} if is_read else kept


def _is_decimal(schema: dict[str, Any]) -> bool:
    precision, scale = schema.get("precision"), schema.get("scale", 0)
    return type(precision) is type(scale) is int and precision > 0 and 0 <= scale <= precision


def _or_as_written(read: Callable[..., Any]) -> Callable[..., Any]:
    """A value that Python cannot hold, as Postgres's `infinity`, must not cost a label."""

    def lenient(data: Any, *schemas: Any) -> Any:
        try:
            return read(data, *schemas)
        except (ValueError, OverflowError):
            return data

    return lenient


# A UUID in a string stays that string, so that it matches the same ID in a key.
_READERS: dict[str, Callable[..., Any]] = {
    name: read for name, read in LOGICAL_READERS.items() if re.search("date|time", name)
}
_READERS["bytes-decimal"] = lambda data, schema, _: to_decimal(data, schema.get("scale", 0))
_READERS["fixed-decimal"] = _READERS["bytes-decimal"]
_READERS["fixed-uuid"] = lambda data, *_: UUID(bytes=data)
LOGICAL_READERS.update(
    {name.replace("-", f"-{_OURS}", 1): _or_as_written(read) for name, read in _READERS.items()}
)
