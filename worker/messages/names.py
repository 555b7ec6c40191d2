"""Finding a field: by its path, or by what help desks and spreadsheets usually call it.

Paths are as in `ticket.id`, `comments.0.body`, `comments[*].body` and `detail.id|ticket.id`.
"""

import functools
import re
import tomllib
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import date, time
from decimal import Decimal
from functools import lru_cache
from itertools import chain, islice, product, repeat
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

from worker.messages.jsonvalue import Document

_INDEX = re.compile(r"-?[0-9]{1,9}")
_FIELD_NAME = re.compile(r"[A-Za-z_$@][\w$.-]{0,39}", re.ASCII)
_MAX_LISTED = 20
_MAX_OBJECTS_VISITED = 200


class Matches(list[Any]):
    """What a path with `*` found, as opposed to an array that the record holds."""


class FieldPath:
    def __init__(self, written: str) -> None:
        self.written = written
        self.choices = [choice.strip() for choice in written.split("|")]
        self._steps = [(choice, _steps(choice)) for choice in self.choices]
        self.last_steps = [_last_name(steps) for _, steps in self._steps]
        self._is_plain = self._steps == [(written, [written])]

    def __str__(self) -> str:
        return " or ".join(self.choices)

    def find(self, document: Document) -> Any:
        """The value, or None."""
        for choice, steps in self._choices_in(document):
            # A column, or a flattened record, has the dots in its name.
            found = document[choice] if choice in document else _follow(document, steps)
            if found is not None:
                return found
        return None

    def find_all(self, documents: Iterable[Document]) -> list[Any]:
        if self._is_plain:
            return list(map(dict.get, documents, repeat(self.written)))
        return list(map(self.find, documents))

    def has_any(self, document: Document, values: frozenset[str]) -> bool:
        """Whether the field, or an item of it, is written as one of `values`."""
        found = self.find(document)
        items = found if isinstance(found, list) else (found,)
        return any(_spelling(item) in values for item in items)

    def _choices_in(self, document: Document) -> Iterable[tuple[str, list[str]]]:
        return self._steps


class EnvelopePath(FieldPath):
    """Choices that are different envelopes. Once one is recognised, nothing outside it counts.

    A Zendesk event has its own `id` and `subject`, which must not stand in for its ticket's.
    """

    def _choices_in(self, document: Document) -> Iterable[tuple[str, list[str]]]:
        envelope = None
        for choice, steps in self._steps:
            if envelope is None and len(steps) > 1 and isinstance(document.get(steps[0]), dict):
                envelope = steps[0]
            if envelope in (None, steps[0]):
                yield choice, steps


@functools.lru_cache(64)
def first_steps(paths: tuple[str, ...]) -> frozenset[str]:
    return frozenset(_steps(choice)[0] for path in paths for choice in FieldPath(path).choices)


def leaves(document: Document, items: int = _MAX_OBJECTS_VISITED) -> Iterator[tuple[str, Any]]:
    """Each value's path, outermost first, with `items` of each array. `?` hides an odd key."""
    waiting: deque[tuple[str, Iterable[tuple[Any, Any]]]] = deque([("", document.items())])
    for _ in range(_MAX_OBJECTS_VISITED):
        if not waiting:
            return
        prefix, pairs = waiting.popleft()
        for key, value in pairs:
            is_name = type(key) is int or _FIELD_NAME.fullmatch(key)  # any other could be prose
            path = f"{prefix}{key}" if is_name and len(prefix) <= 80 else f"{prefix[:80]}?"
            if isinstance(value, dict) and value:
                waiting.append((f"{path}.", value.items()))
            elif isinstance(value, list) and value and (items > 1 or isinstance(value[0], dict)):
                waiting.append((f"{path}.", enumerate(value[:items])))
            else:
                yield path, value


def fields_found(document: Document) -> str:
    """The paths in a document. A key that could be prose is left out."""
    paths = (path for path, _ in leaves(document, items=1) if "?" not in path)
    names = list(islice(paths, _MAX_LISTED + 1))
    more = " and more" if len(names) > _MAX_LISTED else ""
    return ", ".join(names[:_MAX_LISTED]) + more if names else "none"


