"""Labelled tickets from a file, decoded and cleaned exactly as the worker would."""

import dataclasses
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from worker.delivery.records import Rejection, Skipped, Ticket
from worker.errors import UsageError
from worker.files import FileRecord, read_records
from worker.files.fields import fields_in_json
from worker.files.json_tickets import document_of
from worker.messages.decode import Decoder
from worker.messages.paths import fields_found
from worker.messages.scalars import MAX_LABEL_CHARS, to_labels
from worker.messages.values import ValueReader
from worker.models.trained_fields import TrainedFields
from worker.settings.cleaning import Cleaning
from worker.settings.messages import MessageSettings

DEFAULT_LABEL_FIELD = "label"
_NO_MODEL = TrainedFields()
_LINES_LISTED = 5
# No record has this field, so a strange ID never costs an example.
_NO_ID = "\0"
_SEPARATORS = re.compile(r"[,;|]")

# A ticket's labels in one field. None when it lacks them; empty when no class applies.
Answer: TypeAlias = tuple[str, ...] | None


class Example(NamedTuple):
    line: int
    text: str
    answers: tuple[Answer, ...]  # one for each label field
    record: int = 0  # its place in the file, since a JSON array may have them all on one line
    id: str | None = None  # its own, or its row's number in a file that has none


@dataclass(frozen=True)
class Examples:
    rows: list[Example]
    left_out: dict[str, list[int]]  # lines, by reason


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
        self.are_labels_named = label_fields is not None
        fields = label_fields or list(filter(None, [trained_on.label, DEFAULT_LABEL_FIELD]))
        if isinstance(source, str):
            self.name = "standard input" if source == "-" else source
            tickets = read_records(source, settings, fields, trained_on.texts)
            settings, self._records = tickets.settings, list(tickets)
            self.text_fields = tickets.fields_to_remember()
        else:
            self.name = "<tickets>"
            self._records = [FileRecord(n, None, value) for n, value in enumerate(source, start=1)]
            self.text_fields = settings.text_field
            if trained_on.texts and not (settings.text_field or settings.preset):
                documents = (document_of(record, settings) for record in self._records)
                found = fields_in_json(filter(None, documents), settings, trained_on.texts, fields)
                settings = found.applied_to(settings)
        if not self._records:
            raise UsageError(f"There are no tickets in {self.name}.")
        decode = Decoder(settings, Cleaning(html=False)).decode
        self._ids = [getattr(decode(None, record.value), "id", None) for record in self._records]
        self.is_numbered = not any(self._ids)
        self._settings = dataclasses.replace(settings, id_field=_NO_ID)
        self.label_fields = tuple(label_fields or [self._first_with_labels(fields)])

    def has_labels(self) -> bool:
        return any(any(row.answers) for row in self.examples(Cleaning(), need_labels=False).rows)

    def examples(
        self, cleaning: Cleaning, *, need_labels: bool = True, further: Sequence[str] = ()
    ) -> Examples:
        """With `need_labels`, each row has some label field, and each field is in some row.

        The answers in `further` fields follow, and are never needed.
        """
        fields, needed = (*self.label_fields, *further), len(self.label_fields)
        decoder = Decoder(dataclasses.replace(self._settings, copy_field=fields), cleaning)
        rows, left_out = [], defaultdict(list)
        first_problem = None
        for place, record in enumerate(self._records, start=1):
            match decoder.decode(None, record.value, str(record.line)):
                case Ticket(text=text, fields=found):
                    answers = tuple(to_labels((found or {}).get(field)) for field in fields)
                    if answers[:needed].count(None) < needed or not need_labels:
                        ticket_id = str(record.line) if self.is_numbered else self._ids[place - 1]
                        rows.append(Example(record.line, text, answers, place, ticket_id))
                    else:
                        left_out["missing_label"].append(record.line)
                        first_problem = first_problem or self._no_label(place, fields[0])
                case Rejection(reason, detail):
                    left_out[reason].append(record.line)
                    first_problem = first_problem or f"Line {record.line}: {detail}"
                case Skipped("filtered"):
                    left_out["filtered"].append(record.line)
                case _:
                    left_out["tombstone"].append(record.line)
        if not rows:
            cause = first_problem or "Each is a deletion, or is passed over by --only."
            raise UsageError(f"No record in {self.name} can be used. {cause}")
        for number, field in enumerate(self.label_fields):
            if need_labels and all(row.answers[number] is None for row in rows):
                cause = self._no_label(rows[0].record, field)
                raise UsageError(f"No ticket in {self.name} has {field}. {cause}")
        rows, replaced = self._latest_of_each_id(rows)
        return Examples(rows, {**left_out, **({"repeated_id": replaced} if replaced else {})})

    def _first_with_labels(self, fields: Sequence[str]) -> str:
        """The model's own comes first: in a spreadsheet from `classify`, `label` is its guess."""
        settings = dataclasses.replace(self._settings, copy_field=tuple(fields))
        decode = Decoder(settings, Cleaning(html=False)).decode
        for field in fields:
            found = (getattr(decode(None, r.value, "1"), "fields", None) for r in self._records)
            if any(field in copied for copied in found if copied):
                return field
        return fields[0]

    def _latest_of_each_id(self, rows: list[Example]) -> tuple[list[Example], list[int]]:
        """With the lines of the rows that a later one replaces."""
        keys: list[object] = [self._ids[row.record - 1] or row.record for row in rows]
        with_texts: list[object] = [(key, row.text) for key, row in zip(keys, rows, strict=True)]
        if 2 * len(set(keys)) < len(set(with_texts)):
            keys = with_texts  # the ID is a customer's or a conversation's, and no ticket's
        kept = {key: row.record for key, row in zip(keys, rows, strict=True)}
        places = set(kept.values())
        replaced = [row.line for row in rows if row.record not in places]
        return [row for row in rows if row.record in places], replaced

    def _no_label(self, place: int, field: str) -> str:
        record = self._records[place - 1]
        document = ValueReader(self._settings).read(record.value or b"{}", False)
        return (
            f"Line {record.line} has no label of up to {MAX_LABEL_CHARS} characters in "
            f"{field}; set --label-field (fields found: {fields_found(document)})."
        )


