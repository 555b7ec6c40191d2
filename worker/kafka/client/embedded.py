"""librdkafka's in-process cluster. It serves `demo` and `tune`, and proves no guarantee."""

import contextlib
from collections.abc import Iterable, Iterator

from confluent_kafka import Producer


@contextlib.contextmanager
def embedded_cluster(topics: Iterable[str]) -> Iterator[str]:
    """Yields its address. It keeps only the last 5 MiB of a partition, so pace what you send."""
    host = Producer({"test.mock.num.brokers": 1, "log_level": 3})
    for topic in topics:
        host.list_topics(topic, 10)  # asking for a topic creates it
    (broker,) = host.list_topics(timeout=10).brokers.values()
    try:
        yield f"{broker.host}:{broker.port}"
    finally:
        host.close()
