"""Events in the shapes that their vendors document, with invented details."""

import base64
import json

import pytest

from tests.messages.helpers import decode
from worker.config.settings import MessageSettings
from worker.core.records import Skipped, Ticket, Tombstone
from worker.messages.decode import Decoder

TEXT = "Charged twice"
TICKET, GONE, PASSED = Ticket("41", TEXT), Tombstone("41"), Skipped("filtered")
ROW = {"id": 41, "text": TEXT}
MONGO_DOCUMENT = {"_id": {"$numberLong": "41"}, "text": TEXT}
OID = "65f0aa11bb22cc33dd44ee55"


def connect(payload):
    return {"schema": {"type": "struct", "optional": False}, "payload": payload}


def cloud(**attributes):
    required = {"specversion": "1.0", "type": "ticket.created", "source": "/desk", "id": "evt-1"}
    return required | {"subject": "tickets/41"} | attributes


def zendesk(name, **detail):
    event = {"type": f"zen:event-type:{name}", "id": "evt-1", "subject": "zen:ticket:41"}
    return event | {"detail": {"id": "41", "description": TEXT} | detail}


def jira(name, **others):
    return {"webhookEvent": name, "issue": {"key": "41", "fields": {"summary": TEXT}}} | others


def intercom(topic, item):
    return {"type": "notification_event", "id": "notif_1", "topic": topic, "data": {"item": item}}


def said(author, body, **others):
    return {"body": body, "author": {"type": author}} | others


def conversation(opening, *parts):
    listed = {"type": "conversation_part.list", "conversation_parts": list(parts)}
    item = {"type": "conversation", "id": "41", "source": opening, "conversation_parts": listed}
    return intercom("conversation.user.replied", item)


def as_base64(value):
    return base64.b64encode(json.dumps(value).encode()).decode()


GREETING = said("bot", "How can we help?")
INTERCOM_TICKET = {"type": "ticket", "id": "41", "ticket_id": "7"}
INTERCOM_TICKET["ticket_attributes"] = {"_default_title_": TEXT, "_default_description_": None}
EVENTS = [
    (None, connect(ROW), TICKET),
    (None, connect(json.dumps(ROW)), TICKET),
    (None, connect(None), GONE),
    (None, ROW | {"payload": {"id": 1, "text": "No envelope"}}, TICKET),
    (None, ROW | {"specversion": "2", "detail": {"id": 1}}, TICKET),
    (None, cloud(data=ROW), TICKET),
    (None, cloud(data=json.dumps(ROW), datacontenttype="application/json"), TICKET),
    (None, cloud(data_base64=as_base64(ROW)), TICKET),
    (None, cloud(data=TEXT, datacontenttype="text/plain"), TICKET),
    (None, connect(cloud(data=connect(ROW))), TICKET),
    ("zendesk", zendesk("ticket.created"), TICKET),
    ("zendesk", connect({"id": 41, "description": TEXT}), TICKET),
    ("zendesk", cloud(data=zendesk("ticket.created")), TICKET),
    ("zendesk", zendesk("ticket.soft_deleted"), GONE),
    ("zendesk", zendesk("ticket.permanently_deleted"), GONE),
    ("zendesk", zendesk("ticket.status_changed", status="DELETED"), GONE),
    ("zendesk", zendesk("ticket.undeleted", status="DELETED"), TICKET),
    ("zendesk", {"id": 41, "subject": "SCRUBBED", "status": "deleted"}, GONE),
    ("zendesk", zendesk("user.deleted"), PASSED),
    ("freshdesk", {"id": 41, "subject": TEXT, "deleted": False}, TICKET),
    ("freshdesk", {"ticket_id": 41, "ticket_subject": TEXT}, TICKET),
    ("freshdesk", {"id": 41, "subject": TEXT, "deleted": True}, GONE),
    ("jira", jira("jira:issue_updated", comment={"body": "On it"}), TICKET),
    ("jira", jira("jira:issue_deleted"), GONE),
    ("jira", jira("comment_created", comment={"body": "On it"}), PASSED),
    ("jira", jira("comment_deleted", comment={"body": "On it"}), PASSED),
    ("jira", {"webhookEvent": "project_deleted", "project": {"key": "41"}}, PASSED),
    ("intercom", intercom("ticket.created", INTERCOM_TICKET), TICKET),
    ("intercom", intercom("ticket.admin.replied", {"ticket": INTERCOM_TICKET}), PASSED),
    ("intercom", intercom("ticket.contact.replied", {"ticket": INTERCOM_TICKET}), TICKET),
    ("intercom", conversation(GREETING, said("user", TEXT), said("admin", "Sorry!")), TICKET),
    ("intercom", conversation(said("lead", TEXT), said("bot", "One moment")), TICKET),
    ("intercom", conversation(GREETING), PASSED),
    ("intercom", intercom("conversation.deleted", {"type": "conversation", "id": "41"}), GONE),
    ("intercom", intercom("contact.deleted", {"type": "contact", "id": "41"}), PASSED),
    ("intercom", intercom("ping", {"type": "ping", "message": "Hello"}), PASSED),
    ("debezium", cloud(iodebeziumop="c", data=connect({"before": None, "after": ROW})), TICKET),
    ("debezium", cloud(iodebeziumop="d", data={"before": ROW, "after": None}), GONE),
    (
        "debezium",
        {"op": "c", "after": json.dumps(MONGO_DOCUMENT)},
        TICKET,
    ),
    ("debezium", ROW | {"__op": "d"}, GONE),
]


