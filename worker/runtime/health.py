"""Whether the loop, the device and commits are moving, and the server that says so.

A broker that is away is not ill health.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from worker.config.settings import TelemetrySettings
from worker.core.commit_failures import CommitFailures
from worker.core.records import Job
from worker.core.scheduler import MicroBatch
from worker.errors import StopError

# Longer than any wait inside a rebalance.
LOOP_STUCK_AFTER_S = 60.0
STALLED_AFTER_S = 10.0
_MAY_BE_HANGING_AFTER_S = 0.5
NOT_READY = "the worker is starting or stopping"


@dataclass
class Work:
    started_s: float
    batch: MicroBatch[Job] | None
    stall: tuple[float, str] | None = None  # since when a fault, not an outage, has held it up


class Health:
    def __init__(self, inference_timeout_s: float) -> None:
        self.ready = False
        self.commit_failures = CommitFailures()
        self._inference_timeout_s = inference_timeout_s
        self._beat_s: float | None = None
        self._work: dict[int, Work] = {}  # by thread

    def beat(self) -> None:
        self._beat_s = time.monotonic()

    @contextlib.contextmanager
    def working(self, batch: MicroBatch[Job] | None = None) -> Iterator[Work]:
        """Holds a batch, or other work such as tokenizing, to a batch's time limit."""
        work = self._work[threading.get_ident()] = Work(time.monotonic(), batch)
        try:
            yield work
        finally:
            del self._work[threading.get_ident()]

    def longest_batch_s(self) -> float:
        now = time.monotonic()
        return now - min((work.started_s for work in self._work.copy().values()), default=now)

    def maybe_hanging(self) -> list[MicroBatch[Job]]:
        before_s = time.monotonic() - _MAY_BE_HANGING_AFTER_S
        return [w.batch for w in self._work.copy().values() if w.batch and w.started_s < before_s]

    def loop_silent_s(self) -> float:
        return time.monotonic() - self._beat_s if self._beat_s else 0.0

    def problem(self) -> str | None:
        if (running_s := self.longest_batch_s()) > self._inference_timeout_s / 2:
            return f"a batch has been running for {running_s:.0f} s"
        if (silent_s := self.loop_silent_s()) > LOOP_STUCK_AFTER_S:
            return f"the loop has not turned for {silent_s:.0f} s"
        for since_s, cause in filter(None, [work.stall for work in self._work.copy().values()]):
            if (stalled_s := time.monotonic() - since_s) >= STALLED_AFTER_S:
                return f"decoding has been stalled for {stalled_s:.0f} s: {cause}"
        return self.commit_failures.problem(time.monotonic())

    def not_ready(self) -> str | None:
        return self.problem() if self.ready else NOT_READY


Probe = Callable[[], str | None]  # what is wrong, or None
_ALL_ADDRESSES = "::"


class TelemetryServer(ThreadingTCPServer):
    """Not an HTTPServer, which asks DNS for this host's name and may wait long for it."""

    allow_reuse_address = daemon_threads = True

    def __init__(
        self, host: str, port: int, registry: Collector, health: Probe, readiness: Probe
    ) -> None:
        self.registry = registry
        self.probes = {"/healthz": health, "/readyz": readiness}
        if host == _ALL_ADDRESSES and not socket.has_dualstack_ipv6():
            host = "0.0.0.0"  # a kernel without IPv6
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise StopError(
                f"Cannot serve metrics on {host}:{port} ({error.strerror}). Choose another "
                "--http-port or --http-host, or turn it off with --http-port 0."
            ) from None
        threading.Thread(target=self.serve_forever, args=(0.2,), name="http", daemon=True).start()

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        super().server_bind()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: object, client_address: object) -> None:
        """A client that hangs up is no news, and a traceback would break the JSON log."""


def serving(
    settings: TelemetrySettings, registry: Collector, health: Probe, readiness: Probe
) -> contextlib.AbstractContextManager[object]:
    if not settings.http_port:
        return contextlib.nullcontext()
    address = settings.http_host, settings.http_port
    return contextlib.closing(TelemetryServer(*address, registry, health, readiness))


class _Handler(BaseHTTPRequestHandler):
    server: TelemetryServer
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        status, body, content_type = 404, b"Try /metrics, /healthz or /readyz.\n", "text/plain"
        if path == "/metrics":
            encode, content_type = choose_encoder(self.headers.get("Accept", ""))
            status, body = 200, encode(self.server.registry)
        elif path in self.server.probes:
            problem = self.server.probes[path]()
            status, body = 503 if problem else 200, f"{problem or 'ok'}\n".encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        pass
