"""The packed forward pass: all tickets' tokens in one [tokens, hidden] matrix, with no padding.

Only attention and pooling look across rows, and a `Layout` keeps both inside each ticket. Matrix
products run in the engine's precision. The head stays in fp32, and on a CPU so does the residual
stream. On a GPU, products add straight into a stream of their own type: 8 kernels a layer, not 12.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from worker.models.weights import (
    Activation,
    Array,
    Encoder,
    Head,
    HeadLayer,
    Layer,
    Linear,
    Norm,
    Weights,
)

Function: TypeAlias = Callable[[Tensor], Tensor]

CPU = torch.device("cpu")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
ACTIVATIONS: dict[Activation, Function] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "tanh": torch.tanh,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class Layout(Protocol):
    """Where each ticket's rows lie."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    first_rows: Tensor  # [tickets]

    def attend(self, qkv: Tensor, *, first_only: bool, reach: int | None) -> Tensor:
        """[tokens, 3, heads, head size] to [tokens, hidden], or to [tickets, hidden].

        With a `reach`, a token attends only to those up to that many places before or after it.
        """
        ...

    def mean(self, x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Precision:
    """How an encoder's steps run on a device. A subclass may bring faster products."""

    device: torch.device = CPU
    dtype: torch.dtype = torch.float32  # of the products
    stream_type: torch.dtype = torch.float32  # `dtype` is allowed too, in a post-norm encoder

    def linear(self, linear: Linear | HeadLayer, activation: Activation = "none") -> Function:
        weight, bias = (tensor(x, self.device, self.dtype) for x in (linear.weight, linear.bias))
        return lambda x: ACTIVATIONS[activation](functional.linear(x.to(self.dtype), weight, bias))

    def adding(self, linear: Linear) -> Callable[[Tensor, Tensor], Tensor]:
        """It takes the stream and the product's input, and adds to the stream in place."""
        if self.stream_type != torch.float32:
            weight = tensor(linear.weight, self.device, self.stream_type).T
            return lambda stream, x: stream.addmm_(x, weight)
        product = self.linear(linear)
        return lambda stream, x: stream.add_(product(x))


class _Layer:
    def __init__(self, layer: Layer, activation: Activation, precision: Precision) -> None:
        norm = partial(torch_norm, device=precision.device, dtype=precision.stream_type)
        self.qkv = precision.linear(layer.qkv)
        self.attention_out = precision.adding(layer.attention_out)
        self.attention_norm = norm(layer.attention_norm)
        self.up = precision.linear(layer.up, activation)
        self.down = precision.adding(layer.down)
        self.output_norm = norm(layer.output_norm)
        self.gate = precision.linear(layer.gate) if layer.gate else None
        self.rotation = None if layer.rotation is None else id(layer.rotation)  # names its table
        self.reach = layer.reach


def tensor(array: Array, device: torch.device = CPU, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.from_numpy(array).to(device, dtype)


def torch_norm(
    norm: Norm, device: torch.device = CPU, dtype: torch.dtype = torch.float32
) -> Function:
    weight, bias = tensor(norm.weight, device, dtype), tensor(norm.bias, device, dtype)
    return lambda x: functional.layer_norm(x, weight.shape, weight, bias, norm.epsilon)


def torch_head(head: Head, device: torch.device = CPU) -> Function:
    """What calling the head does, in fp32 on the device."""
    steps: list[Function] = [functional.normalize] if head.normalize else []
    for layer in head.layers:
        steps.append(Precision(device).linear(layer, layer.activation))
        if layer.norm:
            steps.append(torch_norm(layer.norm, device))
    if known := head.familiarity:
        origin, centres = tensor(known.origin, device), tensor(known.centres, device)

    def run(pooled: Tensor) -> Tensor:
        x = pooled
        for step in steps:
            x = step(x)
        if not known:
            return x
        cosines = functional.normalize(functional.normalize(pooled) - origin) @ centres.T
        return torch.column_stack([x, cosines.amax(dim=1) - known.min_similarity])

    return run


def _with_early_biases(encoder: Encoder) -> Encoder:
    """The same post-norm encoder, with no bias in the products that add into the stream.

    The norm before each adds that bias instead, and the product that reads it takes it off again.
    """

    def moved(norm: Norm, reader: Linear, adder: Linear) -> tuple[Norm, Linear, Linear]:
        return (
            replace(norm, bias=norm.bias + adder.bias),
            replace(reader, bias=reader.bias - reader.weight @ adder.bias),
            replace(adder, bias=np.zeros_like(adder.bias)),
        )

    norms, layers = [encoder.embedding_norm, *(x.output_norm for x in encoder.layers)], []
    for number, x in enumerate(encoder.layers):
        norms[number], qkv, out = moved(norms[number], x.qkv, x.attention_out)
        norm, up, down = moved(x.attention_norm, x.up, x.down)
        gate = x.gate and moved(x.attention_norm, x.gate, x.down)[1]
        layers.append(
            replace(x, qkv=qkv, attention_out=out, attention_norm=norm, up=up, gate=gate, down=down)
        )
    layers = [replace(x, output_norm=norm) for x, norm in zip(layers, norms[1:], strict=True)]
    return replace(encoder, embedding_norm=norms[0], layers=tuple(layers))


def _turns(rotation: Array) -> Tensor:
    """A layer's `rotation` as `_rotate` reads it: [positions, 2, 1, 1, head size]."""
    cosines, sines = tensor(rotation).unbind(1)
    turns = torch.stack([cosines.repeat(1, 2), torch.cat([-sines, sines], dim=1)], dim=1)
    return turns[:, :, None, None]


def _rotate(qkv: Tensor, turns: Tensor) -> None:
    """Queries and keys, in place. The sum is made in fp32, and so rounded once."""
    pair, (cosines, sines) = qkv[:, :2], turns.unbind(1)
    torch.addcmul(pair * cosines, pair.roll(pair.shape[-1] // 2, -1), sines, out=pair)


class PackedEncoder:
    def __init__(self, weights: Weights, precision: Precision) -> None:
        encoder, positions = weights.encoder, weights.encoder.position_embeddings
        device, self._stream_type = precision.device, precision.stream_type
        if self._stream_type != torch.float32:
            encoder = _with_early_biases(encoder)
        self._words = tensor(encoder.word_embeddings, device)
        self._positions = None if positions is None else tensor(positions, device)
        self._embedding_norm = torch_norm(encoder.embedding_norm, device)
        self._pre_norm = encoder.pre_norm
        self._qkv_shape = (3, encoder.attention_heads, encoder.head_size)
        rotations = {id(x.rotation): x.rotation for x in encoder.layers if x.rotation is not None}
        self._turns = {key: _turns(table).to(device) for key, table in rotations.items()}
        self._layers = [_Layer(layer, encoder.activation, precision) for layer in encoder.layers]
        self._head = torch_head(weights.head, device)
        self._reads_first = weights.head.pooling == "first"

    def __call__(self, layout: Layout) -> Tensor:
        """Logits, [tickets, classes]."""
        x = self._words.index_select(0, layout.token_ids)  # [tokens, hidden]
        if self._positions is not None:
            x.add_(self._positions.index_select(0, layout.positions))
        x = stream = self._embedding_norm(x).to(self._stream_type)
        turns = {key: table.index_select(0, layout.positions) for key, table in self._turns.items()}
        for layer in self._layers:
            qkv = layer.qkv(x).view(-1, *self._qkv_shape)
            if layer.rotation is not None:
                _rotate(qkv, turns[layer.rotation])
            # A head that reads first tokens leaves the last layer's other rows unread.
            first_only = self._reads_first and layer is self._layers[-1]
            context = layout.attend(qkv, first_only=first_only, reach=layer.reach)
            del qkv  # the products that follow can reuse its memory
            stream = stream.index_select(0, layout.first_rows) if first_only else stream
            x, stream = self._normed(layer.attention_out(stream, context), layer.attention_norm)
            x = layer.up(x).mul_(layer.gate(x)) if layer.gate else layer.up(x)
            x, stream = self._normed(layer.down(stream, x), layer.output_norm)
        return self._head(x.float() if self._reads_first else layout.mean(x.float()))

    def _normed(self, stream: Tensor, norm: Function) -> tuple[Tensor, Tensor]:
        """What the next step reads, and the stream that it adds to."""
        x = norm(stream)
        return x, stream if self._pre_norm else x
