"""Labelled tickets from a file, decoded and cleaned exactly as the worker would."""

import pickle
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, islice
from operator import attrgetter, getitem
from typing import Any, NamedTuple

import numpy as np

from worker.config.settings import MessageSettings
from worker.core.records import Cleaning, Decoded, Record, Rejection, Skipped, Ticket, Tombstone
from worker.errors import UsageError, first_few
from worker.files import read_records
from worker.messages.decode import Decoder
from worker.messages.envelopes import ValueReader
from worker.messages.jsonvalue import MAX_LABEL_CHARS, to_labels
from worker.messages.names import fields_found
from worker.models.folder import TrainedFields
from worker.training.label_cells import Answer, labels_in, loose, read_column

_MAX_HEADS = 32
DEFAULT_LABEL_FIELD = "label"
_NO_MODEL = TrainedFields()
_LINES_LISTED = 5
_NO_ID = "\0"  # no record has this field, or this ID
_BAD_IDS = ("invalid_id", "missing_id")  # which cost no example
_PACK_SIZE = 1000
_PATHS = {DEFAULT_LABEL_FIELD: "label|annotations.-1.result"}  # or as Label Studio exports it
# What `classify` writes beside its answer, which is `model_label` if the file had a `label`.
_GUESS_MARKS = ("confidence", "needs_review", "model_label")
_FLAGS = {"0", "1", "true", "false"}
# How an export marks a deleted ticket, with no preset to say so.
_DELETED, _STATUS = "deleted|Deleted|is_deleted|IsDeleted|__deleted", "status|Status"


class Example(NamedTuple):
    line: int
    text: str
    answers: tuple[Answer, ...]  # one for each label field
    record: int = 0  # its place in the file, since a JSON array may have them all on one line
    id: str | None = None  # its own, or its row's number in a file that has none


@dataclass
class Examples:
    rows: list[Example]
    left_out: dict[str, list[int]]  # lines, by reason
    on_labels: list[str]  # warnings on how they were read

    def warnings(self) -> list[str]:
        return self.on_labels + [
            f"Left out {len(lines):,} for {reason} ({list_lines(lines)})."
            + (" Of rows with one ID, the last counts." if reason == "repeated_id" else "")
            for reason, lines in self.left_out.items()
        ]

    def keep(self, wanted: Callable[[Example], object], reason: str) -> None:
        """Leaves out the other rows."""
        if lines := [row.line for row in self.rows if not wanted(row)]:
            self.left_out.setdefault(reason, []).extend(lines)
            self.rows = list(filter(wanted, self.rows))


