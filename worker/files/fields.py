"""Which fields hold the ID and the text, where the settings don't say."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from worker.config.settings import MessageSettings
from worker.files.tables import ROUNDED_NUMBER
from worker.messages import names, presets
from worker.messages.jsonvalue import without_bson_type
from worker.messages.names import FieldPath

SAMPLE_SIZE = 1000
DEFAULT_TEXTS = ("subject", "text")
_LONG_CHARS = 30  # the mean of a field that is worth a mention
_MAX_ID_CHARS = 64
_OUR_COLUMNS = ("error_detail", "text_as_read", "because")  # in a labelled copy
_WORDS = re.compile(r"[^\W\d] [a-z]{2}")  # in a person's name, each word has a capital
_CLOCK = re.compile(r"\d:\d\d")
_CODE = re.compile(r"[A-Za-z#]{1,10}[-_]?\d+")

# The values of each field in the first records, less the empty ones.
Sample = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Fields:
    id: str | None
    subject: str | None
    body: str | None
    texts: tuple[str, ...]  # all that are read, in order
    other_ids: tuple[str, ...]  # that could be meant as well
    other_texts: tuple[str, ...]
    missed_bodies: tuple[str, ...]  # of those, the long ones, where only a subject is read

    def doubts(self) -> str:
        """Sentences on what else could be meant, or nothing."""
        said = []
        if self.other_texts:
            said.append(f"Not read: {names.listed(self.other_texts)}; --text-field chooses.")
        if self.other_ids:
            said.append(f"The ID could be {names.listed(self.other_ids)}; --id-field chooses.")
        return " ".join(said)


def find_fields(
    sample: Sample,
    settings: MessageSettings,
    trained_on: Sequence[str] = (),
    spoken_for: Iterable[str] = (),
    repeated: Container[str] = (),
) -> Fields:
    """First what the settings name, then the model's own fields, then the usual names."""
    spoken_for = (*spoken_for, *_OUR_COLUMNS)
    taken = {names.loose(name) for path in spoken_for for name in FieldPath(path).choices}
    free = {name: values for name, values in sample.items() if names.loose(name) not in taken}
    subjects = _with_values_first(names.SUBJECTS.among(free), sample)
    subjects = [name for name in subjects if not _are_salutations(sample[name])]
    bodies = names.BODIES.among(free)
    bodies += [name for name in names.POSSIBLE_BODIES.among(free) if _has_sentences(sample[name])]
    bodies = _with_values_first(bodies, sample)
    subject, body = next(iter(subjects), None), next(iter(bodies), None)
    if subject and body and body in repeated and names.POSSIBLE_BODIES.among([body]):
        body = None  # a thread of comments, most of them the agents'
    texts = [name for name in (subject, body) if name]
    own = [name for path in trained_on if (name := _named(FieldPath(path), sample))]
    if settings.text_field:
        texts = [name for path in presets.text_paths(settings) if (name := _named(path, sample))]
    elif own and (len(own) == len(trained_on) or not set(own) <= set(texts)):
        texts = own
    others = [name for name in (*subjects, *bodies) if sample[name]]
    undated = {name: values for name, values in free.items() if not _are_timestamps(values)}
    long_texts = [name for name, values in undated.items() if _is_long_text(values)]
    others += long_texts
    is_only_subject = texts == [subject] and not own
    if subject and not body:  # then even short sentences may be the body
        others += [name for name, values in undated.items() if any(map(_WORDS.search, values))]
    others = [] if settings.text_field else [name for name in others if name not in texts]
    ids = _ids({name: sample[name] for name in sample if name not in texts}, settings)
    return Fields(
        ids[0] if ids else None,
        subject,
        body,
        tuple(texts),
        () if settings.id_field else tuple(ids[1:] if ids else _like_ids(free)),
        tuple(dict.fromkeys(others)),
        tuple(name for name in long_texts if name in others and is_only_subject),
    )


