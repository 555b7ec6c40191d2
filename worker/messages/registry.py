"""Schemas from a Confluent Schema Registry. Only its own word on a schema refuses a ticket."""

import contextlib
import math
import re
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import quote
from uuid import UUID

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.error import OAuthTokenError, SchemaRegistryError

from worker.config.settings import MessageSettings
from worker.errors import RefusalError, RetryError, StalledError, StopError, UsageError
from worker.messages.avro import AvroReader
from worker.messages.jsonvalue import unsupported
from worker.messages.protobuf import ProtobufReader

# A 404 without one of these comes from a proxy, or from something that is not a registry.
_NOT_FOUND_CODES = (40401, 40402, 40403)
_OUTAGES = (408, 429, 502, 503, 504)
# The errors of RFC 6749 that no wait will mend, or the status of an answer that names none.
_WRONG_SIGN_IN = re.compile(
    r"(?:invalid|unauthorized|unsupported|access_denied)\w{0,20}|HTTP 40[0-5]", re.IGNORECASE
)
_REFUSED_BY_TLS = re.compile(
    r"certificate verify failed: [\w ,'.:-]{1,120}|alert (?:[a-z ]*certificate[a-z ]*|unknown ca)"
)
_MAX_SCHEMAS = 1000
_REFUSAL_KEPT_S = 10
# The caller has a consumer to keep polling, so it does the waiting and retrying.
_CLIENT_DEFAULTS = {"timeout": 3, "max.retries": 0}
_AS_DESCRIPTOR = {"format": "serialized"}
_READERS: dict[str, Any] = {"AVRO": AvroReader, "PROTOBUF": ProtobufReader}
_CONTEXT = re.compile(r":\.[^:]*:")

Answer = dict[str, Any]


class Schema(NamedTuple):
    read: Callable[[bytes, int], Any] | None  # from a body and a depth limit; None for JSON Schema
    encrypts_fields: bool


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
        self._known: dict[tuple[int | UUID, str | None], tuple[float, Schema | RefusalError]] = {}

    def schema(self, schema_id: int | UUID, subject: str | None) -> Schema:
        """The subject says in which context the ID counts."""
        with self._lock:
            until_s, found = self._known.get((schema_id, subject), (0, None))
            if found is None or time.monotonic() >= until_s:
                try:
                    found, until_s = self._load(schema_id, subject), math.inf
                except RefusalError as refusal:
                    found, until_s = refusal, time.monotonic() + _REFUSAL_KEPT_S
                if len(self._known) >= _MAX_SCHEMAS:  # refusals go first
                    del self._known[min(self._known, key=lambda key: self._known[key][0])]
                self._known[schema_id, subject] = until_s, found
        if isinstance(found, RefusalError):
            raise RefusalError(found.reason, found.detail)
        return found

    def _load(self, schema_id: int | UUID, subject: str | None) -> Schema:
        if isinstance(schema_id, int) and schema_id >= 1 << 31:  # IDs are Java integers
            raise _unknown(schema_id)
        try:
            answer = self._answer(schema_id, subject, {})
            kind = answer.get("schemaType") or "AVRO"
            rules = _rules(answer)
            wanted = _AS_DESCRIPTOR if kind == "PROTOBUF" else {}
            if wanted:
                answer = self._descriptor(schema_id, subject, answer)
            definitions = self._definitions("", answer, wanted, set()) if kind != "JSON" else []
        except SchemaRegistryError as error:
            raise _response_to(error, schema_id) from None
        except RefusalError:
            raise
        except Exception as error:
            raise _response_to_no_answer(error) from None
        if "ENCRYPT_PAYLOAD" in rules:
            raise unsupported(schema_id, "encrypts the whole value; send the worker plain copies")
        if kind not in (*_READERS, "JSON"):
            raise unsupported(schema_id, f"is {kind}; produce Avro, Protobuf or JSON")
        read = _READERS[kind](schema_id, definitions).read if kind in _READERS else None
        return Schema(read, "ENCRYPT" in rules)

    def _descriptor(self, schema_id: int | UUID, subject: str | None, plain: Answer) -> Answer:
        try:
            return self._answer(schema_id, subject, _AS_DESCRIPTOR)
        except SchemaRegistryError as error:
            if error.http_status_code != 500 or _CONTEXT.match(plain.get("subject") or ""):
                raise
            # Karapace fails by ID on a schema with imports, and serves it by subject and version.
            # It has no contexts, in which this ID could be another schema's.
            with contextlib.suppress(SchemaRegistryError):
                for use in self._get(f"schemas/ids/{schema_id}/versions", {"deleted": True}):
                    with contextlib.suppress(SchemaRegistryError):  # a subject may be closed to us
                        return self._version(use["subject"], use["version"], _AS_DESCRIPTOR)
            raise

    def _version(self, subject: str, version: int, query: Answer) -> Answer:
        path = f"subjects/{quote(subject, safe='')}/versions/{version}"
        return _with_schema(self._get(path, query | {"deleted": True}))

    def _answer(self, schema_id: int | UUID, subject: str | None, query: Answer) -> Answer:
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
                referred = self._version(subject, version, query)
                definitions += self._definitions(reference["name"], referred, query, seen)
        return [*definitions, (name, answer["schema"])]


