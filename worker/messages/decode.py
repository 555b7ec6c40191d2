"""A record's key and value, as a ticket, a deletion, or the reason that it is neither."""

import contextlib
from collections.abc import Sequence
from itertools import repeat
from operator import contains
from typing import Any

from worker.delivery.records import (
    Decoded,
    DecodedChunk,
    Headers,
    Rejection,
    Skipped,
    Ticket,
    Tombstone,
)
from worker.messages import debezium, helpdesks, presets
from worker.messages.envelopes import Envelopes, Event
from worker.messages.jsonvalue import kind_of
from worker.messages.keys import KeyReader, UnclearKey
from worker.messages.paths import FieldPath, fields_found
from worker.messages.refusal import RefusalError
from worker.messages.scalars import UnsetNumber, to_deadline_s, to_id
from worker.messages.text import TextReader
from worker.messages.values import ValueReader
from worker.settings.cleaning import Cleaning
from worker.settings.lanes import Lane
from worker.settings.messages import MessageSettings

_USUAL_RULES = Cleaning()
_ALWAYS_SHORT_ENOUGH = 64  # characters in an ID, of up to four bytes each
_EVENT_MARKS = ("payload", "specversion", "detail")  # of Kafka Connect, CloudEvents and Zendesk
_NO_TICKET = Event("other", {}, {})

Document = dict[str, Any]
Condition = tuple[FieldPath, frozenset[str]]
_Origin = tuple[bytes | None, Headers | None, str | None]  # a record's key, headers and topic


