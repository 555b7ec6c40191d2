"""Errors, named for the response that they need. No message holds ticket text or a secret."""

import traceback
from collections.abc import Sequence


class StopError(Exception):
    """Stop with status 1. The message names the cause and what to do about it."""

    exit_status = 1


class UsageError(StopError):
    """Stop with status 2: the call or a setting is wrong."""

    exit_status = 2


class DeviceError(StopError):
    """Stop with status 1. A new process may do better."""


class RetryError(Exception):
    """Something that the work depends on is away. Wait, then do the same work again."""


class StalledError(RetryError):
    """It answers, but wrongly. Wait as for an outage, and be unhealthy if it lasts."""


class SlowDownError(Exception):
    """The device ran out of memory. Try again with fewer tokens."""


class RefusalError(Exception):
    """One record cannot be read. The decoder turns this into a Rejection, and goes on."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason, self.detail = reason, detail


def describe_without_text(error: BaseException) -> str:
    """An error's type and place. Its message may quote a ticket, so that is left out."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" in {frames[-1].name}, line {frames[-1].lineno}" if frames else ""
    return type(error).__name__ + place


def first_few(items: Sequence[object], most: int) -> str:
    return ", ".join(map(str, items[:most])) + (" and more" if len(items) > most else "")
