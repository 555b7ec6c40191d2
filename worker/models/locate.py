"""From `NAME[@REVISION]` or a folder to files on this machine."""

import logging
import re
import sys
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from worker.config.settings import ModelSettings
from worker.errors import StopError, UsageError
from worker.models.files import ENCODER_FOLDER, brief
from worker.models.folder import (
    BUILTIN_FOLDER,
    BUILTIN_NAMES,
    DELTA_FILE,
    HEAD_FILE,
    MANIFEST_FILE,
    TrainedFields,
    is_model_folder,
    read_manifest,
)

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "spiece.model",
    "spm.model",
    "tokenizer.model",
)
SAFE_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")
PICKLED_WEIGHTS = "pytorch_model.bin"
ADAPTER_FILE = "adapter_config.json"  # transformers applies it to the weights beside it
MODULES_FILE = "modules.json"  # marks a sentence-transformers model
_MODULE_FILES = [MODULES_FILE, "*_Pooling/config.json"]
_MODULE_FILES += ["sentence_*_config.json", "config_sentence_transformers.json"]
_WANTED = ["config.json", ADAPTER_FILE, *TOKENIZER_FILES, *SAFE_WEIGHTS, *_MODULE_FILES]
_WANTED += [MANIFEST_FILE, HEAD_FILE, DELTA_FILE, f"{ENCODER_FOLDER}/*"]
_HUB_REFERENCE = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\S+))?")

log = logging.getLogger(__name__)


class Location(NamedTuple):
    path: Path
    name: str
    pinned: str | None  # NAME@COMMIT, for a model from the hub


def locate(reference: str, *, allow_pickle: bool = False) -> Location:
    path = Path(reference).expanduser()
    is_own_model = is_model_folder(path) or (path / "config.json").is_file()
    if reference in BUILTIN_NAMES and not is_own_model:
        return Location(BUILTIN_FOLDER.with_name(reference), reference, None)
    if path.is_dir():
        return Location(path.resolve(), path.resolve().name, None)
    if path.exists():
        raise UsageError(f"The model {reference} is a file. Name the folder that holds it.")
    parts = _HUB_REFERENCE.fullmatch(reference)
    if not parts:
        raise UsageError(f"The model folder {reference} does not exist.")
    name, revision = parts.groups()
    path = _download(name, revision, _WANTED)
    if allow_pickle and not any(path.glob("*.safetensors")):
        path = _download(name, path.name, [*_WANTED, PICKLED_WEIGHTS])
    return Location(path, name, f"{name}@{path.name}")


def fetch_module_files(location: Location) -> None:
    """A snapshot that another program cached, or an earlier release, may be without them."""
    if not location.pinned or (location.path / MODULES_FILE).exists():
        return
    from huggingface_hub import snapshot_download

    name, commit = location.name, location.path.name
    try:
        snapshot_download(name, revision=commit, allow_patterns=_MODULE_FILES)
        # With the hub away, that settles for the cache. This fails unless the files are known.
        snapshot_download(name, revision=commit, allow_patterns=_MODULE_FILES, dry_run=True)
    except Exception as error:
        raise StopError(
            f"Cannot ask Hugging Face how {name} pools its tokens. Check the network, or give "
            "--pooling first or mean, and --prompt if it has one."
        ) from error


def _download(name: str, revision: str | None, wanted: list[str]) -> Path:
    local = _in_cache(name, revision or "main")
    if local and local.name == revision:  # a commit never changes, so there is nothing to ask
        return local
    from huggingface_hub import errors, snapshot_download, utils

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if not sys.stderr.isatty():
        utils.disable_progress_bars()  # type: ignore[attr-defined]
    if not local:
        log.info("Downloading the model %s.", name)
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=wanted))
    except errors.RevisionNotFoundError:
        raise UsageError(f"The model {name} has no revision {revision}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UsageError(
            f"The model {name} is neither a folder here nor open to you on Hugging Face. Check the "
            f"name; for a private or gated model, set HF_TOKEN."
        ) from None
    except Exception as error:
        if local:
            log.warning("Hugging Face is out of reach. Using the cached copy of %s.", name)
            return local
        raise StopError(
            f"The model {name} is not a folder here or in the cache, and cannot be downloaded "
            f"({brief(error)}). Check the name and the network, or give --model a folder."
        ) from None


def _in_cache(name: str, revision: str) -> Path | None:
    """The cached snapshot, if it is plainly whole. The hub's client is slow to import."""
    repository = Path(constants.HF_HUB_CACHE, f"models/{name}".replace("/", "--"))
    ref = repository / "refs" / revision
    snapshot = repository / "snapshots" / (ref.read_text() if ref.is_file() else revision)
    needed = ["config.json"], ["model.safetensors"], ["tokenizer.json", "vocab.txt", "vocab.json"]
    is_whole = all(any((snapshot / file).is_file() for file in files) for files in needed)
    return snapshot if is_whole else None


def trained_fields(settings: ModelSettings) -> TrainedFields:
    """Without loading the model, since a file that cannot be read should say so first."""
    if not settings.model:
        return TrainedFields()
    path = locate(settings.model, allow_pickle=settings.allow_pickle).path
    return read_manifest(path).fields if is_model_folder(path) else TrainedFields()
