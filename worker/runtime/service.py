"""The worker: checks the cluster, loads and reloads the model, runs the loop, and stops in order.

For `demo` and `tune` it also runs on a cluster inside the process.
"""

import contextlib
import dataclasses
import gc
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

from worker.config.settings import (
    USUAL_CORRECTIONS_TOPIC,
    KafkaSettings,
    ModelSettings,
    RunSettings,
    Settings,
    TelemetrySettings,
)
from worker.core.records import Classifier
from worker.engines import load_model
from worker.errors import RetryError, StopError, UsageError, describe_without_text
from worker.kafka.client.cluster import CORRECTIONS, ERASABLE, Cluster, embedded_cluster, sized
from worker.kafka.commit.at_least_once import AtLeastOnce
from worker.kafka.commit.committer import Committer
from worker.kafka.commit.exactly_once import ExactlyOnce
from worker.kafka.consumer import KafkaSource
from worker.kafka.tools.reader import read_topic
from worker.messages.decode import Decoder
from worker.messages.routing import RouteError, Routes, holds_id
from worker.metrics import Metrics
from worker.runtime.health import serving
from worker.runtime.limits import Governor
from worker.runtime.loop import Pipeline
from worker.runtime.profile import load_profile, profile_for

_log = logging.getLogger("worker")

_WATCH_EVERY_S = 2.0
_FIRST_RETRY_S, _LONGEST_RETRY_S = 2.0, 600.0
# Shares of --drain-timeout-s: labelling what was read, the last commit, and closing each part.
_DRAIN_SHARE, _COMMIT_SHARE, _CLOSE_SHARE = 0.6, 0.25, 0.05
# A dead letter with no payload cannot be replayed, so a wrong setting must not make them all.
_UNREPLAYABLE_SHARE = 0.5
_KEYS_CHECKED = 100
UNFINISHED = "Stopped before --until was reached. Run it again, in the same group, for the rest."


class FolderWatch:
    """Polls, since network volumes send no events. Make it before the folder is first read."""

    def __init__(self, model: str | None) -> None:
        self._folder = Path(model or "").expanduser()
        if not (model and self._folder.is_dir()):
            raise UsageError("--watch-model needs a folder in --model.")
        self._loaded = self._seen = self._files()

    def has_changed(self) -> bool:
        """Only once it has stayed the same between two calls, since a copy takes a while."""
        before, self._seen = self._seen, self._files()
        return bool(before) and before == self._seen != self._loaded

    def mark_loaded(self) -> None:
        self._loaded = self._files()

    def _files(self) -> set[tuple[Path, int, int, int]]:
        try:
            found = [(path, path.stat()) for path in self._folder.rglob("*") if path.is_file()]
        except OSError:  # it is being replaced
            return set()
        return {(path, stat.st_ino, stat.st_size, stat.st_mtime_ns) for path, stat in found}


