"""`report`'s figures, from labels that are written straight to real Kafka."""

import json
import random
import re
from datetime import datetime
from html.parser import HTMLParser

import pytest

from tests.support.kafka import make_topic, produce, unique
from tests.support.rig import ROOT
from worker import api
from worker.cli import main
from worker.errors import StopError, UsageError

START_MS = 1_780_000_000_000
OLD, NEW = "a" * 12, "b" * 12


def label(number, name="billing", *, digest=OLD, offset=None, reasons=(), **more):
    """Ticket `number` came that many minutes after the start."""
    time_ms = START_MS + 60_000 * number
    offset = number if offset is None else offset
    value = {
        "schema": 1,
        "id": str(number),
        "label": name,
        "needs_review": bool(reasons),
        "review_reasons": reasons,
        "model": {"name": "desk", "digest": digest},
        "source": {"topic": "t", "partition": 0, "offset": offset, "timestamp_ms": time_ms},
    }
    return str(number), json.dumps(value | more)


def correction(number, name, **more):
    return str(number), json.dumps({"id": str(number), "label": name, **more})


@pytest.fixture
def topics(brokers):
    def fill(labels, corrections=()):
        given = {"brokers": brokers}
        for name, records in (("output_topic", labels), ("corrections_topic", corrections)):
            given[name] = make_topic(brokers, name, 2)
            produce(brokers, given[name], records)
        return given

    return fill


def report(given, **more):
    return api.report(**given, **{"emerging": False} | more)


def flags(given):
    return [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]


def test_the_mix_its_movement_and_the_review_share_within_a_span(topics):
    names = ["billing", "account"] * 25 + ["shipping", "account"] * 25
    reasons = {3: ["language"], 70: ["low_confidence", "language"]}
    given = topics([label(n, name, reasons=reasons.get(n, [])) for n, name in enumerate(names)])
    found = report(given)
    mix = {x["label"]: (x["earlier_share"], x["later_share"], x["moved"]) for x in found["labels"]}
    assert mix == {
        "account": (0.5, 0.5, False),
        "billing": (0.5, 0, True),
        "shipping": (0, 0.5, True),
    }
    assert found["review"]["share"] == 0.02
    assert found["review"]["reasons"] == {"language": 2, "low_confidence": 1}
    assert sum(period["tickets"] for period in found["timeline"]["periods"]) == 100

    part = report(given, start_from=START_MS + 60_000 * 40, until=START_MS + 60_000 * 52)
    counts = {row["label"]: row["tickets"] for row in part["labels"]}
    assert counts == {"account": 6, "billing": 5, "shipping": 1}
    assert report(given, until=START_MS)["tickets"] == 0


def test_the_timeline_keeps_periods_with_no_ticket(topics):
    timeline = report(topics([label(n) for n in (0, 1, 4)]))["timeline"]
    assert timeline["period_s"] == 10
    assert [n for n, period in enumerate(timeline["periods"]) if period["tickets"]] == [0, 6, 24]


def test_a_ticket_counts_once_with_its_current_label_and_not_at_all_once_deleted(topics):
    repeated = [label(0), label(0)]
    edited_then_crashed = [label(1), label(1, "returns", offset=9), label(1)]
    deleted_then_crashed = [label(2), ("2", None), label(2)]
    reopened = [label(3), ("3", None), label(3, "account", offset=8)]
    records = [*repeated, *edited_then_crashed, *deleted_then_crashed, *reopened, "{", "[]"]
    found = report(topics(records, [correction(2, "account")]))
    counts = {row["label"]: row["tickets"] for row in found["labels"]}
    assert counts == {"billing": 1, "returns": 1, "account": 1}
    assert found["left_out"] == {"superseded": 5, "deleted": 1, "malformed": 2}
    assert found["corrections"]["matched"] == 0


def test_agreement_is_by_digest_class_and_head(topics):
    mood = {"heads": {"mood": {"label": "glad"}}}
    labels = [label(n) for n in range(10)] + [label(0, "returns", digest=NEW, **mood)]
    corrections = [
        correction(0, "returns", heads={"mood": "sad"}),
        *(correction(1, "account"), correction(1, "returns")),
        correction(2, "billing"),
        *(correction(3, "account"), ("3", None)),
        correction(99, "account"),
    ]
    found = report(topics(labels, corrections))
    assert (found["corrections"]["in_force"], found["corrections"]["matched"]) == (4, 3)
    models = {model["digest"]: model for model in found["models"]}
    old, new = models[OLD], models[NEW]
    assert (old["tickets"], old["agreement"], old["known_wrong_share"]) == (10, 1 / 3, 0.2)
    assert old["confusions"] == [{"given": "billing", "correct": "returns", "tickets": 2}]
    classes = {x["label"]: (x["agreement"], x["given_wrongly"]) for x in old["classes"]}
    assert classes == {"billing": (1, 2), "returns": (0, 0)}
    assert (new["agreement"], new["heads"]["mood"]["agreement"]) == (1, 0)


