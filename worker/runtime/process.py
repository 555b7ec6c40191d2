"""Running workers as processes: signals, deadlines that only an exit can keep, and --processes.

A child is a new interpreter, since neither CUDA nor librdkafka survives a fork. It is handed its
settings over a socket, and reports its health and metrics over the same one.
"""

import contextlib
import ctypes
import faulthandler
import gc
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple, NoReturn

from prometheus_client import Metric

from worker.config.settings import Settings, TelemetrySettings
from worker.engines.hardware import usable_cores
from worker.errors import DeviceError, StopError, UsageError
from worker.metrics import Metrics, combined
from worker.runtime.health import LOOP_STUCK_AFTER_S, NOT_READY, STALLED_AFTER_S, serving
from worker.runtime.logs import (
    configure_logging,
    logs_are_json,
    never_wait_for_reader,
    places_of,
    use_lossy_stderr,
)
from worker.runtime.service import UNFINISHED, Worker

_log = logging.getLogger("worker")
_WATCH_EVERY_S = 0.25
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def serve(worker: Worker, tell_parent: Callable[[StopError | None], None] | None = None) -> int:
    """The exit status. A parent is told how it ended, and shows any error itself."""
    # A thread that returns from the engine gets the GIL back in 1 ms rather than 5.
    sys.setswitchinterval(0.001)
    # Records die by reference counting. At the default of 700, those in flight keep the
    # collector walking torch's heap for nothing.
    gc.set_threshold(100_000)
    never_wait_for_reader(worker.metrics.log_lines_dropped.inc)
    status, error = 0, None
    with _Watchdog(worker).watching():
        try:
            worker.run()
        except StopError as stop:
            status, error = stop.exit_status, stop
        except Exception:
            # The formatter leaves out the error's message, which could quote a ticket.
            _log.exception("Unexpected failure. Unfinished tickets stay in their topic")
            status = 1
        if tell_parent:
            tell_parent(error)
        elif error:
            show_error(error, worker.settings.telemetry)
        if not worker.threads_ended:
            _exit(status)  # finalising Python under a thread in native code can abort
    return status


def show_error(error: StopError, telemetry: TelemetrySettings) -> int:
    """The exit status."""
    if logs_are_json(telemetry):
        _log.error("%s", error)
    else:
        print(f"ticket-worker: {error}", file=sys.stderr)
    return error.exit_status


def _exit(status: int) -> NoReturn:
    sys.stderr.flush()
    os._exit(status)


