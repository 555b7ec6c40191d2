"""`learn`: fit a model to its corrections, and keep the result only if it is better."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from worker.cli.labelled import warn
from worker.cli.stages import StageProgress
from worker.reports.terminal import one_line, progress
from worker.settings import Settings
from worker.training.recipe import JOIN_SETTINGS

SETTINGS = JOIN_SETTINGS
EXAMPLES = """\
  ticket-worker learn --model my-model --out my-model
  ticket-worker learn --corrections fixed.xlsx --out new-model
  ticket-worker learn --model my-model --out candidate --json"""

_VERDICTS = {
    "better": "Refitted: the gain is more than noise.",
    "too_few": "Kept: too few new corrections to judge by.",
    "noise": "Kept: tickets that are alike were not corrected alike. Check the corrections' IDs.",
    "forgets": "Kept: it would change too much that it was sure of. If the classes have changed "
    "their meaning, use `train`.",
    "not_better": "Kept: no gain beyond noise.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        required=True,
        metavar="DIR",
        help="Where to write a better model. One that is there moves to DIR.previous.",
    )
    parser.add_argument("--name", help="The model's name in each label. Default: the folder's.")
    parser.add_argument("--json", action="store_true", help="Print the result as one object.")


def main(args: argparse.Namespace, settings: Settings) -> int:
    from worker.training.learning.run import learn

    with progress() as bar:
        result = learn(settings, Path(args.out).expanduser(), args.name, StageProgress(bar), warn)
    if args.json:
        print(json.dumps(result))
    else:
        for line in _summary(result):
            print(one_line(line, 1000))
    return 0


def _summary(result: dict[str, Any]) -> Iterator[str]:
    yield f"Corrections to learn from: {result['corrections']:,}."
    for name, head in result["heads"].items():
        if head["corrections"]:
            prefix = f"{name}: " if len(result["heads"]) > 1 else ""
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
        estimate = head["estimate"]
        yield f"On held-out corrections: old {held_out['old']:.1%}, new {held_out['new']:.1%}."
        yield (
            f"Estimated on all tickets: old {estimate['old']:.1%}, new {estimate['new']:.1%}, "
            f"give or take {head['margin']:.1%}."
        )
    yield _VERDICTS[head["reason"]]
