"""Corrections: reading them, and matching them to tickets and to a model's classes."""

import contextlib
import hashlib
import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise, product
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import orjson

from worker.config.settings import DeskSettings, MessageSettings, Settings, desk_value
from worker.core.records import Cleaning, Record
from worker.errors import RefusalError, StopError, UsageError
from worker.files.fields import SAMPLE_SIZE, fields_in_json
from worker.files.formats import RowFile
from worker.files.output import temporary_database
from worker.files.tables import FRACTION, restored_id
from worker.kafka.client.cluster import Cluster
from worker.kafka.tools.reader import Latest, read_topic
from worker.messages import names, presets
from worker.messages.decode import Decoder
from worker.messages.envelopes import Envelopes, KeyReader, ValueReader
from worker.messages.jsonvalue import MAX_LABEL_CHARS, Document, kind_of, to_id, to_labels
from worker.messages.labels import read_label
from worker.messages.names import FieldPath, fields_found
from worker.messages.text import TextReader, Texts, named_paths
from worker.models.folder import TrainedFields
from worker.models.scores import NamedHead
from worker.text.sensitive import masked
from worker.training.examples import Example, LabelledFile, head_name
from worker.training.join import Found, Moment, registry_must_answer
from worker.training.label_cells import labels_in, loose, split_cells, usual_spellings

Answer: TypeAlias = tuple[str, ...]  # a multi-label head may have several classes, or none

_FEWEST_FOR_A_NEW_CLASS = 5
_OPENING_CHARS = 200
_NO_TICKET = {
    "deleted": "The ticket was deleted.",
    "refused": "The worker could not read the ticket.",
    "expired": "The ticket has expired from its topic, or never had this ID.",
    "changed": "The ticket's text has changed, and the version that was corrected is gone or "
    "unknown. In a file, give the text too.",
}
_NO_ANSWER = "missing_label"
_ID = FieldPath("id")
_HEAD_PREFIX = "heads."
_TABLES = """
CREATE TABLE events (id, time_ms, partition, offset, value);
CREATE TABLE labels (id, partition, offset, value, PRIMARY KEY (id, partition, offset, value));
"""


@dataclass(frozen=True, slots=True)
class Correction:
    id: str
    label: Answer | None  # the first head's; None if it corrects only other heads
    heads: Mapping[str, Answer] = field(default_factory=dict)
    text: str | None = None  # its ticket's, cleaned, if a file or the tickets' topic gave it
    made: Moment = field(default=Moment())
    has_id: bool = True  # else `id` is its place in a file, which the next export may change

    def answer(self, head: str | None) -> Answer | None:
        """None names the first head. The others are found however their names are spelled."""
        if head is None:
            return self.label
        return {loose(name): answer for name, answer in self.heads.items()}.get(loose(head))


class HeadCorrections(NamedTuple):
    """What the corrections say of one head."""

    answers: dict[str, Answer]  # by ID
    new_classes: tuple[str, ...]
    fingerprints: list[str]  # by which a model knows what it has learned, and keeps no text
    unknown: dict[str, list[str]]  # the IDs of each label that may not be a class, commonest first