class Worker:
    """`run` blocks. `stop` and `reload` may be called from any thread or a signal handler."""

    def __init__(
        self, settings: Settings, load: Callable[[ModelSettings], Classifier] = load_model
    ) -> None:
        if settings.run.processes > 1:
            raise UsageError("A worker in Python is one process. Use `ticket-worker run` for more.")
        self.settings = settings
        self.metrics = Metrics()
        self._pipeline = Pipeline(settings, self.metrics)
        self.health = self._pipeline.health
        self.metrics.healthy.set_function(lambda: self.health.problem() is None)
        self.started = False  # it may hold partitions, so ending the process is not harmless
        self.threads_ended = True  # false if one hung, and only ending the process can stop it
        self._load_model = load
        self._watch = FolderWatch(settings.model.model) if settings.run.watch_model else None
        self._reloads: queue.SimpleQueue[bool] = queue.SimpleQueue()  # safe in a signal handler
        self._is_reloading = False

    def run(self) -> bool:
        """Label tickets until `stop` or --until. False if `stop` came before --until was reached.

        Raises StopError for anything else.
        """
        telemetry, run = self.settings.telemetry, self.settings.run
        share = run.max_dead_letter_share
        if share is None and self.settings.messages.dlq_payload == "none":
            share = _UNREPLAYABLE_SHARE
        with contextlib.ExitStack() as stack:
            probes = self.health.problem, self.health.not_ready
            stack.enter_context(serving(telemetry, self.metrics.registry, *probes))
            cluster = self._checked_cluster()
            self._pipeline.start(self._load(), share, samples=True)
            self.started = True
            close_s = run.drain_timeout_s * _CLOSE_SHARE
            stack.callback(self._close, self._pipeline.close, close_s)
            finished = not self._pipeline.shutdown.requested and self._serve(cluster, close_s)
        if run.must_finish and not finished:
            raise StopError(UNFINISHED)
        return finished or run.until is None

    def stop(self) -> None:
        """Finish what was read, commit, and make `run` return."""
        self._pipeline.shutdown.request(self.settings.run.drain_timeout_s * _DRAIN_SHARE)
        self.health.ready = False
        self.reload()  # which wakes that thread, to end

    def reload(self) -> None:
        """Load the model again beside the running one, and switch to it if it passes its checks."""
        if self._reloads.empty():  # those during a load add up to one, which sees the newest files
            self._reloads.put(True)

    def _load(self) -> Governor:
        path, wanted = self.settings.batching.profile, self.settings.model
        saved = load_profile(path) if path else None  # a wrong file is found before the slow part
        old = self._pipeline.governor if self.started else None
        if old:  # a GPU with no room for a second model must refuse it, and not send it to the CPU
            wanted = dataclasses.replace(wanted, device=old.model.traits.device)
        model, routes = self._load_model(wanted), Routes(self.settings.kafka)
        routes.check(model.labels, old.model.labels if old else None)
        if gaps := routes.gaps(model.labels):
            _log.warning("%s", gaps)
        profile = profile_for(model, self.settings, saved, old.profile if old else None)
        return Governor(model, profile, self.settings, self.metrics)

    def _serve_reloads(self) -> None:
        retry_at_s, backoff_s, shutdown = math.inf, _FIRST_RETRY_S, self._pipeline.shutdown
        while not shutdown.requested:
            try:
                asked = self._reloads.get(timeout=_WATCH_EVERY_S)
            except queue.Empty:
                asked = bool(self._watch and self._watch.has_changed())
            if not shutdown.requested and (asked or time.monotonic() >= retry_at_s):
                backoff_s = _FIRST_RETRY_S if asked else min(2 * backoff_s, _LONGEST_RETRY_S)
                self._is_reloading = True
                retry_at_s = math.inf if self._load_again() else time.monotonic() + backoff_s
                self._is_reloading = False

    def _load_again(self) -> bool:
        """False if another try may help: a copy may end, a volume return or memory be freed."""
        _log.info("Loading the model again")
        if self._watch:
            self._watch.mark_loaded()
        gc.collect()  # a model that was replaced earlier may still be held by its own cycles
        try:
            self._pipeline.mailbox.post(partial(self._switch, self._load()))
        except Exception as error:
            cause = str(error) if isinstance(error, StopError) else describe_without_text(error)
            _log.error("The new model is refused, and the old one goes on: %s", cause)
            self.metrics.model_reloads.labels("failed").inc()
            return isinstance(error, RouteError)
        return True

    def _switch(self, governor: Governor) -> None:
        self._pipeline.use_model(governor)
        self.metrics.model_reloads.labels("ok").inc()
        identity = governor.model.identity
        _log.info("Switched model", extra={"model": identity.name, "digest": identity.digest})

    def _checked_cluster(self) -> Cluster:
        """Before the model loads, so that a wrong address or topic is found at once."""
        kafka, inputs = self.settings.kafka, self.settings.input_topics
        self.settings.check_topics()
        cluster = Cluster(kafka)
        _create_topics(cluster, self.settings)
        cluster.require_topics([*inputs, *kafka.written_topics])
        if kafka.is_trial:
            _log.warning(
                "Group %s runs beside the live one, and writes only to %s",
                kafka.group,
                ", ".join(kafka.written_topics),
            )
        return cluster

    def _serve(self, cluster: Cluster, close_s: float) -> bool:
        """Whether the sources ended before a stop came."""
        settings, pipeline = self.settings, self._pipeline
        kind = ExactlyOnce if settings.run.guarantee == "exactly-once" else AtLeastOnce
        failures, hanging = self.health.commit_failures, self.health.maybe_hanging
        committer = kind(
            settings, cluster, pipeline.coordinator, pipeline.mailbox, pipeline.observer, failures
        )
        with contextlib.ExitStack() as stack:
            stack.callback(self._close, committer.close, close_s)
            # Lanes' topics first, so that they have the first claim on --max-rate.
            topics = sorted(settings.input_topics, key=settings.kafka.input_topic.__contains__)
            sources = [KafkaSource(t, committer, hanging, pipeline.shutdown) for t in topics]
            threading.Thread(target=self._serve_reloads, name="reload", daemon=True).start()
            stack.callback(self.stop)
            self._announce()
            try:
                for _ in pipeline.turns(sources):
                    committer.tick()
            except Exception:
                # What was acknowledged can still be committed, which saves repeating it.
                with contextlib.suppress(Exception):
                    self._last_commit(committer, min(2.0, close_s))
                raise
            finished = not pipeline.shutdown.requested
            self._last_commit(committer, settings.run.drain_timeout_s * _COMMIT_SHARE)
        self.threads_ended &= not self._is_reloading
        _log.info("Stopped")
        return finished

    def _announce(self) -> None:
        model, limits = self._pipeline.governor.model, self._pipeline.governor.limits
        self.health.ready = not self._pipeline.shutdown.requested
        fields = {
            "topics": list(self.settings.input_topics),
            "guarantee": self.settings.run.guarantee,
            "model": model.identity.name,
            "digest": model.identity.digest,
            "engine": model.identity.engine,
            "device": model.traits.device,
        }
        _log.info("Ready", extra=fields | limits.as_settings())

    def _last_commit(self, committer: Committer, wait_s: float) -> None:
        self.stop()
        coordinator = self._pipeline.coordinator
        ledgers = coordinator.partitions.by_partition.values()
        coordinator.give_up(ledgers, self.health.maybe_hanging())
        if not committer.settle_all(wait_s):
            raise StopError(
                "Kafka did not take the last commit in time. No ticket is lost: the next worker "
                "starts from the commit before. Check the brokers."
            )

    def _close(self, close: Callable[[float], bool], wait_s: float) -> None:
        self.threads_ended &= close(wait_s)


