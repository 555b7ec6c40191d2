"""What carries an event: a schema's frame, Kafka Connect's and CloudEvents' wrappers, the key."""

import base64
import contextlib
import re
from typing import Any, Literal, NamedTuple
from uuid import UUID

import msgspec

from worker.config.settings import MessageSettings
from worker.core.records import Headers, Record
from worker.errors import RefusalError, UsageError
from worker.messages import jsonvalue
from worker.messages.jsonvalue import Document, UnsetNumber
from worker.messages.names import FieldPath, fields_found, first_steps

Part = Literal["key", "value"]
Kind = Literal["write", "delete", "other"]

_FRAME_BYTES = 5  # a zero, then the schema's ID
_GUID_FRAME_BYTES = 17  # a one, then the schema's GUID
_JSON_STARTS = (b"{", b"[", b'"', b"\xef\xbb\xbf")
_GLUE_STARTS = (b"\3\0", b"\3\5")  # a version, then whether zlib has compressed the body
_GLUE_FRAME_BYTES = 18
# Confluent's field encryption gives base64 of at least 17 bytes.
_is_ciphertext = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?:[A-Za-z0-9+/=]{4}){6,}+").fullmatch

BINARY_MODE_HEADER = "ce_specversion"
_CONNECT_FIELDS = frozenset({"schema", "payload"})
_DATA_FIELDS = frozenset({"data", "data_base64"})
_MAX_LAYERS = 4  # of wrappers around a value or a key

# How Java prints Kafka Connect's Struct, and a Map.
_PRINTED = re.compile(r"(?:Struct)?\{([\w.]+=.*)\}")
_BETWEEN_FIELDS = re.compile(r", ?(?=[\w.]+=)")
# Unlike `{3F2504E0-4F89}` and `[urgent]`, which may be IDs.
_STRUCTURE = re.compile(r'\s*(Struct\{|\{\s*["\'}]|\{[\w.]+=|\[\s*["{])')
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\udc80-\udcff]")


class Ciphertext(str):
    """An encrypted field. It may be copied, but it is no ticket's text."""


class ValueReader:
    def __init__(self, settings: MessageSettings) -> None:
        self._max_bytes = settings.max_value_bytes
        self._max_depth = settings.max_depth
        self._registry = None
        if settings.schema_registry_url:
            try:
                from worker.messages.registry import Registry
            except ImportError:
                remedy = "pip install 'ticket-worker[registry]'"
                raise UsageError(f"--schema-registry-url needs an extra: {remedy}.") from None
            self._registry = Registry(settings)

    def read(self, data: bytes, record: Record | None = None, part: Part = "value") -> Any:
        """A part of the record, or bare data. Raises RefusalError, or what the registry raises."""
        if len(data) > self._max_bytes:
            detail = (
                f"The value is over {self._max_bytes} bytes; cut it or raise --max-value-bytes."
            )
            raise RefusalError("too_large", detail)
        headers, topic = (record.headers, record.topic) if record else (None, None)
        try:
            return self._read(data, _schema_header(headers, part), topic, part)
        except RefusalError as refusal:
            advice = _of_another_registry(data, headers, part)
            raise RefusalError(refusal.reason, advice or refusal.detail) from None

    def _read(self, data: bytes, header: bytes | None, topic: str | None, part: Part) -> Any:
        # Without a registry a header cannot help, and JSON is read whatever it says.
        if header is not None and (self._registry or not (_is_json(data) or _is_framed(data))):
            (schema_id, indexes), skipped = _split_header(header), 0
        elif _is_framed(data):
            (schema_id, indexes), skipped = _split_header(data[:_FRAME_BYTES]), _FRAME_BYTES
        else:
            return jsonvalue.parse(data, self._max_depth)
        body, read, encrypts = data[skipped:], None, False
        if self._registry:
            read, encrypts = self._registry.schema(schema_id, topic and f"{topic}-{part}")
        elif not _is_json(body):
            detail = (
                f"The value is binary from byte {skipped}, under schema ID {schema_id}; "
                "set --schema-registry-url if it is Avro or Protobuf."
            )
            raise RefusalError("invalid_encoding", detail)
        if read:
            value = read(indexes + body, self._max_depth)
        else:
            value = jsonvalue.parse(body, self._max_depth, skipped)
        return _with_ciphertext_marked(value) if encrypts and part == "value" else value


def _with_ciphertext_marked(value: Any) -> Any:
    if type(value) is dict:
        return {name: _with_ciphertext_marked(item) for name, item in value.items()}
    if type(value) is list:
        return list(map(_with_ciphertext_marked, value))
    return Ciphertext(value) if type(value) is str and _is_ciphertext(value) else value


