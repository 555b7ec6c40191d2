"""A user's plug-in engines, written against release 0.1.0. Never adapt them to a later one."""

import math
import os
import time

import numpy as np

from worker.engines.plugin import EngineContext, WrappedEngine
from worker.engines.protocol import Batch, Logits

# Far from where six decimals round, so that every CPU writes the same digits.
_SCORES = (0.7, 0.2, 0.075, 0.025)


def _require_lists_of_ints(batch):
    assert type(batch) is list, type(batch)
    assert {type(ticket) for ticket in batch} == {list}
    assert {type(token) for ticket in batch for token in ticket} == {int}


class Checksum:
    """An engine of its own, for four classes. The sum of a ticket's tokens picks its label."""

    name = "checksum"
    batches_itself = True
    concurrency = 4

    def __init__(self, context: EngineContext) -> None:
        assert len(context.labels) == len(_SCORES)
        assert (context.model_path / "config.json").is_file()
        assert (context.device, context.threads) == ("cpu", 1)
        self.tokenizer = context.tokenizer

    def run(self, batch: Batch):
        _require_lists_of_ints(batch)
        return [[math.log(_SCORES[(sum(ticket) + n) % 4]) for n in range(4)] for ticket in batch]


class Crashing(Checksum):
    """Ends the process on one ticket, once the others have been committed."""

    def run(self, batch: Batch):
        if "crash" in self.tokenizer.decode(batch[0]):
            time.sleep(3)
            os._exit(1)
        return super().run(batch)


class Censor(WrappedEngine):
    """Wraps ours. It rewrites one word before the model sees it, and fails on another."""

    name = "censor"

    def __init__(self, context: EngineContext) -> None:
        super().__init__(context)
        self.tolerance = None  # its answers differ from the reference's on purpose
        encoded = self.tokenizer.encode(["widget", "invoice"])
        _require_lists_of_ints([token_ids for token_ids, _truncated in encoded])
        self._word, self._replacement = (ticket.token_ids[1:-1] for ticket in encoded)

    def run(self, batch: Batch) -> Logits:
        _require_lists_of_ints(batch)
        if any("poison" in self.tokenizer.decode(ticket) for ticket in batch):
            raise RuntimeError("a drill")
        logits = super().run([self._rewritten(ticket) for ticket in batch])
        assert (type(logits), logits.dtype, len(logits)) == (np.ndarray, np.float32, len(batch))
        return logits

    def _rewritten(self, ticket):
        for start in range(len(ticket)):
            end = start + len(self._word)
            if ticket[start:end] == self._word:
                return ticket[:start] + self._replacement + ticket[end:]
        return ticket
