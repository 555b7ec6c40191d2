"""Every setting, declared once, in groups. A command takes the groups that it needs."""

import contextlib
import json
import re
import time
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from worker.config.declare import setting
from worker.core.records import Cleaning, RuleSet
from worker.core.scheduler import DEFAULT_LANE, Lane
from worker.errors import UsageError


def topic_name(raw: object) -> str:
    if isinstance(raw, str) and re.fullmatch(r"[A-Za-z0-9._-]{1,249}", raw) and raw.strip("."):
        return raw
    raise ValueError(f"a topic's name has 1 to 249 letters, digits, `.`, `_` and `-`, got {raw!r}")


def _route(raw: object) -> tuple[str, str]:
    label, _, topic = str(raw).rpartition("=")
    if not label:
        raise ValueError(f"expected LABEL=TOPIC, got {raw!r}")
    return label, topic_name(topic)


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

    brokers: str = setting(
        "localhost:9092", "Bootstrap servers.", metavar="HOST:PORT,...", parse=_brokers
    )
    input_topic: tuple[str, ...] = setting(
        ("tickets",), "Where tickets arrive.", metavar="TOPIC", parse=topic_name
    )
    output_topic: str = setting(
        "tickets.labels", "Where labels go.", metavar="TOPIC", parse=topic_name
    )
    dlq_topic: str = setting(
        "tickets.dlq", "Where dead letters go.", metavar="TOPIC", parse=topic_name
    )
    group: str = setting("ticket-worker", "The consumer group.", metavar="NAME")
    kafka_property: tuple[str, ...] = setting(
        (),
        "A librdkafka property for every client, or for one kind with a `consumer.`, "
        "`producer.` or `admin.` prefix.",
        metavar="KEY=VALUE",
        short_flag="-X",
        separator="\n",
        secret=True,
        merged=True,
    )
    kafka_config: str | None = setting(None, "A file of librdkafka properties.", metavar="FILE")
    kafka_secret: tuple[str, ...] = setting(
        (),
        "A librdkafka property whose value is the content of a file.",
        metavar="KEY=FILE",
        separator="\n",
        secret=True,  # in case the secret itself is given by mistake
        merged=True,
    )
    msk_iam_region: str | None = setting(
        None,
        "Sign in to Amazon MSK in this region with IAM. Needs the `msk` extra.",
        metavar="REGION",
    )
    connect_timeout_s: float = setting(
        10, "How long to try the brokers at start.", minimum=0.1, maximum=3600
    )
    topic_partitions: int = setting(
        6, "Partitions of each topic that --create-topics makes.", minimum=1, maximum=10_000
    )
    topic_replication: int | None = setting(
        None,
        "Copies of each topic that --create-topics makes. Default: one a broker, up to 3.",
        minimum=1,
        maximum=32_767,
    )
    route: tuple[tuple[str, str], ...] = setting(
        (),
        "Copy each ticket with this label to this topic. `*` is every label with no other route.",
        metavar="LABEL=TOPIC",
        parse=_route,
    )
    review_topic: str | None = setting(
        None,
        "Copy tickets that need review here, instead of to their route.",
        metavar="TOPIC",
        parse=topic_name,
    )
    # These two are set for a second group beside the live one.
    is_trial: bool = False
    writes_dead_letters: bool = True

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

    corrections: tuple[str, ...] = setting(
        (), "A file of right answers, by ticket ID. Later rows and files win.", metavar="FILE"
    )
    corrections_topic: str | None = setting(
        None,
        "Where corrections arrive. They win over those in files. Default: for `learn` and "
        f"`report` with no other source, {USUAL_CORRECTIONS_TOPIC}.",
        metavar="TOPIC",
        parse=topic_name,
    )
    corrections_field: str | None = setting(
        None,
        "The field of the tickets' own events that holds the queue that people chose. A change of "
        "it is a correction, unless it repeats the label.",
        metavar="PATH",
    )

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

ReviewOn = Literal["language", "unfamiliar", "truncated", "unread_text", "automatic", "none"]


def condition(raw: object) -> tuple[str, str]:
    path, equals, value = str(raw).partition("=")
    if not path or not equals:
        raise ValueError(f"expected FIELD=VALUE, got {raw!r}")
    return path, value


def _encoding(raw: object) -> str:
    try:
        "".encode(str(raw))
    except (LookupError, ValueError):
        raise ValueError(f"expected a name such as utf-8, cp1252 or gbk, got {raw!r}") from None
    return str(raw)


