"""The compiled kernels. Arrays are contiguous, and a wrong size or index is a ValueError."""

from typing import TypeAlias, final

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Norm: TypeAlias = tuple[_Floats, _Floats, float]  # weight, bias, epsilon
# Weight and bias make a 16-bit layer. With its inputs' gains and means too, it is an 8-bit one.
_Linear: TypeAlias = tuple[_Floats, ...]
# qkv, attention out, up, down, attention norm, output norm, which rotation (or -1), reach
_Layer: TypeAlias = tuple[_Linear | _Norm | int, ...]

@final
class _Encoder: ...

def kernels() -> tuple[str, ...]:
    """Those that this CPU runs, slowest first."""

def build(
    shape: tuple[int, int, int, int, int],  # hidden, inner, heads, vocabulary, window
    block: tuple[bool, bool, bool],  # pools first, pre-norm, gated (`up` ends with the gate)
    words: _Floats,
    positions: _Floats | None,
    rotations: _Floats,  # [tables, window, 2, head size / 2], perhaps of no tables
    embedding_norm: _Norm,
    layers: tuple[_Layer, ...],
    /,
) -> _Encoder:
    """Quantise and pack the layers. Only the tables are kept by reference."""

def scratch_bytes(encoder: _Encoder, /) -> int: ...
def encode(
    encoder: _Encoder,
    kernel: str,
    token_ids: NDArray[np.int32],
    lengths: NDArray[np.int32],
    pooled: _Floats,
    scratch: NDArray[np.uint8],
    moments: _Floats | None,
    /,
) -> None:
    """Fill `pooled`, without the GIL. Calls may overlap if each has its own `scratch`."""
