"""Where each help desk, and Debezium, keeps a ticket, and what its events mean.

The worker keeps no state, so an event is skipped only where it shows that it holds no new request.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from worker.config.settings import MessageSettings
from worker.messages import jsonvalue, names
from worker.messages.envelopes import Event
from worker.messages.jsonvalue import Document, without_bson_type
from worker.messages.names import EnvelopePath, FieldPath, Matches, first_steps
from worker.text.atlassian import atlassian_to_text, wiki_to_text
from worker.text.automatic import says_nothing_new

# Stands for a long Postgres column that an update did not touch.
UNAVAILABLE = "__debezium_unavailable_value"
# What a delete holds for a NOT NULL column outside the replica identity. AA== is a decimal zero.
FILLERS = (0, "", "AA==", "00000000-0000-0000-0000-000000000000", UNAVAILABLE)
_NOT_ABOUT_A_ROW = ("t", "m")  # a truncated table, and a logical-decoding message
_CLOUD_EVENTS_PREFIX = "iodebezium"


def _read_change(event: Event, max_depth: int) -> Event:
    """Its content is the row's columns, over the fields of the envelope."""
    envelope = _with_attributes(event)
    operation = envelope.get("op")
    if operation in _NOT_ABOUT_A_ROW:
        return event.of_kind("other")
    # These two mark a delete in a row that ExtractNewRecordState has unwrapped.
    is_marked = envelope.get("__deleted") in ("true", True) or envelope.get("__op") == "d"
    is_deleted = operation == "d" or is_marked
    row = envelope.get("before" if is_deleted else "after")
    if isinstance(row, str):  # the MongoDB connector's
        row = jsonvalue.parse(row.encode(errors="replace"), max_depth)
    content = envelope | row if isinstance(row, dict) else envelope
    fields = event.fields | content
    if isinstance(source := envelope.get("source"), dict) and fields["source"] is not source:
        fields = {f"source.{name}": value for name, value in source.items()} | fields
    return Event("delete" if is_deleted else "write", content, fields)


def is_envelope_path(written: str) -> bool:
    """Whether a delete has this field. Of the row, it may hold no more than the primary key."""
    path = written.removeprefix("payload.")
    return path == "op" or path.startswith(("source.", _CLOUD_EVENTS_PREFIX))


def _with_attributes(event: Event) -> Document:
    """The CloudEvents converter moves `op` and `source` out of the data, into attributes."""
    if _CLOUD_EVENTS_PREFIX + "op" not in event.fields:
        return event.content
    source = {
        name.removeprefix(_CLOUD_EVENTS_PREFIX): value
        for name, value in event.fields.items()
        if name.startswith(_CLOUD_EVENTS_PREFIX)
    }
    return {"op": source.pop("op"), "source": source} | event.content


def primary_key(row: Document, in_key: Any) -> Any:
    """Of a row's `id` and `_id`, the one that its deletion will name."""
    for found in (row["_id"], row["id"]):
        if str(without_bson_type(found)) == str(without_bson_type(in_key)):
            return found
    is_relational = isinstance(row.get("after") or row.get("before"), dict)
    return row["id" if is_relational else "_id"]


_ZENDESK_EVENT = "zen:event-type:"
_ZENDESK_DELETIONS = ("ticket.soft_deleted", "ticket.permanently_deleted")
_ZENDESK_CHANGE = re.compile(r"_changed$|\.(?:csat_|attachment_|merged|marked_as|comment_made)")
_FRESHDESK_CHANGE = re.compile(r"\{(?:\w+:\{from:|note_type:private|time_sheet|customer_feedback)")
_INTERCOM_CUSTOMERS = ("user", "lead", "contact")
_INTERCOM_CHANGE = re.compile(
    r"\.(?:admin|operator|team|note|state|tag|priority|rating|company|read|closed|resolved"
    r"|attached|detached)\b"
)
_TEXT_FIELDS = ("subject", "summary", "description")
_VAGUE_STEPS = ("id", "name", "key", "value")
# Columns that hold no request, whatever a model was trained on.
_STATE_COLUMN = re.compile(r"status|state|priority|assign|owner|group|queue|tag|_(?:at|by|id)$")
_TOKEN = re.compile(r"[!-~]*")


