"""The packed float engine against transformers, and each ticket against itself."""

import itertools

import numpy as np
import pytest
import torch

from tests.support.models import (
    MINILM,
    ROBERTA,
    SST2,
    XLM_ROBERTA,
    load,
    one_by_one,
    random_tickets,
    read,
    write_tiny,
)
from tests.support.predictions import rows_of
from worker.engines.check import PROBE_TEXTS
from worker.engines.hardware import restoring_torch_threads
from worker.engines.packed import PackedEngine
from worker.engines.protocol import run_all, sorted_batches
from worker.models.checkpoint import open_checkpoint, quiet_transformers
from worker.models.tokens import TokenBatch
from worker.models.weights import Head, Weights

SUBJECTS = [
    "I was charged twice on my card",
    "The app crashes with an error when I open it",
    "I forgot my password and cannot sign in",
    "My parcel has not arrived and tracking is stuck",
    "I want to return these shoes, they do not fit",
    "Does this kettle come in blue",
    "Your team was wonderful, thank you",
    "Get me a manager or I will call my lawyer",
]
OPENINGS = ["", "Hi.", "Hello there,", "Dear support,", "Good morning.", "Hey!", "Re: order 5512."]
OPENINGS += ["To whom it may concern:", "Me again.", "Quick one -"]
ENDINGS = ["", ".", "?", "!!", ", Sam", " today", ". Regards", " (since Monday)", ". Any news?"]
ENDINGS += [". I have been a customer for six years and wrote about this last week as well."]
TICKETS = [f"{a} {b}{c}" for a, c, b in itertools.product(OPENINGS, ENDINGS, SUBJECTS)]


def best_labels(predictions):
    return [prediction.top[0][0] for prediction in predictions]


def largest_change(first, second):
    return max(
        abs(score - dict(b.top)[label])
        for a, b in zip(first, second, strict=True)
        for label, score in a.top
    )


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine torch's threads spend their time waiting for each other."""
    with restoring_torch_threads(1):
        yield


@pytest.mark.parametrize(("engine", "count"), [("auto", 800), ("packed", 160)])
def test_tickets_sent_at_once_get_the_scores_that_they_get_alone(engine, count):
    classifier = load(engine=engine, top_k=10)
    tickets = classifier.encode(TICKETS[:count])
    assert len(tickets) == count
    together = rows_of(classifier.predict(tickets))
    alone = [rows_of(classifier.predict([ticket]))[0] for ticket in tickets]
    assert largest_change(together, alone) <= 0.001
    assert best_labels(together) == best_labels(alone)
    assert len(set(best_labels(alone))) >= 6


def test_one_argmax_over_the_batch_would_fail_that(monkeypatch):
    classifier = load(top_k=10)
    correct = classifier.engine.run

    def one_argmax(batch):
        logits = correct(batch)
        row, _ = np.unravel_index(logits.argmax(), logits.shape)
        return logits[[row] * len(batch)]

    monkeypatch.setattr(classifier.engine, "run", one_argmax)
    tickets = classifier.encode(TICKETS[:16])
    together = rows_of(classifier.predict(tickets))
    alone = [rows_of(classifier.predict([ticket]))[0] for ticket in tickets]
    assert len(set(best_labels(together))) == 1 < len(set(best_labels(alone)))
    assert largest_change(together, alone) > 0.5


def test_bf16_is_independent_and_near_fp32_on_real_weights():
    model = read(SST2)
    tickets = [ticket.token_ids for ticket in model.tokenizer.encode(TICKETS[:3] + TICKETS[90:92])]
    tickets = TokenBatch.of([*tickets, tickets[0][::-1]])  # two of one length attend in one call
    engine = PackedEngine(model.weights, "bf16", threads=1)
    together = model.scoring(engine.run(tickets))
    alone = model.scoring(one_by_one(engine.run, tickets))
    exact = model.scoring(PackedEngine(model.weights, "fp32", threads=1).run(tickets))
    assert np.abs(together - alone).max() <= 0.001
    assert 0 < np.abs(together - exact).max() <= engine.tolerance


def test_distilbert_gives_what_the_transformers_pipeline_gives():
    pipeline = quiet_transformers().pipeline("text-classification", SST2, device="cpu")
    classifier = load(SST2, engine="packed-fp32", max_ticket_tokens=64)
    predictions = rows_of(classifier.predict(classifier.encode(PROBE_TEXTS)))
    for ours, theirs in zip(predictions, pipeline(list(PROBE_TEXTS)), strict=True):
        assert ours.top[0] == (theirs["label"], pytest.approx(theirs["score"], abs=1e-4))


@pytest.mark.parametrize("name", [MINILM, ROBERTA, XLM_ROBERTA])
def test_real_encoders_match_transformers(name):
    checkpoint = open_checkpoint(name)
    texts = [*PROBE_TEXTS[:3], "Meine Rechnung ist falsch. 請求書が違います。"]
    tickets = [ticket.token_ids for ticket in checkpoint.tokenizer().encode(texts)]
    library = quiet_transformers()
    assert tickets == library.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    assert checkpoint.max_tokens == checkpoint.encoder().max_tokens == 512
    theirs = library.AutoModel.from_pretrained(name)
    with torch.inference_mode():
        states = [theirs(torch.tensor([ticket])).last_hidden_state[0] for ticket in tickets]
    expected = {"first": [x[0] for x in states], "mean": [x.mean(0) for x in states]}
    for pooling, rows in expected.items():
        engine = PackedEngine(Weights(checkpoint.encoder(), Head(pooling)), "fp32", 1)
        np.testing.assert_allclose(engine.run(TokenBatch.of(tickets)), torch.stack(rows), atol=2e-4)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("bert", {}),
        ("bert", {"hidden_act": "relu"}),
        ("bert", {"hidden_act": "gelu_new"}),
        ("distilbert", {"hidden_dim": 128}),
        ("roberta", {"max_position_embeddings": 98}),
        ("xlm-roberta", {"max_position_embeddings": 98}),
    ],
)
def test_each_familys_own_head_matches_the_reference(tmp_path, model_type, options):
    write_tiny(tmp_path, model_type, **options)
    tickets = TokenBatch.of([*random_tickets(20).tolist(), [2, *[9] * 94, 3]])
    packed, reference = (load(tmp_path, engine=name) for name in ("packed-fp32", "reference"))
    np.testing.assert_allclose(packed.engine.run(tickets), reference.engine.run(tickets), atol=2e-5)
    assert (packed.traits.pads, reference.traits.pads) == (False, True)


def test_streams_that_run_at_once_do_not_disturb_each_other(tiny):
    engine = load(tiny, engine="packed-fp32", threads=4).engine
    tickets = random_tickets(300)
    assert engine.traits.concurrency == 4
    np.testing.assert_allclose(run_all(engine, tickets), engine.run(tickets), atol=1e-5)


def test_batches_keep_to_both_limits_and_a_long_ticket_runs_alone():
    lengths = [5, 30, 5, 12, 5, 5, 8]
    assert sorted_batches(lengths, 3, 20, pads=False) == [[1], [3, 6], [0, 2, 4], [5]]
    assert sorted_batches(lengths, 3, 20, pads=True) == [[1], [3], [6, 0], [2, 4, 5]]


def test_past_eight_cores_streams_widen(tiny):
    engines = [PackedEngine(read(tiny).weights, "fp32", threads) for threads in (2, 8, 9, 64)]
    assert [engine.traits.concurrency for engine in engines] == [2, 8, 4, 8]
