"""The worker's pipeline without Kafka: records from an iterator, results in the same order."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from worker.config.settings import Settings
from worker.core.ledger import CommitPoint, Ledger
from worker.core.records import (
    STAGES,
    Classifier,
    Decoded,
    Job,
    Record,
    Records,
    Ticket,
    language_code,
    sort_records,
)
from worker.engines.explain import Passage
from worker.engines.hardware import restoring_torch_threads
from worker.messages.labels import Review
from worker.metrics import Metrics
from worker.runtime.health import Health
from worker.runtime.loop import Pipeline, Preparer, Sink, Source

_TOPIC = ""
_HELD_MULTIPLE = 3  # of the in-flight limit: records that are read, and wait for an earlier one


@dataclass(frozen=True)
class HeadLabel:
    """The answer of an additional head."""

    label: str
    confidence: float
    labels: list[str] | None = None  # from multi-label heads only


@dataclass(frozen=True)
class Label:
    label: str
    confidence: float
    top: list[tuple[str, float]]
    needs_review: bool
    truncated: bool
    labels: list[str] | None = None  # from multi-label models only
    language: str | None = None
    review_reasons: tuple[str, ...] = ()
    heads: dict[str, HeadLabel] = field(default_factory=dict)
    sensitive: tuple[str, ...] = ()
    because: list[Passage] | None = None  # if it was asked for
    stage: str = "encoder"  # or `linear`, if the first stage of a cascade answered


class Result(NamedTuple):
    content: Decoded
    answer: Any = None  # of a ticket: a Label, or what the caller's `convert` made


# Gives an answer for each ticket of some labelled jobs. The records are those of the tickets.
Convert = Callable[[list[Job], list[Record]], Iterable[Any]]


class LocalRun:
    """A pipeline with one partition, whose commits go nowhere."""

    def __init__(
        self, settings: Settings, model: Classifier, metrics: Metrics | None = None
    ) -> None:
        self._pipeline = Pipeline(settings, metrics or Metrics())
        self._pipeline.start(model, settings.run.max_dead_letter_share, samples=False)
        self.partitions = self._pipeline.coordinator.partitions
        self.preparer = self._pipeline.preparer
        self.ledger = self.partitions.open(Ledger(_TOPIC, 0, CommitPoint(0), stored=True))

    def until_exhausted(self, source: Source, sink: Sink) -> None:
        try:
            self._pipeline.run([source], sink)
        finally:
            self._pipeline.close(wait_s=10)

    def finish(self, jobs: list[Job]) -> None:
        """A sink calls this on every tick, with the jobs whose results it has taken."""
        if jobs or self._pipeline.coordinator.awaits_commit:
            self._pipeline.observer.finished(jobs)
            self.partitions.finish(jobs)
            self._pipeline.coordinator.committed(self.partitions.offsets_commit([_TOPIC]))


def label_records(
    records: Iterable[Record],
    settings: Settings,
    model: Classifier,
    emit: Callable[[Record, Result], None],
    convert: Convert | None = None,
    *,
    metrics: Metrics | None = None,
) -> None:
    """Call `emit` with each record and its result. An error from `records` is raised once
    the records before it are done."""
    run = LocalRun(settings, model, metrics)
    ends = _Ends(records, run, convert or partial(_labels, Review(settings.messages)), emit)
    run.preparer.originals = ends.originals
    try:
        run.until_exhausted(ends, ends)
    finally:
        ends.close()
    if ends.failure:
        raise ends.failure


class Labeller:
    """For calls from Python. One small batch is not worth a pipeline's threads and waits."""

    def __init__(self, settings: Settings, model: Classifier) -> None:
        self._settings, self._model, self._review = settings, model, Review(settings.messages)
        self._preparer = Preparer(settings, Metrics(), Health(settings.run.inference_timeout_s))
        self._preparer.use_model(model)
        self._most_records = settings.batching.max_batch_size or model.traits.max_batch_size
        # A token takes a byte at least.
        self._most_bytes = settings.batching.max_batch_tokens or model.traits.max_batch_tokens

    def label(self, records: list[Record]) -> list[Result]:
        """Their offsets count from 0."""
        size = sum(len(record.value or b"") for record in records) if len(records) > 1 else 0
        if 0 < len(records) <= self._most_records and size <= self._most_bytes:
            with contextlib.suppress(Exception):  # the pipeline retries, and finds the cause
                return self._on_this_thread(records)
        results: list[Result] = []
        label_records(records, self._settings, self._model, lambda _, got: results.append(got))
        return results

    def _on_this_thread(self, records: list[Record]) -> list[Result]:
        job = Ledger(_TOPIC, 0, CommitPoint(0), stored=True).enter(Records.of(records), 0)
        prepared = self._preparer.prepare([job]) if job else None
        assert prepared is not None
        ((_, parts),) = sort_records(prepared)
        with restoring_torch_threads():
            for part in parts:
                if not (part.unlabelled or part.predictions):
                    part.predictions = self._model.predict(part.encoded)
        results = _results(parts, partial(_labels, self._review), records)
        return [results[offset] for offset in range(len(records))]


