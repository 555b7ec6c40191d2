"""Workers come and go, on real Kafka."""

import signal

import pytest

from tests.support.fake_model import FakeModel
from tests.support.kafka import make_topic, unique
from tests.support.rig import GUARANTEES, ticket, tickets, wait_until

both = pytest.mark.parametrize("guarantee", GUARANTEES)
QUICK = ["heartbeat.interval.ms=100", "session.timeout.ms=6000"]
PROTOCOLS = {"classic": QUICK, "kip-848": ["group.protocol=consumer"]}


def on_partitions(records, partitions):
    return [
        {"key": f"{partition}-{key}", "value": value.replace('"id": "', f'"id": "{partition}-')}
        | {"partition": partition}
        for partition in partitions
        for key, value in records
    ]


@both
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_scaling_up_and_down_repeats_nothing(brokers, make_rig, guarantee, protocol):
    rig, records = make_rig(brokers, partitions=6), tickets(6000)
    rig.send(records)
    models = []

    def join():
        models.append(FakeModel(seconds_per_batch=0.3))
        worker = rig.start(models[-1], guarantee=guarantee, kafka_property=PROTOCOLS[protocol])
        worker.wait_for("labels_total")
        return worker

    first, second, third = join(), join(), join()
    for leaver, model in zip((first, second), models, strict=False):
        model.seconds_per_batch = 0.02
        leaver.stop()
    assert rig.lag() > 0, "every change must land with work left"
    models[-1].seconds_per_batch = 0
    wait_until(lambda: rig.lag() == 0)
    rig.assert_labelled_once(records)
    assert first.total("rebalances_total", kind="revoked") >= 1
    assert sum(w.total("rebalances_total", kind="lost") for w in (first, second, third)) == 0


def test_workers_with_two_topics_scale_without_waiting_on_themselves(brokers, make_rig):
    rig, urgent = make_rig(brokers, partitions=6), make_topic(brokers, partitions=6)
    records, workers, models = tickets(1600), [], []
    rig.send(records[:800])
    rig.send(records[800:], urgent)
    for _ in range(3):
        models.append(FakeModel(seconds_per_batch=0.4, max_batch_size=8))
        settings = {"urgent_topic": [urgent], "max_in_flight": 16, "kafka_property": QUICK}
        workers.append(rig.start(models[-1], **settings))
        workers[-1].wait_for("labels_total")
    for model in models:
        model.seconds_per_batch = 0
    workers[0].stop(), workers[1].stop()
    wait_until(lambda: sum(worker.total("labels_total") for worker in workers) >= 1600)
    rig.assert_labelled_once(records)
    assert sum(worker.total("handover_failures_total") for worker in workers) == 0


@both
def test_a_static_member_restarts_without_moving_partitions(brokers, make_rig, guarantee):
    rig, records = make_rig(brokers, partitions=4), tickets(3000)

    def join(name, model):
        static = [f"group.instance.id={name}", "heartbeat.interval.ms=100"]
        worker = rig.start(model, guarantee=guarantee, kafka_property=static)
        worker.wait_for("assigned_partitions", 2)
        return worker

    steady, restarting = join(unique(), FakeModel()), join("b", FakeModel(seconds_per_batch=0.05))
    rig.send(records)
    restarting.wait_for("labels_total")
    rebalances = steady.total("rebalances_total")
    restarting.stop()
    assert rig.lag() > 0
    join("b", FakeModel())
    wait_until(lambda: rig.lag() == 0)
    rig.assert_labelled_once(records)
    assert steady.total("rebalances_total") == rebalances


@both
def test_a_revoke_while_5_runs_and_6_to_9_are_done(brokers, make_rig, guarantee):
    rig = make_rig(brokers, partitions=2)
    records = [ticket(n, "GATE" if n == 5 else "quick") for n in range(10)]
    rig.send(on_partitions(records, [0, 1]))
    settings = {"guarantee": guarantee, "kafka_property": QUICK}
    stuck = FakeModel(concurrency=3, max_batch_size=1)
    first = rig.start(stuck, **settings)
    first.wait_for("labels_total", 18)

    second = rig.start(free := FakeModel(), **settings)
    assert free.at_gate.wait(60)
    assert [(c.offset, c.done) for c in map(rig.commit_point, (0, 1))] == [(5, {6, 7, 8, 9})] * 2
    rig.send(on_partitions([ticket(10)], [0, 1]))
    first.wait_for("labels_total", 19)  # the partition that stayed flows, with its 5 still running
    free.gate.set()
    second.wait_for("labels_total", 2)
    stuck.gate.set()
    wait_until(lambda: rig.lag() == 0)
    first.stop(), second.stop()
    assert (first.total("labels_total"), second.total("labels_total")) == (20, 2)
    assert list(rig.label_counts().values()) == [1] * 22


@both
def test_a_partition_leaves_and_returns_during_inference(brokers, make_rig, guarantee):
    rig = make_rig(brokers, partitions=2)
    rig.send(on_partitions([ticket(0, "GATE")], [0, 1]))
    settings = {"guarantee": guarantee, "kafka_property": QUICK, "drain_timeout_s": 3}
    first = rig.start(stuck := FakeModel(concurrency=3, max_batch_size=1), **settings)
    first.wait_for("batches_total", 2)
    second = rig.start(FakeModel(), **settings)
    second.wait_for("batches_total")
    second.stop()
    first.wait_for("records_consumed_total", 3)
    stuck.gate.set()
    wait_until(lambda: rig.lag() == 0)
    first.stop()
    assert first.total("batches_total") == 3
    assert rig.label_counts() == {"0-0": 1, "1-0": 1}


def test_a_paused_partition_is_reassigned_and_flows_again(brokers, make_rig):
    """The stall also outlasts max.poll.interval.ms, which must not cost the membership."""
    rig = make_rig(brokers, partitions=2)
    rig.send(on_partitions([ticket("slow", "GATE"), *tickets(50)], [0, 1]))
    brief = ["heartbeat.interval.ms=100", "session.timeout.ms=3000", "max.poll.interval.ms=3000"]
    settings = {"kafka_property": brief, "max_in_flight": 8, "drain_timeout_s": 3}
    first = rig.start(stuck := FakeModel(concurrency=1), **settings)
    first.wait_for("oldest_unfinished_seconds", 4)
    second = rig.start(FakeModel(concurrency=1), **settings)
    second.wait_for("batches_total")
    second.stop()
    first.wait_for("rebalances_total", 2, kind="assigned")
    stuck.gate.set()
    wait_until(lambda: rig.lag() == 0)
    assert list(rig.label_counts().values()) == [1] * 102
    assert first.total("rebalances_total", kind="lost") == 0


def test_a_frozen_worker_is_fenced_and_joins_again(rig):
    records = tickets(1500)
    rig.send(records)
    brief = ["heartbeat.interval.ms=100", "session.timeout.ms=2000"]
    settings = {"guarantee": "exactly-once", "kafka_property": brief}
    frozen = rig.spawn(env={"FAKE_BATCH_S": "0.1"}, **settings)
    wait_until(rig.labels)
    frozen.send_signal(signal.SIGSTOP)
    assert rig.drain(**settings).total("labels_total") > 0
    frozen.send_signal(signal.SIGCONT)
    rig.send([ticket("after")])
    wait_until(lambda: rig.lag() == 0)
    assert "Partitions lost" in frozen.log()
    rig.wait_out_transactions()
    rig.assert_labelled_once([*records, ticket("after")])
