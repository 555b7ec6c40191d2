"""A correction's bytes or fields, as a ticket's right answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from worker.delivery.records import Record, Rejection, Tombstone
from worker.messages.envelopes import Envelopes
from worker.messages.jsonvalue import kind_of
from worker.messages.keys import KeyReader, UnclearKey
from worker.messages.paths import FieldPath
from worker.messages.refusal import RefusalError
from worker.messages.scalars import MAX_LABEL_CHARS, to_id, to_labels
from worker.messages.values import ValueReader
from worker.settings.messages import MessageSettings

NO_ANSWER = "missing_label"
_ID = FieldPath("id")


@dataclass(frozen=True, slots=True)
class Correction:
    """An answer is a tuple, since a multi-label head may have several classes, or none."""

    id: str
    label: tuple[str, ...] | None  # the first head's; None if it corrects only other heads
    heads: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    text: str | None = None  # its ticket's, cleaned, if a file or the tickets' topic gave it
    timestamp_ms: int | None = None  # None in a file


class CorrectionDecoder:
    """The settings that find a ticket's fields do not apply: a correction has one form."""

    def __init__(self, settings: MessageSettings) -> None:
        plain = replace(settings, preset=None, id_field=None, text_field=(), key_id_field=None)
        self._values = ValueReader(plain)
        self._keys = KeyReader(plain, _ID, self._values)
        self._envelopes = Envelopes(plain, self._values)

    def decode(self, record: Record) -> Correction | Tombstone | Rejection:
        try:
            document = self.document(record)
            ticket_id = self.id_of(None if document is None else document.get("id"), record)
            if document is None:
                return Tombstone(ticket_id)
            return Correction(ticket_id, *answers_in(document), timestamp_ms=record.timestamp_ms)
        except RefusalError as refusal:
            return Rejection(refusal.reason, refusal.detail)

    def document(self, record: Record) -> dict[str, Any] | None:
        """None for a withdrawal. Raises RefusalError."""
        if record.value is None:
            return None
        found = self._values.read(record.value, True, record.headers, record.topic)
        if type(found) is not dict:
            detail = f"The value is {kind_of(found)}; send one JSON object for each correction."
            raise RefusalError("not_an_object", detail)
        event = self._envelopes.open(found)
        return event.content if event else None

    def id_of(self, found: Any, record: Record) -> str:
        """`found`, or else the one in the key. Raises RefusalError."""
        if found is not None:
            return to_id(found, _ID)
        in_key = self._keys.read(record.key, record.headers, record.topic)
        if in_key is None or type(in_key) is UnclearKey:
            raise RefusalError("missing_id", "There is no ID in id or the key; send the ticket's.")
        return to_id(in_key, "the key")


def answers_in(
    document: Mapping[str, Any],
) -> tuple[tuple[str, ...] | None, dict[str, tuple[str, ...]]]:
    """The first head's answer and the others'. Raises RefusalError if there is none."""
    given = {} if document.get("heads") is None else document["heads"]
    if not isinstance(given, dict):
        detail = f'The heads are {kind_of(given)}; send an object such as {{"priority": "high"}}.'
        raise RefusalError("invalid_label", detail)
    heads = {}
    for name, found in given.items():
        answer = _answer(found if isinstance(found, dict) else {"label": found}, "a head")
        if answer is not None:
            heads[name] = answer
    label = _answer(document, "label")
    if label is None and not heads:
        raise RefusalError(NO_ANSWER, "There is no answer in label or heads; send the right one.")
    return label, heads


def _answer(holder: Mapping[str, Any], place: str) -> tuple[str, ...] | None:
    """As a label has it too, so that an edited copy of one is a correction."""
    found, several = holder.get("label"), holder.get("labels")
    if several is not None and (found is None or (isinstance(several, list) and found in several)):
        found = several
    if found is None or (isinstance(found, str) and not found.strip()):
        return None
    if (answer := to_labels(found)) is None:
        detail = f"The answer in {place} is not a name of 1 to {MAX_LABEL_CHARS} characters."
        raise RefusalError("invalid_label", detail)
    return answer
