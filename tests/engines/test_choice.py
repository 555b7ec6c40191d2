"""What `auto` picks, what it does when a check fails, and engines asked for by name."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tests.support.models import SST2, TINY_WINDOW, load, read, write_tiny
from worker.core.records import Encoded
from worker.engines import choose, packed
from worker.engines.check import probe_tickets
from worker.engines.packed import PackedEngine, RunsLayout
from worker.engines.protocol import EngineUnavailableError
from worker.errors import SlowDownError, StopError, UsageError


@pytest.fixture
def fp32_only(monkeypatch):
    monkeypatch.setattr(choose, "Int8Engine", Mock(side_effect=EngineUnavailableError("not here")))
    monkeypatch.setattr(packed, "has_fast_bf16", lambda: False)


class LeakyLayout(RunsLayout):
    """All of a batch attends as one ticket."""

    def attend(self, qkv, *, first_only, reach):
        q, k, v = qkv.permute(1, 2, 0, 3)
        mixed = torch.nn.functional.scaled_dot_product_attention(
            q, k[:, : self._tokens], v[:, : self._tokens]
        )
        context = mixed.transpose(0, 1).flatten(1)
        return context[self.first_rows] if first_only else context


def test_auto_falls_back_from_a_planted_attention_leak(fp32_only, monkeypatch, caplog):
    monkeypatch.setattr(packed, "RunsLayout", LeakyLayout)
    classifier = load(max_ticket_tokens=128)
    assert classifier.identity.engine == "padded-fp32"
    assert classifier.rejected_engines == ["packed-fp32"]
    assert "batch-mates changed a ticket's score" in caplog.text


def test_an_engine_asked_for_by_name_fails_on_that_leak(monkeypatch):
    monkeypatch.setattr(packed, "RunsLayout", LeakyLayout)
    with pytest.raises(StopError, match="packed-fp32 failed its check on cpu: batch-mates"):
        load(SST2, engine="packed-fp32", max_ticket_tokens=64)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda logits, batch: logits[:, ::-1], "from the reference engine's"),
        (lambda logits, batch: logits * np.nan, "not finite"),
        (lambda logits, batch: logits[:1], "for 9 tickets"),
        (lambda logits, batch: logits * (batch.lengths < TINY_WINDOW)[:, None], "reference"),
        (lambda logits, batch: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_engine_fails_its_check(tiny, fp32_only, monkeypatch, fault, cause):
    correct = PackedEngine.run
    monkeypatch.setattr(PackedEngine, "run", lambda self, batch: fault(correct(self, batch), batch))
    with pytest.raises(StopError, match=cause):
        load(tiny, engine="packed")
    assert load(tiny).rejected_engines == ["packed-fp32"]


def test_one_probe_ticket_fills_the_window(tiny):
    assert probe_tickets(read(tiny).tokenizer).lengths.max() == TINY_WINDOW
    assert probe_tickets(read(SST2).tokenizer).lengths.max() == 512


def test_an_engine_that_is_merely_absent_is_not_a_failure(tiny, fp32_only, caplog):
    classifier = load(tiny)
    assert (classifier.identity.engine, classifier.rejected_engines) == ("packed-fp32", [])
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    with pytest.raises(UsageError, match="packed-int8 cannot run here: not here"):
        load(tiny, engine="packed-int8")


def test_bf16_is_chosen_where_the_cpu_has_it(tiny, monkeypatch):
    monkeypatch.setattr(packed, "has_fast_bf16", lambda: True)
    assert load(tiny, engine="packed").identity.engine == "packed-bf16"


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("electra", {"embedding_size": 32}),
        ("gpt2", {}),  # has no padding token
        ("bert", {"hidden_act": "silu"}),
    ],
)
def test_other_architectures_run_through_transformers(tmp_path, model_type, options):
    classifier = load(write_tiny(tmp_path, model_type, **options))
    assert (classifier.identity.engine, classifier.rejected_engines) == ("padded-fp32", [])
    assert classifier.traits.pads
    tickets = classifier.encode(["a much longer ticket", "short"])
    alone = np.concatenate([classifier.scores([ticket]) for ticket in tickets])
    np.testing.assert_allclose(classifier.scores(tickets), alone, atol=1e-5)
    with pytest.raises(UsageError, match="does not implement"):
        load(tmp_path, engine="packed")


def test_a_device_asked_for_by_name_must_be_there(tiny):
    with pytest.raises(UsageError, match="--device cuda:63 is not there"):
        load(tiny, device="cuda:63")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs CUDA calls to fail")
def test_auto_leaves_a_broken_gpu_for_the_cpu(tiny, fp32_only, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    classifier = load(tiny, device="auto")
    assert classifier.traits.device == "cpu"
    assert classifier.rejected_engines == ["packed-fp16", "padded-fp16", "padded-fp32"]


def raising(error):
    def run(batch):
        raise error

    return run


@pytest.mark.parametrize(
    "run",
    [
        lambda batch: torch.empty(1 << 60, dtype=torch.uint8),
        lambda batch: np.empty(1 << 60, np.uint8),
        raising(torch.OutOfMemoryError("CUDA out of memory")),
        raising(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")),
    ],
)
def test_running_out_of_memory_asks_for_smaller_batches(tiny, monkeypatch, run):
    classifier = load(tiny, engine="packed")
    monkeypatch.setattr(classifier.engine, "run", run)
    with pytest.raises(SlowDownError):
        classifier.predict([Encoded([2, 3], False)])


def test_the_probe_notices_a_model_that_has_gone_wrong(tiny, monkeypatch):
    classifier = load(tiny, engine="packed")
    classifier.probe()
    correct = classifier.engine.run
    monkeypatch.setattr(classifier.engine, "run", lambda batch: -correct(batch))
    with pytest.raises(RuntimeError, match="has moved"):
        classifier.probe()
