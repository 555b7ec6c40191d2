"""The int8 engine's labels against fp32's, and its speed against the matrix libraries in torch.

python -m benchmarks.int8 labels [CORPUS] [--model NAME] [--skip 600]
python -m benchmarks.int8 products [CORPUS] [--model NAME]
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import add_corpus_argument, describe_hardware, read_corpus, spread
from worker.config.settings import ModelSettings
from worker.engines.hardware import usable_cores
from worker.engines.int8.encoder import linears_of
from worker.engines.int8.engine import Int8Engine
from worker.engines.int8.samples import SAMPLE_TEXTS
from worker.engines.padded import PaddedEngine
from worker.engines.protocol import run_all
from worker.models.model import Model, open_model
from worker.models.tokens import TokenBatch
from worker.models.weights import Linear

_ROUNDS = 12


def compare_labels(
    model: Model, engine: Int8Engine, tickets: TokenBatch, saved: Path | None
) -> dict:
    if saved:
        expected = np.load(saved)[-len(tickets) :]
    else:
        reference = PaddedEngine(model.checkpoint, model.head, "cpu", "fp32", usable_cores())
        expected = run_all(reference, tickets)
    rough = engine.run_in(engine.narrow, tickets)
    close = engine.near_ties.among(rough)
    logits = rough.copy()
    if close.any():
        logits[close] = engine.run(tickets.take(np.flatnonzero(close)))
    best = model.scoring.best
    errors = np.abs(model.scoring(logits) - model.scoring(expected)).max(axis=1)
    return {
        "tickets": len(tickets),
        "changed_in_8_bits": int((best(rough) != best(expected)).any(axis=1).sum()),
        "changed": int((best(logits) != best(expected)).any(axis=1).sum()),
        "rescored": int(close.sum()),
        "near_tie": engine.near_ties.leads,
        "score_error": {f"p{p}": float(np.percentile(errors, p)) for p in (50, 99, 100)},
    }


def _onednn(linear: Linear, rows: int) -> Callable:
    x = torch.randint(0, 256, (rows, linear.weight.shape[1]), dtype=torch.uint8)
    scales = torch.ones(len(linear.bias))
    zeros = torch.zeros(len(linear.bias), dtype=torch.int64)
    packed = torch.ops.onednn.qlinear_prepack(
        (torch.tensor(linear.weight) * 50).to(torch.int8), list(x.shape)
    )
    return lambda: torch.ops.onednn.qlinear_pointwise(
        x, 1.0, 0, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


def _fbgemm(linear: Linear, rows: int) -> Callable:
    torch.backends.quantized.engine = "fbgemm"
    x = torch.quantize_per_tensor(torch.randn(rows, linear.weight.shape[1]), 0.05, 64, torch.quint8)
    weight = torch.quantize_per_tensor(torch.tensor(linear.weight), 0.02, 0, torch.qint8)
    packed = torch.ops.quantized.linear_prepack(weight, None)
    return lambda: torch.ops.quantized.linear(x, packed, 1.0, 64)


def compare_products(model: Model, engine: Int8Engine, tickets: TokenBatch) -> dict:
    """The engine's whole 8-bit pass against a library's products alone, on one thread."""
    weights = model.weights
    batch = TokenBatch.of([ticket for ticket in tickets.rows() if 20 <= len(ticket) <= 40][:16])
    rows, hidden = len(batch.ids), weights.encoder.hidden_size
    linears = [linear for layer in weights.encoder.layers for linear in linears_of(layer)]
    if weights.head.pooling == "first":  # of the last layer, only keys and values
        qkv = linears[-4]
        linears[-4:] = [Linear(qkv.weight[hidden:], qkv.bias[hidden:])]
    contenders = {
        "engine, everything": [lambda: engine.run_in(engine.narrow, batch)],
        "oneDNN, products only": [_onednn(linear, rows) for linear in linears],
        "FBGEMM, products only": [_fbgemm(linear, rows) for linear in linears],
    }
    operations = 2 * rows * sum(linear.weight.size for linear in linears)
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + _ROUNDS):
        for name, calls in contenders.items():
            start = time.thread_time()
            for call in calls:
                call()
            rates[name].append(operations / (time.thread_time() - start) / 1e9)
    return {"tokens": rows, "gop_per_s": {name: spread(x[1:]) for name, x in rates.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=["labels", "products"])
    add_corpus_argument(parser)
    parser.add_argument("--model", help="default: the built-in model")
    parser.add_argument("--skip", type=int, default=600, help="tickets that thresholds were set on")
    parser.add_argument("--fp32", type=Path, help="the corpus's fp32 logits as .npy, to save time")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    model = open_model(ModelSettings(model=arguments.model))
    if model.weights is None:
        parser.error("the int8 engine does not run this model")
    samples, _ = model.tokenizer.tokenize(SAMPLE_TEXTS)
    engine = Int8Engine(model.weights, samples, 1, model.scoring)
    tickets, _ = model.tokenizer.tokenize(read_corpus(arguments.corpus)[arguments.skip :])
    if not tickets:
        parser.error("--skip leaves no tickets")
    if arguments.measure == "labels":
        results = compare_labels(model, engine, tickets, arguments.fp32)
    else:
        results = compare_products(model, engine, tickets)
    facts = {"model": model.name, "kernel": engine.kernel, "hardware": describe_hardware()}
    print(json.dumps(results | facts, indent=2))


if __name__ == "__main__":
    main()