class Decoder:
    """Thread-safe."""

    def __init__(
        self,
        settings: MessageSettings,
        cleaning: Cleaning = _USUAL_RULES,
        lanes: Sequence[Lane] = (),
    ) -> None:
        self._settings = settings
        self._values = ValueReader(settings)
        self._is_debezium = settings.preset == "debezium"
        self._id = presets.id_path(settings)
        self._names_id, self._names_text = bool(settings.id_field), bool(settings.text_field)
        self._keys = KeyReader(settings, self._id, self._values)
        self._envelopes = Envelopes(settings, self._values)
        self._read_event = presets.PRESETS[settings.preset].read_event if settings.preset else None
        self._text = TextReader(presets.text_paths(settings), cleaning)
        self._copied = [FieldPath(path) for path in settings.copy_field]
        self._only = _conditions(settings.only)
        self._filters_events = self._is_debezium and any(
            debezium.is_envelope_path(path.written) for path, _ in self._only
        )
        self._lanes = [(lane.name, *_conditions([lane.match])[0]) for lane in lanes if lane.match]
        self._deadline = FieldPath(settings.deadline_field) if settings.deadline_field else None
        self._takes_all = not (self._read_event or self._only)
        self._reads_numbers = bool(self._copied or self._only or self._lanes)
        self._reads_only_text = not (self._reads_numbers or self._deadline or self._is_debezium)

    def decode(
        self,
        key: bytes | None,
        value: bytes | None,
        fallback_id: str | None = None,
        headers: Headers | None = None,
        topic: str | None = None,
    ) -> Decoded:
        """Raises RetryError while the schema registry is away, and StopError if it refuses us.

        The headers and the topic say which schema of the registry's a record has.
        """
        origin = (key, headers, topic)
        try:
            if value is None:
                return self._null(origin)
            return self._decode(origin, value, fallback_id, self._reads_numbers)
        except RefusalError as refusal:
            return Rejection(refusal.reason, refusal.detail)

    def decode_all(
        self,
        keys: Sequence[bytes | None],
        values: Sequence[bytes | None],
        headers: Sequence[Headers | None] = (),
        topic: str | None = None,
    ) -> DecodedChunk:
        """As `decode` on each, with a short way for the tickets that need nothing special."""
        chunk = DecodedChunk([None] * len(values), [None] * len(values), {})
        if self._reads_only_text:
            for_ids, for_texts = self._plain_tickets(self._values.plain_objects(values, headers))
            chunk.ids = _plain_ids(self._id.find_all(for_ids))
            chunk.texts[:] = self._text.read_all(for_texts)
        if not (all(chunk.ids) and all(chunk.texts)):
            for place, (ticket_id, text) in enumerate(zip(chunk.ids, chunk.texts, strict=True)):
                if not (ticket_id and text):
                    found = headers[place] if headers else None
                    chunk.put(place, self.decode(keys[place], values[place], None, found, topic))
        return chunk

    def _plain_tickets(self, documents: list[Document]) -> tuple[list[Document], list[Document]]:
        """Where each one's ID and text are. Empty for an event that needs a closer look."""
        has_marks = (any(map(contains, documents, repeat(mark))) for mark in _EVENT_MARKS)
        if not self._read_event and not any(has_marks):
            return documents, documents
        contents: list[Document] = []
        fields: list[Document] = []
        for document in documents:
            try:
                event = self._event(document)
            except RefusalError:
                event = None
            event = event if event and event.kind == "write" else _NO_TICKET
            contents.append(event.content)
            fields.append(event.fields)
        return (fields if self._names_id else contents), (fields if self._names_text else contents)

    def _event(self, document: Document) -> Event | None:
        """None for an envelope that stands for a null value."""
        if "payload" not in document and "specversion" not in document:
            event = Event("write", document, document)
        elif opened := self._envelopes.open(document):
            event = opened
        else:
            return None
        if self._read_event:
            return self._read_event(event, self._settings)
        is_suspect = "detail" in event.content and not self._names_text
        if is_suspect and helpdesks.is_zendesk_event(event.content):
            detail = "A Zendesk event's id and subject are not its ticket's; set --preset zendesk."
            raise RefusalError("missing_text", detail)
        return event

    def _decode(
        self, origin: _Origin, value: bytes, fallback_id: str | None, exact: bool
    ) -> Decoded:
        _, headers, topic = origin
        document = self._values.read(value, exact, headers, topic)
        if type(document) is not dict:
            detail = f"The value is {kind_of(document)}; send one JSON object for each ticket."
            raise RefusalError("not_an_object", detail)
        if self._takes_all and document.keys().isdisjoint(_EVENT_MARKS):
            ticket_id = self._id.find(document)
            is_plain = type(ticket_id) is str and ticket_id.isascii()
            if is_plain and 0 < len(ticket_id) <= _ALWAYS_SHORT_ENOUGH:
                return self._ticket(ticket_id, document, document)
        if (event := self._event(document)) is None:
            return self._null(origin)
        if event.kind == "other" or (self._only and not self._is_wanted(event)):
            return Skipped("filtered")
        ticket_id = self._id.find(event.fields if self._names_id else event.content)
        if type(ticket_id) is float and not exact:  # perhaps a long integer, rounded
            return self._decode(origin, value, fallback_id, exact=True)
        if type(ticket_id) is UnsetNumber:
            ticket_id = None
        if event.kind == "delete":
            return self._deletion(ticket_id, event, origin)
        ticket_id = self._identify(ticket_id, event, origin, fallback_id)
        return self._ticket(ticket_id, event.content, event.fields)

    def _ticket(self, ticket_id: str, content: Document, fields: Document) -> Ticket | Rejection:
        try:
            ticket = Ticket(ticket_id, self._text.read(fields if self._names_text else content))
            if self._deadline:
                ticket.deadline_s = to_deadline_s(self._deadline.find(fields), self._deadline)
        except RefusalError as refusal:
            return Rejection(refusal.reason, refusal.detail, ticket_id)
        if self._copied:
            ticket.fields = {}
            for path in self._copied:
                if (found := path.find(fields)) is not None:
                    ticket.fields[path.written] = found
        for name, path, values in self._lanes:
            if path.has_any(fields, values):
                ticket.lane = name
                break
        return ticket

    def _is_wanted(self, event: Event) -> bool:
        """A deletion passes, unless it is known to be of another table."""
        return all(
            path.has_any(event.fields, values)
            for path, values in self._only
            if event.kind != "delete"
            or (self._is_debezium and debezium.is_envelope_path(path.written))
        )

    def _identify(self, found: Any, event: Event, origin: _Origin, fallback: str | None) -> str:
        if found is not None:
            return to_id(found, self._id)
        found = self._keys.read(*origin)
        if (found := found.text if type(found) is UnclearKey else found) is not None:
            return to_id(found, "the key")
        if fallback is not None:
            return fallback
        detail = (
            f"There is no ID in {self._id} or in the key; send one, or set --id-field or --preset "
            f"(fields found: {fields_found(event.fields)})."
        )
        raise RefusalError("missing_id", detail)

    def _null(self, origin: _Origin) -> Decoded:
        if self._filters_events:
            # It names no table. The delete event before it does, and has the same effect.
            return Skipped("filtered")
        return self._deletion(None, None, origin)

    def _deletion(self, found: Any, event: Event | None, origin: _Origin) -> Decoded:
        if self._settings.tombstones == "skip":
            return Skipped("tombstone")
        row = event if self._is_debezium else None
        is_filler = bool(row and found in debezium.FILLERS and not self._text.is_whole(row.fields))
        if found is not None and not is_filler:
            return Tombstone(to_id(found, self._id))
        in_key = self._keys.read(*origin)
        is_in_row = row and debezium.is_another_column(in_key, found, row.content)
        if is_in_row and not self._keys.has_fields(*origin):
            in_key = None
        if in_key is not None and type(in_key) is not UnclearKey:
            with contextlib.suppress(RefusalError):
                return Tombstone(to_id(in_key, "the key"))
        return Rejection("missing_id", self._no_id_to_delete(event, in_key))

    def _no_id_to_delete(self, event: Event | None, in_key: Any) -> str:
        if event and self._is_debezium:
            return (
                f"Debezium left {self._id} out of this delete, or put a filler there; set REPLICA "
                "IDENTITY FULL on the table, or for MongoDB a capture.mode with pre-images."
            )
        place = f"{self._id} or its key" if event else "its key"
        names = f" (fields in the key: {in_key.fields})" if type(in_key) is UnclearKey else ""
        if self._is_debezium and names and self._names_id:
            # The key's own field would name another ticket, and the delete event has done the work.
            return (
                f"The key of this null record lacks {self._id}{names}; set the connector's "
                "tombstones.on.delete=false, or add the ID to its message.key.columns."
            )
        return (
            f"The deletion has no readable ID in {place}; key it by the ticket's ID as text, or "
            f"set --key-id-field{names}."
        )


def _plain_ids(found: list[Any]) -> list[str | None]:
    """Empty or None for each that needs a closer look."""
    if set(map(type, found)) != {str}:
        found = [str(value) if type(value) in (str, int) else "" for value in found]
    if max(map(len, found), default=0) > _ALWAYS_SHORT_ENOUGH:
        return [value if len(value) <= _ALWAYS_SHORT_ENOUGH else None for value in found]
    return found


def _conditions(pairs: Sequence[tuple[str, str]]) -> list[Condition]:
    """One condition for each field, which any of the values given for it meets."""
    paths = dict.fromkeys(path for path, _ in pairs)
    return [(FieldPath(path), frozenset(v for p, v in pairs if p == path)) for path in paths]
