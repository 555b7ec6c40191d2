"""The steps of `benchmarks gpu`, each run as a process: NAME PLAN RESULTS.jsonl."""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import live
from benchmarks.common import describe_hardware, read_corpus
from benchmarks.engines.peer_transformers import Transformers
from benchmarks.engines.random_model import write_random_model
from benchmarks.engines.task import Task
from benchmarks.gpu import kit
from worker.config.settings import KafkaSettings, ModelSettings
from worker.engines.choose import float_engine
from worker.engines.hardware import usable_cores
from worker.engines.load import load_classifier
from worker.engines.padded import PaddedEngine
from worker.engines.protocol import Engine, run_all
from worker.errors import StopError
from worker.files.samples import CORPUS
from worker.kafka.client.cluster import embedded_cluster
from worker.models.model import open_model
from worker.models.tokens import TokenBatch

Results = Iterator[dict[str, Any]]

_BUDGETS = (2048, 4096, 8192, 16_384)
_LOADS = (10_000, 20_000, 30_000, 45_000, 60_000, 80_000, 100_000, 130_000)
_PROCESSES = (1, 2, 4)
_PARTITIONS = 4  # of each of the embedded broker's topics
_LOAD_S = 3
# The embedded broker drops what is a second old at these rates, so a rising load stops in time.
_FALLING_BEHIND_MS = 250
_ALONE_TICKETS = 256


@dataclass(frozen=True)
class Plan:
    device: str
    scratch: str
    corpus: str | None

    @property
    def smoke(self) -> bool:
        return self.device == "cpu"

    @property
    def texts(self) -> list[str]:
        texts = read_corpus(Path(self.corpus or CORPUS))
        return [text[:60] for text in texts[:16]] if self.smoke else texts

    @property
    def models(self) -> dict[str, str]:
        minilm = f"{self.scratch}/minilm" if Path(self.scratch, kit.ENCODER).is_dir() else "builtin"
        return {"minilm": minilm, "distilbert-random": f"{self.scratch}/distilbert"}


class Bench:
    """One model, with the corpus already tokenized."""

    def __init__(self, plan: Plan, model: str) -> None:
        self._plan = plan
        settings = ModelSettings(model, "auto", plan.device, min(4, usable_cores()))
        self._task = Task(settings, open_model(settings), plan.device, settings.threads or 1, [])
        self.tickets = self._task.tokens(plan.texts)

    def ours(self, name: str) -> Engine:
        return load_classifier(dataclasses.replace(self._task.settings, engine=name)).engine

    def unchecked(self, kind: str) -> Engine:
        model, threads = self._task.model, self._task.threads
        if kind == "packed":
            return float_engine(model.checkpoint, model.weights.head, self._plan.device, threads)
        precision = "fp32" if self._plan.smoke else "fp16"
        return PaddedEngine(model.checkpoint, model.head, self._plan.device, precision, threads)

    def refusal(self, engine: Engine) -> str | None:
        """Why a worker would not start with it."""
        try:
            self.ours(engine.name)
        except StopError as error:
            return str(error)
        return None

    def transformers(self, dtype: torch.dtype | None = None, *, compiled: bool = False) -> Engine:
        """Sorted and padded, at the token budget that suits it best."""
        usual = torch.float32 if self._plan.smoke else torch.float16
        peer = Transformers(self._task, dtype or usual)
        if compiled:
            backend = "eager" if self._plan.smoke else "inductor"
            peer.module = torch.compile(peer.module, dynamic=True, backend=backend)
        if dtype is None:
            rates = self.by_budget(peer)
            _set_budget(peer, max(rates, key=rates.__getitem__))
        return peer

    def by_budget(self, engine: Engine) -> dict[int, int]:
        traits, rates = engine.traits, {}
        for budget in _BUDGETS[:1] if self._plan.smoke else _BUDGETS:
            _set_budget(engine, budget)
            rates[budget] = self.rates({"it": engine}, rounds=2)["it"]
        engine.traits = traits
        return rates

    def rates(self, engines: dict[str, Engine], rounds: int = 5) -> dict[str, int]:
        """Tickets a second: the median of interleaved rounds, after one that warms them up."""
        rates: dict[str, list[float]] = {name: [] for name in engines}
        for _ in range(1 + (1 if self._plan.smoke else rounds)):
            for name, engine in engines.items():
                started_s = time.perf_counter()
                run_all(engine, self.tickets)
                rates[name].append(len(self.tickets) / (time.perf_counter() - started_s))
        return {name: round(statistics.median(values[1:])) for name, values in rates.items()}

    def agreement(self, engine: Engine, truth: np.ndarray) -> dict[str, Any]:
        scoring, tickets = self._task.model.scoring, self.tickets
        together = run_all(engine, tickets)
        mixed = _in_order(engine, tickets, 24)
        alone = _in_order(engine, tickets.take(list(range(min(len(tickets), _ALONE_TICKETS)))), 1)

        def change(logits: np.ndarray) -> float:
            return float(np.abs(scoring(logits) - scoring(together[: len(logits)])).max())

        return {
            "tickets": len(tickets),
            "labels_equal_to_fp32": int(
                (scoring.best(together) == scoring.best(truth)).all(1).sum()
            ),
            "score_error": change(truth),
            "change_with_other_batch_mates": change(mixed),
            "change_alone": change(alone),
            "change_on_repeat": change(run_all(engine, tickets)),
        }


def _set_budget(engine: Engine, tokens: int) -> None:
    engine.traits = dataclasses.replace(engine.traits, max_batch_tokens=tokens)


