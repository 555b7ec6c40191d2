"""Score a file with a model, through the engine that the worker would use."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from worker.delivery.model import ModelIdentity
from worker.engines.bulk import run_all
from worker.engines.classifier import MULTI_LABEL_THRESHOLD, EngineClassifier
from worker.engines.protocol import Batch
from worker.errors import StopError, UsageError
from worker.models.scores import Scores
from worker.training import metrics
from worker.training.dataset import MAX_CLASSES
from worker.training.examples import Example, loose

SCHEMA = 1
THRESHOLDS = (0.0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_WORST_CONFUSIONS = 10
_SEPARATORS = re.compile(r"[,;|]")


@dataclass(frozen=True)
class Scored:
    model: ModelIdentity
    multi_label: bool
    labels: list[str]  # the model's, then those that only the file has
    unknown_labels: list[str]
    rows: Sequence[Example]
    outcome: metrics.Graded
    truncated: int

    def names(self, marks: metrics.Marks) -> list[str]:
        return [self.labels[index] for index in np.flatnonzero(marks)]

    def given(self, row: int) -> list[str]:
        return self.names(self.outcome.given[row])


def score(
    classifier: EngineClassifier,
    rows: Sequence[Example],
    advance: Callable[[int], None],
    *,
    need_known_label: bool = True,
) -> Scored:
    multi_label = classifier.scoring.multi_label
    labels, truth = _truth(rows, classifier.labels, multi_label)
    unknown = labels[len(classifier.labels) :]
    if need_known_label and unknown and not truth[:, : len(classifier.labels)].any():
        raise UsageError(
            f"The file's labels ({_some(unknown)}) are not those of {classifier.identity.name} "
            f"({_some(classifier.labels)}). Check --model and --label-field."
        )
    encoded = classifier.encode([row.text for row in rows])
    scores = _scores(classifier, [ticket.token_ids for ticket in encoded], advance)
    outcome = metrics.outcome_of(scores, truth, MULTI_LABEL_THRESHOLD if multi_label else None)
    truncated = sum(ticket.truncated for ticket in encoded)
    return Scored(classifier.identity, multi_label, labels, unknown, rows, outcome, truncated)


def figures(scored: Scored, min_confidence: float) -> dict[str, Any]:
    """What `eval --json` prints. It quotes no ticket."""
    outcome, labels = scored.outcome, scored.labels
    headline = metrics.headline(outcome)
    thresholds = sorted({*THRESHOLDS, min_confidence})
    return {
        **headline,
        "accuracy_interval": metrics.margin_of_error(headline["accuracy"], len(scored.rows)),
        "unknown_labels": scored.unknown_labels,
        "classes": [
            {"label": labels[number], "tickets": n, "precision": p, "recall": r, "f1": f1}
            for number, n, p, r, f1 in metrics.per_class(outcome)
        ],
        "confusions": _worst_confusions(scored),
        "coverage": [row._asdict() for row in metrics.coverage(outcome, thresholds)],
        "reliability": [row._asdict() for row in metrics.reliability(outcome)],
    }


def overview(scored: Scored, left_out: dict[str, list[int]]) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "model": scored.model.described(),
        "multi_label": scored.multi_label,
        "tickets": len(scored.rows),
        "truncated": scored.truncated,
        "left_out": {reason: len(lines) for reason, lines in left_out.items()},
    }


def comparison(new: Scored, old: Scored, *, has_truth: bool) -> dict[str, Any]:
    """The labels that differ, on the tickets that both models could read."""
    old_rows = {row.record: index for index, row in enumerate(old.rows)}
    pairs = [(i, old_rows[row.record]) for i, row in enumerate(new.rows) if row.record in old_rows]
    changed = [(i, j) for i, j in pairs if set(new.given(i)) != set(old.given(j))]
    moves = Counter((tuple(old.given(j)), tuple(new.given(i))) for i, j in changed)
    result = {
        "model": old.model.described(),
        "compared": len(pairs),
        "changed": len(changed),
        "moves": [{"old": a, "new": b, "tickets": n} for (a, b), n in moves.most_common()],
        "changes": [
            {
                "record": new.rows[i].record,
                "line": new.rows[i].line,
                "old": old.given(j),
                "new": new.given(i),
            }
            for i, j in changed
        ],
    }
    if has_truth:
        is_right, was_right = new.outcome.right, old.outcome.right
        result |= metrics.headline(old.outcome)
        result["fixed"] = sum(bool(is_right[i] and not was_right[j]) for i, j in changed)
        result["broken"] = sum(bool(was_right[j] and not is_right[i]) for i, j in changed)
    return result


def _scores(classifier: EngineClassifier, tickets: Batch, advance: Callable[[int], None]) -> Scores:
    logits = run_all(classifier.engine, tickets, advance)
    if not np.isfinite(logits).all():
        raise StopError(
            f"The engine {classifier.identity.engine} gave a score that is not a number. Try "
            "--engine reference."
        )
    return classifier.scoring(logits)[:, : len(classifier.labels)]


def _truth(
    rows: Sequence[Example], known: Sequence[str], multi_label: bool
) -> tuple[list[str], metrics.Marks]:
    labels = list(known)
    exact = {label: index for index, label in enumerate(known)}
    alike = {loose(label): index for index, label in enumerate(known)}
    marked = []
    for place, row in enumerate(rows):
        for label in _split(row.labels, alike) if multi_label else _only_label(row):
            if label not in exact and loose(label) not in alike:
                alike[loose(label)] = len(labels)
                labels.append(label)
            marked.append((place, exact.get(label, alike[loose(label)])))
    if len(labels) - len(known) > MAX_CLASSES:
        raise UsageError(
            f"The file has over {MAX_CLASSES:,} labels that the model lacks. Check that "
            "--label-field names a category."
        )
    truth = np.zeros((len(rows), len(labels)), dtype=bool)
    for position in marked:
        truth[position] = True
    return labels, truth


def _only_label(row: Example) -> tuple[str, ...]:
    if len(row.labels) > 1:
        raise UsageError(
            f"Line {row.line} has several labels, and the model gives one. Pick one, such as the "
            "first with --label-field tags.0."
        )
    return row.labels


def _split(cells: Sequence[str], known: dict[str, int]) -> list[str]:
    """A spreadsheet holds several labels in one cell."""
    parts = ([cell] if loose(cell) in known else _SEPARATORS.split(cell) for cell in cells)
    return [label.strip() for part in parts for label in part if label.strip()]


def _worst_confusions(scored: Scored) -> list[dict[str, Any]]:
    matrix = metrics.confusion_matrix(scored.outcome)
    np.fill_diagonal(matrix, 0)
    pairs = sorted(np.argwhere(matrix).tolist(), key=lambda pair: -matrix[pair[0], pair[1]])
    return [
        {"label": scored.labels[a], "given": scored.labels[b], "tickets": int(matrix[a, b])}
        for a, b in pairs[:_WORST_CONFUSIONS]
    ]


def _some(labels: Sequence[str]) -> str:
    return ", ".join(repr(label[:40]) for label in labels[:5]) + (", ..." if labels[5:] else "")
