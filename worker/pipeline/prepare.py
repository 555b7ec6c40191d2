"""Decode, validate and tokenize records. Runs off the consumer's thread."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from worker.delivery.job import Job, PreparedChunk
from worker.delivery.model import Classifier, Encoded
from worker.delivery.records import Decoded, Record, Rejection, Ticket
from worker.errors import RetryError
from worker.messages.decode import Decoder
from worker.settings import Settings
from worker.telemetry.health import Health
from worker.telemetry.logs import describe_without_text
from worker.telemetry.metrics import Metrics

_log = logging.getLogger(__name__)
_MAX_BACKOFF_S = 5.0


class Preparer:
    """For one model, whose cleaning rules and tokenizer it applies."""

    def __init__(
        self,
        settings: Settings,
        model: Classifier,
        metrics: Metrics,
        health: Health,
        closing: threading.Event,
        fallback_id: Callable[[Record], str] | None = None,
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

    def prepare(self, jobs: list[Job]) -> PreparedChunk | None:
        """Of one topic. None if the worker is stopping: the records then stay unfinished."""
        with self._health.working(), self._metrics.stage.labels("decode").time():
            contents = self._decode_all([job.record for job in jobs])
        if contents is None:
            return None
        encoded = []
        if places := [place for place, found in enumerate(contents) if type(found) is Ticket]:
            with self._health.working(), self._metrics.stage.labels("tokenize").time():
                encoded = self._tokenize(contents, places)
        lane = self._lane_of_topic.get(jobs[0].record.topic)
        epoch_at_zero_s = time.time() - time.monotonic()
        return PreparedChunk(jobs, contents, encoded, self._model, lane, epoch_at_zero_s)

    def _decode_all(self, records: list[Record]) -> list[Decoded] | None:
        if not self._skipped and not self._fallback_id:
            with contextlib.suppress(RetryError):
                decode = self._decoder.decode
                return [decode(record.key, record.value) for record in records]
        contents = []
        for record in records:
            if (content := self._decode(record)) is None:
                return None
            contents.append(content)
        return contents

    def _decode(self, record: Record) -> Decoded | None:
        if self._skipped and (record.topic, record.partition, record.offset) in self._skipped:
            return Rejection("skipped_by_operator", "--skip named this record; fix and replay it.")
        fallback_id = self._fallback_id(record) if self._fallback_id else None
        backoff_s = 0.1
        while True:
            try:
                return self._decoder.decode(record.key, record.value, fallback_id)
            except RetryError as error:
                _log.warning("Waiting to decode: %s", error)
                if self._closing.wait(backoff_s):
                    return None
                self._health.moved_on()
                backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)

    def _tokenize(self, contents: list[Any], places: list[int]) -> list[Encoded]:
        """The tickets at these places. One that the tokenizer fails on becomes a rejection."""
        try:
            return self._model.encode([contents[place].text for place in places])
        except Exception as error:
            self._model.encode(["Hello"])  # raises if the tokenizer itself is broken
            if half := len(places) // 2:
                first, second = places[:half], places[half:]
                return [*self._tokenize(contents, first), *self._tokenize(contents, second)]
            detail = f"The tokenizer failed on the text ({describe_without_text(error)}); "
            detail += "fix the ticket, then replay it."
            (place,) = places
            contents[place] = Rejection("inference_failed", detail, contents[place].id, "failed")
            return []
