"""Records on their way: their bytes, what they turn out to be, and the jobs that carry them.

Also what the core knows of a model: its identity, its cleaning rules, its calls and its answers.

A chunk is kept as one list for each field, so that its loops run in C. Other threads read a job,
and only the core sets it.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import repeat
from operator import attrgetter, iadd, itemgetter
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

from msgspec import Struct, structs

from worker.core.scheduler import BUCKET_BOUNDS, DEFAULT_LANE
from worker.errors import describe_without_text

Places: TypeAlias = Sequence[int]  # ascending, and never empty


def picker(places: Places) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function that gives the items of a column at these places."""
    first, last = places[0], places[-1]
    if last - first + 1 == len(places):
        return itemgetter(slice(first, last + 1))
    return itemgetter(*places)


def joined(columns: Iterable[Iterable[Any]]) -> list[Any]:
    return reduce(iadd, columns, [])


def failures_of(
    work: Callable[[slice], None], start: int, end: int
) -> Iterator[tuple[int, Exception]]:
    """Does the work on these places, by halves where it raises. Gives each that raises alone."""
    try:
        work(slice(start, end))
    except Exception as error:
        if end - start == 1:
            yield start, error
        elif end > start:
            yield from failures_of(work, start, middle := (start + end) // 2)
            yield from failures_of(work, middle, end)


Headers: TypeAlias = list[tuple[str, bytes | None]]


@dataclass(slots=True)
class Ticket:
    id: str
    text: str
    fields: dict[str, Any] | None = None  # copied into the label
    lane: str | None = None  # the first lane whose field match holds
    deadline_s: float | None = None  # since the epoch
    doubts: tuple[str, ...] = ()  # the reasons for review that the record gives, under any model
    unread: str = ""  # with `unread_text`, the field that holds prose
    sensitive: tuple[str, ...] = ()  # the kinds of secret in its text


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


Unlabelled: TypeAlias = Tombstone | Rejection | Skipped
Decoded: TypeAlias = Ticket | Unlabelled


@dataclass(slots=True)
class Record:
    """A record as it was read, from Kafka or from a file."""

    topic: str
    partition: int
    offset: int
    timestamp_ms: int | None
    key: bytes | None
    value: bytes | None
    headers: Headers | None = None
    headers_dropped: bool = False  # the client could not read them
    fallback_id: str | None = None  # in a file that has no IDs at all, or as a dead letter names it
    is_exported: bool = False  # a dead letter in a file, where nothing else has a key or headers

    @classmethod
    def numbered(cls, number: int, value: bytes | None, key: bytes | None = None) -> "Record":
        """Of no topic. Its offset is its line, its row in a table, or its place in an array."""
        return cls("", 0, number, None, key, value)

    @property
    def place(self) -> str:
        return f"{self.topic}:{self.partition}:{self.offset}"


@dataclass(slots=True)
class Records:
    """One or more records of one partition, in offset order, as a column for each field."""

    topic: str
    partition: int
    offsets: Sequence[int]
    timestamps_ms: Sequence[int | None]
    keys: Sequence[bytes | None]
    values: Sequence[bytes | None]
    headers: Sequence[Headers | None]
    headers_dropped: Collection[int] = ()  # by offset

    @classmethod
    def of(cls, records: Sequence[Record]) -> "Records":
        fields = attrgetter("offset", "timestamp_ms", "key", "value", "headers")
        offsets, timestamps_ms, keys, values, headers = zip(*map(fields, records), strict=True)
        dropped = [record.offset for record in records if record.headers_dropped]
        topic, partition = records[0].topic, records[0].partition
        return cls(topic, partition, offsets, timestamps_ms, keys, values, headers, dropped)

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, row: int) -> Record:
        offset, sent_ms, key, value, headers = self._picked(itemgetter(row))
        dropped = offset in self.headers_dropped
        return Record(self.topic, self.partition, offset, sent_ms, key, value, headers, dropped)

    def take(self, rows: Places) -> "Records":
        offsets, sent_ms, keys, values, headers = self._picked(picker(rows))
        dropped = self.headers_dropped
        return Records(self.topic, self.partition, offsets, sent_ms, keys, values, headers, dropped)

    def _picked(self, pick: Callable[[Any], Any]) -> Iterator[Any]:
        return map(pick, (self.offsets, self.timestamps_ms, self.keys, self.values, self.headers))

    def size(self) -> int:
        """In bytes."""
        size = sum(map(len, filter(None, self.values))) + sum(map(len, filter(None, self.keys)))
        pairs = (pair for headers in filter(None, self.headers) for pair in headers)
        return size + sum(len(name) + len(value or b"") for name, value in pairs)


