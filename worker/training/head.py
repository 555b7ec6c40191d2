"""Logistic regression on embeddings, from labels and from how unlabelled tickets cluster."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from worker.models.weights import HeadLayer
from worker.training import metrics

# The inverse of the L2 penalty, as scikit-learn's C, for embeddings of unit spread.
LOOSENESS = (1.0, 4.0, 16.0, 64.0)
USUAL_LOOSENESS = 16.0
# Weights end up about this many times the bias. Scaling them alike speeds up L-BFGS.
_WEIGHT_SCALE = 10.0
_UNLIKELY = -4.0  # the logit from which a new class of a multi-label head starts
LEAST_VALIDATION = 20  # tickets; fewer say nothing of a penalty or a temperature

_NEIGHBOURS = 12
_ROUNDS = 10
_CLUSTER_TEMPERATURE = 0.05  # for cosines
_SMOOTHING_STEPS = 2
# The whole backlog counts as this many labelled tickets a class, so that labels soon outweigh it.
_WORTH = 5
_SURE_SHARE = 2 / 3  # of each class
_MOST_TO_TUNE_ON = 3000
_BLOCK = 1000  # rows that are compared with all the others at a time


def minimize(loss: Callable[[], Tensor], *parameters: Tensor, steps: int = 50) -> None:
    """Changes the parameters in place."""
    optimizer = torch.optim.LBFGS(
        [parameter.requires_grad_() for parameter in parameters],
        max_iter=steps,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def with_gradients() -> Tensor:
        optimizer.zero_grad()
        torch.autograd.backward(value := loss())
        return value

    optimizer.step(with_gradients)  # type: ignore[no-untyped-call]
    for parameter in parameters:
        parameter.requires_grad_(False)


@dataclass(frozen=True)
class LinearHead:
    weight: Tensor
    bias: Tensor
    multi_label: bool
    # In a cascade, a row may go on after its embedding: with the logits that the old first stage
    # adds, and then with those of the refitted one. These are the columns that this head adds.
    added: slice | None = None

    def embeddings(self, rows: Tensor) -> Tensor:
        return rows[:, : self.weight.shape[1]]

    def logits(self, rows: Tensor) -> Tensor:
        logits = functional.linear(self.embeddings(rows), self.weight, self.bias)
        return logits + rows[:, self.added] if self.added else logits

    def scores(self, rows: Tensor, sharpening: float = 1.0) -> Tensor:
        return self.scores_of(self.logits(rows) * sharpening)

    def scores_of(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.multi_label else logits.softmax(dim=1)

    def tempered(self, scores: Tensor, factor: Tensor | float) -> Tensor:
        """The same tickets' scores at this many times the temperature."""
        logits = scores.logit(eps=1e-7) if self.multi_label else scores.clamp(min=1e-30).log()
        return self.scores_of(logits / factor)

    def answers(self, scores: Tensor) -> Tensor:
        """[tickets, classes], true for each class that a ticket is given."""
        if self.multi_label:
            return scores >= 0.5
        return functional.one_hot(scores.argmax(dim=1), scores.shape[1]).bool()

    def chance_of(self, answers: Tensor, scores: Tensor) -> Tensor:
        if self.multi_label:
            return scores.where(answers, 1 - scores).prod(dim=1)
        return (scores * answers).sum(dim=1)

    def graded(self, scores: Tensor, marks: Tensor) -> metrics.Graded:
        return metrics.graded(scores.double().numpy(), marks.numpy(), self.multi_label)

    def scaled(self, factor: float) -> "LinearHead":
        return replace(self, weight=self.weight * factor, bias=self.bias * factor)

    def with_classes(self, count: int) -> "LinearHead":
        """`count` more, which it gives to no ticket yet."""
        row, start = self.weight.mean(dim=0), self.bias.mean() - 1
        if self.multi_label:
            row, start = torch.zeros_like(row), torch.tensor(_UNLIKELY)
        weight = torch.cat([self.weight, row.expand(count, -1)])
        return replace(self, weight=weight, bias=torch.cat([self.bias, start.expand(count)]))

    def fitted(
        self, rows: Tensor, targets: Tensor, weights: Tensor, looseness: float = USUAL_LOOSENESS
    ) -> "LinearHead":
        """Moved towards the `targets`, which are scores, with a penalty on the change."""
        # An encoder that was not trained for sentences puts all its embeddings close together.
        start, inputs = self.logits(rows), self.embeddings(rows)
        centre = inputs.mean(dim=0)
        scale = _WEIGHT_SCALE / (inputs - centre).square().sum(dim=1).mean().sqrt().clamp(min=1e-6)
        inputs = (inputs - centre) * scale
        change, shift = torch.zeros_like(self.weight), torch.zeros_like(self.bias)

        def loss() -> Tensor:
            logits = start + functional.linear(inputs, change, shift)
            size = _WEIGHT_SCALE**2 * change.square().sum() + shift.square().sum()
            total = log_losses(logits, targets, self.multi_label) @ weights
            return (total + size / (2 * looseness)) / len(rows)

        minimize(loss, change, shift)
        added = change * scale
        return replace(self, weight=self.weight + added, bias=self.bias + shift - added @ centre)


def stacked(heads: Sequence[LinearHead]) -> HeadLayer:
    """One layer that gives every head's logits, one head after another."""
    weight, bias = torch.cat([x.weight for x in heads]), torch.cat([x.bias for x in heads])
    return HeadLayer(weight.numpy(), bias.numpy())


