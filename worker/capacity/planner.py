"""The cheapest replicas for each hour of a day, beside the usual guesses."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from worker.capacity.day import HOUR_S, Arrivals, Day, Span
from worker.capacity.simulate import SimulatedRun, simulate
from worker.config.commands import PlanOptions
from worker.config.settings import BatchingSettings, Settings
from worker.core.scheduler import Limits
from worker.errors import StopError, UsageError
from worker.progress import advance
from worker.runtime.limits import Delivery, derive
from worker.runtime.profile import Profile, length_class

PEAK_TICKETS = 10_000
TRIAL_TICKETS = 15_000
TICKETS_PER_PLACE = 60  # so that large batches are judged on enough of them
_LOADS = (0.05, 0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9)
_HALVINGS = 3
_AS_GOOD = 0.99
_NO_TOKEN_LIMIT = 1 << 20
_PARTITION_COUNTS = (6, 12, 24, 36, 48, 60, 120, 180, 240, 360, 720)  # each has many divisors
_UNEVEN_COST = 1.05  # what uneven shares of the partitions may add to the device time
_PIECES_AN_HOUR = 12
_STRAGGLERS = 3  # among a few hundred tickets, this many late ones say nothing of the load
_MOST_GROWTH = 64
_OTHERS_REPLAY_SHARE = 0.1
_FILLED = 0.5
_HOST_BUSY = 0.7  # a margin, since short tickets wait on the loop and long ones on the tokenizer


class Offer(NamedTuple):
    source: str  # the profile's file
    profile: Profile
    price_per_hour: float  # of one replica


class ReplicaCapacity(NamedTuple):
    limits: Limits
    max_per_s: float  # under a backlog
    safe_per_s: float  # the most that keeps the budget; 0 if no load does
    p99_ms: float  # at that load, or the least at any


class Hour(NamedTuple):
    span: Span
    replicas: int
    replay: SimulatedRun  # of its busiest replica


@dataclass(frozen=True)
class Option:
    """The day on one profile, with one set of limits."""

    name: str
    offer: Offer
    capacity: ReplicaCapacity
    curve: list[tuple[float, float]]  # utilisation and p99
    partitions: int
    processes: int  # of each replica
    hours: list[Hour]
    p99_ms: float  # over the day
    meets_budget: bool
    device_hours: float  # with start-ups
    wanted_replicas: int  # at the peak, were there partitions enough

    @property
    def cost(self) -> float:
        return self.device_hours * self.offer.price_per_hour

    @property
    def peak_replicas(self) -> int:
        return max(hour.replicas for hour in self.hours)

    @property
    def device_hours_at_peak(self) -> float:
        return self.peak_replicas * self.hours[-1].span.end_s / HOUR_S


class _Replica:
    """One of an offer's, under steady load.

    Every trial has the same tickets in the same order, so that luck favours no setting.
    """

    def __init__(self, offer: Offer, day: Day, options: PlanOptions, settings: Settings) -> None:
        self.offer, self.day, self.options = offer, day, options
        self.budget_ms = settings.batching.latency_budget_ms or math.inf
        self.processes = _processes(offer.profile, day, options, settings)
        self._delivery = Delivery.of(settings)
        rng, lengths = np.random.default_rng(0), day.lengths
        count = max(TRIAL_TICKETS, TICKETS_PER_PLACE * offer.profile.knee.size * self.processes)
        # Evenly spaced through the sorted lengths, so that their mean is the day's.
        places = (np.arange(count) + 0.5) / count
        self._tokens = rng.permutation(np.sort(lengths)[(places * len(lengths)).astype(int)])
        self._times = np.sort(rng.uniform(0, count, count))  # at one a second
        self.tried = [self.rate(limits) for limits in dict.fromkeys(self._candidates())]
        # The quickest of those that take about the most load.
        enough_per_s = _AS_GOOD * max(capacity.safe_per_s for capacity in self.tried)
        good = [capacity for capacity in self.tried if capacity.safe_per_s >= enough_per_s]
        self.best = min(good, key=lambda capacity: capacity.p99_ms)

    def _candidates(self) -> Iterator[Limits]:
        """Sizes around the knee, each with no wait and with the wait that the budget leaves."""
        for factor in (0.25, 0.5, 1, 2, 4):
            size, tokens = (max(1, int(factor * limit)) for limit in self.offer.profile.knee)
            explicit = BatchingSettings(min(size, 4096), tokens)
            limits = derive(self.offer.profile, self.budget_ms, self._delivery, explicit).limits
            yield from (replace(limits, max_wait_ms=0), limits)

    def baselines(self) -> Iterator[tuple[str, ReplicaCapacity]]:
        subject = self.offer.profile.subject
        if not subject.batches_itself:
            yield "no batching", self.rate(Limits(1, _NO_TOKEN_LIMIT, 0, subject.pads))
            yield "fixed 16, 100 ms", self.rate(Limits(16, _NO_TOKEN_LIMIT, 100, subject.pads))

    def rate(self, limits: Limits) -> ReplicaCapacity:
        """From the top down, since a wait can make a light load slower than a heavy one."""
        advance()
        max_per_s, top = self.at(limits, np.inf).tickets_per_s, self.options.max_utilisation
        missed: dict[float, float] = {}  # the p99, by load
        for load in [top, *(load for load in reversed(_LOADS) if load < top)]:
            if (p99_ms := self.at(limits, load * max_per_s).p99_ms) <= self.budget_ms:
                break
            missed[load] = p99_ms
        else:
            return ReplicaCapacity(limits, max_per_s, 0, min(missed.values()))
        for _ in range(_HALVINGS if missed else 0):
            middle = (load + min(missed)) / 2
            if (trial_ms := self.at(limits, middle * max_per_s).p99_ms) <= self.budget_ms:
                load, p99_ms = middle, trial_ms
            else:
                missed[middle] = trial_ms
        return ReplicaCapacity(limits, max_per_s, load * max_per_s, p99_ms)

    def curve(self, capacity: ReplicaCapacity) -> list[tuple[float, float]]:
        rates = {load: load * capacity.max_per_s for load in (*_LOADS, 0.95)}
        return [(load, self.at(capacity.limits, rate).p99_ms) for load, rate in rates.items()]

    def at(self, limits: Limits, per_s: float) -> SimulatedRun:
        return self.run(limits, Arrivals(self._times / per_s, self._tokens), seed=0)

    def run(self, limits: Limits, arrivals: Arrivals, seed: int) -> SimulatedRun:
        return simulate(self.offer.profile, limits, self._delivery, arrivals, seed, self.processes)


def _host_per_s(profile: Profile, day: Day) -> float:
    """What one process can feed."""
    tokenizing_s = profile.host.token_wall_s * float(day.lengths.mean())
    return 1 / max(tokenizing_s, profile.host.ticket_cpu_s, 1e-9)


def _processes(profile: Profile, day: Day, options: PlanOptions, settings: Settings) -> int:
    """Enough to feed a GPU, with a core and a partition each. On a CPU more would gain nothing."""
    most = options.partitions // options.min_replicas if options.partitions else math.inf
    if settings.run.processes > most:
        raise UsageError("Some of --processes would get none of --partitions. Give more of those.")
    if "processes" in settings.stated or profile.subject.device == "cpu":
        return settings.run.processes
    length = math.ceil(day.lengths.mean())
    size = max(1, min(profile.knee.size, profile.knee.tokens // length))
    early = np.take([*profile.early_shares, 0], length_class(day.lengths), mode="clip").mean()
    ticket_s = profile.costs.uniform_s(size, length) / size / profile.subject.concurrency
    wanted = 1 / max(ticket_s * (1 - early), 1e-9) / (_HOST_BUSY * _host_per_s(profile, day))
    return int(min(math.ceil(wanted), profile.subject.threads, most))


def busiest_share(replicas: int, partitions: int) -> float:
    """Partitions are whole, so 12 of them give 7 replicas no more room than 6."""
    return math.ceil(partitions / replicas) / partitions


class _Sizer:
    """Replicas are alike, so it replays one: that with the most partitions.

    Until its result, it counts the partitions in sets, of one for each of a replica's processes.
    """

    def __init__(self, replica: _Replica, capacity: ReplicaCapacity) -> None:
        self._replica, self._capacity = replica, capacity
        self._day, self._options = replica.day, replica.options
        # Settings that never meet the budget are sized to keep up.
        self._per_s = capacity.safe_per_s or self._options.max_utilisation * capacity.max_per_s
        self._peaks_per_s = [self._day.peak_per_s(span) for span in self._day.hours]

    def option(self, name: str, replay_share: float = 1) -> Option:
        """Past that share of --replay-tickets, evenly spread pieces of each hour stand for it."""
        replica, capacity, given = self._replica, self._capacity, self._options.partitions
        partitions = (given or 0) // replica.processes or self._partitions()
        while True:
            estimates = zip(self._day.hours, self._estimates(partitions), strict=True)
            counts = {span: self._hold_peak(span, count, partitions) for span, count in estimates}
            # Bursts can ask for more replicas than the rate per minute does.
            if (most := max(counts.values())) <= partitions or given:
                break
            partitions = _next_partition_count(most - 1)
        counts = {span: min(count, partitions) for span, count in counts.items()}
        tickets = sum(
            self._day.tickets(s) * busiest_share(n, partitions) for s, n in counts.items()
        )
        part = min(1.0, math.ceil(replay_share * self._options.replay_tickets) / tickets)
        hours = [self._hold_hour(span, count, partitions, part) for span, count in counts.items()]
        # A replica is paid for while it starts. The day is taken to follow one like it.
        pairs = itertools.pairwise([hours[-1], *hours])
        starts_s = self._options.startup_s * sum(max(0, b.replicas - a.replicas) for a, b in pairs)
        paid_s = starts_s + sum(hour.replicas * hour.span.seconds for hour in hours)
        p99_ms = self._p99_ms(hours)
        advance()
        return Option(
            name,
            replica.offer,
            capacity,
            replica.curve(capacity),
            given or partitions * replica.processes,
            replica.processes,
            hours,
            p99_ms,
            meets_budget=bool(capacity.safe_per_s) and p99_ms <= replica.budget_ms,
            device_hours=paid_s / HOUR_S,
            wanted_replicas=max(most, math.ceil(max(self._peaks_per_s) / self._per_s)),
        )

    def _estimates(self, partitions: int) -> list[int]:
        """By the rate of each hour's busiest minute."""
        each = (int(partitions * self._per_s / max(peak, 1e-9)) for peak in self._peaks_per_s)
        return [max(self._options.min_replicas, math.ceil(partitions / max(1, n))) for n in each]

    def _partitions(self) -> int:
        floor = self._options.min_replicas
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
        count = max(1, min(_PIECES_AN_HOUR, int(wanted_s / max(1, self._replica.budget_ms / 25))))
        length_s = wanted_s // count
        starts = (
            hour.start_s + (hour.seconds - length_s) * (n + 0.5) / count for n in range(count)
        )
        return [Span(int(start), int(start) + length_s) for start in starts]

    def _replay(self, spans: list[Span], share: float) -> SimulatedRun:
        drawn = [self._day.draw(span, share, np.random.default_rng(span)) for span in spans]
        arrivals = Arrivals(*map(np.concatenate, zip(*drawn, strict=True)))
        return self._replica.run(self._capacity.limits, arrivals, seed=spans[0].start_s)

    def _holds(self, outcome: SimulatedRun) -> bool:
        late = np.count_nonzero(outcome.latencies_s > self._replica.budget_ms / 1000)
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


