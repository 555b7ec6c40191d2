"""xlsx."""

import logging
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from datetime import date, time
from itertools import islice
from typing import IO, Any

import openpyxl
from openpyxl.utils.escape import unescape

from worker.files.columns import MAX_ROWS_ABOVE_HEADER, Columns
from worker.files.record import FileError, FileRecord
from worker.messages.jsonvalue import without_surrogates

_MAX_UNPACKED_BYTES = 2 << 30
_EXACT_DIGITS = 15  # of a number in a spreadsheet

_log = logging.getLogger(__name__)


def records(stream: IO[bytes], columns: Columns) -> Iterator[FileRecord]:
    """The rows of the first visible sheet that has a text column."""
    # openpyxl remarks on styles and extensions, which don't bear on the cells' values.
    warnings.filterwarnings("ignore", module=r"openpyxl\.")
    with tempfile.TemporaryFile() as copy:  # a zip file is read from its end
        shutil.copyfileobj(stream, copy)
        try:
            yield from _records(copy, columns)
        except FileError:
            raise
        except Exception as error:
            raise FileError(
                f"it is a zip file but not a whole xlsx workbook ({type(error).__name__}). "
                "Save it again as xlsx or CSV"
            ) from None


def _records(file: IO[bytes], columns: Columns) -> Iterator[FileRecord]:
    if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > _MAX_UNPACKED_BYTES:
        raise FileError("it unpacks to over 2 GiB. Save it as CSV")
    book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    tables, other_rows = [], []
    for sheet in book.worksheets:
        rows = _rows(sheet) if sheet.sheet_state == "visible" else iter(())
        for _, cells in islice(rows, MAX_ROWS_ABOVE_HEADER + 1):
            if columns.fit(cells):
                tables.append((cells, rows))
                break
            other_rows.append(cells)
    if not tables:
        raise columns.no_header(other_rows)
    if len(tables) > 1:
        _log.warning("%d sheets hold tickets, and only the first is read", len(tables))
    header, rows = tables[0]
    # A note beside the table is not a row that has slipped, as it would be in CSV.
    yield from columns.records(header, ((number, row[: len(header)]) for number, row in rows))


def _rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # some programs state a wrong size, which would hide rows
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, [_text(value) for value in values]


def _text(value: Any) -> str:
    if isinstance(value, str):
        return without_surrogates(unescape(value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value)) if abs(value) < 10**_EXACT_DIGITS else f"{value:.14E}"
    if isinstance(value, int) and (rest := str(abs(value))[_EXACT_DIGITS:]) and not int(rest):
        return f"{value:.14E}"  # a spreadsheet keeps a longer number with zeros for the rest
    if isinstance(value, date | time):
        return value.isoformat()
    return "" if value is None else str(value)
