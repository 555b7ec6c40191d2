from worker.core.ledger import SPAN, CommitPoint, Ledger
from worker.core.records import Record, Records, one_by_one


def read(ledger, offsets, now=1.0):
    return ledger.enter(Records.of([Record("t", 0, n, None, b"k", b"value") for n in offsets]), now)


def offsets(jobs):
    return [offset for job in jobs for offset in job.offsets]


def test_a_commit_point_lists_what_is_done_across_ranges_and_gaps():
    ledger = Ledger("t", 0, CommitPoint(10, frozenset({12, 40})), stored=True)
    first, second = read(ledger, [10, 11, 12, 13]), read(ledger, [20, 25], now=2.0)
    assert offsets([first]) == [10, 11, 13]
    for job in ledger.resolve(first.take([0, 2])) + ledger.resolve(second):
        ledger.finish(job)
    assert ledger.commit_point(with_sent=False) == CommitPoint(11, frozenset({12, 13, 20, 25, 40}))
    assert (ledger.held_bytes, ledger.oldest_arrival_s, len(second.range.records)) == (18, 1.0, 0)
    (sent,) = ledger.resolve(first.take([1]))
    assert ledger.commit_point(with_sent=False).offset == 11
    assert ledger.commit_point(with_sent=True) == CommitPoint(26, frozenset({40}))
    ledger.finish(sent)
    assert ledger.commit_point(with_sent=False) == CommitPoint(26, frozenset({40}))
    assert (ledger.held_bytes, ledger.open_count, ledger.sent_count) == (0, 0, 0)


def test_only_a_repeated_id_waits_and_no_id_is_remembered_afterwards():
    ledger = Ledger("t", 0, CommitPoint(0), stored=True)
    job = read(ledger, range(4))
    job.ids = list("abaa")
    ledger.keep_order(job)
    singles = one_by_one([job])
    assert offsets(ledger.resolve(job.take([1, 3]))) == [1]
    assert offsets(ledger.resolve(singles[0])) == [0]
    assert offsets(ledger.resolve(singles[2])) == [2, 3]
    later = read(ledger, [4, 5])
    later.ids = list("ab")
    ledger.keep_order(later)
    assert offsets(ledger.resolve(later)) == [4, 5]


def test_a_job_wider_than_a_commit_can_list_does_not_wait_for_itself():
    ledger = Ledger("t", 0, CommitPoint(0), stored=True)
    wide = [0, SPAN, 3 * SPAN]
    assert offsets(ledger.resolve(read(ledger, wide))) == wide
