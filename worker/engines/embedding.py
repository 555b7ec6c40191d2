"""Pooled embeddings from a float engine, to fit a head on."""

from collections.abc import Callable

from worker.engines.bulk import run_all
from worker.engines.choose import float_engine
from worker.engines.hardware import restoring_torch_threads, usable_cores
from worker.engines.protocol import Batch, Logits
from worker.models.checkpoint import Checkpoint
from worker.models.weights import Head, Pooling


def embed(
    checkpoint: Checkpoint,
    tickets: Batch,
    device: str,
    threads: int | None = None,
    advance: Callable[[int], None] | None = None,
    pooling: Pooling = "mean",
    *,
    unit: bool = True,
) -> Logits:
    """[tickets, hidden], pooled and with `unit` of length 1. `advance` hears each batch's size."""
    engine = float_engine(checkpoint, Head(pooling, unit), device, threads or usable_cores())
    with restoring_torch_threads():
        return run_all(engine, tickets, advance)
