"""The answers in one label field: how each class is spelled, and whether a ticket has several."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from worker.errors import UsageError
from worker.training.examples import (
    Answer,
    Example,
    list_lines,
    loose,
    split_cells,
    usual_spellings,
)
from worker.training.recipe import NO_FIELD

LISTED = 10


@dataclass(frozen=True)
class Field:
    path: str
    where: str  # names it in a message, if there are several
    multi_label: bool
    answers: list[Answer]  # of each row, sorted and in their usual spelling
    warnings: list[str]


def read_field(
    rows: Sequence[Example], number: int, path: str, multi_label: Sequence[str]
) -> Field:
    """`multi_label` is as the flag gives it. Where it is silent, the answers decide."""
    answers = [row.answers[number] for row in rows]
    where = f" in {path}" if len(rows[0].answers) > 1 else ""
    cells = dict.fromkeys(_each_label(answers))
    is_split, warnings = path in multi_label, []
    if not is_split and NO_FIELD not in multi_label:
        is_split = _joins_classes(cells)
        warnings += [] if is_split else _joined_cell_warnings(cells, path)
    if is_split:  # what an array lists is already apart
        answers = [split_cells(a) if a and len(a) == 1 else a for a in answers]
    usual = usual_spellings(_each_label(answers))
    warnings += [f"Read the label {a!r}{where} as {b!r}." for a, b in usual.items() if a != b][
        :LISTED
    ]
    answers = [answer and tuple(sorted({usual[label] for label in answer})) for answer in answers]
    several = [row.line for row, answer in zip(rows, answers, strict=True) if len(answer or ()) > 1]
    if several and NO_FIELD in multi_label:
        raise UsageError(
            f"Some tickets have several labels in {path} ({list_lines(several)}). Drop "
            f"--multi-label {NO_FIELD}, or pick one, such as the first with --label-field {path}.0."
        )
    if several and path not in multi_label:
        warnings.append(
            f"Some tickets have several labels in {path} ({list_lines(several)}), so its head is "
            f"multi-label. --multi-label {NO_FIELD} prevents that."
        )
    if several or path in multi_label:
        return Field(path, where, True, answers, warnings)
    return Field(path, where, False, [answer or None for answer in answers], warnings)


def read_listed_field(rows: Sequence[Example], path: str, listed: Iterable[str]) -> Field:
    """The first field, when its classes are given. A slip of the keys makes no class of its own."""
    spelling = {loose(label): label for label in listed}
    answers: list[Answer] = []
    unknown: Counter[str] = Counter()
    for row in rows:
        given = ", ".join(row.answers[0] or ())
        label = spelling.get(loose(given))
        answers.append(None if label is None else (label,))
        unknown.update([given] if given and label is None else [])
    warnings = []
    if unknown:
        names = ", ".join(f"{label!r} ({n:,})" for label, n in unknown.most_common(LISTED))
        warnings.append(
            f"These labels are not in --classes, so their tickets count as unlabelled: {names}"
            f"{' and more' if len(unknown) > LISTED else ''}. Correct them, or list them."
        )
    return Field(path, f" in {path}" if len(rows[0].answers) > 1 else "", False, answers, warnings)


def _each_label(answers: Iterable[Answer]) -> Iterable[str]:
    return (label for answer in answers for label in answer or ())


def _joins_classes(cells: Iterable[str]) -> bool:
    """Whether most cells with a separator are like `billing;shipping`, made of other cells."""
    parts = [set(map(loose, split_cells([cell]))) for cell in cells]
    alone = {name for names in parts if len(names) == 1 for name in names}
    joined = [names <= alone for names in parts if len(names) > 1]
    return 2 * sum(joined) > len(joined)


def _joined_cell_warnings(cells: Iterable[str], path: str) -> list[str]:
    """A comma is usual in one class's name, so it counts only if a part is found elsewhere."""
    parts = {cell: set(map(loose, split_cells([cell]))) for cell in cells}
    uses = Counter(name for names in parts.values() for name in names)
    return [
        f"Read {cell!r} as one class. If it is several, add --multi-label {path}."
        for cell, names in parts.items()
        if len(names) > 1 and (";" in cell or "|" in cell or any(uses[name] > 1 for name in names))
    ][:1]
