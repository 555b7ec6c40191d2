"""The one rule that finds a ticket's text, and the cleaning and joining of what it finds.

Named fields, or a help desk's, win. Otherwise a record is read from the fields that the model was
trained on, and then from those with the usual names. Fields are found as columns, with an item for
each record, so that no record changes how another is read.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import compress, repeat
from operator import itemgetter
from typing import Any, NamedTuple

from worker.config.settings import MessageSettings
from worker.core.records import Cleaning, Rejection
from worker.errors import RefusalError
from worker.messages import jsonvalue, names, presets
from worker.messages.envelopes import Ciphertext
from worker.messages.jsonvalue import Document, without_surrogates
from worker.messages.names import FieldPath, Matches, fields_found, leaves
from worker.text.atlassian import atlassian_to_text
from worker.text.basic import BasicRules
from worker.text.email.rules import EmailRules

# Spaces, controls, and Unicode's default-ignorable code points.
_find_visible = re.compile(
    r"[^\s\x00-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f"
    r"\u202a-\u202e\u2060-\u206f\u2800\u3164\ufe00-\ufe0f\ufeff\uffa0\U000e0000-\U000e0fff]"
).search
# Four words, of which two in a row have no capital, as those of names and addresses do. Or a
# clause in a script without capitals.
_find_four_words = re.compile(r"\S\s+\S+\s+\S+\s+\S").search
_find_two_words = re.compile(r"(?<!\S)[^\W\dA-Z_][\w'’]*[,.!?]?\s+[^\W\dA-Z_]").search
_find_shouting = re.compile(r"(?:\b[A-Z']+[,.!?]?\s+){6}").search
_find_unspaced = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]{8}").search
_MAX_FIELDS = 2000  # different ones in a chunk, each of which may take a pass over it
_PROSE_CHARS = 1000  # of a field, that are looked at
# What is not text in one of these is refused. In any other field that nobody named, it is ignored.
_SURE_NAMES = ("subject", "text", "description", "body", "message")
_GRAPH_BODY = frozenset({"content", "contenttype", "@odata.type"})
# An editor's empty paragraph is no body, and nor is a dash in a required field.
_BLANK_BODY_CHARS = len("\nN/A")

Column = list[str]  # one field of each record, empty where it has no visible text there
# From a field's text, the ticket's first field, and whether the text is known not to be HTML.
Clean = Callable[[str, str, bool], str]


class _Parts(str):
    """The text of a field that is not a plain string. Its parts are cleaned one by one."""

    parts: Sequence[tuple[str, bool]] = ()  # each with whether it is known not to be HTML
    refusal: RefusalError | None = None  # which counts only if this field is read


class Texts(NamedTuple):
    cleaned: list[str]  # empty where a record is refused
    raw: list[Column]
    refusals: dict[int, Rejection]
    unread: dict[int, str]  # where only a subject was read, another field that holds prose


def named_paths(settings: MessageSettings) -> list[FieldPath]:
    """The user's or a help desk's. None if the rule is to choose: a database has no layout."""
    is_named = settings.text_field or settings.preset not in (None, "debezium")
    return presets.text_paths(settings) if is_named else []


class TextReader:
    def __init__(
        self,
        named: list[FieldPath],
        cleaning: Cleaning,
        trained_on: Sequence[str] = (),
        *,
        names_id: bool = True,
    ) -> None:
        self._names_id = names_id
        self._is_named = bool(named)
        self._paths = named or list(map(FieldPath, trained_on))
        self._are_subjects = [bool(names.SUBJECTS.among(p.last_steps)) for p in self._paths]
        self._drop_quotes = cleaning.drop_quotes
        self._rules = (BasicRules if cleaning.rules == "basic" else EmailRules)(cleaning)

    def read(self, contents: list[Document], wrapped: list[Document] | None = None) -> Texts:
        """The usual names are sought in `contents`, and paths in `wrapped`, if they differ."""
        wrapped = wrapped or contents
        raw, are_subjects = self._columns(contents, wrapped)
        texts, rules = Texts([], raw, {}, {}), self._rules
        for place, fields in enumerate(zip(*(list(filter(any, raw)) or raw), strict=True)):
            try:
                # A ticket that is nothing but a signature or a link is read as it is, not refused.
                if not (cleaned := _joined(fields, rules.clean) or _joined(fields, rules.visible)):
                    raise self._missing(wrapped[place])
            except RefusalError as refusal:
                cleaned, texts.refusals[place] = "", Rejection(refusal.reason, refusal.detail)
            texts.cleaned.append(cleaned)
        subjects = list(filter(any, compress(raw, are_subjects)))
        # Whoever names only a subject means that.
        if subjects and not (self._is_named and all(are_subjects)):
            for place, subject in enumerate(reduce(_either, subjects)):
                if subject and len(texts.cleaned[place]) <= len(subject) + _BLANK_BODY_CHARS:
                    read = [column[place] for column in raw]
                    if name := self._other_prose(contents[place], read):
                        texts.unread[place] = name
        return texts

    def is_whole(self, document: Document) -> bool:
        """Whether some field holds text, and none holds Debezium's filler."""
        texts = self.read([document])
        fillers = set(compress(document, map(presets.FILLERS.__contains__, document.values())))
        is_filled = any(map(names.role_of, fillers)) or any(
            path.find(document) in presets.FILLERS for path in self._paths
        )
        return not (texts.refusals or is_filled)

    def _columns(
        self, contents: list[Document], wrapped: list[Document]
    ) -> tuple[list[Column], list[bool]]:
        """With whether each is a subject."""
        if not self._paths:
            return self._usual(contents), [True, False]
        fields = _Fields(wrapped)
        own = [self._first(fields.spelled_like(path), len(wrapped)) for path in self._paths]
        if self._is_named or all(map(all, own)):
            return own, self._are_subjects
        # The usual fields stand in for the model's first and last.
        subjects, bodies = self._usual(contents)
        columns = [_unless(own[0], subjects), *own, _unless(own[-1], bodies)]
        return columns, [True, *self._are_subjects, False]

    def _usual(self, contents: list[Document]) -> list[Column]:
        fields, size = _Fields(contents, self._paths, self._names_id), len(contents)
        bodies = self._first(fields.usual("body"), size)
        subjects = self._first(fields.usual("subject"), size)
        if titles := list(fields.usual("title")):
            # Beside `text`, which is the worker's own format, a title or a summary is not read.
            texts = self._first([("text", fields.values("text"))], size)
            subjects = _either(subjects, _unless(texts, self._first(titles, size)))
        return [subjects, bodies]

    def _first(self, fields: Iterable[tuple[str, list[Any]]], size: int) -> list[str]:
        """For each record, the text of the first of these fields that holds any."""
        texts = [""] * size
        for name, values in fields:
            own = ["" if value is None else self._text(name, value) for value in values]
            texts = _either(texts, own) if any(texts) else own
            if all(texts):
                break
        return texts

    def _text(self, name: str, value: Any) -> str:
        if type(value) is str and value != presets.UNAVAILABLE:
            text = value if value.isascii() else without_surrogates(value)
        else:
            try:
                parts = [(without_surrogates(t), plain) for t, plain in self._parts(name, value)]
                text = _Parts("\n".join(map(itemgetter(0), parts)))
                text.parts = parts
            except RefusalError as refusal:
                text = _Parts("?")
                text.refusal = refusal
        return text if "!" <= text < "~" or _find_visible(text) else ""  # the first test is quicker

    def _parts(self, name: str, value: Any) -> Iterator[tuple[str, bool]]:
        if value == presets.UNAVAILABLE:
            detail = f"Debezium left {name} out of this update; set REPLICA IDENTITY FULL."
            raise RefusalError("invalid_text", detail)
        if isinstance(value, Matches):
            for item in value:
                yield from self._parts(name, item)
        elif isinstance(value, dict) and value.get("type") == "doc":
            yield atlassian_to_text(value, mark_quotes=self._drop_quotes), True
        elif isinstance(text := _unwrapped(value), Ciphertext):
            detail = f"The field {name} is encrypted; send the worker plain copies."
            raise RefusalError("invalid_text", detail)
        elif isinstance(text, str):
            yield text, False
        else:
            inside = f" (fields within: {fields_found(value)})" if isinstance(value, dict) else ""
            detail = (
                f"The field {name} is {jsonvalue.kind_of(value)}; send a string, or point "
                f"--text-field at one{inside}."
            )
            raise RefusalError("invalid_text", detail)

    def _other_prose(self, document: Document, read: list[str]) -> str | None:
        # Jira describes each status and priority in a sentence, and a mail its way in headers.
        is_preset = self._is_named and type(self._paths[0]) is not FieldPath
        for path, value in leaves(document):
            if "headers" in path.lower() or (is_preset and path.endswith(".description")):
                continue
            if isinstance(value, str) and _may_be_prose(value) and value not in read:
                return path
        return None

    def _missing(self, document: Document) -> RefusalError:
        usual = () if self._is_named else _SURE_NAMES
        sought = " or ".join([*map(str, self._paths), *usual])
        detail = (
            f"There is no visible text in {sought}; send some, or set --text-field or --preset "
            f"(fields found: {fields_found(document)})."
        )
        return RefusalError("missing_text", detail)


