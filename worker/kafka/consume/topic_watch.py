"""The ends of a topic's partitions. They are asked for in passing, and never waited for."""

from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec

_TIMEOUT_S = 5


class TopicWatch:
    def __init__(self, admin: AdminClient, topic: str) -> None:
        # A consumer learns these only by fetching, which it does not while paused or backed up.
        self.end_offsets: dict[int, int] = {}
        self._admin = admin
        self._topic = topic
        self._ends: dict[TopicPartition, Future[Any]] = {}

    def refresh(self, partitions: Collection[int]) -> None:
        """Take the last answers if they have come, and ask again."""
        self._admin.poll(0)
        if all(answer.done() for answer in self._ends.values()):
            self.end_offsets = {
                place.partition: answer.result().offset
                for place, answer in self._ends.items()
                if not answer.exception()
            }
            wanted = {TopicPartition(self._topic, n): OffsetSpec.latest() for n in partitions}
            self._ends = (
                self._admin.list_offsets(wanted, request_timeout=_TIMEOUT_S) if wanted else {}
            )
