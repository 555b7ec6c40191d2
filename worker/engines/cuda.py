"""The packed engine for GPUs: half precision, variable-length attention and CUDA graphs.

A graph has fixed shapes, so there is one for each of a few token capacities, and a batch takes the
smallest that holds it. Spare rows become filler tickets, whose results are dropped. A batch costs
one copy to the device, one replay and one copy back. Each of two slots has its own stream, buffers
and graphs, so one thread prepares the next batch while the other's runs.
"""

import math
import queue
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from worker.delivery.model import EngineTraits
from worker.engines.bulk import sorted_batches
from worker.engines.cuda_runtime import Runtime, VarlenAttention
from worker.engines.encoder import PackedEncoder, plain_linear
from worker.engines.packed import PRECISION_NAMES, TOLERANCES
from worker.engines.protocol import Batch, EngineUnavailableError, Logits
from worker.models.tokens import TokenBatch
from worker.models.weights import Weights

TOKEN_CAPACITIES = (256, 1024, 2048, 4096, 6144, 8192, 12_288, 16_384)
_SLOTS = 2
_TOKENS_PER_TICKET = 16  # a graph has room for one ticket in this many tokens
_FILLER_TOKENS = 128


@dataclass(frozen=True)
class Capacity:
    """The shape of one graph, and of the one int32 buffer that describes a batch to it."""

    tokens: int
    tickets: int
    filler_tokens: int

    @property
    def places(self) -> int:
        """For tickets and fillers."""
        return self.tickets + math.ceil(self.tokens / self.filler_tokens)

    @property
    def sections(self) -> tuple[int, ...]:
        """Each row's token ID, position and place; then the places' offsets."""
        return self.tokens, self.tokens, self.tokens, self.places + 1

    def fill(self, buffer: NDArray[np.int32], batch: TokenBatch) -> None:
        """Write all of the buffer, so that nothing is left of the batch before."""
        token_ids, positions, owners, offsets = np.split(buffer, np.cumsum(self.sections[:-1]))
        used = len(batch.ids)
        # Kernels expect the offsets to cover every row. Places left after that have no length.
        filler_ends = used + self.filler_tokens * np.arange(1, self.places - len(batch) + 1)
        offsets[:] = np.concatenate([batch.offsets, filler_ends.clip(max=self.tokens)])
        owners[:] = np.repeat(np.arange(self.places), np.diff(offsets))
        positions[:] = np.arange(self.tokens) - offsets[owners]
        token_ids[:used] = batch.ids
        token_ids[used:] = 0


class OffsetsLayout:
    """A layout whose shapes depend on the capacity alone, and which never reads a value back."""

    def __init__(
        self, buffer: Tensor, capacity: Capacity, longest: int, attention: VarlenAttention
    ) -> None:
        sections = torch.split(buffer, list(capacity.sections))
        self.token_ids, self.positions, self._owners, self._offsets = sections
        self._capacity, self._attention = capacity, attention
        self._longest = min(longest, capacity.tokens)

    def attend(self, qkv: Tensor, *, first_only: bool, reach: int | None) -> Tensor:
        q, k, v = qkv.unbind(1)
        context = self._attention(q, k, v, self._offsets, self._longest).flatten(1)
        return self.first(context) if first_only else context

    def first(self, x: Tensor) -> Tensor:
        starts = self._offsets[: self._capacity.tickets]
        return x.index_select(0, starts.clamp(max=self._capacity.tokens - 1))

    def mean(self, x: Tensor) -> Tensor:
        sums = x.new_zeros(self._capacity.places, x.shape[1]).index_add_(0, self._owners, x)
        return (sums / self._offsets.diff().clamp(min=1)[:, None])[: self._capacity.tickets]


