"""The image and the compose file. `IMAGE` names an image that was built from this checkout."""

import contextlib
import json
import os
import subprocess
import urllib.parse
from collections import Counter

import pytest

from ops.broker.broker import free_port
from tests.support.kafka import group_lag, produce, read_topic, unique
from tests.support.models import SST2
from tests.support.operations import compose_command, run_tool
from tests.support.rig import get, ticket, wait_until
from worker.cli import main

IMAGE = os.environ.get("IMAGE")
LOCKED_DOWN = ("--read-only", "--tmpfs=/tmp", "--cap-drop=ALL")
SLOW_S = 600  # three workers load their models at once

pytestmark = pytest.mark.skipif(not IMAGE, reason="needs IMAGE, the name of a built image")


class Stack:
    def __init__(self, folder):
        kafka_port, self._prometheus_port = free_port(), free_port()
        self.brokers = f"127.0.0.1:{kafka_port}"
        worker = {"image": IMAGE, "environment": {"TICKET_WORKER_THREADS": "1"}}
        services = {"worker": worker, "sample": {"image": IMAGE}}
        (folder / "image.yml").write_text(json.dumps({"services": services}))
        (folder / "ports").write_text(
            f"KAFKA_PORT={kafka_port}\nPROMETHEUS_PORT={self._prometheus_port}\n"
        )
        self._options = [f"--project-name={unique()}", f"--env-file={folder}/ports"]
        self._options += ["--file=docker-compose.yml", f"--file={folder}/image.yml"]

    def compose(self, *arguments):
        return run_tool(*compose_command(), *self._options, *arguments)

    def inspect(self, service):
        names = self.compose("ps", "--all", "--quiet", service).split()
        return json.loads(run_tool("docker", "inspect", *names))

    def scraped(self, query):
        path = f"/api/v1/query?query={urllib.parse.quote(query)}"
        status, body = get(self._prometheus_port, path)
        found = json.loads(body)["data"]["result"] if status == 200 else []
        return [float(series["value"][1]) for series in found]

    def lag(self):
        return group_lag(self.brokers, "ticket-worker", "tickets")

    def labelled(self):
        return Counter(
            r.key().decode() for r in read_topic(self.brokers, "tickets.labels") if r.value()
        )

    def close(self):
        self.compose("down", "--volumes")


def test_three_workers_are_all_scraped_and_a_stop_loses_no_label(tmp_path):
    with contextlib.closing(Stack(tmp_path)) as stack:
        services = ("kafka", "worker", "prometheus")
        stack.compose("up", "--detach", "--no-build", "--scale=worker=3", *services)
        wait_until(lambda: stack.scraped("ticket_worker_assigned_partitions") == [2] * 3, SLOW_S)
        stack.compose("run", "--rm", "--no-deps", "-T", "sample")
        wait_until(lambda: stack.lag() == 0, SLOW_S)
        samples = stack.labelled()
        by_worker = "sum by (instance) (ticket_worker_labels_total)"
        wait_until(lambda: sum(stack.scraped(by_worker)) == samples.total())
        assert [count > 0 for count in stack.scraped(by_worker)] == [True] * 3
        assert stack.scraped("up") == [1] * 3

        backlog = [ticket(n, f"Where is parcel {n}? " * 10) for n in range(3000)]
        produce(stack.brokers, "tickets", backlog)
        stack.compose("stop", "worker")
        assert [worker["State"]["ExitCode"] for worker in stack.inspect("worker")] == [0] * 3
        assert stack.lag() > 0, "the workers were not stopped in the middle"
        stack.compose("start", "worker")
        wait_until(lambda: stack.lag() == 0, SLOW_S)
        assert stack.labelled() == samples + Counter(key for key, _ in backlog)


def test_a_model_trained_on_another_encoder_starts_with_no_network(tmp_path):
    model, tickets = tmp_path / "model", tmp_path / "tickets.jsonl"
    rows = [{"text": "I love it", "label": "glad"}, {"text": "I hate it", "label": "cross"}]
    tickets.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert main(["train", str(tickets), "--encoder", SST2, "--out", str(model)]) == 0
    mounts = (f"--volume={model}:/model:ro", f"--volume={tickets}:/tickets.jsonl:ro")
    output = _run_alone(*mounts, IMAGE, "classify", "/tickets.jsonl", "--model=/model")
    assert [json.loads(line)["label"] for line in output.splitlines()] == ["glad", "cross"]


def test_a_driver_is_found_where_gke_mounts_it(tmp_path):
    (tmp_path / "libcuda.c").write_text("int cuInit(void) { return 42; }")
    run_tool("cc", "-shared", "-nostdlib", "-o", tmp_path / "libcuda.so.1", tmp_path / "libcuda.c")
    mount = f"--volume={tmp_path}/libcuda.so.1:/usr/local/nvidia/lib64/libcuda.so.1:ro"
    call = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit())"
    assert _run_alone(mount, "--entrypoint=python", IMAGE, "-c", call) == "42\n"


def test_probes_answer_on_the_ipv6_and_ipv4_addresses_of_a_container():
    network, address = unique(), "fd00:7:1c::10"
    with contextlib.ExitStack() as stack:
        subnet = ("--internal", "--ipv6", "--subnet=fd00:7:1c::/64")
        run_tool("docker", "network", "create", *subnet, network)
        stack.callback(run_tool, "docker", "network", "rm", network)
        # With no broker it waits, alive and not ready.
        worker = (f"--ip6={address}", *LOCKED_DOWN, IMAGE, "run", "--connect-timeout-s=600")
        name = run_tool("docker", "run", "--detach", f"--network={network}", *worker).strip()
        stack.callback(run_tool, "docker", "rm", "--force", name)
        [found] = json.loads(run_tool("docker", "inspect", name))
        ipv4 = found["NetworkSettings"]["Networks"][network]["IPAddress"]
        urls = [
            f"http://{h}:9464/{p}" for h in (f"[{address}]", ipv4) for p in ("healthz", "metrics")
        ]
        fetch = f"import urllib.request as r; [r.urlopen(url, timeout=30) for url in {urls}]"
        probe = ["docker", "run", "--rm", f"--network={network}", "--entrypoint=python", IMAGE]
        wait_until(lambda: subprocess.run([*probe, "-c", fetch]).returncode == 0)


def _run_alone(*arguments):
    return run_tool("docker", "run", "--rm", "--network=none", *LOCKED_DOWN, *arguments)