class LabelledFile:
    """Read once, since it may be a pipe, and decoded for each model by that model's rules."""

    def __init__(
        self,
        source: str | list[bytes],
        settings: MessageSettings,
        label_fields: Sequence[str] | None,
        trained_on: TrainedFields = _NO_MODEL,
    ) -> None:
        """`source` is a path, or each ticket's JSON. With no `label_fields`, the model's serves."""
        if label_fields is not None:
            _check_label_fields(label_fields)
        self.are_labels_named = label_fields is not None
        fields = label_fields or list(filter(None, [trained_on.label, DEFAULT_LABEL_FIELD]))
        if isinstance(source, str):
            tickets = read_records(source, settings, fields, trained_on.texts)
            self.name, self.text_fields = tickets.name, tickets.fields_to_remember()
            settings, self._packs = tickets.settings, _packed(tickets)
        else:
            self.name, self.text_fields = "<tickets>", settings.text_field
            self._packs = _packed(Record.numbered(*pair) for pair in enumerate(source, start=1))
        if not self._packs:
            raise UsageError(f"There are no tickets in {self.name}.")
        self._settings, self._trained_texts = settings, trained_on.texts
        self.is_numbered = False  # known once `examples` has run
        self.label_fields = tuple(label_fields or [self._first_with_labels(fields)])

    def has_labels(self) -> bool:
        return any(any(row.answers) for row in self.examples(Cleaning(), need_labels=False).rows)

    def examples(
        self,
        cleaning: Cleaning,
        *,
        need_labels: bool = True,
        additional: Sequence[str] = (),
        classes: Collection[str] = (),
    ) -> Examples:
        """With `need_labels`, each row has some label field, and each field is in some row.

        The answers in `additional` fields follow, and are never needed. `classes` are known to be
        such, even one that looks like a placeholder.
        """
        fields, needed = (*self.label_fields, *additional), len(self.label_fields)
        examples = self._decode(cleaning, fields, need_labels)
        _read_answers(examples, fields, classes)
        for number, field in enumerate(self.label_fields):
            if need_labels and all(row.answers[number] is None for row in examples.rows):
                cause = self._no_label(examples.rows[0].record, field)
                raise UsageError(f"No ticket in {self.name} has {field}. {cause}")
        if need_labels:
            examples.keep(lambda row: row.answers[:needed].count(None) < needed, "missing_label")
        _keep_latest_of_each_id(examples)
        return examples

    def _decode(self, cleaning: Cleaning, fields: Sequence[str], need_labels: bool) -> Examples:
        """Every ticket that the file does not go on to delete."""
        paths = [_PATHS.get(field, field) for field in fields]
        may_be_guess = not self.are_labels_named and fields[0] == DEFAULT_LABEL_FIELD
        rows, left_out, guesses = [], defaultdict(list), 0
        shared: dict[tuple[Answer, ...], tuple[Answer, ...]] = {}
        deleted_at: dict[str | None, int] = {}
        cause, unread = None, Counter[str]()
        marks = (_DELETED, _STATUS, *(_GUESS_MARKS if may_be_guess else ()))
        marks = tuple(mark for mark in marks if {*mark.split("|")}.isdisjoint(fields))
        decoded = self._decoded(cleaning, (*paths, *marks))
        for place, (line, content) in enumerate(decoded, start=1):
            match content:
                case Ticket(id=ticket_id, text=text, fields=copied):
                    found = copied or {}
                    unread[content.unread] += 1
                    if may_be_guess and _is_guess(found):
                        found, guesses = {}, guesses + 1
                    answers = tuple(labels_in(found.get(path)) for path in paths)
                    own_id = None if ticket_id == _NO_ID else ticket_id
                    answers = shared.setdefault(answers, answers)
                    if not _is_marked_deleted(copied or {}):
                        rows.append(Example(line, text, answers, place, own_id))
                        continue
                    left_out["deleted"].append(line)
                    deleted_at[own_id or _NO_ID] = place
                case Rejection(reason, detail):
                    left_out[reason].append(line)
                    cause = cause or f"Line {line}: {detail}"
                case Tombstone(ticket_id):
                    deleted_at[ticket_id] = place
                    left_out["tombstone"].append(line)
                case Skipped(reason):
                    left_out[reason].append(line)
        is_chosen = self._settings.text_field or self._settings.preset or self._trained_texts
        for name, _ in () if is_chosen else unread.most_common(1):
            if name and not name.startswith(tuple(fields)):
                raise UsageError(
                    f"Only the subjects in {self.name} would be read, and {name} holds text too. "
                    "Name each field to read with --text-field."
                )
        examples = Examples(rows, dict(left_out), self._on_guesses(guesses, need_labels))
        examples.keep(lambda row: row.record > deleted_at.get(row.id, 0), "deleted")
        if not examples.rows:
            cause = cause or "Each is deleted, or is passed over by --only."
            raise UsageError(f"No record in {self.name} can be used. {cause}")
        self.is_numbered = not any(row.id for row in rows)
        for place, row in enumerate(examples.rows if self.is_numbered else ()):
            examples.rows[place] = row._replace(id=str(row.line))
        return examples

    def _records(self) -> Iterator[Record]:
        for pack in self._packs:
            for line, key, value, headers in pickle.loads(zlib.decompress(pack)):
                yield Record("", 0, line, None, key, value, headers, fallback_id=_NO_ID)

    def _decoded(self, cleaning: Cleaning, paths: Sequence[str]) -> Iterator[tuple[int, Decoded]]:
        settings = replace(self._settings, copy_field=tuple(paths), tombstones="pass")
        decoder = partial(Decoder, cleaning=cleaning, trained_on=self._trained_texts)
        without_ids = decoder(replace(settings, id_field=_NO_ID))
        for record, content in decoder(settings).each(self._records()):
            if isinstance(content, Rejection) and content.reason in _BAD_IDS:
                [(_, content)] = without_ids.each([replace(record, key=None)])
            yield record.offset, content

    def _on_guesses(self, count: int, need_labels: bool) -> list[str]:
        said = (
            f"The {count:,} labels in {self.name} are a model's own answers, from `classify`, and "
            "do not count. If people have checked them, add --label-field label."
        )
        if count and need_labels:
            raise UsageError(said)
        return [said] if count else []

    def _first_with_labels(self, fields: Sequence[str]) -> str:
        """The model's own comes first: in a spreadsheet from `classify`, `label` is its guess."""
        for field in fields if len(fields) > 1 else ():
            decoded = self._decoded(Cleaning(html=False), [_PATHS.get(field, field)])
            if any(getattr(content, "fields", None) for _, content in decoded):
                return field
        return fields[0]

    def _no_label(self, place: int, field: str) -> str:
        record = next(islice(self._records(), place - 1, None))
        document = ValueReader(self._settings).read(record.value or b"{}")
        flags = [name for name, found in document.items() if {*(to_labels(found) or "?")} <= _FLAGS]
        one_hot = (
            " If the classes are one-hot columns of 0 and 1, put their names in one column, or "
            "give each as a --label-field, for a head of its own."
        )
        one_hot = one_hot if len(flags) > 2 else ""
        return (
            f"Line {record.offset} has no label of up to {MAX_LABEL_CHARS} characters in {field}; "
            f"set --label-field (fields found: {fields_found(document)}).{one_hot}"
        )


