"""The compose file's own commands, run without containers and scraped by a real Prometheus."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from urllib.parse import urlencode

import pytest

from ops.broker.broker import free_port
from tests.support.kafka import produce, read_topic, unique
from tests.support.operations import ROOT, alert_rules, dashboard_panels, read_yaml, tool
from tests.support.rig import get, ticket, wait_until
from worker.files.samples import SAMPLE_TICKETS

SERVICES = read_yaml("docker-compose.yml")["services"]


class Stack(ExitStack):
    def __init__(self, brokers, folder):
        super().__init__()
        self.brokers, self.folder = brokers, folder
        self.worker_port, self.prometheus_port = free_port(), free_port()
        self.incidents_port = free_port()
        self.names = {
            name: unique() for name in ("INPUT_TOPIC", "OUTPUT_TOPIC", "DLQ_TOPIC", "GROUP")
        }

    def spawn(self, command, env=None):
        process = self.enter_context(subprocess.Popen(command, env=env))
        self.callback(process.kill)
        return process

    def service(self, name, **settings):
        settings |= {"BROKERS": self.brokers, "HTTP_PORT": self.worker_port, **self.names}
        ours = {f"TICKET_WORKER_{key}": str(value) for key, value in settings.items()}
        command = [sys.executable, "-m", "worker", *SERVICES[name]["command"]]
        return self.spawn(command, os.environ | SERVICES[name]["environment"] | ours)

    def prometheus(self):
        target = {
            "targets": [f"127.0.0.1:{port}" for port in (self.worker_port, self.incidents_port)]
        }
        config = {
            "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
            "rule_files": [str(ROOT / "ops/prometheus/alerts.yml")],
            "scrape_configs": [{"job_name": "ticket-worker", "static_configs": [target]}],
        }
        (self.folder / "prometheus.yml").write_text(json.dumps(config))
        self.spawn(
            [
                tool("prometheus"),
                f"--config.file={self.folder}/prometheus.yml",
                f"--storage.tsdb.path={self.folder}/data",
                f"--web.listen-address=127.0.0.1:{self.prometheus_port}",
                "--log.level=error",
            ]
        )
        wait_until(lambda: get(self.prometheus_port, "/-/ready")[0] == 200)

    def api(self, path, **parameters):
        status, body = get(self.prometheus_port, f"/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, (parameters, body)
        return json.loads(body)["data"]

    def values(self, query):
        for name, value in (("$job", ".*"), ("$price", "0.10"), ("$__rate_interval", "1m")):
            query = query.replace(name, value)
        found = [series["value"][1] for series in self.api("query", query=query)["result"]]
        return [float(value) for value in found if value != "NaN"]

    def is_active(self, alert):
        return bool(self.values(f'ALERTS{{alertname="TicketWorker{alert}"}}'))


@pytest.fixture
def stack(brokers, tmp_path):
    with Stack(brokers, tmp_path) as started:
        yield started


def start_with_samples(stack, **settings):
    worker = stack.service("worker", **settings)
    wait_until(
        lambda: get(stack.worker_port, "/readyz")[0] == 200 or worker.poll() is not None, 600
    )
    assert worker.poll() is None
    assert stack.service("sample").wait(60) == 0
    return worker


def test_every_query_has_an_answer_from_a_live_worker(stack):
    stack.prometheus()
    worker = start_with_samples(stack, LATENCY_BUDGET_MS=2000)
    place = [f"--brokers={stack.brokers}", f"--input-topic={stack.names['INPUT_TOPIC']}"]
    own = [f"--incidents-topic={unique()}", f"--http-port={stack.incidents_port}"]
    stack.spawn([sys.executable, "-m", "worker", "incidents", *place, *own])
    samples = len(SAMPLE_TICKETS.read_bytes().splitlines())
    outputs = [stack.names["OUTPUT_TOPIC"], stack.names["DLQ_TOPIC"]]
    wait_until(lambda: sum(len(read_topic(stack.brokers, name)) for name in outputs) == samples)

    queries = [target["expr"] for panel in dashboard_panels() for target in panel["targets"]]
    key, value = ticket("late")
    trouble = [{"key": key, "value": value, "timestamp": 1000}, b"not JSON"] * 10

    def unanswered():
        produce(stack.brokers, stack.names["INPUT_TOPIC"], trouble)
        return [query for query in queries if not stack.values(query)]

    wait_until(lambda: unanswered() == [] and stack.is_active("DeadLettersSurging"))
    wait_until(lambda: unanswered() == [] and stack.is_active("BudgetMissed"))
    assert stack.values("topic:ticket_worker_lag_records:sum")
    assert sum(stack.values("label:ticket_worker_labels:share1h")) == pytest.approx(1)
    assert not any(map(stack.is_active, ["NoneAlive", "Stuck", "OldestTicketTooOld"]))
    (group,) = stack.api("rules")["groups"]
    assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(alert_rules())

    worker.terminate()
    assert worker.wait(60) == 0
    wait_until(lambda: stack.is_active("NoneAlive"))
