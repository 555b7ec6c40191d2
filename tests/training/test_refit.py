"""What a refit does to classes and to confidence, on embeddings whose true classes are known."""

import pytest
import torch
from torch.nn.functional import normalize, one_hot

from worker.training.head import LinearHead
from worker.training.refit import FOLDS, Evidence, Rows, try_refit

LABELS = ("fraud", "payment", "card", "cash", "transfer", "other")
WIDTH, SCATTER = 16, 0.33


@pytest.fixture(scope="module")
def desk():
    """A head from a few examples, 2,000 tickets that it labelled, and 4,000 later ones."""
    rng = torch.Generator().manual_seed(0)
    centres = torch.eye(WIDTH)[: len(LABELS)]
    truth = torch.arange(6000) % len(LABELS)
    rows = normalize(centres[truth] + SCATTER * torch.randn(len(truth), WIDTH, generator=rng))
    guessed = normalize(centres + 0.2 * torch.randn(centres.shape, generator=rng))
    old = LinearHead(8 * guessed, torch.zeros(len(LABELS)), multi_label=False)
    return old, (rows[:2000], truth[:2000]), (rows[2000:], truth[2000:])


def tried(old, rows, answers, is_corrected):
    folds = torch.arange(len(rows)) % FOLDS
    corrected, others = (Rows(rows[mask], folds[mask]) for mask in (is_corrected, ~is_corrected))
    truth = one_hot(answers[is_corrected], len(LABELS)).bool()
    evidence = Evidence(LABELS, corrected, truth, others, len(others.rows), None)
    return try_refit(old, None, evidence, 0.95)


@pytest.mark.parametrize("one_in", [1, 2])
def test_confidence_and_precision_hold_after_corrections_of_mistakes(desk, one_in):
    old, (rows, truth), (later, right) = desk
    is_seen = torch.arange(len(rows)) // 30 % one_in == 0
    _, refit = tried(old, rows, truth, is_seen & (old.scores(rows).argmax(dim=1) != truth))
    confidence, given = refit.head.scores(later, 1 / refit.temperature_factor).max(dim=1)
    is_right, passes = (given == right).float(), confidence >= refit.threshold.min_confidence
    assert abs(confidence.mean() - is_right.mean()) < 0.03
    assert is_right[passes].mean() >= 0.94 > is_right.mean()
    assert passes.float().mean() > 0.5


@pytest.mark.parametrize(("has_others", "reason"), [(True, "class_worse"), (False, "not_better")])
def test_a_class_that_loses_its_right_tickets_keeps_the_old_head(desk, has_others, reason):
    old, (rows, truth), _ = desk
    is_wrong = old.scores(rows).argmax(dim=1) != truth
    moved = ((truth == 0) & ~is_wrong).nonzero().flatten()[:70]
    answers, is_corrected = truth.clone(), is_wrong.clone()
    answers[moved], is_corrected[moved] = 1, True
    seen = is_corrected | has_others  # a file holds only its corrections
    sound = seen & (answers == truth)
    assert tried(old, rows[sound], truth[sound], is_wrong[sound])[0].reason == "better"
    verdict, refit = tried(old, rows[seen], answers[seen], is_corrected[seen])
    assert (verdict.reason, refit) == (reason, None)
    assert [change.label for change in verdict.classes if change.worse] == ["fraud"]
