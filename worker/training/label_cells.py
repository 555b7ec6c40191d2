"""Labels as people and tools write them: spellings, several in a cell, objects, placeholders."""

import ast
import contextlib
import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Container, Iterable, Sequence
from itertools import product
from typing import Any, TypeAlias

import orjson

from worker.config.commands import NO_FIELD
from worker.errors import UsageError
from worker.messages.jsonvalue import to_labels

# A ticket's labels in one field. None when it lacks them; empty when no class applies.
Answer: TypeAlias = tuple[str, ...] | None

# What may stand between the labels in one cell. Those that a class's name seldom holds come first.
_SURE_JOINER = re.compile(r"[;；|\n\t]|,(?=[^\s\d])")
_LIKELY_JOINERS = [re.compile("[,，、]"), re.compile(r"(?<=\S)#+(?=\w)")]  # `C#` is one name
_OTHER_JOINERS = [*map(re.compile, ["/", r"\+(?=\s*\w)", "[&:~^]+", " (?:and|AND|-) ", " #", " "])]
_PROSE = re.compile(r" (and|or|&) ")  # as in `Loans, leases and cards`

_MAX_CELL_CHARS = 20_000
# Label Studio's, then those of Avro's JSON form.
_WRAPPERS = ("choices", "taxonomy", "labels", "value", "result", "string", "int", "long", "array")
_PRINTED_ARRAY = re.compile(r"(?:array|tensor)\((\[.*\])[^]]*\)", re.DOTALL)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# As Python, numpy and R print one. numpy leaves out the commas, and names each item's type.
_ITEM = rf"\s*(?:(?:np\.str_\(|u)?(?:{_QUOTED})\)?|None|nan|null)\s*,?"
_QUOTED_LIST = re.compile(rf"(?:c?\(|[\[{{])(?:{_ITEM})*[])}}]")
_BARE_LIST = re.compile(r"\[[^][]*\]|\{[^{}:]*\}")  # as Java and PostgreSQL print one
_SHARE = re.compile(r"[01]\.?0*|0\.\d+|[\d.]+e-\d+|true|false", re.IGNORECASE)
_PLACEHOLDER = re.compile(
    r"[-(<\[ ]*(null|nil|nan|none|#?n[/.]?a|undefined|unlabell?ed|no[ _]label|not[ _]set|tbd"
    r"|please select|(?-i:NaT))[-)>\]. ]*|[(<\[](blanks?|empty)[)>\]]|\\n|''|[-–—?]+"
    r"|#(ref|value|name|null|num|div/0)[!?]|-(1|99|100|999)(\.0)?",
    re.IGNORECASE,
)
# Beside one of these, the word is a class.
_SIBLINGS = {
    "none": {"low", "medium", "high", "minor", "major", "mild", "severe", "partial", "full"},
    "na": {"eu", "emea", "apac", "latam"},
}


def loose(text: str) -> str:
    """What stays the same when only case, spacing and Unicode's form differ."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def usual_spellings(labels: Iterable[str]) -> dict[str, str]:
    """From each label to its commonest spelling, so that `Billing` and `billing.` are one class."""
    usual: dict[str, str] = {}
    counts = Counter(labels).most_common()
    return {label: usual.setdefault(loose(label).removesuffix("."), label) for label, _ in counts}


def each_label(answers: Iterable[Sequence[str] | None]) -> Iterable[str]:
    return (label for answer in answers for label in answer or ())


def labels_in(value: Any) -> Answer:
    """One ticket's, with any repeats. What only the whole column shows is for `read_column`."""
    if isinstance(value, str):
        return _in_text(value.strip()) if len(value) <= _MAX_CELL_CHARS else None
    if isinstance(value, dict):
        return _in_object(value)
    if not isinstance(value, list):
        return to_labels(value)
    if len({str(item.get("from_name")) for item in value if isinstance(item, dict)}) > 1:
        return None  # the answers to several of Label Studio's questions
    labels: tuple[str, ...] = ()
    for item in value:
        if item is not None and item != "":
            found = _in_object(item) if isinstance(item, dict) else to_labels([item])
            if found is None:
                return None
            labels += found
    return labels


