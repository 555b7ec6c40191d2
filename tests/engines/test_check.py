"""What the check at start catches that sure tickets and one batch size would hide."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.models import SST2, one_head, read
from worker.core.records import EngineTraits
from worker.engines.check import check_engine, probe_tickets, unsure_texts
from worker.engines.packed import PackedEngine
from worker.engines.protocol import CheckError
from worker.models.tokens import TokenBatch


class Nudged:
    """Adds a little to the first logit in the batches that `when` picks."""

    name, tolerance = "nudged", 0.02

    def __init__(self, run, traits, when):
        self._run, self.traits, self._when = run, traits, when

    def run(self, batch):
        return self._run(batch) + np.float32([0.02 * self._when(len(batch)), 0])


def test_unsure_tickets_show_a_change_that_the_fixed_ones_hide():
    model = read(SST2, max_ticket_tokens=32)
    correct = PackedEngine(model.weights, "fp32", 1)
    engine = Nudged(correct.run, replace(correct.traits, max_batch_size=1), lambda size: size > 1)
    check_engine(engine, probe_tickets(model.tokenizer), model.scoring, None)
    unsure = unsure_texts(engine, model.tokenizer, model.scoring)
    with pytest.raises(CheckError, match="batch-mates changed"):
        check_engine(engine, probe_tickets(model.tokenizer, unsure), model.scoring, None)


def test_on_a_gpu_each_size_of_batch_is_checked():
    traits = EngineTraits("cuda:0", False, 2, 512, 40, 10)
    engine = Nudged(lambda batch: np.zeros((len(batch), 2)), traits, lambda size: size == 7)
    with pytest.raises(CheckError, match="batch-mates changed"):
        check_engine(engine, TokenBatch.of([[2, 3]]), one_head(2), None)


@pytest.mark.parametrize("logits", [[99.0, 0.0], [99.0], [0.0] * 100])
def test_the_search_ends_for_a_model_that_is_never_unsure(tiny, logits):
    engine = SimpleNamespace(run=lambda batch: [logits])
    texts = unsure_texts(engine, read(tiny).tokenizer, one_head(len(logits)))
    assert len(set(texts)) == 3 and all(texts)
