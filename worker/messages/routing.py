"""Which topics get a copy of a ticket, and the copies: its own bytes, with its label in headers."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import compress

import orjson

from worker.config.settings import KafkaSettings
from worker.core.records import Headers, Job, Payload, Places, Tombstone, picker
from worker.errors import UsageError
from worker.messages.dead_letters import MAX_HEADERS
from worker.messages.labels import Reasons, rounded

_LISTED = 100
_DROPPED = "label.headers_dropped"
_NEEDS_REVIEW = "label.needs_review"
# Those of an earlier worker, or of a sender, would pass for this worker's answer.
_OURS = frozenset({"label", "label.confidence", "label.id", "label.model", _DROPPED, _NEEDS_REVIEW})
_WORD = re.compile(rb"[A-Za-z0-9\x80-\xff]+")


class RouteError(UsageError):
    """The routes do not fit the model's labels."""


class Routes:
    def __init__(self, kafka: KafkaSettings) -> None:
        self.topics = kafka.routed_topics
        self._by_label = dict(kafka.route)
        self._of_others = self._by_label.pop("*", None)
        self._review_topic = kafka.review_topic

    def check(self, labels: Collection[str], replaced: Collection[str] | None = None) -> None:
        """`replaced` holds the labels of the model that this one is to replace."""
        if unknown := [label for label in self._by_label if label not in labels]:
            raise RouteError(
                f"--route names {', '.join(map(repr, unknown))}, which the model lacks. Its labels "
                f"are {_listed(labels)}."
            )
        if replaced and not self.gaps(replaced) and (gaps := self.gaps(labels)):
            raise RouteError(f"{gaps} Every label had one until now.")

    def gaps(self, labels: Collection[str]) -> str:
        """Says which labels have no route, if others have one."""
        unrouted = [label for label in labels if label not in self._by_label]
        if self._of_others or not (self._by_label and unrouted):
            return ""
        return f"These labels have no --route, not even '*=TOPIC': {_listed(unrouted)}."

    def topic_for(self, label: str, reasons: Reasons) -> str | None:
        if reasons and self._review_topic:
            return self._review_topic
        return self._by_label.get(label, self._of_others)

    def of(self, job: Job, reasons: Sequence[Reasons]) -> Mapping[str, Places]:
        """The records of a finished job that each topic gets."""
        if isinstance(job.unlabelled, Tombstone):
            return dict.fromkeys(self.topics, (0,))  # nobody remembers where its copies went
        if job.unlabelled or not job.predictions:
            return {}
        topics = map(self.topic_for, job.predictions.names[0], reasons or [()] * job.size)
        places = defaultdict(list)
        for place, topic in enumerate(topics):
            if topic:
                places[topic].append(place)
        return places


def _listed(labels: Collection[str]) -> str:
    more = f" and {len(labels) - _LISTED} more" if len(labels) > _LISTED else ""
    return ", ".join([*labels][:_LISTED]) + more


def copies_of(job: Job, reasons: Sequence[Reasons]) -> list[Payload]:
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
    scores = orjson.dumps(rounded(job.predictions.scores[0]))[1:-1].split(b",")
    headers: list[Headers] = [
        [*own, ("label", name), ("label.confidence", score), ("label.id", ticket_id), model]
        for own, name, score, ticket_id in zip(theirs, names, scores, ids, strict=True)
    ]
    for of_doubtful in compress(headers, reasons):
        of_doubtful.append((_NEEDS_REVIEW, b"true"))
    return list(zip(pick(records.keys), pick(records.values), headers, strict=True))


def holds_id(key: bytes, ticket_id: bytes) -> bool:
    """As `7` and `{"id": 7}` do, where a customer's key, which other tickets share, does not."""
    return key == ticket_id or _words(ticket_id) in _words(key)


def for_compaction(copy: Payload, ticket_id: str) -> Payload:
    """Compaction needs a key, and keeps one record for each: so no two tickets may share one."""
    key, own = copy[0], ticket_id.encode()
    # Readers of a key in a schema registry's frame could not read plain text in its place.
    if key and (holds_id(key, own) or key.startswith(b"\0")):
        return copy
    return own, copy[1], copy[2]


def _words(text: bytes) -> bytes:
    return b" %b " % b" ".join(_WORD.findall(text))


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