def _read_zendesk(event: Event, settings: MessageSettings) -> Event:
    document = event.content
    name = document["type"].removeprefix(_ZENDESK_EVENT) if is_zendesk_event(document) else ""
    ticket = _object(document, "ticket") or _object(document, "detail") or document
    change = _object(document, "event")
    if name == "messaging_ticket.message_added":
        message = _object(change, "message").get("body")
        if _object(change, "actor").get("type", "end_user") != "end_user" or _is_idle(message):
            return event.of_kind("other")
        return event.about(document | {"detail": ticket | {"description": message}})
    if name and not name.startswith("ticket."):
        return event.of_kind("other")  # its `detail.id` is a user's, or an article's
    # Exports and later events still hold a deleted ticket, with that status.
    is_deleted = ticket.get("status") in ("deleted", "DELETED") and name != "ticket.undeleted"
    if is_deleted or name in _ZENDESK_DELETIONS:
        return event.of_kind("delete")
    if _ZENDESK_CHANGE.search(name) and change.get("previous") not in ("deleted", "DELETED"):
        return _if_it_matters(event, settings, document["type"], change.get("current"))
    opening, comment = ticket.get("description"), _object(change, "comment")
    reply = comment.get("body", opening)
    if name == "ticket.comment_added" and str(reply).split() != str(opening).split():
        is_staff = _object(comment, "author").get("is_staff") or comment.get("is_public") is False
        if is_staff or _is_idle(reply):
            return event.of_kind("other")
        return event.about(document | {"detail": ticket | {"description": _all(opening, reply)}})
    # A messaging ticket opens with this in place of a request, which its messages bring.
    is_blank = str(opening).startswith("Conversation with ") and opening == ticket.get("subject")
    return event.of_kind("other") if name and is_blank and not settings.text_field else event


def is_zendesk_event(document: Document) -> bool:
    return "detail" in document and str(document.get("type")).startswith(_ZENDESK_EVENT)


def _read_freshdesk(event: Event, settings: MessageSettings) -> Event:
    document = event.content
    ticket = _object(document, "ticket") or _object(document, "freshdesk_webhook") or document
    trigger = str(ticket.get("triggered_event") or document.get("triggered_event"))
    if ticket.get("deleted") is True or trigger.startswith("{ticket_action:delete"):
        return event.of_kind("delete")
    return _if_it_matters(event, settings, trigger) if _FRESHDESK_CHANGE.match(trigger) else event


def _read_jira(event: Event, settings: MessageSettings) -> Event:
    name = event.content.get("webhookEvent")
    if name == "jira:issue_deleted":
        return event.of_kind("delete")
    document = _without_wiki_markup(event.content)
    fields = _without_wiki_markup(event.fields) if settings.text_field else event.fields
    event = Event(event.kind, document, fields)
    if name in (None, "jira:issue_created"):
        return event
    issue, comment = _object(document, "issue"), _object(document, "comment")
    ticket, reply = _object(issue, "fields"), comment.get("body")
    by_customer = _is_by_a_jira_customer(comment, ticket)
    if by_customer and issue and name != "comment_deleted" and not _is_idle(reply):
        ticket = ticket | {"description": _all(ticket.get("description"), reply)}
        return event.about(document | {"issue": issue | {"fields": ticket}})
    if name != "jira:issue_updated":
        # It has the issue's summary and no description. A label from that alone would replace a
        # better one, so it is read only by someone who names the event's own text.
        is_asked_for = (first_steps(settings.text_field) - {"issue"}) & document.keys()
        return event if is_asked_for and by_customer is None else event.of_kind("other")
    items = _objects(_object(document, "changelog").get("items"))
    is_moved = any(item.get("field") == "Key" for item in items)  # which gives it a new ID
    if is_moved or (by_customer is None and (comment or not items)):
        return event
    changes = (item.get(key) for item in items for key in ("field", "fieldtype", "toString"))
    return _if_it_matters(event, settings, name, *changes)


def _is_by_a_jira_customer(comment: Document, ticket: Document) -> bool | None:
    """None if the event does not say."""
    author, reporter = _object(comment, "author"), _object(ticket, "reporter")
    if comment.get("jsdPublic") is False:
        return False
    if author.get("accountType") == "customer":
        return True
    for key in ("accountId", "key", "name"):
        if key in author and key in reporter:
            return bool(author[key] == reporter[key])
    return False if author.get("accountType") == "app" else None


