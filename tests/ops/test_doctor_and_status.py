import json
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient

from ops.broker.broker import LocalBroker
from tests.support.kafka import make_topic, make_topics, produce, unique
from tests.support.operations import flags, least_acls
from worker.cli import main
from worker.kafka.tools.checkup import Backlog, pace


@pytest.fixture
def doctor(capsys):
    def run(kafka, *extra):
        status = main(["doctor", "--json", "--skip-model", *flags(kafka), *extra])
        findings = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        problems = [f for f in findings if f["verdict"] != "ok" and f["check"] != "copies"]
        assert status == any(finding["verdict"] == "fail" for finding in findings)
        return [f"{f['verdict']} {f['check']}: {f['detail']}" for f in problems]

    return run


def test_a_sound_deployment_passes(brokers, doctor):
    assert doctor(make_topics(brokers, 2), "--replicas=2", "--guarantee=exactly-once") == []


def test_doctor_finds_every_fault_in_one_go(brokers, doctor):
    small_dlq = make_topic(brokers, config={"max.message.bytes": 10_000})
    kafka = replace(make_topics(brokers, 2), output_topic=unique(), dlq_topic=small_dlq)
    missing, idle, cut = doctor(kafka, "--replicas=5")
    assert missing.startswith("fail topics") and "--create-topics" in missing
    assert idle.startswith("warn partitions") and "3 would get none" in idle
    assert "processes: 3. 1 would get none" in doctor(kafka, "--processes=3")[1]
    assert cut.startswith("warn size limits") and "max.message.bytes=1179648" in cut


def test_a_compacted_dead_letter_topic_fails(brokers, capsys):
    dlq = make_topic(brokers, config={"cleanup.policy": "compact"})
    assert main(["doctor", "--skip-model", *flags(replace(make_topics(brokers), dlq_topic=dlq))])
    assert "cleanup.policy=delete" in capsys.readouterr().out


def test_the_model_is_checked_even_when_kafka_is_away(tmp_path, capsys):
    away = [f"--brokers={LocalBroker().bootstrap}", "--connect-timeout-s=0.2"]
    assert main(["doctor", *away, f"--model={tmp_path}"]) == 1
    connection, model = capsys.readouterr().out.splitlines()
    assert connection.startswith("fail connection   Cannot reach Kafka")
    assert model.startswith("fail model") and str(tmp_path) in model


@pytest.mark.kafka
def test_doctor_names_each_missing_acl_until_there_is_none(secure, doctor):
    user = secure.add_user()
    kafka = secure.as_user(user)
    grants = least_acls(kafka, "exactly-once")

    def failures():
        return [p for p in doctor(kafka, "--guarantee=exactly-once") if p.startswith("fail")]

    assert len(failures()) == len(grants)
    secure.allow(user, *[("DESCRIBE", kind, name) for _, kind, name in grants])
    for (operation, _, name), found in zip(grants, failures(), strict=True):
        assert operation.title() in found
        assert name in found or "transactional" in found
    secure.allow(user, *grants)
    assert failures() == []


@pytest.mark.parametrize("protocol", ["classic", "consumer"])
def test_status_counts_a_process_once_and_gives_the_lag(brokers, protocol, capsys):
    group, first, second = unique(), make_topic(brokers, "a", 2), make_topic(brokers, "b")
    produce(brokers, first, [{"value": b"x", "partition": n // 7} for n in range(10)])
    member = {"bootstrap.servers": brokers, "group.id": group, "client.id": "[red]one\x1b[2J"}
    member |= {"group.protocol": protocol, "enable.auto.commit": False, "fetch.wait.max.ms": 10}
    member |= {"heartbeat.interval.ms": 100} if protocol == "classic" else {}
    status = ["status", f"--brokers={brokers}", f"--group={group}", "--interval-s=0.1"]
    with ExitStack() as stack:
        consumers = [stack.enter_context(closing(Consumer(member))) for _ in range(2)]
        consumers[0].commit(offsets=[TopicPartition(first, 0, 5)], asynchronous=False)
        for consumer, topic in zip(consumers, (first, second), strict=True):
            consumer.subscribe([topic])
        for _ in range(600):
            for consumer in consumers:
                consumer.poll(0.05)
            if all(consumer.assignment() for consumer in consumers):
                break
        assert main([*status, "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert main(status) == 0
    assert [worker["partitions"] for worker in report["workers"]] == [3]
    found = [(p["committed"], p["end"], p["lag"]) for p in report["partitions"]]
    assert found == [(5, 7, 2), (None, 3, 3), (None, 0, 0)]
    assert (report["lag"], report["drain_s"]) == (5, None)
    text = capsys.readouterr().out
    assert "[red]one" in text and "\x1b" not in text and "not falling" in text


def test_status_of_a_group_that_never_ran(brokers, capsys):
    topic = make_topic(brokers)
    produce(brokers, topic, [b"x"])
    names = [f"--brokers={brokers}", f"--group={unique()}", f"--input-topic={topic}"]
    assert main(["status", *names, "--interval-s=0.1"]) == 0
    assert "No worker is running" in capsys.readouterr().out


def test_time_to_drain_allows_for_arrivals():
    def at(committed, end):
        return [Backlog("t", 0, committed, end, end - (committed or 100), None)]

    assert pace(at(None, 1000), at(300, 1100), 2) == (50, 100, 16)
    assert pace(at(200, 1000), at(300, 1100), 2)[2] is None
    assert pace(at(900, 1000), at(1200, 1200), 2)[2] == 0


def test_doctor_refuses_the_settings_that_run_would(brokers, doctor, tmp_path):
    kafka = make_topics(brokers)
    same, *_ = doctor(replace(kafka, dlq_topic=kafka.output_topic))
    assert same.startswith("fail settings") and "must all differ" in same
    [profile] = doctor(kafka, f"--profile={tmp_path / 'absent.json'}")
    assert profile.startswith("fail settings") and "absent.json" in profile


def test_status_keeps_to_a_named_topic_that_is_also_the_default(brokers, capsys):
    group, old = unique(), make_topic(brokers)
    with closing(Consumer({"bootstrap.servers": brokers, "group.id": group})) as consumer:
        consumer.commit(offsets=[TopicPartition(old, 0, 0)], asynchronous=False)
    status = ["status", f"--brokers={brokers}", f"--group={group}", "--interval-s=0.1", "--json"]
    main(status)
    assert old in capsys.readouterr().out
    main([*status, "--input-topic=tickets"])
    assert old not in capsys.readouterr().out


def test_status_waits_for_a_coordinator_that_is_loading(rig, monkeypatch):
    codes = [KafkaError.NOT_COORDINATOR, KafkaError.COORDINATOR_LOAD_IN_PROGRESS]
    describe = AdminClient.describe_consumer_groups

    def loading(admin, names, **options):
        if not codes:
            return describe(admin, names, **options)
        (refused := Future()).set_exception(KafkaException(KafkaError(codes.pop(), "")))
        return dict.fromkeys(names, refused)

    monkeypatch.setattr(AdminClient, "describe_consumer_groups", loading)
    flags = ["--brokers", rig.brokers, "--group", rig.kafka.group, "--input-topic", rig.topic]
    assert (main(["status", *flags]), codes) == (0, [])
