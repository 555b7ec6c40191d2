"""Labels and tombstones, as the output topic holds them. See schemas/label.schema.json."""

from typing import Any

import orjson

from worker.delivery.model import ModelIdentity, Prediction
from worker.delivery.records import Headers, Output, Record, Ticket, Tombstone
from worker.messages import jsonvalue
from worker.settings.messages import MessageSettings

LABEL_SCHEMA = 1
# With these two limits no ticket can make its label too large for an ordinary topic.
MAX_FIELDS_BYTES = 64 * 1024
MAX_TRACE_HEADER_BYTES = 2048
_TRACE_HEADERS = ("traceparent", "tracestate")


class LabelWriter:
    def __init__(self, settings: MessageSettings) -> None:
        self._min_confidence = settings.min_confidence
        self._last_model: tuple[ModelIdentity | None, orjson.Fragment | None] = None, None

    def value(
        self,
        ticket: Ticket,
        prediction: Prediction,
        truncated: bool,
        model: ModelIdentity,
        source: dict[str, Any],
    ) -> bytes:
        # Six decimals are all that fp32 holds. This is several times as fast as round(score, 6).
        top = [{"label": name, "score": int(s * 1e6 + 0.5) / 1e6} for name, s in prediction.top]
        best: dict[str, Any] = top[0]
        last_model, model_json = self._last_model
        if model is not last_model:
            described = {"name": model.name, "digest": model.digest, "engine": model.engine}
            model_json = orjson.Fragment(orjson.dumps(described))
            self._last_model = model, model_json
        label = {
            "schema": LABEL_SCHEMA,
            "id": ticket.id,
            "label": best["label"],
            "confidence": best["score"],
            "top": top,
            "needs_review": best["score"] < self._min_confidence,
            "truncated": truncated,
            "model": model_json,
            "source": source,
        }
        if prediction.labels is not None:
            label["labels"] = prediction.labels
        if ticket.fields is not None:
            label |= _fields_that_fit(ticket.fields)
        return orjson.dumps(label)

    def label(
        self,
        topic: str,
        record: Record,
        ticket: Ticket,
        prediction: Prediction,
        truncated: bool,
        model: ModelIdentity,
    ) -> Output:
        source = {
            "topic": record.topic,
            "partition": record.partition,
            "offset": record.offset,
            "timestamp_ms": record.timestamp_ms,
        }
        value = self.value(ticket, prediction, truncated, model, source)
        headers = _trace_headers(record.headers) if record.headers else None
        return Output(topic, ticket.id.encode(), value, headers)

    def tombstone(self, topic: str, record: Record, tombstone: Tombstone) -> Output:
        return Output(topic, tombstone.id.encode(), None, _trace_headers(record.headers))


def _trace_headers(headers: Headers | None) -> Headers | None:
    if not headers:
        return None
    # Of a repeated header the last one counts, as in Kafka's own clients.
    last = {name: value for name, value in headers if name in _TRACE_HEADERS}
    return [item for item in last.items() if len(item[1] or b"") <= MAX_TRACE_HEADER_BYTES] or None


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
