"""Tickets' texts and token counts, as the worker would get them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker.config.settings import MessageSettings, ModelSettings
from worker.core.records import Cleaning, Encoded, Rejection, Ticket
from worker.errors import UsageError
from worker.files import read_records
from worker.files.samples import CORPUS
from worker.messages.decode import Decoder


class Tokenizing(NamedTuple):
    digest: str
    cleaning: Cleaning
    encode: Callable[[list[str]], list[Encoded]]
    text_fields: Sequence[str] = ()  # that the model was trained on

    def lengths(self, texts: Iterable[str]) -> NDArray[np.int64]:
        remaining = iter(texts)
        chunks = iter(lambda: list(itertools.islice(remaining, 512)), [])
        return np.fromiter((len(one.token_ids) for c in chunks for one in self.encode(c)), np.int64)


def open_tokenizing(settings: ModelSettings) -> Tokenizing:
    """A model's tokenizer, with no engine."""
    from worker.models.model import open_model  # slow to import

    model = open_model(settings)
    return Tokenizing(model.digest, model.cleaning, model.tokenizer.encode, model.text_fields)


def sample_texts(
    path: str | None,
    settings: MessageSettings,
    cleaning: Cleaning,
    trained_on: Sequence[str] = (),
    limit: int = 20_000,
) -> list[str]:
    """From the start of a file of tickets, or of the built-in corpus."""
    if path is None:
        path, settings = str(CORPUS), MessageSettings()
    tickets = read_records(path, settings, (), trained_on)
    # The key stands in for a missing ID.
    records = (replace(record, key=b"row") for record in itertools.islice(tickets, limit))
    decoder = Decoder(tickets.settings, cleaning, trained_on=trained_on)
    decoded = [content for _, content in decoder.each(records)]
    if texts := [content.text for content in decoded if isinstance(content, Ticket)]:
        return texts
    why = next((content.detail for content in decoded if isinstance(content, Rejection)), "")
    raise UsageError(f"{path} holds no ticket to learn from. {why}".strip())
