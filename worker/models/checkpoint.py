"""A transformers checkpoint in memory, with the pooling and prompt that it declares.

Only transformers' own model needs torch.
"""

import hashlib
import json
import logging
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import orjson
from tokenizers import Tokenizer

from worker.errors import StopError, UsageError
from worker.models import families
from worker.models.files import brief, cached, read_json, read_tensors, state_of
from worker.models.folder import Delta
from worker.models.locate import (
    ADAPTER_FILE,
    MODULES_FILE,
    PICKLED_WEIGHTS,
    TOKENIZER_FILES,
    Location,
    fetch_module_files,
    locate,
)
from worker.models.tokenizing import TicketTokenizer
from worker.models.weights import Array, Encoder, Head, Pooling

_Part = TypeVar("_Part")
_DEFAULT_TOKEN_LIMIT = 512
_NO_STATED_LIMIT = 1_000_000  # transformers writes 1e30 for a tokenizer that has none


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    config: dict[str, Any]
    tensors: dict[str, Array]  # as stored
    tokenizer_json: str
    max_tokens: int
    keeps_end: bool = False  # of a long text: its tokenizer's truncation_side is "left"

    @property
    def family(self) -> families.Family | None:
        """None unless the packed engines run it."""
        return families.family_of(self.config)

    def tokenizer(
        self, max_tokens: int | None = None, tail_share: float | None = None, prompt: str = ""
    ) -> TicketTokenizer:
        token_limit = min(max_tokens or self.max_tokens, self.max_tokens)
        share = float(self.keeps_end) if tail_share is None else tail_share
        return TicketTokenizer(
            Tokenizer.from_str(self.tokenizer_json), token_limit, tail_share=share, prompt=prompt
        )

    def encoder(self) -> Encoder:
        return self._read(families.Modules.encoder)

    def head(self) -> Head:
        return self._read(families.Modules.head)

    def with_delta(self, delta: Delta) -> "Checkpoint":
        if not delta:
            return self
        merged, stored_as = self.named_as_loaded()
        for module, (up, down) in delta.items():
            name = stored_as.get(f"{module}.weight")
            if name is None or merged[name].shape != (up.shape[0], down.shape[-1]):
                raise StopError(f"The delta for {module} does not fit {self.location.name}.")
            # In fp64, so that every machine rounds to the same fp32 weights.
            change = up.astype(np.float64) @ down.astype(np.float64)
            change += merged[name]
            merged[name] = change.astype(np.float32)
        return replace(self, tensors=merged)

    def named_as_loaded(self) -> tuple[dict[str, Array], dict[str, str]]:
        """A copy of the table of tensors, and each one's key by its name in transformers' model."""
        if family := self.family:
            return dict(self.tensors), {families.plain_name(n, family): n for n in self.tensors}
        # Only transformers knows what it renames or splits. A pooler may be made up, and is unread.
        loaded = self.transformers_model(with_head=False).state_dict()
        tensors = {name: tensor.numpy() for name, tensor in loaded.items() if "pooler" not in name}
        return tensors, {name: name for name in tensors}

    def transformers_model(self, *, with_head: bool) -> Any:
        """transformers' own fp32 model, in eval mode. It may share memory with `tensors`."""
        import torch

        library = quiet_transformers()
        try:
            config = library.CONFIG_MAPPING[self.config["model_type"]].from_dict(dict(self.config))
            if with_head:
                kind = library.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
            else:  # of a model with a decoder too, such as T5, the first has the encoder alone
                kinds = library.MODEL_FOR_TEXT_ENCODING_MAPPING
                kind = (kinds if type(config) in kinds else library.MODEL_MAPPING)[type(config)]
        except KeyError:
            raise StopError(
                f"transformers has no {'classifier' if with_head else 'encoder'} of type "
                f"{self.config.get('model_type')} for {self.location.name}, and this worker never "
                "runs a model's own code."
            ) from None
        # torch takes none of the floats that ml_dtypes adds to numpy.
        tensors = {
            n: x if x.dtype.isbuiltin == 1 else x.astype("f4") for n, x in self.tensors.items()
        }
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict={name: torch.from_numpy(x) for name, x in tensors.items()},
            dtype=torch.float32,
            output_loading_info=True,
        )
        # transformers fills what is missing with random numbers.
        if missing := [n for n in report["missing_keys"] if with_head or "pooler" not in n]:
            raise self._incomplete(min(missing))
        return model.eval()

    def _read(self, part: Callable[[families.Modules], _Part]) -> _Part:
        assert self.family, "only transformers runs it"
        try:
            return part(families.Modules(self.family, self.config, self.tensors))
        except KeyError as missing:
            raise self._incomplete(str(missing)) from None

    def _incomplete(self, name: str) -> StopError:
        return StopError(f"The checkpoint {self.location.name} lacks {name}. Save it again, whole.")


