"""Kill, freeze and replace workers and restart the broker, then audit every record.

The workers are real but for the model, which has no weights: it lets the audit know each right
answer, and makes a restart quick enough for the next fault to land on a busy group.
"""

import argparse
import contextlib
import json
import random
import signal
import sys
import time
from collections import Counter
from typing import Any

from benchmarks import live
from ops.broker.broker import LocalBroker
from tests.support.fake_model import label_of
from tests.support.kafka import group_lag, produce, read_topic

FAULTS = ("kill", "freeze", "join", "broker")
_SESSION_S = 4
_BATCH_S = 0.06
_CLIENT = (f"session.timeout.ms={_SESSION_S * 1000}", "heartbeat.interval.ms=300")


class Chaos:
    def __init__(
        self, stack: contextlib.ExitStack, broker: LocalBroker, guarantee: str, seed: int
    ) -> None:
        self._stack, self._server, self._guarantee = stack, broker, guarantee
        self._rng = random.Random(seed)
        self._kafka = live.create_topics(broker.bootstrap, partitions=12)
        self._expected: list[tuple[str, str | None]] = []  # key and outcome, by sequence number
        self._workers = [self._start() for _ in range(3)]
        self._landed: Counter[str] = Counter()
        self._least_in_flight = float("inf")

    def run(self, tickets: int, faults: int) -> dict[str, Any]:
        plan = [FAULTS[number % len(FAULTS)] for number in range(faults)]
        self._rng.shuffle(plan)
        for number, fault in enumerate(plan):
            victim = self._rng.choice(self._workers)
            for worker in self._workers:
                worker.wait_ready()
            self._send(tickets * (number + 1) // faults - len(self._expected))
            self._await_work(victim)
            getattr(self, f"_{fault}")(victim)
            self._landed[fault] += 1
        kafka = self._kafka
        self._workers[0].wait_until(
            lambda: group_lag(kafka.brokers, kafka.group, kafka.input_topic[0]) == 0, 0.5
        )
        for worker in self._workers:
            worker.wait_ready()  # raises if one has died of its own accord
        return self._audit()

    def _start(self) -> live.WorkerProcess:
        flags = ["--guarantee", self._guarantee, *(word for p in _CLIENT for word in ("-X", p))]
        if self._guarantee == "exactly-once":
            flags += ["-X", f"transaction.timeout.ms={_SESSION_S * 1000}"]
        worker = live.WorkerProcess(
            self._kafka,
            *flags,
            module="tests.support.fake_model",
            env={"FAKE_BATCH_S": str(_BATCH_S)},
        )
        return self._stack.enter_context(worker)

    def _send(self, count: int) -> None:
        records = []
        for sequence in range(len(self._expected), len(self._expected) + count):
            recurs = self._rng.random() < 0.2
            key = str(self._rng.randint(max(0, sequence - 50), sequence) if recurs else sequence)
            text = f"w{sequence} " * self._rng.choice([2, 8, 20, 20, 60, 150, 400])
            value, outcome = self._rng.choices(
                [(json.dumps({"text": text}), label_of(text)), ("{", "invalid_json"), (None, None)],
                [97, 1, 2],
            )[0]
            self._expected.append((key, outcome))
            # The one header that every kind of result carries over.
            records.append({"key": key, "value": value, "headers": {"tracestate": str(sequence)}})
        produce(self._kafka.brokers, self._kafka.input_topic[0], records)

    def _await_work(self, victim: live.WorkerProcess) -> None:
        """Until it is labelling and holds records. More are sent if it has run dry."""
        labelled, sent_s = victim.metric("labels_total"), time.monotonic()

        def busy() -> bool:
            nonlocal sent_s
            if time.monotonic() - sent_s > 10:
                self._send(500)
                sent_s = time.monotonic()
            if victim.metric("labels_total") == labelled:
                return False
            in_flight = victim.metric("in_flight_records")
            self._least_in_flight = min(self._least_in_flight, in_flight or self._least_in_flight)
            return in_flight > 0

        victim.wait_until(busy, 0.05)

    def _kill(self, victim: live.WorkerProcess) -> None:
        victim.popen.kill()
        self._workers[self._workers.index(victim)] = self._start()

    def _freeze(self, victim: live.WorkerProcess) -> None:
        victim.popen.send_signal(signal.SIGSTOP)
        try:
            time.sleep(_SESSION_S + 2)
        finally:
            victim.popen.send_signal(signal.SIGCONT)

    def _join(self, victim: live.WorkerProcess) -> None:
        self._workers[self._workers.index(victim)] = self._start()
        victim.popen.terminate()

    def _broker(self, _: live.WorkerProcess) -> None:
        self._server.kill() if self._landed["broker"] % 2 == 0 else self._server.stop()
        self._server.start()

    def _audit(self) -> dict[str, Any]:
        """With a `read_committed` consumer that shares no code with the worker."""
        times: Counter[int] = Counter()
        newest: dict[bytes, int] = {}
        wrong = out_of_order = blamed = 0
        for topic in (self._kafka.output_topic, self._kafka.dlq_topic):
            for record in read_topic(self._kafka.brokers, topic):
                headers = dict(record.headers())
                times[sequence := int(headers["tracestate"])] += 1
                if topic == self._kafka.dlq_topic:
                    outcome = headers["dlq.reason"].decode()
                    blamed += headers["dlq.stage"] == b"failed"
                else:
                    outcome = record.value() and json.loads(record.value())["label"]
                    out_of_order += sequence < newest.get(record.key(), 0)
                    newest[record.key()] = sequence
                wrong += (record.key().decode(), outcome) != self._expected[sequence]
        return {
            "guarantee": self._guarantee,
            "records": len(self._expected),
            "faults": dict(self._landed),
            "least_in_flight_at_a_fault": self._least_in_flight,
            "lost": len(self._expected) - len(times),
            "repeated": times.total() - len(times),
            "out_of_order": out_of_order,
            "wrong": wrong,
            "sound_tickets_blamed": blamed,
        }


def violations(result: dict[str, Any]) -> list[str]:
    checked = ["lost", "wrong", "sound_tickets_blamed"]
    checked += ["repeated", "out_of_order"] * (result["guarantee"] == "exactly-once")
    return [name for name in checked if result[name]]


def run_chaos(guarantee: str, tickets: int, faults: int, seed: int = 0) -> dict[str, Any]:
    with LocalBroker() as broker, contextlib.ExitStack() as stack:
        return Chaos(stack, broker, guarantee, seed).run(tickets, faults)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guarantee", action="append", choices=["at-least-once", "exactly-once"])
    parser.add_argument("--tickets", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    failed = False
    for guarantee in args.guarantee or ["at-least-once", "exactly-once"]:
        result = run_chaos(guarantee, args.tickets, args.faults, args.seed)
        live.show(result)
        failed |= bool(violations(result))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
