"""`learn`: a model's heads, fitted further to corrections and kept only if that helps."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from worker.config.commands import LearnOptions
from worker.config.settings import ModelSettings, Settings
from worker.engines.encoder import torch_head
from worker.engines.hardware import limited_threads
from worker.errors import StopError, UsageError
from worker.kafka.client.cluster import Cluster
from worker.kafka.client.reading import as_the_worker_reads
from worker.models.atomic import previous_of
from worker.models.files import unchanged
from worker.models.first_stage import FirstStage
from worker.models.folder import (
    BUILTIN_FOLDER,
    Manifest,
    ModelFolder,
    check_out,
    is_model_folder,
    read_folder,
    write_folder,
)
from worker.models.locate import locate
from worker.models.model import Model, open_model
from worker.models.rollback import rolled_back
from worker.models.scores import NamedHead, Scores, Span
from worker.progress import begin, warn
from worker.training import cascade
from worker.training.cascade import HeadStage, HeldOut
from worker.training.corrections import (
    Answer,
    Corrections,
    HeadCorrections,
    corrections_by_head,
    read_corrections,
    respelled,
)
from worker.training.embeddings import embedded
from worker.training.evaluate import match_fields, own_field
from worker.training.examples import LabelledFile
from worker.training.familiarity import with_centres_for
from worker.training.head import LinearHead, Truth, stacked
from worker.training.join import find_tickets, place_of
from worker.training.label_cells import loose
from worker.training.metrics import DEFAULT_PRECISION, graded
from worker.training.refit import (
    ALWAYS_FITTED,
    FOLDS,
    RIGHT_PER_MISTAKE,
    Comparison,
    Evidence,
    Refit,
    Rows,
    Verdict,
    try_refit,
)

SCHEMA = 1
_MOST_UNCORRECTED = 3000
_MOST_UNKNOWN = 20  # labels to name, and tickets of each to ask the model about
_ALIKE_IN_SPELLING = 0.75

_Test: TypeAlias = dict[str, tuple[Answer | None, ...]]  # each head's answer, by the ticket's text


def marks(answers: Iterable[Answer], labels: Sequence[str]) -> Tensor:
    """[answers, labels], of booleans."""
    rows = [[label in answer for label in labels] for answer in answers]
    return torch.tensor(rows, dtype=torch.bool).reshape(-1, len(labels))


class NothingToLearnError(StopError):
    """No correction is usable. `result` says why, as `learn --json` does."""

    def __init__(self, result: dict[str, Any]) -> None:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in result["left_out"].items())
        remedy = "Check --corrections, --corrections-topic or --corrections-field."
        if result["left_out"].keys() & {"expired", "refused"}:
            remedy = (
                "Check --input-topic, and give the worker's --preset, --id-field and --text-field."
            )
        elif "unknown_class" in result["left_out"]:
            remedy = "Fix the labels, or add a class with --new-class."
        super().__init__(f"No correction can be used ({causes or 'there are none'}). {remedy}")
        self.result = result


class _Tickets(NamedTuple):
    corrections: Corrections  # each with its text
    uncorrected: list[str]  # an even sample's texts
    uncorrected_count: int  # that it stands for


class _Outcome(NamedTuple):
    """Of one head. Unless there is a `refit`, `head` and `layer` are the old ones."""

    head: NamedHead
    layer: LinearHead
    given: HeadCorrections
    verdict: Verdict
    refit: Refit | None = None
    stage: HeadStage | None = None  # its part of the first stage, if it was refitted


def learn(options: LearnOptions, settings: Settings) -> dict[str, Any]:
    """What `learn --json` prints."""
    out, test_files = Path(options.out), [options.test] if isinstance(options.test, str) else []
    seen = check_out(out, *settings.corrections.corrections, *test_files)
    source = _source(settings, out)
    with unchanged(source):
        # A config file that is shared with the worker may pin the old model.
        model = open_model(replace(settings.model, model=str(source), expect_digest=None))
        folder = read_folder(source)
    new_classes = [label.strip() for label in options.new_class]
    test: _Test = {}
    if options.test is not None:
        test = _read_test(options.test, settings, model, folder.manifest, new_classes)
    tickets = _read_tickets(settings, model, folder.manifest)
    heads, corrections = list(model.scoring.heads), tickets.corrections
    by_head = corrections_by_head(heads, corrections, new_classes, rolled_back(out))
    warn(corrections.warnings())
    learner = _Learner(model, folder, tickets, by_head, _unseen(test, corrections))
    name = options.name or (model.name if out.resolve() == source.resolve() else out.resolve().name)
    with limited_threads(settings.model.threads):
        new, verdicts = learner.improved(name, settings.model)
    result = {
        "schema": SCHEMA,
        "promoted": bool(new),
        "model": {"name": model.name, "digest": model.digest},
        "out": str(out) if new else None,
        "previous": None,
        "min_confidence": new and new.manifest.min_confidence,
        "corrections": len({key for given in by_head for key in given.answers}),
        "left_out": dict(corrections.left_out),
        "uncorrected": tickets.uncorrected_count,
        "heads": verdicts,
    }
    if not result["corrections"] and "rolled_back" not in corrections.left_out:
        raise NothingToLearnError(result)
    if new:
        previous = write_folder(
            out,
            new.manifest,
            new.head.layers,
            delta=new.delta,
            familiarity=new.familiarity,
            first_stage=new.first_stage,
            fill=folder.copy_encoder,
            replacing=seen,
        )
        result["previous"] = previous and str(previous)
    return result


def _source(settings: Settings, out: Path) -> Path:
    wanted = settings.model
    source = locate(wanted.model or str(BUILTIN_FOLDER), allow_pickle=wanted.allow_pickle).path
    if not is_model_folder(source):
        raise UsageError(
            f"`learn` needs a built-in model or one from `train`, and {wanted.model} is neither. "
            "Fit one with `ticket-worker train`, which takes --corrections too."
        )
    if not wanted.model and is_model_folder(out):
        raise UsageError(
            f"{out} holds a model, and --model does not say what to start from. Add --model {out} "
            "to improve it, or --model builtin to replace it."
        )
    if source.resolve() == previous_of(out):
        raise UsageError(
            f"--model {wanted.model} would be written over by the model in {out}. Copy it to "
            "another folder, and start from that."
        )
    return source


def _read_tickets(settings: Settings, model: Model, manifest: Manifest) -> _Tickets:
    topic, fields = settings.corrections.topic_or_usual, manifest.fields

    @cache
    def connect() -> tuple[Cluster, Settings | None]:
        cluster = Cluster(settings.kafka)
        cluster.require_topics(settings.input_topics)
        return cluster, as_the_worker_reads(settings, cluster, warn)

    field = settings.corrections.corrections_field
    cluster, told = connect() if field else (None, None)
    corrections = read_corrections(
        told or settings, model.cleaning, fields, topic=topic, cluster=cluster
    )
    by_id = corrections.by_id
    if not by_id or (not (field or topic) and all(one.text for one in by_id.values())):
        return _Tickets(corrections, [], 0)  # files that hold their tickets need no Kafka
    cluster, told = connect()
    found = find_tickets(
        told or settings,
        cluster,
        corrections.moments(),
        model.cleaning,
        manifest.text_fields,
        is_reading_known=bool(told),
        others=_MOST_UNCORRECTED,
    )
    corrections.join(found)
    return _Tickets(corrections, list(found.others.values()), found.others_count)


def _read_test(
    source: str | list[bytes],
    settings: Settings,
    model: Model,
    manifest: Manifest,
    new_classes: Sequence[str],
) -> _Test:
    file = LabelledFile(source, settings.messages, None, manifest.fields)
    examples = file.examples(model.cleaning, additional=list(map(own_field, manifest.heads)))
    warn(examples.warnings())
    first = NamedHead("", (*manifest.labels, *new_classes))
    match_fields(model.name, [first], file.label_fields, examples.rows)  # or it refuses the file
    return {row.text: row.answers for row in examples.rows}


def _unseen(test: _Test, corrections: Corrections) -> _Test:
    """A ticket that is learned is no test."""
    learned = {loose(correction.text or "") for correction in corrections.by_id.values()}
    unseen = {text: answers for text, answers in test.items() if loose(text) not in learned}
    if test and not unseen:
        raise UsageError("Every ticket in --test has a correction. Test on other tickets.")
    if count := len(test) - len(unseen):
        warn([f"Left out {count:,} of the tickets in --test, which are among the corrections."])
    return unseen


@dataclass
class _Learner:
    model: Model
    folder: ModelFolder
    tickets: _Tickets
    by_head: list[HeadCorrections]
    test: _Test

    def improved(
        self, name: str, settings: ModelSettings
    ) -> tuple[ModelFolder | None, dict[str, Any]]:
        """The new model, if any head is better, and what `--json` says of each head."""
        self._embed(settings)
        outcomes = [self._try(number) for number in range(len(self.by_head))]
        new = self._refitted(outcomes, name) if any(one.refit for one in outcomes) else None
        if new and new.first_stage and self._is_worse_as_served(new, outcomes):
            new = None
            for one in filter(lambda one: one.refit, outcomes):
                one.verdict.reason = "test_worse"
        return new, {
            head.name: {
                "corrections": len(given.answers),
                "new_classes": list(given.new_classes),
                "unknown_classes": list(self._unknown_classes(number)),
                **asdict(verdict),
            }
            for number, (head, _, given, verdict, *_) in enumerate(outcomes)
        }

    def _embed(self, settings: ModelSettings) -> None:
        head, self._stage = self.folder.head, self.folder.first_stage
        corrected = self._texts(key for given in self.by_head for key in given.answers)
        texts = [*corrected, *self.tickets.uncorrected, *self.test] if corrected else []
        for given in self.by_head:
            texts += self._texts(key for ids in _unknown(given).values() for key in ids)
        self._places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        if not (texts := list(self._places)):
            return
        self._tokens = tokens = self.model.tokenizer.tokenize(texts)[0]
        self._pooled = embedded(self.model.checkpoint, head.pooling, tokens, settings, unit=False)
        self._embeddings = torch_head(replace(head, layers=head.layers[:-1]))(self._pooled)
        # Copies of a text share a fold, or one would be tested on the other.
        self._folds = torch.tensor([int(place_of(text) * FOLDS) for text in texts])
        if self._stage and corrected:
            learned = tokens.take(np.unique(self._at([*corrected, *self.tickets.uncorrected])))
            self._stage = cascade.with_ngrams(self._stage, learned, self.model.tokenizer.unknown_id)

    def _layer(self, number: int) -> LinearHead:
        (columns, head), last = self.model.scoring.spans[number], self.folder.head.layers[-1]
        weight, bias = torch.tensor(last.weight[columns]), torch.tensor(last.bias[columns])
        return LinearHead(weight, bias, head.multi_label)

    def _try(self, number: int) -> _Outcome:
        head, layer = self.model.scoring.heads[number], self._layer(number)
        if not (given := self.by_head[number]).answers:
            return _Outcome(head, layer, given, Verdict("too_few"))
        old, labels = layer.scaled(1 / head.temperature), (*head.labels, *given.new_classes)
        truth, rows, stage = marks(given.answers.values(), labels), self._embeddings, None
        corrected, others = self._of(given.answers), self._at(self.tickets.uncorrected)
        if self._stage:
            span = self.model.scoring.spans[number]
            before = cascade.head_stage(self._stage, span, len(given.new_classes), self._tokens)
            old = replace(old, added=slice(rows.shape[1], rows.shape[1] + len(labels)))
            rows = torch.cat([rows, before.added], dim=1)
            targets = old.with_classes(len(given.new_classes)).scores(rows)
            weights = torch.zeros(len(rows)).index_fill(0, others, cascade.GUESS_WEIGHT)
            targets[corrected], weights[corrected] = truth.float(), 1
            stage = cascade.refitted(before.stage, self._tokens, self._folds, targets, weights)
            rows = torch.cat([rows, stage.added], dim=1)
        known = self._known_to(head)
        was_learned = torch.tensor([fingerprint in known for fingerprint in given.fingerprints])
        tested, right = self._testable(number, labels)
        evidence = Evidence(
            labels,
            Rows(rows[corrected], self._folds[corrected].where(~was_learned, ALWAYS_FITTED)),
            truth,
            Rows(rows[others], self._folds[others]),
            self.tickets.uncorrected_count,
            (rows[tested], right) if len(tested) else None,
        )
        centres = self.folder.familiarity if len(self.folder.head.layers) == 1 else None
        threshold = self.folder.manifest.notes.get("threshold", {})
        target = threshold.get("target_precision", DEFAULT_PRECISION)
        begin(f"Trying the head {head.name}", FOLDS)
        verdict, refit = try_refit(old, centres, evidence, target)
        if not refit:
            return _Outcome(head, layer, given, verdict)
        layer = replace(refit.head.scaled(head.temperature), added=None)
        temperature = round(head.temperature * refit.temperature_factor, 3)
        head = replace(head, labels=labels, temperature=temperature)
        return _Outcome(head, layer, given, verdict, refit, stage)

    def _testable(self, number: int, labels: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The test's places and marks. Neither model can be right on a class that neither has."""
        own = {text: answers[number] for text, answers in self.test.items()}
        given = respelled(own, labels, multi_label=self.model.scoring.heads[number].multi_label)
        kept = {text: answer for text, answer in given.items() if set(answer) <= set(labels)}
        return self._at(kept), marks(kept.values(), labels)

    def _is_worse_as_served(self, new: ModelFolder, outcomes: list[_Outcome]) -> bool:
        """With the early answers too. All heads share the exits, so they stand or fall together."""
        is_worse = False
        for number, one in enumerate(outcomes):
            if one.refit and (test := one.verdict.test):
                places, right = self._testable(number, one.head.labels)
                served = (self._served(folder, number, places) for folder in (self.folder, new))
                outcome = (graded(x, right.numpy(), one.head.multi_label) for x in served)
                test.accuracy = Comparison(*(float(x.right.mean()) for x in outcome))
                is_worse |= test.accuracy.new < test.accuracy.old
        return is_worse

    def _served(self, folder: ModelFolder, number: int, places: Tensor) -> Scores:
        """One head's scores from a cascade."""
        assert folder.first_stage
        tokens, spans = self._tokens.take(places), folder.manifest.scoring.spans
        logits = folder.first_stage.joined(tokens, folder.head(self._pooled[places].numpy()))
        if folder.first_stage.min_margin is not None:
            early, their_logits = folder.first_stage.answer(tokens, spans)
            logits[early] = their_logits
        columns, head = spans[number]
        return head(logits[:, columns])

    def _refitted(self, outcomes: list[_Outcome], name: str) -> ModelFolder:
        old, known, first = self.folder.manifest, self.folder.familiarity, outcomes[0]
        notes, min_confidence = dict(old.notes), old.min_confidence
        if first.refit:
            threshold = first.refit.threshold
            least = 0 if first.refit.is_threshold_fair else old.min_confidence
            min_confidence = max(threshold.min_confidence, least)
            notes["threshold"] = asdict(replace(threshold, min_confidence=min_confidence))
        if first.refit and known:
            truth = marks(first.given.answers.values(), first.head.labels)
            known = with_centres_for(known, self._pooled[self._of(first.given.answers)], truth)
        notes["learned"] = notes.get("learned", {}) | {
            head.name: {
                "from": self.model.digest,
                "corrections": len(given.answers),
                "fingerprints": " ".join(sorted({*self._known_to(head), *given.fingerprints})),
            }
            for head, _, given, _, refit, _ in outcomes
            if refit
        }
        manifest = replace(
            old,
            name=name,
            labels=first.head.labels,
            temperature=first.head.temperature,
            min_confidence=min_confidence,
            heads=tuple(one.head for one in outcomes[1:]),
            cleaning=self.model.cleaning,
            notes=notes,
        )
        layers = (*self.folder.head.layers[:-1], stacked([one.layer for one in outcomes]))
        stack = replace(self.folder.head, layers=layers)
        stage = self._stage and self._first_stage(self._stage, outcomes, manifest.scoring.spans)
        return ModelFolder(manifest, stack, self.folder.delta, known, first_stage=stage)

    def _first_stage(
        self, old: FirstStage, outcomes: list[_Outcome], spans: list[Span]
    ) -> FirstStage:
        stages, held_out, others = [], [], self._at(self.tickets.uncorrected)
        for span, one in zip(self.model.scoring.spans, outcomes, strict=True):
            head, layer, given, _, refit, part = one
            stage, linear = part or cascade.head_stage(old, span, 0, self._tokens)
            if refit:  # it was fitted at the old temperature
                stage = replace(stage, joined_scale=stage.joined_scale / refit.temperature_factor)
            added = HeadStage(stage, linear).added
            scores = layer.scores_of(layer.logits(self._embeddings) / head.temperature + added)
            if refit:
                tried = torch.cat([self._of(given.answers), others])
                scores[tried] = layer.tempered(refit.unseen, refit.temperature_factor)
            no_label = Truth(scores, torch.zeros(len(scores), dtype=torch.bool), head.multi_label)
            stages.append(stage)
            held_out.append(HeldOut(layer, linear, scores, no_label, any(stage.joined_scale)))
        corrected = self._of({key for given in self.by_head for key in given.answers})
        shares = torch.zeros(len(self._places))
        shares[others], shares[corrected] = self.tickets.uncorrected_count / max(1, len(others)), 1
        is_fair = len(others) >= max(cascade.ENOUGH_TICKETS, len(corrected))
        fewest = 0 if is_fair else (1 + RIGHT_PER_MISTAKE) * len(corrected)
        shares /= max(float(shares.sum()), fewest)
        whole = cascade.put_together(stages)
        whole = cascade.with_exits(whole, held_out, spans, self._tokens, shares, is_fair=is_fair)
        return cascade.untempered(whole, spans)

    def _unknown_classes(self, number: int) -> Iterator[dict[str, Any]]:
        """With the class that each is nearest to: by spelling, or else by the model's answers."""
        head, given = self.model.scoring.heads[number], self.by_head[number]
        old = self._layer(number).scaled(1 / head.temperature)
        classes = {loose(name): name for name in head.labels}
        for label, ids in _unknown(given).items():
            alike = difflib.get_close_matches(loose(label), classes, 1, _ALIKE_IN_SPELLING)
            likeliest = int(old.scores(self._embeddings[self._of(ids)]).mean(dim=0).argmax())
            nearest = classes[alike[0]] if alike else head.labels[likeliest]
            yield {"label": label, "corrections": len(given.unknown[label]), "nearest": nearest}

    def _texts(self, ids: Iterable[str]) -> list[str]:
        return [self.tickets.corrections.by_id[key].text or "" for key in ids]

    def _at(self, texts: Iterable[str]) -> Tensor:
        return torch.tensor([self._places[text] for text in texts], dtype=torch.int64)

    def _of(self, ids: Iterable[str]) -> Tensor:
        """The places of some corrections' tickets."""
        return self._at(self._texts(ids))

    def _known_to(self, head: NamedHead) -> set[str]:
        learned = self.folder.manifest.notes.get("learned", {})
        return set(learned.get(head.name, {}).get("fingerprints", "").split())


def _unknown(given: HeadCorrections) -> dict[str, list[str]]:
    return {x: ids[:_MOST_UNKNOWN] for x, ids in list(given.unknown.items())[:_MOST_UNKNOWN]}
