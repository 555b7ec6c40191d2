"""What a command asks of the cluster before it starts, and what its refusals mean."""

import contextlib
import logging
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property
from itertools import chain, product
from typing import TypeVar

from confluent_kafka import (
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import (
    AdminClient,
    ClusterMetadata,
    ConfigResource,
    NewTopic,
    TopicMetadata,
)

from worker.config.settings import USUAL_CORRECTIONS_TOPIC, KafkaSettings
from worker.errors import StopError
from worker.kafka.client.config import client_config, redact, refusal

T = TypeVar("T")
_log = logging.getLogger(__name__)

# A record is more than its value: a key, headers and, in a dead letter, our own headers.
INPUT_HEADROOM_BYTES = 64 << 10
DEAD_LETTER_HEADROOM_BYTES = 128 << 10
MAX_MESSAGE_BYTES = 1_000_000_000  # librdkafka's own limit

REQUEST_TIMEOUT_S = 15
_KAFKA_DEFAULT_MESSAGE_BYTES = 1_048_588
_DAY_MS = 24 * 3600 * 1000
ERASABLE = {
    "cleanup.policy": "compact,delete",
    "max.compaction.lag.ms": str(_DAY_MS),  # or a quiet topic might never be compacted
    "delete.retention.ms": str(7 * _DAY_MS),  # so that a late reader still sees the tombstone
}
FOR_GOOD = {"cleanup.policy": "compact", "retention.ms": "-1"}
CORRECTIONS = ERASABLE | FOR_GOOD
# Hosted services keep some settings to themselves, as MSK Serverless does the first. What to leave
# out is tried in every combination, the last list's first.
_MAY_BE_REFUSED: tuple[list[Sequence[str]], ...] = (
    [(), ["min.insync.replicas"]],
    [(), ["max.compaction.lag.ms", "delete.retention.ms"], [*ERASABLE]],
)
_SEE_ACLS = "docs/security.md lists the least ACLs."
_NOT_ALLOWED = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "use a topic. It needs Read on the input topics and "
    "Write on the output, dead-letter and routed topics",
    KafkaError.GROUP_AUTHORIZATION_FAILED: "use the consumer group. It needs Read on the group",
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED: "use its transactional ID. It needs Write "
    "on the transactional IDs that start with the group's name",
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: "produce idempotently. It needs Write on the output "
    "topic, and before Kafka 2.8 IdempotentWrite on the cluster",
}
_SIGN_IN_ERRORS = (
    KafkaError._AUTHENTICATION,
    KafkaError.SASL_AUTHENTICATION_FAILED,
    KafkaError.UNSUPPORTED_SASL_MECHANISM,
)
# librdkafka reports a broker or identity provider that is merely away under the same codes.
_CONNECTION_LOST = re.compile(r"Local: |Disconnected|Connection reset|timed out", re.IGNORECASE)
# Amazon MSK reports its limit on new connections as a failed sign-in.
_THROTTLED = re.compile("Too many connects")
_THROTTLED_PATIENCE_S = 300
# These end one connection's session. A new connection signs in with fresh credentials.
_SESSION_ENDED = re.compile("Session too short|Cannot change principals during re-authentication")
_SETTING_REFUSED = (
    KafkaError.INVALID_CONFIG,
    KafkaError.INVALID_REQUEST,
    KafkaError.POLICY_VIOLATION,
)
# A leader is moving, or a broker that has just started has yet to load its groups.
_NOT_YET = (
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
)
_NOT_YET_PATIENCE_S = 30
# OAuth's own error codes. librdkafka passes on the body of a refusal, and not its HTTP status.
_TOKEN_REFUSED = re.compile(r"invalid_(client|grant|scope|request)|unauthorized|access_denied")
_CERTIFICATE_REFUSED = re.compile(r"alert (bad certificate|certificate \w+|unknown ca)")


