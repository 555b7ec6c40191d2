"""What a consumer cannot tell of its topic. It is asked for in passing, and never waited for."""

from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

from confluent_kafka import TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec

_TIMEOUT_S = 5


class TopicWatch:
    def __init__(self, admin: AdminClient, topic: str) -> None:
        # A topic that is deleted and made again gets a new ID, which librdkafka overlooks.
        self.topic_id: str | None = None
        # A consumer learns these only by fetching, which it does not while paused or backed up.
        self.end_offsets: dict[int, int] = {}
        self._admin = admin
        self._topic = topic
        self._description: Future[Any] | None = None
        self._ends: dict[TopicPartition, Future[Any]] = {}

    def refresh(self, partitions: Collection[int]) -> None:
        """Take the last answers if they have come, and ask again."""
        self._admin.poll(0)
        if self._description is None or self._description.done():
            if self._description and not self._description.exception():
                self.topic_id = str(self._description.result().topic_id)
            topics = TopicCollection([self._topic])
            asked = self._admin.describe_topics(topics, request_timeout=_TIMEOUT_S)
            self._description = asked[self._topic]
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