@dataclass(slots=True)
class DecodedChunk:
    """What many records turned out to be. A plain ticket is only an ID and a text."""

    ids: list[str | None]  # of the tickets and the tombstones
    texts: list[str | None]  # of the tickets
    details: dict[int, Decoded]  # by place, for all but the plain tickets

    def put(self, place: int, decoded: Decoded) -> None:
        self.ids[place] = decoded.id if isinstance(decoded, Ticket | Tombstone) else None
        self.texts[place] = decoded.text if isinstance(decoded, Ticket) else None
        self.details[place] = decoded

    def __getitem__(self, place: int) -> Decoded:
        return self.details.get(place) or Ticket(self.ids[place] or "", self.texts[place] or "")

    def ticket(self, place: int) -> Ticket:
        """The ticket at this place, which is no longer plain and keeps what is set on it."""
        ticket = self.details[place] = self[place]
        assert isinstance(ticket, Ticket)
        return ticket

    def fail(self, place: int, reason: str, step: str, error: Exception) -> None:
        detail = f"{step} failed on it ({describe_without_text(error)}); fix that, then replay it."
        self.put(place, Rejection(reason, detail, self.ids[place], "failed"))


# A record to write, without its topic: key, value and headers.
Payload: TypeAlias = tuple[bytes | None, bytes | None, Headers | None]


STAGES = ("encoder", "linear")  # by whether the first stage answered
UNKNOWN_LANGUAGE = "und"  # of words in a script that the detector does not know


# A released set never changes, because a digest names it. Better rules get a new name.
RuleSet = Literal["basic", "email-1"]


@dataclass(frozen=True, slots=True)
class Cleaning:
    """How text is cleaned before tokenizing. A trained model's folder holds its own rules."""

    html: bool = True
    drop_quotes: bool = False
    rules: RuleSet = "basic"

    def stored(self) -> dict[str, Any]:
        """For a manifest. `basic` goes unnamed, as in the releases that knew no other set."""
        named = {} if self.rules == "basic" else {"rules": self.rules}
        return {"html": self.html, "drop_quotes": self.drop_quotes, **named}

    def in_force(self) -> list[str]:
        """For a digest. Only what is on, so that a rule added later leaves digests alone."""
        return sorted(k if on is True else f"{k}={on}" for k, on in self.stored().items() if on)


@dataclass(frozen=True, slots=True)
class ModelIdentity:
    name: str
    digest: str  # 12 hex digits over weights, labels and preprocessing
    engine: str
    heads: tuple[str, ...] = ()  # the names of those after the first
    min_confidence: float = 0.0  # its own, for where the setting is not given
    languages: tuple[str, ...] = ()  # those that it reads; none if it does not say
    text_fields: tuple[str, ...] = ()  # that it was trained on, unless they were the default ones

    def described(self) -> dict[str, str]:
        """As labels and reports name it."""
        return {"name": self.name, "digest": self.digest, "engine": self.engine}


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


def language_code(language: str | None) -> str | None:
    """As a label gives it."""
    return None if language == UNKNOWN_LANGUAGE else language


class Encoded(NamedTuple):
    token_ids: Sequence[int]  # a list from a tokenizer's `encode`, an array from a classifier's
    truncated: bool


