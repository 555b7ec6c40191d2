"""What a record's bytes can turn out to be."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

Headers: TypeAlias = list[tuple[str, bytes | None]]


@dataclass(slots=True)
class Ticket:
    id: str
    text: str
    fields: dict[str, Any] | None = None  # copied into the label
    lane: str | None = None  # the first lane whose field match holds
    deadline_s: float | None = None  # since the epoch


@dataclass(slots=True)
class Tombstone:
    id: str


@dataclass(slots=True)
class Rejection:
    reason: str
    detail: str  # one sentence with the place and the remedy, and no ticket text
    id: str | None = None
    stage: Literal["rejected", "failed"] = "rejected"


@dataclass(slots=True)
class Skipped:
    """A record that a setting says to count and pass over."""

    reason: Literal["tombstone", "filtered", "operator"]


Decoded: TypeAlias = Ticket | Tombstone | Rejection | Skipped


@dataclass(slots=True)
class Record:
    """A Kafka record as it was read."""

    topic: str
    partition: int
    offset: int
    timestamp_ms: int | None
    key: bytes | None
    value: bytes | None
    headers: Headers | None = None
    headers_dropped: bool = False  # the client could not read them


class Output(NamedTuple):
    """A Kafka record to write."""

    topic: str
    key: bytes | None
    value: bytes | None
    headers: Headers | None
