"""Engines against their peers: speed, agreement with fp32, and the effect of batch-mates.

Every contender gets the same checkpoint, tickets and cores. Tokenizing is timed, rounds are
interleaved, and no answer is reused in a timed round.
"""

import argparse
import importlib.util
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.common import SST2, add_corpus_argument, describe_hardware, read_corpus, write_json
from benchmarks.engines import report
from benchmarks.engines.contenders import CONTENDERS
from benchmarks.engines.measure import measure, say
from benchmarks.engines.random_model import write_random_model
from benchmarks.engines.task import Task
from worker.config.settings import ModelSettings
from worker.engines.hardware import limited_threads, usable_cores
from worker.errors import StopError
from worker.models.model import open_model

_CALIBRATION_TICKETS = 128
_BUILTIN = "built-in"


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks engines", description=__doc__)
    add = parser.add_argument
    add_corpus_argument(parser)
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--model", action="append", help=f"Default: {SST2} and {_BUILTIN}.")
    models.add_argument("--random-weights", action="store_true", help="Needs no network.")
    add("--only", action="append", choices=[contender.name for contender in CONTENDERS])
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--threads", type=int, default=usable_cores())
    add("--tickets", type=int, help="Timed in each round. Default: 200, or 2,800 on a GPU.")
    add("--scored-tickets", type=int, default=600, help="Compared with fp32.")
    add("--rounds", type=int, default=3, help="0 only converts, tunes and scores the peers.")
    add("--out", type=Path, default=Path("build/engines.json"), help="The chart goes beside it.")
    args = parser.parse_args(argv)
    if args.tickets is None:
        args.tickets = 200 if args.device == "cpu" else 2800
    if min(args.tickets, args.scored_tickets, args.threads) < 1 or args.rounds < 0:
        parser.error("counts must be above zero")
    return args


def run_model(name: str, texts: list[str], args: argparse.Namespace) -> dict:
    settings = ModelSettings(None if name == _BUILTIN else name, "auto", args.device, args.threads)
    model = open_model(settings)
    calibration, _ = model.tokenizer.tokenize(texts[-_CALIBRATION_TICKETS:])
    task = Task(settings, model, args.device, args.threads, calibration)
    contenders = [c for c in CONTENDERS if not args.only or c.name in args.only]
    result = measure(
        task, contenders, texts[: args.tickets], texts[: args.scored_tickets], args.rounds
    )
    result["ratios"] = report.ratios(result["engines"])
    print(report.table(result), flush=True)
    return result


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    needed = max(args.tickets, args.scored_tickets) + _CALIBRATION_TICKETS
    texts = read_corpus(args.corpus)
    if len(texts) < needed:
        raise SystemExit(f"This needs {needed} tickets, and {args.corpus} has {len(texts)}.")
    with tempfile.TemporaryDirectory() as scratch, limited_threads(args.threads):
        names = args.model or [SST2, _BUILTIN]
        if args.random_weights:
            names = [str(write_random_model(Path(scratch) / "random-distilbert", texts))]
        models = [run_model(name, texts, args) for name in names]
    if not all(model["engines"] for model in models):
        return 0
    hardware = describe_hardware(["torch", "nncf", *(c.package for c in CONTENDERS)])
    if args.device != "cpu":
        hardware["gpu"] = torch.cuda.get_device_name(args.device)
    results = {"format": 1, "hardware": hardware, "threads": args.threads, "models": models}
    write_json(args.out, results)
    say(f"Wrote {args.out}")
    if importlib.util.find_spec("matplotlib"):
        report.draw(results, args.out.with_suffix(".svg"))
    else:
        say("No chart: matplotlib is not installed.")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except StopError as error:
        sys.exit(str(error))