@dataclass
class Corrections:
    by_id: dict[str, Correction] = field(default_factory=dict)  # the latest of each, oldest first
    left_out: Counter[str] = field(default_factory=Counter)  # by cause
    _first: dict[str, str] = field(default_factory=dict)  # its place and fault, with no ticket text

    def leave_out(self, cause: str, place: str, detail: str) -> None:
        self.left_out[cause] += 1
        self._first.setdefault(cause, f"{place}: {detail}")

    def leave_out_id(self, cause: str, ticket_id: str, detail: str) -> None:
        self.leave_out(cause, f"for ID {ticket_id}", detail)

    def warnings(self) -> Iterator[str]:
        for cause, count in self.left_out.items():
            noun = "correction" if count == 1 else "corrections"
            yield f"Left out {count:,} {noun} for {cause}. The first is {self._first[cause]}"

    def moments(self) -> dict[str, Moment]:
        return {key: correction.made for key, correction in self.by_id.items()}

    def join(self, found: Found) -> None:
        """Give each its ticket's text. Those with none, or of a deleted ticket, are left out."""
        for ticket_id, correction in list(self.by_id.items()):
            text, cause = found.texts.get(ticket_id), found.missing.get(ticket_id)
            if correction.text and not (text and correction.made.is_exact):
                text = correction.text  # a topic's correction may be newer than a file's text
            if text and cause != "deleted":
                self.by_id[ticket_id] = replace(correction, text=text)
            elif cause:
                self.leave_out_id(cause, ticket_id, _NO_TICKET[cause])
                del self.by_id[ticket_id]

    def put(self, ticket_id: str, correction: Correction | None) -> None:
        """None withdraws."""
        earlier = self.by_id.pop(ticket_id, None)
        if correction:
            text = correction.text or (earlier.text if earlier else None)
            self.by_id[ticket_id] = replace(correction, text=text)


def corrected(
    rows: Sequence[Example], corrections: Corrections, file: LabelledFile
) -> list[Example]:
    """A correction whose ticket is not among `rows` adds it, or is left out if it has no text."""
    result = list(rows)
    by_id, by_text = defaultdict(list), defaultdict(list)
    texts = {_as_shown(one.text) for one in corrections.by_id.values() if one.text}
    for place, row in enumerate(rows):  # an index of every row would double a file's memory
        if row.id in corrections.by_id:
            by_id[row.id].append(place)
        if texts and (shown := _as_shown(row.text)) in texts:
            by_text[shown].append(place)
    for correction in corrections.by_id.values():
        places, text = by_id[correction.id], correction.text
        if text and (file.is_numbered or len(places) != 1):
            # A row's number in another export is another ticket's, and a customer's ID is many's.
            places = [place for place in places if _opening(rows[place].text) == _opening(text)]
            places = places or by_text[_as_shown(text)]
        elif len(places) > 1:
            detail = f"Several tickets in {file.name} have it; add the text."
            corrections.leave_out_id("repeated_id", correction.id, detail)
            continue
        if not places and text:
            places = by_text[_as_shown(text)] = [len(result)]
            result.append(Example(0, text, (None,) * len(file.label_fields), id=correction.id))
        if not places:
            detail = f"No ticket in {file.name} has this ID, and the correction has no text."
            corrections.leave_out_id("unknown_id", correction.id, detail)
        for place in places:
            result[place] = _with_answers(result[place], correction, file.label_fields)
    return result


def respelled(
    answers: Mapping[str, Answer | None], classes: Collection[str], *, multi_label: bool
) -> dict[str, Answer]:
    """Those that are given, in the spelling of `classes`. Any other label gets its commonest."""
    # Two classes may differ only in their spelling, so an exact name comes first.
    own = {loose(label): label for label in classes} | {label: label for label in classes}
    given = {
        key: split_cells(answer, own) if multi_label and len(answer) == 1 else answer
        for key, answer in answers.items()
        if answer is not None
    }
    usual = usual_spellings(label for answer in given.values() for label in answer)
    spelling = {label: own.get(label) or own.get(loose(label), usual[label]) for label in usual}
    return {key: tuple(sorted({spelling[x] for x in answer})) for key, answer in given.items()}


def corrections_by_head(
    heads: list[NamedHead],
    corrections: Corrections,
    new_classes: Collection[str],
    rolled_back: Mapping[str, set[str]],
) -> list[HeadCorrections]:
    """What no head can use is counted in `corrections.left_out`."""
    known = {loose(head.name) for head in heads[1:]}
    for key, correction in corrections.by_id.items():
        for name in [name for name in correction.heads if loose(name) not in known][:1]:
            corrections.leave_out_id("unknown_head", key, f"The model has no head {name!r}.")
    return [
        _for_head(head, head is heads[0], corrections, new_classes, rolled_back.get(head.name, ()))
        for head in heads
    ]