@pytest.mark.parametrize(("preset", "event", "outcome"), EVENTS)
def test_an_event_means_the_same_alone_and_in_a_chunk(preset, event, outcome):
    decoder, value = Decoder(MessageSettings(preset=preset)), json.dumps(event).encode()
    assert decoder.decode(b"41", value) == outcome
    chunk = decoder.decode_all([None, b"41"], [b'{"id":1,"text":"Hi"}', value])
    assert (chunk.details.get(1) or Ticket(chunk.ids[1], chunk.texts[1])) == outcome


def test_the_public_event_cases(shared):
    def outcomes(name, **settings):
        lines = (shared / f"cases/events/{name}.jsonl").read_bytes().splitlines()
        decoded = [decode(line, **settings) for line in lines]
        assert all("charged my card" in d.text for d in decoded if isinstance(d, Ticket))
        return [d.id if isinstance(d, Ticket) else getattr(d, "reason", d) for d in decoded]

    assert outcomes("intercom", preset="intercom") == ["501", "502"]
    assert outcomes("jira", preset="jira") == ["SUP-1", "filtered", Tombstone("SUP-1")]
    assert outcomes("zendesk", preset="zendesk") == [GONE, "42"]
    assert outcomes("cloudevent") == ["T-1042"]
    named = {"preset": "debezium", "id_field": "ticket_no", "text_field": ("body",)}
    assert outcomes("debezium-delete", **named) == ["1042", "missing_id"]


def test_an_envelope_never_stands_in_for_its_ticket():
    assert decode(cloud(data={"text": TEXT})).reason == "missing_id"
    assert decode(cloud(data={"id": 41})).reason == "missing_text"
    assert (
        decode(cloud(data='{"id": 4', datacontenttype="application/json")).reason == "invalid_json"
    )
    assert "--preset zendesk" in decode(zendesk("ticket.created")).detail


def test_named_paths_may_start_inside_an_envelope_or_above_it():
    event = cloud(data={"number": 41, "body": TEXT})
    assert decode(event, id_field="number", text_field=("body",)) == TICKET
    assert decode(event, id_field="data.number", text_field=("data.body",)) == TICKET
    assert decode(event, id_field="id", text_field=("data.body",)).id == "evt-1"
    assert decode(event, id_field="ce_subject", text_field=("body",)).id == "tickets/41"
    assert decode(cloud(data=ROW), only=(("type", "ticket.closed"),)) == PASSED
    assert decode(connect(ROW), id_field="payload.id", text_field=("payload.text",)) == TICKET


