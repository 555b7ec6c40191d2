"""From a file's examples to what a model is fitted on: each text once, in a seeded fold."""

import heapq
import random
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any, TypeAlias

from worker.config.commands import NO_FIELD
from worker.config.settings import MessageSettings
from worker.errors import UsageError, first_few
from worker.files.formats import RowFile
from worker.messages.jsonvalue import MAX_LABEL_CHARS, to_labels
from worker.messages.names import FieldPath
from worker.training.examples import Example, are_repeated, head_name, list_lines
from worker.training.join import place_of
from worker.training.label_cells import Answer, each_label, loose, split_column, usual_spellings

MAX_CLASSES = 1000
_LABELS = ("label", "class", "queue", "category", "group", "name")
_DESCRIPTION = "description"
_LISTED = 10
FOLDS = 10
NEVER_HELD_OUT = -1
FEW_EXAMPLES = 5
_NOT_LETTERS = re.compile(r"[\W\d_]+")
_WORD_BREAKS = re.compile(r"[_/:>-]+|(?<=[a-z])(?=[A-Z])")

# More add little to the picture of a desk's tickets, and each costs a pass of the encoder.
MOST_UNLABELLED = 20_000

# From each label to its description, which may be empty.
Classes: TypeAlias = dict[str, str]


def read_classes(path: str) -> Classes:
    # The tickets' --sheet and --encoding say nothing of this file.
    file = RowFile(path, MessageSettings(), "|".join(_LABELS), "a new heading", [_DESCRIPTION])
    label = FieldPath(
        next(filter(file.columns.named, _LABELS)) if file.columns else "|".join(_LABELS)
    )
    rows = ((n, row if isinstance(row, dict) else {"label": row}) for n, row in file.values())
    return checked_classes(((n, label.find(r), r.get(_DESCRIPTION)) for n, r in rows), file.name)


def checked_classes(rows: Iterable[tuple[int, Any, Any]], source: str) -> Classes:
    """From each row's number, label and description."""
    classes: Classes = {}
    seen: dict[str, int] = {}
    for number, found, description in rows:
        labels, place = to_labels(found), f"Row {number} of {source}"
        if not labels or len(labels) > 1:
            raise UsageError(f"{place} needs one `label` of 1 to {MAX_LABEL_CHARS} characters.")
        if not (description or any(map(str.isalnum, labels[0]))):
            raise UsageError(f"{place} says nothing in words. Give it a `description`, or drop it.")
        if not isinstance(description, str | None):
            raise UsageError(f"{place} has a `description` that is not one text.")
        if (first := seen.setdefault(loose(labels[0]), number)) != number:
            raise UsageError(f"{place} repeats {labels[0]!r} from row {first}. List it once.")
        classes[labels[0]] = (description or "").strip()
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise UsageError(
            f"Training needs 2 to {MAX_CLASSES:,} classes, and {source} lists {len(classes):,}."
        )
    return classes


def _read_field(
    rows: Sequence[Example], number: int, path: str, multi_label: Sequence[str], warnings: list[str]
) -> tuple[list[Answer], bool]:
    """Each row's labels, sorted and in their usual spelling, and whether its head takes several.

    `multi_label` is as the flag gives it. Where it is silent, the answers decide.
    """
    answers, is_asked = [row.answers[number] for row in rows], path in multi_label
    if is_asked or NO_FIELD not in multi_label:
        answers, doubts = split_column(answers, path, is_asked=is_asked)
        warnings += doubts
    usual, where = usual_spellings(each_label(answers)), _where(path, rows[0].answers)
    respelled = [f"Read the label {a!r}{where} as {b!r}." for a, b in usual.items() if a != b]
    warnings += respelled[:_LISTED]
    spelled = {one: one and tuple(sorted({usual[label] for label in one})) for one in set(answers)}
    answers = list(map(spelled.get, answers))
    several = [row.line for row, answer in zip(rows, answers, strict=True) if len(answer or ()) > 1]
    if not several:
        return answers if is_asked else [answer or None for answer in answers], is_asked
    said = f"Some tickets have several labels in {path} ({list_lines(several)})"
    if NO_FIELD in multi_label:
        raise UsageError(
            f"{said}. Drop --multi-label {NO_FIELD}, or pick one, such as the first with "
            f"--label-field {path}.0."
        )
    if not is_asked:
        warnings += [f"{said}, so its head is multi-label. --multi-label {NO_FIELD} prevents that."]
    return answers, True


