"""Brokers and topics that go away."""

import contextlib
import dataclasses
import signal
import threading
import time

import pytest
from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions

from ops.broker.broker import free_port
from tests.support.fake_model import FakeModel
from tests.support.kafka import local_broker, make_topic, read_topic, recreate_topic
from tests.support.rig import GUARANTEES, get, ticket, tickets, wait_until
from worker.errors import StopError
from worker.kafka.client.cluster import Cluster
from worker.kafka.client.positions import TopicWatch
from worker.kafka.tools import reader


@pytest.fixture(scope="module")
def broker():
    with local_broker() as broker:
        yield broker


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_workers_wait_out_a_broker_that_is_away(broker, make_rig, fault):
    """Both guarantees share one outage, which outlasts the transaction timeout."""
    records, runs = tickets(3000), {}
    for guarantee in GUARANTEES:
        rig, model = make_rig(broker.bootstrap, 2), FakeModel(seconds_per_batch=0.2)
        rig.send(records)
        brief = ["transaction.timeout.ms=2000"] * (guarantee == "exactly-once")
        runs[guarantee] = rig, model, rig.start(model, guarantee=guarantee, kafka_property=brief)
    for _, _, worker in runs.values():
        worker.wait_for("labels_total")
    getattr(broker, fault)()
    try:
        for _, model, worker in runs.values():
            model.seconds_per_batch = 0
            worker.wait_for("oldest_unfinished_seconds", 4)
            assert worker.worker.health.problem() is None
    finally:
        broker.thaw()
        broker.start()
    for guarantee, (rig, _, worker) in runs.items():
        worker.wait_for("labels_total", len(records) // 2)
        wait_until(lambda rig=rig: rig.lag() == 0)
        worker.stop()
        assert len(rig.label_counts()) == len(records)
        if guarantee == "exactly-once":
            rig.assert_labelled_once(records)


def test_sigterm_while_the_broker_is_away_fails_the_last_commit_and_loses_nothing(broker, make_rig):
    records, runs = tickets(1000), {}
    for guarantee in GUARANTEES:
        rig = make_rig(broker.bootstrap)
        rig.send(records)
        brief = ["heartbeat.interval.ms=200", "session.timeout.ms=4000"]
        settings = {"guarantee": guarantee, "kafka_property": brief, "drain_timeout_s": 2}
        runs[guarantee] = rig, rig.spawn(env={"FAKE_BATCH_S": "0.3"}, **settings)
    for rig, _ in runs.values():
        wait_until(rig.labels)
    broker.freeze()
    try:
        for _, process in runs.values():
            process.send_signal(signal.SIGTERM)
        for _, process in runs.values():
            assert process.wait(30) == 1
            assert "last commit" in process.log() or "Out of time" in process.log()
    finally:
        broker.thaw()
    for guarantee, (rig, _) in runs.items():
        rig.drain(guarantee=guarantee)
        rig.wait_out_transactions()
        assert len(rig.label_counts()) == len(records)
    runs["exactly-once"][0].assert_labelled_once(records)


@pytest.mark.parametrize("guarantee", GUARANTEES)
def test_an_output_topic_that_is_deleted_stops_the_worker(rig, guarantee):
    brief = ["topic.metadata.propagation.max.ms=500"]
    brief += ["transaction.timeout.ms=2000"] * (guarantee == "exactly-once")
    worker = rig.start(guarantee=guarantee, kafka_property=brief)
    rig.send([ticket(0)])
    wait_until(lambda: rig.lag() == 0)
    admin = AdminClient({"bootstrap.servers": rig.brokers})
    admin.delete_topics([rig.kafka.output_topic])[rig.kafka.output_topic].result(60)
    wait_until(lambda: rig.kafka.output_topic not in admin.list_topics(timeout=60).topics)
    rig.send([ticket(1)])
    assert rig.kafka.output_topic in str(worker.ended())
    assert rig.lag() == 1


@pytest.mark.parametrize("guarantee", GUARANTEES)
def test_a_label_that_its_topic_refuses_is_not_committed(rig, guarantee):
    tiny = make_topic(rig.brokers, config={"max.message.bytes": 100})
    rig.kafka = dataclasses.replace(rig.kafka, output_topic=tiny)
    rig.send([ticket(0)])
    assert "max.message.bytes" in str(rig.start(guarantee=guarantee).ended())
    assert rig.lag() == 1


def test_an_input_topic_that_is_made_again_is_read_from_its_start(rig):
    rig.send(tickets(20))
    process = rig.spawn(http_port=(port := free_port()))
    wait_until(lambda: "ticket_worker_lag_records{" in get(port, "/metrics")[1] and not rig.lag())
    process.send_signal(signal.SIGSTOP)  # so that it never sees the log shorter than its offset
    recreate_topic(rig.brokers, rig.topic, 1)
    rig.send(tickets(50, start=20))
    process.send_signal(signal.SIGCONT)
    wait_until(lambda: len(rig.label_counts()) == 70)


def test_a_topic_made_again_after_its_leader_changed_is_read(broker, make_rig):
    """The new topic's leader epoch is lower than the one that a consumer remembers."""
    rigs = {guarantee: make_rig(broker.bootstrap) for guarantee in GUARANTEES}
    broker.restart()
    for (guarantee, rig), protocol in zip(rigs.items(), ("consumer", "classic"), strict=True):
        rig.send(tickets(5))
        rig.start(guarantee=guarantee, kafka_property=[f"group.protocol={protocol}"])
    for rig in rigs.values():
        wait_until(lambda rig=rig: rig.lag() == 0)
        assert read_topic(rig.brokers, rig.topic)[0].leader_epoch() > 0
        recreate_topic(rig.brokers, rig.topic, 1)
        rig.send(tickets(20, start=5))
    for rig in rigs.values():
        wait_until(lambda rig=rig: rig.lag() == 0)
        rig.assert_labelled_once(tickets(25))


def test_a_damaged_batch_is_not_labelled_or_passed_over(broker, make_rig):
    """The damage leaves valid JSON, so only the checksum shows it."""
    rig = make_rig(broker.bootstrap)
    for number, text in enumerate(["first", "pay 100 dollars", "last"]):
        rig.send([ticket(number, text)])
    [segment] = broker._folder.glob(f"**/{rig.topic}-0/*.log")
    with segment.open("r+b") as file:
        file.seek(file.read().index(b"100 dollars"))
        file.write(b"9")
    assert f"Cannot read {rig.topic}:0 at offset 1" in str(rig.start().ended())
    assert "1" not in rig.label_counts()
    assert rig.lag() >= 2
    with pytest.raises(StopError, match="CRC"):
        list(reader.read_topic(Cluster(rig.kafka), rig.topic))


def test_an_offset_past_the_end_of_the_log_starts_over(rig, caplog):
    rig.send(tickets(3))
    config = {"bootstrap.servers": rig.brokers, "group.id": rig.kafka.group}
    with contextlib.closing(Consumer(config)) as consumer:
        consumer.commit(offsets=[TopicPartition(rig.topic, 0, 500)], asynchronous=False)
    rig.start().wait_for("labels_total", 3)
    wait_until(lambda: rig.commit_point().offset == 3)
    assert "went back" in caplog.text


@pytest.mark.parametrize("fault", ["hangs", "overdue", "cannot abort", "unheard"])
def test_a_transaction_that_goes_wrong_is_written_again_once(rig, monkeypatch, fault):
    released, struck = threading.Event(), []

    class Unlucky(Producer):
        results = 0

        def produce(self, *args, **kwargs):
            self.results += 1
            super().produce(*args, **kwargs)

        def send_offsets_to_transaction(self, *args):
            if self.results and not struck and fault != "unheard":
                struck.append(self.flush(60))
                if fault == "cannot abort":
                    raise KafkaException(KafkaError(KafkaError._TRANSPORT, txn_requires_abort=True))
                released.wait(None if fault == "hangs" else 4)
            super().send_offsets_to_transaction(*args)

        def commit_transaction(self, timeout):
            super().commit_transaction(timeout)
            if self.results and not struck:  # it went through, and the answer is lost
                struck.append(True)
                raise KafkaException(KafkaError(KafkaError._FATAL, fatal=True))

        def abort_transaction(self, timeout):
            if fault == "cannot abort":  # as a restarted broker answers
                raise KafkaException(KafkaError(KafkaError.INVALID_TXN_STATE, fatal=True))
            super().abort_transaction(timeout)

    monkeypatch.setattr("worker.kafka.commit.exactly_once.Producer", Unlucky)
    if fault == "hangs":
        monkeypatch.setattr("worker.threads.GRACE_S", 0.5)
    rig.send(tickets(600))
    brief = ["transaction.timeout.ms=2000"] * (fault == "overdue")
    worker = rig.drain(guarantee="exactly-once", kafka_property=brief)
    released.set()
    assert worker.total("commits_total", outcome="refused") >= 1
    rig.assert_labelled_once(tickets(600))


def transaction_with_offset(rig, partition, offset):
    producer = Producer({"bootstrap.servers": rig.brokers, "transactional.id": rig.kafka.group})
    producer.init_transactions(60)
    producer.begin_transaction()
    with contextlib.closing(Consumer({"group.id": rig.kafka.group, "log_level": 0})) as outsider:
        offsets = [TopicPartition(rig.topic, partition, offset)]
        producer.send_offsets_to_transaction(offsets, outsider.consumer_group_metadata(), 60)
    return producer


def test_an_offset_that_a_transaction_holds_keeps_only_its_partition_waiting(brokers, make_rig):
    rig = make_rig(brokers, partitions=2)
    rig.send([{"value": ticket(f"{p}-{n}")[1], "partition": p} for p in (0, 1) for n in range(3)])
    producer = transaction_with_offset(rig, 0, 2)
    worker = rig.start()
    worker.wait_for("labels_total", 3)
    assert sorted(rig.label_counts()) == ["1-0", "1-1", "1-2"]
    producer.commit_transaction(60)
    wait_until(lambda: rig.lag() == 0)
    assert sorted(rig.label_counts()) == ["0-2", "1-0", "1-1", "1-2"]


@pytest.mark.parametrize(
    ("guarantee", "stall_s"), [("at-least-once", 0), ("exactly-once", 0), ("exactly-once", 2.3)]
)
def test_a_partition_whose_offset_comes_late_is_read_whole(rig, monkeypatch, guarantee, stall_s):
    """Its start is learned while the idle partition's fetch holds up the broker's other answers."""

    class Stalling(Consumer):
        def incremental_assign(self, places):
            super().incremental_assign(places)
            time.sleep(stall_s)  # the long one lets a fetch be answered

    monkeypatch.setattr("worker.kafka.consumer.Consumer", Stalling)
    records, backlog_is_in, starts = tickets(6000), threading.Event(), TopicWatch.starts
    failures = [KafkaException(KafkaError(KafkaError._TIMED_OUT))]

    def times_out_once(watch, consumer, numbers, *rest):
        if 1 in numbers and failures and backlog_is_in.wait(60):
            raise failures.pop()
        return starts(watch, consumer, numbers, *rest)

    monkeypatch.setattr(TopicWatch, "starts", times_out_once)
    properties = ["fetch.wait.max.ms=2000", "topic.metadata.refresh.interval.ms=300"]
    worker = rig.start(guarantee=guarantee, kafka_property=properties)
    worker.wait_for("assigned_partitions")
    admin = AdminClient({"bootstrap.servers": rig.brokers})
    admin.create_partitions([NewPartitions(rig.topic, 2)])[rig.topic].result(60)
    wait_until(lambda: len(admin.list_topics(rig.topic, 60).topics[rig.topic].partitions) == 2)
    rig.send([{"key": key, "value": value, "partition": 1} for key, value in records])
    transaction_with_offset(rig, 1, 100).commit_transaction(60)
    # Offset 0 is gone, so a fetch from there would start the partition again.
    for deleted in admin.delete_records([TopicPartition(rig.topic, 1, 50)]).values():
        deleted.result(60)
    backlog_is_in.set()
    wait_until(lambda: rig.lag() == 0)
    assert not failures
    assert len(rig.output()) == len(records) - 100
    rig.assert_labelled_once(records[100:])
