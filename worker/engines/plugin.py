"""Users' own engines: `--engine package.module:Class`, built as `Class(context)`."""

import dataclasses
import importlib
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from worker.core.records import EngineTraits
from worker.engines.check import PROBE_TEXTS
from worker.engines.protocol import Batch, Engine
from worker.errors import UsageError
from worker.models.files import brief
from worker.models.scores import Logits, NamedHead, Scoring
from worker.models.tokenizing import TicketTokenizer
from worker.models.tokens import TokenBatch

_IN_FLIGHT = 16  # for an engine that batches by itself and does not say

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineContext:
    model_path: Path  # the transformers checkpoint; for a trained model, that of its encoder
    labels: tuple[str, ...]  # the first head's
    tokenizer: TicketTokenizer
    device: str
    threads: int
    builtin: Callable[[str], "BuiltinEngine"]  # builds and checks one by name, `auto` included
    heads: tuple[NamedHead, ...] = ()  # those after the first


class WrappedEngine:
    """A base for an engine that adds something to one of ours. Override `run`."""

    wraps = "auto"

    def __init__(self, context: EngineContext) -> None:
        self.tokenizer = context.tokenizer
        self.inner = context.builtin(self.wraps)
        self.traits = self.inner.traits
        self.tolerance = self.inner.tolerance

    def run(self, batch: Batch | TokenBatch) -> Logits:
        return self.inner.run(batch)


class BuiltinEngine:
    """One of ours as a plug-in gets it, which takes lists too."""

    def __init__(self, engine: Engine) -> None:
        self.name, self.traits, self.tolerance = engine.name, engine.traits, engine.tolerance
        self._engine = engine

    def run(self, batch: Batch | TokenBatch) -> Logits:
        return self._engine.run(TokenBatch.of(batch))


class PluggedEngine:
    """A user's engine, with defaults for all that it does not state."""

    def __init__(self, reference: str, context: EngineContext) -> None:
        self._engine = _import_class(reference)(context)
        if not callable(getattr(self._engine, "run", None)):
            raise UsageError(f"--engine {reference} has no method run(batch).")
        self.name = str(getattr(self._engine, "name", reference))
        tolerance = getattr(self._engine, "tolerance", None)
        self.tolerance: float = math.inf if tolerance is None else tolerance
        self.traits = _traits(self._engine, context.device, reference)
        self._flat = bool(getattr(self._engine, "flat_batches", False))
        logits = self.run(context.tokenizer.tokenize(PROBE_TEXTS[:1])[0])
        self.drops_heads = bool(context.heads) and np.size(logits) == len(context.labels)
        if self.drops_heads:
            names = ", ".join(head.name for head in context.heads)
            log.warning("--engine %s gives one head's logits, so labels lack %s.", reference, names)

    def run(self, batch: TokenBatch) -> Logits:
        logits: Logits = self._engine.run(batch if self._flat else batch.tolist())
        return logits


def scoring_of(engine: Engine, of_model: Scoring) -> Scoring:
    """For the heads whose logits this engine gives."""
    drops_heads = isinstance(engine, PluggedEngine) and engine.drops_heads
    return dataclasses.replace(of_model, heads=of_model.heads[:1]) if drops_heads else of_model


def _import_class(reference: str) -> Any:
    module, _, name = reference.partition(":")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"Cannot import --engine {reference} ({brief(error)}). Install its package, or add "
            f"its folder to PYTHONPATH."
        ) from None


def _traits(engine: Any, device: str, reference: str) -> EngineTraits:
    """From the engine's `traits`, overridden by any attribute of its own with a trait's name."""
    default = EngineTraits(
        device,
        pads=True,
        concurrency=_IN_FLIGHT if getattr(engine, "batches_itself", False) else 1,
        max_batch_size=32,
        max_batch_tokens=4096,
        max_wait_ms=5,
    )
    names = [field.name for field in dataclasses.fields(EngineTraits) if field.name != "device"]
    stated = {name: getattr(engine, name) for name in names if hasattr(engine, name)}
    traits = dataclasses.replace(getattr(engine, "traits", default), **stated)
    counts = (traits.concurrency, traits.max_batch_size, traits.max_batch_tokens)
    if not all(isinstance(count, int) and count >= 1 for count in counts) or traits.max_wait_ms < 0:
        raise UsageError(f"--engine {reference} states limits that cannot work: {traits}.")
    if traits.batches_itself:
        return dataclasses.replace(traits, max_batch_size=1, max_wait_ms=0)
    return traits
