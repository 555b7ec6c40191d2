"""Work runs on other threads; what follows from it runs on the loop's, so state needs no locks."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn, TypeVar

T = TypeVar("T")
GRACE_S = 3  # past its timeout, before a call is given up
_TICK_S = 0.25


class Mailbox:
    def __init__(self) -> None:
        # Not a SimpleQueue: on Python 3.11 its `get` waits for ever if a tiny timeout passes.
        self._events: queue.Queue[Callable[[], object]] = queue.Queue()

    def post(self, event: Callable[[], object]) -> None:
        """From any thread."""
        self._events.put(event)

    def fail(self, error: BaseException) -> None:
        self.post(partial(_raise, error))

    def handle(self, wait_s: float) -> None:
        """Wait up to `wait_s` for an event, then run all that have come."""
        with contextlib.suppress(queue.Empty):
            self._events.get(timeout=max(0.0, wait_s))()
        for _ in range(self._events.qsize()):
            self._events.get()()


def _raise(error: BaseException) -> NoReturn:
    raise error


class Threads:
    """Daemon threads, unlike an executor's, so that a hung one cannot keep the process alive.

    The queue has no limit of its own: callers bound what they submit.
    """

    def __init__(self, name: str, mailbox: Mailbox, count: int = 1) -> None:
        self._name = name
        self._mailbox = mailbox
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self.grow(count)

    def grow(self, count: int) -> None:
        while len(self._threads) < count:
            self._threads.append(threading.Thread(target=self._serve, name=self._name, daemon=True))
            self._threads[-1].start()

    def submit(self, work: Callable[[], T], then: Callable[[T], object]) -> None:
        """An exception from `work` is raised on the loop's thread, in place of `then`."""
        self._tasks.put(lambda: self._mailbox.post(partial(then, work())))

    def close(self, wait_s: float) -> bool:
        """Whether every thread ended in time."""
        for _ in self._threads:
            self._tasks.put(None)
        deadline = time.monotonic() + wait_s
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def _serve(self) -> None:
        while task := self._tasks.get():
            try:
                task()
            except BaseException as error:
                self._mailbox.fail(error)
            del task  # or an idle thread would keep a replaced model in memory


class Shutdown:
    def __init__(self) -> None:
        self._drain_until_s = math.inf

    def request(self, drain_s: float) -> None:
        """Reading ends now, and labelling after `drain_s`. A later request cannot extend that."""
        self._drain_until_s = min(self._drain_until_s, time.monotonic() + drain_s)

    @property
    def requested(self) -> bool:
        return self._drain_until_s < math.inf

    @property
    def overdue(self) -> bool:
        return time.monotonic() >= self._drain_until_s


class CallTimeoutError(Exception):
    """A call got no answer in time, and may still be running. Its client is of no more use."""


def call_within(call: Callable[[float], object], timeout_s: float) -> None:
    """For librdkafka, which may ignore its timeout: after a coordinator has restarted,
    `send_offsets_to_transaction` sometimes never returns (2.16)."""
    outcome: queue.Queue[list[Exception]] = queue.Queue()

    def run() -> None:
        try:
            call(timeout_s)
            outcome.put([])
        except Exception as error:
            # Its traceback leads back to `outcome`: a cycle, if the caller has stopped waiting.
            outcome.put([error.with_traceback(None)])

    threading.Thread(target=run, name="transaction", daemon=True).start()
    # Counted in ticks, so that time for which the whole process was frozen counts as one.
    for _ in range(int((timeout_s + GRACE_S) / _TICK_S)):
        with contextlib.suppress(queue.Empty):
            if errors := outcome.get(timeout=_TICK_S):
                # Held by a name here, it would form a cycle with this frame, and keep the client
                # with its threads and sockets until a garbage collection.
                raise errors.pop()
            return
    raise CallTimeoutError
