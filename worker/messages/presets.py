"""Where each help desk keeps a ticket's ID and text. Of `a|b`, the first that is present serves."""

from typing import NamedTuple

from worker.messages.paths import FieldPath
from worker.settings.messages import MessageSettings


def _under(prefixes: tuple[str, ...], *names: str) -> str:
    return "|".join(prefix + name for prefix in prefixes for name in names)


class Preset(NamedTuple):
    id_field: str
    text_fields: tuple[str, ...]


# The bare names come last: in a webhook, the top-level `id` is the event's.
_ZENDESK = ("ticket.", "detail.", "")
_FRESHDESK = ("ticket.", "freshdesk_webhook.ticket_", "")
_INTERCOM = ("data.item.", "")
_PLAIN = Preset("id", ("subject", "text"))
PRESETS = {
    "zendesk": Preset(
        _under(_ZENDESK, "id"), (_under(_ZENDESK, "subject"), _under(_ZENDESK, "description"))
    ),
    "freshdesk": Preset(
        _under(_FRESHDESK, "id"),
        (_under(_FRESHDESK, "subject"), _under(_FRESHDESK, "description", "description_text")),
    ),
    "jira": Preset(
        "issue.key|key|issue_key",
        (
            _under(("issue.fields.", "fields.", ""), "summary"),
            _under(("issue.fields.", "fields.", ""), "description"),
        ),
    ),
    "intercom": Preset(
        _under(_INTERCOM, "id"),
        (_under(_INTERCOM, "source.subject"), _under(_INTERCOM, "source.body")),
    ),
    "debezium": _PLAIN,  # within the changed row
}


def id_path(settings: MessageSettings) -> FieldPath:
    return FieldPath(settings.id_field or PRESETS.get(settings.preset or "", _PLAIN).id_field)


def text_paths(settings: MessageSettings) -> list[FieldPath]:
    written = settings.text_field or PRESETS.get(settings.preset or "", _PLAIN).text_fields
    return [FieldPath(path) for path in written]
