"""A tokenizer, a checked engine and the labels, as the rest of the worker uses them."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from worker.delivery.model import Encoded, ModelIdentity, Predictions
from worker.engines.check import INDEPENDENCE_TOLERANCE, PROBE_TEXTS, run_strictly
from worker.engines.protocol import Engine
from worker.models.model import Model
from worker.models.scores import Scores
from worker.models.tokens import TokenBatch

MULTI_LABEL_THRESHOLD = 0.5
# A named tuple's own constructor is Python code, and takes three times as long.
_encoded = partial(tuple.__new__, Encoded)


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
        self._names = np.array(model.labels, object)
        self._probe = self.encode(PROBE_TEXTS[:1])
        self._probe_scores = self.scores(self._probe)

    def encode(self, texts: Sequence[str]) -> list[Encoded]:
        tokens, truncated = self._tokenizer.tokenize(texts)
        return list(map(_encoded, zip(tokens.rows(), truncated, strict=True)))

    def scores(self, batch: Sequence[Encoded]) -> Scores:
        """Every class's score: [tickets, classes]."""
        tokens = TokenBatch.of(list(map(itemgetter(0), batch)))
        return self.scoring(run_strictly(self.engine, tokens, len(self.labels)))

    def predict(self, batch: Sequence[Encoded]) -> Predictions:
        scores = self.scores(batch)
        ranks = np.argsort(-scores, axis=1, kind="stable")
        best = ranks[:, : self._top_k]
        names, best_scores = self._names[best], np.take_along_axis(scores, best, axis=1)
        chosen = self._chosen(scores, ranks) if self.scoring.multi_label else None
        return Predictions(names.T.tolist(), best_scores.T.tolist(), chosen)

    def probe(self) -> None:
        change = np.abs(self.scores(self._probe) - self._probe_scores).max()
        if change > INDEPENDENCE_TOLERANCE:
            raise RuntimeError(f"a known-good ticket's score has moved by {change:.3f} since start")

    def _chosen(self, scores: Scores, ranks: NDArray[np.intp]) -> list[list[str]]:
        counts = (scores >= MULTI_LABEL_THRESHOLD).sum(axis=1).tolist()
        return [self._names[row[:count]].tolist() for row, count in zip(ranks, counts, strict=True)]
