"""A model as it was read, before an engine is built on it."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from worker.config.settings import ModelSettings
from worker.core.records import Cleaning
from worker.errors import StopError, UsageError
from worker.models.checkpoint import Checkpoint, open_checkpoint
from worker.models.files import ENCODER_FOLDER, naming_failures, unchanged
from worker.models.first_stage import FirstStage
from worker.models.folder import BUILTIN_FOLDER, Delta, flatten_delta, is_model_folder, read_folder
from worker.models.locate import Location, locate
from worker.models.scores import FIRST_HEAD, NamedHead, Scoring
from worker.models.tokenizing import TicketTokenizer
from worker.models.weights import Array, Familiarity, Head, Weights

# Keys of config.json that say where it came from, or that the digest's facts already cover.
_IGNORED_CONFIG = {"_name_or_path", "transformers_version", "label2id", "id2label"}


@dataclass(frozen=True)
class Model:
    name: str
    scoring: Scoring
    cleaning: Cleaning
    tokenizer: TicketTokenizer
    stored: Checkpoint  # before any delta
    head: Head | None = None  # None when the checkpoint has its own
    delta: Delta = dataclasses.field(default_factory=dict)
    languages: tuple[str, ...] = ()  # those that it reads; none if it does not say
    min_confidence: float = 0.0
    text_fields: tuple[str, ...] = ()  # that it was trained on
    familiarity: Familiarity | None = None  # engines use it only after `marking_unfamiliar`
    review_added: bool = False  # after its release, so the digest is without threshold and centres
    first_stage: FirstStage | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        """The first head's."""
        return self.scoring.heads[0].labels

    def marking_unfamiliar(self) -> "Model":
        """The same model, whose engines also mark unfamiliar tickets if it has centres."""
        if not (self.head and self.familiarity):
            return self
        return dataclasses.replace(
            self,
            head=dataclasses.replace(self.head, familiarity=self.familiarity),
            scoring=dataclasses.replace(self.scoring, marks_unfamiliar=True),
        )

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return self.stored.with_delta(self.delta)

    @cached_property
    def weights(self) -> Weights | None:
        """None for an architecture that only transformers runs."""
        if self.checkpoint.family is None:
            return None
        weights = Weights(self.checkpoint.encoder(), self.head or self.checkpoint.head())
        if weights.head.layers[0].weight.shape[1] != weights.encoder.hidden_size:
            raise StopError(f"The head of {self.name} was fitted on another encoder.")
        if weights.output_size != self.scoring.width:
            raise StopError(
                f"The model {self.name} has {weights.output_size} outputs and names "
                f"{self.scoring.width} labels. Fix id2label in its config.json."
            )
        if self.tokenizer.vocabulary_size > len(weights.encoder.word_embeddings):
            raise StopError(f"The tokenizer of {self.name} has tokens that its weights lack.")
        return weights

    @cached_property
    def digest(self) -> str:
        tensors = self.stored.tensors | {
            f"delta/{n}": t for n, t in flatten_delta(self.delta).items()
        }
        first, *additional = self.scoring.heads
        facts: dict[str, Any] = {
            "labels": self.labels,
            "temperature": float(first.temperature),
            "multi_label": first.multi_label,
            "cleaning": self.cleaning.in_force(),
        }
        if self.languages:  # they decide which labels need review
            facts["languages"] = sorted(set(self.languages))
        if self.min_confidence and not self.review_added:
            facts["min_confidence"] = float(self.min_confidence)
        if additional:
            facts["heads"] = [
                [named.name, named.labels, float(named.temperature), named.multi_label]
                for named in additional
            ]
        if head := self.head:
            facts["head"] = [head.pooling, head.normalize, [x.activation for x in head.layers]]
            for index, layer in enumerate(head.layers):
                tensors |= {f"head/{index}.weight": layer.weight, f"head/{index}.bias": layer.bias}
        if (known := self.familiarity) and not self.review_added:
            facts["min_similarity"] = float(known.min_similarity)
            tensors |= {"head/origin": known.origin, "head/centres": known.centres}
        if stage := self.first_stage:
            facts["first_stage"] = [stage.min_margin, stage.min_evidence]
            tensors |= {f"first_stage/{name}": array for name, array in stage.arrays().items()}
        return digest_of(tensors, self.stored.config, self.tokenizer.fingerprint(), facts)


