import json

import numpy as np
import pytest

from worker.models.folder import read_folder
from worker.training import metrics
from worker.training.precision import choose_threshold, tickets_needed


def outcome(confidence, right):
    scores = np.column_stack([confidence, np.zeros(len(confidence))])
    return metrics.single_label(scores, np.where(right, 0, 1))


@pytest.mark.parametrize("tickets", [500, 5000])
def test_the_threshold_keeps_its_promise_on_later_tickets(tickets):
    """A calibrated model's confidence is its chance of being right, so the truth is known."""
    dice = np.random.default_rng(0)
    later = np.sort(dice.beta(3, 0.4, 100_000))
    precisions = []
    for _ in range(200):
        confidence = dice.beta(3, 0.4, tickets)
        found = choose_threshold(outcome(confidence, dice.random(tickets) < confidence), 0.95)
        precisions.append(later[np.searchsorted(later, min(found.min_confidence, 0.999)) :].mean())
    assert np.mean(np.array(precisions) >= 0.95) >= 0.95
    assert np.median(precisions) < 0.95 + 0.6 / tickets**0.5


def test_a_flawless_sample_must_still_be_large_enough():
    needed = tickets_needed(0.95)
    enough, short = (outcome([0.9] * n, [True] * n) for n in (needed, needed - 1))
    assert choose_threshold(enough, 0.95).min_confidence == 0.9
    refused = choose_threshold(short, 0.95)
    assert (refused.supported, refused.min_confidence, refused.best_supported) == (False, 1, 0.949)


def test_equally_confident_tickets_pass_or_fail_together():
    found = choose_threshold(outcome([0.9] * 100 + [0.6] * 100, [True] * 180 + [False] * 20), 0.95)
    assert (found.min_confidence, found.coverage, found.precision) == (0.9, 0.5, 1)


@pytest.fixture(scope="module")
def training(make_checkpoint, write_rows, short_tickets):
    """A random encoder is sure of the tickets that name their class, and guesses at the rest."""
    rows = [
        row | {"text": row["text"] + f" {row['label']}" * 5} if number % 2 else row
        for number, row in enumerate(short_tickets)
    ]
    return ["train", write_rows(rows), "--encoder", make_checkpoint()]


def test_the_stored_threshold_is_served_unless_one_is_given(cli, evaluate, training, tmp_path):
    status, out, _ = cli(*training, "--out", tmp_path, "--target-precision", 0.8)
    manifest = read_folder(tmp_path).manifest
    threshold, model = manifest.min_confidence, ["--model", tmp_path, "--engine", "packed-fp32"]
    assert (status, 1 / 3 < threshold < 1) == (0, True)
    assert f"{manifest.notes['threshold']['coverage']:.1%} of held-out tickets pass" in out
    assert evaluate(training[1], *model)["threshold"]["min_confidence"] == threshold
    assert evaluate(training[1], *model, "--min-confidence", 0)["threshold"] is None
    labels = list(map(json.loads, cli("classify", training[1], *model)[1].splitlines()))
    assert [x["needs_review"] for x in labels] == [x["confidence"] < threshold for x in labels]
    assert {x["needs_review"] for x in labels} == {False, True}


def test_it_says_when_the_data_cannot_support_the_target(cli, training, tmp_path):
    status, out, err = cli(*training, "--out", tmp_path, "--target-precision", 0.99)
    assert (status, "tickets pass" in out) == (0, False)
    assert "cannot support --target-precision 0.99" in err
    assert "it takes 381 even with no mistake" in err
    assert read_folder(tmp_path).manifest.min_confidence == 1
