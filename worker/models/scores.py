"""Logits to scores, each row on its own."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Scores: TypeAlias = NDArray[np.float64]  # [tickets, classes], from 0 to 1


@dataclass(frozen=True)
class Scoring:
    temperature: float = 1.0
    multi_label: bool = False

    def __call__(self, logits: NDArray[np.float32]) -> Scores:
        scaled = logits.astype(np.float64) / self.temperature
        if self.multi_label:
            return np.exp(-np.logaddexp(0, -scaled))
        powers = np.exp(scaled - scaled.max(axis=1, keepdims=True))
        scores: Scores = powers / powers.sum(axis=1, keepdims=True)
        return scores
