"""What a help desk's event means: a ticket as it now stands, a deletion, or neither."""

from typing import Any

from worker.messages.envelopes import Event
from worker.messages.paths import Matches, first_steps
from worker.settings.messages import MessageSettings

_ZENDESK_EVENT = "zen:event-type:"
_ZENDESK_DELETIONS = ("ticket.soft_deleted", "ticket.permanently_deleted")
_INTERCOM_CUSTOMERS = ("user", "lead", "contact")


def read_zendesk(event: Event, _: MessageSettings) -> Event:
    document = event.content
    name = document["type"].removeprefix(_ZENDESK_EVENT) if is_zendesk_event(document) else None
    if name and not name.startswith("ticket."):
        return event.of_kind("other")  # its `detail.id` is a user's, or an article's
    ticket = _object(document, "ticket") or _object(document, "detail") or document
    # Exports and later events still hold a deleted ticket, with that status.
    is_deleted = ticket.get("status") in ("deleted", "DELETED") and name != "ticket.undeleted"
    return event.of_kind("delete") if is_deleted or name in _ZENDESK_DELETIONS else event


def is_zendesk_event(document: dict[str, Any]) -> bool:
    return "detail" in document and str(document.get("type")).startswith(_ZENDESK_EVENT)


def read_freshdesk(event: Event, _: MessageSettings) -> Event:
    document = event.content
    ticket = _object(document, "ticket") or _object(document, "freshdesk_webhook") or document
    is_deleted = ticket.get("deleted") is True
    is_deleted |= str(ticket.get("triggered_event")).startswith("{ticket_action:delete")
    return event.of_kind("delete") if is_deleted else event


def read_jira(event: Event, settings: MessageSettings) -> Event:
    name = event.content.get("webhookEvent")
    if name in (None, "jira:issue_created", "jira:issue_updated"):
        return event
    if name == "jira:issue_deleted":
        return event.of_kind("delete")
    # A comment's event has the summary and no description. A label from that alone
    # would replace a better one, so it is read only by someone who names the comment's text.
    is_asked_for = (first_steps(settings.text_field) - {"issue"}) & event.content.keys()
    return event if is_asked_for else event.of_kind("other")


def read_intercom(event: Event, settings: MessageSettings) -> Event:
    document = event.content
    item, topic = document, None
    if isinstance(notified := _object(document, "data").get("item"), dict):
        item, topic = notified, document.get("topic")
        if item.get("type") == "ticket_ticket_part" or "id" not in item:  # a reply or a note
            item = _object(item, "ticket") or item
        if not _is_about_a_ticket(item, topic):
            return event.of_kind("other")
    if topic in ("conversation.deleted", "ticket.deleted") or item.get("deleted") is True:
        return Event("delete", {"id": item.get("id", item.get("conversation_id"))}, event.fields)
    if settings.text_field:
        return event.about(item)
    attributes = _object(item, "ticket_attributes")
    if attributes.get("_default_title_") or attributes.get("_default_description_"):
        return event.about(item | {"source": None})
    return _in_the_customers_words(event, item)


def _is_about_a_ticket(item: dict[str, Any], topic: Any) -> bool:
    if "type" in item:
        return item["type"] in ("conversation", "ticket")
    is_of_another_object = isinstance(topic, str) and not topic.startswith(
        ("conversation", "ticket")
    )
    return not is_of_another_object and "conversation" not in item


def _in_the_customers_words(event: Event, item: dict[str, Any]) -> Event:
    """The opening message if a customer wrote it, then the customer's replies."""
    opening = _object(item, "source") or _object(item, "conversation_message")  # before API 2.0
    replies = [
        part["body"]
        for name in ("conversation_parts", "ticket_parts")
        for part in _parts(item, name)
        if _author(part) in _INTERCOM_CUSTOMERS and part.get("body") and not part.get("redacted")
    ]
    if opening and not _is_opened_by_a_customer(opening):
        if not replies:
            return event.of_kind("other")
        opening = {}
    if opening.get("redacted"):
        opening = {}
    bodies = Matches(filter(None, [opening.get("body"), *replies]))
    return event.about(item | {"source": opening | {"body": bodies or None}})


def _is_opened_by_a_customer(opening: dict[str, Any]) -> bool:
    if author := _author(opening):
        return author in _INTERCOM_CUSTOMERS
    return opening.get("delivered_as") in (None, "customer_initiated")


def _author(message: dict[str, Any]) -> Any:
    return _object(message, "author").get("type")


def _parts(item: dict[str, Any], name: str) -> list[dict[str, Any]]:
    parts = _object(item, name).get(name, item.get(name))
    return [part for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []


def _object(document: dict[str, Any], name: str) -> dict[str, Any]:
    found = document.get(name)
    return found if isinstance(found, dict) else {}
