"""`eval`: score a file with a model, through the engine that the worker would use."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, product
from typing import Any

import numpy as np

from worker.config.settings import Settings
from worker.engines.explain import Passage, explain
from worker.engines.load import EngineClassifier, load_classifier
from worker.engines.protocol import run_all
from worker.errors import StopError, UsageError
from worker.models.scores import NamedHead
from worker.models.tokens import TokenBatch
from worker.progress import begin, warn
from worker.training import metrics
from worker.training.dataset import MAX_CLASSES
from worker.training.examples import DEFAULT_LABEL_FIELD, Example, Examples, LabelledFile, head_name
from worker.training.label_cells import Answer, loose, split_cells

SCHEMA = 1
THRESHOLDS = (0.0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_WORST_CONFUSIONS = 10


@dataclass(frozen=True)
class Scored:
    """One head, on the tickets that have an answer for it."""

    report: dict[str, Any]  # its part of what `eval --json` prints
    labels: list[str]  # the model's, then those that only the file has
    rows: Sequence[Example]
    outcome: metrics.Graded
    explain: Callable[[Iterable[tuple[str, str]]], Iterator[list[Passage]]]

    def names(self, marks: metrics.Marks) -> list[str]:
        return [self.labels[index] for index in np.flatnonzero(marks)]

    def given(self, row: int) -> list[str]:
        return self.names(self.outcome.given[row])


def assess(
    file: LabelledFile, settings: Settings, against: str | None
) -> tuple[dict[str, Any], list[Scored]]:
    """What `eval --json` prints, which quotes no ticket, and each head's tickets for a page."""
    has_truth = against is None or file.has_labels()
    # A wrong field says so before a model loads.
    file.examples(settings.model.cleaning(), need_labels=has_truth)
    unmarked = replace(settings.model, marks_unfamiliar=False)
    new = load_classifier(unmarked)
    threshold = settings.messages.review_threshold(new.identity.min_confidence)
    heads, examples = _score(file, new, has_truth, threshold, is_old=False)
    parts = [scored.report for scored in heads]
    warn(examples.warnings())
    if not has_truth:
        fields = " or ".join(file.label_fields)
        warn([f"No ticket has a label in {fields}, so the models are only compared."])
    for part in parts:
        if names := ", ".join(map(repr, part.get("unknown_labels", ()))):
            owner = f"the head {part['head']}" if part["head"] else "the model"
            warn([f"Tickets with a label that {owner} lacks count as mistakes: {names}."])
    if against is not None:
        old = load_classifier(replace(unmarked, model=against, expect_digest=None))
        old_heads, _ = _score(file, old, has_truth, None, is_old=True)
        key = "label_field" if has_truth else "head"
        for now, before in product(heads, old_heads):
            if now.report[key] == before.report[key]:
                now.report["against"] = {"model": old.identity.described(), **_changes(now, before)}
    report = {"schema": SCHEMA, "model": new.identity.described(), **parts[0]}
    report["left_out"] = {reason: len(lines) for reason, lines in examples.left_out.items()}
    if parts[1:]:
        report["heads"] = {part["head"]: part for part in parts[1:]}
        report |= {"all_heads": _all_right(heads)} if has_truth else {}
    return report, heads


