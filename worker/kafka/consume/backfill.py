"""--until: the end of each partition, and whether the group has got there."""

import math
import time

from confluent_kafka import Consumer, KafkaException

from worker.kafka.client import positions

_ASK_EVERY_S = 0.5


class Backfill:
    def __init__(self, topic: str, partitions: list[int], until: str | int) -> None:
        self._topic = topic
        self._partitions = partitions
        self._until = until
        self._ends: dict[int, int] | None = None
        self._ask_at_s = 0.0
        self._finished = False

    def may_read(self, consumer: Consumer) -> bool:
        """Fixes the ends, as soon as their time has come and the broker answers."""
        in_future = isinstance(self._until, int) and self._until > time.time() * 1000
        if self._ends is None and not in_future:
            try:
                self._ends = positions.offsets_at(
                    consumer, self._topic, self._partitions, self._until
                )
            except KafkaException:
                return False
        return True

    def end_of(self, partition: int) -> float:
        return math.inf if self._ends is None else self._ends.get(partition, 0)

    def finished(self, consumer: Consumer) -> bool:
        """The whole group must be there: one that left early could strand another's partitions."""
        if self._ends is not None and not self._finished and time.monotonic() >= self._ask_at_s:
            self._ask_at_s = time.monotonic() + _ASK_EVERY_S
            try:
                reached = positions.committed(consumer, self._topic, self._partitions)
            except KafkaException:
                return False
            self._finished = all(
                number in reached and reached[number].offset >= end
                for number, end in self._ends.items()
            )
        return self._finished
