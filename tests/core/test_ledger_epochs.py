"""What an earlier owner finished counts only in the log that it read."""

import pytest

from worker.core.ledger import NO_EPOCH, CommitPoint, Ledger


@pytest.mark.parametrize(
    ("inherited_epoch", "offset", "done", "epoch"),
    [
        (3, 12, {11}, 4),  # the log was cut at 12
        (3, 14, {11, 12, 13}, 4),  # an ordinary change of leader
        (NO_EPOCH, 12, {11, 12, 13}, NO_EPOCH),  # a commit that names no epoch
        (NO_EPOCH, 14, {11, 12, 13}, 4),
    ],
)
def test_a_new_epoch_drops_only_what_was_cut(inherited_epoch, offset, done, epoch):
    start = CommitPoint(10, frozenset({11, 12, 13}), leader_epoch=inherited_epoch)
    ledger = Ledger("tickets", 0, start, stored=True)
    ledger.begin_epoch(4, offset)
    point = ledger.commit_point(with_sent=False)
    assert (point.done, point.leader_epoch) == (done, epoch)
