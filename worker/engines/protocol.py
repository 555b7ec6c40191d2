"""What every engine does, token IDs in and logits out, and how to run many tickets on one."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from worker.core.records import EngineTraits
from worker.models.scores import Logits as Logits
from worker.models.tokens import TokenBatch
from worker.progress import advance

Batch: TypeAlias = Sequence[Sequence[int]]  # token IDs as lists, as most plug-ins take them
_Float = TypeVar("_Float", bound=np.floating)

# How far a float engine's score may lie from the reference engine's.
TOLERANCES = {"fp32": 0.001, "bf16": 0.05, "fp16": 0.02}
# Each core runs batches of its own, which are small enough to stay in its cache.
PACKED_ON_CPU = EngineTraits(
    "cpu", pads=False, concurrency=1, max_batch_size=32, max_batch_tokens=512, max_wait_ms=5
)


class Engine(Protocol):
    name: str  # as labels show it, such as `packed-int8`
    traits: EngineTraits
    tolerance: float  # how far a score, from 0 to 1, may lie from the reference engine's

    def run(self, batch: TokenBatch) -> Logits:
        """A row a ticket, in order, that depends on that ticket alone.

        The batch is never empty. Up to `traits.concurrency` threads call this at once, and a
        probe may come on top of those. The caller applies the temperature and the softmax.
        """
        ...


class EngineUnavailableError(Exception):
    """This engine does not run this model on this machine. `auto` passes over it quietly."""


def sorted_batches(
    lengths: Sequence[int], max_size: int, max_tokens: int, *, pads: bool
) -> Iterator[list[int]]:
    """Indexes, longest ticket first, in batches within both limits."""
    batch: list[int] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        cost = lengths[batch[0]] if pads and batch else lengths[index]
        if batch and (len(batch) == max_size or tokens + cost > max_tokens):
            yield batch
            batch, tokens, cost = [], 0, lengths[index]
        batch.append(index)
        tokens += cost
    if batch:
        yield batch


def run_all(engine: Engine, tickets: Batch | TokenBatch) -> Logits:
    """A row for each of one or more tickets, in their order."""
    flat = TokenBatch.of(tickets)
    lengths = flat.lengths.tolist()
    return in_batches(lambda batch: engine.run(flat.take(batch)), lengths, engine.traits)


def in_batches(
    run: Callable[[list[int]], NDArray[_Float]], lengths: Sequence[int], traits: EngineTraits
) -> NDArray[_Float]:
    """The rows that `run` gives for batches of indexes, in the order of `lengths`."""
    size = 1 if traits.batches_itself else traits.max_batch_size
    batches = list(sorted_batches(lengths, size, traits.max_batch_tokens, pads=traits.pads))
    parts = []
    with ThreadPoolExecutor(traits.concurrency) as pool:
        for part in pool.map(run, batches):
            parts.append(part)
            advance(len(part))
    return np.concatenate(parts)[np.argsort(np.concatenate(batches))]
