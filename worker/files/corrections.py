"""The corrections in a file of any format, with their tickets' text where it has that too."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from worker.delivery.records import Record, Rejection, Tombstone
from worker.files import names
from worker.files.columns import Columns, IdSpelling
from worker.files.fields import DEFAULT_TEXTS, SAMPLE_SIZE, Fields, fields_in_json
from worker.files.formats import OpenFile
from worker.files.header import Wanted
from worker.files.record import Table
from worker.messages import presets
from worker.messages.corrections import Correction, CorrectionDecoder, answers_in
from worker.messages.paths import FieldPath
from worker.messages.refusal import RefusalError
from worker.messages.text import TextReader
from worker.settings.cleaning import Cleaning
from worker.settings.messages import MessageSettings

Document: TypeAlias = dict[str, Any]
_Row: TypeAlias = tuple[Record, Document | Rejection | None]  # a record's offset is its line
_HEAD_PREFIX = "heads."


class ModelFields(NamedTuple):
    """What a model knows of its tickets' fields, by which a file may also name its columns."""

    texts: Sequence[str] = ()
    label: str | None = None
    heads: Sequence[str] = ()  # those after the first


class CorrectionFile:
    """Raises StopError. A row that has text and no ID gets one made of the file and the line."""

    def __init__(
        self, path: str, settings: MessageSettings, cleaning: Cleaning, model: ModelFields
    ) -> None:
        self._settings, self._model = settings, model
        self._decoder = CorrectionDecoder(settings)
        self._has_label_field = False
        self._labels = [*filter(None, ["label", "labels", model.label])]
        answers = [*self._labels, *model.heads, *(_HEAD_PREFIX + name for name in model.heads)]
        others = [names.IDS, names.SUBJECTS, names.BODIES]
        file = OpenFile(path, Wanted(answers, "a new heading", others=others), settings)
        self.name = file.name
        with file.closing_on_error():
            if file.is_json:
                self._rows = list(self._json_rows(file))
            else:
                self._rows = self._table_rows(table, answers) if (table := file.table()) else []
        file.close()
        documents = [found for _, found in self._rows[:SAMPLE_SIZE] if isinstance(found, dict)]
        usual = self._usual_fields(documents)
        self._id = self._id_path(documents, usual)
        paths = self._text_paths(documents, usual)
        self._text = TextReader(paths, cleaning) if paths else None

    def __iter__(self) -> Iterator[tuple[int, Correction | Tombstone | Rejection]]:
        """With each one's line."""
        for record, found in self._rows:
            try:
                if found is None:
                    yield record.offset, Tombstone(self._decoder.id_of(None, record))
                elif isinstance(found, Rejection):
                    yield record.offset, found
                else:
                    yield record.offset, self._correction(record, found)
            except RefusalError as refusal:
                yield record.offset, Rejection(refusal.reason, refusal.detail)

    def _correction(self, record: Record, document: Document) -> Correction:
        label, heads = answers_in(self._in_usual_form(document))
        try:
            text = self._text.read(document) if self._text else None
        except RefusalError:
            text = None  # the tickets' topic may have it
        found = self._id.find(document)
        if found is None and text and not record.key:
            return Correction(f"{self.name}:{record.offset}", label, heads, text)
        return Correction(self._decoder.id_of(found, record), label, heads, text)

    def _in_usual_form(self, document: Document) -> Document:
        """A table has a column for each head, and may keep the name of the model's label field."""
        usual = {key: document.get(key) for key in ("label", "labels", "heads")}
        if self._model.label and not self._has_label_field:
            usual["label"] = FieldPath(self._model.label).find(document)
        if usual["heads"] is None:
            usual["heads"] = {
                key.removeprefix(_HEAD_PREFIX).removesuffix(".label"): value
                for key, value in document.items()
                if key in self._model.heads
                or (key.startswith(_HEAD_PREFIX) and not key.endswith(".confidence"))
            }
        return usual

    def _json_rows(self, file: OpenFile) -> Iterator[_Row]:
        for line in file.records():
            record = Record("", 0, line.line, None, line.key, line.value, line.headers)
            try:
                document = self._decoder.document(record)
            except RefusalError as refusal:
                yield record, Rejection(refusal.reason, refusal.detail)
            else:
                self._has_label_field |= "label" in (document or ())
                yield record, document

    def _table_rows(self, table: Table, answers: Sequence[str]) -> list[_Row]:
        settings = self._settings
        paths = [presets.id_path(settings), *presets.text_paths(settings)]
        paths += map(FieldPath, [*answers, "id", *self._model.texts])
        columns = Columns(table, [choice for path in paths for choice in path.choices])
        self._has_label_field = bool(columns.named("label"))
        rows = [row for row in table.rows if row.cells != table.header.cells]
        documents: list[Document] = list(map(columns.document, rows))
        path = self._id_path(documents, self._usual_fields(documents[:SAMPLE_SIZE]))
        cells = [path.find(document) for document in documents]
        spelling = IdSpelling([cell for cell in cells if isinstance(cell, str)])
        for row, document, cell in zip(rows, documents, cells, strict=True):
            if isinstance(cell, str):
                document["id"] = spelling.restored(cell, row.number)
        records = (Record("", 0, row.number, None, None, None) for row in rows)
        return list(zip(records, documents, strict=True))

    def _usual_fields(self, documents: list[Document]) -> Fields:
        plain = replace(self._settings, preset=None, id_field=None, text_field=())
        return fields_in_json(documents, plain, (), [*self._labels, *self._model.heads])

    def _id_path(self, documents: list[Document], usual: Fields) -> FieldPath:
        paths = [FieldPath("id"), presets.id_path(self._settings), FieldPath(usual.id or "id")]
        return next((path for path in paths if _is_in(path, documents)), paths[0])

    def _text_paths(self, documents: list[Document], usual: Fields) -> list[FieldPath]:
        """The first choice that has its body, since a subject alone is not what the worker read."""
        # Beside a correction, a "comment" is the agent's.
        sure = [name for name in usual.texts if not names.POSSIBLE_BODIES.among([name])]
        is_told = self._settings.text_field or self._settings.preset
        choices = [presets.text_paths(self._settings) if is_told else []]
        choices += ([*map(FieldPath, x)] for x in (self._model.texts, DEFAULT_TEXTS, sure))
        return next((paths for paths in choices if paths and _is_in(paths[-1], documents)), [])


def _is_in(path: FieldPath, documents: list[Document]) -> bool:
    return any(path.find(document) is not None for document in documents)
