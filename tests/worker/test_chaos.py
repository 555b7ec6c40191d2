"""The short form of `python -m benchmarks chaos --brokers 3`: each kind of fault once."""

import contextlib
import json
from types import SimpleNamespace

import pytest

from benchmarks.chaos import FAULTS, Chaos, new_cluster, violations
from benchmarks.chaos_records import Sent, audit
from tests.support.kafka import started


@pytest.mark.kafka
def test_chaos_loses_nothing():
    with started(new_cluster(3)) as cluster, contextlib.ExitStack() as stack:
        result = Chaos(stack, cluster, tickets=9000, faults=len(FAULTS), seed=1).run()
    assert violations(result) == [], result
    assert set(result["faults"]) == set(FAULTS)


@pytest.mark.parametrize(
    ("sequences", "label", "found"),
    [
        ([0, 1, 2], "billing", {}),
        ([2, 0, 1], "billing", {}),  # the ID moved to another partition
        ([1, 0, 2], "billing", {"out_of_order": 1}),
        ([0, 1, 1], "billing", {"lost": 1, "repeated": 1}),
        ([0, 1, 2], "other", {"wrong": 3}),
    ],
)
def test_the_audit_finds_each_kind_of_damage(sequences, label, found):
    sent = [Sent(b"id", partition, "billing") for partition in (0, 0, 1)]
    labels = [
        SimpleNamespace(
            key=lambda: b"id",
            value=lambda: json.dumps({"label": label}),
            headers=lambda sequence=sequence: [("tracestate", b"%d" % sequence)],
        )
        for sequence in sequences
    ]
    assert {name: count for name, count in audit(sent, labels, []).items() if count} == found
