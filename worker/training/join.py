"""The text of chosen tickets, from their topics. Memory follows the choice, not the topics."""

import hashlib
import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from worker.config.settings import Settings
from worker.core.records import Cleaning, Record, Rejection, Ticket, Tombstone
from worker.errors import RetryError, StopError, UsageError
from worker.kafka.client.cluster import Cluster
from worker.kafka.tools.reader import Latest, read_topic
from worker.messages.decode import Decoder

# No model reads more of a ticket than its start and its end.
_KEPT_CHARS = 16_000


class Moment(NamedTuple):
    """Which version of a ticket is meant: the one of that time. By default, the latest."""

    time_ms: float = math.inf
    is_exact: bool = True  # else it is any time up to that one


@dataclass(frozen=True)
class Found:
    texts: dict[str, str]
    missing: dict[str, str]  # why each other wanted ID has none: deleted, refused, changed, expired
    others: dict[str, str]  # the texts of an even sample of the tickets that were not wanted
    others_count: int  # the tickets that the sample stands for


def find_tickets(
    settings: Settings,
    cluster: Cluster,
    wanted: Mapping[str, Moment],
    cleaning: Cleaning,
    trained_on: Sequence[str],
    *,
    is_reading_known: bool,
    others: int = 0,
    start: str | int = "earliest",
) -> Found:
    """Reads the committed records of every input topic once, and decodes as the worker does.

    Unless a worker or a flag says how tickets are read, it stops if it gets only their subjects.
    """
    # A deleted ticket is gone, whether or not the worker passes deletions on.
    messages = replace(settings.messages, tombstones="pass")
    # Cleaning costs the most, so only the tickets that are kept get it.
    roughly = Decoder(messages, Cleaning(html=False), trained_on=trained_on)
    fully = roughly.for_model(cleaning, trained_on)
    unread = Counter[str]()
    versions, sampled, sample = _Versions(wanted), Latest[str](), _Sample(others)
    cluster.require_topics(settings.input_topics)
    with registry_must_answer():
        for topic in settings.input_topics:
            for record, rough in roughly.each(read_topic(cluster, topic, start)):
                versions.pass_over(record)
                ticket_id = getattr(rough, "id", None)
                if ticket_id is None or not (
                    ticket_id in wanted or sample.take(ticket_id, sampled)
                ):
                    continue
                put = versions.put if ticket_id in wanted else sampled.put
                match fully.decode(record.key, record.value, None, record.headers, record.topic):
                    case Ticket() as ticket:
                        put(ticket_id, record, _both_ends(ticket.text))
                        unread[ticket.unread] += 1
                    case Tombstone():
                        put(ticket_id, record, None)
                    case Rejection() if ticket_id in wanted:
                        versions.refused.add(ticket_id)
    for field, _ in unread.most_common(1):
        if field and not (is_reading_known or messages.preset or messages.text_field):
            raise UsageError(
                f"Only the tickets' subjects would be read, and {field} holds text too. Give the "
                "worker's --preset or --text-field."
            )
    living = {key: text for key, text in sampled.values().items() if text}
    return Found(*versions.chosen(), living, round(len(living) / sample.share))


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


class _Versions:
    """Of each wanted ticket, the text that it had at its moment."""

    def __init__(self, wanted: Mapping[str, Moment]) -> None:
        self._wanted = wanted
        self._at_moment = Latest[str]()
        # Clocks differ, so a ticket's first version may seem newer than its correction.
        self._first: dict[str, tuple[int, str | None]] = {}  # None if an earlier one may be gone
        self._in_doubt: set[str] = set()
        self._next_offsets: dict[tuple[str, int], int] = {}
        self._with_gaps: set[tuple[str, int]] = set()
        self.refused: set[str] = set()

    def pass_over(self, record: Record) -> None:
        """Every record, so that those lost to retention or compaction are noticed."""
        place = record.topic, record.partition
        if record.offset != self._next_offsets.get(place, 0):
            self._with_gaps.add(place)
        self._next_offsets[place] = record.offset + 1

    def put(self, ticket_id: str, record: Record, text: str | None) -> None:
        """None is a deletion, which erases the versions before it whenever it comes."""
        moment, time_ms = self._wanted[ticket_id], record.timestamp_ms or 0
        if text is None or time_ms <= moment.time_ms:
            self._at_moment.put(ticket_id, record, text)
        if text is None:
            return
        first_ms, first = self._first.get(ticket_id, (math.inf, text))
        if time_ms <= moment.time_ms and not moment.is_exact and text != first:
            self._in_doubt.add(ticket_id)
        if time_ms < first_ms:
            is_sure = (
                time_ms <= moment.time_ms or (record.topic, record.partition) not in self._with_gaps
            )
            self._first[ticket_id] = time_ms, text if is_sure else None

    def chosen(self) -> tuple[dict[str, str], dict[str, str]]:
        """The texts, and the cause for each ID that has none."""
        texts, missing, at_moment = {}, {}, self._at_moment.values()
        for key in self._wanted:
            if key in at_moment and at_moment[key] is None:
                missing[key] = "deleted"
            elif key not in self._first:
                missing[key] = "refused" if key in self.refused else "expired"
            elif key not in self._in_doubt and (text := at_moment.get(key, self._first[key][1])):
                texts[key] = text
            else:
                missing[key] = "changed"
        return texts, missing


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


def _both_ends(text: str) -> str:
    return text if len(text) <= 2 * _KEPT_CHARS else f"{text[:_KEPT_CHARS]} {text[-_KEPT_CHARS:]}"