def _packed(records: Iterable[Record]) -> list[bytes]:
    """To be read several times, in less memory than their file takes."""
    rows, packs = map(attrgetter("offset", "key", "value", "headers"), records), []
    while pack := list(islice(rows, _PACK_SIZE)):
        packs.append(zlib.compress(pickle.dumps(pack), 1))
    return packs


def _is_marked_deleted(found: Mapping[str, Any]) -> bool:
    is_flagged = str(found.get(_DELETED)).lower() in ("true", "1", "yes")
    return is_flagged or str(found.get(_STATUS)).lower() == "deleted"


def _is_guess(found: Container[str]) -> bool:
    return [mark in found for mark in _GUESS_MARKS] == [True, True, False]


def _read_answers(examples: Examples, fields: Sequence[str], classes: Collection[str]) -> None:
    found = {row.answers for row in examples.rows}
    meanings = []
    for number, field in enumerate(fields):
        meaning, warnings = read_column({a[number] for a in found}, field, classes)
        meanings.append(meaning)
        examples.on_labels += warnings
    read = {answers: tuple(map(getitem, meanings, answers)) for answers in found}
    for place, row in enumerate(examples.rows):
        if read[row.answers] != row.answers:
            examples.rows[place] = row._replace(answers=read[row.answers])


def _keep_latest_of_each_id(examples: Examples) -> None:
    repeats = are_repeated(row.id or row.record for row in examples.rows)
    rows = list(compress(examples.rows, repeats))
    single_count = len(examples.rows) - len(rows)
    id_count = single_count + len({row.id for row in rows})
    # Such an ID is a customer's or a conversation's, and no ticket's.
    is_shared = 2 * id_count < single_count + len({(row.id, row.text) for row in rows})

    def key(row: Example) -> object:
        return row.id or row.record, is_shared and row.text

    latest = {key(row): row for row in rows}
    examples.keep(lambda row: latest.get(key(row), row) is row, "repeated_id")


def are_repeated(keys: Iterable[object]) -> np.ndarray:
    """Whether each equals another, by its hash: a set of them would double a file's memory."""
    hashes = np.fromiter(map(hash, keys), np.int64)
    ordered = np.sort(hashes)
    return np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]])


def head_name(label_field: str) -> str:
    """A label or a correction keeps a head's answer under `heads`, which is no part of its name."""
    if label_field.startswith("heads."):
        return label_field.removeprefix("heads.").removesuffix(".label")
    return label_field


def list_lines(lines: Sequence[int]) -> str:
    return f"line{'s' if len(lines) > 1 else ''} {first_few(lines, _LINES_LISTED)}"


def _check_label_fields(fields: Sequence[str]) -> None:
    if not 1 <= len(fields) <= _MAX_HEADS:
        raise UsageError(f"--label-field: expected 1 to {_MAX_HEADS} fields, got {len(fields)}")
    (name, uses), *_ = (names := Counter(loose(head_name(f)) for f in fields)).most_common()
    if "" in names:
        raise UsageError("--label-field is empty. Name a column or a dotted path.")
    if uses > 1:
        raise UsageError(f"--label-field names {name} twice. Name each field once.")
