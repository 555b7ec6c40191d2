import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker.core.ledger import READS_BYTES, SPAN, CommitPoint, Group, Origin, Suspect
from worker.errors import StopError


@given(st.integers(0, 2**62), st.frozensets(st.integers(0, SPAN - 1)), st.integers(0, 9))
def test_a_commit_point_survives_its_commit(offset, done, starts):
    suspect = Suspect(offset, starts) if starts else None
    group = Group(offset + starts, starts) if starts % 2 else None
    done = frozenset(offset + n for n in done)
    commit_point = CommitPoint(offset, done, starts, suspect, group=group)
    assert CommitPoint.from_commit(offset, commit_point.metadata()) == commit_point


def test_the_worst_case_fits_in_a_commit():
    done = frozenset(2**62 + n for n in random.Random(0).sample(range(SPAN), SPAN // 2))
    origin = Origin("c" * 255, "t" * 22, 100_000, {"only": "x" * (READS_BYTES - 11)})
    suspect, group = Suspect(2**62, 2), Group(2**62, 256)
    metadata = CommitPoint(2**62, done, 99, suspect, origin, group=group).metadata()
    assert len(metadata.encode()) <= 4095
    assert "\0" not in metadata


def test_the_origin_adds_keys_to_format_1():
    stored = '{"ticket_worker":1,"at":5,"cluster_id":"c","topic_id":"t","first_partitions":0}'
    assert CommitPoint(5, origin=Origin("c", "t", 0)).metadata() == stored
    assert CommitPoint.from_commit(5, stored).origin == Origin("c", "t", 0)


def test_format_1_opens():
    stored = '{"ticket_worker":1,"at":5,"done":"eJyTAwAAHwAf","starts":2,"suspect":[5,1]}'
    expected = CommitPoint(5, frozenset({6, 7, 8, 9}), 2, Suspect(5, 1))
    assert CommitPoint.from_commit(5, stored) == expected


@pytest.mark.parametrize("metadata", [None, "", "host-7", "[1]", "3", '{"at":5}'])
def test_the_metadata_of_other_programs_is_ignored(metadata):
    assert CommitPoint.from_commit(5, metadata) == CommitPoint(5)


def test_metadata_beside_a_reset_offset_skips_nothing():
    assert CommitPoint.from_commit(0, CommitPoint(5, frozenset({6})).metadata()) == CommitPoint(0)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [('{"ticket_worker":2}', "Upgrade"), ('{"ticket_worker":1,"at":5,"done":"AAAA"}', "damaged")],
)
def test_newer_or_damaged_metadata_stops_the_worker(metadata, message):
    with pytest.raises(StopError, match=message):
        CommitPoint.from_commit(5, metadata)
