"""`ticket-worker run` as an operator sees it: signals, logs, probes and first mistakes."""

import json
import signal
import subprocess
import sys

import pytest
from confluent_kafka.admin import AdminClient

from ops.broker.broker import free_port
from tests.support.fake_model import FakeModel, label_of
from tests.support.rig import GUARANTEES, get, ticket, tickets, wait_until
from worker.cli import main
from worker.config.load import load_settings
from worker.errors import StopError
from worker.runtime.service import Worker


@pytest.mark.parametrize("guarantee", GUARANTEES)
def test_sigterm_drains_commits_and_exits_0(rig, guarantee):
    records, port = tickets(3000), free_port()
    rig.send([b'{"id": "bad", "text": {"private": 1', *records])
    process = rig.spawn(env={"FAKE_BATCH_S": "0.1"}, guarantee=guarantee, http_port=port)
    wait_until(
        lambda: 'ticket_worker_dead_letters_total{reason="invalid' in get(port, "/metrics")[1]
    )
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 0
    commit_point = rig.commit_point()
    assert 256 <= commit_point.offset == len(rig.labels()) + 1 < 3000
    assert (commit_point.done, commit_point.restart_count) == (frozenset(), 0)
    messages = [json.loads(line)["message"] for line in process.log().splitlines()]
    assert {"Ready", "Dead letter", "Stopped"} <= set(messages)
    assert "private" not in process.log()
    rig.drain(guarantee=guarantee)
    rig.assert_labelled_once(records)


def test_readyz_waits_for_the_model(rig):
    model, port = FakeModel(), free_port()
    rig.start(model, load=lambda _: model.gate.wait(60) and model, http_port=port)
    wait_until(lambda: get(port, "/healthz")[0] == 200)
    assert get(port, "/readyz")[0] == 503
    model.gate.set()
    wait_until(lambda: get(port, "/readyz")[0] == 200)
    assert "--http-port" in str(rig.start(http_port=port).ended())


def test_sighup_loads_the_model_again(rig):
    process = rig.spawn()
    wait_until(lambda: "Ready" in process.log())
    process.send_signal(signal.SIGHUP)
    wait_until(lambda: "Switched model" in process.log())
    assert process.poll() is None


def test_a_reload_switches_between_batches_and_a_bad_one_changes_nothing(rig):
    class Reworded(FakeModel):
        def encode(self, texts):
            return super().encode(["new"] * len(texts))

    old, new = FakeModel("a" * 12, concurrency=1, max_batch_size=1), Reworded("b" * 12)
    loads = [old, StopError("not a model"), new]

    devices = []

    def load(settings):
        devices.append(settings.device)
        if isinstance(loaded := loads.pop(0), Exception):
            raise loaded
        return loaded

    rig.send([ticket("running", "GATE"), *tickets(100)])
    worker = rig.start(old, load=load)
    assert old.at_gate.wait(60)
    worker.worker.reload()
    worker.wait_for("model_reloads_total", outcome="failed")
    assert worker.total("model_info", digest="a" * 12) == 1
    worker.worker.reload()
    worker.wait_for("model_info", digest="b" * 12)
    old.gate.set()
    worker.wait_for("labels_total", 101)
    answers = {(a["model"]["digest"], a["label"]) for a in rig.labels() if a["id"] != "running"}
    assert answers == {("b" * 12, label_of("new"))}
    assert [a["model"]["digest"] for a in rig.labels() if a["id"] == "running"] == ["a" * 12]
    assert devices == ["auto", "cpu", "cpu"]  # a reload stays where the first model went
    assert worker.total("model_info") == 1


def test_an_engine_that_batches_itself_gets_tickets_as_they_come(rig):
    model = FakeModel(concurrency=8, batches_itself=True)
    rig.send([ticket(n, "GATE") for n in range(20)])
    worker = rig.start(model)
    worker.wait_for("batches_total", 8)
    model.gate.set()
    worker.wait_for("labels_total", 20)
    assert model.batch_sizes == [1] * 20


