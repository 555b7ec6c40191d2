"""The accuracy of `train`, scored by `eval` on the `auto` engine.

python -m benchmarks.accuracy banking77 FOLDER [--per-class 10] [--mode full]
python -m benchmarks.accuracy clinc150 FOLDER [--target-precision 0.95]
python -m benchmarks.accuracy multidogo FOLDER
python -m benchmarks.accuracy nlupp banking.jsonl
python -m benchmarks.accuracy cfpb COMPLAINTS.csv
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.common import describe_hardware

_CFPB_TEST_SHARE = 0.25
_NLUPP_TEST_FOLDS = 4  # of 20

Row = dict[str, Any]


def ticket_worker(*arguments: object) -> str:
    command = [sys.executable, "-m", "worker", *map(str, arguments)]
    finished = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if finished.returncode:
        raise SystemExit(finished.returncode)
    return finished.stdout


def evaluate(file: Path, *options: object) -> dict[str, Any]:
    report = json.loads(ticket_worker("eval", file, "--json", *options))
    shown = _figures(report) | {
        key: report[key] for key in ("threshold", "all_heads") if report.get(key)
    }
    if heads := report.get("heads"):
        shown["heads"] = {name: _figures(part) for name, part in heads.items()}
    return shown | {"model": report["model"]}


def _figures(report: dict[str, Any]) -> dict[str, Any]:
    return {key: round(report[key], 4) for key in ("tickets", "accuracy", "macro_f1", "ece")}


def train_and_evaluate(
    train: Path, test: Path, label_fields: list[str], args: argparse.Namespace
) -> dict[str, Any]:
    model, field = args.keep or args.scratch / "model", [f"--label-field={f}" for f in label_fields]
    options = ["--mode", args.mode, "--seed", args.seed]
    options += ["--target-precision", args.target_precision] if args.target_precision else []
    started_s, cpu_before_s = time.monotonic(), _children_cpu_s()
    ticket_worker("train", train, *field, "--out", model, *options)
    cost = {
        "train_s": round(time.monotonic() - started_s),
        "train_cpu_s": round(_children_cpu_s() - cpu_before_s),
    }
    notes = json.loads((model / "ticket-model.json").read_bytes())["notes"]
    return evaluate(test, *field, "--model", model) | cost | {"training": notes}


def banking77(args: argparse.Namespace) -> dict[str, Any]:
    train = args.data / "train.csv"
    if args.per_class:
        classes = _shuffled_classes(train, "category", args.seed)
        rows = [row for group in classes for row in group[: args.per_class]]
        train = _write(args.scratch / "train.jsonl", rows)
    return train_and_evaluate(train, args.data / "test.csv", ["category"], args)


def cfpb(args: argparse.Namespace) -> dict[str, Any]:
    train_rows, test_rows = [], []
    for group in _shuffled_classes(args.data, "product", args.seed):
        cut = round(len(group) * _CFPB_TEST_SHARE)
        test_rows += group[:cut]
        train_rows += group[cut:]
    seen = {row["text"] for row in train_rows}
    train = _write(args.scratch / "train.jsonl", train_rows)
    test = _write(args.scratch / "test.jsonl", [r for r in test_rows if r["text"] not in seen])
    return train_and_evaluate(train, test, ["product"], args)


def clinc150(args: argparse.Namespace) -> dict[str, Any]:
    return train_and_evaluate(args.data / "train.jsonl", args.data / "test.jsonl", ["label"], args)


def multidogo(args: argparse.Namespace) -> dict[str, Any]:
    """Each label is `trade/intent`, which makes two heads."""
    heads, files = ["trade", "intent"], []
    for name in ("train.jsonl", "test.jsonl"):
        rows = _read(args.data / name)
        rows = [row | dict(zip(heads, row["label"].split("/"), strict=True)) for row in rows]
        files.append(_write(args.scratch / name, rows))
    return train_and_evaluate(*files, heads, args)


def nlupp(args: argparse.Namespace) -> dict[str, Any]:
    rows = _read(args.data)
    train_rows = [row for row in rows if row["fold"] >= _NLUPP_TEST_FOLDS]
    train = _write(args.scratch / "train.jsonl", train_rows)
    test = _write(args.scratch / "test.jsonl", [r for r in rows if r["fold"] < _NLUPP_TEST_FOLDS])
    return train_and_evaluate(train, test, ["label"], args)


def _shuffled_classes(path: Path, label_field: str, seed: int) -> list[list[Row]]:
    classes: dict[str, list[Row]] = defaultdict(list)
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            classes[row[label_field]].append(row)
    dice = random.Random(seed)
    return [dice.sample(rows, len(rows)) for rows in classes.values()]


def _read(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _write(path: Path, rows: list[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def _children_cpu_s() -> float:
    times = os.times()
    return times.children_user + times.children_system


def main() -> None:
    cases = {case.__name__: case for case in (banking77, cfpb, clinc150, multidogo, nlupp)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="case", required=True)
    for name in cases:
        command = commands.add_parser(name)
        command.add_argument("data", type=Path)
        command.add_argument("--mode", choices=("quick", "full"), default="quick")
        command.add_argument("--seed", type=int, default=0)
        command.add_argument("--target-precision", type=float)
        command.add_argument("--keep", type=Path, metavar="DIR", help="Keep the model here.")
        if name == "banking77":
            command.add_argument("--per-class", type=int, help="Train on this many of each class.")
    args = parser.parse_args()
    if not args.data.exists():
        parser.error(f"{args.data} does not exist")
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = Path(scratch)
        results = cases[args.case](args)
    print(json.dumps({**results, "hardware": describe_hardware()}, indent=2))


if __name__ == "__main__":
    main()
