"""A table's header and rows, whether they come from text or from a workbook."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence

import orjson

from worker.files.record import FileError, FileRecord
from worker.messages import presets
from worker.messages.paths import FieldPath
from worker.settings.messages import MessageSettings

MAX_ROWS_ABOVE_HEADER = 50
_IGNORED_IN_NAMES = re.compile(r"[\s_\ufeff\u200b-]+")
_ROUNDED_NUMBER = re.compile(r"\d[.,]\d+[Ee]\+\d\d")
_NAME = re.compile(r"(?=.{1,40}$)[^\W\d][\w.#/()-]*( [\w#/()-]+){0,2}")

_log = logging.getLogger(__name__)


class Columns:
    """The columns that the settings look for."""

    def __init__(self, settings: MessageSettings, extra_fields: Sequence[str]) -> None:
        self._texts = presets.text_paths(settings)
        self._id = presets.id_path(settings)
        self._id_is_named = settings.id_field is not None
        others = [*settings.copy_field, *dict(settings.only)]
        others += filter(None, [settings.deadline_field])
        paths = [*map(FieldPath, [*others, *extra_fields]), self._id, *self._texts]
        self._wanted = {_loose(choice): choice for path in paths for choice in path.choices}
        self._named = [*map(FieldPath, [*settings.text_field, *others])]
        self._text_names = {_loose(choice) for path in self._texts for choice in path.choices}

    def fit(self, cells: Sequence[str]) -> int:
        """How many wanted columns this row names, or 0 if it cannot be the header."""
        names = {_loose(cell) for cell in cells if len(cell) < 200}
        return len(names & self._wanted.keys()) if names & self._text_names else 0

    def no_header(self, rows: Iterable[Sequence[str]]) -> FileError:
        found = _listed(max(map(_names_among, rows), key=len, default=[]))
        return FileError(
            f"no column is named {' or '.join(map(str, self._texts))} (columns found: {found}). "
            "Name the right one with --text-field, or add a header row"
        )

    def records(
        self, header: Sequence[str], rows: Iterable[tuple[int, Sequence[str]]]
    ) -> Iterator[FileRecord]:
        names = self._names(header)
        loose_header = [_loose(cell) for cell in header]
        for number, cells in rows:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise FileError(
                    f"row {number} has {len(cells)} cells and the header has {len(names)}. "
                    "Put quotes around cells that hold the delimiter"
                )
            is_header_again = len(cells) == len(header) > 1 and all(
                len(cell) < 200 and _loose(cell) == name
                for cell, name in zip(cells, loose_header, strict=True)
            )
            row = {n: text for n, cell in zip(names, cells, strict=False) if (text := cell.strip())}
            if row and not is_header_again:
                self._require_whole_id(row, number)
                yield FileRecord(number, None, orjson.dumps(row))

    def _names(self, header: Sequence[str]) -> list[str]:
        written = [cell.strip() for cell in header]
        names = []
        for name in written:
            wanted = self._wanted.get(_loose(name), name)
            names.append(name if wanted in written else wanted)
        for wanted in self._wanted.values():
            if names.count(wanted) > 1:
                raise FileError(f"two columns are named {wanted}. Rename one")
        found = _listed([name for name in written if name])
        if self._id_is_named and not set(self._id.choices) & set(names):
            raise FileError(f"no column is named {self._id} (found: {found}). Check --id-field")
        for path in self._named:
            # No error, since the settings may be those of a topic whose records have more.
            if not set(path.choices) & set(names):
                _log.warning("No column is named %s (found: %s), so it is empty", path, found)
        return names

    def _require_whole_id(self, row: dict[str, str], number: int) -> None:
        ticket_id = self._id.find(row)
        if ticket_id and _ROUNDED_NUMBER.fullmatch(ticket_id):
            raise FileError(
                f"a spreadsheet has rounded the ID in row {number} to {ticket_id}. "
                "Export again with that column formatted as text"
            )


def _names_among(cells: Sequence[str]) -> list[str]:
    """The row may be a ticket, so a cell that could be prose is left out."""
    return [name for cell in cells if _NAME.fullmatch(name := cell.strip())]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(ascii(name[:30]) for name in names[:20]) or "none"


def _loose(name: str) -> str:
    return _IGNORED_IN_NAMES.sub("", name).casefold()
