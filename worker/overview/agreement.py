"""How each model's labels compare with the corrections."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import orjson

from worker.messages.corrections import Correction
from worker.overview.store import FIRST_HEAD, LabelStore
from worker.training.corrections import further_answer
from worker.training.examples import loose, split_cells

CAVEAT = (
    "Agreement is not accuracy. People correct mostly mistakes, and do not see them all, so "
    "agreement usually understates it, and the share of labels that are known to be wrong is only "
    "a floor. They meet if a random sample is checked, and its right labels are confirmed too. "
    "Models that labelled different tickets cannot be ranked by either."
)
_MOST_CONFUSIONS = 10

_Pairs = Counter[tuple[frozenset[str], frozenset[str]]]  # what was given, and what was right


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
    heads: defaultdict[str, _Pairs] = defaultdict(Counter)
    labelled_later = 0
    query = "SELECT id, written_ms, answers FROM of_models WHERE digest = ? AND answers NOT NULL"
    for ticket_id, written_ms, answers in store.rows(query, digest):
        correction = corrections[ticket_id]
        labelled_later += written_ms > (correction.timestamp_ms or written_ms)
        for head, given in orjson.loads(answers).items():
            truth = correction.label if head == FIRST_HEAD else further_answer(correction, head)
            if truth is not None:
                heads[head][frozenset(given), frozenset(truth)] += 1
    first = _compared(heads.pop(FIRST_HEAD, Counter()), tickets)
    further = {name: _compared(pairs, tickets) for name, pairs in sorted(heads.items())}
    return first | {"labelled_after_correction": labelled_later, "heads": further}


def _respelled(pairs: _Pairs) -> _Pairs:
    """Corrections in the model's spelling, as `learn` takes them."""
    own = {label for given, _ in pairs for label in given}
    others = {label for _, truth in pairs for label in truth}
    spellings = {loose(label): label for label in (*sorted(others), *sorted(own))}
    never_split = set(map(loose, own))
    respelled: _Pairs = Counter()
    for (given, truth), count in pairs.items():
        parts = split_cells(sorted(truth), never_split)
        labels = parts if all(loose(part) in spellings for part in parts) else truth
        respelled[given, frozenset(x if x in own else spellings[loose(x)] for x in labels)] += count
    return respelled


def _compared(pairs: _Pairs, tickets: int) -> dict[str, Any]:
    right, found, mistaken = Counter[str](), Counter[str](), Counter[str]()
    confusions = Counter[tuple[str, str]]()
    for (given, truth), count in _respelled(pairs).items():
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
