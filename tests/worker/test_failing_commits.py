"""Commits that Kafka keeps refusing, and producers that it has forgotten or cannot reach."""

import contextlib
import gc
import threading
import time
import weakref

import pytest
from confluent_kafka import KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

from tests.support.fake_model import FakeModel
from tests.support.kafka import local_broker
from tests.support.rig import GUARANTEES, ticket, tickets, wait_until
from worker.core.commit_failures import CommitFailures
from worker.threads import CallTimeoutError, call_within


@pytest.fixture(scope="module")
def broker():
    brief = {
        "transactional.id.expiration.ms": 2000,
        "transaction.remove.expired.transaction.cleanup.interval.ms": 200,
    }
    with local_broker(properties=brief) as broker:
        yield broker


def limit_commit_size(broker, size):
    setting = ConfigEntry(
        "max.message.bytes", str(size), incremental_operation=AlterConfigOpType.SET
    )
    topic = ConfigResource("topic", "__consumer_offsets", incremental_configs=[setting])
    admin = AdminClient({"bootstrap.servers": broker.bootstrap})
    admin.incremental_alter_configs([topic])[topic].result(60)


def test_a_producer_that_idled_until_its_id_expired_is_replaced(broker, make_rig):
    rig = make_rig(broker.bootstrap)
    worker = rig.start(guarantee="exactly-once")
    records = []
    while not worker.total("commits_total", outcome="refused"):
        assert len(records) < 10, "the ID never expired"
        time.sleep(2.5 if records else 0)
        records.append(ticket(len(records)))
        rig.send(records[-1:])
        worker.wait_for("labels_total", len(records))
    assert worker.total("commits_total", outcome="refused") <= 3
    rig.assert_labelled_once(records)


@pytest.mark.parametrize("ending", ["recovers", "stops"])
def test_a_worker_whose_commits_are_refused_is_unhealthy(broker, make_rig, monkeypatch, ending):
    monkeypatch.setattr("worker.core.commit_failures.UNHEALTHY_AFTER_S", 0.5)
    rigs = {guarantee: make_rig(broker.bootstrap) for guarantee in GUARANTEES}
    workers = [rig.start(guarantee=guarantee) for guarantee, rig in rigs.items()]
    for rig in rigs.values():
        rig.send(tickets(5))
        wait_until(lambda rig=rig: rig.lag() == 0)
    limit_commit_size(broker, 200)
    try:
        for rig, worker in zip(rigs.values(), workers, strict=True):
            rig.send(tickets(5, start=5))
            assert f"commits for {rig.topic}" in wait_until(worker.worker.health.problem)
        if ending == "stops":
            monkeypatch.setattr("worker.kafka.commit.committer.STOP_AFTER_S", 1)
            assert all("refused every commit" in str(worker.ended()) for worker in workers)
            assert [rig.lag() for rig in rigs.values()] == [5, 5]
            return
    finally:
        limit_commit_size(broker, 1 << 20)
    for rig, worker in zip(rigs.values(), workers, strict=True):
        wait_until(lambda rig=rig, worker=worker: not (rig.lag() or worker.worker.health.problem()))
        rig.assert_labelled_once(tickets(10))


def test_the_producers_replaced_in_a_long_outage_are_freed(broker, make_rig, monkeypatch):
    """The broker dies inside a transaction. Nothing here relies on the garbage collector."""
    alive, counts, killed = weakref.WeakSet(), [], []

    class Counted(Producer):
        def __init__(self, config):
            super().__init__(config)
            alive.add(self)
            counts.append(len(alive))

        def produce(self, *args, **kwargs):
            if not killed:
                killed.append(broker.kill())
            super().produce(*args, **kwargs)

    monkeypatch.setattr("worker.kafka.commit.exactly_once.Producer", Counted)
    rig, model, records = make_rig(broker.bootstrap), FakeModel(), [ticket(0, "GATE")]
    rig.send(records)
    worker = rig.start(model, guarantee="exactly-once", kafka_property=["session.timeout.ms=6000"])
    assert model.at_gate.wait(60)
    gc.disable()
    try:
        with monkeypatch.context() as hurry:
            hurry.setattr("worker.kafka.commit.exactly_once.CALL_TIMEOUT_S", 0.3)
            hurry.setattr("worker.kafka.commit.exactly_once.PATIENCE_S", 0.3)
            hurry.setattr("worker.kafka.client.cluster.REQUEST_TIMEOUT_S", 1)
            model.gate.set()
            wait_until(lambda: len(counts) >= 10)
        # The newest, the one that it replaces, and one whose call lasts until the broker is back.
        assert max(counts) <= 3
        assert worker.worker.health.problem() is None
    finally:
        gc.enable()
        broker.start()
    wait_until(lambda: rig.lag() == 0)
    rig.assert_labelled_once(records)
    wait_until(lambda: len(alive) == 1)


def test_an_abandoned_call_that_fails_later_frees_its_client(monkeypatch):
    monkeypatch.setattr("worker.threads.GRACE_S", 0)
    given_up, alive = threading.Event(), weakref.WeakSet()

    class Client:
        def __init__(self):
            alive.add(self)

        def commit(self, timeout_s):
            given_up.wait()
            raise KafkaException(KafkaError(KafkaError._FENCED))

    gc.disable()
    try:
        with contextlib.suppress(CallTimeoutError):
            call_within(Client().commit, 0)
        assert alive
        given_up.set()
        wait_until(lambda: not alive, 5)
    finally:
        gc.enable()


def test_one_kind_of_client_error_does_not_hide_another(rig, monkeypatch, caplog):
    class Troubled(Producer):
        def __init__(self, config):
            super().__init__(config)
            for code in (KafkaError._TRANSPORT, KafkaError._TRANSPORT, KafkaError._RESOLVE):
                config["error_cb"](KafkaError(code))

    monkeypatch.setattr("worker.kafka.commit.at_least_once.Producer", Troubled)
    rig.drain()
    errors = [record.error for record in caplog.records if record.msg == "Waiting for Kafka"]
    assert errors == [
        KafkaError(KafkaError._TRANSPORT).str(),
        KafkaError(KafkaError._RESOLVE).str(),
    ]


def test_only_an_unbroken_streak_of_refusals_counts():
    failures = CommitFailures()
    assert [failures.refused("a", "CAUSE", now) for now in (0, 9)] == [0, 9]
    assert failures.problem(20) is None
    assert failures.refused("a", "CAUSE", 20) == 20
    failures.committed("b")
    assert "CAUSE" in failures.problem(21)
    assert failures.problem(60) is None  # its partitions left, or Kafka is away
    assert failures.refused("a", "CAUSE", 600) == 0
    failures.committed("a")
    assert failures.refused("a", "CAUSE", 615) == 0
