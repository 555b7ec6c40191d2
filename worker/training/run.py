"""`train` from a file to a folder, as the command and the Python API both do it."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from worker.errors import UsageError
from worker.models.trained_fields import TrainedFields
from worker.settings import Settings
from worker.settings.cleaning import FOR_NEW_MODELS
from worker.training.backlog import corrected, corrections_of
from worker.training.classes import Classes
from worker.training.dataset import Dataset, prepare
from worker.training.examples import DEFAULT_LABEL_FIELD, LabelledFile, describe_left_out
from worker.training.precision import Threshold, tickets_needed
from worker.training.recipe import Recipe

if TYPE_CHECKING:
    from worker.training.fit import Stages

_BACKLOG_WORTH_TUNING_ON = 1000  # tickets
UNCHECKED = (
    "The model's confidence is unchecked until there are labels to check it on. "
    "`ticket-worker suggest` picks the tickets to label."
)


def train_to_folder(
    file: LabelledFile,
    out: Path,
    name: str | None,
    recipe: Recipe,
    settings: Settings,
    stages: "Stages",
    warn: Callable[[Iterable[str]], None],
    classes: Classes | None = None,
) -> tuple[Dataset, dict[str, Any]]:
    """Gives what it was fitted on, and the manifest's notes."""
    cleaning = settings.model.cleaning(FOR_NEW_MODELS)
    if classes and recipe.label_fields[0] in recipe.multi_label:
        raise UsageError("--classes gives a ticket one class. Drop it, or --multi-label.")
    is_corrected = bool(settings.corrections.corrections)
    examples = file.examples(cleaning, need_labels=not (classes or is_corrected))
    warn(describe_left_out(examples.left_out))
    rows = examples.rows
    if is_corrected:
        corrections = corrections_of(file, settings, cleaning)
        rows = corrected(rows, corrections, file)
        warn(corrections.warnings())
    data = prepare(rows, recipe.seed, recipe.label_fields, recipe.multi_label, classes)
    warn(data.warnings)
    recipe = _settled(recipe, data)

    from worker.training import fit  # a wrong file says so before torch loads

    check_out(out, file.name)
    trained = fit.train(data, recipe, settings.model, stages)
    name = name or out.resolve().name
    label_field = file.label_fields[0]
    fields = TrainedFields(
        file.text_fields, None if label_field == DEFAULT_LABEL_FIELD else label_field
    )
    fit.save(out, name, data, cleaning, trained, fields, store_encoder=recipe.store_encoder)
    if trained.threshold and not trained.threshold.supported:
        warn([_unsupported(trained.threshold)])
    return data, trained.notes


def _settled(recipe: Recipe, data: Dataset) -> Recipe:
    """With no labels, the encoder is tuned on guesses, which one pass makes the most of."""
    if data.ticket_count:
        return recipe
    if recipe.mode != "quick":
        raise UsageError(f"--mode {recipe.mode} needs labelled tickets. Start without it.")
    may_tune = recipe.self_training and recipe.store_encoder is not False
    if may_tune and len(data.backlog or ()) >= _BACKLOG_WORTH_TUNING_ON:
        return replace(recipe, mode="contrastive", epochs=1)
    return recipe


def check_out(out: Path, *files: str) -> None:
    """Before the long work, so that none of it is lost."""
    from worker.models.folder import check_writable

    check_writable(out)
    place = out.resolve()
    if any(Path(path).resolve().is_relative_to(place) for path in (".", *files)):
        raise UsageError(
            f"--out {out} is replaced whole, and holds the input or the current folder. Name a "
            "folder of its own."
        )
    parent = next(folder for folder in place.parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UsageError(f"Cannot write {out}: {parent} is not a folder that you may write to.")


def _unsupported(threshold: Threshold) -> str:
    target, needed = threshold.target_precision, tickets_needed(threshold.target_precision)
    if threshold.tickets:
        cause = f"{threshold.tickets:,} held-out tickets show {threshold.best_supported:g} at most"
    else:
        cause = "there are too few distinct tickets to validate on"
    if threshold.tickets < needed:
        cause += f", and it takes {needed:,} even with no mistake"
    return (
        f"The data cannot support --target-precision {target:g}: {cause}. The model's threshold is "
        "1, so its labels need review unless --min-confidence is given. Label more tickets, fix "
        "wrong labels, or lower the target."
    )
