"""How a worker reads tickets. It says so in its commits, for `learn` and `report` to follow."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import orjson

from worker.config.load import SETTINGS
from worker.config.settings import MessageSettings, Settings
from worker.core.ledger import READS_BYTES, CommitPoint
from worker.errors import UsageError
from worker.kafka.client.cluster import Cluster

# The settings that were given, by name. None stands for a value that is too long for a commit.
Reading: TypeAlias = dict[str, Any]

_NAMES = ("preset", "id_field", "key_id_field", "text_field", "only")
_TIMEOUT_S = 10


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
    group, topics = settings.kafka.group, settings.input_topics
    readings = dict(_readings(cluster, [group], topics, must_answer=True))
    if not readings:
        listed = cluster.admin.list_consumer_groups(request_timeout=_TIMEOUT_S)
        groups = [one.group_id for one in cluster.answer(listed, "list the groups").valid]
        readings = {
            g: its for g, its in _readings(cluster, groups, topics, must_answer=False) if its
        }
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


def _readings(
    cluster: Cluster, groups: Sequence[str], topics: Sequence[str], *, must_answer: bool
) -> Iterator[tuple[str, Reading]]:
    """The newest of each group that commits in these topics. It is empty if none says."""
    requests = {group: cluster.ask_offsets(group) for group in groups}
    for group, request in requests.items():
        if not must_answer and request.exception():
            continue
        places = cluster.answer(request, f"read the offsets of {group}").topic_partitions
        said = [
            CommitPoint.from_commit(place.offset, place.metadata).origin.reads or {}
            for place in places or ()
            if place.topic in topics
        ]
        if said:
            yield group, max(said, key=lambda reading: reading.get("since_ms", 0))
