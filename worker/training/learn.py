"""`learn`: a model's heads, fitted further to corrections and kept only if that helps."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import compress
from operator import eq
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from worker.config.commands import LearnOptions
from worker.config.settings import Settings
from worker.engines.choose import embed
from worker.engines.encoder import torch_head
from worker.engines.hardware import restoring_torch_threads, usable_cores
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
from worker.models.scores import NamedHead
from worker.models.tokenizing import limit_tokenizer_threads
from worker.models.weights import Familiarity
from worker.progress import begin, warn
from worker.training import cascade
from worker.training.cascade import HeadStage
from worker.training.corrections import (
    Answer,
    Corrections,
    HeadCorrections,
    corrections_by_head,
    read_corrections,
    respelled,
)
from worker.training.evaluate import match_fields, no_match, own_field
from worker.training.examples import LabelledFile
from worker.training.familiarity import with_centres_for
from worker.training.gate import (
    ALWAYS_FITTED,
    FOLDS,
    RIGHT_PER_MISTAKE,
    Comparison,
    Evidence,
    Rows,
    Trial,
    Verdict,
    try_refit,
)
from worker.training.head import LinearHead, stacked
from worker.training.join import find_tickets, place_of
from worker.training.label_cells import loose
from worker.training.metrics import DEFAULT_PRECISION

SCHEMA = 1
_MOST_UNCORRECTED = 3000
_MOST_UNKNOWN = 20  # labels to name, and tickets of each to ask the model about
_ALIKE_IN_SPELLING = 0.75

_Test: TypeAlias = dict[str, Answer | None]  # one head's answers, by the ticket's text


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
    """Of one head. Unless it was refitted, `head` and `layer` are the old ones."""

    head: NamedHead
    layer: LinearHead
    given: HeadCorrections
    trial: Trial
    nearest: dict[str, str]  # the class that each unknown label is nearest to
    stage: HeadStage | None = None  # its part of the first stage, if it was refitted


def learn(options: LearnOptions, settings: Settings) -> dict[str, Any]:
    """What `learn --json` prints."""
    out, name, test = Path(options.out), options.name, options.test
    seen = check_out(
        out, *settings.corrections.corrections, *[test] if isinstance(test, str) else []
    )
    source = _source(settings, out)
    threads = settings.model.threads or usable_cores()
    limit_tokenizer_threads(threads)
    with unchanged(source):
        # A config file that is shared with the worker may pin the old model.
        model = open_model(replace(settings.model, model=str(source), expect_digest=None))
        folder = read_folder(source)
    manifest = folder.manifest
    heads, new_classes = (
        list(manifest.scoring.heads),
        [label.strip() for label in options.new_class],
    )
    tests: list[_Test] = [{}] * len(heads)
    if test is not None:
        tests = _read_test(test, settings, model, manifest, new_classes)
    tickets = _read_tickets(settings, model, manifest)
    by_head = corrections_by_head(heads, tickets.corrections, new_classes, rolled_back(out))
    warn(tickets.corrections.warnings())
    with restoring_torch_threads(threads):
        learner = _Learner(model, folder, tickets, settings)
        outcomes = learner.try_each(heads, by_head, _unseen(tests, tickets.corrections))
    result = _described(model, tickets, outcomes)
    if not result["corrections"] and "rolled_back" not in result["left_out"]:
        raise NothingToLearnError(result)
    if result["promoted"]:
        name = name or (model.name if out.resolve() == source.resolve() else out.resolve().name)
        new = learner.refitted(outcomes, name)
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
        result |= {"out": str(out), "previous": previous and str(previous)}
        result["min_confidence"] = new.manifest.min_confidence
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
) -> list[_Test]:
    """For each head."""
    file = LabelledFile(source, settings.messages, None, manifest.fields)
    examples = file.examples(model.cleaning, additional=list(map(own_field, manifest.heads)))
    warn(examples.warnings())
    first = NamedHead("", (*manifest.labels, *new_classes))
    if not match_fields([first], file.label_fields, examples.rows):
        labels = {label for row in examples.rows for label in row.answers[0] or ()}
        raise no_match(model.name, [first], file.label_fields[0], sorted(labels))
    numbers = range(1 + len(manifest.heads))
    return [{row.text: row.answers[number] for row in examples.rows} for number in numbers]


def _unseen(tests: list[_Test], corrections: Corrections) -> list[_Test]:
    """A ticket that is learned is no test."""
    learned = {loose(correction.text or "") for correction in corrections.by_id.values()}
    unseen = [{text: test[text] for text in test if loose(text) not in learned} for test in tests]
    if tests[0] and not unseen[0]:
        raise UsageError("Every ticket in --test has a correction. Test on other tickets.")
    if count := len(tests[0]) - len(unseen[0]):
        warn([f"Left out {count:,} of the tickets in --test, which are among the corrections."])
    return unseen


@dataclass
class _Learner:
    model: Model
    folder: ModelFolder
    tickets: _Tickets
    settings: Settings

    def __post_init__(self) -> None:
        notes = self.folder.manifest.notes
        self._learned: dict[str, Any] = dict(notes.get("learned", {}))
        self._target = notes.get("threshold", {}).get("target_precision", DEFAULT_PRECISION)
        self._places: dict[str, int] = {}  # of each text, among the tokens and the embeddings
        self._stage = self.folder.first_stage

    def try_each(
        self, heads: list[NamedHead], by_head: list[HeadCorrections], tests: list[_Test]
    ) -> list[_Outcome]:
        self._corrected = texts = self._texts(key for one in by_head for key in one.answers)
        if texts:
            texts = [*texts, *self.tickets.uncorrected, *tests[0]]
        texts = texts + self._texts(
            key for one in by_head for ids in _unknown(one).values() for key in ids
        )
        if texts:
            self._embed(list(dict.fromkeys(texts)))
        if self._stage and self._corrected:
            learned = self._at([*self._corrected, *self.tickets.uncorrected]).unique()  # type: ignore[no-untyped-call]
            unknown_id = self.model.tokenizer.unknown_id
            self._stage = cascade.with_ngrams(self._stage, self._tokens.take(learned), unknown_id)
        last = self.folder.head.layers[-1]
        spans = self.model.scoring.spans
        self._columns = {head.name: own for own, head in spans}
        layers = [
            LinearHead(torch.tensor(last.weight[own]), torch.tensor(last.bias[own]), x.multi_label)
            for own, x in spans
        ]
        outcomes = list(map(self._try, heads, layers, by_head, tests))
        is_tested = any(one.trial.head and one.trial.test for one in outcomes)
        return self._tested_as_served(outcomes, tests) if self._stage and is_tested else outcomes

    def _tested_as_served(self, outcomes: list[_Outcome], tests: list[_Test]) -> list[_Outcome]:
        """With the early answers too. All heads share the exits, so they stand or fall together."""
        folders, trials = (self.folder, self.refitted(outcomes, self.model.name)), []
        for number, (outcome, test) in enumerate(zip(outcomes, tests, strict=True)):
            trial = outcome.trial
            if trial.head and trial.test:
                right = _testable(test, outcome.head.labels, outcome.head)
                shares = Comparison(*(self._accuracy(one, number, right) for one in folders))
                trial = replace(trial, test=replace(trial.test, accuracy=shares))
            trials.append(trial)
        if any(x.head and x.test and x.test.accuracy.new < x.test.accuracy.old for x in trials):
            trials = [
                Trial(replace(x.verdict, reason="test_worse"), x.classes, x.test) if x.head else x
                for x in trials
            ]
        return [one._replace(trial=trial) for one, trial in zip(outcomes, trials, strict=True)]

    def _accuracy(self, folder: ModelFolder, number: int, right: dict[str, Answer]) -> float:
        """Of one head of a cascade."""
        assert folder.first_stage
        spans, places = folder.manifest.scoring.spans, self._at(right).numpy()
        tokens = self._tokens.take(places)
        logits = folder.first_stage.joined(tokens, folder.head(self._pooled[places].numpy()))
        if folder.first_stage.min_margin is not None:
            early, their_logits = folder.first_stage.answer(tokens, spans)
            logits[early] = their_logits
        head, own = spans[number][1], logits[:, spans[number][0]]
        given = own >= (0 if head.multi_label else own.max(axis=1, keepdims=True))
        answers = (set(compress(head.labels, row)) for row in given)
        return sum(map(eq, answers, map(set, right.values()))) / len(right)

    def refitted(self, outcomes: list[_Outcome], name: str) -> ModelFolder:
        first, *additional = (outcome.head for outcome in outcomes)
        old, notes = self.folder.manifest, dict(self.folder.manifest.notes)
        min_confidence = old.min_confidence
        if threshold := outcomes[0].trial.threshold:
            if not outcomes[0].trial.is_threshold_fair:
                least = max(threshold.min_confidence, min_confidence)
                threshold = replace(threshold, min_confidence=least)
            min_confidence, notes["threshold"] = threshold.min_confidence, asdict(threshold)
        for head, _, given, *_ in filter(lambda outcome: outcome.trial.head, outcomes):
            self._learned[head.name] = {
                "from": self.model.digest,
                "corrections": len(given.answers),
                "fingerprints": " ".join(sorted({*self._known_to(head), *given.fingerprints})),
            }
        manifest = replace(
            old,
            name=name,
            labels=first.labels,
            temperature=first.temperature,
            min_confidence=min_confidence,
            heads=tuple(additional),
            cleaning=self.model.cleaning,
            notes=notes | {"learned": self._learned},
        )
        layers = (*self.folder.head.layers[:-1], stacked([one.layer for one in outcomes]))
        stack = replace(self.folder.head, layers=layers)
        known, stage = self._familiarity(outcomes[0]), self._first_stage(outcomes)
        return ModelFolder(manifest, stack, self.folder.delta, known, first_stage=stage)

    def _embed(self, texts: list[str]) -> None:
        model, settings = self.model, self.settings.model
        self._tokens = tokens = model.tokenizer.tokenize(texts)[0]
        begin("Embedding", len(texts))
        device, threads, pooling = settings.device, settings.threads, self.folder.head.pooling
        found = embed(model.checkpoint, tokens, device, threads, pooling, unit=False)
        if not (pooled := torch.tensor(found)).isfinite().all():
            raise StopError(f"The model {model.name} gives values that overflow.")
        self._pooled, self._places = pooled, {text: place for place, text in enumerate(texts)}
        head = self.folder.head
        self._embeddings = torch_head(replace(head, layers=head.layers[:-1]))(pooled)
        # Copies of a text share a fold, or one would be tested on the other.
        self._folds = torch.tensor([int(place_of(text) * FOLDS) for text in texts])

    def _try(
        self, head: NamedHead, layer: LinearHead, given: HeadCorrections, test: _Test
    ) -> _Outcome:
        old = layer.scaled(1 / head.temperature)
        nearest = {x: self._nearest(x, ids, head, old) for x, ids in _unknown(given).items()}
        if not given.answers:
            return _Outcome(head, layer, given, Trial(Verdict("too_few")), nearest)
        labels, known = (*head.labels, *given.new_classes), self._known_to(head)
        truth, rows, stage = marks(given.answers.values(), labels), self._embeddings, None
        corrected, others = self._at(self._texts(given.answers)), self._at(self.tickets.uncorrected)
        if self._stage:
            before = self._head_stage(self._stage, head, len(given.new_classes))
            old = replace(old, added=slice(rows.shape[1], rows.shape[1] + len(labels)))
            rows = torch.cat([rows, before.added], dim=1)
            targets = old.with_classes(len(given.new_classes)).scores(rows)
            weights = torch.zeros(len(rows)).index_fill(0, others, cascade.GUESS_WEIGHT)
            targets[corrected], weights[corrected] = truth.float(), 1
            stage = cascade.refitted(before.stage, self._tokens, self._folds, targets, weights)
            rows = torch.cat([rows, stage.added], dim=1)
        was_learned = torch.tensor([fingerprint in known for fingerprint in given.fingerprints])
        answers = _testable(test, labels, head)
        evidence = Evidence(
            labels,
            Rows(rows[corrected], self._folds[corrected].where(~was_learned, ALWAYS_FITTED)),
            truth,
            Rows(rows[others], self._folds[others]),
            self.tickets.uncorrected_count,
            (rows[self._at(answers)], marks(answers.values(), labels)) if answers else None,
        )
        centres = self.folder.familiarity if len(self.folder.head.layers) == 1 else None
        begin(f"Trying the head {head.name}", FOLDS)
        trial = try_refit(old, centres, evidence, self._target)
        if trial.head:
            layer = replace(trial.head.scaled(head.temperature), added=None)
            temperature = round(head.temperature * trial.temperature_factor, 3)
            head = replace(head, labels=labels, temperature=temperature)
        return _Outcome(head, layer, given, trial, nearest, stage if trial.head else None)

    def _head_stage(self, stage: FirstStage, head: NamedHead, new_classes: int = 0) -> HeadStage:
        columns = self._columns[head.name]
        return cascade.head_stage(stage, columns, head.temperature, new_classes, self._tokens)

    def _first_stage(self, outcomes: list[_Outcome]) -> FirstStage | None:
        if not self._stage:
            return None
        parts, scores, others = [], [], self._at(self.tickets.uncorrected)
        for head, layer, given, trial, _, part in outcomes:
            if part:  # it was fitted at the old temperature
                joined = part.stage.joined_scale / trial.temperature_factor
                part = part._replace(stage=replace(part.stage, joined_scale=joined))
            parts.append(part := part or self._head_stage(self._stage, head))
            logits = layer.logits(self._embeddings) / head.temperature + part.added
            scores.append(own := layer.scores_of(logits))
            if trial.unseen is not None:
                tried = torch.cat([self._at(self._texts(given.answers)), others])
                own[tried] = layer.tempered(trial.unseen, trial.temperature_factor)
        corrected, count = self._at(self._corrected), self.tickets.uncorrected_count
        stand_for = torch.zeros(len(self._places)).index_fill(
            0, others, count / max(1, len(others))
        )
        stand_for[corrected] = 1
        is_fair = len(others) >= max(cascade.ENOUGH_TICKETS, len(corrected))
        total = max(
            float(stand_for.sum()), 0 if is_fair else (1 + RIGHT_PER_MISTAKE) * len(corrected)
        )
        layers = [outcome.layer for outcome in outcomes]
        parts = cascade.with_exits(
            parts, layers, scores, self._tokens, stand_for / total, is_fair=is_fair
        )
        return cascade.put_together(parts, [one.head.temperature for one in outcomes])

    def _nearest(self, label: str, ids: list[str], head: NamedHead, old: LinearHead) -> str:
        """By its spelling, or else by the model's answers for its tickets."""
        classes = {loose(name): name for name in head.labels}
        if alike := difflib.get_close_matches(loose(label), classes, 1, _ALIKE_IN_SPELLING):
            return classes[alike[0]]
        scores = old.scores(self._embeddings[self._at(self._texts(ids))])
        return head.labels[int(scores.mean(dim=0).argmax())]

    def _texts(self, ids: Iterable[str]) -> list[str]:
        return [self.tickets.corrections.by_id[key].text or "" for key in ids]

    def _at(self, texts: Iterable[str]) -> Tensor:
        return torch.tensor([self._places[text] for text in texts], dtype=torch.int64)

    def _known_to(self, head: NamedHead) -> set[str]:
        return set(self._learned.get(head.name, {}).get("fingerprints", "").split())

    def _familiarity(self, first: _Outcome) -> Familiarity | None:
        if not (self.folder.familiarity and first.trial.head):
            return self.folder.familiarity
        rows = self._pooled[self._at(self._texts(first.given.answers))]
        truth = marks(first.given.answers.values(), first.head.labels)
        return with_centres_for(self.folder.familiarity, rows, truth)


