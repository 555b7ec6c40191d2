"""Every setting, declared once, in groups. A command takes the groups that it needs."""

import contextlib
import json
import re
import time
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, get_args

import msgspec

from worker.config.declare import DERIVED, Form, at_least, between, matching, secret
from worker.core.records import Cleaning, RuleSet
from worker.core.scheduler import DEFAULT_LANE, Lane
from worker.errors import UsageError

_topic_name = matching(
    r"(?!\.+$)[A-Za-z0-9._-]{1,249}",
    "a topic's name, of 1 to 249 letters, digits, `.`, `_` and `-`",
)
_condition = matching(r"(?s)([^=]+)=(.*)", "FIELD=VALUE")

Topic = Annotated[str, Form("TOPIC", _topic_name)]
DottedPath = Annotated[str, Form("PATH")]
ModelName = Annotated[str, Form("NAME[@REVISION]|DIR")]
Count = Annotated[int, at_least(1)]
_Share = Annotated[float, between(0, 1)]
_Property = Annotated[str, Form("KEY=VALUE", separator="\n", merged=True)]


def _route(raw: object) -> tuple[str, str]:
    label, _, topic = str(raw).rpartition("=")
    if not label:
        raise ValueError(f"expected LABEL=TOPIC, got {raw!r}")
    return label, _topic_name(topic)


def _brokers(raw: object) -> str:
    if not isinstance(raw, str) or not raw:
        raise ValueError("expected some text")
    # librdkafka leaves out an address with any other scheme.
    for scheme in re.findall(r"([^\s,]*)://", raw):
        if scheme.upper() not in ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"):
            raise ValueError(f"expected HOST:PORT, without {scheme}://")
    return raw


@dataclass(frozen=True)
class KafkaSettings:
    """Kafka"""

    brokers: Annotated[str, Form("HOST:PORT,...", _brokers)] = "localhost:9092"
    """Bootstrap servers."""
    input_topic: tuple[Topic, ...] = ("tickets",)
    """Where tickets arrive."""
    output_topic: Topic = "tickets.labels"
    """Where labels go."""
    dlq_topic: Topic = "tickets.dlq"
    """Where dead letters go."""
    group: Annotated[str, Form("NAME")] = "ticket-worker"
    """The consumer group."""
    kafka_property: tuple[Annotated[_Property, Form(short_flag="-X")], ...] = secret(())
    """A librdkafka property for every client, or for one kind with a `consumer.`, `producer.` or
    `admin.` prefix."""
    kafka_config: Annotated[str, Form("FILE")] | None = None
    """A file of librdkafka properties."""
    # Secret in case the secret itself is given by mistake.
    kafka_secret: tuple[Annotated[_Property, Form("KEY=FILE")], ...] = secret(())
    """A librdkafka property whose value is the content of a file."""
    msk_iam_region: Annotated[str, Form("REGION")] | None = None
    """Sign in to Amazon MSK in this region with IAM. Needs the `msk` extra."""
    connect_timeout_s: Annotated[float, between(0.1, 3600)] = 10
    """How long to try the brokers at start."""
    topic_partitions: Annotated[int, between(1, 10_000)] = 6
    """Partitions of each topic that --create-topics makes."""
    topic_replication: Annotated[int, between(1, 32_767)] | None = None
    """Copies of each topic that --create-topics makes. Default: one a broker, up to 3."""
    route: tuple[Annotated[tuple[str, str], Form("LABEL=TOPIC", _route)], ...] = ()
    """Copy each ticket with this label to this topic. `*` is every label with no other route."""
    review_topic: Topic | None = None
    """Copy tickets that need review here, instead of to their route."""
    # These two are set for a second group beside the live one.
    is_trial: Annotated[bool, DERIVED] = False
    writes_dead_letters: Annotated[bool, DERIVED] = True

    def __post_init__(self) -> None:
        last = dict(self.route)
        for label, topic in self.route:
            if topic != last[label]:
                raise UsageError(
                    f"--route sends {label!r} to both {topic} and {last[label]}. A label has one "
                    "topic, which any number of consumer groups can read."
                )

    @property
    def routed_topics(self) -> tuple[str, ...]:
        """Those that get copies of tickets."""
        topics = [*(topic for _, topic in self.route), self.review_topic]
        return tuple(dict.fromkeys(filter(None, topics)))

    @property
    def written_topics(self) -> tuple[str, ...]:
        dead_letters = [self.dlq_topic] if self.writes_dead_letters else []
        return self.output_topic, *dead_letters, *self.routed_topics


