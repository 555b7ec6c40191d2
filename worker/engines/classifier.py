"""A tokenizer, a checked engine and the labels, as the rest of the worker uses them."""

from collections.abc import Sequence

import numpy as np

from worker.delivery.model import Encoded, ModelIdentity, Prediction
from worker.engines.check import INDEPENDENCE_TOLERANCE, PROBE_TEXTS, run_strictly
from worker.engines.protocol import Engine
from worker.models.model import Model
from worker.models.scores import Scores

MULTI_LABEL_THRESHOLD = 0.5


class EngineClassifier:
    """It keeps no reference to the model, whose fp32 weights an engine may not need."""

    def __init__(
        self, model: Model, engine: Engine, top_k: int, rejected_engines: Sequence[str] = ()
    ) -> None:
        self.identity = ModelIdentity(model.name, model.digest, engine.name)
        self.traits = engine.traits
        self.labels: Sequence[str] = model.labels
        self.cleaning = model.cleaning
        self.max_tokens = model.tokenizer.max_tokens
        self.rejected_engines = rejected_engines
        self.engine = engine
        self._tokenizer = model.tokenizer
        self.scoring = model.scoring
        self._top_k = top_k
        self._probe = self.encode(PROBE_TEXTS[:1])
        self._probe_scores = self.scores(self._probe)

    def encode(self, texts: Sequence[str]) -> list[Encoded]:
        return self._tokenizer.encode(texts)

    def scores(self, batch: Sequence[Encoded]) -> Scores:
        """Every class's score: [tickets, classes]."""
        logits = run_strictly(self.engine, [ticket.token_ids for ticket in batch], len(self.labels))
        return self.scoring(logits)

    def predict(self, batch: Sequence[Encoded]) -> list[Prediction]:
        scores = self.scores(batch)
        ranks = np.argsort(-scores, axis=1, kind="stable")
        if not self.scoring.multi_label:
            ranks = ranks[:, : self._top_k]
        ranked = np.take_along_axis(scores, ranks, axis=1)
        return list(map(self._prediction, ranks.tolist(), ranked.tolist()))

    def probe(self) -> None:
        change = np.abs(self.scores(self._probe) - self._probe_scores).max()
        if change > INDEPENDENCE_TOLERANCE:
            raise RuntimeError(f"a known-good ticket's score has moved by {change:.3f} since start")

    def _prediction(self, classes: list[int], scores: list[float]) -> Prediction:
        ranked = [(self.labels[index], score) for index, score in zip(classes, scores, strict=True)]
        if not self.scoring.multi_label:
            return Prediction(ranked)
        chosen = [label for label, score in ranked if score >= MULTI_LABEL_THRESHOLD]
        return Prediction(ranked[: self._top_k], chosen)
