"""A client's configuration: our defaults, then the user's properties, checked and kept secret."""

import logging
import os
import re
import secrets
import socket
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer

from worker.config.load import read_text
from worker.config.settings import KafkaSettings
from worker.errors import StopError, UsageError

Kind = Literal["consumer", "producer", "admin"]
KINDS: tuple[Kind, ...] = get_args(Kind)

# A test holds these tables to the installed librdkafka's own.
ALIASES = {
    "metadata.broker.list": "bootstrap.servers",
    "max.in.flight": "max.in.flight.requests.per.connection",
    "sasl.mechanisms": "sasl.mechanism",
    "sasl.oauthbearer.client.credentials.client.id": "sasl.oauthbearer.client.id",
    "sasl.oauthbearer.client.credentials.client.secret": "sasl.oauthbearer.client.secret",
    "fetch.message.max.bytes": "max.partition.fetch.bytes",
    "queue.buffering.max.ms": "linger.ms",
    "message.send.max.retries": "retries",
    "compression.codec": "compression.type",
    "request.required.acks": "acks",
    "message.timeout.ms": "delivery.timeout.ms",
    "auto.commit.enable": "enable.auto.commit",
}
_CONSUMER_ONLY = re.compile(
    r"(group|fetch|queued|offset\.store|auto|enable\.auto|max\.poll|consume|share)\..+"
    r"|partition\.assignment\.strategy|(session\.timeout|(heartbeat|coordinator\.query)\.interval)\.ms"
    r"|max\.partition\.fetch\.bytes|isolation\.level|enable\.partition\.eof|check\.crcs"
)
_PRODUCER_ONLY = re.compile(
    r"(transaction|transactional|queue|queuing|compression|batch|delivery|sticky|produce)\..+"
    r"|enable\.(idempotence|gapless\.guarantee)|(linger|request\.timeout)\.ms"
    r"|retries|acks|partitioner"
)
# confluent-kafka takes these as Python objects, and librdkafka's test hooks fake a cluster.
_NOT_FOR_USERS = re.compile(r"logger|on_\w+|.+_cb|default\.topic\.config|test\..+|ut_.+")
_SECRET = re.compile(r"password|secret|passphrase|key\.pem|jaas|oauthbearer\.config")
_PAIR = re.compile(r"\s*([A-Za-z][\w.]*)\s*[=:](.*)", re.DOTALL)  # Java's files allow a colon
_NO_SUCH_PROPERTY = "ticket.worker.no.such.property"
_secrets: set[str] = set()
# Blanking every "a" would garble the text, and give the secret away too.
_SHORTEST_SECRET = 4
# Unique to the process, so that `status` can tell which members are one worker.
CLIENT_ID = f"ticket-worker-{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"

_log = logging.getLogger("worker.kafka.librdkafka")

