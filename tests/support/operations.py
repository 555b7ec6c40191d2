"""Helpers for tests that use the product as an operator does."""

import shutil

import pytest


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
