"""Why a ticket got its label: how far the label's score falls without each passage."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from worker.engines.protocol import run_all
from worker.errors import StopError, describe_without_text
from worker.models.scores import Scores
from worker.models.tokenizing import TicketTokenizer
from worker.text.sensitive import masked

if TYPE_CHECKING:
    from worker.engines.load import EngineClassifier

MAX_PASSAGES = 24  # each costs one more pass over the ticket
_GIVEN = 3
_TICKETS_AT_ONCE = 64
_MAX_CHARS_PER_TOKEN = 32
# A sentence or a line, or else some words of a long one.
_SENTENCE = re.compile(
    r"\s*(?:.{1,200}?(?:[.!?…]+[\"'”)]*\s|[。！？]+|\n|\Z)|.{1,100}\s|.{1,100})\s*", re.DOTALL
)
_WORD = re.compile(r"\s*(?:[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]{1,3}|\S+)\s*")

Span = tuple[int, int]


class Passage(NamedTuple):
    text: str  # with card numbers and the like masked
    weight: float  # how far the label's score falls without it
    start: int  # in the cleaned text


def explain(
    model: "EngineClassifier", labelled: Iterable[tuple[str, str]], head: int = 0
) -> Iterator[list[Passage]]:
    """For each cleaned text and its label, strongest first. Nothing else may run the model."""
    (columns, named), tickets = model.scoring.spans[head], iter(labelled)
    while some := list(islice(tickets, _TICKETS_AT_ONCE)):
        spans = [_passages(model.tokenizer, text) for text, _ in some]
        versions = [
            "".join(text[slice(*span)] for span in own if span != left_out).strip() or "."
            for (text, _), own in zip(some, spans, strict=True)
            for left_out in (None, *own)
        ]
        scores = iter(_scores(model, versions))
        for (text, label), own in zip(some, spans, strict=True):
            column = columns.start + named.labels.index(label)
            whole, *without = (float(row[column]) for row in islice(scores, 1 + len(own)))
            shown = masked(text)
            found = (
                Passage(shown[slice(*span)].strip(), round(whole - score, 6), span[0])
                for span, score in zip(own, without, strict=True)
            )
            yield sorted((p for p in found if p.weight > 0), key=lambda p: -p.weight)[:_GIVEN]


def _passages(tokenizer: TicketTokenizer, text: str) -> list[Span]:
    """They cover what the model reads. A single sentence is cut into words."""
    read = _parts_read(tokenizer, text)
    for pattern in (_SENTENCE, _WORD):
        parts = [[found.span() for found in pattern.finditer(text, *part)] for part in read]
        if (total := sum(map(len, parts))) > 1:
            break
    step = math.ceil(total / (MAX_PASSAGES - len(parts) + 1)) or 1
    groups = (part[n : n + step] for part in parts for n in range(0, len(part), step))
    return [(group[0][0], group[-1][1]) for group in groups]


def _parts_read(tokenizer: TicketTokenizer, text: str) -> list[Span]:
    """Without the rest of a long ticket, which would move in for a passage that is left out."""
    if not tokenizer.encode([text])[0].truncated:
        return [(0, len(text))]

    def tokens(part: str) -> int:
        return len(tokenizer.encode([part])[0].token_ids)

    sizes = range(1, min(len(text), _MAX_CHARS_PER_TOKEN * tokenizer.max_tokens))
    of_tail = round(tokenizer.max_tokens * tokenizer.tail_share)
    head = bisect_right(sizes, tokenizer.max_tokens - of_tail - 1, key=lambda n: tokens(text[:n]))
    tail = bisect_right(sizes, of_tail, key=lambda n: tokens(text[-n:]))
    return [(0, head), (max(head, len(text) - tail), len(text))]


def _scores(model: "EngineClassifier", texts: list[str]) -> Scores:
    tickets, _ = model.tokenizer.tokenize(texts)
    try:
        return model.scoring(run_all(model, tickets))
    except Exception as error:
        cause = describe_without_text(error)
        raise StopError(
            f"The model failed on a ticket with a passage left out ({cause})."
        ) from None