def read_column(
    answers: Collection[Answer], field: str, classes: Iterable[str] = ()
) -> tuple[dict[Answer, Answer], list[str]]:
    """What each of a field's answers stands for, and lines that say which words are no class.

    `classes` are those of a model or a list, which always stay as they are.
    """
    known = {label.casefold() for label in classes}
    read: dict[Answer, tuple[str, ...]] = {a: a for a in answers if a is not None}
    if _are_bare_lists(read.values(), known):
        read = {a: _bare_items(labels[0]) if labels else () for a, labels in read.items()}
    if _are_one_hot(read.values()):
        raise UsageError(
            f"The labels in {field} are one-hot lists or scores, such as [0, 1, 0], which name no "
            'class. Save the names instead, such as ["billing"] or {"billing": 1, "shipping": 0}.'
        )
    names = {label for labels in read.values() for label in labels}
    doubtful = {n for n in names if _PLACEHOLDER.fullmatch(n) and n.casefold() not in known}
    blanks = {name for name in doubtful if not _is_a_class(name, names - doubtful)}
    warnings = [
        f"Read {name!r} in {field} as no label. If it is a class, give it another name."
        if name in blanks
        else f"Read {name!r} in {field} as a class. If it means no label, empty those cells."
        for name in sorted(doubtful)
    ]
    meanings: dict[Answer, Answer] = {None: None}
    for answer, labels in read.items():
        kept = tuple(dict.fromkeys(label for label in labels if label not in blanks))
        meanings[answer] = None if labels and not kept else kept
    return meanings, warnings


def split_column(
    answers: Sequence[Answer], path: str, *, is_asked: bool
) -> tuple[list[Answer], list[str]]:
    """With the labels of each cell apart, where the whole column shows that they are several."""
    listed = {label for answer in answers if answer and len(answer) > 1 for label in answer}
    parts = _split(dict.fromkeys(each_label(answers)), listed, path, is_asked=is_asked)
    split = {one: one and tuple(each_label(map(parts.get, one))) for one in set(answers)}
    labels = dict.fromkeys(each_label(parts.values()))
    alone = set(map(loose, labels))
    warnings = [
        f"Read {label!r} as one class. If it is several, add --multi-label {path}."
        for label in labels
        if any(_joined([label], joiner, alone) for joiner in _OTHER_JOINERS)
    ]
    return list(map(split.get, answers)), warnings[:1]


def split_cells(cells: Sequence[str], whole: Container[str] = ()) -> tuple[str, ...]:
    """A spreadsheet holds several labels in one cell. `whole` has known classes, as `loose`."""
    return tuple(label for cell in cells for label in _split_cell(cell, whole))


def _split_cell(cell: str, whole: Container[str]) -> list[str]:
    if loose(cell) in whole:
        return [cell]
    for joiner in (_SURE_JOINER, *_LIKELY_JOINERS, *_OTHER_JOINERS):
        parts = _cut(cell, joiner)
        if all(loose(part) in whole for part in parts):
            return parts
    return _cut(cell, _SURE_JOINER, *_LIKELY_JOINERS)


def _cut(cell: str, *joiners: re.Pattern[str]) -> list[str]:
    parts = re.split("|".join(joiner.pattern for joiner in joiners), cell)
    return list(filter(None, map(str.strip, parts)))


def _split(
    labels: Collection[str], listed: set[str], path: str, *, is_asked: bool
) -> dict[str, list[str]]:
    """The labels in each cell. Those that an array has `listed` are apart already."""
    alone, cells = set(map(loose, labels)), [label for label in labels if label not in listed]
    joiners = [j for j in (_SURE_JOINER, *_LIKELY_JOINERS) if _joined(cells, j, alone)]
    # `Sales & Marketing` may be a third class, so one such cell shows nothing.
    fewest = 1 if is_asked else 2
    joiners += [j for j in _OTHER_JOINERS if _joined(cells, j, alone) >= fewest][:1]
    parts = {label: [label] for label in labels}
    for cell, joiner in product(cells, joiners):
        parts[cell] = [label for part in parts[cell] for label in _apart(part, joiner, alone)]
    if is_asked:
        whole = listed.union(*(found for found in parts.values() if len(found) > 1))
        return parts | {c: [*split_cells([c])] for c in cells if not whole.issuperset(parts[c])}
    _refuse_doubtful({*each_label(parts.values())} - listed, path)
    return parts


def _apart(cell: str, joiner: re.Pattern[str], alone: set[str]) -> list[str]:
    """`Returns/Refunds` stays whole beside `billing/shipping`, if neither half is a class."""
    parts = _cut(cell, joiner)
    is_joined = len(parts) > 1 and not alone.isdisjoint(map(loose, parts))
    return parts if is_joined or joiner is _SURE_JOINER else [cell]