def _testable(test: _Test, labels: Sequence[str], head: NamedHead) -> dict[str, Answer]:
    """Neither model can be right on a class that neither has."""
    answers = respelled(test, labels, multi_label=head.multi_label)
    return {text: answer for text, answer in answers.items() if set(answer) <= set(labels)}


def _unknown(given: HeadCorrections) -> dict[str, list[str]]:
    return {x: ids[:_MOST_UNKNOWN] for x, ids in list(given.unknown.items())[:_MOST_UNKNOWN]}


def _described(model: Model, tickets: _Tickets, outcomes: list[_Outcome]) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "promoted": any(outcome.trial.head for outcome in outcomes),
        "model": {"name": model.name, "digest": model.digest},
        "out": None,
        "previous": None,
        "min_confidence": None,
        "corrections": len({key for outcome in outcomes for key in outcome.given.answers}),
        "left_out": dict(tickets.corrections.left_out),
        "uncorrected": tickets.uncorrected_count,
        "heads": {
            head.name: {
                "corrections": len(given.answers),
                "new_classes": list(given.new_classes),
                "unknown_classes": [
                    {"label": label, "corrections": len(given.unknown[label]), "nearest": near}
                    for label, near in nearest.items()
                ],
                **asdict(trial.verdict),
                "classes": list(map(asdict, trial.classes)),
                "test": trial.test and asdict(trial.test),
            }
            for head, _, given, trial, nearest, _ in outcomes
        },
    }
