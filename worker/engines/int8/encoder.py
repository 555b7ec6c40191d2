"""An encoder's weights, packed for the native kernels in 8 or in 16 bits."""

import ctypes
import functools
import itertools
import weakref
from collections import deque
from importlib.util import find_spec
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from worker.engines.protocol import EngineUnavailableError
from worker.models.tokens import TokenBatch
from worker.models.weights import Array, Encoder, Layer, Linear, Weights

Floats: TypeAlias = NDArray[np.float32]

# Scratch takes memory only where it is written. What a very long ticket wrote is given back.
_LONGEST_IN_KEPT_SCRATCH = 1024
_MAX_SIZE = 16_384  # of a width or a window: no index then passes 31 bits, and no sum overflows
# An input that the samples left quiet may be loud on a real ticket. So none is taken to have less
# than this share of its layer's mean variance.
_VARIANCE_FLOOR = 0.1
_TINY = 1e-20


def linears_of(layer: Layer) -> tuple[Linear, ...]:
    """In the order that the kernels number them. To them a gate is more rows of `up`."""
    up, gate = layer.up, layer.gate
    if gate:
        up = Linear(np.concatenate([up.weight, gate.weight]), np.concatenate([up.bias, gate.bias]))
    return layer.qkv, layer.attention_out, up, layer.down


def smoothing(weight: Array, moments: Floats) -> tuple[Floats, Floats]:
    """Gains and means: a linear layer's input is rounded to 8 bits as `(x - means) * gains`.

    They share each input's range between it and its weights, so that both round well. The moments
    come from the 16-bit kernels, and only exactly rounded operations follow in a fixed order. So
    every machine derives the same bits, and replicas agree.
    """
    count, total, squares = moments[:, : weight.shape[1]].astype(np.float64)
    means = total / count
    variances = np.maximum(squares / count - means * means, 0)
    variances += _VARIANCE_FLOOR * variances.mean() + _TINY
    energies = np.square(weight).sum(axis=0).astype(np.float64)
    energies += _VARIANCE_FLOOR * energies.mean() + _TINY
    # The rounding error goes with the product of the lengths of the scaled inputs and of the
    # scaled weights, and these gains make that product smallest.
    gains = np.sqrt(np.sqrt(energies / variances))
    return gains.astype(np.float32), means.astype(np.float32)


@functools.cache
def library() -> ctypes.CDLL:
    """native/library.c describes its functions. They run without the GIL."""
    if (compiled := find_spec("worker.engines.int8._native")) is None:
        raise EngineUnavailableError(
            "its kernels were not compiled, which takes an x86-64 or 64-bit Arm CPU and a C "
            "compiler at install"
        )
    native = ctypes.CDLL(compiled.origin)
    native.kernel_name.restype = ctypes.c_char_p
    native.new_encoder.restype = ctypes.c_void_p
    native.scratch_bytes.restype = ctypes.c_size_t
    return native


