"""`train` from a file to a folder, as the command and the Python API both do it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from worker.config.commands import Mode, TrainOptions
from worker.config.settings import FOR_NEW_MODELS, Settings
from worker.errors import StopError, UsageError
from worker.models.folder import check_out, is_model_folder
from worker.progress import warn
from worker.training.corrections import corrected, corrections_of
from worker.training.dataset import Dataset, prepare, read_classes
from worker.training.examples import DEFAULT_LABEL_FIELD, LabelledFile

_BACKLOG_WORTH_TUNING_ON = 1000  # tickets
# Unasked, contrastive mode runs where it gains most, can be validated, and takes minutes at most.
_FEW_LABELS_A_CLASS = 20
_FEWEST_TO_TUNE_ON = 200  # tickets
_MOST_TO_TUNE_ON = 250_000  # characters
UNCHECKED = (
    "The model's confidence is unchecked until there are labels to check it on. "
    "`ticket-worker suggest` picks the tickets to label."
)


def train_to_folder(recipe: TrainOptions, settings: Settings) -> tuple[Dataset, dict[str, Any]]:
    """Gives what it was fitted on, and the manifest's notes."""
    out = Path(recipe.out)
    classes = read_classes(recipe.classes) if isinstance(recipe.classes, str) else recipe.classes
    file = LabelledFile(recipe.file, settings.messages, recipe.named_label_fields)
    cleaning = settings.model.cleaning(FOR_NEW_MODELS)
    if classes and recipe.label_field[0] in recipe.multi_label:
        raise UsageError("--classes gives a ticket one class. Drop it, or --multi-label.")
    is_corrected = bool(settings.corrections.corrections)
    need_labels = not (classes or is_corrected)
    examples = file.examples(cleaning, need_labels=need_labels, classes=classes or ())
    warn(examples.warnings())
    rows = examples.rows
    if is_corrected:
        corrections = corrections_of(file, settings, cleaning)
        rows = corrected(rows, corrections, file)
        warn(corrections.warnings())
    data = prepare(rows, recipe.seed, recipe.label_field, recipe.multi_label, classes)
    warn(data.warnings)
    recipe = _settled(recipe, data)

    # A wrong file has said so by now, before torch loads.
    import torch

    from worker.engines.hardware import limited_threads
    from worker.training.fit import Trainer

    replacing = check_out(out, file.name, *settings.corrections.corrections)
    if is_model_folder(Path(recipe.encoder)):
        raise UsageError(
            f"--encoder {recipe.encoder} is a trained model. Name a pretrained encoder, and train "
            "it on the old tickets and the new ones together."
        )
    try:
        with limited_threads(settings.model.threads):
            trainer = Trainer(data, recipe, settings.model)
            notes = trainer.fit()
    except torch.OutOfMemoryError:
        raise StopError(
            "The device ran out of memory. Lower --max-ticket-tokens, or use --device cpu."
        ) from None
    label_field = file.label_fields[0]
    trainer.save(
        out,
        replacing,
        name=recipe.name or out.resolve().name,
        cleaning=cleaning,
        notes=notes,
        text_fields=file.text_fields,
        label_field=None if label_field == DEFAULT_LABEL_FIELD else label_field,
    )
    if recipe.target_precision and not (threshold := trainer.threshold).supported:
        shortfall = (
            f"{threshold.tickets:,} held-out tickets cannot show --target-precision "
            f"{threshold.target_precision:g}, so the threshold of {threshold.min_confidence:g} "
            "rests on the model's calibration."
        )
        warn([f"{shortfall} Label more tickets, fix wrong labels, or lower the target."])
    return data, notes


def _settled(recipe: TrainOptions, data: Dataset) -> TrainOptions:
    """With the mode that suits the data, unless one was given."""
    may_tune = recipe.store_encoder is not False
    if data.ticket_count:
        chosen: Mode = "contrastive" if may_tune and _has_few_labels(data) else "quick"
        return replace(recipe, mode=recipe.mode or chosen)
    if recipe.mode not in (None, "quick"):
        raise UsageError(f"--mode {recipe.mode} needs labelled tickets. Start without it.")
    if may_tune and recipe.self_training and len(data.backlog or ()) >= _BACKLOG_WORTH_TUNING_ON:
        return replace(recipe, mode="contrastive", epochs=1)  # one pass makes the most of guesses
    return replace(recipe, mode="quick")


def _has_few_labels(data: Dataset) -> bool:
    """Rounds of labelling a backlog do not count: they rely on its cached embeddings."""
    first = data.tasks[0]
    return (
        not (data.backlog or first.multi_label)
        and _FEWEST_TO_TUNE_ON <= first.ticket_count <= _FEW_LABELS_A_CLASS * len(first.labels)
        and sum(map(len, data.texts)) <= _MOST_TO_TUNE_ON
    )
