"""`eval`: score a model on labelled tickets."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from worker.cli.labelled import READING_SETTINGS, add_file_arguments, warn
from worker.cli.stages import StageProgress
from worker.reports import pages
from worker.reports.terminal import console, one_line, print_table, progress
from worker.settings import Settings
from worker.settings.model import ModelSettings
from worker.training import tables
from worker.training.examples import LabelledFile, describe_left_out

if TYPE_CHECKING:
    from worker.training.evaluate import Scored

SETTINGS = (
    *READING_SETTINGS,
    "min_confidence",
    "model",
    "engine",
    "device",
    "threads",
    "max_ticket_tokens",
    "expect_digest",
    "allow_pickle",
)
EXAMPLES = """\
  ticket-worker eval test.csv --model my-model --page report.html
  ticket-worker eval test.jsonl --model my-model --json
  ticket-worker eval test.jsonl --model my-model --against builtin"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser)
    parser.add_argument("--json", action="store_true", help="Print the figures as one object.")
    parser.add_argument("--page", type=Path, metavar="FILE", help="Also write a page with charts.")
    parser.add_argument(
        "--against",
        metavar="OLD",
        help="Show which labels differ from those of this model, such as `builtin`. The file "
        "then needs no labels.",
    )


def main(args: argparse.Namespace, settings: Settings) -> int:
    if args.page:
        pages.check_page_path(args.page, args.file)
    file = LabelledFile(args.file, settings.messages, args.label_field)
    has_truth = args.against is None or file.has_labels()
    # A wrong field says so before a model loads.
    file.examples(settings.model.cleaning(), need_labels=has_truth)

    from worker.training import evaluate

    scored, left_out = _score(file, settings.model, has_truth=has_truth, is_old=False)
    warn(_warnings(scored, left_out, None if has_truth else args.label_field))
    report = evaluate.overview(scored, left_out)
    if has_truth:
        report |= evaluate.figures(scored, settings.messages.min_confidence)
    if args.against is not None:
        old_settings = _old_settings(settings.model, args.against)
        old, _ = _score(file, old_settings, has_truth=has_truth, is_old=True)
        report["against"] = evaluate.comparison(scored, old, has_truth=has_truth)
    if args.page:
        from worker.training.page import write_evaluation

        write_evaluation(args.page, report, scored)
        warn([f"Wrote {args.page}. It quotes tickets, so share it as you would them."])
    if args.json:
        print(json.dumps(report))
    else:
        _show(report)
    return 0


def _score(
    file: LabelledFile, settings: ModelSettings, *, has_truth: bool, is_old: bool
) -> tuple["Scored", dict[str, list[int]]]:
    from worker.engines.load import load_classifier
    from worker.training.evaluate import score

    classifier = load_classifier(settings)
    examples = file.examples(classifier.cleaning, need_labels=has_truth)
    with progress() as bar:
        stage = f"Scoring with {one_line(classifier.identity.name)}"
        advance = StageProgress(bar)(stage, len(examples.rows))
        scored = score(classifier, examples.rows, advance, need_known_label=not is_old)
    return scored, examples.left_out


def _old_settings(settings: ModelSettings, name: str) -> ModelSettings:
    return dataclasses.replace(settings, model=name, expect_digest=None)


def _warnings(scored: "Scored", left_out: dict[str, list[int]], absent: str | None) -> list[str]:
    lines = describe_left_out(left_out)
    if absent:
        lines.append(f"No ticket has a label in {absent}, so the models are only compared.")
    if scored.unknown_labels:
        names = ", ".join(map(repr, scored.unknown_labels))
        lines.append(f"Tickets with a label that the model lacks count as mistakes: {names}.")
    return lines


def _show(report: dict[str, Any]) -> None:
    out = console()
    out.print(one_line(tables.introduction(report), 1000))
    for name, value in tables.headline(report).items():
        out.print(f"  {name:<18} {value:>6}", style="bold")
    for table in tables.tables(report):
        print_table(out, table)
