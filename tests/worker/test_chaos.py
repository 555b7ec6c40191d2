"""The short form of `python -m benchmarks chaos`: each kind of fault once."""

import contextlib

import pytest

from benchmarks.chaos import FAULTS, Chaos, violations
from tests.support.rig import GUARANTEES


@pytest.mark.parametrize("guarantee", GUARANTEES)
def test_chaos_loses_nothing(own_broker, guarantee):
    with contextlib.ExitStack() as stack:
        result = Chaos(stack, own_broker, guarantee, seed=1).run(tickets=10_000, faults=len(FAULTS))
    assert violations(result) == [], result
    assert set(result["faults"]) == set(FAULTS)
