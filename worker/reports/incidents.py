"""`incidents`: follows the tickets, and writes a record when many are about one thing."""

import hashlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import UTC, datetime
from typing import Literal

import msgspec
import numpy as np
from confluent_kafka import KafkaError, Producer

from worker.config.commands import IncidentsOptions
from worker.config.settings import Settings
from worker.core.records import Record, Rejection, Ticket
from worker.engines.load import load_classifier
from worker.errors import RetryError, StopError, UsageError
from worker.kafka.client.cluster import ERASABLE, Cluster, failure, stopping
from worker.kafka.client.config import client_config
from worker.kafka.client.reading import as_the_worker_reads
from worker.kafka.tools.reader import Offsets, TopicReader, read_topic
from worker.messages.decode import Decoder
from worker.metrics import IncidentMetrics
from worker.models.model import open_model
from worker.reports.keywords import Vocabulary
from worker.reports.surges import (
    FOR_AN_ALARM,
    HISTORY,
    HISTORY_MS,
    NEWEST,
    Detector,
    Embeddings,
    Sighting,
    Surge,
    plain_encoder,
)
from worker.runtime.health import serving

_log = logging.getLogger("worker")

LONGEST_ONSET_MS = 3 * 24 * 3600 * 1000
_CATCH_UP_MS = 3600 * 1000  # at a start, older tickets are only history
_LOOK_EVERY_S, _RETRY_S = 1, 5
_STUCK_AFTER_S = 300
_CHUNK = 200  # tickets
_KEPT_CHARS = 2000
_MOST_IDS = 100
_GROWTH, _REWRITE_S = 1.25, 30  # an incident is written again after either
_QUIET_S, _QUIET_GAPS = 600, 20  # with no traffic to show that it is over, it closes after both


class Incident(msgspec.Struct, kw_only=True):
    schema: Literal[1] = 1
    id: str
    state: Literal["open", "closed"] = "open"
    started_ms: int
    tickets: int = 0
    ids: list[str] = []
    words: list[str] = []
    labels: dict[str, int] = {}


class _Resume(msgspec.Struct):
    """A header on each record, from which a new process goes on."""

    direction: bytes
    threshold: float
    share: float
    usual_share: float
    mean_gap_s: float
    offsets: list[tuple[str, int, int]]


class _Tracked:
    def __init__(self, incident: Incident, mean_gap_s: float = 0) -> None:
        self.incident, self.mean_gap_s = incident, mean_gap_s
        self.labels = Counter[str](incident.labels)
        self.joined_s = self.written_s = time.monotonic()


