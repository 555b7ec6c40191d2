"""Groups of like tickets: surges for `incidents` and `report`, and the latter's emerging topics.

A surge is found by Kulldorff's scan statistic: among a new ticket's neighbours, are too many recent
for chance? Recent means among the last so many tickets, so a change of volume alone is nothing.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from worker.config.commands import DEFAULT_ENCODER, TAIL_SHARE
from worker.config.settings import ModelSettings
from worker.engines.choose import quick_engine
from worker.engines.hardware import usable_cores
from worker.engines.protocol import run_all
from worker.models.checkpoint import conventions_of, open_checkpoint
from worker.models.files import naming_failures
from worker.models.model import Model
from worker.models.weights import Head, normalized
from worker.reports.blocks import one_line
from worker.reports.keywords import Vocabulary
from worker.text.sensitive import masked

Embeddings: TypeAlias = NDArray[np.float32]
Places: TypeAlias = NDArray[np.intp]

HISTORY = 5000  # tickets
HISTORY_MS = 7 * 24 * 3600 * 1000
NEWEST = 1500  # of the history, which are never thinned
_STEP = 10  # tickets between two looks
_WINDOWS = np.round(10 * 1.4 ** np.arange(17)).astype(np.intp)  # the last 10 to 2,200 tickets
_NEIGHBOURS = 400
_SHIFTS = 3
_FEWEST_TICKETS = 10
_LEAST_LIFT = 4  # in the odds of such a ticket, so that a slow drift is no surge
_NEAR_COSINE = 0.33
_SAME_COSINE = 0.5  # between two groups' directions
# Log likelihood ratios. In 2,500 shuffled tickets the most is about 9, and seldom over 13.
FOR_A_REPORT, FOR_AN_ALARM = 15, 18  # a report looks once, and an alarm for ever
_PROMISING, _EVIDENCE_TO_CLOSE = 4, 6
_MOST_TOKENS = 128

# Of emerging topics.
_MOST_TOPICS = 10
_EXAMPLES, _EXAMPLE_CHARS = 3, 300
_FEWEST_MEMBERS = 5
_MEMBER_COSINE = 0.4
_SAME_TOPIC_COSINE = 0.7  # between two groups' means
_TOPIC_SHIFTS = 4


@dataclass(eq=False)
class Sighting:
    id: str
    time_ms: int
    text: str
    weight: float = 1  # how many tickets it stands for
    surge: "Surge | None" = None


@dataclass(eq=False)
class Surge:
    direction: Embeddings
    threshold: float  # a ticket is alike if its embedding goes so far in that direction
    share: float  # of all tickets, since it began
    usual_share: float
    started_ms: int
    is_open: bool = True
    calm: float = 0  # the evidence that it is over
    joined: list[Sighting] = field(default_factory=list)  # until the caller clears it

    def covers(self, rows: Embeddings) -> NDArray[np.bool_]:
        return rows @ self.direction >= self.threshold

    def take(self, tickets: Iterable[Sighting]) -> None:
        for ticket in tickets:
            if ticket.surge is None:
                ticket.surge = self
                self.joined.append(ticket)

    def follow(self, tickets: Sequence[Sighting], rows: Embeddings) -> None:
        """Page's CUSUM, for a fall from half of its share to the usual one."""
        low = self.usual_share
        high = min(self.share, max(self.share / 2, 3 * low))
        for ticket, is_alike in zip(tickets, self.covers(rows), strict=True):
            self.take([ticket] if is_alike else [])
            odds = low / high if is_alike else (1 - low) / (1 - high)
            self.calm = max(0, self.calm + math.log(odds))
        self.is_open = self.calm < _EVIDENCE_TO_CLOSE