def _joined(cells: Iterable[str], joiner: re.Pattern[str], alone: set[str]) -> int:
    """How many cells are like `billing;shipping`, if most of those with this joiner are."""
    cuts = [parts for cell in cells if len(parts := _cut(cell, joiner)) > 1]
    count = sum({*map(loose, parts)} <= alone for parts in cuts)
    return count if 2 * count > len(cuts) else 0


def _refuse_doubtful(labels: Collection[str], path: str) -> None:
    """A comma is usual in one class's name, so it counts only if a part is found elsewhere."""
    parts = {label: {*map(loose, _cut(label, *_LIKELY_JOINERS))} for label in sorted(labels)}
    uses = Counter(name for names in parts.values() for name in names)
    for label, names in parts.items():
        recurs = len(names) > 1 and any(uses[name] > 1 for name in names)
        if len(_cut(label, _SURE_JOINER)) > 1 or (recurs and not _PROSE.search(label)):
            raise UsageError(
                f"The label {label!r} in {path} may be several. If it is, add --multi-label "
                f"{path}. If it is one class, add --multi-label {NO_FIELD}."
            )


@functools.lru_cache(4096)
def _in_text(text: str) -> Answer:
    if text in ("set()", "character(0)"):
        return ()
    if printed := _PRINTED_ARRAY.fullmatch(text):
        text = printed[1]
    if text.startswith(("[", "{", "(", "c(")):
        if _QUOTED_LIST.fullmatch(text):
            return labels_in([_literal(item) for item in re.findall(_QUOTED, text)])
        if isinstance(found := _literal(text), list | dict | tuple):
            return labels_in(list(found) if isinstance(found, tuple) else found)
    return to_labels(text)


def _literal(text: str) -> Any:
    """As JSON or as Python writes it. None if it is neither."""
    with contextlib.suppress(ValueError):
        return orjson.loads(text)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    return None


def _in_object(found: dict[Any, Any]) -> Answer:
    wrapper = next((key for key in _WRAPPERS if key in found), None)
    is_map = all(mark in (0, 1, None) for mark in found.values())  # as spaCy's `cats`
    if is_map and not (wrapper and len(found) == 1):
        return to_labels([name for name, mark in found.items() if mark])
    inner = found.get(wrapper)
    if wrapper == "taxonomy" and isinstance(inner, list):
        paths = [to_labels(path) for path in inner]
        return to_labels([" > ".join(path or ()) for path in paths])
    return labels_in(inner) if wrapper and "start" not in found else None  # no span of the text


def _are_bare_lists(answers: Iterable[tuple[str, ...]], known: Collection[str]) -> bool:
    """`[Spam]` may be a class's name, unless every cell has brackets."""
    cells = [labels[0] for labels in answers if len(labels) == 1]
    cells = [cell for cell in cells if not _PLACEHOLDER.fullmatch(cell)]
    is_list = (_BARE_LIST.fullmatch(cell) and cell.casefold() not in known for cell in cells)
    return bool(cells) and all(is_list) and all(len(labels) < 2 for labels in answers)


def _bare_items(cell: str) -> tuple[str, ...]:
    if not _BARE_LIST.fullmatch(cell):
        return (cell,)
    item = r"[\d.]+" if re.fullmatch(r"[\d.\s]+", cell[1:-1]) else r'"[^"]+"|[^,\s][^,]*'
    return tuple(found.strip('" ') for found in re.findall(item, cell[1:-1]))


def _are_one_hot(answers: Iterable[tuple[str, ...]]) -> bool:
    items = [re.findall(r"[^,;|\s]+", " ".join(labels)) for labels in answers]
    lists = [found for found in items if found and not _PLACEHOLDER.fullmatch(" ".join(found))]
    widths = set(map(len, lists))
    is_even = len(widths) == 1 and widths != {1}
    return is_even and all(_SHARE.fullmatch(item) for found in lists for item in found)


def _is_a_class(name: str, others: Collection[str]) -> bool:
    """For a word that tools also write in place of a label."""
    if name in ("-1", "-1.0"):  # of a scale such as -1, 0, 1, and not before 0, 1, 2
        numbers = {other.removesuffix(".0") for other in others}
        is_signed = any(re.fullmatch(r"[-+][\d.]+", number) for number in numbers)
        return is_signed or numbers in ({"1"}, {"0", "1"})
    if _SIBLINGS.get(name.casefold(), set()) & {other.casefold() for other in others}:
        return True
    # Python's None is spelled so whatever the style of the classes.
    is_in_style = any(other[0].isupper() == name[0].isupper() for other in others)
    return name.casefold() == "none" and is_in_style