@dataclass(slots=True)
class Predictions:
    """A batch's answers as columns: `names[0]` holds each ticket's best label, and so on."""

    names: Sequence[Sequence[str]]
    scores: Sequence[Sequence[float]]
    labels: Sequence[list[str]] | None = None  # from multi-label models only
    heads: "Mapping[str, Predictions]" = field(default_factory=dict)  # the additional ones
    unfamiliar: Sequence[bool] | None = None  # None if none is, or the model does not say
    linear: Sequence[bool] | None = None  # which the first stage answered; None if none

    @classmethod
    def join(cls, parts: "Sequence[Predictions]") -> "Predictions":
        """Of one model."""
        if len(parts) == 1:
            return parts[0]
        names = map(joined, zip(*[part.names for part in parts], strict=True))
        scores = map(joined, zip(*[part.scores for part in parts], strict=True))
        labels = parts[0].labels and joined([part.labels or () for part in parts])
        heads = {name: cls.join([part.heads[name] for part in parts]) for name in parts[0].heads}
        sizes = list(map(len, parts))
        unfamiliar = _joined_marks([part.unfamiliar for part in parts], sizes)
        linear = _joined_marks([part.linear for part in parts], sizes)
        return cls(list(names), list(scores), labels, heads, unfamiliar, linear)

    def take(self, places: Places) -> "Predictions":
        if len(places) == len(self):
            return self
        pick = picker(places)
        labels = self.labels and pick(self.labels)
        heads = {name: head.take(places) for name, head in self.heads.items()}
        names, scores = list(map(pick, self.names)), list(map(pick, self.scores))
        unfamiliar, linear = (marks and pick(marks) for marks in (self.unfamiliar, self.linear))
        return Predictions(names, scores, labels, heads, unfamiliar, linear)

    def __len__(self) -> int:
        return len(self.names[0])


def _joined_marks(columns: list[Sequence[bool] | None], sizes: list[int]) -> list[bool] | None:
    filled = (marks or [False] * size for marks, size in zip(columns, sizes, strict=True))
    return joined(filled) if any(columns) else None


class Classifier(Protocol):
    """A warm, checked model. Its methods may be called from several threads."""

    identity: ModelIdentity
    traits: EngineTraits
    labels: Sequence[str]
    cleaning: Cleaning
    max_tokens: int
    rejected_engines: Sequence[str]  # what `auto` tried first and had to give up
    has_first_stage: bool

    def encode(self, texts: Sequence[str]) -> list[Encoded]: ...

    def answer_early(self, batch: Sequence[Encoded]) -> tuple[list[int], Predictions]:
        """The places of the tickets that the first stage answers, ascending, and its answers."""

    def predict(self, batch: Sequence[Encoded]) -> Predictions:
        """The encoder's result for each ticket, in order.

        Raises SlowDownError when out of memory, and anything else for a failure, which
        includes a score that is not finite and a wrong number of results.
        """

    def probe(self) -> None:
        """Run a known-good ticket, and raise unless it gets the answer it got at start."""


if TYPE_CHECKING:
    from worker.core.ledger import Ledger, OffsetRange

# A job's fields that have an item for each record, or are empty.
_COLUMNS = (
    "rows",
    "ids",
    "texts",
    "fields",
    "doubts",
    "sensitive",
    "languages",
    "encoded",
    "lengths",
)


class Job(Struct, eq=False):
    """Records of one read of one partition that share their fate, as a column for each field.

    It starts as the whole read, and is split wherever its records must part: by stage, length
    bucket and lane, at a batch's limit, and down to one record for any that is no ordinary ticket.
    """

    ledger: "Ledger"  # of the assignment that read it; a later one of the partition has its own
    range: "OffsetRange"
    rows: Places  # within its range
    arrived_s: float

    # From decoding and tokenizing.
    ids: Sequence[Any] = ()  # whose earlier results go first; None for a record without one
    texts: Sequence[Any] = ()
    fields: Sequence[dict[str, Any] | None] = ()  # empty unless some are copied
    doubts: Sequence[tuple[str, ...]] = ()  # empty unless some ticket may have any
    sensitive: Sequence[tuple[str, ...]] = ()  # likewise
    languages: Sequence[str | None] = ()
    encoded: Sequence[Encoded] = ()
    lengths: Sequence[int] = ()
    model: Classifier | None = None  # whose tokens these are
    lane: str = DEFAULT_LANE
    deadline_s: float | None = None

    attempts: int = 0  # times that the model was tried on it
    lone_failures: int = 0

    # Its outcome is one of these two.
    predictions: Predictions | None = None
    unlabelled: Unlabelled | None = None  # of a job of one record
    reasons: Sequence[tuple[str, ...]] | None = None  # for review, kept by whoever first asks

    @property
    def size(self) -> int:
        return len(self.rows)

    @property
    def first_offset(self) -> int:
        return self.range.offsets[self.rows[0]]

    @property
    def offsets(self) -> Sequence[int]:
        return picker(self.rows)(self.range.offsets)

    @property
    def first_record(self) -> Record:
        return self.range.records[self.rows[0]]

    def take(self, places: Places) -> "Job":
        """A job of some of its records."""
        pick = picker(places)
        columns = {name: pick(column) for name in _COLUMNS if (column := getattr(self, name))}
        predictions = self.predictions and self.predictions.take(places)
        return structs.replace(self, **columns, predictions=predictions, reasons=None)

    def split(self, count: int) -> tuple["Job", "Job"]:
        """Its first `count` records, and the rest. Neither may be empty."""
        return self.take(range(count)), self.take(range(count, self.size))


