"""transformers itself: as it is often first written, and sorted by length."""

import dataclasses

import torch

from benchmarks.engines.task import Task, padded
from worker.engines.hardware import use_torch_threads
from worker.engines.packed import has_fast_bf16
from worker.engines.protocol import EngineUnavailableError
from worker.models.scores import Logits
from worker.models.tokens import TokenBatch


class Transformers:
    def __init__(self, task: Task, dtype: torch.dtype) -> None:
        on_cpu = task.device == "cpu"
        if dtype == torch.float16 and on_cpu:
            raise EngineUnavailableError("fp16 is for GPUs")
        if dtype == torch.bfloat16 and not (on_cpu and has_fast_bf16()):
            raise EngineUnavailableError("it needs a CPU with bf16 instructions")
        self.traits = task.peer_traits()
        self.head, self.threads, self.pad_to = task.model.head, 1, 0
        module = task.model.checkpoint.transformers_model(with_head=self.head is None)
        self.module = module.to(task.device, dtype)

    def run(self, batch: TokenBatch) -> Logits:
        use_torch_threads(self.threads)
        arrays = padded(batch, self.module.config.pad_token_id, self.pad_to)
        inputs = {name: torch.from_numpy(a).to(self.traits.device) for name, a in arrays.items()}
        with torch.inference_mode():
            output = self.module(**inputs)
            if self.head is None:
                return output.logits.float().cpu().numpy()
            states, kept = output.last_hidden_state.float(), inputs["attention_mask"][..., None]
            first = self.head.pooling == "first"
            pooled = states[:, 0] if first else (states * kept).sum(1) / kept.sum(1)
            return self.head(pooled.cpu().numpy())


class Naive(Transformers):
    """fp32, batches of 16, padded to the model's whole window, one stream on all cores."""

    def __init__(self, task: Task) -> None:
        super().__init__(task, torch.float32)
        self.threads, self.pad_to = task.threads, task.model.tokenizer.max_tokens
        self.traits = dataclasses.replace(
            self.traits, concurrency=1, max_batch_size=16, max_batch_tokens=16 * self.pad_to
        )