_BASE: dict[Kind, dict[str, Any]] = {
    "consumer": {
        "coordinator.query.interval.ms": 5000,
        "enable.auto.commit": False,
        "enable.auto.offset.store": False,
        "isolation.level": "read_committed",
        "check.crcs": True,
    },
    "producer": {"enable.idempotence": True, "partitioner": "murmur2_random"},
    # Asking about a mistyped topic must not create it.
    "admin": {"allow.auto.create.topics": False},
}
# A broker can freeze with its connections open. So ask who leads now, and do not wait a minute.
# Asking is also how a group under the classic protocol learns of an added partition.
_FAILOVER = {
    "topic.metadata.refresh.interval.ms": 5000,
    "metadata.max.age.ms": 900_000,  # librdkafka's usual one, which would shrink with the above
    "socket.timeout.ms": 15_000,
}
# After all brokers were away, librdkafka 2.16 bootstraps again, and from then on its
# send_offsets_to_transaction hangs, whatever its timeout.
_TRANSACTIONAL = {"metadata.recovery.strategy": "none"}
# Azure Event Hubs closes the connection on a request over 1,046,528 bytes, which a producer takes
# for an outage and sends again for ever.
EVENT_HUBS = re.compile(
    r"\.servicebus\.(windows\.net|usgovcloudapi\.net|chinacloudapi\.cn)\b", re.IGNORECASE
)
_EVENT_HUBS_MESSAGE_BYTES = 1_000_000
_EARLY_COMMIT = "offsets would be committed before their labels are safe, and tickets lost"
# name: (the values that are safe, what any other would do)
_GUARDED = {
    "enable.auto.commit": (("false",), _EARLY_COMMIT),
    "enable.auto.offset.store": (("false",), _EARLY_COMMIT),
    "offset.store.method": (("broker",), "the next owner of a partition could not find its offset"),
    "isolation.level": (("read_committed",), "aborted records and offsets would count as real"),
    "enable.idempotence": (("true",), "a retry could repeat or reorder labels"),
    "acks": (("all",), "a label could be lost with its broker after its ticket is committed"),
    "partitioner": (
        ("murmur2_random", "murmur2", "consistent_random", "consistent", "fnv1a_random", "fnv1a"),
        "the labels of one ticket would scatter over partitions, out of order",
    ),
}
_ALWAYS_REFUSED = {
    "auto.offset.reset": "use --start-from",
    "group.id": "use --group",
    "transactional.id": "use --guarantee exactly-once, which gives each process its own",
    "delivery.report.only.error": "a ticket is committed only once its label is confirmed",
}
_CLASSIC_PROTOCOL_ONLY = (
    "session.timeout.ms",
    "heartbeat.interval.ms",
    "partition.assignment.strategy",
    "group.protocol.type",
)
_MAX_POLL = "max.poll.interval.ms"  # librdkafka refuses one under the session timeout
_SECURITY_PREFIXES = ("security.", "sasl.", "ssl.", "https.", "enable.ssl.", "enable.sasl.")
_SPELLINGS = {"t": "true", "1": "true", "f": "false", "0": "false"}
# MSK limits new IAM connections a second, so leave a second between tries. While it has no broker,
# librdkafka bootstraps again after half of the first figure, and does not back off further.
MSK_BACKOFF = {"reconnect.backoff.ms": 2000, "reconnect.backoff.max.ms": 8000}


@dataclass(frozen=True)
class Property:
    name: str  # of its aliases, the one that we use
    value: str = field(repr=False)
    only_for: Kind | None  # from its prefix
    origin: str  # where the user wrote it, for errors


def canonical(name: str) -> str:
    # librdkafka also takes `topic.acks` for `acks`.
    if not name.startswith(("topic.metadata.", "topic.blacklist")):
        name = name.removeprefix("topic.")
    return ALIASES.get(name, name)


def kinds_taking(name: str) -> tuple[Kind, ...]:
    if _CONSUMER_ONLY.fullmatch(name):
        return ("consumer",)
    return ("producer",) if _PRODUCER_ONLY.fullmatch(name) else KINDS


def _user_properties(kafka: KafkaSettings) -> Iterator[Property]:
    """All that the user gave. A later one overrides an earlier one."""
    text = read_text(Path(kafka.kafka_config), kafka.kafka_config) if kafka.kafka_config else ""
    for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1):
        if line.strip() and not line.lstrip().startswith(("#", "!")):
            place = f"{kafka.kafka_config}, line {number}:"
            key, value = _split(line, place)
            yield _checked(key, re.sub(r"""^(["'])(.*)\1$""", r"\2", value.strip()), place)
    for item in kafka.kafka_property:
        yield _checked(*_split(item, "-X"), "-X")
    for item in kafka.kafka_secret:
        key, path = _split(item, "--kafka-secret")
        # The path stays out of errors, in case it is the secret itself.
        value = read_text(Path(path), f"the file of --kafka-secret {key}").rstrip("\r\n")
        if not value:
            raise UsageError(f"The file of --kafka-secret {key} is empty.")
        yield _checked(key, value, "--kafka-secret")


def _split(item: str, place: str) -> tuple[str, str]:
    if parts := _PAIR.fullmatch(item):
        return parts[1], parts[2]
    raise UsageError(f"{place} expected KEY=VALUE, such as security.protocol=SASL_SSL.")


