"""A cascade's first stage: a linear model on TF-IDF of a ticket's token IDs, singly and in pairs.

It answers the tickets that it is sure of. For the others, its logits are added to the encoder's.
Each ticket's sums run in one order, so batch-mates cannot change even their last bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from worker.models.scores import Span
from worker.models.tokens import TokenBatch
from worker.models.weights import Array

# The arrays of a first stage, as a model folder stores them.
STORED_TYPES = {
    "keys": np.uint32,
    "idf": np.float32,
    "weights": np.float16,
    "bias": np.float32,
    "early_scale": np.float32,
    "joined_scale": np.float32,
}
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # Knuth's multiplicative hash
_PAIR_WEIGHT = 0.5  # pairs are many, and each is weaker evidence than a token
_LENGTH_BONUS = 0.1  # an early answer to a long ticket saves more, at the same risk
_SLICE_PRODUCTS = 1 << 20  # tokens times classes at a time, which bounds memory


class Ngrams(NamedTuple):
    """Each ticket's distinct n-grams, in order of ticket and then of key."""

    tickets: Array
    keys: Array  # odd for a pair
    counts: Array


class Features(NamedTuple):
    """A sparse matrix of [tickets, the stage's n-grams], in order of ticket."""

    tickets: Array
    columns: Array
    values: Array
    known: Array  # [tickets]: the share of each one's tokens, by weight, that the stage knows


def ngrams_of(batch: TokenBatch) -> Ngrams:
    tickets = np.repeat(np.arange(len(batch), dtype=np.uint64), batch.lengths)
    ids, is_pair = batch.ids.astype(np.uint64), tickets[1:] == tickets[:-1]
    pairs = (((ids[:-1] + 1) << 32 | ids[1:]) * _GOLDEN_RATIO) >> 32 | 1
    entries = np.concatenate([tickets << 32 | ids << 1, (tickets[1:] << 32 | pairs)[is_pair]])
    entries, counts = np.unique(entries, return_counts=True)
    return Ngrams((entries >> 32).astype(np.intp), entries.astype(np.uint32), counts)


@dataclass(frozen=True)
class FirstStage:
    keys: Array  # [n-grams], ascending
    idf: Array  # [n-grams]
    weights: Array  # [n-grams, the classes of every head]
    bias: Array  # [classes]
    # [classes]: from its logits to the model's, where it answers and where the encoder does.
    early_scale: Array
    joined_scale: Array
    min_margin: float | None = None  # None if it answers no ticket
    min_evidence: float = 0.0

    @cached_property
    def unknown_idf(self) -> np.float32:
        return np.float32(self.idf.max())

    def arrays(self) -> dict[str, Array]:
        return {name: np.asarray(getattr(self, name), kind) for name, kind in STORED_TYPES.items()}

    def scaled(self, factors: Array | float) -> "FirstStage":
        """With both its scales multiplied, a factor for each class."""
        early, joined = self.early_scale * factors, self.joined_scale * factors
        return replace(self, early_scale=early, joined_scale=joined)

    def features(self, batch: TokenBatch) -> Features:
        """Unknown n-grams count towards a ticket's length, so they make the stage less sure."""
        tickets, keys, counts = ngrams_of(batch)
        columns = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        is_known, is_pair = self.keys[columns] == keys, keys % 2 == 1
        squares = counts * np.where(is_known, self.idf[columns], self.unknown_idf) ** 2
        squares[is_pair] *= _PAIR_WEIGHT**2
        length, of_tokens, of_known = (
            np.bincount(tickets, squares * counted, len(batch))
            for counted in (1, ~is_pair, is_known & ~is_pair)
        )
        values = np.sqrt(squares / length[tickets])[is_known].astype(np.float32)
        return Features(tickets[is_known], columns[is_known], values, of_known / of_tokens.clip(1))

    def read(self, batch: TokenBatch) -> tuple[Array, Array]:
        """Its logits, [tickets, classes], and how much it knows of each ticket."""
        logits, known = np.tile(self.bias, (len(batch), 1)), np.zeros(len(batch))
        slices = batch.offsets[:-1] // max(1, _SLICE_PRODUCTS // len(self.bias))
        for start, end in pairwise([*np.unique(slices, return_index=True)[1], len(batch)]):
            tickets, columns, values, known[start:end] = self.features(
                batch.take(np.arange(start, end))
            )
            present, firsts = np.unique(tickets, return_index=True)
            products = self.weights.take(columns, axis=0)
            products *= values[:, None]
            logits[start + present] += np.add.reduceat(products, firsts)
        return logits, known

    def joined(self, batch: TokenBatch, logits: Array) -> Array:
        """The encoder's `logits` with this stage's added. An engine may give more or fewer."""
        width, total = min(len(self.bias), logits.shape[1]), logits.copy()
        total[:, :width] += (self.read(batch)[0] * self.joined_scale)[:, :width]
        return total

    def answer(self, batch: TokenBatch, heads: Sequence[Span]) -> tuple[Array, Array]:
        """The places of the tickets that it answers, and the model's logits for those."""
        logits, known = self.read(batch)
        is_sure = margins_of(logits, batch.lengths, heads) >= self.min_margin
        places = np.flatnonzero(is_sure & (evidence_of(logits, known, heads) >= self.min_evidence))
        return places, logits[places] * self.early_scale


def margins_of(logits: Array, lengths: Array, heads: Sequence[Span]) -> Array:
    """How far each ticket is from another answer, in the head that is least sure of it."""
    margins = []
    for columns, head in heads:
        if head.multi_label:
            margins.append(2 * np.abs(logits[:, columns]).min(axis=1))
        else:
            best = np.partition(logits[:, columns], -2, axis=1)
            margins.append(best[:, -1] - best[:, -2])
    least: Array = np.min(margins, axis=0) + _LENGTH_BONUS * np.log(lengths)
    return least


def evidence_of(logits: Array, known: Array, heads: Sequence[Span]) -> Array:
    """Low for a ticket of unknown words, and for one whose words speak for none of the classes."""
    evidence: Array = known + logits[:, heads[0][0]].max(axis=1)
    return evidence


def stored_stage(
    arrays: dict[str, Array], width: int, min_margin: float | None, min_evidence: float
) -> FirstStage:
    """Raises ValueError unless the arrays fit each other, and a model with `width` classes."""
    keys, idf, weights, *of_classes = (arrays[name] for name in STORED_TYPES)
    fits = keys.size and idf.shape == keys.shape and weights.shape == (*keys.shape, width)
    fits = fits and all(array.shape == (width,) for array in of_classes)
    if not (fits and all(np.isfinite(array).all() for array in arrays.values()) and idf.min() > 0):
        raise ValueError("its first stage has the wrong shape or values")
    arrays = arrays | {"weights": weights.astype(np.float32)}
    return FirstStage(**arrays, min_margin=min_margin, min_evidence=min_evidence)
