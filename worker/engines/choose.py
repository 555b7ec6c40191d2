"""Pick a device and an engine, and keep the first engine that passes its check there.

The int8 engine needs no torch, which takes longer to import than all the rest of a start. So the
other engines are imported only when they are tried.
"""

import contextlib
import gc
import logging
import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import orjson

from worker.engines import check
from worker.engines.hardware import may_have_gpu, restoring_torch_threads, usable_cores
from worker.engines.int8.engine import Int8Engine
from worker.engines.int8.samples import SAMPLE_TEXTS
from worker.engines.plugin import BuiltinEngine, EngineContext, PluggedEngine, scoring_of
from worker.engines.protocol import Batch, CheckError, Engine, EngineUnavailableError, run_all
from worker.errors import StopError, UsageError
from worker.models.checkpoint import Checkpoint
from worker.models.files import brief, cached
from worker.models.model import Model
from worker.models.scores import Logits
from worker.models.tokenizing import TicketTokenizer
from worker.models.tokens import TokenBatch
from worker.models.weights import Head, Pooling, Weights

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


def embed(
    checkpoint: Checkpoint,
    tickets: Batch | TokenBatch,
    device: str,
    threads: int | None = None,
    pooling: Pooling = "mean",
    *,
    unit: bool = True,
) -> Logits:
    """[tickets, hidden], pooled and with `unit` of length 1."""
    engine = float_engine(checkpoint, Head(pooling, unit), device, threads or usable_cores())
    with restoring_torch_threads():
        return run_all(engine, tickets)


def float_engine(checkpoint: Checkpoint, head: Head, device: str, threads: int) -> Engine:
    """An unchecked engine for a bare encoder: packed if it can be, and else transformers' own."""
    from worker.engines import cuda, packed, padded

    device = _devices(device)[0]
    if checkpoint.family is None:
        # In fp32, since no check would notice one that half precision breaks.
        return padded.PaddedEngine(checkpoint, head, device, "fp32", threads)
    weights = Weights(checkpoint.encoder(), head)
    if device != "cpu":
        try:
            return cuda.CudaEngine(weights, "fp16", cuda.CudaRuntime(device))
        except EngineUnavailableError as error:
            log.warning("Embedding on the CPU, since on %s %s.", device, error)
    return packed.PackedEngine(weights, "bf16" if packed.has_fast_bf16() else "fp32", threads)


def quick_engine(
    checkpoint: Checkpoint, head: Head, tokenizer: TicketTokenizer, device: str, threads: int
) -> Engine:
    """For embeddings that are only compared with each other, where rounding matters little."""
    if checkpoint.family and _devices(device)[0] == "cpu":
        with contextlib.suppress(EngineUnavailableError):
            samples, _ = tokenizer.tokenize(SAMPLE_TEXTS)
            return Int8Engine(Weights(checkpoint.encoder(), head), samples, threads)
    return float_engine(checkpoint, head, device, threads)


def _has_fast_bf16() -> bool:
    from worker.engines import packed

    return packed.has_fast_bf16()


def _devices(name: str) -> list[str]:
    if name == "cpu" or (name == "auto" and not may_have_gpu()):
        return ["cpu"]
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        return ["cuda:0", "cpu"] if count else ["cpu"]
    index = int(name.partition(":")[2] or 0)
    if index >= count:
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
        raise UsageError(
            f"--device {name} is not there: torch finds {count} CUDA devices, and is built for "
            f"{build}. Check the driver's version and CUDA_VISIBLE_DEVICES, or use --device auto."
        )
    return [f"cuda:{index}"]