def log_losses(logits: Tensor, targets: Tensor, multi_label: bool, smoothing: float = 0) -> Tensor:
    """Each ticket's. `smoothing` is the share of one label that is spread over all classes."""
    if not multi_label:
        return functional.cross_entropy(
            logits, targets, reduction="none", label_smoothing=smoothing
        )
    targets = targets * (1 - smoothing) + smoothing / targets.shape[1]
    return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(dim=1)


@dataclass(frozen=True)
class Truth:
    """What people say of one head's answers."""

    marks: Tensor  # [tickets, classes], true for each class that a ticket has
    known: Tensor  # whether each ticket has an answer
    multi_label: bool

    @cached_property
    def weights(self) -> Tensor:
        """Halfway to balance: a rare class is heard, and a common one stays the likelier."""
        weights = self.known.float()
        if not self.multi_label:  # classes that do not compete need no balance
            classes = self.marks[self.known].nonzero()[:, 1]
            own = torch.bincount(classes).float().rsqrt()[classes]
            weights[self.known] = own / own.mean()
        return weights

    def take(self, places: Tensor) -> "Truth":
        return Truth(self.marks[places], self.known[places], self.multi_label)


def regress(
    rows: Tensor, truth: Truth, looseness: float, backlog: "Backlog | None" = None
) -> LinearHead:
    """On the tickets with an answer, and on the classes that those suggest for the backlog."""
    rows, targets, weights = (x[truth.known].float() for x in (rows, truth.marks, truth.weights))
    count = targets.shape[1]
    bias = targets.mean(dim=0).logit(eps=1e-6) if truth.multi_label else torch.zeros(count)
    blank = LinearHead(torch.zeros(count, rows.shape[1]), bias, truth.multi_label)
    if backlog:
        shares = backlog.guess(rows, targets, blank.fitted(rows, targets, weights, max(LOOSENESS)))
        each = torch.full([len(shares)], min(1.0, _WORTH * count / len(shares)))
        rows, targets = torch.cat([rows, backlog.rows]), torch.cat([targets, shares])
        weights = torch.cat([weights, each])
    return blank.fitted(rows, targets, weights, looseness)


@dataclass
class Fitted:
    """A new head, and what held-out tickets showed of it."""

    truth: Truth
    head: LinearHead
    without: Callable[[int], LinearHead]  # as it would be, had it not seen a fold
    looseness: float = USUAL_LOOSENESS
    temperature: float = 1.0
    outcome: metrics.Graded | None = None  # of the held-out tickets
    folds: Sequence[int] = ()  # that held those

    @property
    def tempered(self) -> LinearHead:
        return self.head.scaled(1 / self.temperature)


def fit_temperature(logits: Tensor, marks: Tensor, multi_label: bool) -> float:
    """The divisor of the logits with the least log loss.

    The targets allow for one more mistake than was seen, as Platt's do. Without that, a small
    validation set with no mistake in it would drive every confidence to 1.
    """
    targets = marks.float() if multi_label else marks.byte().argmax(dim=1)
    doubt, candidates = 1 / (len(marks) + 2), torch.logspace(-1, 1, 201)
    losses = [log_losses(logits / x, targets, multi_label, doubt).sum() for x in candidates]
    return round(float(candidates[torch.stack(losses).argmin()]), 3)


class Backlog:
    """The embeddings of one or more unlabelled tickets."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows
        # What all of a desk's tickets share says nothing of their classes.
        self._origin = rows.mean(dim=0)
        points = self._centred(rows)
        count = max(1, min(_NEIGHBOURS, len(rows) // 100))
        self._neighbours = torch.cat(
            [(block @ points.T).topk(count).indices for block in torch.split(points, _BLOCK)]
        )
        self._points = functional.normalize(points + self._around(points) / 2)

    def guess(self, rows: Tensor, marks: Tensor, regressed: LinearHead) -> Tensor:
        """Each ticket's share in each class, from labelled rows and a head fitted to them alone.

        Clusters do well on names alone, and a regression better with each label.
        """
        shares = (regressed.scores(self.rows) + self._clusters(rows, marks)) / 2
        for _ in range(_SMOOTHING_STEPS):
            shares = self._around(shares)
        return functional.normalize(shares.square(), p=1)

    def surest(self, head: LinearHead, seed: int) -> Tensor:
        """The places of some tickets to tune on, from each class that the head gives."""
        confidence, classes = head.scores(self.rows).max(dim=1)
        order, rng = confidence.argsort(descending=True), torch.Generator().manual_seed(seed)
        chosen = []
        for number in range(len(head.bias)):
            own = order[classes[order] == number]
            sure = torch.randperm(math.ceil(_SURE_SHARE * len(own)), generator=rng)
            chosen.append(own[sure[: _MOST_TO_TUNE_ON // len(head.bias)]])
        return torch.cat(chosen)

    def _clusters(self, rows: Tensor, marks: Tensor) -> Tensor:
        """Soft k-means, with each centre held halfway to its class's name and labelled tickets."""
        sums = torch.zeros(marks.shape[1], rows.shape[1])
        sums.index_add_(0, marks.argmax(dim=1), self._centred(rows))
        anchors = centres = functional.normalize(sums)
        for _ in range(_ROUNDS):
            shares = (self._points @ centres.T / _CLUSTER_TEMPERATURE).softmax(dim=1)
            centres = functional.normalize(functional.normalize(shares.T @ self._points) + anchors)
        return shares

    def _centred(self, rows: Tensor) -> Tensor:
        return functional.normalize(rows - self._origin)

    def _around(self, values: Tensor) -> Tensor:
        """The mean over each ticket's neighbours, itself among them."""
        return functional.embedding_bag(self._neighbours, values, mode="mean")
