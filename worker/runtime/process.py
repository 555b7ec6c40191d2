"""Running a worker as a process: signals, and the deadlines that only an exit can keep."""

import faulthandler
import logging
import math
import os
import signal
import sys
import threading
import time
from typing import NoReturn

from worker.errors import StopError
from worker.service import Worker
from worker.telemetry.logs import logs_are_json

_log = logging.getLogger("worker")
_WATCH_EVERY_S = 0.25


def serve(worker: Worker) -> int:
    """The exit status."""
    # A thread that returns from the engine gets the GIL back in 1 ms rather than 5.
    sys.setswitchinterval(0.001)
    with _Watchdog(worker) as watchdog:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, watchdog.on_stop_signal)
        if hasattr(signal, "SIGHUP"):
            signal.signal(signal.SIGHUP, lambda *_: worker.reload())
        status = _run(worker)
        if not worker.threads_ended:
            _exit(status)  # finalising Python under a thread in native code can abort
    return status


def _run(worker: Worker) -> int:
    try:
        worker.run()
    except StopError as error:
        if logs_are_json(worker.settings.telemetry):
            _log.error("%s", error)
        else:
            print(f"ticket-worker: {error}", file=sys.stderr)
        return error.exit_status
    except Exception:
        # The formatter leaves out the error's message, which could quote a ticket.
        _log.exception("Unexpected failure. Unfinished tickets stay in their topic")
        return 1
    return 0


def _exit(status: int) -> NoReturn:
    sys.stderr.flush()
    os._exit(status)


class _Watchdog:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._exit_by_s = math.inf
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> "_Watchdog":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

    def on_stop_signal(self, number: int, _: object) -> None:
        if not self._worker.started:
            os._exit(0)
        if number == signal.SIGINT and self._exit_by_s < math.inf:
            os._exit(1)  # a second Ctrl-C means now
        timeout_s = self._worker.settings.run.drain_timeout_s
        self._exit_by_s = min(self._exit_by_s, time.monotonic() + timeout_s - _WATCH_EVERY_S)
        self._worker.stop()

    def _watch(self) -> None:
        announced = False
        while not self._done.wait(_WATCH_EVERY_S):
            if self._worker.started:
                # An engine that hangs holding the GIL stops this thread too, but not this timer.
                limit_s = self._worker.settings.run.inference_timeout_s + 5
                faulthandler.dump_traceback_later(limit_s, exit=True, file=2)
            if self._exit_by_s < math.inf and not announced:
                announced = True
                _log.info("Draining")
            if time.monotonic() >= self._exit_by_s:
                _log.error("Out of time to stop. Unfinished tickets stay in their topic")
                _exit(1)