# What any command that talks to Kafka takes.
CONNECTION_SETTINGS = (
    "brokers",
    "kafka_property",
    "kafka_config",
    "kafka_secret",
    "msk_iam_region",
    "connect_timeout_s",
)


USUAL_CORRECTIONS_TOPIC = "tickets.corrections"


@dataclass(frozen=True)
class CorrectionSettings:
    """Corrections"""

    corrections: tuple[Annotated[str, Form("FILE")], ...] = ()
    """A file of right answers, by ticket ID. Later rows and files win."""
    corrections_topic: Topic | None = None
    """Where corrections arrive. They win over those in files. Default: for `learn` and `report`
    with no other source, tickets.corrections."""
    corrections_field: DottedPath | None = None
    """The field of the tickets' own events that holds the queue that people chose. A change of it
    is a correction, unless it repeats the label."""

    @property
    def topic_or_usual(self) -> str | None:
        """For a command that is of no use without corrections."""
        has_others = self.corrections or self.corrections_field
        return self.corrections_topic or (None if has_others else USUAL_CORRECTIONS_TOPIC)


# The settings that decide which records are tickets, and where their text is.
TEXT_SETTINGS = ("preset", "text_field", "only", "max_value_bytes", "max_depth")
DECODING_SETTINGS = (
    *TEXT_SETTINGS,
    *("id_field", "key_id_field", "schema_registry_url", "schema_registry_property"),
)
FILE_SETTINGS = ("encoding", "sheet")
USUAL_MIN_CONFIDENCE = 0.5  # for a model that stores no threshold

_Reason = Literal["language", "unfamiliar", "truncated", "unread_text", "automatic"]


def _encoding(raw: object) -> str:
    try:
        "".encode(str(raw))
    except (LookupError, ValueError):
        raise ValueError(f"expected a name such as utf-8, cp1252 or gbk, got {raw!r}") from None
    return str(raw)


@dataclass(frozen=True)
class MessageSettings:
    """Reading tickets and writing labels"""

    preset: Literal["zendesk", "freshdesk", "jira", "intercom", "debezium"] | None = None
    """Where this system's payloads keep the ID and the text."""
    id_field: DottedPath | None = None
    """The ticket's ID, as a dotted path. Default: id, or the preset's."""
    text_field: tuple[DottedPath, ...] = ()
    """Text to classify, joined in order. Default: the preset's fields, or the model's, or a subject
    and then text, description, body or message."""
    encoding: Annotated[str, Form(parse=_encoding)] | None = None
    """A text file's encoding. Default: found from the file."""
    sheet: Annotated[str, Form(parse=str)] | None = None
    """A workbook's sheet, by name or number. Default: the one with the tickets."""
    key_id_field: DottedPath | None = None
    """The ID within a key that has fields."""
    copy_field: tuple[DottedPath, ...] = ()
    """Copy this field into the label, under `fields`."""
    only: tuple[Annotated[tuple[str, str], Form("FIELD=VALUE", _condition)], ...] = ()
    """Count and skip records in which the field has none of the values given for it."""
    deadline_field: DottedPath | None = None
    """When the label is due, in RFC 3339 or epoch time."""
    tombstones: Literal["pass", "skip"] = "pass"
    """Pass deletions to the output topic, or only count them."""
    max_value_bytes: Count = 1 << 20
    """Refuse a larger value."""
    # The parser that takes what orjson refuses is recursive, within Python's 1,000 frames.
    max_depth: Annotated[int, between(1, 800)] = 200
    """Refuse a value that is nested deeper."""
    schema_registry_url: Annotated[str, Form("URL")] | None = secret(None)
    """The registry of Avro, Protobuf and JSON schemas."""
    schema_registry_property: tuple[_Property, ...] = secret(())
    """A property of Confluent's registry client, such as `basic.auth.user.info`."""
    min_confidence: _Share | None = None
    """Set `needs_review` on labels below this confidence: 0 for none, 1 for all. Default: the
    model's own threshold, or 0.5."""
    review_on: tuple[Literal[_Reason, "none"], ...] = get_args(_Reason)
    """The reasons besides low confidence that set `needs_review`. Name some to drop the rest."""
    dlq_payload: Literal["full", "none"] = "full"
    """`none` keeps only the origin and the reason in a dead letter."""

    def __post_init__(self) -> None:
        if "none" in self.review_on and set(self.review_on) != {"none"}:
            raise UsageError("--review-on none cannot be given with another reason.")
        if self.schema_registry_property and not self.schema_registry_url:
            raise UsageError("--schema-registry-property needs --schema-registry-url.")

    def review_threshold(self, of_model: float) -> float:
        """The confidence under which a label needs review, given the model's own."""
        if self.min_confidence is None:
            return of_model or USUAL_MIN_CONFIDENCE
        return self.min_confidence


