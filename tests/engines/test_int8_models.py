"""The int8 engine on real weights, and as `auto` picks it."""

import sys

import numpy as np
import pytest

from benchmarks.common import read_corpus
from tests.support.int8 import logits_in_fp32, needs_kernels
from tests.support.models import ROBERTA, SST2, XLM_ROBERTA, load, one_by_one, write_tiny
from worker.config.settings import ModelSettings
from worker.engines.check import PROBE_TEXTS
from worker.engines.int8.encoder import library
from worker.engines.int8.engine import Int8Engine
from worker.engines.int8.samples import SAMPLE_TEXTS
from worker.errors import UsageError
from worker.models.checkpoint import open_checkpoint
from worker.models.model import open_model
from worker.models.weights import Head, Weights

pytestmark = needs_kernels

TEXTS = [*PROBE_TEXTS, "Ma commande est arrivée cassée.", "Мой заказ не пришёл.", "." * 40]


def tokens(tokenizer, texts):
    return tokenizer.tokenize(texts)[0]


@pytest.fixture(scope="module", params=[None, SST2], ids=["built-in", "sst-2"])
def model_and_engine(request):
    model = open_model(ModelSettings(request.param))
    return model, Int8Engine(model.weights, tokens(model.tokenizer, SAMPLE_TEXTS), 1, model.scoring)


def test_scores_are_near_fp32_s_and_the_same_alone(model_and_engine):
    model, engine = model_and_engine
    tickets = tokens(model.tokenizer, TEXTS)
    expected, logits = logits_in_fp32(model.weights, tickets), engine.run(tickets)
    assert np.abs(model.scoring(logits) - model.scoring(expected)).max() < engine.tolerance
    assert np.abs(engine.run_in(engine.wide, tickets) - expected).max() < 0.02
    assert np.array_equal(logits, one_by_one(engine.run, tickets))


def test_real_tickets_keep_fp32_s_labels(model_and_engine, shared):
    model, engine = model_and_engine
    texts = read_corpus(shared / "data/mixed-tickets.jsonl")[600:]
    tickets = tokens(model.tokenizer, [text for text in texts if len(text) < 60][:80])
    expected = logits_in_fp32(model.weights, tickets)
    chosen = expected[np.arange(len(tickets)), engine.run(tickets).argmax(axis=1)]
    # Rescoring is in 16 bits, so a tie in fp32 may go either way.
    assert (expected.max(axis=1) - chosen).max() < 0.005


@pytest.mark.parametrize(("name", "pooling"), [(ROBERTA, "first"), (XLM_ROBERTA, "mean")])
def test_encoders_with_large_outliers_stay_near_fp32(name, pooling):
    checkpoint = open_checkpoint(name)
    weights, tokenizer = Weights(checkpoint.encoder(), Head(pooling)), checkpoint.tokenizer()
    engine = Int8Engine(weights, tokens(tokenizer, SAMPLE_TEXTS[:24]), 1)
    tickets = tokens(tokenizer, TEXTS)
    expected = logits_in_fp32(weights, tickets)
    # Against how far tickets lie from one another, since all share a large common part.
    spread = np.sqrt(expected.var(axis=0).sum())
    for encoder, limit in ((engine.narrow, 0.2), (engine.wide, 0.01)):
        errors = np.linalg.norm(engine.run_in(encoder, tickets) - expected, axis=1)
        assert errors.max() < limit * spread


def test_auto_picks_it_and_does_without_it(tmp_path, monkeypatch):
    folder = write_tiny(tmp_path, hidden_size=128, initializer_range=0.05)
    assert load(folder).identity.engine == "packed-int8"

    library.cache_clear()
    monkeypatch.setitem(sys.modules, "worker.engines.int8._native", None)
    classifier = load(folder)
    assert classifier.identity.engine in ("packed-bf16", "packed-fp32")
    assert not classifier.rejected_engines
    with pytest.raises(UsageError, match="C compiler"):
        load(folder, engine="packed-int8")
