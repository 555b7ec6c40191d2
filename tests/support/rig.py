"""Topics on the real broker, and workers on them: in threads, or as processes to signal."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from pathlib import Path

import pytest
from confluent_kafka import Consumer

from tests.support.fake_model import FakeModel
from tests.support.kafka import group_lag, has_open_transaction, make_topics, produce, read_topic
from tests.support.schemas import check_dead_letter
from worker.config.load import load_settings
from worker.kafka.client import positions
from worker.runtime.service import Worker

ROOT = Path(__file__).resolve().parents[2]
GUARANTEES = ["at-least-once", "exactly-once"]


def wait_until(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def get(port, path):
    """The status and the body; (0, "") while nothing listens."""
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=10) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as reply:
        return reply.code, reply.read().decode()
    except OSError:
        return 0, ""


def ticket(ticket_id, text="where is my parcel", **fields):
    return str(ticket_id), json.dumps({"id": str(ticket_id), "text": text, **fields})


def tickets(count, start=0):
    """Of mixed lengths, so that they finish out of order."""
    return [ticket(n, f"w{n} " * (1 + n * 37 % 150)) for n in range(start, start + count)]


class Running(threading.Thread):
    def __init__(self, settings, load):
        super().__init__(daemon=True)
        self.worker = Worker(settings, load)
        self.total = self.worker.metrics.total
        self.error = None
        self.start()

    def run(self):
        try:
            self.worker.run()
        except Exception as error:
            self.error = error

    def wait_for(self, metric, at_least=1, **labels):
        wait_until(lambda: self.total(metric, **labels) >= at_least or not self.is_alive())
        assert self.total(metric, **labels) >= at_least, self.error

    def ended(self):
        self.join(300)  # the corpus takes a slow CPU over a minute
        assert not self.is_alive()
        return self.error

    def stop(self):
        self.worker.stop()
        assert self.ended() is None


class Rig:
    def __init__(self, brokers, partitions, folder, stack):
        self.brokers = brokers
        self.kafka = make_topics(brokers, partitions)
        self.topic = self.kafka.input_topic[0]
        self._folder = folder
        self._stack = stack

    def given(self, **settings):
        names = ("brokers", "input_topic", "output_topic", "dlq_topic", "group")
        return {name: getattr(self.kafka, name) for name in names} | {"http_port": 0} | settings

    def flags(self, **settings):
        return [
            word
            for name, value in self.given(**settings).items()
            for item in (value if isinstance(value, list | tuple) else [value])
            for word in ("--" + name.replace("_", "-"), str(item))
        ]

    def start(self, model=None, load=None, **settings):
        model = model or FakeModel()
        running = Running(load_settings(self.given(**settings)), load or (lambda _: model))
        self._stack.callback(running.join, 60)
        self._stack.callback(running.worker.stop)
        if isinstance(model, FakeModel):
            self._stack.callback(model.gate.set)
        return running

    def drain(self, model=None, **settings):
        running = self.start(model, until="end", **settings)
        assert running.ended() is None
        return running

    def spawn(self, module="tests.support.fake_model", env=None, **settings):
        """`process.log()` gives what it has written."""
        path = self._folder / f"{time.monotonic_ns()}.log"
        with path.open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", module, "run", *self.flags(**settings)],
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env=os.environ | (env or {}),
            )
        process.log = path.read_text
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def send(self, records, topic=None):
        produce(self.brokers, topic or self.topic, records)

    def wait_out_transactions(self):
        """One that a dead or frozen worker left open hides all later records until it times out."""
        topics = self.kafka.output_topic, self.kafka.dlq_topic
        wait_until(lambda: not any(has_open_transaction(self.brokers, name) for name in topics))

    def output(self):
        return read_topic(self.brokers, self.kafka.output_topic)

    def labels(self):
        return [json.loads(record.value()) for record in self.output() if record.value()]

    def label_counts(self):
        return Counter(label["id"] for label in self.labels())

    def assert_labelled_once(self, records):
        assert self.label_counts() == Counter(key for key, _ in records)

    def dead_letters(self):
        records = read_topic(self.brokers, self.kafka.dlq_topic)
        return [check_dead_letter(r.headers()) | {"value": r.value()} for r in records]

    def lag(self):
        return group_lag(self.brokers, self.kafka.group, self.topic)

    def commit_point(self, partition=0):
        config = {"bootstrap.servers": self.brokers, "group.id": self.kafka.group}
        with contextlib.closing(Consumer(config)) as consumer:
            return positions.committed(consumer, self.topic, [partition], 60).get(partition)


@pytest.fixture
def make_rig(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda brokers, partitions=1: Rig(brokers, partitions, tmp_path, stack)


@pytest.fixture
def rig(brokers, make_rig):
    """One partition, so that offsets are the order of sending."""
    return make_rig(brokers)
