"""From a file's examples to what a model is fitted on: each text once, in a seeded fold."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from worker.errors import UsageError
from worker.training.examples import Example, list_lines, loose, usual_spellings

FOLDS = 10
NEVER_HELD_OUT = -1
MAX_CLASSES = 1000
FEW_EXAMPLES = 5
_LISTED = 10
_NOT_LETTERS = re.compile(r"[\W\d_]+")
_WORD_BREAKS = re.compile(r"[_/:>-]+|(?<=[a-z])(?=[A-Z])")


@dataclass(frozen=True)
class Dataset:
    labels: tuple[str, ...]
    texts: list[str]  # the tickets, then the name of each class
    classes: list[int]
    folds: list[int]
    warnings: list[str]  # they name lines and labels, and quote no ticket

    @property
    def ticket_count(self) -> int:
        return len(self.texts) - len(self.labels)


def prepare(rows: Sequence[Example], seed: int) -> Dataset:
    rows, spelling_warnings = _with_one_label(rows)
    rows, duplicate_warnings = _without_duplicates(rows)
    counts = Counter(row.labels[0] for row in rows)
    _check_classes(counts)
    labels = tuple(sorted(counts))
    index = {label: number for number, label in enumerate(labels)}
    # A class's name is one more example of it, which counts when there are few.
    names = [_WORD_BREAKS.sub(" ", label) for label in labels]
    return Dataset(
        labels,
        texts=[row.text for row in rows] + names,
        classes=[index[row.labels[0]] for row in rows] + list(index.values()),
        folds=_folds(rows, seed) + [NEVER_HELD_OUT] * len(labels),
        warnings=spelling_warnings + duplicate_warnings + _tiny_class_warnings(counts),
    )


def _with_one_label(rows: Sequence[Example]) -> tuple[list[Example], list[str]]:
    if several := [row.line for row in rows if len(row.labels) > 1]:
        raise UsageError(
            f"`train` fits one label a ticket, and some have several ({list_lines(several)}). "
            "Pick one, such as the first with --label-field tags.0."
        )
    usual = usual_spellings(label for row in rows for label in row.labels)
    warnings = [f"Read the label {a!r} as {b!r}." for a, b in usual.items() if a != b][:_LISTED]
    if empty := [row.line for row in rows if not row.labels]:
        warnings.append(f"Left out {len(empty):,} for missing_label ({list_lines(empty)}).")
    return [row._replace(labels=(usual[row.labels[0]],)) for row in rows if row.labels], warnings


def _without_duplicates(rows: Sequence[Example]) -> tuple[list[Example], list[str]]:
    """A repeated text keeps its commonest label, and is left out on a tie."""
    copies: dict[str, list[Example]] = defaultdict(list)
    for row in rows:
        copies[loose(row.text)].append(row)
    kept, conflicts = [], []
    for group in copies.values():
        votes = Counter(row.labels[0] for row in group).most_common()
        is_tie = len(votes) > 1 and votes[0][1] == votes[1][1]
        if not is_tie:
            kept.append(group[0]._replace(labels=(votes[0][0],)))
        if len(votes) > 1:
            names = ", ".join(repr(label) for label, _ in votes[:_LISTED])
            outcome = "left out" if is_tie else f"kept as {votes[0][0]!r}"
            lines = list_lines([row.line for row in group])
            conflicts.append(f"Conflict: {lines} have one text and labels {names}; {outcome}.")
    warnings = conflicts[:_LISTED]
    if len(conflicts) > _LISTED:
        warnings.append(f"{len(conflicts) - _LISTED:,} more texts have conflicting labels.")
    if repeats := len(rows) - len(copies):
        warnings.append(f"Left out {repeats:,} for repeating an earlier text.")
    return kept, warnings


def _check_classes(counts: Counter[str]) -> None:
    if len(counts) < 2:
        raise UsageError(
            f"Training needs tickets of at least two classes, and found {len(counts)}. Check "
            "--label-field, and that no text has two labels."
        )
    if len(counts) > MAX_CLASSES:
        raise UsageError(
            f"There are {len(counts):,} different labels, and the limit is {MAX_CLASSES:,}. Check "
            "that --label-field names a category."
        )
    if len(counts) > 20 and counts.total() < 1.1 * len(counts):
        raise UsageError(
            "Nearly every ticket has a label of its own. Check that --label-field names a category."
        )


def _tiny_class_warnings(counts: Counter[str]) -> list[str]:
    tiny = [f"{label!r} ({n})" for label, n in sorted(counts.items()) if n < FEW_EXAMPLES]
    if not tiny:
        return []
    listed = ", ".join(tiny[:_LISTED]) + (" and more" if len(tiny) > _LISTED else "")
    return [f"These classes have under {FEW_EXAMPLES} examples, and will be weak: {listed}."]


def _folds(rows: Sequence[Example], seed: int) -> list[int]:
    """Deal each class evenly over the folds.

    Texts that differ only in digits or punctuation, as those from a template do, are never held
    out: validation would reward remembering them. Nor is a class's last remaining example.
    """
    shapes = [_NOT_LETTERS.sub("", row.text.casefold()) for row in rows]
    shape_counts = Counter(shapes)
    class_sizes = Counter(row.labels for row in rows)
    free = [
        index
        for index, row in enumerate(rows)
        if shape_counts[shapes[index]] == 1 and class_sizes[row.labels] > 1
    ]
    random.Random(seed).shuffle(free)
    folds = [NEVER_HELD_OUT] * len(rows)
    for turn, index in enumerate(sorted(free, key=lambda index: rows[index].labels)):
        folds[index] = turn % FOLDS
    return folds
