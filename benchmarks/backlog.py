"""Rates and latencies with no reader running meanwhile, since it would take the worker's cores."""

import contextlib
import itertools
import os
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import orjson
from confluent_kafka import Consumer, Message, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

from benchmarks import live
from benchmarks.common import spread
from worker.config.settings import KafkaSettings

_SEND_EVERY_S = 0.002


class QuietRig(live.Rig):
    """A label's time is when the broker appended it."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        kafka: KafkaSettings,
        process: live.Process,
        sending: Mapping[str, object] = {},
    ) -> None:
        super().__init__(stack, kafka, process)
        self.cpu_s_per_ticket: list[float] = []  # of each backlog
        self._ids = itertools.count()
        _stamp_on_append(kafka)
        shared = {"bootstrap.servers": kafka.brokers}
        reading = {"group.id": "audit", "enable.auto.commit": False, "fetch.queue.backoff.ms": 10}
        self._reader = stack.enter_context(contextlib.closing(Consumer(shared | reading)))
        # With a shorter linger, the sender's requests alone fill a broker that shares two cores.
        self._sending = shared | {"queue.buffering.max.messages": 0, "linger.ms": 10}
        self._sending |= sending
        topics = self._reader.list_topics(kafka.output_topic, live.TIMEOUT_S).topics
        self._partitions = list(topics[kafka.output_topic].partitions)

    def rate(self, texts: Sequence[str]) -> float:
        """The tickets are sent in one transaction, so that they all appear at its commit."""
        producer = self._producer({"transactional.id": self._kafka.group, "linger.ms": 20})
        producer.init_transactions(live.TIMEOUT_S)
        producer.begin_transaction()
        for key, value in self._tickets(texts):
            producer.produce(self._kafka.input_topic[0], value, key)
        producer.flush(live.TIMEOUT_S)
        starts, cpu_s, started_s = self._ends(), self._cpu_s(), time.time()
        producer.commit_transaction(live.TIMEOUT_S)
        self._await(starts, len(texts))
        self.cpu_s_per_ticket.append((self._cpu_s() - cpu_s) / len(texts))
        last_ms = max(label.timestamp()[1] for label in self._labels(starts, len(texts)))
        return len(texts) / (last_ms / 1000 - started_s)

    def steady_latencies_s(self, texts: Sequence[str], per_second: float) -> list[float]:
        """From when each ticket was due, so that a late sender cannot hide latency."""
        producer, starts = self._producer({}), self._ends()
        tickets, sent = list(self._tickets(texts)), 0
        started_s = time.time()
        while sent < len(tickets):
            due = min(len(tickets), int((time.time() - started_s) * per_second) + 1)
            for key, value in tickets[sent:due]:
                producer.produce(self._kafka.input_topic[0], value, key)
            sent = due
            producer.poll(0)
            time.sleep(_SEND_EVERY_S)
        producer.flush(live.TIMEOUT_S)
        self._await(starts, len(texts))
        first = int(tickets[0][0])
        return [
            label.timestamp()[1] / 1000 - started_s - (int(label.key()) - first) / per_second
            for label in self._labels(starts, len(texts))
        ]

    def _producer(self, properties: dict[str, object]) -> Producer:
        producer = Producer(self._sending | properties)
        producer.list_topics(self._kafka.input_topic[0], live.TIMEOUT_S)
        return producer

    def _tickets(self, texts: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        for text in texts:
            key = str(next(self._ids))
            yield key, orjson.dumps({"id": key, "text": text})

    def _ends(self) -> list[TopicPartition]:
        latest = [TopicPartition(self._kafka.output_topic, n, -1) for n in self._partitions]
        return self._reader.offsets_for_times(latest, live.TIMEOUT_S)

    def _await(self, starts: list[TopicPartition], count: int) -> None:
        """Transaction markers take offsets too, so it also waits for the log to stop growing."""
        wanted, before = sum(place.offset for place in starts) + count, -1

        def has_ended() -> bool:
            nonlocal before
            before, earlier = sum(place.offset for place in self._ends()), before
            return before == earlier >= wanted

        self.process.wait_until(has_ended, 0.25)

    def _labels(self, starts: list[TopicPartition], count: int) -> list[Message]:
        labels: dict[bytes, Message] = {}

        def has_all() -> bool:
            read = self._reader.consume(10_000, 0.05)
            labels.update((label.key(), label) for label in read if not label.error())
            return len(labels) >= count

        self._reader.assign(starts)
        self.process.wait_until(has_all, 0)
        self._reader.unassign()
        return list(labels.values())

    def _cpu_s(self) -> float:
        pids = [self.process.popen.pid, *self.process.children()]
        stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
        return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")


def rates_and_costs(
    rigs: Mapping[str, QuietRig], rates: Mapping[str, Sequence[float]]
) -> dict[str, Any]:
    """After `live.interleaved_rates`, whose first backlog only warms each rig up."""
    return {
        "tickets_per_s": {name: spread(values) for name, values in rates.items()},
        "cpu_us_per_ticket": {
            name: 1e6 * statistics.median(rig.cpu_s_per_ticket[1:]) for name, rig in rigs.items()
        },
    }


def _stamp_on_append(kafka: KafkaSettings) -> None:
    entry = ConfigEntry(
        "message.timestamp.type", "LogAppendTime", incremental_operation=AlterConfigOpType.SET
    )
    topic = ConfigResource("topic", kafka.output_topic, incremental_configs=[entry])
    admin = AdminClient({"bootstrap.servers": kafka.brokers})
    admin.incremental_alter_configs([topic])[topic].result(live.TIMEOUT_S)
