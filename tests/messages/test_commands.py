"""`send`, `tail` and `dlq`, and what they write, on real Kafka."""

import json
import time

import openpyxl
import pytest
from confluent_kafka import Producer

from tests.messages.helpers import PREDICTION, record, write_label
from tests.support.kafka import make_topic, produce, read_topic, unique
from tests.support.predictions import Row
from tests.support.raw_produce import produce_with_header_keys
from worker.cli import main
from worker.config.settings import KafkaSettings, MessageSettings
from worker.core.records import Rejection, Ticket
from worker.errors import StopError
from worker.files.samples import SAMPLE_TICKETS
from worker.kafka.client.cluster import Cluster
from worker.kafka.client.fetching import to_record
from worker.kafka.tools import reader, replay
from worker.messages.dead_letters import DeadLetterWriter
from worker.messages.decode import Decoder
from worker.messages.labels import LabelWriter

# From the tests of Kafka's own Utils.murmur2.
JAVA_HASHES = {"21": -973932308, "foobar": -790332482, "abc": 479470107}


@pytest.fixture
def run(brokers, capsys):
    def run(*words, status=0):
        assert main([*map(str, words), "--brokers", brokers]) == status, capsys.readouterr()
        return capsys.readouterr()

    return run


@pytest.fixture
def dlq(brokers, run):
    """Runs `dlq` on a new topic, which `dlq.add` fills."""
    topic = make_topic(brokers, "dlq", partitions=2)

    def dlq(*words, **options):
        return run("dlq", *words, "--dlq-topic", topic, **options)

    dlq.topic = topic
    dlq.add = lambda *letters: produce(brokers, topic, letters)
    return dlq


def letter(original, reason="invalid_json", stage="rejected", limit=1 << 20, at_ms=0, **settings):
    writer = DeadLetterWriter(MessageSettings(**settings), "workers")
    rejection = Rejection(reason, "Fix it.", f"T-{original.offset}", stage)
    key, value, headers = writer.letter(original, rejection, limit)
    return {"key": key, "value": value, "headers": headers, "timestamp": at_ms}


def records(brokers, topic, at_least=1):
    """A transaction's records become readable a moment after its commit has returned."""
    deadline = time.monotonic() + 30
    while len(found := read_topic(brokers, topic)) < at_least and time.monotonic() < deadline:
        pass
    return [to_record(message) for message in found]


def test_send_publishes_the_samples_unchanged_and_can_create_the_topic(brokers, run):
    topic = unique()
    assert "--create-topics" in run("send", "--sample", "--to", topic, status=1).err
    result = run("send", "--sample", "--input-topic", topic, "--create-topics")
    assert f"Sent 60 records to {topic}" in result.err
    sent = sorted(found.value for found in records(brokers, topic))
    assert sent == sorted(SAMPLE_TICKETS.read_bytes().splitlines())


def test_send_keys_by_id_as_java_does_and_keeps_to_its_rate(brokers, run, tmp_path):
    topic, path = make_topic(brokers, partitions=7), tmp_path / "export.csv"
    path.write_text("Ref;Body\n" + "".join(f"{key};Hi\n" for key in JAVA_HASHES))
    run("send", path, "--to", topic, "--id-field", "ref", "--text-field", "body", "--rate", 10)
    sent = {found.key.decode(): found for found in records(brokers, topic)}
    for key, signed in JAVA_HASHES.items():
        assert sent[key].partition == (signed & 0x7FFFFFFF) % 7
    decoder = Decoder(MessageSettings(id_field="ref", text_field=("body",)))
    assert decoder.decode(sent["abc"].key, sent["abc"].value) == Ticket("abc", "Hi")
    assert sent["abc"].timestamp_ms - sent["21"].timestamp_ms >= 100


def test_send_names_the_lines_that_are_too_large_and_sends_the_rest(brokers, run, tmp_path):
    topic, path = make_topic(brokers, config={"max.message.bytes": 50_000}), tmp_path / "t.jsonl"
    sizes = [5, 60_000, 5, 2_000_000, 5]
    path.write_text("".join(json.dumps({"text": "x" * size}) + "\n" for size in sizes))
    assert "(line 2, 4)" in run("send", path, "--to", topic, status=1).err
    assert [found.key[-2:] for found in records(brokers, topic)] == [b"-1", b"-3", b"-5"]


def test_files_with_no_ids_never_share_one_and_a_file_keeps_its_own(brokers, run, tmp_path):
    topic = make_topic(brokers)
    for name, last in (
        ("monday", "Late parcel"),
        ("tuesday", "Wrong size"),
        ("again", "Wrong size"),
    ):
        (path := tmp_path / f"{name}.csv").write_text(f"text\nThanks\n{last}\n")
        run("send", path, "--to", topic)
    keys = [found.key for found in records(brokers, topic, 6)]
    assert len(set(keys[:4])) == 4 and keys[2:4] == keys[4:]


