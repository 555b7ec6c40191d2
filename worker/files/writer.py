"""Writing a table that reads back as it was written, such as a file's labelled copy."""

import codecs
import contextlib
import csv
import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple, cast

import orjson

from worker.core.records import Record
from worker.errors import StopError, UsageError
from worker.files.delimited import FORMULA
from worker.files.jsontext import document_of
from worker.files.output import writing
from worker.files.tables import PASSED_OVER, Row, Table, Typed
from worker.files.tickets import TicketFile
from worker.messages import jsonvalue, names
from worker.text.atlassian import atlassian_to_text

Cell = str | bool | int | float | None

_FORMATS = {".csv": "csv", ".tsv": "tsv", ".xlsx": "xlsx", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_MAX_SHEET_ROWS, _MAX_SHEET_COLUMNS, _MAX_CELL_CHARS = 1_048_576, 16_384, 32_767
_CHOICES_SHEET = "Classes"
_EXACT_DIGITS = 15
_NUMBERS = {
    mark: re.compile(
        rf"(?P<whole>-?(0|[1-9]\d*|[1-9]\d?\d?([{group}]\d{{3}})+))([{mark}](?P<places>\d+))?",
        re.ASCII,
    )
    for mark, group in (".,", ",.")
}
_THOUSAND_OR_FRACTION = re.compile(r"-?[1-9]\d?\d?[.,]\d{3}")
# These start as a formula does, but can call nothing and name no cell.
_AMOUNT_OR_PHONE = re.compile(
    r"[-+] ?[$€£¥₹]?\d[\d.,'’ \u00a0\u202f]*(E[+-]\d+|[%$€£¥₹]|[A-Z]{3}|kr\.?|zł|Kč)?"
    r"|\+\d[\d ()./-]{6,}|-+"
)
_NEEDS_QUOTES = re.compile(r"[\r\n]|^ ").search
# What XML cannot hold, and text that would be taken for the escape of it.
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[\dA-Fa-f]{4})")
# The columns of the answers.
_FIRST = ("label", "confidence", "needs_review")
_LAST = ("review_reasons", "language", "error", "error_detail")
_OCCASIONAL = ("labels", "sensitive", "because")


class Choices(NamedTuple):
    """A drop-down in a workbook's column."""

    column: int
    labels: Sequence[str]
    several: bool  # a cell may join them


def format_of(path: str) -> str:
    """Call it before long work."""
    if not (found := _FORMATS.get(Path(path).suffix.lower())):
        raise UsageError(f"Cannot tell a format from {path}. End it in .xlsx, .csv or .jsonl.")
    return found


def write_table(
    path: str,
    rows: Iterable[Sequence[Cell]],
    *,
    delimiter: str = ",",
    decimal_mark: str = ".",
    choices: Choices | None = None,
) -> None:
    """The suffix chooses the format. In JSON Lines the first row gives the keys."""
    kind, rows = format_of(path), iter(rows)
    with writing(path) as file:
        if kind == "jsonl":
            header = next(rows)
            file.writelines(
                orjson.dumps(dict(zip(header, row, strict=True))) + b"\n" for row in rows
            )
        elif kind == "xlsx":
            _write_workbook(file, path, rows, choices)
        else:
            _write_text(file, rows, "\t" if kind == "tsv" else delimiter, decimal_mark)


def _require_room_in_sheet(path: str, number: int, cells: Sequence[Cell]) -> None:
    """Cutting it would lose a ticket's words in silence."""
    if number > _MAX_SHEET_ROWS or len(cells) > _MAX_SHEET_COLUMNS:
        limit = f"a sheet holds {_MAX_SHEET_ROWS:,} rows of {_MAX_SHEET_COLUMNS:,} columns"
    elif any(type(cell) is str and _is_too_long(cell) for cell in cells):
        limit = f"row {number} has a cell over a workbook's {_MAX_CELL_CHARS:,} characters"
    else:
        return
    raise StopError(f"Cannot write {path}: {limit}. Write a .csv file.")


def _is_too_long(text: str) -> bool:
    # Excel counts an emoji as two, and an escape takes seven.
    return 7 * len(text) > _MAX_CELL_CHARS and (
        len(_escaped(text).encode("utf-16-le")) > 2 * _MAX_CELL_CHARS
    )