def _results(
    jobs: list[Job], convert: Convert, originals: Mapping[int, Record] | Sequence[Record]
) -> dict[int, Result]:
    """By offset."""
    results = {job.first_offset: Result(job.unlabelled) for job in jobs if job.unlabelled}
    if labelled := [job for job in jobs if not job.unlabelled]:
        offsets = [offset for job in labelled for offset in job.offsets]
        tickets = [ticket for job in labelled for ticket in map(Ticket, job.ids, job.texts)]
        answers = convert(labelled, [originals[offset] for offset in offsets])
        results.update(zip(offsets, map(Result, tickets, answers), strict=True))
    return results


class _Ends:
    """Source and sink in one. A thread reads, so that a slow pipe does not hold up results."""

    topic = _TOPIC

    def __init__(
        self,
        records: Iterable[Record],
        run: LocalRun,
        convert: Convert,
        emit: Callable[[Record, Result], None],
    ) -> None:
        self.failure: Exception | None = None
        self.originals: dict[int, Record] = {}  # by offset, until they are emitted
        self._run = run
        self._convert = convert
        self._emit = emit
        self._incoming: queue.Queue[Record | None] = queue.Queue(run.partitions.in_flight_limit)
        self._results: dict[int, Result] = {}  # that wait for those of earlier records
        self._emitted = 0
        self._ended = self._closed = False
        threading.Thread(target=self._pull, args=(records,), name="read", daemon=True).start()

    def read(self, limit: int, wait_s: float) -> list[Job]:
        limit = min(limit, _HELD_MULTIPLE * self._incoming.maxsize - len(self.originals))
        ledger = self._run.ledger
        records: list[Record] = []
        while len(records) < limit and not self._ended:
            try:
                record = self._incoming.get(timeout=0 if records else wait_s)
            except queue.Empty:
                break
            if record is None:
                self._ended = True
            else:
                offset = ledger.next_offset + len(records)
                self.originals[offset] = record
                records.append(
                    Record(_TOPIC, 0, offset, None, record.key, record.value, record.headers)
                )
        job = ledger.enter(Records.of(records), time.monotonic()) if records else None
        return [job] if job else []

    def exhausted(self) -> bool:
        return self._ended

    def tick(self) -> None:
        jobs = self._run.partitions.take_results()
        self._results |= _results(jobs, self._convert, self.originals)
        while result := self._results.pop(self._emitted, None):
            self._emit(self.originals.pop(self._emitted), result)
            self._emitted += 1
        self._run.finish(jobs)

    def close(self) -> None:
        self._closed = True
        while not self._incoming.empty():
            self._incoming.get()

    def _pull(self, records: Iterable[Record]) -> None:
        try:
            for record in records:
                self._incoming.put(record)
                if self._closed:
                    return
        except Exception as error:
            self.failure = error
        self._incoming.put(None)


def _labels(review: Review, jobs: list[Job], _: Sequence[Record]) -> Iterator[Label]:
    """Columns become an object for each ticket only here."""
    for job in jobs:
        found = job.predictions
        assert found is not None
        ranks = list(zip(found.names, found.scores, strict=True))
        for n, reasons in enumerate(review.of(job) or [()] * job.size):
            top = [(names[n], scores[n]) for names, scores in ranks]
            heads = {
                name: HeadLabel(head.names[0][n], head.scores[0][n], _at(head.labels, n))
                for name, head in found.heads.items()
            }
            truncated, language = job.encoded[n].truncated, language_code(job.languages[n])
            chosen = _at(found.labels, n)
            stage = STAGES[bool(found.linear and found.linear[n])]
            kinds = job.sensitive[n] if job.sensitive else ()
            yield Label(
                *top[0],
                top,
                bool(reasons),
                truncated,
                chosen,
                language,
                reasons,
                heads,
                kinds,
                stage=stage,
            )


def _at(labels: Sequence[list[str]] | None, place: int) -> list[str] | None:
    return labels[place] if labels else None
