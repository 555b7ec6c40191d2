"""A consumer group seen from outside: its workers, its lag and its pace. Nothing joins it."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from confluent_kafka import ConsumerGroupTopicPartitions, IsolationLevel, TopicPartition
from confluent_kafka.admin import ConsumerGroupDescription, OffsetSpec

from worker.kafka.client.cluster import Cluster

Place = tuple[str, int]  # topic and partition


@dataclass(frozen=True)
class Worker:
    """One process. It is a member of the group once for each topic that it reads."""

    client_id: str
    host: str
    partitions: tuple[Place, ...]


@dataclass(frozen=True)
class Backlog:
    committed: int | None
    first: int
    end: int

    @property
    def lag(self) -> int:
        """What retention has deleted is not waiting."""
        return max(0, self.end - max(self.first, self.committed or 0))


@dataclass(frozen=True)
class Snapshot:
    taken_s: float
    state: str
    workers: list[Worker]
    backlogs: dict[Place, Backlog]

    @property
    def lag(self) -> int:
        return sum(backlog.lag for backlog in self.backlogs.values())


@dataclass(frozen=True)
class Pace:
    arriving_per_s: float
    finished_per_s: float
    drain_s: float | None  # None while the lag is not falling


def pace(before: Snapshot, after: Snapshot) -> Pace:
    arrived = finished = 0
    for place in before.backlogs.keys() & after.backlogs.keys():
        old, new = before.backlogs[place], after.backlogs[place]
        arrived += max(0, new.end - old.end)
        finished += max(0, (new.committed or 0) - max(old.first, old.committed or 0))
    elapsed_s = after.taken_s - before.taken_s
    drain_s = after.lag * elapsed_s / (finished - arrived) if finished > arrived else None
    return Pace(arrived / elapsed_s, finished / elapsed_s, drain_s if after.lag else 0.0)


class Group:
    def __init__(self, cluster: Cluster, name: str) -> None:
        cluster.connect()
        self._cluster, self._admin, self._name = cluster, cluster.admin, name

    def describe(self) -> ConsumerGroupDescription:
        requests = self._admin.describe_consumer_groups(
            [self._name], include_authorized_operations=True
        )
        request: Future[ConsumerGroupDescription] = requests[self._name]
        return self._cluster.answer(request, f"describe the group {self._name}")

    def topics(self) -> list[str]:
        """Those that the group reads now, or has committed in."""
        assigned = [place for worker in workers(self.describe()) for place in worker.partitions]
        return sorted({topic for topic, _ in [*assigned, *self._committed()]})

    def snapshot(self, topics: Sequence[str]) -> Snapshot:
        places = [(topic, number) for topic in topics for number in self._cluster.partitions(topic)]
        described = self.describe()
        # Commits first: they only grow, so none can then lie past the end that is read next.
        committed, taken_s = self._committed(), time.monotonic()
        first = self._offsets(places, OffsetSpec.earliest())
        end = self._offsets(places, OffsetSpec.latest())
        backlogs = {at: Backlog(committed.get(at), first[at], end[at]) for at in places}
        state = described.state.name.lower().replace("_", " ") if described.members else "empty"
        return Snapshot(taken_s, state, workers(described), backlogs)

    def _committed(self) -> dict[Place, int]:
        requests = self._admin.list_consumer_group_offsets(
            [ConsumerGroupTopicPartitions(self._name)]
        )
        found = self._cluster.answer(requests[self._name], f"read the offsets of {self._name}")
        return {(p.topic, p.partition): p.offset for p in found.topic_partitions if p.offset >= 0}

    def _offsets(self, places: list[Place], which: OffsetSpec) -> dict[Place, int]:
        requests = self._admin.list_offsets(
            {TopicPartition(*place): which for place in places},
            isolation_level=IsolationLevel.READ_COMMITTED,
        )
        return {
            (p.topic, p.partition): self._cluster.answer(
                request, f"find the end of {p.topic}"
            ).offset
            for p, request in requests.items()
        }


def workers(group: ConsumerGroupDescription) -> list[Worker]:
    owned: dict[tuple[str, str], list[Place]] = {}
    for member in group.members:
        assigned = member.assignment.topic_partitions if member.assignment else []
        places = owned.setdefault((member.client_id, member.host.lstrip("/")), [])
        places += [(place.topic, place.partition) for place in assigned]
    return [Worker(*key, tuple(sorted(places))) for key, places in sorted(owned.items())]
