"""How a worker reads tickets. It says so in its commits, for `learn` and `report` to follow."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import orjson
from confluent_kafka import TopicPartition

from worker.config.load import SETTINGS
from worker.config.settings import MessageSettings, Settings
from worker.core.ledger import READS_BYTES, CommitPoint
from worker.errors import UsageError
from worker.kafka.client.cluster import REQUEST_TIMEOUT_S, Cluster, ask

# The settings that were given, by name. None stands for a value that is too long for a commit.
Reading: TypeAlias = dict[str, Any]

_NAMES = ("preset", "id_field", "key_id_field", "text_field", "only")


def reading_of(messages: MessageSettings) -> Reading:
    """With the time, since an idle partition keeps what an earlier worker committed."""
    values = {name: getattr(messages, name) for name in _NAMES}
    values["only"] = ["=".join(condition) for condition in messages.only]
    reading: Reading = {"since_ms": time.time_ns() // 1_000_000}
    reading |= {name: value for name, value in values.items() if value}
    while len(orjson.dumps(reading)) > READS_BYTES:
        reading[max(reading, key=lambda name: len(orjson.dumps(reading[name])))] = None
    return reading


def as_the_worker_reads(
    settings: Settings, cluster: Cluster, warn: Callable[[Iterable[str]], None]
) -> Settings | None:
    """With the worker's value for each setting that was not given. None if no worker says."""
    if cluster.is_embedded:
        return None
    topics = settings.input_topics
    own = _newest_reading(cluster.group_offsets(), topics)
    readings = dict(_readings(cluster, topics)) if own is None else {settings.kafka.group: own}
    if not any(readings.values()):
        return None
    unset = [name for name in _NAMES if not getattr(settings.messages, name)]
    (group, reading), *others = sorted(readings.items())
    for other, its in others:
        if any(its.get(name, ()) != reading.get(name, ()) for name in unset):
            raise UsageError(
                f"The groups {group} and {other} read {topics[0]} in different ways. Name the "
                "worker's with --group."
            )
    taken = {}
    for name in filter(reading.__contains__, unset):
        flag = SETTINGS[name].flag
        if reading[name] is None:
            raise UsageError(f"The workers of {group} run with {flag}. Give the same one here.")
        taken[name] = SETTINGS[name].convert(reading[name], f"The worker's {flag}")
    if taken:
        flags = ", ".join(SETTINGS[name].flag for name in taken)
        warn([f"Reading tickets as the workers of {group} do, with their {flags}."])
    return replace(settings, messages=replace(settings.messages, **taken))


def _readings(cluster: Cluster, topics: Sequence[str]) -> Iterator[tuple[str, Reading]]:
    """Of each group that can be asked, and says how it reads these topics."""
    listing = partial(cluster.admin.list_consumer_groups, request_timeout=10)
    groups = ask("list the groups", lambda: listing().result(REQUEST_TIMEOUT_S)).valid
    requests = {group.group_id: cluster.ask_offsets(group.group_id) for group in groups}
    for group, request in requests.items():
        places = None if request.exception() else request.result().topic_partitions
        if reading := _newest_reading(places or [], topics):
            yield group, reading


def _newest_reading(places: list[TopicPartition], topics: Sequence[str]) -> Reading | None:
    """None without a commit in these topics, and empty if none of them says."""
    points = (CommitPoint.from_commit(p.offset, p.metadata) for p in places if p.topic in topics)
    said = (point.origin.reads or {} for point in points)
    return max(said, key=lambda reading: reading.get("since_ms", 0), default=None)