def _for_head(
    head: NamedHead,
    is_first: bool,
    corrections: Corrections,
    allowed: Collection[str],
    rolled_back: Collection[str],
) -> HeadCorrections:
    by_id, own = corrections.by_id, set(map(loose, head.labels))
    given = {key: one.answer(None if is_first else head.name) for key, one in by_id.items()}
    classes = [*head.labels, *(label for label in allowed if loose(label) not in own)]
    answers = respelled(given, classes, multi_label=head.multi_label)
    fingerprints = {key: _fingerprint(by_id[key], answer) for key, answer in answers.items()}

    def leave_out(cause: str, ids: list[str], detail: str) -> None:
        for key in filter(answers.__contains__, ids):
            corrections.leave_out_id(cause, key, detail)
            del answers[key]

    uses = defaultdict(list)  # of each label that is no class yet
    for key, answer in list(answers.items()):
        if len(answer) != 1 and not head.multi_label:
            detail = f"The head {head.name!r} gives a ticket one class, and this has {len(answer)}."
            leave_out("not_one_label", [key], detail)
        elif fingerprints[key] in rolled_back:
            detail = "A model that learned it was rolled back. The file DIR.rolled-back says so."
            leave_out("rolled_back", [key], detail)
        else:
            for label in sorted(set(answer) - set(head.labels)):
                uses[label].append(key)
    unknown = {}
    for label, ids in sorted(uses.items(), key=lambda use: -len(use[1])):
        if label not in allowed:
            unknown[label] = ids
            leave_out("unknown_class", ids, f"{label!r} is no class, and --new-class would add it.")
        elif len(ids) < _FEWEST_FOR_A_NEW_CLASS:
            detail = f"A new class takes {_FEWEST_FOR_A_NEW_CLASS}, and {label!r} has {len(ids)}."
            leave_out("rare_class", ids, detail)
    new = tuple(sorted(label for label, ids in uses.items() if answers.keys() & ids))
    return HeadCorrections(answers, new, [fingerprints[key] for key in answers], unknown)


def _fingerprint(correction: Correction, answer: Answer) -> str:
    taught = "\0".join([correction.id * correction.has_id, correction.text or "", *sorted(answer)])
    return hashlib.blake2b(taught.encode(errors="replace"), digest_size=4).hexdigest()


def _as_shown(text: str) -> str:
    """As it comes back from the sheet of `suggest`."""
    return loose(masked(text))


def _opening(text: str) -> str:
    """A spreadsheet may hold only a part of a long ticket."""
    return _as_shown(text)[:_OPENING_CHARS]


def _with_answers(row: Example, correction: Correction, fields: Sequence[str]) -> Example:
    given = map(correction.answer, [None, *map(head_name, fields[1:])])
    pairs = zip(row.answers, given, strict=True)
    return row._replace(answers=tuple(old if new is None else new for old, new in pairs))


class _Event(NamedTuple):
    id: str
    time_ms: int
    partition: str
    offset: int
    value: bytes | None  # the field's labels as JSON, if the event has the field


class _Queues:
    """What the field's values stand for, by `write-back`'s settings."""

    def __init__(self, desk: DeskSettings, field: str) -> None:
        names = field, "label", *(path for path, head in desk.set if head == "label")
        self._labels_of = defaultdict(list)
        for label, value in desk.values_by_label(*names).items():
            self._labels_of[_key(labels_in(value) or ())].append(label)
        idle = desk.of_field([*desk.unset_value, *desk.review_value], *names)
        self.idle = {"", *(_key(labels_in(desk_value(text)) or ()) for text in idle)}

    def readings(self, values: Sequence[str]) -> list[tuple[str, ...]]:
        """There are several where labels share a queue."""
        return list(product(*(self._labels_of.get(_key([value]), [value]) for value in values)))


