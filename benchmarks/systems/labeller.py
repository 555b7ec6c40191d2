"""What the peer systems run: transformers in fp32, one ticket a pass.

On a CPU and mixed lengths, that beats a batch padded to its longest ticket.
"""

from collections.abc import Callable

import torch
from transformers import pipeline

from worker.config.settings import ModelSettings
from worker.models.model import open_model


def load_labeller(name: str) -> Callable[[str], str]:
    if name != "built-in":
        classify = pipeline("text-classification", model=name, device="cpu", truncation=True)
        return lambda text: classify(text)[0]["label"]
    # The built-in model has a head of its own, which no pipeline loads.
    model = open_model(ModelSettings())
    encoder = model.checkpoint.transformers_model(with_head=False)

    @torch.inference_mode()
    def label(text: str) -> str:
        token_ids = torch.tensor([model.tokenizer.encode([text])[0].token_ids])
        states = encoder(input_ids=token_ids).last_hidden_state
        pooled = states[:, 0] if model.head.pooling == "first" else states.mean(1)
        return model.labels[int(model.head(pooled.numpy())[..., : len(model.labels)].argmax())]

    return label
