"""The native kernels: every one that this CPU runs, on small made-up encoders."""

import dataclasses
import hashlib
import platform
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.support.int8 import (
    LENGTHS,
    both_encoders,
    made_up_tickets,
    made_up_weights,
    pooled_in_fp32,
)
from tests.support.models import one_by_one
from worker.engines.int8.encoder import NativeEncoder, kernels
from worker.engines.protocol import EngineUnavailableError
from worker.models.tokens import TokenBatch
from worker.models.weights import Linear, Norm

if platform.machine() not in ("x86_64", "aarch64", "arm64"):
    pytest.skip("the kernels are for x86-64 and 64-bit Arm", allow_module_level=True)

# A failed build must fail here, since the install itself goes on without the kernels.
KERNELS = kernels()
pytestmark = pytest.mark.skipif(not KERNELS, reason="needs AVX2, or Arm's dot products")
every_kernel = pytest.mark.parametrize("kernel", KERNELS)


def zeros(*shape):
    return np.zeros(shape, np.float32)


def relative_error(rows, expected):
    return (np.linalg.norm(rows - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_the_kernels_are_those_that_the_system_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert ("avx512_vnni" in KERNELS) == ("avx512_vnni" in flags)
    assert ("neon" in KERNELS) == ("asimddp" in flags)
    # These two also depend on the compiler, and AMX on the system's permission.
    assert "avx_vnni" not in KERNELS or "avx_vnni" in flags
    assert "amx" not in KERNELS or "amx_int8" in flags


@every_kernel
@pytest.mark.parametrize("pooling", ["first", "mean"])
@pytest.mark.parametrize(("hidden", "heads"), [(128, 4), (128, 2), (384, 4)])
def test_both_precisions_follow_fp32(kernel, pooling, hidden, heads):
    weights = made_up_weights(hidden=hidden, heads=heads, pooling=pooling)
    tickets = made_up_tickets(LENGTHS)
    expected = pooled_in_fp32(weights, tickets)
    wide, narrow = both_encoders(weights)
    assert relative_error(wide.pooled(tickets, kernel), expected) < 0.002
    assert relative_error(narrow.pooled(tickets, kernel), expected) < 0.06


@every_kernel
@pytest.mark.parametrize(
    ("pooling", "expected"), [("first", "c66e34f8811677c8"), ("mean", "0a3790f3081e4e71")]
)
def test_every_machine_and_kernel_gives_the_same_bits(kernel, pooling, expected):
    """A change of arithmetic changes these on purpose. A change of CPU or compiler must not."""
    tickets = made_up_tickets(LENGTHS)
    rows = [x.pooled(tickets, kernel) for x in both_encoders(made_up_weights(pooling=pooling))]
    assert hashlib.sha256(np.stack(rows).tobytes()).hexdigest()[:16] == expected


@every_kernel
@pytest.mark.parametrize("pooling", ["first", "mean"])
def test_batch_mates_and_other_threads_change_no_bit(kernel, pooling):
    tickets = made_up_tickets([*LENGTHS, *[1] * 250])
    orders = [np.random.default_rng(seed).permutation(len(tickets)) for seed in range(6)]
    for encoder in both_encoders(made_up_weights(pooling=pooling)):
        alone = one_by_one(encoder.pooled, tickets, kernel)
        with ThreadPoolExecutor(3) as pool:
            calls = [pool.submit(encoder.pooled, tickets.take(x), kernel) for x in orders]
        for order, call in zip(orders, calls, strict=True):
            assert np.array_equal(call.result(), alone[order])


@every_kernel
def test_a_ticket_that_is_not_finite_stays_so_and_spoils_no_other(kernel):
    weights = made_up_weights(pooling="mean")
    encoders = both_encoders(weights)
    weights.encoder.word_embeddings[0] = np.nan
    good = [[5, 6, 7], [8] * 20]
    for encoder in encoders:
        expected = encoder.pooled(TokenBatch.of(good), kernel)
        rows = encoder.pooled(TokenBatch.of([good[0], [0] * 150, good[1]]), kernel)
        assert np.isnan(rows[1]).all()
        assert np.array_equal(rows[[0, 2]], expected)


def worst_rows(hidden):
    """Rows of zero mean and unit variance that are flat, peaked or in between once mixed."""
    random = np.random.default_rng(3)
    rows = random.choice([-1.0, 1.0], (hidden, hidden))
    rows[:32] = np.eye(hidden)[:32]
    rows[32:48] = np.arange(hidden) % 16 == np.arange(16)[:, None]
    rows[48:64] = np.arange(hidden) % 16 // 4 == np.arange(16)[:, None] % 4
    rows[64:96] *= random.random((32, hidden)) < 0.1
    rows[1::2] *= -1
    rows -= rows.mean(axis=1, keepdims=True)
    return (rows / rows.std(axis=1, keepdims=True)).astype("f4")


@every_kernel
def test_no_sum_overflows_when_inputs_and_weights_point_the_same_way(kernel, monkeypatch):
    """Each token is a row of the value weights, which makes that sum as large as it can be."""
    weights = made_up_weights(depth=1)
    hidden, layer = 128, weights.encoder.layers[0]
    rows, plain = worst_rows(hidden), Norm(zeros(hidden) + 1, zeros(hidden), 1e-12)
    layer = dataclasses.replace(
        layer,
        qkv=Linear(np.concatenate([rows] * 3), zeros(3 * hidden)),
        attention_out=Linear(np.eye(hidden, dtype="f4"), zeros(hidden)),
    )
    encoder = dataclasses.replace(
        weights.encoder,
        word_embeddings=np.concatenate([rows, -rows]),
        position_embeddings=zeros(200, hidden),
        embedding_norm=plain,
        layers=(layer,),
    )
    weights = dataclasses.replace(weights, encoder=encoder)
    monkeypatch.setattr(
        "worker.engines.int8.encoder.smoothing",
        lambda weight, _: (zeros(weight.shape[1]) + 1, zeros(weight.shape[1])),
    )
    wide = NativeEncoder(weights)
    narrow = NativeEncoder(weights, wide.new_moments())
    tickets = TokenBatch.of([[token] * length for token in range(2 * hidden) for length in (1, 9)])
    expected = pooled_in_fp32(weights, tickets)
    assert relative_error(wide.pooled(tickets, kernel), expected) < 0.002
    assert relative_error(narrow.pooled(tickets, kernel), expected) < 0.06


def test_python_runs_while_a_call_does():
    encoder = NativeEncoder(made_up_weights())
    moments, tickets = encoder.new_moments(), made_up_tickets([200] * 600)
    thread = threading.Thread(target=encoder.pooled, args=(tickets, KERNELS[-1], moments))
    thread.start()
    seen_half_done = False
    while thread.is_alive() and not seen_half_done:
        seen_half_done = 0 < moments[0, 0, 0, 0] < len(tickets.ids)  # the count of tokens so far
    thread.join()
    assert seen_half_done


def batch_of(ids, offsets, dtype=np.int32):
    return TokenBatch(np.asarray(ids, dtype), np.array(offsets, np.int32))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("batch", batch_of([1, 300], [0, 2]), "outside the vocabulary"),
        ("batch", batch_of([-1, 1], [0, 2]), "outside the vocabulary"),
        ("batch", batch_of([1, 1], [0, 3]), "wrong size"),
        ("batch", batch_of([1, 1], [0, 2], np.int64), "int64"),
        ("batch", batch_of(np.ones(4, np.int32)[::2], [0, 2]), "layout"),
        ("batch", batch_of([1, 1], [0, 2, 2]), "empty"),
        ("batch", batch_of([1] * 201, [0, 201]), "longer than"),
        ("moments", np.zeros(64, np.float32), "wrong size"),
        ("kernel", "sse2", "not in list"),
    ],
)
def test_a_wrong_call_is_refused(name, value, message):
    call = {"batch": made_up_tickets([3]), "kernel": KERNELS[-1], name: value}
    with pytest.raises(ValueError, match=message):
        NativeEncoder(made_up_weights()).pooled(**call)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"down": Linear(zeros(128, 128), zeros(128))}, r"\(128, 128\) has the wrong size"),
        ({"down": Linear(zeros(128, 256), zeros(64))}, r"\(64,\) has the wrong size"),
        ({"down": Linear(zeros(128, 256) + np.inf, zeros(128))}, "not finite"),
        ({"up": Linear(zeros(200, 128), zeros(200))}, "multiples of 128"),
        ({"output_norm": Norm(zeros(64) + 1, zeros(64) + 1, 0.1)}, "wrong size"),
    ],
)
def test_wrong_weights_are_refused(change, message):
    weights = made_up_weights(depth=1)
    layers = (dataclasses.replace(weights.encoder.layers[0], **change),)
    encoder = dataclasses.replace(weights.encoder, layers=layers)
    with pytest.raises((ValueError, EngineUnavailableError), match=message):
        NativeEncoder(dataclasses.replace(weights, encoder=encoder))
