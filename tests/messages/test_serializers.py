"""Bytes from Confluent's own serializers, which register their schemas on loopback."""

import json
from datetime import UTC, datetime
from decimal import Decimal
from urllib.parse import parse_qsl, unquote, urlsplit
from uuid import UUID

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import SerializationContext
from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    message_factory,
    text_format,
    timestamp_pb2,
    wrappers_pb2,
)

from tests.messages.test_registry import avro_record
from tests.support.http_server import JsonHandler, serving
from worker.config.settings import MessageSettings
from worker.core.records import Ticket, Tombstone
from worker.messages.avro import AvroReader
from worker.messages.decode import Decoder

TICKET = Ticket("41", "Héllo")
ROW = {"id": 41, "text": "Héllo"}
IN_HEADER = {"schema.id.serializer": header_schema_id_serializer}
COMMON = """name: "common.proto" package: "desk" syntax: "proto3"
message_type { name: "Body" field { name: "text" number: 1 type: TYPE_STRING } }
enum_type { name: "Tier" value { name: "FREE" number: 0 } value { name: "GOLD" number: 1 } }"""
DESK = """name: "desk.proto" package: "desk" syntax: "proto3"
dependency: ["common.proto", "google/protobuf/timestamp.proto", "google/protobuf/wrappers.proto"]
message_type { name: "Ticket"
  field { name: "id" number: 1 type: TYPE_INT64 }
  field { name: "text" number: 2 type: TYPE_STRING }
  field { name: "body" number: 3 type_name: ".desk.Body" }
  field { name: "tier" number: 4 type_name: ".desk.Tier" }
  field { name: "due_at" number: 5 type_name: ".google.protobuf.Timestamp" }
  field { name: "subject" number: 6 type_name: ".google.protobuf.StringValue" }
  field { name: "tags" number: 7 type: TYPE_STRING label: LABEL_REPEATED } }
message_type { name: "Second"
  field { name: "text" number: 1 type: TYPE_STRING }
  field { name: "id" number: 2 type: TYPE_INT64 }
  nested_type { name: "Key" field { name: "id" number: 1 type: TYPE_INT64 } }
  nested_type { name: "Inner"
    field { name: "id" number: 9 type: TYPE_INT64 }
    field { name: "text" number: 1 type: TYPE_STRING } } }"""
POOL = descriptor_pool.DescriptorPool()
for known in (timestamp_pb2, wrappers_pb2):
    POOL.AddSerializedFile(known.DESCRIPTOR.serialized_pb)
for written in (COMMON, DESK):
    file = text_format.Parse(written, descriptor_pb2.FileDescriptorProto())
    POOL.AddSerializedFile(file.SerializeToString())


class Handler(JsonHandler):
    """Each context counts its IDs from 1, and is found by subject as in Confluent's registry."""

    def do_POST(self):
        context, path, _ = self.parts()
        schema = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        stored, subject = self.server.schemas, context + path[1]
        if not (found := [s for s in stored if s["subject"] == subject]):
            number = 1 + sum(s["context"] == context for s in stored)
            found = [schema | {"subject": subject, "context": context, "id": number, "version": 1}]
            stored.append(found[0] | {"guid": str(UUID(int=len(stored) + 1))})
            found = stored[-1:]
        self.answer(found, "serialized")

    def do_GET(self):
        context, path, query = self.parts()
        stored = self.server.schemas
        if path[0] == "subjects":
            found = [s for s in stored if s["subject"] in (path[1], context + path[1])]
        elif path[:2] == ["schemas", "guids"]:
            found = [s for s in stored if s["guid"] == path[2]]
        elif path[:2] == ["schemas", "ids"] and path[3:] == ["versions"]:
            uses = [s for s in stored if s["id"] == int(path[2])]
            return self.reply(200, [{"subject": s["subject"], "version": 1} for s in uses])
        elif path[:2] == ["schemas", "ids"]:
            with_id = [s for s in stored if s["id"] == int(path[2])]
            near = [s for s in with_id if s["context"] == context]
            named = [s for s in near + with_id if s["subject"].endswith(query.get("subject", " "))]
            found = near if context else named + near
        else:
            return self.reply(*((200, ["AVRO"]) if path[-1] == "types" else (404, {})))
        return self.answer(found, query.get("format"))

    def parts(self):
        url = urlsplit(self.path)
        path = list(map(unquote, url.path.strip("/").split("/")))
        context, path = (f":{path[1]}:", path[2:]) if path[0] == "contexts" else ("", path)
        return context, path, dict(parse_qsl(url.query))

    def answer(self, found, wanted_format):
        if not found:
            return self.reply(404, {"error_code": 40403, "message": "Schema not found"})
        as_text = found[0].get("schemaType") == "PROTOBUF" and wanted_format != "serialized"
        return self.reply(200, found[0] | ({"schema": 'syntax = "proto3";'} if as_text else {}))


