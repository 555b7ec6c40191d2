"""Kill, freeze and replace workers and brokers, add partitions and idle; then audit every record.

Each guarantee has a group of three workers, the first of which has several --processes. The groups
read one topic and meet the same faults. A first stage answers two fifths of the tickets early.
The workers are real but for the model, which has no weights: it lets the audit know each right
answer, and makes a restart quick enough for the next fault to land on a busy group.
"""

import argparse
import contextlib
import math
import os
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, NewPartitions, PartitionMetadata

from benchmarks import live
from benchmarks.chaos_records import (
    Traffic,
    audit,
    audit_route,
    committed_records,
    ids_in_two_partitions,
)
from ops.broker.broker import LocalBroker, LocalCluster
from tests.support.kafka import group_lag, make_topic, unique
from worker.config.settings import KafkaSettings

GUARANTEES = ("at-least-once", "exactly-once")
_WORKER_FAULTS = ("kill_worker", "freeze_worker", "replace_worker", "kill_child")
_BROKER_FAULTS = (
    "kill_leader",
    "kill_group_coordinator",
    "kill_transaction_coordinator",
    "restart_broker",
)
FAULTS = (*_WORKER_FAULTS, *_BROKER_FAULTS, "add_partition", "idle")
_ROUTES = {"money": ("billing", "returns"), "technical": ("technical",)}  # half of the labels
_PARTITIONS = 12
_WORKERS = 3
_SESSION_S = 8
_ID_EXPIRY_S = 5
_BROKER_PROPERTIES = {
    "transactional.id.expiration.ms": _ID_EXPIRY_S * 1000,
    "transaction.remove.expired.transaction.cleanup.interval.ms": 500,
    "metadata.max.idle.interval.ms": 0,  # saves the controllers' idle writes
    # A broker that is back gets its partitions back, or one would end up leading them all.
    "leader.imbalance.check.interval.seconds": 120,
}
_BATCH_S = 0.2
_ROUNDS_PER_FAULT = 13  # of two batches on each worker, so that it is busy when the fault lands


