"""Rotary positions and local attention, as a ModernBERT's config.json describes them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
# Before transformers 5 each base had a key of its own.
_OLD_BASES = {_GLOBAL: ("global_rope_theta", 160_000.0), _LOCAL: ("local_rope_theta", 10_000.0)}


class Attention(NamedTuple):
    base: float  # of the angles
    reach: int | None


def attention_by_layer(config: Mapping[str, Any]) -> list[Attention] | None:
    """None for scaled angles, or for another kind of attention."""
    kinds = {}
    for kind, (key, default) in _OLD_BASES.items():
        rope = (config.get("rope_parameters") or {}).get(kind) or {}
        base = rope.get("rope_theta", config.get(key, default))
        if base and rope.get("rope_type", "default") == "default":
            reach = config.get("sliding_window", config.get("local_attention", 128) // 2)
            kinds[kind] = Attention(base, reach if kind == _LOCAL else None)
    every = config.get("global_attn_every_n_layers", 3)
    layers = config.get("layer_types") or [
        _LOCAL if index % every else _GLOBAL for index in range(config["num_hidden_layers"])
    ]
    if config.get("rope_scaling") or not kinds.keys() >= set(layers):
        return None
    return [kinds[kind] for kind in layers]


def rotation_table(base: float, positions: int, head_size: int) -> Tensor:
    """[positions, 2, head size / 2]: cosines, then sines.

    The angles are rounded as transformers rounds them. Powers, cosines and sines are taken in
    fp64, so that every machine rounds to the same table.
    """
    rates = 1 / torch.tensor([base ** (i / head_size) for i in range(0, head_size, 2)])
    angles = (torch.arange(positions)[:, None] * rates).double()
    return torch.stack([angles.cos(), angles.sin()], dim=1).float()
