"""Dead letters: the original record, with headers that say why it has no label."""

import hashlib
import json
import re
from typing import Any, NamedTuple

from worker.config.settings import MessageSettings
from worker.core.records import Headers, Payload, Record, Rejection
from worker.errors import RefusalError, StopError
from worker.messages import jsonvalue

DEAD_LETTER_SCHEMA = 1
_PREFIX = "dlq."
# Upper bounds on Kafka's framing: a batch's and record's own fields, and two varints a header.
_RECORD_OVERHEAD_BYTES = 128
_HEADER_OVERHEAD_BYTES = 10
_MAX_DETAIL_CHARS = 1000
# librdkafka cannot read a record with over 100,000 headers, and the worker adds some.
MAX_HEADERS = 99_000
_CUT, _HEADERS_DROPPED = ("dlq.truncated", b"true"), ("dlq.headers_dropped", b"true")
_REPLAY_PREFIX = "replay."
_REPLAY_COUNT = _REPLAY_PREFIX + "count"
_EXPORT_MARK, _EXPORT_VERSION = "dead_letter_export", 1
_EXPORT_OPENING = re.compile(rb'\{\s*"%s"' % _EXPORT_MARK.encode())
_EXPORT_MAX_DEPTH = 250


class DeadLetterWriter:
    def __init__(self, settings: MessageSettings, group: str) -> None:
        self._keeps_payload = settings.dlq_payload == "full"
        self._group = group

    def letter(
        self,
        record: Record,
        rejection: Rejection,
        max_bytes: int,
        digest: str | None = None,
        attempts: int = 0,
    ) -> Payload:
        """`max_bytes` is the topic's limit for a whole record. A larger copy is cut to fit."""
        facts = {
            "schema": DEAD_LETTER_SCHEMA,
            "stage": rejection.stage,
            "reason": rejection.reason,
            "detail": rejection.detail[:_MAX_DETAIL_CHARS],
            "topic": record.topic,
            "partition": record.partition,
            "offset": record.offset,
            "timestamp_ms": record.timestamp_ms,
            "group": self._group,
            "id": rejection.id,
            "model": digest,
            "attempts": attempts,
        }
        ours: Headers = [
            (_PREFIX + name, str(fact).encode(errors="replace"))
            for name, fact in facts.items()
            if fact is not None
        ]
        if not self._keeps_payload:
            return None, None, [*ours, ("dlq.payload", b"none")]
        theirs = [header for header in record.headers or () if not header[0].startswith(_PREFIX)]
        if record.headers_dropped or len(theirs) > MAX_HEADERS:
            theirs, ours = [], [*ours, _HEADERS_DROPPED]
        whole = record.key, record.value, theirs + ours
        return whole if record_bytes(*whole) <= max_bytes else _cut(record, theirs, ours, max_bytes)


def _cut(record: Record, theirs: Headers, ours: Headers, max_bytes: int) -> Payload:
    """Gives up the end of the value first, then the original headers, then the key's end."""
    headers = [*theirs, *ours, _CUT]
    if theirs and record_bytes(record.key, None, headers) > max_bytes:
        headers = [*ours, _CUT, _HEADERS_DROPPED]
    key = record.key and record.key[: max(0, max_bytes - record_bytes(None, None, headers))]
    room = max(0, max_bytes - record_bytes(key, None, headers))
    return key, record.value and record.value[:room], headers


def record_bytes(key: bytes | None, value: bytes | None, headers: Headers | None) -> int:
    """No less than a broker counts for this record, alone in a batch and uncompressed."""
    of_headers = sum(
        len(name.encode()) + len(content or b"") + _HEADER_OVERHEAD_BYTES
        for name, content in headers or ()
    )
    return _RECORD_OVERHEAD_BYTES + len(key or b"") + len(value or b"") + of_headers


class Origin(NamedTuple):
    """Where a version of a ticket was first published."""

    topic: str
    partition: int
    offset: int
    timestamp_ms: int

    def is_after(self, other: "Origin") -> bool:
        if self[:2] == other[:2]:
            return self.offset > other.offset
        return self.timestamp_ms > other.timestamp_ms


def first_origin(headers: Headers | None) -> Origin | None:
    """Of a record that is replayed or exported. None for any other."""
    found = dict(headers or ())
    topic, *numbers = (
        (found.get(_REPLAY_PREFIX + name) or b"").decode(errors="replace")
        for name in Origin._fields
    )
    return Origin(topic, *(_number(text) or 0 for text in numbers)) if topic else None