def _score(
    file: LabelledFile,
    classifier: EngineClassifier,
    has_truth: bool,
    threshold: float | None,
    *,
    is_old: bool,
) -> tuple[list[Scored], Examples]:
    """Each head that the file has answers for, or every head if it has none."""
    scoring, given = classifier.scoring, file.label_fields
    heads = [replace(scoring.heads[0], name=""), *scoring.heads[1:]]
    # Where no field was named, an additional head's answers are found under its own name.
    is_named = file.are_labels_named and given != (DEFAULT_LABEL_FIELD,)
    additional = [] if is_named else [own_field(head) for head in heads[1:]]
    classes = [label for head in heads for label in head.labels]
    examples = file.examples(
        classifier.cleaning, need_labels=has_truth, additional=additional, classes=classes
    )
    rows, fields = examples.rows, [*given, *additional]
    matched: dict[int, int | None] = dict.fromkeys(range(len(heads)))
    if has_truth:
        matched = {**match_fields(classifier.identity.name, heads, given, rows, is_old=is_old)}
        for number, own in enumerate(additional, start=1):  # each is used if it fits
            if _claims([heads[number]], [own], [{row.answers[number] for row in rows}]):
                matched.setdefault(number, number)
    encoded = classifier.encode([row.text for row in rows])
    begin(f"Scoring with {classifier.identity.name}", len(rows))
    tokens = TokenBatch.of([ticket.token_ids for ticket in encoded])
    logits = classifier.joined(tokens, run_all(classifier.engine, tokens))
    if not np.isfinite(logits).all():
        raise StopError(
            f"The engine {classifier.identity.engine} gave a score that is not a number. Try "
            "--engine reference."
        )
    by_encoder, (early, early_logits) = scoring(logits), classifier.early_logits(tokens)
    scores, results = by_encoder.copy(), []
    scores[early] = scoring(early_logits)
    for number, field in sorted(matched.items()):
        head, (columns, _) = heads[number], scoring.spans[number]
        answers = [() if field is None else row.answers[field] for row in rows]
        places = [place for place, answer in enumerate(answers) if answer is not None]
        labels, truth = _truth([(rows[n].line, answers[n] or ()) for n in places], head)
        outcome = metrics.graded(scores[places, columns], truth, head.multi_label)
        report: dict[str, Any] = {
            "head": head.name or None,
            "label_field": None if field is None else fields[field],
            "multi_label": head.multi_label,
            "tickets": len(places),
            "truncated": sum(encoded[place].truncated for place in places),
        }
        if has_truth:
            # Only the first head's confidence sends a ticket to review.
            report |= _figures(outcome, head, labels, None if number else threshold)
            if classifier.has_first_stage:
                alone = metrics.graded(by_encoder[places, columns], truth, head.multi_label)
                report["stages"] = _stages(outcome, alone, np.isin(places, early))
        reasons = partial(explain, classifier, head=number)
        results.append(Scored(report, labels, [rows[n] for n in places], outcome, reasons))
    return results, examples


def _figures(
    outcome: metrics.Graded, head: NamedHead, labels: list[str], threshold: float | None
) -> dict[str, Any]:
    headline, matrix = metrics.headline(outcome), metrics.confusion_matrix(outcome)
    interval = metrics.wilson_interval(headline["accuracy"], len(outcome.best))
    np.fill_diagonal(matrix, 0)
    confused = sorted(np.argwhere(matrix).tolist(), key=lambda pair: -matrix[pair[0], pair[1]])
    return {
        **headline,
        "accuracy_interval": list(map(float, interval)),
        "threshold": next(metrics.coverage(outcome, [threshold])) if threshold else None,
        "stages": [],
        "unknown_labels": labels[len(head.labels) :],
        "classes": [{"label": labels[n]} | row for n, row in metrics.per_class(outcome).items()],
        "confusions": [
            {"label": labels[true], "given": labels[given], "tickets": int(matrix[true, given])}
            for true, given in confused[:_WORST_CONFUSIONS]
        ],
        "coverage": list(metrics.coverage(outcome, sorted({*THRESHOLDS, threshold or 0.0}))),
        "reliability": list(metrics.reliability(outcome)),
    }


def _stages(
    outcome: metrics.Graded, by_encoder: metrics.Graded, is_early: metrics.Marks
) -> list[dict[str, Any]]:
    """`encoder_accuracy` is what --no-cascade gets on the same tickets."""
    return [
        {
            "stage": stage,
            "tickets": int(own.sum()),
            **metrics.headline(outcome.take(own)),
            "encoder_accuracy": float(by_encoder.right[own].mean()),
        }
        for stage, own in (("linear", is_early), ("encoder", ~is_early))
        if own.any()
    ]


def _all_right(heads: Sequence[Scored]) -> dict[str, Any]:
    """The share with every head right, of the tickets that have an answer for each."""
    answered = set.intersection(*({row.record for row in head.rows} for head in heads))
    wrong = {row.record for head in heads for row in compress(head.rows, ~head.outcome.right)}
    accuracy = len(answered - wrong) / len(answered) if answered else None
    return {"tickets": len(answered), "accuracy": accuracy}