def test_a_workbooks_sheets_share_no_id(brokers, run, tmp_path):
    topic, book = make_topic(brokers), openpyxl.Workbook()
    for name in ("May", "June"):
        sheet = book.create_sheet(name)
        sheet.append(["text"])
        sheet.append([f"My parcel from {name} is late"])
    book.save(path := tmp_path / "tickets.xlsx")
    for name in ("May", "June"):
        run("send", path, "--to", topic, "--sheet", name)
    assert len({found.key for found in records(brokers, topic, 2)}) == 2


def test_tail(brokers, run):
    topic, ticket = make_topic(brokers), Ticket("\x1b[2Ja", "Hi")
    prediction = PREDICTION._replace(heads={"mood": Row([("sad", 0.8)])})
    label = write_label(
        LabelWriter(MessageSettings(min_confidence=1)), record(), ticket, prediction
    )
    produce(brokers, topic, [(label.key, label.value), b"[not a label]", (b"gone", None)])
    tail = ("tail", "--output-topic", topic)
    lines = run(*tail, "--limit", 2).out.splitlines()
    assert lines == [label.value.decode(), '{"id":"gone","deleted":true}']
    first, second = run(*tail, "--until", "end", "--no-json").out.splitlines()
    shown = "[2Ja billing 97% mood=sad en needs review (low confidence)"
    assert " ".join(first.split()[2:]) == shown
    assert second.split()[2:] == ["gone", "(deleted)"]
    assert run(*tail, "--until", "end", "--start-from", "latest").out == ""
    produce(brokers, topic, [b'{"schema":2}'])
    assert "newer release" in run(*tail, "--until", "end", status=1).err


def test_a_topic_that_is_empty_or_of_another_kind_is_named(brokers, run, tmp_path):
    topic, saved = make_topic(brokers), tmp_path / "fix.jsonl"
    tail = ("tail", "--until", "end", "--output-topic", topic)
    assert "no labels" in run(*tail).err
    produce(brokers, topic, [b'{"id":1,"text":"Hi"}'] * 3)
    out, err = run(*tail, status=1)
    assert not out and err.count("not labels") == 1 and "Check --output-topic" in err
    for action in (["list"], ["export", saved]):
        out, err = run("dlq", *action, "--dlq-topic", topic, status=1)
        assert not out and "Check --dlq-topic" in err and not saved.exists()


def test_reading_stops_at_the_ends_that_it_first_saw(brokers):
    topic, kafka = make_topic(brokers, partitions=2), KafkaSettings(brokers=brokers)
    producer = Producer({"bootstrap.servers": brokers, "transactional.id": unique()})
    producer.init_transactions(60)
    producer.list_topics(topic, 60)
    for value, end in ((b"kept", "commit"), (b"aborted", "abort")):
        producer.begin_transaction()
        for partition in (0, 1):
            producer.produce(topic, value, partition=partition)
        producer.flush(60)
        getattr(producer, f"{end}_transaction")(60)
    records(brokers, topic, 2)
    reading = reader.read_topic(Cluster(kafka), topic)
    first = next(reading)
    produce(brokers, topic, [{"value": b"late", "partition": n} for n in (0, 1)])
    assert [found.value for found in (first, *reading)] == [b"kept", b"kept"]


def test_a_header_key_that_is_not_utf8(brokers):
    topic = make_topic(brokers)
    sound = [("a", None), ("b", b"\xc3")]
    # The interpreter checks less once a call is warm, as it is in any running worker.
    produce(brokers, topic, [{"value": b"v", "headers": sound}] * 200)
    produce_with_header_keys(brokers, topic, b"v", [b"a", b"\xff\xfe", b"c"])
    *_, good, odd = records(brokers, topic)
    assert (odd.value, odd.headers, odd.headers_dropped) == (b"v", None, True)
    assert (good.headers, good.headers_dropped) == (sound, False)
    assert ("dlq.headers_dropped", b"true") in letter(odd)["headers"]


def test_the_broker_takes_a_dead_letter_that_was_cut_to_its_limit(brokers):
    topic = make_topic(brokers, config={"max.message.bytes": 5000})
    produce(brokers, topic, [letter(record(b"v" * 9000, b"k", [("h", b"x")] * 20), limit=5000)])
    assert 4000 < len(records(brokers, topic)[0].value) < 5000


def test_list_counts_and_filters(dlq):
    hour_ago_ms = int(time.time() - 3600) * 1000
    dlq.add(
        letter(record(b"secret", offset=1), at_ms=hour_ago_ms),
        letter(record(b"secret", offset=2)),
        letter(record(b"secret", offset=3), "inference_failed", "failed"),
    )

    def ids(*filters):
        lines = dlq("list", "--json", *filters).out.splitlines()
        return sorted(json.loads(line)["id"] for line in lines)

    shown = dlq("list").out
    assert "2  invalid_json" in shown
    assert "ID T-3  from tickets:3:3" in shown
    assert "secret" not in shown
    assert "3  in all" in dlq("list", "--limit", 0).out
    assert ids("--reason", "invalid_json") == ["T-1", "T-2"]
    assert ids("--stage", "failed") == ["T-3"]
    assert ids("--id", "T-1", "--id", "T-3", "--since", "10m") == ["T-3"]
    assert ids("--until", "10m") == ["T-1"]
    assert "2 invalid_json" in dlq("list", "--reason", "typo").err


