"""Schemas from a Confluent Schema Registry. Only its own word on a schema refuses a ticket."""

import logging
import re
import threading
import time
from typing import Any, Protocol
from urllib.parse import quote
from uuid import UUID

from confluent_kafka.schema_registry import SchemaRegistryClient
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
_AS_DESCRIPTOR = {"format": "serialized"}
_CONTEXT = re.compile(r":\.[^:]*:")

_log = logging.getLogger(__name__)

Answer = dict[str, Any]
Lookup = tuple[int | UUID, str | None]  # a schema's ID, and the subject that says in which context


class Reader(Protocol):
    def read(self, body: bytes, max_depth: int) -> Any: ...


class Registry:
    def __init__(self, settings: MessageSettings) -> None:
        config = {"url": settings.schema_registry_url, **_CLIENT_DEFAULTS}
        config.update(map(_property, settings.schema_registry_property))
        try:
            # The client's own methods drop the subject that tells a schema's context, and cache
            # a schema whatever its format. This part of it does the sign-in and the failover.
            self._get = SchemaRegistryClient(config)._rest_client.get
        except (ValueError, TypeError, OSError) as error:
            cause = "expected http:// or https://" if "Invalid url" in str(error) else error
            raise UsageError(f"The schema registry's settings are wrong: {cause}.") from None
        self._lock = threading.Lock()
        self._readers: dict[Lookup, Reader | None] = {}
        self._refusals: dict[Lookup, tuple[float, str, str]] = {}

    def reader(self, schema_id: int | UUID, subject: str | None) -> Reader | None:
        """None for a JSON Schema, whose values are read like any other JSON."""
        lookup = (schema_id, subject)
        with self._lock:
            if lookup not in self._readers:
                _remember(self._readers, lookup, self._load_or_refuse(lookup))
            return self._readers[lookup]

    def _load_or_refuse(self, lookup: Lookup) -> Reader | None:
        until_s, reason, detail = self._refusals.get(lookup, (0.0, "", ""))
        if time.monotonic() < until_s:
            raise RefusalError(reason, detail)
        try:
            return self._load(*lookup)
        except RefusalError as refusal:
            until_s = time.monotonic() + _REFUSAL_KEPT_S
            _remember(self._refusals, lookup, (until_s, refusal.reason, refusal.detail))
            raise

    def _load(self, schema_id: int | UUID, subject: str | None) -> Reader | None:
        if isinstance(schema_id, int) and schema_id >= 1 << 31:  # IDs are Java integers
            raise _unknown(schema_id)
        try:
            answer = self._schema(schema_id, subject, {})
            kind = answer.get("schemaType") or "AVRO"
            wanted = _AS_DESCRIPTOR if kind == "PROTOBUF" else {}
            if wanted:
                answer = self._schema(schema_id, subject, wanted)
            definitions = self._definitions("", answer, wanted, set()) if kind != "JSON" else []
            if "ENCRYPT" in str(answer.get("ruleSet")):
                _log.warning("Schema %s encrypts fields, which are read undecrypted", schema_id)
        except SchemaRegistryError as error:
            raise _response_to(error, schema_id) from None
        except RefusalError:
            raise
        except Exception as error:
            raise _away(type(error).__name__) from None
        if kind == "AVRO":
            return AvroReader(schema_id, [definition for _, definition in definitions])
        if kind == "PROTOBUF":
            return _protobuf_reader(schema_id, definitions)
        if kind == "JSON":
            return None
        detail = f"Schema {schema_id} is {kind}; produce Avro, Protobuf or JSON."
        raise RefusalError("unsupported_schema", detail)

    def _schema(self, schema_id: int | UUID, subject: str | None, query: Answer) -> Answer:
        if isinstance(schema_id, UUID):
            return self._by_guid(schema_id, query)
        path = f"schemas/ids/{schema_id}"
        if subject:
            # Each context counts IDs from 1. The registry looks for the one with this subject.
            try:
                return _with_schema(self._get(path, query | {"subject": subject}))
            except SchemaRegistryError as error:
                # Other ways to name subjects leave none for the topic, or none that we may read.
                if error.http_status_code != 403 and error.error_code not in _NOT_FOUND_CODES:
                    raise
        return _with_schema(self._get(path, query))

    def _by_guid(self, guid: UUID, query: Answer) -> Answer:
        try:
            return _with_schema(self._get(f"schemas/guids/{guid}", query))
        except SchemaRegistryError as error:
            # A registry from before GUIDs knows no such path, and would be waited for in vain.
            if error.http_status_code == 404 and isinstance(self._get("schemas/types"), list):
                raise _unknown(guid) from None
            raise

    def _definitions(
        self, name: str, answer: Answer, query: Answer, seen: set[tuple[str, str, int]]
    ) -> list[tuple[str, str]]:
        """By name, the schemas that this one refers to, and then itself."""
        context = found[0] if (found := _CONTEXT.match(answer.get("subject") or "")) else ""
        definitions = []
        for reference in answer.get("references") or ():
            subject, version = reference["subject"], reference["version"]
            subject = subject if _CONTEXT.match(subject) else context + subject
            if (entry := (reference["name"], subject, version)) not in seen:
                seen.add(entry)
                path = f"subjects/{quote(subject, safe='')}/versions/{version}"
                referred = _with_schema(self._get(path, query | {"deleted": True}))
                definitions += self._definitions(reference["name"], referred, query, seen)
        return [*definitions, (name, answer["schema"])]


def _with_schema(answer: Answer) -> Answer:
    if not isinstance(answer["schema"], str):
        raise TypeError("the answer holds no schema")
    return answer


def _protobuf_reader(schema_id: int | UUID, files: list[tuple[str, str]]) -> Reader:
    try:
        from worker.messages.protobuf import ProtobufReader
    except ImportError:  # the extra, as an earlier release installed it
        detail = f"Schema {schema_id} is Protobuf; pip install 'ticket-worker[registry]' again."
        raise RefusalError("unsupported_schema", detail) from None
    return ProtobufReader(schema_id, files)


def _property(written: str) -> tuple[str, Any]:
    key, equals, value = written.partition("=")
    if not equals:
        raise UsageError("--schema-registry-property: expected KEY=VALUE.")
    is_number = key.endswith(("timeout", "retries", ".ms", ".sec", ".capacity"))
    return key.strip(), int(value) if is_number and value.isdecimal() else value


def _remember(cache: dict[Lookup, Any], lookup: Lookup, entry: Any) -> None:
    if len(cache) >= _MAX_SCHEMAS:
        del cache[next(iter(cache))]
    cache[lookup] = entry


def _response_to(error: SchemaRegistryError, schema_id: int | UUID) -> Exception:
    if error.http_status_code in (401, 403):
        return StopError(
            f"The schema registry refused access (HTTP {error.http_status_code}). Check the "
            "credentials in --schema-registry-property, and that they may read schemas."
        )
    if error.http_status_code == 404 and error.error_code in _NOT_FOUND_CODES:
        return _unknown(schema_id)
    return _away(f"HTTP {error.http_status_code}")


def _unknown(schema_id: int | UUID) -> RefusalError:
    detail = (
        f"The registry has no schema {schema_id}, or none that it refers to; check that the "
        "producer uses the same registry."
    )
    return RefusalError("unknown_schema", detail)


def _away(cause: str) -> RetryError:
    return RetryError(f"The schema registry gave no schema ({cause}). Check --schema-registry-url.")