def one_by_one(jobs: Iterable[Job]) -> list[Job]:
    """A job for each record."""
    return [job.take([n]) if job.size > 1 else job for job in jobs for n in range(job.size)]


@dataclass(frozen=True, slots=True)
class Prepared:
    """Jobs of one topic, decoded and tokenized for one model. The columns run over all of them."""

    jobs: list[Job]
    decoded: DecodedChunk
    encoded: Sequence[Encoded]  # with no tokens for a record that is not a ticket
    languages: Sequence[str | None]
    model: Classifier
    lane: str | None = None  # the topic's, which beats a ticket's own
    epoch_at_zero_s: float = 0  # deadlines are in epoch time, and `now` is not
    early_rows: Mapping[int, int] = field(default_factory=dict)  # in `early`, by place
    early: Predictions | None = None  # the first stage's answers


def sort_records(prepared: Prepared) -> Iterator[tuple[Job, list[Job]]]:
    """Each job with its columns filled in, and its parts in the order of their first records."""
    decoded, start = prepared.decoded, 0
    for job in prepared.jobs:
        own = slice(start, start := start + job.size)
        job.ids = job.ids or decoded.ids[own]  # a ticket that is prepared again keeps its turn
        job.texts, job.encoded = decoded.texts[own], prepared.encoded[own]
        job.languages = prepared.languages[own]
        job.lengths = list(map(len, map(itemgetter(0), job.encoded)))
        job.model, job.lane = prepared.model, prepared.lane or DEFAULT_LANE
        details = list(map(decoded.details.get, range(own.start, own.stop)))
        kinds: list[Hashable] = list(map(bisect_left, repeat(BUCKET_BOUNDS), job.lengths))
        early_rows = list(map(prepared.early_rows.get, range(own.start, own.stop)))
        if prepared.early:  # an answered ticket needs no bucket
            kinds = [kind if early_rows[n] is None else "early" for n, kind in enumerate(kinds)]
        job.doubts = job.sensitive = ()  # those of another model's fields
        if decoded.details:
            job.fields = [found.fields if isinstance(found, Ticket) else None for found in details]
            job.doubts = [found.doubts if isinstance(found, Ticket) else () for found in details]
            job.sensitive = [getattr(found, "sensitive", ()) for found in details]
            kinds = list(map(_kind, kinds, details))
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        for place, kind in enumerate(kinds):
            groups[kind].append(place)
        parts = []
        for places in groups.values():
            parts.append(part := job.take(places))
            if prepared.early and early_rows[places[0]] is not None:
                part.predictions = prepared.early.take(picker(places)(early_rows))
            if isinstance(found := details[places[0]], Ticket):
                part.lane = prepared.lane or found.lane or DEFAULT_LANE
                if found.deadline_s is not None:
                    part.deadline_s = found.deadline_s - prepared.epoch_at_zero_s
            else:
                part.unlabelled = found
        yield job, parts


def _kind(bucket: Hashable, found: Ticket | Unlabelled | None) -> Hashable:
    """Records of one kind can stay in one job."""
    if isinstance(found, Ticket) and found.deadline_s is None:
        return (bucket, found.lane) if found.lane else bucket
    return bucket if found is None else object()
