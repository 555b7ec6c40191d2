"""The packed float engine for CPUs, in fp32 or bf16."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from worker.engines.encoder import CPU, DTYPES, Function, PackedEncoder, Precision, tensor
from worker.engines.hardware import keep_freed_memory, use_torch_threads
from worker.engines.protocol import PACKED_ON_CPU, TOLERANCES, EngineUnavailableError
from worker.models.scores import Logits
from worker.models.tokens import TokenBatch
from worker.models.weights import Activation, HeadLayer, Linear, Weights

_MAX_STREAMS = 8  # past this, streams of torch calls mostly wait for the GIL
# oneDNN compiles and keeps a kernel for each number of rows, and for a few rows picks ones that
# add in another order. Whole blocks of rows bound that memory and keep a ticket's sums the same.
_ROW_BLOCK = 16
_QUERY_BLOCK = 64  # queries of a local layer that attend in one call
_MOST_PLAIN_KEYS = 512  # plain products hold a score for every pair of tokens
_GELUS = {"gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh")}  # as oneDNN names them


class _Prepacked(Precision):
    def linear(self, linear: Linear | HeadLayer, activation: Activation = "none") -> Function:
        dtype, (fused, algorithm) = self.dtype, _GELUS.get(activation, (activation, ""))
        weight = torch.ops.mkldnn._reorder_linear_weight(tensor(linear.weight, CPU, dtype), 512)
        bias = tensor(linear.bias, CPU, dtype)
        product = torch.ops.mkldnn._linear_pointwise.default
        return lambda x: product(x.to(dtype), weight, bias, fused, [], algorithm)


class PackedEngine:
    def __init__(self, weights: Weights, precision: str, threads: int) -> None:
        if precision == "fp16":
            raise EngineUnavailableError("fp16 needs a CUDA device")
        # Separate streams beat one wide one, since none waits for another.
        self._threads_each = math.ceil(threads / _MAX_STREAMS)
        self.name = f"packed-{precision}"
        self.tolerance = TOLERANCES[precision]
        self.traits = replace(PACKED_ON_CPU, concurrency=threads // self._threads_each)
        kind = _Prepacked if _has_onednn(DTYPES[precision]) else Precision
        self._encoder = PackedEncoder(weights, kind(CPU, DTYPES[precision]))
        keep_freed_memory()

    def run(self, batch: TokenBatch) -> Logits:
        use_torch_threads(self._threads_each)
        order = np.argsort(batch.lengths, kind="stable")
        with torch.inference_mode():
            logits = self._encoder(RunsLayout(batch.take(order)))
        return logits.numpy()[np.argsort(order)]


def has_fast_bf16() -> bool:
    """Whether the CPU multiplies bf16 itself. Emulated, it is slower than fp32."""
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return native and _has_onednn(torch.bfloat16)


def _has_onednn(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return False
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _whole_blocks(rows: int) -> int:
    return -(-rows // _ROW_BLOCK) * _ROW_BLOCK


class RunsLayout:
    """Tickets in order of length. A run of one length attends in one call, and needs no mask."""

    def __init__(self, batch: TokenBatch) -> None:
        lengths, starts = batch.lengths.tolist(), batch.offsets[:-1]
        self._tokens = len(batch.ids)
        self._runs = [(length, len(list(run))) for length, run in itertools.groupby(lengths)]
        token_ids, positions = np.zeros((2, _whole_blocks(self._tokens)), np.int64)
        token_ids[: self._tokens] = batch.ids
        positions[: self._tokens] = np.arange(self._tokens) - np.repeat(starts, lengths)
        self.token_ids, self.positions = torch.from_numpy(token_ids), torch.from_numpy(positions)
        self.first_rows = torch.from_numpy(np.resize(starts, _whole_blocks(len(batch))))

    def attend(self, qkv: Tensor, *, first_only: bool, reach: int | None) -> Tensor:
        rows = len(self.first_rows) if first_only else len(qkv)
        context = qkv.new_empty(rows, *qkv.shape[2:])
        done = 0
        for run in self._split(qkv):
            q, k, v = run.permute(2, 0, 3, 1, 4)  # each [tickets, heads, length, head size]
            result = _within(reach, q[:, :, :1] if first_only else q, k, v).transpose(1, 2)
            count = result.shape[0] * result.shape[1]
            context[done : done + count].view(result.shape).copy_(result)
            done += count
        context[done:] = 0
        return context.flatten(1)

    def mean(self, x: Tensor) -> Tensor:
        return torch.cat([run.mean(dim=1) for run in self._split(x)])

    def _split(self, x: Tensor) -> Iterator[Tensor]:
        """A [tickets, length, ...] view for each run."""
        start = 0
        for length, tickets in self._runs:
            yield x[start : start + length * tickets].view(tickets, length, *x.shape[1:])
            start += length * tickets


def _within(reach: int | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention to the keys within reach. Each block of queries reads only those near it."""
    queries, keys = q.shape[2], k.shape[2]
    if reach is None or keys <= reach + 1:
        return _attention(q, k, v)
    blocks = []
    for first in range(0, queries, _QUERY_BLOCK):
        last = min(first + _QUERY_BLOCK, queries)
        start, end, origin = max(first - reach, 0), min(last + reach, keys), first - reach
        mask = _band(reach, q.dtype)[: last - first, start - origin : end - origin]
        blocks.append(_attention(q[:, :, first:last], k[:, :, start:end], v[:, :, start:end], mask))
    return torch.cat(blocks, dim=2)


@functools.cache
def _band(reach: int, dtype: torch.dtype) -> Tensor:
    """To add to a block's scores, for keys that begin `reach` places before its first query."""
    far = torch.full((_QUERY_BLOCK, _QUERY_BLOCK + 2 * reach), -torch.inf, dtype=dtype)
    return far.tril(-1) + far.triu(2 * reach + 1)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    if q.dtype == torch.float32:
        return functional.scaled_dot_product_attention(q, k, v, mask)
    if mask is not None or k.shape[2] > _MOST_PLAIN_KEYS:
        each = zip(q[:, None], k[:, None], v[:, None], strict=True)
        return torch.cat([functional.scaled_dot_product_attention(*x, mask) for x in each])
    # In bf16 plain products beat the fused kernel. They go a ticket at a time, because torch
    # picks the kernel, and so the rounding, by the size of the whole product.
    scaled = q * q.shape[-1] ** -0.5
    tickets = zip(scaled, k, v, strict=True)
    return torch.stack([torch.bmm(torch.bmm(a, b.mT).softmax(-1), c) for a, b, c in tickets])
