"""Decode, validate and tokenize records. Runs off the consumer's thread."""

import logging
import threading
import time
from collections.abc import Callable

from worker.delivery.job import Job
from worker.delivery.model import Classifier, Encoded
from worker.delivery.records import Decoded, Record, Rejection, Ticket
from worker.errors import RetryError
from worker.messages.decode import Decoder
from worker.settings import Settings
from worker.settings.lanes import DEFAULT_LANE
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

    def prepare(self, jobs: list[Job]) -> list[Job]:
        with self._health.working(), self._metrics.stage.labels("decode").time():
            for job in jobs:
                job.content = self._decode(job.record)
                if job.content is None:
                    return []  # the worker is stopping, and the records stay unfinished
        tickets = [(job, job.content) for job in jobs if isinstance(job.content, Ticket)]
        if tickets:
            with self._health.working(), self._metrics.stage.labels("tokenize").time():
                self._tokenize(tickets)
        return jobs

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

    def _tokenize(self, tickets: list[tuple[Job, Ticket]]) -> None:
        try:
            encoded = self._model.encode([ticket.text for _, ticket in tickets])
        except Exception as error:
            self._model.encode(["Hello"])  # raises if the tokenizer itself is broken
            if len(tickets) > 1:
                self._tokenize(tickets[: len(tickets) // 2])
                self._tokenize(tickets[len(tickets) // 2 :])
            else:
                job, ticket = tickets[0]
                detail = f"The tokenizer failed on the text ({describe_without_text(error)}); "
                detail += "fix the ticket, then replay it."
                job.content = Rejection("inference_failed", detail, ticket.id, "failed")
            return
        for (job, ticket), tokens in zip(tickets, encoded, strict=True):
            self._fill(job, ticket, tokens)

    def _fill(self, job: Job, ticket: Ticket, encoded: Encoded) -> None:
        job.model, job.encoded, job.tokens = self._model, encoded, len(encoded.token_ids)
        job.lane = self._lane_of_topic.get(job.record.topic) or ticket.lane or DEFAULT_LANE
        if ticket.deadline_s is not None:
            job.deadline_s = ticket.deadline_s - time.time() + time.monotonic()