FOR_NEW_MODELS = Cleaning(drop_quotes=True, rules="email-1")


CLEANING_SETTINGS = ("cleaning_rules", "html", "drop_quotes")
ENGINES = (
    "auto",
    "packed-int8",
    "packed",
    "packed-fp32",
    "packed-bf16",
    "packed-fp16",
    "padded",
    "reference",
)


_ENGINE_HELP = f"What runs the model: {', '.join(ENGINES)}, or your own as package.module:Class."
_engine = matching(
    "|".join([*ENGINES, r"\w+(?:\.\w+)*:\w+"]), f"{', '.join(ENGINES)} or package.module:Class"
)
_device_name = matching(r"auto|cpu|cuda(?::\d{1,2})?", "auto, cpu, cuda or cuda:N")


def _device(raw: object) -> object:
    """From Python, a `torch.device` serves too."""
    return _device_name(str(raw))


def _digest(raw: object) -> str:
    if isinstance(raw, str) and re.fullmatch(r"[0-9a-fA-F]{12}", raw):
        return raw.lower()
    raise ValueError(f"expected a label's model.digest, 12 hex digits as text, got {raw!r}")


@dataclass(frozen=True)
class ModelSettings:
    """Model and engine"""

    model: ModelName | None = None
    """`builtin` (English, the default), `builtin-multilingual`, a Hugging Face model or a
    folder."""
    engine: Annotated[str, Form(parse=_engine, text=_ENGINE_HELP)] = "auto"
    device: Annotated[str, Form(parse=_device)] = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    threads: Annotated[int, between(1, 1024)] | None = None
    """CPU threads for the engine and the tokenizer. Default: the cores that this process may use,
    within its container's quota."""
    max_ticket_tokens: Annotated[int, at_least(8)] | None = None
    """Cut a ticket to this many tokens. Default: the model's token limit."""
    cleaning_rules: RuleSet | None = None
    """`email-1` reads only the sender's words: no thread, signature or footer. `basic` only
    converts HTML. Default: as the model was trained, or else `basic`; `email-1` for `train`."""
    html: bool | None = None
    """Turn HTML into text. Default: as the model was trained, or else on."""
    drop_quotes: bool | None = None
    """Drop quoted replies. Default: as the model was trained, or else on only under `email-1`."""
    cascade: bool = True
    """In `train`, fit a linear first stage, if there are enough tickets. Elsewhere, let a model's
    first stage answer the tickets that it is sure of, without the encoder."""
    top_k: Count = 3
    """How many of the best classes a label lists."""
    expect_digest: Annotated[str, Form("DIGEST", _digest)] | None = None
    """Refuse a model with any other digest."""
    allow_pickle: bool = False
    """Read pytorch_model.bin, tensors only, from a checkpoint that has no safetensors."""
    # No settings of their own: they follow --review-on, and --min-confidence if that is given.
    marks_unfamiliar: Annotated[bool, DERIVED] = False
    review_threshold: Annotated[float | None, DERIVED] = None

    def cleaning(self, trained_with: Cleaning | None = None) -> Cleaning:
        """A model's own rules, or the usual ones, except where these settings say otherwise."""
        own = trained_with or Cleaning()
        rules = self.cleaning_rules or own.rules
        drop_quotes = own.drop_quotes if rules == own.rules else rules != "basic"
        return Cleaning(
            own.html if self.html is None else self.html,
            drop_quotes if self.drop_quotes is None else self.drop_quotes,
            rules,
        )

    def token_limit(self, limit: int) -> int:
        """The tokens to read of a ticket, for a model that can read `limit`."""
        if (self.max_ticket_tokens or 0) > limit:
            raise UsageError(f"--max-ticket-tokens is above the model's token limit of {limit}.")
        return self.max_ticket_tokens or limit