def open_checkpoint(source: str | Location, *, allow_pickle: bool = False) -> Checkpoint:
    """Read `NAME[@REVISION]` or a folder, with or without a classification head."""
    location = locate(source, allow_pickle=allow_pickle) if isinstance(source, str) else source
    if (location.path / ADAPTER_FILE).exists():
        raise UsageError(
            f"{location.pinned or location.path} holds a LoRA or other PEFT adapter "
            f"({ADAPTER_FILE}), which this worker does not apply. Merge it with peft's "
            "merge_and_unload(), and save the result in a folder of its own."
        )
    if not (location.path / "config.json").is_file():
        raise UsageError(
            f"{location.pinned or location.path} holds no model: it has no config.json. Name a "
            f"folder written by `ticket-worker train` or by transformers' save_pretrained."
        )
    config = read_json(location.path / "config.json")
    tensors = _read_weights(location, allow_pickle)
    tokenizer_json, stated_limit, cut_side = _read_tokenizer(location, config)
    limits = [stated_limit] if stated_limit < _NO_STATED_LIMIT else []
    if positions := config.get("max_position_embeddings") or config.get("n_positions"):
        limits.append(positions - families.first_position(config))
    token_limit = min((limit for limit in limits if limit > 0), default=_DEFAULT_TOKEN_LIMIT)
    return Checkpoint(location, config, tensors, tokenizer_json, token_limit, cut_side == "left")


def quiet_transformers() -> ModuleType:
    """The library, without the reports and progress bars that it writes to standard error."""
    import transformers

    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    return transformers


