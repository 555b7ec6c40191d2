"""The packed forward pass: all tickets' tokens in one [tokens, hidden] matrix, with no padding.

Only attention and pooling look across rows, and a `Layout` keeps both inside each ticket. Matrix
products run in the engine's precision. The residual stream, the norms and the head stay in fp32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from worker.models.weights import Activation, Linear, Norm, Weights, activate

Function: TypeAlias = Callable[[Tensor], Tensor]
PrepareLinear: TypeAlias = Callable[[Linear, Activation], Function]


class Layout(Protocol):
    """Where each ticket's rows lie."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]

    def attend(self, qkv: Tensor, *, first_only: bool) -> Tensor:
        """[tokens, 3, heads, head size] to [tokens, hidden], or to [tickets, hidden]."""
        ...

    def first(self, x: Tensor) -> Tensor: ...

    def mean(self, x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class _Layer:
    qkv: Function
    attention_out: Function
    attention_norm: Function
    up: Function
    down: Function
    output_norm: Function


def plain_linear(device: torch.device, dtype: torch.dtype) -> PrepareLinear:
    def prepare(linear: Linear, activation: Activation) -> Function:
        weight, bias = linear.weight.to(device, dtype), linear.bias.to(device, dtype)
        return lambda x: activate(functional.linear(x.to(dtype), weight, bias), activation)

    return prepare


def _norm(norm: Norm, device: torch.device) -> Function:
    weight, bias, epsilon = norm.weight.to(device), norm.bias.to(device), norm.epsilon
    return lambda x: functional.layer_norm(x, weight.shape, weight, bias, epsilon)


class PackedEncoder:
    def __init__(self, weights: Weights, device: torch.device, prepare: PrepareLinear) -> None:
        encoder, head = weights.encoder, weights.head
        self._words = encoder.word_embeddings.to(device)
        self._positions = encoder.position_embeddings.to(device)
        self._embedding_norm = _norm(encoder.embedding_norm, device)
        self._qkv_shape = (
            3,
            encoder.attention_heads,
            encoder.hidden_size // encoder.attention_heads,
        )
        self._layers = [
            _Layer(
                qkv=prepare(layer.qkv, "none"),
                attention_out=prepare(layer.attention_out, "none"),
                attention_norm=_norm(layer.attention_norm, device),
                up=prepare(layer.up, encoder.activation),
                down=prepare(layer.down, "none"),
                output_norm=_norm(layer.output_norm, device),
            )
            for layer in encoder.layers
        ]
        self._head = head.converted(lambda tensor: tensor.to(device))

    def __call__(self, layout: Layout) -> Tensor:
        """Logits, [tickets, classes]."""
        x = self._words.index_select(0, layout.token_ids)  # [tokens, hidden]
        x = self._embedding_norm(x.add_(self._positions.index_select(0, layout.positions)))
        reads_first = self._head.pooling == "first"
        for layer in self._layers:
            # A head that reads first tokens leaves the last layer's other rows unread.
            first_only = reads_first and layer is self._layers[-1]
            context = layout.attend(layer.qkv(x).view(-1, *self._qkv_shape), first_only=first_only)
            x = layout.first(x) if first_only else x
            x = layer.attention_norm(x.add_(layer.attention_out(context)))
            x = layer.output_norm(x.add_(layer.down(layer.up(x))))
        return self._head(x if reads_first else layout.mean(x))
