import random

import numpy as np
import pytest
import torch

from worker import api
from worker.training import metrics
from worker.training.finetune import Contrasting
from worker.training.head import Truth, fit_temperature, regress

SCORES = np.array([[0.9, 0.1, 0], [0.9, 0.1, 0], [0.3, 0.7, 0], [0.45, 0.55, 0]])
OUTCOME = metrics.graded(SCORES, np.eye(3, dtype=bool)[[0, 1, 1, 1]])


def truth_of(classes):
    marks = torch.nn.functional.one_hot(classes).bool()
    return Truth(marks, marks.any(dim=1), multi_label=False)


def test_the_headline_figures_equal_those_worked_out_on_paper():
    # Class 2 is neither true nor given, so it stays out of the mean.
    expected = {"accuracy": 0.75, "macro_f1": (2 / 3 + 4 / 5) / 2, "ece": (0.8 + 0.3 + 0.45) / 4}
    assert metrics.headline(OUTCOME) == pytest.approx(expected)
    first = {"tickets": 1, "precision": 0.5, "recall": 1.0, "f1": 2 / 3}
    assert metrics.per_class(OUTCOME)[0] == pytest.approx(first)
    assert metrics.confusion_matrix(OUTCOME).tolist() == [[1, 0, 0], [1, 2, 0], [0, 0, 0]]


def test_coverage_keeps_a_ticket_that_is_exactly_at_the_threshold():
    assert [tuple(row.values()) for row in metrics.coverage(OUTCOME, [0, 0.9, 0.95])] == [
        (0, 1, 0.75),
        (0.9, 0.5, 0.5),
        (0.95, 0, None),
    ]


def test_full_confidence_falls_in_the_last_bin():
    outcome = metrics.graded(np.array([[1.0, 0.0], [0.98, 0.02]]), np.eye(2, dtype=bool))
    assert [*metrics.reliability(outcome)] == [{"tickets": 2, "confidence": 0.99, "accuracy": 0.5}]


def test_wilsons_interval():
    assert metrics.wilson_interval(0.8, 100) == pytest.approx((0.7112, 0.8666), abs=1e-4)


@pytest.mark.parametrize("distortion", [0.4, 3.0])
def test_the_temperature_undoes_a_known_distortion(distortion):
    rng = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(4000, 5, generator=rng)
    classes = torch.multinomial(logits.softmax(1), 1, generator=rng).flatten()
    temperature = fit_temperature(logits * distortion, truth_of(classes).marks, multi_label=False)
    assert temperature == pytest.approx(distortion, rel=0.06)


def test_a_flawless_small_validation_does_not_give_certainty():
    logits = torch.eye(2).repeat(10, 1) * 3
    assert (
        0.9
        < (logits / fit_temperature(logits, logits > 0, multi_label=False)).softmax(1).max()
        < 0.99
    )


def test_a_ticket_is_contrasted_with_its_classmates_latest_rows_and_not_with_itself():
    rng, classes = torch.Generator().manual_seed(0), torch.arange(12) % 3
    before, after = torch.nn.functional.normalize(torch.randn(2, 12, 8, generator=rng), dim=2)
    objective = Contrasting(before, truth_of(classes))
    objective(after[1:], list(range(1, 12)))
    centres = torch.stack([after[1:][classes[1:] == n].sum(dim=0) for n in range(3)])
    expected = -(torch.cosine_similarity(after[:1], centres) * 20).log_softmax(0)[0]
    assert objective(after[:1], [0]).item() == pytest.approx(expected.item(), abs=1e-4)


def test_validation_never_sees_its_own_tickets(tmp_path):
    """Random labels can be remembered, and cannot be predicted."""
    rng = random.Random(0)
    words = [
        "order",
        "card",
        "late",
        "refund",
        "parcel",
        "password",
        "invoice",
        "broken",
        "thanks",
        "manager",
    ]
    tickets = [
        {"text": " ".join(rng.sample(words, 6)), "label": rng.choice("ab")} for _ in range(100)
    ]
    notes = api.train(tickets, tmp_path / "model", threads=1)
    assert notes["validation"]["accuracy"] < 0.65
    assert notes["threshold"]["coverage"] < 0.1


def test_weighting_lets_a_rare_class_be_given():
    rng = torch.Generator().manual_seed(0)
    classes = torch.tensor([0] * 1000 + [1] * 3)
    rows = torch.randn(1003, 32, generator=rng) + 1.2 * classes[:, None]
    unseen = torch.randn(200, 32, generator=rng) + 1.2
    weighted = regress(rows, truth := truth_of(classes), 1.0)
    plain = weighted.scaled(0).fitted(rows, truth.marks.float(), torch.ones(1003), 1.0)
    recall = [head.logits(unseen).argmax(1).float().mean() for head in (weighted, plain)]
    assert recall[0] > 0.5 > 0.1 > recall[1]