@dataclass(frozen=True)
class Plan:
    day: Day
    settings: Settings
    budget_ms: float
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
        run = self.settings.run
        until_commit_ms = 0 if run.guarantee == "exactly-once" else run.commit_interval_ms
        lagging_ms = self.budget_ms + until_commit_ms
        return math.ceil(self.chosen.capacity.safe_per_s * lagging_ms / 1000)

    def notes(self) -> Iterator[tuple[str, str]]:
        """Each has a name for programs and a sentence for people."""
        wanted, allowed = (
            self.chosen.wanted_replicas,
            self.chosen.partitions // self.chosen.processes,
        )
        if wanted > allowed:
            yield (
                "too_few_partitions",
                f"The busiest minute needs {wanted} replicas, and the partitions "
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
                    f"{option.p99_ms:,.0f} ms. Its replicas only keep up with the load.",
                )

    def _unfilled_batches(self) -> Iterator[tuple[str, str]]:
        limits, hours = self.chosen.capacity.limits, self.chosen.hours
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
        host_per_s = _host_per_s(option.offer.profile, self.day) * option.processes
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


def make_plan(day: Day, offers: Sequence[Offer], options: PlanOptions, settings: Settings) -> Plan:
    """Raises StopError if no profile meets the budget."""
    replicas = {offer: _Replica(offer, day, options, settings) for offer in offers}
    sizers = {offer: _Sizer(replica, replica.best) for offer, replica in replicas.items()}
    others = [sizers[o].option(o.source, _OTHERS_REPLAY_SHARE) for o in offers if offers[1:]]
    others.sort(key=lambda found: (not found.meets_budget, found.cost))
    ranked = [found.offer for found in others] or list(offers)
    # A short replay ranks the profiles, and the long one has the last word.
    replayed = (sizers[o].option("plan") for o in ranked if replicas[o].best.safe_per_s)
    if not (chosen := next((found for found in replayed if found.meets_budget), None)):
        raise _cannot_be_met(list(replicas.values()), options)
    replica, baselines = replicas[chosen.offer], []
    for name, capacity in replica.baselines():
        sizer = _Sizer(replica, capacity)
        baselines.append(baseline := sizer.option(name, _OTHERS_REPLAY_SHARE))
        # Steady load ranked the settings, and on this day's own shape a baseline may do better.
        if baseline.meets_budget and baseline.cost < chosen.cost:
            rival = sizer.option("plan")
            chosen = rival if rival.meets_budget and rival.cost < chosen.cost else chosen
    others = [found for found in others if found.offer != chosen.offer]
    tried = replica.tried + [baseline.capacity for baseline in baselines]
    return Plan(day, settings, replica.budget_ms, chosen, baselines, others, tried)


def _cannot_be_met(replicas: list[_Replica], options: PlanOptions) -> StopError:
    start = f"No settings meet a p99 of {replicas[0].budget_ms:g} ms"
    if any(replica.best.safe_per_s for replica in replicas):
        remedy = "Raise --partitions or the budget" if options.partitions else "Raise the budget"
        return StopError(f"{start} through this day's peaks and bursts. {remedy}.")
    return StopError(
        f"{start}: the least at any load is {min(r.best.p99_ms for r in replicas):,.0f} ms. Raise "
        "the budget, lower --max-ticket-tokens, or tune a faster device."
    )
