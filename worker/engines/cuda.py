"""The packed engine for GPUs, and all that it asks of CUDA: attention kernels, streams and graphs.

A graph has fixed shapes, so there is one for each of a few token capacities, and a batch takes the
smallest that holds it. Spare rows become filler tickets, whose results are dropped. A batch costs
one copy to the device, one replay and one copy back. Each of two slots has its own stream, buffers
and graphs, so one thread prepares the next batch while the other's runs.
"""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from worker.core.records import EngineTraits
from worker.engines.encoder import DTYPES, PackedEncoder, Precision
from worker.engines.protocol import TOLERANCES, EngineUnavailableError, sorted_batches
from worker.models.scores import Logits
from worker.models.tokens import TokenBatch
from worker.models.weights import Weights

TOKEN_CAPACITIES = (256, 1024, 2048, 4096, 6144, 8192, 12_288, 16_384)
PIECE_TOKENS = 128  # the queries that one block of the attention kernel takes
_SLOTS = 2
_TOKENS_PER_TICKET = 16  # a graph has room for one ticket in this many tokens
_WARM_UP_RUNS = 2
# torch's choice of kernels is the whole process's, and it captures one graph at a time.
_CHOOSING = threading.RLock()


class Pieces(NamedTuple):
    """Runs of queries, which cover every row, and the keys that each attends to. All int32."""

    query_offsets: Tensor  # [pieces + 1]
    key_starts: Tensor  # [pieces + 1], though the last is not read
    key_counts: Tensor  # [pieces]
    most_queries: int
    most_keys: int


# Queries, keys and values are [tokens, heads, head size].
VarlenAttention: TypeAlias = Callable[[Tensor, Tensor, Tensor, Pieces], Tensor]


def flash_attention(q: Tensor, k: Tensor, v: Tensor, pieces: Pieces) -> Tensor:
    """The kernel by name: `varlen_attn` may choose cuDNN's, which plans each new shape."""
    kernel = torch.ops.aten._flash_attention_forward.default
    options: dict[str, Any] = {"seqused_k": pieces.key_counts}
    if any(argument.name == "num_splits" for argument in kernel._schema.arguments):
        # Left to choose, it splits keys by the batch's shape, which changes a ticket's rounding.
        options["num_splits"] = 1
    places = pieces.query_offsets, pieces.key_starts, pieces.most_queries, pieces.most_keys
    context: Tensor = kernel(
        q, k, v, *places, dropout_p=0.0, is_causal=False, return_debug_mask=False, **options
    )[0]
    return context


def efficient_attention(q: Tensor, k: Tensor, v: Tensor, pieces: Pieces) -> Tensor:
    """For GPUs before Ampere, such as the T4, which have no flash kernel."""
    kernel = torch.ops.aten._efficient_attention_forward.default
    places = pieces.query_offsets, pieces.key_starts, pieces.most_queries, pieces.most_keys
    options = {"dropout_p": 0.0, "custom_mask_type": 0, "seqlen_k": pieces.key_counts}
    context: Tensor = kernel(q[None], k[None], v[None], None, *places, **options)[0]
    return context.squeeze(0)


@contextlib.contextmanager
def steady_kernels(*, split_sums: bool) -> Iterator[None]:
    """Within the block, torch picks kernels whose rounding follows the batch's shape the least.

    The program's own choices come back after it. Only cuBLASLt can be told not to split a sum.
    """
    backend = torch.backends.cuda
    with _CHOOSING, contextlib.ExitStack() as undo:
        for name in (f"allow_{half}_reduced_precision_reduction" for half in ("fp16", "bf16")):
            before = getattr(backend.matmul, name), getattr(backend.matmul, f"{name}_split_k")
            undo.callback(setattr, backend.matmul, name, before)
            setattr(backend.matmul, name, (False, split_sums))
        if not split_sums:
            undo.callback(backend.preferred_blas_library, backend.preferred_blas_library())
            backend.preferred_blas_library("cublaslt")
        undo.callback(backend.enable_cudnn_sdp, backend.cudnn_sdp_enabled())  # type: ignore[no-untyped-call]
        backend.enable_cudnn_sdp(False)  # it plans each new shape, which takes about 0.4 s
        yield