@pytest.mark.parametrize(
    ("settings", "status", "message"),
    [
        ({"input_topic": "absent"}, 1, "--create-topics"),
        ({"dlq_topic": "absent"}, 1, "no topic absent"),
        ({"brokers": "127.0.0.1:1", "connect_timeout_s": 1}, 1, "Cannot reach Kafka"),
        ({"output_topic": "same", "dlq_topic": "same"}, 2, "must all differ"),
        ({"kafka_property": "enable.auto.commit=true"}, 2, "tickets lost"),
        ({"kafka_property": "partition.assignment.strategy=range"}, 2, "cooperatively"),
        ({"skip": "elsewhere:0:1"}, 2, "names no input topic"),
    ],
)
def test_a_first_mistake_gets_one_message(rig, settings, status, message):
    process = rig.spawn(**settings)
    assert process.wait(60) == status
    (line,) = process.log().splitlines()
    assert message in line


def test_a_dry_run_counts_reasons_and_leaves_no_trace(rig, capsys, monkeypatch):
    monkeypatch.setattr("worker.cli.checks.load_model", lambda _: FakeModel())
    rig.send([ticket(1, body="words"), b"junk", ticket(3, body="words"), ticket(4)])
    assert main(["run", *rig.flags(dry_run=3, text_field="bodi")]) == 0
    assert (
        "2  dead letter missing_text\n       1  dead letter invalid_json" in capsys.readouterr().out
    )
    assert main(["run", *rig.flags(dry_run=3, text_field="body")]) == 0
    out = capsys.readouterr().out
    assert f"2  label {label_of('words')}" in out
    assert "words" not in out
    assert main(["run", *rig.flags(dry_run=3, text_field="body"), "--show-text"]) == 0
    assert capsys.readouterr().out.count("\n    words\n") == 2
    assert main(["run", *rig.flags(), "--show-text"]) == 2
    assert (rig.output(), rig.dead_letters(), rig.commit_point()) == ([], [], None)
    groups = AdminClient({"bootstrap.servers": rig.brokers})
    assert rig.kafka.group not in [g.group_id for g in groups.list_consumer_groups().result().valid]

    rig.drain()
    assert main(["run", *rig.flags(dry_run=2)]) == 0
    assert "nothing left to read" in capsys.readouterr().out


def test_no_command_imports_torch_before_it_needs_a_model():
    program = "import sys, worker.cli.parser as p; p.build_parser(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_a_backfill_says_when_it_is_cut_short(rig):
    rig.send(tickets(200))
    slow = rig.start(until="end", must_finish=True, max_rate=10)
    slow.wait_for("labels_total")
    slow.worker.stop()
    assert "before --until" in str(slow.ended())
    process = rig.spawn(until="end", max_rate=10)
    wait_until(lambda: "Ready" in process.log())
    process.terminate()
    assert process.wait(60) == 1 and "before --until" in process.log()
    stopped, whole = (
        Worker(load_settings(rig.given(until="end")), lambda _: FakeModel()) for _ in range(2)
    )
    stopped.stop()
    assert (stopped.run(), whole.run()) == (False, True)
    rig.assert_labelled_once(tickets(200))


def test_a_failed_reload_is_tried_again_and_the_new_model_gets_its_own_limit(rig):
    new = FakeModel("b" * 12, max_batch_size=64)
    loads = [FakeModel(), OSError("the volume is away"), new]

    def load(_):
        if isinstance(loaded := loads.pop(0), Exception):
            raise loaded
        return loaded

    running = rig.start(new, load=load)
    running.wait_for("model_info")
    running.worker.reload()
    running.wait_for("model_info", digest="b" * 12)
    rig.send([ticket(n, "GATE") for n in range(600)])
    running.wait_for("in_flight_records", 4 * 64 * 2)


def test_a_wrong_setting_stops_early_where_dead_letters_cannot_be_replayed(rig):
    rig.send(tickets(300))
    error = rig.start(text_field="bodi", dlq_payload="none", until="end").ended()
    assert "--max-dead-letter-share 0.5" in str(error)
    assert rig.lag() >= 250
