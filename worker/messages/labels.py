"""Labels: which need review, how they are written and read. See schemas/label.schema.json."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from itertools import compress, repeat
from operator import contains, itemgetter, not_
from typing import Annotated, Any, TypeAlias, TypeVar, cast

import msgspec
import numpy as np
import orjson

from worker.config.settings import MessageSettings
from worker.core.records import (
    STAGES,
    Headers,
    Job,
    Payload,
    Predictions,
    Record,
    Tombstone,
    joined,
    language_code,
    picker,
)
from worker.errors import StopError
from worker.messages import jsonvalue
from worker.messages.jsonvalue import Document

Reasons: TypeAlias = tuple[str, ...]  # empty for a label that needs no review

REASONS = ("low_confidence", "language", "unfamiliar", "truncated", "unread_text", "automatic")
# The detector gives the second code for the first.
NAMED_AS = {"id": "ms", "nb": "no", "nn": "no", "bs": "hr"}

LABEL_SCHEMA = 1
# With these two limits no ticket can make its label too large for an ordinary topic.
MAX_FIELDS_BYTES = 64 * 1024
MAX_TRACE_HEADER_BYTES = 2048
_TRACE_HEADERS = ("traceparent", "tracestate")
_language_code = cache(language_code)
_encode = msgspec.json.Encoder().encode


class Review:
    def __init__(self, settings: MessageSettings) -> None:
        self._settings = settings

    def of(self, job: Job) -> Sequence[Reasons]:
        """For each ticket of a labelled job, or nothing at all if none needs review."""
        if job.reasons is None:  # its label, its copy and the metrics all ask
            job.reasons = self._find(job)
        return job.reasons

    def _find(self, job: Job) -> Sequence[Reasons]:
        assert job.model and job.predictions
        model, predictions, languages = job.model.identity, job.predictions, job.languages
        # A column for each reason that some ticket may have, in the order of REASONS.
        columns: dict[str, Iterable[bool]] = {}
        review_on = self._settings.review_on
        threshold = _unrounded(self._settings.review_threshold(model.min_confidence))
        if min(predictions.scores[0]) < threshold:
            columns["low_confidence"] = map(threshold.__gt__, predictions.scores[0])
        if "language" in review_on and model.languages:
            readable = _readable(model.languages)
            if not readable.issuperset(languages):
                columns["language"] = map(not_, map(readable.__contains__, languages))
        if predictions.unfamiliar and "unfamiliar" in review_on:
            columns["unfamiliar"] = predictions.unfamiliar
        if "truncated" in review_on and any(map(itemgetter(1), job.encoded)):
            columns["truncated"] = map(itemgetter(1), job.encoded)
        for reason in ("unread_text", "automatic"):
            if reason in review_on and any(job.doubts):
                columns[reason] = map(contains, job.doubts, repeat(reason))
        if not columns:
            return ()
        return list(map(_chosen, repeat(tuple(columns)), zip(*columns.values(), strict=True)))


@cache
def _chosen(names: Reasons, hold: tuple[bool, ...]) -> Reasons:
    return tuple(compress(names, hold))


@cache
def _readable(languages: tuple[str, ...]) -> frozenset[str | None]:
    return frozenset({None, *languages, *map(NAMED_AS.get, languages)})


@cache
def _unrounded(threshold: float) -> float:
    """The least score that is written, to six decimals, as `threshold` or more; none for 1."""
    return math.inf if threshold >= 1 else (math.ceil(round(threshold * 1e6, 3)) - 0.5) / 1e6


class _Score(msgspec.Struct, gc=False):
    label: str
    score: float


class _Head(msgspec.Struct, gc=False, omit_defaults=True):
    label: str
    confidence: Any = None  # which no reader needs
    labels: list[str] | None = None


class _Source(msgspec.Struct, gc=False):
    topic: str | None = None
    partition: int | None = None
    offset: Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)] = 0
    timestamp_ms: Annotated[int, msgspec.Meta(ge=0)] | None = None


class _Label(msgspec.Struct, gc=False, omit_defaults=True):
    schema: int
    id: str
    label: str
    confidence: float
    top: Sequence[_Score]
    needs_review: bool
    review_reasons: Reasons | msgspec.UnsetType
    truncated: bool
    language: str | None
    model: msgspec.Raw
    source: _Source | dict[str, int]
    heads: dict[str, _Head] | None = None
    labels: list[str] | None = None
    fields: dict[str, msgspec.Raw] | None = None
    fields_dropped: list[str] | None = None
    sensitive: Sequence[str] | None = None


class LabelWriter:
    """Writes the labels of jobs that have one model, a field at a time."""

    def __init__(self, settings: MessageSettings) -> None:
        self._review = Review(settings)

    def labels(self, jobs: Sequence[Job]) -> list[Payload]:
        sources: list[_Source] = []
        ids: list[str] = []
        headers: list[Headers] = []
        for job in jobs:
            assert job.predictions
            records, pick = job.range.records, picker(job.rows)
            origin = repeat(records.topic), repeat(records.partition)
            sources += map(_Source, *origin, pick(records.offsets), pick(records.timestamps_ms))
            ids += job.ids
            own: Iterable[Headers] = map(_label_header, job.predictions.names[0])
            if any(theirs := pick(records.headers)):
                own = map(list.__add__, map(_trace_headers, theirs), own)
            headers += own
        return list(zip(map(str.encode, ids), self.values(jobs, sources), headers, strict=True))

    def tombstone(self, record: Record, tombstone: Tombstone) -> Payload:
        return tombstone.id.encode(), None, _trace_headers(record.headers) or None

    def values(self, jobs: Sequence[Job], sources: Iterable[Any]) -> list[bytes]:
        """Each ticket's label as JSON."""
        assert jobs[0].model
        found = Predictions.join([job.predictions for job in jobs if job.predictions])
        scores = list(map(rounded, found.scores))
        reasons = joined(self._review.of(job) or [()] * job.size for job in jobs)
        model = jobs[0].model.identity.described()
        by_stage = [msgspec.Raw(_encode(model | {"stage": stage})) for stage in STAGES]
        labels = list(
            map(
                _Label,
                repeat(LABEL_SCHEMA),
                joined(job.ids for job in jobs),
                found.names[0],
                scores[0],
                zip(*map(map, repeat(_Score), found.names, scores), strict=True),
                map(bool, reasons),
                [own or msgspec.UNSET for own in reasons],
                map(itemgetter(1), joined(job.encoded for job in jobs)),
                map(_language_code, joined(job.languages for job in jobs)),
                map(by_stage.__getitem__, found.linear or repeat(False)),
                sources,
                _heads(found),
                found.labels or repeat(None),
            )
        )
        if any(job.fields for job in jobs):
            copied = joined(job.fields or [None] * job.size for job in jobs)
            for label, fields in zip(labels, copied, strict=True):
                if fields is not None:
                    label.fields, label.fields_dropped = _fields_that_fit(fields)
        if any(any(job.sensitive) for job in jobs):
            kinds = joined(job.sensitive or [()] * job.size for job in jobs)
            for label, own in zip(labels, kinds, strict=True):
                label.sensitive = own or None
        return list(map(_encode, labels))


