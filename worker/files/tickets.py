"""A file of tickets: its records, and the settings that decode them."""

import contextlib
import logging
import re
import shlex
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, filterfalse, islice, repeat
from typing import Any

import orjson

from worker.config.settings import MessageSettings
from worker.core.records import Cleaning, Record
from worker.files import mail
from worker.files.delimited import LineMender
from worker.files.fields import DEFAULT_TEXTS, SAMPLE_SIZE, Fields, fields_in_json, find_fields
from worker.files.formats import OpenFile
from worker.files.jsontext import document_of, without_pages
from worker.files.tables import (
    Columns,
    FileError,
    IdSpelling,
    Notes,
    Row,
    Table,
    Wanted,
    looks_like_an_id,
)
from worker.messages import names, presets
from worker.messages.decode import Decoder
from worker.messages.names import FieldPath

# A table's row, with its record unless it is a note; or a JSON file's record, with no row.
Entry = tuple[Row | None, Record | None]

_LISTED_ROWS = 5
_DECIMAL = re.compile(r"\W*(?:\d+|\d{1,3}(?:[.,\s']\d{3})+)([.,])(?:\d{1,2}|\d{4,})\W*")

_log = logging.getLogger(__name__)


def read_records(
    path: str,
    settings: MessageSettings,
    extra_fields: Sequence[str] = (),
    trained_on: Sequence[str] = (),
) -> "TicketFile":
    """`-` is standard input. Raises StopError, also later, where the rest cannot be read.

    Decode each record with the file's `settings`, which name the fields that were found. A row
    becomes a JSON object, in which a column that differs only in form from a field in `settings`
    or `extra_fields` has that field's name. A bad line of JSON Lines is passed on, for the decoder
    to refuse. `trained_on` holds a model's own text fields.
    """
    trained_on = () if settings.preset else trained_on
    others = [*settings.copy_field, *dict(settings.only), settings.deadline_field, *extra_fields]
    named = list(filter(None, others))
    file = OpenFile(path, _wanted_columns(settings, named, trained_on), settings)
    named += mail.ENVELOPE * file.is_mail  # long, but never the ticket's text
    with file.closing_on_error():
        table = file.table()
        return (_TableTickets if table else _JsonTickets)(file, table, settings, named, trained_on)


class TicketFile(ABC):
    fields: Fields
    settings: MessageSettings
    decimal_mark = "."
    _first: list[Any]  # rows or records, which were read ahead

    def __init__(
        self,
        file: OpenFile,
        table: Table | None,
        settings: MessageSettings,
        other_fields: Sequence[str],
        trained_on: Sequence[str],
    ) -> None:
        self.name, self.table, self.is_slow = file.name, table, file.source.is_slow
        self._file, self._given = file, settings
        self._count = 0
        self._find_fields(1 if self.is_slow else SAMPLE_SIZE, other_fields, trained_on)
        is_empty, self.is_numbered = not self._first, not self._has_ids()
        is_found = self.settings != settings or self.fields.body not in (None, "text")
        if not is_empty and (table or is_found or self.fields.doubts()):
            self._announce()

    def __iter__(self) -> Iterator[Record]:
        return (record for _, record in self.entries() if record)

    def entries(self) -> Iterator[Entry]:
        is_numbered = self.is_numbered
        with self._file.closing_on_error():
            for row, record in self._entries():
                if is_numbered and record and not record.is_exported:
                    if not self._file.source.can_reread and self._has_id(record):
                        is_numbered = False
                        _log.warning(
                            "Line %d has an ID, so the records from there on are not numbered. "
                            "Check that those above it have not taken another's ID.",
                            record.offset,
                        )
                    else:
                        record.fallback_id = str(record.offset)
                self._count += 1
                yield row, record
        self._file.close()

    def expected_count(self) -> float | None:
        """Of entries, judging by how far the reading has got. None for a pipe."""
        share = self._file.share_read()
        return max(self._count, SAMPLE_SIZE * (share < 1)) / share if share else None

    def fields_to_remember(self) -> tuple[str, ...]:
        """The text fields, for a model that is trained on this file. None for the default ones."""
        if self._given.text_field:
            return self._given.text_field
        if self._given.preset:
            return tuple(path.choices[-1] for path in presets.text_paths(self._given))
        texts = self.fields.texts
        return () if set(map(names.loose, texts)) <= set(DEFAULT_TEXTS) else texts

    def prepare_for_topic(self) -> None:  # noqa: B027  # JSON is sent as it is
        """For a worker that was given the same settings as this reader."""

    @abstractmethod
    def _find_fields(self, count: int, others: Sequence[str], trained_on: Sequence[str]) -> None:
        """From the first `count` records."""

    @abstractmethod
    def _entries(self) -> Iterator[Entry]: ...

    @abstractmethod
    def _has_id(self, record: Record) -> bool: ...

    @abstractmethod
    def _has_ids(self) -> bool: ...

    def _announce(self) -> None:
        fields, table, encoding = self.fields, self.table, self._file.encoding
        details = [] if encoding.startswith("utf") else [f"encoding {encoding}"]
        if table and table.sheet:
            details.append(f"sheet {table.sheet!r}")
        if table and table.above:
            details.append(f"header in row {table.header.number}")
        ids = "row numbers" if self.is_numbered else repr(fields.id or "id")
        said = f"Reading the text of {self.name} from {names.listed(fields.texts)}, IDs from {ids}"
        said += f" ({', '.join(details)})." if details else "."
        level = logging.WARNING if fields.doubts() else logging.INFO
        _log.log(level, "%s", f"{said} {fields.doubts()}".strip())