@pytest.fixture
def url():
    with serving(Handler) as server:
        server.schemas = []
        yield f"http://127.0.0.1:{server.server_port}"


def serialized(serializer, value, topic, part):
    context = SerializationContext(topic, part, [])
    return serializer(value, context), context.headers


def protobuf(url, name, fields, conf=None, topic="tickets", part="value"):
    kind = message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"desk.{name}"))
    conf = {"subject.name.strategy.type": "TOPIC", **(conf or {})}
    serializer = ProtobufSerializer(kind, SchemaRegistryClient({"url": url}), conf)
    return serialized(serializer, kind(**fields), topic, part)


def avro(url, schema, value, conf=None, topic="tickets", part="value"):
    conf = {"subject.name.strategy.type": "TOPIC", **(conf or {})}
    serializer = AvroSerializer(SchemaRegistryClient({"url": url}), json.dumps(schema), conf=conf)
    return serialized(serializer, value, topic, part)


def read(url, value, headers, key=None, topic="tickets", **settings):
    decoder = Decoder(MessageSettings(schema_registry_url=url, **settings))
    return decoder.decode(key, value, None, headers, topic)


@pytest.mark.parametrize("conf", [None, IN_HEADER], ids=["frame", "header"])
@pytest.mark.parametrize("name", ["Ticket", "Second", "Second.Inner"])
def test_protobuf_by_its_message_indexes(url, name, conf):
    assert read(url, *protobuf(url, name, ROW, conf)) == TICKET


def test_protobuf_references_and_well_known_types(url):
    fields = {"id": 2**62, "body": {"text": "Héllo"}, "subject": {"value": "Hi"}, "tags": ["a"]}
    written = protobuf(url, "Ticket", fields | {"due_at": {"seconds": 1_800_000_000}})
    named = {"text_field": ("subject", "body.text"), "copy_field": ("tier", "tags")}
    ticket = read(url, *written, deadline_field="due_at", **named)
    assert ticket == Ticket(str(2**62), "Hi\nHéllo", {"tier": "FREE", "tags": ["a"]}, None, 1.8e9)


def test_protobuf_with_imports_where_the_registry_fails_on_its_id():
    class Karapace(Handler):
        def answer(self, found, wanted_format):
            if "/ids/" in self.path and wanted_format and found[0].get("references"):
                return self.reply(500, b"Internal Server Error")
            return super().answer(found, wanted_format)

    with serving(Karapace) as server:
        server.schemas = []
        url = f"http://127.0.0.1:{server.server_port}"
        assert read(url, *protobuf(url, "Ticket", ROW)) == TICKET


def test_protobufs_unset_id_is_not_zero(url):
    written = protobuf(url, "Ticket", {"text": "Héllo"})
    assert read(url, *written).reason == "missing_id"
    assert read(url, *written, key=b"41") == TICKET


def test_bytes_that_do_not_fit_their_protobuf_schema(url):
    value, _ = protobuf(url, "Ticket", ROW)
    for wrong in (value[:-1], value[:5] + b"\2\x20" + value[6:], value[:5] + b"\xff" * 300):
        assert read(url, wrong, None).reason == "invalid_protobuf"


@pytest.mark.parametrize("conf", [None, IN_HEADER], ids=["frame", "header"])
def test_keys_with_schemas(url, conf):
    for key, headers in (
        protobuf(url, "Second.Key", {"id": 41}, conf, part="key"),
        avro(url, avro_record("Key", id="long"), {"id": 41}, conf, "b", "key"),
        avro(url, "string", "41", conf, "c", "key"),
    ):
        assert read(url, None, headers, key) == Tombstone("41")


