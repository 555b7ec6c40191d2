"""Avro values, read by fastavro within the limits that JSON has."""

import io
import json
from collections.abc import Iterator, Sequence
from typing import Any
from uuid import UUID

import fastavro
from fastavro import _read_py

from worker.messages.avro_types import for_reading
from worker.messages.jsonvalue import too_deep
from worker.messages.refusal import RefusalError


class AvroReader:
    def __init__(self, schema_id: int | UUID, definitions: Sequence[str]) -> None:
        """`definitions` are the schemas that this one refers to, and then itself."""
        self._schema_id = schema_id
        self._named: dict[str, Any] = {}
        try:
            for definition in definitions:
                schema = for_reading(json.loads(definition))
                self._schema = fastavro.parse_schema(schema, self._named)
        except Exception as error:
            raise self._unsupported(f"is not valid Avro ({type(error).__name__})") from None
        types = [
            part for schema in (self._schema, *self._named.values()) for part in _types(schema)
        ]
        if any(_kind(part) == "array" and self._takes_no_bytes(part["items"]) for part in types):
            # Ten bytes could then claim more items than memory holds.
            raise self._unsupported("has an array whose items hold nothing")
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
            raise self._mismatch(stream) from None
        if stream.tell() < len(body):
            raise self._mismatch(stream)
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

    def _unsupported(self, problem: str) -> RefusalError:
        detail = f"Schema {self._schema_id} {problem}; produce with another schema."
        return RefusalError("unsupported_schema", detail)

    def _mismatch(self, stream: io.BytesIO) -> RefusalError:
        detail = (
            f"The value does not fit Avro schema {self._schema_id} near byte {stream.tell()} of "
            "its body; check that the producer uses the same registry."
        )
        return RefusalError("invalid_avro", detail)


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