class _Fields:
    """The fields that any of some documents has, at the top or in a container such as `fields`."""

    def __init__(
        self, documents: list[Document], hidden: Sequence[FieldPath] = (), names_id: bool = True
    ) -> None:
        self.documents = documents
        self._hidden = {names.loose(choice) for path in hidden for choice in path.choices}
        top: set[str] = set().union(*documents)
        self._places = [("", name, documents) for name in top]  # a prefix, a name, and its holders
        for container in top.intersection(names.CONTAINERS):
            inner = [found if type(found) is dict else {} for found in self.values(container)]
            if not names_id and container in ("ticket", "data"):
                inner = list(map(_unless_another_id, documents, inner))
            self._places += [(f"{container}.", name, inner) for name in set().union(*inner)]
        if len(documents) > 1 and len(self._places) > _MAX_FIELDS:
            raise OverflowError  # the decoder goes on by halves, which keeps the time linear

    def values(self, name: str, holders: list[Document] | None = None) -> list[Any]:
        return list(map(dict.get, holders or self.documents, repeat(name)))

    def spelled_like(self, path: FieldPath) -> Iterator[tuple[str, list[Any]]]:
        """The field as it is written, then those that differ in case or punctuation."""
        yield str(path), path.find_all(self.documents)
        if type(path) is FieldPath:  # a preset's paths are exact
            for choice in map(names.loose, path.choices):
                alike = (one for one in self._places if names.loose(one[0] + one[1]) == choice)
                for _, name, holders in sorted(alike, key=itemgetter(0, 1)):
                    yield str(path), self.values(name, holders)

    def usual(self, role: str) -> Iterator[tuple[str, list[Any]]]:
        """The fields that usually have this role, the likeliest first."""
        ranked = [
            ((prefix, found, not name.islower(), name), holders)
            for prefix, name, holders in self._places
            if (found := names.role_of(name)) and found.role == role
        ]
        for (prefix, found, _, name), holders in sorted(ranked, key=itemgetter(0)):
            if names.loose(prefix + name) in self._hidden or (prefix and found.is_doubtful):
                continue
            values = self.values(name, holders)
            if prefix or name.lower() not in _SURE_NAMES:
                values = [value if _is_text(value, found.is_doubtful) else None for value in values]
            yield prefix + name, values


