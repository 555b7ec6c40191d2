"""Confluent's client against a small registry of our own, on loopback."""

import base64
import io
import json
import ssl
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import fastavro
import pytest
import trustme

from tests.messages.helpers import record, write_label
from tests.support.http_server import JsonHandler, serving
from tests.support.rig import wait_until
from tests.support.schemas import check_label
from worker.config.settings import MessageSettings
from worker.core.records import Ticket, Tombstone
from worker.errors import RetryError, StalledError, StopError, UsageError
from worker.messages.decode import Decoder
from worker.messages.labels import LabelWriter


def avro_record(name, **fields):
    listed = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "fields": listed}


TICKET = avro_record("Ticket", id="long", text=["null", "string"])
MONEY = {"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2}
SCHEMAS = {
    1: TICKET,
    2: avro_record("Key", id="long"),
    3: avro_record("Envelope", op="string", before=["null", "Ticket"], after=["null", "Ticket"]),
    4: avro_record("Chain", id="long", text="string", next=["null", "Chain"]),
    5: avro_record("Hollow", id="long", nothing={"type": "array", "items": "null"}),
    6: avro_record(
        "Rich",
        id={"type": "string", "logicalType": "uuid"},
        text="string",
        due={"type": "long", "logicalType": "timestamp-millis"},
        amount=MONEY,
    ),
    7: "string",
}
ANSWERS = {f"/schemas/ids/{n}": {"schema": json.dumps(schema)} for n, schema in SCHEMAS.items()}
ANSWERS["/schemas/ids/3"]["references"] = [{"name": "Ticket", "subject": "ticket", "version": 1}]
ANSWERS["/subjects/ticket/versions/1"] = {"id": 1, "subject": "ticket", "version": 1}
ANSWERS["/subjects/ticket/versions/1"] |= ANSWERS["/schemas/ids/1"]
ANSWERS["/schemas/ids/10"] = {"schemaType": "JSON", "schema": "{}"}
ANSWERS["/schemas/ids/11"] = {"schemaType": "PROTOBUF", "schema": 'syntax = "proto3";'}
for number, (rules, kind) in enumerate(
    [("domainRules", "ENCRYPT"), ("encodingRules", "ENCRYPT_PAYLOAD")], start=12
):
    ANSWERS[f"/schemas/ids/{number}"] = ANSWERS["/schemas/ids/10"] | {
        "ruleSet": {rules: [{"type": kind, "tags": ["PII"]}]}
    }


class Handler(JsonHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(*self.server.token)

    def do_GET(self):
        self.server.requests += 1
        answer = ANSWERS.get(self.path.partition("?")[0])
        status, body = (200, answer) if answer else (404, {"error_code": 40403, "message": "no"})
        if self.headers["Authorization"] != self.server.authorization:
            status, body = 401, {"error_code": 401, "message": "Unauthorized"}
        status, body = self.server.fault or (status, body)
        if status:
            self.reply(status, body)


@pytest.fixture
def registry():
    with serving(Handler) as server:
        server.requests, server.fault, server.authorization = 0, None, None
        yield server


def decoder(registry, **settings):
    url = f"http://127.0.0.1:{registry.server_port}"
    return Decoder(MessageSettings(schema_registry_url=url, **settings))


def frame(schema_id):
    return b"\0" + schema_id.to_bytes(4)


def avro(schema_id, value):
    named, body = {}, io.BytesIO()
    if schema_id == 3:
        fastavro.parse_schema(TICKET, named)
    fastavro.schemaless_writer(body, fastavro.parse_schema(SCHEMAS[schema_id], named), value)
    return frame(schema_id) + body.getvalue()


HELLO = avro(1, {"id": 2**62, "text": "Héllo"})


def test_avro_json_schema_and_plain_json_share_a_topic(registry):
    reader, plain = decoder(registry), b'{"id":1,"text":"Hi"}'
    for _ in range(3):
        assert reader.decode(None, HELLO) == Ticket(str(2**62), "Héllo")
        assert reader.decode(None, frame(10) + plain) == Ticket("1", "Hi")
        assert reader.decode(None, plain) == Ticket("1", "Hi")
    assert registry.requests == 2


def test_debezium_in_avro_with_references_and_keys(registry):
    reader, row = decoder(registry, preset="debezium"), {"id": 5, "text": "Hi"}
    assert reader.decode(None, avro(3, {"op": "c", "after": row})) == Ticket("5", "Hi")
    assert reader.decode(None, avro(3, {"op": "d", "before": row})) == Tombstone("5")
    assert reader.decode(avro(2, {"id": 5}), None) == Tombstone("5")
    assert reader.decode(avro(7, "T-5"), None) == Tombstone("T-5")


def test_logical_types(registry):
    due = datetime.fromtimestamp(1.8e9, UTC)
    value = avro(6, {"id": UUID(int=1), "text": "Hi", "due": due, "amount": Decimal("49.99")})
    ticket = decoder(registry, deadline_field="due", copy_field=("due", "amount")).decode(
        None, value
    )
    assert (ticket.id, ticket.deadline_s) == (str(UUID(int=1)), 1.8e9)
    label = write_label(LabelWriter(MessageSettings()), record(), ticket).value
    assert check_label(label)["fields"] == {"due": "2027-01-15T08:00:00+00:00", "amount": 49.99}


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (frame(99) + b"\2", "unknown_schema"),
        (frame(2**32 - 1) + b"\2", "unknown_schema"),
        (frame(11) + b"\0\x08\1", "unsupported_schema"),
        (frame(5) + b"\2" + b"\xfe" * 8 + b"\1", "unsupported_schema"),
        (HELLO[:-2], "invalid_avro"),
        (HELLO + b"\0", "invalid_avro"),
        (frame(1) + b"\2\2" + b"\xfe" * 8 + b"\1", "invalid_avro"),
        (frame(4) + b"\2\2x\2" * 201 + b"\2\2x\0", "too_deep"),
        (frame(4) + b"\2\2x\2" * 200_000, "too_deep"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_what_can_never_be_read_is_a_dead_letter(registry, value, reason):
    reader = decoder(registry)
    assert [reader.decode(None, value).reason for _ in range(3)] == [reason] * 3
    assert registry.requests <= 2  # one for the kind of schema, and one for Protobuf's descriptor


def test_a_recursive_schema_within_the_limit(registry):
    value = frame(4) + b"\2\2x\2" * 50 + b"\2\2x\0"
    assert decoder(registry).decode(None, value) == Ticket("1", "x")


@pytest.mark.parametrize(
    "fault",
    [
        (500, {"error_code": 50001, "message": "store error"}),
        (429, {"error_code": 429, "message": "slow down"}),
        (502, b"<html>Bad gateway</html>"),
        (404, b"default backend"),
        (404, {"error_code": 404, "message": "HTTP 404 Not Found"}),
        (200, b"<html>Maintenance</html>"),
        (200, {}),
        (None, b""),  # hangs up
    ],
    ids=repr,
)
def test_an_outage_is_waited_for(registry, fault):
    reader = decoder(registry)
    registry.fault = fault
    with pytest.raises(RetryError):
        reader.decode(None, HELLO)
    with pytest.raises(RetryError):
        reader.decode(avro(7, "T-5"), None)
    registry.fault = None
    assert reader.decode(None, HELLO).text == "Héllo"
    registry.fault = fault
    assert reader.decode(None, HELLO).text == "Héllo"


def test_credentials(registry):
    registry.authorization = "Basic " + base64.b64encode(b"me:right").decode()
    right = decoder(registry, schema_registry_property=("basic.auth.user.info=me:right",))
    assert right.decode(None, HELLO).text == "Héllo"
    wrong = decoder(registry, schema_registry_property=("basic.auth.user.info=me:hunter2",))
    with pytest.raises(StopError, match="refused access") as stop:
        wrong.decode(None, HELLO)
    assert "hunter2" not in str(stop.value)


@pytest.mark.parametrize(("status", "is_a_fault"), [(500, True), (404, True), (503, False)])
def test_a_wrong_answer_is_told_from_an_outage(registry, status, is_a_fault):
    registry.fault = (status, b"no")
    with pytest.raises(RetryError, match=f"HTTP {status} for schema 1") as wait:
        decoder(registry).decode(None, HELLO)
    assert isinstance(wait.value, StalledError) == is_a_fault


def test_a_worker_stalled_on_one_schema_is_unhealthy_and_loses_nothing(registry, rig, monkeypatch):
    monkeypatch.setattr("worker.runtime.health.STALLED_AFTER_S", 0.2)
    registry.fault = (500, {"error_code": 50001, "message": "store error"})
    rig.send([("1", HELLO)])
    running = rig.start(schema_registry_url=f"http://127.0.0.1:{registry.server_port}")
    assert "HTTP 500 for schema 1" in wait_until(running.worker.health.problem, 30)
    registry.fault = None
    running.wait_for("labels_total")
    assert running.worker.health.problem() is None
    assert not rig.dead_letters()


def test_a_hidden_schemas_advice_names_permissions(registry):
    assert "permission" in decoder(registry).decode(None, frame(99) + b"\2").detail


def test_oauth(registry):
    properties = {
        "credentials.source": "OAUTHBEARER",
        "issuer.endpoint.url": f"http://127.0.0.1:{registry.server_port}/token",
        "client.id": "me",
        "client.secret": "hunter2",
        "scope": "schemas",
        "logical.cluster": "c",
    }
    listed = tuple(f"bearer.auth.{key}={value}" for key, value in properties.items())
    reader = decoder(registry, schema_registry_property=listed)
    for refusal, cause in [
        ((401, {"error": "invalid_client", "error_description": "not hunter2"}), "invalid_client"),
        ((400, {"error": "invalid_scope"}), "invalid_scope"),
        ((401, b"Unauthorized"), "HTTP 401"),
    ]:
        registry.token = refusal
        with pytest.raises(StopError, match=f"OAuth.*{cause}") as stop:
            reader.decode(None, HELLO)
        assert "hunter2" not in str(stop.value)
    registry.token = (503, {"error": "temporarily_unavailable"})
    with pytest.raises(RetryError):
        reader.decode(None, HELLO)
    registry.token = (200, {"access_token": "t", "expires_in": 600})
    registry.authorization = "Bearer t"
    assert reader.decode(None, HELLO).text == "Héllo"


def test_an_untrusted_certificate_stops_the_worker(tmp_path):
    class OverTls(Handler):
        def setup(self):
            self.request = context.wrap_socket(self.request, server_side=True)
            super().setup()

        def finish(self):
            super().finish()
            self.request.close()

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with serving(OverTls) as server:
        server.requests, server.fault, server.authorization = 0, None, None
        url = f"https://127.0.0.1:{server.server_port}"
        with pytest.raises(StopError, match=r"certificate verify failed.*ssl\.ca\.location"):
            Decoder(MessageSettings(schema_registry_url=url)).decode(None, HELLO)
        trusted = (f"ssl.ca.location={tmp_path / 'ca.pem'}",)
        settings = MessageSettings(schema_registry_url=url, schema_registry_property=trusted)
        assert Decoder(settings).decode(None, HELLO).text == "Héllo"


def test_ciphertext_is_never_labelled(registry):
    secret = base64.b64encode(bytes(range(100, 140))).decode()

    def read(schema_id, **ticket):
        return decoder(registry).decode(None, frame(schema_id) + json.dumps(ticket).encode())

    refused = read(12, id=1, subject="Hi", text=secret)
    assert (refused.reason, "text is encrypted" in refused.detail) == ("invalid_text", True)
    assert read(12, id=secret, text="Hi", iban=secret) == Ticket(secret, "Hi")
    assert read(12, id=1, subject="Hi", wording=secret).doubts == ("unread_text",)
    assert read(13, id=1, text="Hi").reason == "unsupported_schema"


@pytest.mark.parametrize(
    ("value", "headers", "name"),
    [
        (b"\3\0" + UUID(int=2**127).bytes + HELLO[5:], None, "AWS Glue"),
        (b"\3\5" + UUID(int=7).bytes + b"x\x9c", None, "AWS Glue"),
        (b"\0" + (1).to_bytes(8) + HELLO[5:], None, "Apicurio"),
        (HELLO[5:], [("apicurio.value.globalId", (1).to_bytes(8))], "Apicurio"),
    ],
)
def test_a_dead_letter_names_another_registrys_format(registry, value, headers, name):
    for reader in (decoder(registry), Decoder(MessageSettings())):
        assert name in reader.decode(None, value, None, headers).detail


def test_wrong_settings_are_refused_at_start(registry):
    with pytest.raises(UsageError, match=r"no\.such"):
        decoder(registry, schema_registry_property=("no.such=1",))
    with pytest.raises(UsageError, match="expected http"):
        Decoder(MessageSettings(schema_registry_url="127.0.0.1"))
    with pytest.raises(UsageError, match="needs --schema-registry-url"):
        MessageSettings(schema_registry_property=("timeout=1",))