def _read_moves(settings: Settings, cluster: Cluster, field: str) -> list[Correction]:
    """Each ticket's last change of `field`, oldest first.

    The value that it arrived with is no person's choice, and nor is one that repeats its label.
    """
    kafka, queues = settings.kafka, _Queues(settings.desk, field)
    cluster.require_topics([*settings.input_topics, kafka.output_topic])
    with temporary_database() as database:
        database.executescript(_TABLES)
        events = _events(settings, field, read_topic(cluster, settings.input_topics))
        database.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", events)
        labels = _labels(read_topic(cluster, kafka.output_topic))
        database.executemany("INSERT OR IGNORE INTO labels VALUES (?, ?, ?, ?)", labels)
        rows = map(_Event._make, database.execute("SELECT * FROM events ORDER BY id, rowid"))
        histories = (list(history) for _, history in groupby(rows, lambda event: event.id))
        moves = list(filter(None, (_last_move(one, database, queues) for one in histories)))
        given = {value for [value] in database.execute("SELECT DISTINCT value FROM labels")}
    chosen = {_key(move.label or ()) for move in moves}
    if chosen and given and all(map(str.isdigit, chosen)) and not any(map(str.isdigit, given)):
        raise UsageError(f"{field} holds IDs, such as {min(chosen)}. Add --map LABEL=ID for each.")
    return sorted(moves, key=lambda move: move.made)


def _events(settings: Settings, field: str, records: Iterable[Record]) -> Iterator[_Event]:
    decoder, path = Decoder(settings.messages), presets.ticket_path(settings.messages, field)
    event, is_found = None, False
    for record in records:
        if opened := decoder.event_of(record):
            ticket_id, event = opened
            found = path.find(event.fields | event.content)
            is_found |= found is not None
            value = None if found is None else orjson.dumps(sorted(labels_in(found) or ()))
            partition = f"{record.topic}:{record.partition}"
            yield _Event(ticket_id, record.timestamp_ms or 0, partition, record.offset, value)
    if event and not is_found:
        raise UsageError(
            f"No ticket has a value in {field}. Check --corrections-field (fields found: "
            f"{fields_found(event.fields)})."
        )


def _labels(records: Iterable[Record]) -> Iterator[tuple[str, str, int, str]]:
    for label in filter(None, map(read_label, records)):
        source = label.source
        for answer in ([label.label], label.labels or [label.label]):
            yield label.id, f"{source.topic}:{source.partition}", source.offset, _key(answer)


def _last_move(
    history: list[_Event], database: sqlite3.Connection, queues: _Queues
) -> Correction | None:
    if len({event.partition for event in history}) > 1:  # within one, offsets are surer than clocks
        history.sort(key=lambda event: event.time_ms)
    stated = [history[0], *(event for event in history[1:] if event.value)]
    changes = [event for earlier, event in pairwise(stated) if event.value != earlier.value]
    if not changes or _key(values := orjson.loads(changes[-1].value or b"[]")) in queues.idle:
        return None
    move, readings = changes[-1], queues.readings(values)
    earlier = {(event.partition, event.offset) for event in history[: history.index(move)]}
    query = "SELECT partition, offset, value FROM labels WHERE id = ?"
    labels = database.execute(query, [move.id]).fetchall()
    # A later label may come from a model that learned the move. Compaction may leave no other.
    ours = [label for label in labels if label[:2] in earlier] or labels
    if any(_key(reading) == label[2] for reading in readings for label in ours):
        return None
    answer = readings[0] if len(readings) == 1 else tuple(values)
    return Correction(move.id, answer, made=Moment(move.time_ms or math.inf))


def _key(labels: Sequence[str]) -> str:
    return "\n".join(sorted(map(loose, labels)))


def read_corrections(
    settings: Settings,
    cleaning: Cleaning,
    model: TrainedFields,
    *,
    topic: str | None = None,
    cluster: Cluster | None = None,
) -> Corrections:
    """From --corrections-field, each of --corrections, and `topic` or else --corrections-topic.

    Only files give text, which gets `cleaning`. For the rest, see `Corrections.join`.
    """
    corrections = Corrections()
    with registry_must_answer():
        if field := settings.corrections.corrections_field:
            for move in _read_moves(settings, cluster or Cluster(settings.kafka), field):
                corrections.put(move.id, move)
        for path in settings.corrections.corrections:
            _read_file(path, settings.messages, cleaning, model, corrections)
        if topic := topic or settings.corrections.corrections_topic:
            _read_topic(settings, cluster or Cluster(settings.kafka), topic, corrections)
    return corrections


