"""Fit a first stage, join it to the encoder's heads, and choose which tickets it may answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from worker.models.first_stage import FirstStage, evidence_of, margins_of, ngrams_of
from worker.models.scores import Span
from worker.models.tokens import TokenBatch
from worker.models.weights import Array
from worker.progress import advance, begin
from worker.training.head import LEAST_VALIDATION, Fitted, LinearHead, Truth, log_losses, minimize

ENOUGH_TICKETS = 500  # held out; among fewer, half a point is under three tickets
GUESS_WEIGHT = 0.5  # of an answer that is the encoder's, where a label has 1
# What leaving early may cost in accuracy: as labels count it, and as the second stage expects.
# The count is noisy, so the expectation, which is not, is held further from half a point.
_MOST_COUNTED, _MOST_EXPECTED = 0.005, 0.0025
_GUARDED_SHARE = 0.05  # of the sure tickets, those with the least evidence still reach the encoder

_SOFTENING = 0.25  # the encoder's part in the target of a ticket that has a label
_FEWEST_TICKETS = 5  # that have an n-gram, so that the folder holds nothing of a single ticket
_MOST_WEIGHTS = 8_000_000
_MOST_TOKENS = 6_000_000  # to fit on
NO = -1.0  # the logit of a class that a ticket does not have
_WEIGHT_SCALE = 5.0  # as in head.py
_STEPS = 30
_REFIT_LOOSENESS = 0.25  # the tickets that it was first fitted on are not there to hold it


def blank_stage(tickets: TokenBatch, width: int, unknown_id: int | None) -> FirstStage:
    """With the n-grams that these tickets share, and no weight on any."""
    keys, counts = _shared_ngrams(tickets, unknown_id, _MOST_WEIGHTS // width)
    idf = (np.log((1 + len(tickets)) / (1 + counts)) + 1).astype(np.float32)
    weights, ones = np.zeros((len(keys), width), np.float32), np.ones(width, np.float32)
    return FirstStage(keys, idf, weights, ones * NO, ones, ones * 0)


def with_ngrams(stage: FirstStage, tickets: TokenBatch, unknown_id: int | None) -> FirstStage:
    """New ones weigh what they did while unknown, so that no logit changes."""
    room = _MOST_WEIGHTS // len(stage.bias) - len(stage.keys)
    new = np.setdiff1d(_shared_ngrams(tickets, unknown_id, max(0, room))[0], stage.keys)
    places = stage.keys.searchsorted(new)
    return replace(
        stage,
        keys=np.insert(stage.keys, places, new),
        idf=np.insert(stage.idf, places, stage.unknown_idf),
        weights=np.insert(stage.weights, places, 0, axis=0),
    )


def _shared_ngrams(tickets: TokenBatch, unknown_id: int | None, most: int) -> tuple[Array, Array]:
    """The commonest keys, ascending, and how many tickets have each."""
    # The token for what a tokenizer cannot read is another word each time, and so is never known.
    unique_ids = np.arange(len(tickets.ids), dtype=np.int32) + (1 << 24)
    ids = np.where(tickets.ids == unknown_id, unique_ids, tickets.ids)
    keys, counts = np.unique(ngrams_of(TokenBatch(ids, tickets.offsets)).keys, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:most]
    kept = np.sort(commonest[counts[commonest] >= _FEWEST_TICKETS])
    return keys[kept], counts[kept]


def _sparse(rows: Array, columns: Array, values: Array, count: int) -> Callable[[Tensor], Tensor]:
    """What multiplies a dense matrix by the one of `count` rows with these entries."""
    order = np.argsort(rows, kind="stable")
    offsets = torch.tensor(rows[order].searchsorted(np.arange(count)))
    bags = partial(functional.embedding_bag, torch.tensor(columns[order]), offsets=offsets)
    return partial(bags, mode="sum", per_sample_weights=torch.tensor(values[order]))


def fitted(
    stage: FirstStage, tickets: TokenBatch, targets: Tensor, weights: Tensor, looseness: float = 1.0
) -> FirstStage:
    """An SVM for each class, with a penalty on the change.

    The tensors are [tickets, classes]. A target is the chance that the ticket has the class.
    """
    rows, columns, values, _ = stage.features(tickets)
    matrix = _sparse(rows, columns, values * _WEIGHT_SCALE, len(tickets))
    transposed = _sparse(columns, rows, values * _WEIGHT_SCALE, len(stage.keys))
    start = matrix(torch.tensor(stage.weights / _WEIGHT_SCALE)) + torch.tensor(stage.bias)
    change, shift = torch.zeros(stage.weights.shape), torch.zeros(len(stage.bias))
    if_yes, if_no = targets * weights, (1 - targets) * weights

    def loss() -> Tensor:
        with torch.no_grad():  # torch's own gradient would sort the features at every step
            logits = matrix(change).add_(start).add_(shift)
            short, over = (1 - logits).relu_(), (1 + logits).relu_()
            up, down = if_yes * short, if_no * over
            hinges, slopes = (up * short).sum() + (down * over).sum(), (down - up).mul_(2)
        # This has the hinges' gradient, and no part in the value.
        tangent = (transposed(slopes) * change).sum() + slopes.sum(dim=0) @ shift
        size = _WEIGHT_SCALE**2 * change.square().sum() + shift.square().sum()
        return (hinges + (tangent - tangent.detach()) + size / (2 * looseness)) / len(tickets)

    minimize(loss, change, shift, steps=_STEPS)
    as_stored = (stage.weights + change.numpy() * _WEIGHT_SCALE).astype(np.float16)
    return replace(stage, weights=as_stored.astype(np.float32), bias=stage.bias + shift.numpy())


def _distilled(
    tickets: TokenBatch, rows: Tensor, heads: Sequence[Fitted], used: Tensor, unknown_id: int | None
) -> FirstStage:
    """On the `used` tickets, from their labels and the encoder's scores.

    The scores make up for wrong labels, and stand in for those that are missing.
    """
    places = used.nonzero().flatten()
    places = places[torch.randperm(len(places), generator=torch.Generator().manual_seed(0))]
    places = places[torch.tensor(tickets.lengths)[places].cumsum(0) <= _MOST_TOKENS]
    targets, weights = [], []
    for one in heads:
        own, scores = one.truth.weights[places, None], one.tempered.scores(rows[places])
        softened = one.truth.marks[places].float().lerp(scores, _SOFTENING)
        targets.append(scores.where(own == 0, softened))
        weights.append(own.where(own > 0, GUESS_WEIGHT).expand_as(scores))
    sample = tickets.take(places)
    blank = blank_stage(sample, sum(len(one.head.bias) for one in heads), unknown_id)
    return fitted(blank, sample, torch.cat(targets, dim=1), torch.cat(weights, dim=1))


def fit_scales(head: LinearHead, logits: Sequence[Tensor], targets: Tensor) -> list[float]:
    """The factors for which the sum of these logits has the least log loss."""
    logarithms, doubt = torch.zeros(len(logits)), 1 / (len(targets) + 2)  # as `fit_temperature`
    stack, targets = torch.stack(list(logits), dim=2), targets.float()

    def loss() -> Tensor:
        losses = log_losses(stack @ logarithms.exp(), targets, head.multi_label, doubt)
        return (losses.sum() + logarithms.square().sum() / 8) / len(targets)  # a weak prior

    minimize(loss, logarithms)
    return [round(scale, 4) for scale in logarithms.exp().tolist()]


@dataclass(frozen=True)
class HeldOut:
    """One head, on tickets that neither stage was fitted on."""

    head: LinearHead
    linear: Tensor  # the first stage's logits
    scores: Tensor  # the second stage's
    truth: Truth  # only labels that stand for the desk's
    is_calibrated: bool

    @cached_property
    def costs(self) -> tuple[Tensor, Tensor]:
        """What each ticket would lose by leaving early: as expected, and as counted."""
        head, known = self.head, self.truth.known
        early, late = head.answers(head.scores_of(self.linear)), head.answers(self.scores)
        if not self.is_calibrated:  # so every changed answer is taken to be a loss
            changed = (early != late).any(dim=1).float()
            return torch.zeros_like(changed), changed
        was_right, is_right = ((x == self.truth.marks).all(dim=1).float() for x in (late, early))
        counted = (was_right - is_right) * known / known.float().mean().clamp(min=1e-9)
        return head.chance_of(late, self.scores) - head.chance_of(early, self.scores), counted

    def early_scale(self, leaves: Tensor) -> float:
        """That calibrates the first stage on the tickets that it answers."""
        targets = self.truth.marks.where(self.truth.known[:, None], self.scores)
        return fit_scales(self.head, [self.linear[leaves]], targets[leaves])[0]


def _least_margin(of_tickets: Array, heads: Sequence[HeldOut], shares: Tensor) -> float | None:
    """The lowest that every head can afford. `shares` is each ticket's, of all the desk's."""
    margins, order = torch.tensor(of_tickets).sort(descending=True, stable=True)
    # A threshold cannot part equal margins.
    fits = (margins >= 0) & (margins > functional.pad(margins[1:], [0, 1], value=-1))
    for expected, counted in (one.costs for one in heads):
        fits &= (expected * shares)[order].cumsum(0) <= _MOST_EXPECTED
        fits &= (counted * shares)[order].cumsum(0) <= _MOST_COUNTED
    return float(margins[fits][-1]) if fits.any() else None


class Cascade(NamedTuple):
    stage: FirstStage  # its scales give logits that are divided by a temperature already
    notes: dict[str, Any]


def fit_cascade(
    tickets: TokenBatch,
    rows: Tensor,
    folds: Tensor,
    heads: Sequence[Fitted],
    spans: Sequence[Span],
    unknown_id: int | None,
) -> Cascade | None:
    """On the first head's folds. Each head's temperature and outcome become the cascade's."""
    own_places = {fold: (folds == fold).nonzero().flatten() for fold in heads[0].folds}
    if sum(map(len, own_places.values())) < ENOUGH_TICKETS:
        return None
    begin("Fitting the first stage", len(own_places) + 1)
    read, logits = [], []
    for fold, own in own_places.items():
        others = [replace(one, head=one.without(fold)) for one in heads]
        stage = _distilled(tickets, rows, others, folds != fold, unknown_id)
        read.append(stage.read(tickets.take(own)))
        logits.append(torch.cat([one.tempered.logits(rows[own]) for one in others], dim=1))
        advance()
    stage = _distilled(tickets, rows, heads, torch.ones(len(rows), dtype=torch.bool), unknown_id)
    advance()
    linear, known = map(np.concatenate, zip(*read, strict=True))
    places, encoded = torch.cat(list(own_places.values())), torch.cat(logits)

    held_out, joined = [], []
    for one, (columns, _) in zip(heads, spans, strict=True):
        truth, both = (
            one.truth.take(places),
            (encoded[:, columns], torch.tensor(linear[:, columns])),
        )
        scales = [1.0, 0.0]
        if is_calibrated := int(truth.known.sum()) >= ENOUGH_TICKETS:
            scales = fit_scales(one.head, [x[truth.known] for x in both], truth.marks[truth.known])
        scores = one.head.scores_of(scales[0] * both[0] + scales[1] * both[1])
        held_out.append(HeldOut(one.head, both[1], scores, truth, is_calibrated))
        one.temperature = round(one.temperature / scales[0], 3)
        joined.append(scales[1])

    margins = margins_of(linear, tickets.lengths[places.numpy()], spans)
    evidence, shares = evidence_of(linear, known, spans), torch.tensor(1 / len(places))
    if (margin := _least_margin(margins, held_out, shares)) is not None:
        least = round(float(np.quantile(evidence[margins >= margin], _GUARDED_SHARE)), 4)
        stage, margins = replace(stage, min_evidence=least), np.where(evidence < least, -1, margins)
        margin = _least_margin(margins, held_out, shares)
    leaves = torch.tensor(margins >= (np.inf if margin is None else margin))
    early = [held.early_scale(leaves) if leaves.any() else 1.0 for held in held_out]
    for one, held, factor in zip(heads, held_out, early, strict=True):
        scores = one.head.scores_of(held.linear * factor).where(leaves[:, None], held.scores)
        if (labelled := held.truth.known).sum() >= LEAST_VALIDATION:
            one.outcome = one.head.graded(scores[labelled], held.truth.marks[labelled])
    notes = {
        "tickets": len(places),
        "answered_early": round(float(leaves.float().mean()), 4),
        "accuracy_cost": round(max(float((x.costs[1] * leaves).mean()) for x in held_out), 4),
    }
    early_scale, joined_scale = _by_class(early, spans), _by_class(joined, spans)
    stage = replace(stage, early_scale=early_scale, joined_scale=joined_scale, min_margin=margin)
    return Cascade(stage, notes)


