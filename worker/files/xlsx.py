"""The table in an xlsx workbook, in flat memory.

openpyxl and calamine hold all of a workbook's text, and calamine gives no number formats.
"""

import contextlib
import posixpath
import re
import shutil
import sqlite3
import tempfile
import zipfile
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from itertools import chain, islice
from typing import IO

from lxml import etree
from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format, is_timedelta_format
from openpyxl.utils import column_index_from_string
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel, from_ISO8601
from openpyxl.utils.escape import unescape

from worker.errors import UsageError
from worker.files.output import temporary_database
from worker.files.tables import MAX_ROWS_ABOVE_HEADER, FileError, Formula, Row, Table, Typed, Wanted
from worker.messages import names

_EXACT_DIGITS = 15  # of a number in a spreadsheet
_GENERAL = "General"
_LOCAL_DATES = {*range(27, 37), *range(50, 59)}  # built-in formats of East Asian editions
_ZERO_PADDED = re.compile(r"0{2,}")
_FIXED_PLACES = re.compile(r"0\.0+")
_SHOWS_TIME = re.compile(r"[hs]", re.IGNORECASE)
# A link or a quoted text, whose value needs no spreadsheet.
_LITERAL = re.compile(r'(?:HYPERLINK\((?:"[^"]*"|[^",])*, ?)?"((?:[^"]|"")*)"\)?', re.IGNORECASE)
_CELL_OR_FUNCTION = re.compile(r"\b[A-Z]{1,3}\$?\d|^[A-Za-z_][\w.]*\(|[A-Z]\(|\" ?&|\[@")
_MAX_UNPACKED_BYTES = 8 << 30
_OTHER_ARCHIVES = {
    "content.xml": "it is an OpenDocument file. Save it as xlsx or CSV",
    "xl/workbook.bin": "it is a binary workbook. Save it as xlsx or CSV",
    "word/document.xml": "it is a Word document. Export the tickets as CSV or xlsx",
    "Index/Document.iwa": "it is a Numbers file. Export it as xlsx or CSV",
}


