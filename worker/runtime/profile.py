"""Profiles: what a model's batches cost on one engine and device, and how that is timed and stored.

Traces and plans are stored in the same way.
"""

import contextlib
import dataclasses
import itertools
import json
import logging
import platform
import random
import statistics
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import orjson
from numpy.typing import NDArray

from worker.config.settings import MessageSettings, Settings
from worker.core.records import Classifier, Cleaning, Encoded, Rejection, Ticket
from worker.engines.hardware import usable_cores
from worker.errors import SlowDownError, StopError, UsageError, describe_without_text
from worker.files import read_records
from worker.files.output import writing
from worker.files.samples import CORPUS
from worker.messages.decode import Decoder
from worker.progress import advance

_log = logging.getLogger("worker")

VERSION = 1
_MADE_BY = {"profile": "tune", "trace": "record"}
KNEE_WITHIN = 0.03  # of the best throughput
_SHORTEST = 16
_LARGEST_SIZE = 1024
_SLOWEST_BATCH_S = 1.0  # no budget is helped by knowing about slower ones
_VARIATION_SLICES = 100

T = TypeVar("T")


def encode_stored(kind: str, content: Mapping[str, Any], *, indent: bool = True) -> bytes:
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    document = {"format": f"ticket-worker-{kind}", "version": VERSION, **content}
    return orjson.dumps(document, option=options | (orjson.OPT_INDENT_2 if indent else 0))


def load_stored(kind: str, path: str, form: type[T]) -> T:
    remedy = f"Make one with `ticket-worker {_MADE_BY[kind]}`."
    try:
        document = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read the {kind} {path}: {error.strerror}. {remedy}") from None
    except (ValueError, RecursionError):
        raise UsageError(f"{path} is not a {kind}, or is cut short. {remedy}") from None
    if not isinstance(document, dict) or document.get("format") != f"ticket-worker-{kind}":
        raise UsageError(f"{path} is not a {kind}. {remedy}")
    try:
        if document["version"] > VERSION:
            raise UsageError(f"The {kind} {path} is from a newer release. Upgrade ticket-worker.")
        return msgspec.convert(document, form)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise UsageError(f"The {kind} {path} is damaged ({fault}). {remedy}") from None


def mark_of(kind: str) -> bytes:
    """By which `check_output` knows a file of this kind."""
    return f'"ticket-worker-{kind}"'.encode()


def save_stored(path: str, content: bytes) -> None:
    """A worker that starts meanwhile reads the old file or the new one, never a part."""
    with writing(path, private=False) as file:
        file.write(content)


# What a stored profile may hold.
_Count = Annotated[int, msgspec.Meta(gt=0, lt=1_000_000)]
_Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e6)]
_Cost = Annotated[float, msgspec.Meta(ge=0, lt=1)]
_NOT_EMPTY = msgspec.Meta(min_length=1)


@dataclass(frozen=True)
class Point:
    """The median time of a batch of `size` tickets, each `length` tokens long."""

    size: _Count
    length: _Count
    seconds: _Positive


@dataclass(frozen=True)
class Costs:
    batch_s: float
    ticket_s: float
    token_s: float
    token_pair_s: float  # attention grows with the square of a ticket's length
    free_tokens: int  # a wide device takes no less time for fewer tokens than these

    def uniform_s(self, size: int, length: int) -> float:
        return self._seconds(size, size * length, size * length * length)

    def mixed_s(self, lengths: Sequence[int], pads: bool) -> float:
        if pads or len(lengths) == 1:
            return self.uniform_s(len(lengths), max(lengths))
        return self._seconds(len(lengths), sum(lengths), sum([n * n for n in lengths]))

    def _seconds(self, size: int, tokens: int, pairs: int) -> float:
        products_s = self.token_s * max(tokens, self.free_tokens)
        return self.batch_s + self.ticket_s * size + products_s + self.token_pair_s * pairs


