"""What every contender is given, and what a contender is."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from worker.config.settings import ModelSettings
from worker.core.records import EngineTraits
from worker.engines.protocol import Engine
from worker.models.files import cache_folder
from worker.models.model import Model
from worker.models.tokens import TokenBatch


@dataclass(frozen=True)
class Task:
    settings: ModelSettings
    model: Model
    device: str
    threads: int
    calibration: TokenBatch  # tickets that are neither timed nor scored

    def tokens(self, texts: list[str]) -> TokenBatch:
        return self.model.tokenizer.tokenize(texts)[0]

    def converted(self, name: str, package: str, make: Callable[[Path], Any]) -> Path:
        """A folder in the user's cache, which `make` fills the first time."""
        folder = cache_folder() / "benchmarks" / self.model.digest / f"{name}-{version(package)}"
        if not folder.exists():
            draft = folder.with_name(folder.name + ".draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            make(draft)
            draft.rename(folder)
        return folder

    def remembered(self, name: str, package: str, compute: Callable[[], Any]) -> Any:
        """A peer's best setting, or its answers. Never a time that is reported."""

        def make(folder: Path) -> None:
            (folder / "value.json").write_text(json.dumps(compute()))

        return json.loads((self.converted(name, package, make) / "value.json").read_text())

    def peer_traits(self) -> EngineTraits:
        """On a CPU, a one-thread stream for each core. The token budget is tuned later."""
        streams = self.threads if self.device == "cpu" else 1
        return EngineTraits(self.device, True, streams, 512, 1024, 0)


@dataclass(frozen=True)
class Contender:
    name: str
    role: str  # `naive`, `peer` or `ours`
    package: str
    build: Callable[[Task], Engine]  # raises EngineUnavailableError where it cannot run
    precision: str | None = None  # None: whatever the engine's name says


def padded(batch: TokenBatch, pad_id: int = 0, length: int = 0) -> dict[str, np.ndarray]:
    ids, mask = batch.padded(pad_id or 0, length)
    return {"input_ids": ids, "attention_mask": mask}
