"""The commands that make and judge models: `train`, `suggest`, `learn`, `eval` and `report`."""

import json
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from worker.config.commands import (
    EvalOptions,
    LearnOptions,
    ReportOptions,
    RollbackOptions,
    SuggestOptions,
    TrainOptions,
)
from worker.config.settings import Settings
from worker.files.output import check_output
from worker.models.locate import trained_fields
from worker.models.rollback import rollback as roll_back
from worker.reports import evaluation
from worker.reports.blocks import Block, one_line, print_blocks, showing_progress
from worker.reports.traffic import build_report, traffic_blocks
from worker.training.dataset import Dataset
from worker.training.examples import LabelledFile
from worker.training.train import UNCHECKED, train_to_folder

_UNKNOWN = (
    "Left out {corrections:,} with the label {label!r}, which is no class. It is nearest to "
    "{nearest!r}. To make it a class, add --new-class."
)
_VERDICTS = {
    "better": "Refitted: the gain is more than noise.",
    "too_few": "Kept: too few new corrections to judge by.",
    "noise": "Kept: tickets that are alike were not corrected alike. Check the corrections' IDs.",
    "forgets": "Kept: it would change too much that it was sure of. If the classes have changed "
    "their meaning, use `train`.",
    "not_better": "Kept: no gain beyond noise.",
    "class_worse": "Kept: a class would be clearly worse. Check the corrections that take tickets "
    "from it. If they are right, show that with --test, or use `train`.",
    "test_worse": "Kept: it would be worse on the test.",
}


def train(options: TrainOptions, settings: Settings) -> None:
    with showing_progress():
        data, notes = train_to_folder(options, settings)
    _say(_trained(data, notes))
    print(f"Wrote {options.out}. Use it with --model {shlex.quote(options.out)}")


def _trained(data: Dataset, notes: dict[str, Any]) -> Iterator[str]:
    for task, of_head in zip(data.tasks, [notes, *notes.get("heads", {}).values()], strict=True):
        name = f"{task.name}: " if len(data.tasks) > 1 else ""
        fitted = f"{name}Fitted {len(task.labels):,} classes to {task.ticket_count:,}"
        if "unlabelled" not in of_head:
            yield f"{fitted} tickets."
            yield name + _validation(of_head["validation"])
            continue
        yield f"{fitted} labelled tickets and {of_head['unlabelled']:,} unlabelled ones."
        if of_head["validation"]:
            yield name + _validation(of_head["validation"])
            yield "Tickets from `suggest` are the hard ones, so expect more on others."
        else:
            yield name + UNCHECKED
    if (cascade := notes.get("cascade")) and cascade["answered_early"]:
        yield (
            f"The first stage answers {cascade['answered_early']:.1%} of held-out tickets without "
            f"the encoder, at a cost of {100 * max(0, cascade['accuracy_cost']):.1f} points."
        )
    threshold = notes["threshold"]
    line = f"Labels under a confidence of {threshold['min_confidence']:g} need review."
    if threshold["precision"] is not None:
        line += (
            f" {threshold['coverage']:.1%} of held-out tickets pass, and "
            f"{threshold['precision']:.1%} of those are right."
        )
    yield line


def _validation(figures: dict[str, Any] | None) -> str:
    if figures is None:
        return "There were too few distinct tickets to validate on, so confidence is uncalibrated."
    return (
        f"On {figures['tickets']:,} held out: accuracy {figures['accuracy']:.1%}, macro F1 "
        f"{figures['macro_f1']:.3f}, calibration error {figures['ece']:.3f}."
    )


def suggest(options: SuggestOptions, settings: Settings) -> None:
    own, out = trained_fields(settings.model), str(options.out)
    check_output(out, [str(options.file), *settings.files], overwrite=options.overwrite)
    file = LabelledFile(options.file, settings.messages, options.named_label_fields, own)

    from worker.training.suggest import suggest as pick

    with showing_progress():
        rows = pick(file, options.count, out, settings)
    print(
        f"Wrote {len(rows):,} tickets to {out}. Fill in `label`, even where `suggested` is right, "
        f"then train again with --corrections {shlex.quote(out)}"
    )


def learn(options: LearnOptions, settings: Settings) -> None:
    from worker.training.learn import NothingToLearnError, learn

    try:
        with showing_progress():
            result = learn(options, settings)
    except NothingToLearnError as error:
        _show_learned(options, error.result)
        raise
    _show_learned(options, result)


def _show_learned(options: LearnOptions, result: dict[str, Any]) -> None:
    if options.json:
        print(json.dumps(result))
    else:
        _say(_learned(result))


def _learned(result: dict[str, Any]) -> Iterator[str]:
    yield f"Corrections to learn from: {result['corrections']:,}."
    for name, head in result["heads"].items():
        prefix = f"{name}: " if len(result["heads"]) > 1 else ""
        for unknown in head["unknown_classes"]:
            yield prefix + _UNKNOWN.format(**unknown)
        if head["corrections"]:
            yield from (prefix + line for line in _verdict(head))
    if not result["promoted"]:
        yield "Wrote nothing."
        return
    kept = f" The model that was there is in {result['previous']}." if result["previous"] else ""
    yield f"Wrote {result['out']}.{kept}"


def _verdict(head: dict[str, Any]) -> Iterator[str]:
    if head["new_classes"]:
        yield f"New classes: {', '.join(head['new_classes'])}."
    if held_out := head["held_out"]:
        yield f"On held-out corrections: {_change(held_out)}."
        estimate = _change(head["estimate"])
        yield f"Estimated on all tickets: {estimate}, give or take {head['margin']:.1%}."
    yield from _classes("Estimated recall", head["classes"])
    if test := head["test"]:
        yield f"On {test['tickets']:,} test tickets: {_change(test['accuracy'])}."
        yield from _classes("Test recall", test["classes"])
    yield _VERDICTS[head["reason"]]


def _classes(measure: str, changes: list[dict[str, Any]]) -> Iterator[str]:
    for change in changes:
        mark = " Clearly worse." if change["worse"] else ""
        yield f"{measure} of {change['label']}: {_change(change)}.{mark}"


def _change(shares: dict[str, Any]) -> str:
    return f"old {shares['old']:.1%}, new {shares['new']:.1%}"


def rollback(options: RollbackOptions, settings: Settings) -> None:
    taken_out = roll_back(Path(options.folder))["rolled_back"]
    kept = f" The one that was there is in {taken_out}." if taken_out else ""
    _say([f"The previous model is back in {options.folder}.{kept}"])


def evaluate(options: EvalOptions, settings: Settings) -> None:
    with showing_progress():
        figures = evaluation.evaluate(options, settings)
    _show_report(options, figures, evaluation.evaluation_blocks(figures))


def report(options: ReportOptions, settings: Settings) -> None:
    with showing_progress():
        figures = build_report(options, settings)
    _show_report(options, figures, traffic_blocks(figures))


def _show_report(
    options: EvalOptions | ReportOptions, figures: dict[str, Any], blocks: Iterable[Block]
) -> None:
    if options.page:
        caution = " It quotes tickets, so share it as you would them." if options.show_text else ""
        print(one_line(f"Wrote {options.page}.{caution}", 1000), file=sys.stderr)
    if options.json:
        print(json.dumps(figures))
    else:
        print_blocks(blocks)


def _say(lines: Iterable[str]) -> None:
    for line in lines:
        print(one_line(line, 1000))