def _create_topics(cluster: Cluster, settings: Settings) -> None:
    kafka, max_value_bytes = settings.kafka, settings.messages.max_value_bytes
    if not settings.run.create_topics:
        if settings.run.shadow:
            cluster.create_topics([], max_value_bytes)
        return
    cluster.create_topics(settings.input_topics, max_value_bytes)
    if missing := cluster.missing(kafka.routed_topics):
        # A worker that cannot read a topic's settings would not know to key its copies by ID.
        compacted = bool(cluster.topic_config(kafka.output_topic)) and all(
            _keys_are_ids(cluster, settings, topic) for topic in settings.input_topics
        )
        config = sized(max_value_bytes) | (ERASABLE if compacted else {})
        cluster.create(dict.fromkeys(missing, config))
    if not (kafka.is_trial or cluster.is_embedded):
        name = settings.corrections.corrections_topic or USUAL_CORRECTIONS_TOPIC
        try:
            cluster.create({name: CORRECTIONS})
        except StopError as error:  # the worker itself does not use it
            _log.warning("Going on without a corrections topic: %s", error)


def _keys_are_ids(cluster: Cluster, settings: Settings, topic: str) -> bool:
    """Where they are not, as with a customer's, copies keep them and the order that they give."""
    if settings.messages.preset == "debezium":
        return True
    decoder = Decoder(settings.messages)
    for record in islice(read_topic(cluster, topic), _KEYS_CHECKED):
        try:
            content = decoder.decode(record.key, record.value, None, record.headers, record.topic)
        except RetryError:
            return False
        ticket_id = getattr(content, "id", None)
        if record.key and ticket_id and not holds_id(record.key, ticket_id.encode()):
            return False
    return True


@contextlib.contextmanager
def embedded_worker(
    settings: Settings, model: Classifier, fetch_wait_ms: int = 5
) -> Iterator[tuple[Worker, Callable[[], object]]]:
    """Yields the worker, and a call that raises what stopped it early. It logs only errors.

    The cluster sits out every idle fetch in full, so a ticket may wait `fetch_wait_ms`.
    """
    # The classic protocol takes 3 s to form a group there.
    properties = (f"fetch.wait.max.ms={fetch_wait_ms}", "consumer.group.protocol=consumer")
    given = settings.kafka
    kafka = KafkaSettings(
        kafka_property=properties, route=given.route, review_topic=given.review_topic
    )
    with contextlib.ExitStack() as stack:
        stack.callback(_log.setLevel, _log.level)
        _log.setLevel(logging.ERROR)
        brokers = stack.enter_context(embedded_cluster([*kafka.input_topic, *kafka.written_topics]))
        settings = dataclasses.replace(
            settings,
            kafka=dataclasses.replace(kafka, brokers=brokers),
            run=RunSettings(),
            telemetry=TelemetrySettings(http_port=0),
            batching=dataclasses.replace(settings.batching, lane=(), urgent_topic=()),
        )
        worker = Worker(settings, lambda _: model)
        running = stack.enter_context(ThreadPoolExecutor(1, "worker")).submit(worker.run)
        try:
            while not (running.done() or worker.metrics.total("rebalances_total")):
                time.sleep(0.01)
            yield worker, lambda: running.done() and running.result()
        finally:
            worker.stop()
        running.result()