def _read_listed_field(rows: Sequence[Example], path: str, listed: Iterable[str]) -> list[Answer]:
    """The first field, when its classes are given. A slip of the keys makes no class of its own."""
    spelling = {loose(label): (label,) for label in listed}
    cells = [", ".join(row.answers[0] or ()) for row in rows]
    if unknown := Counter(cell for cell in cells if cell and loose(cell) not in spelling):
        names = first_few([f"{label!r} ({n:,})" for label, n in unknown.most_common()], _LISTED)
        raise UsageError(
            f"These labels in {path} are not in --classes: {names}. Correct them, list them or "
            "empty their cells. If the field holds something else, name a new one with "
            "--label-field."
        )
    return [spelling.get(loose(cell)) for cell in cells]


def _where(path: str, fields: Sized) -> str:
    """Names a field in a message, if there are several."""
    return f" in {path}" if len(fields) > 1 else ""


@dataclass(frozen=True)
class Task:
    """What one head learns."""

    name: str
    labels: tuple[str, ...]
    multi_label: bool
    classes: list[tuple[int, ...] | None]  # of each text; None where it says nothing of this head
    ticket_count: int


@dataclass(frozen=True)
class Dataset:
    tasks: list[Task]
    texts: list[str]  # the tickets, then the name of each class
    folds: list[int]
    warnings: list[str]  # they name lines and labels, and quote no ticket
    # Given a list of classes, the texts that have none of them. They teach the first head too.
    backlog: list[str] | None = None

    @property
    def ticket_count(self) -> int:
        return len(self.texts) - sum(len(task.labels) for task in self.tasks)


def prepare(
    rows: Sequence[Example],
    seed: int,
    label_fields: Sequence[str] = ("label",),
    multi_label: Sequence[str] = (),
    listed: Classes | None = None,
) -> Dataset:
    """`listed` gives the first head's classes, which then need no tickets."""
    warnings: list[str] = []
    fields = [
        (_read_listed_field(rows, path, listed), False)
        if listed and n == 0
        else _read_field(rows, n, path, multi_label, warnings)
        for n, path in enumerate(label_fields)
    ]
    columns, are_multi_label = zip(*fields, strict=True)
    by_row = zip(rows, zip(*columns, strict=True), strict=True)
    rows = [row if row.answers == new else row._replace(answers=new) for row, new in by_row]
    backlog = [row.text for row in unlabelled(rows)] if listed else None
    if not listed and (empty := [row.line for row in rows if not _has_answer(row)]):
        warnings.append(f"Left out {len(empty):,} for missing_label ({list_lines(empty)}).")
    rows = _without_duplicates(list(filter(_has_answer, rows)), label_fields, warnings)
    columns = tuple([row.answers[n] for row in rows] for n in range(len(fields)))
    sizes = [Counter(each_label(column)) for column in columns]
    sizes[0].update(dict.fromkeys(listed or (), 0))
    # A class's name is one more example of it, which counts when there are few.
    names = [(number, label) for number, counts in enumerate(sizes) for label in sorted(counts)]
    tasks = []
    for number, path in enumerate(label_fields):
        if number or not listed:
            _check_classes(sizes[number], _where(path, fields), warnings)
        named = [(label,) if head == number else None for head, label in names]
        tasks.append(_task(path, are_multi_label[number], columns[number], named))
    described = [_class_text(label, None if head else listed) for head, label in names]
    folds = _folds(rows, sizes, seed) + [NEVER_HELD_OUT] * len(names)
    return Dataset(tasks, [row.text for row in rows] + described, folds, warnings, backlog)


def _class_text(label: str, listed: Classes | None) -> str:
    name = _WORD_BREAKS.sub(" ", label)
    return f"{name}: {listed[label]}" if listed and listed[label] else name


def _has_answer(row: Example) -> bool:
    return any(answer is not None for answer in row.answers)


def _task(path: str, is_multi: bool, of_tickets: list[Answer], of_names: Sequence[Answer]) -> Task:
    labels = tuple(answer[0] for answer in of_names if answer)
    index = {label: number for number, label in enumerate(labels)}
    numbers = {
        answer: None if answer is None else tuple(index[label] for label in answer)
        for answer in {*of_tickets, *of_names}
    }
    classes = [numbers[answer] for answer in chain(of_tickets, of_names)]
    ticket_count = len(of_tickets) - of_tickets.count(None)
    return Task(head_name(path), labels, is_multi, classes, ticket_count)