def fit_costs(points: Sequence[Point]) -> Costs:
    """The least relative error, with no negative term.

    With four terms, trying each subset of them is an exact non-negative least squares.
    """
    size, length, seconds = np.array([(p.size, p.length, p.seconds) for p in points]).T
    tokens, totals = size * length, sorted({point.size * point.length for point in points})
    errors: dict[Costs, float] = {}
    for free_tokens in totals[:-1] or totals:
        terms = [np.ones_like(size), size, np.maximum(tokens, free_tokens), tokens * length]
        relative = np.stack(terms, axis=1) / seconds[:, None]
        for used in itertools.product((0.0, 1.0), repeat=len(terms)):
            weights = np.linalg.lstsq(relative * used, np.ones(len(points)), rcond=None)[0] * used
            if weights.min() >= 0:
                batch_s, ticket_s, token_s, pair_s = weights.tolist()
                costs = Costs(batch_s, ticket_s, token_s, pair_s, free_tokens)
                errors[costs] = round(float(np.square(relative @ weights - 1).sum()), 9)
    return min(errors, key=errors.__getitem__)


@dataclass(frozen=True)
class Subject:
    """A profile holds for as long as all of these stay the same."""

    digest: str
    engine: str
    device: str  # cpu or cuda
    hardware: str
    threads: _Count
    concurrency: _Count
    pads: bool
    batches_itself: bool


@dataclass(frozen=True)
class Host:
    """The worker's own work around the engine. A short profile leaves it at zero."""

    batch_cpu_s: _Cost = 0.0
    ticket_cpu_s: _Cost = 0.0  # decoding, the ledgers and the label
    token_cpu_s: _Cost = 0.0  # tokenizing, and any first stage
    token_wall_s: _Cost = 0.0  # the same, spread over the cores
    polling_cores: _Cost = 0.0  # what the loop takes while it waits for a batch
    read_cpu_s: _Cost = 0.0  # what a ticket that comes alone costs beyond one of a backlog


def length_class(tokens: NDArray[np.int64]) -> NDArray[np.int64]:
    """Their places in `early_shares`."""
    classes: NDArray[np.int64] = np.ceil(np.log2(tokens)).astype(np.int64)
    return classes


class Knee(NamedTuple):
    size: int
    tokens: int


@dataclass(frozen=True)
class Profile:
    model: str
    subject: Subject
    points: Annotated[tuple[Point, ...], _NOT_EMPTY]  # with every stream busy
    # Real tickets' time over the formula's, in slices that each hold as much of the work.
    variation: Annotated[tuple[_Positive, ...], _NOT_EMPTY] = (1.0,)
    speed_alone: _Positive = 1.0  # of a batch while the other streams are idle
    host: Host = dataclasses.field(default_factory=Host)
    # The share that a first stage answers, of the tickets with up to 1, 2, 4, 8... tokens.
    early_shares: tuple[Annotated[float, msgspec.Meta(ge=0, le=1)], ...] = ()

    @cached_property
    def costs(self) -> Costs:
        return fit_costs(self.points)

    @cached_property
    def mean_variation(self) -> float:
        return sum(self.variation) / len(self.variation)

    @property
    def lengths(self) -> list[int]:
        return sorted({point.length for point in self.points})

    @property
    def name(self) -> str:
        subject = self.subject
        threads = f"{subject.threads} thread{'s' * (subject.threads > 1)}"
        return f"{subject.engine} on {subject.hardware}, {threads}"

    def speed(self, running: int) -> float:
        """Of each of this many batches, beside the speed that it has with every stream busy."""
        idle_share = (self.subject.concurrency - running) / max(1, self.subject.concurrency - 1)
        return 1 / (1 + (1 / self.speed_alone - 1) * max(0.0, idle_share))

    def tickets_per_s(self, point: Point) -> float:
        return self.subject.concurrency * point.size / point.seconds

    @cached_property
    def knee(self) -> Knee:
        """The smallest limits that let tickets of any length come near their best throughput."""
        sizes = {length: self.knee_size(length) for length in self.lengths}
        # A ticket over the token limit runs alone, which is all that the long ones need.
        tokens = [size * length for length, size in sizes.items() if size > 1]
        return Knee(max(sizes.values()), max(tokens, default=self.lengths[0]))

    def knee_size(self, length: int) -> int:
        """By the formula, which one noisy measurement cannot move far."""
        rates = {
            point.size: point.size
            / (self.costs.uniform_s(point.size, length) + self.host.batch_cpu_s)
            for point in self.points
            if point.length == length
        }
        near_best = (1 - KNEE_WITHIN) * max(rates.values())
        return min(size for size, rate in rates.items() if rate >= near_best)

    def encode(self) -> bytes:
        return encode_stored("profile", dataclasses.asdict(self))


def load_profile(path: str) -> Profile:
    return load_stored("profile", path, Profile)


