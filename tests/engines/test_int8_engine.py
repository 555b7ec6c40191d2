"""The int8 engine: near-ties, the choice of kernel, falling back, and real weights."""

import dataclasses

import numpy as np
import pytest

from tests.support.int8 import (
    KERNELS,
    logits_in_fp32,
    made_up_tickets,
    made_up_weights,
    needs_kernels,
)
from tests.support.models import one_by_one, one_head
from worker.engines.int8.encoder import NativeEncoder
from worker.engines.int8.engine import Int8Engine, leads, usable_kernels
from worker.engines.protocol import EngineUnavailableError
from worker.models.scores import NamedHead, Scoring
from worker.models.weights import Familiarity

pytestmark = needs_kernels

SAMPLES = made_up_tickets([4] * 100, seed=2)
TICKETS = made_up_tickets([4] * 6000)
ALL_KERNELS = ("avx2", "avx_vnni", "avx512_vnni", "amx")


@pytest.fixture(autouse=True)
def no_caps(monkeypatch):
    for variable in ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY"):
        monkeypatch.delenv(variable, raising=False)


@pytest.mark.parametrize(
    ("classes", "multi_label"), [(10, False), (2, False), (10, True), (1, True)]
)
def test_rescoring_mends_the_labels_that_8_bits_change(classes, multi_label):
    def labels(logits):
        return np.column_stack([logits.argmax(axis=1), (logits > 0) & multi_label])

    weights = made_up_weights(classes=classes)
    expected = logits_in_fp32(weights, TICKETS)
    engine = Int8Engine(weights, SAMPLES, 1, one_head(classes, multi_label=multi_label))
    rough, logits = engine.run_in(engine.narrow, TICKETS), engine.run(TICKETS)
    wrong_in_8_bits = (labels(rough) != labels(expected)).any(axis=1)
    wrong = (labels(logits) != labels(expected)).any(axis=1)
    rescored = (logits != rough).any(axis=1)
    assert wrong.sum() < wrong_in_8_bits.sum() * 0.6
    assert np.abs(logits - expected)[rescored].max() < 0.02
    assert np.array_equal(rescored, leads(rough, multi_label) < engine.near_ties.leads[0])
    assert rescored.mean() < 0.5


@pytest.mark.parametrize("multi_label", [False, True])
def test_rescoring_mends_the_review_flags_that_8_bits_change(multi_label):
    weights = made_up_weights(classes=10)
    size = weights.encoder.hidden_size
    known = Familiarity(np.zeros(size, "f4"), np.eye(3, size, dtype="f4"), 0.0)

    def marking(known):
        return dataclasses.replace(
            weights, head=dataclasses.replace(weights.head, familiarity=known)
        )

    def flags(logits):
        return np.column_stack([scoring(logits).max(axis=1) < threshold, logits[:, -1] < 0])

    scoring = dataclasses.replace(one_head(10, 2.0, multi_label), marks_unfamiliar=True)
    expected = logits_in_fp32(marking(known), TICKETS)
    threshold, limit = np.median(scoring(expected).max(axis=1)), float(np.median(expected[:, -1]))
    expected[:, -1] -= limit
    engine = Int8Engine(
        marking(dataclasses.replace(known, min_similarity=limit)),
        SAMPLES,
        1,
        dataclasses.replace(scoring, review_threshold=threshold),
    )
    in_8_bits = (flags(engine.run_in(engine.narrow, TICKETS)) != flags(expected)).sum(axis=0)
    assert ((flags(engine.run(TICKETS)) != flags(expected)).sum(axis=0) < in_8_bits * 0.4).all()


def test_a_near_tie_in_any_head_is_rescored_by_that_heads_own_scale():
    weights = made_up_weights(classes=10)
    weights.head.layers[-1].weight[4:7] *= 20
    additional = NamedHead("steep", ("a", "b", "c")), NamedHead("tags", ("x", "y", "z"), 1, True)
    scoring = Scoring((*one_head(4).heads, *additional))

    def wrong_by_head(logits):
        tags = ((logits > 0) != (expected > 0))[:, 7:].any(axis=1)
        return np.append((scoring.best(logits) != scoring.best(expected)).sum(axis=0), tags.sum())

    expected = logits_in_fp32(weights, TICKETS)
    engine = Int8Engine(weights, SAMPLES, 1, scoring)
    rough, logits = engine.run_in(engine.narrow, TICKETS), engine.run(TICKETS)
    in_8_bits, left = wrong_by_head(rough), wrong_by_head(logits)
    assert left[0] < in_8_bits[0] * 0.6 and left[1:].sum() < in_8_bits[1:].sum() * 0.6
    margins = zip(scoring.spans, engine.near_ties.leads, strict=True)
    close = [leads(rough[:, span], head.multi_label) < lead for (span, head), lead in margins]
    assert np.any(close, axis=1).all()
    assert np.array_equal((logits != rough).any(axis=1), np.any(close, axis=0))
    assert engine.near_ties.leads[1] > 5 * engine.near_ties.leads[0]


