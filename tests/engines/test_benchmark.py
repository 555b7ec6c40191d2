"""That the engine benchmark runs and counts rightly. Nothing here depends on a time."""

import json
import socket
from functools import partial

import pytest

from benchmarks.engines import __main__ as benchmark
from benchmarks.engines import limit
from benchmarks.engines.measure import measure
from benchmarks.engines.peer_transformers import Naive
from benchmarks.engines.random_model import write_random_model
from benchmarks.engines.task import Contender, Task
from benchmarks.gpu import __main__ as gpu
from tests.support.models import read
from worker.config.settings import ModelSettings
from worker.errors import StopError
from worker.models.tokens import TokenBatch


def test_it_runs_on_random_weights_with_no_network(tmp_path, monkeypatch, capsys):
    small = partial(write_random_model, dim=32, n_heads=2, n_layers=1, hidden_dim=64)
    monkeypatch.setattr(benchmark, "write_random_model", small)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    out = tmp_path / "out.json"
    names = ["naive", "transformers-fp32", "transformers-fp16", "packed"]
    arguments = ["--random-weights", "--device=cpu", "--tickets=4", "--scored-tickets=4"]
    arguments += ["--rounds=2", f"--out={out}", *(f"--only={name}" for name in names)]
    assert benchmark.main(arguments) == 0
    (result,) = json.loads(out.read_text())["models"]
    assert [row["name"] for row in result["engines"]] == ["naive", "transformers-fp32", "packed"]
    assert list(result["skipped"]) == ["transformers-fp16"]
    for row in result["engines"]:
        assert len(row["tickets_per_s"]["rounds"]) == 2
        assert row["scored_tickets"] == 4 and row["score_error"] < 0.01
    assert "packed / naive" in capsys.readouterr().out


def test_a_contender_that_changes_the_weights_stops_it(tiny, tmp_path, monkeypatch):
    def spoil(task):
        engine = Naive(task)
        engine.module.classifier.bias.data[0] += 5
        return engine

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    task = Task(ModelSettings(str(tiny)), read(tiny), "cpu", 1, [])
    with pytest.raises(StopError, match="other weights"):
        measure(task, [Contender("spoiler", "naive", "torch", spoil, "fp32")], ["a"], ["a"], 0)


def test_the_limit_counts_only_the_products_that_the_head_reads(tiny):
    tokens, hidden, inner = 10, 64, 128
    per_row = 2 * hidden**2 + 2 * hidden * inner + 2 * tokens * hidden
    keys_and_values = tokens * 2 * hidden**2
    expected = 2 * (2 * keys_and_values + tokens * per_row + per_row)
    assert limit.needed_operations(read(tiny).weights, TokenBatch.of([[9] * tokens])) == expected


def test_every_step_of_the_gpu_command_runs_on_a_cpu(tmp_path, capsys):
    out = tmp_path / "report.json"
    status = gpu.main(["--device=cpu", f"--kit={tmp_path / 'none'}", f"--out={out}"])
    steps = json.loads(out.read_text())["steps"]
    assert status == 0, [step.get("log") for step in steps.values()]
    agreements = [row for row in steps["engines"]["results"] if "score_error" in row]
    assert len(agreements) == 4 and all(row["score_error"] < 0.05 for row in agreements)
    assert {row["check"] for row in agreements} == {"passed"}
    assert "There is no kit" in capsys.readouterr().out
    assert "skipped" in steps["tests"]["results"][0]["pytest"]
    assert "p99_ms" in steps["worker"]["results"][-1]
    assert "transformers, compiled" in steps["compiled"]["results"][0]["tickets_per_s"]
