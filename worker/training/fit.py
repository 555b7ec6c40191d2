"""Training from start to end: embed, perhaps fine-tune, fit the head, write the folder."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import safetensors.torch
import torch
from torch import Tensor

from worker import __version__
from worker.engines.embedding import embed
from worker.engines.hardware import restoring_torch_threads, usable_cores
from worker.engines.protocol import Batch
from worker.errors import StopError, UsageError
from worker.models.checkpoint import Checkpoint, open_checkpoint
from worker.models.files import naming_failures
from worker.models.folder import ENCODER_FOLDER, Delta, Manifest, is_model_folder, write_folder
from worker.models.locate import TOKENIZER_FILES
from worker.models.scores import Scoring
from worker.models.tokenizing import limit_tokenizer_threads
from worker.settings.cleaning import Cleaning
from worker.settings.model import ModelSettings
from worker.text.language.detect import common_languages
from worker.training import finetune, metrics
from worker.training.dataset import FOLDS, Dataset
from worker.training.head import LOOSENESS, USUAL_LOOSENESS, FittedHead, fit_head, regress
from worker.training.recipe import DEFAULT_ENCODER, Recipe

# Given a stage's name and size, it returns what to call with each finished amount.
Stages: TypeAlias = Callable[[str, int], Callable[[int], None]]

_ENOUGH_VALIDATION = 2000  # tickets
_MAX_KEPT_FROM_TUNING = 600


@dataclass(frozen=True)
class Trained:
    checkpoint: Checkpoint  # what the delta applies to
    published_as: str | None  # NAME@COMMIT, if the hub holds exactly that checkpoint
    delta: Delta
    head: FittedHead
    max_tokens: int
    notes: dict[str, Any]


def train(data: Dataset, recipe: Recipe, settings: ModelSettings, stages: Stages) -> Trained:
    threads = settings.threads or usable_cores()
    limit_tokenizer_threads(threads)
    if is_model_folder(Path(recipe.encoder)):
        raise UsageError(
            f"--encoder {recipe.encoder} is a trained model. Name a pretrained encoder, and train "
            "it on the old tickets and the new ones together."
        )
    with naming_failures(recipe.encoder):
        checkpoint = open_checkpoint(recipe.encoder, allow_pickle=settings.allow_pickle)
    try:
        with restoring_torch_threads(threads):
            return _Trainer(data, recipe, settings, stages, checkpoint).run()
    except torch.OutOfMemoryError:
        raise StopError(
            "The device ran out of memory. Lower --max-ticket-tokens, or use --device cpu."
        ) from None


def save(
    path: Path,
    name: str,
    data: Dataset,
    cleaning: Cleaning,
    trained: Trained,
    *,
    store_encoder: bool | None = None,
) -> None:
    """Unless told, it stores any encoder but the built-in model's, which the image holds."""
    if store_encoder is None:
        store_encoder = trained.published_as != DEFAULT_ENCODER
    reference = None if store_encoder else trained.published_as
    manifest = Manifest(
        name=name,
        labels=data.labels,
        encoder=reference,
        max_tokens=trained.max_tokens,
        normalize=True,
        temperature=trained.head.temperature,
        cleaning=cleaning,
        languages=common_languages(data.texts[: data.ticket_count]),
        notes=trained.notes,
    )
    fill = None if reference else partial(_store_encoder, trained.checkpoint)
    write_folder(path, manifest, [trained.head.layer], delta=trained.delta, fill=fill)


