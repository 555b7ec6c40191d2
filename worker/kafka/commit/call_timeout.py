"""Calling librdkafka where it may ignore its timeout.

After a coordinator has restarted, `send_offsets_to_transaction` sometimes never returns (2.16).
"""

import contextlib
import queue
import threading
from collections.abc import Callable

_GRACE_S = 3
_TICK_S = 0.25


class CallTimeoutError(Exception):
    """A call got no answer in time, and may still be running. Its client is of no more use."""


def call_within(call: Callable[[float], object], timeout_s: float) -> None:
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
    for _ in range(int((timeout_s + _GRACE_S) / _TICK_S)):
        with contextlib.suppress(queue.Empty):
            if errors := outcome.get(timeout=_TICK_S):
                # Held by a name here, it would form a cycle with this frame, and keep the client
                # with its threads and sockets until a garbage collection.
                raise errors.pop()
            return
    raise CallTimeoutError