def kernels() -> list[str]:
    """Those that this CPU runs, slowest first."""
    names = map(library().kernel_name, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


class NativeEncoder:
    """16-bit, or 8-bit if it is given the moments that a 16-bit one has gathered."""

    def __init__(self, weights: Weights, moments: Floats | None = None) -> None:
        encoder, native = weights.encoder, library()
        self._kernels = kernels()
        if not self._kernels:
            raise EngineUnavailableError("it needs a CPU with AVX2, or with Arm's dot products")
        _require_supported(encoder)
        hidden, inner, window = encoder.hidden_size, encoder.inner_size, encoder.max_tokens
        self._hidden, self._window, self._vocabulary = hidden, window, len(encoder.word_embeddings)
        self._moments_shape = (len(encoder.layers), 4, 3, inner)
        self._borrowed: list[Array | None] = []  # the library keeps their addresses
        gated = bool(encoder.layers[0].gate)
        address = native.new_encoder(
            *(hidden, inner, encoder.attention_heads, len(encoder.layers), window),
            *(weights.head.pooling == "first", encoder.pre_norm, gated),
            self._lend(encoder.word_embeddings, self._vocabulary, hidden),
            self._lend(encoder.position_embeddings, window, hidden),
        )
        if not address:
            raise MemoryError
        self._packed = packed = ctypes.c_void_p(address)
        # Not at exit, when a thread may still be running it.
        weakref.finalize(self, native.free_encoder, packed).atexit = False
        norms = [norm for x in encoder.layers for norm in (x.attention_norm, x.output_norm)]
        for index, norm in enumerate([encoder.embedding_norm, *norms]):
            parts = self._lend(norm.weight, hidden), self._lend(norm.bias, hidden)
            native.set_norm(packed, index, *parts, ctypes.c_float(norm.epsilon))
        sizes = (3 * hidden, hidden), (hidden, hidden), (inner << gated, hidden), (hidden, inner)
        for index, layer in enumerate(encoder.layers):
            rotation = self._lend(layer.rotation, window, 2, encoder.head_size // 2)
            reach = window if layer.reach is None else min(max(layer.reach, 0), window)
            native.set_attention(packed, index, rotation, reach)
            for which, linear in enumerate(linears_of(layer)):
                outputs, inputs = sizes[which]
                arrays = [_address(linear.weight, outputs, inputs), _address(linear.bias, outputs)]
                if moments is None:
                    arrays += None, None
                else:
                    scaling = smoothing(linear.weight, moments[index, which])
                    arrays += (_address(x, inputs) for x in scaling)
                if not native.set_linear(packed, index, which, outputs, inputs, *arrays):
                    raise ValueError("a weight is not finite")
        # As many as there have been calls at once, whichever threads made them.
        self._idle_scratch: deque[NDArray[np.uint8]] = deque()

    def pooled(self, batch: TokenBatch, kernel: str, moments: Floats | None = None) -> Floats:
        """[tickets, hidden]"""
        ids, lengths = batch.ids, batch.lengths
        longest = lengths.max(initial=0)
        if lengths.min(initial=1) < 1 or longest > self._window:
            raise ValueError("a ticket is empty or longer than the model's window")
        if ids.min(initial=0) < 0 or ids.max(initial=0) >= self._vocabulary:
            raise ValueError("a token ID is outside the vocabulary")
        pooled = np.empty((len(batch), self._hidden), np.float32)
        try:
            scratch = self._idle_scratch.pop()
        except IndexError:
            scratch = np.zeros(library().scratch_bytes(self._packed), np.uint8)
        library().run_encoder(
            self._packed,
            self._kernels.index(kernel),
            _address(ids, lengths.sum(), dtype=np.int32),
            _address(lengths, len(batch), dtype=np.int32),
            len(batch),
            pooled.ctypes,
            scratch.ctypes,
            _address(moments, *self._moments_shape),
        )
        if longest <= _LONGEST_IN_KEPT_SCRATCH:
            self._idle_scratch.append(scratch)
        return pooled

    def new_moments(self) -> Floats:
        """For `pooled` to add to: [layers, linear layers, sums of (1, x, x * x), inputs]."""
        return np.zeros(self._moments_shape, np.float32)

    def _lend(self, array: Array | None, *shape: int) -> object:
        self._borrowed.append(array)
        return _address(array, *shape)


def _address(array: Array | None, *shape: int, dtype: type = np.float32) -> object:
    """For the library, which would read past an array of any other layout."""
    if array is None:
        return None
    if array.shape != shape or array.dtype != dtype or not array.flags.c_contiguous:
        raise ValueError(f"an array of {array.dtype} {array.shape} has the wrong size or layout")
    return array.ctypes


def _require_supported(encoder: Encoder) -> None:
    if encoder.activation != "gelu":
        raise EngineUnavailableError(f"it has no kernel for the activation {encoder.activation}")
    hidden, inner = encoder.hidden_size, encoder.inner_size
    if hidden % 128 or inner % 128 or inner < hidden or hidden % (32 * encoder.attention_heads):
        raise EngineUnavailableError(
            f"it needs widths in multiples of 128 and heads in multiples of 32, and this model "
            f"has widths of {hidden} and {inner} with {encoder.attention_heads} heads"
        )
    if max(encoder.max_tokens, inner) > _MAX_SIZE:
        raise EngineUnavailableError(f"it needs widths and a window of {_MAX_SIZE} at most")
