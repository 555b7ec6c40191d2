"""A file of tickets written again as a table, with columns for the answers."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

from worker.core.records import Record
from worker.files.jsontext import document_of
from worker.files.notes import PASSED_OVER
from worker.files.tables import Row
from worker.files.tickets import TicketFile
from worker.files.writer import Cell, as_number, format_of, require_room_in_sheet, write_table
from worker.messages import jsonvalue, names
from worker.text.atlassian import atlassian_to_text

_FIRST = ("label", "confidence", "needs_review")
_LAST = ("review_reasons", "language", "error", "error_detail")
_OCCASIONAL = ("labels", "sensitive", "because")
_EXACT_NUMBERS = 10**15  # in a spreadsheet


class LabelledCopy:
    """Rows wait in `spool`, on disk, since the last one may still add a column."""

    def __init__(self, tickets: TicketFile, path: str, spool: IO[bytes]) -> None:
        self.row_count = 0
        self._tickets, self._path, self._spool = tickets, path, spool
        self._is_workbook = format_of(path) == "xlsx"
        self._header = list(tickets.table.header.cells) if tickets.table else []
        self._is_from_text = bool(tickets.table and tickets.table.delimiter)
        self._id_columns = [n for n, name in enumerate(self._header) if name == tickets.fields.id]
        self._json_columns: dict[str, int] = {}
        self._answer_columns = dict.fromkeys(_FIRST)

    def add(self, row: Row | None, record: Record | None, line: Mapping[str, Any]) -> None:
        """An entry of the file, with the line that `classify` prints for it, if any."""
        self.row_count += 1
        cells: Sequence[Cell]
        if row:
            number, cells = row.number, self._table_cells(row)
        else:
            assert record
            number, cells = self.row_count + 1, self._json_cells(record)
        if self._is_workbook:
            require_room_in_sheet(self._path, number, cells)
        if len(cells) > len(self._header):
            self._header += [""] * (len(cells) - len(self._header))
        answers = _answers(line) if record else {"error_detail": PASSED_OVER}
        self._answer_columns.update(dict.fromkeys(answers))
        pickle.dump((number, cells, answers), self._spool)

    def write(self, on_row: Callable[[], object]) -> dict[str, str]:
        """Gives the columns that had to take another name."""
        table = self._tickets.table
        keys = [key for key in self._answer_columns if key not in _LAST] + list(_LAST)
        added = _free_names(keys, self._header)
        above: list[Sequence[Cell]] = []
        for row in table.above if table else ():
            above += [()] * (row.number - 1 - len(above)) + [row.as_saved()]
        header_number = table.header.number if table else 1
        above += [()] * (header_number - 1 - len(above))
        # Semicolons are what Excel expects wherever a decimal has a comma.
        delimiter = ";" if table and table.delimiter == ";" else ","
        if above and above[0] and str(above[0][0]).startswith("sep="):
            above[0] = ()  # Excel would ignore the byte-order mark after it
        rows = self._rows(keys, header_number, on_row)
        header, mark = [*self._header, *added], self._tickets.decimal_mark
        write_table(self._path, header, rows, above=above, delimiter=delimiter, decimal_mark=mark)
        return {key: name for key, name in zip(keys, added, strict=True) if name != key}

    def _rows(
        self, keys: list[str], last_number: int, on_row: Callable[[], object]
    ) -> Iterator[Sequence[Cell]]:
        """Blank rows stay too, since a row's number may be its ID."""
        self._spool.seek(0)
        for _ in range(self.row_count):
            number, cells, answers = pickle.load(self._spool)
            yield from [()] * (number - last_number - 1)
            last_number = number
            padding = [None] * (len(self._header) - len(cells))
            yield [*cells, *padding, *map(answers.get, keys)]
            on_row()

    def _table_cells(self, row: Row) -> Sequence[Cell]:
        if not (self._is_from_text and self._is_workbook):
            return row.as_saved()
        cells = [as_number(cell, self._tickets.decimal_mark) for cell in row.cells]
        for column in self._id_columns:
            if column < len(cells) and not row.cells[column].isdigit():
                cells[column] = row.cells[column]  # the ID 2.0 is not the ID 2
        return cells

    def _json_cells(self, record: Record) -> list[Cell]:
        document = document_of(record, self._tickets.settings)
        if document is None:
            document = {"unreadable_record": (record.value or b"").decode(errors="replace")}
        fields = dict(_flattened(document))
        if record.fallback_id or (record.key and not fields.get("id")):
            fields["id"] = record.fallback_id or (record.key or b"").decode(errors="replace")
        for name in fields:
            if self._json_columns.setdefault(name, len(self._header)) == len(self._header):
                self._header.append(name)
        return [fields.get(name) for name in self._header]


def _answers(line: Mapping[str, Any]) -> dict[str, Cell]:
    if "error" in line:
        return {"error": line["error"], "error_detail": line["detail"]}
    if "skipped" in line:
        return {"error_detail": f"Skipped: {line['skipped']}."}
    if "tombstone" in line:
        return {"error_detail": "A deletion, which gets no label."}
    answers = {key: line[key] for key in _FIRST} | {"language": line.get("language")}
    answers["review_reasons"] = ";".join(line.get("review_reasons", ()))
    answers |= {key: ";".join(line[key]) for key in ("labels", "sensitive") if key in line}
    if "because" in line:
        answers["because"] = "\n".join(passage["text"] for passage in line["because"])
    for name, head in line.get("heads", {}).items():
        name = f"{name}_label" if name in (*_FIRST, *_LAST, *_OCCASIONAL) else name
        answers[name] = ";".join(head["labels"]) if "labels" in head else head["label"]
        answers[f"{name}_confidence"] = head["confidence"]
    if "text" in line:
        answers["text_as_read"] = line["text"]
    return answers


def _free_names(keys: Sequence[str], header: Sequence[str]) -> list[str]:
    """Nor may a column of ours be taken for the ticket's text when the file is read back."""
    taken = {*map(names.loose, header), *names.SUBJECTS.ranks, *names.BODIES.ranks}
    free = []
    for key in keys:
        name, count = key, 0
        while names.loose(name) in taken:
            count += 1
            name = f"model_{key}" if count == 1 else f"model_{key}_{count}"
        taken.add(names.loose(name))
        free.append(name)
    return free


def _flattened(document: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Cell]]:
    """A column is named by its path, so the same settings find it."""
    for key, value in document.items():
        name = jsonvalue.without_surrogates(prefix + key)
        if isinstance(value, dict) and value.get("type") == "doc":
            yield name, jsonvalue.without_surrogates(atlassian_to_text(value, mark_quotes=False))
        elif isinstance(value, dict) and value:
            yield from _flattened(value, f"{name}.")
        elif isinstance(value, str):
            yield name, jsonvalue.without_surrogates(value)
        elif value is None or (isinstance(value, int | float) and abs(value) < _EXACT_NUMBERS):
            yield name, value
        else:
            yield name, jsonvalue.dump(value).decode()