def head_name(label_field: str) -> str:
    """A label or a correction keeps a head's answer under `heads`, which is no part of its name."""
    if label_field.startswith("heads."):
        return label_field.removeprefix("heads.").removesuffix(".label")
    return label_field


def split_cells(cells: Sequence[str], whole: Container[str] = ()) -> tuple[str, ...]:
    """A spreadsheet holds several labels in one cell. Those `loose` in `whole` are not split."""
    parts = ([cell] if loose(cell) in whole else _SEPARATORS.split(cell) for cell in cells)
    return tuple(label.strip() for part in parts for label in part if label.strip())


def describe_left_out(left_out: dict[str, list[int]]) -> list[str]:
    return [
        f"Left out {len(lines):,} for {reason} ({list_lines(lines)})."
        + (" Of rows with one ID, the last counts." if reason == "repeated_id" else "")
        for reason, lines in left_out.items()
    ]


def list_lines(lines: Sequence[int]) -> str:
    listed = ", ".join(map(str, lines[:_LINES_LISTED]))
    more = " and more" if len(lines) > _LINES_LISTED else ""
    return f"line{'s' if len(lines) > 1 else ''} {listed}{more}"


def loose(text: str) -> str:
    """What stays the same when only case, spacing and Unicode's form differ."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def usual_spellings(labels: Iterable[str]) -> dict[str, str]:
    """From each label to its commonest spelling, so that `Billing` and `billing` are one class."""
    usual: dict[str, str] = {}
    counts = Counter(labels).most_common()
    return {label: usual.setdefault(loose(label), label) for label, _ in counts}
