from worker.delivery.commit_point import CommitPoint
from worker.delivery.job import Job
from worker.delivery.ledger import Ledger, finish
from worker.delivery.records import Record, Ticket


def read(ledger, offsets, now=1.0):
    return ledger.enter([Record("t", 0, n, None, b"k", b"value") for n in offsets], now)


def offsets(jobs: list[Job]):
    return [job.record.offset for job in jobs]


def test_a_commit_point_lists_what_is_done_across_ranges_and_gaps():
    ledger = Ledger("t", 0, CommitPoint(10, frozenset({12, 40})), stored=True)
    first, second = read(ledger, [10, 11, 12, 13]), read(ledger, [20, 25], now=2.0)
    assert offsets(first) == [10, 11, 13]
    finish(ledger.resolve([first[0], first[2], *second]))
    assert ledger.commit_point(with_sent=False) == CommitPoint(11, frozenset({12, 13, 20, 25, 40}))
    assert (ledger.held_bytes, ledger.oldest_arrival_s) == (18, 1.0)
    sent = ledger.resolve([first[1]])
    assert ledger.commit_point(with_sent=False).offset == 11
    assert ledger.commit_point(with_sent=True) == CommitPoint(26, frozenset({40}))
    finish(sent)
    assert ledger.commit_point(with_sent=False) == CommitPoint(26, frozenset({40}))
    assert (ledger.held_bytes, ledger.open_count, ledger.sent_count) == (0, 0, 0)


def test_only_a_repeated_id_waits_and_no_id_is_remembered_afterwards():
    ledger = Ledger("t", 0, CommitPoint(0), stored=True)
    jobs = read(ledger, range(4))
    for job, ticket_id in zip(jobs, "abaa", strict=True):
        job.content = Ticket(ticket_id, "")
    ledger.keep_order(jobs)
    assert offsets(ledger.resolve([jobs[3], jobs[1]])) == [1]
    assert offsets(ledger.resolve([jobs[0]])) == [0]
    assert offsets(ledger.resolve([jobs[2]])) == [2, 3]
    assert not ledger._newest_of_id
