"""A deployment from outside, for `doctor` and `status`. It joins no group and writes nothing."""

import shlex
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Literal, cast

from confluent_kafka import IsolationLevel, Producer, TopicCollection, TopicPartition
from confluent_kafka.admin import AclOperation, ConsumerGroupDescription, OffsetSpec

from worker.config.settings import MessageSettings, Settings
from worker.core.records import Decoded, Record, Rejection, Skipped, Ticket
from worker.errors import RetryError, StopError
from worker.kafka.client.cluster import (
    DEAD_LETTER_HEADROOM_BYTES,
    REQUEST_TIMEOUT_S,
    Cluster,
    ask,
    stopping,
)
from worker.kafka.client.config import client_config
from worker.kafka.tools.reader import sample_records
from worker.messages import names
from worker.messages.decode import Decoder
from worker.messages.jsonvalue import strict_objects
from worker.models.locate import trained_fields

# About what our own headers add to a dead letter.
_DEAD_LETTER_HEADER_BYTES = 1024
_SAMPLE_SIZE = 100


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Literal["ok", "warn", "fail"]
    detail: str  # with the remedy, unless all is well


def attempt(check: str, look: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """What would stop the worker is one failed check here, and the rest go on."""
    try:
        yield from look()
    except StopError as error:
        yield Finding(check, "fail", str(error))


def check_cluster(settings: Settings, replicas: int | None) -> Iterator[Finding]:
    return attempt("connection", lambda: _Checkup(settings, replicas).findings())


class _Checkup:
    def __init__(self, settings: Settings, replicas: int | None) -> None:
        self._settings, self._kafka, self._replicas = settings, settings.kafka, replicas
        client_config("consumer", settings.kafka)
        client_config("producer", settings.kafka)
        self._cluster = Cluster(settings.kafka)
        self._inputs: dict[str, int] = {}  # the topics that were found, and their partitions
        self._outputs: dict[str, int] = {}

    def findings(self) -> Iterator[Finding]:
        kafka, inputs = self._kafka, self._settings.input_topics
        yield self._connection()
        for topic in inputs:
            yield from attempt("topics", partial(self._topic, topic, AclOperation.READ))
        for topic in kafka.written_topics:
            yield from attempt("topics", partial(self._topic, topic, AclOperation.WRITE))
        yield from attempt("group", self._group)
        if self._settings.run.guarantee == "exactly-once":
            yield from attempt("transactions", self._transactions)
        yield from starmap(self._partitions_against_replicas, self._inputs.items())
        yield from attempt("copies", self._copies)
        if self._inputs:
            yield from (self._size(topic) for topic in self._outputs if topic != kafka.output_topic)
        if self._inputs.keys() == set(inputs):
            yield Finding("records", *_check_records(self._settings))

    def _connection(self) -> Finding:
        cluster = self._cluster
        detail = (
            f"{cluster.brokers} over {cluster.protocol}; brokers: {len(cluster.metadata.brokers)}."
        )
        if cluster.protocol == "SASL_PLAINTEXT":
            remedy = "Sign-in and tickets are not encrypted. Use security.protocol=SASL_SSL."
            return Finding("connection", "warn", f"{detail} {remedy}")
        signed_in = " The credentials were accepted." if cluster.protocol == "SASL_SSL" else ""
        return Finding("connection", "ok", detail + signed_in)

    def _topic(self, name: str, operation: AclOperation) -> Iterator[Finding]:
        run = self._settings.run
        creates = run.create_topics or (run.shadow and operation == AclOperation.WRITE)
        if creates and self._cluster.describe(name) is None:
            by = "--create-topics" if run.create_topics else "--shadow"
            yield Finding("topics", "ok", f"{name} is missing; {by} will create it.")
            return
        found = self._inputs if operation == AclOperation.READ else self._outputs
        found[name] = len(self._cluster.partitions(name))
        describe = partial(self._cluster.admin.describe_topics, include_authorized_operations=True)
        request = describe(TopicCollection([name]))[name]
        described = ask(f"describe {name}", partial(request.result, REQUEST_TIMEOUT_S))
        _require(operation, described.authorized_operations, f"the topic {name}")
        may = operation.name.lower()
        yield Finding("topics", "ok", f"{name}: may {may}; partitions: {found[name]}.")

    def _group(self) -> Iterator[Finding]:
        name = self._kafka.group
        described = _describe_group(self._cluster)
        _require(AclOperation.READ, described.authorized_operations, f"the group {name}")
        running = len(_workers(described))
        self._replicas = self._replicas or running
        yield Finding("group", "ok", f"{name}: workers running: {running}.")

    def _transactions(self) -> Iterator[Finding]:
        # No worker has this ID, so none is fenced.
        required = {"transactional.id": f"{self._kafka.group}-doctor"}
        producer = Producer(client_config("producer", self._kafka, {"log_level": 0}, required))
        with stopping("start a transaction"):
            producer.init_transactions(self._kafka.connect_timeout_s)
        yield Finding("transactions", "ok", f"May use IDs that start with {self._kafka.group}-.")

    def _partitions_against_replicas(self, topic: str, count: int) -> Finding:
        processes = self._settings.run.processes
        replicas, remedy = (self._replicas or 1) * processes, ""
        members = "processes" if processes > 1 else "workers"
        if replicas > count:
            remedy = f" {replicas - count} would get none of it. Add partitions, or run fewer."
        elif count % replicas and count < 4 * replicas:
            least = count // replicas
            remedy = f" Some get {least + 1} and some {least}. Run a number that divides {count}."
        detail = f"{topic}: partitions: {count}; {members}: {replicas}.{remedy}"
        return Finding("partitions", "warn" if remedy else "ok", detail)

    def _copies(self) -> Iterator[Finding]:
        """Once a ticket is committed, its label or dead letter is all that is left of the work."""
        for described in filter(None, map(self._cluster.describe, self._outputs)):
            topic = described.topic or ""
            in_sync = min(len(p.isrs) for p in described.partitions.values())
            if in_sync < 2:
                detail = (
                    f"{topic} has a partition with fewer than 2 copies in sync, so a lost disk "
                    "loses its records. In production use 3 copies and min.insync.replicas=2."
                )
                yield Finding("copies", "warn", detail)
            else:
                yield Finding("copies", "ok", f"{topic}: {in_sync} copies in sync.")
            if topic == self._kafka.dlq_topic and self._cluster.is_compacted(topic):
                raise StopError(
                    f"{topic} is compacted, so it refuses dead letters with no key and drops "
                    "older ones. Set cleanup.policy=delete on it."
                )

    def _size(self, topic: str) -> Finding:
        """Of a topic that takes whole tickets."""
        limit, limit_of = self._settings.messages.max_value_bytes, self._cluster.max_message_bytes
        largest = min(limit, max(limit_of(name) or limit for name in self._inputs))
        remedy = f"max.message.bytes={limit + DEAD_LETTER_HEADROOM_BYTES} on {topic}"
        if (room := limit_of(topic)) is None:
            detail = f"Not checked without DescribeConfigs. Make sure of {remedy}."
        elif room >= largest + _DEAD_LETTER_HEADER_BYTES:
            return Finding("size limits", "ok", f"{topic} takes tickets of {largest:,} bytes.")
        else:
            harm = "copy would be a dead letter"
            if topic == self._kafka.dlq_topic:
                harm = "dead letter would be cut and could not be replayed"
            detail = (
                f"A ticket may have {largest:,} bytes and {topic} takes {room:,} with headers, so "
                f"a large {harm}. Set {remedy}."
            )
        return Finding("size limits", "warn", detail)


def _require(operation: AclOperation, allowed: Container[object] | None, resource: str) -> None:
    # None is from a broker that does not tell.
    if allowed is not None and operation not in allowed:
        raise StopError(f"This user lacks {operation.name.title()} on {resource}. Grant it.")


def _check_records(settings: Settings) -> tuple[Literal["ok", "warn"], str]:
    try:
        trained_on = trained_fields(settings.model).texts
        decoder = Decoder(settings.messages, trained_on=trained_on)
        records = sample_records(settings, _SAMPLE_SIZE).records
        decoded = [content for _, content in decoder.each(records)]
    except (RetryError, StopError) as error:
        return "warn", f"Not checked. {error}"
    if not records:
        return "ok", "There are none to look at yet."
    refused = [content for content in decoded if isinstance(content, Rejection)]
    said = f"{len(refused)} of {len(records)} would be dead letters"
    advice = advice_on_fields(records, decoded, settings.messages)
    if 2 * len(refused) > len(records):
        [(reason, _)] = Counter(refusal.reason for refusal in refused).most_common(1)
        detail = next(refusal.detail for refusal in refused if refusal.reason == reason)
        return "warn", f"{said}, most as {reason}. {detail} {advice}".strip()
    if all(isinstance(content, Skipped) for content in decoded):
        return "warn", f"All {len(records)} would be skipped. Check --only and --preset."
    return "warn" if advice else "ok", f"{said}. {advice}".strip()


def advice_on_fields(
    records: Sequence[Record], decoded: Sequence[Decoded], settings: MessageSettings
) -> str:
    """Nothing, unless the records seem to have an ID or a body that is not read."""
    advice = []
    limits = settings.max_value_bytes, settings.max_depth
    fields = set().union(*strict_objects([r.value for r in records], *limits))
    ids = names.IDS.among(sorted(filter(names.looks_like_a_name, fields)))
    if ids and "id" not in ids and not (settings.id_field or settings.preset):
        advice.append(f"If {ids[0]} is the ticket's ID, set `--id-field {shlex.quote(ids[0])}`.")
    if unread := Counter(one.unread for one in decoded if isinstance(one, Ticket) and one.unread):
        advice.append(
            f"{unread.total()} would be labelled from the subject alone, and marked unread_text. "
            f"If {unread.most_common(1)[0][0]} is the body, name both with --text-field."
        )
    return " ".join(advice)


Place = tuple[str, int]  # topic and partition


@dataclass(frozen=True)
class GroupWorker:
    """One process. It is a member of the group once for each topic that it reads."""

    client_id: str
    host: str
    partitions: int


@dataclass(frozen=True)
class Backlog:
    topic: str
    partition: int
    committed: int | None
    end: int
    lag: int
    worker: str | None


@dataclass(frozen=True)
class Status:
    """As `status --json` gives it."""

    group: str
    state: str
    lag: int
    arriving_per_s: float
    finished_per_s: float
    drain_s: float | None  # None while the lag is not falling
    workers: list[GroupWorker]
    partitions: list[Backlog]


def group_status(settings: Settings, interval_s: float) -> Status:
    """Without topics in the settings, of those that the group reads now or has committed in."""
    cluster, topics = Cluster(settings.kafka), list(settings.input_topics)
    group = _describe_group(cluster)
    if not settings.stated & {"input_topic", "lane", "urgent_topic"}:
        topics = sorted({topic for topic, _ in _owners(group) | _committed(cluster)}) or topics
    places = [(topic, number) for topic in topics for number in cluster.partitions(topic)]
    started_s, before = time.monotonic(), list(_backlogs(cluster, places, group))
    time.sleep(interval_s)
    group = _describe_group(cluster)
    elapsed_s, after = time.monotonic() - started_s, list(_backlogs(cluster, places, group))
    state = group.state.name.lower().replace("_", " ") if group.members else "empty"
    lag, rates = sum(backlog.lag for backlog in after), pace(before, after, elapsed_s)
    return Status(settings.kafka.group, state, lag, *rates, _workers(group), after)


def pace(
    before: list[Backlog], after: list[Backlog], elapsed_s: float
) -> tuple[float, float, float | None]:
    """Records a second that arrived and that were finished, and the time to drain."""
    arrived = finished = lag = 0
    for old, new in zip(before, after, strict=True):
        arrived += max(0, new.end - old.end)
        finished += max(0, (new.committed or 0) - max(old.end - old.lag, old.committed or 0))
        lag += new.lag
    drain_s = lag * elapsed_s / (finished - arrived) if finished > arrived else None
    return arrived / elapsed_s, finished / elapsed_s, drain_s if lag else 0.0


def _backlogs(
    cluster: Cluster, places: list[Place], group: ConsumerGroupDescription
) -> Iterator[Backlog]:
    def offsets(which: OffsetSpec) -> dict[Place, int]:
        asked = {TopicPartition(*place): which for place in places}
        ends = cluster.admin.list_offsets(asked, isolation_level=IsolationLevel.READ_COMMITTED)
        return {(p.topic, p.partition): ends[p].result(REQUEST_TIMEOUT_S).offset for p in ends}

    # Commits first: they only grow, so none can then lie past the end that is read next.
    committed, owners = _committed(cluster), _owners(group)
    first = ask("find a topic's start", partial(offsets, OffsetSpec.earliest()))
    end = ask("find a topic's end", partial(offsets, OffsetSpec.latest()))
    for at in places:
        # What retention has deleted is not waiting.
        lag = max(0, end[at] - max(first[at], committed.get(at, 0)))
        yield Backlog(*at, committed.get(at), end[at], lag, owners.get(at))


def _committed(cluster: Cluster) -> dict[Place, int]:
    return {(p.topic, p.partition): p.offset for p in cluster.group_offsets() if p.offset >= 0}


def _describe_group(cluster: Cluster) -> ConsumerGroupDescription:
    cluster.connect()
    name = cluster.kafka.group
    send = partial(cluster.admin.describe_consumer_groups, include_authorized_operations=True)
    group = ask(f"describe the group {name}", lambda: send([name])[name].result(REQUEST_TIMEOUT_S))
    return cast(ConsumerGroupDescription, group)


def _owners(group: ConsumerGroupDescription) -> dict[Place, str]:
    return {
        (place.topic, place.partition): member.client_id
        for member in group.members
        for place in (member.assignment.topic_partitions if member.assignment else ())
    }


def _workers(group: ConsumerGroupDescription) -> list[GroupWorker]:
    owned: Counter[tuple[str, str]] = Counter()
    for member in group.members:
        count = len(member.assignment.topic_partitions) if member.assignment else 0
        owned[member.client_id, member.host.lstrip("/")] += count
    return [GroupWorker(*worker, count) for worker, count in sorted(owned.items())]
