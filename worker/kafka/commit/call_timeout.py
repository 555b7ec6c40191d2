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
    outcome: queue.Queue[Exception | None] = queue.Queue()

    def run() -> None:
        try:
            call(timeout_s)
            outcome.put(None)
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=run, name="transaction", daemon=True).start()
    # Counted in ticks, so that time for which the whole process was frozen counts as one.
    for _ in range(int((timeout_s + _GRACE_S) / _TICK_S)):
        with contextlib.suppress(queue.Empty):
            if error := outcome.get(timeout=_TICK_S):
                raise error
            return
    raise CallTimeoutError
