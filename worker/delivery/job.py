"""Records on their way through the worker. Other threads read a job, and only the core sets it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from worker.delivery.model import Classifier, Encoded, Prediction
from worker.delivery.records import Decoded, Record
from worker.settings.lanes import DEFAULT_LANE

if TYPE_CHECKING:
    from worker.delivery.ledger import Ledger, OffsetRange


@dataclass(slots=True, eq=False)
class Job:
    record: Record
    ledger: "Ledger"  # of the assignment that read it; a later one of the partition has its own
    range: "OffsetRange"
    index: int  # within its range
    arrived_s: float

    # From decoding and tokenizing.
    content: Decoded | None = None
    model: Classifier | None = None  # whose tokens these are; None unless it is a ticket
    encoded: Encoded | None = None
    tokens: int = 0
    lane: str = DEFAULT_LANE
    deadline_s: float | None = None

    prediction: Prediction | None = None
    attempts: int = 0  # times that the model was tried on it
    lone_failures: int = 0
    resolved: bool = False  # its outcome is known

    ordered_by: str | None = None  # the ID whose earlier results go first
    waits_for_earlier: bool = False
    next_of_id: "Job | None" = None


@dataclass(frozen=True, slots=True)
class PreparedChunk:
    """Records of one topic, decoded and tokenized for one model."""

    jobs: list[Job]
    contents: list[Decoded]  # one for each job
    encoded: list[Encoded]  # one for each content that is a ticket
    model: Classifier
    lane: str | None = None  # the topic's, which beats a ticket's own
    epoch_at_zero_s: float = 0  # deadlines are in epoch time, and `now` is not
