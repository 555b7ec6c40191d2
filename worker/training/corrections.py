"""The corrections in force, from files and from a topic. Importing this loads no torch."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from worker.delivery.records import Rejection, Tombstone
from worker.errors import StopError
from worker.files.corrections import CorrectionFile, ModelFields
from worker.kafka.client.cluster import Cluster
from worker.kafka.tools.latest import Latest
from worker.kafka.tools.reader import read_topic
from worker.messages.corrections import NO_ANSWER, Correction, CorrectionDecoder
from worker.settings import Settings
from worker.settings.cleaning import Cleaning
from worker.training.examples import loose
from worker.training.join import Found, registry_must_answer

_ANY_MODEL = ModelFields()
_NO_TICKET = {
    "deleted": "The ticket was deleted.",
    "refused": "The worker could not read the ticket.",
    "expired": "The ticket has expired from its topic, or never had this ID.",
}


@dataclass
class LeftOut:
    count: int
    first: str  # its place and what was wrong, with no ticket text


@dataclass
class Corrections:
    by_id: dict[str, Correction] = field(default_factory=dict)  # the latest of each, oldest first
    withdrawn: set[str] = field(default_factory=set)  # IDs
    left_out: dict[str, LeftOut] = field(default_factory=dict)  # by cause

    def leave_out(self, cause: str, place: str, detail: str) -> None:
        self.left_out.setdefault(cause, LeftOut(0, f"{place}: {detail}")).count += 1

    def counts_left_out(self) -> dict[str, int]:
        return {cause: entry.count for cause, entry in self.left_out.items()}

    def warnings(self) -> Iterator[str]:
        for cause, entry in self.left_out.items():
            noun = "correction" if entry.count == 1 else "corrections"
            yield f"Left out {entry.count:,} {noun} for {cause}. The first is {entry.first}"

    def join(self, found: Found) -> None:
        """Give each its ticket's text. Those with none, or of a deleted ticket, are left out."""
        for ticket_id, correction in list(self.by_id.items()):
            text = correction.text or found.texts.get(ticket_id)
            if text and ticket_id not in found.deleted:
                self.by_id[ticket_id] = replace(correction, text=text)
                continue
            cause = "refused" if ticket_id in found.refused else "expired"
            cause = "deleted" if ticket_id in found.deleted else cause
            self.leave_out(cause, f"for ID {ticket_id}", _NO_TICKET[cause])
            del self.by_id[ticket_id]

    def put(self, ticket_id: str, correction: Correction | None) -> None:
        """None withdraws."""
        earlier = self.by_id.pop(ticket_id, None)
        if correction is None:
            self.withdrawn.add(ticket_id)
            return
        self.withdrawn.discard(ticket_id)
        text = correction.text or (earlier.text if earlier else None)
        self.by_id[ticket_id] = replace(correction, text=text)


def further_answer(correction: Correction, head: str) -> tuple[str, ...] | None:
    """For a head after the first, however its name is spelled."""
    return {loose(name): answer for name, answer in correction.heads.items()}.get(loose(head))


def read_corrections(
    settings: Settings,
    cleaning: Cleaning,
    model: ModelFields = _ANY_MODEL,
    *,
    topic: str | None = None,
    cluster: Cluster | None = None,
) -> Corrections:
    """From each of --corrections, then from `topic` or else --corrections-topic, if there is one.

    Only files give text, which gets `cleaning`. For the rest, see `Corrections.join`.
    """
    corrections = Corrections()
    with registry_must_answer():
        for path in settings.corrections.corrections:
            _read_file(CorrectionFile(path, settings.messages, cleaning, model), corrections)
        if topic := topic or settings.corrections.corrections_topic:
            _read_topic(settings, cluster or Cluster(settings.kafka), topic, corrections)
    return corrections


def _read_file(file: CorrectionFile, into: Corrections) -> None:
    for line, found in file:
        if isinstance(found, Rejection):
            is_blank = found.reason == NO_ANSWER
            detail = "Its label is not filled in." if is_blank else found.detail
            into.leave_out(found.reason, f"in line {line} of {file.name}", detail)
        else:
            into.put(found.id, None if isinstance(found, Tombstone) else found)


def _read_topic(settings: Settings, cluster: Cluster, topic: str, into: Corrections) -> None:
    if cluster.describe(topic) is None:
        raise StopError(
            f"Kafka at {cluster.brokers} has no topic {topic}. Create it, check "
            "--corrections-topic, or give files with --corrections."
        )
    decoder, latest = CorrectionDecoder(settings.messages), Latest[Correction]()
    for record in read_topic(settings.kafka, cluster, topic):
        found = decoder.decode(record)
        if isinstance(found, Rejection):
            place = f"at {topic}:{record.partition}:{record.offset}"
            into.leave_out(found.reason, place, found.detail)
        else:
            latest.put(found.id, record, None if isinstance(found, Tombstone) else found)
    for ticket_id, correction in latest.values().items():
        into.put(ticket_id, correction)