class _JsonTickets(TicketFile):
    def _find_fields(self, count: int, others: Sequence[str], trained_on: Sequence[str]) -> None:
        self._rest = without_pages(self._file.records(), self._given)
        self._first = []
        self._failure: FileError | UnicodeError | None = None
        try:
            self._first.extend(islice(self._rest, count))
        except (FileError, UnicodeError) as error:
            self._failure = error  # the records before it are valid
        documents = filter(None, (document_of(record, self._given) for record in self._first))
        self.fields = fields_in_json(documents, self._given, trained_on, others)
        self.settings = self.fields.applied_to(self._given)
        self._decoder = Decoder(replace(self.settings, only=()), Cleaning(html=False))

    def _entries(self) -> Iterator[Entry]:
        yield from zip(repeat(None), self._first)
        if self._failure:
            raise self._failure
        yield from zip(repeat(None), self._rest)

    def _has_id(self, record: Record) -> bool:
        """An exported dead letter counts, since it had one or was refused for that."""
        if record.is_exported:
            return True
        decoded = self._decoder.decode(None, record.value)
        return bool(getattr(decoded, "id", None)) or getattr(decoded, "reason", "") == "invalid_id"

    def _has_ids(self) -> bool:
        found = any(map(self._has_id, self._first))
        if not found and len(self._first) == SAMPLE_SIZE and self._file.source.can_reread:
            with contextlib.suppress(FileError):  # it is raised again when the reading gets there
                found = any(map(self._has_id, self._rest))
            self._first, self._rest = [], without_pages(self._file.records(), self._given)
        return found


