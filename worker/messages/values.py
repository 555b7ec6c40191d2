"""A key's or value's bytes as Python data: JSON, or whatever a Confluent frame holds."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import orjson

from worker.errors import UsageError
from worker.messages import jsonvalue
from worker.messages.refusal import RefusalError
from worker.settings.messages import MessageSettings

if TYPE_CHECKING:
    from worker.messages.registry import Registry

_FRAME_BYTES = 5  # a zero, then the schema's ID
_JSON_STARTS = (b"{", b"[", b'"', b"\xef\xbb\xbf")


class ValueReader:
    def __init__(self, settings: MessageSettings) -> None:
        self._max_bytes = settings.max_value_bytes
        self._max_depth = settings.max_depth
        self._registry = _registry(settings) if settings.schema_registry_url else None

    def read(self, data: bytes, exact: bool) -> Any:
        """Raises RefusalError, or what the registry raises. See `jsonvalue.parse` for `exact`."""
        if len(data) > self._max_bytes:
            detail = (
                f"The value is over {self._max_bytes} bytes; cut it or raise --max-value-bytes."
            )
            raise RefusalError("too_large", detail)
        if not is_framed(data):
            return jsonvalue.parse(data, self._max_depth, exact=exact)
        schema_id, body = int.from_bytes(data[1:_FRAME_BYTES]), data[_FRAME_BYTES:]
        if self._registry:
            if avro := self._registry.avro_reader(schema_id):
                return avro.read(body, self._max_depth)
        elif not body.lstrip().startswith(_JSON_STARTS):
            detail = (
                f"The value is binary from byte {_FRAME_BYTES}, under schema ID {schema_id}; "
                "set --schema-registry-url if it is Avro."
            )
            raise RefusalError("invalid_encoding", detail)
        return jsonvalue.parse(body, self._max_depth, exact=exact, skipped_bytes=_FRAME_BYTES)

    def plain_objects(self, values: Iterable[bytes | None]) -> list[dict[str, Any]]:
        """What `read` gives for each value that is a strict JSON object, and {} for any other."""
        objects = []
        max_bytes, max_depth = self._max_bytes, self._max_depth
        too_short_to_be_deep = min(max_bytes, 2 * max_depth)  # each level takes two brackets
        for value in values:
            parsed = None
            if value and (
                len(value) <= too_short_to_be_deep
                or (len(value) <= max_bytes and _has_few_brackets(value, max_depth))
            ):
                try:  # noqa: SIM105 (`suppress` would cost as much as the parsing)
                    parsed = orjson.loads(value)
                except orjson.JSONDecodeError:
                    pass
            objects.append(parsed if type(parsed) is dict else {})
        return objects


def _has_few_brackets(value: bytes, most: int) -> bool:
    # Finding a byte is quicker than counting it.
    arrays = value.count(b"[") if b"[" in value else 0
    return arrays + (value.count(b"{") if value.rfind(b"{") > 0 else 1) <= most


def is_framed(data: bytes) -> bool:
    # A zero before the brace is UTF-16. As a schema ID it would be over two billion.
    return len(data) > _FRAME_BYTES and data[0] == 0 and data[1] != ord("{")


def _registry(settings: MessageSettings) -> "Registry":
    try:
        from worker.messages.registry import Registry
    except ImportError:
        raise UsageError(
            "--schema-registry-url needs an extra: pip install 'ticket-worker[registry]'."
        ) from None
    return Registry(settings)