def test_avro_with_its_id_in_a_header(url):
    value, headers = avro(url, avro_record("T", id="long", text="string"), ROW, IN_HEADER)
    assert read(url, value, headers) == TICKET
    assert "--schema-registry-url" in read(None, value, headers).detail
    for header in (b"\1" + bytes(16), b"\7", b""):
        assert read(url, value, [("__value_schema_id", header)]).reason == "unknown_schema"


def test_on_a_topic_each_deletion_follows_its_label_under_one_id(url, rig):
    value, of_value = protobuf(url, "Second.Inner", ROW, IN_HEADER, rig.topic)
    key, of_key = protobuf(url, "Second.Key", {"id": 41}, IN_HEADER, rig.topic, "key")
    wrapped = json.dumps({"schema": {}, "payload": ROW | {"id": "T-1"}})
    rig.send(
        [
            {"key": key, "value": value, "headers": of_key + of_value},
            {"key": key, "value": None, "headers": of_key},
            ('"T-1"', wrapped),
            ('"T-1"', None),
            ('{"customer": 7}', None),
        ]
    )
    rig.drain(schema_registry_url=url)
    written = [(record.key(), record.value() is not None) for record in rig.output()]
    in_order_by_id = sorted(written, key=lambda record: record[0])
    assert in_order_by_id == [(b"41", True), (b"41", False), (b"T-1", True), (b"T-1", False)]
    assert ["--key-id-field" in letter["dlq.detail"] for letter in rig.dead_letters()] == [True]


def test_one_id_means_a_schema_in_each_context(url):
    row, in_context = {"id": "41", "text": "Héllo"}, f"{url}/contexts/.eu"
    usual, _ = avro(url, avro_record("T", id="string", text="string"), row)
    other, _ = avro(in_context, avro_record("T", text="string", id="string"), row, topic="eu")
    assert usual[:5] == other[:5]
    assert read(url, usual, None) == read(url, other, None, topic="eu") == TICKET
    assert read(in_context, other, None, topic="renamed") == TICKET


def test_references_are_looked_up_in_their_schemas_context(url):
    written = protobuf(f"{url}/contexts/.eu", "Ticket", {"id": 41, "body": {"text": "Héllo"}})
    assert read(url, *written, text_field=("body.text",)) == TICKET


def test_avro_unions_and_defaults(url):
    schema = avro_record(
        "T", id=["null", "long", "string"], note=["null", avro_record("Note", text="string")]
    )
    schema["fields"].append({"name": "subject", "type": "string", "default": "Hi"})
    written = avro(url, schema, {"id": 41, "note": {"text": "Héllo"}})
    assert read(url, *written, text_field=("subject", "note.text")) == Ticket("41", "Hi\nHéllo")


DECIMAL = {"type": "bytes", "logicalType": "decimal", "precision": 4, "scale": 2}
MILLIS = {"type": "long", "logicalType": "timestamp-millis"}


@pytest.mark.parametrize(
    ("kind", "body", "value"),
    [
        (DECIMAL, b"\x04\xec\x79", Decimal("-49.99")),
        (DECIMAL | {"scale": 9}, b"\x02\x07", b"\x07"),  # an invalid logical type is ignored
        ({"type": "long", "logicalType": "unheard-of"}, b"\x52", 41),
        (MILLIS, b"\xd0\x0f", datetime.fromtimestamp(1, UTC)),
        (MILLIS, b"\xfe" + b"\xff" * 8 + b"\x01", 2**63 - 1),  # Postgres's infinity
        ({"type": "string", "logicalType": "uuid"}, b"\x06T-1", "T-1"),
        ({"type": "fixed", "name": "U", "size": 16, "logicalType": "uuid"}, bytes(16), UUID(int=0)),
    ],
)
def test_avro_logical_types_as_the_specification_encodes_them(kind, body, value):
    schema = avro_record("T", field=kind)
    schema["fields"][0]["default"] = None  # invalid, and of no account in reading
    assert AvroReader(1, [("", json.dumps(schema))]).read(body, 10) == {"field": value}
