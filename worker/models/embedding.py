"""Pooled embeddings from the packed float engine, to fit a head on."""

from collections.abc import Callable, Sequence

from worker.engines.bulk import run_all
from worker.engines.choose import float_engine
from worker.engines.hardware import restoring_torch_threads, usable_cores
from worker.engines.protocol import Batch, Logits
from worker.engines.weights import Head, Pooling, Weights
from worker.models.checkpoint import Checkpoint


class Embedder:
    """For an encoder with a delta, pass `checkpoint.with_delta(delta)`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        pooling: Pooling = "mean",
        normalize: bool = False,
        max_tokens: int | None = None,
        device: str = "auto",
        threads: int | None = None,
    ) -> None:
        self.tokenizer = checkpoint.tokenizer(max_tokens)
        weights = Weights(checkpoint.encoder(), Head(pooling, normalize))
        self._engine = float_engine(weights, device, threads or usable_cores())

    def embed(self, texts: Sequence[str], advance: Callable[[int], None] | None = None) -> Logits:
        """[texts, hidden], in order. `advance` hears the size of each finished batch."""
        return self.embed_tokens([t.token_ids for t in self.tokenizer.encode(texts)], advance)

    def embed_tokens(self, tickets: Batch, advance: Callable[[int], None] | None = None) -> Logits:
        with restoring_torch_threads():
            return run_all(self._engine, tickets, advance)
