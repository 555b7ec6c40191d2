"""Read a model's files, with errors that name the file."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from worker.errors import StopError


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise StopError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise StopError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise StopError(f"{path} does not hold a JSON object.")
    return document


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Copies, so that writing a new model over the file cannot change the one that is serving."""
    try:
        return {name: tensor.clone() for name, tensor in load_file(path).items()}
    except OSError as error:
        raise StopError(f"Cannot read {path}: {error.strerror or 'no such file'}.") from None
    except SafetensorError as error:
        raise StopError(
            f"{path} is not a whole safetensors file ({error}). Copy it again; in a git clone, "
            f"run `git lfs pull`."
        ) from None


@contextlib.contextmanager
def naming_failures(model: str) -> Iterator[None]:
    """Files can be damaged in more ways than we check for, and libraries raise anything."""
    try:
        yield
    except StopError:
        raise
    except Exception as error:
        raise StopError(f"Cannot load {model} ({brief(error)}).") from error


def brief(error: BaseException) -> str:
    """A library's error, on one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300].rstrip('.')}" if lines else repr(error)
