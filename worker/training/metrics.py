"""How good a model's scores are, and the review threshold that gives a precision. Plain numpy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from worker.models.scores import Scores

Marks: TypeAlias = NDArray[np.bool_]
BINS = 15  # of equal width, as in most published calibration errors

DEFAULT_PRECISION = 0.9
# A one-sided 97.5% bound. Many thresholds are tried, which costs some of that.
_Z = 1.96
_CANDIDATES = np.arange(5000, 10_001) / 10_000  # under 0.5, a label is likelier wrong than right
# A sample in which the target allows fewer mistakes than this can seldom show that it is met.
_FEW_MISTAKES = 10


@dataclass(frozen=True)
class Graded:
    truth: Marks  # [tickets, classes]
    given: Marks  # [tickets, classes]
    best: NDArray[np.intp]  # [tickets]: the class with the highest score
    confidence: Scores  # [tickets]: that score

    @property
    def right(self) -> Marks:
        """Whether a ticket got all its labels and no other."""
        return np.asarray((self.truth == self.given).all(axis=1))

    def take(self, chosen: Marks) -> "Graded":
        return Graded(*(column[chosen] for column in vars(self).values()))


def graded(scores: Scores, truth: Marks, multi_label: bool = False) -> Graded:
    """`truth` may have more classes than `scores`."""
    best, given = scores.argmax(axis=1), np.zeros_like(truth)
    if multi_label:
        given[:, : scores.shape[1]] = scores >= 0.5
    else:
        given[np.arange(len(best)), best] = True
    return Graded(truth, given, best, scores.max(axis=1))


def headline(outcome: Graded) -> dict[str, float]:
    scores = [figures["f1"] for figures in per_class(outcome).values()]
    gaps = [b["tickets"] * abs(b["accuracy"] - b["confidence"]) for b in reliability(outcome)]
    return {
        "accuracy": float(outcome.right.mean()),
        "macro_f1": float(np.mean(scores)) if scores else 1.0,
        "ece": sum(gaps) / len(outcome.best),
    }


def per_class(outcome: Graded) -> dict[int, dict[str, float]]:
    """By number, for each class that some ticket has or was given."""
    columns = (outcome.truth, outcome.given, outcome.truth & outcome.given)
    counts = zip(*(marks.sum(axis=0).tolist() for marks in columns), strict=True)
    return {
        number: {
            "tickets": has,
            "precision": hits / max(got, 1),
            "recall": hits / max(has, 1),
            "f1": 2 * hits / (has + got),
        }
        for number, (has, got, hits) in enumerate(counts)
        if has or got
    }


def reliability(outcome: Graded) -> Iterator[dict[str, float]]:
    bins = np.minimum((outcome.confidence * BINS).astype(int), BINS - 1)
    hits = outcome.truth[np.arange(len(bins)), outcome.best]
    for own in bins == np.unique(bins)[:, None]:
        confidence, accuracy = float(outcome.confidence[own].mean()), float(hits[own].mean())
        yield {"tickets": int(own.sum()), "confidence": confidence, "accuracy": accuracy}


def coverage(outcome: Graded, thresholds: Sequence[float]) -> Iterator[dict[str, Any]]:
    """At each threshold, the share of tickets that need no review, and the accuracy among those."""
    right = outcome.right
    for threshold in thresholds:
        kept = outcome.confidence >= threshold
        accuracy = float(right[kept].mean()) if kept.any() else None
        yield {"min_confidence": threshold, "coverage": float(kept.mean()), "accuracy": accuracy}


def confusion_matrix(outcome: Graded) -> NDArray[np.int64]:
    """[true, given]. With several labels, each missed one counts against each wrong one."""
    missed, wrong = outcome.truth & ~outcome.given, outcome.given & ~outcome.truth
    mistakes = ~outcome.right
    pairs = missed[mistakes].T.astype(np.float32) @ wrong[mistakes].astype(np.float32)
    hits = np.diag((outcome.truth & outcome.given).sum(axis=0))
    return np.asarray(pairs + hits, dtype=np.int64)


def wilson_interval(share: Any, tickets: Any) -> tuple[Any, Any]:
    """At 95%, for numbers or for arrays."""
    middle, whole = tickets * share + _Z**2 / 2, tickets + _Z**2
    half = _Z * (tickets * share * (1 - share) + _Z**2 / 4) ** 0.5
    return np.maximum((middle - half) / whole, 0), np.minimum((middle + half) / whole, 1)


@dataclass(frozen=True)
class Threshold:
    target_precision: float
    supported: bool  # the held-out tickets show the target, margin and all
    min_confidence: float
    tickets: int  # held out; the next two are of these
    coverage: float  # the share that pass
    precision: float | None  # among their labels


def choose_threshold(
    outcome: Graded | None, target: float, weights: Scores | None = None
) -> Threshold:
    """The lowest threshold at which the precision's lower bound reaches `target`.

    Where few tickets pass, the model's calibration stands in for the margin: confidences that are
    spread evenly from `2 * target - 1` to 1 average `target`. So from there up, a threshold will
    do if the tickets do not speak against it.
    """
    trusted = max(0.5, round(2 * target - 1, 4))
    if outcome is None:
        return Threshold(target, False, trusted, 0, 0.0, None)
    weights = np.ones(len(outcome.best)) if weights is None else weights
    order = np.argsort(-outcome.confidence)
    passing = np.searchsorted(-outcome.confidence[order], -_CANDIDATES, side="right")

    def over_passing(values: Scores) -> Scores:
        return np.append(0, (weights * values)[order].cumsum())[passing]

    def share(part: Scores, whole: Scores) -> Scores:
        return np.divide(part, whole, out=np.ones_like(part), where=whole > 0)

    # A multi-label head gives a ticket several labels, and each is right or wrong by itself.
    right = over_passing((outcome.given & outcome.truth).sum(axis=1))
    precision = share(right, over_passing(outcome.given.sum(axis=1)))
    mass = over_passing(np.ones_like(weights))
    sizes = share(mass**2, over_passing(weights))  # Kish's effective size
    shown = wilson_interval(precision, sizes)[0] >= target
    is_small = sizes * (1 - target) < _FEW_MISTAKES
    fits = shown | (is_small & (precision >= target) & (trusted <= _CANDIDATES))
    at = int(np.append(fits[:-1], True).argmax())
    return Threshold(
        target_precision=target,
        supported=bool(shown[at]),
        min_confidence=float(_CANDIDATES[at]),
        tickets=len(order),
        coverage=round(float(mass[at] / weights.sum()), 4),
        precision=round(float(precision[at]), 4) if passing[at] else None,
    )
