"""Real Apache Kafka for tests: the fixtures `brokers` and `own_broker`, and topic helpers."""

import contextlib
import os
import time
import uuid
from functools import partial

import pytest
from confluent_kafka import (
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from ops.broker.broker import PROPERTIES, VERSION, BrokerUnavailableError, LocalBroker, free_port
from worker.config.settings import KafkaSettings

TIMEOUT_S = 60


@pytest.fixture(scope="session")
def brokers():
    """The bootstrap address of a broker that all tests share. Use unique names on it."""
    if given := os.environ.get("KAFKA_BOOTSTRAP_SERVERS"):
        yield given
    elif _docker_runs():
        with _container() as bootstrap:
            yield bootstrap
    else:
        with local_broker() as broker:
            yield broker.bootstrap


@pytest.fixture
def own_broker():
    """A started LocalBroker that the test may stop, kill, freeze and restart."""
    with local_broker() as broker:
        yield broker


def pytest_collection_modifyitems(items):
    for item in items:
        if {"brokers", "own_broker"} & set(getattr(item, "fixturenames", ())):
            item.add_marker("kafka")


def local_broker(**options):
    return started(LocalBroker(**options))


@contextlib.contextmanager
def started(broker_or_cluster):
    with contextlib.ExitStack() as stack:
        try:
            broker = stack.enter_context(broker_or_cluster)
        except BrokerUnavailableError as error:
            give_up = pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip
            give_up(f"needs a real Kafka broker: {error}")
        yield broker


def unique(prefix="test"):
    return f"{prefix}-{uuid.uuid4().hex[:10]}"


def make_topic(brokers, prefix="test", partitions=1, config=None):
    """Create a topic with a unique name, and return the name once it takes records."""
    return _create_topic(brokers, unique(prefix), partitions, config)


def recreate_topic(brokers, name, partitions):
    admin = AdminClient({"bootstrap.servers": brokers})
    admin.delete_topics([name])[name].result(TIMEOUT_S)
    deadline = time.monotonic() + TIMEOUT_S
    while name in admin.list_topics(timeout=TIMEOUT_S).topics:
        assert time.monotonic() < deadline, f"{name} never went"
        time.sleep(0.02)
    _create_topic(brokers, name, partitions)


def _create_topic(brokers, name, partitions, config=None):
    admin = AdminClient({"bootstrap.servers": brokers, "allow.auto.create.topics": False})
    config = {key: str(value) for key, value in (config or {}).items()}
    admin.create_topics([NewTopic(name, partitions, config=config)])[name].result(TIMEOUT_S)
    deadline = time.monotonic() + TIMEOUT_S
    while admin.list_topics(name, TIMEOUT_S).topics[name].error:
        assert time.monotonic() < deadline, f"{name} never appeared"
        time.sleep(0.02)
    return name


def make_topics(brokers, partitions=1, **settings):
    """KafkaSettings with a new group and new input, output and dead-letter topics."""
    return KafkaSettings(
        brokers=brokers,
        input_topic=(make_topic(brokers, "tickets", partitions, {"max.message.bytes": 4 << 20}),),
        output_topic=make_topic(brokers, "labels", partitions),
        dlq_topic=make_topic(brokers, "dlq", 1, {"max.message.bytes": 5 << 20}),
        group=unique("group"),
        **settings,
    )


def produce(brokers, topic, records, properties={}):  # noqa: B006
    """Each record is a value, a (key, value) pair, or a dict of arguments for `produce`."""
    failures = []
    producer = Producer(
        {
            "bootstrap.servers": brokers,
            "enable.idempotence": True,
            "partitioner": "murmur2_random",
            "message.max.bytes": 64 << 20,
            "queue.buffering.max.messages": 0,
            "on_delivery": lambda error, _: error and failures.append(error),
            **properties,
        }
    )
    producer.list_topics(topic, TIMEOUT_S)  # else the first record waits a second for metadata
    for record in records:
        if isinstance(record, tuple):
            record = {"key": record[0], "value": record[1]}
        producer.produce(topic, **(record if isinstance(record, dict) else {"value": record}))
    assert producer.flush(TIMEOUT_S) == 0
    assert not failures, failures[0]


def read_topic(brokers, topic):
    """Every committed record (a confluent_kafka.Message), in order within each partition."""
    with _consumer(brokers, unique("reader")) as consumer:
        unread = set(consumer.list_topics(topic, TIMEOUT_S).topics[topic].partitions)
        assert unread, f"there is no topic {topic}"
        consumer.assign([TopicPartition(topic, partition, -2) for partition in unread])
        records, deadline = [], time.monotonic() + TIMEOUT_S
        while unread:
            assert time.monotonic() < deadline, f"{topic} was not read to its end"
            for record in consumer.consume(1000, 0.02):
                if not record.error():
                    records.append(record)
                elif record.error().code() == KafkaError._PARTITION_EOF:
                    unread.discard(record.partition())
                else:
                    raise KafkaException(record.error())
        return records


def has_open_transaction(brokers, topic):
    admin = AdminClient({"bootstrap.servers": brokers})
    numbers = admin.list_topics(topic, TIMEOUT_S).topics[topic].partitions
    asked = {TopicPartition(topic, number): OffsetSpec.latest() for number in numbers}

    def ends(level):
        answers = admin.list_offsets(asked, isolation_level=level)
        return {place.partition: end.result(TIMEOUT_S).offset for place, end in answers.items()}

    return ends(IsolationLevel.READ_COMMITTED) != ends(IsolationLevel.READ_UNCOMMITTED)


def group_lag(brokers, group, topic):
    """Offsets between the group's commits and the topic's end."""
    with _consumer(brokers, group) as consumer:
        numbers = consumer.list_topics(topic, TIMEOUT_S).topics[topic].partitions
        lag = 0
        places = [TopicPartition(topic, n) for n in numbers]
        for place in ask_until_ready(lambda: consumer.committed(places, TIMEOUT_S)):
            first, end = ask_until_ready(partial(consumer.get_watermark_offsets, place, TIMEOUT_S))
            lag += end - max(first, place.offset)
        return lag


def ask_until_ready(request):
    """A broker that has just started or thawed answers before it knows its role."""
    loading = (
        KafkaError.NOT_COORDINATOR,
        KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
        KafkaError.NOT_LEADER_FOR_PARTITION,
    )
    deadline = time.monotonic() + TIMEOUT_S
    while True:
        try:
            return request()
        except KafkaException as failure:
            if failure.args[0].code() not in loading or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _consumer(brokers, group):
    config = {
        "bootstrap.servers": brokers,
        "group.id": group,
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "isolation.level": "read_committed",
        "fetch.wait.max.ms": 10,
    }
    return contextlib.closing(Consumer(config))


def _docker_runs():
    import docker

    try:
        with contextlib.closing(docker.from_env(timeout=5)) as client:
            return client.ping()
    except (docker.errors.DockerException, OSError):
        return False


@contextlib.contextmanager
def _container():
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import LogMessageWaitStrategy

    # The broker must know its outside port before it starts.
    port = free_port()
    properties = PROPERTIES | {
        "listeners": "OUTSIDE://:9092,INSIDE://localhost:9094,CONTROLLER://localhost:9093",
        "advertised.listeners": f"OUTSIDE://127.0.0.1:{port},INSIDE://localhost:9094",
        "listener.security.protocol.map": "OUTSIDE:PLAINTEXT,INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT",
        "inter.broker.listener.name": "INSIDE",
        "controller.quorum.voters": "1@localhost:9093",
    }
    container = DockerContainer(f"apache/kafka:{VERSION}")
    # with_bind_ports takes no address, and would open this broker, which has no sign-in, to all.
    container.ports["9092/tcp"] = ("127.0.0.1", port)
    for name, value in properties.items():
        container.with_env("KAFKA_" + name.upper().replace(".", "_"), str(value))
    with container.waiting_for(LogMessageWaitStrategy("Kafka Server started")):
        yield f"127.0.0.1:{port}"
