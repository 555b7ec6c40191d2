"""Which tickets emerging topics are sought among, and their text. Importing this loads torch."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from worker.engines.bulk import run_all
from worker.engines.load import load_classifier
from worker.errors import StopError
from worker.kafka.client.cluster import Cluster
from worker.models.model import Model, open_model
from worker.overview import mix
from worker.overview.emerging import Sampled, embed_plainly, emerging_topics
from worker.overview.store import LabelStore
from worker.settings import Settings
from worker.training.fit import Stages
from worker.training.join import find_tickets

# The worker's marks, those that --model gives now, or every ticket.
Basis = Literal["marks", "model", "growth"]

_IS_MARKED = "instr(review, 'unfamiliar')"
_MOST_GROUPED = 3000  # tickets; grouping takes the square of it in memory
_MOST_SCORED = 10_000
_MOST_ORDINARY = 2000
_ENOUGH_FOR_AN_ORIGIN = 300
# A worker that marks gives about 1 in 20, so this many with none means that it did not.
_LONGEST_UNMARKED_START = 300


@dataclass
class TopicSearch:
    settings: Settings
    cluster: Cluster
    store: LabelStore
    middle: mix.Middle
    start: str | int
    stages: Stages
    notes: list[str]

    def run(self, *, show_text: bool) -> tuple[Basis | None, list[dict[str, Any]]]:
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
        sample, ordinary, scale = self._sample(basis, model)
        if not sample:
            return None, []
        if basis == "model":
            classifier = load_classifier(replace(settings, marks_unfamiliar=True))
            tickets = [one.token_ids for one in classifier.encode([t.text for t in sample])]
            logits = run_all(classifier.engine, tickets, self.stages("Scoring", len(sample)))
            marked = list(zip(sample, classifier.scoring.unfamiliar(logits) or (), strict=True))
            ordinary = [t.text for t, is_marked in marked if not is_marked][:_MOST_ORDINARY]
            sample = [t for t, is_marked in marked if is_marked]
            scale *= max(1, len(sample) / _MOST_GROUPED)
            del sample[_MOST_GROUPED:]
        if scale > 1:
            self.notes.append(f"Topics' sizes are estimated from 1 ticket in {scale:.1f}.")
        if not sample:
            return basis, []
        texts = [*(ticket.text for ticket in sample), *ordinary[:_ENOUGH_FOR_AN_ORIGIN]]
        rows = embed_plainly(texts, model, settings, self.stages)
        rest = None if basis == "growth" else ordinary
        return basis, emerging_topics(sample, rest, rows, scale, show_text=show_text)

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
                f"No ticket before {mix.iso(first_ms)} is marked unfamiliar. If the worker began "
                "to mark them then, topics seem newer than they are: give its --model."
            )
        return "marks"

    def _sample(self, basis: Basis, model: Model) -> tuple[list[Sampled], list[str], float]:
        """An even sample, the texts of some other tickets, and how many each one stands for."""
        among = f"current WHERE {_IS_MARKED}" if basis == "marks" else "current"
        query = f"SELECT id, label, {mix.IS_LATER} FROM {among} ORDER BY place_of(id) LIMIT ?"
        limit = _MOST_SCORED if basis == "model" else _MOST_GROUPED
        chosen = {row[0]: row for row in self.store.rows(query, *self.middle, limit)}
        others = _MOST_ORDINARY if basis == "marks" else 0
        found = find_tickets(
            self.settings, self.cluster, chosen, model.cleaning, others=others, start=self.start
        )
        texts = found.texts
        sample = [
            Sampled(key, label, is_later, texts[key])
            for key, label, is_later in chosen.values()
            if key in texts
        ]
        if unread := len(chosen) - len(sample) - len(found.deleted):
            self.notes.append(
                f"Emerging topics leave out {unread:,} of {len(chosen):,} tickets, which have "
                "expired or cannot be read, so they may seem newer than they are. Check "
                "--input-topic, --id-field and --text-field, or shorten the span."
            )
        return sample, list(found.others.values()), self.store.count(among) / len(chosen)
