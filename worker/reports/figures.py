"""`report`'s figures. Labels go into a temporary database, so memory does not follow the span."""

import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import orjson

from worker.config.commands import ReportOptions
from worker.config.settings import Settings
from worker.core.records import Record
from worker.engines.hardware import restoring_torch_threads
from worker.engines.load import load_classifier
from worker.engines.protocol import run_all
from worker.errors import StopError
from worker.kafka.client.cluster import Cluster
from worker.kafka.client.reading import as_the_worker_reads
from worker.kafka.tools.reader import read_topic
from worker.messages.labels import Label, read_label
from worker.models.folder import TrainedFields
from worker.models.locate import trained_fields
from worker.models.model import Model, open_model
from worker.progress import begin
from worker.reports.blocks import Report
from worker.reports.surges import HISTORY, Sampled, emerging_topics, iso, plain_encoder
from worker.training.corrections import Answer, Correction, Corrections, read_corrections, respelled
from worker.training.join import Moment, find_tickets, place_of

SCHEMA = 1
_FIRST_HEAD = ""
_LATEST_MS = 253_402_300_799_000  # the end of the year 9999

# Equal halves of the tickets compare fairly, whatever the bursts and the lulls.
_TABLES = """
CREATE TABLE labels (
    id, scope, time_ms, origin, offset, written_ms, digest, model, label, review, answers, deleted,
    PRIMARY KEY (id, scope)
) WITHOUT ROWID;
CREATE TABLE middle (time_ms, offset, id);
CREATE VIEW current AS SELECT *, (time_ms, offset, id) >= (SELECT * FROM middle) AS is_later,
    ifnull(instr(review, 'unfamiliar'), 0) > 0 AS is_marked
    FROM labels WHERE scope = '' AND NOT deleted;
CREATE VIEW of_models AS SELECT * FROM labels WHERE scope != '' AND NOT deleted;
"""
# A crash repeats labels, so within a partition the ticket's offset says which is current.
_PUT = """
INSERT INTO labels VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0)
ON CONFLICT (id, scope) DO UPDATE SET
    (time_ms, origin, offset, written_ms, digest, model, label, review, answers, deleted) = (
        excluded.time_ms, excluded.origin, excluded.offset, excluded.written_ms, excluded.digest,
        excluded.model, excluded.label, excluded.review, excluded.answers, 0
    )
WHERE CASE WHEN origin = excluded.origin THEN excluded.offset >= offset + deleted
    ELSE excluded.time_ms >= time_ms END
"""
_MOST_PERIODS = 60
_DAY_S = 86_400
_PERIODS_S = (1, 10, 60, 300, 900, 3600, 6 * 3600, *(n * _DAY_S for n in (1, 7, 28, 364, 3640)))
_CHANCE_DEVIATIONS = 3.5
_CAVEAT = (
    "Agreement is not accuracy. People correct mostly mistakes, and do not see them all, so "
    "agreement usually understates it, and the share of labels that are known to be wrong is only "
    "a floor. They meet if a random sample is checked, and its right labels are confirmed too. "
    "Models that labelled different tickets cannot be ranked by either."
)
_MOST_CONFUSIONS = 10
# Which tickets are unfamiliar: those that the worker marked, those that --model marks now, or none.
Basis = Literal["marks", "model", "growth"]
_MOST_MARKED = 2000  # of the sample; they are few, so they get more than their share
# A worker that marks gives about 1 in 20, so this many with none means that it did not.
_LONGEST_UNMARKED_START = 300


