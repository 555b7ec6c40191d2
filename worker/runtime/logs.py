"""Logs: JSON lines, or readable ones on a terminal. Callers add fields through `extra`."""

import contextlib
import io
import logging
import os
import select
import stat
import sys
import threading
import traceback
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import orjson

from worker.config.settings import TelemetrySettings

_STANDARD_FIELDS = vars(logging.makeLogRecord({})).keys() | {"message", "asctime"}


def places_of(stack: traceback.StackSummary) -> list[str]:
    return [f"{frame.filename}:{frame.lineno}" for frame in stack]


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    fields = {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}
    if record.exc_info and (error := record.exc_info[1]):
        fields["error"] = type(error).__name__
        fields["stack"] = places_of(traceback.extract_tb(error.__traceback__))
    return fields


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage().encode(errors="replace").decode(),
        }
        return orjson.dumps(entry | _fields(record), default=str).decode()


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {key}={value}" for key, value in _fields(record).items())
        clock = self.formatTime(record, "%H:%M:%S")
        return f"{clock} {record.levelname.lower():<7} {record.getMessage()}{fields}"


class Throttle:
    """For warnings that would repeat: lets one of a kind through every so often."""

    def __init__(self, every_s: float = 10.0) -> None:
        self._every_s = every_s
        self._quiet_until_s: dict[str, float] = {}

    def allows(self, kind: str, now: float) -> bool:
        if allowed := now >= self._quiet_until_s.get(kind, 0):
            self._quiet_until_s[kind] = now + self._every_s
        return allowed

    def filter(self, record: logging.LogRecord) -> bool:
        """librdkafka logs each failed try, many a second in an outage."""
        repeats = record.name.endswith(".librdkafka") and record.levelno >= logging.WARNING
        return not repeats or self.allows(record.getMessage().partition(" ")[0], record.created)


def logs_are_json(settings: TelemetrySettings) -> bool:
    return settings.log_format == "json" or (
        settings.log_format == "auto" and not sys.stderr.isatty()
    )


def configure_logging(settings: TelemetrySettings, **fields: object) -> None:
    """Every line gets these fields."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if logs_are_json(settings) else TextFormatter())
    handler.addFilter(Throttle())
    handler.addFilter(lambda record: vars(record).update(fields) or True)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("worker").setLevel(settings.log_level.upper())
    logging.captureWarnings(True)


_STDERR = 2
_SLOW_READER_S = 0.1


class _LossyStderr(io.FileIO):
    def __init__(self) -> None:
        super().__init__(_STDERR, "w", closefd=False)
        self.count_dropped: Callable[[int], None] = lambda _: None
        self._lock = threading.RLock()
        self._cut_line = b""  # the rest of it goes first, so that every line arrives whole
        self._unread = False

    def write(self, data: Any) -> int:
        with self._lock:
            self._cut_line = self._offer(self._cut_line)
            rest = bytes(data) if self._cut_line else self._offer(bytes(data))
            if 0 < len(rest) < len(data):
                line, end, rest = rest.partition(b"\n")
                self._cut_line = line + end
            self.count_dropped(rest.count(b"\n"))
        return len(data)

    def _offer(self, data: bytes) -> bytes:
        """What it would not take. A reader is waited for briefly, and not again until it reads."""
        while data:
            try:
                data, self._unread = data[os.write(_STDERR, data) :], False
            except BlockingIOError:
                if self._unread or not select.select([], [_STDERR], [], _SLOW_READER_S)[1]:
                    self._unread = True
                    break
            except OSError:  # the reader has gone, or the disk is full
                break
        return data


def use_lossy_stderr() -> None:
    raw, encoding = _LossyStderr(), sys.stderr.encoding
    sys.stderr = io.TextIOWrapper(raw, encoding, "backslashreplace", line_buffering=True)


def never_wait_for_reader(count_dropped: Callable[[int], None]) -> None:
    """Set on the descriptor, so that it also holds for librdkafka, engines and faulthandler."""
    if isinstance(raw := sys.stderr.buffer, _LossyStderr):
        raw.count_dropped = count_dropped
    if stat.S_ISREG(os.fstat(_STDERR).st_mode):
        return
    # Opened anew where Linux allows it, since the flag would reach all who share the stream.
    with contextlib.suppress(OSError):
        own = os.open(f"/proc/self/fd/{_STDERR}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
        os.dup2(own, _STDERR)
        os.close(own)
    if not os.isatty(_STDERR):  # a shell would be left with it
        os.set_blocking(_STDERR, False)
