"""Emerging topics: groups of tickets that surged or are unfamiliar, with their keywords."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Literal

import numpy as np

from worker.config.commands import DEFAULT_ENCODER, TAIL_SHARE, ReportOptions
from worker.config.settings import ModelSettings, Settings
from worker.engines.choose import quick_engine
from worker.engines.hardware import restoring_torch_threads, usable_cores
from worker.engines.load import load_classifier
from worker.engines.protocol import run_all
from worker.errors import StopError
from worker.kafka.client.cluster import Cluster
from worker.models.checkpoint import conventions_of, open_checkpoint
from worker.models.files import naming_failures
from worker.models.model import Model, open_model
from worker.models.weights import Head
from worker.progress import begin
from worker.reports.blocks import one_line
from worker.reports.figures import IS_LATER, LabelStore, Middle, iso
from worker.reports.keywords import Vocabulary
from worker.reports.surges import (
    FOR_A_REPORT,
    HISTORY,
    Detector,
    Embeddings,
    Places,
    Sighting,
    Surge,
    unit,
)
from worker.text.sensitive import masked
from worker.training.join import Moment, find_tickets

# Which tickets are unfamiliar: those that the worker marked, those that --model marks now, or none.
Basis = Literal["marks", "model", "growth"]

_IS_MARKED = "instr(review, 'unfamiliar')"
_MOST_MARKED = 2000  # of the sample; they are few, so they get more than their share
# A worker that marks gives about 1 in 20, so this many with none means that it did not.
_LONGEST_UNMARKED_START = 300
_MOST_TOPICS = 10
_EXAMPLES = 3
_EXAMPLE_CHARS = 300
_MOST_TOKENS = 128
_FEWEST_MEMBERS = 5
_NEAR_COSINE = 0.4
_SAME_TOPIC_COSINE = 0.7  # between two groups' means
_SHIFTS = 4


@dataclass(eq=False, kw_only=True)
class Sampled(Sighting):
    label: str
    is_later: bool  # than the span's middle ticket
    is_unfamiliar: bool


@dataclass
class TopicSearch:
    options: ReportOptions
    settings: Settings
    cluster: Cluster
    store: LabelStore
    middle: Middle
    notes: list[str]
    is_reading_known: bool

    def run(self) -> tuple[Basis | None, list[dict[str, Any]]]:
        if missing := self.cluster.missing(self.settings.input_topics):
            self.notes.append(
                f"Emerging topics need the tickets, and there is no topic {missing[0]}. Check "
                "--input-topic."
            )
            return None, []
        # A config file that is shared with the worker may name a plug-in, or pin another model.
        settings = replace(self.settings.model, engine="auto", expect_digest=None)
        try:
            model = open_model(settings)
        except StopError as error:
            if settings.model:
                raise
            self.notes.append(f"Emerging topics need an encoder. {error}")
            return None, []
        basis = self._basis(model)
        if not (sample := self._sample(basis, model)):
            return None, []
        texts = [ticket.text for ticket in sample]
        if basis == "model":
            classifier = load_classifier(replace(settings, marks_unfamiliar=True))
            tickets = [one.token_ids for one in classifier.encode(texts)]
            begin("Scoring", len(sample))
            logits = run_all(classifier.engine, tickets)
            for ticket, mark in zip(
                sample, classifier.scoring.unfamiliar(logits) or (), strict=True
            ):
                ticket.is_unfamiliar = mark
        if (weight := max(ticket.weight for ticket in sample)) > 1:
            self.notes.append(f"Topics' sizes are estimated from 1 ticket in up to {weight:.1f}.")
        begin("Embedding", len(texts))
        with restoring_torch_threads():
            rows = plain_encoder(model, settings)(texts)
        return basis, emerging_topics(sample, rows, show_text=self.options.show_text)

    def _basis(self, model: Model) -> Basis:
        store = self.store
        [first_ms] = next(store.rows(f"SELECT min(time_ms) FROM current WHERE {_IS_MARKED}"))
        are_late = store.count("current WHERE time_ms < ?", first_ms) > _LONGEST_UNMARKED_START
        if self.settings.model.model and model.familiarity:
            are_its_own = not store.count("current WHERE digest != ?", model.digest)
            return "marks" if first_ms is not None and are_its_own and not are_late else "model"
        if first_ms is None:
            if self.settings.model.model:
                self.notes.append(f"{model.name} cannot tell which tickets are unfamiliar.")
            return "growth"
        if are_late:
            self.notes.append(
                f"No ticket before {iso(first_ms)} is marked unfamiliar. If the worker began "
                "to mark them then, topics seem newer than they are: give its --model."
            )
        return "marks"

    def _sample(self, basis: Basis, model: Model) -> list[Sampled]:
        """Oldest first. It is even among the marked tickets, and among the others."""
        marked = f"ifnull({_IS_MARKED}, 0)" if basis == "marks" else "0"
        columns = f"time_ms, offset, id, label, {IS_LATER}"
        chosen: list[tuple[Any, ...]] = []
        for is_marked, most in ((True, _MOST_MARKED), (False, HISTORY)):
            among = f"current WHERE {'' if is_marked else 'NOT '}{marked}"
            query = f"SELECT {columns} FROM {among} ORDER BY place_of(id) LIMIT ?"
            rows = list(self.store.rows(query, *self.middle, most - len(chosen)))
            weight = self.store.count(among) / max(1, len(rows))
            chosen += [(*row, is_marked, weight) for row in rows]
        wanted = {row[2]: Moment() for row in chosen}
        found = find_tickets(
            self.settings,
            self.cluster,
            wanted,
            model.cleaning,
            model.text_fields,
            is_reading_known=self.is_reading_known,
            start=self.options.start_from,
        )
        sample = [
            Sampled(
                key, ms, found.texts[key], weight, label=label, is_later=later, is_unfamiliar=mark
            )
            for ms, _, key, label, later, mark, weight in sorted(chosen)
            if key in found.texts
        ]
        if unread := sum(cause != "deleted" for cause in found.missing.values()):
            self.notes.append(
                f"Emerging topics leave out {unread:,} of {len(chosen):,} tickets, which have "
                "expired or cannot be read, so they may seem newer than they are. Check "
                "--input-topic, --id-field and --text-field, or shorten the span."
            )
        return sample


def plain_encoder(model: Model, settings: ModelSettings) -> Callable[[list[str]], Embeddings]:
    """Without the model's delta: tuning on its classes blurs what tells other topics apart."""
    with naming_failures(model.name):
        checkpoint = model.stored if model.head else open_checkpoint(DEFAULT_ENCODER)
        if model.head and not model.delta:
            tokenizer, pooling = model.tokenizer, model.head.pooling
        else:
            own = conventions_of(checkpoint)
            limit, pooling = min(own.max_tokens, _MOST_TOKENS), own.pooling
            tokenizer = checkpoint.tokenizer(limit, TAIL_SHARE, own.prompt)
        threads = settings.threads or usable_cores()
        engine = quick_engine(checkpoint, Head(pooling, True), tokenizer, settings.device, threads)
    return lambda texts: run_all(engine, tokenizer.tokenize(texts)[0])


