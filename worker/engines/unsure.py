"""Tickets that a model is unsure of. A sure score hides an error that an unsure one shows.

No fixed text is a close call for every model, so these are searched for: halves of texts that get
different labels are joined, and the least sure results are joined again.
"""

import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from worker.models.scores import Scores

UNSURE_TICKETS = 3
SEED_TEXTS = (
    "It's fine I guess, not quite what the photos showed.",
    "Late again, but the driver was kind and the food was still warm.",
    "The refund for my return has not reached my card.",
    "I love the new app, thank you so much!",
    "Terrible service, I want to speak to a manager.",
    "I can't log in since I changed my email address.",
    "Does it come in blue, and when would it arrive?",
    "The screen goes black whenever I open the settings.",
)
_MOST_JOINS = 40
_ENOUGH_DOUBT = 0.2  # a score between 0.28 and 0.72


class _Tried(NamedTuple):
    doubt: float
    label: int
    text: str


def doubt(scores: Scores) -> float:
    """How far one ticket's scores move for a small change in a logit: from 0 to 0.25."""
    return float(np.max(scores * (1 - scores)))


def find_unsure(score: Callable[[str], Scores]) -> list[str]:
    """The least sure texts that a short search finds. The same scores give the same texts."""
    dice = random.Random(0)
    tried: list[_Tried] = []

    def consider(text: str) -> None:
        if all(text != known.text for known in tried):
            scores = score(text)
            tried.append(_Tried(doubt(scores), int(scores.argmax()), text))
            tried.sort(reverse=True)

    for text in SEED_TEXTS:
        consider(text)
    for _ in range(_MOST_JOINS):
        if tried[UNSURE_TICKETS - 1].doubt >= _ENOUGH_DOUBT:
            break
        one = dice.choice(tried[:UNSURE_TICKETS])
        rivals = [known for known in tried if known.label != one.label] or tried
        other = dice.choice(rivals[:UNSURE_TICKETS])
        start, end = (known.text.split() for known in dice.sample([one, other], 2))
        share = dice.uniform(0.2, 0.8)
        consider(" ".join(start[: round(share * len(start))] + end[round(share * len(end)) :]))
    return [known.text for known in tried[:UNSURE_TICKETS]]
