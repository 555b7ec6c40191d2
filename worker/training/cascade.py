"""Fit a first stage, join it to the encoder's heads, and choose which tickets it may answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from worker.models.first_stage import FirstStage, evidence_of, margins_of, ngrams_of
from worker.models.scores import NamedHead, Scoring, Span
from worker.models.tokens import TokenBatch
from worker.models.weights import Array
from worker.progress import advance
from worker.training.head import LinearHead, log_losses, minimize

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


@dataclass(frozen=True)
class _Sparse:
    columns: Tensor
    values: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, rows: Array, columns: Array, values: Array, count: int) -> "_Sparse":
        order = np.argsort(rows, kind="stable")
        offsets = rows[order].searchsorted(np.arange(count))
        return cls(*map(torch.tensor, (columns[order], values[order], offsets)))

    def times(self, dense: Tensor) -> Tensor:
        return functional.embedding_bag(
            self.columns, dense, self.offsets, mode="sum", per_sample_weights=self.values
        )


def fitted(
    stage: FirstStage, tickets: TokenBatch, targets: Tensor, weights: Tensor, looseness: float = 1.0
) -> FirstStage:
    """An SVM for each class, with a penalty on the change.

    The tensors are [tickets, classes]. A target is the chance that the ticket has the class.
    """
    rows, columns, values, _ = stage.features(tickets)
    matrix = _Sparse.of(rows, columns, values * _WEIGHT_SCALE, len(tickets))
    transposed = _Sparse.of(columns, rows, values * _WEIGHT_SCALE, len(stage.keys))
    start = matrix.times(torch.tensor(stage.weights / _WEIGHT_SCALE)) + torch.tensor(stage.bias)
    change, shift = torch.zeros(stage.weights.shape), torch.zeros(len(stage.bias))
    if_yes, if_no = targets * weights, (1 - targets) * weights

    def loss() -> Tensor:
        with torch.no_grad():  # torch's own gradient would sort the features at every step
            logits = matrix.times(change).add_(start).add_(shift)
            short, over = (1 - logits).relu_(), (1 + logits).relu_()
            up, down = if_yes * short, if_no * over
            hinges, slopes = (up * short).sum() + (down * over).sum(), (down - up).mul_(2)
        # This has the hinges' gradient, and no part in the value.
        tangent = (transposed.times(slopes) * change).sum() + slopes.sum(dim=0) @ shift
        size = _WEIGHT_SCALE**2 * change.square().sum() + shift.square().sum()
        return (hinges + (tangent - tangent.detach()) + size / (2 * looseness)) / len(tickets)

    minimize(loss, change, shift, steps=_STEPS)
    as_stored = (stage.weights + change.numpy() * _WEIGHT_SCALE).astype(np.float16)
    return replace(stage, weights=as_stored.astype(np.float32), bias=stage.bias + shift.numpy())


class Labels(NamedTuple):
    """What one head's answers are, for every ticket."""

    marks: Tensor  # [tickets, classes] of 0 and 1
    weights: Tensor  # [tickets]; 0 where a ticket has no label


def distilled(
    tickets: TokenBatch,
    embeddings: Tensor,
    heads: Sequence[LinearHead],
    labels: Sequence[Labels],
    used: Tensor,
    unknown_id: int | None,
) -> FirstStage:
    """On the `used` tickets, from their labels and the encoder's scores.

    The scores make up for wrong labels, and stand in for those that are missing.
    """
    places = used.nonzero().flatten()
    places = places[torch.randperm(len(places), generator=torch.Generator().manual_seed(0))]
    places = places[torch.tensor(tickets.lengths)[places].cumsum(0) <= _MOST_TOKENS]
    targets, weights = [], []
    for head, given in zip(heads, labels, strict=True):
        own, scores = given.weights[places, None], head.scores(embeddings[places])
        targets.append(scores.where(own == 0, given.marks[places].lerp(scores, _SOFTENING)))
        weights.append(own.where(own > 0, GUESS_WEIGHT).expand_as(scores))
    sample = tickets.take(places.numpy())
    blank = blank_stage(sample, sum(len(head.bias) for head in heads), unknown_id)
    return fitted(blank, sample, torch.cat(targets, dim=1), torch.cat(weights, dim=1))


def fit_scales(head: LinearHead, logits: Sequence[Tensor], targets: Tensor) -> list[float]:
    """The factors for which the sum of these logits has the least log loss."""
    logarithms, doubt = torch.zeros(len(logits)), 1 / (len(targets) + 2)  # as `fit_temperature`
    stack = torch.stack(list(logits), dim=2)

    def loss() -> Tensor:
        losses = log_losses(stack @ logarithms.exp(), targets, head.multi_label, doubt)
        return (losses.sum() + logarithms.square().sum() / 8) / len(targets)  # a weak prior

    minimize(loss, logarithms)
    return [round(scale, 4) for scale in logarithms.exp().tolist()]


