"""Users' own engines: `--engine package.module:Class`, built as `Class(context)`."""

import dataclasses
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worker.delivery.model import EngineTraits
from worker.engines.protocol import Batch, Engine, Logits
from worker.errors import UsageError
from worker.models.files import brief
from worker.models.tokenizing import TicketTokenizer
from worker.models.tokens import TokenBatch

_IN_FLIGHT = 16  # for an engine that batches by itself and does not say


@dataclass(frozen=True)
class EngineContext:
    model_path: Path  # the transformers checkpoint; for a trained model, that of its encoder
    labels: tuple[str, ...]
    tokenizer: TicketTokenizer
    device: str
    threads: int
    builtin: Callable[[str], Engine]  # builds and checks one of ours by name, `auto` included


class WrappedEngine:
    """A base for an engine that adds something to one of ours. Override `run`."""

    wraps = "auto"

    def __init__(self, context: EngineContext) -> None:
        self.tokenizer = context.tokenizer
        self.inner = context.builtin(self.wraps)
        self.traits = self.inner.traits
        self.tolerance = self.inner.tolerance

    def run(self, batch: Batch) -> Logits:
        return self.inner.run(batch)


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

    def run(self, batch: Batch) -> Logits:
        if self._flat:
            batch = TokenBatch.of(batch)
        elif isinstance(batch, TokenBatch):
            batch = batch.tolist()
        logits: Logits = self._engine.run(batch)
        return logits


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
