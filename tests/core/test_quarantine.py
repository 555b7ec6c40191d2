"""What the search for a fatal ticket costs, in commits and in restarts."""

from types import SimpleNamespace

import pytest

from tests.core.simulation import LANES, TOPIC
from tests.support.predictions import Row, columns_of
from worker.core.coordinator import Coordinator
from worker.core.ledger import CommitPoint, Ledger, PartitionLedgers
from worker.core.records import DecodedChunk, Encoded, Prepared, Record, Records, one_by_one
from worker.core.scheduler import Limits, Scheduler

TICKETS = 2048
MODEL = SimpleNamespace(traits=SimpleNamespace(concurrency=1), identity=object())


class Partition:
    """Each owner reads all of it, and commits only when nothing else can run."""

    def __init__(self, restart_count=0, fatal=()):
        self.stored = CommitPoint(0, restart_count=restart_count)
        self.fatal = set(fatal)
        self.commits = self.deaths = 0
        self.blamed = []

    def run_to_the_end(self):
        while not self._run_an_owner():
            self.deaths += 1

    def _run_an_owner(self):
        ledgers = PartitionLedgers(TICKETS)
        coordinator = Coordinator(ledgers, Scheduler(Limits(64, 4096, 0, False), LANES), MODEL)
        ledger = ledgers.open(Ledger(TOPIC, 0, self.stored, stored=True))
        unread = [Record(TOPIC, 0, n, None, None, b"") for n in range(ledger.next_offset, TICKETS)]
        job = ledger.enter(Records.of(unread), 0)
        ledger.reach_end(TICKETS)
        decoded = DecodedChunk([str(offset) for offset in job.offsets], ["text"] * job.size, {})
        encoded = [Encoded([1], False)] * job.size
        coordinator.prepared(Prepared([job], decoded, encoded, [None] * job.size, MODEL), 0)
        while self.stored != CommitPoint(TICKETS):
            while batch := coordinator.next_batch(1):
                if any(self.fatal.intersection(job.offsets) for job in batch.jobs):
                    return False
                coordinator.completed(batch, columns_of([Row([("label", 1.0)])] * batch.size), 0.01)
            commit = ledgers.transaction([TOPIC])
            point = commit.commit_points[ledger]
            self.stored = CommitPoint.from_commit(point.offset, point.metadata())
            self.commits += 1
            self.blamed += [job.first_offset for job in one_by_one(commit.jobs) if job.unlabelled]
            coordinator.committed(commit)
        return True


def test_kills_from_outside_cost_a_few_commits():
    partition = Partition(restart_count=2)
    partition.run_to_the_end()
    assert partition.commits <= 16
    assert not partition.blamed


@pytest.mark.parametrize("fatal", [[0], [3], [100], [1000], [TICKETS - 1], [700, 701, 1500]])
def test_a_fatal_ticket_is_found_in_at_most_six_deaths(fatal):
    partition = Partition(fatal=fatal)
    partition.run_to_the_end()
    assert partition.blamed == fatal
    assert partition.deaths <= 6 * len(fatal)
    assert partition.commits <= 80 * len(fatal)