class _Trainer:
    def __init__(
        self,
        data: Dataset,
        recipe: Recipe,
        settings: ModelSettings,
        stages: Stages,
        checkpoint: Checkpoint,
    ) -> None:
        self._data, self._recipe, self._settings, self._stages = data, recipe, settings, stages
        self._base = checkpoint
        self._token_limit = settings.token_limit(checkpoint.max_tokens)
        encoded = checkpoint.tokenizer(self._token_limit).encode(data.texts)
        self._tickets: Batch = [ticket.token_ids for ticket in encoded]
        self._classes, self._folds = torch.tensor(data.classes), torch.tensor(data.folds)

    def run(self) -> Trained:
        checkpoint, rows = self._base, self._embed(self._base)
        delta: Delta = {}
        if self._recipe.mode == "quick":
            held_out = self._cross_validation()
        else:
            held_out = [self._kept_from_tuning()]
            changes = self._fine_tune(rows, ~held_out[0])
            if self._recipe.rank:
                delta = finetune.low_rank(changes, self._recipe.rank)
            else:
                checkpoint = finetune.with_changes(checkpoint, changes)
            # The head is fitted to the encoder as it will be stored, rounding and all.
            rows = self._embed(checkpoint.with_delta(delta))
        advance = self._stages("Fitting the head", len(LOOSENESS) * len(held_out))
        head = fit_head(rows, self._classes, held_out, advance)
        published_as = checkpoint.location.pinned if checkpoint is self._base else None
        return Trained(checkpoint, published_as, delta, head, self._token_limit, self._notes(head))

    def _embed(self, checkpoint: Checkpoint) -> Tensor:
        device, threads = self._settings.device, self._settings.threads
        advance = self._stages("Embedding", len(self._tickets))
        rows = torch.tensor(embed(checkpoint, self._tickets, device, threads, advance))
        if not rows.isfinite().all():
            raise StopError(f"The encoder {checkpoint.location.name} gives values that overflow.")
        return rows

    def _cross_validation(self) -> list[Tensor]:
        """A small file has every ticket held out in turn, and a large one needs only some."""
        masks: list[Tensor] = []
        for fold in range(FOLDS):
            if sum(int(mask.sum()) for mask in masks) < _ENOUGH_VALIDATION:
                masks.append(self._folds == fold)
        return [mask for mask in masks if mask.any()]

    def _kept_from_tuning(self) -> Tensor:
        """One fold, or a sample of a large one: the encoder never learns from these."""
        fold = (self._folds == 0).nonzero().flatten()
        dice = torch.Generator().manual_seed(self._recipe.seed)
        chosen = fold[torch.randperm(len(fold), generator=dice)[:_MAX_KEPT_FROM_TUNING]]
        return torch.zeros_like(self._folds, dtype=torch.bool).index_fill(0, chosen, True)

    def _fine_tune(self, rows: Tensor, used: Tensor) -> dict[str, Tensor]:
        recipe, classes = self._recipe, self._classes[used]
        tickets = [self._tickets[index] for index in used.nonzero().flatten().tolist()]
        head = regress(rows[used], classes, USUAL_LOOSENESS)
        schedule = finetune.Schedule(recipe.epochs, recipe.learning_rate, recipe.seed)
        device = _device(self._settings.device)
        advance = self._stages(f"Fine-tuning on {device}", recipe.epochs * len(tickets))
        return finetune.fine_tune(self._base, head, tickets, classes, schedule, device, advance)

    def _notes(self, head: FittedHead) -> dict[str, Any]:
        notes: dict[str, Any] = {
            "trained_with": f"ticket-worker {__version__}",
            "base": self._base.location.pinned or self._base.location.name,
            **self._recipe.summary(),
            "tickets": self._data.ticket_count,
            "validation": None,
        }
        if head.validation:
            logits, truth = (part.numpy() for part in head.validation)
            outcome = metrics.single_label(Scoring(head.temperature)(logits), truth)
            figures = {name: round(value, 4) for name, value in metrics.headline(outcome).items()}
            notes["validation"] = {"tickets": len(truth), **figures}
        return notes


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return torch.device(name)


def _store_encoder(checkpoint: Checkpoint, draft: Path) -> None:
    folder = draft / ENCODER_FOLDER
    folder.mkdir()
    for name in ("config.json", *TOKENIZER_FILES):
        if (checkpoint.location.path / name).is_file():
            shutil.copyfile(checkpoint.location.path / name, folder / name)
    # Copies, because safetensors refuses tensors that share memory, as tied weights do.
    tensors = {name: tensor.contiguous().clone() for name, tensor in checkpoint.tensors.items()}
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
