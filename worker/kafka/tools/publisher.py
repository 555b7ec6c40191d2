"""Publishing to one topic, for `send` and `demo`."""

import dataclasses
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from worker.config.settings import KafkaSettings, MessageSettings
from worker.core.records import Cleaning, Record
from worker.kafka.client.cluster import DEAD_LETTER_HEADROOM_BYTES, MAX_MESSAGE_BYTES, stopping
from worker.kafka.client.config import client_config
from worker.messages.decode import Decoder

_CHUNK_SIZE = 256
_DEFAULTS = {
    "delivery.timeout.ms": 60_000,
    "log_level": 3,  # its warnings are of retries, and a failure is reported as such
    "queue.buffering.max.kbytes": 64 << 10,
    # The broker refuses a whole batch that is over the topic's limit, valid records and all.
    "batch.size": 16 << 10,
}


class Publisher:
    """Publishes a file's records unchanged and in order, each under its ID as the key.

    Malformed ones go too. In a file with no IDs the key is the record's `fallback_id`, which the
    worker then takes as the ID.
    """

    def __init__(
        self, kafka: KafkaSettings, messages: MessageSettings, topic: str | None = None
    ) -> None:
        self.delivered = 0
        self.too_large: list[int] = []  # the lines that were not sent
        self._topic = topic or kafka.input_topic[0]
        self._max_value_bytes = messages.max_value_bytes
        self._failure: KafkaError | None = None
        self._decoder = Decoder(
            dataclasses.replace(messages, only=(), tombstones="pass"), Cleaning(html=False)
        )
        limit = min(messages.max_value_bytes + DEAD_LETTER_HEADROOM_BYTES, MAX_MESSAGE_BYTES)
        defaults = {**_DEFAULTS, "message.max.bytes": limit}
        defaults["queue.buffering.max.kbytes"] += limit >> 10
        self._stopping = partial(stopping, f"write to {self._topic}", "Check it and the brokers.")
        with self._stopping():
            self._producer = Producer(client_config("producer", kafka, defaults))
            # Otherwise the first record waits a second for the topic's leaders.
            self._producer.list_topics(self._topic, kafka.connect_timeout_s)

    def keyed(self, records: Iterable[Record]) -> Iterator[Record]:
        """With their keys, which are several times quicker to find in a chunk."""
        records = iter(records)
        while True:
            chunk: list[Record] = []
            try:
                chunk.extend(islice(records, _CHUNK_SIZE))
            finally:  # the records before a fault in the file are sent too
                yield from self._with_keys(chunk)
            if not chunk:
                return

    def publish(self, record: Record) -> None:
        """Queue one record. Waits while the queue is full. Raises StopError."""
        # The reader may have kept only the start of such a value.
        if record.value and len(record.value) > self._max_value_bytes:
            self.too_large.append(record.offset)
            return
        if record.key is None:
            self._with_keys([record])
        key, headers = record.key, record.headers or ()
        report = partial(self._report, record.offset)
        while True:
            try:
                self._producer.produce(
                    self._topic, record.value, key, headers=[*headers], on_delivery=report
                )
                break
            except BufferError:
                self._poll(0.05)
            except KafkaException as error:
                report(error.args[0])
                break
        self._poll(0)

    def flush(self) -> None:
        """Wait until the broker has answered for every record."""
        while self._producer.flush(0.2):  # in short waits, so that Ctrl-C is heard
            self._poll(0)
        self._poll(0)

    def _report(self, line: int, error: KafkaError | None, _: Message | None = None) -> None:
        if error is None:
            self.delivered += 1
        elif error.code() == KafkaError.MSG_SIZE_TOO_LARGE:
            self.too_large.append(line)
        else:
            self._failure = self._failure or error

    def _poll(self, timeout_s: float) -> None:
        with self._stopping():
            self._producer.poll(timeout_s)
            if self._failure:
                raise KafkaException(self._failure)

    def _with_keys(self, records: list[Record]) -> list[Record]:
        for record, content in self._decoder.each(r for r in records if r.key is None):
            if ticket_id := getattr(content, "id", None):
                record.key = ticket_id.encode()
        return records