def _steps(choice: str) -> list[str]:
    dotted = re.sub(r"\[(-?\d+|\*)\]", r".\1", choice)
    return dotted.removeprefix("$.").removeprefix(".").split(".")


def _last_name(steps: list[str]) -> str:
    """MongoDB's `_id.$oid` names the field `_id`."""
    return steps[-2] if len(steps) > 1 and steps[-1].startswith("$") else steps[-1]


def _follow(node: Any, steps: list[str]) -> Any:
    for position, step in enumerate(steps):
        if isinstance(node, dict):
            node = node.get(step)
        elif not isinstance(node, list):
            return None
        elif step == "*":
            matches = Matches()
            for found in (_follow(item, steps[position + 1 :]) for item in node):
                if found is not None:
                    matches += found if isinstance(found, Matches) else [found]
            return matches or None
        elif _INDEX.fullmatch(step) and -len(node) <= int(step) < len(node):
            node = node[int(step)]
        else:
            return None
    return node


def _spelling(value: Any) -> str | None:
    if isinstance(value, str):
        return value
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, date | time):  # these and UUIDs are Avro's logical types
        return value.isoformat()
    return str(value) if isinstance(value, int | float | Decimal | UUID) else None


MAX_NAME_CHARS = 200
# As in Jira's `fields.summary`.
CONTAINERS = ("fields", "properties", "source", "ticket", "data", "attributes", "node", "_source")
_NOT_IN_NAMES = re.compile(r"[^\w#]|_")
_QUALIFIERS = re.compile(  # as in "Description (plain text)"
    rf"^(?:{'|'.join(CONTAINERS)})\.|[(\[](plain ?text|plain|text|html|full|original)[)\]]",
    re.IGNORECASE,
)
_NAME = re.compile(r"(?=.{1,40}$)([^\W\d]|#)[\w.#°/()-]*(\s+[\w#/().-]+){0,2}")


def loose(name: str) -> str:
    """What stays the same when case, spacing, accents and punctuation differ."""
    return _loose(name) if len(name) < MAX_NAME_CHARS else name


@lru_cache(maxsize=4096)
def _loose(name: str) -> str:
    return _NOT_IN_NAMES.sub("", unicodedata.normalize("NFKD", name).casefold()) or name.strip()


class Names:
    """Names for one thing, the likeliest first."""

    def __init__(self, *written: str) -> None:
        self.ranks = {name: n for n, name in enumerate(dict.fromkeys(map(loose, written)))}

    def rank(self, name: str) -> int | None:
        return self.ranks.get(loose(name), self.ranks.get(loose(_QUALIFIERS.sub("", name))))

    def among(self, names: Iterable[str]) -> list[str]:
        ranks = {name: rank for name in names if (rank := self.rank(name)) is not None}
        return sorted(ranks, key=ranks.__getitem__)


def _read(table: str) -> Names:
    written = re.split(r", |\n", _TABLES[table].strip())
    each = (product(*(part.split("|") for part in name.split(" + "))) for name in written)
    return Names(*map(" ".join, chain.from_iterable(each)))


_TABLES = tomllib.loads(Path(__file__).with_name("names.toml").read_text("utf-8"))
IDS, POSSIBLE_IDS, SUBJECTS = _read("ids"), _read("possible_ids"), _read("subjects")
BODIES, POSSIBLE_BODIES, OTHERS = _read("bodies"), _read("possible_bodies"), _read("others")


class Role(NamedTuple):
    role: str  # subject, title or body
    is_doubtful: bool  # its value must look the part too
    rank: int


def role_of(name: str) -> Role | None:
    return _role_of(name) if len(name) < MAX_NAME_CHARS else None


@lru_cache(maxsize=4096)
def _role_of(name: str) -> Role | None:
    if (rank := SUBJECTS.rank(name)) is not None:
        return Role("title" if rank else "subject", False, rank)
    for bodies in (BODIES, POSSIBLE_BODIES):
        if (rank := bodies.rank(name)) is not None:
            return Role("body", bodies is POSSIBLE_BODIES, rank)
    return None


def looks_like_a_name(cell: str) -> bool:
    return bool(_NAME.fullmatch(cell.strip()))


def listed(names: Iterable[str]) -> str:
    return ", ".join([repr(" ".join(name.split())[:40]) for name in names][:_MAX_LISTED]) or "none"
