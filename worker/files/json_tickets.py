"""The tickets in a JSON file, which may be pages of an API's answer."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, repeat
from typing import Any

from worker.files import names
from worker.files.fields import SAMPLE_SIZE, fields_in_json
from worker.files.record import FileError, FileRecord
from worker.messages import jsonvalue, presets
from worker.messages.decode import Decoder
from worker.messages.refusal import RefusalError
from worker.settings.cleaning import Cleaning
from worker.settings.messages import MessageSettings

# Where Zendesk, Jira, HubSpot, ServiceNow, Salesforce, Intercom and Zoho put a page's tickets.
_LISTS = ("tickets", "issues", "results", "result", "records", "conversations", "data")
_PAGE_OPENING = re.compile(rb'\{[^{\[]{0,500}"(%b)"\s*:\s*\[' % "|".join(_LISTS).encode())


class JsonTickets:
    def __init__(
        self,
        records: Iterator[FileRecord],
        settings: MessageSettings,
        other_fields: Sequence[str],
        trained_on: Sequence[str],
        *,
        is_slow: bool,
    ) -> None:
        self._rest = _without_pages(records, settings)
        self._first: list[FileRecord] = []
        self._failure: FileError | UnicodeError | None = None
        try:
            self._first.extend(islice(self._rest, 1 if is_slow else SAMPLE_SIZE))
        except (FileError, UnicodeError) as error:
            self._failure = error  # the records before it are sound
        documents = filter(None, (document_of(record, settings) for record in self._first))
        self.fields = fields_in_json(documents, settings, trained_on, other_fields)
        self.settings = self.fields.applied_to(settings)
        self._decoder = Decoder(replace(self.settings, only=()), Cleaning(html=False))

    def entries(self) -> Iterator[tuple[None, FileRecord]]:
        yield from zip(repeat(None), self._first)
        if self._failure:
            raise self._failure
        yield from zip(repeat(None), self._rest)

    def starts_with_ids(self) -> bool:
        return any(map(self.has_id, self._first))

    def may_have_ids_later(self) -> bool:
        return len(self._first) == SAMPLE_SIZE

    def has_id(self, record: FileRecord) -> bool:
        """An exported dead letter counts, since it had one or was refused for that."""
        if record.is_exported:
            return True
        decoded = self._decoder.decode(None, record.value)
        return bool(getattr(decoded, "id", None)) or getattr(decoded, "reason", "") == "invalid_id"


def document_of(record: FileRecord, settings: MessageSettings) -> dict[str, Any] | None:
    try:
        document = jsonvalue.parse(record.value or b"", settings.max_depth, exact=True)
    except RefusalError:
        return None
    return document if isinstance(document, dict) else None


def _without_pages(
    records: Iterator[FileRecord], settings: MessageSettings
) -> Iterator[FileRecord]:
    """If the first record is a page, the tickets of each page, numbered in order."""
    if (first := next(records, None)) is None:
        return
    if _page(first, settings) is None:
        yield first
        yield from records
        return
    count = 0
    for record in chain([first], records):
        items = _page(record, settings)
        for value in [record.value] if items is None else map(jsonvalue.dump, items):
            count += 1
            yield FileRecord(count, None, value)


def _page(record: FileRecord, settings: MessageSettings) -> list[Any] | None:
    if record.is_exported or not record.value:
        return None
    if (document := document_of(record, settings)) is None:
        opening = _PAGE_OPENING.match(record.value)
        if opening and len(record.value) > settings.max_value_bytes:
            remedy = f"Pipe it through `jq -c '.{opening[1].decode()}[]'`, and read `-`"
            raise FileError(f"its list of tickets is too long to take out. {remedy}")
        return None
    paths = [presets.id_path(settings), *presets.text_paths(settings)]
    if any(path.find(document) is not None for path in paths):
        return None
    lists = [document[name] for name in _LISTS if isinstance(document.get(name), list)]
    is_page = len(lists) == 1 and all(isinstance(item, dict) for item in lists[0])
    return lists[0] if is_page and not names.BODIES.among(document) else None