def corrections_of(file: LabelledFile, settings: Settings, cleaning: Cleaning) -> Corrections:
    """Those in --corrections. A topic's are for `learn`, which has their tickets too."""
    first, *additional = file.label_fields
    fields = TrainedFields(file.text_fields, first, list(map(head_name, additional)))
    files_only = replace(settings.corrections, corrections_topic=None, corrections_field=None)
    return read_corrections(replace(settings, corrections=files_only), cleaning, fields)


class _Decoder:
    """The settings that find a ticket's fields do not apply: a correction has one form."""

    def __init__(self, settings: MessageSettings) -> None:
        plain = replace(settings, preset=None, id_field=None, text_field=(), key_id_field=None)
        self.settings, values = plain, ValueReader(plain)
        self._keys, self._envelopes = KeyReader(plain, _ID, values), Envelopes(plain, values)

    def document(self, record: Record) -> Document | None:
        """None for a withdrawal. Raises RefusalError."""
        event = self._envelopes.read(record)
        return event.content if event else None

    def id_of(self, found: Any, record: Record) -> str:
        """`found`, or else the one in the key. Raises RefusalError."""
        if found is not None:
            return to_id(found, _ID)
        in_key = self._keys.read(record).id
        if in_key is None:
            raise RefusalError("missing_id", "There is no ID in id or the key; send the ticket's.")
        return to_id(in_key, "the key")


def _answers_in(document: Mapping[str, Any]) -> tuple[Answer | None, dict[str, Answer]]:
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
        raise RefusalError(_NO_ANSWER, "There is no answer in label or heads; send the right one.")
    return label, heads


def _answer(holder: Mapping[str, Any], place: str) -> Answer | None:
    """As a label has it too, so that an edited copy of one is a correction."""
    found, several = holder.get("label"), holder.get("labels")
    if several is not None and (found is None or (isinstance(several, list) and found in several)):
        found = several
    if found is None or (isinstance(found, str) and not found.strip()):
        return None
    answer = labels_in(found) if isinstance(found, str) else to_labels(found)
    if answer is None:
        detail = f"The answer in {place} is not a name of 1 to {MAX_LABEL_CHARS} characters."
        raise RefusalError("invalid_label", detail)
    return answer


def _read_file(
    path: str, given: MessageSettings, cleaning: Cleaning, model: TrainedFields, into: Corrections
) -> None:
    """A row that has text and no ID gets one made of the file and the line."""
    answers = [*filter(None, ["label", "labels", model.label]), *model.heads]
    needed = "|".join([*answers, *(_HEAD_PREFIX + name for name in model.heads)])
    others = [one.written for one in (presets.id_path(given), *presets.text_paths(given))]
    file = RowFile(path, given, needed, "a new heading", [*others, "id", *model.texts])
    decoder, records, parsed = _Decoder(given), list(file.rows()), {}
    for record in records:
        with contextlib.suppress(RefusalError):  # it is raised again below, in its turn
            parsed[record.offset] = decoder.document(record)
    documents = list(filter(None, parsed.values()))
    made = Moment(math.inf if path == "-" else Path(path).stat().st_mtime * 1000, is_exact=False)
    has_label = file.columns.has("label") if file.columns else any("label" in d for d in documents)
    label_path = FieldPath("label" if has_label else model.label or "label")
    usual_id = fields_in_json(documents[:SAMPLE_SIZE], decoder.settings, (), answers).id
    id_paths = _ID, presets.id_path(given), FieldPath(usual_id or "id")
    id_path = next((one for one in id_paths if _is_in(one, documents)), _ID)

    def id_in(document: Document) -> object:
        found = id_path.find(document)
        is_repeated = file.table and isinstance(found, list) and len(set(found)) == 1
        return found[0] if is_repeated else found  # a join of two tables repeats the column

    has_fractions = any(FRACTION.fullmatch(str(id_in(document))) for document in documents)
    reader = _text_reader(documents[:SAMPLE_SIZE], given, cleaning, model.texts, id_path)

    def read(record: Record) -> tuple[str, Correction | None]:
        if (document := parsed.get(record.offset) or decoder.document(record)) is None:
            return decoder.id_of(None, record), None
        found = id_in(document)
        if file.table and isinstance(found, str):
            found = restored_id(found, record.offset, among_fractions=has_fractions)
        label, heads = _answers_in(_in_usual_form(document, label_path, model.heads))
        # Where there is none, the tickets' topic may have it.
        text = (_texts_in([document], reader).cleaned[0] or None) if reader else None
        has_id = found is not None or not text or bool(record.key)
        key = decoder.id_of(found, record) if has_id else f"{file.name}:{record.offset}"
        return key, Correction(key, label, heads, text, made, has_id)

    with file.closing_on_error():
        for record in records:
            try:
                into.put(*read(record))
            except RefusalError as refusal:
                is_blank = refusal.reason == _NO_ANSWER
                detail = "Its label is not filled in." if is_blank else refusal.detail
                into.leave_out(refusal.reason, f"in line {record.offset} of {file.name}", detail)