@dataclass(frozen=True)
class MessageSettings:
    """Reading tickets and writing labels"""

    preset: Literal["zendesk", "freshdesk", "jira", "intercom", "debezium"] | None = setting(
        None, "Where this system's payloads keep the ID and the text."
    )
    id_field: str | None = setting(
        None, "The ticket's ID, as a dotted path. Default: id, or the preset's.", metavar="PATH"
    )
    text_field: tuple[str, ...] = setting(
        (),
        "Text to classify, joined in order. Default: the preset's fields, or the model's, or a "
        "subject and then text, description, body or message.",
        metavar="PATH",
    )
    encoding: str | None = setting(
        None, "A text file's encoding. Default: found from the file.", parse=_encoding
    )
    sheet: str | None = setting(
        None, "A workbook's sheet, by name or number. Default: the one with the tickets.", parse=str
    )
    key_id_field: str | None = setting(None, "The ID within a key that has fields.", metavar="PATH")
    copy_field: tuple[str, ...] = setting(
        (), "Copy this field into the label, under `fields`.", metavar="PATH"
    )
    only: tuple[tuple[str, str], ...] = setting(
        (),
        "Count and skip records in which the field has none of the values given for it.",
        metavar="FIELD=VALUE",
        parse=condition,
    )
    deadline_field: str | None = setting(
        None, "When the label is due, in RFC 3339 or epoch time.", metavar="PATH"
    )
    tombstones: Literal["pass", "skip"] = setting(
        "pass", "Pass deletions to the output topic, or only count them."
    )
    max_value_bytes: int = setting(1 << 20, "Refuse a larger value.", minimum=1)
    # The parser that takes what orjson refuses is recursive, within Python's 1,000 frames.
    max_depth: int = setting(200, "Refuse a value that is nested deeper.", minimum=1, maximum=800)
    schema_registry_url: str | None = setting(
        None, "The registry of Avro, Protobuf and JSON schemas.", metavar="URL", secret=True
    )
    schema_registry_property: tuple[str, ...] = setting(
        (),
        "A property of Confluent's registry client, such as `basic.auth.user.info`.",
        metavar="KEY=VALUE",
        separator="\n",
        secret=True,
        merged=True,
    )
    min_confidence: float | None = setting(
        None,
        "Set `needs_review` on labels below this confidence: 0 for none, 1 for all. Default: the "
        "model's own threshold, or 0.5.",
        minimum=0,
        maximum=1,
    )
    review_on: tuple[ReviewOn, ...] = setting(
        ("language", "unfamiliar", "truncated", "unread_text", "automatic"),
        "The reasons besides low confidence that set `needs_review`. Name some to drop the rest.",
    )
    dlq_payload: Literal["full", "none"] = setting(
        "full", "`none` keeps only the origin and the reason in a dead letter."
    )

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


def _engine(raw: object) -> str:
    if raw in ENGINES or re.fullmatch(r"\w+(\.\w+)*:\w+", str(raw)):
        return str(raw)
    raise ValueError(f"expected {', '.join(ENGINES)} or package.module:Class, got {raw!r}")


def _device(raw: object) -> str:
    if re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", str(raw)):
        return str(raw)
    raise ValueError(f"expected auto, cpu, cuda or cuda:N, got {raw!r}")


def _digest(raw: object) -> str:
    if isinstance(raw, str) and re.fullmatch(r"[0-9a-fA-F]{12}", raw):
        return raw.lower()
    raise ValueError(f"expected a label's model.digest, 12 hex digits as text, got {raw!r}")