class Chooser:
    def __init__(self, model: Model, device: str, threads: int) -> None:
        self._model, self._devices, self._threads = model, _devices(device), threads

    def choose(self, asked: str) -> tuple[Engine, list[str]]:
        """The engine, and the names of those that were tried before it and failed."""
        rejected: list[str] = []
        failure = unavailable = None
        for name, device in self._candidates(asked):
            if failure:
                log.warning("%s Trying the next engine.", failure)
                failure = None
            try:
                return self._checked(name, device), rejected
            except EngineUnavailableError as error:
                unavailable = f"--engine {asked} cannot run here: {error}. Use --engine auto."
                log.debug("Passing over %s: %s.", name, error)
            except StopError:
                raise
            except Exception as error:
                cause = str(error) if isinstance(error, CheckError) else brief(error)
                failure = f"The engine {name} failed its check on {device}: {cause}."
                rejected.append(name)
                if asked not in _ON_CPU:
                    break
        raise StopError(failure) if failure else UsageError(unavailable)

    def _candidates(self, asked: str) -> Iterator[tuple[str, str]]:
        for device in self._devices:
            for name in (_ON_CPU if device == "cpu" else _ON_CUDA).get(asked, [asked]):
                if name == asked or name != "packed-bf16" or _has_fast_bf16():
                    yield name, device

    def _checked(self, name: str, device: str) -> Engine:
        engine = self._build(name, device)
        is_reference = name in ("reference", "padded-fp32") and device == "cpu"
        compare = not is_reference and math.isfinite(engine.tolerance)
        tokenizer, scoring = self._model.tokenizer, scoring_of(engine, self._model.scoring)
        unsure, reference = self._reference if compare else (None, None)
        if unsure is None or isinstance(engine, PluggedEngine):
            # A plug-in may run another model, and its tolerance was set on the fixed tickets.
            unsure = check.unsure_texts(engine, tokenizer, scoring)
            if reference is not None:
                reference = reference[: check.FIXED_TICKETS, : scoring.width]
        check.check_engine(engine, check.probe_tickets(tokenizer, unsure), scoring, reference)
        return engine

    def _build(self, name: str, device: str) -> Engine:
        model, threads = self._model, self._threads
        if ":" in name:
            context = EngineContext(
                model_path=model.stored.location.path,
                labels=model.labels,
                tokenizer=model.tokenizer,
                device=device,
                threads=threads,
                builtin=lambda own: BuiltinEngine(self.choose(own)[0]),
                heads=model.scoring.heads[1:],
            )
            return PluggedEngine(name, context)
        kind, _, precision = name.partition("-")
        if kind != "packed":
            from worker.engines.padded import PaddedEngine

            engine = PaddedEngine(
                model.checkpoint, model.head, device, precision or "fp32", threads
            )
            engine.name = name
            return engine
        if model.weights is None:
            model_type = model.checkpoint.config.get("model_type")
            raise EngineUnavailableError(f"it does not implement this {model_type} model")
        if precision == "int8":
            if device != "cpu":
                raise EngineUnavailableError("it runs on the CPU")
            samples, _ = model.tokenizer.tokenize(SAMPLE_TEXTS)
            return Int8Engine(model.weights, samples, threads, model.scoring, model.first_stage)
        from worker.engines import cuda, packed

        if device != "cpu":
            return cuda.CudaEngine(model.weights, precision, cuda.CudaRuntime(device))
        return packed.PackedEngine(model.weights, precision, threads)

    @cached_property
    def _reference(self) -> tuple[list[str], Logits]:
        """The texts that the reference engine is unsure of, and its logits for the probe tickets.

        They are kept on disk, so that it is built only once.
        """
        model = self._model
        tickets = check.probe_tickets(model.tokenizer, check.SEED_TEXTS)
        key = orjson.dumps([model.digest, model.scoring.width, tickets.tolist()])
        unsure, logits = orjson.loads(cached("reference", key, self._run_reference))
        return unsure, np.array(logits, np.float32)

    def _run_reference(self) -> bytes:
        model, engine = self._model, self._build("reference", "cpu")
        unsure = check.unsure_texts(engine, model.tokenizer, model.scoring)
        tickets = check.probe_tickets(model.tokenizer, unsure)
        logits = [engine.run(tickets.take([n]))[0].tolist() for n in range(len(tickets))]
        del engine
        gc.collect()  # a transformers model has cycles, which would keep its weights
        return orjson.dumps([unsure, logits])