def digest_of(
    tensors: Mapping[str, Array],
    config: Mapping[str, Any],
    tokenizer_fingerprint: bytes,
    facts: Mapping[str, Any],
) -> str:
    """Twelve hex digits. Tensors are read as stored, so every machine gets the same ones.

    The name, the place, the sharding, the engine and the device play no part.
    """
    kept_config = {key: value for key, value in config.items() if key not in _IGNORED_CONFIG}
    digest = hashlib.sha256(tokenizer_fingerprint)
    digest.update(json.dumps([facts, kept_config], sort_keys=True).encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        digest.update(json.dumps([name, f"torch.{tensor.dtype}", list(tensor.shape)]).encode())
        digest.update(tensor.ravel().view(np.uint8).data)
    return digest.hexdigest()[:12]


def open_model(settings: ModelSettings) -> Model:
    """Read the model afresh: nothing is remembered from an earlier call."""
    location = locate(settings.model or str(BUILTIN_FOLDER), allow_pickle=settings.allow_pickle)
    read = _from_folder if is_model_folder(location.path) else _from_checkpoint
    with unchanged(location.path), naming_failures(location.name):
        return read(location, settings)


def _from_folder(location: Location, settings: ModelSettings) -> Model:
    folder = read_folder(location.path)
    manifest = folder.manifest
    source = manifest.encoder or Location(location.path / ENCODER_FOLDER, manifest.name, None)
    checkpoint = open_checkpoint(source, allow_pickle=settings.allow_pickle)
    token_limit = settings.token_limit(min(manifest.max_tokens, checkpoint.max_tokens))
    return Model(
        name=manifest.name,
        scoring=manifest.scoring,
        cleaning=settings.cleaning(manifest.cleaning),
        tokenizer=checkpoint.tokenizer(token_limit, manifest.tail_share, manifest.prompt),
        stored=checkpoint,
        head=folder.head,
        delta=folder.delta,
        familiarity=folder.familiarity,
        first_stage=folder.first_stage,
        review_added=folder.review_added,
        min_confidence=manifest.min_confidence,
        languages=manifest.languages,
        text_fields=manifest.text_fields,
    )


def _from_checkpoint(location: Location, settings: ModelSettings) -> Model:
    checkpoint = open_checkpoint(location, allow_pickle=settings.allow_pickle)
    config = checkpoint.config
    kinds = config.get("architectures") or []
    if kinds and not any(kind.endswith("ForSequenceClassification") for kind in kinds):
        raise UsageError(
            f"{location.name} is a {kinds[0]}, which does not classify text. Name a sequence "
            f"classifier, or fit one to your tickets with `ticket-worker train`."
        )
    if config.get("problem_type") == "regression":
        raise UsageError(f"{location.name} predicts a number, not a class. Name a classifier.")
    labels = _labels(config, location.name)
    # A softmax over one output is always 1, so such a model is a yes-or-no model.
    multi_label = config.get("problem_type") == "multi_label_classification" or len(labels) == 1
    return Model(
        name=location.name,
        scoring=Scoring((NamedHead(FIRST_HEAD, labels, multi_label=multi_label),)),
        cleaning=settings.cleaning(),
        tokenizer=checkpoint.tokenizer(settings.token_limit(checkpoint.max_tokens)),
        stored=checkpoint,
    )


def _labels(config: dict[str, Any], model: str) -> tuple[str, ...]:
    if not (names := config.get("id2label")):
        return tuple(f"LABEL_{index}" for index in range(config.get("num_labels", 2)))
    labels: dict[str, int] = {}
    for index in range(len(names)):
        name = names.get(str(index)) if isinstance(names, dict) else None
        if name is None or not str(name).strip():
            raise StopError(
                f"The id2label of {model} has no name for output {index}. In its config.json, map "
                f"each of 0 to {len(names) - 1} to a name."
            )
        if (first := labels.setdefault(str(name), index)) != index:
            raise StopError(
                f"The id2label of {model} repeats {name!r}, for outputs {first} and {index}. In "
                "its config.json, give each a name of its own."
            )
    return tuple(labels)