def _write_text(
    file: BinaryIO, rows: Iterable[Sequence[Cell]], delimiter: str, decimal_mark: str
) -> None:
    text = codecs.getwriter("utf-8-sig")(file)  # Excel needs the byte-order mark
    plain = csv.writer(text, delimiter=delimiter)
    # With every cell in quotes, a row of several lines cannot be taken for several rows.
    quoted = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL)
    for row in rows:
        cells = [_as_text(cell, decimal_mark) for cell in row]
        (quoted if any(map(_NEEDS_QUOTES, cells)) else plain).writerow(cells)


def _as_text(cell: Cell, decimal_mark: str) -> str:
    if not isinstance(cell, str):
        return "" if cell is None else str(cell).lower().replace(".", decimal_mark)
    is_formula = FORMULA.match(cell) and not _AMOUNT_OR_PHONE.fullmatch(cell)
    return f"'{cell}" if is_formula and not isinstance(cell, Typed) else cell


def _as_number(text: str, decimal_mark: str) -> str:
    """A CSV's cell as a number, if a workbook can show every character of it."""
    found = _NUMBERS[decimal_mark].fullmatch(text)
    if not found or _THOUSAND_OR_FRACTION.fullmatch(text):
        return text
    whole, places = re.sub("[.,]", "", found["whole"]), found["places"] or ""
    value = float(f"{whole}.{places}") if places else int(whole)
    if len(whole.lstrip("-") + places) > _EXACT_DIGITS or (text[0] == "-" and not value):
        return text
    shown = "0" if whole == found["whole"] else "#,##0"
    return Typed.of(text, value, f"{shown}.{'0' * len(places)}" if places else shown)


def _write_workbook(
    file: BinaryIO, path: str, rows: Iterable[Sequence[Cell]], choices: Choices | None
) -> None:
    from openpyxl import Workbook  # slow to import

    book = Workbook(write_only=True)
    sheet = book.create_sheet("Tickets")
    sheet.sheet_format.baseColWidth = _EXACT_DIGITS + 2  # or a long number shows as ####
    with contextlib.ExitStack() as spools:
        if choices:
            _offer(sheet, choices)
            listing = book.create_sheet(_CHOICES_SHEET)
            listing.sheet_state = "hidden"
            _fill(listing, path, ([label] for label in choices.labels), spools)
        _fill(sheet, path, rows, spools)
        book.save(file)


def _offer(sheet: Any, choices: Choices) -> None:
    """From a range of cells: a list in the rule itself holds 255 characters, and no comma."""
    from openpyxl.utils import get_column_letter
    from openpyxl.worksheet.datavalidation import DataValidation

    column = get_column_letter(choices.column + 1)
    sheet.column_dimensions[column].number_format = "@"  # or the class 007 becomes 7
    rule = DataValidation(
        "list",
        f"{_CHOICES_SHEET}!$A$1:$A${len(choices.labels)}",
        sqref=f"{column}2:{column}{_MAX_SHEET_ROWS}",
        allow_blank=True,
        showErrorMessage=not choices.several,
        errorStyle="warning",
        error="The model has no such class. Keep it, as a new one?",
    )
    sheet.data_validations.append(rule)


def _fill(
    sheet: Any, path: str, rows: Iterable[Sequence[Cell]], spools: contextlib.ExitStack
) -> None:
    """openpyxl would keep the rows in a named file, which a signal leaves behind."""
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.worksheet._writer import WorksheetWriter

    def saved(cell: Cell) -> Any:
        if isinstance(cell, Typed):
            typed = WriteOnlyCell(sheet, cast(Any, cell.value))  # its stubs lack dates and times
            typed.number_format = cell.number_format
            return typed
        if not isinstance(cell, str) or not cell:
            return None if cell == "" else cell
        if not cell.startswith(("=", "#")):
            return _escaped(cell)
        text = WriteOnlyCell(sheet, _escaped(cell))
        text.data_type = "s"  # it was taken for a formula or an error
        return text

    spool = spools.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    sheet._writer = WorksheetWriter(sheet, f"/dev/fd/{spool.fileno()}")
    sheet._writer.cleanup = spool.close
    sheet._writer.write_top()
    with contextlib.closing(sheet):
        for number, row in enumerate(rows, 1):
            _require_room_in_sheet(path, number, row)
            sheet.append(list(map(saved, row)))
    spool.seek(0)  # on macOS, all who open /dev/fd/N share one position


