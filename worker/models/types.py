"""Where the first release defined the types that the Python API and plug-ins are handed."""

from worker.delivery.model import Classifier, Encoded, EngineTraits, ModelIdentity, Prediction
from worker.settings.cleaning import Cleaning

__all__ = ["Classifier", "Cleaning", "Encoded", "EngineTraits", "ModelIdentity", "Prediction"]
