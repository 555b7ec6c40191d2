"""A BERT-like classifier as plain fp32 tensors on the CPU, whatever family it came from.

    x = stream = embedding_norm(word_embeddings[ids] + position_embeddings[:len(ids)])
    for layer in layers:
        stream += layer.attention_out(attention(layer.qkv(x), layer.rotation, layer.reach))
        x = layer.attention_norm(stream)
        stream = stream if pre_norm else x
        stream += layer.down(activation(layer.up(x)) * layer.gate(x))
        x = layer.output_norm(stream)
        stream = stream if pre_norm else x
    logits = head(pool(x))

A norm is named after the step that it follows. So in a pre-norm model a layer's `output_norm` is
the one that its checkpoint keeps in the next layer, or at the end.

The tensors may be mapped from a checkpoint's file, so an engine must not write to them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

Activation: TypeAlias = Literal["none", "relu", "tanh", "gelu", "gelu_tanh"]
Pooling: TypeAlias = Literal["first", "mean"]


def activate(x: Tensor, activation: Activation) -> Tensor:
    match activation:
        case "none":
            return x
        case "relu":
            return torch.relu(x)
        case "tanh":
            return torch.tanh(x)
        case "gelu":
            return functional.gelu(x)
        case "gelu_tanh":
            return functional.gelu(x, approximate="tanh")


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [out, in]
    bias: Tensor  # [out]


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # [hidden]
    bias: Tensor  # [hidden]
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "Norm":
        return Norm(convert(self.weight), convert(self.bias), self.epsilon)


@dataclass(frozen=True)
class Layer:
    qkv: Linear  # [3 * hidden, hidden]: all queries (not yet scaled), then keys, then values
    attention_out: Linear
    attention_norm: Norm
    up: Linear
    down: Linear
    output_norm: Norm
    gate: Linear | None = None
    # [positions, 2, head size / 2]: the cosines and sines that turn values i and i + head size / 2
    # of each query and key. Layers with the same angles share one tensor.
    rotation: Tensor | None = None
    reach: int | None = None  # a token attends to those up to this many places away; None: to all


@dataclass(frozen=True)
class Encoder:
    word_embeddings: Tensor  # [vocabulary, hidden]
    # [positions, hidden], from position 0, with token type 0 added. None if the layers rotate.
    position_embeddings: Tensor | None
    embedding_norm: Norm
    layers: tuple[Layer, ...]
    attention_heads: int
    activation: Activation
    pre_norm: bool = False  # the residual stream goes round the layers' norms

    @property
    def hidden_size(self) -> int:
        return self.word_embeddings.shape[1]

    @property
    def max_tokens(self) -> int:
        tables = self.position_embeddings, self.layers[0].rotation
        return min(len(table) for table in tables if table is not None)


@dataclass(frozen=True)
class HeadLayer:
    weight: Tensor  # [out, in]
    bias: Tensor  # [out]
    activation: Activation = "none"  # applied to this layer's output
    norm: Norm | None = None  # applied after that


@dataclass(frozen=True)
class Familiarity:
    """Where the tickets that a model was fitted on lie, among pooled rows of length 1."""

    origin: Tensor  # [hidden]: their mean
    centres: Tensor  # [centres, hidden], as directions from the origin
    min_similarity: float

    def __call__(self, pooled: Tensor) -> Tensor:
        """Each ticket's cosine to its nearest centre, less the threshold: under 0 if unfamiliar."""
        direction = functional.normalize(functional.normalize(pooled, dim=-1) - self.origin, dim=-1)
        return functional.linear(direction, self.centres).amax(dim=-1) - self.min_similarity


@dataclass(frozen=True)
class Head:
    """From a ticket's rows to its logits. With no layers, it gives the pooled embedding."""

    pooling: Pooling
    normalize: bool = False  # scale the pooled row to length 1
    layers: tuple[HeadLayer, ...] = ()
    familiarity: Familiarity | None = None  # gives one more column, after the logits

    def __call__(self, pooled: Tensor) -> Tensor:
        """[tickets, hidden] to [tickets, classes]."""
        x = functional.normalize(pooled, dim=-1) if self.normalize else pooled
        for layer in self.layers:
            x = activate(functional.linear(x, layer.weight, layer.bias), layer.activation)
            x = layer.norm(x) if layer.norm else x
        return torch.cat([x, self.familiarity(pooled)[:, None]], dim=1) if self.familiarity else x

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "Head":
        """With each tensor on another device, or of another type."""
        layers = (
            HeadLayer(
                convert(x.weight),
                convert(x.bias),
                x.activation,
                x.norm and x.norm.converted(convert),
            )
            for x in self.layers
        )
        if known := self.familiarity:
            known = replace(known, origin=convert(known.origin), centres=convert(known.centres))
        return replace(self, layers=tuple(layers), familiarity=known)


@dataclass(frozen=True)
class Weights:
    encoder: Encoder
    head: Head

    @property
    def output_size(self) -> int:
        layers = self.head.layers
        width = layers[-1].weight.shape[0] if layers else self.encoder.hidden_size
        return width + bool(self.head.familiarity)
