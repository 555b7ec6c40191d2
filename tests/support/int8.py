"""Small encoders for the int8 engine's tests, with the same bits on every machine."""

import dataclasses

import numpy as np
import pytest

from worker.engines.int8.encoder import NativeEncoder, kernels
from worker.engines.int8.engine import usable_kernels
from worker.engines.packed import PackedEngine
from worker.engines.protocol import EngineUnavailableError
from worker.models.tokens import TokenBatch
from worker.models.weights import Encoder, Head, HeadLayer, Layer, Linear, Norm, Weights

try:
    KERNELS = kernels()
except EngineUnavailableError:
    KERNELS = []
needs_kernels = pytest.mark.skipif(not KERNELS, reason="needs AVX2, or Arm's dot products")

VOCABULARY, WINDOW = 300, 200
# Around each tile's height and width, a block of rows and the window.
LENGTHS = (1, 2, 5, 6, 7, 15, 16, 17, 31, 32, 33, 191, 193, 200, 200, 3, 200)


def made_up_weights(hidden=128, heads=4, depth=2, pooling="first", classes=10):
    random = np.random.RandomState(0)  # the one generator whose stream numpy keeps fixed

    def values(*shape, size=1.0):
        return (random.randint(-1000, 1001, shape) * (size / 577)).astype("f4")

    def linear(outputs, inputs):
        return Linear(values(outputs, inputs, size=1 / np.sqrt(inputs)), values(outputs, size=0.1))

    def norm():
        weight = 1 + values(hidden, size=0.1)
        weight[7] = 4  # real encoders have a few loud features
        return Norm(weight, values(hidden, size=0.1), 1e-12)

    def layer():
        inner = 2 * hidden
        return Layer(
            qkv=linear(3 * hidden, hidden),
            attention_out=linear(hidden, hidden),
            attention_norm=norm(),
            up=linear(inner, hidden),
            down=linear(hidden, inner),
            output_norm=norm(),
        )

    layers = tuple(layer() for _ in range(depth))
    tables = values(VOCABULARY, hidden), values(WINDOW, hidden, size=0.3)
    head = linear(classes, hidden)
    return Weights(
        Encoder(*tables, norm(), layers, heads, "gelu"),
        Head(pooling, layers=(HeadLayer(head.weight, head.bias),)),
    )


def made_up_tickets(lengths, seed=1):
    random = np.random.RandomState(seed)
    return TokenBatch.of([random.randint(1, VOCABULARY, length) for length in lengths])


def both_encoders(weights):
    wide = NativeEncoder(weights)
    moments = wide.new_moments()
    wide.pooled(made_up_tickets([40] * 8, seed=9), usable_kernels()[0], moments)
    return wide, NativeEncoder(weights, moments)


def logits_in_fp32(weights, tickets):
    return PackedEngine(weights, "fp32", 1).run(tickets)


def pooled_in_fp32(weights, tickets):
    return logits_in_fp32(dataclasses.replace(weights, head=Head(weights.head.pooling)), tickets)
