"""A record's key and value, as a ticket, a deletion, or the reason that it is neither."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, compress, count, filterfalse, islice, repeat
from operator import contains, itemgetter, not_
from typing import Any

from worker.config.settings import MessageSettings
from worker.core.records import (
    Cleaning,
    Decoded,
    DecodedChunk,
    Headers,
    Record,
    Rejection,
    Skipped,
    Ticket,
    Tombstone,
    failures_of,
    picker,
)
from worker.core.scheduler import Lane
from worker.errors import RefusalError, RetryError, StopError
from worker.messages import presets
from worker.messages.envelopes import (
    BINARY_MODE_HEADER,
    Envelopes,
    Event,
    Key,
    KeyReader,
    ValueReader,
)
from worker.messages.jsonvalue import Document, UnsetNumber, strict_objects, to_deadline_s, to_id
from worker.messages.names import FieldPath, fields_found
from worker.messages.text import TextReader, named_paths
from worker.text.automatic import find_automatic
from worker.text.sensitive import find_sensitive

_USUAL_RULES = Cleaning()
_ALWAYS_SHORT_ENOUGH = 64  # characters in an ID, of up to four bytes each
# Of Kafka Connect, CloudEvents and Zendesk.
_EVENT_MARKS = frozenset({"payload", "specversion", "detail"})
_FORMAT_HEADERS = frozenset({BINARY_MODE_HEADER, "__value_schema_id"})  # how to read the value
_CHUNK_SIZE = 256
_MAIL_HEADERS = frozenset({"auto-submitted", "x-autoreply", "from", "return-path", "precedence"})

Condition = tuple[FieldPath, frozenset[str]]


class Decoder:
    """Thread-safe. Raises RetryError while the registry is away, and StopError if it refuses us."""

    def __init__(
        self,
        settings: MessageSettings,
        cleaning: Cleaning = _USUAL_RULES,
        lanes: Sequence[Lane] = (),
        trained_on: Sequence[str] = (),
    ) -> None:
        """`trained_on` holds the model's own text fields."""
        self._settings = settings
        values = ValueReader(settings)
        self._is_debezium = settings.preset == "debezium"
        self._id = presets.id_path(settings)
        self._names_id, self._names_text = bool(settings.id_field), bool(settings.text_field)
        self._keys = KeyReader(settings, self._id, values)
        self._envelopes = Envelopes(settings, values)
        self._read_event = presets.PRESETS[settings.preset].read_event if settings.preset else None
        self._named_texts = named_paths(settings)
        self._reader = partial(TextReader, self._named_texts, names_id=self._names_id)
        self._text = self._reader(cleaning, trained_on)
        self._copied = [FieldPath(path) for path in settings.copy_field]
        self._only = _conditions(settings.only)
        self._filters_events = self._is_debezium and any(
            presets.is_envelope_path(path.written) for path, _ in self._only
        )
        self._lanes = [(lane.name, *_conditions([lane.match])[0]) for lane in lanes if lane.match]
        self._deadline = FieldPath(settings.deadline_field) if settings.deadline_field else None

    def for_model(self, cleaning: Cleaning, trained_on: Sequence[str] = ()) -> "Decoder":
        """A decoder for another model, which shares the schemas that this one has fetched."""
        decoder = copy.copy(self)
        decoder._text = self._reader(cleaning, trained_on)
        return decoder

    def decode(
        self,
        key: bytes | None,
        value: bytes | None,
        fallback_id: str | None = None,
        headers: Headers | None = None,
        topic: str | None = None,
    ) -> Decoded:
        return self.decode_all([key], [value], [headers], [topic], [fallback_id])[0]

    def each(self, records: Iterable[Record]) -> Iterator[tuple[Record, Decoded]]:
        """Reads a chunk ahead."""
        records = iter(records)
        while some := list(islice(records, _CHUNK_SIZE)):
            rows = ((r.key, r.value, r.headers, r.topic, r.fallback_id) for r in some)
            columns = zip(*rows, strict=True)
            yield from zip(some, map(self.decode_all(*columns).__getitem__, count()), strict=False)

    def event_of(self, record: Record) -> tuple[str, Event] | None:
        """With its ticket's ID, also if it has no text or the worker skips it. No deletion."""
        with contextlib.suppress(RefusalError):
            event = self._envelopes.read(record) if record.value else None
            if event and self._read_event:
                event = self._read_event(event, self._settings)
            if event and event.kind != "delete":
                return self._identify(self._id_in(event, record), event, record), event
        return None

    def decode_all(
        self,
        keys: Sequence[bytes | None],
        values: Sequence[bytes | None],
        headers: Sequence[Headers | None] = (),
        topics: Sequence[str | None] = (),
        fallback_ids: Sequence[str | None] = (),
    ) -> DecodedChunk:
        """A column that is left out is all None. The topic says where to seek a record's schema."""
        nothing = [None] * len(values)
        headers, topics, fallbacks = headers or nothing, topics or nothing, fallback_ids or nothing
        header_names = set(map(itemgetter(0), chain.from_iterable(filter(None, headers))))
        contents: list[Document] = [{}] * len(values)
        if _FORMAT_HEADERS.isdisjoint(header_names):
            limits = self._settings.max_value_bytes, self._settings.max_depth
            contents = strict_objects(values, *limits)
        fields = contents.copy()
        chunk = DecodedChunk(self._plain_ids(contents), list(nothing), {})
        for place in compress(count(), map(not_, chunk.ids)):
            record = Record(topics[place] or "", 0, 0, None, keys[place], values[place])
            record.headers, record.fallback_id = headers[place], fallbacks[place]
            parsed, contents[place], fields[place] = contents[place], {}, {}
            try:
                opened = self._open(record, parsed)
            except RefusalError as refusal:
                chunk.put(place, Rejection(refusal.reason, refusal.detail))
            except (RetryError, StopError):
                raise
            except Exception as error:
                chunk.fail(place, "decoding_failed", "Decoding", error)
            else:
                if isinstance(opened, tuple):
                    chunk.ids[place], event = opened
                    contents[place], fields[place] = event.content, event.fields
                else:
                    chunk.put(place, opened)
        if not _MAIL_HEADERS.isdisjoint(map(str.lower, header_names)):
            contents = list(map(_with_mail_headers, contents, headers))
        places = list(filterfalse(chunk.details.__contains__, range(len(values))))
        read = partial(self._read_tickets, chunk, places, contents, fields)
        for failed, cause in failures_of(read, 0, len(places)) if places else ():
            chunk.fail(places[failed], "decoding_failed", "Reading the text", cause)
        return chunk

    def _plain_ids(self, documents: list[Document]) -> list[str | None]:
        """Empty or None for each record that needs a closer look."""
        if self._read_event or self._only:
            return [None] * len(documents)
        ids = self._id.find_all(documents)
        if set(map(type, ids)) != {str}:
            ids = [str(value) if type(value) in (str, int) else "" for value in ids]
        if max(map(len, ids), default=0) > _ALWAYS_SHORT_ENOUGH:
            ids = [value if len(value) <= _ALWAYS_SHORT_ENOUGH else None for value in ids]
        for mark in _EVENT_MARKS.intersection(chain.from_iterable(documents)):
            for place in compress(count(), map(contains, documents, repeat(mark))):
                ids[place] = None
        return ids

    def _open(self, record: Record, parsed: Document) -> tuple[str, Event] | Decoded:
        """A ticket's ID and event, or what else the record is. `parsed` may be empty."""
        event = self._envelopes.open(parsed) if parsed else self._envelopes.read(record)
        if event is None and self._filters_events:
            # It names no table. The delete event before it does, and has the same effect.
            return Skipped("filtered")
        if event is None:
            return self._deletion(None, None, record)
        if self._read_event:
            event = self._read_event(event, self._settings)
        elif not self._names_text and presets.is_zendesk_event(event.content):
            detail = "A Zendesk event's id and subject are not its ticket's; set --preset zendesk."
            raise RefusalError("missing_text", detail)
        if event.kind == "other" or (self._only and not self._is_wanted(event)):
            return Skipped("filtered")
        ticket_id = self._id_in(event, record)
        if event.kind == "delete":
            return self._deletion(ticket_id, event, record)
        return self._identify(ticket_id, event, record), event

    def _id_in(self, event: Event, record: Record) -> Any:
        has_two = None not in (event.content.get("id"), event.content.get("_id"))
        if has_two and self._is_debezium and not self._names_id:
            found = presets.primary_key(event.content, self._keys.read(record).id)
        else:
            found = self._id.find(event.fields if self._names_id else event.content)
        return None if type(found) is UnsetNumber else found

    def _read_tickets(
        self,
        chunk: DecodedChunk,
        places: list[int],
        contents: list[Document],
        fields: list[Document],
        part: slice,
    ) -> None:
        pick = picker(places := places[part])
        contents, fields = list(pick(contents)), list(pick(fields))
        is_preset = self._named_texts and not self._names_text
        texts = self._text.read(contents, contents if is_preset else fields)
        automatic = find_automatic(contents, texts.raw)
        for place, text in zip(places, texts.cleaned, strict=True):
            chunk.texts[place] = text
        for n, name in texts.unread.items():
            ticket = chunk.ticket(places[n])
            ticket.doubts, ticket.unread = ("unread_text",), name
        for n in automatic:
            chunk.ticket(places[n]).doubts += ("automatic",)
        for n, kinds in find_sensitive(texts.cleaned, texts.raw).items():
            chunk.ticket(places[n]).sensitive = kinds
        for n, place in enumerate(places) if self._copied or self._lanes or self._deadline else ():
            try:
                self._add_fields(chunk.ticket(place), fields[n])
            except RefusalError as refusal:
                texts.refusals.setdefault(n, Rejection(refusal.reason, refusal.detail))
        for n, rejection in texts.refusals.items():
            chunk.put(places[n], replace(rejection, id=chunk.ids[places[n]]))

    def _add_fields(self, ticket: Ticket, fields: Document) -> None:
        if self._deadline:
            ticket.deadline_s = to_deadline_s(self._deadline.find(fields), self._deadline)
        if self._copied:
            found = ((path.written, path.find(fields)) for path in self._copied)
            ticket.fields = {name: value for name, value in found if value is not None}
        for name, path, values in self._lanes:
            if path.has_any(fields, values):
                ticket.lane = name
                break

    def _is_wanted(self, event: Event) -> bool:
        """A deletion passes, unless it is known to be of another table."""
        return all(
            path.has_any(event.fields, values)
            for path, values in self._only
            if event.kind != "delete"
            or (self._is_debezium and presets.is_envelope_path(path.written))
        )

    def _identify(self, found: Any, event: Event, record: Record) -> str:
        if found is not None:
            return to_id(found, self._id)
        if (key := self._keys.read(record)).id is not None:
            return to_id(key.id, "the key")
        if record.fallback_id is not None:
            return record.fallback_id
        detail = (
            f"There is no ID in {self._id} or in the key; send one, or set --id-field or --preset "
            f"(fields found: {fields_found(event.fields)})"
        )
        detail += f", or --key-id-field (fields in the key: {key.fields})." if key.fields else "."
        raise RefusalError("missing_id", detail)

    def _deletion(self, found: Any, event: Event | None, record: Record) -> Decoded:
        if self._settings.tombstones == "skip":
            return Skipped("tombstone")
        row = event if self._is_debezium else None
        is_filler = bool(row and found in presets.FILLERS and not self._text.is_whole(row.fields))
        if found is not None and not is_filler:
            return Tombstone(to_id(found, self._id))
        key = self._keys.read(record)
        # A bare key may be the primary key of a row whose ID is in another column.
        others = {str(value) for value in row.content.values()} - {str(found)} if row else ()
        if key.id is not None and (key.fields or str(key.id) not in others):
            with contextlib.suppress(RefusalError):
                return Tombstone(to_id(key.id, "the key"))
        return Rejection("missing_id", self._no_id_to_delete(event, key))

    def _no_id_to_delete(self, event: Event | None, key: Key) -> str:
        if event and self._is_debezium:
            return (
                f"Debezium left {self._id} out of this delete, or put a filler there; set REPLICA "
                "IDENTITY FULL on the table, or for MongoDB a capture.mode with pre-images."
            )
        place = f"{self._id} or its key" if event else "its key"
        names = f" (fields in the key: {key.fields})" if key.fields and key.id is None else ""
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


def _with_mail_headers(content: Document, headers: Headers | None) -> Document:
    """With those of a mail that its producer made into the record's headers."""
    found = {
        n: v.decode(errors="replace") for n, v in headers or () if v and n.lower() in _MAIL_HEADERS
    }
    return {"headers": found} | content if found else content


def _conditions(pairs: Sequence[tuple[str, str]]) -> list[Condition]:
    """One condition for each field, which any of the values given for it meets."""
    paths = dict.fromkeys(path for path, _ in pairs)
    return [(FieldPath(path), frozenset(v for p, v in pairs if p == path)) for path in paths]