def test_a_ticket_gets_the_same_bits_alone_whether_rescored_or_not():
    engine = Int8Engine(made_up_weights(pooling="mean"), SAMPLES, 1, one_head(10))
    tickets = TICKETS.take(range(200))
    together = engine.run(tickets)
    assert 0 < (together != engine.run_in(engine.narrow, tickets)).any(axis=1).sum() < len(tickets)
    assert np.array_equal(together, one_by_one(engine.run, tickets))


def test_a_lead_is_the_nearest_way_to_other_labels():
    logits = np.array([[5, 1, 4.5], [3, -0.25, -2]], np.float32)
    assert leads(logits, multi_label=False).tolist() == [0.5, 3.25]
    assert leads(logits, multi_label=True).tolist() == [0.5, 0.25]
    assert leads(logits[:, 1:2], multi_label=True).tolist() == [1, 0.25]


def test_the_fastest_kernel_that_the_cpu_has_is_used():
    assert Int8Engine(made_up_weights(), SAMPLES, 1).kernel == KERNELS[-1]


def test_a_kernel_that_is_one_bit_wrong_is_passed_over(monkeypatch, caplog):
    pooled, real = NativeEncoder.pooled, KERNELS[0]

    def with_a_wrong_amx(self, batch, kernel, moments=None):
        rows = pooled(self, batch, real, moments)
        rows.view(np.int32)[-1, -1] ^= kernel == "amx"
        return rows

    monkeypatch.setattr("worker.engines.int8.engine.kernels", lambda: ALL_KERNELS)
    monkeypatch.setattr(NativeEncoder, "pooled", with_a_wrong_amx)
    assert Int8Engine(made_up_weights(), SAMPLES, 1).kernel == "avx512_vnni"
    assert "amx kernel failed its check" in caplog.text


@pytest.mark.parametrize(
    ("variable", "value", "fastest"),
    [
        ("ONEDNN_MAX_CPU_ISA", "AVX2", "avx2"),
        ("DNNL_MAX_CPU_ISA", "avx2", "avx2"),
        ("ONEDNN_MAX_CPU_ISA", "AVX2_VNNI", "avx_vnni"),
        ("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_VNNI", "avx512_vnni"),
        ("ONEDNN_MAX_CPU_ISA", "ALL", "amx"),
        ("ATEN_CPU_CAPABILITY", "avx2", "avx2"),
        ("ATEN_CPU_CAPABILITY", "avx512", "amx"),
    ],
)
def test_torch_s_caps_on_instructions_are_kept(monkeypatch, variable, value, fastest):
    monkeypatch.setattr("worker.engines.int8.engine.kernels", lambda: ALL_KERNELS)
    monkeypatch.setenv(variable, value)
    assert usable_kernels()[-1] == fastest


def test_caps_on_x86_instructions_leave_arm_alone(monkeypatch):
    monkeypatch.setattr("worker.engines.int8.engine.kernels", lambda: ("neon",))
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    assert usable_kernels() == ["neon"]


def test_it_is_unavailable_without_avx2(monkeypatch):
    monkeypatch.setattr("worker.engines.int8.engine.kernels", lambda: ALL_KERNELS)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "SSE41")
    with pytest.raises(EngineUnavailableError, match="ONEDNN_MAX_CPU_ISA rules out"):
        usable_kernels()
    monkeypatch.setattr("worker.engines.int8.encoder.kernels", list)
    with pytest.raises(EngineUnavailableError, match="needs a CPU with AVX2"):
        Int8Engine(made_up_weights(), SAMPLES, 1)


@pytest.mark.parametrize(
    ("shape", "activation", "message"),
    [
        ({"hidden": 96, "heads": 3}, "gelu", "widths of 96"),
        ({"heads": 8}, "gelu", "8 heads"),
        ({}, "relu", "activation relu"),
    ],
)
def test_it_is_unavailable_for_a_model_that_it_has_no_kernels_for(shape, activation, message):
    weights = made_up_weights(**shape)
    encoder = dataclasses.replace(weights.encoder, activation=activation)
    with pytest.raises(EngineUnavailableError, match=message):
        Int8Engine(dataclasses.replace(weights, encoder=encoder), SAMPLES, 1)
