"""For plug-in engines that know of one head: they see the first, and the rest go round them."""

import threading

import numpy as np

from worker.engines.protocol import Batch, Engine, Logits
from worker.models.tokens import TokenBatch


class FirstHeadEngine:
    """One of our engines, which gives the first head's logits and keeps the others aside."""

    def __init__(self, whole: Engine, classes: int) -> None:
        self.name, self.traits, self.tolerance = whole.name, whole.traits, whole.tolerance
        self._whole, self._classes = whole, classes
        self._thread = threading.local()

    def run(self, batch: Batch) -> Logits:
        batch = TokenBatch.of(batch)
        logits = self._whole.run(batch)
        self._thread.last = batch, logits[:, self._classes :]
        return logits[:, : self._classes].copy()

    def further_logits(self, batch: Batch) -> Logits:
        """From this thread's last `run`, and from another pass for tickets that were not in it.

        Tickets are matched by their tokens, since a plug-in may reorder, skip or rewrite them.
        """
        batch = TokenBatch.of(batch)
        last = vars(self._thread).pop("last", None)
        known = dict(zip(_keys(last[0]), last[1], strict=True)) if last else {}
        keys = _keys(batch)
        if unseen := [place for place, key in enumerate(keys) if key not in known]:
            logits = self._whole.run(batch.take(unseen))[:, self._classes :]
            known.update(zip((keys[place] for place in unseen), logits, strict=True))
        return np.stack([known[key] for key in keys])


def _keys(batch: TokenBatch) -> list[tuple[int, ...]]:
    return list(map(tuple, batch.tolist()))
