"""Plug-in engines with the CUDA engine's batch limits, so that only the host side is timed."""

import threading
import time

import numpy as np

from worker.engines.plugin import EngineContext
from worker.engines.protocol import Batch
from worker.models.scores import Logits
from worker.models.tokens import TokenBatch


class NullEngine:
    """It does nothing. Like any plug-in that doesn't ask otherwise, it is handed Python lists."""

    name = "null"
    pads = False
    concurrency = 2
    max_batch_size = 512
    max_batch_tokens = 16_384
    max_wait_ms = 10

    def __init__(self, context: EngineContext) -> None:
        self._classes = len(context.labels) + sum(len(head.labels) for head in context.heads)

    def run(self, batch: Batch) -> Logits:
        return np.zeros((len(batch), self._classes), np.float32)


class FlatNullEngine(NullEngine):
    """It takes one flat array, as our own engines do."""

    flat_batches = True


class SleepingH100(FlatNullEngine):
    """It sleeps, without the GIL, for as long as an H100's roofline gives DistilBERT."""

    name = "sleeping-h100"
    _TOKEN_S = 0.0036 / 16_384
    _LEAST_S = 0.0005  # launching a graph and copying its result back

    def __init__(self, context: EngineContext) -> None:
        super().__init__(context)
        self._device = threading.Lock()  # the second slot's batch queues behind the first's

    def run(self, batch: Batch) -> Logits:
        with self._device:
            time.sleep(max(self._LEAST_S, self._TOKEN_S * len(TokenBatch.of(batch).ids)))
        return super().run(batch)