class Detector:
    """It takes tickets oldest first, with embeddings of length 1."""

    def __init__(self, evidence: float, longest_ms: float = math.inf) -> None:
        """A surge must give this much `evidence` within `longest_ms` of its start."""
        self.surges: list[Surge] = []
        self.history: list[Sighting] = []
        self._rows: Embeddings = np.empty(0, np.float32)
        self._evidence_to_open, self._longest_ms = evidence, longest_ms

    def remember(self, tickets: Sequence[Sighting], rows: Embeddings) -> None:
        """As history only. Older tickets are thinned evenly in time, whatever they say."""
        self._rows = np.concatenate([self._rows, rows]) if self.history else rows
        self.history += tickets
        if (excess := len(self.history) - HISTORY) > 0:
            times = np.array([ticket.time_ms for ticket in self.history[:-NEWEST]])
            gaps = np.where(times < tickets[-1].time_ms - HISTORY_MS, -np.inf, np.gradient(times))
            dropped = np.argsort(gaps, kind="stable")[:excess]
            self._rows = np.delete(self._rows, dropped, axis=0)
            for place in np.sort(dropped)[::-1]:
                del self.history[place]

    def watch(self, tickets: Sequence[Sighting], rows: Embeddings) -> None:
        for start in range(0, len(tickets), _STEP):
            new = tickets[start : start + _STEP], rows[start : start + _STEP]
            self.remember(*new)
            for surge in self.surges:
                if surge.is_open:
                    surge.follow(*new)
            self._scan(len(new[0]))

    def _scan(self, new: int) -> None:
        history, count = self.history, len(self.history)
        since_ms = history[-1].time_ms - self._longest_ms
        windows = [n for n in _WINDOWS if 2 * n <= count and history[-n].time_ms >= since_ms]
        # The tickets of a surge that is over count as old, or they would open it again.
        is_spent = [bool(ticket.surge and not ticket.surge.is_open) for ticket in history]
        ages = np.where(is_spent, count, np.arange(count)[::-1])
        centre = self._rows.mean(axis=0)  # what all of a desk's tickets share
        for seed in range(count - new, count) if windows else ():
            if history[seed].surge is None:
                self._grow(seed, centre, ages, np.array(windows))

    def _grow(self, seed: int, centre: Embeddings, ages: Places, windows: Places) -> None:
        """Moves from the seed to the mean of its recent neighbours, and keeps a surge found so."""
        rows, count, members = self._rows, len(ages), np.array([seed])
        least = _NEAR_COSINE * math.sqrt(max(1e-3, 1 - float(centre @ centre)))
        for _ in range(1 + _SHIFTS):
            own = rows[members] - centre
            direction = normalized(own.sum(axis=0))
            along = rows @ direction - centre @ direction
            if len(members) > 1:  # a ticket's own part in the direction would flatter it
                along[members] = (own * normalized(own.sum(axis=0) - own)).sum(axis=1)
            near = np.flatnonzero(along >= least)
            near = near[np.argsort(-along[near])][:_NEIGHBOURS]
            recent = (ages[near] < windows[:, None]).cumsum(axis=1)
            evidence = _evidence(recent, np.arange(len(near)) + 1, windows[:, None] / count)
            if evidence.max(initial=0) < _PROMISING:
                return
            window, last = np.unravel_index(evidence.argmax(), evidence.shape)
            near = near[: last + 1]
            members = near[ages[near] < windows[window]]
        if evidence.max() < self._evidence_to_open or len(members) < _FEWEST_TICKETS:
            return
        # Any member may be the first, and not only one at a window's edge.
        members = np.sort(members)[::-1]
        onsets = _evidence(np.arange(len(members)) + 1, len(near), (ages[members] + 1) / count)
        members = members[: onsets.argmax() + 1][::-1]
        since = count - int(members[0])
        threshold = float(along[near[-1]] + centre @ direction)
        shares = len(members) / (since + 1), (len(near) - len(members) + 1) / (count - since)
        tickets = [self.history[member] for member in members]
        self._keep(Surge(direction, threshold, *shares, tickets[0].time_ms), tickets)

    def _keep(self, found: Surge, tickets: list[Sighting]) -> None:
        """As a new surge, or as a better outline of an open one."""
        for surge in self.surges:
            overlaps = 4 * sum(ticket.surge is surge for ticket in tickets) >= len(tickets)
            if surge.is_open and (overlaps or surge.direction @ found.direction >= _SAME_COSINE):
                if found.share >= surge.share / 2:
                    surge.direction, surge.threshold = found.direction, found.threshold
                    surge.share, surge.usual_share = found.share, found.usual_share
                break
        else:
            self.surges.append(surge := found)
        surge.take(tickets)


def _evidence(
    recent: Places, among: Places | int, usual: NDArray[np.float64]
) -> NDArray[np.float64]:
    """How unlikely so many recent tickets are, if each is recent by the chance `usual`."""
    share = (recent / among).clip(usual, 1 - 1e-9)
    up, down = share / usual, (1 - share) / (1 - usual)
    ratio = among * (share * np.log(up) + (1 - share) * np.log(down))
    return np.where(up >= _LEAST_LIFT * down, ratio, 0)


@dataclass(eq=False, kw_only=True)
class Sampled(Sighting):
    label: str
    is_later: bool  # than the span's middle ticket
    is_unfamiliar: bool


def plain_encoder(model: Model, settings: ModelSettings) -> Callable[[list[str]], Embeddings]:
    """Without the model's delta: tuning on its classes blurs what tells other topics apart."""
    with naming_failures(model.name):
        checkpoint = model.stored if model.head else open_checkpoint(DEFAULT_ENCODER)
        if model.head and not model.delta:
            tokenizer, pooling = model.tokenizer, model.head.pooling
        else:
            own = conventions_of(checkpoint)
            limit, pooling = min(own.max_tokens, _MOST_TOKENS), own.pooling
            tokenizer = checkpoint.tokenizer(limit, TAIL_SHARE, own.prompt)
        threads = settings.threads or usable_cores()
        engine = quick_engine(checkpoint, Head(pooling, True), tokenizer, settings.device, threads)
    return lambda texts: run_all(engine, tokenizer.tokenize(texts)[0])


