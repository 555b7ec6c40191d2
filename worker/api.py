"""The Python API. Settings are keyword arguments, named as in the config file."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

from worker.config.commands import (
    EvalOptions,
    LearnOptions,
    ReportOptions,
    SuggestOptions,
    TrainOptions,
)
from worker.config.declare import Options, settings_of, unknown_setting
from worker.config.load import SETTINGS, load_settings
from worker.config.settings import ModelSettings, Settings
from worker.core.records import ModelIdentity, Record, Rejection, Ticket
from worker.engines import explain as explaining
from worker.engines import load_model
from worker.engines.explain import Passage
from worker.errors import StopError, UsageError
from worker.files.output import check_output
from worker.messages import presets
from worker.messages.decode import Decoder
from worker.messages.jsonvalue import as_value
from worker.models.locate import trained_fields
from worker.progress import warn
from worker.runtime.local import HeadLabel, Label, Labeller, Result
from worker.runtime.service import Worker
from worker.training.dataset import checked_classes
from worker.training.examples import LabelledFile

__all__ = [
    "HeadLabel",
    "Label",
    "Passage",
    "Refused",
    "StopError",
    "TextClassifier",
    "UsageError",
    "Worker",
    "classify",
    "create_worker",
    "evaluate",
    "learn",
    "report",
    "rollback",
    "suggest",
    "train",
]

FilePath: TypeAlias = str | os.PathLike[str]
Tickets: TypeAlias = FilePath | Iterable[Mapping[str, Any]]

_OF_THE_TERMINAL = {"json"}  # options that a function has no use for


_O = TypeVar("_O", bound=Options)


class _ClassifierOptions(Options):
    settings = (
        *(*settings_of(ModelSettings), "preset", "id_field", "text_field"),
        *("min_confidence", "review_on", "max_value_bytes", "max_depth"),
        *("max_batch_size", "max_batch_tokens", "max_attempts"),
    )


@dataclass(frozen=True)
class Refused:
    """A ticket that the worker would not label, such as a blank one."""

    reason: str
    detail: str


class TextClassifier:
    """Loads a model once, and gives tickets the answers that the worker would."""

    def __init__(self, **settings: Any) -> None:
        _, self._settings = _call(_ClassifierOptions, "classifying in Python", **settings)
        self._text_name = presets.text_paths(self._settings.messages)[-1].choices[0]
        self._model = classifier = load_model(self._settings.model)
        self._labeller = Labeller(self._settings, classifier)
        self.model: ModelIdentity = classifier.identity

    def classify(
        self, texts: Iterable[str | Mapping[str, Any]], *, explain: bool = False
    ) -> list[Label | Refused]:
        """One result for each text or mapping, in order. `explain` fills in `because`."""
        if isinstance(texts, str) or (isinstance(texts, Mapping) and self._is_ticket(texts)):
            raise TypeError("Pass a list of texts or tickets, not one.")
        _refuse_data_frame(texts)
        # The key stands in for a missing ID.
        records = [Record("", 0, n, None, b"text", self._value(t)) for n, t in enumerate(texts)]
        done = self._labeller.label(records)
        answers = list(map(_result, done))
        if not explain:
            return answers
        labelled = [(c.text, label.label) for _, c, label in done if isinstance(c, Ticket)]
        reasons = explaining.explain(cast(Any, self._model), labelled)
        return [replace(a, because=next(reasons)) if isinstance(a, Label) else a for a in answers]

    def _is_ticket(self, mapping: Mapping[Any, Any]) -> bool:
        decoder = Decoder(self._settings.messages, trained_on=self.model.text_fields)
        return not isinstance(decoder.decode(b"text", as_value(mapping)), Rejection)

    def _value(self, ticket: str | Mapping[str, Any]) -> bytes:
        if isinstance(ticket, str):
            return as_value({self._text_name: ticket})
        if not isinstance(ticket, Mapping):
            raise TypeError(f"Expected a text or a mapping, got {type(ticket).__name__}.")
        return as_value(ticket)


def classify(
    texts: Iterable[str | Mapping[str, Any]], *, explain: bool = False, **settings: Any
) -> list[Label | Refused]:
    """Loads the model on every call. Keep a TextClassifier for more than one."""
    return TextClassifier(**settings).classify(texts, explain=explain)


def train(tickets: Tickets, out: FilePath, **options: Any) -> dict[str, Any]:
    """As `ticket-worker train`, on a file or on mappings. Gives the `notes` that it stores.

    `classes` is a file, the labels, or a mapping from each label to its description.
    """
    from worker.training.train import UNCHECKED, train_to_folder

    own = {"file": _source(tickets), "out": out, "classes": _classes(options.pop("classes", None))}
    chosen, settings = _call(TrainOptions, "training", **own, **options)
    _, notes = train_to_folder(chosen, settings)
    if chosen.classes and not notes["validation"]:
        warn([UNCHECKED])
    return notes


def suggest(tickets: Tickets, out: FilePath | None = None, **options: Any) -> list[dict[str, str]]:
    """As `ticket-worker suggest`, on a file or on mappings. Gives the rows, best first."""
    from worker.training import suggest as suggesting

    chosen, known = _call(SuggestOptions, "suggesting", file=_source(tickets), out=out, **options)
    own = trained_fields(known.model)
    file = LabelledFile(chosen.file, known.messages, chosen.named_label_fields, own)
    check_output(chosen.out, [file.name, *known.files], overwrite=chosen.overwrite)
    return suggesting.suggest(file, chosen.count, chosen.out, known)


def learn(out: FilePath, *, test: Tickets | None = None, **options: Any) -> dict[str, Any]:
    """As `ticket-worker learn --json`."""
    from worker.training.learn import learn

    source = None if test is None else _source(test)
    return learn(*_call(LearnOptions, "learning", out=out, test=source, **options))


def rollback(folder: FilePath) -> dict[str, Any]:
    """As `ticket-worker rollback`. Gives the `name` that is back, and the `rolled_back` folder."""
    from worker.models.rollback import rollback as roll_back

    return roll_back(Path(folder).expanduser())


def evaluate(tickets: Tickets, **options: Any) -> dict[str, Any]:
    """As `ticket-worker eval --json`, on a file or on mappings."""
    from worker.reports.evaluation import evaluate

    return evaluate(*_call(EvalOptions, "evaluating", file=_source(tickets), **options))


def report(**options: Any) -> dict[str, Any]:
    """As `ticket-worker report --json`."""
    from worker.reports.traffic import build_report

    return build_report(*_call(ReportOptions, "reporting", **options))


def create_worker(*, config: str | None = None, **settings: Any) -> Worker:
    """A worker to `run()`. It reads no environment variables and sets no signal handlers."""
    return Worker(load_settings(settings, config_path=config))


def _call(command: type[_O], purpose: str, /, **given: Any) -> tuple[_O, Settings]:
    """A command's options and its settings, from keywords."""
    names = settings_of(command).keys() - _OF_THE_TERMINAL
    own = {name: given.pop(name, None) for name in names}
    for name in given.keys() - command.settings:
        if name in SETTINGS:
            raise UsageError(f"The setting {name} does not apply to {purpose}.")
        raise unknown_setting(name, [*command.settings, *names])
    settings = load_settings(given)
    return command.of(own), settings


