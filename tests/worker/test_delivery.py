"""What goes in comes out, on real Kafka, under both guarantees."""

import dataclasses
import json
import threading
import time
from functools import partial

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from tests.support.fake_model import FakeModel, label_of
from tests.support.kafka import local_broker, make_topic, read_topic, unique
from tests.support.rig import GUARANTEES, ticket, tickets, wait_until
from tests.support.schemas import check_dead_letter, check_label
from worker.kafka.client.cluster import Cluster
from worker.kafka.commit.exactly_once import is_member

both = pytest.mark.parametrize("guarantee", GUARANTEES)


@both
def test_each_record_reaches_its_topic_once(brokers, make_rig, guarantee):
    rig, sound = make_rig(brokers, partitions=3), tickets(600)
    bad = {"key": b"\xff", "value": b'{"id": "cut', "headers": [("a", None), ("b", b"\xc3")]}
    traced = {"value": ticket("t")[1], "headers": [("traceparent", b"00-ab"), ("other", b"x")]}
    rig.send([*sound[:300], bad, traced, *sound[300:]])
    worker = rig.drain(guarantee=guarantee)

    output = {record.key().decode(): record for record in rig.output()}
    rig.assert_labelled_once([*sound, ticket("t")])
    for key, value in sound:
        assert check_label(output[key].value())["label"] == label_of(json.loads(value)["text"])
    traced_label = label_of("where is my parcel").encode()
    assert output["t"].headers() == [("traceparent", b"00-ab"), ("label", traced_label)]
    (letter,) = read_topic(brokers, rig.kafka.dlq_topic)
    assert (letter.key(), letter.value(), letter.headers()[:2]) == tuple(bad.values())
    assert check_dead_letter(letter.headers())["dlq.reason"] == "invalid_json"
    assert rig.lag() == 0
    assert worker.total("labels_total") == worker.total("queue_wait_seconds_count") == 601
    assert worker.total("dead_letters_total", stage="rejected", reason="invalid_json") == 1


@both
def test_results_of_one_id_keep_their_order(rig, guarantee):
    model = FakeModel(max_batch_size=1)
    rig.send([ticket("x", "GATE"), ticket("x"), ("x", None), ticket("y")])
    worker = rig.start(model, guarantee=guarantee)
    worker.wait_for("labels_total")
    assert rig.label_counts() == {"y": 1}
    model.gate.set()
    worker.wait_for("tombstones_total")
    of_x = [r.value() and json.loads(r.value())["source"] for r in rig.output() if r.key() == b"x"]
    assert [source and source["offset"] for source in of_x] == [0, 1, None]


@both
def test_skipped_records_are_counted_and_committed(rig, guarantee):
    rig.send([("gone", None), ticket(1, kind="note"), ticket(2, kind="new")])
    worker = rig.drain(guarantee=guarantee, tombstones="skip", only=["kind=new"])
    assert [record.key() for record in rig.output()] == [b"2"]
    assert (worker.total("skipped_total"), rig.lag()) == (2, 0)


@both
def test_aborted_input_is_never_labelled_and_lag_reaches_zero(rig, guarantee):
    worker = rig.start(guarantee=guarantee)
    producer = Producer({"bootstrap.servers": rig.brokers, "transactional.id": unique()})
    producer.init_transactions(60)
    for name in ("kept", "aborted", "kept too", "aborted last"):
        producer.begin_transaction()
        producer.produce(rig.topic, ticket(name)[1])
        producer.flush(60)
        (producer.abort_transaction if "aborted" in name else producer.commit_transaction)(60)
    wait_until(lambda: (found := rig.commit_point()) and found.offset == 8)
    assert rig.label_counts() == {"kept": 1, "kept too": 1}
    assert (rig.lag(), worker.total("overtaken_offsets_total")) == (0, 0)