@dataclass(frozen=True)
class Effort:
    step: int  # between one size or length and the next
    reach: int  # the largest batch, in multiples of the device's default token limit
    passes: int  # over the whole grid, so that a slow moment spoils no point
    point_s: float  # for each point in each pass
    sample_s: float


FULL = Effort(step=2, reach=4, passes=3, point_s=0.05, sample_s=10.0)
SHORT = Effort(step=4, reach=2, passes=3, point_s=0.005, sample_s=0.5)


def subject_of(model: Classifier, threads: int | None) -> Subject:
    identity, traits = model.identity, model.traits
    return Subject(
        identity.digest,
        identity.engine,
        traits.device.partition(":")[0],
        _hardware(traits.device),
        threads or usable_cores(),
        traits.concurrency,
        traits.pads,
        traits.batches_itself,
    )


def profile_for(
    model: Classifier, settings: Settings, saved: Profile | None, current: Profile | None
) -> Profile | None:
    """For a worker that needs one. It takes a short profile if neither of these holds."""
    if not saved and settings.batching.latency_budget_ms is None:
        return None
    subject = subject_of(model, settings.model.threads)
    if known := next((p for p in (saved, current) if p and p.subject == subject), None):
        return known
    if saved:
        differs = [name for name, was in vars(saved.subject).items() if was != vars(subject)[name]]
        _log.warning(
            "--profile is for another model, engine or device", extra={"differs_in": differs}
        )
    _log.info("Taking a short profile")
    sample = sample_texts(None, settings.messages, model.cleaning, limit=200)
    return measure_engine(model, subject, sample, SHORT)


def measure_engine(
    model: Classifier, subject: Subject, texts: Sequence[str], effort: Effort
) -> Profile:
    """`texts` matter, since an engine may take longer over a ticket that it finds hard."""
    try:
        with ThreadPoolExecutor(subject.concurrency, "profile") as pool:
            bench = _Bench(model, model.encode(texts), pool, subject.concurrency, effort)
            profile = Profile(
                model.identity.name, subject, bench.grid(), early_shares=bench.early_shares()
            )
            return bench.with_sample(profile)
    except StopError:
        raise
    except Exception as error:
        raise StopError(
            f"The engine failed while it was being timed ({describe_without_text(error)}). "
            "Check that `ticket-worker classify` works with these settings."
        ) from None


