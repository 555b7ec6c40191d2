"""What was measured of one model on one engine and device, and what follows from it."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import orjson
from numpy.typing import NDArray

from worker.errors import UsageError
from worker.files.output import writing

VERSION = 1
_MADE_BY = {"profile": "tune", "trace": "record"}

T = TypeVar("T")


def encode_stored(kind: str, content: Mapping[str, Any], *, indent: bool = True) -> bytes:
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    document = {"format": f"ticket-worker-{kind}", "version": VERSION, **content}
    return orjson.dumps(document, option=options | (orjson.OPT_INDENT_2 if indent else 0))


def load_stored(kind: str, path: str, build: Callable[[dict[str, Any]], T]) -> T:
    """`build` raises KeyError, TypeError or ValueError for content that is not valid."""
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
        return build(document)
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


KNEE_WITHIN = 0.03  # of the best throughput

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
    """The least relative error, with no negative term."""
    totals = sorted({point.size * point.length for point in points})
    fits = (fit for free_tokens in totals[:-1] or totals for fit in _fits(points, free_tokens))
    return min(fits, key=lambda fit: fit[0])[1]


def _fits(points: Sequence[Point], free_tokens: int) -> Iterator[tuple[float, Costs]]:
    """With four terms, trying each subset of them is an exact non-negative least squares."""
    size, length, seconds = np.array([(p.size, p.length, p.seconds) for p in points]).T
    tokens = size * length
    terms = [np.ones_like(size), size, np.maximum(tokens, free_tokens), tokens * length]
    relative = np.stack(terms, axis=1) / seconds[:, None]
    for used in itertools.product((0.0, 1.0), repeat=len(terms)):
        weights = np.linalg.lstsq(relative * used, np.ones(len(points)), rcond=None)[0] * used
        if weights.min() >= 0:
            error = float(np.square(relative @ weights - 1).sum())
            batch_s, ticket_s, token_s, pair_s = weights.tolist()
            yield round(error, 9), Costs(batch_s, ticket_s, token_s, pair_s, free_tokens)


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

    def differences(self, other: "Subject") -> list[str]:
        return [name for name, value in vars(self).items() if value != getattr(other, name)]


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
    return load_stored("profile", path, lambda document: msgspec.convert(document, Profile))