def untempered(stage: FirstStage, spans: Sequence[Span]) -> FirstStage:
    """As a folder holds it, where each head's temperature comes after it."""
    return stage.scaled(_by_class([head.temperature for _, head in spans], spans))


def _by_class(values: Sequence[float], spans: Sequence[Span]) -> Array:
    """From a value for each head."""
    return np.repeat(np.array(values, np.float32), [len(head.labels) for _, head in spans])


class HeadStage(NamedTuple):
    """One head's columns of a first stage, with scales that give logits after the temperature."""

    stage: FirstStage
    logits: Tensor  # of every text, from a fit that has not seen it

    @property
    def added(self) -> Tensor:
        """To the logits of the encoder's head."""
        return self.logits * torch.tensor(self.stage.joined_scale)


def head_stage(whole: FirstStage, span: Span, new_classes: int, texts: TokenBatch) -> HeadStage:
    (columns, head), grown = span, (0, new_classes)
    stage = replace(
        whole,
        weights=np.pad(whole.weights[:, columns], [(0, 0), grown]),
        bias=np.pad(whole.bias[columns], grown, constant_values=NO),
        early_scale=np.pad(whole.early_scale[columns], grown, "edge") / head.temperature,
        joined_scale=np.pad(whole.joined_scale[columns], grown, "edge") / head.temperature,
    )
    return HeadStage(stage, torch.tensor(stage.read(texts)[0]))


