"""Refit a head to corrections, and judge it against the old one on tickets that it has not seen.

People correct mistakes, so on corrections alone the old head scores near 0 and any change wins.
What a change breaks lies among the tickets that nobody corrected, so those are counted too.
"""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import normalize

from worker.models.weights import Familiarity
from worker.progress import advance
from worker.training.head import LinearHead, fit_temperature, minimize
from worker.training.metrics import Threshold, choose_threshold

Reason: TypeAlias = Literal[
    "better", "too_few", "noise", "forgets", "not_better", "class_worse", "test_worse"
]

_UNCORRECTED_WEIGHT = 0.5  # a correction's is 1, and so is a stand-in's
# An answer that nobody corrected is likelier to be right than the model thought.
_SHARPENING = 1.5

_STAND_INS = 2000
_NEIGHBOURS = 5
# How far each lies from its centre: towards another centre, and as real tickets differ.
_TOWARDS_NEIGHBOUR, _SCATTER = 0.7, 0.85

# Standard deviations of the priors, which hold the fit still where corrections are few: for the
# temperature's logarithm, then for each chance's logit and its slope.
_SPREADS = torch.tensor([0.3, 3.0, 15.0, 3.0, 15.0])
_USUAL_CONFIDENCE = 0.7
_TINY = 1e-9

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


def refit(
    old: LinearHead, corrected: Tensor, truth: Tensor, stand_ins: Tensor, uncorrected: Tensor
) -> LinearHead:
    """The stand-ins and the uncorrected tickets keep the old head's answers, and so its knowledge.

    Some of those answers are mistakes that nobody reported. A first fit finds the ones that the
    corrections contradict, and they count for less in the second.
    """
    rows = torch.cat([corrected, stand_ins, uncorrected])
    rest, certain = rows[len(truth) :], len(truth) + len(stand_ins)
    targets = torch.cat([truth.float(), old.scores(rest, _SHARPENING)])
    weights = torch.ones(len(rows))
    start = replace(old, added=slice(old.added.stop, None)) if old.added else old
    first = start.fitted(rows[:certain], targets[:certain], weights[:certain])
    answers = old.answers(before := old.scores(rest))
    support = old.chance_of(answers, first.scores(rest)) / old.chance_of(answers, before)
    weights[len(truth) :] = support.nan_to_num(1.0).clamp(max=1)
    weights[certain:] *= _UNCORRECTED_WEIGHT
    return start.fitted(rows, targets, weights)


def make_stand_ins(
    head: LinearHead, known: Familiarity | None, real: Tensor, of_new_classes: Tensor
) -> tuple[Tensor, Tensor]:
    """Made-up tickets, and whether each is clear of the space that corrections give to new classes.

    `real` holds some tickets' embeddings, as `head` takes them, for their scale and scatter.
    """
    length, real = real.norm(dim=1).mean(), normalize(real)
    if known:
        origin, centres = torch.tensor(known.origin), torch.tensor(known.centres)
    else:
        origin, centres = _from_weights(head, real, length)
    rng = torch.Generator().manual_seed(0)
    count = max(_STAND_INS, 2 * len(centres))

    def draw(limit: int) -> Tensor:
        return torch.randint(limit, (count,), generator=rng)

    own = torch.arange(count) % len(centres)
    nearest = (centres @ centres.T).topk(min(_NEIGHBOURS + 1, len(centres))).indices
    neighbours = centres[nearest[own, -1 - draw(max(1, nearest.shape[1] - 1))]]
    scatter = normalize(real[draw(len(real))] - real[draw(len(real))])
    directions = normalize(centres[own] + _TOWARDS_NEIGHBOUR * neighbours + _SCATTER * scatter)
    radius = (1 - origin.square().sum()).clamp(min=1e-6).sqrt()
    taken = ((normalize(of_new_classes) - origin) @ centres.T).argmax(dim=1)
    return normalize(origin + radius * directions) * length, ~torch.isin(own, taken)


def with_added_logits(head: LinearHead, stand_ins: Tensor, real: Tensor) -> Tensor:
    """Stand-ins have no words, so the first stage follows the encoder as on the `real` rows."""
    if not head.added:
        return stand_ins
    alone = replace(head, added=None)
    own, added = alone.logits(real), real[:, head.added]
    centred = own - own.mean(dim=0)
    slope = ((centred * added).sum() / centred.square().sum().clamp(min=_TINY)).clamp(min=0)
    guessed = added.mean(dim=0) + slope * (alone.logits(stand_ins) - own.mean(dim=0))
    return torch.cat([stand_ins, guessed, guessed], dim=1)


