"""Routed copies: the ticket's own key, value and headers, and headers that give its label."""

from collections.abc import Sequence

from worker.delivery.columns import picker
from worker.delivery.job import Job
from worker.delivery.records import Headers, Payload
from worker.messages.dead_letters import MAX_HEADERS
from worker.messages.json_rows import json_rows

_DROPPED = "label.headers_dropped"
# Those of an earlier worker, or of a sender, would pass for this worker's answer.
_OURS = frozenset({"label", "label.confidence", "label.id", "label.model", _DROPPED})


def copies_of(job: Job) -> list[Payload]:
    """One for each record of a labelled job, or of a tombstone's."""
    records, pick = job.range.records, picker(job.rows)
    theirs = _their_headers(job)
    if job.unlabelled:
        # A change event that says "deleted" has a value, and may have no key.
        key, ticket_id = job.first_record.key, job.ids[0].encode()
        return [(ticket_id if key is None else key, None, [*theirs[0], ("label.id", ticket_id)])]
    assert job.model and job.predictions
    model = "label.model", job.model.identity.digest.encode()
    names, ids = map(str.encode, job.predictions.names[0]), map(str.encode, job.ids)
    scores = json_rows([job.predictions.scores[0]], job.size)
    headers: list[Headers] = [
        [*own, ("label", name), ("label.confidence", score), ("label.id", ticket_id), model]
        for own, name, score, ticket_id in zip(theirs, names, scores, ids, strict=True)
    ]
    return list(zip(pick(records.keys), pick(records.values), headers, strict=True))


def _their_headers(job: Job) -> Sequence[Headers]:
    records = job.range.records
    of_each = picker(job.rows)(records.headers)
    if not records.headers_dropped and not any(of_each):
        return [[]] * job.size
    return [
        [(_DROPPED, b"true")]
        if offset in records.headers_dropped or len(headers or ()) > MAX_HEADERS
        else [header for header in headers or () if header[0] not in _OURS]
        for offset, headers in zip(job.offsets, of_each, strict=True)
    ]
