import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker.delivery.commit_point import SPAN, Checkpoint, Suspect
from worker.errors import StopError


@given(st.integers(0, 2**62), st.frozensets(st.integers(0, SPAN - 1)), st.integers(0, 9))
def test_a_checkpoint_survives_its_commit(offset, done, starts):
    suspect = Suspect(offset, starts) if starts else None
    checkpoint = Checkpoint(offset, frozenset(offset + n for n in done), starts, suspect)
    assert Checkpoint.from_commit(offset, checkpoint.metadata()) == checkpoint


def test_the_worst_case_fits_in_a_commit():
    done = frozenset(2**62 + n for n in random.Random(0).sample(range(SPAN), SPAN // 2))
    metadata = Checkpoint(2**62, done, 99, Suspect(2**62, 2)).metadata()
    assert len(metadata.encode()) <= 4095
    assert "\0" not in metadata


def test_format_1_opens():
    stored = '{"ticket_worker":1,"at":5,"done":"eJyTAwAAHwAf","starts":2,"suspect":[5,1]}'
    expected = Checkpoint(5, frozenset({6, 7, 8, 9}), 2, Suspect(5, 1))
    assert Checkpoint.from_commit(5, stored) == expected


@pytest.mark.parametrize("metadata", [None, "", "host-7", "[1]", "3", '{"at":5}'])
def test_the_metadata_of_other_programs_is_ignored(metadata):
    assert Checkpoint.from_commit(5, metadata) == Checkpoint(5)


def test_metadata_beside_a_reset_offset_skips_nothing():
    assert Checkpoint.from_commit(0, Checkpoint(5, frozenset({6})).metadata()) == Checkpoint(0)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [('{"ticket_worker":2}', "Upgrade"), ('{"ticket_worker":1,"at":5,"done":"AAAA"}', "damaged")],
)
def test_newer_or_damaged_metadata_stops_the_worker(metadata, message):
    with pytest.raises(StopError, match=message):
        Checkpoint.from_commit(5, metadata)