class CudaRuntime:
    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.from_ampere = torch.cuda.get_device_capability(self.device) >= (8, 0)
        self.attention = flash_attention if self.from_ampere else efficient_attention

    def host_buffer(self, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(size, dtype=dtype, pin_memory=True)

    def queue(self) -> "_Stream":
        return _Stream(self.device)


class _Stream:
    """Work that the device does in order, while the host goes on."""

    def __init__(self, device: torch.device) -> None:
        cuda: Any = torch.cuda
        self._device = device
        self._stream = cuda.Stream(device)
        self._stream.wait_stream(cuda.current_stream(device))  # which copied the weights
        # One stream runs one graph at a time, so its graphs can share their scratch memory.
        self._pool = cuda.graph_pool_handle()
        # A blocking event sleeps where a plain wait would spin on a core that the tokenizer needs.
        self._done = cuda.Event(blocking=True)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Something that repeats the kernels of `work` on the same buffers, and not its Python."""
        with steady_kernels(split_sums=False):  # a graph keeps the kernels that it recorded
            for _ in range(_WARM_UP_RUNS):  # libraries set themselves up on a first call
                work()
            self.wait()
            graph = torch.cuda.CUDAGraph()
            # `thread_local`, because on a reload the old model is still serving from other threads.
            with torch.cuda.graph(
                graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
            ):
                work()
        return graph.replay

    def wait(self) -> None:
        self._done.record(self._stream)
        self._done.synchronize()


@dataclass(frozen=True)
class Capacity:
    """The shape of one graph, and of the one int32 buffer that describes a batch to it.

    Attention launches blocks for its longest run of queries on every run. So a ticket's queries
    are cut into pieces of one block, each of which reads all of that ticket's keys.
    """

    tokens: int
    tickets: int
    piece_tokens: int

    @property
    def pieces(self) -> int:
        """Each ticket may end in a short one, and so may the spare rows."""
        return self.tokens // self.piece_tokens + self.tickets + 1

    @property
    def sections(self) -> tuple[int, ...]:
        """Rows' token IDs and positions; tickets' offsets; pieces' offsets and their keys."""
        pieces = self.pieces
        return self.tokens, self.tokens, self.tickets + 1, pieces + 1, pieces + 1, pieces

    def fill(self, buffer: NDArray[np.int32], batch: TokenBatch) -> None:
        """Write all of the buffer, so that nothing is left of the batch before."""
        buffer[:] = 0
        sections = np.split(buffer, np.cumsum(self.sections[:-1]))
        token_ids, positions, offsets, query_offsets, key_starts, key_counts = sections
        used = len(batch.ids)
        token_ids[:used] = batch.ids
        offsets[: len(batch)], offsets[len(batch) :] = batch.offsets[:-1], used
        # Spare rows attend too, as fillers, or they would hold whatever the memory held.
        starts = np.concatenate([batch.offsets[:-1], range(used, self.tokens, self.piece_tokens)])
        lengths = np.diff(starts := starts.astype(np.int32), append=self.tokens)
        positions[:] = np.arange(self.tokens) - np.repeat(starts, lengths)
        firsts = np.flatnonzero(positions % self.piece_tokens == 0)
        query_offsets[: len(firsts)], query_offsets[len(firsts) :] = firsts, self.tokens
        key_starts[: len(firsts)] = firsts - positions[firsts]
        key_counts[: len(firsts)] = np.repeat(lengths, -(-lengths // self.piece_tokens))


class OffsetsLayout:
    """A layout whose shapes depend on the capacity alone, and which never reads a value back."""

    def __init__(
        self, buffer: Tensor, capacity: Capacity, longest: int, attention: VarlenAttention
    ) -> None:
        sections = torch.split(buffer, list(capacity.sections))
        self.token_ids, self.positions, self._offsets, queries, key_starts, key_counts = sections
        self._pieces = Pieces(queries, key_starts, key_counts, capacity.piece_tokens, longest)
        self.first_rows = self._offsets[:-1].clamp(max=capacity.tokens - 1)
        self._attention = attention

    def attend(self, qkv: Tensor, *, first_only: bool, reach: int | None) -> Tensor:
        q, k, v = qkv.unbind(1)
        context = self._attention(q, k, v, self._pieces).flatten(1)
        return context.index_select(0, self.first_rows) if first_only else context

    def mean(self, x: Tensor) -> Tensor:
        # It adds a ticket's rows in order. Atomic additions would round differently each time.
        sums = torch.segment_reduce(x, "sum", offsets=self._offsets, unsafe=True)
        return sums / self._offsets.diff().clamp(min=1)[:, None]


class _Slot:
    def __init__(
        self,
        encoder: PackedEncoder,
        weights: Weights,
        capacities: Sequence[Capacity],
        runtime: CudaRuntime,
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
    def __init__(self, weights: Weights, precision: str, runtime: CudaRuntime) -> None:
        dtype, head_size = DTYPES[precision], weights.encoder.head_size
        if dtype == torch.float32 or head_size % 8 or head_size > 256:
            raise EngineUnavailableError(
                "variable-length attention needs half precision, and attention heads whose size "
                "is a multiple of 8, up to 256"
            )
        if dtype == torch.bfloat16 and not runtime.from_ampere:
            raise EngineUnavailableError("bf16 needs an Ampere GPU or newer")
        if weights.encoder.pre_norm or any(x.reach is not None for x in weights.encoder.layers):
            raise EngineUnavailableError("on a GPU it has neither pre-norm nor local attention")
        self._longest = weights.encoder.max_tokens
        sizes = sorted({*TOKEN_CAPACITIES, max(*TOKEN_CAPACITIES, self._longest)})
        piece = min(PIECE_TOKENS, self._longest)
        self._capacities = [Capacity(size, size // _TOKENS_PER_TICKET, piece) for size in sizes]
        largest = self._capacities[-1]
        self.name = f"packed-{precision}"
        self.tolerance = TOLERANCES[precision]
        self.traits = EngineTraits(
            str(runtime.device),
            pads=False,
            concurrency=_SLOTS,
            max_batch_size=min(512, largest.tickets),
            max_batch_tokens=largest.tokens,
            max_wait_ms=10,
        )
        # A graph holds addresses, not references, so the weights must be kept alive here.
        self._encoder = PackedEncoder(weights, Precision(runtime.device, dtype, dtype))
        self._free: queue.SimpleQueue[_Slot] = queue.SimpleQueue()
        for _ in range(_SLOTS):
            self._free.put(_Slot(self._encoder, weights, self._capacities, runtime))

    def run(self, batch: TokenBatch) -> Logits:
        lengths = batch.lengths
        # On a GPU an index out of range breaks the whole process, not just this batch.
        if not 0 < lengths.min() <= lengths.max() <= self._longest:
            raise ValueError(f"a ticket must have 1 to {self._longest} tokens")
        for capacity in self._capacities:
            if len(batch.ids) <= capacity.tokens and len(batch) <= capacity.tickets:
                slot = self._free.get()
                try:
                    return slot.run(batch, capacity)
                finally:
                    self._free.put(slot)
        largest = self._capacities[-1]
        parts = sorted_batches(lengths.tolist(), largest.tickets, largest.tokens, pads=False)
        logits = np.concatenate([self.run(batch.take(part)) for part in parts])
        return logits[np.argsort(np.concatenate(parts))]
