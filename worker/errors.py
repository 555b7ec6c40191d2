"""Errors, named for the response that they need. No message holds ticket text or a secret."""


class StopError(Exception):
    """Stop with status 1. The message names the cause and what to do about it."""

    exit_status = 1


class UsageError(StopError):
    """Stop with status 2: the call or a setting is wrong."""

    exit_status = 2


class RetryError(Exception):
    """Something that the work depends on is away. Wait, then do the same work again."""


class SlowDownError(Exception):
    """The device ran out of memory. Try again with fewer tokens."""
