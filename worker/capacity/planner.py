"""The cheapest replicas for each hour of a day, beside the usual guesses."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from worker.capacity.day import HOUR_S, Arrivals, Day, Span
from worker.capacity.simulate import (
    CapacityEstimator,
    Goal,
    ReplicaCapacity,
    SimulatedRun,
    best_of,
    simulate,
)
from worker.config.commands import PlanOptions
from worker.errors import StopError, UsageError
from worker.progress import advance
from worker.runtime.profile import Profile, length_class

PEAK_TICKETS = 10_000
_PARTITION_COUNTS = (6, 12, 24, 36, 48, 60, 120, 180, 240, 360, 720)  # each has many divisors
_UNEVEN_COST = 1.05  # what uneven shares of the partitions may add to the device time
_PIECES_AN_HOUR = 12
_STRAGGLERS = 3  # among a few hundred tickets, this many late ones say nothing of the load
_MOST_GROWTH = 64
_OTHERS_REPLAY_SHARE = 0.1
_FILLED = 0.5
_HOST_BUSY = 0.7  # a margin, since short tickets wait on the loop and long ones on the tokenizer


@dataclass(frozen=True)
class Hour:
    span: Span
    replicas: int
    replay: SimulatedRun  # of its busiest replica


@dataclass(frozen=True)
class Fleet:
    partitions: int
    processes: int  # of each replica
    hours: list[Hour]
    p99_ms: float  # over the day
    device_hours: float  # with start-ups
    wanted_replicas: int  # at the peak, were there partitions enough

    @property
    def peak_replicas(self) -> int:
        return max(hour.replicas for hour in self.hours)

    @property
    def device_hours_at_peak(self) -> float:
        return self.peak_replicas * self.hours[-1].span.end_s / HOUR_S


def busiest_share(replicas: int, partitions: int) -> float:
    """Partitions are whole, so 12 of them give 7 replicas no more room than 6."""
    return math.ceil(partitions / replicas) / partitions


class Sizer:
    """Replicas are alike, so it replays one: that with the most partitions.

    Until its result, it counts the partitions in sets, of one for each of a replica's processes.
    """

    def __init__(self, day: Day, profile: Profile, capacity: ReplicaCapacity, goal: Goal) -> None:
        self._day, self._profile, self._capacity, self._goal = day, profile, capacity, goal
        # Settings that never meet the budget are sized to keep up.
        self._per_s = capacity.safe_per_s or goal.max_utilisation * capacity.max_per_s
        self._peaks_per_s = [day.peak_per_s(span) for span in day.hours]

    def size(self, replay_tickets: int) -> Fleet:
        """Past `replay_tickets`, evenly spread pieces of each hour stand for it."""
        spans = self._day.hours
        partitions = (self._goal.partitions or 0) // self._goal.processes or self._partitions()
        while True:
            counts = self._estimates(partitions)
            counts = [
                self._hold_peak(*pair, partitions) for pair in zip(spans, counts, strict=True)
            ]
            # Bursts can ask for more replicas than the rate per minute does.
            if self._goal.partitions or max(counts) <= partitions:
                break
            partitions = _next_partition_count(max(counts) - 1)
        wanted = max(*counts, math.ceil(max(self._peaks_per_s) / self._per_s))
        counts = [min(count, partitions) for count in counts]
        shares = [busiest_share(count, partitions) for count in counts]
        tickets = sum(self._day.tickets(span) * s for span, s in zip(spans, shares, strict=True))
        part = min(1.0, replay_tickets / tickets)
        hours = [
            self._hold_hour(*pair, partitions, part) for pair in zip(spans, counts, strict=True)
        ]
        # A replica is paid for while it starts. The day is taken to follow one like it.
        pairs = itertools.pairwise([hours[-1], *hours])
        starts_s = self._goal.startup_s * sum(max(0, b.replicas - a.replicas) for a, b in pairs)
        paid = (starts_s + sum(hour.replicas * hour.span.seconds for hour in hours)) / HOUR_S
        processes = self._goal.processes
        partitions = self._goal.partitions or partitions * processes
        return Fleet(partitions, processes, hours, self._p99_ms(hours), paid, wanted)

    def _estimates(self, partitions: int) -> list[int]:
        """By the rate of each hour's busiest minute."""
        each = (int(partitions * self._per_s / max(peak, 1e-9)) for peak in self._peaks_per_s)
        return [max(self._goal.min_replicas, math.ceil(partitions / max(1, n))) for n in each]

    def _partitions(self) -> int:
        floor = self._goal.min_replicas
        even = [max(floor, math.ceil(peak / self._per_s)) for peak in self._peaks_per_s]
        partitions = _next_partition_count(max(even) - 1)
        allowed = _UNEVEN_COST * sum(even)
        while partitions < 4 * max(even) and sum(self._estimates(partitions)) > allowed:
            partitions = _next_partition_count(partitions)
        return partitions

    def _hold_peak(self, hour: Span, replicas: int, partitions: int) -> int:
        """It may give more replicas than partitions, each then with an even share."""
        span = self._day.busiest(hour, min(60, PEAK_TICKETS / self._per_s))

        def holds(count: int) -> bool:
            share = busiest_share(count, max(count, partitions))
            return self._holds(self._replay([span], share))

        return _fewest(holds, replicas, _MOST_GROWTH * replicas)

    def _hold_hour(self, hour: Span, replicas: int, partitions: int, part: float) -> Hour:
        replays: dict[float, SimulatedRun] = {}

        def replay(count: int) -> SimulatedRun:
            if (share := busiest_share(count, partitions)) not in replays:
                replays[share] = self._replay(self._pieces(hour, part), share)
            return replays[share]

        replicas = _fewest(lambda count: self._holds(replay(count)), replicas, partitions)
        return Hour(hour, replicas, replay(replicas))

    def _pieces(self, hour: Span, part: float) -> list[Span]:
        if part == 1:
            return [hour]
        # A piece starts with an empty queue, so it must be long beside the budget.
        wanted_s = max(1, round(part * hour.seconds))
        count = max(1, min(_PIECES_AN_HOUR, int(wanted_s / max(1, self._goal.budget_ms / 25))))
        length_s = wanted_s // count
        starts = (
            hour.start_s + (hour.seconds - length_s) * (n + 0.5) / count for n in range(count)
        )
        return [Span(int(start), int(start) + length_s) for start in starts]

    def _replay(self, spans: list[Span], share: float) -> SimulatedRun:
        seed = spans[0].start_s
        drawn = [self._day.draw(span, share, np.random.default_rng(span)) for span in spans]
        times_s = np.concatenate([piece.times_s for piece in drawn])
        arrivals = Arrivals(times_s, np.concatenate([piece.tokens for piece in drawn]))
        goal, limits = self._goal, self._capacity.limits
        return simulate(self._profile, limits, goal.delivery, arrivals, seed, goal.processes)

    def _holds(self, outcome: SimulatedRun) -> bool:
        late = np.count_nonzero(outcome.latencies_s > self._goal.budget_ms / 1000)
        within = late <= max(_STRAGGLERS, 0.01 * len(outcome.latencies_s))
        return bool(within) or not self._capacity.safe_per_s

    def _p99_ms(self, hours: list[Hour]) -> float:
        """A replayed ticket counts for all those of its hour that it stands for."""
        replayed = [(h.span, h.replay.latencies_s) for h in hours if len(h.replay.latencies_s)]
        if not replayed:
            return self._capacity.p99_ms
        latencies_s = np.concatenate([found for _, found in replayed])
        each = [self._day.tickets(span) / len(found) for span, found in replayed]
        weights = np.repeat(each, [len(found) for _, found in replayed])
        return 1000 * float(np.quantile(latencies_s, 0.99, weights=weights, method="inverted_cdf"))