def explain(error: KafkaError) -> StopError | None:
    """The message for an error that retrying cannot fix; None for any other."""
    text = _text(error)
    if error.code() in _NOT_ALLOWED:
        denied = _NOT_ALLOWED[error.code()]
        return StopError(f"Kafka does not let this user {denied} ({text}). {_SEE_ACLS}")
    if error.code() in _SIGN_IN_ERRORS and _is_sign_in_refused(text):
        return StopError(
            f"Signing in to Kafka failed ({text}). Check sasl.mechanism and the credentials."
        )
    if "certificate verify failed" in text:
        return StopError(
            f"The broker's certificate is not trusted ({text}). Set ssl.ca.location to its CA, "
            "and call the broker by a name that the certificate holds."
        )
    if _CERTIFICATE_REFUSED.search(text):
        return StopError(
            f"The broker wants a client certificate that it trusts ({text}). "
            "Check ssl.certificate.location and ssl.key.location."
        )
    return None


def _is_sign_in_refused(text: str) -> bool:
    if "Failed to acquire SASL OAUTHBEARER token" in text:
        return bool(_TOKEN_REFUSED.search(text))
    return not any(cause.search(text) for cause in (_CONNECTION_LOST, _THROTTLED, _SESSION_ENDED))


def _text(error: KafkaError) -> str:
    return re.sub(r" \(after \d+ms in state .*", "", " ".join(redact(error.str()).split()))


def failure(error: KafkaError, doing: str, remedy: str = "") -> StopError:
    if error.code() == KafkaError._INVALID_ARG:
        return refusal(error)
    return explain(error) or StopError(f"Cannot {doing}: {_text(error)}. {remedy}".strip())


@contextlib.contextmanager
def stopping(doing: str, remedy: str = "") -> Iterator[None]:
    """Turns a client's exception into a StopError that says what could not be done."""
    try:
        yield
    except KafkaException as failed:
        raise failure(failed.args[0], doing, remedy) from None


def ask(doing: str, call: Callable[[], T]) -> T:
    """The call's result, once Kafka is ready for it, or a StopError that says what failed."""
    deadline = time.monotonic() + _NOT_YET_PATIENCE_S
    while True:
        try:
            return call()
        except TimeoutError:
            raise StopError(f"Cannot {doing}: Kafka gave no answer in time.") from None
        except KafkaException as failed:
            if failed.args[0].code() not in _NOT_YET or time.monotonic() > deadline:
                raise failure(failed.args[0], doing) from None
        time.sleep(0.1)