def _result(result: Result) -> Label | Refused:
    if isinstance(result.content, Rejection):
        return Refused(result.content.reason, result.content.detail)
    if not isinstance(result.content, Ticket):
        return Refused("no_ticket", "This event is a deletion, or holds no new request.")
    label: Label = result.answer
    return label


def _classes(given: FilePath | Mapping[str, str] | Iterable[str] | None) -> object:
    if given is None or isinstance(given, str | os.PathLike):
        return given
    _refuse_data_frame(given)
    pairs = given.items() if isinstance(given, Mapping) else ((label, "") for label in given)
    return checked_classes(((n, *pair) for n, pair in enumerate(pairs, start=1)), "classes")


def _source(tickets: Tickets) -> FilePath | list[bytes]:
    if isinstance(tickets, str | os.PathLike):
        return tickets
    _refuse_data_frame(tickets)
    values = []
    for ticket in tickets:
        if not isinstance(ticket, Mapping):
            raise TypeError(f"Expected a mapping for each ticket, got {type(ticket).__name__}.")
        values.append(as_value(ticket))
    return values


def _refuse_data_frame(tickets: object) -> None:
    """Iterating over one gives the names of its columns."""
    if hasattr(type(tickets), "columns"):
        raise TypeError('Pass a data frame\'s rows, such as frame.to_dict("records").')
