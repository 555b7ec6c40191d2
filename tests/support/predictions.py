"""Predictions a ticket at a time, which is easier to write and to compare than columns."""

from typing import NamedTuple

from worker.core.records import Predictions


class Row(NamedTuple):
    top: list  # (label, score), best first
    labels: list | None = None
    heads: dict | None = None
    unfamiliar: bool = False


def columns_of(rows):
    tops, labels, heads, unfamiliar = map(list, zip(*rows, strict=True))
    ranks = list(zip(*tops, strict=True))
    return Predictions(
        [[name for name, _ in rank] for rank in ranks],
        [[score for _, score in rank] for rank in ranks],
        None if labels[0] is None else labels,
        {name: columns_of([own[name] for own in heads]) for name in heads[0] or ()},
        unfamiliar if any(unfamiliar) else None,
    )


def rows_of(predictions):
    heads = {name: rows_of(head) for name, head in predictions.heads.items()}
    ranks = list(zip(predictions.names, predictions.scores, strict=True))
    return [
        Row(
            [(names[n], scores[n]) for names, scores in ranks],
            predictions.labels and predictions.labels[n],
            {name: rows[n] for name, rows in heads.items()} or None,
            bool(predictions.unfamiliar and predictions.unfamiliar[n]),
        )
        for n in range(len(predictions))
    ]
