"""The loop: read, prepare, batch, infer, send. The coordinator decides; this carries it out."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress, count
from typing import Protocol, TypeVar

from worker.config.settings import Settings
from worker.core.coordinator import Coordinator, runs_alone
from worker.core.ledger import PartitionLedgers
from worker.core.records import (
    Classifier,
    DecodedChunk,
    Encoded,
    Job,
    Predictions,
    Prepared,
    Record,
    Rejection,
    failures_of,
    joined,
    picker,
)
from worker.core.scheduler import MicroBatch, Scheduler
from worker.errors import (
    DeviceError,
    RetryError,
    SlowDownError,
    StalledError,
    describe_without_text,
)
from worker.messages.decode import Decoder
from worker.metrics import Metrics
from worker.runtime.health import Health, Work
from worker.runtime.limits import SENT_MULTIPLE, Governor, default_in_flight_limit
from worker.runtime.observer import Failure, Observer
from worker.text.language import languages_of
from worker.threads import Mailbox, Shutdown, Threads

_log = logging.getLogger("worker")

# A consumer cannot be waited on together with the mailbox, so a busy loop looks at it this often.
_BUSY_TURN_S = 0.004
# With one lane and no room on the device a new ticket could not start, and looking costs CPU.
FULL_TURN_S = 0.016
_IDLE_TURN_S = 0.05
# A read or a write costs the worker and the broker about the same for six records as for sixty.
# So behind a backlog the loop leaves Kafka alone for this share of the time that tickets wait.
_REST_SHARE = 1 / 8
_REPORT_EVERY_S = 0.5
# The tokenizer gains from many records at once, and the next stage from getting some soon.
_PREPARE_AT_ONCE = 512
# A passing fault should not end the process, so the probe gets a few chances.
_PROBE_PAUSES_S = (0.0, 0.2, 1.0)
_BURST_S = 0.1  # of --max-rate
_MAX_BACKOFF_S = 5.0
_NO_TOKENS = Encoded((), False)
_KNOWN_GOOD = ["Hello, where is my order?"]

T = TypeVar("T")


class Source(Protocol):
    topic: str

    def read(self, limit: int, wait_s: float) -> list[Job]:
        """Up to `limit` new records, entered in their ledgers. Called often, also with 0."""

    def exhausted(self) -> bool:
        """Whether nothing more will come."""


class Pipeline:
    """Make it, `start` it with a model, and go through its `turns`."""

    coordinator: Coordinator
    governor: Governor

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.mailbox, self.shutdown = Mailbox(), Shutdown()
        self.health = Health(settings.run.inference_timeout_s)
        self.observer = Observer(metrics, settings)
        self.preparer = Preparer(settings, metrics, self.health)
        self._settings = settings
        self._device = Threads("inference", self.mailbox, 0)
        self._intakes: dict[str, _Intake] = {}  # by topic
        self._allowed = 1.0  # records, by --max-rate
        self._report_at_s = self._exchanged_s = self._read_s = 0.0
        self._has_lanes = len(settings.batching.lanes()) > 1
        some_go_first = self._has_lanes or settings.messages.deadline_field
        self._max_rest_s = 0 if some_go_first else settings.run.commit_interval_ms / 1000

    def start(self, governor: Governor, dead_letter_share: float | None, *, samples: bool) -> None:
        run = self._settings.run
        routed_topics = len(self._settings.kafka.routed_topics)
        partitions = PartitionLedgers(0, SENT_MULTIPLE[run.guarantee], routed_topics)
        scheduler = Scheduler[Job](governor.limits, self._settings.batching.lanes())
        self.coordinator = Coordinator(
            partitions,
            scheduler,
            governor.model,
            run.max_attempts,
            dead_letter_share,
            samples=samples,
        )
        self.use_model(governor)

    def use_model(self, governor: Governor) -> None:
        self.governor, model, limits = governor, governor.model, governor.limits
        usual = default_in_flight_limit(limits, model.traits.concurrency)
        self.preparer.use_model(model)
        self._device.grow(model.traits.concurrency)
        self.coordinator.scheduler.limits = limits
        self.coordinator.partitions.in_flight_limit = self._settings.run.max_in_flight or usual
        self.coordinator.switch(model)
        self.observer.model_in_use(model)

    def turns(self, sources: Sequence[Source]) -> Iterator[None]:
        """Until the sources end, or a stop has drained what was read or run out of time.

        At each, the caller sends what the ledgers have released, finishes it, and may commit.
        """
        self._intakes = {source.topic: _Intake(self) for source in sources}
        self._read_s = time.monotonic()
        while not self.shutdown.overdue:
            ending = self.shutdown.requested or all(source.exhausted() for source in sources)
            if ending and not self.coordinator.partitions.unfinished():
                return
            self.coordinator.scheduler.draining = ending
            rest_s = self._rest_left_s()
            if not rest_s:
                self._read(sources)
            self.mailbox.handle(self._patience_s(rest_s))
            self._dispatch()
            if not rest_s:
                yield
                self._exchanged_s = time.monotonic()
            self._watch()

    def close(self, wait_s: float) -> bool:
        """Whether every thread has ended."""
        self.preparer.closing.set()
        deadline = time.monotonic() + wait_s
        pools = [self._device, *(intake.thread for intake in self._intakes.values())]
        ended = [threads.close(deadline - time.monotonic()) for threads in pools]
        return all(ended)

    def _read(self, sources: Sequence[Source]) -> None:
        for source in sources:
            room = 0 if self.shutdown.requested else self.coordinator.partitions.room(source.topic)
            intake = self._intakes[source.topic]
            # Records that were read further ahead would have left the CPU's cache by their turn.
            room = min(room, max(0, _PREPARE_AT_ONCE - sum(job.size for job in intake.waiting)))
            if jobs := source.read(self._throttled(room), _IDLE_TURN_S if self._idle() else 0):
                self._allowed -= sum(job.size for job in jobs)
                intake.add(jobs)

    def _throttled(self, wanted: int) -> int:
        """--max-rate, as a token bucket."""
        if (rate := self._settings.run.max_rate) is None:
            return wanted
        before_s, self._read_s = self._read_s, time.monotonic()
        self._allowed = min(self._allowed + (self._read_s - before_s) * rate, 1 + rate * _BURST_S)
        return max(0, min(wanted, int(self._allowed)))

    def _idle(self) -> bool:
        return len(self._intakes) == 1 and not self.coordinator.partitions.unfinished()

    def _rest_left_s(self) -> float:
        """No rest while tickets can still keep to a latency budget."""
        budget_s = (self._settings.batching.latency_budget_ms or 0) / 1000
        rest_s = min(self._max_rest_s, _REST_SHARE * (self.coordinator.backlog_s() - budget_s))
        return max(0.0, self._exchanged_s + rest_s - time.monotonic())

    def _patience_s(self, rest_s: float) -> float:
        if self._idle():
            return 0  # the source did the waiting
        if self.coordinator.device_is_taken() and not self._has_lanes:
            return rest_s or FULL_TURN_S
        return min(_BUSY_TURN_S, self.coordinator.next_due_s() - time.monotonic())

    def _dispatch(self) -> None:
        if stale := self.coordinator.take_stale():
            for topic, intake in self._intakes.items():
                intake.add([job for job in stale if job.ledger.topic == topic])
        now = time.monotonic()
        while batch := self.coordinator.next_batch(now):
            self._device.submit(partial(self._infer, batch), partial(self._inferred, batch))
            self.observer.dispatched(batch, self.coordinator.scheduler.limits.pads, now)

    def _infer(self, batch: MicroBatch[Job]) -> tuple[Predictions | Failure, float]:
        """On one of the device's threads. A probe tells a ticket's fault from the device's."""
        model = batch.jobs[0].model
        assert model is not None
        if batch.reason == "quarantine":
            with self.health.working():  # a device that is broken must not count against a suspect
                _probe(model)
        outcome: Predictions | Failure
        with self.health.working(batch):
            started_s = time.monotonic()
            try:
                outcome = model.predict(joined(job.encoded for job in batch.jobs))
            except Exception as error:
                outcome = Failure(describe_without_text(error), isinstance(error, SlowDownError))
            seconds = time.monotonic() - started_s
            if isinstance(outcome, Failure) and runs_alone(batch):
                _probe(model)
        return outcome, seconds

    def _inferred(self, batch: MicroBatch[Job], run: tuple[Predictions | Failure, float]) -> None:
        outcome, seconds = run
        self.observer.ran(batch, outcome, seconds, self.coordinator.model.traits.concurrency)
        if batch.reason == "sample":
            self.coordinator.sampled(batch)
        elif isinstance(outcome, Failure):
            self.coordinator.failed(batch, outcome.cause, out_of_memory=outcome.out_of_memory)
        else:
            self.governor.ran(batch, seconds, len(self.coordinator.running))
            self.coordinator.completed(batch, outcome, seconds)

    def _watch(self) -> None:
        now = time.monotonic()
        if now < self._report_at_s:
            return
        self._report_at_s = now + _REPORT_EVERY_S
        self.health.beat()
        for intake in self._intakes.values():  # or they would pile up while a registry is away
            intake.waiting = [job for job in intake.waiting if job.ledger.owned]
        self.coordinator.scheduler.limits = self.governor.review(now)
        self.observer.state(self.coordinator, now)
        if self.health.longest_batch_s() > self._settings.run.inference_timeout_s:
            raise DeviceError(
                "A batch has run for longer than --inference-timeout-s, so the device or a ticket "
                "hangs. Restart the worker: a ticket that does it again is found and set aside."
            )


