"""From settings to a classifier: a tokenizer, a checked engine and the labels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from worker.config.settings import MessageSettings, ModelSettings
from worker.core.records import Encoded, ModelIdentity, Predictions
from worker.engines.check import INDEPENDENCE_TOLERANCE, PROBE_TEXTS
from worker.engines.choose import Chooser
from worker.engines.hardware import limited_threads, release_free_memory
from worker.engines.plugin import scoring_of
from worker.engines.protocol import run_strictly
from worker.errors import StopError
from worker.models.files import naming_failures
from worker.models.model import Model, open_model
from worker.models.scores import Logits, NamedHead, Scores
from worker.models.tokens import TokenBatch

MULTI_LABEL_THRESHOLD = 0.5
# A named tuple's own constructor is Python code, and takes three times as long.
_encoded = partial(tuple.__new__, Encoded)


class EngineClassifier:
    """It keeps no reference to the model, whose fp32 weights an engine may not need."""

    def __init__(self, model: Model, settings: ModelSettings, threads: int) -> None:
        engine, rejected = Chooser(model, settings.device, threads).choose(settings.engine)
        self.engine, self.traits = engine, engine.traits
        self.rejected_engines: Sequence[str] = rejected
        self.scoring = scoring_of(engine, model.scoring)
        self.identity = ModelIdentity(
            model.name,
            model.digest,
            engine.name,
            languages=model.languages,
            heads=tuple(head.name for head in self.scoring.heads[1:]),
            min_confidence=model.min_confidence,
            text_fields=model.text_fields,
        )
        self.labels: Sequence[str] = model.labels
        self.cleaning = model.cleaning
        self.tokenizer, self.max_tokens = model.tokenizer, model.tokenizer.max_tokens
        self._stage = stage = model.first_stage
        self.has_first_stage = bool(settings.cascade and stage and stage.min_margin is not None)
        self._stage_spans = model.scoring.spans
        self._top_k, self._width = settings.top_k, self.scoring.width
        self._names = [np.array(head.labels, object) for head in self.scoring.heads]
        self._probe = self.encode(PROBE_TEXTS[:1])
        self._probe_scores = self.scores(self._probe)

    def encode(self, texts: Sequence[str]) -> list[Encoded]:
        tokens, truncated = self.tokenizer.tokenize(texts)
        return list(map(_encoded, zip(tokens.rows(), truncated, strict=True)))

    def scores(self, batch: Sequence[Encoded]) -> Scores:
        """The encoder's for every class, head after head: [tickets, classes]."""
        return self.scoring(self.run(_tokens_of(batch)))

    def answer_early(self, batch: Sequence[Encoded]) -> tuple[list[int], Predictions]:
        places, logits = self.early_logits(_tokens_of(batch))
        found = self._predictions(logits)
        found.linear = [True] * len(places)
        return places.tolist(), found

    def early_logits(self, tokens: TokenBatch) -> tuple[NDArray[np.intp], Logits]:
        """The places of the tickets that the first stage answers, and their logits."""
        if not (self._stage and self.has_first_stage):
            return np.empty(0, np.intp), np.empty((0, self._width), np.float32)
        places, logits = self._stage.answer(tokens, self._stage_spans)
        # It answers only familiar tickets, which have no less than 0 in the column for that.
        return places, np.pad(logits, [(0, 0), (0, 1)])[:, : self._width]

    def joined(self, tokens: TokenBatch, logits: Logits) -> Logits:
        """From the engine's logits to the second stage's."""
        return self._stage.joined(tokens, logits) if self._stage else logits

    def run(self, batch: TokenBatch) -> Logits:
        """The second stage's logits."""
        return self.joined(batch, run_strictly(self.engine, batch, self._width))

    def predict(self, batch: Sequence[Encoded]) -> Predictions:
        return self._predictions(self.run(_tokens_of(batch)))

    def _predictions(self, logits: Logits) -> Predictions:
        first, *additional = (
            _best(head, logits[:, columns], names, 1 if columns.start else self._top_k)
            for names, (columns, head) in zip(self._names, self.scoring.spans, strict=True)
        )
        first.heads = dict(zip(self.identity.heads, additional, strict=True))
        first.unfamiliar = self.scoring.unfamiliar(logits)
        return first

    def probe(self) -> None:
        change = np.abs(self.scores(self._probe) - self._probe_scores).max()
        if change > INDEPENDENCE_TOLERANCE:
            raise RuntimeError(f"a known-good ticket's score has moved by {change:.3f} since start")


def _tokens_of(batch: Sequence[Encoded]) -> TokenBatch:
    return TokenBatch.of(list(map(itemgetter(0), batch)))


def load_classifier(settings: ModelSettings) -> EngineClassifier:
    """Raises only StopError. It may run on any thread, beside a classifier that is serving."""
    try:
        with (
            naming_failures(settings.model or "the built-in model"),
            limited_threads(settings.threads) as threads,
        ):
            return _load(settings, threads)
    finally:
        release_free_memory()


def _load(settings: ModelSettings, threads: int) -> EngineClassifier:
    model = open_model(settings)
    given = MessageSettings(min_confidence=settings.review_threshold)
    threshold = given.review_threshold(model.min_confidence)
    model = replace(model, scoring=replace(model.scoring, review_threshold=threshold))
    if settings.marks_unfamiliar and ":" not in settings.engine:  # a plug-in gives only logits
        model = model.marking_unfamiliar()
    if settings.expect_digest and settings.expect_digest != model.digest:
        raise StopError(
            f"The model {model.name} has digest {model.digest}, and --expect-digest asks for "
            f"{settings.expect_digest}. Deploy that model, or change the setting."
        )
    return EngineClassifier(model, settings, threads)


def _best(head: NamedHead, logits: Logits, names: NDArray[np.object_], count: int) -> Predictions:
    scores = head(logits)
    if count == 1 and not head.multi_label:
        return Predictions([names[scores.argmax(axis=1)].tolist()], [scores.max(axis=1).tolist()])
    ranks = np.argsort(-scores, axis=1, kind="stable")
    best, chosen = ranks[:, :count], None
    if head.multi_label:
        sizes = (scores >= MULTI_LABEL_THRESHOLD).sum(axis=1).tolist()
        chosen = [names[row[:size]].tolist() for row, size in zip(ranks, sizes, strict=True)]
    best_scores = np.take_along_axis(scores, best, axis=1)
    return Predictions(names[best].T.tolist(), best_scores.T.tolist(), chosen)