class Group:
    """The workers of one guarantee."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        brokers: str,
        topic: str,
        guarantee: str,
        batch_size: int,
        processes: int,
    ) -> None:
        self.guarantee = guarantee
        self.kafka = KafkaSettings(
            brokers=brokers,
            input_topic=(topic,),
            output_topic=make_topic(brokers, "labels", 3),
            dlq_topic=make_topic(brokers, "dlq"),
            group=unique(guarantee),
        )
        self.routed = {name: make_topic(brokers, name, 2) for name in _ROUTES}
        self.least_in_flight = math.inf
        self._stack, self._processes = stack, processes
        self._flags = [
            *("--guarantee", guarantee, "--max-batch-size", batch_size),
            *("--max-batch-tokens", 64 * batch_size),
            *("--max-in-flight", 2 * batch_size),
            *("-X", f"session.timeout.ms={_SESSION_S * 1000}"),
            # Fewer and larger requests, since the brokers share their cores with the workers.
            *("--commit-interval-ms", 1000, "-X", "linger.ms=20", "-X", "fetch.wait.max.ms=500"),
            *(f"--route={label}={self.routed[n]}" for n in _ROUTES for label in _ROUTES[n]),
        ]
        self.workers = [self._start(number) for number in range(_WORKERS)]

    def replace(self, number: int) -> live.WorkerProcess:
        """Start another in its place, and return the old one."""
        old, self.workers[number] = self.workers[number], self._start(number)
        return old

    def lag(self) -> float:
        try:
            return group_lag(self.kafka.brokers, self.kafka.group, self.kafka.input_topic[0])
        except KafkaException:
            return math.inf  # a leader is moving

    def _start(self, number: int) -> live.WorkerProcess:
        options = {"module": "tests.support.fake_model", "env": {"FAKE_BATCH_S": str(_BATCH_S)}}
        flags = [*self._flags, "--processes", 1 if number else self._processes]
        return self._stack.enter_context(live.WorkerProcess(self.kafka, *flags, **options))


class Chaos:
    def __init__(
        self,
        stack: contextlib.ExitStack,
        cluster: LocalCluster,
        tickets: int,
        faults: int,
        guarantees: Sequence[str] = GUARANTEES,
        seed: int = 0,
        processes: int = 2,
    ) -> None:
        self._cluster, self._tickets = cluster, tickets
        self._rng = random.Random(seed)
        kinds = [f for f in FAULTS if "transaction" not in f or "exactly-once" in guarantees]
        kinds += _WORKER_FAULTS * 2  # they cost little, and can land while a broker starts
        self._plan = [kinds[number % len(kinds)] for number in range(faults)]
        self._rng.shuffle(self._plan)
        self._admin = AdminClient({"bootstrap.servers": cluster.bootstrap, "log_level": 0})
        self._topic = make_topic(cluster.bootstrap, "tickets", _PARTITIONS)
        self._traffic = Traffic(cluster.bootstrap, self._topic, _PARTITIONS, seed)
        size = min(128, max(8, tickets // faults // (2 * _WORKERS * _ROUNDS_PER_FAULT)))
        self._groups = [
            Group(stack, cluster.bootstrap, self._topic, g, size, processes) for g in guarantees
        ]
        self._victim = 0  # its place in each group
        self._started_s = time.monotonic()

    def run(self) -> dict[str, Any]:
        for number, fault in enumerate(self._plan):
            # Not the last one, whose replacement may still be starting.
            self._victim = (self._victim + self._rng.randrange(1, _WORKERS)) % _WORKERS
            if fault == "kill_child":
                self._victim = 0
            if fault in (*_BROKER_FAULTS, "add_partition"):
                self._await_replicas()
            self._wait_until(lambda: all(v.metric("assigned_partitions") for v in self._victims()))
            # Most of a fault's share of the records comes before it, and the rest during it.
            self._send_up_to((number + 0.7) / len(self._plan))
            self._await_work()
            getattr(self, f"_{fault}")()
            self._send_up_to((number + 1) / len(self._plan))
            self._report(f"fault {number + 1} of {len(self._plan)}: {fault}")
        self._await_replicas()
        self._await_no_lag()
        self._wait_until(lambda: all(w.metric("assigned_partitions") for w in self._workers()))
        for worker in self._workers():
            worker.popen.terminate()
        for worker in self._workers():
            if worker.popen.wait(live.TIMEOUT_S):
                raise RuntimeError(f"A worker did not stop cleanly:\n{worker.log()[-4000:]}")
        return {
            "brokers": len(self._cluster.brokers),
            "records": len(self._traffic.sent),
            "faults": dict(Counter(self._plan)),
            "ids_in_two_partitions": ids_in_two_partitions(self._traffic.sent),
            "guarantees": {group.guarantee: self._audit(group) for group in self._groups},
        }

    def _kill_worker(self) -> None:
        for victim in self._victims():
            victim.popen.kill()
        for group in self._groups:
            group.replace(self._victim)

    def _kill_child(self) -> None:
        for parent in self._victims():
            os.kill(self._rng.choice(parent.children()), signal.SIGKILL)

    def _freeze_worker(self) -> None:
        with contextlib.ExitStack() as frozen:
            for victim in self._victims():
                os.killpg(victim.popen.pid, signal.SIGSTOP)  # its own group, with any children
                frozen.callback(os.killpg, victim.popen.pid, signal.SIGCONT)
            time.sleep(_SESSION_S + 2)

    def _replace_worker(self) -> None:
        for group in self._groups:
            group.replace(self._victim).popen.terminate()

    def _kill_leader(self) -> None:
        self._crash(self._leader_of(self._topic))

    def _kill_group_coordinator(self) -> None:
        # This topic and the next have one partition here, so their leader coordinates everyone.
        self._crash(self._leader_of("__consumer_offsets"))

    def _kill_transaction_coordinator(self) -> None:
        self._crash(self._leader_of("__transaction_state"))

    def _restart_broker(self) -> None:
        broker = self._leader_of(self._rng.choice(self._groups).kafka.output_topic)
        broker.stop()
        broker.launch()

    def _add_partition(self) -> None:
        wanted = NewPartitions(self._topic, self._traffic.partitions + 1)
        self._admin.create_partitions([wanted])[self._topic].result()
        self._wait_until(self._traffic.use_added_partition)

    def _idle(self) -> None:
        self._await_no_lag()
        time.sleep(_ID_EXPIRY_S + 2)

    def _crash(self, broker: LocalBroker) -> None:
        """It cannot rejoin until its old session has ended, and by then others lead for it."""
        broker.kill()
        broker.launch()

    def _leader_of(self, topic: str) -> LocalBroker:
        leaders = [partition.leader for partition in self._partitions()[topic]]
        return self._cluster.brokers[self._rng.choice(leaders)]

    def _partitions(self) -> dict[str, list[PartitionMetadata]]:
        topics = self._admin.list_topics(timeout=live.TIMEOUT_S).topics
        return {name: list(topic.partitions.values()) for name, topic in topics.items()}

    def _workers(self) -> list[live.WorkerProcess]:
        return [worker for group in self._groups for worker in group.workers]

    def _victims(self) -> list[live.WorkerProcess]:
        return [group.workers[self._victim] for group in self._groups]

    def _send_up_to(self, share: float) -> None:
        self._traffic.send(round(self._tickets * share) - len(self._traffic.sent))

    def _await_replicas(self) -> None:
        """Until every partition has all of its copies in sync, so that a broker can be spared."""
        self._cluster.start()
        copies = min(3, len(self._cluster.brokers))
        self._wait_until(
            lambda: all(len(p.isrs) == copies for ps in self._partitions().values() for p in ps)
        )

    def _await_no_lag(self) -> None:
        self._traffic.flush()
        self._wait_until(lambda: not any(group.lag() for group in self._groups), pause_s=2)

    def _await_work(self) -> None:
        """Until each victim has labelled more, and all hold records. Sends more if one is dry."""
        victims, sent_s = self._victims(), time.monotonic()
        labelled = [victim.metric("labels_total") for victim in victims]

        def busy() -> bool:
            nonlocal sent_s
            moved = all(
                v.metric("labels_total") > n for v, n in zip(victims, labelled, strict=True)
            )
            held = [victim.metric("in_flight_records") for victim in victims]
            if not all(held) and time.monotonic() - sent_s > 5:
                self._traffic.send(self._tickets // len(self._plan) // 4 + 500)
                sent_s = time.monotonic()
            if not (moved and all(held)):
                return False
            for group, count in zip(self._groups, held, strict=True):
                group.least_in_flight = min(group.least_in_flight, count)
            return True

        self._wait_until(busy)

    def _wait_until(self, condition: Callable[[], bool], pause_s: float = 0.5) -> None:
        """Raises if a worker ends of its own accord, or the run stalls."""
        deadline = time.monotonic() + live.TIMEOUT_S
        while True:
            if ended := [worker for worker in self._workers() if worker.popen.poll() is not None]:
                raise RuntimeError(f"A worker ended by itself:\n{ended[0].log()[-4000:]}")
            if condition():
                return
            if time.monotonic() > deadline:
                logs = "\n".join(worker.log()[-2000:] for worker in self._workers())
                raise RuntimeError(f"The run stalled. The workers' logs end:\n{logs}")
            time.sleep(pause_s)

    def _audit(self, group: Group) -> dict[str, Any]:
        self._report(f"auditing {group.guarantee}")
        labels = committed_records(group.kafka.brokers, group.kafka.output_topic)
        letters = committed_records(group.kafka.brokers, group.kafka.dlq_topic)
        found = audit(self._traffic.sent, labels, letters)
        routes = {
            name: audit_route(
                self._traffic.sent, _ROUTES[name], committed_records(group.kafka.brokers, topic)
            )
            for name, topic in group.routed.items()
        }
        return {**found, "least_in_flight_at_a_fault": group.least_in_flight, "routes": routes}

    def _report(self, step: str) -> None:
        seconds, sent = time.monotonic() - self._started_s, len(self._traffic.sent)
        print(f"{seconds:6.0f} s {sent:9,} sent  {step}", file=sys.stderr, flush=True)


def new_cluster(size: int) -> LocalCluster:
    cluster = LocalCluster(size, properties=_BROKER_PROPERTIES)
    for broker in cluster.brokers.values():
        broker.own_session = True  # as each worker has
    return cluster


def violations(result: dict[str, Any]) -> list[str]:
    always = ("lost", "wrong", "sound_tickets_blamed")
    checked = {"at-least-once": always, "exactly-once": (*always, "repeated", "out_of_order")}
    return [
        f"{guarantee}, {topic}: {name}"
        for guarantee, results in result["guarantees"].items()
        for topic, found in {"results": results, **results["routes"]}.items()
        for name in checked[guarantee]
        if found.get(name)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guarantee", action="append", choices=GUARANTEES)
    parser.add_argument("--brokers", type=int, default=1, choices=[1, 3])
    parser.add_argument("--tickets", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=15)
    parser.add_argument("--processes", type=int, default=2, choices=range(2, 9), metavar="2..8")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.tickets, args.faults) < 1:
        parser.error("--tickets and --faults must be 1 or more")
    guarantees = sorted(set(args.guarantee or GUARANTEES))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # end the brokers and workers too
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(new_cluster(args.brokers))
        size = args.tickets, args.faults
        result = Chaos(stack, cluster, *size, guarantees, args.seed, args.processes).run()
    live.show(result)
    return int(bool(violations(result)))


if __name__ == "__main__":
    sys.exit(main())
