"""Training from start to end: embed, perhaps fine-tune, fit the heads, write the folder."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from worker import __version__
from worker.config.commands import DEFAULT_ENCODER, TAIL_SHARE, TrainOptions
from worker.config.settings import ModelSettings
from worker.models.checkpoint import Checkpoint, conventions_of, open_checkpoint
from worker.models.files import ENCODER_FOLDER, naming_failures
from worker.models.folder import Delta, Manifest, write_folder
from worker.models.locate import TOKENIZER_FILES
from worker.models.scores import NamedHead, Scoring
from worker.models.weights import Familiarity
from worker.progress import advance, begin
from worker.text.language import common_languages
from worker.training import finetune, metrics
from worker.training.cascade import fit_cascade, untempered
from worker.training.dataset import FOLDS, NEVER_HELD_OUT, Dataset, Task
from worker.training.embeddings import embedded, embedded_once
from worker.training.familiarity import fit_familiarity
from worker.training.head import (
    LEAST_VALIDATION,
    LOOSENESS,
    USUAL_LOOSENESS,
    Backlog,
    Fitted,
    LinearHead,
    Truth,
    fit_temperature,
    log_losses,
    regress,
    stacked,
)

_ENOUGH_VALIDATION = 2000
_ENOUGH_FOR_A_THRESHOLD = 20_000
_MAX_KEPT_FROM_TUNING = 600


class Trainer:
    """Call `fit`, then `save`. Its tensors have a row for each text, and then for the backlog."""

    def __init__(self, data: Dataset, recipe: TrainOptions, settings: ModelSettings) -> None:
        self._data, self._recipe, self._settings = data, recipe, settings
        with naming_failures(recipe.encoder):
            self._base = base = open_checkpoint(recipe.encoder, allow_pickle=settings.allow_pickle)
            self._conventions = own = conventions_of(base, recipe.pooling, recipe.prompt)
        # The default encoder declares half of the tokens that it can read.
        is_overruled = settings.max_ticket_tokens or base.location.pinned == DEFAULT_ENCODER
        self._max_tokens = settings.token_limit(base.max_tokens) if is_overruled else own.max_tokens
        self._tail_share = 1.0 if base.keeps_end else TAIL_SHARE
        self._tokenizer = base.tokenizer(self._max_tokens, self._tail_share, own.prompt)
        backlog = data.backlog or []
        self._tickets = self._tokenizer.tokenize(data.texts + backlog)[0]
        self._truths = [_truth(task, len(self._tickets)) for task in data.tasks]
        self._folds = torch.cat([torch.tensor(data.folds), torch.arange(len(backlog)) % FOLDS])

    def fit(self) -> dict[str, Any]:
        """Gives the manifest's notes."""
        self._use(self._base, {})
        mode, frozen, seen = self._recipe.mode, self._rows, torch.arange(len(self._data.texts))
        if mode != "quick":
            seen = self._keep_from_tuning()
            self._tune(frozen, seen)
        self._heads = [self._fit_head(number) for number in range(len(self._truths))]
        self._familiarity = self._fit_familiarity(None if mode == "quick" else self._folds == 0)
        self._cascade = None
        if self._settings.cascade:
            spans, unknown_id = self._scoring().spans, self._tokenizer.unknown_id
            self._cascade = fit_cascade(
                self._tickets, self._rows, self._folds, self._heads, spans, unknown_id
            )
        if mode == "contrastive" and len(seen) < len(self._data.texts):
            self._tune_on_all(frozen, seen)
        target = self._recipe.target_precision or metrics.DEFAULT_PRECISION
        self.threshold = metrics.choose_threshold(self._heads[0].outcome, target)
        return self._notes()

    def save(self, path: Path, replacing: str, **described: Any) -> None:
        """`described` holds the manifest's keys that say how the tickets were read."""
        data, conventions, store = self._data, self._conventions, self._recipe.store_encoder
        published_as = self._base.location.pinned if self._checkpoint is self._base else None
        # Unless told, it stores any encoder but the built-in model's, which the image holds.
        if store or (store is None and published_as != DEFAULT_ENCODER):
            published_as = None
        first, *additional = (scoring := self._scoring()).heads
        manifest = Manifest(
            labels=first.labels,
            encoder=published_as,
            max_tokens=self._max_tokens,
            tail_share=self._tail_share,
            pooling=conventions.pooling,
            prompt=conventions.prompt,
            normalize=True,
            temperature=first.temperature,
            multi_label=first.multi_label,
            languages=common_languages(data.texts[: data.ticket_count] + (data.backlog or [])),
            heads=tuple(additional),
            min_confidence=self.threshold.min_confidence,
            **described,
        )
        write_folder(
            path,
            manifest,
            [stacked([fitted.head for fitted in self._heads])],
            delta=self._delta,
            familiarity=self._familiarity,
            first_stage=untempered(self._cascade.stage, scoring.spans) if self._cascade else None,
            fill=None if published_as else partial(_store_encoder, self._checkpoint),
            replacing=replacing,
        )

    def _scoring(self) -> Scoring:
        pairs = zip(self._data.tasks, self._heads, strict=True)
        heads = (NamedHead(x.name, x.labels, one.temperature, x.multi_label) for x, one in pairs)
        return Scoring(tuple(heads))

    def _use(self, checkpoint: Checkpoint, delta: Delta) -> None:
        """The heads are fitted to the encoder as it will be stored, rounding and all."""
        self._checkpoint, self._delta, stored = checkpoint, delta, checkpoint.with_delta(delta)
        # The same backlog comes back with each round of labels.
        embed = embedded if self._data.backlog is None else embedded_once
        self._rows = embed(stored, self._conventions.pooling, self._tickets, self._settings)
        self._backlog = Backlog(self._rows[len(self._data.texts) :]) if self._data.backlog else None

    def _regress(self, number: int, looseness: float, without: int | None = None) -> LinearHead:
        truth = self._truths[number]
        if without is not None:
            truth = replace(truth, known=truth.known & (self._folds != without))
        return regress(self._rows, truth, looseness, None if number else self._backlog)

    def _fit_head(self, number: int) -> Fitted:
        """Choose the penalty and the temperature on held-out tickets, then fit on all of them."""
        truth, fit = self._truths[number], cache(partial(self._regress, number))
        masks = [truth.known & (self._folds == fold) for fold in range(FOLDS)]
        folds = tried = _enough(masks, _ENOUGH_VALIDATION)
        if sum(int(masks[fold].sum()) for fold in folds) < LEAST_VALIDATION:
            return Fitted(truth, fit(USUAL_LOOSENESS), partial(fit, USUAL_LOOSENESS))
        if number == 0 and self._recipe.target_precision:  # more tickets need less margin
            folds = _enough(masks, _ENOUGH_FOR_A_THRESHOLD)
        # A fit with the backlog takes too long to try each penalty.
        choices = (USUAL_LOOSENESS,) if number == 0 and self._backlog else LOOSENESS
        name = f" {self._data.tasks[number].name}" if len(self._truths) > 1 else ""
        begin(f"Fitting the head{name}", len(choices) * len(tried) + len(folds))

        def unseen(folds: list[int], looseness: float) -> tuple[Tensor, Tensor]:
            logits = []
            for fold in folds:
                logits.append(fit(looseness, fold).logits(self._rows[masks[fold]]))
                advance()
            return torch.cat(logits), torch.cat([truth.marks[masks[fold]] for fold in folds])

        trials = []
        for looseness in choices:
            logits, marks = unseen(tried, looseness)
            temperature = fit_temperature(logits, marks, truth.multi_label)
            loss = float(log_losses(logits / temperature, marks.float(), truth.multi_label).mean())
            trials.append((loss, looseness, temperature))
        _, looseness, temperature = min(trials)
        head, (logits, marks) = fit(looseness), unseen(folds, looseness)
        outcome = head.graded(head.scores_of(logits / temperature), marks)
        return Fitted(truth, head, partial(fit, looseness), looseness, temperature, outcome, folds)

    def _with_guesses(self, head: LinearHead) -> Tensor:
        """The first head's marks, with this one's answers for the backlog."""
        count = len(self._data.texts)
        guesses = head.answers(head.scores(self._rows[count:]))
        return torch.cat([self._truths[0].marks[:count], guesses])

    def _fit_familiarity(self, unseen: Tensor | None) -> Familiarity | None:
        return fit_familiarity(self._rows, self._with_guesses(self._heads[0].head), unseen)

    def _keep_from_tuning(self) -> Tensor:
        """Gives the places of the texts to tune on. The rest become fold 0, and no other is left.

        They are a fold or two, or for each head a sample of them.
        """
        folds = self._folds[: len(self._data.texts)]
        last = 1 if self._recipe.mode == "contrastive" else 0
        kept = ((folds == 0) | (folds == last)).nonzero().flatten()
        rng = torch.Generator().manual_seed(self._recipe.seed)
        kept = kept[torch.randperm(len(kept), generator=rng)]
        most = _ENOUGH_VALIDATION if self._recipe.target_precision else _MAX_KEPT_FROM_TUNING
        folds[:] = NEVER_HELD_OUT
        for truth in self._truths:
            folds[kept[truth.known[kept]][:most]] = 0
        return folds.nonzero().flatten()

    def _tune(self, frozen: Tensor, places: Tensor) -> None:
        recipe, truths = self._recipe, self._truths
        if self._backlog and not self._data.ticket_count:
            head = self._regress(0, USUAL_LOOSENESS)
            places = torch.cat([places, len(places) + self._backlog.surest(head, recipe.seed)])
            marks = self._with_guesses(head)
            truths = [Truth(marks, marks.any(dim=1), multi_label=False)]
        kind = finetune.Contrasting if recipe.mode == "contrastive" else finetune.Classifying
        objectives = [kind(frozen[places], truth.take(places)) for truth in truths]
        network = finetune.Network(self._base, self._conventions.pooling, objectives)
        self._use(*network.tune(self._tickets.take(places).rows(), recipe, self._settings.device))

    def _tune_on_all(self, frozen: Tensor, seen: Tensor) -> None:
        """Few labels leave none to spare, and so no ticket to validate the result on.

        More tuning steepens a head, which would let more tickets past the threshold than were
        tested. So each is tempered to be as steep as before on the tickets that both have `seen`.
        """
        validated = self._rows
        self._tune(frozen, torch.arange(len(self._data.texts)))
        for number, fitted in enumerate(self._heads):
            before = fitted.head.logits(validated[seen]).std(dim=0).mean()
            fitted.head = self._regress(number, fitted.looseness)
            after = fitted.head.logits(self._rows[seen]).std(dim=0).mean()
            fitted.temperature = round(fitted.temperature * float(after / before), 3)
        if self._familiarity and (whole := self._fit_familiarity(None)):
            self._familiarity = replace(whole, min_similarity=self._familiarity.min_similarity)

    def _notes(self) -> dict[str, Any]:
        notes: dict[str, Any] = {
            "trained_with": f"ticket-worker {__version__}",
            "base": self._base.location.pinned or self._base.location.name,
            **self._recipe.summary(),
            "tickets": self._data.ticket_count,
            "validation": _figures(self._heads[0].outcome),
            "threshold": asdict(self.threshold),
        }
        if self._cascade:
            notes["cascade"] = self._cascade.notes
        if self._data.backlog is not None:
            notes["unlabelled"] = len(self._data.backlog)
        if additional := list(zip(self._data.tasks, self._heads, strict=True))[1:]:
            notes["heads"] = {
                task.name: {"tickets": task.ticket_count, "validation": _figures(fitted.outcome)}
                for task, fitted in additional
            }
        return notes