@dataclass(frozen=True)
class ModelSettings:
    """Model and engine"""

    model: str | None = setting(
        None,
        "`builtin` (English, the default), `builtin-multilingual`, a Hugging Face model or a "
        "folder.",
        metavar="NAME[@REVISION]|DIR",
    )
    engine: str = setting(
        "auto",
        f"What runs the model: {', '.join(ENGINES)}, or your own as package.module:Class.",
        parse=_engine,
    )
    device: str = setting("auto", "`auto`, `cpu`, `cuda` or `cuda:N`.", parse=_device)
    threads: int | None = setting(
        None,
        "CPU threads for the engine and the tokenizer. Default: the cores that this process may "
        "use, within its container's quota.",
        minimum=1,
        maximum=1024,
    )
    max_ticket_tokens: int | None = setting(
        None, "Cut a ticket to this many tokens. Default: the model's token limit.", minimum=8
    )
    cleaning_rules: RuleSet | None = setting(
        None,
        "`email-1` reads only the sender's words: no thread, signature or footer. `basic` only "
        "converts HTML. Default: as the model was trained, or else `basic`; `email-1` for `train`.",
    )
    html: bool | None = setting(
        None, "Turn HTML into text. Default: as the model was trained, or else on."
    )
    drop_quotes: bool | None = setting(
        None,
        "Drop quoted replies. Default: as the model was trained, or else on only under `email-1`.",
    )
    cascade: bool = setting(
        True,
        "In `train`, fit a linear first stage, if there are enough tickets. Elsewhere, let a "
        "model's first stage answer the tickets that it is sure of, without the encoder.",
    )
    top_k: int = setting(3, "How many of the best classes a label lists.", minimum=1)
    expect_digest: str | None = setting(
        None, "Refuse a model with any other digest.", metavar="DIGEST", parse=_digest
    )
    allow_pickle: bool = setting(
        False, "Read pytorch_model.bin, tensors only, from a checkpoint that has no safetensors."
    )
    # No settings of their own: they follow --review-on, and --min-confidence if that is given.
    marks_unfamiliar: bool = False
    review_threshold: float | None = None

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
        table["match"] = condition(table["match"])
    lane = msgspec.convert(table, Lane)
    if bool(lane.topics) + bool(lane.match) != (lane.name != DEFAULT_LANE):
        raise ValueError(f"lane {lane.name}: give either topics or match (`default` takes neither)")
    return lane


@dataclass(frozen=True)
class BatchingSettings:
    """Batching and lanes"""

    max_batch_size: int | None = setting(
        None, "Tickets in a batch. Default: by device.", minimum=1, maximum=4096
    )
    max_batch_tokens: int | None = setting(
        None, "Tokens in a batch; a longer ticket runs alone. Default: by device.", minimum=1
    )
    max_wait_ms: float | None = setting(
        None,
        "How long a ticket waits for batch-mates. Default: by device.",
        minimum=0,
        maximum=60_000,
    )
    latency_budget_ms: float | None = setting(
        None,
        "The time from a ticket to its label that 99% should keep to. The limits that are not "
        "set are derived from it.",
        minimum=1,
    )
    profile: str | None = setting(
        None,
        "What `tune` measured on this device. Default: with a budget, a short profile at start.",
        metavar="FILE",
    )
    delivery_ms: float = setting(
        10,
        "The part of the budget that Kafka takes to bring a ticket and accept its label.",
        minimum=0,
        maximum=60_000,
    )
    urgent_topic: tuple[str, ...] = setting(
        (), "Also read this topic, in a lane that is served first.", metavar="TOPIC"
    )
    lane: tuple[Lane, ...] = setting(
        (),
        "A lane, with `name`, `topics` or `match`, `max_wait_ms` and `share`. Earlier lanes are "
        "served first.",
        metavar="TABLE",
        parse=_lane,
        holds_tables=True,
        separator="\n",
    )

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


def parse_end(raw: object) -> str | int:
    return str(raw) if raw == "end" else parse_time_ms(raw)


def _position(raw: object) -> tuple[str, int, int]:
    if parts := re.fullmatch(r"([^:]+):(\d+):(\d+)", str(raw)):
        return parts[1], int(parts[2]), int(parts[3])
    raise ValueError(f"expected TOPIC:PARTITION:OFFSET, got {raw!r}")


@dataclass(frozen=True)
class RunSettings:
    """Delivery and faults"""

    guarantee: Literal["at-least-once", "exactly-once"] = setting(
        "at-least-once", "`exactly-once` writes results and offsets in one transaction."
    )
    processes: int = setting(
        1,
        "Workers of the group to run behind one port. They share the threads, the GPUs and "
        "--max-rate.",
        minimum=1,
        maximum=64,
    )
    create_topics: bool = setting(False, "Create the topics that are missing.")
    start_from: str | int = setting(
        "earliest",
        "Where to start a partition in which the group has no offset.",
        metavar="earliest|latest|TIME",
        parse=parse_start,
    )
    until: str | int | None = setting(
        None, "Label up to there, then exit.", metavar="end|TIME", parse=parse_end
    )
    must_finish: bool | None = setting(
        None,
        "Whether a stop before --until is a failure. Default: the command exits with 1, and "
        "Python's `run()` returns False.",
    )
    shadow: str | None = setting(
        None,
        "Label the same input under the group GROUP.NAME, into the topic OUTPUT_TOPIC.NAME, and "
        "write to no other topic.",
        parse=topic_name,
    )
    watch_model: bool = setting(
        False, "Load the --model folder again when it has been replaced, as SIGHUP does."
    )
    max_rate: float | None = setting(
        None, "Read at most this many records a second.", minimum=0.001
    )
    max_in_flight: int | None = setting(
        None,
        "Records of one topic that may wait for the model. Default: four batches for each that "
        "can run at once, and at least 256.",
        minimum=1,
        maximum=100_000,
    )
    commit_interval_ms: float = setting(100, "Time between commits.", minimum=1, maximum=60_000)
    drain_timeout_s: float = setting(
        25, "The process is gone this long after SIGTERM, drained or not.", minimum=1
    )
    max_attempts: int = setting(
        3, "Times that a ticket may fail alone before it is a dead letter.", minimum=1, maximum=100
    )
    inference_timeout_s: float = setting(
        120,
        "A batch that takes this long ends the process. /healthz fails at half of it.",
        minimum=1,
    )
    max_dead_letter_share: float | None = setting(
        None,
        "Stop when more than this share of the last 1,000 records (100 at least) were dead "
        "letters. Default: no limit, or 0.5 under --dlq-payload none.",
        minimum=0,
        maximum=1,
    )
    skip: tuple[tuple[str, int, int], ...] = setting(
        (),
        "Dead-letter this record without reading it.",
        metavar="TOPIC:PARTITION:OFFSET",
        parse=_position,
    )

    def __post_init__(self) -> None:
        if self.must_finish and self.until is None:
            raise UsageError("--must-finish needs --until.")


