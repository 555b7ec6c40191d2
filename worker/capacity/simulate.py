"""One replica on a virtual clock: the worker's own scheduler, and a profile for the device."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from worker.capacity.day import Arrivals, Floats
from worker.core.coordinator import SAMPLE_ONE_IN
from worker.core.scheduler import DEFAULT_LANE, Limits, MicroBatch, Scheduler
from worker.runtime.limits import Delivery, default_in_flight_limit
from worker.runtime.loop import FULL_TURN_S
from worker.runtime.profile import Profile, length_class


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
        return SimulatedRun(np.empty(0), 0, 0, 0, 0)
    # Drawn for each ticket rather than each batch, so that all settings meet the same luck.
    rng, host, tokens = np.random.default_rng(seed), profile.host, arrivals.tokens
    variation = rng.choice(profile.variation, len(tokens))
    shares = np.array([*profile.early_shares, 0]) * (1 - 1 / SAMPLE_ONE_IN)
    is_late = rng.random(len(tokens)) >= shares.take(length_class(tokens), mode="clip")
    done_s, batches = np.empty(len(tokens)), 0
    for number in range(processes):
        own = slice(number, None, processes)
        share, late = Arrivals(arrivals.times_s[own], tokens[own]), is_late[own]
        # Tickets that come within one turn of the loop share a read.
        is_first = np.diff(share.times_s // FULL_TURN_S, prepend=-math.inf) > 0
        host_s = host.ticket_cpu_s + share.tokens * host.token_cpu_s + is_first * host.read_cpu_s
        # The host's work on early answers is charged to the next ticket that reaches the engine.
        host_s = np.diff(host_s.cumsum()[late], prepend=0)
        done_s[own] = ready_s = _prepared_s(profile, share)
        columns = ready_s[late], share.tokens[late], variation[own][late], host_s
        done_s[own][late], own_batches = _run_process(
            profile, limits, processes, *(column.tolist() for column in columns)
        )
        batches += own_batches
    seconds = float(done_s.max() - arrivals.times_s[0])
    if interval_s := delivery.transaction_ms / 1000:
        done_s = np.ceil(done_s / interval_s) * interval_s
    latencies_s = done_s - arrivals.times_s + delivery.transit_ms / 1000
    batched = tokens[is_late]
    return SimulatedRun(latencies_s, seconds, batches, len(batched), int(batched.sum()))


def _prepared_s(profile: Profile, arrivals: Arrivals) -> Floats:
    """When each ticket leaves the one queue in which it is decoded and tokenized."""
    own_s = np.maximum(profile.host.ticket_cpu_s, arrivals.tokens * profile.host.token_wall_s)
    total_s = own_s.cumsum()
    prepared_s: Floats = np.maximum.accumulate(arrivals.times_s - total_s + own_s) + total_s
    return prepared_s


def _run_process(
    profile: Profile,
    limits: Limits,
    sharing: int,
    ready_s: list[float],
    tokens: list[int],
    variation: list[float],
    host_s: list[float],
) -> tuple[list[float], int]:
    """When each ticket's batch ends, and how many batches there are.

    Running batches all move at one speed, which depends on how many they are. So the device has
    a clock of work done, and a batch ends when that clock reaches the batch's mark.
    """
    subject, host, streams = profile.subject, profile.host, profile.subject.concurrency

    def work_s(batch: MicroBatch[_Ticket]) -> float:
        lengths = batch.lengths
        longest = batch.jobs[lengths.index(max(lengths))]
        seconds = profile.costs.mixed_s(lengths, subject.pads) * variation[longest.index]
        seconds += host.batch_cpu_s
        if subject.device == "cpu":  # the engine's cores also decode, tokenize and poll
            seconds += sum(host_s[job.index] for job in batch.jobs) * streams / subject.threads
            seconds /= 1 - host.polling_cores / subject.threads
        return seconds

    scheduler = Scheduler[_Ticket](limits)
    speeds = [profile.speed(max(1, n)) / sharing for n in range(streams + 1)]
    in_flight_limit = default_in_flight_limit(limits, streams)
    running: list[tuple[float, int, MicroBatch[_Ticket]]] = []
    done_s, ready_s = [0.0] * len(tokens), [*ready_s, math.inf]
    now = work = 0.0
    read = started = finished = batches = 0
    while finished < len(tokens):
        speed = speeds[len(running)]
        next_s = ends_s = now + (running[0][0] - work) / speed if running else math.inf
        if read - finished < in_flight_limit:
            next_s = min(next_s, max(now, ready_s[read]))
        if read > started and len(running) < streams:
            next_s = min(next_s, scheduler.next_due_s())
        work, now = work + (next_s - now) * speed, next_s
        if now == ends_s:
            for ticket in heapq.heappop(running)[2].jobs:
                done_s[ticket.index] = now
                finished += 1
        while ready_s[read] <= now and read - finished < in_flight_limit:
            scheduler.add(_Ticket(read, (tokens[read],), now))
            read += 1
        while read > started and len(running) < streams and (batch := scheduler.next_batch(now)):
            started, batches = started + batch.size, batches + 1
            heapq.heappush(running, (work + work_s(batch), batches, batch))
    return done_s, batches
