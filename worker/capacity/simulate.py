"""One replica on a virtual clock: the worker's own scheduler, and a profile for the device."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from worker.capacity.day import Arrivals, Floats, Ints
from worker.config.commands import PlanOptions
from worker.config.settings import BatchingSettings
from worker.core.coordinator import SAMPLE_ONE_IN
from worker.core.scheduler import DEFAULT_LANE, Limits, MicroBatch, Scheduler
from worker.runtime.limits import Delivery, default_in_flight_limit, derive
from worker.runtime.loop import FULL_TURN_S
from worker.runtime.profile import Profile, length_class

TRIAL_TICKETS = 15_000
TICKETS_PER_PLACE = 60  # so that large batches are judged on enough of them
_LOADS = (0.05, 0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9)
_HALVINGS = 3
_AS_GOOD = 0.99
_NO_TOKEN_LIMIT = 1 << 20


@dataclass(slots=True)
class _Ticket:
    index: int
    lengths: Sequence[int]
    arrived_s: float
    lane: str = DEFAULT_LANE
    deadline_s: float | None = None

    def split(self, count: int) -> NoReturn:
        raise ValueError("a single ticket cannot be split")


@dataclass(frozen=True)
class SimulatedRun:
    latencies_s: Floats
    seconds: float  # from the first arrival to the last result
    batches: int
    batched: int  # tickets, which leaves out early answers
    tokens: int  # of those
    busy_s: float  # as `device_busy_seconds_total` counts it

    @property
    def tickets_per_s(self) -> float:
        return len(self.latencies_s) / self.seconds

    @property
    def p99_ms(self) -> float:
        return 1000 * float(np.quantile(self.latencies_s, 0.99))


def simulate(
    profile: Profile,
    limits: Limits,
    delivery: Delivery,
    arrivals: Arrivals,
    seed: int = 0,
    processes: int = 1,
) -> SimulatedRun:
    """Processes take the tickets in turn, and each gets an even share of the device at most."""
    if not len(arrivals.times_s):
        return SimulatedRun(np.empty(0), 0, 0, 0, 0, 0)
    # Drawn for each ticket rather than each batch, so that all settings meet the same luck.
    rng, host, tokens = np.random.default_rng(seed), profile.host, arrivals.tokens
    variation = rng.choice(profile.variation, len(tokens))
    shares = np.array([*profile.early_shares, 0]) * (1 - 1 / SAMPLE_ONE_IN)
    is_late = rng.random(len(tokens)) >= shares.take(length_class(tokens), mode="clip")
    done_s, batches, busy_s = np.empty(len(tokens)), 0, 0.0
    for number in range(processes):
        own = slice(number, None, processes)
        share, late = Arrivals(arrivals.times_s[own], tokens[own]), is_late[own]
        # Tickets that come within one turn of the loop share a read.
        is_first = np.diff(share.times_s // FULL_TURN_S, prepend=-math.inf) > 0
        host_s = host.ticket_cpu_s + share.tokens * host.token_cpu_s + is_first * host.read_cpu_s
        # The host's work on early answers is charged to the next ticket that reaches the engine.
        host_s = np.diff(host_s.cumsum()[late], prepend=0)
        process = _Process(
            profile, limits, variation[own][late].tolist(), host_s.tolist(), processes
        )
        done_s[own] = ready_s = _prepared_s(profile, share)
        done_s[own][late] = process.run(ready_s[late].tolist(), share.tokens[late].tolist())
        batches, busy_s = batches + process.batches, busy_s + process.busy_s / processes
    seconds = float(done_s.max() - arrivals.times_s[0])
    if delivery.exactly_once:
        interval_s = delivery.commit_interval_ms / 1000
        done_s = np.ceil(done_s / interval_s) * interval_s
    latencies_s = done_s - arrivals.times_s + delivery.transit_ms / 1000
    batched = tokens[is_late]
    return SimulatedRun(latencies_s, seconds, batches, len(batched), int(batched.sum()), busy_s)


def _prepared_s(profile: Profile, arrivals: Arrivals) -> Floats:
    """When each ticket leaves the one queue in which it is decoded and tokenized."""
    own_s = np.maximum(profile.host.ticket_cpu_s, arrivals.tokens * profile.host.token_wall_s)
    total_s = own_s.cumsum()
    prepared_s: Floats = np.maximum.accumulate(arrivals.times_s - total_s + own_s) + total_s
    return prepared_s


class _Process:
    """Running batches all move at one speed, which depends on how many they are. So the device
    has a clock of work done, and a batch ends when that clock reaches the batch's mark."""

    def __init__(
        self,
        profile: Profile,
        limits: Limits,
        variation: list[float],
        host_s: list[float],
        sharing: int,
    ) -> None:
        self.batches = 0
        self.busy_s = 0.0
        self._profile = profile
        self._scheduler = Scheduler[_Ticket](limits)
        self._streams = profile.subject.concurrency
        self._speeds = [profile.speed(max(1, n)) / sharing for n in range(self._streams + 1)]
        self._in_flight_limit = default_in_flight_limit(limits, self._streams)
        self._variation = variation
        self._host_s = host_s

    def run(self, ready_s: list[float], tokens: list[int]) -> list[float]:
        """When each ticket's batch ends."""
        scheduler, count = self._scheduler, len(tokens)
        running: list[tuple[float, int, MicroBatch[_Ticket]]] = []
        done_s, ready_s = [0.0] * count, [*ready_s, math.inf]
        now = work = 0.0
        read = started = finished = 0
        while finished < count:
            speed = self._speeds[len(running)]
            next_s = ends_s = now + (running[0][0] - work) / speed if running else math.inf
            if read - finished < self._in_flight_limit:
                next_s = min(next_s, max(now, ready_s[read]))
            if read > started and len(running) < self._streams:
                next_s = min(next_s, scheduler.next_due_s())
            self.busy_s += (next_s - now) * len(running) / self._streams
            work, now = work + (next_s - now) * speed, next_s
            if now == ends_s:
                for ticket in heapq.heappop(running)[2].jobs:
                    done_s[ticket.index] = now
                    finished += 1
            while ready_s[read] <= now and read - finished < self._in_flight_limit:
                scheduler.add(_Ticket(read, (tokens[read],), now))
                read += 1
            while read > started and len(running) < self._streams:
                if not (batch := scheduler.next_batch(now)):
                    break
                started, self.batches = started + batch.size, self.batches + 1
                heapq.heappush(running, (work + self._work_s(batch), self.batches, batch))
        return done_s

    def _work_s(self, batch: MicroBatch[_Ticket]) -> float:
        profile, host = self._profile, self._profile.host
        lengths = batch.lengths
        engine_s = profile.costs.mixed_s(lengths, profile.subject.pads)
        longest = batch.jobs[lengths.index(max(lengths))]
        work_s = engine_s * self._variation[longest.index] + host.batch_cpu_s
        if profile.subject.device == "cpu":
            # The engine's cores also decode, tokenize and poll.
            host_s = sum(self._host_s[ticket.index] for ticket in batch.jobs)
            work_s += host_s * self._streams / profile.subject.threads
            work_s /= 1 - host.polling_cores / profile.subject.threads
        return work_s


