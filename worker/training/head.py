"""Logistic regression on pooled embeddings, with its penalty and temperature from validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from worker.models.weights import HeadLayer

# The inverse of the L2 penalty, as scikit-learn's C, for rows of unit spread.
LOOSENESS = (1.0, 4.0, 16.0, 64.0)
USUAL_LOOSENESS = 16.0
MIN_VALIDATION = 20  # tickets; fewer say nothing about either
_ITERATIONS = 50
# Weights end up about this many times the bias. Scaling them alike speeds up L-BFGS.
_WEIGHT_SCALE = 10.0


@dataclass(frozen=True)
class FittedHead:
    layer: HeadLayer
    temperature: float
    # Each validation ticket's logits, from a fit that had not seen it, and its class.
    validation: tuple[Tensor, Tensor] | None


def fit_head(
    rows: Tensor,
    classes: Tensor,
    held_out: Sequence[Tensor],
    advance: Callable[[int], None],
) -> FittedHead:
    """Choose on the tickets that each mask in `held_out` marks, then fit on all of them."""
    if sum(int(mask.sum()) for mask in held_out) < MIN_VALIDATION:
        return FittedHead(regress(rows, classes, USUAL_LOOSENESS), 1.0, None)
    truth = torch.cat([classes[mask] for mask in held_out])
    trials = []
    for looseness in LOOSENESS:
        parts = []
        for mask in held_out:
            layer = regress(rows[~mask], classes[~mask], looseness)
            parts.append(functional.linear(rows[mask], layer.weight, layer.bias))
            advance(1)
        logits = torch.cat(parts)
        temperature = fit_temperature(logits, truth)
        loss = float(functional.cross_entropy(logits / temperature, truth))
        trials.append((loss, looseness, temperature, logits))
    _, looseness, temperature, logits = min(trials, key=lambda trial: trial[0])
    return FittedHead(regress(rows, classes, looseness), temperature, (logits, truth))


def regress(rows: Tensor, classes: Tensor, looseness: float) -> HeadLayer:
    """Every class must be among `classes`."""
    # An encoder that was not trained for sentences puts all its rows close together.
    centre = rows.mean(dim=0)
    spread = (rows - centre).square().sum(dim=1).mean().sqrt().clamp(min=1e-6)
    inputs = (rows - centre) * (_WEIGHT_SCALE / spread)
    count = int(classes.max()) + 1
    importance = class_weights(classes, count)
    weight = torch.zeros(count, rows.shape[1], requires_grad=True)
    bias = torch.zeros(count, requires_grad=True)
    penalty = _WEIGHT_SCALE**2 / (2 * looseness * len(rows))
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = functional.linear(inputs, weight, bias)
        value = functional.cross_entropy(logits, classes, importance)
        value = value + penalty * weight.square().sum()
        torch.autograd.backward(value)
        return value

    optimizer.step(loss)  # type: ignore[no-untyped-call]
    unscaled = weight.detach() * (_WEIGHT_SCALE / spread)
    return HeadLayer(unscaled, bias.detach() - unscaled @ centre)


def class_weights(classes: Tensor, count: int) -> Tensor:
    """Halfway to balance: a rare class is heard, and a common one stays the likelier."""
    weights = torch.bincount(classes, minlength=count).clamp(min=1).float().rsqrt()
    return weights / weights[classes].mean()


def fit_temperature(logits: Tensor, classes: Tensor) -> float:
    """The divisor of the logits with the least log loss.

    The targets allow for one more mistake than was seen, as Platt's do. Without that, a small
    validation set with no mistake in it would drive every confidence to 1.
    """
    doubt = 1 / (len(classes) + 2)
    candidates = torch.logspace(-1, 1, 201).tolist()
    losses = [
        functional.cross_entropy(logits / candidate, classes, label_smoothing=doubt)
        for candidate in candidates
    ]
    return round(float(candidates[int(torch.stack(losses).argmin())]), 3)