def _without_duplicates(
    rows: Sequence[Example], fields: Sequence[str], warnings: list[str]
) -> list[Example]:
    """A repeated text keeps its commonest answer in each field, and on a tie none."""
    are_copies = are_repeated(loose(row.text) for row in rows)
    copies: dict[str, list[Example]] = defaultdict(list)
    for row in compress(rows, are_copies):
        copies[loose(row.text)].append(row)
    wheres = [_where(path, fields) for path in fields]
    kept: list[Example] = []
    conflicts: list[str] = []
    for row, is_copy in zip(rows, are_copies, strict=True):
        if not is_copy:
            kept.append(row)
        elif group := copies.pop(loose(row.text), None):
            answers = tuple(_vote(group, n, where, conflicts) for n, where in enumerate(wheres))
            kept.append(row._replace(answers=answers))
    warnings += conflicts[:_LISTED]
    if len(conflicts) > _LISTED:
        warnings.append(f"{len(conflicts) - _LISTED:,} more texts have conflicting labels.")
    if repeats := len(rows) - len(kept):
        warnings.append(f"Left out {repeats:,} for repeating an earlier text.")
    return list(filter(_has_answer, kept))


def _vote(copies: Sequence[Example], number: int, where: str, conflicts: list[str]) -> Answer:
    given = {
        n: answer for n, row in enumerate(copies) if (answer := row.answers[number]) is not None
    }
    votes = Counter(given.values()).most_common()
    if len(votes) < 2:
        return votes[0][0] if votes else None
    is_tie = votes[0][1] == votes[1][1]
    names = [repr(", ".join(answer)) for answer, _ in votes[:_LISTED]]
    outcome = "left out" if is_tie else f"kept as {names[0]}"
    lines = list_lines([copies[n].line for n in given])
    conflicts.append(
        f"Conflict{where}: {lines} have one text and labels {', '.join(names)}; {outcome}."
    )
    return None if is_tie else votes[0][0]


def _check_classes(counts: Counter[str], where: str, warnings: list[str]) -> None:
    if len(counts) < 2:
        raise UsageError(
            f"Training needs tickets of at least two classes{where}, and found "
            f"{len(counts)}. Check --label-field, and that no text has two labels."
        )
    if len(counts) > MAX_CLASSES:
        raise UsageError(
            f"There are {len(counts):,} different labels{where}, and the limit is "
            f"{MAX_CLASSES:,}. Check that --label-field names a category."
        )
    if len(counts) > 20 and counts.total() < 1.1 * len(counts):
        raise UsageError(
            f"Nearly every ticket has a label of its own{where}. Check that --label-field "
            "names a category."
        )
    if tiny := [f"{label!r} ({n})" for label, n in sorted(counts.items()) if n < FEW_EXAMPLES]:
        warnings.append(
            f"These classes{where} have under {FEW_EXAMPLES} examples, and will be weak: "
            f"{first_few(tiny, _LISTED)}."
        )


def _folds(rows: Sequence[Example], sizes: Sequence[Counter[str]], seed: int) -> list[int]:
    """Deal each class evenly over the folds.

    Texts that differ only in digits or punctuation, as those from a template do, are never held
    out: validation would reward remembering them. Nor is a class's last remaining example.
    """
    are_alike = are_repeated(_NOT_LETTERS.sub("", row.text.casefold()) for row in rows)
    free = array("I")  # a tenth of a list's memory
    for index, row in enumerate(rows):
        if not (are_alike[index] or _is_lone_example(row, sizes)):
            free.append(index)
    random.Random(seed).shuffle(free)
    by_answers: dict[tuple[Answer, ...], array[int]] = defaultdict(lambda: array("I"))
    for index in free:
        by_answers[rows[index].answers].append(index)
    order = sorted(by_answers, key=lambda answers: [(a is None, a or ()) for a in answers])
    folds = [NEVER_HELD_OUT] * len(rows)
    for turn, index in enumerate(chain.from_iterable(by_answers[answers] for answers in order)):
        folds[index] = turn % FOLDS
    return folds


def _is_lone_example(row: Example, sizes: Sequence[Counter[str]]) -> bool:
    pairs = zip(row.answers, sizes, strict=True)
    return any(counts[label] == 1 for answer, counts in pairs for label in answer or ())


def unlabelled(rows: Sequence[Example], most: int = MOST_UNLABELLED) -> list[Example]:
    """Each text that no row gives a first answer, once. A sample is the same in every round."""
    first_of: dict[str, Example | None] = {}  # of the texts that are repeated
    repeats = are_repeated(loose(row.text) for row in rows)
    for row in compress(rows, repeats):
        first_of.setdefault(text := loose(row.text), row)
        if row.answers[0] is not None:
            first_of[text] = None
    single = (row for row in compress(rows, ~repeats) if row.answers[0] is None)
    waiting = chain(single, filter(None, first_of.values()))
    return heapq.nsmallest(most, waiting, key=lambda row: place_of(loose(row.text)))
