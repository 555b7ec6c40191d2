"""Logits to scores, each row and each head on its own.

A model's last layer holds the rows of all its heads, so an engine gives one row of logits for a
ticket: the first head's classes, then those of each additional head. A model that marks
unfamiliar tickets adds a last column, which belongs to no head.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Scores: TypeAlias = NDArray[np.float64]  # [tickets, classes], from 0 to 1
Logits: TypeAlias = NDArray[np.float32]  # [tickets, classes]
Span: TypeAlias = tuple[slice, "NamedHead"]  # a head, after its columns
FIRST_HEAD = "label"


@dataclass(frozen=True)
class NamedHead:
    name: str
    labels: tuple[str, ...]
    temperature: float = 1.0
    multi_label: bool = False

    def __call__(self, logits: Logits) -> Scores:
        """From its own columns."""
        scaled = logits.astype(np.float64) / self.temperature
        if self.multi_label:
            return np.exp(-np.logaddexp(0, -scaled))
        powers = np.exp(scaled - scaled.max(axis=1, keepdims=True))
        scores: Scores = powers / powers.sum(axis=1, keepdims=True)
        return scores


@dataclass(frozen=True)
class Scoring:
    heads: tuple[NamedHead, ...]
    marks_unfamiliar: bool = False
    review_threshold: float = 0.0  # of the first head's confidence

    @cached_property
    def spans(self) -> list[Span]:
        ends = accumulate((len(head.labels) for head in self.heads), initial=0)
        return list(zip(starmap(slice, pairwise(ends)), self.heads, strict=True))

    @property
    def width(self) -> int:
        """Of a ticket's row of logits."""
        return sum(len(head.labels) for head in self.heads) + self.marks_unfamiliar

    def best(self, logits: Logits) -> NDArray[np.intp]:
        """The number of each head's best class: [tickets, heads]."""
        return np.column_stack([logits[:, columns].argmax(axis=1) for columns, _ in self.spans])

    def unfamiliar(self, logits: Logits) -> list[bool] | None:
        return (logits[:, -1] < 0).tolist() if self.marks_unfamiliar else None

    def scaled(self, logits: Logits) -> NDArray[np.float64]:
        """Each head's logits over its temperature."""
        scaled = logits.astype(np.float64)
        for columns, head in self.spans:
            scaled[:, columns] /= head.temperature
        return scaled

    def __call__(self, logits: Logits) -> Scores:
        return np.hstack([head(logits[:, columns]) for columns, head in self.spans])
