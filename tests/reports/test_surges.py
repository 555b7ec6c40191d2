"""The detector, on made-up embeddings: 30 usual topics, and more that only surges have."""

import numpy as np
import pytest

from worker.models.weights import normalized
from worker.reports.keywords import Vocabulary
from worker.reports.surges import FOR_AN_ALARM, HISTORY, Detector, Sighting

CENTRES = np.random.default_rng(0).normal(size=(32, 48))
OUTAGE, OTHER_OUTAGE = 30, 31


class Stream:
    def __init__(self, **options):
        self.detector, self.topics = Detector(FOR_AN_ALARM, **options), []
        self.rng, self.time_ms = np.random.default_rng(1), 0

    def send(self, count, topic=0, every=None, gap_ms=1000):
        """Usual tickets, of which one in `every` is about `topic` instead."""
        topics = self.rng.integers(30, size=count)
        if every:
            topics[::every] = topic
        rows = normalized(
            (CENTRES[topics] + 0.8 * self.rng.normal(size=(count, 48))).astype(np.float32)
        )
        first = len(self.topics)
        tickets = [Sighting(str(first + n), self.time_ms + n * gap_ms, "") for n in range(count)]
        self.topics += topics.tolist()
        self.time_ms += count * gap_ms
        self.detector.watch(tickets, rows)
        return self.detector.surges


@pytest.mark.parametrize("topic", [OUTAGE, 7], ids=["new", "known"])
def test_a_surge_opens_by_its_20th_ticket_closes_and_can_come_again(topic):
    stream = Stream()
    assert stream.send(1000) == []
    [surge] = stream.send(20 * 2, topic, every=2)
    assert surge.started_ms == pytest.approx(1_000_000, abs=5000)
    assert stream.send(200, topic, every=2) == [surge] and surge.is_open
    joined = [stream.topics[int(ticket.id)] for ticket in surge.joined]
    assert joined.count(topic) >= max(100, 0.95 * len(joined))
    assert stream.send(600) == [surge] and not surge.is_open
    assert [found.is_open for found in stream.send(80, topic, every=2)] == [False, True]


def test_two_surges_at_once_stay_apart():
    stream = Stream()
    stream.send(600)
    for _ in range(8):
        stream.send(10, OUTAGE, every=3)
        surges = stream.send(10, OTHER_OUTAGE, every=3)
    found = [{stream.topics[int(ticket.id)] for ticket in surge.joined} for surge in surges]
    assert sorted(map(sorted, found)) == [[OUTAGE], [OTHER_OUTAGE]]


def test_swings_of_volume_are_no_surge_and_the_history_is_bounded_and_even_in_time():
    stream = Stream()
    assert stream.send(1000, gap_ms=60_000) == []
    assert stream.send(HISTORY, gap_ms=10) == []
    times = [ticket.time_ms for ticket in stream.detector.history]
    assert len(times) == HISTORY
    assert sum(time_ms < 60_000_000 for time_ms in times) == 1000


@pytest.mark.parametrize(("gap_ms", "found"), [(1000, 1), (3_600_000, 0)])
def test_a_rise_that_takes_too_long_is_no_incident(gap_ms, found):
    stream = Stream(longest_ms=24 * 3_600_000)
    stream.send(600, gap_ms=gap_ms)
    assert len(stream.send(200, OUTAGE, every=5, gap_ms=gap_ms)) == found


def test_keywords_leave_out_greetings_and_small_words():
    things = ("photos", "invoices", "maps", "notes", "songs", "reports")
    group = Vocabulary(f"Good morning, I can’t export {x}, please fix them" for x in things)
    rest = Vocabulary(f"where is parcel {'x' * n}" for n in range(2, 20))
    assert group.keywords(rest) == ["export", "fix"]
