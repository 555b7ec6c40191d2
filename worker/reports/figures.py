"""`report`'s figures. Labels go into a temporary database, so memory does not follow the span."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, TypeAlias

import orjson

from worker.core.records import Record
from worker.messages.labels import Label, read_label
from worker.training.corrections import Answer, Correction, respelled
from worker.training.join import place_of

FIRST_HEAD = ""
_LATEST_MS = 253_402_300_799_000  # the end of the year 9999

_TABLES = """
CREATE TABLE labels (
    id, scope, time_ms, origin, offset, written_ms, digest, model, label, review, answers, deleted,
    PRIMARY KEY (id, scope)
) WITHOUT ROWID;
CREATE VIEW current AS SELECT * FROM labels WHERE scope = '' AND NOT deleted;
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
# Equal halves of the tickets compare fairly, whatever the bursts and the lulls.
IS_LATER = "(time_ms, offset, id) >= (?, ?, ?)"
Middle: TypeAlias = tuple[int, int, str]  # its values
_MOST_PERIODS = 60
_DAY_S = 86_400
_PERIODS_S = (1, 10, 60, 300, 900, 3600, 6 * 3600, *(n * _DAY_S for n in (1, 7, 28, 364, 3640)))
_CHANCE_DEVIATIONS = 3.5
CAVEAT = (
    "Agreement is not accuracy. People correct mostly mistakes, and do not see them all, so "
    "agreement usually understates it, and the share of labels that are known to be wrong is only "
    "a floor. They meet if a random sample is checked, and its right labels are confirmed too. "
    "Models that labelled different tickets cannot be ranked by either."
)
_MOST_CONFUSIONS = 10

_Pairs = Counter[tuple[frozenset[str], frozenset[str]]]  # what was given, and what was right


class LabelStore:
    """`current` has a row for each ticket, and `of_models` for each ticket and model's digest."""

    def __init__(self, database: sqlite3.Connection) -> None:
        database.executescript(_TABLES)
        database.create_function("place_of", 1, place_of, deterministic=True)
        self._database = database
        self.label_records = self.malformed = 0  # the first within the span
        self.first_malformed = ""
        self.has_seen_a_label = False
        self.is_multi_label: dict[str, bool] = {}  # of each head that some label has

    def read(self, records: Iterable[Record], start_ms: int, end_ms: float) -> None:
        for record in records:
            if record.value is None:
                deleted_id = (record.key or b"").decode(errors="replace")
                self.rows("UPDATE labels SET deleted = 1 WHERE id = ?", deleted_id)
                continue
            if (label := read_label(record)) is None:
                self.malformed += 1
                self.first_malformed = self.first_malformed or record.place
                continue
            self.has_seen_a_label = True
            written_ms = min(record.timestamp_ms or 0, _LATEST_MS)
            # A sender sets its ticket's time, which cannot truly be after the label's.
            time_ms = min(label.source.timestamp_ms or written_ms, written_ms or _LATEST_MS)
            if start_ms <= time_ms < end_ms:
                self._put(label, time_ms, written_ms)

    def _put(self, label: Label, time_ms: int, written_ms: int) -> None:
        self.label_records += 1
        source, model, heads = label.source, label.model, {FIRST_HEAD: label, **label.heads}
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


def iso(time_ms: int) -> str:
    return f"{datetime.fromtimestamp(time_ms // 1000, UTC):%Y-%m-%dT%H:%M:%SZ}"


