import math
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker.core.scheduler import Lane, Limits, Scheduler

LANES = (Lane("urgent", max_wait_ms=0), Lane("default", share=0.25))


@dataclass(eq=False)
class Item:
    tokens: int
    arrived_s: float = 0
    lane: str = "default"
    deadline_s: float | None = None

    @property
    def lengths(self):
        return [self.tokens]


@dataclass(eq=False)
class Group:
    lengths: list[int]
    arrived_s = 0
    lane = "default"
    deadline_s = None

    def split(self, count):
        return Group(self.lengths[:count]), Group(self.lengths[count:])


def filled(items, size=4, tokens=1000, wait_ms=100, pads=True, lanes=LANES[1:]):
    scheduler = Scheduler(Limits(size, tokens, wait_ms, pads), lanes)
    for item in items:
        scheduler.add(item)
    return scheduler


def lengths(batch):
    return [item.tokens for item in batch.jobs]


def test_a_lone_ticket_waits_until_its_age():
    scheduler = filled([Item(10, arrived_s=1)])
    assert scheduler.next_batch(1.09) is None
    assert scheduler.next_due_s() == 1.1
    assert scheduler.next_batch(1.1).reason == "age"
    assert scheduler.next_due_s() == math.inf


@pytest.mark.parametrize(("tokens", "reason", "size"), [(10, "size", 4), (400, "tokens", 2)])
def test_a_full_bucket_goes_at_once(tokens, reason, size):
    batch = filled([Item(tokens) for _ in range(size + 1)]).next_batch(0)
    assert (batch.reason, batch.size) == (reason, size)


def test_only_an_engine_without_padding_mixes_lengths():
    items = [Item(10), Item(300), Item(12)]
    assert lengths(filled(items).next_batch(1)) == [10, 12]
    assert lengths(filled(items, pads=False).next_batch(1)) == [10, 12, 300]


def test_a_rare_length_goes_before_newer_full_buckets():
    scheduler = filled([Item(500), *(Item(10, arrived_s=0.05) for _ in range(40))])
    assert lengths(scheduler.next_batch(0.1)) == [500]


def test_a_ticket_over_the_budget_runs_alone():
    assert lengths(filled([Item(512), Item(5)], tokens=100, pads=False).next_batch(0)) == [512]


def test_a_deadline_closes_a_bucket_early_enough_for_two_batches():
    scheduler = filled([], wait_ms=5000)
    scheduler.observe(tokens=1000, seconds=0.1)
    scheduler.add(Item(10, deadline_s=1.0))
    assert scheduler.next_batch(0.7) is None
    assert scheduler.next_batch(0.8).reason == "deadline"


def test_the_first_lane_overtakes_a_backlog():
    scheduler = filled([Item(10) for _ in range(99)], lanes=LANES)
    scheduler.next_batch(1)
    scheduler.add(Item(10, arrived_s=1, lane="urgent"))
    assert scheduler.next_batch(1).lane == "urgent"


def test_a_flooded_first_lane_leaves_the_reserved_share():
    items = [Item(10, lane="urgent") for _ in range(4000)] + [Item(100) for _ in range(400)]
    scheduler, served = filled(items, lanes=LANES), Counter()
    for _ in range(600):
        batch = scheduler.next_batch(1)
        served[batch.lane] += sum(batch.lengths)
    assert served["default"] / served.total() == pytest.approx(0.25, abs=0.02)


def test_later_lanes_keep_their_batches_short():
    scheduler = filled([Item(50) for _ in range(99)], size=64, lanes=LANES)
    scheduler.observe(tokens=4000, seconds=1)
    assert sum(scheduler.next_batch(1).lengths) == 200


@given(st.lists(st.integers(1, 700)), st.integers(1, 9), st.integers(1, 2000), st.booleans())
def test_every_ticket_leaves_once_within_the_limits(sizes, size, tokens, pads):
    items = [Item(n) for n in sizes]
    scheduler, taken = filled(items, size, tokens, pads=pads), []
    while batch := scheduler.next_batch(1):
        assert batch.size <= size
        assert batch.size == 1 or batch.processed_tokens(pads) <= tokens
        taken += batch.jobs
    assert Counter(taken) == Counter(items)


@given(
    st.lists(st.integers(33, 64), min_size=1), st.integers(1, 9), st.integers(1, 400), st.booleans()
)
def test_a_job_of_many_tickets_is_batched_as_they_would_be_singly(sizes, size, tokens, pads):
    def batches(jobs):
        scheduler = filled(jobs, size, tokens, pads=pads)
        return [(b.reason, b.lengths) for b in iter(lambda: scheduler.next_batch(1), None)]

    assert batches([Group(sizes)]) == batches([Item(n) for n in sizes])