def refitted(
    old: FirstStage, texts: TokenBatch, folds: Tensor, targets: Tensor, weights: Tensor
) -> HeadStage:
    """On the texts that have a weight, each of which is also left out with its fold."""

    def fit(used: Tensor) -> FirstStage:
        own, each = targets[used], weights[used, None]
        return fitted(old, texts.take(np.flatnonzero(used)), own, each, _REFIT_LOOSENESS)

    stage = fit(is_used := weights > 0)
    logits = torch.tensor(stage.read(texts)[0])
    for fold in folds[is_used].unique():  # type: ignore[no-untyped-call]
        left_out = is_used & (folds == fold)
        other = fit(is_used & ~left_out) if (is_used & ~left_out).any() else old
        logits[left_out] = torch.tensor(other.read(texts.take(np.flatnonzero(left_out)))[0])
    return HeadStage(stage, logits)


def put_together(stages: Sequence[FirstStage]) -> FirstStage:
    return replace(
        stages[0],
        weights=np.hstack([stage.weights for stage in stages]),
        bias=np.hstack([stage.bias for stage in stages]),
        early_scale=np.hstack([stage.early_scale for stage in stages]),
        joined_scale=np.hstack([stage.joined_scale for stage in stages]),
    )


def with_exits(
    stage: FirstStage,
    heads: Sequence[HeldOut],
    spans: Sequence[Span],
    texts: TokenBatch,
    shares: Tensor,
    *,
    is_fair: bool,
) -> FirstStage:
    """Chosen again, from the share of the desk's tickets that each text is.

    Unless the texts are a fair sample, fewer tickets may leave early, but no more.
    """
    if stage.min_margin is None:
        return stage
    linear = torch.cat([one.linear for one in heads], dim=1).numpy()
    is_known = evidence_of(linear, stage.read(texts)[1], spans) >= stage.min_evidence
    margins = margins_of(linear, texts.lengths, spans)
    margins[~is_known | (shares == 0).numpy()] = -1
    margin = _least_margin(margins, heads, shares)
    if margin is None or not is_fair:
        margin = max(stage.min_margin, margin or float(np.nextafter(margins.max(), np.inf)))
    if is_fair and (leaves := torch.tensor(margins >= margin)).any():
        early = [one.early_scale(leaves) for one in heads]
        stage = replace(stage, early_scale=_by_class(early, spans))
    return replace(stage, min_margin=margin)