def middle_of(store: LabelStore, tickets: int) -> Middle:
    query = "SELECT time_ms, offset, id FROM current ORDER BY 1, 2, 3 LIMIT 1 OFFSET ?"
    return next(store.rows(query, tickets // 2), (0, 0, ""))


def label_mix(store: LabelStore, tickets: int, middle: Middle) -> list[dict[str, Any]]:
    query = f"""SELECT label, count(*), sum({IS_LATER}), count(review) FROM current
        GROUP BY 1 ORDER BY 2 DESC, 1"""
    earlier_half = tickets // 2
    return [
        {
            "label": label,
            "tickets": count,
            "share": count / tickets,
            "earlier_share": (count - later) / earlier_half if earlier_half else None,
            "later_share": later / (tickets - earlier_half),
            # By more than a shuffle would make the halves differ.
            "moved": (2 * later - count) ** 2
            > _CHANCE_DEVIATIONS**2 * count * (1 - count / tickets) + 1,
            "review_share": for_review / count,
        }
        for label, count, later, for_review in store.rows(query, *middle)
    ]


def review_shares(store: LabelStore, tickets: int) -> dict[str, Any]:
    reasons, total = Counter[str](), 0
    query = "SELECT review, count(*) FROM current WHERE review NOT NULL GROUP BY 1"
    for joined, count in store.rows(query):
        total += count
        reasons.update(dict.fromkeys(joined.split(), count))
    share = total / tickets if tickets else None
    return {"tickets": total, "share": share, "reasons": dict(reasons.most_common())}


def timeline(store: LabelStore, first_ms: int, last_ms: int) -> dict[str, Any]:
    """In the shortest round periods that are few enough, with the empty ones."""
    for period_s in _PERIODS_S:
        numbers = range(first_ms // (period_s * 1000), last_ms // (period_s * 1000) + 1)
        if len(numbers) <= _MOST_PERIODS:
            break
    labels: defaultdict[int, dict[str, int]] = defaultdict(dict)
    for_review = Counter[int]()
    query = "SELECT time_ms / ?, label, count(*), count(review) FROM current GROUP BY 1, 2"
    for number, label, count, marked in store.rows(query, period_s * 1000):
        labels[number][label] = count
        for_review[number] += marked
    periods = [
        {
            "start": iso(number * period_s * 1000),
            "tickets": sum(labels[number].values()),
            "needs_review": for_review[number],
            "labels": labels[number],
        }
        for number in (numbers if labels else ())
    ]
    return {"period_s": period_s, "periods": periods}


def model_agreement(
    store: LabelStore, corrections: Mapping[str, Correction]
) -> list[dict[str, Any]]:
    """The newest model first. A ticket that two models labelled counts for each."""
    query = """SELECT digest, max(model), count(*) FROM of_models
        GROUP BY 1 ORDER BY max(written_ms) DESC, 1"""
    return [
        {"digest": digest, "name": name, "tickets": tickets}
        | _of_model(store, digest, tickets, corrections)
        for digest, name, tickets in list(store.rows(query))
    ]


def _of_model(
    store: LabelStore, digest: str, tickets: int, corrections: Mapping[str, Correction]
) -> dict[str, Any]:
    given: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)  # by head and ID
    right: defaultdict[str, dict[str, Answer]] = defaultdict(dict)
    classes: defaultdict[str, set[str]] = defaultdict(set)
    labelled_later = 0
    query = "SELECT id, written_ms, answers FROM of_models WHERE digest = ?"
    for ticket_id, written_ms, answers in store.rows(query, digest):
        correction = corrections.get(ticket_id)
        if correction and correction.made.is_exact:
            labelled_later += written_ms > correction.made.time_ms
        for head, labels in orjson.loads(answers).items():
            classes[head].update(labels)
            if correction and (truth := correction.answer(head or None)) is not None:
                given[head][ticket_id], right[head][ticket_id] = labels, truth

    def compared(head: str) -> dict[str, Any]:
        truths = respelled(right[head], classes[head], multi_label=store.is_multi_label[head])
        pairs = ((frozenset(given[head][key]), frozenset(truth)) for key, truth in truths.items())
        return _compared(Counter(pairs), tickets)

    further = {head: compared(head) for head in sorted(right) if head != FIRST_HEAD}
    first = compared(FIRST_HEAD)
    return first | {"labelled_after_correction": labelled_later, "heads": further}


def _compared(pairs: _Pairs, tickets: int) -> dict[str, Any]:
    right, found, mistaken = Counter[str](), Counter[str](), Counter[str]()
    confusions = Counter[tuple[str, str]]()
    for (given, truth), count in pairs.items():
        right.update(dict.fromkeys(truth, count))
        found.update(dict.fromkeys(truth & given, count))
        mistaken.update(dict.fromkeys(given - truth, count))
        if given != truth:
            confusions[", ".join(sorted(given)), ", ".join(sorted(truth))] += count
    corrected, wrong = pairs.total(), confusions.total()
    mistakes = (right - found) + mistaken
    worst = sorted(confusions.items(), key=lambda item: (-item[1], item[0]))[:_MOST_CONFUSIONS]
    return {
        "corrections": corrected,
        "agreed": corrected - wrong,
        "agreement": (corrected - wrong) / corrected if corrected else None,
        "known_wrong_share": wrong / tickets,
        "classes": [
            {
                "label": label,
                "corrections": right[label],
                "agreed": found[label],
                "agreement": found[label] / right[label] if right[label] else None,
                "given_wrongly": mistaken[label],
            }
            for label in sorted(right | mistaken, key=lambda label: (-mistakes[label], label))
        ],
        "confusions": [
            {"given": given, "correct": truth, "tickets": count} for (given, truth), count in worst
        ],
    }
