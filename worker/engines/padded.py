"""Any sequence classifier, through transformers. In fp32 this is the reference engine."""

import threading
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch

from worker.core.records import EngineTraits
from worker.engines.cuda import steady_kernels
from worker.engines.encoder import DTYPES
from worker.engines.hardware import use_torch_threads
from worker.engines.protocol import TOLERANCES, sorted_batches
from worker.models.checkpoint import Checkpoint
from worker.models.scores import Logits
from worker.models.tokens import TokenBatch
from worker.models.weights import Head


class PaddedEngine:
    def __init__(
        self, checkpoint: Checkpoint, head: Head | None, device: str, precision: str, threads: int
    ) -> None:
        """With no `head`, the checkpoint's own."""
        on_gpu = device != "cpu"
        self._kernels = partial(steady_kernels, split_sums=True) if on_gpu else nullcontext
        self.name = f"padded-{precision}"
        self.tolerance = TOLERANCES[precision]
        self.traits = EngineTraits(
            device,
            pads=True,
            concurrency=1,
            max_batch_size=128 if on_gpu else 32,
            max_batch_tokens=16_384 if on_gpu else 1024,
            max_wait_ms=10 if on_gpu else 5,
        )
        self._device, self._threads, self._head = device, threads, head
        module = checkpoint.transformers_model(with_head=head is None)
        self._module = module.to(device, DTYPES[precision])
        # A decoder finds a ticket's last token by its padding. With none it takes one at a time.
        self._pad_id: int | None = getattr(module.config, "pad_token_id", None)
        self._lock = threading.Lock()  # not every transformers model can run twice at once

    def run(self, batch: TokenBatch) -> Logits:
        use_torch_threads(self._threads)
        size = 1 if self._pad_id is None else self.traits.max_batch_size
        lengths = batch.lengths.tolist()
        groups = sorted_batches(lengths, size, self.traits.max_batch_tokens, pads=True)
        with self._lock, self._kernels(), torch.inference_mode():
            logits = np.concatenate([self._forward(batch.take(group)) for group in groups])
        return logits[np.argsort(np.concatenate(groups))]

    def _forward(self, batch: TokenBatch) -> Logits:
        ids, mask = (torch.from_numpy(x).to(self._device) for x in batch.padded(self._pad_id or 0))
        output = self._module(input_ids=ids, attention_mask=mask)
        if self._head is None:
            return np.asarray(output.logits.float().cpu())
        states = output.last_hidden_state.float()
        if self._head.pooling == "first":
            pooled = states[:, 0]
        else:
            pooled = (states * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)
        return self._head(pooled.cpu().numpy()).astype(np.float32)
