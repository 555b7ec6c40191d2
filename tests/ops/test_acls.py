"""The ACLs in docs/security.md are enough for the real worker, and none of them is spare."""

import pytest

from tests.support.fake_model import FakeModel
from tests.support.kafka import group_lag, produce, read_topic, unique
from tests.support.operations import flags, least_acls
from tests.support.rig import GUARANTEES, Running, ticket
from worker.cli import main
from worker.config.settings import RunSettings, Settings, TelemetrySettings
from worker.errors import StopError
from worker.kafka.client.cluster import Cluster

pytestmark = pytest.mark.kafka


def run_worker(secure, guarantee, without=None, also=(), **run):
    user = secure.add_user()
    kafka = secure.as_user(user)
    grants = [grant for n, grant in enumerate(least_acls(kafka, guarantee)) if n != without]
    secure.allow(user, *grants, *also)
    produce(secure.broker.bootstrap, kafka.input_topic[0], [ticket(1), b"not JSON"])
    settings = Settings(
        kafka, run=RunSettings(guarantee, **run), telemetry=TelemetrySettings(http_port=0)
    )
    return kafka, Running(settings, lambda _: FakeModel()).ended()


@pytest.mark.parametrize("guarantee", GUARANTEES)
def test_the_least_acls_are_enough(secure, guarantee):
    kafka, error = run_worker(secure, guarantee, until="end", create_topics=True)
    assert error is None
    plain = secure.broker.bootstrap
    assert [len(read_topic(plain, name)) for name in (kafka.output_topic, kafka.dlq_topic)] == [
        1,
        1,
    ]
    assert group_lag(plain, kafka.group, kafka.input_topic[0]) == 0


@pytest.mark.parametrize(
    ("guarantee", "without", "named"),
    [
        *[("at-least-once", n, named) for n, named in enumerate(["tickets-", "labels-", "dlq-"])],
        *[(guarantee, 3, "consumer group") for guarantee in GUARANTEES],
        ("exactly-once", 4, "transactional ID"),
    ],
)
def test_each_missing_acl_stops_the_worker_and_is_named(secure, guarantee, without, named):
    kafka, error = run_worker(secure, guarantee, without)
    assert isinstance(error, StopError)
    assert named in str(error) and "docs/security.md" in str(error)
    assert group_lag(secure.broker.bootstrap, kafka.group, kafka.input_topic[0]) == 2


@pytest.mark.parametrize("guarantee", GUARANTEES)
@pytest.mark.parametrize(("without", "topic"), [(0, "tickets-"), (1, "labels-")])
def test_a_topic_that_may_only_be_seen_stops_the_worker(secure, guarantee, without, topic):
    kafka, error = run_worker(secure, guarantee, without, [("DESCRIBE", "TOPIC", f"{topic}*")])
    assert isinstance(error, StopError)
    assert "does not let this user use a topic" in str(error)
    assert group_lag(secure.broker.bootstrap, kafka.group, kafka.input_topic[0]) == 2


def test_creating_topics_needs_create(secure):
    user, name = secure.add_user(), unique()
    kafka = secure.as_user(user)
    secure.allow(user, *least_acls(kafka, "at-least-once"), ("READ", "TOPIC", name))
    cluster = Cluster(kafka)
    with pytest.raises(StopError, match="Grant Create"):
        cluster.create_topics([name], 1)
    secure.allow(user, ("CREATE", "TOPIC", name))
    cluster.create_topics([name], 1)
    assert cluster.partitions(name)
    assert cluster.max_message_bytes(name) is None


def test_status_needs_only_describe(secure, capsys):
    user = secure.add_user()
    kafka = secure.as_user(user)
    command = ["status", "--interval-s=0.1"]
    command += [flag for flag in flags(kafka) if not flag.startswith(("--output", "--dlq"))]
    assert main(command) == 1
    assert "does not let this user" in capsys.readouterr().err
    secure.allow(
        user, ("DESCRIBE", "GROUP", kafka.group), ("DESCRIBE", "TOPIC", *kafka.input_topic)
    )
    assert main(command) == 0


def test_the_acls_listed_for_the_other_commands_are_enough(secure, tmp_path, capsys):
    worked, _ = run_worker(secure, "at-least-once", until="end")
    tickets, labels, dlq = worked.input_topic[0], worked.output_topic, worked.dlq_topic
    (tmp_path / "one.jsonl").write_text(ticket(2)[1])
    group = [("DESCRIBE", "GROUP", worked.group)]
    journal = [(operation, "TOPIC", f"{dlq}.replays") for operation in ("CREATE", "READ", "WRITE")]
    transactions = [("WRITE", "TRANSACTIONAL_ID", f"{worked.group}-*")]
    write, read = [("WRITE", "TOPIC", tickets)], [("READ", "TOPIC", dlq), *group]
    of_dlq = f"--dlq-topic={dlq} --group={worked.group}"
    # The labels serve as corrections, since each has an ID and a label.
    of_corrections = f"--corrections-topic={labels} --group={worked.group}"
    joining = [("READ", "TOPIC", tickets), ("READ", "TOPIC", labels), *group]
    needs = {
        f"send {tmp_path}/one.jsonl --to={tickets}": write,
        f"tail --until=end --output-topic={labels} --group={worked.group}": [
            ("READ", "TOPIC", labels),
            *group,
        ],
        f"dlq list {of_dlq}": read,
        f"learn --out={tmp_path}/m --input-topic={tickets} {of_corrections}": joining,
        f"report --no-emerging --output-topic={labels} {of_corrections}": joining,
        f"dlq replay --to={tickets} --output-topic={labels} {of_dlq}": [
            *dict.fromkeys([*read, *joining]),
            *(*write, *journal, *transactions),
        ],
    }
    for command, grants in needs.items():
        user = secure.add_user()
        secure.allow(user, *grants)
        sign_in = [f for f in flags(secure.as_user(user)) if f.startswith(("--brokers", "--kafka"))]
        assert main([*command.split(), *sign_in]) == 0, capsys.readouterr().err
    assert len(read_topic(secure.broker.bootstrap, tickets)) == 4


@pytest.mark.parametrize(("without", "status"), [(None, 0), (0, 1), (1, 1), (2, 1)])
def test_the_least_acls_of_write_back(secure, without, status):
    user, plain = secure.add_user(), secure.broker.bootstrap
    kafka = secure.as_user(user)
    group = f"{kafka.group}.write-back"
    grants = [
        ("READ", "TOPIC", kafka.output_topic),
        ("WRITE", "TOPIC", kafka.dlq_topic),
        ("READ", "GROUP", group),
    ]
    secure.allow(user, *(grant for n, grant in enumerate(grants) if n != without))
    produce(plain, kafka.output_topic, [b'{"id": "..", "label": "billing"}'])  # needs no desk
    signed_in = [flag for flag in flags(kafka) if not flag.startswith("--input-topic")]
    own = ["--url=http://127.0.0.1:1/{id}", "--set=queue=label", "--until=end"]
    assert main(["write-back", *signed_in, *own]) == status
    assert group_lag(plain, group, kafka.output_topic) == status
    assert len(read_topic(plain, kafka.dlq_topic)) == 1 - status