def _checked(key: str, value: str, place: str) -> Property:
    origin = f"{place} {key}"
    only_for = next((kind for kind in KINDS if key.startswith(f"{kind}.")), None)
    name = canonical(key.partition(".")[2] if only_for else key)
    if _SECRET.search(name):
        keep_secret(value)
    if name in _ALWAYS_REFUSED:
        raise UsageError(f"{origin} is refused: {_ALWAYS_REFUSED[name]}.")
    if complaint := _complaint(name, value):
        if "=" in value and not _SECRET.search(name):  # it may hold a secret, which would be quoted
            complaint = "its value seems to hold another property. Give one to a line or a flag."
        raise UsageError(f"{origin}: {complaint}")
    if only_for and only_for not in kinds_taking(name):
        raise UsageError(f"{origin}: only a {kinds_taking(name)[0]} has {name}. Drop the prefix.")
    if only_for and name == "bootstrap.servers":
        raise UsageError(f"{origin} is refused: all clients share a cluster. Use --brokers.")
    if name in _GUARDED:
        safe, harm = _GUARDED[name]
        if _normal(name, value) not in safe:
            raise UsageError(f"{origin} is refused: {harm}. Leave it at {safe[0]}.")
    return Property(name, value, only_for, origin)


def _complaint(name: str, value: str) -> str | None:
    """What librdkafka has against one property. It stops at the last one, so no client starts."""
    if _NOT_FOR_USERS.fullmatch(name):
        return "this property is for programs, and cannot be set here."
    if "\0" in value or (not value.isascii() and not _is_unicode(value)):
        return "its value is not text."
    try:
        Producer({name: value, _NO_SUCH_PROPERTY: ""})
    except KafkaException as error:
        text = redact(error.args[0].str())
        if text.startswith("No such configuration property") and _NO_SUCH_PROPERTY not in text:
            return "librdkafka has no such property. Its CONFIGURATION.md lists them."
        return None if _NO_SUCH_PROPERTY in text else f"{text.rstrip('.')}."
    except (TypeError, ValueError) as error:
        return f"{redact(str(error)).rstrip('.')}."
    return None


def _is_unicode(value: str) -> bool:
    return value.encode(errors="replace").decode() == value


def keep_secret(value: str) -> None:
    if len(value) >= _SHORTEST_SECRET:
        _secrets.add(value)


def redact(text: str) -> str:
    """For text that others wrote: brokers, identity providers and librdkafka."""
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "[secret]")
    return text


def redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), None
    return True


_log.addFilter(redact_record)


def with_redacted_error(callback: Callable[[KafkaError], object], error: KafkaError) -> None:
    """Wraps a client's `error_cb`, which gets an identity provider's answers word for word."""
    text = redact(error.str())
    callback(error if text == error.str() else KafkaError(error.code(), text, error.fatal()))


def client_config(
    kind: Kind,
    kafka: KafkaSettings,
    defaults: Mapping[str, Any] = {},
    required: Mapping[str, Any] = {},
) -> dict[str, Any]:
    """The user may override `defaults`. Contradicting `required` is a UsageError.

    Of a property's aliases, both use the name that Java clients do, and so does the result.
    """
    chosen = _chosen_for(kind, list(_user_properties(kafka)))
    config: dict[str, Any] = {
        "client.id": CLIENT_ID,
        "logger": _log,
        "socket.keepalive.enable": True,
    }
    config |= {**_FAILOVER, **_BASE[kind], **defaults}
    fixed = dict(required)
    if "transactional.id" in config | fixed:
        del config["socket.timeout.ms"]  # librdkafka derives it from transaction.timeout.ms
        config = _TRANSACTIONAL | config
    if kafka.msk_iam_region:
        fixed |= msk_properties(kafka.msk_iam_region)
        config |= MSK_BACKOFF
    brokers = _brokers(kafka, chosen)
    if kind == "producer" and EVENT_HUBS.search(brokers):
        config["message.max.bytes"] = _EVENT_HUBS_MESSAGE_BYTES
    if "group.protocol" in chosen and chosen["group.protocol"].value.lower() == "consumer":
        config = {name: config[name] for name in config if name not in _CLASSIC_PROTOCOL_ONLY}
    for name, given in chosen.items():
        if name in fixed and _normal(name, given.value) != _normal(name, fixed[name]):
            raise UsageError(f"{given.origin} is refused: this command needs {name}={fixed[name]}.")
        config[name] = given.value
    config |= {"bootstrap.servers": brokers, **fixed}
    session_ms = str(config.get("session.timeout.ms")).strip()
    if _MAX_POLL in config and _MAX_POLL not in chosen and session_ms.isdecimal():
        config[_MAX_POLL] = max(config[_MAX_POLL], int(session_ms))
    if kind == "consumer" and "fetch.max.bytes" in config:
        # It limits no record that a consumer reads, but librdkafka refuses one above a fetch's.
        config["message.max.bytes"] = 1000
    if "error_cb" in config:
        config["error_cb"] = partial(with_redacted_error, config["error_cb"])
    if "debug" in chosen:
        _log.setLevel(logging.DEBUG)
    if chosen:
        _require_security_in_use(config)
        _try_together(kind, config)
    return config


