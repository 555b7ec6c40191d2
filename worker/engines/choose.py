"""Pick a device and an engine, and keep the first engine that passes its check there."""

import gc
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import orjson
import torch

from worker.engines.check import (
    FIXED_TICKETS,
    CheckError,
    check_engine,
    probe_tickets,
    unsure_texts,
)
from worker.engines.cuda import CudaEngine
from worker.engines.cuda_runtime import CudaRuntime
from worker.engines.hardware import has_fast_bf16
from worker.engines.packed import PRECISION_NAMES, PackedEngine
from worker.engines.padded import PaddedEngine, Source
from worker.engines.plugin import EngineContext, PluggedEngine, scoring_of
from worker.engines.protocol import Engine, EngineUnavailableError, Logits
from worker.engines.unsure import SEED_TEXTS
from worker.errors import StopError, UsageError
from worker.models.cache import cached
from worker.models.checkpoint import Checkpoint
from worker.models.files import brief
from worker.models.model import Model
from worker.models.weights import Head, Weights

CPU = torch.device("cpu")
_DTYPES = {name: dtype for dtype, name in PRECISION_NAMES.items()}
# What a name that leaves a choice stands for, best first.
_ON_CPU = {
    "auto": ("packed-int8", "packed-bf16", "packed-fp32", "padded-fp32"),
    "packed": ("packed-bf16", "packed-fp32"),
    "padded": ("padded-fp32",),
}
_ON_CUDA = {
    "auto": ("packed-fp16", "padded-fp16", "padded-fp32"),
    "packed": ("packed-fp16",),
    "padded": ("padded-fp16", "padded-fp32"),
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Candidate:
    name: str
    device: torch.device


class _Reference(NamedTuple):
    unsure: list[str]
    logits: Logits  # of the fixed tickets, then of those


def choose_engine(model: Model, name: str, device: str, threads: int) -> tuple[Engine, list[str]]:
    """The engine, and the names of those that were tried before it and failed."""
    return _Chooser(model, _devices(device), threads).choose(name)


def float_engine(checkpoint: Checkpoint, head: Head, device: str, threads: int) -> Engine:
    """An unchecked engine for a bare encoder: packed if it can be, and else transformers' own."""
    place = _devices(device)[0]
    if checkpoint.family is None:
        # In fp32, since no check would notice one that half precision breaks.
        return PaddedEngine(Source(checkpoint, head), place, torch.float32, threads)
    weights = Weights(checkpoint.encoder(), head)
    try:
        return _packed(weights, _float_type(place), place, threads)
    except EngineUnavailableError as error:
        log.warning("Embedding on the CPU, since on %s %s.", place, error)
        return _packed(weights, _float_type(CPU), CPU, threads)


def _float_type(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if has_fast_bf16() else torch.float32


def _packed(weights: Weights, dtype: torch.dtype, device: torch.device, threads: int) -> Engine:
    if device.type == "cuda":
        return CudaEngine(weights, dtype, CudaRuntime(device))
    if dtype == torch.float16:
        raise EngineUnavailableError("fp16 needs a CUDA device")
    return PackedEngine(weights, dtype, threads)


def _int8(model: Model, weights: Weights, device: torch.device, threads: int) -> Engine:
    if device != CPU:
        raise EngineUnavailableError("it runs on the CPU")
    try:
        from worker.engines.int8.engine import Int8Engine
        from worker.engines.int8.samples import SAMPLE_TEXTS
    except ImportError as error:
        raise EngineUnavailableError(f"its extension does not load ({brief(error)})") from None
    samples, _ = model.tokenizer.tokenize(SAMPLE_TEXTS)
    return Int8Engine(weights, samples, threads, model.scoring)


def _devices(name: str) -> list[torch.device]:
    if name == "cpu":
        return [CPU]
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        return [torch.device("cuda", 0), CPU] if count else [CPU]
    index = int(name.partition(":")[2] or 0)
    if index >= count:
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
        raise UsageError(
            f"--device {name} is not there: torch finds {count} CUDA devices, and is built for "
            f"{build}. Check the driver's version and CUDA_VISIBLE_DEVICES, or use --device auto."
        )
    return [torch.device("cuda", index)]


class _Chooser:
    def __init__(self, model: Model, devices: list[torch.device], threads: int) -> None:
        self._model, self._devices, self._threads = model, devices, threads

    def choose(self, name: str) -> tuple[Engine, list[str]]:
        rejected: list[str] = []
        failure = unavailable = None
        for candidate in self._candidates(name):
            if failure:
                log.warning("%s Trying the next engine.", failure)
                failure = None
            try:
                return self._checked(candidate), rejected
            except EngineUnavailableError as error:
                unavailable = f"--engine {name} cannot run here: {error}. Use --engine auto."
                log.debug("Passing over %s: %s.", candidate.name, error)
            except StopError:
                raise
            except Exception as error:
                cause = str(error) if isinstance(error, CheckError) else brief(error)
                failure = (
                    f"The engine {candidate.name} failed its check on {candidate.device}: {cause}."
                )
                rejected.append(candidate.name)
                if name not in _ON_CPU:
                    break
        raise StopError(failure) if failure else UsageError(unavailable)

    def _candidates(self, name: str) -> Iterator[_Candidate]:
        for device in self._devices:
            choices = _ON_CUDA if device.type == "cuda" else _ON_CPU
            for choice in choices.get(name, [name]):
                if choice == name or choice != "packed-bf16" or has_fast_bf16():
                    yield _Candidate(choice, device)

    def _checked(self, candidate: _Candidate) -> Engine:
        engine = self._build(candidate.name, candidate.device)
        is_reference = candidate.name in ("reference", "padded-fp32") and candidate.device == CPU
        compare = not is_reference and math.isfinite(engine.tolerance)
        scoring = scoring_of(engine, self._model.scoring)
        width = len(self._model.labels) + scoring.further_width
        tokenizer, rows = self._model.tokenizer, None
        if compare and not isinstance(engine, PluggedEngine):
            unsure = self._reference.unsure
        else:
            # A plug-in may run another model, and its tolerance was set on the fixed tickets.
            unsure, rows = unsure_texts(engine, tokenizer, width, scoring), FIXED_TICKETS
        reference = (lambda: self._reference.logits[:rows, :width]) if compare else None
        check_engine(engine, probe_tickets(tokenizer, unsure), width, scoring, reference)
        return engine

    def _build(self, name: str, device: torch.device) -> Engine:
        model, threads = self._model, self._threads
        if ":" in name:
            return PluggedEngine(name, self._context(device))
        if name == "reference":
            return PaddedEngine(model, device, torch.float32, threads, name)
        kind, _, precision = name.partition("-")
        if kind == "padded":
            return PaddedEngine(model, device, _DTYPES[precision], threads)
        if model.weights is None:
            model_type = model.checkpoint.config.get("model_type")
            raise EngineUnavailableError(f"it does not implement this {model_type} model")
        if precision == "int8":
            return _int8(model, model.weights, device, threads)
        return _packed(model.weights, _DTYPES[precision], device, threads)

    def _context(self, device: torch.device) -> EngineContext:
        model = self._model
        return EngineContext(
            model_path=model.stored.location.path,
            labels=model.labels,
            tokenizer=model.tokenizer,
            device=str(device),
            threads=self._threads,
            builtin=lambda name: self.choose(name)[0],
            heads=model.scoring.further,
        )

    @cached_property
    def _reference(self) -> _Reference:
        """The reference engine's answers. They are kept on disk, so that it is built only once."""
        model = self._model
        key = model.digest, model.output_size, probe_tickets(model.tokenizer, SEED_TEXTS).tolist()
        unsure, logits = orjson.loads(cached("reference", orjson.dumps(key), self._run_reference))
        return _Reference(unsure, np.array(logits, np.float32))

    def _run_reference(self) -> bytes:
        model, engine = self._model, self._build("reference", CPU)
        unsure = unsure_texts(engine, model.tokenizer, model.output_size, model.scoring)
        logits = [engine.run([t])[0].tolist() for t in probe_tickets(model.tokenizer, unsure)]
        del engine
        gc.collect()  # a transformers model has cycles, which would keep its weights
        return orjson.dumps([unsure, logits])