class Workbook:
    def __init__(self, file: IO[bytes], cleanup: contextlib.ExitStack) -> None:
        if not file.seekable():  # a zip file is read from its end
            pipe, file = file, cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(pipe, file)
        self._strings = cleanup.enter_context(temporary_database())
        self._parts: dict[str, str] = {}  # of each sheet
        self._visible: list[str] = []
        self.share_read = 0.0  # of the sheet that was last read from
        with _naming_damage():
            self._archive = cleanup.enter_context(zipfile.ZipFile(file))
            self._require_xlsx()
            self._read_contents()
        self._choice = f"--sheet chooses one of {names.listed(self._parts)}"

    def table(self, wanted: Wanted, sheet_name: str | None) -> Table | None:
        """Of that sheet, or of the visible one that holds tickets. None if all are empty."""
        sheets = [self._named(sheet_name)] if sheet_name else self._visible
        tables, fits = {}, {}
        other_rows: list[Row] = []
        other_tables: list[str] = []  # whose columns are unknown
        for sheet in sheets:
            rows = self._rows(self._parts[sheet])
            first = list(islice(rows, MAX_ROWS_ABOVE_HEADER + 2))
            if (place := wanted.header_among(first)) is None:
                other_rows += first[:10]
                other_tables += [sheet] * (len(first) > 1)
                continue
            header, below = first[place], first[place + 1 :]
            tables[sheet] = Table(first[:place], header, chain(below, rows), sheet=sheet)
            fits[sheet] = bool(below), wanted.fit(header.cells)
        if not tables:
            if other_rows or len(self._parts) > max(len(sheets), 1):
                raise wanted.not_found(other_rows, f". {self._choice}" * (len(self._parts) > 1))
            return None
        best = max(fits, key=fits.__getitem__)
        # One usual name proves little: a key to the columns has a "Description" too.
        is_weak = fits[best][1] <= 1
        meant = [
            name for name, (has_rows, fit) in fits.items() if has_rows and (fit > 1 or is_weak)
        ]
        meant += other_tables * is_weak
        if len(meant) > 1:
            raise FileError(
                f"the sheets {names.listed(meant)} could each be meant. Choose with --sheet"
            )
        return tables[best]

    def _named(self, name: str) -> str:
        by_name = {str(number): sheet for number, sheet in enumerate(self._parts, 1)}
        by_name |= {names.loose(sheet): sheet for sheet in self._parts}
        if sheet := name if name in self._parts else by_name.get(names.loose(name)):
            return sheet
        raise UsageError(f"--sheet: there is no sheet {name!r}. {self._choice}.")

    def _require_xlsx(self) -> None:
        parts = self._archive.namelist()
        for part, problem in _OTHER_ARCHIVES.items():
            if part in parts:
                raise FileError(problem)
        if "_rels/.rels" not in parts:
            raise FileError("it is a zip archive. Unzip it, and name the file that is inside")
        if sum(part.file_size for part in self._archive.infolist()) > _MAX_UNPACKED_BYTES:
            raise FileError("it unpacks to over 8 GiB. Save it as CSV")

    def _read_contents(self) -> None:
        main = next(p for kind, p in self._links("").values() if kind == "officeDocument")
        links = self._links(main)
        parts = dict(links.values())
        for sheet in self._each(main, "sheet"):
            kind, part = next(links[str(v)] for k, v in sheet.items() if str(k).endswith("}id"))
            if kind == "worksheet":
                self._parts[name := sheet.get("name", "")] = part
                self._visible += [name] * (sheet.get("state", "visible") == "visible")
        from_1904 = {p.get("date1904") for p in self._each(main, "workbookPr")}
        self._epoch = MAC_EPOCH if from_1904 & {"1", "true"} else WINDOWS_EPOCH
        self._formats = list(self._number_formats(parts.get("styles")))
        strings = enumerate(map(_text, self._each(parts.get("sharedStrings"), "si")))
        self._strings.execute("CREATE TABLE strings (id INTEGER PRIMARY KEY, text)")
        self._strings.executemany("INSERT INTO strings VALUES (?, ?)", strings)

    def _rows(self, part: str) -> Iterator[Row]:
        """Those that are not blank."""
        with _naming_damage(), self._archive.open(part) as xml:
            number, size = 0, self._archive.getinfo(part).file_size
            for row in _elements(xml, "row"):
                number = int(row.get("r") or number + 1)
                cells: list[str] = []
                for cell in row:
                    content = self._content(cell) if len(cell) else ""
                    if content and (place := cell.get("r")):
                        column = column_index_from_string(place.rstrip("0123456789")) - 1
                        cells += [""] * (column - len(cells))
                    cells.append(content)
                while cells and not cells[-1]:
                    cells.pop()
                self.share_read = xml.tell() / size
                if any(map(str.strip, cells)):
                    yield Row(number, cells)

    def _content(self, cell: etree._Element) -> str:
        kind = cell.get("t", "n")
        if kind == "inlineStr":
            return "".join(map(_text, cell.iterchildren("{*}is")))
        saved = next((child.text for child in cell.iterchildren("{*}v")), None)
        if not saved:
            formula = cell.findtext("{*}f")
            return "" if formula is None or kind == "str" else _without_value(formula)
        if kind == "s":
            query = "SELECT text FROM strings WHERE id = ?"
            return str(self._strings.execute(query, [int(saved)]).fetchone()[0])
        if kind == "b":
            is_true = saved in ("1", "true")
            return Typed.of(str(is_true).lower(), is_true, _GENERAL)
        if kind not in ("n", "d"):
            return _unescaped(saved)
        style = int(cell.get("s", 0))
        shown, is_date = self._formats[style] if style < len(self._formats) else (_GENERAL, False)
        if kind == "d":
            return "" if (moment := from_ISO8601(saved)) is None else _moment(moment, shown)
        number = int(saved) if saved.lstrip("-").isdigit() else float(saved)
        if is_date:
            with contextlib.suppress(OverflowError, ValueError):
                return _moment(from_excel(number, self._epoch, is_timedelta_format(shown)), shown)
        return Typed.of(_digits(number, shown), number, shown)

    def _number_formats(self, part: str | None) -> Iterator[tuple[str, bool]]:
        """For each style, with whether it shows a date or a time."""
        formats = BUILTIN_FORMATS | dict.fromkeys(_LOCAL_DATES, "yyyy-mm-dd h:mm")
        for own in self._each(part, "numFmt"):
            formats.setdefault(int(own.get("numFmtId", 0)), own.get("formatCode", _GENERAL))
        for styles in self._each(part, "cellXfs"):
            for style in styles:
                shown = formats.get(int(style.get("numFmtId", 0)), _GENERAL)
                yield shown, is_date_format(shown)

    def _links(self, part: str) -> dict[str, tuple[str, str]]:
        """The kind and the name of each part that this one refers to, by ID."""
        folder, name = posixpath.split(part)
        return {
            link.get("Id", ""): (
                link.get("Type", "").rpartition("/")[2],
                posixpath.normpath(posixpath.join(folder, link.get("Target", ""))).lstrip("/"),
            )
            for link in self._each(posixpath.join(folder, "_rels", f"{name}.rels"), "Relationship")
        }

    def _each(self, part: str | None, tag: str) -> Iterator[etree._Element]:
        if part in self._archive.namelist():
            with self._archive.open(str(part)) as xml:
                yield from _elements(xml, tag)


