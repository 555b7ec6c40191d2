"""A ticket's text: found, checked, cleaned and joined."""

import re
from collections.abc import Callable
from itertools import compress, count
from operator import itemgetter
from types import NoneType
from typing import Any

from worker.messages import debezium, jsonvalue
from worker.messages.paths import FieldPath, Matches, fields_found
from worker.messages.refusal import RefusalError
from worker.settings.cleaning import Cleaning, RuleSet
from worker.text.atlassian import atlassian_to_text
from worker.text.basic import BasicRules
from worker.text.email.rules import EmailRules

# Spaces, controls, and Unicode's default-ignorable code points.
_INVISIBLE = (
    r"\s\x00-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f"
    r"\u202a-\u202e\u2060-\u206f\u2800\u3164\ufe00-\ufe0f\ufeff\uffa0\U000e0000-\U000e0fff"
)
_find_visible = re.compile(f"[^{_INVISIBLE}]").search
_find_invisible = re.compile(f"[{_INVISIBLE}]").search
_RULE_SETS: dict[RuleSet, type[BasicRules | EmailRules]] = {
    "basic": BasicRules,
    "email-1": EmailRules,
}

# From a field's text, the ticket's first field, and whether the text is known not to be HTML.
Clean = Callable[[str, str, bool], str]


class TextReader:
    def __init__(self, paths: list[FieldPath], cleaning: Cleaning) -> None:
        self._paths = paths
        self._drop_quotes = cleaning.drop_quotes
        self._rules = rules = _RULE_SETS[cleaning.rules](cleaning)
        # A ticket that is nothing but a signature or a link is read as it is, not refused.
        self._attempts: tuple[Clean, Clean] = (rules.clean, rules.visible)

    def read(self, document: dict[str, Any]) -> str:
        for clean in self._attempts:
            parts, subject = [], ""
            for path in self._paths:
                found = path.find(document)
                if found is None:
                    continue
                if _find_visible(text := self._text(found, path, clean, subject)):
                    parts.append(text)
                if not subject and type(found) is str:
                    subject = found
            if parts:
                return "\n".join(parts)
        raise self._missing(document)

    def read_all(self, documents: list[dict[str, Any]]) -> list[str]:
        """What `read` gives for strict JSON, a field at a time. Empty where it must look closer."""
        texts: list[str] = [""] * len(documents)
        subjects = texts
        odd: set[int] = set()
        for path in self._paths:
            found = path.find_all(documents)
            if (kinds := set(map(type, found))) == {NoneType}:
                continue
            if kinds != {str} or debezium.UNAVAILABLE in found:
                is_odd = (text is not None and not _is_text(text) for text in found)
                odd.update(compress(count(), is_odd))
                found = [text if type(text) is str else "" for text in found]
            parts = self._rules.clean_all(found, subjects)
            if not _all_start_visibly(parts):
                parts = [part if _find_visible(part) else "" for part in parts]
            if any(subjects):
                pairs = zip(texts, parts, strict=True)
                texts = [f"{a}\n{b}" if a and b else a or b for a, b in pairs]
                subjects = [a or b for a, b in zip(subjects, found, strict=True)]
            else:
                texts, subjects = parts, found
        for place in odd:
            texts[place] = ""
        return texts

    def is_whole(self, document: dict[str, Any]) -> bool:
        """Whether some field holds text, and none holds Debezium's filler."""
        found = [text for path in self._paths if (text := path.find(document)) is not None]
        return bool(found) and not any(text in debezium.FILLERS for text in found)

    def _text(self, found: Any, path: FieldPath, clean: Clean, subject: str) -> str:
        if type(found) is not str:
            return self._text_of_structure(found, path, clean, subject)
        if found == debezium.UNAVAILABLE:
            detail = f"Debezium left {path} out of this update; set REPLICA IDENTITY FULL."
            raise RefusalError("invalid_text", detail)
        text = found if found.isascii() else jsonvalue.without_surrogates(found)
        return clean(text, subject, False)

    def _text_of_structure(self, found: Any, path: FieldPath, clean: Clean, subject: str) -> str:
        if isinstance(found, Matches):
            return "\n".join(self._text(item, path, clean, subject) for item in found)
        if isinstance(found, dict) and found.get("type") == "doc":
            text = atlassian_to_text(found, mark_quotes=self._drop_quotes)
            return clean(jsonvalue.without_surrogates(text), subject, True)
        inside = f" (fields within: {fields_found(found)})" if isinstance(found, dict) else ""
        detail = (
            f"The field {path} is {jsonvalue.kind_of(found)}; send a string, or point "
            f"--text-field at one{inside}."
        )
        raise RefusalError("invalid_text", detail)

    def _missing(self, document: dict[str, Any]) -> RefusalError:
        names = " or ".join(map(str, self._paths))
        detail = (
            f"There is no visible text in {names}; send some, or set --text-field or --preset "
            f"(fields found: {fields_found(document)})."
        )
        return RefusalError("missing_text", detail)


def _all_start_visibly(texts: list[str]) -> bool:
    """One search for a chunk is far quicker than one for each text."""
    return all(texts) and not _find_invisible("".join(map(itemgetter(0), texts)))


def _is_text(found: object) -> bool:
    return type(found) is str and found != debezium.UNAVAILABLE
