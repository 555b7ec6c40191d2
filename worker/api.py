"""The Python API. Settings are keyword arguments, named as in the config file."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import orjson

from worker.app.local import Result, label_records
from worker.app.reload import load_model
from worker.app.service import Worker
from worker.delivery.model import ModelIdentity, language_code
from worker.delivery.records import Record, Rejection
from worker.errors import StopError, UsageError
from worker.settings.declare import settings_of
from worker.settings.load import SETTINGS, load_settings, unknown_setting
from worker.settings.model import ModelSettings

__all__ = [
    "Label",
    "Refused",
    "StopError",
    "TextClassifier",
    "UsageError",
    "Worker",
    "classify",
    "create_worker",
]

_TEXT_SETTINGS = {setting.name for setting in settings_of(ModelSettings)} | {
    "min_confidence",
    "review_on",
    "max_value_bytes",
    "max_batch_size",
    "max_batch_tokens",
    "max_attempts",
}


@dataclass(frozen=True)
class Label:
    label: str
    confidence: float
    top: list[tuple[str, float]]
    needs_review: bool
    truncated: bool
    labels: list[str] | None = None  # from multi-label models only
    language: str | None = None
    review_reasons: tuple[str, ...] = ()


@dataclass(frozen=True)
class Refused:
    """A text that the worker would dead-letter, such as a blank one."""

    reason: str
    detail: str


class TextClassifier:
    """Loads a model once, and gives texts the answers that the worker would."""

    def __init__(self, **settings: Any) -> None:
        for name in settings.keys() - _TEXT_SETTINGS:
            if name in SETTINGS:
                raise UsageError(f"The setting {name} does not apply to plain texts.")
            raise unknown_setting(name, _TEXT_SETTINGS)
        self._settings = load_settings(settings)
        self._model = load_model(self._settings.model)
        self.model: ModelIdentity = self._model.identity

    def classify(self, texts: Iterable[str]) -> list[Label | Refused]:
        """One result for each text, in order."""
        if isinstance(texts, str):
            raise TypeError("Pass a list of texts, not one text.")
        records = (Record("", 0, n, None, b"text", _as_ticket(t)) for n, t in enumerate(texts))
        results: list[Label | Refused] = []
        label_records(
            records,
            self._settings,
            self._model,
            lambda _, found: results.append(self._result(found)),
        )
        return results

    def _result(self, result: Result) -> Label | Refused:
        if isinstance(result.content, Rejection):
            return Refused(result.content.reason, result.content.detail)
        assert result.prediction
        top, labels = result.prediction[:2]
        language, reasons = language_code(result.language), result.review_reasons
        return Label(*top[0], top, bool(reasons), result.truncated, labels, language, reasons)


def classify(texts: Iterable[str], **settings: Any) -> list[Label | Refused]:
    """Loads the model on every call. Keep a TextClassifier for more than one."""
    return TextClassifier(**settings).classify(texts)


def create_worker(*, config: str | None = None, **settings: Any) -> Worker:
    """A worker to `run()`. It reads no environment variables and sets no signal handlers."""
    return Worker(load_settings(settings, config_path=config))


def _as_ticket(text: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"Expected a text, got {type(text).__name__}.")
    whole = text.encode("utf-16", "surrogatepass").decode(
        "utf-16", "replace"
    )  # an unpaired surrogate
    return orjson.dumps({"text": whole})