class DeadLetter:
    def __init__(self, record: Record) -> None:
        self.record, self.place = record, record.place
        texts = {
            name: (content or b"").decode(errors="replace")
            for name, content in record.headers or ()
            if name.startswith((_PREFIX, _REPLAY_PREFIX))
        }
        self.facts = {n.removeprefix(_PREFIX): t for n, t in texts.items() if n.startswith(_PREFIX)}
        self.reason = self.facts.get("reason", "unknown")
        self.replays = _number(texts.get(_REPLAY_COUNT)) or 0
        if (_number(self.facts.get("schema")) or 0) > DEAD_LETTER_SCHEMA:
            raise StopError(
                f"The dead letter at {self.place} is from a newer release. Upgrade ticket-worker."
            )

    @property
    def defect(self) -> str | None:
        """Why this is no copy of its original, if it is not."""
        if "reason" not in self.facts:
            return "not a dead letter"
        if self.reason.startswith("desk_"):
            return "a label from write-back, not a ticket"
        if self.facts.get("payload") == "none":
            return "written with --dlq-payload none"
        return "cut to fit the topic" if "truncated" in self.facts else None

    def summary(self) -> dict[str, Any]:
        """Everything but the payload."""
        origin = {name: self.facts.get(name) for name in Origin._fields}
        return {
            "letter": self.place,
            "timestamp_ms": self.record.timestamp_ms,
            "id": self.facts.get("id"),
            "stage": self.facts.get("stage"),
            "reason": self.reason,
            "detail": self.facts.get("detail"),
            "source": {n: text if n == "topic" else _number(text) for n, text in origin.items()},
            "group": self.facts.get("group"),
            "replays": self.replays,
            "whole": self.defect is None,
        }

    def replay_headers(self) -> Headers:
        """The original headers, where the ticket first came from, and the count of replays."""
        headers = [
            (name, content)
            for name, content in self.record.headers or ()
            if not name.startswith(_PREFIX) and name != _REPLAY_COUNT
        ]
        if not self.replays:
            known = [name for name in Origin._fields if name in self.facts]
            headers += [(_REPLAY_PREFIX + name, self.facts[name].encode()) for name in known]
        return [*headers, (_REPLAY_COUNT, str(self.replays + 1).encode())]

    def exported(self) -> bytes:
        """A line that a person can fix, in which a byte that is not UTF-8 is written \\udcXX."""
        entry = {
            _EXPORT_MARK: _EXPORT_VERSION,
            **{name: self.facts.get(name) for name in ("id", "reason", "detail")},
            "key": _text(self.record.key),
            "headers": [[name, _text(content)] for name, content in self.replay_headers()],
            "value": _text(self.record.value),
        }
        return json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"

    def fingerprint(self, target: str) -> bytes:
        """Equal for the two letters that one record can leave after a crash. Stored in Kafka."""
        origin = [self.facts.get(name, "") for name in Origin._fields]
        names = [target, *(origin if "offset" in self.facts else [self.place])]
        digest = hashlib.sha256()
        for part in [*map(str.encode, names), self.record.key or b"", self.record.value or b""]:
            digest.update(b"%d:%b" % (len(part), part))
        return digest.hexdigest()[:32].encode()


def read_exported(line: bytes) -> Payload | None:
    """None for any other line. Its `value` may have become an object. Raises ValueError."""
    if _EXPORT_MARK.encode() not in line:
        return None
    try:
        entry = jsonvalue.parse(line, _EXPORT_MAX_DEPTH)
    except RefusalError as refusal:
        if not _EXPORT_OPENING.match(line):
            return None
        cause = refusal.detail.partition(";")[0].removeprefix("The value ")
        raise ValueError(f"{cause}. Fix that line") from None
    if not isinstance(entry, dict) or _EXPORT_MARK not in entry:
        return None
    if entry[_EXPORT_MARK] != _EXPORT_VERSION:
        raise ValueError("was exported by a newer release. Upgrade ticket-worker")
    try:
        headers = [(name.encode().decode(), _bytes(own)) for name, own in entry.get("headers", [])]
        return _bytes(entry.get("key")), _bytes(entry["value"]), headers or None
    except (AttributeError, KeyError, TypeError, ValueError):
        needed = "a `value` of whole characters, and `headers` as [name, text] pairs"
        raise ValueError(f"needs {needed}. Fix that line") from None


def _text(data: bytes | None) -> str | None:
    return None if data is None else data.decode(errors="surrogateescape")


def _bytes(value: Any) -> bytes | None:
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    return None if value is None else jsonvalue.dump(value)


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdecimal() and len(text) < 19 else None
