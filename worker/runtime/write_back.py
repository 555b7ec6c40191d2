"""`write-back`: each label's way to its ticket, and what the desk's answers mean for it."""

import logging
import random
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from worker.config.commands import WriteBackOptions
from worker.config.settings import Settings
from worker.core.records import Record, Rejection
from worker.errors import RefusalError, StopError, UsageError
from worker.kafka.client.cluster import Cluster, stopping
from worker.kafka.tools.publisher import Publisher
from worker.kafka.tools.reader import Follower, group_starts, read_topic
from worker.messages.dead_letters import DeadLetterWriter
from worker.messages.labels import Answers, read_as
from worker.metrics import WriteBackMetrics
from worker.models.folder import BUILTIN_NAMES, is_model_folder, read_manifest
from worker.models.locate import locate
from worker.runtime.desk import DeskClient, DeskError, desk_fields
from worker.runtime.health import Health, serving

_log = logging.getLogger("worker")
_BUSY = (0, 408, 429, 500, *range(502, 600))
# How often a label is tried on each status, before it is a dead letter.
_TRIES = dict.fromkeys((400, 406, 413, 414, 422, 423), 1) | dict.fromkeys((404, 409, 412), 6)
_SERVER_ERROR_TRIES, _LONGEST_BACKOFF_S = 10, 30
_SURVEYED, _RECENT = 100_000, 10
_MOST_HELD, _TRUSTED_DENIALS, _TOO_MANY_GONE = 100, 3, 5
_LETTER_BYTES = 1_000_000
_NONE_FOUND = (
    "The desk has none of the tickets so far, so nothing is committed. Check --url, that the "
    "labels' IDs are the desk's, and that this user may see the tickets."
)


class _StoppedError(Exception):
    """A stop came during a wait."""


