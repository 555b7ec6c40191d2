"""Every call to CUDA that the GPU engine makes. The rest of that engine also runs on a CPU."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from worker.engines.protocol import EngineUnavailableError

# Queries, keys and values as [tokens, heads, head size]; tickets' offsets; the longest ticket.
VarlenAttention: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor, int], Tensor]
_WARM_UP_RUNS = 2


class Queue(Protocol):
    """Work that the device does in order, while the host goes on."""

    def active(self) -> contextlib.AbstractContextManager[None]: ...

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Something that repeats the kernels of `work` on the same buffers, and not its Python."""
        ...

    def wait(self) -> None: ...


class Runtime(Protocol):
    device: torch.device
    attention: VarlenAttention

    def host_buffer(self, size: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    def queue(self) -> Queue: ...


def varlen_attention(kernel: Callable[..., Any]) -> VarlenAttention:
    """torch's flash attention. Only its first seven arguments are the same in every release."""
    if "num_splits" in inspect.signature(kernel).parameters:
        # Left to choose, it splits keys by the batch's shape, which changes a ticket's rounding.
        kernel = partial(kernel, num_splits=1)
    return lambda q, k, v, offsets, longest: kernel(q, k, v, offsets, offsets, longest, longest)


class CudaRuntime:
    def __init__(self, device: torch.device) -> None:
        from torch.nn.attention.varlen import varlen_attn  # slow to import

        if torch.cuda.get_device_capability(device) < (8, 0):
            raise EngineUnavailableError("variable-length attention needs an Ampere GPU or newer")
        # Partial sums in half precision, or split by the batch's shape, would make a row depend on
        # how many rows there are. Only cuBLASLt can be told not to split.
        torch.backends.cuda.preferred_blas_library("cublaslt")
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
        self.device = device
        self.attention = varlen_attention(varlen_attn)

    def host_buffer(self, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(size, dtype=dtype, pin_memory=True)

    def queue(self) -> Queue:
        return _Stream(self.device)


class _Stream:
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
