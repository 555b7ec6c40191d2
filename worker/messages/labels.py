"""Labels and tombstones, as the output topic holds them. See schemas/label.schema.json."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np
import orjson

from worker.delivery.columns import picker
from worker.delivery.job import Job
from worker.delivery.model import ModelIdentity, Prediction, Predictions
from worker.delivery.records import Headers, Payload, Record, Ticket, Tombstone
from worker.messages import jsonvalue
from worker.settings.messages import MessageSettings

LABEL_SCHEMA = 1
# With these two limits no ticket can make its label too large for an ordinary topic.
MAX_FIELDS_BYTES = 64 * 1024
MAX_TRACE_HEADER_BYTES = 2048
_TRACE_HEADERS = ("traceparent", "tracestate")


class LabelWriter:
    """Writes many labels at once: each field is a column of JSON, and one template joins them."""

    def __init__(self, settings: MessageSettings) -> None:
        self._min_confidence = settings.min_confidence

    def labels(self, jobs: Sequence[Job]) -> list[Payload]:
        """For every ticket of these jobs, which have one model and one shape of prediction."""
        ids: list[str] = []
        truncated: list[bool] = []
        sources: list[bytes] = []
        headers: list[Headers | None] = []
        for job in jobs:
            ids += job.ids
            truncated += map(itemgetter(1), job.encoded)
            sources += _sources(job)
            headers += picker(job.rows)(job.range.records.headers)
        fields: list[dict[str, Any] | None] = []
        if any(job.fields for job in jobs):
            fields = [copied for job in jobs for copied in job.fields or [None] * job.size]
        predictions = Predictions.join([job.predictions for job in jobs if job.predictions])
        assert jobs[0].model
        values = self._values(ids, predictions, truncated, fields, jobs[0].model.identity, sources)
        carried = map(_trace_headers, headers) if any(headers) else repeat(None)
        return list(zip(map(str.encode, ids), values, carried, strict=False))

    def tombstone(self, record: Record, tombstone: Tombstone) -> Payload:
        return tombstone.id.encode(), None, _trace_headers(record.headers)

    def _values(
        self,
        ids: Sequence[str],
        predictions: Predictions,
        truncated: Sequence[bool],
        fields: Sequence[dict[str, Any] | None],
        model: ModelIdentity,
        sources: Iterable[bytes],
    ) -> list[bytes]:
        """`fields` may be empty if no ticket has any. `sources` are JSON objects."""
        # Six decimals are all that fp32 holds.
        scores = np.floor(np.array(predictions.scores) * 1e6 + 0.5) / 1e6
        top: list[Iterable[bytes]] = []
        for names, of_rank in zip(predictions.names, scores, strict=True):
            quoted = {name: orjson.dumps(name) for name in set(names)}
            top += list(map(quoted.__getitem__, names)), _each_as_json(of_rank.tolist())
        needs_review = _each_as_json((scores[0] < self._min_confidence).tolist())
        rows = zip(
            map(orjson.dumps, ids),
            *top[:2],
            *top,
            needs_review,
            _each_as_json(truncated),
            sources,
            _further_keys(predictions.labels, fields),
            strict=False,
        )
        return list(map(_template(len(scores), model).__mod__, rows))

    def value(
        self,
        ticket: Ticket,
        prediction: Prediction,
        truncated: bool,
        model: ModelIdentity,
        source: dict[str, Any],
    ) -> bytes:
        (predictions,), sources = Predictions.runs_of([prediction]), [orjson.dumps(source)]
        return self._values([ticket.id], predictions, [truncated], [ticket.fields], model, sources)[
            0
        ]


def _sources(job: Job) -> Iterable[bytes]:
    records, pick = job.range.records, picker(job.rows)
    start = b'{"topic":%b,"partition":%d' % (_literal(records.topic), records.partition)
    offsets, timestamps_ms = list(pick(records.offsets)), pick(records.timestamps_ms)
    places = zip(_each_as_json(offsets), _each_as_json(timestamps_ms), strict=True)
    return map((start + b',"offset":%b,"timestamp_ms":%b}').__mod__, places)


def _trace_headers(headers: Headers | None) -> Headers | None:
    if not headers:
        return None
    # Of a repeated header the last one counts, as in Kafka's own clients.
    last = {name: value for name, value in headers if name in _TRACE_HEADERS}
    return [item for item in last.items() if len(item[1] or b"") <= MAX_TRACE_HEADER_BYTES] or None


@lru_cache(maxsize=16)
def _template(top_size: int, model: ModelIdentity) -> bytes:
    top = b",".join([b'{"label":%b,"score":%b}'] * top_size)
    described = _literal({"name": model.name, "digest": model.digest, "engine": model.engine})
    return (
        b'{"schema":%d,"id":%%b,"label":%%b,"confidence":%%b,"top":[%b],"needs_review":%%b,'
        b'"truncated":%%b,"model":%b,"source":%%b%%b}'
    ) % (LABEL_SCHEMA, top, described)


def _literal(value: object) -> bytes:
    """As JSON within a template."""
    return orjson.dumps(value).replace(b"%", b"%%")


def _each_as_json(values: Sequence[float | bool | None]) -> list[bytes]:
    return orjson.dumps(values)[1:-1].split(b",")


def _further_keys(
    labels: Sequence[list[str]] | None, fields: Sequence[dict[str, Any] | None]
) -> Iterable[bytes]:
    if labels is None and not fields:
        return repeat(b"")

    def written(chosen: list[str] | None, copied: dict[str, Any] | None) -> bytes:
        keys = {} if chosen is None else {"labels": chosen}
        keys |= {} if copied is None else _fields_that_fit(copied)
        return b"," + orjson.dumps(keys)[1:-1] if keys else b""

    return map(written, labels or repeat(None), fields or repeat(None))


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