def emerging_topics(
    tickets: Sequence[Sampled], rows: Embeddings, *, show_text: bool
) -> list[dict[str, Any]]:
    """Surges that go on, those that are over, then the unfamiliar. `tickets` are oldest first."""
    detector = Detector(FOR_A_REPORT)
    detector.watch(tickets, rows)
    is_unfamiliar = np.array([ticket.is_unfamiliar for ticket in tickets])
    # What all of a desk's tickets share would make each seem near every other.
    usual = rows[~is_unfamiliar]
    centred = unit(rows - usual.sum(axis=0) / (len(usual) + _FEWEST_MEMBERS))
    free = np.array([ticket.surge is None for ticket in tickets])
    groups: list[tuple[Places, Surge | None]] = []
    for found in detector.surges:
        is_member = (free & found.covers(rows)) | [ticket.surge is found for ticket in tickets]
        groups.append((np.flatnonzero(is_member), found))
        free &= ~is_member
    for members in _dense(centred, np.flatnonzero(free & is_unfamiliar)):
        alike = [_mean(centred[members]) @ _mean(centred[other]) for other, _ in groups]
        if max(alike, default=0) < _SAME_TOPIC_COSINE:
            groups.append((members, None))
        else:
            other, surge = groups.pop(int(np.argmax(alike)))
            groups.append((np.concatenate([other, members]), surge))
    grouped = {int(member) for members, _ in groups for member in members}
    rest = Vocabulary(ticket.text for n, ticket in enumerate(tickets) if n not in grouped)
    ranked = []
    for members, surge in groups:
        typical_first = members[np.argsort(-centred[members] @ _mean(centred[members]))]
        topic = _topic([tickets[n] for n in typical_first], surge, rest, show_text)
        rank = bool(surge and surge.is_open), bool(surge), topic["later"] - topic["earlier"] / 2
        ranked.append((rank, topic))
    ranked.sort(key=itemgetter(0), reverse=True)
    return [topic for _, topic in ranked[:_MOST_TOPICS]]


def _dense(all_rows: Embeddings, among: Places) -> Iterator[Places]:
    """A group starts at the ticket with most neighbours left, and moves to its members' mean."""
    rows = all_rows[among]
    near = rows @ rows.T >= _NEAR_COSINE
    neighbours, free = near.sum(axis=1), np.ones(len(rows), np.bool_)
    while neighbours.max(initial=0) >= _FEWEST_MEMBERS - 1:
        seed = int(neighbours.argmax())
        members = near[seed] & free
        for _ in range(_SHIFTS):
            members = (rows @ _mean(rows[members]) >= _NEAR_COSINE) & free
        neighbours[seed] = 0
        if members.sum() >= _FEWEST_MEMBERS:
            yield among[members]
            free &= ~members
            neighbours = (neighbours - near[members].sum(axis=0)) * free


def _mean(rows: Embeddings) -> Embeddings:
    return unit(rows.sum(axis=0))


def _topic(
    group: list[Sampled], surge: Surge | None, rest: Vocabulary, show_text: bool
) -> dict[str, Any]:
    later = round(sum(ticket.weight for ticket in group if ticket.is_later))
    earlier = round(sum(ticket.weight for ticket in group if not ticket.is_later))
    # Only the detector says that a topic grows: of ten groups, one often does so by chance.
    trend = "no clear change"
    if surge:
        trend = "fading" if not surge.is_open else "growing" if earlier else "new"
    topic = {
        "tickets": earlier + later,
        "earlier": earlier,
        "later": later,
        "unfamiliar": round(sum(ticket.weight for ticket in group if ticket.is_unfamiliar)),
        "growth": later / earlier if earlier else None,
        "trend": trend,
        "started": surge and iso(surge.started_ms),
        "words": Vocabulary(ticket.text for ticket in group).keywords(rest),
        "labelled_as": Counter(ticket.label for ticket in group).most_common(1)[0][0],
        "ids": [ticket.id for ticket in group[: 5 * _EXAMPLES]],
    }
    if show_text:
        distinct = dict.fromkeys(one_line(masked(t.text), _EXAMPLE_CHARS) for t in group)
        topic["examples"] = list(distinct)[:_EXAMPLES]
    return topic