def _in_usual_form(document: Document, label: FieldPath, heads: Sequence[str]) -> Document:
    """A table has a column for each head, and may keep the name of the model's label field."""
    usual = document | {"label": label.find(document)}
    if usual.get("heads") is None:
        usual["heads"] = {
            key.removeprefix(_HEAD_PREFIX).removesuffix(".label"): value
            for key, value in document.items()
            if key in heads or (key.startswith(_HEAD_PREFIX) and not key.endswith(".confidence"))
        }
    return usual


def _text_reader(
    documents: list[Document],
    settings: MessageSettings,
    cleaning: Cleaning,
    own: Sequence[str],
    id_path: FieldPath,
) -> TextReader | None:
    """By the worker's rule. The fields that are named for the topic need not be a file's."""
    if not documents:
        return None
    if (named := named_paths(settings)) and _is_in(named[-1], documents):
        return TextReader(named, cleaning)
    reader = TextReader([], cleaning, own)
    # The columns are a subject and a body, with the model's own fields between them.
    columns = _texts_in(documents, reader).raw
    bodies = columns[-2:] if len(columns) > max(2, len(own)) else columns[-1:]
    # A subject alone is not what the worker read, and an ID finds the whole ticket.
    return reader if any(map(any, bodies)) or not _is_in(id_path, documents) else None


def _texts_in(documents: list[Document], reader: TextReader) -> Texts:
    """Beside a correction, a field such as "comment" is the agent's, unless it is asked for."""
    doubtful = set(names.POSSIBLE_BODIES.among(set().union(*documents)))
    sure = [{name: one[name] for name in one if name not in doubtful} for one in documents]
    return reader.read(sure, documents)


def _is_in(path: FieldPath, documents: list[Document]) -> bool:
    return any(path.find(document) is not None for document in documents)


def _read_topic(settings: Settings, cluster: Cluster, topic: str, into: Corrections) -> None:
    if cluster.describe(topic) is None:
        raise StopError(
            f"Kafka at {cluster.brokers} has no topic {topic}. Create it, check "
            "--corrections-topic, or give files with --corrections."
        )
    decoder, latest = _Decoder(settings.messages), Latest[Correction]()
    for record in read_topic(cluster, topic):
        try:
            document = decoder.document(record)
            key = decoder.id_of((document or {}).get("id"), record)
            made = Moment(record.timestamp_ms or math.inf)
            one = None if document is None else Correction(key, *_answers_in(document), made=made)
            latest.put(key, record, one)
        except RefusalError as refusal:
            into.leave_out(refusal.reason, f"at {record.place}", refusal.detail)
    for ticket_id, correction in latest.values().items():
        into.put(ticket_id, correction)