class HeldOut(NamedTuple):
    """One head, on tickets that neither stage was fitted on."""

    head: LinearHead
    linear: Tensor  # the first stage's logits
    scores: Tensor  # the second stage's
    marks: Tensor
    known: Tensor  # whether each ticket's marks are labels that stand for the desk's

    def costs(self, *, is_calibrated: bool) -> tuple[Tensor, Tensor]:
        """What each ticket would lose by leaving early: as expected, and as counted."""
        head = self.head
        early, late = head.answers(head.scores_of(self.linear)), head.answers(self.scores)
        if not is_calibrated:  # so every changed answer is taken to be a loss
            changed = (early != late).any(dim=1).float()
            return torch.zeros_like(changed), changed
        was_right, is_right = ((x == self.marks).all(dim=1).float() for x in (late, early))
        counted = (was_right - is_right) * self.known / self.known.float().mean().clamp(min=1e-9)
        return head.chance_of(late, self.scores) - head.chance_of(early, self.scores), counted

    def early_scale(self, leaves: Tensor) -> float:
        """That calibrates the first stage on the tickets that it answers."""
        targets = self.marks.where(self.known[:, None], self.scores)
        return fit_scales(self.head, [self.linear[leaves]], targets[leaves])[0]


def least_margin(
    of_tickets: Array, costs: Sequence[tuple[Tensor, Tensor]], shares: Tensor
) -> float | None:
    """The lowest that every head can afford. `shares` is each ticket's, of all the desk's."""
    margins, order = torch.tensor(of_tickets).sort(descending=True, stable=True)
    # A threshold cannot part equal margins.
    fits = (margins >= 0) & (margins > functional.pad(margins[1:], [0, 1], value=-1))
    for expected, counted in costs:
        fits &= (expected * shares)[order].cumsum(0) <= _MOST_EXPECTED
        fits &= (counted * shares)[order].cumsum(0) <= _MOST_COUNTED
    return float(margins[fits][-1]) if fits.any() else None


class Cascade(NamedTuple):
    stage: FirstStage  # its scales give logits that are divided by a temperature already
    sharpening: list[float]  # of each head on the encoder, now that the first stage is added
    # For the held-out tickets that have a label, each head's scores and marks.
    outcomes: list[tuple[Tensor, Tensor]]
    notes: dict[str, Any]


def fit_cascade(
    tickets: TokenBatch,
    embeddings: Tensor,
    heads: Sequence[LinearHead],
    labels: Sequence[Labels],
    folds: Sequence[tuple[Tensor, Sequence[LinearHead]]],
    unknown_id: int | None,
) -> Cascade:
    """Each fold is a mask, and the heads that were fitted without it. All are tempered."""
    read, encoded = [], []
    for fold, others in folds:
        stage = distilled(tickets, embeddings, others, labels, ~fold, unknown_id)
        read.append(stage.read(tickets.take(np.flatnonzero(fold))))
        encoded.append([head.logits(embeddings[fold]) for head in others])
        advance()
    everything = torch.ones(len(tickets), dtype=torch.bool)
    stage = distilled(tickets, embeddings, heads, labels, everything, unknown_id)
    advance()
    linear, known = map(np.concatenate, zip(*read, strict=True))
    places = torch.cat([fold.nonzero().flatten() for fold, _ in folds])
    spans = spans_in(heads)

    held_out, costs, scales = [], [], []
    for number, (head, given) in enumerate(zip(heads, labels, strict=True)):
        marks, is_labelled = given.marks[places], given.weights[places] > 0
        both = torch.cat([x[number] for x in encoded]), torch.tensor(linear[:, spans[number][0]])
        is_calibrated = int(is_labelled.sum()) >= ENOUGH_TICKETS
        scale = [1.0, 0.0]
        if is_calibrated:
            scale = fit_scales(head, [x[is_labelled] for x in both], marks[is_labelled])
        scores = head.scores_of(scale[0] * both[0] + scale[1] * both[1])
        held_out.append(HeldOut(head, both[1], scores, marks, is_labelled))
        costs.append(held_out[-1].costs(is_calibrated=is_calibrated))
        scales.append(scale)

    margins = margins_of(linear, tickets.lengths[places.numpy()], spans)
    evidence, shares = evidence_of(linear, known, spans), torch.tensor(1 / len(places))
    if (margin := least_margin(margins, costs, shares)) is not None:
        least = round(float(np.quantile(evidence[margins >= margin], _GUARDED_SHARE)), 4)
        stage, margins = (
            replace(stage, min_evidence=least),
            np.where(evidence >= least, margins, -1),
        )
        margin = least_margin(margins, costs, shares)
    leaves = torch.tensor(margins >= (np.inf if margin is None else margin))
    early = [one.early_scale(leaves) if leaves.any() else 1.0 for one in held_out]
    outcomes = []
    for one, factor in zip(held_out, early, strict=True):
        scores = one.head.scores_of(one.linear * factor).where(leaves[:, None], one.scores)
        outcomes.append((scores[one.known], one.marks[one.known]))
    sharpening, joined = map(list, zip(*scales, strict=True))
    stage = replace(
        stage,
        early_scale=by_class(early, heads),
        joined_scale=by_class(joined, heads),
        min_margin=margin,
    )
    notes = {
        "tickets": len(places),
        "answered_early": round(float(leaves.float().mean()), 4),
        "accuracy_cost": round(max(float((counted * leaves).mean()) for _, counted in costs), 4),
    }
    return Cascade(stage, sharpening, outcomes, notes)


