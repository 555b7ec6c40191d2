"""What every engine does, token IDs in and logits out, and how to run many tickets on one."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeAlias

import numpy as np

from worker.core.records import EngineTraits
from worker.errors import SlowDownError
from worker.models.scores import Logits as Logits
from worker.models.tokens import TokenBatch
from worker.progress import advance

Batch: TypeAlias = Sequence[Sequence[int]]  # token IDs as lists, as most plug-ins take them

# How far a float engine's score may lie from the reference engine's.
TOLERANCES = {"fp32": 0.001, "bf16": 0.05, "fp16": 0.02}
# Each core runs batches of its own, which are small enough to stay in its cache.
PACKED_ON_CPU = EngineTraits(
    "cpu", pads=False, concurrency=1, max_batch_size=32, max_batch_tokens=512, max_wait_ms=5
)
# Libraries say so in their own words.
_OUT_OF_MEMORY = re.compile("(?i)(out of|allocate|not enough) memory|bad_alloc|alloc_failed")


class Runner(Protocol):
    traits: EngineTraits

    def run(self, batch: TokenBatch) -> Logits:
        """A row a ticket, in order, that depends on that ticket alone.

        The batch is never empty. Up to `traits.concurrency` threads call this at once, and a
        probe may come on top of those. The caller applies the temperature and the softmax.
        """
        ...


class Engine(Runner, Protocol):
    name: str  # as labels show it, such as `packed-int8`
    tolerance: float  # how far a score, from 0 to 1, may lie from the reference engine's


class EngineUnavailableError(Exception):
    """This engine does not run this model on this machine. `auto` passes over it quietly."""


class CheckError(Exception):
    """An engine gave an answer that cannot be used."""


def run_strictly(engine: Engine, batch: TokenBatch, classes: int) -> Logits:
    """A finite row for each ticket, or an error. Every batch is run through here."""
    if not batch:
        return np.empty((0, classes), np.float32)
    try:
        logits = np.asarray(engine.run(batch), np.float32)
    except (MemoryError, RuntimeError, OSError) as error:
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            raise SlowDownError(f"{engine.traits.device} ran out of memory") from error
        raise
    if logits.shape != (len(batch), classes):
        raise CheckError(
            f"it gave results of shape {logits.shape} for {len(batch)} tickets of {classes} classes"
        )
    if not np.isfinite(logits).all():
        raise CheckError("it gave a score that is not finite")
    return logits


def sorted_batches(
    lengths: Sequence[int], max_size: int, max_tokens: int, *, pads: bool
) -> list[list[int]]:
    """Indexes, longest ticket first, in batches within both limits."""
    batches: list[list[int]] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        tokens += lengths[batches[-1][0] if pads and batches else index]
        if not batches or len(batches[-1]) == max_size or tokens > max_tokens:
            batches.append([])
            tokens = lengths[index]
        batches[-1].append(index)
    return batches


def run_all(runner: Runner, tickets: Batch | TokenBatch) -> Logits:
    """A row for each of one or more tickets, in their order."""
    flat, traits, parts = TokenBatch.of(tickets), runner.traits, []
    size = 1 if traits.batches_itself else traits.max_batch_size
    batches = sorted_batches(flat.lengths.tolist(), size, traits.max_batch_tokens, pads=traits.pads)
    with ThreadPoolExecutor(traits.concurrency) as pool:
        for part in pool.map(lambda batch: runner.run(flat.take(batch)), batches):
            parts.append(part)
            advance(len(part))
    return np.concatenate(parts)[np.argsort(np.concatenate(batches))]