def _probe(model: Classifier) -> None:
    for pause_s in _PROBE_PAUSES_S:
        time.sleep(pause_s)
        try:
            return model.probe()
        except Exception as error:
            cause = describe_without_text(error)
    raise DeviceError(
        f"The model fails on a known-good ticket too ({cause}), so the model or the device is "
        "broken. Unfinished tickets stay in their topic. Check the device and restart."
    )


class _Intake:
    """One thread a topic keeps its records in order, and a backlog out of another's way."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.thread = Threads("prepare", pipeline.mailbox)
        self.waiting: list[Job] = []
        self._pipeline = pipeline
        self._chunk: list[Job] = []

    def add(self, jobs: list[Job]) -> None:
        """One chunk at a time, so that small reads that come meanwhile go as one."""
        self.waiting += jobs
        if self._chunk or not self.waiting:
            return
        room = _PREPARE_AT_ONCE
        while self.waiting and room:
            if self.waiting[0].size > room:
                self.waiting[:1] = self.waiting[0].split(room)
            self._chunk.append(self.waiting.pop(0))
            room -= self._chunk[-1].size
        self.thread.submit(partial(self._pipeline.preparer.prepare, self._chunk), self._prepared)

    def _prepared(self, chunk: Prepared | None) -> None:
        self._chunk = []
        self.add([])
        if chunk:
            self._pipeline.coordinator.prepared(chunk, time.monotonic())


class Preparer:
    def __init__(self, settings: Settings, metrics: Metrics, health: Health) -> None:
        self.closing = threading.Event()
        self.originals: Mapping[int, Record] = {}  # by offset, where a local run renumbers them
        lanes = settings.batching.lanes()
        self._decoder = Decoder(settings.messages, lanes=lanes)
        self._lane_of_topic = {topic: lane.name for lane in lanes for topic in lane.topics}
        self._skipped = frozenset(settings.run.skip)
        self._metrics = metrics
        self._health = health

    def use_model(self, model: Classifier) -> None:
        """Its fields, cleaning rules and tokenizer apply from the next chunk on."""
        self._in_use = model, self._decoder.for_model(model.cleaning, model.identity.text_fields)

    def prepare(self, jobs: list[Job]) -> Prepared | None:
        """Of one topic. None if the worker is stopping: the records then stay unfinished."""
        model, decoder = self._in_use
        with self._stage("decode") as work:
            decoded = self._decode(decoder, jobs, work)
        if decoded is None:
            return None
        with self._stage("language"):
            languages = _of_texts(decoded, languages_of, None, "decoding_failed", "The detector")
        with self._stage("tokenize"):
            encoded = _of_texts(
                decoded, model.encode, _NO_TOKENS, "inference_failed", "The tokenizer"
            )
        early: tuple[dict[int, int], Predictions | None] = {}, None
        if model.has_first_stage:
            with self._stage("first_stage"):
                early = _early_answers(model, decoded, encoded)
        lane = self._lane_of_topic.get(jobs[0].ledger.topic)
        epoch_at_zero_s = time.time() - time.monotonic()
        return Prepared(jobs, decoded, encoded, languages, model, lane, epoch_at_zero_s, *early)

    @contextlib.contextmanager
    def _stage(self, name: str) -> Iterator[Work]:
        with self._health.working() as work, self._metrics.stage.labels(name).time():
            yield work

    def _decode(self, decoder: Decoder, jobs: list[Job], work: Work) -> DecodedChunk | None:
        parts = [job.range.records.take(job.rows) for job in jobs]
        keys = joined(part.keys for part in parts)
        values = joined(part.values for part in parts)
        headers = joined(part.headers for part in parts)
        topics: Sequence[str] = [parts[0].topic] * len(keys)
        fallback_ids: Sequence[str | None] = ()
        if self.originals:
            originals = [self.originals[offset] for part in parts for offset in part.offsets]
            topics, fallback_ids = zip(*((r.topic, r.fallback_id) for r in originals), strict=True)
        sources = ((part.topic, part.partition, n) for part in parts for n in part.offsets)
        skipped = [n for n, s in enumerate(sources) if s in self._skipped] if self._skipped else []
        for place in skipped:  # whatever it holds must not be read
            keys[place] = values[place] = headers[place] = None
        backoff_s = 0.1
        while True:
            try:
                decoded = decoder.decode_all(keys, values, headers, topics, fallback_ids)
                break
            except RetryError as error:
                _log.warning("Waiting to decode: %s", error)
                if isinstance(error, StalledError):
                    work.stall = work.stall[0] if work.stall else time.monotonic(), str(error)
                if self.closing.wait(backoff_s):
                    return None
                work.started_s = time.monotonic()
                backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)
        for place in skipped:
            detail = "--skip named this record; fix and replay it."
            decoded.put(place, Rejection("skipped_by_operator", detail))
        return decoded


def _of_texts(
    decoded: DecodedChunk, step: Callable[[list[str]], list[T]], absent: T, reason: str, name: str
) -> list[T]:
    """The step's result for each record. A ticket on which it raises becomes a rejection."""
    results = [absent] * len(decoded.texts)

    def work(part: slice) -> None:
        texts = decoded.texts[part]
        found = step(list(filter(None, texts))) if any(texts) else []
        if len(found) < len(texts):
            of_tickets = iter(found)
            found = [next(of_tickets) if text else absent for text in texts]
        results[part] = found

    for place, error in failures_of(work, 0, len(results)):
        step(_KNOWN_GOOD)  # raises if the step itself is broken
        decoded.fail(place, reason, name, error)
    return results


def _early_answers(
    model: Classifier, decoded: DecodedChunk, encoded: list[Encoded]
) -> tuple[dict[int, int], Predictions | None]:
    """By place, the row of each answer. A ticket on which the stage raises becomes a rejection."""
    tickets = list(compress(count(), decoded.texts))
    answered: list[int] = []
    parts: list[Predictions] = []

    def work(part: slice) -> None:
        if places := tickets[part]:
            chosen, found = model.answer_early(picker(places)(encoded))
            answered.extend(map(places.__getitem__, chosen))
            parts.extend([found] if chosen else [])

    for number, error in failures_of(work, 0, len(tickets)):
        model.answer_early(model.encode(_KNOWN_GOOD))  # raises if the stage itself is broken
        decoded.fail(tickets[number], "inference_failed", "The first stage", error)
    return dict(zip(answered, count(), strict=False)), Predictions.join(parts) if parts else None
