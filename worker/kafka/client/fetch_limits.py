"""Keeps what a consumer holds bounded in decompressed bytes."""

from confluent_kafka import Consumer, Message

from worker.kafka.client.cluster import Cluster

# librdkafka decompresses the whole of a fetch before any limit of its own applies, so only a
# fetch's size bounds that. zstd, the densest codec, packs 1 MiB of repetitive text with its batch's
# header into 140 bytes. So this much can become 700 MiB.
_FETCH_BYTES = 96 << 10
# Brokers are fetched from at the same time, and share it. Smaller shares would slow reading down.
_MAX_SHARES = 3
_READ_BYTES = 16 << 20
_MAX_STEP = 256


def fetch_properties(cluster: Cluster) -> dict[str, int]:
    """A broker sends one whole batch whatever this says, so no record is too large for it."""
    return {"fetch.max.bytes": _FETCH_BYTES // min(len(cluster.metadata.brokers), _MAX_SHARES)}


class BoundedReader:
    """`consume` takes only a count, so this goes in steps, sized by the records that came last."""

    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer
        self._step = 1

    def take(self, limit: int) -> list[Message]:
        """Up to `limit` of the messages that have been fetched. Never waits."""
        messages: list[Message] = []
        taken_bytes = 0
        while len(messages) < limit and taken_bytes < _READ_BYTES:
            wanted = min(self._step, limit - len(messages))
            step = self._consumer.consume(wanted, 0)
            messages += step
            if step:
                step_bytes = sum(map(len, step))
                taken_bytes += step_bytes
                fitting = 1 + _READ_BYTES * len(step) // (1 + step_bytes)
                self._step = min(fitting, 2 * self._step, _MAX_STEP)
            if len(step) < wanted:
                break
        return messages