@dataclass(frozen=True)
class TelemetrySettings:
    """Metrics, probes and logs"""

    http_port: int = setting(
        9464, "Serves /metrics, /healthz and /readyz. 0 turns it off.", minimum=0, maximum=65535
    )
    http_host: str = setting(
        "127.0.0.1",
        "The address that the port binds to. `::` is every IPv4 and IPv6 address.",
        metavar="ADDRESS",
    )
    log_format: Literal["auto", "json", "text"] = setting(
        "auto", "`auto` is text on a terminal and JSON elsewhere."
    )
    log_level: Literal["debug", "info", "warning", "error"] = setting(
        "info", "The least severe level that is logged."
    )


def _field(raw: object) -> tuple[str, str]:
    if parts := re.fullmatch(r"([^.=*|]+(?:\.[^.=*|]+)*)=(.+)", str(raw)):
        return parts[1], parts[2]
    raise ValueError(f"expected PATH=label, or a head's name after the `=`, got {raw!r}")


def _mapping(raw: object) -> str:
    if not re.match(r"[^=]+=(?!.*,\s*\w+=)", str(raw)):
        raise ValueError(f"expected one LABEL=VALUE, got {raw!r}")
    return str(raw)


def desk_value(text: str) -> Any:
    """JSON, or else the text. `007` and `1.10` stay as they were written."""
    try:
        return json.loads(text, parse_float=str, parse_constant=str)
    except ValueError:
        return text


@dataclass(frozen=True)
class DeskSettings:
    """Writing labels back to the help desk"""

    desk: Literal["zendesk", "jira", "freshdesk"] | None = setting(
        None, "The help desk at --url. Default: any JSON API."
    )
    url: str | None = setting(
        None, "A ticket's address with `{id}` in it, or the --desk's.", metavar="URL", secret=True
    )
    method: Literal["PUT", "PATCH", "POST"] = setting("PUT", "How to send an update.")
    set: tuple[tuple[str, str], ...] = setting(
        (), "Set this field to the label, or to a head's.", metavar="PATH=label|HEAD", parse=_field
    )
    map: tuple[str, ...] = setting(
        (),
        "The desk's value for a label: text, JSON, or nothing to leave the field alone.",
        metavar="[PATH:]LABEL=VALUE",
        parse=_mapping,
    )
    unset_value: tuple[str, ...] = setting(
        (), "A value that no person chose, such as the default queue.", metavar="[PATH:]VALUE"
    )
    review_value: tuple[str, ...] = setting(
        (), "Write this for a label that needs review. Default: nothing.", metavar="[PATH:]VALUE"
    )
    requests_per_minute: float | None = setting(
        None, "At most. Default: half of Zendesk's or Freshdesk's limit.", minimum=1
    )
    desk_token_file: str | None = setting(
        None, "A file with the desk's token.", metavar="FILE", secret=True
    )
    desk_token: str | None = setting(None, "The token, as a variable: never a flag.", secret=True)
    desk_user: str | None = setting(None, "Sign in as this user. Default: a bearer token.")
    desk_header: str | None = setting(None, "Send the token as this header.")
    desk_client_id: str | None = setting(
        None, "Zendesk's OAuth client, whose secret is the token.", metavar="ID"
    )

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