def test_lag_reaches_zero_on_a_compacted_topic(own_cleaner, make_rig):
    rig = make_rig(own_cleaner.bootstrap)
    config = {"cleanup.policy": "compact", "segment.ms": 1, "min.cleanable.dirty.ratio": 0}
    rig.topic = make_topic(rig.brokers, config=config)
    for _ in range(3):
        rig.send([ticket(n % 5) for n in range(50)])
    rig.send([ticket("last")])
    wait_until(lambda: len(read_topic(rig.brokers, rig.topic)) == 6)
    for guarantee in GUARANTEES:
        rig.kafka = dataclasses.replace(rig.kafka, group=unique())
        worker = rig.drain(input_topic=[rig.topic], guarantee=guarantee)
        assert (worker.total("labels_total"), rig.lag()) == (6, 0)
        assert worker.total("overtaken_offsets_total") == 0


@pytest.fixture
def own_cleaner():
    with local_broker(properties={"log.cleaner.backoff.ms": 100}) as broker:
        yield broker


@pytest.mark.parametrize("deleted_to", [7, 10])
def test_an_offset_overtaken_by_retention_is_counted(rig, caplog, deleted_to):
    rig.send(tickets(3))
    rig.drain()
    rig.send(tickets(7, start=3))
    admin = AdminClient({"bootstrap.servers": rig.brokers})
    for done in admin.delete_records([TopicPartition(rig.topic, 0, deleted_to)]).values():
        done.result(60)
    worker = rig.drain()
    assert worker.total("overtaken_offsets_total") == deleted_to - 3
    assert worker.total("labels_total") == 10 - deleted_to
    assert "Retention deleted" in caplog.text


@both
def test_a_producer_queue_of_2_takes_a_batch_of_50(rig, guarantee):
    records = [ticket(n) for n in range(100)]
    rig.send(records)
    model = FakeModel(max_batch_size=50, max_wait_ms=5000)
    rig.drain(model, guarantee=guarantee, kafka_property=["queue.buffering.max.messages=2"])
    assert model.batch_sizes == [50, 50]
    rig.assert_labelled_once(records)


@both
@pytest.mark.parametrize("limit_is_readable", [True, False])
def test_a_dead_letter_too_large_for_its_topic_is_cut(
    rig, monkeypatch, guarantee, limit_is_readable
):
    if not limit_is_readable:
        monkeypatch.setattr(Cluster, "max_message_bytes", lambda *_: None)
    small = make_topic(rig.brokers, config={"max.message.bytes": 400_000})
    rig.kafka = dataclasses.replace(rig.kafka, dlq_topic=small)
    rig.send([b"x" * 2_000_000, ticket(1)])
    rig.drain(guarantee=guarantee)
    (letter,) = rig.dead_letters()
    assert letter["dlq.reason"] == "too_large"
    assert "dlq.truncated" in letter
    assert rig.label_counts() == {"1": 1}


def test_created_topics_hold_a_whole_dead_letter_of_the_largest_ticket(rig):
    names = {"input_topic": (unique(),), "output_topic": unique(), "dlq_topic": unique()}
    rig.kafka = dataclasses.replace(rig.kafka, **names)
    worker = rig.start(create_topics=True)
    worker.wait_for("assigned_partitions")
    rig.send([b"x" * (1 << 20)], names["input_topic"][0])
    worker.wait_for("dead_letters_total")
    assert len(rig.dead_letters()[0]["value"]) == 1 << 20


def test_a_backlog_is_read_no_further_than_the_in_flight_limit(rig):
    model = FakeModel(concurrency=1)
    rig.send([ticket("slow", "GATE"), *tickets(2000)])
    worker = rig.start(model, max_in_flight=100)
    worker.wait_for("oldest_unfinished_seconds", 1.5)
    assert 100 <= worker.total("in_flight_records") < 400
    assert worker.total("lag_records") == 2001
    rig.send(tickets(5))
    worker.wait_for("lag_records", 2006)  # though the partition is paused