def spans_in(heads: Sequence[LinearHead]) -> list[Span]:
    unnamed = (NamedHead("", ("",) * len(x.bias), multi_label=x.multi_label) for x in heads)
    return Scoring(tuple(unnamed)).spans


def by_class(values: Sequence[float], heads: Sequence[LinearHead]) -> Array:
    """From a value for each head."""
    return np.repeat(np.array(values, np.float32), [len(head.bias) for head in heads])


_LOOSENESS = 0.25  # the tickets that it was first fitted on are not there to hold it


class HeadStage(NamedTuple):
    """One head's columns of a first stage, with scales that give logits after the temperature."""

    stage: FirstStage
    logits: Tensor  # of every text, from a fit that has not seen it

    @property
    def added(self) -> Tensor:
        """To the logits of the encoder's head."""
        return self.logits * torch.tensor(self.stage.joined_scale)


def head_stage(
    whole: FirstStage, columns: slice, temperature: float, new_classes: int, texts: TokenBatch
) -> HeadStage:
    grown = (0, new_classes)
    stage = replace(
        whole,
        weights=np.pad(whole.weights[:, columns], [(0, 0), grown]),
        bias=np.pad(whole.bias[columns], grown, constant_values=NO),
        early_scale=np.pad(whole.early_scale[columns], grown, "edge") / temperature,
        joined_scale=np.pad(whole.joined_scale[columns], grown, "edge") / temperature,
    )
    return HeadStage(stage, torch.tensor(stage.read(texts)[0]))


def refitted(
    old: FirstStage, texts: TokenBatch, folds: Tensor, targets: Tensor, weights: Tensor
) -> HeadStage:
    """On the texts that have a weight, each of which is also left out with its fold."""

    def fit(used: Tensor) -> FirstStage:
        own, each = targets[used], weights[used, None]
        return fitted(old, texts.take(np.flatnonzero(used)), own, each, _LOOSENESS)

    stage = fit(is_used := weights > 0)
    logits = torch.tensor(stage.read(texts)[0])
    for fold in folds[is_used].unique():  # type: ignore[no-untyped-call]
        left_out = is_used & (folds == fold)
        other = fit(is_used & ~left_out) if (is_used & ~left_out).any() else old
        logits[left_out] = torch.tensor(other.read(texts.take(np.flatnonzero(left_out)))[0])
    return HeadStage(stage, logits)


def put_together(parts: Sequence[HeadStage], temperatures: Sequence[float]) -> FirstStage:
    stages = [part.stage.scaled(x) for part, x in zip(parts, temperatures, strict=True)]
    return replace(
        stages[0],
        weights=np.hstack([stage.weights for stage in stages]),
        bias=np.hstack([stage.bias for stage in stages]),
        early_scale=np.hstack([stage.early_scale for stage in stages]),
        joined_scale=np.hstack([stage.joined_scale for stage in stages]),
    )


def with_exits(
    parts: Sequence[HeadStage],
    heads: Sequence[LinearHead],
    scores: Sequence[Tensor],
    texts: TokenBatch,
    shares: Tensor,
    *,
    is_fair: bool,
) -> list[HeadStage]:
    """From the second stage's `scores`, and the share of the desk's tickets that each text is.

    Unless the texts are a fair sample, fewer tickets may leave early, but no more.
    """
    old = parts[0].stage
    if old.min_margin is None:
        return list(parts)
    spans = spans_in(heads)
    linear = torch.cat([part.logits for part in parts], dim=1).numpy()
    is_known = evidence_of(linear, old.read(texts)[1], spans) >= old.min_evidence
    margins = np.where(
        is_known & (shares > 0).numpy(), margins_of(linear, texts.lengths, spans), -1
    )
    no_label = torch.zeros(len(texts), dtype=torch.bool)
    held_out = [
        HeldOut(head, part.logits, own, own, no_label)
        for head, part, own in zip(heads, parts, scores, strict=True)
    ]
    costs = [
        one.costs(is_calibrated=bool(part.stage.joined_scale.any()))
        for one, part in zip(held_out, parts, strict=True)
    ]
    margin = least_margin(margins, costs, shares)
    if margin is None or not is_fair:
        margin = max(old.min_margin, margin or float(np.nextafter(margins.max(), np.inf)))
    leaves, stages = torch.tensor(margins >= margin), []
    for one, (stage, logits) in zip(held_out, parts, strict=True):
        scale = stage.early_scale
        if is_fair and leaves.any():
            scale = np.full_like(scale, one.early_scale(leaves))
        stages.append(HeadStage(replace(stage, min_margin=margin, early_scale=scale), logits))
    return stages
