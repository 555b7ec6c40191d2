import subprocess
import sys

import pytest

from worker.config.settings import KafkaSettings
from worker.errors import UsageError
from worker.kafka.client.config import ALIASES, canonical, client_config, kinds_taking


def config(kind, *properties, defaults={}, required={}, **settings):  # noqa: B006
    kafka = KafkaSettings(kafka_property=properties, **settings)
    return client_config(kind, kafka, defaults, required)


def refusal(*properties, kind="producer", **options):
    with pytest.raises(UsageError) as refused:
        config(kind, *properties, **options)
    return str(refused.value)


def test_our_tables_match_the_installed_librdkafka():
    show = (
        "import ctypes, confluent_kafka.cimpl as c;"
        "out = ctypes.CDLL(None).fdopen; out.restype = ctypes.c_void_p;"
        "ctypes.CDLL(c.__file__).rd_kafka_conf_properties_show(ctypes.c_void_p(out(1, b'w')))"
    )
    table = subprocess.run([sys.executable, "-c", show], capture_output=True, text=True).stdout
    rows = [[cell.strip() for cell in line.split("|")] for line in table.splitlines()]
    rows = [row for row in rows if len(row) > 5 and row[1] in ("*", "C", "P")]
    assert len(rows) > 150
    expected = {"C": ("consumer",), "P": ("producer",), "*": ("consumer", "producer", "admin")}
    for name, scope, *_, description in rows:
        if not name.endswith(("_cb", "_cmp")):
            assert kinds_taking(canonical(name)) == expected[scope], name
        if "Alias for `" in description:
            assert canonical(name) == canonical(description.split("`")[1]), name
    assert {*ALIASES, *ALIASES.values()} <= {row[0] for row in rows}


def test_each_property_reaches_the_clients_that_have_it():
    given = ("linger.ms=7", "fetch.min.bytes=9", "client.rack=a", "producer.client.rack=b")
    names = ("linger.ms", "fetch.min.bytes", "client.rack")
    assert [config("producer", *given).get(name) for name in names] == ["7", None, "b"]
    assert [config("consumer", *given).get(name) for name in names] == [None, "9", "a"]
    assert [config("admin", *given).get(name) for name in names] == [None, None, "a"]


def test_an_alias_overrides_the_callers_default():
    found = config("producer", "queue.buffering.max.ms=50", defaults={"linger.ms": 1})
    assert found["linger.ms"] == "50"
    assert "queue.buffering.max.ms" not in found


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("session.timeout.ms=9000", 60_000),
        ("session.timeout.ms=90000", 90_000),
        ("max.poll.interval.ms=50000", "50000"),
    ],
)
def test_the_default_poll_interval_is_never_under_the_session_timeout(given, expected):
    found = config("consumer", given, defaults={"max.poll.interval.ms": 60_000})
    assert found["max.poll.interval.ms"] == expected


def test_admin_signs_in_as_the_consumer_unless_told_otherwise():
    given = ("security.protocol=SASL_SSL", "sasl.mechanism=PLAIN", "sasl.password=some-password")
    assert config("admin", *given, "consumer.sasl.username=r")["sasl.username"] == "r"
    both = ("admin.sasl.username=a", "consumer.sasl.username=r")
    assert config("admin", *given, *both)["sasl.username"] == "a"


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ("enable.auto.commit=true", "tickets lost"),
        ("consumer.auto.commit.enable=1", "tickets lost"),
        ("acks=1", "could be lost"),
        ("producer.topic.request.required.acks=0", "could be lost"),
        ("enable.idempotence=FALSE", "repeat or reorder"),
        ("isolation.level=read_uncommitted", "aborted"),
        ("delivery.report.only.error=true", "confirmed"),
        ("partitioner=random", "out of order"),
        ("topic.auto.offset.reset=earliest", "--start-from"),
        ("group.id=mine", "--group"),
        ("transactional.id=mine", "--guarantee"),
        ("producer.bootstrap.servers=127.0.0.1:1", "--brokers"),
        ("test.mock.num.brokers=1", "cannot be set"),
        ("error_cb=x", "cannot be set"),
        ("lingerms=1", "no such property"),
        ("linger.ms=soon", "Invalid value"),
        ("consumer.linger.ms=1", "only a producer"),
        ("max.in.flight=9", "<= 5"),
        ("retries=0", "retries"),
        ("sasl.username=me", "security.protocol=SASL_SSL"),
        ("ssl.ca.location=ca.pem", "security.protocol=SSL"),
        ("sasl.jaas.config=a login module", "JAAS"),
    ],
)
def test_refusals_give_their_reason(given, reason):
    assert reason in refusal(given)


@pytest.mark.parametrize(
    "given",
    ["acks=-1", "enable.auto.commit=False", "enable.idempotence=1", "group.instance.id=pod-0"],
)
def test_safe_values_are_taken(given):
    name, value = given.split("=")
    assert config(kinds_taking(name)[0], given)[name] == value


def test_what_the_caller_requires_cannot_be_contradicted():
    required = {"enable.partition.eof": True}
    assert (
        config("consumer", "enable.partition.eof=true", required=required).items()
        >= required.items()
    )
    assert "needs" in refusal("enable.partition.eof=false", kind="consumer", required=required)


def test_the_new_group_protocol_drops_our_defaults_but_not_the_users():
    defaults = {"session.timeout.ms": 9000, "partition.assignment.strategy": "cooperative-sticky"}
    assert (
        not defaults.keys()
        & config("consumer", "group.protocol=consumer", defaults=defaults).keys()
    )
    both = ("group.protocol=consumer", "session.timeout.ms=9000")
    assert "session.timeout.ms" in refusal(*both, kind="consumer")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_providers_file_works_as_saved(tmp_path, encoding, newline):
    lines = [
        "# Required",
        "bootstrap.servers=127.0.0.1:1",
        "",
        "  security.protocol = SASL_SSL ",
        "! older comment",
        "sasl.mechanisms: PLAIN",
        "sasl.username=me",
        'sasl.password="pä#ss=wo:rd=="',
    ]
    path = tmp_path / "client.properties"
    path.write_bytes(newline.join(lines).encode(encoding))
    found = config("producer", "sasl.username=you", kafka_config=str(path))
    names = ("bootstrap.servers", "security.protocol", "sasl.mechanism", "sasl.username")
    assert [found[name] for name in names] == ["127.0.0.1:1", "SASL_SSL", "PLAIN", "you"]
    assert found["sasl.password"] == "pä#ss=wo:rd=="


def test_two_different_broker_lists_are_refused():
    assert "different" in refusal("bootstrap.servers=127.0.0.1:1", brokers="127.0.0.1:2")


def test_a_missing_certificate_is_named():
    assert "ssl.ca.location" in refusal("security.protocol=SSL", "ssl.ca.location=/no/such.pem")


def test_a_misplaced_secret_is_not_repeated(tmp_path):
    path = tmp_path / "client.properties"
    path.write_text("# comment\nhunter2\n")
    messages = [
        refusal("hunter2"),
        refusal("security.protocol=SASL_SSL,sasl.password=hunter2"),
        refusal("debug=broker,sasl.password=hunter2"),
        refusal("sasl.pasword=hunter2"),
        refusal(kafka_secret=("sasl.password=hunter2",)),
        refusal(kafka_config=str(path)),
    ]
    assert "line 2" in messages[-1]
    assert not any("hunter2" in message for message in messages)