def test_behind_a_backlog_the_results_of_many_batches_go_out_together(rig):
    rig.send(records := tickets(400))
    model = FakeModel(seconds_per_batch=0.01, concurrency=1, max_batch_size=2)
    running = rig.drain(model, commit_interval_ms=500)
    rig.assert_labelled_once(records)
    assert 0 < running.total("stage_seconds_count", stage="produce") < len(model.batch_sizes) / 2


def test_a_backfill_covers_its_times_and_no_more(rig):
    base_ms = int(time.time() * 1000) - 3_600_000
    rig.send([{"value": ticket(n)[1], "timestamp": base_ms + 1000 * n} for n in range(10)])
    assert rig.start(start_from=base_ms + 3000, until=base_ms + 7000).ended() is None
    assert sorted(rig.label_counts()) == ["3", "4", "5", "6"]
    assert rig.commit_point().offset == 7


def test_a_backfill_to_a_time_ahead_waits_for_it(rig):
    rig.send(tickets(2))
    until_ms = int(time.time() * 1000) + 1500
    assert rig.start(until=until_ms).ended() is None
    assert time.time() * 1000 >= until_ms
    rig.assert_labelled_once(tickets(2))


def test_starting_from_latest_is_remembered_before_any_ticket_comes(rig):
    rig.send(tickets(3))
    rig.drain(start_from="latest")
    rig.send([ticket("while away")])
    rig.drain(start_from="latest", max_rate=1000)
    assert rig.label_counts() == {"while away": 1}


def test_a_ticket_past_its_deadline_is_expired(rig):
    rig.send([ticket("late", due="2020-01-01T00:00:00Z"), ticket("fine", due=time.time() + 600)])
    rig.drain(deadline_field="due")
    (letter,) = rig.dead_letters()
    assert (letter["dlq.id"], letter["dlq.reason"], letter["dlq.attempts"]) == (
        "late",
        "expired",
        "0",
    )
    assert rig.label_counts() == {"fine": 1}


@both
def test_an_urgent_topic_overtakes_a_backlog(rig, guarantee):
    urgent = make_topic(rig.brokers)
    rig.send([ticket("slow", "GATE"), *tickets(2000)])
    model = FakeModel(concurrency=1)
    static = [f"group.instance.id={unique()}"]
    worker = rig.start(model, urgent_topic=[urgent], guarantee=guarantee, kafka_property=static)
    assert model.at_gate.wait(60)
    rig.send([ticket("now")], urgent)
    worker.wait_for("records_consumed_total", topic=urgent)
    worker.wait_for("oldest_unfinished_seconds", worker.total("oldest_unfinished_seconds") + 1)
    model.gate.set()
    worker.wait_for("labels_total", 2002)
    assert [label["id"] for label in rig.labels()].index("now") <= 2 * 16
    assert worker.total("queue_wait_seconds_count", lane="urgent") == 1


def test_a_consumer_outside_its_group_may_not_send_offsets():
    consumer = Consumer({"group.id": "never joined", "log_level": 0})
    assert not is_member(consumer.consumer_group_metadata())
    consumer.close()


def test_a_newer_result_is_not_committed_before_an_older_one_of_its_id(rig, monkeypatch):
    """Or a crash would repeat the older one alone, and bring a deleted ticket back."""
    held, released = [], threading.Event()

    class SlowForB(Producer):
        def produce(self, topic, value, key, partition, report, *rest):
            hold = lambda *answer: held.append(partial(report, *answer))  # noqa: E731
            super().produce(topic, value, key, partition, hold if key == b"B" else report, *rest)

        def poll(self, timeout):
            while held and released.is_set():
                held.pop()()
            return super().poll(timeout)

    monkeypatch.setattr("worker.kafka.commit.at_least_once.Producer", SlowForB)
    # An idle worker reads its first record alone. A and B then share a job.
    rig.send([ticket("first"), ticket("A"), ticket("B"), ("A", None)])
    rig.start()
    wait_until(lambda: len(rig.output()) == 4)
    time.sleep(0.5)  # several commit intervals
    point = rig.commit_point()
    assert point.offset > 1 or 3 not in point.done
    released.set()
    wait_until(lambda: rig.lag() == 0)
