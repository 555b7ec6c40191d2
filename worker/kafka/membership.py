"""A consumer's rebalance callbacks: opening ledgers, and handing partitions over."""

import logging

from confluent_kafka import Consumer, KafkaException, TopicPartition

from worker.delivery.checkpoint import Checkpoint
from worker.delivery.ledger import Ledger
from worker.kafka import positions
from worker.kafka.committer import Committer
from worker.runtime.parts import Parts

_log = logging.getLogger(__name__)

# Handing over needs only acknowledgements and a commit: tickets not yet labelled are left to the
# next owner. So this is reached only when Kafka is in trouble.
_HANDOVER_TIMEOUT_S = 10
_HANDOVER_WHILE_STOPPING_S = 3


class Membership:
    def __init__(self, topic: str, parts: Parts, committer: Committer) -> None:
        self.ledgers: dict[int, Ledger] = {}
        self.just_assigned: set[int] = set()
        self.left = False  # the last commit is over, so later callbacks have nothing to do
        self._topic = topic
        self._parts = parts
        self._committer = committer

    def on_assign(self, consumer: Consumer, places: list[TopicPartition]) -> None:
        numbers = [place.partition for place in places]
        ledgers = self._open(consumer, numbers) if numbers and not self.left else []
        for ledger in ledgers:
            self._adopt(ledger)
            self.just_assigned.add(ledger.partition)
        if ledgers:
            places = [TopicPartition(self._topic, a.partition, a.next_offset) for a in ledgers]
            self._record("assigned", ledgers)
        consumer.incremental_assign(places)

    def on_revoke(self, _: Consumer, places: list[TopicPartition]) -> None:
        if ledgers := self._give_up(places):
            wait_s = _HANDOVER_WHILE_STOPPING_S if self._parts.stopping else _HANDOVER_TIMEOUT_S
            try:
                if not self._committer.settle_revoked(self._topic, ledgers, wait_s):
                    _log.warning("The last commit before a revoke failed; the next owner redoes it")
            finally:
                self._close("revoked", ledgers)

    def on_lost(self, _: Consumer, places: list[TopicPartition]) -> None:
        """Another worker may own them already, so nothing more is sent or committed."""
        if ledgers := self._give_up(places):
            self._close("lost", ledgers)

    def restart(self, ledger: Ledger, offset: int) -> Ledger:
        """The topic was made again or its log cut, so the offsets now mean other records."""
        self._parts.coordinator.give_up([ledger])
        self._parts.books.close([ledger])
        return self._adopt(Ledger(self._topic, ledger.partition, Checkpoint(offset), stored=False))

    def _adopt(self, ledger: Ledger) -> Ledger:
        self.ledgers[ledger.partition] = ledger
        self._parts.books.ledgers[self._topic, ledger.partition] = ledger
        return ledger

    def _open(self, consumer: Consumer, numbers: list[int]) -> list[Ledger]:
        start_from = self._parts.settings.run.start_from
        while not self._parts.stopping:
            try:
                stored = positions.committed(consumer, self._topic, numbers)
                new = [number for number in numbers if number not in stored]
                starts = positions.offsets_at(consumer, self._topic, new, start_from)
            except KafkaException as failure:
                self._committer.on_client_error(failure.args[0])
                self._parts.health.beat()
                self._committer.tick()
                self._parts.mailbox.handle(0.05)
                continue
            checkpoints = stored | {number: Checkpoint(offset) for number, offset in starts.items()}
            return [Ledger(self._topic, n, checkpoints[n], stored=n in stored) for n in numbers]
        return []

    def _give_up(self, places: list[TopicPartition]) -> list[Ledger]:
        if self.left:
            return []
        ledgers = [self.ledgers.pop(p.partition) for p in places if p.partition in self.ledgers]
        self._parts.coordinator.give_up(ledgers, self._parts.health.maybe_hanging())
        return ledgers

    def _close(self, kind: str, ledgers: list[Ledger]) -> None:
        self._parts.books.close(ledgers)
        for ledger in ledgers:
            self._parts.metrics.lag.remove(self._topic, str(ledger.partition))
        self._record(kind, ledgers)

    def _record(self, kind: str, ledgers: list[Ledger]) -> None:
        self._parts.metrics.rebalances.labels(kind).inc()
        _log.log(
            logging.WARNING if kind == "lost" else logging.INFO,
            f"Partitions {kind}",
            extra={"topic": self._topic, "partitions": [a.partition for a in ledgers]},
        )