def refusal(error: KafkaError) -> UsageError:
    """For an error from creating a client."""
    text = redact(error.str())
    reason = text.rpartition("Failed to create ")[2].partition(": ")[2] or text
    return UsageError(
        f"The Kafka properties cannot be used: {reason}. "
        "Check -X, --kafka-config and --kafka-secret."
    )


def _normal(name: str, value: object) -> str:
    text = str(value).strip().lower()
    return "all" if (name, text) == ("acks", "-1") else _SPELLINGS.get(text, text)


def _chosen_for(kind: Kind, properties: list[Property]) -> dict[str, Property]:
    """A prefixed property beats a plain one. With no sign-in of its own, admin is the consumer."""
    borrowed = [
        given
        for given in properties
        if (kind, given.only_for) == ("admin", "consumer")
        and given.name.startswith(_SECURITY_PREFIXES)
    ]
    plain = [p for p in properties if p.only_for is None and kind in kinds_taking(p.name)]
    own = [given for given in properties if given.only_for == kind]
    return {given.name: given for given in [*plain, *borrowed, *own]}


def _brokers(kafka: KafkaSettings, chosen: Mapping[str, Property]) -> str:
    """Providers hand out files that name the brokers, so that is allowed too."""
    if (given := chosen.get("bootstrap.servers")) is None:
        return kafka.brokers
    if kafka.brokers not in (KafkaSettings.brokers, given.value):
        raise UsageError(f"{given.origin} and --brokers name different brokers. Drop one.")
    return given.value


def _require_security_in_use(config: Mapping[str, Any]) -> None:
    """librdkafka would ignore certificates and passwords, and connect in the clear without them."""
    protocol = str(config.get("security.protocol", "plaintext")).lower()
    for layer, remedy in (("sasl", "SASL_SSL"), ("ssl", "SSL (or SASL_SSL)")):
        unused = [name for name in config if name.startswith(f"{layer}.")]
        if unused and layer not in protocol:
            raise UsageError(
                f"{unused[0]} has no effect with security.protocol={protocol.upper()}. "
                f"Set security.protocol={remedy}, or drop it."
            )


def _try_together(kind: Kind, config: Mapping[str, Any]) -> None:
    """Some values clash, or name a missing file. A client with no broker to call finds that."""
    trial = {
        name: value
        for name, value in config.items()
        # With its OAuth properties it would fetch a token.
        if not callable(value) and not name.startswith(("sasl.oauthbearer.", "bootstrap.", "debug"))
    }
    try:
        if kind == "consumer":
            Consumer({"group.id": "trial", **trial, "log_level": 0}).close()
        else:
            Producer(trial | {"log_level": 0})
    except KafkaException as error:
        raise refusal(error.args[0]) from None


def msk_properties(region: str) -> dict[str, Any]:
    """IAM sign-in, through AWS's own signer and its usual sources of credentials."""
    try:
        from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token
    except ImportError:
        raise UsageError(
            "--msk-iam-region needs AWS's signer. In the project's folder, run "
            'pip install ".[msk]".'
        ) from None

    def token(_: str) -> tuple[str, float]:
        """A token and the time, in epoch seconds, before which librdkafka asks for the next."""
        try:
            signed, expiry_ms = generate_auth_token(region)
        except Exception as error:
            raise StopError(
                f"Cannot sign in to MSK ({type(error).__name__}). Check that this process has AWS "
                "credentials: `aws sts get-caller-identity` shows them."
            ) from None
        return signed, expiry_ms / 1000

    # A client that cannot get its first token waits ten seconds, and then hides the reason.
    token("")
    return {"security.protocol": "SASL_SSL", "sasl.mechanism": "OAUTHBEARER", "oauth_cb": token}