_DEFAULT_LANE_SHARE = 0.2


def _lane(raw: Any) -> Lane:
    with contextlib.suppress(tomllib.TOMLDecodeError):
        raw = tomllib.loads(f"lane = {raw}")["lane"] if isinstance(raw, str) else raw
    if not isinstance(raw, dict):
        raise ValueError('expected [[lane]] tables, or {name="vip", topics=["tickets.vip"]}')
    table = {key.replace("-", "_"): value for key, value in raw.items()}
    if isinstance(table.get("topics"), str):
        table["topics"] = [table["topics"]]
    if table.get("match") is not None:
        table["match"] = _condition(table["match"])
    lane = msgspec.convert(table, Lane)
    if bool(lane.topics) + bool(lane.match) != (lane.name != DEFAULT_LANE):
        raise ValueError(f"lane {lane.name}: give either topics or match (`default` takes neither)")
    return lane


@dataclass(frozen=True)
class BatchingSettings:
    """Batching and lanes"""

    max_batch_size: Annotated[int, between(1, 4096)] | None = None
    """Tickets in a batch. Default: by device."""
    max_batch_tokens: Count | None = None
    """Tokens in a batch; a longer ticket runs alone. Default: by device."""
    max_wait_ms: Annotated[float, between(0, 60_000)] | None = None
    """How long a ticket waits for batch-mates. Default: by device."""
    latency_budget_ms: Annotated[float, at_least(1)] | None = None
    """The time from a ticket to its label that 99% should keep to. The limits that are not set are
    derived from it."""
    profile: Annotated[str, Form("FILE")] | None = None
    """What `tune` measured on this device. Default: with a budget, a short profile at start."""
    delivery_ms: Annotated[float, between(0, 60_000)] = 10
    """The part of the budget that Kafka takes to bring a ticket and accept its label."""
    urgent_topic: tuple[Annotated[str, Form("TOPIC")], ...] = ()
    """Also read this topic, in a lane that is served first."""
    lane: tuple[Annotated[Lane, Form("TABLE", _lane, holds_tables=True, separator="\n")], ...] = ()
    """A lane, with `name`, `topics` or `match`, `max_wait_ms` and `share`. Earlier lanes are served
    first."""

    def __post_init__(self) -> None:
        lanes = self.lanes()
        names = [lane.name for lane in lanes]
        topics = [topic for lane in lanes for topic in lane.topics]
        if len(set(names)) < len(names):
            raise UsageError(f"Two lanes share a name ({', '.join(names)}). Rename one.")
        if len(set(topics)) < len(topics):
            raise UsageError("A topic is named twice in the lanes. Give it to one lane.")
        if (total := sum(lane.share for lane in lanes)) > 1.000001:
            shares = ", ".join(f"{lane.name} {lane.share:g}" for lane in lanes)
            raise UsageError(f"The lanes' shares add up to {total:g} ({shares}). Lower them to 1.")

    def lanes(self) -> tuple[Lane, ...]:
        """All lanes in the order of service. The default lane takes what no other claims."""
        lanes = [Lane("urgent", self.urgent_topic, max_wait_ms=0)] if self.urgent_topic else []
        lanes += self.lane
        if all(lane.name != DEFAULT_LANE for lane in lanes):
            unreserved = 1 - sum(lane.share for lane in lanes)
            lanes.append(Lane(DEFAULT_LANE, share=max(0.01, min(_DEFAULT_LANE_SHARE, unreserved))))
        return tuple(lanes)


_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_time_ms(raw: object) -> int:
    """Milliseconds since the epoch, from RFC 3339, epoch time, or an age such as `2h`."""
    text = str(raw).strip()
    if age := re.fullmatch(r"(\d+)([smhd])", text):
        return int((time.time() - int(age[1]) * _UNIT_SECONDS[age[2]]) * 1000)
    if re.fullmatch(r"\d{12,14}", text):
        return int(text)
    if re.fullmatch(r"\d{9,11}", text):
        return int(text) * 1000
    try:
        moment = datetime.fromisoformat(text.upper())
    except ValueError:
        raise ValueError(
            f"expected a time such as 2026-03-01T09:00:00Z, epoch seconds or milliseconds, "
            f"or an age such as 2h, got {text!r}"
        ) from None
    # UTC rather than local time, so that replicas agree.
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)