class Cluster:
    def __init__(self, kafka: KafkaSettings) -> None:
        self.kafka = kafka
        self._errors = errors = deque[KafkaError](maxlen=32)
        # librdkafka would log each failed try. `connect` says it once instead.
        defaults = {"error_cb": errors.append, "log_level": 2, "reconnect.backoff.max.ms": 1000}
        config = client_config("admin", kafka, defaults)
        self.brokers: str = config["bootstrap.servers"]
        self.protocol = str(config.get("security.protocol", "plaintext")).upper()
        with stopping("start a Kafka client"):
            self.admin = AdminClient(config)

    @cached_property
    def metadata(self) -> ClusterMetadata:
        """The brokers and the cluster's ID, as of the first contact, which also signs in."""
        deadline = time.monotonic() + self.kafka.connect_timeout_s
        timeout_s, throttled = 0.25, False
        while (left_s := deadline - time.monotonic()) > 0:
            try:
                # Naming a topic spares a large cluster from listing them all.
                return self.admin.list_topics(self.kafka.output_topic, min(timeout_s, left_s))
            except KafkaException:
                self._raise_if_refused()
                timeout_s = min(timeout_s * 2, 4)
            if not throttled and any(_THROTTLED.search(error.str()) for error in self._errors):
                # Exiting would only add a restarted worker's connections to the others'.
                throttled, deadline = True, deadline + _THROTTLED_PATIENCE_S
                _log.warning("Kafka is limiting new connections; backing off")
        raise self._unreachable()

    def connect(self) -> None:
        _ = self.metadata

    @property
    def is_embedded(self) -> bool:
        """librdkafka's own cluster never answers a request for a topic's settings or ID."""
        return (self.metadata.cluster_id or "").startswith("mockCluster")

    def require_topics(self, names: Iterable[str]) -> None:
        if missing := self.missing(names):
            raise StopError(
                f"Kafka at {self.brokers} has no topic {', '.join(missing)}. Check the name, "
                "create it, or start the worker with --create-topics."
            )

    def create_topics(self, inputs: Sequence[str], max_value_bytes: int) -> None:
        """Those that are missing of the input, output and dead-letter topics.

        Only labels are compacted. The others may have no key, or share one with another ticket.
        """
        configs = dict.fromkeys(inputs, sized(max_value_bytes, INPUT_HEADROOM_BYTES))
        if USUAL_CORRECTIONS_TOPIC in inputs:  # as for `send --to`
            configs[USUAL_CORRECTIONS_TOPIC] = CORRECTIONS
        # A label can carry fields copied from its ticket, so it gets a dead letter's room.
        configs[self.kafka.output_topic] = sized(max_value_bytes) | ERASABLE
        if self.kafka.writes_dead_letters:
            configs[self.kafka.dlq_topic] = sized(max_value_bytes)
        self.create(configs)

    def create(self, configs: Mapping[str, dict[str, str]], partitions: int = 0) -> None:
        """Those of these topics that are missing, each with its settings."""
        for name in (missing := self.missing(configs)):
            self._create(name, configs[name], partitions or self.kafka.topic_partitions)
        # Brokers learn of a new topic a moment after the controller has made it.
        deadline = time.monotonic() + REQUEST_TIMEOUT_S
        for name in missing:
            while not _has_leaders(self.describe(name)):
                if time.monotonic() > deadline:
                    raise StopError(f"The new topic {name} has no leader yet. Check the brokers.")
                time.sleep(0.05)

    def partitions(self, topic: str) -> list[int]:
        described = self.describe(topic)
        if described is None:
            self.require_topics([topic])
            return self.partitions(topic)
        return sorted(described.partitions)

    def max_message_bytes(self, topic: str) -> int | None:
        value = self.topic_config(topic).get("max.message.bytes")
        return int(value) if value else None

    def is_compacted(self, topic: str) -> bool:
        return "compact" in self.topic_config(topic).get("cleanup.policy", "")

    def topic_config(self, topic: str) -> dict[str, str]:
        """Empty where it cannot be read: DescribeConfigs is not among the least ACLs."""
        if self.is_embedded:
            return {}
        resource = ConfigResource(ConfigResource.Type.TOPIC, topic)
        try:
            entries = self.admin.describe_configs([resource], request_timeout=5)[resource].result()
        except KafkaException:
            return {}
        return {name: entry.value for name, entry in entries.items()}

    def describe(self, topic: str) -> TopicMetadata | None:
        """None if there is no such topic."""
        self.connect()
        try:
            found: TopicMetadata = self.admin.list_topics(topic, REQUEST_TIMEOUT_S).topics[topic]
        except KafkaException:
            self._raise_if_refused()
            raise self._unreachable() from None
        if found.error is None or found.error.code() == KafkaError.LEADER_NOT_AVAILABLE:
            return found
        if found.error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
            return None
        if found.error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            raise StopError(
                f"Kafka does not let this user see the topic {topic}. Grant Read on an input "
                f"topic, Write on the others, and Create for --create-topics. {_SEE_ACLS}"
            )
        raise failure(found.error, f"use the topic {topic}")

    def ask_offsets(
        self, group: str, places: list[TopicPartition] | None = None, timeout_s: float = 10
    ) -> Future[ConsumerGroupTopicPartitions]:
        asked = [ConsumerGroupTopicPartitions(group, places)]
        return self.admin.list_consumer_group_offsets(asked, request_timeout=timeout_s)[group]

    def group_offsets(self) -> list[TopicPartition]:
        group = self.kafka.group
        doing = f"read the offsets of {group}"
        answer = ask(doing, lambda: self.ask_offsets(group).result(REQUEST_TIMEOUT_S))
        return answer.topic_partitions or []

    def missing(self, names: Iterable[str]) -> list[str]:
        return [name for name in dict.fromkeys(names) if self.describe(name) is None]

    def _create(self, name: str, config: dict[str, str], partitions: int) -> None:
        copies = self.kafka.topic_replication or min(3, len(self.metadata.brokers))

        # Kafka's default of 1 would let `acks=all` mean one broker.
        wanted = config | {"min.insync.replicas": "2"} if copies >= 3 else config
        for unwanted in product(*_MAY_BE_REFUSED):
            left_out = [setting for setting in chain(*unwanted) if setting in wanted]
            config = {setting: wanted[setting] for setting in wanted.keys() - left_out}
            topic = NewTopic(name, partitions, copies, config=config)
            request = self.admin.create_topics([topic], request_timeout=REQUEST_TIMEOUT_S)[name]
            error = failed.args[0] if (failed := request.exception()) else None
            if not error or error.code() not in _SETTING_REFUSED:
                break
        if error and error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            raise StopError(
                f"Kafka does not let this user create the topic {name}. Grant Create on it, or "
                "have it created and drop --create-topics."
            )
        if error and error.code() != KafkaError.TOPIC_ALREADY_EXISTS:  # as by another replica
            raise failure(error, f"create the topic {name}")
        if left_out:
            _log.warning("Created %s without %s, which Kafka refused", name, ", ".join(left_out))

    def _raise_if_refused(self) -> None:
        self.admin.poll(0)
        for error in self._errors.copy():  # another thread's poll may add to them
            if stop := explain(error):
                raise stop from None

    def _unreachable(self) -> StopError:
        causes = [_text(e) for e in self._errors.copy() if e.code() != KafkaError._ALL_BROKERS_DOWN]
        cause = causes[-1] if causes else "no answer"
        if "OAUTHBEARER token" in cause:
            remedy = "Check sasl.oauthbearer.token.endpoint.url and the client's credentials"
        elif _THROTTLED.search(cause):
            remedy = "Start fewer workers at once, or use larger brokers"
        elif re.search(r"Connection refused|Failed to resolve|No route", cause):
            remedy = "Check --brokers, and that Kafka runs there (`make kafka` starts one)"
        else:
            remedy = f"Check --brokers, and that the port speaks security.protocol={self.protocol}"
        return StopError(f"Cannot reach Kafka at {self.brokers} ({cause}). {remedy}.")


def sized(value_bytes: int, headroom_bytes: int = DEAD_LETTER_HEADROOM_BYTES) -> dict[str, str]:
    message_bytes = max(value_bytes + headroom_bytes, _KAFKA_DEFAULT_MESSAGE_BYTES)
    return {"max.message.bytes": str(message_bytes)}


def _has_leaders(topic: TopicMetadata | None) -> bool:
    partitions = topic.partitions.values() if topic else ()
    return bool(partitions) and all(partition.leader >= 0 for partition in partitions)


@contextlib.contextmanager
def embedded_cluster(topics: Iterable[str]) -> Iterator[str]:
    """Yields the address of librdkafka's in-process cluster, which proves no guarantee.

    It keeps only the last 5 MiB of a partition, so pace what you send.
    """
    host = Producer({"test.mock.num.brokers": 1, "log_level": 3})
    for topic in topics:
        host.list_topics(topic, 10)  # asking for a topic creates it
    (broker,) = host.list_topics(timeout=10).brokers.values()
    try:
        yield f"{broker.host}:{broker.port}"
    finally:
        host.close()
