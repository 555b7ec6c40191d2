"""A record's key and value, as a ticket, a deletion, or the reason that it is neither."""

from collections.abc import Sequence
from typing import Any

from worker.delivery.records import Decoded, DecodedChunk, Rejection, Skipped, Ticket, Tombstone
from worker.messages import debezium, presets
from worker.messages.jsonvalue import kind_of
from worker.messages.paths import FieldPath, fields_found
from worker.messages.refusal import RefusalError
from worker.messages.scalars import key_text, to_deadline_s, to_id
from worker.messages.text import TextReader
from worker.messages.values import ValueReader, is_framed
from worker.settings.cleaning import Cleaning
from worker.settings.lanes import Lane
from worker.settings.messages import MessageSettings

_USUAL_RULES = Cleaning()
_ALWAYS_SHORT_ENOUGH = 64  # characters in an ID, of up to four bytes each

Condition = tuple[FieldPath, frozenset[str]]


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
        key_id = settings.key_id_field or (self._id.written if self._is_debezium else None)
        self._key_id = FieldPath(key_id) if key_id else None
        self._text = TextReader(presets.text_paths(settings), cleaning)
        self._copied = [FieldPath(path) for path in settings.copy_field]
        self._only = _conditions(settings.only)
        self._filters_events = self._is_debezium and any(
            debezium.is_envelope_path(path.written) for path, _ in self._only
        )
        self._lanes = [(lane.name, *_conditions([lane.match])[0]) for lane in lanes if lane.match]
        self._deadline = FieldPath(settings.deadline_field) if settings.deadline_field else None
        self._reads_numbers = bool(self._copied or self._only or self._lanes)
        self._reads_only_text = not (self._reads_numbers or self._deadline or self._is_debezium)

    def decode(
        self, key: bytes | None, value: bytes | None, fallback_id: str | None = None
    ) -> Decoded:
        """Raises RetryError while the schema registry is away, and StopError if it refuses us."""
        try:
            if value is None and self._filters_events:
                # It names no table. The delete event before it does, and has the same effect.
                return Skipped("filtered")
            if value is None:
                return self._deletion({}, key)
            return self._decode(key, value, fallback_id, self._reads_numbers)
        except RefusalError as refusal:
            return Rejection(refusal.reason, refusal.detail)

    def decode_all(
        self, keys: Sequence[bytes | None], values: Sequence[bytes | None]
    ) -> DecodedChunk:
        """As `decode` on each, with a short way for the tickets that need nothing special."""
        chunk = DecodedChunk([None] * len(values), [None] * len(values), {})
        if self._reads_only_text:
            documents = self._values.plain_objects(values)
            chunk.ids = _plain_ids(self._id.find_all(documents))
            chunk.texts[:] = self._text.read_all(documents)
        if not (all(chunk.ids) and all(chunk.texts)):
            for place, (ticket_id, text) in enumerate(zip(chunk.ids, chunk.texts, strict=True)):
                if not (ticket_id and text):
                    chunk.put(place, self.decode(keys[place], values[place]))
        return chunk

    def _decode(
        self, key: bytes | None, value: bytes, fallback_id: str | None, exact: bool
    ) -> Decoded:
        document = self._values.read(value, exact)
        if type(document) is not dict:
            detail = f"The value is {kind_of(document)}; send one JSON object for each ticket."
            raise RefusalError("not_an_object", detail)
        kind = "write"
        if self._is_debezium:
            kind, document = debezium.read_change(document, self._settings.max_depth)
        if kind == "other" or (self._only and not self._is_wanted(document, kind == "delete")):
            return Skipped("filtered")
        ticket_id = self._id.find(document)
        if type(ticket_id) is float and not exact:  # perhaps a long integer, rounded
            return self._decode(key, value, fallback_id, exact=True)
        if kind == "delete":
            return self._deletion(document, key)
        is_plain = type(ticket_id) is str and ticket_id.isascii()
        if not (is_plain and 0 < len(ticket_id) <= _ALWAYS_SHORT_ENOUGH):
            ticket_id = self._identify(document, key, fallback_id)
        try:
            return self._ticket(ticket_id, document)
        except RefusalError as refusal:
            return Rejection(refusal.reason, refusal.detail, ticket_id)

    def _ticket(self, ticket_id: str, document: dict[str, Any]) -> Ticket:
        ticket = Ticket(ticket_id, self._text.read(document))
        if self._copied:
            found = ((path.written, path.find(document)) for path in self._copied)
            ticket.fields = {name: value for name, value in found if value is not None}
        for name, path, values in self._lanes:
            if path.has_any(document, values):
                ticket.lane = name
                break
        if self._deadline:
            ticket.deadline_s = to_deadline_s(self._deadline.find(document), self._deadline)
        return ticket

    def _is_wanted(self, document: dict[str, Any], is_delete: bool) -> bool:
        return all(
            path.has_any(document, values)
            for path, values in self._only
            if not is_delete or debezium.is_envelope_path(path.written)
        )

    def _deletion(self, document: dict[str, Any], key: bytes | None) -> Decoded:
        if self._settings.tombstones == "skip":
            return Skipped("tombstone")
        try:
            return Tombstone(self._identify(document, key, None))
        except RefusalError:
            detail = "The deletion has no readable ID in its key; send one, or set --key-id-field."
            return Rejection("missing_id", detail)

    def _identify(self, document: dict[str, Any], key: bytes | None, fallback: str | None) -> str:
        if (found := self._id.find(document)) is not None:
            return to_id(found, self._id)
        if key and (found := self._in_key(key)) is not None:
            return to_id(found, "the key")
        if fallback is not None:
            return fallback
        detail = (
            f"There is no ID in {self._id} or in the key; send one, or set --id-field or --preset "
            f"(fields found: {fields_found(document)})."
        )
        raise RefusalError("missing_id", detail)

    def _in_key(self, key: bytes) -> Any:
        is_object = self._key_id is not None and key.lstrip().startswith(b"{")
        if not is_object and not is_framed(key):
            return key_text(key)
        try:
            parsed = self._values.read(key, exact=True)
        except RefusalError:
            return None
        if not isinstance(parsed, dict):
            return parsed
        if self._key_id is None:
            return None
        found = self._key_id.find(parsed)
        return self._key_id.find(debezium.without_schema(parsed)) if found is None else found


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