def parse_start(raw: object) -> str | int:
    return str(raw) if raw in ("earliest", "latest") else parse_time_ms(raw)


def _end(raw: object) -> str | int:
    return str(raw) if raw == "end" else parse_time_ms(raw)


def _position(raw: object) -> tuple[str, int, int]:
    if parts := re.fullmatch(r"([^:]+):(\d+):(\d+)", str(raw)):
        return parts[1], int(parts[2]), int(parts[3])
    raise ValueError(f"expected TOPIC:PARTITION:OFFSET, got {raw!r}")


Start = Annotated[str | int, Form("earliest|latest|TIME", parse_start)]
End = Annotated[str | int, Form("end|TIME", _end)]
_Position = Annotated[tuple[str, int, int], Form("TOPIC:PARTITION:OFFSET", _position)]


@dataclass(frozen=True)
class RunSettings:
    """Delivery and faults"""

    guarantee: Literal["at-least-once", "exactly-once"] = "at-least-once"
    """`exactly-once` writes results and offsets in one transaction."""
    processes: Annotated[int, between(1, 64)] = 1
    """Workers of the group to run behind one port. They share the threads, the GPUs and
    --max-rate."""
    create_topics: bool = False
    """Create the topics that are missing."""
    start_from: Start = "earliest"
    """Where to start a partition in which the group has no offset."""
    until: End | None = None
    """Label up to there, then exit."""
    must_finish: bool | None = None
    """Whether a stop before --until is a failure. Default: the command exits with 1, and Python's
    `run()` returns False."""
    shadow: Annotated[str, Form(parse=_topic_name)] | None = None
    """Label the same input under the group GROUP.NAME, into the topic OUTPUT_TOPIC.NAME, and write
    to no other topic."""
    watch_model: bool = False
    """Load the --model folder again when it has been replaced, as SIGHUP does."""
    max_rate: Annotated[float, at_least(0.001)] | None = None
    """Read at most this many records a second."""
    max_in_flight: Annotated[int, between(1, 100_000)] | None = None
    """Records of one topic that may wait for the model. Default: four batches for each that can run
    at once, and at least 256."""
    commit_interval_ms: Annotated[float, between(1, 60_000)] = 100
    """Time between commits."""
    drain_timeout_s: Annotated[float, at_least(1)] = 25
    """The process is gone this long after SIGTERM, drained or not."""
    max_attempts: Annotated[int, between(1, 100)] = 3
    """Times that a ticket may fail alone before it is a dead letter."""
    inference_timeout_s: Annotated[float, at_least(1)] = 120
    """A batch that takes this long ends the process. /healthz fails at half of it."""
    max_dead_letter_share: _Share | None = None
    """Stop when more than this share of the last 1,000 records (100 at least) were dead letters.
    Default: no limit, or 0.5 under --dlq-payload none."""
    skip: tuple[_Position, ...] = ()
    """Dead-letter this record without reading it."""

    def __post_init__(self) -> None:
        if self.must_finish and self.until is None:
            raise UsageError("--must-finish needs --until.")


@dataclass(frozen=True)
class TelemetrySettings:
    """Metrics, probes and logs"""

    http_port: Annotated[int, between(0, 65535)] = 9464
    """Serves /metrics, /healthz and /readyz. 0 turns it off."""
    http_host: Annotated[str, Form("ADDRESS")] = "127.0.0.1"
    """The address that the port binds to. `::` is every IPv4 and IPv6 address."""
    log_format: Literal["auto", "json", "text"] = "auto"
    """`auto` is text on a terminal and JSON elsewhere."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe level that is logged."""


_field = matching(r"([^.=*|]+(?:\.[^.=*|]+)*)=(.+)", "PATH=label, or a head's name after the `=`")
_mapping = matching(r"[^=]+=(?!.*,\s*\w+=)(?s:.*)", "one LABEL=VALUE")


def desk_value(text: str) -> Any:
    """JSON, or else the text. `007` and `1.10` stay as they were written."""
    try:
        return json.loads(text, parse_float=str, parse_constant=str)
    except ValueError:
        return text