class LabelStore:
    """`current` has a row for each ticket, and `of_models` for each ticket and model's digest."""

    def __init__(
        self, database: sqlite3.Connection, records: Iterable[Record], start_ms: int, end_ms: float
    ) -> None:
        database.executescript(_TABLES)
        database.create_function("place_of", 1, place_of, deterministic=True)
        self._database = database
        self.label_records = self.malformed = 0  # the first within the span
        self.first_malformed, self.has_seen_a_label = "", False
        self.is_multi_label: dict[str, bool] = {}  # of each head that some label has
        for record in records:
            if record.value is None:
                deleted_id = (record.key or b"").decode(errors="replace")
                self.rows("UPDATE labels SET deleted = 1 WHERE id = ?", deleted_id)
            elif label := read_label(record):
                self.has_seen_a_label = True
                written_ms = min(record.timestamp_ms or 0, _LATEST_MS)
                # A sender sets its ticket's time, which cannot truly be after the label's.
                time_ms = min(label.source.timestamp_ms or written_ms, written_ms or _LATEST_MS)
                if start_ms <= time_ms < end_ms:
                    self._put(label, time_ms, written_ms)
            else:
                self.malformed += 1
                self.first_malformed = self.first_malformed or record.place
        self.tickets = self.count("current")
        in_order = "SELECT time_ms, offset, id FROM current ORDER BY 1, 2, 3"
        self.rows(f"INSERT INTO middle {in_order} LIMIT 1 OFFSET ?", self.tickets // 2)

    def _put(self, label: Label, time_ms: int, written_ms: int) -> None:
        self.label_records += 1
        source, model, heads = label.source, label.model, {_FIRST_HEAD: label, **label.heads}
        self.is_multi_label |= {name: head.labels is not None for name, head in heads.items()}
        answers = {name: [h.label] if h.labels is None else h.labels for name, h in heads.items()}
        review = " ".join(label.review_reasons) if label.needs_review else None
        place = time_ms, f"{source.topic}:{source.partition}", source.offset, written_ms
        row = *place, model.digest, model.name, label.label, review
        self.rows(_PUT, label.id, "", *row, None)
        self.rows(_PUT, label.id, model.digest, *row, orjson.dumps(answers))

    def rows(self, query: str, *values: object) -> Iterator[Any]:
        return self._database.execute(query, values)

    def count(self, rows: str, *values: object) -> int:
        """`rows` is what follows FROM."""
        return int(next(self.rows(f"SELECT count(*) FROM {rows}", *values))[0])

    def mix(self) -> list[Report]:
        query = """SELECT label, count(*), sum(is_later), count(review) FROM current
            GROUP BY 1 ORDER BY 2 DESC, 1"""
        tickets, earlier_half = self.tickets, self.tickets // 2
        return [
            {
                "label": label,
                "tickets": count,
                "share": count / tickets,
                "earlier_share": _share(count - later, earlier_half),
                "later_share": later / (tickets - earlier_half),
                # By more than a shuffle would make the halves differ.
                "moved": (2 * later - count) ** 2
                > _CHANCE_DEVIATIONS**2 * count * (1 - count / tickets) + 1,
                "review_share": for_review / count,
            }
            for label, count, later, for_review in self.rows(query)
        ]

    def review(self) -> Report:
        reasons, total = Counter[str](), 0
        query = "SELECT review, count(*) FROM current WHERE review NOT NULL GROUP BY 1"
        for joined, count in self.rows(query):
            total += count
            reasons.update(dict.fromkeys(joined.split(), count))
        share = _share(total, self.tickets)
        return {"tickets": total, "share": share, "reasons": dict(reasons.most_common())}

    def timeline(self, first_ms: int, last_ms: int) -> Report:
        """In the shortest round periods that are few enough, with the empty ones."""
        for period_s in _PERIODS_S:
            numbers = range(first_ms // (period_s * 1000), last_ms // (period_s * 1000) + 1)
            if len(numbers) <= _MOST_PERIODS:
                break
        periods: list[Report] = [
            {"start": iso(number * period_s * 1000), "tickets": 0, "needs_review": 0, "labels": {}}
            for number in (numbers if self.tickets else ())
        ]
        query = "SELECT time_ms / ?, label, count(*), count(review) FROM current GROUP BY 1, 2"
        for number, label, count, for_review in self.rows(query, period_s * 1000):
            period = periods[number - numbers.start]
            period["tickets"] += count
            period["needs_review"] += for_review
            period["labels"][label] = count
        return {"period_s": period_s, "periods": periods}

    def agreement(self, corrections: Mapping[str, Correction]) -> list[Report]:
        """The newest model first. A ticket that two models labelled counts for each."""
        query = """SELECT digest, max(model), count(*) FROM of_models
            GROUP BY 1 ORDER BY max(written_ms) DESC, 1"""
        return [self._of_model(corrections, *model) for model in list(self.rows(query))]

    def _of_model(
        self, corrections: Mapping[str, Correction], digest: str, name: str, tickets: int
    ) -> Report:
        given: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)  # by head and ID
        right: defaultdict[str, dict[str, Answer]] = defaultdict(dict, {_FIRST_HEAD: {}})
        classes: defaultdict[str, set[str]] = defaultdict(set)
        labelled_later, heads = 0, {}
        query = "SELECT id, written_ms, answers FROM of_models WHERE digest = ?"
        for ticket_id, written_ms, answers in self.rows(query, digest):
            correction = corrections.get(ticket_id)
            if correction and correction.made.is_exact:
                labelled_later += written_ms > correction.made.time_ms
            for head, labels in orjson.loads(answers).items():
                classes[head].update(labels)
                if correction and (truth := correction.answer(head or None)) is not None:
                    given[head][ticket_id], right[head][ticket_id] = labels, truth
        for head in sorted(right):
            truths = respelled(right[head], classes[head], multi_label=self.is_multi_label[head])
            pairs = (({*given[head][key]}, {*truth}) for key, truth in truths.items())
            heads[head] = _compared(pairs, tickets)
        model = {"digest": digest, "name": name, "tickets": tickets, **heads.pop(_FIRST_HEAD)}
        return model | {"labelled_after_correction": labelled_later, "heads": heads}


def _compared(pairs: Iterable[tuple[set[str], set[str]]], tickets: int) -> Report:
    """Each pair is what a corrected ticket was given, and what was right."""
    right, found, mistaken = Counter[str](), Counter[str](), Counter[str]()
    confusions, agreed = Counter[tuple[str, str]](), 0
    for given, truth in pairs:
        right.update(truth)
        found.update(truth & given)
        mistaken.update(given - truth)
        if given == truth:
            agreed += 1
        else:
            confusions[", ".join(sorted(given)), ", ".join(sorted(truth))] += 1
    mistakes, wrong = (right - found) + mistaken, confusions.total()
    worst = sorted(confusions.items(), key=lambda item: (-item[1], item[0]))[:_MOST_CONFUSIONS]
    return {
        **_agreed(agreed, agreed + wrong),
        "known_wrong_share": wrong / tickets,
        "classes": [
            {"label": name, **_agreed(found[name], right[name]), "given_wrongly": mistaken[name]}
            for name in sorted(right | mistaken, key=lambda name: (-mistakes[name], name))
        ],
        "confusions": [{"given": a, "correct": b, "tickets": count} for (a, b), count in worst],
    }


def _agreed(agreed: int, corrections: int) -> Report:
    return {"corrections": corrections, "agreed": agreed, "agreement": _share(agreed, corrections)}


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


class Survey:
    """Reads the labels, the corrections and the tickets, with a note of what it cannot."""

    def __init__(
        self, options: ReportOptions, settings: Settings, database: sqlite3.Connection
    ) -> None:
        self._options, self._cluster, self._notes = options, Cluster(settings.kafka), list[str]()
        topic, start, end = settings.kafka.output_topic, options.start_from, options.until
        start_ms = max(0, start) if isinstance(start, int) else 0
        end_ms = end if isinstance(end, int) else math.inf
        records = read_topic(self._cluster, topic, start_ms or "earliest")
        self._store = store = LabelStore(database, records, start_ms, end_ms)
        if store.malformed and not store.has_seen_a_label:
            raise StopError(f"No record in {topic} is a label. Check --output-topic.")
        if store.malformed:
            first = f"The first is at {store.first_malformed}."
            self._notes.append(f"Records that are not labels: {store.malformed:,}. {first}")
        sources, told = settings.corrections, None
        if options.emerging or sources.corrections_field or sources.corrections:
            told = as_the_worker_reads(settings, self._cluster, self._notes.extend)
        self._settings, self._is_reading_known = told or settings, bool(told)

    def figures(self) -> Report:
        store, corrections = self._store, self._corrections()
        query = "SELECT min(time_ms), (SELECT time_ms FROM middle), max(time_ms) FROM current"
        times = dict(zip(("first", "middle", "last"), next(store.rows(query)), strict=True))
        deleted = store.count("labels WHERE scope = '' AND deleted")
        labelled = store.rows("SELECT DISTINCT id FROM of_models")
        basis, topics = self._emerging() if store.tickets and self._options.emerging else (None, [])
        return {
            "schema": SCHEMA,
            "topic": self._settings.kafka.output_topic,
            "span": {name: iso(ms) if store.tickets else None for name, ms in times.items()},
            "tickets": store.tickets,
            "left_out": {
                "superseded": store.label_records - store.tickets - deleted,
                "deleted": deleted,
                "malformed": store.malformed,
            },
            "labels": store.mix(),
            "timeline": store.timeline(times["first"] or 0, times["last"] or 0),
            "review": store.review(),
            "corrections": {
                "in_force": len(corrections.by_id),
                "matched": sum(key in corrections.by_id for [key] in labelled),
                "left_out": dict(corrections.left_out),
                "caveat": _CAVEAT,
            },
            "models": store.agreement(corrections.by_id),
            "emerging_basis": basis,
            "emerging_topics": topics,
            "notes": self._notes,
        }

    def _corrections(self) -> Corrections:
        settings, cluster = self._settings, self._cluster
        topic = settings.corrections.topic_or_usual
        if topic and not settings.corrections.corrections_topic and cluster.missing([topic]):
            self._notes.append(f"There is no topic {topic}, so there are no corrections.")
            return Corrections()
        trained_on = TrainedFields()
        if settings.corrections.corrections:
            with suppress(StopError):  # a config file of the worker's may name a plug-in's model
                trained_on = trained_fields(settings.model)
        heads = [name for name in self._store.is_multi_label if name != _FIRST_HEAD]
        cleaning, fields = settings.model.cleaning(), trained_on._replace(heads=heads)
        found = read_corrections(settings, cleaning, fields, topic=topic, cluster=cluster)
        self._notes += found.warnings()
        return found

    def _emerging(self) -> tuple[Basis | None, list[Report]]:
        if missing := self._cluster.missing(self._settings.input_topics):
            self._notes.append(
                f"Emerging topics need the tickets, and there is no topic {missing[0]}. Check "
                "--input-topic."
            )
            return None, []
        # A config file that is shared with the worker may name a plug-in, or pin another model.
        settings = replace(self._settings.model, engine="auto", expect_digest=None)
        try:
            model = open_model(settings)
        except StopError as error:
            if settings.model:
                raise
            self._notes.append(f"Emerging topics need an encoder. {error}")
            return None, []
        basis = self._basis(model)
        if not (sample := self._sample(basis, model)):
            return None, []
        texts = [ticket.text for ticket in sample]
        if basis == "model":
            classifier = load_classifier(replace(settings, marks_unfamiliar=True))
            tickets = [one.token_ids for one in classifier.encode(texts)]
            begin("Scoring", len(sample))
            marks = classifier.scoring.unfamiliar(run_all(classifier.engine, tickets))
            for ticket, mark in zip(sample, marks or (), strict=True):
                ticket.is_unfamiliar = mark
        if (weight := max(ticket.weight for ticket in sample)) > 1:
            self._notes.append(f"Topics' sizes are estimated from 1 ticket in up to {weight:.1f}.")
        begin("Embedding", len(texts))
        with restoring_torch_threads():
            rows = plain_encoder(model, settings)(texts)
        return basis, emerging_topics(sample, rows, show_text=self._options.show_text)

    def _basis(self, model: Model) -> Basis:
        store = self._store
        [first_ms] = next(store.rows("SELECT min(time_ms) FROM current WHERE is_marked"))
        are_late = store.count("current WHERE time_ms < ?", first_ms) > _LONGEST_UNMARKED_START
        if self._settings.model.model and model.familiarity:
            are_its_own = not store.count("current WHERE digest != ?", model.digest)
            return "marks" if first_ms is not None and are_its_own and not are_late else "model"
        if first_ms is None:
            if self._settings.model.model:
                self._notes.append(f"{model.name} cannot tell which tickets are unfamiliar.")
            return "growth"
        if are_late:
            self._notes.append(
                f"No ticket before {iso(first_ms)} is marked unfamiliar. If the worker began "
                "to mark them then, topics seem newer than they are: give its --model."
            )
        return "marks"

    def _sample(self, basis: Basis, model: Model) -> list[Sampled]:
        """Oldest first. It is even among the marked tickets, and among the others."""
        marked = "is_marked" if basis == "marks" else "0"
        chosen: list[tuple[Any, ...]] = []
        for is_marked, most in ((True, _MOST_MARKED), (False, HISTORY)):
            among = f"current WHERE {marked} = {is_marked:d}"
            query = (
                f"SELECT time_ms, offset, id, label, is_later FROM {among} ORDER BY place_of(id)"
            )
            rows = list(self._store.rows(f"{query} LIMIT ?", most - len(chosen)))
            weight = self._store.count(among) / max(1, len(rows))
            chosen += [(*row, is_marked, weight) for row in rows]
        found = find_tickets(
            self._settings,
            self._cluster,
            {row[2]: Moment() for row in chosen},
            model.cleaning,
            model.text_fields,
            is_reading_known=self._is_reading_known,
            start=self._options.start_from,
        )
        if unread := sum(cause != "deleted" for cause in found.missing.values()):
            self._notes.append(
                f"Emerging topics leave out {unread:,} of {len(chosen):,} tickets, which have "
                "expired or cannot be read, so they may seem newer than they are. Check "
                "--input-topic, --id-field and --text-field, or shorten the span."
            )
        return [
            Sampled(key, ms, text, weight, label=label, is_later=later, is_unfamiliar=mark)
            for ms, _, key, label, later, mark, weight in sorted(chosen)
            if (text := found.texts.get(key))
        ]
