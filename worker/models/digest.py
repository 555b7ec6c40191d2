"""A model's digest: twelve hex digits over everything that decides its answers.

It reads tensors as they are stored and does no arithmetic, so every machine gets the same one.
The name, the place, the sharding, the engine and the device play no part.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# Keys of config.json that say where it came from, or that the facts already cover.
_IGNORED_CONFIG = {"_name_or_path", "transformers_version", "label2id", "id2label"}


def digest_of(
    tensors: Mapping[str, Tensor],
    config: Mapping[str, Any],
    tokenizer_fingerprint: bytes,
    facts: Mapping[str, Any],
) -> str:
    kept_config = {key: value for key, value in config.items() if key not in _IGNORED_CONFIG}
    digest = hashlib.sha256(tokenizer_fingerprint)
    digest.update(json.dumps([facts, kept_config], sort_keys=True).encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:12]
