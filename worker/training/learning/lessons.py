"""What the corrections say of one head: which tickets, and the right classes of each."""

import hashlib
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from worker.messages.corrections import Correction
from worker.models.scores import NamedHead
from worker.training.corrections import Corrections, further_answer
from worker.training.examples import loose, split_cells, usual_spellings

FEWEST_FOR_A_NEW_CLASS = 5  # so that a slip of the keys makes no class


class Lesson(NamedTuple):
    ids: list[str]
    new_classes: tuple[str, ...]
    truth: Tensor  # [ids, the head's classes and then the new ones], of booleans
    fingerprints: list[str]  # by which a model knows what it has learned, and keeps no text


def lessons_of(heads: list[NamedHead], corrections: Corrections) -> list[Lesson]:
    """One for each head. What none of them can use is counted in `corrections.left_out`."""
    names = {loose(head.name) for head in heads[1:]}
    for correction in corrections.by_id.values():
        for name in [name for name in correction.heads if loose(name) not in names][:1]:
            detail = f"The model has no head {name!r}."
            corrections.leave_out("unknown_head", f"for ID {correction.id}", detail)
    return [_lesson(head, corrections, is_first=head is heads[0]) for head in heads]


def _lesson(head: NamedHead, corrections: Corrections, *, is_first: bool) -> Lesson:
    # Two classes may differ only in their spelling, so an exact name comes first.
    own = {loose(label): label for label in head.labels} | {label: label for label in head.labels}
    answers: dict[str, tuple[str, ...]] = {}
    for key, correction in corrections.by_id.items():
        answer = correction.label if is_first else further_answer(correction, head.name)
        if answer is None:
            continue
        if head.multi_label and len(answer) == 1 and loose(answer[0]) not in own:
            answer = split_cells(answer)
        if head.multi_label or len(answer) == 1:
            answers[key] = tuple(own.get(label) or own.get(loose(label), label) for label in answer)
        else:
            detail = f"The head {head.name!r} gives a ticket one class, and this has {len(answer)}."
            corrections.leave_out("not_one_label", f"for ID {key}", detail)

    usual = usual_spellings(label for answer in answers.values() for label in answer)
    for key, answer in answers.items():
        answers[key] = tuple({label if label in own else usual[label] for label in answer})
    uses = Counter(label for answer in answers.values() for label in answer if label not in own)
    new = sorted(label for label, count in uses.items() if count >= FEWEST_FOR_A_NEW_CLASS)
    numbers = {label: number for number, label in enumerate([*head.labels, *new])}
    for key, answer in list(answers.items()):
        for label in [label for label in answer if label not in numbers][:1]:
            detail = f"A new class takes {FEWEST_FOR_A_NEW_CLASS}, and {label!r} has {uses[label]}."
            corrections.leave_out("rare_class", f"for ID {key}", detail)
            del answers[key]

    truth = torch.zeros(len(answers), len(numbers), dtype=torch.bool)
    for row, answer in enumerate(answers.values()):
        truth[row, [numbers[label] for label in answer]] = True
    fingerprints = [_fingerprint(corrections.by_id[key], answer) for key, answer in answers.items()]
    return Lesson(list(answers), tuple(new), truth, fingerprints)


def _fingerprint(correction: Correction, answer: tuple[str, ...]) -> str:
    taught = "\0".join([correction.id, correction.text or "", *sorted(answer)])
    return hashlib.blake2b(taught.encode(errors="replace"), digest_size=4).hexdigest()