def fields_in_json(
    documents: Iterable[dict[str, Any]],
    settings: MessageSettings,
    trained_on: Sequence[str] = (),
    spoken_for: Iterable[str] = (),
) -> Fields:
    """A preset decides alone, and so does `text`: such records are read as a topic's would be."""
    # So is a CloudEvent, whose own `id` and `subject` are not the ticket's.
    documents = [] if settings.preset else [one for one in documents if "specversion" not in one]
    sample = _sample_of(documents)
    fields = find_fields(sample, settings, trained_on, spoken_for)
    paths = map(FieldPath, trained_on if tuple(trained_on) != DEFAULT_TEXTS else ())
    own = [path.written for path in paths if any(path.find(d) is not None for d in documents)]
    if settings.text_field:
        texts = settings.text_field
    elif own and (len(own) == len(trained_on) or not set(own) <= set(fields.texts)):
        texts = tuple(trained_on)
    elif sample.get("text"):
        texts = tuple(name for name in DEFAULT_TEXTS if name in sample)
    else:
        texts = fields.texts
    others = () if settings.text_field else (*fields.texts, *fields.other_texts)
    unread = tuple(name for name in others if name not in texts)
    return replace(fields, texts=texts, other_texts=unread)


def _sample_of(documents: Iterable[Mapping[str, Any]]) -> Sample:
    """A field that only ever holds objects or arrays is not in it."""
    sample: dict[str, list[str]] = defaultdict(list)
    for document in documents:
        fields = {name: value for name, value in document.items() if names.looks_like_a_name(name)}
        for container in names.CONTAINERS:
            if isinstance(inner := document.get(container), dict):
                fields |= {f"{container}.{name}": value for name, value in inner.items()}
        for name, value in zip(fields, map(without_bson_type, fields.values()), strict=True):
            if isinstance(value, dict) and "content" in map(str.lower, value):
                value = "text in an object, as Atlassian and Microsoft Graph write it"
            if not isinstance(value, dict | list | bool):
                sample[name] += [] if value in (None, "") else [str(value)]
    return dict(sample)


def _named(path: FieldPath, sample: Sample) -> str | None:
    by_loose_name = {names.loose(name): name for name in reversed(list(sample))}
    for choice in path.choices:
        if name := choice if choice in sample else by_loose_name.get(names.loose(choice)):
            return name
    return None


def _ids(sample: Sample, settings: MessageSettings) -> list[str]:
    own = _named(presets.id_path(settings), sample)
    if settings.id_field:
        return [own] if own else []
    possible = [name for name in names.POSSIBLE_IDS.among(sample) if _are_ids(sample[name])]
    found = [*filter(None, [own]), *names.IDS.among(sample), *possible]
    found.sort(key=lambda name: any(map(ROUNDED_NUMBER.fullmatch, sample[name])))
    return _with_values_first(list(dict.fromkeys(found)), sample)


def _like_ids(sample: Sample) -> list[str]:
    """Such as "Order ID", or a column of codes, which only the user can vouch for."""
    endings = ("id", "number", "no", "key", "ref", "nr", "nummer", "#")
    named = [
        name
        for name, values in sample.items()
        if names.loose(name).endswith(endings) or all(map(_CODE.fullmatch, values))
    ]
    return [n for n in named if _are_ids(sample[n]) and len(set(sample[n])) == len(sample[n])]


def _with_values_first(found: list[str], sample: Sample) -> list[str]:
    return sorted(found, key=lambda name: not sample[name])


def _are_ids(values: Sequence[str]) -> bool:
    fitting = {v for v in values if len(v) <= _MAX_ID_CHARS and " " not in v and not v.isalpha()}
    return 2 * len(fitting) > len(values)


def _has_sentences(values: Sequence[str]) -> bool:
    return any(" " in value or not value.isascii() for value in values)


def _is_long_text(values: Sequence[str]) -> bool:
    is_long = sum(map(len, values)) > _LONG_CHARS * len(values)
    return is_long and any(value.count(" ") > 3 or not value.isascii() for value in values)


def _are_timestamps(values: Sequence[str]) -> bool:
    """`Monday, 2 March 2026 at 09:14:00` is as long as a sentence."""
    return all(_CLOCK.search(v) and 5 * sum(map(str.isdigit, v)) > len(v) for v in values)


def _are_salutations(values: Sequence[str]) -> bool:
    titles = {"mr", "mrs", "ms", "miss", "mx", "dr", "prof", "herr", "frau", "m", "mme"}
    return bool(values) and all(names.loose(value) in titles for value in values)