class IncidentWatch:
    """`run` blocks until `stop` is set."""

    def __init__(
        self, options: IncidentsOptions, settings: Settings, stop: threading.Event
    ) -> None:
        self.stop, self.metrics = stop, IncidentMetrics()
        self._topic, self._rate = options.incidents_topic, options.sample_rate
        kafka = settings.kafka
        if self._topic in (*settings.input_topics, *kafka.written_topics):
            raise UsageError(f"--incidents-topic {self._topic} is the worker's. Name another.")
        self._cluster = cluster = Cluster(kafka)
        cluster.require_topics(settings.input_topics)
        cluster.create({self._topic: ERASABLE}, partitions=1)
        told = as_the_worker_reads(settings, cluster, lambda notes: _log.info("%s", *notes))
        self._settings = settings = told or settings
        model = open_model(settings.model)
        self._embed = plain_encoder(model, settings.model)
        self._decoder = Decoder(settings.messages, model.cleaning, trained_on=model.text_fields)
        self._classifier = load_classifier(settings.model)
        self._detector = Detector(FOR_AN_ALARM, LONGEST_ONSET_MS)
        self._tracked: dict[Surge, _Tracked] = {}
        self._offsets: Offsets = {}
        self._refusals: list[KafkaError] = []
        self._moved_s, self._is_ready = time.monotonic(), False
        self._producer = Producer(client_config("producer", kafka, {"delivery.timeout.ms": 0}))

    def run(self) -> None:
        topics = self._settings.input_topics
        probes = self._problem, lambda: None if self._is_ready else "reading history"
        with (
            serving(self._settings.telemetry, self.metrics.registry, *probes),
            closing(TopicReader(self._cluster, topics, "end")) as reader,
        ):
            self._read_history(reader)
            self._is_ready = True
            _log.info("Ready", extra={"history": len(self._detector.history)})
            self._follow(reader)
        with stopping(f"write to {self._topic}"):
            if self._producer.flush(10):
                raise StopError(f"Kafka did not take the last record for {self._topic}.")

    def _problem(self) -> str | None:
        silent_s = time.monotonic() - self._moved_s
        return f"nothing has moved for {silent_s:.0f} s" if silent_s > _STUCK_AFTER_S else None

    def _read_history(self, reader: TopicReader) -> None:
        """What was watched before is not watched again, so nothing is announced twice."""
        now_ms, ends = int(time.time() * 1000), reader.offsets("end")
        self._offsets = reader.offsets(now_ms - _CATCH_UP_MS)
        earlier = self._restore(ends)
        for days in (1, 8, 64, 100_000):  # a quiet desk needs more weeks
            firsts = reader.offsets(now_ms - days * HISTORY_MS)
            if sum(self._offsets.values()) - sum(firsts.values()) >= NEWEST:
                break
        records, _, _ = reader.sample(firsts, self._offsets, HISTORY - NEWEST)
        for chunk, rows in self._embedded(self._sightings(records, 1)):
            self._detector.remember(chunk, rows)
            for surge in earlier:
                for ticket, is_alike in zip(chunk, surge.covers(rows), strict=True):
                    if is_alike and ticket.time_ms >= surge.started_ms:
                        ticket.surge = surge

    def _restore(self, ends: Offsets) -> list[Surge]:
        """The latest surges that were written. Those that are open are followed again."""
        latest: dict[str, tuple[Incident, _Resume]] = {}
        for record in read_topic(self._cluster, self._topic):
            try:
                incident = msgspec.json.decode(record.value or b"", type=Incident)
                header = dict(record.headers or ()).get("resume") or b""
                latest[incident.id] = incident, msgspec.json.decode(header, type=_Resume)
            except msgspec.DecodeError:
                _log.warning(
                    "Passing over a record that is no incident", extra={"at": record.place}
                )
        surges, width = [], self._embed(["hello"]).shape[1]
        for incident, resume in latest.values():
            for topic, number, offset in resume.offsets:
                if offset <= ends.get(place := (topic, number), -1):  # else the topic is a new one
                    self._offsets[place] = max(self._offsets.get(place, 0), offset)
            # Under another encoder nothing is alike, and it closes.
            direction = np.resize(np.frombuffer(resume.direction, "<f4"), width)
            outline = direction, resume.threshold, resume.share, resume.usual_share
            surges.append(surge := Surge(*outline, incident.started_ms, incident.state == "open"))
            if surge.is_open:
                self._detector.surges.append(surge)
                self._tracked[surge] = _Tracked(incident, resume.mean_gap_s)
        return surges

    def _follow(self, reader: TopicReader) -> None:
        allowance, looked_s = float(HISTORY), time.monotonic()  # a token bucket
        while not self.stop.is_set():
            self._moved_s = now = time.monotonic()
            allowance, looked_s = min(HISTORY, allowance + self._rate * (now - looked_s)), now
            try:
                ends = reader.offsets("end") if allowance >= 1 else self._offsets
                records, taken, skipped = reader.sample(self._offsets, ends, max(0, int(allowance)))
                tickets = self._sightings(records, 1 + skipped / max(1, taken))
            except (StopError, RetryError) as error:
                _log.warning("Cannot read the tickets; trying again", extra={"error": str(error)})
                self.metrics.failures.inc()
                self.stop.wait(_RETRY_S)
            else:
                self._offsets, allowance = ends, allowance - taken
                self.metrics.skipped_records.inc(skipped)
                for chunk, rows in self._embedded(tickets):
                    self._detector.watch(chunk, rows)
                    self.metrics.watched.inc(len(chunk))
                    self._announce()
                self._announce()
            self.stop.wait(_LOOK_EVERY_S)

    def _sightings(self, records: Iterable[Record], weight: float) -> list[Sighting]:
        """Oldest first. A ticket's later events do not count again."""
        now_ms, known = int(time.time() * 1000), {ticket.id for ticket in self._detector.history}
        tickets, refused = [], []
        for record, content in self._decoder.each(records):
            if isinstance(content, Rejection):
                refused.append(content.detail)
            elif isinstance(content, Ticket) and content.id not in known:
                known.add(content.id)
                time_ms = min(record.timestamp_ms or now_ms, now_ms)
                tickets.append(Sighting(content.id, time_ms, content.text[:_KEPT_CHARS], weight))
        if len(refused) > 5 + len(tickets):
            _log.warning("Most records cannot be read as tickets", extra={"detail": refused[0]})
        return sorted(tickets, key=lambda ticket: ticket.time_ms)

    def _embedded(self, tickets: list[Sighting]) -> Iterator[tuple[list[Sighting], Embeddings]]:
        while tickets and not self.stop.is_set():
            self._moved_s = time.monotonic()
            chunk, tickets = tickets[:_CHUNK], tickets[_CHUNK:]
            yield chunk, self._embed([ticket.text for ticket in chunk])

    def _announce(self) -> None:
        for surge in list(self._detector.surges):
            if surge not in self._tracked:
                start = datetime.fromtimestamp(surge.started_ms / 1000, UTC)
                tag = hashlib.sha256(surge.direction.tobytes()).hexdigest()[:4]
                incident = Incident(id=f"{start:%Y%m%dT%H%M}-{tag}", started_ms=surge.started_ms)
                self._tracked[surge] = _Tracked(incident)
                self.metrics.opened.inc()
            tracked, now = self._tracked[surge], time.monotonic()
            if surge.joined:
                self._count(surge, tracked)
            if now - tracked.joined_s > max(_QUIET_S, _QUIET_GAPS * tracked.mean_gap_s):
                surge.is_open = False
            written, tickets = tracked.incident.tickets, round(tracked.labels.total())
            is_due = tickets >= _GROWTH * written or now - tracked.written_s >= _REWRITE_S
            if tickets > written and is_due:
                self._write(surge, tracked)
            if not surge.is_open:
                tracked.incident.state = "closed"
                self._write(surge, self._tracked.pop(surge))
                self._detector.surges.remove(surge)
        self.metrics.open.set(len(self._tracked))
        with stopping(f"write to {self._topic}"):
            self._producer.poll(0)
        if self._refusals:
            raise failure(self._refusals[0], f"write to {self._topic}")

    def _count(self, surge: Surge, tracked: _Tracked) -> None:
        joined, surge.joined = surge.joined, []
        incident, model = tracked.incident, self._classifier
        labels = model.predict(model.encode([ticket.text for ticket in joined])).names[0]
        for ticket, label in zip(joined, labels, strict=True):
            tracked.labels[label] += ticket.weight  # type: ignore[assignment]
        incident.ids = [*incident.ids, *(ticket.id for ticket in joined)][:_MOST_IDS]
        tracked.joined_s = time.monotonic()
        tracked.mean_gap_s = (joined[-1].time_ms - surge.started_ms) / 1000 / tracked.labels.total()

    def _write(self, surge: Surge, tracked: _Tracked) -> None:
        incident, history = tracked.incident, self._detector.history
        own = Vocabulary(ticket.text for ticket in history if ticket.surge is surge)
        rest = Vocabulary(ticket.text for ticket in history if ticket.surge is not surge)
        if not incident.tickets or not surge.is_open:
            _log.warning("An incident is %s", incident.state, extra={"incident": incident.id})
        incident.words = own.keywords(rest) or incident.words
        incident.tickets, tracked.written_s = round(tracked.labels.total()), time.monotonic()
        incident.labels = {label: round(count) for label, count in tracked.labels.most_common()}
        offsets = [(*place, offset) for place, offset in self._offsets.items()]
        outline = surge.direction.astype("<f4").tobytes(), surge.threshold
        resume = _Resume(*outline, surge.share, surge.usual_share, tracked.mean_gap_s, offsets)
        with stopping(f"write to {self._topic}"):
            self._producer.produce(
                self._topic,
                msgspec.json.encode(incident),
                incident.id,
                headers={"resume": msgspec.json.encode(resume)},
                on_delivery=lambda error, _: self._refusals.extend([error] if error else []),
            )
