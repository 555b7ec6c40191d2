"""What a long job tells its user as it goes. A command shows it, and from Python it is logged."""

import logging
from collections.abc import Iterable
from contextvars import ContextVar

_log = logging.getLogger("worker")


class Listener:
    def begin(self, stage: str, total: float | None) -> None:
        _log.info("%s", stage)

    def advance(self, amount: int) -> None:
        pass

    def warn(self, line: str) -> None:
        _log.warning("%s", line)


listener = ContextVar("listener", default=Listener())  # noqa: B039  # it has no state


def begin(stage: str, total: float | None = None) -> None:
    listener.get().begin(stage, total)


def advance(amount: int = 1) -> None:
    """In the stage that began last, from the thread that began it."""
    listener.get().advance(amount)


def warn(lines: Iterable[str]) -> None:
    for line in lines:
        listener.get().warn(line)
