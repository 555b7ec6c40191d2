"""The text of chosen tickets, from their topics. Memory follows the choice, not the topics."""

import hashlib
import heapq
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from worker.delivery.records import Record, Rejection, Ticket, Tombstone
from worker.errors import RetryError, StopError
from worker.kafka.client.cluster import Cluster
from worker.kafka.tools.latest import Latest
from worker.kafka.tools.reader import read_topic
from worker.messages.decode import Decoder
from worker.settings import Settings
from worker.settings.cleaning import Cleaning

# No model reads more of a ticket than its start and its end.
_KEPT_CHARS = 16_000


@dataclass(frozen=True)
class Found:
    """A wanted ID that is in none of the first three has expired, or was never sent."""

    texts: dict[str, str]  # of each ticket's latest version
    deleted: set[str]
    refused: set[str]  # the worker would make a dead letter of every version
    others: dict[str, str]  # the texts of an even sample of the tickets that were not wanted
    others_count: int  # the tickets that the sample stands for


def find_tickets(
    settings: Settings,
    cluster: Cluster,
    wanted: Container[str],
    cleaning: Cleaning,
    *,
    others: int = 0,
    start: str | int = "earliest",
) -> Found:
    """Reads the committed records of every input topic once, and decodes as the worker does."""
    # A deleted ticket is gone, whether or not the worker passes deletions on.
    messages = replace(settings.messages, tombstones="pass")
    # Cleaning costs the most, so only the tickets that are kept get it.
    roughly, fully = Decoder(messages, Cleaning(html=False)), Decoder(messages, cleaning)
    latest, sample = Latest[str](), _Sample(others)
    refused = set()
    cluster.require_topics(settings.input_topics)
    with registry_must_answer():
        for topic in settings.input_topics:
            for record in read_topic(settings.kafka, cluster, topic, start):
                ticket_id = getattr(_decode(roughly, record), "id", None)
                if ticket_id is None or not (ticket_id in wanted or sample.take(ticket_id, latest)):
                    continue
                match _decode(fully, record):
                    case Ticket(text=text):
                        latest.put(ticket_id, record, _both_ends(text))
                    case Tombstone():
                        latest.put(ticket_id, record, None)
                    case Rejection() if ticket_id in wanted:
                        refused.add(ticket_id)
    last = latest.values()
    sampled = {key: text for key, text in last.items() if text and key not in wanted}
    return Found(
        texts={key: text for key, text in last.items() if text and key in wanted},
        deleted={key for key, text in last.items() if text is None and key in wanted},
        refused=refused - last.keys(),
        others=sampled,
        others_count=round(len(sampled) / sample.share),
    )


@contextmanager
def registry_must_answer() -> Iterator[None]:
    """A command that runs to an end does not wait for a schema registry, as the worker would."""
    try:
        yield
    except RetryError as error:
        raise StopError(str(error)) from None


def place_of(key: str) -> float:
    """From 0 to 1, evenly spread, and the same in every run."""
    digest = hashlib.blake2b(key.encode(errors="replace"), digest_size=6).digest()
    return int.from_bytes(digest) / (1 << 48)


class _Sample:
    """The IDs with the lowest places. One that has left never returns, nor misses a deletion."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._highest_first: list[tuple[float, str]] = []
        self._ids: set[str] = set()
        self.share = 1.0  # of all IDs, which is about the lowest place that was dropped

    def take(self, ticket_id: str, kept: Latest[str]) -> bool:
        if self._size and ticket_id not in self._ids:
            self._ids.add(ticket_id)
            heapq.heappush(self._highest_first, (-place_of(ticket_id), ticket_id))
            if len(self._ids) > self._size:
                negated_place, dropped = heapq.heappop(self._highest_first)
                self.share = min(self.share, -negated_place)
                self._ids.remove(dropped)
                kept.forget(dropped)
        return ticket_id in self._ids


def _decode(decoder: Decoder, record: Record) -> object:
    return decoder.decode(record.key, record.value, None, record.headers, record.topic)


def _both_ends(text: str) -> str:
    return text if len(text) <= 2 * _KEPT_CHARS else f"{text[:_KEPT_CHARS]} {text[-_KEPT_CHARS:]}"
