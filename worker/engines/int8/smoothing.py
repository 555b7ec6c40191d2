"""Share each input's range between it and its weights, so that both round well to 8 bits.

The inputs' moments come from the 16-bit kernels, and only exactly rounded operations follow in a
fixed order. So every machine derives the same bits, and replicas agree.
"""

import numpy as np

from worker.engines.int8.encoder import Floats, Smoothing, floats, linears_of
from worker.models.weights import Encoder, Linear

# An input that the samples left quiet may be loud on a real ticket. So none is taken to have less
# than this share of its layer's mean variance.
_VARIANCE_FLOOR = 0.1
_TINY = 1e-20


def smoothing_for(encoder: Encoder, moments: Floats) -> list[list[Smoothing]]:
    return [
        list(map(_smoothing, linears_of(layer), sums))
        for layer, sums in zip(encoder.layers, moments, strict=True)
    ]


def _smoothing(linear: Linear, moments: Floats) -> Smoothing:
    weight = floats(linear.weight)
    count, total, squares = moments[:, : weight.shape[1]].astype(np.float64)
    means = total / count
    variances = np.maximum(squares / count - means * means, 0)
    variances += _VARIANCE_FLOOR * variances.mean() + _TINY
    energies = np.square(weight).sum(axis=0).astype(np.float64)
    energies += _VARIANCE_FLOOR * energies.mean() + _TINY
    # The rounding error goes with the product of the lengths of the scaled inputs and of the
    # scaled weights, and these gains make that product smallest.
    gains = np.sqrt(np.sqrt(energies / variances))
    return Smoothing(gains.astype(np.float32), means.astype(np.float32))