def test_replay_sends_the_original_once_whatever_the_filters(brokers, dlq):
    target, other = make_topic(brokers), make_topic(brokers)
    original = record(b"\xff\0", b"\0k", [("a", None), ("b", b"\xc3")], offset=1)
    twice = letter(original)  # as after a crash under at-least-once
    dlq.add(twice, twice, letter(record(None, b"\xff", offset=2), "missing_id"))

    rehearsal = dlq("replay", "--to", target, "--dry-run")
    assert "Would replay 2" in rehearsal.out
    assert Cluster(KafkaSettings(brokers=brokers)).describe(f"{dlq.topic}.replays") is None

    assert "Replayed 1" in dlq("replay", "--to", target, "--reason", "invalid_json").out
    assert "Replayed 1" in dlq("replay", "--to", target).out
    assert "Passed over 3" in dlq("replay", "--to", target).out
    first, second = records(brokers, target, 2)
    assert (first.key, first.value, second.value) == (original.key, original.value, None)
    assert first.headers == [
        *original.headers,
        ("replay.topic", b"tickets"),
        ("replay.partition", b"3"),
        ("replay.offset", b"1"),
        ("replay.timestamp_ms", b"1700000000000"),
        ("replay.count", b"1"),
    ]
    assert "Would replay 2" in dlq("replay", "--to", other, "--dry-run").out
    assert "Would replay 2" in dlq("replay", "--to", target, "--again", "--dry-run").out


def test_replay_refuses_what_it_cannot_send_whole_or_has_sent_too_often(brokers, dlq):
    target = make_topic(brokers, config={"max.message.bytes": 5000})
    returned = [("replay.offset", b"99"), ("replay.count", b"2")]
    dlq.add(
        letter(record(b"x" * 3000, offset=1), limit=2000),
        letter(record(b"x", offset=2), dlq_payload="none"),
        letter(record(b"x" * 6000, offset=3)),
        letter(record(b"x", headers=[("replay.count", b"3")], offset=4)),
        b"from some other program",
        letter(record(b"sound", headers=returned, offset=5)),
    )
    refusals = dlq("replay", "--to", target, status=1).err
    for cause in ("cut to fit", "--dlq-payload none", "max.message", "--max-replays", "not a dead"):
        assert cause in refusals
    [sent] = records(brokers, target)
    assert (sent.value, sent.headers) == (b"sound", [returned[0], ("replay.count", b"3")])
    assert "not a topic for tickets" in dlq("replay", "--to", dlq.topic, status=2).err


def test_a_replay_that_dies_midway_repeats_nothing(brokers, dlq, monkeypatch):
    target = make_topic(brokers)
    dlq.add(*(letter(record(b"%d" % n, offset=n)) for n in range(1200)))

    class Dying(Producer):
        commits = 0

        def commit_transaction(self, timeout):
            self.commits += 1
            if self.commits == 2:
                self.flush(timeout)
                raise StopError("died")
            super().commit_transaction(timeout)

        def abort_transaction(self, timeout):
            """A killed process leaves its transaction open."""

    with monkeypatch.context() as patch:
        patch.setattr(replay, "Producer", Dying)
        assert "Replayed 500" in dlq("replay", "--to", target, status=1).out
    assert "Replayed 700" in dlq("replay", "--to", target).out
    assert sorted(int(found.value) for found in records(brokers, target, 1200)) == list(range(1200))


def test_export_mend_and_send(brokers, dlq, run, tmp_path):
    target, path = make_topic(brokers), tmp_path / "fix.jsonl"
    dlq.add(letter(record(b'{"text":"caf\xe9"}', b"T-1", [("traceparent", b"00")])))
    dlq("export", path)
    assert "Name a new file" in dlq("export", path, status=2).err
    path.write_text(path.read_text().replace("\\udce9", "é"), encoding="utf-16")
    run("send", path, "--to", target)
    [sent] = records(brokers, target)
    assert Decoder(MessageSettings()).decode(sent.key, sent.value) == Ticket("T-1", "café")
    assert {("traceparent", b"00"), ("replay.count", b"1")} <= set(sent.headers)


def test_an_exported_letter_with_no_id_is_not_given_its_line_number(brokers, dlq, run, tmp_path):
    target, path = make_topic(brokers), tmp_path / "fix.jsonl"
    dlq.add(letter(record(b'{"text":"no ID"}')))
    dlq("export", path)
    run("send", path, "--to", target)
    assert [sent.key for sent in records(brokers, target)] == [None]