def rounded(scores: Sequence[float]) -> list[float]:
    """To six decimals, which are all that fp32 holds."""
    millionths = np.floor(np.fromiter(scores, float, len(scores)) * 1e6 + 0.5)
    return cast(list[float], (millionths / 1e6).tolist())


def _heads(found: Predictions) -> Iterable[dict[str, _Head] | None]:
    if not found.heads:
        return repeat(None)
    each: list[Any] = [{} for _ in range(len(found))]
    for name, head in found.heads.items():
        answers = map(_Head, head.names[0], rounded(head.scores[0]), head.labels or repeat(None))
        for heads, answer in zip(each, answers, strict=True):
            heads[name] = answer
    return each


@lru_cache(maxsize=4096)
def _label_header(name: str) -> Headers:
    return [("label", name.encode())]


def _trace_headers(headers: Headers | None) -> Headers:
    # Of a repeated header the last one counts, as in Kafka's own clients.
    last = {name: value for name, value in headers or () if name in _TRACE_HEADERS}
    return [item for item in last.items() if len(item[1] or b"") <= MAX_TRACE_HEADER_BYTES]


def _fields_that_fit(fields: Document) -> tuple[dict[str, msgspec.Raw], list[str] | None]:
    """With the names of the others."""
    kept, bytes_left = {}, MAX_FIELDS_BYTES
    for name, value in fields.items():
        with contextlib.suppress(TypeError):  # it is too deep
            if len(written := jsonvalue.dump(value)) <= bytes_left:
                kept[name] = msgspec.Raw(written)
                bytes_left -= len(written)
    return kept, [name for name in fields if name not in kept] or None


class _Named(msgspec.Struct, frozen=True):
    name: str


class _Model(_Named, frozen=True):
    digest: Annotated[str, msgspec.Meta(min_length=1)]


class Answers(_Head, kw_only=True):
    """All that is needed to act on a label."""

    id: str
    model: _Named = _Named("")
    needs_review: bool = False
    heads: dict[str, _Head] = {}

    def classes(self) -> dict[str, list[str]]:
        """By head, with the first as `label`."""
        heads = {**self.heads, "label": self}
        return {name: [h.label] if h.labels is None else h.labels for name, h in heads.items()}


class Label(Answers, kw_only=True):
    model: _Model
    source: _Source
    needs_review: bool
    review_reasons: list[str] = []


_A = TypeVar("_A", bound=Answers)


def read_label(record: Record) -> Label | None:
    return read_as(Label, record)


def read_as(kind: type[_A], record: Record) -> _A | None:
    try:
        found = orjson.loads(record.value or b"")
        require_known_schema(found.get("schema", 0), record)
        return msgspec.convert(found, kind)
    except (AttributeError, TypeError, ValueError, msgspec.ValidationError):
        return None


def require_known_schema(version: int, record: Record) -> None:
    if version > LABEL_SCHEMA:
        raise StopError(f"The label at {record.place} is from a newer release. Upgrade.")
