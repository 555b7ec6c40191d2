import datetime
import json
import uuid

import pytest

from tests.messages.helpers import decode
from worker.core.records import Skipped, Ticket, Tombstone
from worker.messages.names import FieldPath

TICKET = Ticket("41", "Late\nWhere is it?")
HTML = "<div dir='ltr'>Where is <b>it</b>?</div>"
ZENDESK = {"id": 41, "subject": "Late", "description": "Where is it?"}
FRESHDESK = {"id": 41, "subject": "Late", "description": HTML}
JIRA = {"id": "10002", "key": "41", "fields": {"summary": "Late", "description": "Where is it?"}}
INTERCOM = {"id": "41", "source": {"id": "9", "subject": "<p>Late</p>", "body": HTML}}
ROW = {"id": 41, "subject": "Late", "text": "Where is it?", "status": "open"}
SOURCE = {"table": "tickets"}


def node(kind, *content, **others):
    return {"type": kind, **({"content": list(content)} if content else {}), **others}


@pytest.mark.parametrize(
    ("preset", "value"),
    [
        ("zendesk", ZENDESK),
        ("zendesk", {"ticket": ZENDESK}),
        ("zendesk", {"id": "event-1", "subject": "zen:ticket:41", "detail": ZENDESK}),
        ("freshdesk", FRESHDESK),
        ("freshdesk", {"ticket": FRESHDESK}),
        ("freshdesk", {"freshdesk_webhook": {f"ticket_{k}": v for k, v in FRESHDESK.items()}}),
        ("jira", JIRA),
        ("jira", {"id": 2, "webhookEvent": "jira:issue_created", "issue": JIRA}),
        ("intercom", INTERCOM),
        ("intercom", {"type": "notification_event", "id": "notif_1", "data": {"item": INTERCOM}}),
        ("debezium", {"op": "c", "before": None, "after": ROW, "source": SOURCE}),
        ("debezium", {"schema": {}, "payload": {"op": "u", "before": {"id": 1}, "after": ROW}}),
        ("debezium", {"payload": {"op": "r", "after": json.dumps(ROW)}}),
        ("debezium", ROW | {"__deleted": "false"}),
    ],
)
def test_each_envelope_gives_the_same_ticket(preset, value):
    assert decode(value, preset=preset) == TICKET


def test_an_events_own_id_and_subject_never_stand_in_for_the_tickets():
    event = {"id": "event-1", "subject": "zen:ticket:41", "detail": ZENDESK | {"subject": None}}
    assert decode(event, preset="zendesk") == Ticket("41", "Where is it?")
    assert decode(event | {"detail": {"description": "x"}}, preset="zendesk").reason == "missing_id"


def test_named_fields_override_the_preset():
    value = {"id": "outer", "ticket": ZENDESK}
    assert decode(value, preset="zendesk", id_field="id") == Ticket("outer", TICKET.text)
    assert decode(value, preset="zendesk", text_field=("ticket.subject",)) == Ticket("41", "Late")


def test_an_atlassian_document():
    document = node(
        "doc",
        node(
            "paragraph",
            node("mention", attrs={"id": "5b10", "text": "@support"}),
            node("text", text=" the ex"),
            node("text", text="port", marks=[{"type": "strong"}]),
            node("hardBreak"),
            node("text", text="fails "),
            node("emoji", attrs={"shortName": ":cry:"}),
        ),
        node("bulletList", node("listItem", node("paragraph", node("text", text="twice")))),
        node("mediaSingle", node("media", attrs={"id": "6e7c", "type": "file"})),
        node("blockquote", node("paragraph", node("text", text="Earlier"))),
    )
    value = {"issue": {"key": "S-1", "fields": {"description": document}}}
    newest = "@support the export\nfails :cry:\ntwice"
    assert decode(value, preset="jira").text == newest + "\nEarlier"
    assert decode(value, preset="jira", drop_quotes=True).text == newest


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (None, {"op": "d", "before": {"id": 41}, "after": None}),
        (b'{"id":41}', {"schema": {}, "payload": {"op": "d", "before": None, "after": None}}),
        (b'{"schema":{},"payload":{"id":41}}', None),
        (None, ROW | {"__deleted": "true"}),
    ],
)
def test_a_debezium_delete_is_a_tombstone(key, value):
    assert decode(value, key, preset="debezium") == Tombstone("41")
    assert decode(value, key, preset="debezium", tombstones="skip") == Skipped("tombstone")


def test_only_filters_a_delete_by_its_envelope_and_not_by_its_missing_columns():
    only = (("source.table", "tickets"), ("status", "open"))
    delete = {"op": "d", "before": {"id": 41}, "source": SOURCE}
    assert (
        decode({"op": "c", "after": ROW, "source": SOURCE}, preset="debezium", only=only) == TICKET
    )
    assert decode(delete, preset="debezium", only=only) == Tombstone("41")
    of_users = delete | {"source": {"table": "users"}}
    assert decode(of_users, preset="debezium", only=only) == Skipped("filtered")


def test_debezium_events_that_hold_no_text():
    assert decode({"op": "t", "source": SOURCE}, preset="debezium") == Skipped("filtered")
    untouched = {"op": "u", "after": ROW | {"text": "__debezium_unavailable_value"}}
    assert "REPLICA IDENTITY FULL" in decode(untouched, preset="debezium").detail


def test_a_column_named_source_does_not_hide_the_table():
    event = {"op": "c", "after": ROW | {"source": "email"}, "source": SOURCE}
    only = (("source.table", "tickets"), ("source", "email"))
    assert decode(event, preset="debezium", only=only) == TICKET
    delete = {"op": "d", "before": {"id": 41}, "source": SOURCE}
    assert decode(delete, preset="debezium", only=only) == Tombstone("41")


def test_the_null_after_another_tables_delete_erases_no_label():
    only = (("source.table", "tickets"),)
    assert decode(None, b'{"id":41}', preset="debezium", only=only) == Skipped("filtered")
    by_column = (("status", "open"),)
    assert decode(None, b'{"id":41}', preset="debezium", only=by_column) == Tombstone("41")


def test_only_matches_avros_logical_types():
    row = {"brand": uuid.UUID(int=1), "day": datetime.date(2026, 3, 2)}
    assert FieldPath("brand").has_any(row, {"00000000-0000-0000-0000-000000000001"})
    assert FieldPath("day").has_any(row, {"2026-03-02"})
