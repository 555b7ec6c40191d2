"""Whether a refitted head is better than the old one, on tickets that it was not fitted on.

People correct mistakes, so on corrections alone the old head scores near 0 and any change wins.
What a change breaks lies among the tickets that nobody corrected, so those are counted too.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import normalize

from worker.models.weights import Familiarity
from worker.progress import advance
from worker.training.head import (
    LinearHead,
    Sample,
    Scored,
    calibrate,
    fit_temperature,
    make_stand_ins,
    refit,
    threshold_for,
    with_added_logits,
)
from worker.training.metrics import Threshold

Reason: TypeAlias = Literal[
    "better", "too_few", "noise", "forgets", "not_better", "class_worse", "test_worse"
]

FEWEST_CORRECTIONS = 10
_STANDARD_ERRORS = 2.0
RIGHT_PER_MISTAKE = 4  # where too few real tickets show how often the old head is right
_SURE_CHANGES_RIGHT = 0.9  # the share of the surest changes that are taken to be of mistakes
_DOUBT_FACTOR = 1.5  # a model may be wrong this much more often than its confidence says
_SURE = 0.9
MOST_FORGOTTEN = 0.1  # of the stand-ins that the old head was sure of
_MOST_COMPARED = 3000

_CLEAR_DROP = 0.05  # in recall
_FALSE_ALARMS = 0.1  # the chance that noise alone makes some class seem worse
_MACRO_STANDARD_ERRORS = 3.0
# The chance that a corrected ticket scores lower for its old class than one that stayed there.
# On three data sets, mistakes gave 0.8 or more, and right answers that were moved 0.73 or less.
_TOLD_APART = 0.76
_FEWEST_MOVED = 10
# Of the corrections. On BANKING77, sound moves that the model thought unlikely were 8% at most.
_BULK = 0.15

FOLDS = 5
ALWAYS_FITTED = -1  # the fold of a correction that the old model has learned, and so is no test
_FEWEST_TO_CLEAR_A_CLASS = 20  # tickets of the fixed test
_FEWEST_TO_CALIBRATE = 100


@dataclass(frozen=True)
class Comparison:
    old: float
    new: float


@dataclass(frozen=True)
class Verdict:
    reason: Reason
    held_out: Comparison | None = None  # accuracy on the corrections
    estimate: Comparison | None = None  # accuracy on all tickets, corrected or not
    margin: float | None = None  # that the estimate's gain must pass
    forgotten: float | None = None


def judge(
    head: LinearHead,
    corrections: Scored,
    truth: Tensor,
    uncorrected: Scored,
    uncorrected_count: float,
    stand_ins: Scored,
    new_classes: int,
) -> Verdict:
    """`uncorrected` is an even sample of `uncorrected_count` tickets. New classes come last."""

    def changed(scored: Scored) -> Tensor:
        return (head.answers(scored.old) != head.answers(scored.new)).any(dim=1)

    def confidence(scored: Scored) -> Tensor:
        return head.chance_of(head.answers(scored.old), scored.old)

    was_right, is_right = ((head.answers(scores) == truth).all(dim=1) for scores in corrections)
    mistakes, fixed = _count(~was_right), _count(is_right & ~was_right)
    moved = changed(corrections) & ~was_right
    each = uncorrected_count / max(1, len(uncorrected.old))

    # Unreported mistakes for each reported one, whose fate they are taken to share.
    hidden = 0.0
    if moved.any() and uncorrected_count:
        # Where the new head departs furthest from the old, nearly every ticket is a mistake.
        far = _distance(corrections)[moved].median()
        reported = _count(moved & (_distance(corrections) >= far))
        others = each * _count(changed(uncorrected) & (_distance(uncorrected) >= far))
        hidden = max(0.0, _SURE_CHANGES_RIGHT * (reported + others) / reported - 1)
        hidden = min(hidden, uncorrected_count / mistakes)
        # A model's doubt limits its mistakes, but for those of a class that it does not have.
        is_old_class = ~truth[:, truth.shape[1] - new_classes :].any(dim=1)
        if among_old := _count(is_old_class & ~was_right):
            doubt = each * float((1 - confidence(uncorrected)).sum())
            hidden = min(hidden, _DOUBT_FACTOR * doubt / among_old)

    missing = max(0.0, RIGHT_PER_MISTAKE * mistakes - _count(was_right) - uncorrected_count)
    each_stand_in = missing / max(1, len(stand_ins.old))
    broken = [  # how many tickets, and how many each observed one stands for
        (_count(was_right & ~is_right), 1.0),
        (max(0.0, each * _count(changed(uncorrected)) - hidden * _count(moved)), each),
        (each_stand_in * _count(changed(stand_ins)), each_stand_in),
    ]
    total = len(truth) + uncorrected_count + missing
    gain = ((1 + hidden) * fixed - sum(count for count, _ in broken)) / total
    # McNemar's variance, with weights.
    variance = (1 + hidden) ** 2 * fixed + sum(count * weight for count, weight in broken)
    margin = _STANDARD_ERRORS * math.sqrt(variance) / total
    before = 1 - (1 + hidden) * mistakes / total
    sure = confidence(stand_ins) >= _SURE
    forgotten = _count(changed(stand_ins) & sure) / max(1, _count(sure))
    reason: Reason = "better" if gain > margin else "not_better"
    return Verdict(
        "forgets" if reason == "better" and forgotten > MOST_FORGOTTEN else reason,
        Comparison(_count(was_right) / len(truth), _count(is_right) / len(truth)),
        Comparison(before, max(0.0, before + gain)),
        margin,
        forgotten,
    )


def is_noise(rows: Tensor, truth: Tensor) -> bool:
    """Whether tickets that are alike share an answer no more often than any two do.

    Such answers would still move a head towards the commonest of them, which can look like a gain.
    """
    rows, truth = rows[-_MOST_COMPARED:], truth[-_MOST_COMPARED:]
    _, answers, sizes = torch.unique(truth, dim=0, return_inverse=True, return_counts=True)
    chance = float((sizes * (sizes - 1)).sum()) / (len(rows) * (len(rows) - 1))
    # Two tickets are often each other's nearest, which doubles the variance.
    margin = _STANDARD_ERRORS * math.sqrt(2 * chance * (1 - chance) / len(rows))
    if not 0 < 2 * margin < 1 - chance:
        return False  # nearly all have one answer, or each has its own, so this cannot tell
    rows = normalize(rows - rows.mean(dim=0))
    nearest = (rows @ rows.T).fill_diagonal_(-torch.inf).argmax(dim=1)
    return _count(answers[nearest] == answers) / len(rows) <= chance + margin


def _distance(scored: Scored) -> Tensor:
    return (scored.new - scored.old).abs().sum(dim=1)


def _count(marks: Tensor) -> int:
    return int(marks.sum())


@dataclass(frozen=True)
class ClassChange:
    """In recall."""

    label: str
    tickets: int
    old: float
    new: float
    worse: bool


def class_changes(
    head: LinearHead, labels: Sequence[str], sample: Sample, doubted: Container[int] = ()
) -> list[ClassChange]:
    """The largest drop first.

    A class that was given too often loses a few of its own tickets with the others' that it gives
    back. So it is worse only if its F1 falls too, or its corrections are `doubted`.
    """
    old, new = (head.answers(scores) for scores in sample.scored)
    weights = sample.weights[:, None]
    truth = sample.truth * weights
    sizes, hits_before, hits = ((truth * marks).sum(dim=0) for marks in (1, old, new))
    f1_falls = hits / ((new * weights).sum(dim=0) + sizes) < hits_before / (
        (old * weights).sum(dim=0) + sizes
    )
    # McNemar's, with weights.
    spreads = (truth * weights.clamp(min=1) * (old != new)).sum(dim=0).sqrt()
    margins = spreads * NormalDist().inv_cdf(1 - _FALSE_ALARMS / max(4, len(labels)))
    is_sure = f1_falls & (hits_before - hits > margins)
    changes = []
    for number, label in enumerate(labels):
        if size := round(float(sizes[number])):
            before, after = (float(x[number] / sizes[number]) for x in (hits_before, hits))
            worse = before - after >= _CLEAR_DROP and (number in doubted or bool(is_sure[number]))
            changes.append(ClassChange(label, size, round(before, 4), round(after, 4), worse))
    return sorted(changes, key=lambda change: change.new - change.old)


def doubting(
    head: LinearHead, sample: Sample, corrections: int, old_classes: int, *, are_real: bool
) -> tuple[Sample, set[int]]:
    """With the classes whose right tickets seem to have been moved away, as by a macro.

    Such tickets count towards their old class again. The `corrections` are first in the sample.
    """
    given, truth = head.answers(sample.scored.old), sample.truth.clone()
    is_corrected = torch.arange(len(truth)) < corrections
    # The model could not have doubted a ticket of a class that it does not have.
    is_judged = is_corrected & (truth[:, old_classes:].sum(dim=1) == 0)
    moved = given & (truth == 0) & is_judged[:, None]
    doubt = given * (1 - sample.scored.old)
    chances, doubted = head.chance_of(sample.truth.bool(), sample.scored.old), set()
    for number in (moved.sum(dim=0) >= _FEWEST_MOVED).nonzero().flatten().tolist():
        own, scores = moved[:, number], sample.scored.new[:, number]
        if not are_real:
            own, share = _bulk_move(own, sample.truth, chances, moved.any(dim=1))
        elif _lower(scores[own], scores[given[:, number] & ~is_corrected]) < _TOLD_APART:
            share = _share_too_many(moved.sum(dim=0), sample.weights @ doubt, number)
        else:
            continue  # they differ from the tickets that stayed, as a new topic's would
        if share:
            doubted.add(number)
            truth[own] = torch.lerp(truth[own], given[own].float(), share)
    return sample._replace(truth=truth), doubted


def _share_too_many(moved: Tensor, expected_mistakes: Tensor, number: int) -> float:
    """Of one class's corrections, beyond the rate at which the others' mistakes are corrected."""
    count, own = float(moved[number]), float(expected_mistakes[number])
    others, theirs = float(moved.sum()) - count, float(expected_mistakes.sum()) - own
    if others < _FEWEST_MOVED:  # too few to give a rate, so every mistake may have been corrected
        others = theirs = 1.0
    expected = own * others / max(theirs, 1e-6)
    is_clear = count - expected > _MACRO_STANDARD_ERRORS * math.sqrt(expected)
    return 1 - expected / count if is_clear else 0


def _bulk_move(own: Tensor, truth: Tensor, chances: Tensor, moved: Tensor) -> tuple[Tensor, float]:
    """Of one class's corrections, those with the commonest answer, and 1 if they seem a macro's.

    With no tickets that stayed to compare them with, all that shows is that they are many, and
    that the old head gave their answer lower `chances` than it gave the others'.
    """
    answers, counts = torch.unique(truth[own], dim=0, return_counts=True)
    bulk = own & (truth == answers[counts.argmax()]).all(dim=1)
    size, others = int(bulk.sum()), chances[moved & ~bulk]
    if size < _BULK * (size + len(others)) or min(size, len(others)) < _FEWEST_MOVED:
        return bulk, 0
    spread = math.sqrt((1 / size + 1 / len(others)) / 12)  # Mann and Whitney's
    return bulk, float(_lower(chances[bulk], others) - 0.5 > _MACRO_STANDARD_ERRORS * spread)


def _lower(first: Tensor, second: Tensor) -> float:
    """The chance that a value of the first is under one of the second. NaN if there is none."""
    return float((torch.searchsorted(first.sort().values, second.contiguous()) / len(first)).mean())


class Rows(NamedTuple):
    rows: Tensor  # as the head takes them
    folds: Tensor


class Evidence(NamedTuple):
    """Each truth is [tickets, labels] of booleans."""

    labels: Sequence[str]  # the head's own, then the new ones
    corrected: Rows
    truth: Tensor
    uncorrected: Rows
    uncorrected_count: float  # that they stand for
    test: tuple[Tensor, Tensor] | None  # rows and truth


@dataclass(frozen=True)
class Tested:
    tickets: int
    accuracy: Comparison
    classes: list[ClassChange]


@dataclass(frozen=True)
class Trial:
    verdict: Verdict
    classes: Sequence[ClassChange] = ()  # estimated on all tickets
    test: Tested | None = None
    # Only if the verdict is `better`:
    head: LinearHead | None = None
    temperature_factor: float = 1.0
    threshold: Threshold | None = None
    # Whether it is from tickets like the desk's: none made up, and no hard ones taken out.
    is_threshold_fair: bool = False
    unseen: Tensor | None = None  # the scores of the corrected and uncorrected tickets, held out


def try_refit(
    old: LinearHead, known: Familiarity | None, evidence: Evidence, target_precision: float
) -> Trial:
    labels, corrected, truth, uncorrected, others_count, test = evidence
    unseen = corrected.folds != ALWAYS_FITTED
    if unseen.sum() < FEWEST_CORRECTIONS:
        return Trial(Verdict("too_few"))
    own = len(old.bias)
    real = torch.cat([corrected.rows, uncorrected.rows])
    of_new_classes = old.embeddings(corrected.rows[truth[:, own:].any(dim=1)])
    made = make_stand_ins(old, known, old.embeddings(real), of_new_classes)
    old = old.with_classes(len(labels) - own)
    folds = torch.randperm(len(made.rows), generator=torch.Generator().manual_seed(0)) % FOLDS
    stand_ins = Rows(with_added_logits(old, made.rows, real), folds)
    scored = _cross_validated(old, truth, (corrected, stand_ins, uncorrected))
    held_out, answers = Scored(*(scores[unseen] for scores in scored[0])), truth[unseen]
    made_up, others = Scored(*(scores[made.is_clear] for scores in scored[1])), scored[2]
    verdict = judge(old, held_out, answers, others, others_count, made_up, len(labels) - own)
    if is_noise(old.embeddings(corrected.rows[unseen]), answers):
        return Trial(replace(verdict, reason="noise"))

    # A topic that holds little else than the mistakes is not all of a desk's tickets.
    mistakes = int((old.answers(held_out.old) != answers).any(dim=1).sum())
    if not (are_real := others_count > mistakes / 2):
        others, others_count = made_up, max(0, (1 + RIGHT_PER_MISTAKE) * mistakes - len(answers))
    factor, sample = calibrate(old, held_out, answers, others, others_count, are_real=are_real)
    judged, doubted = doubting(old, sample, len(answers), own, are_real=are_real)
    classes = class_changes(old, labels, judged, doubted)
    if verdict.reason != "better":
        return Trial(verdict, classes)

    new, tested = refit(old, corrected.rows, truth, stand_ins.rows, uncorrected.rows), None
    is_fair = are_real and bool(unseen.all())
    if test:
        rows, right = test
        scores = Scored(old.scores(rows), new.scores(rows))
        fixed = Sample(scores, right.float(), torch.ones(len(rows)))
        shares = (float((old.answers(x) == right).all(dim=1).float().mean()) for x in scores)
        tested = Tested(len(rows), Comparison(*shares), class_changes(old, labels, fixed))
        classes = _unless_cleared(classes, tested)
        if not is_fair and len(rows) >= _FEWEST_TO_CALIBRATE:
            marks = right.float() if old.multi_label else right.int().argmax(dim=1)
            factor, sample, is_fair = fit_temperature(new.logits(rows), marks), fixed, True
    if any(change.worse for change in (*classes, *(tested.classes if tested else ()))):
        return Trial(replace(verdict, reason="class_worse"), classes, tested)
    if tested and tested.accuracy.new < tested.accuracy.old:
        return Trial(replace(verdict, reason="test_worse"), classes, tested)
    threshold = threshold_for(old, sample, factor, target_precision)
    unseen = torch.cat([scored[0].new, scored[2].new])
    return Trial(verdict, classes, tested, new, factor, threshold, is_fair, unseen)


def _cross_validated(old: LinearHead, truth: Tensor, groups: Sequence[Rows]) -> list[Scored]:
    """For the corrections, the stand-ins and the uncorrected tickets."""
    scored = [Scored(old.scores(group.rows), old.scores(group.rows)) for group in groups]
    for fold in range(FOLDS):
        first, *rest = (group.rows[group.folds != fold] for group in groups)
        new = refit(old, first, truth[groups[0].folds != fold], *rest)
        for (rows, folds), scores in zip(groups, scored, strict=True):
            scores.new[folds == fold] = new.scores(rows[folds == fold])
        advance()
    return scored


def _unless_cleared(estimated: list[ClassChange], tested: Tested) -> list[ClassChange]:
    """Labelled tickets on which a class is no worse outweigh an estimate."""
    enough = (one for one in tested.classes if one.tickets >= _FEWEST_TO_CLEAR_A_CLASS)
    cleared = {one.label for one in enough if one.new >= one.old}
    return [replace(one, worse=one.worse and one.label not in cleared) for one in estimated]