class _TableTickets(TicketFile):
    table: Table

    def prepare_for_topic(self) -> None:
        """Rows also get the names that it reads."""
        found = [(self.fields.id, presets.id_path(self._given))]
        if not self._given.text_field:
            subject, body = presets.text_paths(self._given)
            found += (self.fields.subject, subject), (self.fields.body, body)
        for name, path in found:
            if name and self._columns.key_of(name) not in path.choices:
                self._columns.also_call(name, path.choices[-1])

    def _find_fields(self, count: int, others: Sequence[str], trained_on: Sequence[str]) -> None:
        given = self._given
        self._first = first = list(islice(self.table.rows, count))
        paths = [*map(FieldPath, others), presets.id_path(given), *presets.text_paths(given)]
        self._columns = columns = Columns(self.table, [c for path in paths for c in path.choices])
        sample = {n: [v for row in first for v in columns.values(n, row)] for n in columns.places}
        repeated = [name for name, places in columns.places.items() if len(places) > 1]
        self.fields = fields = find_fields(sample, given, trained_on, others, repeated)
        self._check_names()
        columns.read += filter(None, [*fields.texts, fields.id])
        numbers = (cell for name in sample if name not in columns.read for cell in sample[name])
        marks = [found[1] for found in map(_DECIMAL.fullmatch, numbers) if found]
        self.decimal_mark = max(",." if self.table.delimiter == ";" else ".,", key=marks.count)
        for name in fields.texts:
            if given.text_field:
                columns.joined.add(name)
            else:
                remedy = f"Rename one, or read both with --text-field {name!r}"
                columns.require_one(name, first, remedy)
        if fields.id:
            columns.require_one(fields.id, first, "Rename one")
        self._id_column = columns.places[fields.id][0] if fields.id else None
        self._first_ids = sample[fields.id] if fields.id else []
        # Where a row's body is empty, the next usual name serves, as in a topic.
        bodies = dict.fromkeys([fields.body, *names.BODIES.among(fields.other_texts)])
        each = (filter(None, bodies) if name == fields.body else [name] for name in fields.texts)
        texts = tuple("|".join(map(columns.key_of, choices)) for choices in each)
        # A lone subject is left to the decoder, which doubts it only if nobody named it.
        is_doubted = fields.texts == (fields.subject,) and fields.other_texts and not given.preset
        self.settings = replace(
            given,
            id_field=given.id_field or (fields.id and columns.key_of(fields.id)),
            text_field=given.text_field or (() if is_doubted else texts),
        )

    def _entries(self) -> Iterator[Entry]:
        odd_rows: dict[str, list[int]] = defaultdict(list)  # the first of each kind
        spelling, column = IdSpelling(self._first_ids), self._id_column
        for row, is_note in self._marked_rows():
            if (kind := self._oddity(row, is_note)) and len(odd_rows[kind]) <= _LISTED_ROWS:
                odd_rows[kind].append(row.number)
            if is_note:
                yield row, None
                continue
            cells = row.cells
            if column is not None and column < len(cells) and not cells[column].isdigit():
                cells = cells.copy()
                cells[column] = spelling.restored(cells[column], row.number)
            yield row, self._columns.record(row._replace(cells=cells))
        for kind, numbers in odd_rows.items():
            more = " and more" if len(numbers) > _LISTED_ROWS else ""
            _log.warning("%s: row %s%s.", kind, ", ".join(map(str, numbers[:_LISTED_ROWS])), more)

    def _marked_rows(self) -> Iterator[tuple[Row, bool]]:
        """Each row below the header, and whether it is a note."""
        table, column = self.table, self._id_column
        texts = [n for name in self.fields.texts for n in self._columns.places[name]]
        rows: Iterator[Row] = chain(self._first, table.rows)
        if table.delimiter and column is not None and not self.is_slow:
            rows = LineMender(table, column, texts).mended(rows)
        return Notes(table, column, texts).marked(rows)

    def _oddity(self, row: Row, is_note: bool) -> str | None:
        if is_note:
            return "Passed over, as a heading, a total or a footer"
        if row.is_joined:
            return "Joined to the lines below it, for a line break outside quotes"
        if self.table.delimiter and len(row.cells) < len(self.table.header.cells):
            return "Has fewer cells than the header, as a line break outside quotes gives"
        return None

    def _has_id(self, record: Record) -> bool:
        return self.settings.id_field is not None and (
            FieldPath(self.settings.id_field).find(orjson.loads(record.value or b"")) is not None
        )

    def _has_ids(self) -> bool:
        found = any(map(looks_like_an_id, self._first_ids))
        if not found and (name := self.fields.id) and self._file.source.can_reread:
            with contextlib.suppress(FileError):  # it is raised again when the reading gets there
                tickets = (row for row, is_note in self._marked_rows() if not is_note)
                found = any(self._columns.values(name, row) for row in tickets)
            self._first, self.table = [], self._file.table() or self.table
        return found

    def _check_names(self) -> None:
        given, found = self._given, names.listed(self._columns.places)
        named = {
            "--id-field": [given.id_field] if given.id_field else [],
            "--text-field": given.text_field,
            "--only": list(dict(given.only)),
        }
        for flag, fields in named.items():
            for path in map(FieldPath, filterfalse(self._columns.has, fields)):
                problem = f"no column is named {path} (found: {found}). Check {flag}"
                raise FileError(problem, is_wrong_call=True)
        if self.fields.missed_bodies:
            subject, missed = self.fields.texts[0], self.fields.missed_bodies
            both = shlex.join(["--text-field", subject, "--text-field", missed[0]])
            raise FileError(
                f"{subject!r} is only a subject, and {names.listed(missed)} may hold the rest. "
                f"Name each column to read, as in `{both}`"
            )
        if not self.fields.texts:
            raise FileError(
                f"no column seems to hold the text (found: {found}). Name it with --text-field"
            )
        # These change no answer, and the settings may be those of a topic.
        for field in filter(None, [*given.copy_field, given.deadline_field]):
            if not self._columns.has(field):
                _log.warning("No column is named %s (found: %s), so it is empty", field, found)


def _wanted_columns(
    settings: MessageSettings, other_fields: Sequence[str], trained_on: Sequence[str]
) -> Wanted:
    """What the header of a table of tickets names."""
    texts = settings.text_field or (*trained_on, "subject", "text")
    usual = [names.SUBJECTS, names.BODIES, names.POSSIBLE_BODIES]
    named = [names.Names(*FieldPath(f).choices) for f in (settings.id_field, *other_fields) if f]
    others = [names.IDS, names.POSSIBLE_IDS, *named]
    if settings.text_field:
        usual, others = [], usual + others
    needed = dict.fromkeys(choice for path in texts for choice in FieldPath(path).choices)
    return Wanted(list(needed), "--text-field", usual, others)