def _without_wiki_markup(node: Document) -> Document:
    plain = node.copy()
    for name in node.keys() & {"issue", "fields", "comment", "description", "Description", "body"}:
        if type(found := node[name]) is dict:
            plain[name] = _without_wiki_markup(found)
        elif type(found) is str:
            plain[name] = wiki_to_text(found)
    return plain


def _read_debezium(event: Event, settings: MessageSettings) -> Event:
    event = _read_change(event, settings.max_depth)
    if event.kind != "write" or event.content.get("op") != "u":
        return event
    before, after = event.content.get("before"), event.content.get("after")
    if isinstance(before, str) and isinstance(after, str):  # MongoDB's, with pre-images
        before, after = (jsonvalue.parse_text(row, settings.max_depth) for row in (before, after))
    if not (isinstance(before, dict) and isinstance(after, dict)):
        return event
    changed = {name: after.get(name) for name in before | after}
    changed = {name: now for name, now in changed.items() if now != before.get(name)}
    named = (*settings.text_field, settings.id_field or "id|_id")
    read = {step.lower() for path in named for step in re.split(r"[.|\[]", path)}
    if not read.isdisjoint(map(str.lower, changed)):
        return event
    if not settings.text_field and any(map(_may_be_text, changed, changed.values())):
        return event
    return _if_it_matters(event, settings, changed)


def _may_be_text(column: str, value: Any) -> bool:
    if names.SUBJECTS.rank(column) is not None or names.BODIES.rank(column) is not None:
        return True
    is_text = isinstance(value, dict) or (isinstance(value, str) and not _TOKEN.fullmatch(value))
    return is_text and not _STATE_COLUMN.search(column.lower())


def _if_it_matters(event: Event, settings: MessageSettings, *change: Any) -> Event:
    """Skips a change, unless it may have touched the text or brought the ticket within --only."""
    written = " ".join(map(str, change)).lower()
    clues = [*_TEXT_FIELDS, *(value.lower() for _, value in settings.only)]
    for path in (*settings.text_field, *(path for path, _ in settings.only)):
        steps = [step for step in re.findall("[a-z]+", path.lower()) if step not in _VAGUE_STEPS]
        # Its stem, as the change to `assignee_id` is an `assignment`, and to `tags` a `tag`.
        clues += [step.removesuffix("s")[:6] for step in steps[-1:]]
    matters = re.search(f"(?<![a-z0-9])(?:{'|'.join(map(re.escape, clues))})", written)
    return event if matters else event.of_kind("other")


def _is_idle(reply: Any) -> bool:
    if isinstance(reply, dict):
        reply = atlassian_to_text(reply)
    return reply is None or (isinstance(reply, str) and says_nothing_new(reply))


def _all(*messages: Any) -> Matches | None:
    return Matches(filter(None, messages)) or None


def _read_intercom(event: Event, settings: MessageSettings) -> Event:
    document = event.content
    item, topic, latest = document, None, {}
    if isinstance(notified := _object(document, "data").get("item"), dict):
        item, topic = notified, document.get("topic")
        if item.get("type") == "ticket_ticket_part" or "id" not in item:  # a reply or a note
            item, latest = _object(item, "ticket") or item, _object(item, "ticket_part")
        if not _is_about_a_ticket(item, topic):
            return event.of_kind("other")
    if topic in ("conversation.deleted", "ticket.deleted") or item.get("deleted") is True:
        return Event("delete", {"id": item.get("id", item.get("conversation_id"))}, event.fields)
    parts = [*_parts(item, "conversation_parts"), *_parts(item, "ticket_parts")]
    replies = [
        part.get("body")
        for part in (parts if latest in parts else [*parts, latest])
        if _author(part) in _INTERCOM_CUSTOMERS and not part.get("redacted")
    ]
    is_reply = str(topic).endswith((".user.replied", ".contact.replied"))
    if _INTERCOM_CHANGE.search(str(topic)):
        event = _if_it_matters(event, settings, topic)
    elif is_reply and replies and all(map(_is_idle, replies)):
        return event.of_kind("other")
    if settings.text_field:
        return event.about(item)
    attributes = _object(item, "ticket_attributes")
    title, description = attributes.get("_default_title_"), attributes.get("_default_description_")
    if title or description:
        attributes = attributes | {"_default_description_": _all(description, *replies * is_reply)}
        return event.about(item | {"source": None, "ticket_attributes": attributes})
    return _in_the_customers_words(event, item, _all(*replies) or [])


