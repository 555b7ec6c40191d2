"""Which tickets would teach a model the most: unsure ones, each of which stands for others."""

import torch
from torch import Tensor
from torch.nn import functional

_CANDIDATES_EACH = 25  # of the least sure tickets, for each one that is chosen
_MOST_CANDIDATES = 5000  # each is compared with every other


def doubts(scores: Tensor, *, multi_label: bool) -> Tensor:
    """From 0 to 1: how near each ticket is to getting another answer."""
    if multi_label:
        return 1 - (2 * scores - 1).abs().min(dim=1).values
    best = scores.topk(2).values
    return 1 - (best[:, 0] - best[:, 1])


def choose(rows: Tensor, doubt: Tensor, labelled: Tensor, count: int) -> list[int]:
    """The places of `count` of `rows`, best first. `labelled` holds the rows that have answers.

    A labelled ticket settles the doubt of those like it. So each choice is the one that settles
    the most that is left, which passes over both near copies and oddities.
    """
    by_doubt = doubt.argsort(descending=True, stable=True)
    candidates = by_doubt[: min(count * _CANDIDATES_EACH, _MOST_CANDIDATES)]
    origin, weights = rows.mean(dim=0), doubt[candidates].clamp(min=1e-6)
    points = rows[candidates] - origin
    likeness, settled = _likeness(points, points), torch.zeros(len(points))
    for part in torch.split(labelled, _MOST_CANDIDATES) if len(labelled) else ():
        settled = settled.maximum(_likeness(points, part - origin).amax(dim=1))
    gains = (likeness - settled).clamp(min=0) @ weights
    chosen = []
    for _ in range(min(count, len(candidates))):
        best = int(gains.argmax())
        chosen.append(int(candidates[best]))
        moved = likeness[best] > settled
        before, after = settled[moved, None], likeness[best, moved, None]
        gains -= weights[moved] @ (likeness[moved].clamp(before, after) - before)
        settled[moved], gains[best] = likeness[best, moved], -torch.inf
    return chosen + by_doubt[len(chosen) : count].tolist()


def _likeness(these: Tensor, those: Tensor) -> Tensor:
    return (functional.normalize(these) @ functional.normalize(those).T).clamp_(min=0).square_()
