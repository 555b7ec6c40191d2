"""Results wait in memory, then go out with their offsets in one short transaction.

A `read_committed` reader could not see them sooner anyway. This way an aborted transaction is
simply written again, and a killed worker seldom leaves one open to block readers.
"""

import contextlib
import math
import struct
import time
import uuid
from collections.abc import Callable, Collection
from functools import partial

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from worker.core.ledger import MAX_TRANSACTION_WRITES, Commit
from worker.errors import StopError
from worker.kafka.client.cluster import explain
from worker.kafka.commit.committer import OUTAGE, Committer, offsets_by_topic
from worker.kafka.commit.outputs import JobOutput
from worker.threads import CallTimeoutError, call_within

# The broker's default of 60 s is how long a killed worker's transaction would block readers.
_DEFAULTS = {"transaction.timeout.ms": 10_000, "retry.backoff.ms": 10}
# The commit sends what lingers. Sending sooner would make librdkafka spin: see `at_least_once`.
_DEFAULTS["linger.ms"] = 100
CALL_TIMEOUT_S = 5
# After a broker restart a producer may never find its coordinator again, where a new one does.
PATIENCE_S = 12
_FIRST_CONTACT_S = 60
_TOPIC_CHECK_TIMEOUT_S = 4
# What a producer dies of when the broker has aborted its overdue transaction, or forgotten it.
_OVERDUE = (
    KafkaError._FENCED,
    KafkaError.PRODUCER_FENCED,
    KafkaError.INVALID_PRODUCER_EPOCH,
    KafkaError.INVALID_TXN_STATE,
    KafkaError.INVALID_PRODUCER_ID_MAPPING,
    KafkaError.UNKNOWN_PRODUCER_ID,
)
# Any other refusal may be the producer's fault, as when it has idled until its ID expired.
_NOT_THE_PRODUCER = (
    KafkaError.ILLEGAL_GENERATION,
    KafkaError.REBALANCE_IN_PROGRESS,
    KafkaError.STALE_MEMBER_EPOCH,
    KafkaError.UNKNOWN_MEMBER_ID,
)
_NEW_TOPIC = KafkaError(KafkaError.UNKNOWN_TOPIC_ID, "the input topic was deleted and made again")
_REPLACED = KafkaError(KafkaError._TIMED_OUT, "the producer got no further, and was replaced")
_IN_DOUBT = KafkaError(KafkaError._TIMED_OUT, "its outcome is unknown; reading the offsets again")
_MEMBERSHIP_MAGIC = b"CGMDv2:"


def is_member(membership: bytes) -> bool:
    """Whether librdkafka's group metadata names a generation and a member.

    It clears them when the group drops the consumer, before `on_lost` can run, and a broker
    accepts offsets without them from anyone. Sending that would repeat the new owner's labels.
    """
    if not membership.startswith(_MEMBERSHIP_MAGIC):
        raise StopError("This librdkafka is too new for exactly-once. Install the pinned version.")
    (generation,) = struct.unpack_from("=i", membership, len(_MEMBERSHIP_MAGIC))
    _group, member = membership[len(_MEMBERSHIP_MAGIC) + 4 :].split(b"\0")[:2]
    return bool(generation > 0 and member)


