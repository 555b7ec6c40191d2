"""Schemas from a Confluent Schema Registry. Only its own word on a schema refuses a ticket."""

import threading
import time
from typing import Any

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.error import SchemaRegistryError

from worker.errors import RetryError, StopError, UsageError
from worker.messages.avro import AvroReader
from worker.messages.refusal import RefusalError
from worker.settings.messages import MessageSettings

# A 404 without one of these comes from a proxy, or from something that is not a registry.
_NOT_FOUND_CODES = (40401, 40402, 40403)
_MAX_SCHEMAS = 1000
_REFUSAL_KEPT_S = 10
# The caller has a consumer to keep polling, so it does the waiting and retrying.
_CLIENT_DEFAULTS = {"timeout": 3, "max.retries": 0}


class Registry:
    def __init__(self, settings: MessageSettings) -> None:
        config = {"url": settings.schema_registry_url, **_CLIENT_DEFAULTS}
        config.update(map(_property, settings.schema_registry_property))
        try:
            self._client = SchemaRegistryClient(config)
        except (ValueError, TypeError, OSError) as error:
            cause = "expected http:// or https://" if "Invalid url" in str(error) else error
            raise UsageError(f"The schema registry's settings are wrong: {cause}.") from None
        self._lock = threading.Lock()
        self._readers: dict[int, AvroReader | None] = {}
        self._refusals: dict[int, tuple[float, str, str]] = {}

    def avro_reader(self, schema_id: int) -> AvroReader | None:
        """None for a JSON Schema, whose values are read like any other JSON."""
        with self._lock:
            if schema_id not in self._readers:
                _remember(self._readers, schema_id, self._load_or_refuse(schema_id))
            return self._readers[schema_id]

    def _load_or_refuse(self, schema_id: int) -> AvroReader | None:
        until_s, reason, detail = self._refusals.get(schema_id, (0.0, "", ""))
        if time.monotonic() < until_s:
            raise RefusalError(reason, detail)
        try:
            return self._load(schema_id)
        except RefusalError as refusal:
            until_s = time.monotonic() + _REFUSAL_KEPT_S
            _remember(self._refusals, schema_id, (until_s, refusal.reason, refusal.detail))
            raise

    def _load(self, schema_id: int) -> AvroReader | None:
        if schema_id >= 1 << 31:  # IDs are Java integers, so no registry has this one
            raise _unknown(schema_id)
        try:
            schema = self._client.get_schema(schema_id)
            kind = schema.schema_type or "AVRO"
            definitions = self._definitions(schema, set()) if kind == "AVRO" else []
        except SchemaRegistryError as error:
            raise _response_to(error, schema_id) from None
        except Exception as error:
            self._client.clear_caches()  # it keeps even an answer that holds no schema
            raise _away(type(error).__name__) from None
        if kind not in ("AVRO", "JSON"):
            detail = f"Schema {schema_id} is {kind}; produce Avro or JSON."
            raise RefusalError("unsupported_schema", detail)
        return AvroReader(schema_id, definitions) if kind == "AVRO" else None

    def _definitions(self, schema: Schema, seen: set[tuple[str, int]]) -> list[str]:
        if not schema.schema_str:
            raise ValueError("the answer holds no schema")
        definitions = []
        for reference in schema.references or ():
            version = (reference.subject or "", reference.version or 0)
            if version not in seen:
                seen.add(version)
                referred = self._client.get_version(*version, deleted=True).schema
                definitions += self._definitions(referred, seen)
        return [*definitions, schema.schema_str]


def _property(written: str) -> tuple[str, Any]:
    key, equals, value = written.partition("=")
    if not equals:
        raise UsageError("--schema-registry-property: expected KEY=VALUE.")
    is_number = key.endswith(("timeout", "retries", ".ms", ".sec", ".capacity"))
    return key.strip(), int(value) if is_number and value.isdecimal() else value


def _remember(cache: dict[int, Any], schema_id: int, entry: Any) -> None:
    if len(cache) >= _MAX_SCHEMAS:
        del cache[next(iter(cache))]
    cache[schema_id] = entry


def _response_to(error: SchemaRegistryError, schema_id: int) -> Exception:
    if error.http_status_code in (401, 403):
        return StopError(
            f"The schema registry refused access (HTTP {error.http_status_code}). Check the "
            "credentials in --schema-registry-property, and that they may read schemas."
        )
    if error.http_status_code == 404 and error.error_code in _NOT_FOUND_CODES:
        return _unknown(schema_id)
    return _away(f"HTTP {error.http_status_code}")


def _unknown(schema_id: int) -> RefusalError:
    detail = (
        f"The registry has no schema {schema_id}, or none that it refers to; check that the "
        "producer uses the same registry."
    )
    return RefusalError("unknown_schema", detail)


def _away(cause: str) -> RetryError:
    return RetryError(f"The schema registry gave no schema ({cause}). Check --schema-registry-url.")
