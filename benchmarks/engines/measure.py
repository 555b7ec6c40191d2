"""Set each contender up, score its answers, and time them all in turn."""

import dataclasses
import hashlib
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from benchmarks.common import describe_hardware, spread
from benchmarks.engines.limit import best_rate, needed_operations
from benchmarks.engines.peer_transformers import Transformers
from benchmarks.engines.task import Contender, Task
from worker.engines.protocol import TOLERANCES, Engine, EngineUnavailableError, run_all
from worker.errors import StopError
from worker.models.scores import Logits
from worker.models.tokens import TokenBatch

_BUDGETS = {"cpu": (1, 128, 512, 2048), "cuda": (4096, 8192, 16_384, 32_768)}
_TUNING_TICKETS = 48
_NAIVE_TICKETS = {"cpu": 16, "cuda": 256}  # each costs the same, so a few batches tell
_ALONE_TICKETS = 32


@dataclass
class Entrant:
    contender: Contender
    engine: Engine
    texts: list[str]
    answers: dict[str, Any] = field(default_factory=dict)
    rates: list[float] = field(default_factory=list)

    @property
    def precision(self) -> str:
        return self.contender.precision or self.engine.name.rpartition("-")[2]


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def measure(
    task: Task, contenders: list[Contender], timed: list[str], scored: list[str], rounds: int
) -> dict[str, Any]:
    scored_tokens = task.tokens(scored)
    truth = _truth(task, scored_tokens)  # first, before any converter has had the weights
    entrants, skipped = [], {}
    for contender in contenders:
        say(f"Setting up {contender.name}")
        try:
            entrants.append(set_up(task, contender, timed))
        except EngineUnavailableError as reason:
            skipped[contender.name] = str(reason)
    for entrant in entrants:
        name = entrant.contender.name
        say(f"Scoring {name}")
        entrant.answers = _score(task, entrant, scored_tokens, truth)
        agrees = entrant.answers["score_error"] < TOLERANCES["fp32"]
        if entrant.precision == "fp32" and not agrees:
            raise StopError(f"{name} disagrees with the fp32 reference: it runs other weights.")
    for number in range(rounds):
        say(f"Round {number + 1} of {rounds}")
        for entrant in entrants if number % 2 else reversed(entrants):
            entrant.rates.append(_tickets_per_second(task, entrant))
    timed_tokens = task.tokens(timed)
    return {
        "model": {"name": task.model.name, "digest": task.model.digest},
        "timed_tickets": len(timed),
        "mean_tokens": float(timed_tokens.lengths.mean()),
        "engines": _rows(task, entrants, timed_tokens) if rounds else [],
        "skipped": skipped,
    }


def set_up(task: Task, contender: Contender, timed: list[str]) -> Entrant:
    engine = contender.build(task)
    kind = task.device.partition(":")[0]
    if contender.role == "peer":
        sample = _first(task.calibration, _TUNING_TICKETS) if kind == "cpu" else task.tokens(timed)

        def best_budget() -> int:
            return min(_BUDGETS[kind], key=lambda budget: _cost_at(engine, budget, sample))

        budget = _once(task, contender, "budget", sample, best_budget)
        engine.traits = dataclasses.replace(engine.traits, max_batch_tokens=budget)
    texts = timed[: _NAIVE_TICKETS[kind]] if contender.role == "naive" else timed
    return Entrant(contender, engine, texts)


def _first(tickets: TokenBatch, count: int) -> TokenBatch:
    return tickets.take(range(len(tickets))[:count])


def _cost_at(engine: Engine, budget: int, tickets: TokenBatch) -> float:
    engine.traits = dataclasses.replace(engine.traits, max_batch_tokens=budget)
    clock = time.process_time if engine.traits.device == "cpu" else time.perf_counter
    if engine.traits.device != "cpu" or getattr(engine, "compiles_each_shape", False):
        run_all(engine, tickets)
    start = clock()
    run_all(engine, tickets)
    return clock() - start


def _once(
    task: Task, contender: Contender, what: str, tickets: TokenBatch, compute: Callable
) -> Any:
    """Ours is measured afresh each time. A peer's result holds until it or the machine changes."""
    if contender.role == "ours" or task.device != "cpu":
        return compute()
    facts = describe_hardware(), task.threads, tickets.tolist()
    key = hashlib.sha256(repr(facts).encode()).hexdigest()
    return task.remembered(f"{contender.name}-{what}-{key[:12]}", contender.package, compute)


def _truth(task: Task, tickets: TokenBatch) -> Logits:
    def compute() -> list[list[float]]:
        engine = Transformers(task, torch.float32)
        engine.traits = dataclasses.replace(engine.traits, max_batch_tokens=512)
        return run_all(engine, tickets).tolist()

    reference = Contender("reference", "peer", "transformers", Transformers)
    return np.array(_once(task, reference, "logits", tickets, compute), np.float32)


def _score(task: Task, entrant: Entrant, tickets: TokenBatch, truth: Logits) -> dict[str, Any]:
    engine, scoring = entrant.engine, task.model.scoring
    if entrant.precision == "fp32":  # a few show that fp32 agrees with itself
        tickets = _first(tickets, min(len(entrant.texts), 2 * _ALONE_TICKETS))

    def compute() -> dict[str, Any]:
        together = run_all(engine, tickets)
        alone = np.concatenate(
            [engine.run(tickets.take([n])) for n in range(len(tickets))[:_ALONE_TICKETS]]
        )
        expected, same = truth[: len(tickets)], together[: len(alone)]
        return {
            "scored_tickets": len(tickets),
            "labels_equal_to_fp32": int(
                (scoring.best(together) == scoring.best(expected)).all(1).sum()
            ),
            "score_error": float(np.abs(scoring(together) - scoring(expected)).max()),
            "batch_mate_logit_change": float(np.abs(same - alone).max()),
            "batch_mate_score_change": float(np.abs(scoring(same) - scoring(alone)).max()),
        }

    return _once(task, entrant.contender, "answers", tickets, compute)


def _tickets_per_second(task: Task, entrant: Entrant) -> float:
    start = time.perf_counter()
    task.model.scoring(run_all(entrant.engine, task.tokens(entrant.texts)))
    return len(entrant.texts) / (time.perf_counter() - start)


def _rows(task: Task, entrants: list[Entrant], tickets: TokenBatch) -> list[dict[str, Any]]:
    rows = [
        {
            "name": entrant.contender.name,
            "role": entrant.contender.role,
            "engine": getattr(entrant.engine, "name", None),
            "precision": entrant.precision,
            "streams": entrant.engine.traits.concurrency,
            "batch_tokens": entrant.engine.traits.max_batch_tokens,
            "tickets_per_s": {**spread(entrant.rates), "rounds": entrant.rates},
            **entrant.answers,
        }
        for entrant in entrants
    ]
    if weights := task.model.weights:
        operations = needed_operations(weights, tickets)
        precisions = {row["precision"] for row in rows}
        rates = {p: best_rate(weights, p, task.device, task.threads) for p in precisions}
        for row in rows:
            row["best_matrix_gop_per_s"] = rates[row["precision"]] / 1e9
            row["limit_tickets_per_s"] = rates[row["precision"]] / operations
    return rows
