"""A file of tickets: its records, and the settings that decode them."""

import contextlib
import logging
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, filterfalse, islice, repeat

from worker.config.settings import MessageSettings
from worker.core.records import Cleaning, Record
from worker.errors import first_few
from worker.files import mail
from worker.files.delimited import LineMender
from worker.files.fields import DEFAULT_TEXTS, SAMPLE_SIZE, Fields, fields_in_json, find_fields
from worker.files.formats import OpenFile
from worker.files.jsontext import document_of, without_pages
from worker.files.tables import (
    FRACTION,
    Columns,
    FileError,
    Notes,
    Row,
    Table,
    Wanted,
    looks_like_an_id,
    restored_id,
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
    others = [*settings.copy_field, *dict(settings.only), settings.deadline_field, *extra_fields]
    trained_on = () if settings.preset else trained_on
    return TicketFile(path, settings, list(filter(None, others)), trained_on)


class TicketFile(OpenFile):
    fields: Fields
    is_numbered: bool  # it has no IDs at all
    _entries: Iterator[Entry]

    def __init__(
        self, path: str, given: MessageSettings, others: Sequence[str], trained_on: Sequence[str]
    ) -> None:
        super().__init__(path, _wanted_columns(given, others, trained_on), given)
        self.decimal_mark = "."
        self._given, self._count = given, 0
        self._failure: FileError | UnicodeError | None = None  # met while reading ahead
        with self.closing_on_error():
            if self.table:
                self._open_table(self.table, others, trained_on)
            else:
                self._open_json(others, trained_on)

    def __iter__(self) -> Iterator[Record]:
        return (record for _, record in self.entries() if record)

    def entries(self) -> Iterator[Entry]:
        is_numbered = self.is_numbered
        with self.closing_on_error(), self._cleanup:
            for row, record in self._entries:
                if is_numbered and record and not record.is_exported:
                    if not self._can_reread and self._has_id(record):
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
            if self._failure:
                raise self._failure

    def expected_count(self) -> float | None:
        """Of entries, judging by how far the reading has got. None for a pipe."""
        share = self._share_read()
        return max(self._count, SAMPLE_SIZE * (share < 1)) / share if share else None

    def fields_to_remember(self) -> tuple[str, ...]:
        """The text fields, for a model that is trained on this file. None for the default ones."""
        if self._given.text_field:
            return self._given.text_field
        if self._given.preset:
            return tuple(path.choices[-1] for path in presets.text_paths(self._given))
        texts = self.fields.texts
        return () if set(map(names.loose, texts)) <= set(DEFAULT_TEXTS) else texts

    def prepare_for_topic(self) -> None:
        """Rows also get the names that a worker with the same settings reads. JSON is left."""
        found = [(self.fields.id, presets.id_path(self._given))]
        if not self._given.text_field:
            subject, body = presets.text_paths(self._given)
            found += (self.fields.subject, subject), (self.fields.body, body)
        for name, path in found if self.table else ():
            if name and self._columns.key_of(name) not in path.choices:
                self._columns.also_call(name, path.choices[-1])

    def _open_json(self, others: Sequence[str], trained_on: Sequence[str]) -> None:
        given = self._given
        rest, first = without_pages(self._records(), given), list[Record]()
        try:
            first.extend(islice(rest, 1 if self.is_slow else SAMPLE_SIZE))
        except (FileError, UnicodeError) as error:
            self._failure = error  # the records before it are valid
        documents = filter(None, (document_of(record, given) for record in first))
        others = [*others, *mail.ENVELOPE * self._is_mail]  # long, but never the ticket's text
        self.fields = fields = fields_in_json(documents, given, trained_on, others)
        if not given.id_field and fields.id not in (None, "id"):
            self.settings = replace(self.settings, id_field=fields.id)
        # The decoder finds the text record by record, as in a topic. But Label Studio's `data`
        # may have an `id` of its own, for which the decoder would hide it.
        if not given.text_field and fields.body in fields.texts and fields.body.startswith("data."):
            self.settings = replace(self.settings, text_field=fields.texts)
        self.is_numbered = not any(map(self._has_id, first))
        records: Iterator[Record] = chain(first, rest)
        if self.is_numbered and len(first) == SAMPLE_SIZE and self._can_reread:
            with contextlib.suppress(FileError):  # it is raised again when the reading gets there
                self.is_numbered = not any(map(self._has_id, rest))
            records = without_pages(self._records(), given)
        self._entries = zip(repeat(None), records)
        if first and (
            self.settings != given or fields.body not in (None, "text") or fields.doubts()
        ):
            self._announce()

    def _open_table(self, table: Table, others: Sequence[str], trained_on: Sequence[str]) -> None:
        given = self._given
        first = list(islice(table.rows, 1 if self.is_slow else SAMPLE_SIZE))
        paths = presets.id_path(given), *presets.text_paths(given)
        self._columns = columns = Columns(table, [*others, *(path.written for path in paths)])
        sample = {n: [v for row in first for v in columns.values(n, row)] for n in columns.places}
        repeated = [name for name, places in columns.places.items() if len(places) > 1]
        self.fields = fields = find_fields(sample, given, trained_on, others, repeated)
        self._check_names()
        self._settle_columns(first)
        numbers = (cell for name in sample if name not in columns.read for cell in sample[name])
        marks = [found[1] for found in map(_DECIMAL.fullmatch, numbers) if found]
        self.decimal_mark = max(",." if table.delimiter == ";" else ".,", key=marks.count)
        first_ids = sample[fields.id] if fields.id else []
        self.is_numbered = not any(map(looks_like_an_id, first_ids))
        table = table._replace(rows=chain(first, table.rows))
        if self.is_numbered and fields.id and self._can_reread:
            with contextlib.suppress(FileError):  # it is raised again when the reading gets there
                tickets = (row for row, is_note in self._marked_rows(table) if not is_note)
                self.is_numbered = not any(columns.values(fields.id, row) for row in tickets)
            table = self._read_table() or table
        self._entries = self._table_entries(table, any(map(FRACTION.fullmatch, first_ids)))
        if first:
            self._announce()

    def _settle_columns(self, first: list[Row]) -> None:
        """The fields that were found become columns, and the settings name them."""
        given, fields, columns = self._given, self.fields, self._columns
        columns.read += filter(None, [*fields.texts, fields.id])
        for name in fields.texts:
            if given.text_field:
                columns.joined.add(name)
            else:
                remedy = f"Rename one, or read both with --text-field {name!r}"
                columns.require_one(name, first, remedy)
        if fields.id:
            columns.require_one(fields.id, first, "Rename one")
        self._id_column = columns.places[fields.id][0] if fields.id else None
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

    def _table_entries(self, table: Table, has_fractions: bool) -> Iterator[Entry]:
        odd_rows: dict[str, list[int]] = defaultdict(list)  # the first of each kind
        column = self._id_column
        for row, is_note in self._marked_rows(table):
            if (kind := _oddity(table, row, is_note)) and len(odd_rows[kind]) <= _LISTED_ROWS:
                odd_rows[kind].append(row.number)
            if is_note:
                yield row, None
                continue
            cells = row.cells
            if column is not None and column < len(cells) and not cells[column].isdigit():
                cells = cells.copy()
                cells[column] = restored_id(
                    cells[column], row.number, among_fractions=has_fractions
                )
            yield row, self._columns.record(row._replace(cells=cells))
        for kind, numbers in odd_rows.items():
            _log.warning("%s: row %s.", kind, first_few(numbers, _LISTED_ROWS))

    def _marked_rows(self, table: Table) -> Iterator[tuple[Row, bool]]:
        """Each row below the header, and whether it is a note."""
        rows, column = table.rows, self._id_column
        texts = [n for name in self.fields.texts for n in self._columns.places[name]]
        if table.delimiter and column is not None and not self.is_slow:
            rows = LineMender(table, column, texts).mended(rows)
        return Notes(table, column, texts).marked(rows)

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(replace(self.settings, only=()), Cleaning(html=False))

    def _has_id(self, record: Record) -> bool:
        """An exported dead letter counts, since it had one or was refused for that."""
        if record.is_exported:
            return True
        if self.table and not self.settings.id_field:
            return False
        decoded = self._decoder.decode(None, record.value)
        return bool(getattr(decoded, "id", None)) or getattr(decoded, "reason", "") == "invalid_id"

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

    def _announce(self) -> None:
        fields, table = self.fields, self.table
        details = [] if self.encoding.startswith("utf") else [f"encoding {self.encoding}"]
        if table and table.sheet:
            details.append(f"sheet {table.sheet!r}")
        if table and table.above:
            details.append(f"header in row {table.header.number}")
        ids = "row numbers" if self.is_numbered else repr(fields.id or "id")
        said = f"Reading the text of {self.name} from {names.listed(fields.texts)}, IDs from {ids}"
        said += f" ({', '.join(details)})." if details else "."
        level = logging.WARNING if fields.doubts() else logging.INFO
        _log.log(level, "%s", f"{said} {fields.doubts()}".strip())


def _oddity(table: Table, row: Row, is_note: bool) -> str | None:
    if is_note:
        return "Passed over, as a heading, a total or a footer"
    if row.is_joined:
        return "Joined to the lines below it, for a line break outside quotes"
    if table.delimiter and len(row.cells) < len(table.header.cells):
        return "Has fewer cells than the header, as a line break outside quotes gives"
    return None


def _wanted_columns(
    settings: MessageSettings, others: Sequence[str], trained_on: Sequence[str]
) -> Wanted:
    """What the header of a table of tickets names."""
    needed = settings.text_field or (*trained_on, *DEFAULT_TEXTS)
    named = filter(None, [settings.id_field, *others])
    texts = [names.SUBJECTS, names.BODIES, names.POSSIBLE_BODIES]
    usual = [*texts, names.IDS, names.POSSIBLE_IDS]
    instead = [] if settings.text_field else texts
    return Wanted(needed, "--text-field", named, instead=instead, usual=usual)