def _unless_another_id(event: Document, ticket: Document) -> Document:
    """A ticket inside an event must not be labelled under the event's `id`."""
    return {} if "id" in event and ticket.get("id", event["id"]) != event["id"] else ticket


def _unwrapped(value: Any) -> Any:
    """What Avro's JSON form of a union holds, or a Microsoft Graph message's body."""
    fields = {name.lower(): item for name, item in value.items()} if type(value) is dict else {}
    if fields.keys() == {"string"}:
        return fields["string"]
    if "content" in fields and fields.keys() <= _GRAPH_BODY:
        return "" if fields["content"] is None else _unwrapped(fields["content"])
    return value


def _is_text(value: Any, needs_words: bool) -> bool:
    if isinstance(text := _unwrapped(value), str):
        return not needs_words or " " in text or not text.isascii()
    return type(value) is dict and value.get("type") == "doc"


def _may_be_prose(text: str) -> bool:
    if isinstance(text, Ciphertext):
        return True
    text = text[:_PROSE_CHARS]
    if _find_four_words(text) and (_find_two_words(text) or _find_shouting(text)):
        return True
    return not text.isascii() and bool(_find_unspaced(text))


def _joined(fields: Iterable[str], clean: Clean) -> str:
    """A record's fields, cleaned and joined. Raises RefusalError."""
    kept, subject = [], ""
    for text in fields:
        if type(text) is not _Parts:
            cleaned = text and clean(text, subject, False)
        elif text.refusal:
            raise text.refusal
        else:
            cleaned = "\n".join([clean(part, subject, is_plain) for part, is_plain in text.parts])
        if cleaned and (cleaned is text or _find_visible(cleaned)):
            kept.append(cleaned)
        subject = subject or text
    return "\n".join(kept)


def _either(first: list[str], second: list[str]) -> list[str]:
    return [a or b for a, b in zip(first, second, strict=True)]


def _unless(conditions: Column, column: Column) -> Column:
    return ["" if held else text for held, text in zip(conditions, column, strict=True)]
