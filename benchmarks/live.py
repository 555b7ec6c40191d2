"""What the benchmarks on a real broker share: topics, worker processes, arrivals and latencies."""

import contextlib
import itertools
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from confluent_kafka import OFFSET_END, Consumer, Producer, TopicPartition
from prometheus_client.parser import text_string_to_metric_families

from ops.broker.broker import LocalBroker, free_port
from worker.config.settings import KafkaSettings
from worker.kafka.client.cluster import Cluster

TIMEOUT_S = 300


@contextlib.contextmanager
def broker() -> Iterator[str]:
    """The one in KAFKA_BOOTSTRAP_SERVERS, or a throwaway one."""
    if given := os.environ.get("KAFKA_BOOTSTRAP_SERVERS"):
        yield given
    else:
        with LocalBroker() as local:
            yield local.bootstrap


def create_topics(brokers: str, partitions: int = 4, inputs: int = 1) -> KafkaSettings:
    """New topics and a new group."""
    name = f"bench-{uuid.uuid4().hex[:8]}"
    kafka = KafkaSettings(
        brokers=brokers,
        input_topic=tuple(f"{name}.in{number}" for number in range(inputs)),
        output_topic=f"{name}.labels",
        dlq_topic=f"{name}.dlq",
        group=name,
        topic_partitions=partitions,
    )
    Cluster(kafka).create_topics(kafka.input_topic, 1 << 20)
    return kafka


class Process:
    """`python -m MODULE ARGUMENTS`, ended with the block."""

    def __init__(self, module: str, *arguments: object, env: dict[str, str] | None = None) -> None:
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self.popen = subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)],
            stdout=self._log,
            stderr=self._log,
            env=os.environ | (env or {}),
            start_new_session=True,  # so that its own children can be ended too
            cwd=Path(__file__).parents[1],
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.popen.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self._log.close()

    def children(self) -> list[int]:
        found = subprocess.run(["pgrep", "-P", str(self.popen.pid)], capture_output=True)
        return sorted(map(int, found.stdout.split()))

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def wait_until(self, condition: Any, pause_s: float = 0.1, limit_s: float = TIMEOUT_S) -> None:
        deadline = time.monotonic() + limit_s
        while not condition():
            if self.popen.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The process ended or stalled:\n{self.log()[-4000:]}")
            time.sleep(pause_s)


class WorkerProcess(Process):
    """`ticket-worker run` on the first input topic."""

    def __init__(
        self, kafka: KafkaSettings, *flags: object, module: str = "worker", **options: Any
    ) -> None:
        self.port = free_port()
        given = {
            "--brokers": kafka.brokers,
            "--input-topic": kafka.input_topic[0],
            "--output-topic": kafka.output_topic,
            "--dlq-topic": kafka.dlq_topic,
            "--group": kafka.group,
            "--http-port": self.port,
        }
        super().__init__(module, "run", *itertools.chain(*given.items()), *flags, **options)

    def wait_ready(self) -> Self:
        self.wait_until(lambda: self.metric("assigned_partitions"))
        return self

    def wait_spread(self, processes: int, partitions: int) -> Self:
        """Until each of its several processes has had partitions, and all have an owner."""

        def is_spread() -> bool:
            owners = set(re.findall(r'"Partitions assigned".*"process_number":(\d+)', self.log()))
            all_owned = self.metric("assigned_partitions") == partitions
            return all_owned and max(1, len(owners)) == processes

        self.wait_until(is_spread)
        return self

    def metric(self, name: str, **labels: str) -> float:
        """The sum of its samples; 0 while the port is closed."""
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{self.port}/metrics", timeout=5) as page:
                lines = [line for line in page.read().decode().splitlines() if name in line]
        except OSError:
            return 0
        return sum(
            sample.value
            for family in text_string_to_metric_families("\n".join([*lines, ""]))
            for sample in family.samples
            if sample.name.removeprefix("ticket_worker_") == name
            and labels.items() <= sample.labels.items()
        )


def poisson_arrivals(per_second: float, seconds: float, seed: int = 0) -> list[float]:
    """Exactly rate times seconds of them, so that every system is offered the same load."""
    rng = random.Random(seed)
    return sorted(rng.uniform(0, seconds) for _ in range(round(per_second * seconds)))


def percentile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[min(len(ordered) - 1, int(share * len(ordered)))]


def latencies_ms(seconds: Sequence[float]) -> dict[str, float]:
    return {"p50_ms": 1000 * percentile(seconds, 0.5), "p99_ms": 1000 * percentile(seconds, 0.99)}


class Sender:
    def __init__(self, brokers: str, topic: str, id_prefix: str = "") -> None:
        self._topic = topic
        self._ids = (f"{id_prefix or topic[-3:]}-{number}" for number in itertools.count())
        config = {"bootstrap.servers": brokers, "linger.ms": 0, "queue.buffering.max.messages": 0}
        self._producer = Producer(config)
        self._producer.list_topics(topic, TIMEOUT_S)

    def send(self, texts: Iterable[str], arrivals_s: Iterable[float] = ()) -> dict[str, float]:
        """At once, or each at its time from now whatever has come back. Gives when each ID was
        due, in epoch seconds, so that a late sender cannot hide latency."""
        started, due = time.time(), {}
        for text, arrival_s in zip(texts, arrivals_s or itertools.repeat(0), strict=False):
            if (early_s := started + arrival_s - time.time()) > 0:
                time.sleep(early_s)
            due[ticket_id := next(self._ids)] = started + arrival_s
            value = json.dumps({"id": ticket_id, "text": text})
            self._producer.produce(self._topic, value, ticket_id)
        if self._producer.flush(TIMEOUT_S):
            raise RuntimeError("The broker did not take the tickets.")
        return due


