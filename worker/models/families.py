"""The checkpoints that the packed engines run. A family is a table of weight names."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from worker.models.weights import Activation, Encoder, Head, HeadLayer, Layer, Linear, Norm


@dataclass(frozen=True)
class Family:
    prefix: str  # of the encoder's weights in a checkpoint with a head
    layer: str
    qkv: tuple[str, str, str]
    attention_out: str
    attention_norm: str
    up: str
    down: str
    output_norm: str
    head: tuple[tuple[str, Activation], ...]
    layers_key: str = "num_hidden_layers"  # this and the next two are keys of config.json
    heads_key: str = "num_attention_heads"
    activation_key: str = "hidden_act"
    positions_follow_padding: bool = False  # the first position is the padding ID plus one


_BERT = Family(
    prefix="bert.",
    layer="encoder.layer",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_out="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    down="output.dense",
    output_norm="output.LayerNorm",
    head=(("pooler.dense", "tanh"), ("classifier", "none")),
)
_ROBERTA = replace(
    _BERT,
    prefix="roberta.",
    head=(("classifier.dense", "tanh"), ("classifier.out_proj", "none")),
    positions_follow_padding=True,
)
_DISTILBERT = Family(
    prefix="distilbert.",
    layer="transformer.layer",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_out="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    output_norm="output_layer_norm",
    head=(("pre_classifier", "relu"), ("classifier", "none")),
    layers_key="n_layers",
    heads_key="n_heads",
    activation_key="activation",
)
FAMILIES = {"bert": _BERT, "distilbert": _DISTILBERT, "roberta": _ROBERTA, "xlm-roberta": _ROBERTA}
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def family_of(config: Mapping[str, Any]) -> Family | None:
    """None for any architecture or option that the packed engines do not implement."""
    family = FAMILIES.get(config.get("model_type", ""))
    usable = (
        family is not None
        and config.get(family.activation_key, "gelu") in _ACTIVATIONS
        and config.get("position_embedding_type", "absolute") == "absolute"
        and not config.get("is_decoder")
        and not config.get("quantization_config")
    )
    return family if usable else None


def first_position(config: Mapping[str, Any]) -> int:
    family = FAMILIES.get(config.get("model_type", ""))
    return config.get("pad_token_id", 1) + 1 if family and family.positions_follow_padding else 0


def plain_name(name: str, family: Family) -> str:
    """A weight's name without the family's prefix, and in today's spelling."""
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
    return name.replace("LayerNorm.beta", "LayerNorm.bias").removeprefix(family.prefix)


def read_encoder(
    family: Family, config: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> Encoder:
    plain = {plain_name(name, family): tensor for name, tensor in tensors.items()}

    def linear(*names: str) -> Linear:
        weights = [plain[f"{name}.weight"] for name in names]
        biases = [plain[f"{name}.bias"] for name in names]
        weight = torch.cat(weights) if len(names) > 1 else weights[0]
        return Linear(weight.float(), torch.cat(biases).float())

    def norm(name: str) -> Norm:
        epsilon = config.get("layer_norm_eps", 1e-12)
        return Norm(plain[f"{name}.weight"].float(), plain[f"{name}.bias"].float(), epsilon)

    def layer(stem: str) -> Layer:
        return Layer(
            qkv=linear(*(stem + name for name in family.qkv)),
            attention_out=linear(stem + family.attention_out),
            attention_norm=norm(stem + family.attention_norm),
            up=linear(stem + family.up),
            down=linear(stem + family.down),
            output_norm=norm(stem + family.output_norm),
        )

    positions = plain["embeddings.position_embeddings.weight"][first_position(config) :].float()
    if (token_types := plain.get("embeddings.token_type_embeddings.weight")) is not None:
        positions = positions + token_types[0].float()
    return Encoder(
        word_embeddings=plain["embeddings.word_embeddings.weight"].float(),
        position_embeddings=positions,
        embedding_norm=norm("embeddings.LayerNorm"),
        layers=tuple(layer(f"{family.layer}.{i}.") for i in range(config[family.layers_key])),
        attention_heads=config[family.heads_key],
        activation=_ACTIVATIONS[config.get(family.activation_key, "gelu")],
    )


def read_head(family: Family, tensors: Mapping[str, Tensor]) -> Head:
    plain = {plain_name(name, family): tensor for name, tensor in tensors.items()}
    layers = (
        HeadLayer(plain[f"{name}.weight"].float(), plain[f"{name}.bias"].float(), activation)
        for name, activation in family.head
    )
    return Head("first", layers=tuple(layers))