def emerging_topics(
    tickets: Sequence[Sampled], rows: Embeddings, *, show_text: bool
) -> list[dict[str, Any]]:
    """Surges that go on, those that are over, then the unfamiliar. `tickets` are oldest first."""
    detector = Detector(FOR_A_REPORT)
    detector.watch(tickets, rows)
    is_unfamiliar = np.array([ticket.is_unfamiliar for ticket in tickets])
    # What all of a desk's tickets share would make each seem near every other.
    usual = rows[~is_unfamiliar]
    centred = normalized(rows - usual.sum(axis=0) / (len(usual) + _FEWEST_MEMBERS))
    free = np.array([ticket.surge is None for ticket in tickets])
    groups: list[tuple[Places, Surge | None]] = []
    for found in detector.surges:
        is_member = (free & found.covers(rows)) | [ticket.surge is found for ticket in tickets]
        groups.append((np.flatnonzero(is_member), found))
        free &= ~is_member
    for members in _dense(centred, np.flatnonzero(free & is_unfamiliar)):
        alike = [_mean(centred[members]) @ _mean(centred[other]) for other, _ in groups]
        if max(alike, default=0) < _SAME_TOPIC_COSINE:
            groups.append((members, None))
        else:
            other, surge = groups.pop(int(np.argmax(alike)))
            groups.append((np.concatenate([other, members]), surge))
    grouped = {int(member) for members, _ in groups for member in members}
    rest = Vocabulary(ticket.text for n, ticket in enumerate(tickets) if n not in grouped)
    ranked = []
    for members, surge in groups:
        typical_first = members[np.argsort(-centred[members] @ _mean(centred[members]))]
        topic = _topic([tickets[n] for n in typical_first], surge, rest, show_text)
        rank = bool(surge and surge.is_open), bool(surge), topic["later"] - topic["earlier"] / 2
        ranked.append((rank, topic))
    ranked.sort(key=itemgetter(0), reverse=True)
    return [topic for _, topic in ranked[:_MOST_TOPICS]]


def _dense(all_rows: Embeddings, among: Places) -> Iterator[Places]:
    """A group starts at the ticket with most neighbours left, and moves to its members' mean."""
    rows = all_rows[among]
    near = rows @ rows.T >= _MEMBER_COSINE
    neighbours, free = near.sum(axis=1), np.ones(len(rows), np.bool_)
    while neighbours.max(initial=0) >= _FEWEST_MEMBERS - 1:
        seed = int(neighbours.argmax())
        members = near[seed] & free
        for _ in range(_TOPIC_SHIFTS):
            members = (rows @ _mean(rows[members]) >= _MEMBER_COSINE) & free
        neighbours[seed] = 0
        if members.sum() >= _FEWEST_MEMBERS:
            yield among[members]
            free &= ~members
            neighbours = (neighbours - near[members].sum(axis=0)) * free


def _mean(rows: Embeddings) -> Embeddings:
    return normalized(rows.sum(axis=0))


def _topic(
    group: list[Sampled], surge: Surge | None, rest: Vocabulary, show_text: bool
) -> dict[str, Any]:
    later = round(sum(ticket.weight for ticket in group if ticket.is_later))
    earlier = round(sum(ticket.weight for ticket in group if not ticket.is_later))
    # Only the detector says that a topic grows: of ten groups, one often does so by chance.
    trend = "no clear change"
    if surge:
        trend = "fading" if not surge.is_open else "growing" if earlier else "new"
    topic = {
        "tickets": earlier + later,
        "earlier": earlier,
        "later": later,
        "unfamiliar": round(sum(ticket.weight for ticket in group if ticket.is_unfamiliar)),
        "growth": later / earlier if earlier else None,
        "trend": trend,
        "started": surge and iso(surge.started_ms),
        "words": Vocabulary(ticket.text for ticket in group).keywords(rest),
        "labelled_as": Counter(ticket.label for ticket in group).most_common(1)[0][0],
        "ids": [ticket.id for ticket in group[: 5 * _EXAMPLES]],
    }
    if show_text:
        distinct = dict.fromkeys(one_line(masked(t.text), _EXAMPLE_CHARS) for t in group)
        topic["examples"] = list(distinct)[:_EXAMPLES]
    return topic


def iso(time_ms: int) -> str:
    return f"{datetime.fromtimestamp(time_ms // 1000, UTC):%Y-%m-%dT%H:%M:%SZ}"
