"""A record on its way through the worker."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from worker.delivery.model import Classifier, Encoded, Prediction
from worker.delivery.records import Decoded, Record
from worker.settings.lanes import DEFAULT_LANE

if TYPE_CHECKING:
    from worker.delivery.ledger import Ledger


@dataclass(slots=True, eq=False)
class Job:
    record: Record
    ledger: "Ledger"  # of the assignment that read it; a later one of the partition has its own
    arrived_s: float

    # Set by decoding and tokenizing.
    content: Decoded | None = None
    model: Classifier | None = None  # whose tokens these are
    encoded: Encoded | None = None
    tokens: int = 0
    lane: str = DEFAULT_LANE
    deadline_s: float | None = None

    prediction: Prediction | None = None
    attempts: int = 0  # times that the model was tried on it
    lone_failures: int = 0
    ordered_by: str | None = None  # the ID whose earlier results go first
    resolved: bool = False  # its outcome is known
