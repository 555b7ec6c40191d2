from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import Producer

from ops.broker.broker import LocalBroker
from tests.support.kafka import produce, read_topic, unique
from worker.config.settings import KafkaSettings
from worker.errors import StopError
from worker.kafka.client.cluster import Cluster


def fresh(brokers, **settings):
    return KafkaSettings(brokers=brokers, output_topic=unique(), dlq_topic=unique(), **settings)


def test_an_unreachable_broker_says_what_to_check():
    nobody = LocalBroker().bootstrap  # a free port: it is never started
    with pytest.raises(StopError, match=r"Cannot reach Kafka .*refused.*--brokers"):
        Cluster(fresh(nobody, connect_timeout_s=0.5)).connect()


def test_all_missing_topics_are_named(brokers):
    names = [unique(), unique()]
    with pytest.raises(StopError, match=f"{names[0]}, {names[1]}.*--create-topics"):
        Cluster(fresh(brokers)).require_topics(names)


def test_racing_replicas_all_get_topics_that_fit_the_largest_ticket(brokers):
    kafka, tickets, limit = fresh(brokers, topic_partitions=2), unique(), 2 << 20
    clusters = [Cluster(kafka) for _ in range(4)]

    def create(cluster):
        cluster.create_topics([tickets], limit)
        return [cluster.partitions(name) for name in (tickets, kafka.output_topic, kafka.dlq_topic)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(create, clusters)) == [[[0, 1]] * 3] * 4
    produce(brokers, tickets, [(b"k" * 256, b"x" * limit)])
    assert len(read_topic(brokers, tickets)) == 1
    assert clusters[0].max_message_bytes(kafka.dlq_topic) > clusters[0].max_message_bytes(tickets)


def test_more_copies_than_brokers_is_explained(brokers):
    with pytest.raises(StopError, match=r"(?i)cannot create the topic.*replication factor"):
        Cluster(fresh(brokers, topic_replication=999)).create_topics([], 1)


def test_the_embedded_cluster_has_partitions_and_no_size_limit():
    host = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (broker,) = host.list_topics("tickets", 10).brokers.values()
    cluster = Cluster(fresh(f"{broker.host}:{broker.port}"))
    assert cluster.partitions("tickets") == [0, 1, 2, 3]
    assert cluster.max_message_bytes("tickets") is None
