"""The model folder, which `train` writes and the built-in model uses.

ticket-model.json   the manifest
head.safetensors    `0.weight`, `0.bias`, `1.weight`, ...: linear layers on the pooled row.
                    The last has a row for each of `labels`, then for those of each of `heads`.
                    With `min_similarity` in the manifest, also `origin` and `centres`.
delta.safetensors   optional: `MODULE.up` [out, rank] and `MODULE.down` [rank, in]
encoder/            a transformers checkpoint, unless the manifest names one
"""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, get_args

import safetensors.torch
from torch import Tensor

from worker.errors import StopError, UsageError
from worker.models.atomic import replacing_folder
from worker.models.files import read_json, read_tensors
from worker.models.scores import NamedHead
from worker.models.weights import Activation, Familiarity, Head, HeadLayer, Pooling
from worker.settings.cleaning import Cleaning, RuleSet

FORMAT_VERSION = 2  # adds `cleaning.rules` and the keys in _SINCE_FORMAT_2
MANIFEST_FILE = "ticket-model.json"
HEAD_FILE = "head.safetensors"
DELTA_FILE = "delta.safetensors"
ENCODER_FOLDER = "encoder"
BUILTIN_FOLDER = Path(__file__).parent / "builtin"
BUILTIN_NAMES = ("builtin", "builtin-multilingual", "builtin-1")  # it, and the folders beside it
# The keys that format 1 lacks, and what their absence means.
_SINCE_FORMAT_2: dict[str, Any] = {
    "languages": [],
    "tail_share": 0.0,
    "heads": [],
    "min_confidence": 0.0,
    "text_fields": [],
    "label_field": None,
    "prompt": "",
    "min_similarity": None,
}
_OWN_NAMES = (MANIFEST_FILE, HEAD_FILE, DELTA_FILE, ENCODER_FOLDER)
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")  # file browsers leave these


class LowRank(NamedTuple):
    """`up @ down` is added to a linear layer's weight, so any scale belongs in `up`."""

    up: Tensor  # [out, rank]
    down: Tensor  # [rank, in]


# By the module's name in transformers' AutoModel, such as `encoder.layer.0.attention.self.query`.
Delta: TypeAlias = Mapping[str, LowRank]


@dataclass(frozen=True)
class Manifest:
    name: str
    labels: tuple[str, ...]
    encoder: str | None  # NAME@REVISION, or None for the one stored in the folder
    max_tokens: int
    tail_share: float = 0.0  # of a truncated ticket's tokens, the share taken from its end
    pooling: Pooling = "mean"
    normalize: bool = False  # scale the pooled row to length 1 before the head
    temperature: float = 1.0  # logits are divided by it
    multi_label: bool = False
    cleaning: Cleaning = field(default_factory=Cleaning)
    notes: Mapping[str, Any] = field(default_factory=dict)  # how it was made; not in the digest
    languages: tuple[str, ...] = ()  # those that it reads, as ISO 639-1 codes; none if unknown
    heads: tuple[NamedHead, ...] = ()  # those after the first
    min_confidence: float = 0.0  # the first head's labels need review under it
    # The fields that it was trained on, unless they were the default ones. Not in the digest.
    text_fields: tuple[str, ...] = ()
    label_field: str | None = None  # the first head's
    prompt: str = ""  # goes before each ticket's text


@dataclass(frozen=True)
class ModelFolder:
    manifest: Manifest
    head: Head
    delta: Delta
    familiarity: Familiarity | None = None


def is_model_folder(path: Path) -> bool:
    return (path / MANIFEST_FILE).is_file()


def check_writable(path: Path) -> None:
    """Refuse a place that holds anything but an earlier model. Call it before long work."""
    if not path.exists():
        return
    if not path.is_dir():
        raise UsageError(f"{path} exists and is not a model folder. Name a new or empty folder.")
    ours = _OWN_NAMES if is_model_folder(path) else ()
    if others := sorted({entry.name for entry in path.iterdir()} - {*ours, *_LITTER}):
        raise UsageError(
            f"{path} would be replaced whole, and holds {others[0]}, which is not part of a model. "
            "Name a new or empty folder."
        )


