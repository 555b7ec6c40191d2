"""Reading one input topic as a member of the group, with a ledger for each partition that it holds.

Each topic has its own consumer, since a consumer has one queue for all that it reads.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from confluent_kafka import (
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    TopicPartition,
)

from worker.config.settings import Settings
from worker.core.ledger import CommitPoint, Ledger
from worker.core.records import Job
from worker.core.scheduler import MicroBatch
from worker.errors import StopError, UsageError
from worker.kafka.client.cluster import Cluster, explain
from worker.kafka.client.fetching import (
    UNREADABLE,
    BoundedReader,
    consecutive_runs,
    consumer_config,
    to_records,
)
from worker.kafka.client.positions import TIMEOUT_S, Backfill, TopicWatch, Truncations, position_of
from worker.kafka.client.reading import reading_of
from worker.kafka.commit.committer import Committer
from worker.threads import Shutdown

_log = logging.getLogger(__name__)

# Pausing throws away what was fetched, so a short stall only reads nothing. A longer one must
# pause and go on polling, or the group would drop the worker.
_PAUSE_AFTER_S = 1.0
WATCH_EVERY_S = 1.0
# Between the end of a session and the poll that runs `on_lost`, a few such checks are normal.
CHECKS_AS_NON_MEMBER = 10
# Handing over needs only acknowledgements and a commit: tickets not yet labelled are left to the
# next owner. So this is reached only when Kafka is in trouble.
_HANDOVER_TIMEOUT_S = 10
_HANDOVER_WHILE_STOPPING_S = 3
_RETRY_AFTER_S = 2
_DEFAULTS = {
    "session.timeout.ms": 20_000,
    # Also how long a rebalance waits for a member that does not join. The loop always polls.
    "max.poll.interval.ms": 60_000,
    "queued.min.messages": 10_000,
    "reconnect.backoff.max.ms": 2000,
}


class KafkaSource:
    def __init__(
        self,
        topic: str,
        committer: Committer,
        hanging: Callable[[], list[MicroBatch[Job]]],
        shutdown: Shutdown,
    ) -> None:
        self.topic, self._committer = topic, committer
        self._hanging, self._shutdown = hanging, shutdown
        settings, cluster = committer.settings, committer.cluster
        self._coordinator, self._metrics = committer.coordinator, committer.observer.metrics
        self._partitions = self._coordinator.partitions
        self._ledgers: dict[int, Ledger] = {}
        self._just_assigned: set[int] = set()
        self._waiting: list[int] = []  # assigned, and where to start is not known yet
        self._topic_is_new = False  # since the consumer was made
        self._stalled = False
        self._read_s = time.monotonic()
        self._retry_at_s = self._watch_at_s = 0.0
        self._truncations = Truncations()
        on_replaced = partial(committer.mailbox.post, self._leave_old_topic)
        self._watch = TopicWatch(cluster, topic, on_replaced, reading_of(settings.messages))
        self._properties = self._config(settings, cluster)
        committer.on_doubt.append(self._start_over)
        committer.watches[topic] = self._watch
        self._watch.refresh_in_background()
        self._join()
        self._backfill = Backfill(cluster, topic, settings.run.until)
        self._backfill.may_read(self._consumer)

    def read(self, limit: int, wait_s: float) -> list[Job]:
        if self._topic_is_new:
            # librdkafka keeps the old topic's leader epochs, and every fetch with them is refused.
            self._topic_is_new = False
            self._replace_consumer(self._consumer.close)
        now = time.monotonic()
        if not self._backfill.may_read(self._consumer):
            limit = 0
        if now >= self._watch_at_s:
            self._watch_at_s = now + WATCH_EVERY_S
            self._watch_topic()
            self._watch_membership()
        self._open_one_waiting()
        for ledger, offset in self._truncations.take_finished():
            self._read_again(ledger, offset)
        if limit:
            self._read_s = now
        self._stalled = now - self._read_s >= _PAUSE_AFTER_S
        # Polling with no room takes one record too many, which the pause soon puts an end to.
        if not (limit or self._stalled or self._committer.needs_poll(self.topic)):
            time.sleep(wait_s)
            return []
        self._apply_pauses()
        try:
            messages = self._fetch(limit, wait_s)
        except KafkaException as failure:
            self._committer.on_client_error(failure.args[0])
            self._rewind(self._ledgers)  # the failed call dropped what it had taken
            return []
        jobs = self._enter(self._without_stale(messages))
        if jobs:
            self._metrics.consumed.labels(self.topic).inc(sum(job.size for job in jobs))
        return jobs

    def exhausted(self) -> bool:
        if self._watch.replaced and self._committer.settings.run.until is not None:
            raise StopError(
                f"The topic {self.topic} was deleted and made again, so the end that --until "
                "stood for is gone. Run the backfill again."
            )
        is_through = all(self._at_end(a) and not a.open_count for a in self._ledgers.values())
        return is_through and self._backfill.finished(self._consumer)

    def _join(self) -> None:
        self._abandoned = abandoned = threading.Event()
        self._non_member_checks = 0

        def heeded(callback: Callable[..., None]) -> Callable[..., None]:
            return lambda *arguments: None if abandoned.is_set() else callback(*arguments)

        given = self._properties
        callbacks = {name: heeded(given[name]) for name in given.keys() & {"error_cb", "on_commit"}}
        self._consumer = Consumer(given | callbacks)
        self._committer.use_consumer(self.topic, self._consumer)
        self._reader = BoundedReader(self._consumer)
        self._paused: set[int] = set()
        self._consumer.subscribe(
            [self.topic],
            on_assign=heeded(self._on_assign),
            on_revoke=heeded(self._on_revoke),
            on_lost=heeded(self._on_lost),
        )

    def _replace_consumer(self, close: Callable[[], None]) -> None:
        """Nothing more of the old one's is sent or committed."""
        self._drop(self._partitions.of_topic(self.topic))
        self._waiting.clear()
        close()
        self._join()

    def _watch_membership(self) -> None:
        """One that ignores rebalances (see `_on_revoke`) does not report its session's end."""
        outside = self._ledgers and not self._consumer.memberid()
        self._non_member_checks = self._non_member_checks + 1 if outside else 0
        if self._non_member_checks >= CHECKS_AS_NON_MEMBER:
            _log.warning("The consumer did not rejoin; replacing it", extra={"topic": self.topic})
            self._abandoned.set()
            places = [TopicPartition(self.topic, number) for number in self._ledgers]
            self._on_lost(self._consumer, places)
            # In that state `close` may never return.
            closing = threading.Thread(target=self._consumer.close, name="close", daemon=True)
            self._replace_consumer(closing.start)

    def _config(self, settings: Settings, cluster: Cluster) -> Any:
        defaults = _DEFAULTS | self._committer.consumer_properties(self.topic)
        config = consumer_config(cluster, defaults)
        if config.get("partition.assignment.strategy") not in (None, "cooperative-sticky"):
            raise UsageError(
                "partition.assignment.strategy is refused: the worker rebalances cooperatively. "
                "Drop it, or set group.protocol=consumer."
            )
        if "group.instance.id" in config:
            config["group.instance.id"] += f"-{self.topic}" * (len(settings.input_topics) > 1)
            config["group.instance.id"] += f".{settings.process}" * (settings.process is not None)
        return config

    def _fetch(self, limit: int, wait_s: float) -> list[Message]:
        if not wait_s:
            return self._reader.take(max(1, limit))
        # `consume` would sit out the whole wait unless all `limit` records came.
        message = self._consumer.poll(wait_s)
        return [] if message is None else [message]

    def _at_end(self, ledger: Ledger) -> bool:
        return ledger.next_offset >= self._backfill.end_of(ledger.partition)

    def _apply_pauses(self) -> None:
        """librdkafka keeps a pause through a revoke, so `_paused` outlives ownership too."""
        ledgers = self._ledgers
        wanted = {n for n, ledger in ledgers.items() if self._stalled or self._at_end(ledger)}
        if pause := wanted - self._paused:
            self._consumer.pause([TopicPartition(self.topic, number) for number in pause])
        if resume := (self._paused & ledgers.keys()) - wanted:
            self._consumer.resume([TopicPartition(self.topic, number) for number in resume])
            self._rewind(resume)  # librdkafka's own idea of where to resume can be stale
        self._paused = (self._paused | pause) - resume

    def _without_stale(self, messages: list[Message]) -> list[Message]:
        """One call can fetch a record, lose its partition and get it back. Read such again."""
        assigned, self._just_assigned = self._just_assigned, set()
        if not assigned:
            return messages
        self._rewind(
            number for number in assigned if any(m.partition() == number for m in messages)
        )
        return [message for message in messages if message.partition() not in assigned]

    def _rewind(self, partitions: Iterable[int]) -> None:
        """Fetch from each ledger's next offset. That fails only where fetching has not begun."""
        for number in partitions:
            if ledger := self._ledgers.get(number):
                with contextlib.suppress(KafkaException):
                    self._consumer.seek(position_of(ledger))

    def _enter(self, messages: list[Message]) -> list[Job]:
        now, jobs, ledgers = time.monotonic(), [], dict(self._ledgers)
        for run in consecutive_runs(messages):
            message = run[0]
            error = message.error()
            if error and error.code() != KafkaError._PARTITION_EOF:
                self._on_error(message, error)
                continue
            ledger = ledgers.get(message.partition())  # type: ignore[arg-type]
            offset = message.offset()
            if ledger is None or offset is None:
                continue
            if not self._truncations.admit(self._consumer, ledger, run):
                del ledgers[ledger.partition]
                continue
            if offset > ledger.next_offset:
                self._count_deleted(ledger, offset)
            end = self._backfill.end_of(ledger.partition)
            if not error and offset < end:
                records = to_records(run[: int(min(len(run), end - offset))])
                if job := ledger.enter(records, now):
                    jobs.append(job)
            if error or offset + len(run) >= end:
                ledger.reach_end(int(min(offset, end) if error else end))
        return jobs

    def _on_error(self, message: Message, error: KafkaError) -> None:
        if error.code() in UNREADABLE:
            raise StopError(
                f"Cannot read {self.topic}:{message.partition()} at offset {message.offset()} "
                f"({error.str()}). Nothing is committed past it. Fix the partition's log, or "
                "reset the group's offset beyond the damage."
            )
        self._committer.on_client_error(error)

    def _read_again(self, ledger: Ledger, offset: int) -> None:
        """The partition's log was cut, so the offsets now mean other records."""
        self._coordinator.give_up([ledger])
        self._partitions.close([ledger])
        start = CommitPoint(offset, origin=ledger.inherited.origin)
        self._adopt(Ledger(self.topic, ledger.partition, start, stored=False))
        place = {"topic": self.topic, "partitions": [ledger.partition], "offset": offset}
        _log.warning("The log went back; reading it again", extra=place)
        self._rewind([ledger.partition])

    def _count_deleted(self, ledger: Ledger, offset: int) -> None:
        """Most gaps are compaction or transaction markers. One below the log's start is not."""
        deleted = min(offset, self._watermarks(ledger)[0]) - ledger.next_offset
        if deleted > 0 and not self._at_end(ledger):
            self._metrics.overtaken.labels(self.topic).inc(deleted)
            place = {"topic": self.topic, "partition": ledger.partition, "count": deleted}
            _log.warning("Retention deleted unread records", extra=place)

    def _watermarks(self, ledger: Ledger) -> tuple[int, int]:
        """As of the last fetch; negative before the first."""
        place = TopicPartition(self.topic, ledger.partition)
        return self._consumer.get_watermark_offsets(place, cached=True)

    def _watch_topic(self) -> None:
        self._watch.refresh_in_background(self._ledgers)
        for number, ledger in self._ledgers.items():
            end = max(self._watermarks(ledger)[1], self._watch.end_offsets.get(number, 0))
            lag = max(0, end - ledger.committed_offset)
            self._metrics.lag.labels(self.topic, str(number)).set(lag)

    def _on_assign(self, consumer: Consumer, places: list[TopicPartition]) -> None:
        numbers = [place.partition for place in places]
        ledgers = self._read_starts(numbers) if numbers and not self._committer.closed else []
        self._take(ledgers)
        self._just_assigned.update(numbers)
        unknown = [number for number in numbers if number not in self._ledgers]
        self._waiting += unknown
        starts = {ledger.partition: ledger.next_offset for ledger in ledgers}
        # Those must fetch nothing, at a plain offset. librdkafka would look up OFFSET_END, or the
        # log's start if 0 is gone, and if a seek overtakes that it asks again and goes there.
        for place in (TopicPartition(self.topic, number) for number in unknown):
            consumer.get_watermark_offsets(place, cached=True)  # else it is too new to be paused
            consumer.pause([place])
        self._paused.update(unknown)
        consumer.incremental_assign(
            [TopicPartition(self.topic, n, starts.get(n, 0)) for n in numbers]
        )

    def _open_one_waiting(self) -> None:
        """One at a time, so that a partition whose offset stays unknown holds up no other."""
        if not self._waiting or time.monotonic() < self._retry_at_s:
            return
        number = self._waiting.pop(0)
        for ledger in self._read_starts([number]):
            with contextlib.suppress(KafkaException):
                self._consumer.seek(TopicPartition(self.topic, number, ledger.next_offset))
                self._take([ledger])
                return
        self._waiting.append(number)
        self._retry_at_s = time.monotonic() + _RETRY_AFTER_S

    def _on_revoke(self, consumer: Consumer, places: list[TopicPartition]) -> None:
        """If the topic's metadata changes before the unassign, librdkafka 2.16 joins at once, and
        from then on takes a rebalance to be in progress and ignores every later one.

        Under the classic protocol no other member gets the partitions until `on_assign` has run
        too, so the unassign need not wait for the last commit. Under KIP-848 it must.
        """
        if "partition.assignment.strategy" in self._properties and self._ledgers:
            consumer.incremental_unassign(places)
        if ledgers := self._give_up(places):
            wait_s = _HANDOVER_WHILE_STOPPING_S if self._shutdown.requested else _HANDOVER_TIMEOUT_S
            try:
                if not self._committer.settle_revoked(self.topic, ledgers, wait_s):
                    _log.warning("The last commit before a revoke failed; the next owner redoes it")
            finally:
                self._close("revoked", ledgers)

    def _on_lost(self, _: Consumer, places: list[TopicPartition]) -> None:
        """Another worker may own them already, so nothing more is sent or committed."""
        if ledgers := self._give_up(places):
            self._close("lost", ledgers)

    def _leave_old_topic(self) -> None:
        _log.warning("The topic is new; reading it from its start", extra={"topic": self.topic})
        ledgers = self._partitions.of_topic(self.topic)
        self._drop([a for a in ledgers if self._watch.differs_from(a.inherited.origin)])
        self._topic_is_new = True

    def _start_over(self) -> None:
        self._waiting += self._ledgers
        self._drop(self._partitions.of_topic(self.topic))

    def _drop(self, ledgers: list[Ledger]) -> None:
        """Forget all that is not committed, also of partitions that are being revoked."""
        self._coordinator.give_up(ledgers)
        self._partitions.close(ledgers)
        for ledger in ledgers:
            if self._ledgers.pop(ledger.partition, None):
                self._metrics.lag.remove(self.topic, str(ledger.partition))

    def _adopt(self, ledger: Ledger) -> Ledger:
        self._ledgers[ledger.partition] = ledger
        return self._partitions.open(ledger)

    def _take(self, ledgers: list[Ledger]) -> None:
        if ledgers:
            self._record("assigned", [self._adopt(ledger) for ledger in ledgers])

    def _read_starts(self, numbers: list[int]) -> list[Ledger]:
        """None of them while the broker is away, or a transaction holds one of the offsets."""
        if self._shutdown.requested:
            return []
        start_from = self._committer.settings.run.start_from
        try:
            stored, new = self._watch.starts(self._consumer, numbers, start_from, TIMEOUT_S)
        except KafkaException as failure:
            if stop := explain(failure.args[0]):
                self._committer.mailbox.fail(stop)
            self._committer.observer.warn(
                f"start {failure.args[0].name()}",
                "Waiting for committed offsets: the broker is away, or a transaction holds them",
                topic=self.topic,
                partitions=numbers,
                error=failure.args[0].str(),
            )
            return []
        starts = stored | new
        return [Ledger(self.topic, n, starts[n], stored=n in stored) for n in numbers]

    def _give_up(self, places: list[TopicPartition]) -> list[Ledger]:
        if self._committer.closed:
            return []
        gone = {place.partition for place in places}
        self._waiting = [number for number in self._waiting if number not in gone]
        ledgers = [self._ledgers.pop(p.partition) for p in places if p.partition in self._ledgers]
        self._coordinator.give_up(ledgers, self._hanging())
        return ledgers

    def _close(self, kind: str, ledgers: list[Ledger]) -> None:
        self._partitions.close(ledgers)
        for ledger in ledgers:
            self._metrics.lag.remove(self.topic, str(ledger.partition))
        self._record(kind, ledgers)

    def _record(self, kind: str, ledgers: list[Ledger]) -> None:
        self._metrics.rebalances.labels(kind).inc()
        _log.log(
            logging.WARNING if kind == "lost" else logging.INFO,
            f"Partitions {kind}",
            extra={"topic": self.topic, "partitions": [a.partition for a in ledgers]},
        )
