"""`run --processes N`, as an operator sees it."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from confluent_kafka.admin import AdminClient
from prometheus_client.parser import text_string_to_metric_families

from ops.broker.broker import free_port
from tests.support.rig import get, ticket, tickets, wait_until
from worker.api import create_worker
from worker.errors import UsageError

QUICK = ["heartbeat.interval.ms=100"]


def children(process):
    found = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, text=True)
    return sorted(map(int, found.stdout.split()))


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def metric(port, name):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == f"ticket_worker_{name}")


def said_by(process, message):
    lines = map(json.loads, process.log().splitlines(keepends=True))
    return sorted(line["process_number"] for line in lines if line["message"] == message)


def test_they_share_a_group_and_a_port_and_a_dead_one_is_replaced(brokers, make_rig):
    rig, port = make_rig(brokers, partitions=4), free_port()
    properties = [*QUICK, "group.instance.id=pod"]
    parent = rig.spawn(
        processes=2, http_port=port, guarantee="exactly-once", kafka_property=properties
    )
    admin = AdminClient({"bootstrap.servers": brokers})

    def members():
        return admin.describe_consumer_groups([rig.kafka.group])[rig.kafka.group].result().members

    wait_until(lambda: set(said_by(parent, "Partitions assigned")) == {0, 1})
    wait_until(lambda: get(port, "/readyz")[0] == 200)
    # A rebalance has two rounds, and each child reports on its own.
    wait_until(lambda: [len(m.assignment.topic_partitions) for m in members()] == [2, 2])
    wait_until(lambda: metric(port, "assigned_partitions") == 4)
    assert {member.group_instance_id for member in members()} == {"pod.0", "pod.1"}

    rig.send(tickets(200))
    wait_until(lambda: metric(port, "labels_total") == 200)
    names = ("max_batch_size", "healthy", "model_info")
    assert [metric(port, name) for name in names] == [16, 1, 1]
    assert metric(port, "end_to_end_seconds_count") == 200
    parent.send_signal(signal.SIGHUP)
    wait_until(lambda: said_by(parent, "Switched model") == [0, 1])

    os.kill(children(parent)[0], signal.SIGKILL)
    wait_until(lambda: metric(port, "process_restarts_total") == 1)
    assert metric(port, "labels_total") == 200  # no count falls
    rig.send(tickets(200, start=200))
    wait_until(lambda: metric(port, "labels_total") == 400)
    last = children(parent)
    parent.terminate()
    assert parent.wait(60) == 0
    assert len(last) == 2 and not any(map(is_running, last))
    rig.assert_labelled_once(tickets(400))


def test_one_that_hangs_fails_the_probes_and_is_replaced(rig):
    port = free_port()
    rig.send([ticket(1, "HANG")])
    parent = rig.spawn(processes=2, http_port=port, inference_timeout_s=2, drain_timeout_s=2)
    wait_until(lambda: re.match(r"process \d: a batch has been", get(port, "/healthz")[1]))
    assert get(port, "/readyz")[0] == 503
    wait_until(lambda: "Starting another" in parent.log())
    assert "--inference-timeout-s" in parent.log()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and stops a child")
def test_each_gets_a_gpu_in_turn_and_none_outlives_a_killed_parent(rig):
    parent = rig.spawn(processes=3, env={"CUDA_VISIBLE_DEVICES": "4,7"})
    wait_until(lambda: said_by(parent, "Ready") == [0, 1, 2])
    pids = children(parent)
    environments = b"".join(Path(f"/proc/{pid}/environ").read_bytes() for pid in pids)
    assert sorted(re.findall(rb"CUDA_VISIBLE_DEVICES=([^\0]*)", environments)) == [b"4", b"4", b"7"]
    os.kill(pids[0], signal.SIGSTOP)
    parent.kill()
    wait_until(lambda: not any(map(is_running, pids)), 10)


def test_too_many_deaths_end_the_whole(rig):
    parent = rig.spawn(processes=2)

    def has_ended():
        for pid in children(parent)[-1:]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return parent.poll() is not None

    wait_until(has_ended)
    assert parent.returncode == 1
    assert parent.log().count("Starting another") == 10
    assert "10 were replaced within 10 minutes" in parent.log()


def test_a_backfill_ends_when_all_have(brokers, make_rig):
    rig = make_rig(brokers, partitions=1)  # so one of them gets nothing
    rig.send(tickets(100))
    assert rig.spawn(processes=2, until="end", kafka_property=QUICK).wait(60) == 0
    rig.assert_labelled_once(tickets(100))


@pytest.mark.parametrize(
    ("mistake", "status", "message"),
    [({"input_topic": "absent"}, 1, "--create-topics"), ({"skip": "a:0:1"}, 2, "no input topic")],
)
def test_a_first_mistake_gets_one_message(rig, mistake, status, message):
    parent = rig.spawn(processes=2, **mistake)
    assert parent.wait(60) == status
    (line,) = parent.log().splitlines()
    assert message in line


def test_python_refuses_them():
    with pytest.raises(UsageError, match="one process"):
        create_worker(processes=2)
