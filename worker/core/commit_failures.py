"""Streaks of refused commits, which make a worker unhealthy and then stop it."""

from typing import NamedTuple

UNHEALTHY_AFTER_S = 10.0  # longer than a rebalance refuses commits for
STOP_AFTER_S = 120.0
# Longer than a transaction can hang. After it nothing is being tried, or Kafka is away.
_FORGET_AFTER_S = 30.0


class _Streak(NamedTuple):
    first_s: float
    last_s: float
    cause: str


class CommitFailures:
    def __init__(self) -> None:
        self._streaks: dict[str, _Streak] = {}

    def refused(self, topic: str, cause: str, now: float) -> float:
        """For how many seconds this topic's commits have been refused."""
        streak = self._ongoing(now).get(topic)
        first_s = streak.first_s if streak else now
        self._streaks[topic] = _Streak(first_s, now, cause)
        return now - first_s

    def committed(self, topic: str) -> None:
        self._streaks.pop(topic, None)

    def problem(self, now: float) -> str | None:
        for topic, (first_s, last_s, cause) in self._ongoing(now).items():
            if last_s - first_s >= UNHEALTHY_AFTER_S:
                return f"commits for {topic} have failed for {now - first_s:.0f} s ({cause})"
        return None

    def _ongoing(self, now: float) -> dict[str, _Streak]:
        streaks = self._streaks.copy()  # probes read it from another thread
        return {topic: s for topic, s in streaks.items() if now - s.last_s < _FORGET_AFTER_S}