def _is_about_a_ticket(item: Document, topic: Any) -> bool:
    if "type" in item:
        return item["type"] in ("conversation", "ticket")
    is_ours = not isinstance(topic, str) or topic.startswith(("conversation", "ticket"))
    return is_ours and "conversation" not in item


def _in_the_customers_words(event: Event, item: Document, replies: list[Any]) -> Event:
    """The opening message if a customer wrote it, then the customer's replies."""
    opening = _object(item, "source") or _object(item, "conversation_message")  # before API 2.0
    is_theirs = _author(opening) in _INTERCOM_CUSTOMERS
    if not _author(opening):
        is_theirs = opening.get("delivered_as") in (None, "customer_initiated")
    if not (is_theirs or replies):
        return event.of_kind("other")
    if not is_theirs or opening.get("redacted"):
        opening = {}
    bodies = _all(opening.get("body"), *replies)
    return event.about(item | {"source": opening | {"body": bodies}})


def _author(message: Document) -> Any:
    return _object(message, "author").get("type")


def _parts(item: Document, name: str) -> list[Document]:
    return _objects(_object(item, name).get(name, item.get(name)))


def _objects(found: Any) -> list[Document]:
    return [item for item in found if isinstance(item, dict)] if isinstance(found, list) else []


def _object(document: Document, name: str) -> Document:
    found = document.get(name)
    return found if isinstance(found, dict) else {}


class Preset(NamedTuple):
    id: str
    subject: str
    body: str
    read_event: Callable[[Event, MessageSettings], Event] | None = None


def _under(prefixes: tuple[str, ...], *names: str) -> str:
    return "|".join(prefix + name for prefix in prefixes for name in names)


# The envelopes of each system's API and webhooks, and last none: a bare object or a table's row.
_ZENDESK = ("ticket.", "detail.", "")
_FRESHDESK = ("ticket.", "freshdesk_webhook.ticket_", "freshdesk_webhook.", "", "ticket_")
_JIRA = ("issue.fields.", "fields.", "")
_PLAIN = Preset("id", "subject", "text")
PRESETS = {
    "zendesk": Preset(
        _under(_ZENDESK, "id") + "|ticket_id",
        _under(_ZENDESK, "subject"),
        _under(_ZENDESK, "description"),
        _read_zendesk,
    ),
    "freshdesk": Preset(
        _under(_FRESHDESK, "id"),
        _under(_FRESHDESK, "subject"),
        _under(_FRESHDESK, "description", "description_text"),
        _read_freshdesk,
    ),
    "jira": Preset(
        "issue.key|key|issue_key",
        _under(_JIRA, "summary"),
        _under(_JIRA, "description"),
        _read_jira,
    ),
    "intercom": Preset(
        "id",  # within the notification's item
        "source.subject|ticket_attributes._default_title_",
        "source.body|ticket_attributes._default_description_",
        _read_intercom,
    ),
    "debezium": Preset("id|_id", "subject", "text", _read_debezium),  # within the row
}


def id_path(settings: MessageSettings) -> FieldPath:
    if settings.id_field:
        return FieldPath(settings.id_field)
    return EnvelopePath(PRESETS.get(settings.preset or "", _PLAIN).id)


def ticket_path(settings: MessageSettings, written: str) -> FieldPath:
    """A field of the event, or else of the ticket within a preset's envelopes."""
    last_text = PRESETS.get(settings.preset or "", _PLAIN).body
    envelopes = (choice[: choice.rfind(".") + 1] for choice in last_text.split("|"))
    return FieldPath(_under(tuple(dict.fromkeys(["", *envelopes])), *written.split("|")))


def text_paths(settings: MessageSettings) -> list[FieldPath]:
    if settings.text_field:
        return [FieldPath(path) for path in settings.text_field]
    preset = PRESETS.get(settings.preset or "", _PLAIN)
    return [EnvelopePath(preset.subject), EnvelopePath(preset.body)]