def write_folder(
    path: Path,
    manifest: Manifest,
    head_layers: Sequence[HeadLayer],
    *,
    delta: Delta | None = None,
    familiarity: Familiarity | None = None,
    fill: Callable[[Path], None] | None = None,
) -> None:
    """Write the whole folder or nothing, replacing an earlier model there.

    `fill` gets the unfinished folder, and adds ENCODER_FOLDER if the manifest names no encoder.
    The delta is stored in the type that it has, so half precision halves it.
    """
    check_writable(path)
    document = {"format": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    for key in _SINCE_FORMAT_2:
        if not document.get(key):
            document.pop(key, None)
    if familiarity:
        document["min_similarity"] = familiarity.min_similarity
    # The oldest format that holds it, so that an older release reads all that it can read rightly.
    if manifest.cleaning.rules == "basic" and document.keys().isdisjoint(_SINCE_FORMAT_2):
        document["format"] = 1
    document["cleaning"] = manifest.cleaning.stored()
    document["head_activations"] = [layer.activation for layer in head_layers]
    document["delta"] = bool(delta)
    head = {
        f"{index}.{part}": getattr(layer, part).float()
        for index, layer in enumerate(head_layers)
        for part in ("weight", "bias")
    }
    if familiarity:
        head |= {"origin": familiarity.origin.float(), "centres": familiarity.centres.half()}
    try:
        with replacing_folder(path) as draft:
            text = json.dumps(document, indent=2, ensure_ascii=False)
            (draft / MANIFEST_FILE).write_text(text + "\n", encoding="utf-8")
            _write_tensors(draft / HEAD_FILE, head)
            if delta:
                _write_tensors(draft / DELTA_FILE, flatten_delta(delta))
            if fill:
                fill(draft)
            read_folder(draft)
    except OSError as error:
        raise StopError(f"Cannot write the model to {path}: {error.strerror or error}.") from None


def read_folder(path: Path) -> ModelFolder:
    document = read_json(path / MANIFEST_FILE)
    version = document.get("format")
    if type(version) is int and version > FORMAT_VERSION:
        raise StopError(
            f"The model in {path} has format {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade ticket-worker."
        )
    try:
        manifest = _manifest(document)
        tensors = read_tensors(path / HEAD_FILE)
        layers = _head_layers(tensors, document["head_activations"])
        familiarity = _familiarity(tensors, document.get("min_similarity"))
        width = len(manifest.labels) + sum(len(head.labels) for head in manifest.heads)
        if layers[-1].weight.shape[0] != width:
            raise ValueError("its head and its labels differ in number")
        if manifest.encoder is None and not (path / ENCODER_FOLDER).is_dir():
            raise ValueError(f"it names no encoder and has no {ENCODER_FOLDER} folder")
        delta = _delta(read_tensors(path / DELTA_FILE)) if document["delta"] else {}
    except (KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise StopError(
            f"The model in {path} is damaged: {cause}. Copy or train it again."
        ) from None
    if manifest.cleaning.rules not in get_args(RuleSet):
        raise StopError(
            f"The model in {path} needs the cleaning rules {manifest.cleaning.rules!r}, which this "
            "release lacks. Upgrade ticket-worker."
        )
    head = Head(manifest.pooling, manifest.normalize, layers)
    return ModelFolder(manifest, head, delta, familiarity)


def flatten_delta(delta: Delta) -> dict[str, Tensor]:
    return {
        f"{module}.{part}": tensor
        for module, pair in delta.items()
        for part, tensor in pair._asdict().items()
    }


def _write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    path.write_bytes(safetensors.torch.save(plain))


def _is_list_of(value: Any, holds: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and bool(value) and all(map(holds, value))


_RULES: dict[str, Callable[[Any], bool]] = {
    "format": lambda value: value in range(1, FORMAT_VERSION + 1),
    "name": lambda value: isinstance(value, str) and bool(value),
    "labels": lambda value: (
        _is_list_of(value, lambda label: isinstance(label, str)) and len(set(value)) == len(value)
    ),
    "encoder": lambda value: value is None or isinstance(value, str),
    "max_tokens": lambda value: type(value) is int and value >= 8,
    "tail_share": lambda value: type(value) in (int, float) and 0 <= value <= 1,
    "pooling": lambda value: value in get_args(Pooling),
    "normalize": lambda value: isinstance(value, bool),
    "temperature": lambda value: type(value) in (int, float) and 0 < value < float("inf"),
    "multi_label": lambda value: isinstance(value, bool),
    "cleaning": lambda value: (
        isinstance(value, dict)
        and all(isinstance(rule, str if key == "rules" else bool) for key, rule in value.items())
    ),
    "languages": lambda value: (
        isinstance(value, list) and all(re.fullmatch("[a-z]{2}", str(code)) for code in value)
    ),
    "head_activations": lambda value: _is_list_of(value, get_args(Activation).__contains__),
    "heads": lambda value: (
        all(map(_is_named_head, value)) and len({head["name"] for head in value}) == len(value)
    ),
    "min_confidence": lambda value: type(value) in (int, float) and 0 <= value <= 1,
    "min_similarity": lambda value: (
        value is None or (type(value) in (int, float) and abs(value) <= 1)
    ),
    "text_fields": lambda value: value == [] or _is_list_of(value, _RULES["name"]),
    "prompt": lambda value: isinstance(value, str),
    "label_field": lambda value: value is None or _RULES["name"](value),
}


def _is_named_head(value: Any) -> bool:
    keys = {f.name for f in dataclasses.fields(NamedHead)}
    return isinstance(value, dict) and keys == set(value) and all(_RULES[k](value[k]) for k in keys)


def _manifest(document: dict[str, Any]) -> Manifest:
    document = _SINCE_FORMAT_2 | document
    for key, holds in _RULES.items():
        if not holds(document[key]):
            raise ValueError(f"`{key}` in {MANIFEST_FILE} has a wrong value")
    values = {f.name: document[f.name] for f in dataclasses.fields(Manifest) if f.name in document}
    values |= {"labels": tuple(document["labels"]), "cleaning": Cleaning(**document["cleaning"])}
    values |= {key: tuple(document[key]) for key in ("languages", "text_fields")}
    heads = document["heads"]
    values["heads"] = tuple(NamedHead(**h | {"labels": tuple(h["labels"])}) for h in heads)
    return Manifest(**values)


def _head_layers(
    tensors: dict[str, Tensor], activations: list[Activation]
) -> tuple[HeadLayer, ...]:
    layers: list[HeadLayer] = []
    for index, activation in enumerate(activations):
        weight, bias = tensors[f"{index}.weight"].float(), tensors[f"{index}.bias"].float()
        fits = weight.ndim == 2 and bias.shape == weight.shape[:1]
        if not fits or (layers and layers[-1].weight.shape[0] != weight.shape[1]):
            raise ValueError(f"layer {index} of its head has the wrong shape")
        layers.append(HeadLayer(weight, bias, activation))
    return tuple(layers)


def _familiarity(tensors: dict[str, Tensor], min_similarity: float | None) -> Familiarity | None:
    if min_similarity is None:
        return None
    origin, centres = tensors["origin"].float(), tensors["centres"].float()
    fits = origin.shape == centres.shape[1:] == tensors["0.weight"].shape[1:] and len(centres)
    if not (fits and origin.isfinite().all() and centres.isfinite().all()):
        raise ValueError("its centres have the wrong shape or values")
    return Familiarity(origin, centres, min_similarity)


def _delta(tensors: dict[str, Tensor]) -> Delta:
    modules = sorted({name.rpartition(".")[0] for name in tensors})
    return {name: LowRank(tensors[f"{name}.up"], tensors[f"{name}.down"]) for name in modules}
