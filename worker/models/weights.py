"""A BERT-like classifier as plain fp32 arrays, whatever family it came from.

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

Engines share these arrays, and must not write to them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Activation: TypeAlias = Literal["none", "relu", "tanh", "gelu", "gelu_tanh"]
Pooling: TypeAlias = Literal["first", "mean"]

_erf = np.vectorize(math.erf, otypes=[float])
_ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


@dataclass(frozen=True)
class Linear:
    weight: Array  # [out, in]
    bias: Array  # [out]


@dataclass(frozen=True)
class Norm:
    weight: Array  # [hidden]
    bias: Array  # [hidden]
    epsilon: float

    def __call__(self, x: Array) -> Array:
        spread = np.sqrt(x.var(axis=1, keepdims=True) + self.epsilon)
        normed: Array = (x - x.mean(axis=1, keepdims=True)) / spread * self.weight + self.bias
        return normed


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
    # of each query and key. Layers with the same angles share one array.
    rotation: Array | None = None
    reach: int | None = None  # a token attends to those up to this many places away; None: to all


@dataclass(frozen=True)
class Encoder:
    word_embeddings: Array  # [vocabulary, hidden]
    # [positions, hidden], from position 0, with token type 0 added. None if the layers rotate.
    position_embeddings: Array | None
    embedding_norm: Norm
    layers: tuple[Layer, ...]
    attention_heads: int
    activation: Activation
    pre_norm: bool = False  # the residual stream goes round the layers' norms

    @property
    def hidden_size(self) -> int:
        return len(self.embedding_norm.weight)

    @property
    def inner_size(self) -> int:
        return len(self.layers[0].up.bias)

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.attention_heads

    @property
    def max_tokens(self) -> int:
        tables = self.position_embeddings, self.layers[0].rotation
        return min(len(table) for table in tables if table is not None)


@dataclass(frozen=True)
class HeadLayer:
    weight: Array  # [out, in]
    bias: Array  # [out]
    activation: Activation = "none"  # applied to this layer's output
    norm: Norm | None = None  # applied after that


@dataclass(frozen=True)
class Familiarity:
    """Where the tickets that a model was fitted on lie, among embeddings of length 1."""

    origin: Array  # [hidden]: their mean
    centres: Array  # [centres, hidden], as directions from the origin
    min_similarity: float

    def __call__(self, pooled: Array) -> Array:
        """Each ticket's cosine to its nearest centre, less the threshold: under 0 if unfamiliar."""
        cosines = _products(normalized(normalized(pooled) - self.origin), self.centres)
        margins: Array = cosines.max(axis=1) - self.min_similarity
        return margins


@dataclass(frozen=True)
class Head:
    """From a ticket's embedding to its logits. With no layers, it gives the embedding."""

    pooling: Pooling
    normalize: bool = False  # scale the embedding to length 1
    layers: tuple[HeadLayer, ...] = ()
    familiarity: Familiarity | None = None  # gives one more column, after the logits

    def __call__(self, pooled: Array) -> Array:
        """[tickets, hidden] to [tickets, classes]."""
        x = normalized(pooled) if self.normalize else pooled
        for layer in self.layers:
            x = _ACTIVATIONS[layer.activation](_products(x, layer.weight) + layer.bias)
            x = layer.norm(x) if layer.norm else x
        return np.column_stack([x, self.familiarity(pooled)]) if self.familiarity else x

    def in_fp64(self) -> "Head":
        """Matrices of another type than its input's would be converted at each call."""
        layers = tuple(replace(x, weight=x.weight.astype(np.float64)) for x in self.layers)
        if known := self.familiarity:
            known = replace(known, centres=known.centres.astype(np.float64))
        return replace(self, layers=layers, familiarity=known)


@dataclass(frozen=True)
class Weights:
    encoder: Encoder
    head: Head

    @property
    def output_size(self) -> int:
        layers = self.head.layers
        width = layers[-1].weight.shape[0] if layers else self.encoder.hidden_size
        return width + bool(self.head.familiarity)


def normalized(embeddings: Array) -> Array:
    """Each scaled to length 1."""
    lengths: Array = np.linalg.norm(embeddings, axis=-1, keepdims=True)
    return embeddings / np.maximum(lengths, 1e-12)


def _products(x: Array, weight: Array) -> Array:
    """`x @ weight.T` a ticket at a time, so that BLAS neither starts threads nor sees the batch."""
    products: Array = np.vecdot(x[:, None], weight)
    return products
