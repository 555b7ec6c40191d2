"""Workers on three brokers, when one freezes and when an unclean election cuts the input's log."""

import dataclasses
import itertools
import time

import pytest
from confluent_kafka.admin import AdminClient, NewTopic

from ops.broker.broker import LocalCluster
from tests.support.fake_model import FakeModel
from tests.support.kafka import produce, started, unique
from tests.support.rig import GUARANTEES, ticket, wait_until

pytestmark = pytest.mark.kafka


@pytest.fixture(scope="module")
def nodes():
    with started(LocalCluster(3)) as cluster:
        yield cluster


@pytest.fixture
def cluster(nodes):
    nodes.start()
    wait_until(lambda: len(metadata(nodes.bootstrap).brokers) == 3)
    return nodes


def metadata(brokers):
    return AdminClient({"bootstrap.servers": brokers, "log_level": 0}).list_topics(timeout=60)


def leaders(brokers, topic):
    return [p.leader for p in metadata(brokers).topics[topic].partitions.values()]


def in_partitions(name, counts):
    return [
        dict(zip(("key", "value"), ticket(f"{name}-{partition}-{n}"), strict=True))
        | {"partition": partition}
        for partition, count in enumerate(counts)
        for n in range(count)
    ]


def test_labels_go_on_while_a_broker_is_frozen(cluster, make_rig):
    rigs = {guarantee: make_rig(cluster.bootstrap, 3) for guarantee in GUARANTEES}
    workers = {guarantee: rig.start(guarantee=guarantee) for guarantee, rig in rigs.items()}
    before, during = in_partitions("before", [10] * 3), in_partitions("during", [10] * 3)
    for guarantee, rig in rigs.items():
        rig.send(before)
        workers[guarantee].wait_for("labels_total", 30)
    # The worst one to lose: it coordinates the groups, and leads a partition of each topic.
    frozen = cluster.brokers[leaders(cluster.bootstrap, "__consumer_offsets")[0]]
    others = ",".join(b.bootstrap for b in cluster.brokers.values() if b is not frozen)
    assert all(frozen.node_id in leaders(others, rig.topic) for rig in rigs.values())
    frozen.freeze()
    try:
        frozen_s = time.monotonic()
        wait_until(lambda: frozen.node_id not in metadata(others).brokers)
        for rig in rigs.values():
            produce(others, rig.topic, during)
        workers["at-least-once"].wait_for("labels_total", 60)
        assert time.monotonic() - frozen_s < 55  # librdkafka's own timeouts take 60 s or more
        workers["exactly-once"].wait_for("labels_total", 60)
    except AssertionError as failure:
        for broker in cluster.brokers.values():
            failure.add_note(f"Broker {broker.node_id}'s log ends:\n{broker.log()[-3000:]}")
        raise
    finally:
        frozen.thaw()
    for guarantee, rig in rigs.items():
        wait_until(lambda rig=rig: rig.lag() == 0)
        counts = rig.label_counts()
        assert set(counts) == {record["key"] for record in before + during}
        assert guarantee == "at-least-once" or set(counts.values()) == {1}


def test_what_is_written_after_an_unclean_election_is_labelled(cluster, make_rig):
    """Partitions 0 and 1 grow past the old position, and 2 stays short of it. A "busy" worker
    holds a ticket from before the cut. A "replaced" one commits around it and ends."""
    topic, leader, follower = unique("tickets"), cluster.brokers[1], cluster.brokers[2]
    config = {"unclean.leader.election.enable": "true", "min.insync.replicas": "1"}
    admin = AdminClient({"bootstrap.servers": cluster.bootstrap, "log_level": 0})
    wanted = NewTopic(topic, 3, replica_assignment=[[1, 2]] * 3, config=config)
    admin.create_topics([wanted])[topic].result(60)
    held = {"key": "held", "value": ticket("held", "GATE")[1], "partition": 0}
    kept = [held, *in_partitions("kept", [5] * 3)]
    cut, after = in_partitions("cut", [20] * 3), in_partitions("after", [40, 40, 10])
    steady = cluster.brokers[3].bootstrap
    produce(steady, topic, kept)
    follower.stop()
    produce(steady, topic, cut)

    cases = {}
    for guarantee, state in itertools.product(GUARANTEES, ("idle", "busy", "replaced")):
        rig, model = make_rig(steady), FakeModel(max_batch_size=1)
        rig.kafka, rig.topic = dataclasses.replace(rig.kafka, input_topic=(topic,)), topic
        if state == "idle":
            model.gate.set()
        options = {"guarantee": guarantee, "inference_timeout_s": 300, "drain_timeout_s": 4}
        cases[guarantee, state] = rig, model, rig.start(model, **options)
    for (_, state), (rig, _, worker) in cases.items():
        wait_until(lambda rig=rig: all(finished(rig, number) >= 25 for number in range(3)))
        if state == "replaced":
            worker.worker.stop()
    for guarantee in GUARANTEES:
        cases[guarantee, "replaced"][2].ended()

    leader.kill()
    follower.start()
    wait_until(lambda: leaders(steady, topic) == [2] * 3)
    produce(steady, topic, after)
    for guarantee in GUARANTEES:
        cases[guarantee, "replaced"][0].start(cases[guarantee, "idle"][1], guarantee=guarantee)
        cases[guarantee, "busy"][2].wait_for("records_consumed_total", len(kept + cut) + 50)
    expected = {record["key"] for record in kept + cut + after}
    for (guarantee, state), (rig, model, _) in cases.items():
        model.gate.set()
        wait_until(lambda rig=rig: [finished(rig, n) for n in range(3)] == [46, 45, 15])
        counts = rig.label_counts()
        assert set(counts) == expected, (guarantee, state)
        assert guarantee == "at-least-once" or set(counts.values()) == {1}, state


def finished(rig, partition):
    """How many of its records the group's commit counts as done."""
    point = rig.commit_point(partition)
    return point.offset + len(point.done) if point else 0