def test_a_correction_agrees_however_it_is_capitalised(topics):
    heads = {"Tags": {"label": "a", "labels": ["a", "b"]}}
    labels = [label(0, heads=heads), label(1, "Returns, refunds")]
    fixes = [correction(0, "Billing", heads={"tags": "B; a"}), correction(1, "returns,  refunds")]
    (model,) = report(topics(labels, fixes))["models"]
    assert (model["agreement"], model["heads"]["Tags"]["agreement"]) == (1, 1)


def test_corrections_may_be_a_file_or_absent_but_a_named_topic_must_exist(topics, tmp_path):
    given = topics([label(0), label(1, labels=["billing", "account"])])
    with pytest.raises(StopError, match="has no topic"):
        report(given | {"corrections_topic": unique()})
    del given["corrections_topic"]
    (path := tmp_path / "right.jsonl").write_text(correction(1, ["account", "billing"])[1])
    assert report(given, corrections=[path])["models"][0]["agreement"] == 1


def test_a_file_may_name_its_columns_by_the_models_heads(topics, tmp_path):
    given = topics([label(n, heads={"urgency": {"label": "low"}}) for n in range(2)])
    del given["corrections_topic"]
    (path := tmp_path / "moved.csv").write_text("Ticket ID,Urgency\n0,High\n1,Low\n")
    [model] = report(given, corrections=[str(path)])["models"]
    assert (model["corrections"], model["heads"]["urgency"]["agreement"]) == (0, 0.5)


def test_without_the_usual_corrections_topic_or_the_tickets_it_says_so(topics, monkeypatch):
    monkeypatch.setattr("worker.config.settings.USUAL_CORRECTIONS_TOPIC", usual := unique())
    given = topics([label(0)]) | {"input_topic": (tickets := unique())}
    del given["corrections_topic"]
    found = report(given, emerging=True)
    assert (found["models"][0]["agreement"], found["emerging_basis"]) == (None, None)
    assert usual in found["notes"][0]
    assert tickets in found["notes"][1]


def test_what_is_refused(topics):
    given = topics([correction(0, "billing")])
    with pytest.raises(StopError, match="Check --output-topic"):
        report(given)
    with pytest.raises(StopError, match="newer release"):
        report(topics([label(0, schema=2)]))
    with pytest.raises(UsageError, match="not after"):
        report(given, start_from="1h", until="2h")
    with pytest.raises(UsageError, match="--show-text"):
        report(given, show_text=True)


def test_names_stay_text_in_the_terminal_and_the_page(topics, tmp_path, capsys):
    name = '_<script src="x">[red]$a$\x1b[2J'
    given = topics([label(0, name, reasons=[name]), label(1)], [correction(1, name)])
    page = tmp_path / "report.html"
    assert main(["report", *flags(given), "--no-emerging", "--page", str(page)]) == 0
    out = capsys.readouterr().out
    assert "[red]$a$" in out
    assert "\x1b" not in out
    assert "Agreement is not accuracy" in re.sub(r"\s+", " ", out)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed(page.read_text())
    assert (tags.count("svg"), tags.count("script")) == (2, 0)
    assert any('<script src="x">' in text for text in texts)
    assert main(["report", *flags(given), "--no-emerging", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == report(given)


@pytest.mark.parametrize("marked", [True, False])
def test_a_topic_that_joins_the_stream_comes_first_and_is_quoted_only_on_request(
    topics, brokers, tmp_path, monkeypatch, marked
):
    monkeypatch.setattr("worker.reports.figures.HISTORY", 250)
    rows = map(json.loads, (ROOT / "examples/builtin/train.jsonl").read_bytes().splitlines())
    usual = [row["text"] for row in rows if len(row["text"]) < 40]
    pets = ("dog", "cat", "rabbit", "puppy", "kitten", "parrot", "hamster", "horse")
    asks = ("my {} is sick", "vet for my {}", "my {} will not eat", "my {} needs a vet")
    new = [ask.format(pet) for ask in asks for pet in pets]
    dice = random.Random(0)
    texts = dice.sample(usual, 268)
    texts[220:] = dice.sample([*texts[220:], *new], 80)
    reasons = [["unfamiliar"] if marked and text in new[::2] else [] for text in texts]
    given = topics([label(n, reasons=why) for n, why in enumerate(reasons)])
    given["input_topic"] = make_topic(brokers)
    records = [{"key": str(n), "value": json.dumps({"text": text})} for n, text in enumerate(texts)]
    produce(brokers, given["input_topic"], records)

    found = report(given, emerging=True, show_text=marked, page=tmp_path / "p.html", threads=1)
    first = found["emerging_topics"][0]
    assert found["emerging_basis"] == ("marks" if marked else "growth")
    assert (first["trend"], first["unfamiliar"]) == ("new", 16 * marked)
    assert 20 <= first["tickets"] <= 38 and "vet" in first["words"]
    assert all(texts[int(key)] in new for key in first["ids"])
    began = datetime.fromisoformat(first["started"]).timestamp() * 1000
    assert 220 <= (began - START_MS) / 60_000 <= 230
    page = (tmp_path / "p.html").read_text()
    assert any(text in page + json.dumps(found) for text in new) == marked