@dataclass(frozen=True)
class Goal:
    budget_ms: float
    delivery: Delivery
    max_utilisation: float = PlanOptions.max_utilisation
    min_replicas: int = PlanOptions.min_replicas
    partitions: int | None = None
    startup_s: float = PlanOptions.startup_s
    processes: int = 0  # of each replica; 0 for as many as its device needs


@dataclass(frozen=True)
class ReplicaCapacity:
    limits: Limits
    max_per_s: float  # under a backlog
    safe_per_s: float  # the most that keeps the budget; 0 if no load does
    p99_ms: float  # at that load, or the least at any


class CapacityEstimator:
    """Every trial has the same tickets in the same order, so that luck favours no setting."""

    def __init__(self, profile: Profile, lengths: Ints, goal: Goal) -> None:
        self._profile, self._goal = profile, goal
        random = np.random.default_rng(0)
        count = max(TRIAL_TICKETS, TICKETS_PER_PLACE * profile.knee.size * (goal.processes or 1))
        # Evenly spaced through the sorted lengths, so that their mean is the day's.
        places = (np.arange(count) + 0.5) / count
        self._tokens = random.permutation(np.sort(lengths)[(places * len(lengths)).astype(int)])
        self._times = np.sort(random.uniform(0, count, count))  # at one a second

    def candidates(self) -> list[Limits]:
        """Sizes around the knee, each with no wait and with the wait that the budget leaves."""
        profile, goal = self._profile, self._goal
        found = []
        for factor in (0.25, 0.5, 1, 2, 4):
            size, tokens = (max(1, int(factor * limit)) for limit in profile.knee)
            explicit = BatchingSettings(min(size, 4096), tokens)
            limits = derive(profile, goal.budget_ms, goal.delivery, explicit).limits
            found += [replace(limits, max_wait_ms=0), limits]
        return list(dict.fromkeys(found))

    def baselines(self) -> dict[str, Limits]:
        subject = self._profile.subject
        fixed = {"fixed 16, 100 ms": Limits(16, _NO_TOKEN_LIMIT, 100, subject.pads)}
        unbatched = {"no batching": Limits(1, _NO_TOKEN_LIMIT, 0, subject.pads)}
        return {} if subject.batches_itself else unbatched | fixed

    def rate(self, limits: Limits) -> ReplicaCapacity:
        """From the top down, since a wait can make a light load slower than a heavy one."""
        capacity = self.at(limits, np.inf).tickets_per_s
        top = self._goal.max_utilisation
        failed: list[tuple[float, SimulatedRun]] = []
        for load in [top, *(load for load in reversed(_LOADS) if load < top)]:
            outcome = self.at(limits, load * capacity)
            if outcome.p99_ms <= self._goal.budget_ms:
                break
            failed.append((load, outcome))
        else:
            return ReplicaCapacity(
                limits, capacity, 0, min(outcome.p99_ms for _, outcome in failed)
            )
        too_much = failed[-1][0] if failed else load
        for _ in range(_HALVINGS if failed else 0):
            middle = (load + too_much) / 2
            if (trial := self.at(limits, middle * capacity)).p99_ms <= self._goal.budget_ms:
                load, outcome = middle, trial
            else:
                too_much = middle
        return ReplicaCapacity(limits, capacity, load * capacity, outcome.p99_ms)

    def curve(self, capacity: ReplicaCapacity) -> list[tuple[float, float]]:
        """Utilisation, and the p99 there."""
        rates = {load: load * capacity.max_per_s for load in (*_LOADS, 0.95)}
        return [(load, self.at(capacity.limits, rate).p99_ms) for load, rate in rates.items()]

    def at(self, limits: Limits, per_s: float) -> SimulatedRun:
        arrivals = Arrivals(self._times / per_s, self._tokens)
        return simulate(
            self._profile, limits, self._goal.delivery, arrivals, 0, self._goal.processes or 1
        )


def best_of(capacities: list[ReplicaCapacity]) -> ReplicaCapacity:
    """The quickest of those that take about the most load."""
    most_per_s = max(capacity.safe_per_s for capacity in capacities)
    return min(
        (capacity for capacity in capacities if capacity.safe_per_s >= _AS_GOOD * most_per_s),
        key=lambda capacity: capacity.p99_ms,
    )
