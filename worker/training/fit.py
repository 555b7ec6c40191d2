"""Training from start to end: embed, perhaps fine-tune, fit the heads, write the folder."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor
from torch.nn import functional

from worker import __version__
from worker.config.commands import DEFAULT_ENCODER, TAIL_SHARE, TrainOptions
from worker.config.settings import ModelSettings
from worker.engines.choose import embed
from worker.engines.protocol import Batch
from worker.errors import StopError
from worker.models.checkpoint import Checkpoint, conventions_of, open_checkpoint
from worker.models.files import ENCODER_FOLDER, naming_failures
from worker.models.folder import Delta, Manifest, write_folder
from worker.models.locate import TOKENIZER_FILES
from worker.models.scores import NamedHead
from worker.models.tokens import TokenBatch
from worker.models.weights import Familiarity
from worker.progress import advance, begin
from worker.text.language import common_languages
from worker.training import cascade, finetune, metrics
from worker.training.backlog import Backlog
from worker.training.dataset import FOLDS, Dataset, Task
from worker.training.embedding_cache import embed_once
from worker.training.familiarity import fit_familiarity
from worker.training.head import (
    LOOSENESS,
    USUAL_LOOSENESS,
    LinearHead,
    Regression,
    fit_temperature,
    log_losses,
    marks_of,
    regress,
    stacked,
    ticket_weights,
)

_LEAST_VALIDATION = 20  # tickets; fewer say nothing of a penalty or a temperature
_ENOUGH_VALIDATION = 2000
_ENOUGH_FOR_A_THRESHOLD = 20_000
_MAX_KEPT_FROM_TUNING = 600


class _Truth(NamedTuple):
    classes: Tensor  # of each text, as `regress` takes them
    known: Tensor  # whether each text has an answer for this head


class _Fitted(NamedTuple):
    head: LinearHead
    temperature: float = 1.0
    looseness: float = USUAL_LOOSENESS
    outcome: metrics.Graded | None = None  # of the held-out tickets
    folds: Sequence[int] = ()  # that held those


class Trainer:
    """Call `fit`, then `save`."""

    def __init__(self, data: Dataset, recipe: TrainOptions, settings: ModelSettings) -> None:
        self._data, self._recipe, self._settings = data, recipe, settings
        self._head_without = cache(self._fit_without)  # the cascade needs them again
        with naming_failures(recipe.encoder):
            self._base = base = open_checkpoint(recipe.encoder, allow_pickle=settings.allow_pickle)
            self._conventions = own = conventions_of(base, recipe.pooling, recipe.prompt)
        # The default encoder declares half of the tokens that it can read.
        is_overruled = settings.max_ticket_tokens or base.location.pinned == DEFAULT_ENCODER
        self._max_tokens = settings.token_limit(base.max_tokens) if is_overruled else own.max_tokens
        self._tail_share = 1.0 if base.keeps_end else TAIL_SHARE
        tokenizer = base.tokenizer(self._max_tokens, self._tail_share, own.prompt)
        self._unknown_id = tokenizer.unknown_id
        tickets = tokenizer.tokenize(data.texts + (data.backlog or []))[0].rows()
        self._tickets, self._unlabelled = tickets[: len(data.texts)], tickets[len(data.texts) :]
        self._truths, self._folds = list(map(_truth, data.tasks)), torch.tensor(data.folds)

    def fit(self) -> dict[str, Any]:
        """Gives the manifest's notes."""
        mode, unseen = self._recipe.mode, None
        self._held_out = [self._folds == fold for fold in range(FOLDS)]
        self._use(self._base, {})
        frozen = self._rows
        if mode != "quick":
            self._held_out = [unseen := self._kept_from_tuning()]
            self._tune(frozen, ~unseen)
        self._heads = [self._fit_head(number) for number in range(len(self._truths))]
        self._familiarity = self._fit_familiarity(unseen)
        self._cascade = self._fit_cascade() if self._settings.cascade else None
        if mode == "contrastive" and self._held_out[0].any():
            self._tune_on_all(frozen, ~self._held_out[0])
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
        first, *additional = (
            NamedHead(task.name, task.labels, fitted.temperature, task.multi_label)
            for task, fitted in zip(data.tasks, self._heads, strict=True)
        )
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
        heads, stage = [fitted.head for fitted in self._heads], None
        if self._cascade:
            temperatures = [fitted.temperature for fitted in self._heads]
            stage = self._cascade.stage.scaled(cascade.by_class(temperatures, heads))
        write_folder(
            path,
            manifest,
            [stacked(heads)],
            delta=self._delta,
            familiarity=self._familiarity,
            first_stage=stage,
            fill=None if published_as else partial(_store_encoder, self._checkpoint),
            replacing=replacing,
        )

    def _use(self, checkpoint: Checkpoint, delta: Delta) -> None:
        """The heads are fitted to the encoder as it will be stored, rounding and all."""
        self._checkpoint, self._delta, stored = checkpoint, delta, checkpoint.with_delta(delta)
        self._rows = self._embed(stored, self._tickets)
        self._backlog = Backlog(self._embed(stored, self._unlabelled)) if self._unlabelled else None

    def _embed(self, checkpoint: Checkpoint, tickets: Batch) -> Tensor:
        settings, pooling = self._settings, self._conventions.pooling
        if self._data.backlog is None:
            begin("Embedding", len(tickets))
            found = embed(checkpoint, tickets, settings.device, settings.threads, pooling)
        else:  # the same backlog comes back with each round of labels
            found = embed_once(checkpoint, pooling, tickets, settings)
        if not np.isfinite(found).all():
            raise StopError(f"The encoder {checkpoint.location.name} gives values that overflow.")
        return torch.tensor(found)

    def _regression(self, number: int) -> Regression:
        return self._backlog.regress if self._backlog and number == 0 else regress

    def _fit_without(self, number: int, fold: int, looseness: float) -> LinearHead:
        classes, known = self._truths[number]
        used = known & ~self._held_out[fold]
        return self._regression(number)(self._rows[used], classes[used], looseness)

    def _fit_head(self, number: int) -> _Fitted:
        """Choose the penalty and the temperature on held-out tickets, then fit on all of them."""
        rows, (classes, known), fit = self._rows, self._truths[number], self._regression(number)
        masks = [fold & known for fold in self._held_out]
        folds = tried = _enough(masks, _ENOUGH_VALIDATION)
        if sum(int(masks[fold].sum()) for fold in folds) < _LEAST_VALIDATION:
            return _Fitted(fit(rows[known], classes[known], USUAL_LOOSENESS))
        if number == 0 and self._recipe.target_precision:  # more tickets need less margin
            folds = _enough(masks, _ENOUGH_FOR_A_THRESHOLD)
        # A fit with the backlog takes too long to try each penalty.
        choices = LOOSENESS if fit is regress else (USUAL_LOOSENESS,)
        name = f" {self._data.tasks[number].name}" if len(self._truths) > 1 else ""
        begin(f"Fitting the head{name}", len(choices) * len(tried) + len(folds))

        def unseen(folds: list[int], looseness: float) -> tuple[Tensor, Tensor]:
            logits = []
            for fold in folds:
                logits.append(self._head_without(number, fold, looseness).logits(rows[masks[fold]]))
                advance()
            return torch.cat(logits), torch.cat([classes[masks[fold]] for fold in folds])

        trials = []
        for looseness in choices:
            logits, truth = unseen(tried, looseness)
            temperature = fit_temperature(logits, truth)
            loss = float(log_losses(logits / temperature, truth, truth.ndim > 1).mean())
            trials.append((loss, looseness, temperature))
        _, looseness, temperature = min(trials)
        head = fit(rows[known], classes[known], looseness)
        logits, truth = unseen(folds, looseness)
        outcome = _graded(head, head.scores_of(logits / temperature), truth)
        return _Fitted(head, temperature, looseness, outcome, folds)

    def _fit_cascade(self) -> cascade.Cascade | None:
        """On the first head's folds, each with a share of the backlog."""
        spare = torch.arange(len(self._unlabelled)) % FOLDS
        masks = {n: torch.cat([self._held_out[n], spare == n]) for n in self._heads[0].folds}
        if sum(int(mask.sum()) for mask in masks.values()) < cascade.ENOUGH_TICKETS:
            return None
        begin("Fitting the first stage", len(masks) + 1)
        labels, folds = [], [(mask, list[LinearHead]()) for mask in masks.values()]
        for number, (fitted, (classes, known)) in enumerate(
            zip(self._heads, self._truths, strict=True)
        ):
            weights = torch.zeros(len(known) + len(spare))
            weights[: len(known)][known] = ticket_weights(classes[known])
            marks = functional.pad(marks_of(classes), [0, 0, 0, len(spare)])
            labels.append(cascade.Labels(marks, weights))
            for fold, (_, others) in zip(masks, folds, strict=True):
                other = self._head_without(number, fold, fitted.looseness)
                others.append(other.scaled(1 / fitted.temperature))
        found = cascade.fit_cascade(
            TokenBatch.of(self._tickets + self._unlabelled),
            torch.cat([self._rows, self._backlog.rows]) if self._backlog else self._rows,
            [fitted.head.scaled(1 / fitted.temperature) for fitted in self._heads],
            labels,
            folds,
            self._unknown_id,
        )
        for number, (scores, marks) in enumerate(found.outcomes):
            old = self._heads[number]
            temperature = round(old.temperature / found.sharpening[number], 3)
            outcome = _graded(old.head, scores, marks) if len(marks) >= _LEAST_VALIDATION else None
            self._heads[number] = old._replace(
                temperature=temperature, outcome=outcome or old.outcome
            )
        return found

    def _fit_familiarity(self, unseen: Tensor | None) -> Familiarity | None:
        rows, (classes, known) = self._rows, self._truths[0]
        classes = classes.where(known, -1) if classes.ndim == 1 else classes
        if backlog := self._backlog:
            given = self._heads[0].head.logits(backlog.rows).argmax(dim=1)
            rows, classes = torch.cat([rows, backlog.rows]), torch.cat([classes, given])
            if unseen is not None:  # a share of the backlog, so that the rest can give centres
                unseen = torch.cat([unseen, torch.arange(len(given)) % FOLDS == 0])
        return fit_familiarity(rows, classes, unseen)

    def _kept_from_tuning(self) -> Tensor:
        """A fold or two, or for each head a sample of them, which stay new to the encoder."""
        last = 1 if self._recipe.mode == "contrastive" else 0
        fold = ((self._folds == 0) | (self._folds == last)).nonzero().flatten()
        rng = torch.Generator().manual_seed(self._recipe.seed)
        fold = fold[torch.randperm(len(fold), generator=rng)]
        most = _ENOUGH_VALIDATION if self._recipe.target_precision else _MAX_KEPT_FROM_TUNING
        chosen = torch.cat([fold[truth.known[fold]][:most] for truth in self._truths])
        return torch.zeros_like(self._folds, dtype=torch.bool).index_fill(0, chosen, True)

    def _tune(self, frozen: Tensor, used: Tensor) -> None:
        recipe, tickets = self._recipe, list(compress(self._tickets, used.tolist()))
        rows, truths = frozen[used], [_Truth(x.classes[used], x.known[used]) for x in self._truths]
        if not self._data.ticket_count and (backlog := self._backlog):
            places, guesses = backlog.surest(rows, recipe.seed)
            tickets += [self._unlabelled[place] for place in places.tolist()]
            rows = torch.cat([rows, backlog.rows[places]])
            classes = torch.cat([truths[0].classes, guesses])
            truths = [_Truth(classes, torch.ones(len(rows), dtype=torch.bool))]
        kind = finetune.Contrasting if recipe.mode == "contrastive" else finetune.Classifying
        objectives = [kind(rows, *truth) for truth in truths]
        network = finetune.Network(self._base, self._conventions.pooling, objectives)
        self._use(*network.tune(tickets, recipe, self._settings.device))

    def _tune_on_all(self, frozen: Tensor, seen: Tensor) -> None:
        """Few labels leave none to spare, and so no ticket to validate the result on.

        More tuning steepens a head, which would let more tickets past the threshold than were
        tested. So each is tempered to be as steep as before on the tickets that both have `seen`.
        """
        validated = self._rows
        self._tune(frozen, torch.ones_like(seen))
        for number, (old, (classes, known)) in enumerate(
            zip(self._heads, self._truths, strict=True)
        ):
            head = self._regression(number)(self._rows[known], classes[known], old.looseness)
            before = old.head.logits(validated[seen]).std(dim=0).mean()
            after = head.logits(self._rows[seen]).std(dim=0).mean()
            temperature = round(old.temperature * float(after / before), 3)
            self._heads[number] = old._replace(head=head, temperature=temperature)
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


def _truth(task: Task) -> _Truth:
    known = torch.tensor([classes is not None for classes in task.classes])
    if not task.multi_label:
        return _Truth(torch.tensor([own[0] if own else 0 for own in task.classes]), known)
    places = [(row, n) for row, classes in enumerate(task.classes) for n in classes or ()]
    marks = torch.zeros(len(known), len(task.labels))
    marks[tuple(torch.tensor(places).T)] = 1
    return _Truth(marks, known)


def _enough(folds: Sequence[Tensor], tickets: int) -> list[int]:
    """A small file has every ticket held out in turn, and a large one needs only some."""
    sizes = [int(fold.sum()) for fold in folds]
    return [n for n, size in enumerate(sizes) if size and sum(sizes[:n]) < tickets]


def _graded(head: LinearHead, scores: Tensor, classes: Tensor) -> metrics.Graded:
    truth = marks_of(classes, len(head.bias)).bool()
    return metrics.graded(scores.double().numpy(), truth.numpy(), head.multi_label)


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
