"""The C loops give what their Python twins give."""

import json
import random

import orjson
import pytest

from worker.messages import json_rows
from worker.speedups import loops
from worker.text.email import marks, phrases
from worker.text.language import english, words

pytestmark = pytest.mark.skipif(not loops, reason="the C loops were not compiled")

SIGNS = [*"\n\r\t\x0b\x1c\0:,.@[*<=+-_/ ", "\r\n", ": ", "://", "a@b.c", "@a-b.", "9:14", "é", "😀"]
CLUES = ["wrote:", "ref:", "Confidential", "Regards,", "Sent from", "Get Outlook", "EXT", "x" * 55]


def mails(count):
    """Plain words with one or two marks, which fall on either side of each limit."""
    rng, plain = random.Random(0), ["my", "card", "Broke", "again", "7", "a", "Today"]
    starts = [phrase for group in marks._SHORT_LINE_STARTS.values() for phrase in group]
    prefixes = [f"{word} :" for word in phrases.FORWARD_PREFIXES + phrases.REPLY_PREFIXES]
    for _ in range(count):
        parts = [f"{word} " for word in rng.choices(plain, k=rng.choice([0, 2, 12, 22, 40, 140]))]
        for kind in rng.choices([SIGNS, CLUES, starts, prefixes, ["\n"]], k=rng.randint(1, 3)):
            mark = rng.choice([str, str, str.title, str.upper])(rng.choice(kind))
            lead = rng.choice(["", "", "\n", "\n" + " " * rng.randrange(50)])
            parts.insert(rng.choice([0, len(parts), rng.randint(0, len(parts))]), lead + mark)
        yield "".join(parts)


def assert_clears_only_unmarked(texts, at_least):
    checked = set(marks.places_to_check(texts))
    cleared = [text for place, text in enumerate(texts) if place not in checked]
    assert not list(filter(marks.may_have_marks, cleared))
    assert len(cleared) > at_least * len(texts)


def assert_same_english(texts, monkeypatch):
    in_c = english.places_not_plainly_english(texts)
    monkeypatch.setattr(english, "loops", None)
    assert in_c == english.places_not_plainly_english(texts)
    assert 0 < len(in_c) < len(texts)


def test_no_text_with_a_mark_is_cleared():
    assert_clears_only_unmarked(["", "\ud800", *mails(30_000)], at_least=0.15)


def test_the_same_texts_are_plainly_english(monkeypatch):
    rng = random.Random(0)
    listed = [sorted(kind) for kind in (words.ENGLISH, words.SHARED, words.FOREIGN)]
    kinds = [*listed, ["zorp", "THE", "Everything", "extraordinário"], SIGNS]
    texts = [
        rng.choice([" ", ", ", "’"]).join(
            map(rng.choice, rng.choices(kinds, [8, 4, 0.2, 10, 2], k=rng.randrange(30)))
        )
        for _ in range(5000)
    ]
    assert_same_english(texts, monkeypatch)


def test_on_real_tickets(shared, monkeypatch):
    lines = (shared / "data/mixed-tickets.jsonl").read_bytes().splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    assert_clears_only_unmarked(texts, at_least=0.75)
    assert_same_english(texts, monkeypatch)


def both_ways(monkeypatch, pieces, count):
    in_c = json_rows.json_rows(pieces, count)
    monkeypatch.setattr(json_rows, "loops", None)
    assert in_c == json_rows.json_rows(pieces, count)
    return in_c


def test_every_score_is_written_alike(monkeypatch):
    scores = [millionths / 1e6 for millionths in range(1_000_001)]
    scores += [score + 5e-7 for score in scores[:-1:97]]
    assert both_ways(monkeypatch, [scores], len(scores))[970_000] == b"0.97"


def test_strings_and_numbers_are_written_alike(monkeypatch):
    strings = ["", "\x1f" * 999, *(f"a{chr(code)}" for code in [*range(300), 0x2028, 0x1F600])]
    numbers = [None, 0, -1, 2**63 - 1, -(2**63), *range(len(strings) - 5)]
    pieces = [b"[", strings, b",", tuple(numbers), b"", [b"]"] * len(strings)]
    rows = both_ways(monkeypatch, pieces, len(strings))
    assert list(map(orjson.loads, rows)) == list(map(list, zip(strings, numbers, strict=True)))


@pytest.mark.parametrize("column", [[], [float("nan")], [1.5], ["\ud800"], [object()], [2**64], 7])
def test_a_wrong_column_raises(column):
    with pytest.raises((IndexError, ValueError, TypeError, OverflowError)):
        json_rows.json_rows([["sound"], column], 1)