def _of_another_registry(data: bytes, headers: Headers | None, part: Part) -> str | None:
    if data.startswith(_GLUE_STARTS) and len(data) > _GLUE_FRAME_BYTES:
        return (
            "The value is in AWS Glue Schema Registry's format; produce plain JSON, or use "
            "Confluent's serializers."
        )
    # Its IDs take eight bytes, of which Confluent's four would all be zero.
    has_long_id = data.startswith(bytes(_FRAME_BYTES)) and any(data[_FRAME_BYTES:9])
    has_header = any(name.startswith(f"apicurio.{part}.") for name, _ in headers or ())
    if has_long_id or (has_header and not _is_json(data)):
        return (
            "The value is in Apicurio Registry's own format; produce with "
            "apicurio.registry.as-confluent=true, apicurio.registry.headers.enabled=false and "
            "apicurio.registry.use-id=contentId, and set --schema-registry-url to its ccompat API."
        )
    return None


def _is_json(data: bytes) -> bool:
    return data.lstrip().startswith(_JSON_STARTS)


def _is_framed(data: bytes) -> bool:
    # A zero before the brace is UTF-16. As a schema ID it would be over two billion.
    return len(data) > _FRAME_BYTES and data[0] == 0 and data[1] != ord("{")


def _schema_header(headers: Headers | None, part: Part) -> bytes | None:
    return dict(headers or ()).get(f"__{part}_schema_id")  # the last, as in Java's deserializers


def _split_header(header: bytes) -> tuple[int | UUID, bytes]:
    """The schema's ID or GUID, and Protobuf's message indexes."""
    if header.startswith(b"\1") and len(header) >= _GUID_FRAME_BYTES:
        return UUID(bytes=header[1:_GUID_FRAME_BYTES]), header[_GUID_FRAME_BYTES:]
    if header.startswith(b"\0") and len(header) >= _FRAME_BYTES:
        return int.from_bytes(header[1:_FRAME_BYTES]), header[_FRAME_BYTES:]
    detail = (
        "The header __value_schema_id holds no schema ID; produce with Confluent's serializers."
    )
    raise RefusalError("unknown_schema", detail)


class Event(msgspec.Struct):
    kind: Kind
    content: Document  # where the default paths look, so that no envelope stands in for it
    fields: Document  # where the paths that a user names look: the content and its envelopes

    def of_kind(self, kind: Kind) -> "Event":
        return Event(kind, self.content, self.fields)

    def about(self, content: Document) -> "Event":
        return Event(self.kind, content, self.fields)


class Envelopes:
    def __init__(self, settings: MessageSettings, values: ValueReader) -> None:
        self._values = values
        self._max_depth = settings.max_depth
        named = (*settings.text_field, settings.id_field or "")
        # Whoever writes `data.text` counts from the top, and by `subject` means the event's.
        counts_from_top = not _DATA_FIELDS.isdisjoint(first_steps(named))
        self._hidden = () if counts_from_top else ("id", "subject")

    def read(self, record: Record) -> Event | None:
        """None for a null value, or an envelope that stands for one."""
        if (value := record.value) is None:
            return None
        attributes = _binary_attributes(record.headers or [])
        is_plain_text = attributes.get("ce_datacontenttype", "").lower().startswith("text/")
        try:
            document = self._values.read(value, record)
        except RefusalError as refusal:
            if refusal.reason != "invalid_json" or not is_plain_text:
                raise
            document = None
        if type(document) is not dict and is_plain_text:
            document = self._data_of({"data": value, "datacontenttype": "text/plain"})
        if type(document) is not dict:
            kind = jsonvalue.kind_of(document)
            detail = f"The value is {kind}; send one JSON object for each ticket."
            raise RefusalError("not_an_object", detail)
        if (event := self.open(document)) and attributes:
            # The paths of the structured mode serve too, where the data has no such field.
            bare = {name[3:]: v for name, v in attributes.items() if name[3:] not in self._hidden}
            event.fields = bare | {"data": document} | event.fields | attributes
        return event

    def open(self, document: Document) -> Event | None:
        content = fields = document
        for _ in range(_MAX_LAYERS):
            if _is_connect_envelope(content):
                if content["payload"] is None and "schema" in content:
                    return None
                if (inner := self._object_in(content["payload"])) is None:
                    break
            elif _is_cloud_event(content):
                inner = self._data_of(content)
                fields = {name: v for name, v in fields.items() if name not in self._hidden}
                fields |= {
                    f"ce_{name}": v for name, v in content.items() if name not in _DATA_FIELDS
                }
            else:
                break
            content, fields = inner, inner | fields
        return Event("write", content, fields)

    def _object_in(self, value: Any) -> Document | None:
        """Connectors and gateways often pass a JSON body on as a string."""
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = jsonvalue.parse_text(value, self._max_depth)
        return value if isinstance(value, dict) else None

    def _data_of(self, event: Document) -> Document:
        data, media_type = event.get("data"), str(event.get("datacontenttype") or "text/").lower()
        is_text = media_type.startswith("text/") or "json" in media_type
        encoded = event.get("data_base64") or (None if is_text else data)  # the latter: Debezium's
        if isinstance(encoded, str):
            try:
                data = base64.b64decode(encoded, validate=True)
            except ValueError:
                data = None
        if isinstance(data, bytes):
            data = self._from_bytes(data, media_type)
        if (found := self._object_in(data)) is not None:
            return found
        if isinstance(data, str) and "json" in media_type and data.lstrip().startswith("{"):
            detail = "The CloudEvent's data is not whole JSON; send one JSON object in it."
            raise RefusalError("invalid_json", detail)
        return {"text": data} if isinstance(data, str) else {}

    def _from_bytes(self, data: bytes, media_type: str) -> Any:
        if _is_framed(data) or not media_type.startswith("text/"):
            return self._values.read(data)
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            detail = f"The CloudEvent's data is not UTF-8 at byte {error.start}; send it as UTF-8."
            raise RefusalError("invalid_encoding", detail) from None


