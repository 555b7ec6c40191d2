"""Decode, validate and tokenize records, and find their languages, off the loop's thread."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from worker.delivery.columns import picker
from worker.delivery.job import Job, Prepared
from worker.delivery.model import Classifier, Encoded
from worker.delivery.records import Decoded, DecodedChunk, Headers, Record, Rejection
from worker.errors import RetryError
from worker.messages.decode import Decoder
from worker.settings import Settings
from worker.telemetry.health import Health
from worker.telemetry.logs import describe_without_text
from worker.telemetry.metrics import Metrics
from worker.text.language.detect import languages_of

_log = logging.getLogger(__name__)
_MAX_BACKOFF_S = 5.0
_NO_TOKENS = Encoded((), False)

FallbackId = Callable[[Record], str | None]


class Preparer:
    """For one model, whose cleaning rules and tokenizer it applies."""

    def __init__(
        self,
        settings: Settings,
        model: Classifier,
        metrics: Metrics,
        health: Health,
        closing: threading.Event,
        fallback_id: FallbackId | None = None,
    ) -> None:
        lanes = settings.batching.lanes()
        self._decoder = Decoder(settings.messages, model.cleaning, lanes)
        self._lane_of_topic = {topic: lane.name for lane in lanes for topic in lane.topics}
        self._skipped = frozenset(settings.run.skip)
        self._model = model
        self._metrics = metrics
        self._health = health
        self._closing = closing
        self._fallback_id = fallback_id

    def prepare(self, jobs: list[Job]) -> Prepared | None:
        """Of one topic. None if the worker is stopping: the records then stay unfinished."""
        with self._health.working(), self._metrics.stage.labels("decode").time():
            decoded = self._decode_all(jobs)
        if decoded is None:
            return None
        encoded = [_NO_TOKENS] * len(decoded.texts)
        languages: list[str | None] = [None] * len(decoded.texts)
        if any(decoded.texts):
            with self._health.working(), self._metrics.stage.labels("language").time():
                languages = languages_of([text or "" for text in decoded.texts])
            with self._health.working(), self._metrics.stage.labels("tokenize").time():
                encoded = self._tokenize(decoded, range(len(decoded.texts)))
        lane = self._lane_of_topic.get(jobs[0].ledger.topic)
        epoch_at_zero_s = time.time() - time.monotonic()
        return Prepared(jobs, decoded, encoded, languages, self._model, lane, epoch_at_zero_s)

    def _decode_all(self, jobs: list[Job]) -> DecodedChunk | None:
        keys: list[bytes | None] = []
        values: list[bytes | None] = []
        headers: list[Headers | None] = []
        for job in jobs:
            pick = picker(job.rows)
            keys += pick(job.range.records.keys)
            values += pick(job.range.records.values)
            headers += pick(job.range.records.headers)
        if not self._skipped and not self._fallback_id:
            with contextlib.suppress(RetryError):
                return self._decoder.decode_all(keys, values, headers, jobs[0].ledger.topic)
        decoded = DecodedChunk([None] * len(keys), [None] * len(keys), {})
        for place, record in enumerate(job.range.records[n] for job in jobs for n in job.rows):
            if (content := self._decode(record)) is None:
                return None
            decoded.put(place, content)
        return decoded

    def _decode(self, record: Record) -> Decoded | None:
        if self._skipped and (record.topic, record.partition, record.offset) in self._skipped:
            return Rejection("skipped_by_operator", "--skip named this record; fix and replay it.")
        fallback_id = self._fallback_id(record) if self._fallback_id else None
        backoff_s = 0.1
        while True:
            try:
                return self._decoder.decode(
                    record.key, record.value, fallback_id, record.headers, record.topic
                )
            except RetryError as error:
                _log.warning("Waiting to decode: %s", error)
                if self._closing.wait(backoff_s):
                    return None
                self._health.moved_on()
                backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)

    def _tokenize(self, decoded: DecodedChunk, places: range) -> list[Encoded]:
        """A ticket that the tokenizer fails on becomes a rejection."""
        texts = decoded.texts[places.start : places.stop]
        try:
            encoded = self._model.encode(list(filter(None, texts)))
        except Exception as error:
            self._model.encode(["Hello"])  # raises if the tokenizer itself is broken
            if half := len(places) // 2:
                return self._tokenize(decoded, places[:half]) + self._tokenize(
                    decoded, places[half:]
                )
            detail = f"The tokenizer failed on the text ({describe_without_text(error)}); "
            detail += "fix the ticket, then replay it."
            ticket_id = decoded.ids[places[0]]
            decoded.put(places[0], Rejection("inference_failed", detail, ticket_id, "failed"))
            return [_NO_TOKENS]
        if len(encoded) == len(texts):
            return encoded
        of_tickets = iter(encoded)
        return [next(of_tickets) if text else _NO_TOKENS for text in texts]