@dataclass
class _Bench:
    model: Classifier
    sample: list[Encoded]
    pool: ThreadPoolExecutor
    streams: int
    effort: Effort
    rng: random.Random = dataclasses.field(default_factory=lambda: random.Random(0))

    def grid(self) -> tuple[Point, ...]:
        times: dict[tuple[int, int], list[float]] = {}
        longest = self.model.max_tokens
        for length in [*self._steps(_SHORTEST, longest - 1), longest]:
            for size in self._sizes(length):
                try:
                    times[size, length] = self._uniform(size, length)
                except SlowDownError:
                    if not times:
                        raise
                    break
                if min(times[size, length]) > _SLOWEST_BATCH_S:
                    break
        for _ in range(self.effort.passes - 1):
            for shape, seconds in times.items():
                with contextlib.suppress(SlowDownError):
                    seconds += self._uniform(*shape)
        # The lower middle, since a shape's first run may pay for warming up.
        return tuple(Point(*shape, statistics.median_low(s)) for shape, s in times.items())

    def early_shares(self) -> tuple[float, ...]:
        if not self.model.has_first_stage:
            return ()
        classes = length_class(np.array([len(ticket.token_ids) for ticket in self.sample]))
        sizes = np.bincount(classes)
        early = np.bincount(classes[self.model.answer_early(self.sample)[0]], minlength=len(sizes))
        return tuple((early / sizes.clip(min=1)).round(4).tolist())

    def with_sample(self, profile: Profile) -> Profile:
        """Adds how real tickets vary around the formula, and what idle streams are worth."""
        batches = self._real_batches(profile)
        together, alone = [], []
        for turn in range(passes := self.effort.passes):
            part, duration_s = batches[turn::passes], self.effort.sample_s / passes
            together += self._against_formula(profile, part, self.streams, duration_s)
            if self.streams > 1:
                alone += self._against_formula(profile, part, 1, duration_s / 3)
        ratios, weights = np.array(together).T
        middles = (np.arange(_VARIATION_SLICES) + 0.5) / _VARIATION_SLICES
        variation = np.quantile(ratios, middles, weights=weights, method="inverted_cdf")
        speed = np.median(ratios) / np.median([ratio for ratio, _ in alone or together])
        return replace(
            profile,
            variation=tuple(float(f"{ratio:.4g}") for ratio in variation),
            speed_alone=round(float(np.clip(speed, 1, self.streams)), 3),
        )

    def _steps(self, first: int, most: int) -> list[int]:
        powers = (first * self.effort.step**n for n in itertools.count())
        return list(itertools.takewhile(lambda number: number <= most, powers))

    def _sizes(self, length: int) -> list[int]:
        traits = self.model.traits
        most = min(_LARGEST_SIZE, self.effort.reach * traits.max_batch_tokens // length)
        return self._steps(1, 1 if traits.batches_itself else max(1, most))

    def _uniform(self, size: int, length: int) -> list[float]:
        batches = [[self._of_length(length) for _ in range(size)] for _ in range(self.streams + 2)]
        return [seconds for _, seconds in self._time(batches, self.streams, self.effort.point_s)]

    def _of_length(self, length: int) -> Encoded:
        """One ticket's words, cut or repeated, between its first and last tokens."""
        ids = self.rng.choice(self.sample).token_ids
        body = itertools.islice(itertools.cycle(ids[1:-1] or ids), length - 2)
        return Encoded([ids[0], *body, ids[-1]], False)

    def _real_batches(self, profile: Profile) -> list[list[Encoded]]:
        """Full at the knee, and of similar lengths for an engine that pads."""
        tickets = self.rng.choices(self.sample, k=max(3000, 20 * profile.knee.size))
        if profile.subject.pads:
            tickets.sort(key=lambda ticket: len(ticket.token_ids))
        batches: list[list[Encoded]] = [[]]
        tokens = 0
        for ticket in tickets:
            tokens += len(ticket.token_ids)
            if batches[-1] and (
                len(batches[-1]) == profile.knee.size or tokens > profile.knee.tokens
            ):
                batches.append([])
                tokens = len(ticket.token_ids)
            batches[-1].append(ticket)
        self.rng.shuffle(batches)
        return batches

    def _against_formula(
        self, profile: Profile, batches: list[list[Encoded]], streams: int, duration_s: float
    ) -> list[tuple[float, float]]:
        """For each batch, its time over the formula's, and the formula's."""
        pairs = []
        for batch, seconds in self._time(batches, streams, duration_s):
            lengths = [len(ticket.token_ids) for ticket in batch]
            expected_s = profile.costs.mixed_s(lengths, profile.subject.pads)
            pairs.append((seconds / expected_s, expected_s))
        return pairs

    def _time(
        self, batches: list[list[Encoded]], streams: int, duration_s: float
    ) -> list[tuple[list[Encoded], float]]:
        start, turns = threading.Barrier(streams), itertools.count()

        def stream() -> list[tuple[list[Encoded], float]]:
            start.wait()
            timed: list[tuple[list[Encoded], float]] = []
            end_s = time.perf_counter() + duration_s
            while not timed or time.perf_counter() < end_s:
                batch = batches[next(turns) % len(batches)]
                started = time.perf_counter()
                self.model.predict(batch)
                timed.append((batch, time.perf_counter() - started))
            return timed

        running = [self.pool.submit(stream) for _ in range(streams)]
        wait(running)  # all must end before a failure lets the next shape begin
        advance()
        return [timed for future in running for timed in future.result()]


def _hardware(device: str) -> str:
    if device.startswith("cuda"):
        import torch

        return torch.cuda.get_device_name(device)
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def sample_texts(
    path: str | None,
    settings: MessageSettings,
    cleaning: Cleaning,
    trained_on: Sequence[str] = (),
    limit: int = 20_000,
) -> list[str]:
    """From the start of a file of tickets, or of the built-in corpus."""
    if path is None:
        path, settings = str(CORPUS), MessageSettings()
    tickets = read_records(path, settings, (), trained_on)
    # The key stands in for a missing ID.
    records = (replace(record, key=b"row") for record in itertools.islice(tickets, limit))
    decoder = Decoder(tickets.settings, cleaning, trained_on=trained_on)
    decoded = [content for _, content in decoder.each(records)]
    if texts := [content.text for content in decoded if isinstance(content, Ticket)]:
        return texts
    why = next((content.detail for content in decoded if isinstance(content, Rejection)), "")
    raise UsageError(f"{path} holds no ticket to learn from. {why}".strip())