class _Slot:
    def __init__(
        self,
        encoder: PackedEncoder,
        weights: Weights,
        capacities: Sequence[Capacity],
        runtime: Runtime,
    ) -> None:
        largest = capacities[-1]
        self._queue = runtime.queue()
        self._host_in = runtime.host_buffer((sum(largest.sections),), torch.int32)
        self._host_out = runtime.host_buffer((largest.tickets, weights.output_size), torch.float32)
        longest = weights.encoder.max_tokens
        with self._queue.active(), torch.no_grad():
            device_in = torch.zeros_like(self._host_in, device=runtime.device, pin_memory=False)
            device_out = torch.zeros_like(self._host_out, device=runtime.device, pin_memory=False)
            self._device_in, self._device_out = device_in, device_out
            self._replays = {}
            for capacity in reversed(capacities):  # the largest first, so the rest reuse its memory

                def forward(capacity: Capacity = capacity) -> None:
                    buffer = device_in[: sum(capacity.sections)]
                    layout = OffsetsLayout(buffer, capacity, longest, runtime.attention)
                    device_out[: capacity.tickets].copy_(encoder(layout))

                self._upload(TokenBatch.of([[0]]), capacity)
                self._replays[capacity] = self._queue.record(forward)
                self._queue.wait()

    def run(self, batch: TokenBatch, capacity: Capacity) -> Logits:
        tickets = len(batch)
        with self._queue.active():
            try:
                self._upload(batch, capacity)
                self._replays[capacity]()
                self._host_out[:tickets].copy_(self._device_out[:tickets], non_blocking=True)
            finally:
                self._queue.wait()  # the next batch may not write a buffer that is in use
        return self._host_out[:tickets].numpy().copy()

    def _upload(self, batch: TokenBatch, capacity: Capacity) -> None:
        staged = self._host_in[: sum(capacity.sections)]
        capacity.fill(staged.numpy(), batch)
        self._device_in[: len(staged)].copy_(staged, non_blocking=True)


class CudaEngine:
    def __init__(
        self,
        weights: Weights,
        dtype: torch.dtype,
        runtime: Runtime,
        token_capacities: Sequence[int] = TOKEN_CAPACITIES,
    ) -> None:
        head_size = weights.encoder.hidden_size // weights.encoder.attention_heads
        if dtype == torch.float32 or head_size % 8 or head_size > 256:
            raise EngineUnavailableError(
                "variable-length attention needs half precision, and attention heads whose size "
                "is a multiple of 8, up to 256"
            )
        if any(layer.reach is not None for layer in weights.encoder.layers):
            raise EngineUnavailableError("it has no local attention")
        self._longest = weights.encoder.max_tokens
        sizes = sorted({*token_capacities, max(*token_capacities, self._longest)})
        filler = min(_FILLER_TOKENS, self._longest)
        self._capacities = [Capacity(size, size // _TOKENS_PER_TICKET, filler) for size in sizes]
        largest = self._capacities[-1]
        self.name = f"packed-{PRECISION_NAMES[dtype]}"
        self.tolerance = TOLERANCES[dtype]
        self.traits = EngineTraits(
            str(runtime.device),
            pads=False,
            concurrency=_SLOTS,
            max_batch_size=min(512, largest.tickets),
            max_batch_tokens=largest.tokens,
            max_wait_ms=10,
        )
        # A graph holds addresses, not references, so the weights must be kept alive here.
        self._encoder = PackedEncoder(weights, runtime.device, plain_linear(runtime.device, dtype))
        self._free: queue.SimpleQueue[_Slot] = queue.SimpleQueue()
        for _ in range(_SLOTS):
            self._free.put(_Slot(self._encoder, weights, self._capacities, runtime))

    def run(self, batch: Batch) -> Logits:
        batch = TokenBatch.of(batch)
        lengths = batch.lengths
        # On a GPU an index out of range breaks the whole process, not just this batch.
        if not 0 < lengths.min() <= lengths.max() <= self._longest:
            raise ValueError(f"a ticket must have 1 to {self._longest} tokens")
        tokens = len(batch.ids)
        capacity = next(
            (c for c in self._capacities if tokens <= c.tokens and len(batch) <= c.tickets), None
        )
        if capacity is None:
            return self._run_in_parts(batch)
        slot = self._free.get()
        try:
            return slot.run(batch, capacity)
        finally:
            self._free.put(slot)

    def _run_in_parts(self, batch: TokenBatch) -> Logits:
        largest, lengths = self._capacities[-1], batch.lengths.tolist()
        parts = list(sorted_batches(lengths, largest.tickets, largest.tokens, pads=False))
        logits = np.concatenate([self.run(batch.take(part)) for part in parts])
        return logits[np.argsort(np.concatenate(parts))]
