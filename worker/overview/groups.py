"""Groups of like tickets among their embeddings. Most tickets belong to none."""

import numpy as np
from numpy.typing import NDArray

from worker.engines.protocol import Logits

FEWEST_MEMBERS = 5
_NEAR_COSINE = 0.4
_SHIFTS = 4


def find_groups(rows: Logits, origin: Logits) -> list[NDArray[np.intp]]:
    """Each group's rows, the most typical first. `origin` is the mean of ordinary tickets.

    A group starts at the ticket with the most neighbours left, and moves to its members' mean.
    """
    rows = _unit(rows - origin)
    near = rows @ rows.T >= _NEAR_COSINE
    neighbours, free = near.sum(axis=1), np.ones(len(rows), np.bool_)
    groups = []
    while neighbours.max(initial=0) >= FEWEST_MEMBERS - 1:
        seed = int(neighbours.argmax())
        members = near[seed] & free
        for _ in range(_SHIFTS):
            cosines = rows @ _unit(rows[members].sum(axis=0))
            members = (cosines >= _NEAR_COSINE) & free
        neighbours[seed] = 0
        if members.sum() >= FEWEST_MEMBERS:
            groups.append(np.flatnonzero(members)[np.argsort(-cosines[members], kind="stable")])
            free &= ~members
            neighbours = (neighbours - near[members].sum(axis=0)) * free
    return groups


def _unit(rows: Logits) -> Logits:
    unit: Logits = rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(min=1e-6)
    return unit
