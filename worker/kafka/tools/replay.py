"""Sending dead letters again, each one once.

A compacted topic beside the dead letters, the journal, holds a fingerprint of each replay. A
ticket and its entry are written in one transaction, so a replay that is killed repeats nothing.
A group's offsets would not do: filters leave holes, and an idle group expires after a week.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace

import orjson
from confluent_kafka import KafkaError, KafkaException, Producer

from worker.config.commands import ReplayOptions
from worker.config.settings import Settings
from worker.core.records import Cleaning, Record, Ticket, Tombstone
from worker.errors import StopError, UsageError
from worker.kafka.client.cluster import FOR_GOOD, MAX_MESSAGE_BYTES, Cluster, failure
from worker.kafka.client.config import client_config
from worker.kafka.tools.reader import read_topic
from worker.messages.dead_letters import DeadLetter, Origin, first_origin, record_bytes
from worker.messages.decode import Decoder

SUPERSEDED = "whose ticket has since been updated or deleted"
_LOOK_BACK_MS = 24 * 3600 * 1000  # for clocks that differ, and a worker that was behind
JOURNAL_SCHEMA = 1
_TIMEOUT_S = 60
# A transaction fits in the producer's queue, and holds back the target's readers only briefly.
_TRANSACTION_RECORDS = 500
_TRANSACTION_BYTES = 8 << 20

Letters = Callable[[], Generator[DeadLetter, None, None]]


class LaterVersions:
    """Which dead letters' tickets have been updated or deleted since.

    Sent again, such a ticket would be the newest for its ID, and its label would replace a better
    one or bring back an erased one. The tickets' topics show what the worker has yet to read. The
    labels show what has expired there, and what only the worker's own settings can decode. It reads
    each topic once, and remembers only the IDs of `tickets`.
    """

    def __init__(
        self, settings: Settings, cluster: Cluster, target: str, tickets: Iterable[Record]
    ) -> None:
        self._cluster = cluster
        self._decoder = Decoder(replace(settings.messages, tombstones="pass"), Cleaning(html=False))
        self._versions: dict[str, set[Origin]] = defaultdict(set)
        self._deleted: set[str] = set()
        self._replayed: dict[tuple[str, int, int], Origin] = {}
        known = [(self._id_of(ticket), first_origin(ticket.headers)) for ticket in tickets]
        self._ids = {ticket_id for ticket_id, origin in known if ticket_id and origin}
        if not self._ids:
            return
        origins = [origin for _, origin in known if origin]
        self._start_ms = max(0, min(origin.timestamp_ms for origin in origins) - _LOOK_BACK_MS)
        topics = {target, *(origin.topic for origin in origins)}
        for record in self._read(topics):
            self._note_ticket(record)
        for record in self._read({settings.kafka.output_topic}):
            self._note_label(record)

    def supersede(self, ticket: Record) -> bool:
        origin, versions = first_origin(ticket.headers), self._versions.get(self._id_of(ticket), ())
        return origin is not None and any(version.is_after(origin) for version in versions)

    def _note_ticket(self, record: Record) -> None:
        origin = _origin_of(record)
        if replayed := first_origin(record.headers):  # it is as old as its original
            self._replayed[origin[:3]] = replayed
            origin = replayed
        content = self._decoder.decode(record.key, record.value, None, record.headers, record.topic)
        if isinstance(content, Ticket | Tombstone) and content.id in self._ids:
            self._versions[content.id].add(origin)
            if isinstance(content, Tombstone):
                self._deleted.add(content.id)

    def _note_label(self, record: Record) -> None:
        if (ticket_id := (record.key or b"").decode(errors="replace")) not in self._ids:
            return
        if record.value is None:
            if ticket_id not in self._deleted:  # it names no source, so its own time must serve
                self._versions[ticket_id].add(_origin_of(record))
            return
        with contextlib.suppress(ValueError, KeyError, TypeError):  # not a label
            source = orjson.loads(record.value)["source"]
            place = source["topic"], source["partition"], source["offset"]
            own = Origin(*place, source["timestamp_ms"] or 0)
            self._versions[ticket_id].add(self._replayed.get(place, own))

    def _id_of(self, ticket: Record) -> str:
        if ticket.fallback_id:
            return ticket.fallback_id
        topic = origin.topic if (origin := first_origin(ticket.headers)) else None
        # A null value leaves the decoder only the key.
        values = ticket.value, None
        decoded = (self._decoder.decode(ticket.key, v, None, ticket.headers, topic) for v in values)
        return next(filter(None, (getattr(d, "id", None) for d in decoded)), "")

    def _read(self, topics: set[str]) -> Iterator[Record]:
        present = topics.difference(self._cluster.missing(topics))
        return read_topic(self._cluster, present, self._start_ms)


def _origin_of(record: Record) -> Origin:
    return Origin(record.topic, record.partition, record.offset, record.timestamp_ms or 0)


class Replay:
    def __init__(
        self, options: ReplayOptions, settings: Settings, cluster: Cluster, letters: Letters
    ) -> None:
        """`letters` is called twice, so that none has to be kept in memory."""
        kafka, target = settings.kafka, options.to
        self.sent, self.refused = Counter[str](), Counter[str]()  # by reason, and by cause
        self.sent_before = self.superseded = 0
        self._journal = f"{kafka.dlq_topic}.replays"
        if target in (kafka.dlq_topic, kafka.output_topic, self._journal):
            raise UsageError(f"--to {target} is not a topic for tickets. Name an input topic.")
        cluster.require_topics([kafka.dlq_topic, target])
        self._settings, self._kafka, self._letters = settings, kafka, letters
        self._options, self._cluster, self._target = options, cluster, target
        self._max_bytes = cluster.max_message_bytes(target) or MAX_MESSAGE_BYTES

    def rehearse(self) -> None:
        """Count what `run` would do, and write nothing."""
        self.sent.update(letter.reason for letter in self._unsent())

    def run(self) -> None:
        try:
            self._cluster.create({self._journal: FOR_GOOD}, partitions=1)
        except StopError as stop:
            raise StopError(
                f"Cannot create {self._journal}, which records what was replayed. Have it "
                f"created, with cleanup.policy=compact. {stop}"
            ) from None
        try:
            producer = self._producer()
            # This also ends any other replay of the group's, so the journal read next is final.
            producer.init_transactions(_TIMEOUT_S)
            with contextlib.closing(self._unsent()) as unsent:
                for batch in _batches(unsent):
                    self._send(producer, batch)
        except KafkaException as failed:
            error, remedy = failed.args[0], "Run it again to send the rest."
            if error.code() in (KafkaError._FENCED, KafkaError.PRODUCER_FENCED):
                raise StopError("Another replay began, and this one gave way to it.") from None
            raise failure(error, f"replay to {self._target}", remedy) from None

    def _unsent(self) -> Generator[DeadLetter, None, None]:
        sent = set() if self._options.again else self._read_journal()
        unsent = (x for x in self._letters() if x.fingerprint(self._target) not in sent)
        later = LaterVersions(self._settings, self._cluster, self._target, map(_returning, unsent))
        for letter in self._letters():
            if (fingerprint := letter.fingerprint(self._target)) in sent:
                self.sent_before += 1
            elif later.supersede(_returning(letter)):
                self.superseded += 1
            elif cause := self._refusal(letter):
                self.refused[cause] += 1
            else:
                sent.add(fingerprint)
                yield letter

    def _refusal(self, letter: DeadLetter) -> str | None:
        if letter.replays >= self._options.max_replays:
            return "at the limit of --max-replays"
        if _size(letter) > self._max_bytes:
            return f"over the max.message.bytes of {self._target}"
        return letter.defect

    def _send(self, producer: Producer, batch: list[DeadLetter]) -> None:
        producer.begin_transaction()
        try:
            for letter in batch:
                record, headers = letter.record, letter.replay_headers()
                producer.produce(self._target, record.value, record.key, headers=list(headers))
                entry = {"schema": JOURNAL_SCHEMA, "letter": letter.place, "to": self._target}
                producer.produce(
                    self._journal, orjson.dumps(entry), letter.fingerprint(self._target)
                )
            producer.commit_transaction(_TIMEOUT_S)
        except BaseException:
            # Left open, it would hold up the target's readers until it timed out.
            with contextlib.suppress(KafkaException):
                producer.abort_transaction(10)
            raise
        self.sent.update(letter.reason for letter in batch)

    def _producer(self) -> Producer:
        defaults = {"message.max.bytes": MAX_MESSAGE_BYTES, "log_level": 2}
        required = {
            "transactional.id": f"{self._kafka.group}-replay-{self._kafka.dlq_topic}",
            "batch.size": min(self._max_bytes, 1 << 19),
            "queue.buffering.max.messages": 2 * _TRANSACTION_RECORDS + 100,
        }
        producer = Producer(client_config("producer", self._kafka, defaults, required))
        for topic in (self._target, self._journal):
            producer.list_topics(topic, _TIMEOUT_S)  # else a first record waits a second for this
        return producer

    def _read_journal(self) -> set[bytes | None]:
        if self._cluster.describe(self._journal) is None:
            return set()
        sent = set()
        for entry in read_topic(self._cluster, self._journal):
            if not (entry.value or b"").startswith(b'{"schema":%d,' % JOURNAL_SCHEMA):
                raise StopError(
                    f"{self._journal} has an entry that this release did not write, at offset "
                    f"{entry.offset}. Upgrade ticket-worker, or replay with --again."
                )
            sent.add(entry.key)
        return sent


def _returning(letter: DeadLetter) -> Record:
    """Its ticket as it would be sent, with the ID that the worker found."""
    headers, known_id = letter.replay_headers(), letter.facts.get("id")
    return replace(letter.record, headers=headers, fallback_id=known_id)


def _size(letter: DeadLetter) -> int:
    return record_bytes(letter.record.key, letter.record.value, letter.replay_headers())


def _batches(letters: Iterable[DeadLetter]) -> Iterator[list[DeadLetter]]:
    batch: list[DeadLetter] = []
    size = 0
    for letter in letters:
        batch.append(letter)
        size += _size(letter)
        if len(batch) >= _TRANSACTION_RECORDS or size >= _TRANSACTION_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
