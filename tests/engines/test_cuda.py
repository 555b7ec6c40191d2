"""The GPU engine. Only the tests marked `gpu` need one."""

import contextlib
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from tests.support.models import TINY_WINDOW, load, one_by_one, random_tickets, read
from worker.engines.check import PROBE_TEXTS, check_engine, probe_tickets, unsure_texts
from worker.engines.cuda import (
    Capacity,
    CudaEngine,
    CudaRuntime,
    OffsetsLayout,
    efficient_attention,
    flash_attention,
)
from worker.engines.encoder import PackedEncoder, Precision
from worker.engines.packed import PackedEngine
from worker.engines.protocol import CheckError, EngineUnavailableError
from worker.models.tokens import TokenBatch
from worker.models.weights import Familiarity


@torch.library.custom_op("ticket_worker_tests::varlen", mutates_args=())
def cpu_varlen(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    offsets: torch.Tensor,
    key_starts: torch.Tensor,
    key_counts: torch.Tensor,
    most_queries: int,
    most_keys: int,
) -> torch.Tensor:
    """What both kernels do, and what they require."""
    assert offsets.dtype == key_starts.dtype == key_counts.dtype == torch.int32
    assert len(offsets) == len(key_starts) == len(key_counts) + 1
    assert (offsets[0], offsets[-1]) == (0, len(q)) and q.stride(-1) == 1 and q.itemsize == 2
    assert 0 <= offsets.diff().min() <= offsets.diff().max() <= most_queries
    assert key_counts.max() <= most_keys and (key_starts[:-1] + key_counts).max() <= len(k)
    out = torch.empty(q.shape, dtype=q.dtype)
    for n in offsets.diff().nonzero().flatten().tolist():
        rows, keys = slice(*offsets[n : n + 2]), slice(key_starts[n], key_starts[n] + key_counts[n])
        parts = (x.transpose(0, 1).float() for x in (q[rows], k[keys], v[keys]))
        out[rows] = torch.nn.functional.scaled_dot_product_attention(*parts).transpose(0, 1)
    return out


class CpuRuntime:
    """Like a CUDA graph, a recording keeps operators and buffers, and runs no Python again."""

    device = torch.device("cpu")
    from_ampere = False
    attention = staticmethod(lambda q, k, v, pieces: cpu_varlen(q, k, v, *pieces))

    def __init__(self):
        self.recordings, self.replays, self.on_replay = 0, [], lambda: None

    def host_buffer(self, size, dtype):
        return torch.zeros(size, dtype=dtype)

    def queue(self):
        return mock.Mock(active=contextlib.nullcontext, record=self.record)

    def record(self, work):
        graph, number = make_fx(lambda: work())(), self.recordings
        self.recordings += 1

        def replay():
            self.replays.append(number)
            self.on_replay()
            graph()

        return replay


@pytest.fixture(scope="module", params=["first", "mean"])
def weights(request, tiny):
    whole = read(tiny).weights
    known = Familiarity(np.zeros(64, "f4"), np.eye(3, 64, dtype="f4"), 0.1)
    return replace(whole, head=replace(whole.head, pooling=request.param, familiarity=known))


@pytest.fixture(scope="module")
def rig(weights):
    runtime = CpuRuntime()
    with mock.patch.multiple("worker.engines.cuda", TOKEN_CAPACITIES=(64, 256), PIECE_TOKENS=32):
        engine = CudaEngine(weights, "fp16", runtime)
    return engine, runtime, PackedEngine(weights, "fp32", 1)


def test_a_buffer_describes_tickets_then_fillers_and_keeps_nothing_old():
    capacity = Capacity(tokens=12, tickets=3, piece_tokens=4)
    buffer = np.full(sum(capacity.sections), 99, np.int32)
    capacity.fill(buffer, TokenBatch.of([[7, 8, 9, 7, 8], [5, 6]]))
    assert [part.tolist() for part in np.split(buffer, np.cumsum(capacity.sections[:-1]))] == [
        [7, 8, 9, 7, 8, 5, 6, 0, 0, 0, 0, 0],
        [0, 1, 2, 3, 4, 0, 1, 0, 1, 2, 3, 0],
        [0, 5, 7, 7],
        [0, 4, 5, 7, 11, 12, 12, 12],
        [0, 0, 5, 7, 11, 0, 0, 0],
        [5, 5, 2, 4, 1, 0, 0],
    ]


