"""JSON Lines, arrays, indented objects and an API's pages, cut into records."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, count, islice
from typing import Any

from worker.config.settings import MessageSettings
from worker.core.records import Record
from worker.errors import RefusalError
from worker.files.fields import SAMPLE_SIZE, fields_in_json
from worker.files.tables import FileError
from worker.messages import jsonvalue, names, presets
from worker.messages.dead_letters import read_exported
from worker.messages.names import FieldPath

_LINE_ENDS = ("\n", "\r")
# Space, a byte-order mark where files were joined, and the end-of-file mark of DOS.
_PADDING = " \t\r\n\ufeff\x1a"
_REMARK = re.compile(r"```\w*$|//")  # a code fence or a comment, as JSON is copied from a page
_STRUCTURE = re.compile(r'["\[\]{},]')
_REST_OF_STRING = re.compile(r'["\\\r\n]')
# Where the help desks' APIs put a page's tickets. A list of another name must look the part.
_LIST_NAMES = "tickets|issues|conversations|cases|records|results|result|data|value|values|items"
_LISTS = _LIST_NAMES.split("|")
_PAGE_OPENING = re.compile(rb'\{[^{\[]{0,500}"(%b)"\s*:\s*\[' % _LIST_NAMES.encode())
_MAX_LIST_DEPTH = 4


def records(lines: Iterator[str], max_chars: int, *, expect_lines: bool) -> Iterator[Record]:
    """`lines` gives a line that is over `max_chars` in several pieces."""
    layout, lines = _layout(lines, expect_lines)
    if layout == "lines":
        values = _whole_lines(lines, max_chars)
    else:
        values = enumerate(_Splitter(layout == "array", max_chars).split(lines), 1)
    for number, text in values:
        value = text.encode(errors="surrogateescape")
        try:
            letter = read_exported(value)
        except ValueError as problem:
            raise FileError(f"the dead letter in line {number} {problem}") from None
        key, own_value, headers = letter or (None, value, None)
        yield Record("", 0, number, None, key, own_value, headers, is_exported=bool(letter))


def _layout(lines: Iterator[str], expect_lines: bool) -> tuple[str, Iterator[str]]:
    seen = _through_next_text(lines)
    first = seen[-1].strip(_PADDING) if seen else ""
    goes_on = first.endswith(("{", "[", ",")) and first.count("{") > first.count("}")
    layout = "objects" if first == "{" or (goes_on and not expect_lines) else "lines"
    if first.startswith("["):
        # In JSON Lines, a first line that holds an array is one bad record among the others.
        ends_there = first.endswith("]") or (expect_lines and first != "[")
        following = _through_next_text(lines) if ends_there else []
        seen += following
        is_bad_line = following and following[-1].lstrip().startswith("{")
        layout = "lines" if is_bad_line and not first.endswith("},") else "array"
    return layout, chain(seen, lines)


def _through_next_text(lines: Iterator[str]) -> list[str]:
    seen = []
    for line in lines:
        seen.append(line)
        if (text := line.strip(_PADDING)) and not _REMARK.match(text):
            break
    return seen


def _whole_lines(lines: Iterator[str], max_chars: int) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines, 1):
        piece = line
        while len(piece) == max_chars and not piece.endswith(_LINE_ENDS):
            piece = next(lines, "")  # what was read is enough to be refused as too large
        if (text := line.strip(_PADDING)) and not _REMARK.match(text):
            # With its comma, a line was cut out of an array.
            yield number, text[:-1] if text.endswith("},") else text


class _Splitter:
    """Finds where each item of an array, or each of a series of objects, ends.

    A streaming parser would stop at a NaN or an unpaired surrogate, which the decoder accepts.
    """

    def __init__(self, in_array: bool, max_chars: int) -> None:
        self._item_depth = int(in_array)
        self._max_chars = max_chars
        self._depth = 0
        self._in_string = False
        self._position = 0
        self._count = 0

    def split(self, pieces: Iterable[str]) -> Iterator[str]:
        held: list[str] = []
        held_chars = 0
        for piece in pieces:
            if not self._depth and _REMARK.match(piece.strip(_PADDING)):
                continue
            start = 0
            for end, resume in self._item_ends(piece):
                if item := "".join([*held, piece[start:end]]).strip(_PADDING):
                    self._count += 1
                    yield item
                held, held_chars, start = [], 0, resume
            if held_chars <= self._max_chars:
                held.append(piece[start:])
                held_chars += len(held[-1])
        if self._depth or "".join(held).strip(_PADDING):
            raise self._broken("is cut short")

    def _item_ends(self, piece: str) -> Iterator[tuple[int, int]]:
        """Where an item ends in this piece, and where the next may start."""
        while found := (_REST_OF_STRING if self._in_string else _STRUCTURE).search(
            piece, self._position
        ):
            mark, self._position = found[0], found.end()
            if mark == '"':
                self._in_string = not self._in_string
            elif mark == "\\":
                self._position += 1
            elif mark in _LINE_ENDS:
                raise self._broken("has a line break within quotes, or a quote that is not closed")
            else:
                self._depth += (mark in "[{") - (mark in "]}")
                if self._depth < 0:
                    raise self._broken("closes a bracket that is not open")
                if self._depth == self._item_depth and mark == "}":
                    yield found.end(), found.end()
                elif self._separates(mark):
                    yield found.start(), found.end()
        self._position = max(0, self._position - len(piece))  # an escape may span two pieces

    def _separates(self, mark: str) -> bool:
        if mark == ",":
            return self._depth == self._item_depth
        return self._item_depth == 1 and (mark, self._depth) in (("[", 1), ("]", 0))

    def _broken(self, problem: str) -> FileError:
        return FileError(f"item {self._count + 1} of its JSON {problem}. Fix it or export it again")


def document_of(record: Record, settings: MessageSettings) -> dict[str, Any] | None:
    try:
        document = jsonvalue.parse(record.value or b"", settings.max_depth)
    except RefusalError:
        return None
    return document if isinstance(document, dict) else None


def without_pages(records: Iterator[Record], settings: MessageSettings) -> Iterator[Record]:
    """If the first record is a page, the tickets of each page, numbered in order."""
    first = list(islice(records, 1))
    if not first or _page(first[0], settings) is None:
        yield from chain(first, records)
        return
    numbers = count(1)
    for record in chain(first, records):
        items = _page(record, settings)
        for value in [record.value] if items is None else map(jsonvalue.dump, items):
            yield Record.numbered(next(numbers), value)


def _page(record: Record, settings: MessageSettings) -> list[Any] | None:
    if record.is_exported or not record.value:
        return None
    if (document := document_of(record, settings)) is None:
        opening = _PAGE_OPENING.match(record.value)
        if opening and len(record.value) > settings.max_value_bytes:
            remedy = f"Pipe it through `jq -c '.{opening[1].decode()}[]'`, and read `-`"
            raise FileError(f"its list of tickets is too long to take out. {remedy}")
        return None
    lists = dict(_ticket_lists(document, settings, ""))
    usual = [path for name in _LISTS for path in lists if path.rpartition(".")[2] == name]
    if len(lists) > 1 and not usual:
        remedy = f"Pipe it through `jq -c '{next(iter(lists))}[]'`, and read `-`"
        raise FileError(f"the tickets could be in {names.listed(lists)}. {remedy}")
    found = sorted(usual or lists, key=lambda path: not lists[path])
    return lists[found[0]] if found else None


def _ticket_lists(
    node: dict[str, Any], settings: MessageSettings, path: str
) -> Iterator[tuple[str, list[Any]]]:
    """Each with its path. A ticket's own lists, such as its comments, don't count."""
    paths = [presets.id_path(settings), *presets.text_paths(settings)]
    # An API's reply may have a "message" that says how the call went.
    bodies = [name for name in names.BODIES.among(node) if name.lower() != "message"]
    is_ticket = bodies or any(one.find(node) is not None for one in paths)
    if (is_ticket and not isinstance(node.get("tickets"), list)) or path.count(
        "."
    ) == _MAX_LIST_DEPTH:
        return
    for name, value in node.items():
        if isinstance(value, dict):
            yield from _ticket_lists(value, settings, f"{path}.{name}")
        elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
            is_usual = name in _LISTS and not (value and (path or "message" in node))
            fields = fields_in_json(value[:SAMPLE_SIZE], replace(settings, preset=None))
            has_text = fields.texts and any(map(FieldPath(fields.texts[-1]).find, value))
            is_a_part = names.IDS.among(node) and name not in _LISTS
            if is_usual or (has_text and (fields.id or name in _LISTS) and not is_a_part):
                yield f"{path}.{name}", value
