"""One head's refit: cross-validated, judged, and fitted on everything if it passes."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from worker.models.weights import Familiarity
from worker.training.learning.gate import FEWEST_CORRECTIONS, Scored, Verdict, is_noise, judge
from worker.training.learning.refit import LinearHead, refit
from worker.training.learning.stand_ins import make_stand_ins

FOLDS = 5
ALWAYS_FITTED = -1  # the fold of a correction that the old model has learned, and so is no test


class Rows(NamedTuple):
    rows: Tensor  # as the head takes them
    folds: Tensor


def try_refit(
    old: LinearHead,
    known: Familiarity | None,
    corrected: Rows,
    truth: Tensor,
    uncorrected: Rows,
    uncorrected_count: float,
    advance: Callable[[int], None],
) -> tuple[Verdict, LinearHead | None]:
    """`truth` is [corrections, classes] of booleans, with new classes after the head's own."""
    unseen = corrected.folds != ALWAYS_FITTED
    if unseen.sum() < FEWEST_CORRECTIONS:
        return Verdict("too_few"), None
    own = len(old.layer.bias)
    real = torch.cat([corrected.rows, uncorrected.rows])
    made = make_stand_ins(old.layer, known, real, corrected.rows[truth[:, own:].any(dim=1)])
    stand_ins = Rows(made.rows, torch.randperm(len(made.rows), generator=_dice()) % FOLDS)
    old = old.with_classes(truth.shape[1] - own)
    groups = corrected, stand_ins, uncorrected
    scored = [Scored(old.scores(group.rows), old.scores(group.rows)) for group in groups]
    for fold in range(FOLDS):
        first, *rest = (group.rows[group.folds != fold] for group in groups)
        new = refit(old, first, truth[corrected.folds != fold], *rest)
        for (rows, folds), scores in zip(groups, scored, strict=True):
            scores.new[folds == fold] = new.scores(rows[folds == fold])
        advance(1)
    verdict = judge(
        old,
        Scored(*(scores[unseen] for scores in scored[0])),
        truth[unseen],
        scored[2],
        uncorrected_count,
        Scored(*(scores[made.is_clear] for scores in scored[1])),
        truth.shape[1] - own,
    )
    if is_noise(corrected.rows[unseen], truth[unseen]):
        verdict = replace(verdict, reason="noise")
    if verdict.reason != "better":
        return verdict, None
    return verdict, refit(old, corrected.rows, truth, stand_ins.rows, uncorrected.rows)


def _dice() -> torch.Generator:
    return torch.Generator().manual_seed(0)
