"""The model folder, which `train` writes and the built-in model uses.

ticket-model.json   the manifest, with the SHA-256 of each of the other files
head.safetensors    `0.weight`, `0.bias`, `1.weight`, ...: linear layers on the embedding.
                    The last has a row for each of `labels`, then for those of each of `heads`.
                    With `min_similarity` in the manifest, also `origin` and `centres`.
                    With `first_stage`, also that stage's arrays, as `first_stage.NAME`.
delta.safetensors   optional: `MODULE.up` [out, rank] and `MODULE.down` [rank, in]
encoder/            a transformers checkpoint, unless the manifest names one
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, get_args

import msgspec
import numpy as np
from msgspec import Meta

from worker.core.records import Cleaning, RuleSet
from worker.errors import StopError, UsageError
from worker.models.atomic import finish_killed_run, previous_of, replacing_model
from worker.models.files import ENCODER_FOLDER as ENCODER_FOLDER
from worker.models.files import (
    expects_checksum,
    model_files,
    read_json,
    read_tensors,
    state_of,
    unchanged,
    write_tensors,
)
from worker.models.first_stage import STORED_TYPES, FirstStage, stored_stage
from worker.models.scores import FIRST_HEAD, NamedHead, Scoring
from worker.models.weights import Activation, Array, Familiarity, Head, HeadLayer, Pooling

FORMAT_VERSION = 3
MANIFEST_FILE = "ticket-model.json"
HEAD_FILE = "head.safetensors"
DELTA_FILE = "delta.safetensors"
BUILTIN_FOLDER = Path(__file__).parent / "builtin"
BUILTIN_NAMES = ("builtin", "builtin-multilingual")  # it, and the folders beside it
_OWN_NAMES = (MANIFEST_FILE, HEAD_FILE, DELTA_FILE, ENCODER_FOLDER)
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")  # file browsers leave these

_Name = Annotated[str, Meta(min_length=1)]
_Labels = Annotated[tuple[str, ...], Meta(min_length=1)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Temperature = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
_Language = Annotated[str, Meta(pattern="^[a-z]{2}$")]  # ISO 639-1


class LowRank(NamedTuple):
    """`up @ down` is added to a linear layer's weight, so any scale belongs in `up`."""

    up: Array  # [out, rank]
    down: Array  # [rank, in]


# By the module's name in transformers' AutoModel, such as `encoder.layer.0.attention.self.query`.
Delta: TypeAlias = Mapping[str, LowRank]


@dataclass(frozen=True)
class Manifest:
    name: _Name
    labels: _Labels
    encoder: str | None  # NAME@REVISION, or None for the one stored in the folder
    max_tokens: Annotated[int, Meta(ge=8)]
    tail_share: _Share = 0.0  # of a truncated ticket's tokens, the share taken from its end
    pooling: Pooling = "mean"
    normalize: bool = False  # scale the embedding to length 1 before the head
    temperature: _Temperature = 1.0  # logits are divided by it
    multi_label: bool = False
    cleaning: Cleaning = field(default_factory=Cleaning)
    notes: Mapping[str, Any] = field(default_factory=dict)  # how it was made; not in the digest
    languages: tuple[_Language, ...] = ()  # those that it reads; none if unknown
    heads: tuple[NamedHead, ...] = ()  # those after the first
    min_confidence: _Share = 0.0  # the first head's labels need review under it
    # The fields that it was trained on, unless they were the default ones. Not in the digest.
    text_fields: tuple[_Name, ...] = ()
    label_field: _Name | None = None  # the first head's
    prompt: str = ""  # goes before each ticket's text

    @property
    def scoring(self) -> Scoring:
        first = NamedHead(FIRST_HEAD, self.labels, self.temperature, self.multi_label)
        return Scoring((first, *self.heads))

    @property
    def fields(self) -> "TrainedFields":
        return TrainedFields(self.text_fields, self.label_field, [x.name for x in self.heads])


class TrainedFields(NamedTuple):
    """The fields that a model was trained on. Empty where it does not say, or had the defaults."""

    texts: Sequence[str] = ()
    label: str | None = None  # the first head's
    heads: Sequence[str] = ()  # the others'


class _StoredHead(msgspec.Struct):
    name: _Name
    labels: _Labels
    temperature: _Temperature
    multi_label: bool


class _StoredCleaning(msgspec.Struct, forbid_unknown_fields=True):
    html: bool = True
    drop_quotes: bool = False
    rules: str = "basic"


class _StoredExits(msgspec.Struct):
    min_margin: Annotated[float, Meta(ge=0)] | None
    min_evidence: float


class _Stored(msgspec.Struct):
    """What the manifest says of the other files, and the keys for which no default may stand in."""

    format: Literal[3]
    head_activations: Annotated[tuple[Activation, ...], Meta(min_length=1)]
    delta: bool
    checksums: dict[str, str]
    pooling: Pooling
    normalize: bool
    temperature: float
    multi_label: bool
    cleaning: _StoredCleaning
    heads: tuple[_StoredHead, ...] = ()
    min_similarity: Annotated[float, Meta(ge=-1, le=1)] | None = None
    first_stage: _StoredExits | None = None
    # The threshold and centres were added to a released model, whose digest leaves them out.
    review_added: bool = False