def _elements(xml: IO[bytes], tag: str) -> Iterator[etree._Element]:
    for _, element in etree.iterparse(xml, tag="{*}" + tag, resolve_entities=False):
        yield element
        element.clear()
        while element.getprevious() is not None:
            del element.getparent()[0]


def _text(item: etree._Element) -> str:
    """Without the phonetic guide that Japanese editions add."""
    if len(item) == 1 and not len(item[0]):
        return _unescaped(item[0].text or "")
    runs = chain(item.iterfind("{*}t"), item.iterfind("{*}r/{*}t"))
    return _unescaped("".join(run.text or "" for run in runs))


def _unescaped(text: str) -> str:
    if "_x" not in text:
        return text
    # An emoji may be escaped as its two halves.
    return unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _without_value(formula: str) -> str:
    """Programs save formulas with no value, and some take any text that starts with = for one."""
    if literal := _LITERAL.fullmatch(formula):
        return literal[1].replace('""', '"')
    is_formula = not formula or _CELL_OR_FUNCTION.search(formula)  # empty, it repeats another's
    return Formula(f"={formula}") if is_formula else f"={formula}"


def _moment(value: date | time | timedelta, shown: str) -> Typed:
    if isinstance(value, datetime) and value.time() == time() and not _SHOWS_TIME.search(shown):
        return Typed.of(value.date().isoformat(), value, shown)
    return Typed.of(
        value.isoformat() if isinstance(value, date | time) else str(value), value, shown
    )


def _digits(number: float, shown: str) -> str:
    if isinstance(number, float) and not number.is_integer():
        # Zeros at the end tell version 1.10 from 1.1.
        padded = f"{number:.{len(shown) - 2}f}" if _FIXED_PLACES.fullmatch(shown) else "0"
        return padded if float(padded) == number else str(number)
    digits = str(int(number))
    rest = digits.lstrip("-")[_EXACT_DIGITS:]
    # A spreadsheet keeps a longer number with zeros for the rest.
    if rest and (isinstance(number, float) or not int(rest)):
        return f"{number:.14E}"
    return digits.zfill(len(shown)) if _ZERO_PADDED.fullmatch(shown) else digits


@contextlib.contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except (FileError, OSError, sqlite3.OperationalError):
        raise
    except Exception as error:  # zipfile, zlib and lxml each have their own
        raise FileError(
            f"it is a zip file but not a whole xlsx workbook ({type(error).__name__}). "
            "Save it again as xlsx or CSV"
        ) from None