class ExactlyOnce(Committer):
    def _open(self) -> None:
        # One ID a process needs no setting, since the offsets do the fencing.
        self._identity = {"transactional.id": f"{self.settings.kafka.group}-{uuid.uuid4()}"}
        self._undelivered: list[tuple[JobOutput, KafkaError]] = []
        self._transacting = self._last_was_refused = False
        self._outputs_were_served = False  # when the last transaction failed
        self._max_writes = MAX_TRANSACTION_WRITES
        self._start_producer(time.monotonic() + _FIRST_CONTACT_S)
        config = self._producer_config(_DEFAULTS, self._identity)
        self._timeout_s = int(config["transaction.timeout.ms"]) / 1000

    def _start_producer(self, deadline: float = math.inf) -> None:
        """Starting under the same ID ends whatever transaction an earlier producer left open."""
        cause = "no answer"
        while time.monotonic() < deadline:
            self._producer = Producer(self._producer_config(_DEFAULTS, self._identity))
            try:
                self._insist(self._producer.init_transactions)
                return
            except CallTimeoutError:
                continue
            except KafkaException as failure:
                if stop := explain(failure.args[0]):
                    raise stop from None
                cause = failure.args[0].str()
                break
        raise StopError(
            f"Kafka cannot start transactions ({cause}). With fewer than three brokers, lower "
            "transaction.state.log.replication.factor and transaction.state.log.min.isr."
        )

    def _replace_producer(self) -> None:
        """The old one ends with its last reference. It would keep its unreported records."""
        with contextlib.suppress(KafkaException):
            self._producer.purge(blocking=False)
        deadline = time.monotonic() + 1
        while len(self._producer) and time.monotonic() < deadline:
            with contextlib.suppress(KafkaException):
                self._producer.poll(0.01)
        self._start_producer()

    def _committing(self, topics: Collection[str]) -> bool:
        return self._transacting

    def _commit_is_due(self, hurry: bool) -> bool:
        return not self._transacting and super()._commit_is_due(hurry)

    def _ended(self, commit: Commit, started_s: float, refusal: KafkaError | None) -> None:
        self._transacting, self._last_was_refused = False, refusal is not None
        self._fit_size(commit.writes, time.monotonic() - started_s)
        if refusal is _IN_DOUBT:
            # Kafka knows, now that a new producer has ended it. So go on from what it holds.
            for start_over in self.on_doubt:
                start_over()
        super()._ended(commit, started_s, refusal)

    def _fit_size(self, writes: int, took_s: float) -> None:
        """On a slow CPU or link, one that outlasted its timeout would do so again."""
        if took_s > self._timeout_s / 2:
            self._max_writes = max(1, writes // 2)
        elif took_s < self._timeout_s / 4:
            self._max_writes = min(2 * self._max_writes, MAX_TRANSACTION_WRITES)

    def _is_outage(self, refusal: KafkaError) -> bool:
        return super()._is_outage(refusal) and not self._outputs_were_served

    def _fatal(self, error: KafkaError) -> StopError | None:
        """A producer that has failed for good fails its next transaction, which replaces it."""
        return None if error.code() in _OVERDUE else super()._fatal(error)

    def _commit(self) -> None:
        # Taken with the commit points, so that it vouches for the ownership that they reflect.
        latest = {topic: c.consumer_group_metadata() for topic, c in self.consumers.items()}
        latest |= self._revoked_in  # see `_group_moved_on`
        memberships = {topic: found for topic, found in latest.items() if is_member(found)}
        commit = self._partitions.transaction(memberships, self._max_writes)
        if commit.commit_points:
            self._transacting = True
            self._thread.submit(
                partial(self._transact, commit, memberships),
                partial(self._ended, commit, time.monotonic()),
            )

    def _transact(self, commit: Commit, memberships: dict[str, bytes]) -> KafkaError | None:
        self._undelivered.clear()
        self._outputs_were_served = asked_to_commit = False
        if refusal := self._check_input_topics(commit):
            return refusal
        try:
            self._producer.begin_transaction()
            with self._metrics.stage.labels("produce").time():
                for output in (outputs := self._outputs.of(commit.jobs)):
                    self._produce(output)
            for topic, offsets in offsets_by_topic(commit).items():
                send = self._producer.send_offsets_to_transaction
                self._insist(partial(send, offsets, memberships[topic]))
            asked_to_commit = True
            self._insist(self._producer.commit_transaction)
            for output in outputs:
                self._outputs.delivered(output)
            return None
        except CallTimeoutError:
            refusal = None
        except KafkaException as failure:
            refusal = self._abort(failure.args[0])
        for output, error in self._undelivered:
            self._outputs.refused(output, error)
        if refusal is None or refusal.code() in OUTAGE:
            self._outputs_were_served = self._outputs.check_topics()
        if refusal is None or not (self._undelivered or refusal.code() in _NOT_THE_PRODUCER):
            self._replace_producer()
        return refusal or (_IN_DOUBT if asked_to_commit else _REPLACED)

    def _check_input_topics(self, commit: Commit) -> KafkaError | None:
        """Asked after the records were fetched, so an unchanged ID shows that all are its own."""
        try:
            for topic in {ledger.topic for ledger in commit.commit_points}:
                self.watches[topic].refresh(_TOPIC_CHECK_TIMEOUT_S)
        except KafkaException as failure:
            error: KafkaError = failure.args[0]
            return error
        return _NEW_TOPIC if any(map(self._of_deleted_topic, commit.commit_points)) else None

    def _produce(self, output: JobOutput) -> None:
        # Each report waits its turn for the GIL, and a record that fails aborts the transaction
        # in any case. So ask which one it was only when writing the transaction again.
        report = partial(self._report, output) if self._last_was_refused else None
        while True:
            try:
                output.produce(self._producer, report)
                return
            except BufferError:
                self._producer.poll(0.01)
            except KafkaException as failure:
                self._report(output, failure.args[0])
                raise

    def _report(
        self, output: JobOutput, error: KafkaError | None, _: Message | None = None
    ) -> None:
        if error and self._outputs.is_about_the_record(error):
            self._undelivered.append((output, error))

    def _abort(self, error: KafkaError) -> KafkaError | None:
        """`error` if the transaction is aborted and the producer can go on; else None."""
        if stop := explain(error):
            raise stop
        if error.fatal():
            return None
        try:
            self._insist(self._producer.abort_transaction)
        except (CallTimeoutError, KafkaException):
            return None
        return error

    def _insist(self, call: Callable[[float], object]) -> None:
        """Repeat a call for as long as it asks for that and patience lasts."""
        deadline = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            if self.closed:
                raise StopError("The worker stopped inside a transaction.")
            try:
                call_within(call, CALL_TIMEOUT_S)
                return
            except KafkaException as failure:
                if not failure.args[0].retriable():
                    raise
                self._poll()
                self.on_client_error(failure.args[0])
                time.sleep(0.05)
        raise CallTimeoutError
