"""`incidents` with the built-in model, on real Kafka."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from tests.support.kafka import make_topics, produce, read_topic, unique
from tests.support.operations import flags
from tests.support.rig import wait_until
from tests.support.schemas import validator
from worker.cli import main
from worker.config.commands import IncidentsOptions
from worker.config.settings import Settings, TelemetrySettings
from worker.kafka.client.cluster import Cluster
from worker.kafka.tools.reader import TopicReader
from worker.reports.incidents import IncidentWatch

ASKS = ("where is my {}", "cancel my {}", "I was charged twice for the {}", "love the new {}")
THINGS = ("order", "parcel", "plan", "sofa", "ticket", "jacket", "lamp", "booking", "gift card")
FAULTS = ("crashes", "freezes", "closes", "shuts down", "goes black")
WHENS = ("on start", "when I open it", "since the update", "at login", "on my phone", "every time")
OUTAGE = [f"Good morning, the app {fault} {when}" for when in WHENS for fault in FAULTS]


class Desk:
    def __init__(self, brokers):
        self.kafka, self.incidents_topic = make_topics(brokers, 3), unique()
        self.rng, self.sent = random.Random(0), 0
        self.time_ms = int(time.time() - 600) * 1000

    def send(self, usual, outage=()):
        texts = [self.rng.choice(ASKS).format(self.rng.choice(THINGS)) for _ in range(usual)]
        texts = self.rng.sample([*texts, *outage], usual + len(outage))
        records = []
        for text in texts:
            self.sent += 1
            key = f"{'outage' if text in OUTAGE else 'usual'}-{self.sent}"
            value = json.dumps({"id": key, "text": text})
            records.append({"key": key, "value": value, "timestamp": self.time_ms + self.sent})
        produce(self.kafka.brokers, self.kafka.input_topic[0], records)
        return records

    @contextmanager
    def watched(self):
        options = IncidentsOptions(incidents_topic=self.incidents_topic)
        settings = Settings(kafka=self.kafka, telemetry=TelemetrySettings(http_port=0))
        watch = IncidentWatch(options, settings, stop := threading.Event())
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(watch.run)
            try:
                yield watch.metrics.total
            finally:
                stop.set()
                running.result()

    def written(self):
        records = read_topic(self.kafka.brokers, self.incidents_topic)
        found = [json.loads(record.value()) for record in records]
        for record, incident in zip(records, found, strict=True):
            validator("incident").validate(incident)
            assert record.key().decode() == incident["id"]
        return found


def test_an_incident_opens_once_grows_through_a_restart_and_closes(brokers):
    desk = Desk(brokers)
    usual = desk.send(300)
    with desk.watched() as total:
        wait_until(lambda: total("incidents_watched_total") == 300)
        edited = usual[0] | {"value": json.dumps({"id": usual[0]["key"], "text": "I was robbed"})}
        produce(brokers, desk.kafka.input_topic[0], [b"{", *[edited] * 30])
        desk.send(40, OUTAGE[:20])
        wait_until(lambda: total("incidents_open") and total("incidents_watched_total") == 360)
    first = desk.written()[0]
    assert first["state"] == "open" and 300 < first["started_ms"] - desk.time_ms < 315
    assert "app" in first["words"] and "morning" not in first["words"]
    assert max(first["labels"], key=first["labels"].get) == "technical"

    desk.send(20, OUTAGE[20:])
    with desk.watched() as total:
        wait_until(lambda: total("incidents_open") and total("incidents_watched_total"))
        desk.send(120)
        wait_until(lambda: not total("incidents_open"))
        assert total("incidents_opened_total") == 0
    *_, last = written = desk.written()
    assert (last["state"], {incident["id"] for incident in written}) == ("closed", {first["id"]})
    assert 27 <= last["tickets"] == len(set(last["ids"])) == sum(last["labels"].values())
    assert all(key.startswith("outage") for key in last["ids"])

    desk.send(8, OUTAGE[:2])
    with desk.watched() as total:
        wait_until(lambda: total("incidents_watched_total") >= 10)
    assert desk.written() == written


def test_a_sample_is_bounded_and_spread_over_time_and_partitions(brokers):
    kafka = make_topics(brokers, 2)
    records = [{"value": b"x", "partition": int(n % 4 == 0)} for n in range(8000)]
    produce(brokers, topic := kafka.input_topic[0], records)
    with closing(TopicReader(Cluster(kafka), [topic], "end")) as reader:
        ends = reader.offsets("end")
        found, taken, skipped = reader.sample({}, ends, 300)
        places = {(record.partition, record.offset) for record in found}
        assert (len(places), taken + skipped) == (taken, 8000)
        assert taken == pytest.approx(300, abs=8)
        assert sum(partition for partition, _ in places) == pytest.approx(75, abs=4)
        assert {offset // 1500 for partition, offset in places if not partition} == {0, 1, 2, 3}
        found, _, skipped = reader.sample({(topic, 0): 5990, (topic, 1): 2000}, ends, 300)
        assert ([record.offset for record in found], skipped) == ([*range(5990, 6000)], 0)


def test_it_will_not_write_among_the_workers_records(brokers, capsys):
    kafka = make_topics(brokers)
    given = [flag for flag in flags(kafka) if not flag.startswith("--dlq")]
    assert main(["incidents", *given, f"--incidents-topic={kafka.output_topic}"]) == 2
    assert "Name another" in capsys.readouterr().err
    assert main(["incidents", f"--brokers={brokers}", f"--input-topic={unique()}"]) == 1