def test_a_layer_takes_eight_kernels_and_none_adds_atomically(weights):
    def kernels(layers):
        encoder = replace(weights.encoder, layers=weights.encoder.layers[:1] * layers)
        precision = Precision(CpuRuntime.device, torch.half, torch.half)
        run = PackedEncoder(replace(weights, encoder=encoder), precision)
        capacity = Capacity(64, 4, 32)
        buffer = torch.zeros(sum(capacity.sections), dtype=torch.int32)
        capacity.fill(buffer.numpy(), TokenBatch.of([[2, 3]]))
        layout = OffsetsLayout(buffer, capacity, TINY_WINDOW, CpuRuntime.attention)
        targets = [node.target for node in make_fx(lambda: run(layout))().graph.nodes]
        return Counter(x.__name__.split(".")[0] for x in targets if not getattr(x, "is_view", True))

    each = {"addmm": 2, "addmm_": 2, "native_layer_norm": 2, "varlen": 1, "gelu": 1}
    assert kernels(3) - kernels(2) == each
    assert not any("index_add" in name or "scatter" in name for name in kernels(1))


class SumsByShape(TorchFunctionMode):
    """As a GPU may, it splits each sum of a product into a number of parts that the rows decide."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and args[0].dtype == torch.half:
            return (self.product(args[0], args[1].T) + args[2]).half()
        if function is torch.Tensor.addmm_:
            return args[0].copy_(args[0] + self.product(*args[1:]))
        return function(*args, **kwargs or {})

    def product(self, x, weight):
        parts = 1 if len(x) <= 64 else 3
        pairs = zip(x.float().chunk(parts, -1), weight.float().chunk(parts), strict=True)
        return sum(a @ b for a, b in pairs)


def test_the_check_passes_real_weights_rounding_and_catches_one_leaking_token():
    model = read("builtin", max_ticket_tokens=32)
    exact = PackedEngine(model.weights, "fp32", 1)
    unsure = unsure_texts(exact, model.tokenizer, model.scoring)
    tickets = probe_tickets(model.tokenizer, unsure)
    runtime, leaked = CpuRuntime(), 0
    runtime.record = lambda work: work

    def attention(q, k, v, pieces):
        counts = torch.minimum(pieces.key_counts + leaked, len(k) - pieces.key_starts[:-1])
        return cpu_varlen(q, k, v, *pieces._replace(key_counts=counts, most_keys=len(k)))

    runtime.attention = attention
    with SumsByShape(), mock.patch("worker.engines.cuda.TOKEN_CAPACITIES", (64, 256)):
        engine = CudaEngine(model.weights, "fp16", runtime)
        alone = one_by_one(engine.run, tickets)
        assert not np.array_equal(alone, engine.run(tickets))
        check_engine(engine, tickets, model.scoring, exact.run(tickets))
        leaked = 1
        with pytest.raises(CheckError, match="batch-mates changed"):
            check_engine(engine, tickets, model.scoring, None)


def test_replays_follow_each_new_batch(rig):
    engine, runtime, exact = rig
    batches = [
        random_tickets(2),
        [[2, 3]],
        [[9] * 64],  # fills a graph to its last row
        [[9] * TINY_WINDOW, [8] * TINY_WINDOW, [7] * 64],
        random_tickets(4, longest=10),  # takes every place
        random_tickets(5, longest=10),  # few tokens, but too many tickets for the small graph
        random_tickets(40, seed=1),  # more than the largest graph holds
    ]
    batches = list(map(TokenBatch.of, batches))
    results = [engine.run(batch) for batch in batches]
    for batch, result in zip(batches, results, strict=True):
        np.testing.assert_allclose(result, exact.run(batch), atol=0.01)
    assert runtime.recordings == 4  # two capacities in two slots, all at start


def test_a_batch_takes_one_replay_of_the_smallest_graph_that_holds_it(rig):
    engine, runtime, _ = rig
    runtime.replays.clear()
    for batch in ([[9] * 64], [[9] * 65], [[9]] * 4, [[9]] * 5):
        engine.run(TokenBatch.of(batch))
    assert ["small" if n % 2 else "large" for n in runtime.replays] == ["small", "large"] * 2


def test_two_batches_are_in_flight_at_once_in_their_own_buffers(rig, monkeypatch):
    engine, runtime, exact = rig
    monkeypatch.setattr(runtime, "on_replay", threading.Barrier(2, timeout=30).wait)
    batches = [random_tickets(2, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        for batch, result in zip(batches, pool.map(engine.run, batches), strict=True):
            np.testing.assert_allclose(result, exact.run(batch), atol=0.01)


def test_a_failed_batch_gives_its_slot_back(rig, monkeypatch):
    engine, runtime, _ = rig
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "on_replay", mock.Mock(side_effect=RuntimeError("launch failed")))
        for _ in range(2):
            with pytest.raises(RuntimeError, match="launch failed"):
                engine.run(TokenBatch.of([[2, 3]]))
    assert len(engine.run(random_tickets(1))) == 1
    with pytest.raises(ValueError, match="1 to 96 tokens"):
        engine.run(TokenBatch.of([[9] * 97]))


@pytest.mark.parametrize("attention", [flash_attention, efficient_attention])
def test_the_cuda_path_traces_with_fake_tensors_and_never_reads_a_value_back(weights, attention):
    cuda, capacity = torch.device("cuda", 0), Capacity(256, 16, 96)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        encoder = PackedEncoder(weights, Precision(cuda, torch.half, torch.half))
        buffer = torch.zeros(sum(capacity.sections), dtype=torch.int32, device=cuda)
        logits = encoder(OffsetsLayout(buffer, capacity, TINY_WINDOW, attention))
    assert (logits.shape, logits.dtype, logits.device) == ((16, 5), torch.float32, cuda)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
def test_a_t4_gets_the_kernel_that_it_has_and_only_fp16(weights, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    runtime = CudaRuntime("cuda:0")
    assert runtime.attention is efficient_attention
    for precision, cause in (("fp32", "half precision"), ("bf16", "Ampere")):
        with pytest.raises(EngineUnavailableError, match=cause):
            CudaEngine(weights, precision, runtime)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
def test_graphs_are_recorded_one_at_a_time_with_flags_that_the_program_never_keeps(monkeypatch):
    def flags():
        backend = torch.backends.cuda
        splits = backend.matmul.allow_fp16_reduced_precision_reduction_split_k
        return splits, backend.preferred_blas_library().name, backend.cudnn_sdp_enabled()

    for name in ("Stream", "Event", "CUDAGraph", "graph", "graph_pool_handle", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    before, seen, both = flags(), set(), threading.Barrier(2, timeout=0.3)

    def work():
        seen.add(flags())
        with pytest.raises(threading.BrokenBarrierError):
            both.wait()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: CudaRuntime("cuda:0").queue().record(work), "ab"))
    assert seen == {(False, "Cublaslt", False)}
    assert flags() == before != (False, "Cublaslt", False)


GPU_MODEL = os.environ.get("GPU_TEST_MODEL", "builtin")  # `benchmarks gpu` names its own copy
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("as_on_a_t4", [False, True])
def test_on_a_gpu_graphs_match_fp32_at_every_capacity_and_repeat(weights, as_on_a_t4):
    runtime = CudaRuntime("cuda:0")
    runtime.attention = efficient_attention if as_on_a_t4 else runtime.attention
    with mock.patch("worker.engines.cuda.PIECE_TOKENS", 32):
        engine = CudaEngine(weights, "fp16", runtime)
    exact = PackedEngine(weights, "fp32", 1)
    batches = [random_tickets(n, seed=n) for n in (1, 10, 30, 70, 110, 150, 220, 300, 700, 2)]
    with ThreadPoolExecutor(2) as pool:
        for batch, result in zip(batches, pool.map(engine.run, batches), strict=True):
            np.testing.assert_allclose(result, exact.run(batch), atol=0.01)
            np.testing.assert_array_equal(result, engine.run(batch))


@pytest.mark.gpu
@needs_gpu
def test_on_a_gpu_real_tickets_are_independent_and_a_reload_runs_beside_them():
    classifier = load(GPU_MODEL, device="cuda")
    assert (classifier.identity.engine, classifier.rejected_engines) == ("packed-fp16", [])
    tickets = classifier.encode([f"{a} {b}" for a in PROBE_TEXTS for b in PROBE_TEXTS] * 32)
    alone = np.concatenate([classifier.scores([ticket]) for ticket in tickets])
    with ThreadPoolExecutor(1) as pool:
        reload = pool.submit(load, GPU_MODEL, device="cuda")
        while True:
            assert np.abs(classifier.scores(tickets) - alone).max() <= 0.004
            if reload.done():
                break
    assert reload.result().identity == classifier.identity