class WriteBack:
    def __init__(
        self,
        options: WriteBackOptions,
        settings: Settings,
        show: Callable[[dict[str, Any]], None],
    ) -> None:
        """A dry run gives each update to `show`."""
        self.outcomes: Counter[str] = Counter()
        self.stop = threading.Event()
        self._options, self._settings, self._show = options, settings, show
        self._kafka = replace(settings.kafka, group=f"{settings.kafka.group}.write-back")
        self._fields, self._desk = desk_fields(settings.desk), DeskClient(settings.desk)
        self._cluster = Cluster(self._kafka)
        self._metrics, self._health = WriteBackMetrics(), Health(settings.run.inference_timeout_s)
        self._follower: Follower | None = None
        self._written_ms: int | None = None  # when the label in hand was
        self._metrics.delay.set_function(self._delay_s)
        self._has_seen_labels = False
        self._newest: dict[tuple[int, bytes | None], int] = {}  # offsets by ID, in the backlog
        self._found: str | None = None  # the ID of the last ticket that could be read
        # A 403 or a 500 may be about one ticket or all, and only a success elsewhere can tell.
        # Each write earns the trust to refuse a few. Without it, labels are held for another try.
        self._trust = 0
        self._held: deque[Record] = deque()

    def run(self) -> bool:
        """False if `stop` came first."""
        kafka, options, telemetry = self._kafka, self._options, self._settings.telemetry
        self._settings.check_topics()
        with ExitStack() as stack, suppress(_StoppedError), stopping("follow the labels"):
            stack.enter_context(self._desk.http)
            probes = self._health.problem, self._health.not_ready
            stack.enter_context(serving(telemetry, self._metrics.registry, *probes))
            cluster, starts = self._cluster, partial(group_starts, options.start_from)
            read = partial(read_topic, cluster, kafka.output_topic)
            self._survey(islice(read(self._survey_starts), _SURVEYED))
            if options.dry_run:
                for record in read(starts):
                    self._take(record, is_last_try=True)
                return True
            if cluster.missing([kafka.dlq_topic]):
                _log.warning("There is no topic %s, so a refusal will stop it.", kafka.dlq_topic)
            follower = Follower(cluster, options.start_from, options.until)
            self._follower = stack.enter_context(closing(follower))
            self._health.ready = True
            _log.info("Writing back", extra={"desk": self._desk.host, "group": kafka.group})
            return self._follow(follower)
        return False

    def _survey_starts(self, consumer: Any, topic: str, ends: dict[int, int]) -> dict[int, int]:
        """Where few labels wait, the last ones show what the workers write."""
        starts = group_starts(self._options.start_from, consumer, topic, ends)
        return {n: min(start, max(0, ends[n] - _RECENT)) for n, start in starts.items()}

    def _survey(self, records: Iterable[Record]) -> None:
        """Before any write, checks the classes of the labels that wait, and of their model."""
        classes: dict[str, set[str]] = defaultdict(set)
        name, others = None, 0
        for record in records:
            if record.value is None:
                self._newest[record.partition, record.key] = record.offset
            elif label := read_as(Answers, record):
                self._newest[record.partition, label.id.encode()] = record.offset
                name, self._has_seen_labels = label.model.name, True
                for head, names in label.classes().items():
                    classes[head].update(() if label.needs_review else names)
            else:
                others += 1
        if others >= _RECENT and not classes:
            raise StopError(f"No record in {self._kafka.output_topic} is a label.")
        for head, labels in self._model_classes(name).items():
            classes[head].update(labels)
        for field in self._fields:
            if classes and field.head not in classes:
                raise UsageError(
                    f"--set {field.path}={field.head}: the labels have no such head. After the `=` "
                    f"put one of {', '.join(sorted(classes))}."
                )
            field.expect(classes.get(field.head, ()))

    def _model_classes(self, name: str | None) -> dict[str, tuple[str, ...]]:
        """By head. Of --model, or else of the built-in one if the labels or --map point to it."""
        model = self._settings.model.model
        if model and not (model in BUILTIN_NAMES or model[0] in "./~" or Path(model).is_dir()):
            return {}  # on Hugging Face, and not worth a download
        if not is_model_folder(path := locate(model or "builtin").path):
            return {}
        manifest = read_manifest(path)
        mapped = {label for field in self._fields for label in field.values}
        takes_ids = any(field.takes_ids for field in self._fields)
        is_mapped = mapped.intersection(manifest.labels) if mapped else takes_ids
        if not model and not (is_mapped if name is None else name.startswith(manifest.name)):
            return {}
        return {"label": manifest.labels, **{head.name: head.labels for head in manifest.heads}}

    def _follow(self, follower: Follower) -> bool:
        while not self.stop.is_set():
            self._health.beat()
            if self._held and (self._trust or follower.is_idle or len(self._held) >= _MOST_HELD):
                self._take(self._held.popleft(), is_last_try=True)
                follower.stay()
            elif record := follower.poll():
                if not self._has_seen_labels and read_as(Answers, record):
                    self._survey([record])
                self._take(record, is_last_try=False)
            elif follower.is_idle:
                self._written_ms = None
            # Under a wrong --url every ticket would be gone, and its label lost.
            missed = 0 if self._found else self.outcomes["gone"]
            is_over = self._options.until and follower.is_idle and not self._held
            if is_over and missed >= _TOO_MANY_GONE:
                raise StopError(_NONE_FOUND)
            if is_over or not (self._held or missed):
                follower.settle()
            if is_over and follower.has_ended():
                return True
        return False

    def _take(self, record: Record, *, is_last_try: bool) -> None:
        label, self._written_ms = read_as(Answers, record), record.timestamp_ms
        try:
            if record.value is None:
                outcome = "tombstone"
            elif label is None:
                outcome = "not_a_label"
                _log.warning("Not a label", extra={"record": record.place})
            elif self._newest.get((record.partition, label.id.encode()), 0) > record.offset:
                outcome = "superseded"
            else:
                outcome = self._deliver(label)
        except DeskError as error:
            if self._options.dry_run or (is_last_try and error.status != 500):
                raise StopError(
                    f"{self._said(error)}. Check --url, --method, the credentials and their "
                    "rights. Redirects are not followed. If only some tickets are forbidden, a "
                    "run that can set another makes them dead letters."
                ) from None
            self._held.append(record)
            return
        except RefusalError as refusal:
            outcome = "refused"
            _log.warning("Refused", extra={"cause": refusal.detail, "label": record.place})
            rejection = Rejection(
                refusal.reason, refusal.detail, label.id if label else None, "failed"
            )
            self._dead_letter(record, rejection)
        self.outcomes[outcome] += 1
        self._metrics.outcomes.labels(outcome).inc()
        if outcome == "gone" and not self._found and self.outcomes[outcome] == _TOO_MANY_GONE:
            _log.warning(_NONE_FOUND)

    def _deliver(self, label: Answers) -> str:
        """Each try reads the ticket anew, since a person may have changed it during the wait."""
        tries, deadline_s = Counter[int](), time.monotonic() + self._kafka.connect_timeout_s
        while True:
            try:
                return self._update(label)
            except DeskError as error:
                status, said = error.status, self._said(error)
                # A write's 404 may mean a wrong --method, which the next read shows.
                if status == 410 or (status == 404 and error.method == "GET"):
                    return "gone"
                tries[status] += 1
                is_denial = status not in (*_BUSY, *_TRIES) and not error.names_a_wait
                is_doubtful = is_denial or tries[500] >= _SERVER_ERROR_TRIES
                if is_doubtful and not self._is_only_this_ticket(error):
                    raise
                if is_doubtful or tries[status] == _TRIES.get(status):
                    paths = ", ".join(field.path for field in self._fields)
                    detail = f"{said}; check that this ticket can take {paths}."
                    raise RefusalError("desk_refused", detail) from None
                if not self._desk.has_answered and time.monotonic() > deadline_s:
                    raise StopError(f"Cannot reach the desk. {said}. Check --url.") from None
                if status == 429 and error.method != "GET" and tries[status] > 1:
                    self._desk.space_out()
                self._metrics.retries.inc()
                _log.log(logging.INFO if status == 429 else logging.WARNING, "%s; waiting", said)
                if not error.names_a_wait:
                    backoff_s = min(0.05 * 2 ** min(tries.total(), 10), _LONGEST_BACKOFF_S)
                    self._wait_until(time.monotonic() + backoff_s * random.uniform(0.5, 1))

    def _update(self, label: Answers) -> str:
        wanted = {field: values for field in self._fields if (values := field.values_for(label))}
        if not wanted:
            return "needs_review" if label.needs_review else "no_value"
        self._wait_until(self._desk.ready_s)
        ticket = self._desk.read(label.id)
        self._found = label.id
        if self._desk.is_gone(ticket.fields):
            return "gone"
        update: dict[str, Any] = {}
        outcomes = [field.offer(values, ticket.fields, update) for field, values in wanted.items()]
        if not update:
            return "kept" if "kept" in outcomes else "unchanged"
        if self._options.dry_run:
            self._show({"id": label.id, "update": update})
            return "would_set"
        self._desk.write(ticket, update)
        self._trust = _TRUSTED_DENIALS + len(self._held)
        for field in wanted:
            if not field.is_seen:  # a desk may ignore a field that it does not know
                field.read(self._desk.read(label.id).fields, must_show=True)
        return "set"

    def _is_only_this_ticket(self, error: DeskError) -> bool:
        trust, self._trust = self._trust, 0
        if not self._found or not (trust or error.method == "GET"):
            return False
        self._wait_until(self._desk.ready_s)
        try:
            self._desk.read(self._found)
        except DeskError as other:
            if other.status in _BUSY:  # so nothing is known yet
                error.status = 500
            return False
        self._trust = max(0, trust - 1)
        return True

    def _wait_until(self, ready_s: float) -> None:
        while not self.stop.wait(min(ready_s - time.monotonic(), 0.5)):
            self._health.beat()
            if time.monotonic() >= ready_s:
                return
            if self._follower:
                self._follower.stay()
        raise _StoppedError

    def _delay_s(self) -> float:
        written_ms = self._written_ms
        return time.time() - written_ms / 1000 if written_ms else 0

    def _said(self, error: DeskError) -> str:
        return f"{self._desk.host} gave {error.cause} for a {error.method}"

    @cached_property
    def _publisher(self) -> Publisher:
        self._cluster.require_topics([self._kafka.dlq_topic])
        return Publisher(self._kafka, self._settings.messages, self._kafka.dlq_topic)

    def _dead_letter(self, record: Record, rejection: Rejection) -> None:
        """Returns once the broker has it."""
        if self._options.dry_run:
            return
        publisher, topic = self._publisher, self._kafka.dlq_topic
        room = min(self._cluster.max_message_bytes(topic) or _LETTER_BYTES, _LETTER_BYTES)
        writer = DeadLetterWriter(self._settings.messages, self._kafka.group)
        key, value, headers = writer.letter(record, rejection, room)
        publisher.publish(replace(record, key=key, value=value, headers=headers))
        publisher.flush()
        if publisher.too_large:
            raise StopError(f"{topic} takes no dead letter this large. Raise its limit.")
