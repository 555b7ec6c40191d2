from dataclasses import dataclass

from worker.settings.declare import setting


@dataclass(frozen=True)
class ModelSettings:
    """Model and engine"""

    model: str | None = setting(
        None,
        "A Hugging Face model or a folder. Default: the built-in ten-category model.",
        metavar="NAME[@REVISION]|DIR",
    )
    engine: str = setting("auto", "What runs the model.")
    device: str = setting("auto", "`auto`, `cpu`, `cuda` or `cuda:N`.")
    top_k: int = setting(3, "How many of the best classes a label lists.", minimum=1)
