"""Labels and tombstones, as the output topic holds them. See schemas/label.schema.json."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from worker.delivery.columns import picker
from worker.delivery.job import Job
from worker.delivery.model import ModelIdentity, Prediction, Predictions, language_code
from worker.delivery.records import Headers, Payload, Record, Ticket, Tombstone
from worker.delivery.review import Reasons, Review
from worker.messages import jsonvalue
from worker.settings.messages import MessageSettings

LABEL_SCHEMA = 1
# With these two limits no ticket can make its label too large for an ordinary topic.
MAX_FIELDS_BYTES = 64 * 1024
MAX_TRACE_HEADER_BYTES = 2048
_CACHED = 4096  # classes, and partitions
_TRACE_HEADERS = ("traceparent", "tracestate")


# A piece of every label's JSON: the same bytes in all, or a column with each one's own.
_Piece = bytes | Iterable[bytes]


class LabelWriter:
    """Writes many labels at once, a field at a time."""

    def __init__(self, settings: MessageSettings) -> None:
        self._review = Review(settings)

    def labels(self, jobs: Sequence[Job]) -> list[Payload]:
        """For every ticket of these jobs, which have one model and one shape of prediction."""
        ids: list[str] = []
        languages: list[str | None] = []
        truncated: list[bool] = []
        origins: list[bytes] = []
        offsets: list[int] = []
        timestamps_ms: list[int | None] = []
        headers: list[Headers | None] = []
        for job in jobs:
            records, pick = job.range.records, picker(job.rows)
            ids += job.ids
            languages += job.languages
            truncated += map(itemgetter(1), job.encoded)
            origins += [_origin(records.topic, records.partition)] * len(job.rows)
            offsets += pick(records.offsets)
            timestamps_ms += pick(records.timestamps_ms)
            headers += pick(records.headers)
        source: list[_Piece] = [origins, _each_as_json(offsets)]
        source += b',"timestamp_ms":', _each_as_json(timestamps_ms), b"}"
        fields: list[dict[str, Any] | None] = []
        if any(job.fields for job in jobs):
            fields = [copied for job in jobs for copied in job.fields or [None] * job.size]
        predictions = Predictions.join([job.predictions for job in jobs if job.predictions])
        assert jobs[0].model
        model = jobs[0].model.identity
        values = self._values(ids, predictions, languages, truncated, fields, model, source)
        written = list(map(_label_header, predictions.names[0]))
        if any(headers):
            traces = map(_trace_headers, headers)
            written = [(trace or []) + own for trace, own in zip(traces, written, strict=True)]
        return list(zip(map(str.encode, ids), values, written, strict=False))

    def value(
        self,
        ticket: Ticket,
        prediction: Prediction,
        truncated: bool,
        model: ModelIdentity,
        source: dict[str, Any],
        language: str | None = None,
    ) -> bytes:
        (one,), fields = Predictions.runs_of([prediction]), [ticket.fields]
        origin: list[_Piece] = [orjson.dumps(source)]
        return next(self._values([ticket.id], one, [language], [truncated], fields, model, origin))

    def tombstone(self, record: Record, tombstone: Tombstone) -> Payload:
        return tombstone.id.encode(), None, _trace_headers(record.headers)

    def _values(
        self,
        ids: Sequence[str],
        predictions: Predictions,
        languages: Sequence[str | None],
        truncated: Sequence[bool],
        fields: Sequence[dict[str, Any] | None],
        model: ModelIdentity,
        source: list[_Piece],
    ) -> Iterator[bytes]:
        """`fields` may be empty if no ticket has any."""
        rounded = _rounded(predictions.scores)
        names = [list(map(_quoted, of_rank)) for of_rank in predictions.names]
        scores = list(map(_each_as_json, rounded.tolist()))
        pieces: list[_Piece] = [b'{"schema":%d,"id":"' % LABEL_SCHEMA, _each_escaped(ids)]
        pieces += b'","label":', names[0], b',"confidence":', scores[0]
        for rank, (name, score) in enumerate(zip(names, scores, strict=True)):
            pieces += b'},{"label":' if rank else b',"top":[{"label":', name, b',"score":', score
        reasons = self._review.reasons(model, predictions, languages, truncated)
        pieces.append(map(_after_top, reasons or repeat(()), truncated, languages))
        pieces += b',"model":%b,"source":' % orjson.dumps(model.described()), *source
        pieces += _heads(predictions.heads)
        if predictions.labels or fields:
            chosen = predictions.labels or repeat(None)
            pieces.append(map(_further_keys, chosen, fields or repeat(None)))
        columns = [repeat(piece) if isinstance(piece, bytes) else piece for piece in pieces]
        return map(b"".join, zip(*columns, repeat(b"}"), strict=False))


@lru_cache(maxsize=_CACHED)
def _after_top(reasons: Reasons, truncated: bool, language: str | None) -> bytes:
    keys: dict[str, Any] = {"needs_review": bool(reasons)}
    keys |= {"review_reasons": reasons} if reasons else {}
    keys |= {"truncated": truncated, "language": language_code(language)}
    return b"}]," + orjson.dumps(keys)[1:-1]


@lru_cache(maxsize=_CACHED)
def _label_header(name: str) -> Headers:
    return [("label", name.encode())]


def written_scores(scores: Sequence[float]) -> list[bytes]:
    return _each_as_json(_rounded([scores])[0].tolist())


def _rounded(scores: Sequence[Sequence[float]]) -> NDArray[np.float64]:
    """Six decimals are all that fp32 holds."""
    rounded: NDArray[np.float64] = np.floor(np.array(scores) * 1e6 + 0.5) / 1e6
    return rounded


def _heads(heads: Mapping[str, Predictions]) -> Iterator[_Piece]:
    before = b',"heads":{'
    for name, head in heads.items():
        yield b'%b%b:{"label":' % (before, _quoted(name))
        yield map(_quoted, head.names[0])
        yield b',"confidence":'
        yield written_scores(head.scores[0])
        if head.labels:
            yield from (b',"labels":', map(orjson.dumps, head.labels))
        before = b"},"
    if heads:
        yield b"}}"


@lru_cache(maxsize=_CACHED)
def _origin(topic: str, partition: int) -> bytes:
    return b'{"topic":%b,"partition":%d,"offset":' % (orjson.dumps(topic), partition)


_quoted = lru_cache(maxsize=_CACHED)(orjson.dumps)


def _each_as_json(values: Sequence[float | bool | None]) -> list[bytes]:
    return orjson.dumps(values)[1:-1].split(b",")


def _each_escaped(texts: Sequence[str]) -> list[bytes]:
    """As JSON, less the quotes."""
    if b"\\" in (written := orjson.dumps(texts)):
        return [orjson.dumps(text)[1:-1] for text in texts]
    return written[2:-2].split(b'","')


def _trace_headers(headers: Headers | None) -> Headers | None:
    if not headers:
        return None
    # Of a repeated header the last one counts, as in Kafka's own clients.
    last = {name: value for name, value in headers if name in _TRACE_HEADERS}
    return [item for item in last.items() if len(item[1] or b"") <= MAX_TRACE_HEADER_BYTES] or None


def _further_keys(chosen: list[str] | None, copied: dict[str, Any] | None) -> bytes:
    keys = {} if chosen is None else {"labels": chosen}
    keys |= {} if copied is None else _fields_that_fit(copied)
    return b"," + orjson.dumps(keys)[1:-1] if keys else b""


def _fields_that_fit(fields: dict[str, Any]) -> dict[str, Any]:
    kept, dropped, bytes_left = {}, [], MAX_FIELDS_BYTES
    for name, value in fields.items():
        try:
            written = jsonvalue.dump(value)
        except TypeError:
            written = None
        if written is None or len(written) > bytes_left:
            dropped.append(name)
        else:
            kept[name] = orjson.Fragment(written)
            bytes_left -= len(written)
    return {"fields": kept, "fields_dropped": dropped} if dropped else {"fields": kept}
