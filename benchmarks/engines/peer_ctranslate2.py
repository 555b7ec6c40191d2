"""CTranslate2's encoder in int8. It has no heads, so numpy runs the head."""

from functools import partial
from pathlib import Path

import ctranslate2
import numpy as np
from ctranslate2.specs import common_spec, transformer_spec

from benchmarks.engines.task import Task
from worker.models.scores import Logits
from worker.models.tokens import TokenBatch
from worker.models.weights import Encoder

_ACTIVATIONS = {"gelu": "GELU", "gelu_tanh": "GELUTanh", "relu": "RELU"}


class CTranslate2:
    def __init__(self, task: Task, precision: str) -> None:
        weights = task.model.weights
        convert = partial(_convert, weights.encoder, precision)
        folder = task.converted(f"ctranslate2-{precision}", "ctranslate2", convert)
        self.encoder = ctranslate2.Encoder(
            str(folder), compute_type=precision, inter_threads=task.threads, intra_threads=1
        )
        self.head, self.traits = weights.head, task.peer_traits()

    def run(self, batch: TokenBatch) -> Logits:
        output = self.encoder.forward_batch(batch.tolist())
        states = np.asarray(output.last_hidden_state)
        read = [1 if self.head.pooling == "first" else length for length in batch.lengths]
        pooled = np.stack([rows[:n].mean(0) for rows, n in zip(states, read, strict=True)])
        return self.head(pooled)


def _convert(encoder: Encoder, precision: str, folder: Path) -> None:
    layout = transformer_spec.TransformerEncoderSpec(
        len(encoder.layers),
        encoder.attention_heads,
        pre_norm=False,
        activation=common_spec.Activation[_ACTIVATIONS[encoder.activation]],
        layernorm_embedding=True,
    )
    layout.scale_embeddings = False
    # Copies, because the converter scales matrices in place and other contenders share these.
    layout.embeddings[0].weight = encoder.word_embeddings.copy()
    layout.position_encodings.encodings = encoder.position_embeddings
    norms, linears = [(layout.layernorm_embedding, encoder.embedding_norm)], []
    for theirs, ours in zip(layout.layer, encoder.layers, strict=True):
        attention, ffn = theirs.self_attention, theirs.ffn
        norms += [(attention.layer_norm, ours.attention_norm), (ffn.layer_norm, ours.output_norm)]
        linears += zip(attention.linear, (ours.qkv, ours.attention_out), strict=True)
        linears += [(ffn.linear_0, ours.up), (ffn.linear_1, ours.down)]
    for target, norm in norms:
        target.gamma, target.beta = norm.weight, norm.bias
    for target, linear in linears:
        target.weight, target.bias = linear.weight.copy(), linear.bias
    spec = transformer_spec.TransformerEncoderModelSpec(layout)
    spec.register_vocabulary([str(token) for token in range(len(encoder.word_embeddings))])
    spec.config.unk_token, spec.config.layer_norm_epsilon = "0", encoder.embedding_norm.epsilon
    spec.validate()
    spec.optimize(quantization=precision)
    spec.save(str(folder))