class _Watchdog:
    """Hears signals on a thread of its own: Python would run a handler only on the main one,
    which may be blocked in librdkafka."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._exit_by_s = math.inf
        self._stuck_ticks = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        signals, sender = socket.socketpair()
        signals.settimeout(_WATCH_EVERY_S)
        sender.setblocking(False)
        signal.set_wakeup_fd(sender.fileno())
        for number in SIGNALS:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        thread = threading.Thread(target=self._watch, args=[signals], name="watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(-1)
            sender.close()
            thread.join()
            signals.close()
            faulthandler.cancel_dump_traceback_later()

    def _watch(self, signals: socket.socket) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                if not (heard := signals.recv(1)):
                    return
                self._on_signal(heard[0])
            if self._worker.started:
                # An engine that hangs holding the GIL stops this thread too, but not this timer.
                limit_s = self._worker.settings.run.inference_timeout_s + 5
                faulthandler.dump_traceback_later(limit_s, exit=True, file=2)
            if time.monotonic() >= self._exit_by_s:
                _log.error("Out of time to stop. Unfinished tickets stay in their topic")
                _exit(1)
            self._watch_loop()

    def _watch_loop(self) -> None:
        """A stuck loop fails /healthz first, and ends the process after as long again."""
        stuck = self._worker.health.loop_silent_s() > LOOP_STUCK_AFTER_S
        # Counted in ticks, so that a process that was frozen has time to go on.
        self._stuck_ticks = self._stuck_ticks + 1 if stuck else 0
        if self._stuck_ticks * _WATCH_EVERY_S > LOOP_STUCK_AFTER_S and self._exit_by_s == math.inf:
            frame = sys._current_frames()[threading.main_thread().ident or 0]
            _log.error(
                "The loop is stuck. Restart the worker: unfinished tickets stay in their topic",
                extra={"stack": places_of(traceback.extract_stack(frame))},
            )
            _exit(1)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGHUP:
            self._worker.reload()
        elif number not in SIGNALS:
            return
        elif not self._worker.started:
            if must_finish := bool(self._worker.settings.run.must_finish):
                _log.error(UNFINISHED)
            _exit(int(must_finish))
        elif self._exit_by_s == math.inf:
            _log.info("Draining")
            timeout_s = self._worker.settings.run.drain_timeout_s
            self._exit_by_s = time.monotonic() + timeout_s - _WATCH_EVERY_S
            self._worker.stop()
        elif number == signal.SIGINT:
            _exit(1)  # a second Ctrl-C means now


# Finding a ticket that kills the process takes up to seven.
_MAX_RESTARTS, _RESTARTS_WITHIN_S = 10, 600
_REPORT_EVERY_S = 0.5
_TURN_S = 0.05
_PR_SET_PDEATHSIG = 1


class _Report(NamedTuple):
    metrics: list[Metric]
    problem: str | None = None
    not_ready: str | None = NOT_READY
    error: str | None = None  # that it is ending with
    error_lasts: bool = False  # a new process would meet it too


class _Child:
    def __init__(self, number: int, gpus: list[str], task: object, *, is_first: bool) -> None:
        self.number, self.report = number, _Report([])
        # A replacement that cannot start may have met an outage which the others are waiting out.
        self.is_on_trial = not is_first
        self._heard_s: float | None = None
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        env |= {"CUDA_VISIBLE_DEVICES": gpus[number % len(gpus)]} if gpus else {}
        ours, theirs = Pipe()
        command = [sys.executable, "-P", "-c", f"from {__name__} import child; child()"]
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # in the child, until it can answer them
        with theirs:
            self.process = subprocess.Popen(
                [*command, str(theirs.fileno())], env=env, pass_fds=[theirs.fileno()]
            )
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        self.listener = threading.Thread(target=self._listen, args=(ours, task), daemon=True)
        self.listener.start()

    def problem(self) -> str | None:
        if self._heard_s and (silent_s := time.monotonic() - self._heard_s) > STALLED_AFTER_S:
            return f"it has not reported for {silent_s:.0f} s"
        return self.report.problem

    def _listen(self, connection: Connection, task: object) -> None:
        with connection, contextlib.suppress(EOFError, OSError):
            connection.send(task)
            while True:
                self.report, self._heard_s = connection.recv(), time.monotonic()
                self.is_on_trial &= self.report.not_ready is not None


class Supervisor:
    """Call `run` on the main thread. `make_worker` must pickle."""

    def __init__(self, settings: Settings, make_worker: Callable[[Settings], Worker]) -> None:
        self._settings, self._make_worker = settings, make_worker
        self._gpus = _gpus() if settings.model.device in ("auto", "cuda") else []
        self._metrics = Metrics()
        self._metrics.healthy.set_function(lambda: self._problem() is None)
        self._children: list[_Child] = []
        self._ended: list[Metric] = []  # the counts of children that are gone
        self._lock = threading.Lock()  # so that a scrape counts each child once
        self._restarts_s: deque[float] = deque(maxlen=_MAX_RESTARTS)
        self._signals: deque[int] = deque()
        self._kill_at_s: float | None = None  # set once it is stopping
        self._status = 0

    def run(self) -> int:
        """The exit status."""
        never_wait_for_reader(self._metrics.log_lines_dropped.inc)
        for number in SIGNALS:
            signal.signal(number, lambda heard, _: self._signals.append(heard))
        with serving(self._settings.telemetry, self, self._problem, self._not_ready):
            numbers = range(self._settings.run.processes)
            self._children = [self._start(number, is_first=True) for number in numbers]
            while self._children:
                time.sleep(_TURN_S)
                ended = [child for child in self._children if child.process.poll() is not None]
                while self._signals:  # first, since a signal to the group may be why they ended
                    self._on_signal(self._signals.popleft())
                for child in ended:
                    self._on_end(child)
                if self._kill_at_s and time.monotonic() >= self._kill_at_s:
                    self._send(signal.SIGKILL)
        return self._status

    def collect(self) -> Iterable[Metric]:
        with self._lock:
            sources = [self._ended, *(child.report.metrics for child in self._children)]
        processes = self._settings.run.processes
        return combined([list(self._metrics.registry.collect()), *sources], processes)

    def _start(self, number: int, *, is_first: bool) -> _Child:
        task = self._make_worker, _share_of(self._settings, number)
        return _Child(number, self._gpus, task, is_first=is_first)

    def _problem(self) -> str | None:
        found = ((child.number, child.problem()) for child in self._children)
        return next((f"process {n}: {problem}" for n, problem in found if problem), None)

    def _not_ready(self) -> str | None:
        waiting = any(child.report.not_ready for child in self._children)
        unready = waiting or self._kill_at_s or not self._children
        return self._problem() or (NOT_READY if unready else None)

    def _send(self, number: int) -> None:
        for child in self._children:
            child.process.send_signal(number)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGHUP:
            self._send(number)
        elif number == signal.SIGINT and self._kill_at_s:
            self._send(signal.SIGKILL)  # a second Ctrl-C means now
        else:
            self._stop()

    def _stop(self, error: StopError | None = None) -> None:
        """Only the first error is shown, as the children tend to meet the same one."""
        if error and not self._status:
            self._status = show_error(error, self._settings.telemetry)
        if not self._kill_at_s:
            self._kill_at_s = time.monotonic() + self._settings.run.drain_timeout_s
            self._send(signal.SIGTERM)

    def _on_end(self, child: _Child) -> None:
        child.listener.join(_REPORT_EVERY_S)  # for its last report
        status, now, error = child.process.returncode, time.monotonic(), child.report.error
        how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        ending = f"Process {child.number} {how}" + (f": {error}" if error else ".")
        restarts_s, replacement = self._restarts_s, []
        if not status and (self._kill_at_s or self._settings.run.until is not None):
            pass
        elif self._kill_at_s or (child.report.error_lasts and not child.is_on_trial):
            kind = UsageError if status == UsageError.exit_status else StopError
            self._stop(kind(error or ending))
        elif len(restarts_s) == _MAX_RESTARTS and now - restarts_s[0] < _RESTARTS_WITHIN_S:
            limit = f"{_MAX_RESTARTS} were replaced within {_RESTARTS_WITHIN_S // 60} minutes"
            self._stop(StopError(f"{ending} Stopping, since {limit}. Read their last log lines."))
        else:
            _log.warning("%s Starting another", ending)
            restarts_s.append(now)
            self._metrics.process_restarts.inc()
            replacement = [self._start(child.number, is_first=False)]
        counts = [family for family in child.report.metrics if family.type != "gauge"]
        with self._lock:
            self._ended = combined([self._ended, counts])
            self._children = [other for other in self._children if other is not child] + replacement


def _share_of(settings: Settings, number: int) -> Settings:
    """The settings of one child."""
    run, count = settings.run, settings.run.processes
    threads = len(range(number, settings.model.threads or usable_cores(), count))
    return replace(
        settings,
        process=number,
        model=replace(settings.model, threads=max(1, threads)),
        run=replace(run, processes=1, max_rate=run.max_rate and run.max_rate / count),
        telemetry=replace(settings.telemetry, http_port=0),
    )


def _gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. It asks the driver, to keep torch out of the parent."""
    if (given := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return given.split(",")
    count = ctypes.c_int(0)
    with contextlib.suppress(OSError):  # no driver
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuInit(0)
        driver.cuDeviceGetCount(ctypes.byref(count))
    return list(map(str, range(count.value)))


def child() -> None:
    if sys.platform == "linux":  # which ends even a child that is stopped, or hangs with the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    use_lossy_stderr()
    parent, sending = Connection(int(sys.argv[1])), threading.Lock()
    make_worker, settings = parent.recv()
    configure_logging(settings.telemetry, process_number=settings.process)
    try:
        worker: Worker = make_worker(settings)
    except StopError as refusal:
        parent.send(_Report([], error=str(refusal), error_lasts=True))
        sys.exit(refusal.exit_status)

    def report(error: StopError | None = None) -> None:
        health, metrics = worker.health, list(worker.metrics.registry.collect())
        message = str(error) if error else None
        lasts = bool(error) and not isinstance(error, DeviceError)
        try:
            parent.send(_Report(metrics, health.problem(), health.not_ready(), message, lasts))
        except OSError:  # the parent is gone
            os._exit(1)

    def keep_reporting() -> None:
        while True:
            with sending:
                report()
            time.sleep(_REPORT_EVERY_S)

    def last_report(error: StopError | None) -> None:
        for number in SIGNALS:  # or one that came while Python ends would count as a death
            signal.signal(number, signal.SIG_IGN)
        sending.acquire()
        report(error)

    threading.Thread(target=keep_reporting, name="report", daemon=True).start()
    sys.exit(serve(worker, last_report))