def _binary_attributes(headers: Headers) -> dict[str, str]:
    """Those of a CloudEvent in binary mode, whose data is the record's value."""
    last = dict(headers)
    if BINARY_MODE_HEADER not in last:
        return {}
    last["ce_datacontenttype"] = last.get("content-type")
    if (last["ce_datacontenttype"] or b"").lower().startswith(b"application/cloudevents"):
        return {}  # the structured mode may repeat its attributes
    return {
        name: value.decode(errors="replace")
        for name, value in last.items()
        if name.startswith("ce_") and value is not None
    }


def _is_connect_envelope(document: Document) -> bool:
    return "payload" in document and document.keys() <= _CONNECT_FIELDS


def _is_cloud_event(document: Document) -> bool:
    if not isinstance(document.get("specversion"), str):
        return False
    return document.keys() >= {"type", "source"} or not _DATA_FIELDS.isdisjoint(document)


class Key(NamedTuple):
    id: Any = None
    fields: str = ""  # their names, if it has any


class KeyReader:
    def __init__(self, settings: MessageSettings, id_path: FieldPath, values: ValueReader) -> None:
        self._values = values
        self._max_depth = settings.max_depth
        self._named = FieldPath(settings.key_id_field) if settings.key_id_field else None
        self._id = id_path
        # A field by any other name, even a key's only one, may be a customer's or a table's ID.
        self._names = [name.casefold() for name in id_path.last_steps]
        if "_id" in self._names and settings.preset == "debezium":
            self._names.append("id")  # the MongoDB connector's name for it

    def read(self, record: Record) -> Key:
        if not (key := record.key):
            return Key()
        has_schema = _is_framed(key) or _schema_header(record.headers, "key") is not None
        # A binary integer is often valid UTF-8, but has control bytes.
        text = key.decode(errors="surrogateescape")
        found = None if has_schema or _NOT_TEXT.search(text) else text
        if has_schema or (found is None and key.lstrip().startswith(b"{")):  # indented JSON
            with contextlib.suppress(RefusalError):
                found = self._values.read(key, record, "key")
        if not isinstance(content := self._opened(found), dict):
            return Key(content)
        found = self._opened(self._id_in(content))
        return Key(None if type(found) is UnsetNumber else found, fields_found(content))

    def _id_in(self, fields: Document) -> Any:
        if self._named:
            found = self._named.find(fields)
            return self._named.find({"payload": fields}) if found is None else found
        if (found := self._id.find(fields)) is not None:
            return found
        by_name = {name.casefold(): value for name, value in fields.items()}
        found = next((by_name[name] for name in self._names if name in by_name), None)
        return fields if found is None and "$oid" in fields else found

    def _opened(self, value: Any) -> Any:
        """Each converter on the way may have added its quotes or its wrapper."""
        for _ in range(_MAX_LAYERS):
            if isinstance(value, dict) and _is_connect_envelope(value):
                value = value["payload"]
            elif isinstance(value, str) and (parsed := self._parsed(value)) is not value:
                value = parsed
            elif isinstance(value, list):
                value = {str(place): item for place, item in enumerate(value)}
            else:
                break
        return value

    def _parsed(self, text: str) -> Any:
        if text.lstrip().startswith(("{", "[", '"')):
            parsed = jsonvalue.parse_text(text, self._max_depth)
            if parsed is not text:
                return parsed
        if (printed := _PRINTED.fullmatch(text)) and "Struct{" not in printed[1]:
            pairs = [field.split("=", 1) for field in _BETWEEN_FIELDS.split(printed[1])]
            if len(fields := dict(pairs)) == len(pairs):
                return fields
        return {} if _STRUCTURE.match(text) else text