def _changes(new: Scored, old: Scored) -> dict[str, Any]:
    """The labels that differ, on the tickets that both models could read."""
    old_rows = {row.record: index for index, row in enumerate(old.rows)}
    pairs = [(i, old_rows[row.record]) for i, row in enumerate(new.rows) if row.record in old_rows]
    changed = [(i, j, new.rows[i]) for i, j in pairs if set(new.given(i)) != set(old.given(j))]
    changes: list[dict[str, Any]] = [
        {"record": row.record, "line": row.line, "old": old.given(j), "new": new.given(i)}
        for i, j, row in changed
    ]
    moves = Counter((tuple(change["old"]), tuple(change["new"])) for change in changes)
    result: dict[str, Any] = {
        "compared": len(pairs),
        "changed": len(changes),
        "moves": [{"old": [*a], "new": [*b], "tickets": n} for (a, b), n in moves.most_common()],
        "changes": changes,
    }
    if "accuracy" in new.report:
        is_right, was_right = new.outcome.right, old.outcome.right
        result |= metrics.headline(old.outcome)
        result["fixed"] = sum(bool(is_right[i] and not was_right[j]) for i, j, _ in changed)
        result["broken"] = sum(bool(was_right[j] and not is_right[i]) for i, j, _ in changed)
    return result


def _truth(
    answers: Sequence[tuple[int, tuple[str, ...]]], head: NamedHead
) -> tuple[list[str], metrics.Marks]:
    """`answers` holds each ticket's line and labels."""
    labels = list(head.labels)
    exact = {label: index for index, label in enumerate(labels)}
    alike = {loose(label): index for index, label in enumerate(labels)}
    marked = []
    for place, (line, cells) in enumerate(answers):
        if len(cells) > 1 and not head.multi_label:
            raise UsageError(
                f"Line {line} has several labels, and the model gives one. Pick one, such as the "
                "first with --label-field tags.0."
            )
        for label in split_cells(cells, alike) if head.multi_label else cells:
            if label not in exact and loose(label) not in alike:
                alike[loose(label)] = len(labels)
                labels.append(label)
            marked.append((place, exact.get(label, alike[loose(label)])))
    if len(labels) - len(head.labels) > MAX_CLASSES:
        raise UsageError(
            f"The file has over {MAX_CLASSES:,} labels that the model lacks. Check that "
            "--label-field names a category."
        )
    truth = np.zeros((len(answers), len(labels)), dtype=bool)
    for position in marked:
        truth[position] = True
    return labels, truth


def match_fields(
    model: str,
    heads: Sequence[NamedHead],
    fields: Sequence[str],
    rows: Sequence[Example],
    *,
    is_old: bool = False,
) -> dict[int, int]:
    """From a head's number to its field's. It refuses a field that no head is left for.

    The first head has no name.
    """
    answers = [dict.fromkeys(row.answers[n] for row in rows) for n in range(len(fields))]
    matched: dict[int, int] = {}
    for *_, number, head in sorted(_claims(heads, fields, answers)):
        if head not in matched and number not in matched.values():
            matched[head] = number
    if not (unmatched := set(range(len(fields))) - set(matched.values())):
        return matched
    number = min(unmatched)
    if is_old:  # it may have had other classes altogether
        return {0: number} | matched
    free, field = [head for n, head in enumerate(heads) if n not in matched], fields[number]
    if not free:
        raise UsageError(f"{model} has no head left for {field}. Check --model and --label-field.")
    labels = dict.fromkeys(label for answer in answers[number] for label in answer or ())
    known = "; ".join(f"{h.name}: {_some(h.labels)}" if h.name else _some(h.labels) for h in free)
    raise UsageError(
        f"The file's labels in {field} ({_some(list(labels))}) are not those of {model} ({known}). "
        "Check --model and --label-field."
    )


def _claims(
    heads: Sequence[NamedHead], fields: Sequence[str], answers: Sequence[Collection[Answer]]
) -> list[tuple[bool, int, int, int]]:
    """A field claims each head that it shares a label with. They sort by name, labels and order."""
    claims = []
    for number, (field, own) in enumerate(zip(fields, answers, strict=True)):
        cells = [label for answer in own for label in answer or ()]
        for place, head in enumerate(heads):
            known = set(map(loose, head.labels))
            shared = len(known.intersection(map(loose, split_cells(cells, known))))
            is_named = loose(head_name(field)) == loose(head.name)
            if shared or (not cells and () in own and (is_named or place == number)):
                claims.append((not is_named, -shared, number, place))
    return claims


def own_field(head: NamedHead) -> str:
    """Where an export, a label or a correction holds an additional head's answer."""
    return f"{head.name}|heads.{head.name}.label|heads.{head.name}"


def _some(labels: Sequence[str]) -> str:
    return ", ".join(repr(label[:40]) for label in labels[:5]) + (", ..." if labels[5:] else "")