@dataclass(frozen=True)
class DeskSettings:
    """Writing labels back to the help desk"""

    desk: Literal["zendesk", "jira", "freshdesk"] | None = None
    """The help desk at --url. Default: any JSON API."""
    url: Annotated[str, Form("URL")] | None = secret(None)
    """A ticket's address with `{id}` in it, or the --desk's."""
    method: Literal["PUT", "PATCH", "POST"] = "PUT"
    """How to send an update."""
    set: tuple[Annotated[tuple[str, str], Form("PATH=label|HEAD", _field)], ...] = ()
    """Set this field to the label, or to a head's."""
    map: tuple[Annotated[str, Form("[PATH:]LABEL=VALUE", _mapping)], ...] = ()
    """The desk's value for a label: text, JSON, or nothing to leave the field alone."""
    unset_value: tuple[Annotated[str, Form("[PATH:]VALUE")], ...] = ()
    """A value that no person chose, such as the default queue."""
    review_value: tuple[Annotated[str, Form("[PATH:]VALUE")], ...] = ()
    """Write this for a label that needs review. Default: nothing."""
    requests_per_minute: Annotated[float, at_least(1)] | None = None
    """At most. Default: half of Zendesk's or Freshdesk's limit."""
    desk_token_file: Annotated[str, Form("FILE")] | None = secret(None)
    """A file with the desk's token."""
    desk_token: str | None = secret(None)
    """The token, as a variable: never a flag."""
    desk_user: str | None = None
    """Sign in as this user. Default: a bearer token."""
    desk_header: str | None = None
    """Send the token as this header."""
    desk_client_id: Annotated[str, Form("ID")] | None = None
    """Zendesk's OAuth client, whose secret is the token."""

    def values_by_label(self, *names: str) -> dict[str, Any]:
        """--map, for the field that has this path or head."""
        values: dict[str, Any] = {}
        for label, _, text in (item.partition("=") for item in self.of_field(self.map, *names)):
            if values.setdefault(label, desk_value(text)) != desk_value(text):
                raise UsageError(f"--map gives {label} two values. Put its field's PATH: first.")
        return values

    def of_field(self, items: Iterable[str], *names: str) -> Iterator[str]:
        """Those for every field, and those that begin with one of these names and a colon."""
        for item in items:
            name, colon, rest = item.partition(":")
            if colon and name in names:
                yield rest
            elif not (colon and any(name in pair for pair in self.set)):
                yield item


@dataclass(frozen=True)
class Settings:
    kafka: KafkaSettings = field(default_factory=KafkaSettings)
    messages: MessageSettings = field(default_factory=MessageSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    batching: BatchingSettings = field(default_factory=BatchingSettings)
    run: RunSettings = field(default_factory=RunSettings)
    telemetry: TelemetrySettings = field(default_factory=TelemetrySettings)
    corrections: CorrectionSettings = field(default_factory=CorrectionSettings)
    desk: DeskSettings = field(default_factory=DeskSettings)
    process: int | None = None  # which one of --processes these are for
    config_file: str | None = field(default=None, compare=False)
    stated: frozenset[str] = field(default=frozenset(), compare=False)  # by the user, by name

    def __post_init__(self) -> None:
        marks = "unfamiliar" in self.messages.review_on
        threshold = self.messages.min_confidence
        model = replace(self.model, marks_unfamiliar=marks, review_threshold=threshold)
        object.__setattr__(self, "model", model)

    @property
    def input_topics(self) -> tuple[str, ...]:
        """Every topic that the worker reads, those of its lanes included."""
        of_lanes = [topic for lane in self.batching.lanes() for topic in lane.topics]
        return tuple(dict.fromkeys([*self.kafka.input_topic, *of_lanes]))

    @property
    def files(self) -> list[str]:
        """Those that a command reads, and so must not write."""
        return [*filter(None, [self.config_file]), *self.corrections.corrections]

    def check_topics(self) -> None:
        """What only a worker needs: other commands may name one topic twice."""
        topics = [*self.input_topics, self.kafka.output_topic, self.kafka.dlq_topic]
        if len(set(topics)) < len(topics):
            raise UsageError(
                "The input, output and dead-letter topics must all differ, or the worker would "
                "read or mix its own results. Check --input-topic, --output-topic and --dlq-topic."
            )
        if taken := [topic for topic in self.kafka.routed_topics if topic in topics]:
            raise UsageError(
                f"--route or --review-topic names {taken[0]}, which is an input, output or "
                "dead-letter topic, so the worker would read or mix its own results. Name another."
            )
        for topic, partition, offset in self.run.skip:
            if topic not in self.input_topics:
                raise UsageError(f"--skip {topic}:{partition}:{offset} names no input topic.")
