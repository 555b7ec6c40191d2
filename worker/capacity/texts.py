"""Tickets' texts and token counts, as the worker would get them."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from worker.config.settings import MessageSettings
from worker.core.records import Cleaning, Rejection, Ticket
from worker.errors import UsageError
from worker.files import read_records
from worker.files.samples import CORPUS
from worker.messages.decode import Decoder
from worker.models.model import Model


def token_counts(model: Model, texts: Iterable[str]) -> NDArray[np.int64]:
    remaining = iter(texts)
    chunks = iter(lambda: list(itertools.islice(remaining, 512)), [])
    encoded = itertools.chain.from_iterable(map(model.tokenizer.encode, chunks))
    return np.fromiter((len(one.token_ids) for one in encoded), np.int64)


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
