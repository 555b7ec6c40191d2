"""The GPU engine. Only the tests marked `gpu` need one."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from tests.support.models import SST2, TINY_WINDOW, load, random_tickets, read
from worker.engines.check import PROBE_TEXTS
from worker.engines.cuda import Capacity, CudaEngine, OffsetsLayout
from worker.engines.cuda_runtime import CudaRuntime, varlen_attention
from worker.engines.encoder import PackedEncoder, plain_linear
from worker.engines.packed import PackedEngine
from worker.engines.protocol import EngineUnavailableError
from worker.models.tokens import TokenBatch
from worker.models.weights import Familiarity


@torch.library.custom_op("ticket_worker_tests::varlen", mutates_args=())
def cpu_varlen(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, offsets: torch.Tensor, longest: int
) -> torch.Tensor:
    """What the flash kernel does, and what it requires."""
    assert offsets.dtype == torch.int32 and q.dtype in (torch.float16, torch.bfloat16)
    assert (offsets[0], offsets[-1]) == (0, len(q)) and q.stride(-1) == 1
    assert 0 <= offsets.diff().min() <= offsets.diff().max() <= longest
    out = torch.empty(q.shape, dtype=q.dtype)
    for start, end in set(itertools.pairwise(offsets.tolist())):
        parts = (x[start:end].transpose(0, 1).float() for x in (q, k, v))
        out[start:end] = torch.nn.functional.scaled_dot_product_attention(*parts).transpose(0, 1)
    return out


class CpuRuntime:
    """Like a CUDA graph, a recording keeps operators and buffers, and runs no Python again."""

    device = torch.device("cpu")
    attention = staticmethod(cpu_varlen)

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
    known = Familiarity(torch.zeros(64), torch.eye(64)[:3], 0.1)
    return replace(whole, head=replace(whole.head, pooling=request.param, familiarity=known))


@pytest.fixture(scope="module")
def rig(weights):
    runtime = CpuRuntime()
    engine = CudaEngine(weights, torch.float16, runtime, token_capacities=(64, 256))
    return engine, runtime, PackedEngine(weights, torch.float32, 1)


def test_a_buffer_describes_tickets_then_fillers_and_keeps_nothing_old():
    capacity = Capacity(tokens=10, tickets=3, filler_tokens=4)
    buffer = np.full(sum(capacity.sections), 99, np.int32)
    capacity.fill(buffer, TokenBatch.of([[7, 8, 9], [5, 6]]))
    assert [part.tolist() for part in np.split(buffer, [10, 20, 30])] == [
        [7, 8, 9, 5, 6, 0, 0, 0, 0, 0],
        [0, 1, 2, 0, 1, 0, 1, 2, 3, 0],
        [0, 0, 0, 1, 1, 2, 2, 2, 2, 3],
        [0, 3, 5, 9, 10, 10, 10],
    ]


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
    results = [engine.run(batch) for batch in batches]
    for batch, result in zip(batches, results, strict=True):
        np.testing.assert_allclose(result, exact.run(batch), atol=0.01)
    assert runtime.recordings == 4  # two capacities in two slots, all at start


def test_a_batch_takes_one_replay_of_the_smallest_graph_that_holds_it(rig):
    engine, runtime, _ = rig
    runtime.replays.clear()
    for batch in ([[9] * 64], [[9] * 65], [[9]] * 4, [[9]] * 5):
        engine.run(batch)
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
                engine.run([[2, 3]])
    assert engine._free.qsize() == 2
    with pytest.raises(ValueError, match="1 to 96 tokens"):
        engine.run([[9] * 97])


def test_the_cuda_path_traces_with_fake_tensors_and_never_reads_a_value_back(weights):
    cuda, capacity = torch.device("cuda", 0), Capacity(256, 16, 96)
    flash = sdpa_kernel(SDPBackend.FLASH_ATTENTION)  # weighing up cuDNN would ask the driver
    with FakeTensorMode(allow_non_fake_inputs=True), flash, torch.no_grad():
        encoder = PackedEncoder(weights, cuda, plain_linear(cuda, torch.float16))
        buffer = torch.zeros(sum(capacity.sections), dtype=torch.int32, device=cuda)
        layout = OffsetsLayout(buffer, capacity, TINY_WINDOW, varlen_attention(varlen_attn))
        logits = encoder(layout)
    assert (logits.shape, logits.dtype, logits.device) == ((16, 5), torch.float32, cuda)


def test_attention_is_called_as_each_release_of_torch_expects():
    def without_splits(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale=None):
        return cu_seq_q, cu_seq_k, max_q, max_k

    def with_splits(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, num_splits=None):
        return num_splits

    assert varlen_attention(without_splits)("q", "k", "v", "at", 9) == ("at", "at", 9, 9)
    assert varlen_attention(with_splits)("q", "k", "v", "at", 9) == 1


def test_older_gpus_and_fp32_are_left_to_the_padded_engine(weights, monkeypatch):
    with pytest.raises(EngineUnavailableError, match="half precision"):
        CudaEngine(weights, torch.float32, CpuRuntime())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(EngineUnavailableError, match="Ampere"):
        CudaRuntime(torch.device("cuda", 0))


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
def test_products_are_not_split_by_the_batchs_shape(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    CudaRuntime(torch.device("cuda", 0))
    assert not torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction_split_k
    assert torch.backends.cuda.preferred_blas_library().name == "Cublaslt"


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.gpu
@needs_gpu
def test_on_a_gpu_graphs_match_fp32_at_every_capacity(weights):
    engine = CudaEngine(weights, torch.float16, CudaRuntime(torch.device("cuda", 0)))
    exact = PackedEngine(weights, torch.float32, 1)
    batches = [random_tickets(n, seed=n) for n in (1, 10, 30, 70, 110, 150, 220, 300, 700, 2)]
    with ThreadPoolExecutor(2) as pool:
        for batch, result in zip(batches, pool.map(engine.run, batches), strict=True):
            np.testing.assert_allclose(result, exact.run(batch), atol=0.01)


@pytest.mark.gpu
@needs_gpu
def test_on_a_gpu_real_tickets_are_independent_and_a_reload_runs_beside_them():
    classifier = load(SST2, device="cuda")
    assert (classifier.identity.engine, classifier.rejected_engines) == ("packed-fp16", [])
    tickets = classifier.encode([f"{a} {b}" for a in PROBE_TEXTS for b in PROBE_TEXTS] * 32)
    alone = np.concatenate([classifier.scores([ticket]) for ticket in tickets])
    with ThreadPoolExecutor(1) as pool:
        reload = pool.submit(load, SST2, device="cuda")
        while True:
            assert np.abs(classifier.scores(tickets) - alone).max() <= 0.001
            if reload.done():
                break
    assert reload.result().identity == classifier.identity
