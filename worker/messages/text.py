"""A ticket's text: found, checked, cleaned and joined."""

import re
from typing import Any

from worker.messages import debezium, jsonvalue
from worker.messages.paths import FieldPath, Matches, fields_found
from worker.messages.refusal import RefusalError
from worker.settings.cleaning import Cleaning
from worker.text import cleaning

# Anything but spaces, controls, and Unicode's default-ignorable code points.
_find_visible = re.compile(
    r"[^\s\x00-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f"
    r"\u202a-\u202e\u2060-\u206f\u2800\u3164\ufe00-\ufe0f\ufeff\uffa0\U000e0000-\U000e0fff]"
).search


class TextReader:
    def __init__(self, paths: list[FieldPath], rules: Cleaning) -> None:
        self._paths = paths
        self._html = rules.html
        self._drop_quotes = rules.drop_quotes

    def read(self, document: dict[str, Any]) -> str:
        parts = []
        for path in self._paths:
            found = path.find(document)
            if found is not None and _find_visible(text := self._clean(found, path)):
                parts.append(text)
        if not parts:
            raise self._missing(document)
        return "\n".join(parts)

    def _clean(self, found: Any, path: FieldPath) -> str:
        if type(found) is not str:
            return self._clean_structure(found, path)
        if found == debezium.UNAVAILABLE:
            detail = f"Debezium left {path} out of this update; set REPLICA IDENTITY FULL."
            raise RefusalError("invalid_text", detail)
        text = found if found.isascii() else jsonvalue.without_surrogates(found)
        if self._html and "<" in text and cleaning.looks_like_html(text):
            text = cleaning.html_to_text(text, mark_quotes=self._drop_quotes)
        return cleaning.without_quotes(text) if self._drop_quotes else text

    def _clean_structure(self, found: Any, path: FieldPath) -> str:
        if isinstance(found, Matches):
            return "\n".join(self._clean(item, path) for item in found)
        if isinstance(found, dict) and found.get("type") == "doc":
            text = cleaning.atlassian_to_text(found, mark_quotes=self._drop_quotes)
            text = jsonvalue.without_surrogates(text)
            return cleaning.without_quotes(text) if self._drop_quotes else text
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
