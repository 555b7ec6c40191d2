"""What a GPU's machine with no network lacks: some packages, and the built-in model's encoder."""

import dataclasses
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

PACKAGES, ENCODER = "packages", "encoder"  # in the archive
MOST_BYTES = 64 << 20  # with the source
# Those of ours and of the tests' that an image made for torch seldom has.
_WHEELS = (
    *("ahocorasick-rs", "chardet", "confluent-kafka", "eldc", "msgspec", "nanotoken", "orjson"),
    *("openpyxl", "et-xmlfile", "prometheus-client", "shtab", "lxml", "ml-dtypes"),
    *("python-dateutil", "httpx2", "httpcore2", "truststore", "h11", "anyio"),
    *("jsonschema", "jsonschema-specifications", "referencing", "rpds-py"),
)
_PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(17, 40)] + ["manylinux2014_x86_64"]
_WEIGHTS = "int8.safetensors"


def pack(kit: Path, python_version: str, root: Path) -> str:
    """One xz archive, since the wheels as they come would not fit."""
    wanted = [f"{name}=={metadata.version(name)}" for name in _WHEELS]
    target = ["--python-version", python_version, *(f"--platform={name}" for name in _PLATFORMS)]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    kit.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        _pack_encoder(Path(scratch, ENCODER))
        place = ["--only-binary=:all:", *target, "--target", f"{scratch}/{PACKAGES}"]
        subprocess.run([*pip, *place, *wanted], check=True)
        with tarfile.open(kit, "w:xz") as archive:
            archive.add(scratch, ".")
    listed = subprocess.run(["git", "ls-files", "-z"], cwd=root, capture_output=True, check=True)
    files = [kit, *(root / name for name in listed.stdout.decode().split("\0"))]
    size = sum(path.stat().st_size for path in files if path.is_file())
    summary = f"The source and {kit} take {size / 2**20:.1f} MiB"
    if size > MOST_BYTES:
        raise SystemExit(f"{summary}, which is over {MOST_BYTES >> 20}.")
    return f"{summary}."


def install(kit: Path, scratch: Path, root: Path) -> None:
    """It also builds the int8 kernels."""
    with tarfile.open(kit) as archive:
        archive.extractall(scratch, filter="data")
    if not any((root / "worker" / "engines" / "int8").glob("*.so")):
        subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=root)


def write_model(carried: Path, folder: Path) -> None:
    """The built-in model, but for its encoder's rounding."""
    import safetensors.torch

    from worker.models.files import ENCODER_FOLDER
    from worker.models.folder import BUILTIN_FOLDER, read_folder, write_folder

    def fill(draft: Path) -> None:
        shutil.copytree(carried, encoder := draft / ENCODER_FOLDER)
        tensors = safetensors.torch.load_file(encoder / _WEIGHTS)
        for name in [name for name in tensors if name + ".scale" in tensors]:
            tensors[name] = tensors[name] * tensors.pop(name + ".scale")
        safetensors.torch.save_file(tensors, encoder / "model.safetensors", {"format": "pt"})

    own = read_folder(BUILTIN_FOLDER)
    manifest = dataclasses.replace(own.manifest, encoder=None)
    write_folder(
        folder, manifest, own.head.layers, delta=own.delta, familiarity=own.familiarity, fill=fill
    )


def _pack_encoder(folder: Path) -> None:
    """Matrices in 8 bits or fewer, with a scale for each row. Half precision would not fit."""
    import safetensors.torch
    import torch

    from worker.config.settings import ModelSettings
    from worker.models.locate import TOKENIZER_FILES
    from worker.models.model import open_model

    checkpoint, tensors = open_model(ModelSettings()).stored, {}
    folder.mkdir(parents=True)
    for name in ("config.json", *TOKENIZER_FILES):
        if (path := checkpoint.location.path / name).is_file():
            shutil.copyfile(path, folder / name)
    for name, array in checkpoint.tensors.items():
        tensors[name] = tensor = torch.tensor(array)
        if tensor.ndim == 2 and tensor.is_floating_point():
            levels = 15 if "word_embeddings" in name else 127  # half of all weights
            scale = tensor.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / levels
            tensors |= {name: (tensor / scale).round().char(), name + ".scale": scale}
    safetensors.torch.save_file(tensors, folder / _WEIGHTS)