def _in_order(engine: Engine, tickets: TokenBatch, size: int) -> np.ndarray:
    places = list(range(len(tickets)))
    return np.concatenate([engine.run(tickets.take(places[n : n + size])) for n in places[::size]])


def prepare(plan: Plan) -> Results:
    gpu = None if plan.smoke else torch.cuda.get_device_name(plan.device)
    yield describe_hardware() | {"gpu": gpu}
    if (carried := Path(plan.scratch, kit.ENCODER)).is_dir():
        kit.write_model(carried, Path(plan.models["minilm"]))
    open_model(ModelSettings(plan.models["minilm"]))
    shape = {"n_layers": 1, "dim": 64, "hidden_dim": 128, "n_heads": 2} if plan.smoke else {}
    write_random_model(Path(plan.models["distilbert-random"]), plan.texts, **shape)


def tests(plan: Plan) -> Results:
    """Without a GPU they are only skipped."""
    files = ["tests/engines/test_cuda.py", "tests/training/test_train.py"]
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-m", "gpu", *files]
    env = os.environ | {"GPU_TEST_MODEL": plan.models["minilm"]}
    signal.signal(signal.SIGINT, lambda *_: None)  # when time is up, pytest gets to sum up
    done = subprocess.run(command, env=env | {"PYTHONUNBUFFERED": "1"})  # into this step's log
    log = Path(plan.scratch, "tests.log").read_text(errors="replace")
    yield {"pytest": log.strip().rpartition("\n")[2].strip("= ")}
    done.check_returncode()


def engines(plan: Plan) -> Results:
    failures = []
    for name, model in plan.models.items():
        bench, built = Bench(plan, model), {}
        truth = run_all(bench.transformers(torch.float32), bench.tickets)
        for kind in ("packed", "padded"):
            try:
                engine = bench.unchecked(kind)  # one that fails its check still gives figures
                if refusal := bench.refusal(engine):
                    failures.append(f"the check of {engine.name} on {name}")
                figures = {"check": refusal or "passed", **bench.agreement(engine, truth)}
                yield {"model": name, "engine": engine.name, **figures}
                built[engine.name] = engine
                if kind == "packed":
                    yield {"model": name, "tickets_per_s_by_token_budget": bench.by_budget(engine)}
            except Exception:  # the other engine may still work
                traceback.print_exc()
                failures.append(f"{kind} on {name}")
        rates = bench.rates(built | {"transformers": bench.transformers()})
        yield {"model": name, "tickets_per_s": rates}
    if failures:
        raise SystemExit(f"Failed: {', '.join(failures)}")


def compiled(plan: Plan) -> Results:
    for name, model in list(plan.models.items())[plan.smoke :]:  # MiniLM is slow even to trace
        bench = Bench(plan, model)
        ours, peer = bench.ours("auto"), bench.transformers(compiled=True)
        rates = bench.rates({ours.name: ours, "transformers, compiled": peer})
        yield {"model": name, "tickets_per_s": rates}


def worker(plan: Plan) -> Results:
    """For each --processes, a rising load from the one that the last count could not take."""
    loads = [20] if plan.smoke else list(_LOADS)
    # Forked before any client exists. One Python sender could not offer such loads.
    with multiprocessing.get_context("fork").Pool(_PARTITIONS) as senders:
        for processes in (2,) if plan.smoke else _PROCESSES:
            with _serving(plan, processes) as kafka:
                while loads:
                    found = _offer(senders, kafka, plan, loads[0])
                    yield {"processes": processes, "offered_per_s": loads[0], **found}
                    if found["unread"] or found["p99_ms"] > _FALLING_BEHIND_MS:
                        break
                    del loads[0]


@contextlib.contextmanager
def _serving(plan: Plan, processes: int) -> Iterator[KafkaSettings]:
    kafka = KafkaSettings()
    flags = ["--model", plan.models["minilm"], "--device", plan.device, "--processes", processes]
    for setting in ("fetch.wait.max.ms=2", "consumer.group.protocol=consumer"):
        flags += ["--kafka-property", setting]  # this broker sits out each idle fetch in full
    with embedded_cluster([*kafka.input_topic, *kafka.written_topics]) as brokers:
        kafka = dataclasses.replace(kafka, brokers=brokers)
        with live.WorkerProcess(kafka, *flags) as process:
            process.wait_spread(processes, _PARTITIONS)
            yield kafka


def _offer(senders: Pool, kafka: KafkaSettings, plan: Plan, per_s: int) -> dict[str, Any]:
    """Latency is from when a ticket was due to be sent until a reader had its label."""
    arrivals, start_s = live.poisson_arrivals(per_s, 1 if plan.smoke else _LOAD_S), time.time() + 1
    tasks = [(kafka, plan.texts, arrivals[n::_PARTITIONS], start_s, n) for n in range(_PARTITIONS)]
    due, read = {}, {}
    for own_due, own_read in senders.starmap(live.offer_share, tasks, chunksize=1):
        due |= own_due
        read |= own_read
    latency = live.latencies_ms([read[key] - due[key] for key in due.keys() & read.keys()])
    return {"unread": len(due.keys() - read.keys()), **{k: round(v, 1) for k, v in latency.items()}}


if __name__ == "__main__":
    step: Callable[[Plan], Results] = globals()[sys.argv[1]]
    with Path(sys.argv[3]).open("a", encoding="utf-8") as results:
        for result in step(Plan(**json.loads(sys.argv[2]))):
            print(json.dumps(result), file=results, flush=True)