def _with_schema(answer: Answer) -> Answer:
    if not isinstance(answer["schema"], str):
        raise TypeError("the answer holds no schema")
    return answer


def _rules(answer: Answer) -> set[str]:
    """The types of a schema's data-contract rules."""
    groups = (group for group in (answer.get("ruleSet") or {}).values() if type(group) is list)
    return {rule.get("type") for group in groups for rule in group if not rule.get("disabled")}


def _property(written: str) -> tuple[str, Any]:
    key, equals, value = written.partition("=")
    if not equals:
        raise UsageError("--schema-registry-property: expected KEY=VALUE.")
    is_number = key.endswith(("timeout", "retries", ".ms", ".sec", ".capacity"))
    return key.strip(), int(value) if is_number and value.isdecimal() else value


def _response_to(error: SchemaRegistryError, schema_id: int | UUID) -> Exception:
    if error.http_status_code in (401, 403):
        return StopError(
            f"The schema registry refused access (HTTP {error.http_status_code}). Check the "
            "credentials in --schema-registry-property, and that they may read schemas."
        )
    if error.http_status_code == 404 and error.error_code in _NOT_FOUND_CODES:
        return _unknown(schema_id)
    kind = RetryError if error.http_status_code in _OUTAGES else StalledError
    return kind(
        f"The schema registry answers HTTP {error.http_status_code} for schema {schema_id}. "
        "Check its log, and --schema-registry-url."
    )


def _response_to_no_answer(error: Exception) -> Exception:
    # The client wraps what went wrong at the token endpoint, whose own words may hold a secret.
    cause = error.__context__ or error if isinstance(error, OAuthTokenError) else error
    peer = "The schema registry" + "'s OAuth endpoint" * (cause is not error)
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if code := _WRONG_SIGN_IN.fullmatch(str(getattr(cause, "error", f"HTTP {status}"))):
        return StopError(
            f"{peer} refused the credentials ({code[0]}). Check bearer.auth.client.id, "
            "bearer.auth.client.secret and bearer.auth.scope in --schema-registry-property."
        )
    if refusal := _REFUSED_BY_TLS.search(str(cause)):
        authority = "ssl.ca.location" if cause is error else "the variable SSL_CERT_FILE"
        return StopError(
            f"{peer} could not be reached over TLS ({refusal[0].strip()}). Check the URL's host, "
            f"that {authority} names the authority of its certificate, and any client certificate."
        )
    # These come of an answer that is not the service's, such as a web page at a wrong URL.
    is_wrong_answer = isinstance(cause, ValueError | TypeError | KeyError)
    kind = StalledError if is_wrong_answer or "[SSL" in str(cause) else RetryError
    return kind(
        f"{peer} gave no usable answer ({type(cause).__name__}). Check --schema-registry-url."
    )


def _unknown(schema_id: int | UUID) -> RefusalError:
    detail = (
        f"The registry has no schema {schema_id}, or none that it refers to, or hides it; check "
        "that the producer uses the same registry, and that the worker's credentials have "
        "permission (an ACL) to read its subject."
    )
    return RefusalError("unknown_schema", detail)