@dataclass(frozen=True)
class ModelFolder:
    manifest: Manifest
    head: Head
    delta: Delta
    familiarity: Familiarity | None = None
    encoder_files: Mapping[Path, str] = field(default_factory=dict)  # their checksums, as read
    review_added: bool = False
    first_stage: FirstStage | None = None

    def copy_encoder(self, draft: Path) -> None:
        """A `fill` for `write_folder`: the stored encoder that was read, if there was one."""
        for source, checksum in self.encoder_files.items():
            copy = draft / ENCODER_FOLDER / source.name
            copy.parent.mkdir(exist_ok=True)
            if not source.exists() or _checksum(shutil.copyfile(source, copy)) != checksum:
                raise _replaced(source.parents[1])


def is_model_folder(path: Path) -> bool:
    return (path / MANIFEST_FILE).is_file()


def check_out(out: Path, *inputs: str) -> str:
    """Before the long work, so that none of it is lost. Gives `write_folder` its `replacing`."""
    place = out.resolve()
    finish_killed_run(place)
    for folder in (place, previous_of(place)):
        check_writable(folder)
        if any(Path(path).resolve().is_relative_to(folder) for path in (".", *inputs)):
            raise UsageError(
                f"--out {out} replaces {folder} whole, and that holds the input or the current "
                "folder. Name a folder of its own."
            )
    parent = next(folder for folder in place.parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UsageError(f"Cannot write {out}: {parent} is not a folder that you may write to.")
    return state_of(place)


def write_folder(
    path: Path,
    manifest: Manifest,
    head_layers: Sequence[HeadLayer],
    *,
    delta: Delta | None = None,
    familiarity: Familiarity | None = None,
    first_stage: FirstStage | None = None,
    fill: Callable[[Path], None] | None = None,
    replacing: str | None = None,
) -> Path | None:
    """Write the whole folder or nothing. Gives the place of the model that was there, if any.

    `fill` gets the unfinished folder, and adds ENCODER_FOLDER if the manifest names no encoder.
    With `replacing`, it stops if the folder has changed since `check_out` gave that.
    The delta is stored in the type that it has, so half precision halves it.
    """
    head = {
        f"{index}.{part}": np.asarray(getattr(layer, part), np.float32)
        for index, layer in enumerate(head_layers)
        for part in ("weight", "bias")
    }
    if familiarity:
        head["origin"] = np.asarray(familiarity.origin, np.float32)
        head["centres"] = np.asarray(familiarity.centres, np.float16)
    exits = None
    if first_stage:
        head |= {f"first_stage.{name}": array for name, array in first_stage.arrays().items()}
        exits = {"min_margin": first_stage.min_margin, "min_evidence": first_stage.min_evidence}
    place = path.resolve()
    with replacing_model(place) as draft:
        write_tensors(draft / HEAD_FILE, head)
        if delta:
            write_tensors(draft / DELTA_FILE, flatten_delta(delta))
        if fill:
            fill(draft)
        document = {
            "format": FORMAT_VERSION,
            **asdict(manifest),
            "min_similarity": familiarity.min_similarity if familiarity else None,
            "first_stage": exits,
            "head_activations": [layer.activation for layer in head_layers],
            "delta": bool(delta),
            "checksums": _checksums(draft, bool(delta), manifest.encoder),
        }
        text = json.dumps(document, indent=2, ensure_ascii=False)
        (draft / MANIFEST_FILE).write_text(text + "\n", encoding="utf-8")
        read_folder(draft)
        if replacing not in (None, state_of(place)):
            raise _replaced(path)
        check_writable(place)
        check_writable(previous_of(place))
        return previous_of(place) if is_model_folder(place) else None


def read_folder(path: Path) -> ModelFolder:
    with unchanged(path), _naming_damage(path):
        manifest, stored = _read_manifest(path)
        arrays = read_tensors(path / HEAD_FILE)
        tensors = {n: x.astype(np.float32) for n, x in arrays.items() if "first_stage" not in n}
        parts = read_tensors(path / DELTA_FILE) if stored.delta else {}
        modules = sorted({name.rpartition(".")[0] for name in parts})
        delta = {name: LowRank(parts[f"{name}.up"], parts[f"{name}.down"]) for name in modules}
        if manifest.encoder is None and not (path / ENCODER_FOLDER).is_dir():
            raise ValueError(f"it names no encoder and has no {ENCODER_FOLDER} folder")
        checksums = _checksums(path, stored.delta, manifest.encoder)
        _check_files(path, checksums, stored.checksums)
        layers = _head_layers(tensors, stored.head_activations)
        familiarity = _familiarity(tensors, stored.min_similarity)
        if (width := manifest.scoring.width) != layers[-1].weight.shape[0]:
            raise ValueError("its head and its labels differ in number")
        stage = None
        if exits := stored.first_stage:
            own = {name: arrays[f"first_stage.{name}"] for name in STORED_TYPES}
            stage = stored_stage(own, width, exits.min_margin, exits.min_evidence)
    head = Head(manifest.pooling, manifest.normalize, layers)
    encoder_files = {path / name: value for name, value in checksums.items() if "/" in name}
    return ModelFolder(
        manifest, head, delta, familiarity, encoder_files, stored.review_added, stage
    )


def read_manifest(path: Path) -> Manifest:
    """Of the folder `path`, without reading or checking its other files."""
    with _naming_damage(path):
        return _read_manifest(path)[0]


def flatten_delta(delta: Delta) -> dict[str, Array]:
    return {
        f"{module}.{part}": tensor
        for module, pair in delta.items()
        for part, tensor in pair._asdict().items()
    }


def check_writable(path: Path) -> None:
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


def _replaced(path: Path) -> StopError:
    return StopError(f"{path} was replaced during this run, so nothing was written. Run it again.")


@contextlib.contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StopError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    except (KeyError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise StopError(
            f"The model in {path} is damaged: {cause}. Copy or train it again."
        ) from None


def _upgraded(document: dict[str, Any], path: Path) -> dict[str, Any]:
    """In today's format. The keys that format 1 lacks have defaults that mean what it meant."""
    version = document.get("format")
    if type(version) is int and version > FORMAT_VERSION:
        raise StopError(
            f"The model in {path} has format {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade ticket-worker."
        )
    if version in (1, 2):
        return document | {"format": FORMAT_VERSION, "checksums": {}}
    return document


def _read_manifest(path: Path) -> tuple[Manifest, _Stored]:
    document = _upgraded(read_json(path / MANIFEST_FILE), path)
    try:
        stored = msgspec.convert(document, _Stored)
        if stored.cleaning.rules not in get_args(RuleSet):
            raise StopError(
                f"The model in {path} needs the cleaning rules {stored.cleaning.rules!r}, which "
                "this release lacks. Upgrade ticket-worker."
            )
        manifest = msgspec.convert(document, Manifest)
    except msgspec.ValidationError as error:
        fault, _, place = str(error).partition(" - at `$.")
        key = re.split(r"\W", place)[0]
        subject = f"`{key}` in {MANIFEST_FILE} has a wrong value" if key else "a key is missing"
        raise ValueError(f"{subject} ({fault})") from None
    listed = [("labels", manifest.labels), *(("heads", head.labels) for head in manifest.heads)]
    for key, names in [*listed, ("heads", [head.name for head in manifest.heads])]:
        if len(set(names)) < len(names):
            raise ValueError(f"`{key}` in {MANIFEST_FILE} repeats a name")
    return manifest, stored


def _checksum(file: Path) -> str:
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def _checksums(path: Path, has_delta: bool, named_encoder: str | None) -> dict[str, str]:
    files = [path / HEAD_FILE, path / DELTA_FILE] if has_delta else [path / HEAD_FILE]
    if named_encoder is None:
        files += model_files(path / ENCODER_FOLDER)
    return {file.relative_to(path).as_posix(): _checksum(file) for file in files}


def _check_files(path: Path, found: dict[str, str], listed: dict[str, str]) -> None:
    for name in listed | found:
        if name not in found:
            raise ValueError(f"{name} is missing")
        if listed:
            belongs = found[name] == listed.get(name)
        else:  # it is older than checksums, and so must its files be
            belongs = not (name.endswith(".safetensors") and expects_checksum(path / name))
        if not belongs:
            raise ValueError(f"{name} is not the file that {MANIFEST_FILE} was written with")


def _head_layers(
    tensors: dict[str, Array], activations: Sequence[Activation]
) -> tuple[HeadLayer, ...]:
    layers: list[HeadLayer] = []
    for index, activation in enumerate(activations):
        weight, bias = tensors[f"{index}.weight"], tensors[f"{index}.bias"]
        fits = weight.ndim == 2 and bias.shape == weight.shape[:1]
        if not fits or (layers and layers[-1].weight.shape[0] != weight.shape[1]):
            raise ValueError(f"layer {index} of its head has the wrong shape")
        layers.append(HeadLayer(weight, bias, activation))
    return tuple(layers)


def _familiarity(tensors: dict[str, Array], min_similarity: float | None) -> Familiarity | None:
    if min_similarity is None:
        return None
    origin, centres = tensors["origin"], tensors["centres"]
    fits = origin.shape == centres.shape[1:] == tensors["0.weight"].shape[1:] and len(centres)
    if not (fits and np.isfinite(origin).all() and np.isfinite(centres).all()):
        raise ValueError("its centres have the wrong shape or values")
    return Familiarity(origin, centres, min_similarity)
