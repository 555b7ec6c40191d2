"""The worker's pipeline without Kafka: records from an iterator, results in the same order."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from worker.config.settings import Settings
from worker.core.ledger import CommitPoint, Ledger, PartitionLedgers
from worker.core.records import (
    STAGES,
    Classifier,
    Decoded,
    Job,
    Record,
    Records,
    Ticket,
    joined,
    language_code,
    sort_records,
)
from worker.engines.explain import Passage
from worker.engines.hardware import restoring_torch_threads
from worker.messages.labels import Review
from worker.metrics import Metrics
from worker.runtime.limits import Governor
from worker.runtime.loop import Pipeline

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
    record: Record
    content: Decoded
    answer: Any = None  # of a ticket: a Label, or what the caller's `convert` made


# Gives an answer for each ticket of some labelled jobs. The records are those of the tickets.
Convert = Callable[[list[Job], list[Record]], Iterable[Any]]


def label_records(
    records: Iterable[Record],
    settings: Settings,
    model: Classifier,
    convert: Convert | None = None,
    metrics: Metrics | None = None,
) -> Generator[Result, None, None]:
    """Through one partition, whose commits go nowhere.

    An error from `records` is raised once the records before it are done.
    """
    convert = convert or partial(_labels, Review(settings.messages))
    metrics = metrics or Metrics()
    pipeline, governor = Pipeline(settings, metrics), Governor(model, None, settings, metrics)
    pipeline.start(governor, settings.run.max_dead_letter_share, samples=False)
    coordinator, partitions = pipeline.coordinator, pipeline.coordinator.partitions
    source = _Reader(records, partitions)
    pipeline.preparer.originals = source.originals
    results: dict[int, Result] = {}  # that wait for those of earlier records
    next_offset = 0
    try:
        for _ in pipeline.turns([source]):
            jobs = partitions.take_results()
            results |= _results(jobs, convert, source.originals)
            while next_offset in results:
                del source.originals[next_offset]
                yield results.pop(next_offset)
                next_offset += 1
            if jobs or coordinator.awaits_commit:
                pipeline.observer.finished(jobs)
                partitions.finish(jobs)
                coordinator.committed(partitions.offsets_commit([_TOPIC]))
    finally:
        pipeline.close(wait_s=10)
        source.close()
    if source.failure:
        raise source.failure


class Labeller:
    """For calls from Python. One small batch is not worth a pipeline's threads and waits."""

    def __init__(self, settings: Settings, model: Classifier) -> None:
        self._settings, self._model, self._review = settings, model, Review(settings.messages)
        self._preparer = Pipeline(settings, Metrics()).preparer
        self._preparer.use_model(model)
        self._most_records = settings.batching.max_batch_size or model.traits.max_batch_size
        # A token takes a byte at least.
        self._most_bytes = settings.batching.max_batch_tokens or model.traits.max_batch_tokens

    def label(self, records: list[Record]) -> list[Result]:
        size = sum(len(record.value or b"") for record in records) if len(records) > 1 else 0
        if 0 < len(records) <= self._most_records and size <= self._most_bytes:
            with contextlib.suppress(Exception):  # the pipeline retries, and finds the cause
                return self._on_this_thread(records)
        return list(label_records(records, self._settings, self._model))

    def _on_this_thread(self, records: list[Record]) -> list[Result]:
        prepared = self._preparer.prepare(_entered(_new_ledger(), records))
        assert prepared is not None
        ((_, parts),) = sort_records(prepared)
        with restoring_torch_threads():
            for part in parts:
                if not (part.unlabelled or part.predictions):
                    part.predictions = self._model.predict(part.encoded)
        results = _results(parts, partial(_labels, self._review), dict(enumerate(records)))
        return [results[offset] for offset in range(len(records))]


class _Reader:
    """A source. A thread reads, so that a slow pipe does not hold up results."""

    topic = _TOPIC

    def __init__(self, records: Iterable[Record], partitions: PartitionLedgers) -> None:
        self.failure: Exception | None = None
        self.originals: dict[int, Record] = {}  # by offset, until their results are out
        self._ledger = partitions.open(_new_ledger())
        self._incoming: queue.Queue[Record | None] = queue.Queue(partitions.in_flight_limit)
        self._ended = self._closed = False
        threading.Thread(target=self._pull, args=(records,), name="read", daemon=True).start()

    def read(self, limit: int, wait_s: float) -> list[Job]:
        limit = min(limit, _HELD_MULTIPLE * self._incoming.maxsize - len(self.originals))
        records: list[Record] = []
        with contextlib.suppress(queue.Empty):
            while len(records) < limit and not self._ended:
                if record := self._incoming.get(timeout=0 if records else wait_s):
                    records.append(record)
                self._ended = record is None
        self.originals.update(enumerate(records, self._ledger.next_offset))
        return _entered(self._ledger, records) if records else []

    def exhausted(self) -> bool:
        return self._ended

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


def _new_ledger() -> Ledger:
    return Ledger(_TOPIC, 0, CommitPoint(0), stored=True)


def _entered(ledger: Ledger, records: list[Record]) -> list[Job]:
    """As the ledger's next offsets, whichever topic and time they are from."""
    given, offsets = (
        Records.of(records),
        range(ledger.next_offset, ledger.next_offset + len(records)),
    )
    own = Records(
        _TOPIC, 0, offsets, [None] * len(records), given.keys, given.values, given.headers
    )
    job = ledger.enter(own, time.monotonic())
    return [job] if job else []


def _results(jobs: list[Job], convert: Convert, records: Mapping[int, Record]) -> dict[int, Result]:
    """By offset, as `records` are."""
    results = {
        job.first_offset: Result(records[job.first_offset], job.unlabelled)
        for job in jobs
        if job.unlabelled
    }
    if labelled := [job for job in jobs if not job.unlabelled]:
        offsets = joined(job.offsets for job in labelled)
        tickets = joined(map(Ticket, job.ids, job.texts) for job in labelled)
        own = [records[offset] for offset in offsets]
        results.update(zip(offsets, map(Result, own, tickets, convert(labelled, own)), strict=True))
    return results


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
            yield Label(
                *top[0],
                top,
                bool(reasons),
                job.encoded[n].truncated,
                _at(found.labels, n),
                language_code(job.languages[n]),
                reasons,
                heads,
                job.sensitive[n] if job.sensitive else (),
                stage=STAGES[bool(found.linear and found.linear[n])],
            )


def _at(labels: Sequence[list[str]] | None, place: int) -> list[str] | None:
    return labels[place] if labels else None
