"""Run a whole list of tickets through an engine, for work that has no stream to keep up with."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from worker.engines.protocol import Batch, Engine, Logits
from worker.models.tokens import TokenBatch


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


def run_all(engine: Engine, tickets: Batch, advance: Callable[[int], None] | None = None) -> Logits:
    """A row for each of one or more tickets, in their order."""
    traits = engine.traits
    size = 1 if traits.batches_itself else traits.max_batch_size
    flat = TokenBatch.of(tickets)
    lengths = flat.lengths.tolist()
    batches = list(sorted_batches(lengths, size, traits.max_batch_tokens, pads=traits.pads))
    parts = []
    with ThreadPoolExecutor(traits.concurrency) as pool:
        for part in pool.map(lambda batch: engine.run(flat.take(batch)), batches):
            parts.append(part)
            if advance:
                advance(len(part))
    return np.concatenate(parts)[np.argsort(np.concatenate(batches))]