def _read_weights(location: Location, allow_pickle: bool) -> dict[str, Array]:
    folder = location.path
    if (folder / "model.safetensors").exists():
        return read_tensors(folder / "model.safetensors")
    if (index := folder / "model.safetensors.index.json").exists():
        shards = sorted({Path(shard).name for shard in read_json(index)["weight_map"].values()})
        return {name: t for shard in shards for name, t in read_tensors(folder / shard).items()}
    if not (allow_pickle and (folder / PICKLED_WEIGHTS).exists()):
        hint = "" if allow_pickle else f" If you trust its {PICKLED_WEIGHTS}, pass --allow-pickle."
        raise UsageError(f"The model {location.name} has no model.safetensors.{hint}")
    import ml_dtypes
    import torch

    try:
        stored = torch.load(folder / PICKLED_WEIGHTS, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise StopError(
            f"{folder / PICKLED_WEIGHTS} is damaged or holds more than tensors. Save the model as "
            f"safetensors."
        ) from None
    return {
        name: x.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        if x.dtype == torch.bfloat16
        else x.numpy(force=True)
        for name, x in stored.items()
    }


def _read_tokenizer(location: Location, config: dict[str, Any]) -> tuple[str, int, str]:
    """The tokenizer as AutoTokenizer builds it, which can differ from its tokenizer.json."""
    state = state_of(location.path)
    files = [path for name in TOKENIZER_FILES if (path := location.path / name).is_file()]
    key = hashlib.sha256(f"{config.get('model_type')} {config.get('tokenizer_class')}".encode())
    for file in files:
        key.update(file.name.encode() + hashlib.sha256(file.read_bytes()).digest())

    def build() -> bytes:
        try:
            built = quiet_transformers().AutoTokenizer.from_pretrained(
                location.path, local_files_only=True, trust_remote_code=False
            )
            backend = built.backend_tokenizer
            # Given no vocabulary, transformers makes a tokenizer that knows no word.
            if backend.get_vocab_size() <= len(built.all_special_tokens) + 1:
                raise ValueError("it has no vocabulary")
        except Exception as error:
            raise StopError(
                f"Cannot load the tokenizer of {location.name} ({brief(error)}). Save it beside "
                f"the weights, as tokenizer.json."
            ) from None
        if state_of(location.path) != state:  # or the cache would keep it under another's key
            raise StopError(f"{location.path} was replaced while it was being read. Try again.")
        limit = int(min(built.model_max_length, _NO_STATED_LIMIT))
        return orjson.dumps([backend.to_str(), limit, built.truncation_side])

    tokenizer_json, limit, cut_side = orjson.loads(cached("tokenizer", key.digest(), build))
    return tokenizer_json, limit, cut_side


# The pooled row is scaled to length 1, so the divisor of a sum makes no difference.
_POOLINGS: dict[str, Pooling] = {
    "cls": "first",
    "cls_token": "first",
    "mean": "mean",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean",
}
_FOLLOWED_MODULES = ("Transformer", "Pooling", "Normalize", "Dropout")


@dataclass(frozen=True)
class Conventions:
    pooling: Pooling
    prompt: str  # goes before each ticket's text
    max_tokens: int  # what it was trained to read, which may be less than it has positions for


def conventions_of(
    checkpoint: Checkpoint, pooling: Pooling | None = None, prompt: str | None = None
) -> Conventions:
    """What it declares, except for what is given. Raises UsageError if that cannot be followed."""
    location = checkpoint.location
    try:
        fetch_module_files(location)
    except StopError:
        if pooling is None:
            raise
    if not (location.path / MODULES_FILE).is_file():
        return Conventions(pooling or "mean", prompt or "", checkpoint.max_tokens)
    found = sorted(location.path.glob("sentence_*_config.json"))
    options = read_json(found[0]) if found else {}
    prompt = _default_prompt(location.path, location.name) if prompt is None else prompt
    limit = min(options.get("max_seq_length") or checkpoint.max_tokens, checkpoint.max_tokens)
    return Conventions(pooling or _pooling(checkpoint, options, prompt), prompt, limit)


def _default_prompt(folder: Path, name: str) -> str:
    file = folder / "config_sentence_transformers.json"
    config = read_json(file) if file.is_file() else {}
    prompts: dict[str, str] = config.get("prompts") or {}
    if (default := config.get("default_prompt_name")) is None:
        if offered := ", ".join(f"{key}: {text!r}" for key, text in prompts.items() if text):
            raise UsageError(
                f"{name} has prompts ({offered}) and no default. Give one with --prompt, or "
                "--prompt '' for none."
            )
        return ""
    if default not in prompts:
        raise UsageError(f"{name} lacks its default prompt, {default!r}. Give --prompt.")
    return prompts[default] or ""


def _pooling(checkpoint: Checkpoint, options: dict[str, Any], prompt: str) -> Pooling:
    def refusal(what: str) -> UsageError:
        return UsageError(
            f"The encoder {checkpoint.location.name} declares {what}, which this worker does not "
            "follow. Name another, or read its bare transformer with --pooling first or mean."
        )

    folder, config = checkpoint.location.path, {}
    for module in json.loads((folder / MODULES_FILE).read_bytes()):
        kind = module["type"].rpartition(".")[2]
        if kind not in _FOLLOWED_MODULES or not module["type"].startswith("sentence_transformers."):
            raise refusal(f"the module {module['type']}")
        if kind == "Pooling":
            config = read_json(folder / module["path"] / "config.json")
    if options.get("do_lower_case") and not _ignores_case(checkpoint):
        raise refusal("do_lower_case over a tokenizer that keeps case")
    if prompt and config.get("include_prompt") is False:
        raise refusal("pooling that leaves out the prompt (include_prompt)")
    # Older releases wrote a flag for each mode. Several modes are joined into one longer row.
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if on is True]
    modes = config.get("pooling_mode") or [flag for flag in flags if flag not in config] or "mean"
    if (mode := modes if isinstance(modes, str) else " and ".join(modes)) not in _POOLINGS:
        raise refusal(f"{mode} pooling")
    return _POOLINGS[mode]


def _ignores_case(checkpoint: Checkpoint) -> bool:
    backend = Tokenizer.from_str(checkpoint.tokenizer_json)
    return bool(backend.encode("Refund ME").ids == backend.encode("refund me").ids)