@dataclass(slots=True)
class Seen:
    read_s: float  # when a `read_committed` reader had it, in epoch seconds
    written_s: float  # its timestamp


class Follower:
    """Reads new output on a thread. `linger_ms` makes it cheaper and its `read_s` later.

    `only` names one partition to read.
    """

    def __init__(
        self,
        kafka: KafkaSettings,
        linger_ms: int = 0,
        fetch_wait_ms: int = 100,
        only: int | None = None,
    ) -> None:
        self.seen: dict[str, Seen] = {}
        self._linger_s = linger_ms / 1000
        self._closed = False
        self._consumer = Consumer(
            {
                "bootstrap.servers": kafka.brokers,
                "group.id": "follower",
                "enable.auto.commit": False,
                "isolation.level": "read_committed",
                "fetch.wait.max.ms": linger_ms or fetch_wait_ms,
                "fetch.min.bytes": 1 << 20 if linger_ms else 1,
                "fetch.queue.backoff.ms": 10,
            }
        )
        topic = kafka.output_topic
        numbers = self._consumer.list_topics(topic, TIMEOUT_S).topics[topic].partitions
        ends = [
            TopicPartition(topic, number, OFFSET_END)
            for number in numbers
            if only in (None, number)
        ]
        self._consumer.assign(self._consumer.offsets_for_times(ends, TIMEOUT_S))
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._thread.join()
        self._consumer.close()

    def wait_for(self, due: dict[str, float], process: Process) -> list[float]:
        """Each ticket's latency in seconds."""
        process.wait_until(lambda: due.keys() <= self.seen.keys())
        return [self.seen[ticket_id].read_s - due_s for ticket_id, due_s in due.items()]

    def rate(self, due: dict[str, float], process: Process) -> float:
        """Tickets a second, from sending a backlog until its last label was written."""
        self.wait_for(due, process)
        return len(due) / (max(self.seen[key].written_s for key in due) - min(due.values()))

    def _follow(self) -> None:
        while not self._closed:
            first = self._consumer.poll(0.1)
            messages = [] if first is None else [first, *self._consumer.consume(10_000, 0)]
            now = time.time()
            for message in messages:
                if not message.error():
                    self.seen[message.key().decode()] = Seen(now, message.timestamp()[1] / 1000)
            time.sleep(self._linger_s)


def cycle(texts: Sequence[str], count: int) -> list[str]:
    return list(itertools.islice(itertools.cycle(texts), count))


class Rig:
    """A process that labels a topic, with a sender and a reader. The stack ends them."""

    def __init__(self, stack: contextlib.ExitStack, kafka: KafkaSettings, process: Process) -> None:
        self.process: Any = stack.enter_context(process)
        self._kafka = kafka
        self._sender = Sender(kafka.brokers, kafka.input_topic[0])

    def rate(self, texts: Sequence[str]) -> float:
        with Follower(self._kafka, linger_ms=200) as follower:
            return follower.rate(self._sender.send(texts), self.process)

    def latencies_s(self, texts: Sequence[str], arrivals_s: Sequence[float]) -> list[float]:
        with Follower(self._kafka) as follower:
            return follower.wait_for(self._sender.send(texts, arrivals_s), self.process)


def interleaved_rates(
    rigs: dict[str, Any], texts: Sequence[str], rounds: int
) -> dict[str, list[float]]:
    """Each takes its turn while the others idle, after a round that warms them up."""
    for rig in rigs.values():
        rig.rate(texts[: len(texts) // 4])
    turns = [{name: rig.rate(texts) for name, rig in rigs.items()} for _ in range(rounds)]
    return {name: [turn[name] for turn in turns] for name in rigs}


def ratio(values: Sequence[float], baseline: Sequence[float]) -> float:
    return statistics.median(values) / statistics.median(baseline)


def show(results: dict[str, Any]) -> None:
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    print(json.dumps(rounded, indent=2))


def offer_share(
    kafka: KafkaSettings,
    texts: Sequence[str],
    arrivals_s: Sequence[float],
    start_s: float,
    number: int,
) -> tuple[dict[str, float], dict[str, float]]:
    """One of several processes that load a worker, each of which reads one output partition.

    Gives when each of its own IDs was due, and when each ID of that partition was read.
    """
    sender = Sender(kafka.brokers, kafka.input_topic[0], f"{start_s:.0f}-{number}")
    with Follower(kafka, fetch_wait_ms=2, only=number) as follower:
        time.sleep(max(0.0, start_s - time.time()))
        due, count = sender.send(cycle(texts, len(arrivals_s)), arrivals_s), -1
        while count < (count := len(follower.seen)):
            time.sleep(0.5)
    return due, {key: seen.read_s for key, seen in follower.seen.items()}