def _from_weights(head: LinearHead, real: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """A class's weights point from the middle of the tickets towards its own."""
    if len(head.bias) == 1:
        return real.mean(dim=0), normalize(torch.cat([head.weight, -head.weight]))
    directions = head.weight - head.weight.mean(dim=0)
    # These tickets may be of a few classes, so their mean is moved to where no class is favoured.
    mean = real.mean(dim=0)
    logits = head.weight @ mean + head.bias / length
    shift = torch.linalg.pinv(directions, rtol=1e-2) @ (logits - logits.mean())
    return mean - shift, normalize(directions)


class Sample(NamedTuple):
    """Some tickets' scores from the old head, and from a new one that was fitted without them."""

    old: Tensor
    new: Tensor
    truth: Tensor  # [tickets, classes]: the chance that each class is right
    weights: Tensor  # how many of the desk's tickets each one stands for

    def take(self, chosen: Tensor) -> "Sample":
        return Sample(*(column[chosen] for column in self))

    def distance(self) -> Tensor:
        return (self.new - self.old).abs().sum(dim=1)


def calibrate(
    head: LinearHead, corrections: Sample, others: Sample, count: float, *, are_real: bool
) -> tuple[float, Sample]:
    """The factor for the temperature, and the corrections followed by the other tickets.

    Those stand for `count`. Unless they `are_real`, only the corrections' answers are evidence.
    """
    truth, each = corrections.truth, count / max(1, len(others.old))
    is_confirmed = (head.answers(corrections.old) == truth).all(dim=1)
    fitted = torch.zeros(len(_SPREADS))

    def chances(sample: Sample) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The new scores, and the chances that the old answer is right, corrected and confirmed."""
        answers, scores = head.answers(sample.old), head.tempered(sample.new, fitted[0].exp())
        sureness = head.chance_of(answers, sample.old) - _USUAL_CONFIDENCE
        corrected, confirmed = ((fitted[n] + fitted[n + 1] * sureness).sigmoid() for n in (1, 3))
        return scores, head.chance_of(answers, scores), corrected, confirmed

    def touched(sample: Sample) -> Tensor:
        _, right, corrected, confirmed = chances(sample)
        return torch.lerp(corrected, confirmed, right)

    def log_sum(values: Tensor) -> Tensor:
        return values.clamp(min=_TINY).log().sum()

    def loss() -> Tensor:
        scores, _, corrected, confirmed = chances(corrections)
        seen = log_sum(head.chance_of(truth, scores) * confirmed.where(is_confirmed, corrected))
        unseen = each * log_sum(1 - touched(others)) if are_real else -log_sum(touched(corrections))
        return ((fitted / _SPREADS).square().sum() / 2 - seen - unseen) / len(truth)

    minimize(loss, fitted, steps=100)
    # Bayes' rule, given that nobody touched the ticket.
    scores, right, corrected, confirmed = chances(others)
    if_right = others.truth * right[:, None]
    likely = if_right * (1 - confirmed[:, None]) + (scores - if_right) * (1 - corrected[:, None])
    likely = (likely / (1 - touched(others)).clamp(min=_TINY)[:, None]).clamp(0, 1)
    others = others._replace(truth=likely, weights=others.weights * each)
    return float(fitted[0].exp()), Sample(*map(torch.cat, zip(corrections, others, strict=True)))


def threshold_for(head: LinearHead, sample: Sample, factor: float, target: float) -> Threshold:
    """Each ticket counts as right and as wrong, by the chance of each."""
    given = head.answers(scores := head.tempered(sample.new, factor))
    right = (sample.truth * given).sum(dim=1) / given.sum(dim=1).clamp(min=1)
    weights = torch.cat([right, 1 - right]) * sample.weights.repeat(2)
    counts = weights > 0
    outcome = head.graded(scores.repeat(2, 1)[counts], torch.cat([given, ~given])[counts])
    return choose_threshold(outcome, target, weights[counts].double().numpy())


@dataclass(frozen=True)
class Comparison:
    old: float
    new: float


@dataclass
class Verdict:
    """As `learn --json` gives it."""

    reason: Reason = "too_few"
    held_out: Comparison | None = None  # accuracy on the corrections
    estimate: Comparison | None = None  # accuracy on all tickets, corrected or not
    margin: float | None = None  # that the estimate's gain must pass
    forgotten: float | None = None
    classes: "list[ClassChange]" = field(default_factory=list)  # estimated on all tickets
    test: "Tested | None" = None


def judge(
    head: LinearHead, corrections: Sample, others: Sample, count: float, stand_ins: Sample, own: int
) -> Verdict:
    """The `others` stand for `count` uncorrected tickets. New classes follow the head's `own`."""

    def changed(sample: Sample) -> Tensor:
        return (head.answers(sample.old) != head.answers(sample.new)).any(dim=1)

    old, new, truth, _ = corrections
    was_right, is_right = ((head.answers(scores) == truth).all(dim=1) for scores in (old, new))
    mistakes, fixed = _count(~was_right), _count(is_right & ~was_right)
    moved = changed(corrections) & ~was_right
    each = count / max(1, len(others.old))

    # Unreported mistakes for each reported one, whose fate they are taken to share.
    hidden = 0.0
    if moved.any() and count:
        # Where the new head departs furthest from the old, nearly every ticket is a mistake.
        far = corrections.distance()[moved].median()
        reported = _count(moved & (corrections.distance() >= far))
        unreported = each * _count(changed(others) & (others.distance() >= far))
        hidden = max(0.0, _SURE_CHANGES_RIGHT * (reported + unreported) / reported - 1)
        hidden = min(hidden, count / mistakes)
        # A model's doubt limits its mistakes, but for those of a class that it does not have.
        if among_old := _count(~truth[:, own:].any(dim=1) & ~was_right):
            doubt = each * float((1 - head.chance_of(others.truth, others.old)).sum())
            hidden = min(hidden, _DOUBT_FACTOR * doubt / among_old)

    missing = max(0.0, RIGHT_PER_MISTAKE * mistakes - _count(was_right) - count)
    each_stand_in = missing / max(1, len(stand_ins.old))
    broken = [  # how many tickets, and how many each observed one stands for
        (_count(was_right & ~is_right), 1.0),
        (max(0.0, each * _count(changed(others)) - hidden * _count(moved)), each),
        (each_stand_in * _count(changed(stand_ins)), each_stand_in),
    ]
    total = len(truth) + count + missing
    gain = ((1 + hidden) * fixed - sum(tickets for tickets, _ in broken)) / total
    # McNemar's variance, with weights.
    variance = (1 + hidden) ** 2 * fixed + sum(tickets * weight for tickets, weight in broken)
    margin = _STANDARD_ERRORS * math.sqrt(variance) / total
    before = 1 - (1 + hidden) * mistakes / total
    sure = head.chance_of(stand_ins.truth, stand_ins.old) >= _SURE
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


def _count(marks: Tensor) -> int:
    return int(marks.sum())


@dataclass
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
    old, new, weights = head.answers(sample.old), head.answers(sample.new), sample.weights[:, None]
    truth = sample.truth * weights
    sizes, hits_before, hits = ((truth * marks).sum(dim=0) for marks in (1, old, new))
    given_before, given = ((marks * weights).sum(dim=0) for marks in (old, new))
    f1_falls = hits / (given + sizes) < hits_before / (given_before + sizes)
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
    given, truth = head.answers(sample.old), sample.truth.clone()
    is_corrected = torch.arange(len(truth)) < corrections
    # The model could not have doubted a ticket of a class that it does not have.
    is_judged = is_corrected & (truth[:, old_classes:].sum(dim=1) == 0)
    moved = given & (truth == 0) & is_judged[:, None]
    doubt = given * (1 - sample.old)
    chances, doubted = head.chance_of(sample.truth.bool(), sample.old), set()
    for number in (moved.sum(dim=0) >= _FEWEST_MOVED).nonzero().flatten().tolist():
        own, scores = moved[:, number], sample.new[:, number]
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


@dataclass
class Tested:
    tickets: int
    accuracy: Comparison
    classes: list[ClassChange]

    def clears(self, label: str) -> bool:
        """Labelled tickets on which a class is no worse outweigh an estimate."""
        own = (one for one in self.classes if one.label == label)
        return any(one.tickets >= _FEWEST_TO_CLEAR_A_CLASS and one.new >= one.old for one in own)


class Refit(NamedTuple):
    head: LinearHead
    temperature_factor: float
    threshold: Threshold
    # Whether it is from tickets like the desk's: none made up, and no hard ones taken out.
    is_threshold_fair: bool
    unseen: Tensor  # the scores of the corrected and uncorrected tickets, held out


def try_refit(
    old: LinearHead, known: Familiarity | None, evidence: Evidence, target_precision: float
) -> tuple[Verdict, Refit | None]:
    """There is a refit only if the verdict is `better`."""
    labels, corrected, truth, uncorrected, count, test = evidence
    unseen, own = corrected.folds != ALWAYS_FITTED, len(old.bias)
    if unseen.sum() < FEWEST_CORRECTIONS:
        return Verdict("too_few"), None
    real = torch.cat([corrected.rows, uncorrected.rows])
    of_new_classes = old.embeddings(corrected.rows[truth[:, own:].any(dim=1)])
    made, is_clear = make_stand_ins(old, known, old.embeddings(real), of_new_classes)
    old = old.with_classes(len(labels) - own)
    folds = torch.randperm(len(made), generator=torch.Generator().manual_seed(0)) % FOLDS
    stand_ins = Rows(with_added_logits(old, made, real), folds)
    corrections, made_up, others = _cross_validated(old, truth, (corrected, stand_ins, uncorrected))
    unseen_scores = torch.cat([corrections.new, others.new])
    corrections, made_up = corrections._replace(truth=truth).take(unseen), made_up.take(is_clear)
    verdict = judge(old, corrections, others, count, made_up, own)
    if is_noise(old.embeddings(corrected.rows[unseen]), corrections.truth):
        return replace(verdict, reason="noise"), None

    # A topic that holds little else than the mistakes is not all of a desk's tickets.
    mistakes = _count((old.answers(corrections.old) != corrections.truth).any(dim=1))
    if not (are_real := count > mistakes / 2):
        others, count = made_up, max(0, (1 + RIGHT_PER_MISTAKE) * mistakes - _count(unseen))
    factor, sample = calibrate(old, corrections, others, count, are_real=are_real)
    judged, doubted = doubting(old, sample, _count(unseen), own, are_real=are_real)
    verdict.classes = class_changes(old, labels, judged, doubted)
    if verdict.reason != "better":
        return verdict, None

    new, tested = refit(old, corrected.rows, truth, stand_ins.rows, uncorrected.rows), None
    is_fair = are_real and bool(unseen.all())
    if test:
        rows, right = test
        fixed = Sample(old.scores(rows), new.scores(rows), right.float(), torch.ones(len(rows)))
        shares = (float((old.answers(x) == right).all(dim=1).float().mean()) for x in fixed[:2])
        tested = Tested(len(rows), Comparison(*shares), class_changes(old, labels, fixed))
        verdict.test = tested
        for change in verdict.classes:
            change.worse &= not tested.clears(change.label)
        if not is_fair and len(rows) >= _FEWEST_TO_CALIBRATE:
            factor = fit_temperature(new.logits(rows), right, old.multi_label)
            sample, is_fair = fixed, True
    if any(change.worse for change in (*verdict.classes, *(tested.classes if tested else ()))):
        return replace(verdict, reason="class_worse"), None
    if tested and tested.accuracy.new < tested.accuracy.old:
        return replace(verdict, reason="test_worse"), None
    threshold = threshold_for(old, sample, factor, target_precision)
    return verdict, Refit(new, factor, threshold, is_fair, unseen_scores)


def _cross_validated(old: LinearHead, truth: Tensor, groups: Sequence[Rows]) -> Iterator[Sample]:
    """For the corrections, the stand-ins and the uncorrected, with the old answers as the truth."""
    heads = []
    for fold in range(FOLDS):
        first, *rest = (rows[folds != fold] for rows, folds in groups)
        heads.append(refit(old, first, truth[groups[0].folds != fold], *rest))
        advance()
    for rows, folds in groups:
        before, after = old.scores(rows), old.scores(rows)
        for fold, new in enumerate(heads):
            after[folds == fold] = new.scores(rows[folds == fold])
        yield Sample(before, after, old.answers(before), torch.ones(len(rows)))
