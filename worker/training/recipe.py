"""What a user chooses about training. Importing this loads no torch."""

from dataclasses import dataclass
from typing import Any, Literal

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2@1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
DEFAULT_EPOCHS = 4


@dataclass(frozen=True)
class Recipe:
    encoder: str = DEFAULT_ENCODER
    mode: Literal["quick", "full"] = "quick"
    seed: int = 0
    epochs: int = DEFAULT_EPOCHS  # this and the next two are for full mode
    learning_rate: float | None = None  # None: chosen by the encoder's width
    rank: int | None = None  # None: store the whole tuned encoder

    def summary(self) -> dict[str, Any]:
        tuning = {"epochs": self.epochs, "learning_rate": self.learning_rate, "rank": self.rank}
        return {"mode": self.mode, "seed": self.seed, **(tuning if self.mode == "full" else {})}
