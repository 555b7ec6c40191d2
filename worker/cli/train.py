"""`train`: fit a model to labelled tickets."""

import argparse
import os
import shlex
from pathlib import Path
from typing import Any

from worker.cli.labelled import READING_SETTINGS, add_file_arguments, warn
from worker.cli.stages import StageProgress
from worker.errors import UsageError
from worker.reports.terminal import progress
from worker.settings import Settings
from worker.settings.cleaning import FOR_NEW_MODELS
from worker.training.dataset import prepare
from worker.training.examples import LabelledFile, describe_left_out
from worker.training.recipe import DEFAULT_ENCODER, DEFAULT_EPOCHS, Recipe

SETTINGS = (*READING_SETTINGS, "device", "threads", "max_ticket_tokens", "allow_pickle")
EXAMPLES = """\
  ticket-worker train tickets.jsonl --out my-model
  ticket-worker train export.csv --text-field Description --label-field Group --out my-model
  ticket-worker train tickets.jsonl --mode full --out my-model"""

# The options of full mode, with their lowest and highest values.
_TUNING_LIMITS = {"epochs": (1, 100), "learning_rate": (1e-7, 1e-2), "rank": (1, 256)}
_MAX_SEED = 2**32 - 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser)
    add = parser.add_argument
    add("--out", required=True, metavar="DIR", help="Where to write. Replaces an earlier model.")
    add("--name", help="The model's name in each label. Default: the folder's.")
    add(
        "--encoder",
        default=DEFAULT_ENCODER,
        metavar="NAME[@REVISION]|DIR",
        help="A BERT, DistilBERT, RoBERTa or XLM-R checkpoint. Default: all-MiniLM-L6-v2.",
    )
    add(
        "--store-encoder",
        action=argparse.BooleanOptionalAction,
        help="Copy the encoder into the folder, which then needs no network. Default: for any "
        "encoder but all-MiniLM-L6-v2, which the image holds.",
    )
    add(
        "--mode",
        choices=("quick", "full"),
        default="quick",
        help="`quick`, the default, fits a head. `full` also fine-tunes the encoder.",
    )
    add("--seed", type=int, default=0, metavar="N", help="For the split and the order. Default: 0.")
    add = parser.add_argument_group("Full mode").add_argument
    add("--epochs", type=int, metavar="N", help=f"Passes over the file. Default: {DEFAULT_EPOCHS}.")
    add(
        "--learning-rate",
        type=float,
        metavar="N",
        help="The peak. Default: 2e-4 for an encoder 384 wide, and 5e-5 for one 768 wide.",
    )
    add(
        "--rank",
        type=int,
        metavar="N",
        help="Store a change of this rank, a few MB, in place of the whole tuned encoder.",
    )


def main(args: argparse.Namespace, settings: Settings) -> int:
    recipe, out = _recipe(args), Path(args.out).expanduser()
    cleaning = settings.model.cleaning(FOR_NEW_MODELS)
    examples = LabelledFile(args.file, settings.messages, args.label_field).examples(cleaning)
    warn(describe_left_out(examples.left_out))
    data = prepare(examples.rows, recipe.seed)
    warn(data.warnings)

    from worker.training import fit

    _check_out(out, args.file)
    with progress() as bar:
        trained = fit.train(data, recipe, settings.model, StageProgress(bar))
    name = args.name or out.resolve().name
    fit.save(out, name, data, cleaning, trained, store_encoder=args.store_encoder)
    print(f"Fitted {len(data.labels):,} classes to {data.ticket_count:,} tickets.")
    print(_validation(trained.notes["validation"]))
    print(f"Wrote {out}. Use it with --model {shlex.quote(str(out))}")
    return 0


def _recipe(args: argparse.Namespace) -> Recipe:
    tuning = {name: value for name in _TUNING_LIMITS if (value := getattr(args, name)) is not None}
    for name, value in tuning.items():
        flag, (low, high) = "--" + name.replace("_", "-"), _TUNING_LIMITS[name]
        if args.mode != "full":
            raise UsageError(f"{flag} needs --mode full.")
        if not low <= value <= high:
            raise UsageError(f"{flag}: expected {low:g} to {high:g}, got {value:g}")
    unpublished = Path(args.encoder).expanduser().is_dir() or (
        args.mode == "full" and not args.rank
    )
    if args.store_encoder is False and unpublished:
        raise UsageError(
            "--no-store-encoder needs an encoder from Hugging Face, and with --mode full a --rank."
        )
    if not 0 <= args.seed <= _MAX_SEED:
        raise UsageError(f"--seed: expected 0 to {_MAX_SEED}, got {args.seed}")
    return Recipe(args.encoder, args.mode, args.seed, **tuning)


def _check_out(out: Path, file: str) -> None:
    """Before the long work, so that none of it is lost."""
    from worker.models.folder import check_writable

    check_writable(out)
    place = out.resolve()
    if Path.cwd().is_relative_to(place) or Path(file).resolve().is_relative_to(place):
        raise UsageError(
            f"--out {out} is replaced whole, and holds the input or the current folder. Name a "
            "folder of its own."
        )
    parent = next(folder for folder in place.parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UsageError(f"Cannot write {out}: {parent} is not a folder that you may write to.")


def _validation(figures: dict[str, Any] | None) -> str:
    if figures is None:
        return "There were too few distinct tickets to validate on, so confidence is uncalibrated."
    return (
        f"On {figures['tickets']:,} held out: accuracy {figures['accuracy']:.1%}, macro F1 "
        f"{figures['macro_f1']:.3f}, calibration error {figures['ece']:.3f}."
    )
