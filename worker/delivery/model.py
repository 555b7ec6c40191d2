"""What the rest of the worker knows about a model. Importing this loads no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from worker.settings.cleaning import Cleaning


@dataclass(frozen=True, slots=True)
class ModelIdentity:
    name: str
    digest: str  # 12 hex digits over weights, labels and preprocessing
    engine: str


@dataclass(frozen=True, slots=True)
class EngineTraits:
    """What a scheduler needs to know about an engine on its device."""

    device: str
    pads: bool  # whether a batch costs its size times its longest ticket
    concurrency: int  # batches that may run at once, each from its own thread
    max_batch_size: int  # this and the next two are the device's defaults
    max_batch_tokens: int
    max_wait_ms: float
    batches_itself: bool = False  # wants each ticket as it comes


class Encoded(NamedTuple):
    token_ids: Sequence[int]  # a list from a tokenizer's `encode`, an array from a classifier's
    truncated: bool


class Prediction(NamedTuple):
    top: list[tuple[str, float]]  # best first, never empty
    labels: list[str] | None = None  # from multi-label models only


class Classifier(Protocol):
    """A warm, checked model. Its methods may be called from several threads."""

    identity: ModelIdentity
    traits: EngineTraits
    labels: Sequence[str]
    cleaning: Cleaning
    max_tokens: int
    rejected_engines: Sequence[str]  # what `auto` tried first and had to give up

    def encode(self, texts: Sequence[str]) -> list[Encoded]: ...

    def predict(self, batch: Sequence[Encoded]) -> list[Prediction]:
        """One result a ticket, in order.

        Raises SlowDownError when out of memory, and anything else for a failure, which
        includes a score that is not finite and a wrong number of results.
        """
        ...

    def probe(self) -> None:
        """Run a known-good ticket, and raise unless it gets the answer it got at start."""
        ...