def test_a_filter_on_new_tickets_lets_deletions_through():
    only = (("type", "zen:event-type:ticket.created"),)
    assert decode(zendesk("ticket.soft_deleted"), preset="zendesk", only=only) == GONE
    assert decode(zendesk("ticket.tags_changed"), preset="zendesk", only=only) == PASSED


def test_a_comment_is_read_by_whoever_names_it():
    event = jira("comment_created", comment={"body": "On it"})
    assert decode(event, preset="jira", text_field=("comment.body",)) == Ticket("41", "On it")


@pytest.mark.parametrize("filler", [0, "", None, "00000000-0000-0000-0000-000000000000"])
@pytest.mark.parametrize("key", [None, b'{"id":7}', b"7", b"Struct{id=7}"])
def test_debeziums_filler_is_no_id(filler, key):
    delete = {"op": "d", "before": {"id": 7, "ticket_no": filler, "body": ""}}
    refusal = decode(delete, key, preset="debezium", id_field="ticket_no", text_field=("body",))
    assert "REPLICA IDENTITY FULL" in refusal.detail


def test_a_row_whose_id_is_zero_can_be_deleted():
    whole, key_only = {"id": 0, "text": TEXT}, {"id": 0, "text": ""}
    assert decode({"op": "d", "before": whole}, preset="debezium") == Tombstone("0")
    assert decode({"op": "d", "before": key_only}, b'{"id":0}', preset="debezium") == Tombstone("0")


@pytest.mark.parametrize(
    ("preset", "key", "ticket_id"),
    [
        (None, '"T-1042"', "T-1042"),
        (None, '{"id": 1042}', "1042"),
        (None, '{\n  "ID": 1042\n}', "1042"),
        (None, '{"id": 123456789012345678901234}', "123456789012345678901234"),
        (None, '{"schema": {"type": "string"}, "payload": "T-1"}', "T-1"),
        (None, "Struct{tenant=a,id=1042}", "1042"),
        (None, "{3F2504E0-4F89}", "{3F2504E0-4F89}"),
        (None, "007", "007"),
        ("jira", '{"id": "10001", "key": "SUP-1"}', "SUP-1"),
        ("debezium", "Struct{id=1042}", "1042"),
        ("debezium", json.dumps({"id": json.dumps({"$oid": OID})}), OID),
        ("debezium", json.dumps({"id": '"T-9"'}), "T-9"),
        ("debezium", json.dumps(connect({"id": '{"$numberLong": "9"}'})), "9"),
        ("debezium", f'Struct{{id={{"$oid": "{OID}"}}}}', OID),
    ],
)
def test_a_tombstone_has_the_id_of_its_label(preset, key, ticket_id):
    assert decode(None, key.encode(), preset=preset) == Tombstone(ticket_id)
    without_id = {"text": TEXT, "summary": TEXT}
    assert decode(without_id, key.encode(), preset=preset).id == ticket_id


@pytest.mark.parametrize(
    "key",
    [
        b'{"customer": 7}',
        b"Struct{customer=7}",
        b'["a", 7]',
        b"{'id': 7}",
        b'{"id": 7',
        b'{"id": {"a": 1}}',
        (7).to_bytes(8),
    ],
)
def test_a_key_that_is_unclear_names_the_remedy(key):
    refusal = decode(None, key)
    assert (refusal.reason, "--key-id-field" in refusal.detail) == ("missing_id", True)


def test_a_named_field_of_the_key():
    for key in (b'{"customer": 7, "no": 41}', b"Struct{customer=7,no=41}"):
        assert decode(None, key, key_id_field="no") == GONE
    refusal = decode(None, b'{"id": 7}', preset="debezium", id_field="ticket_no")
    assert "tombstones.on.delete" in refusal.detail