def _next_partition_count(after: int) -> int:
    return next((n for n in _PARTITION_COUNTS if n > after), (after // 360 + 1) * 360)


def _fewest(holds: Callable[[int], bool], low: int, most: int) -> int:
    """The least count from `low` that holds; `low` if not even `most` does, as more won't help."""
    failed, count, step = low - 1, low, 1
    while not holds(count):
        if count >= most:
            return low
        failed, count, step = count, min(most, count + step), 2 * step
    return bisect.bisect_left(range(count), True, failed + 1, key=holds)


class Offer(NamedTuple):
    source: str  # the profile's file
    profile: Profile
    price_per_hour: float  # of one replica


@dataclass(frozen=True)
class Option:
    name: str
    offer: Offer
    capacity: ReplicaCapacity
    fleet: Fleet
    curve: list[tuple[float, float]]  # utilisation and p99
    meets_budget: bool

    @property
    def cost(self) -> float:
        return self.fleet.device_hours * self.offer.price_per_hour


@dataclass(frozen=True)
class Plan:
    day: Day
    goal: Goal
    chosen: Option
    baselines: list[Option]  # on the chosen profile
    other_profiles: list[Option]
    tried: list[ReplicaCapacity]  # on the chosen profile

    @property
    def tickets(self) -> float:
        return float(self.day.per_second.sum())

    @property
    def lag_threshold(self) -> int:
        """By Little's law, a replica's uncommitted records when its tickets take the budget."""
        delivery = self.goal.delivery
        until_commit_ms = 0 if delivery.exactly_once else delivery.commit_interval_ms
        lagging_ms = self.goal.budget_ms + until_commit_ms
        return math.ceil(self.chosen.capacity.safe_per_s * lagging_ms / 1000)

    def notes(self) -> Iterator[tuple[str, str]]:
        """Each has a name for programs and a sentence for people."""
        fleet = self.chosen.fleet
        if fleet.wanted_replicas > (allowed := fleet.partitions // fleet.processes):
            yield (
                "too_few_partitions",
                f"The busiest minute needs {fleet.wanted_replicas} replicas, and the partitions "
                f"allow {allowed}. Expect late labels then, or add partitions.",
            )
        yield from self._unfilled_batches()
        for option in (self.chosen, *self.other_profiles):
            yield from self._limit_on_the_host(option)
        yield from self._cheaper_cpu()
        for option in (*self.baselines, *self.other_profiles):
            if not option.meets_budget:
                yield (
                    "misses_budget",
                    f"`{option.name}` misses the budget, with a p99 of "
                    f"{option.fleet.p99_ms:,.0f} ms. Its replicas only keep up with the load.",
                )

    def _unfilled_batches(self) -> Iterator[tuple[str, str]]:
        limits, hours = self.chosen.capacity.limits, self.chosen.fleet.hours
        shared = [hour.replay for hour in hours if hour.replicas > 1 and hour.replay.batches]
        thin = [
            replay
            for replay in shared
            if replay.batched < _FILLED * limits.max_batch_size * replay.batches
            and replay.tokens < _FILLED * limits.max_batch_tokens * replay.batches
        ]
        if thin:
            size = sum(r.batched for r in thin) / sum(r.batches for r in thin)
            yield (
                "batches_do_not_fill",
                f"In {len(thin)} of {len(hours)} hours the replicas are too many for batches to "
                f"fill: they are under half full, with {size:.1f} tickets on average. Those "
                "replicas are there for latency, the hour's peak or --min-replicas.",
            )

    def _limit_on_the_host(self, option: Option) -> Iterator[tuple[str, str]]:
        host = option.offer.profile.host
        tokenizing_s = host.token_wall_s * float(self.day.lengths.mean())
        host_per_s = _host_per_s(option.offer.profile, self.day) * option.fleet.processes
        if option.capacity.max_per_s > _HOST_BUSY * host_per_s:
            kind = "tokenizer" if tokenizing_s >= host.ticket_cpu_s else "loop"
            # WordPiece runs on one thread, and other tokenizers on every core.
            spreads = kind == "tokenizer" and host.token_cpu_s > 1.2 * host.token_wall_s
            remedy = "more cores" if spreads else "more --processes"
            yield (
                f"{kind}_is_the_limit",
                f"On {option.offer.source} the {kind} is the limit, at "
                f"{host_per_s:,.0f} tickets a second. A faster "
                f"device would not help; {remedy} would.",
            )

    def _cheaper_cpu(self) -> Iterator[tuple[str, str]]:
        if self.chosen.offer.profile.subject.device != "cpu":
            return
        for other in self.other_profiles:
            if other.offer.profile.subject.device != "cpu" and other.cost > self.chosen.cost:
                yield (
                    "cpu_is_cheaper",
                    f"The CPU profile {self.chosen.offer.source} is cheaper than the GPU profile "
                    f"{other.offer.source}: {self.chosen.cost:,.2f} against {other.cost:,.2f}.",
                )


def _host_per_s(profile: Profile, day: Day) -> float:
    """What one process can feed."""
    tokenizing_s = profile.host.token_wall_s * float(day.lengths.mean())
    return 1 / max(tokenizing_s, profile.host.ticket_cpu_s, 1e-9)


def _processes(profile: Profile, day: Day, goal: Goal) -> int:
    """Enough to feed a GPU, with a core and a partition each. On a CPU more would gain nothing."""
    most = goal.partitions // goal.min_replicas if goal.partitions else math.inf
    if goal.processes > most:
        raise UsageError("Some of --processes would get none of --partitions. Give more of those.")
    if goal.processes or profile.subject.device == "cpu":
        return goal.processes or 1
    length = math.ceil(day.lengths.mean())
    size = max(1, min(profile.knee.size, profile.knee.tokens // length))
    early = np.take([*profile.early_shares, 0], length_class(day.lengths), mode="clip").mean()
    ticket_s = profile.costs.uniform_s(size, length) / size / profile.subject.concurrency
    wanted = 1 / max(ticket_s * (1 - early), 1e-9) / (_HOST_BUSY * _host_per_s(profile, day))
    return int(min(math.ceil(wanted), profile.subject.threads, most))


def make_plan(
    day: Day, offers: Sequence[Offer], goal: Goal, replay_tickets: int = PlanOptions.replay_tickets
) -> Plan:
    """Raises StopError if no profile meets the budget."""
    goals = {o: replace(goal, processes=_processes(o.profile, day, goal)) for o in offers}
    estimators = {o: CapacityEstimator(o.profile, day.lengths, goals[o]) for o in offers}

    def rate(offer: Offer) -> Iterator[ReplicaCapacity]:
        for limits in estimators[offer].candidates():
            yield estimators[offer].rate(limits)
            advance()

    def option(name: str, offer: Offer, capacity: ReplicaCapacity, share: float) -> Option:
        sizer = Sizer(day, offer.profile, capacity, goals[offer])
        fleet = sizer.size(math.ceil(share * replay_tickets))
        advance()
        meets = bool(capacity.safe_per_s) and fleet.p99_ms <= goal.budget_ms
        return Option(name, offer, capacity, fleet, estimators[offer].curve(capacity), meets)

    tried = {offer: list(rate(offer)) for offer in offers}
    best = {offer: best_of(capacities) for offer, capacities in tried.items()}
    others = [option(o.source, o, best[o], _OTHERS_REPLAY_SHARE) for o in offers if offers[1:]]
    others.sort(key=lambda found: (not found.meets_budget, found.cost))
    ranked = [found.offer for found in others] or list(offers)
    # A short replay ranks the profiles, and the long one has the last word.
    replayed = (option("plan", o, best[o], 1) for o in ranked if best[o].safe_per_s)
    if not (chosen := next((found for found in replayed if found.meets_budget), None)):
        raise _cannot_be_met(goal, list(best.values()))
    offer, estimator = chosen.offer, estimators[chosen.offer]
    baselines = [
        option(name, offer, estimator.rate(limits), _OTHERS_REPLAY_SHARE)
        for name, limits in estimator.baselines().items()
    ]
    # Steady load ranked the settings, and on this day's own shape a baseline may do better.
    for baseline in baselines:
        if baseline.meets_budget and baseline.cost < chosen.cost:
            rival = option("plan", offer, baseline.capacity, 1)
            chosen = rival if rival.meets_budget and rival.cost < chosen.cost else chosen
    others = [found for found in others if found.offer != offer]
    capacities = tried[offer] + [baseline.capacity for baseline in baselines]
    return Plan(day, goal, chosen, baselines, others, capacities)


def _cannot_be_met(goal: Goal, capacities: list[ReplicaCapacity]) -> StopError:
    start = f"No settings meet a p99 of {goal.budget_ms:g} ms"
    if any(capacity.safe_per_s for capacity in capacities):
        remedy = "Raise --partitions or the budget" if goal.partitions else "Raise the budget"
        return StopError(f"{start} through this day's peaks and bursts. {remedy}.")
    return StopError(
        f"{start}: the least at any load is {min(r.p99_ms for r in capacities):,.0f} ms. Raise the "
        "budget, lower --max-ticket-tokens, or tune a faster device."
    )