def _truth(task: Task, count: int) -> Truth:
    marks, known = np.zeros((count, len(task.labels)), bool), np.zeros(count, bool)
    for row, classes in enumerate(task.classes):
        if classes is not None:
            marks[row, classes] = known[row] = True
    return Truth(torch.from_numpy(marks), torch.from_numpy(known), task.multi_label)


def _enough(folds: Sequence[Tensor], tickets: int) -> list[int]:
    """A small file has every ticket held out in turn, and a large one needs only some."""
    sizes = [int(fold.sum()) for fold in folds]
    return [n for n, size in enumerate(sizes) if size and sum(sizes[:n]) < tickets]


def _figures(outcome: metrics.Graded | None) -> dict[str, float] | None:
    if outcome is None:
        return None
    figures = {name: round(value, 4) for name, value in metrics.headline(outcome).items()}
    return {"tickets": len(outcome.best), **figures}


def _store_encoder(checkpoint: Checkpoint, draft: Path) -> None:
    folder = draft / ENCODER_FOLDER
    folder.mkdir()
    for name in ("config.json", *TOKENIZER_FILES):
        if (checkpoint.location.path / name).is_file():
            shutil.copyfile(checkpoint.location.path / name, folder / name)
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in checkpoint.tensors.items()}
    (folder / "model.safetensors").write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
