"""Helpers for tests that use the product as an operator does."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).resolve().parents[2]


def flags(kafka):
    """KafkaSettings as a command line."""
    return [
        f"--brokers={kafka.brokers}",
        f"--group={kafka.group}",
        f"--output-topic={kafka.output_topic}",
        f"--dlq-topic={kafka.dlq_topic}",
        *[f"--input-topic={topic}" for topic in kafka.input_topic],
        *[f"--kafka-property={item}" for item in kafka.kafka_property],
    ]


def least_acls(kafka, guarantee):
    """The table in docs/security.md."""
    grants = [
        ("READ", "TOPIC", kafka.input_topic[0]),
        ("WRITE", "TOPIC", kafka.output_topic),
        ("WRITE", "TOPIC", kafka.dlq_topic),
        ("READ", "GROUP", kafka.group),
    ]
    transactions = [("WRITE", "TRANSACTIONAL_ID", f"{kafka.group}-*")]
    return grants + transactions if guarantee == "exactly-once" else grants


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH")


def run_tool(name, *arguments):
    done = subprocess.run([tool(name), *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compose_command():
    if shutil.which("docker-compose"):
        return ["docker-compose"]
    if subprocess.run([tool("docker"), "compose", "version"], capture_output=True).returncode:
        pytest.skip("needs Docker Compose")
    return ["docker", "compose"]


def read_yaml(path):
    return yaml.safe_load((ROOT / path).read_text())


def alert_rules():
    return read_yaml("ops/prometheus/alerts.yml")["groups"][0]["rules"]


def dashboard_panels():
    return json.loads((ROOT / "ops/grafana/dashboards/ticket-worker.json").read_text())["panels"]
