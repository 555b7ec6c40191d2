"""Which tickets are too close for 8 bits to call. Each is judged on its own logits."""

import numpy as np

from worker.engines.int8.encoder import Floats
from worker.engines.protocol import Logits

_TYPICAL_ERRORS = 3.0


def leads(logits: Logits, multi_label: bool) -> Floats:
    """For each ticket, the smallest change in its logits that would change its labels."""
    ranked = np.sort(logits, axis=1)
    lead: Floats = np.full(len(logits), np.inf, np.float32)
    if logits.shape[1] > 1:
        lead = ranked[:, -1] - ranked[:, -2]
    return np.minimum(lead, np.abs(logits).min(axis=1)) if multi_label else lead


def near_tie_lead(rough: Logits, precise: Logits, multi_label: bool) -> float:
    """A few times the error that 8 bits make in the samples' leads.

    It is measured because logits have no common scale: a head may be ten times as steep as another.
    """
    errors = rough.astype(np.float64) - precise
    if multi_label or errors.shape[1] == 1:
        variance = 2 * np.square(errors).mean()
    else:
        # Only differences between a ticket's logits matter to a softmax.
        variance = 2 * errors.var(axis=1, ddof=1).mean()
    return float(np.float32(_TYPICAL_ERRORS * np.sqrt(variance)))
