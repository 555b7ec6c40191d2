"""An engine that does nothing, with a GPU's batch limits, so that only the host side is timed."""

import numpy as np

from worker.engines.plugin import EngineContext
from worker.engines.protocol import Batch, Logits


class NullEngine:
    name = "null"
    pads = False
    concurrency = 2
    max_batch_size = 256
    max_batch_tokens = 32_768

    def __init__(self, context: EngineContext) -> None:
        self._classes = len(context.labels)

    def run(self, batch: Batch) -> Logits:
        return np.zeros((len(batch), self._classes), np.float32)
