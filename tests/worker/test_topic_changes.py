"""An input topic that grows, or is deleted and made again."""

import contextlib

import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions

from tests.support.kafka import recreate_topic
from tests.support.rig import ticket, wait_until
from worker.core.ledger import CommitPoint, Origin

PROTOCOLS = ["classic", "consumer"]


def send(rig, name, partitions, count=10):
    """Returns the IDs."""
    places = {f"{name}-{p}-{n}": p for p in partitions for n in range(count)}
    rig.send([{"value": ticket(key)[1], "partition": p} for key, p in places.items()])
    return list(places)


def assert_once_each(rig, ids):
    rig.assert_labelled_once([(key, None) for key in ids])


def grow(rig, count):
    admin = AdminClient({"bootstrap.servers": rig.brokers})
    admin.create_partitions([NewPartitions(rig.topic, count)])[rig.topic].result(60)
    wait_until(lambda: len(admin.list_topics(rig.topic, 60).topics[rig.topic].partitions) == count)


def commit(rig, partition, offset, metadata):
    config = {"bootstrap.servers": rig.brokers, "group.id": rig.kafka.group}
    with contextlib.closing(Consumer(config)) as consumer:
        place = TopicPartition(rig.topic, partition, offset, metadata)
        consumer.commit(offsets=[place], asynchronous=False)


def test_a_partition_added_under_a_worker_is_read_from_its_start(brokers, make_rig):
    rigs = {protocol: make_rig(brokers) for protocol in PROTOCOLS}
    for protocol, rig in rigs.items():
        send(rig, "before", [0])
        rig.start(start_from="latest", kafka_property=[f"group.protocol={protocol}"])
    for rig in rigs.values():
        wait_until(rig.commit_point)
        grow(rig, 3)
        ids = send(rig, "after", [0, 1, 2])
    for rig in rigs.values():
        wait_until(lambda rig=rig: len(rig.labels()) >= len(ids), 30)
        assert_once_each(rig, ids)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_partition_added_while_no_worker_ran_is_read_from_its_start(rig, protocol):
    settings = {"start_from": "latest", "kafka_property": [f"group.protocol={protocol}"]}
    send(rig, "before", [0])
    rig.drain(**settings)
    grow(rig, 2)
    ids = send(rig, "after", [0, 1])
    rig.drain(**settings)
    assert_once_each(rig, ids)


@pytest.mark.parametrize(
    ("metadata", "new"),
    [
        ('{"ticket_worker":1,"at":10}', [2]),  # the first release did not count partitions
        ('{"ticket_worker":1,"at":10,"first_partitions":3}', []),  # their owners never committed
        ('{"ticket_worker":1,"at":10,"first_partitions":0}', [0, 2]),
    ],
)
def test_another_partitions_commit_tells_which_are_new(brokers, make_rig, metadata, new):
    rig = make_rig(brokers, partitions=3)
    ids = {number: send(rig, "ticket", [number]) for number in range(3)}
    commit(rig, 1, 10, metadata)
    rig.drain(start_from="latest")
    assert_once_each(rig, [key for number in new for key in ids[number]])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_topic_made_again_under_several_workers_is_labelled_once(brokers, make_rig, protocol):
    """Partition 0 comes back longer than the group's offset, 1 shorter, and 2 is new."""
    rig = make_rig(brokers, partitions=2)
    settings = {
        "guarantee": "exactly-once",
        "start_from": "latest",
        "kafka_property": [f"group.protocol={protocol}"],
    }
    stays, leaves = rig.start(**settings), rig.start(**settings)
    wait_until(lambda: all(worker.total("assigned_partitions") == 1 for worker in (stays, leaves)))
    wait_until(lambda: rig.commit_point(0) and rig.commit_point(1))
    ids = send(rig, "old", [0], 5) + send(rig, "old", [1], 200)
    wait_until(lambda: rig.lag() == 0)
    recreate_topic(rig.brokers, rig.topic, 3)
    ids += send(rig, "new", [0, 1, 2], 100)
    wait_until(lambda: len(rig.labels()) > 205)
    leaves.stop()
    rig.start(**settings)
    wait_until(lambda: rig.label_counts().keys() == set(ids) and rig.lag() == 0)
    stays.stop()
    assert_once_each(rig, ids)


def test_nothing_from_a_topic_made_again_is_committed_as_the_old_ones(rig, monkeypatch):
    """The consumer reads on in the new topic before the worker's next look at its ID."""
    monkeypatch.setattr("worker.kafka.consumer.WATCH_EVERY_S", 3600)
    worker = rig.start(guarantee="exactly-once")
    ids = send(rig, "old", [0], 5)
    wait_until(lambda: rig.lag() == 0)
    recreate_topic(rig.brokers, rig.topic, 1)
    ids += send(rig, "new", [0], 50)
    wait_until(lambda: rig.lag() == 0)
    worker.stop()
    assert_once_each(rig, ids)


def test_an_offset_from_a_deleted_topic_is_not_used_in_the_new_one(rig):
    """As a worker leaves it that commits just after the change, and dies."""
    ids = send(rig, "old", [0], 5)
    rig.drain()
    stale = rig.commit_point()
    recreate_topic(rig.brokers, rig.topic, 1)
    ids += send(rig, "new", [0], 20)
    commit(rig, 0, stale.offset, stale.metadata())
    rig.drain(guarantee="exactly-once", start_from="latest")
    assert_once_each(rig, ids)


def test_offsets_mirrored_from_another_cluster_still_hold(rig):
    ids = send(rig, "ticket", [0])
    commit(rig, 0, 4, CommitPoint(4, origin=Origin("other-cluster", "its-topic")).metadata())
    rig.drain()
    assert_once_each(rig, ids[4:])


def test_a_backfill_stops_when_its_topic_is_made_again(rig):
    send(rig, "old", [0], 100)
    worker = rig.start(until="end", max_rate=1)
    worker.wait_for("labels_total")
    recreate_topic(rig.brokers, rig.topic, 1)
    assert "deleted and made again" in str(worker.ended())
