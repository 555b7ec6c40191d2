"""Emerging topics: groups of unfamiliar tickets, with their size, growth and telling words."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from worker.engines.embedding import embed
from worker.engines.protocol import Logits
from worker.models.checkpoint import open_checkpoint
from worker.models.conventions import conventions_of
from worker.models.files import naming_failures
from worker.models.model import Model
from worker.overview.groups import find_groups
from worker.overview.mix import is_beyond_chance
from worker.overview.words import Vocabulary
from worker.reports.terminal import one_line
from worker.settings.model import ModelSettings
from worker.training.fit import TAIL_SHARE, Stages
from worker.training.recipe import DEFAULT_ENCODER

_MOST_TOPICS = 10
_EXAMPLES = 3
_EXAMPLE_CHARS = 300
_MOST_TOKENS = 256
_SHRINK_ORIGIN_BY = 5  # tickets, since the mean of a few says little about the rest


class Sampled(NamedTuple):
    id: str
    label: str
    is_later: bool  # than the span's middle ticket
    text: str


def emerging_topics(
    tickets: Sequence[Sampled],
    ordinary: Sequence[str] | None,
    rows: Logits,
    scale: float,
    *,
    show_text: bool,
) -> list[dict[str, Any]]:
    """Large and growing topics first. Each ticket stands for `scale`.

    `rows` embeds `tickets`, then some of `ordinary`. Without those, nobody has said which tickets
    are unfamiliar, and only a group that grew is a topic.
    """
    usual = rows if ordinary is None else rows[len(tickets) :]
    origin = usual.sum(axis=0) / (len(usual) + _SHRINK_ORIGIN_BY)
    groups = [[tickets[n] for n in group] for group in find_groups(rows[: len(tickets)], origin)]
    if ordinary is None:
        groups = [group for group in groups if _trend(group) in ("new", "growing")]
        ordinary = [ticket.text for ticket in tickets if not ticket.is_later]
    groups.sort(key=lambda group: -sum(1 if ticket.is_later else -0.5 for ticket in group))
    rest = Vocabulary(ordinary)
    return [_topic(group, rest, scale, show_text) for group in groups[:_MOST_TOPICS]]


def embed_plainly(
    texts: list[str], model: Model, settings: ModelSettings, stages: Stages
) -> Logits:
    """Without the model's delta: tuning on its classes blurs what tells other topics apart."""
    with naming_failures(model.name):
        checkpoint = model.stored if model.head else open_checkpoint(DEFAULT_ENCODER)
        if model.head and not model.delta:
            tokenizer, pooling = model.tokenizer, model.head.pooling
        else:
            own = conventions_of(checkpoint)
            limit, pooling = min(own.max_tokens, _MOST_TOKENS), own.pooling
            tokenizer = checkpoint.tokenizer(limit, TAIL_SHARE, own.prompt)
    tickets, advance = tokenizer.tokenize(texts)[0], stages("Embedding", len(texts))
    return embed(checkpoint, tickets, settings.device, settings.threads, advance, pooling)


def _trend(group: list[Sampled]) -> str:
    later = sum(ticket.is_later for ticket in group)
    earlier = len(group) - later
    if not is_beyond_chance(earlier, later):
        return "no clear change"
    return "fading" if later < earlier else "growing" if earlier else "new"


def _topic(group: list[Sampled], rest: Vocabulary, scale: float, show_text: bool) -> dict[str, Any]:
    later = sum(ticket.is_later for ticket in group)
    earlier = len(group) - later
    topic = {
        "tickets": round(earlier * scale) + round(later * scale),
        "earlier": round(earlier * scale),
        "later": round(later * scale),
        "growth": later / earlier if earlier else None,
        "trend": _trend(group),
        "words": Vocabulary(ticket.text for ticket in group).telling(rest),
        "labelled_as": Counter(ticket.label for ticket in group).most_common(1)[0][0],
        "ids": [ticket.id for ticket in group[: 5 * _EXAMPLES]],
    }
    if show_text:
        distinct = dict.fromkeys(one_line(ticket.text, _EXAMPLE_CHARS) for ticket in group)
        topic["examples"] = list(distinct)[:_EXAMPLES]
    return topic