def _escaped(text: str) -> str:
    return _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


class LabelledCopy:
    """A file of tickets written again as a table, with columns for the answers.

    Rows wait in `spool`, on disk, since the last one may still add a column.
    """

    def __init__(self, tickets: TicketFile, path: str, spool: IO[bytes]) -> None:
        self.row_count = 0
        self._tickets, self._path, self._spool = tickets, path, spool
        self._is_workbook = format_of(path) == "xlsx"
        self._table = tickets.table or Table([], Row(1, []), iter(()))
        self._header = list(map(str, self._table.header.cells))
        self._id_columns = [n for n, name in enumerate(self._header) if name == tickets.fields.id]
        self._answer_columns = dict.fromkeys(_FIRST)

    def add(self, row: Row | None, record: Record | None, line: Mapping[str, Any]) -> None:
        """An entry of the file, with the line that `classify` prints for it, if any."""
        self.row_count += 1
        number = row.number if row else self.row_count + 1
        cells = self._table_cells(row) if row else self._json_cells(cast(Record, record))
        if self._is_workbook:
            _require_room_in_sheet(self._path, number, cells)
        self._header += [""] * (len(cells) - len(self._header))
        answers = _answers(line) if record else {"error_detail": PASSED_OVER}
        self._answer_columns.update(dict.fromkeys(answers))
        pickle.dump((number, cells, answers), self._spool)

    def write(self, on_row: Callable[[], object]) -> dict[str, str]:
        """Gives the columns that had to take another name."""
        keys = [key for key in self._answer_columns if key not in _LAST] + list(_LAST)
        added = _free_names(keys, self._header)
        above = {row.number: row.cells for row in self._table.above}
        if above.get(1, [""])[0].startswith("sep="):
            del above[1]  # Excel would ignore the byte-order mark after it
        titles = [above.get(number, []) for number in range(1, self._table.header.number)]
        rows = chain(titles, [self._header + added], self._rows(keys, on_row))
        # Semicolons are what Excel expects wherever a decimal has a comma.
        delimiter = ";" if self._table.delimiter == ";" else ","
        write_table(self._path, rows, delimiter=delimiter, decimal_mark=self._tickets.decimal_mark)
        return {key: name for key, name in zip(keys, added, strict=True) if name != key}

    def _rows(self, keys: list[str], on_row: Callable[[], object]) -> Iterator[Sequence[Cell]]:
        """Blank rows stay too, since a row's number may be its ID."""
        last_number = self._table.header.number
        self._spool.seek(0)
        for _ in range(self.row_count):
            number, cells, answers = pickle.load(self._spool)
            yield from [()] * (number - last_number - 1)
            last_number = number
            padding = [None] * (len(self._header) - len(cells))
            yield [*cells, *padding, *map(answers.get, keys)]
            on_row()

    def _table_cells(self, row: Row) -> Sequence[Cell]:
        if not (self._table.delimiter and self._is_workbook):
            return row.cells
        mark = self._tickets.decimal_mark
        return [  # the ID 2.0 is not the ID 2
            cell if column in self._id_columns and not cell.isdigit() else _as_number(cell, mark)
            for column, cell in enumerate(row.cells)
        ]

    def _json_cells(self, record: Record) -> Sequence[Cell]:
        document = document_of(record, self._tickets.settings)
        if document is None:
            document = {"unreadable_record": (record.value or b"").decode(errors="replace")}
        fields = dict(_flattened(document))
        if record.fallback_id or (record.key and not fields.get("id")):
            fields["id"] = record.fallback_id or (record.key or b"").decode(errors="replace")
        self._header = list(dict.fromkeys([*self._header, *fields]))
        return list(map(fields.get, self._header))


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
        elif value is None or (isinstance(value, int | float) and abs(value) < 10**_EXACT_DIGITS):
            yield name, value
        else:
            yield name, jsonvalue.dump(value).decode()
