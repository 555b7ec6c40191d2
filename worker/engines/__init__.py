"""Engines turn batches of token IDs into logits."""

from worker.config.settings import ModelSettings
from worker.core.records import Classifier


def load_model(settings: ModelSettings) -> Classifier:
    """The engines are slow to import, so that waits for this call."""
    from worker.engines.load import load_classifier

    return load_classifier(settings)
