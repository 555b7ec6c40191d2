"""The built-in model's real weights, through the commands, the API and real Kafka."""

import io
import json
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support.kafka import read_topic
from tests.support.predictions import columns_of, rows_of
from tests.support.raw_produce import produce_with_header_keys
from tests.support.rig import ticket
from tests.support.schemas import check_label, check_refused_line
from worker import api
from worker.cli import main
from worker.config.settings import FOR_NEW_MODELS, MessageSettings, ModelSettings
from worker.core.records import Ticket
from worker.engines.load import load_classifier
from worker.files.samples import SAMPLE_TICKETS
from worker.messages.decode import Decoder


@pytest.fixture(scope="module")
def model():
    return load_classifier(ModelSettings())


@pytest.fixture
def loaded_once(model, monkeypatch):
    monkeypatch.setattr("worker.engines.load.load_classifier", lambda _: model)


def mismatches(rig, classifier, model):
    """Send 800 tickets at once. Count those whose scores differ from their scores alone."""
    decoded = [Decoder(MessageSettings()).decode(None, a) for a in SAMPLE_TICKETS.open("rb")]
    samples = [found.text for found in decoded if isinstance(found, Ticket)]
    texts = [f"{samples[n % len(samples)]} Reference {n}." for n in range(800)]
    rig.send([ticket(n, text) for n, text in enumerate(texts)])
    worker = rig.drain(classifier)
    assert worker.total("batch_size_sum") > 4 * worker.total("batch_size_count")
    labels, wrong, classes = rig.labels(), 0, set()
    assert len(labels) == 800
    reader = Decoder(MessageSettings(), FOR_NEW_MODELS)
    for label in labels:
        sent = json.dumps({"id": 1, "text": texts[int(label["id"])]}).encode()
        (alone,) = rows_of(model.predict(model.encode([reader.decode(None, sent).text])))
        classes.add(alone.top[0][0])
        scores = {entry["label"]: entry["score"] for entry in label["top"]}
        same = label["label"] == alone.top[0][0] and scores == pytest.approx(
            dict(alone.top), abs=1e-3
        )
        wrong += not same
    assert len(classes) >= 6
    return wrong


def test_800_tickets_sent_at_once_get_the_scores_that_they_get_alone(rig, model):
    assert mismatches(rig, model, model) == 0


def test_one_argmax_over_the_batch_would_fail_that(rig, model):
    class OneArgmax:
        def __getattr__(self, name):
            return getattr(model, name)

        def predict(self, batch):
            surest = max(rows_of(model.predict(batch)), key=lambda row: row.top[0][1])
            return columns_of([surest] * len(batch))

    assert mismatches(rig, OneArgmax(), model) > 400


def test_the_corpus_and_the_bad_records_each_come_out_once(brokers, make_rig, model, shared):
    rig = make_rig(brokers, partitions=4)
    records = (shared / "data" / "mixed-tickets.jsonl").read_bytes().splitlines()
    labelled, dead, deleted = Counter(json.loads(r)["id"] for r in records), Counter(), []
    for number, line in enumerate((shared / "cases" / "payloads.jsonl").read_text().splitlines()):
        case = json.loads(line)
        record = {
            "key": bytes.fromhex(case["key_hex"]) if "key_hex" in case else None,
            "value": bytes.fromhex(case["value_hex"]) if "value_hex" in case else case["value"],
            "headers": [(k, v and bytes.fromhex(v)) for k, v in case.get("headers_hex", [])],
        }
        records.insert(number * 150, record)
        ((kind, expected),) = case["expect"].items()
        if kind == "tombstone":
            deleted.append(expected.encode())
        else:
            (labelled if kind == "id" else dead)[expected] += 1
    deep = '{"id": "deep", "text": "Hello", "x": ' + "[" * 5000 + "]" * 5000 + "}"
    rig.send([*records, deep, ticket("dots", "." * 900_000)])
    produce_with_header_keys(brokers, rig.topic, ticket("odd header")[1].encode(), [b"\xff\xfe"])

    worker = rig.drain(model)

    output = read_topic(brokers, rig.kafka.output_topic)
    labels = [check_label(record.value()) for record in output if record.value()]
    assert Counter(label["id"] for label in labels) == labelled + Counter(["dots", "odd header"])
    assert [record.key() for record in output if record.value() is None] == deleted
    assert Counter(a["dlq.reason"] for a in rig.dead_letters()) == dead + Counter(["too_deep"])
    assert next(label for label in labels if label["id"] == "dots")["truncated"]
    assert {label["model"]["engine"].partition("-")[0] for label in labels} == {"packed"}
    assert worker.total("processed_tokens_total") == worker.total("useful_tokens_total")
    assert rig.lag() == 0


def test_the_demo_accounts_for_every_sample(loaded_once, capsys):
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    assert f"All {len(SAMPLE_TICKETS.read_bytes().splitlines())} records came out" in out
    assert "invalid_json" in out
    assert "0% padding" in out
    assert re.search(r"tickets\.billing +[1-9]", out)
    assert re.search(r"Sentiment +Urgency", out) and re.search(r"T-1037 +language +de", out)


def test_the_demo_paces_more_than_the_embedded_cluster_holds(loaded_once, tmp_path, capsys):
    line = json.dumps({"id": "one partition", "text": "Hello", "unused": "x" * 100_000})
    (tmp_path / "big.jsonl").write_text(f"{line}\n" * 120)
    assert main(["demo", str(tmp_path / "big.jsonl")]) == 0
    assert "120 labels" in capsys.readouterr().out


def test_classify_keeps_the_order_and_puts_refusals_in_place(loaded_once, monkeypatch, capsys):
    long = json.dumps({"id": 7, "text": "My parcel has not arrived. " * 200})
    lines = f'{long}\n{{"text": \n\n{{"id": 8, "text": "You charged my card twice"}}\n'
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))
    assert main(["classify", "-"]) == 1
    first, refused, last = capsys.readouterr().out.splitlines()
    first, last = check_label(first), check_label(last)
    assert (first["id"], first["label"], first["truncated"]) == ("7", "shipping", True)
    assert (check_refused_line(refused)["line"], json.loads(refused)["error"]) == (
        2,
        "invalid_json",
    )
    assert (last["id"], last["label"], last["source"]) == ("8", "billing", {"line": 4})


def test_the_api_classifies_texts(loaded_once):
    texts = ["You charged my card twice \ud83d", " ", "I forgot my password"]
    billing, blank, account = api.classify(texts, min_confidence=1)
    assert (billing.label, billing.needs_review, account.label) == ("billing", True, "account")
    assert blank.reason == "missing_text"
    assert api.classify([]) == []
    with pytest.raises(api.UsageError, match="does not apply"):
        api.classify(texts, brokers="elsewhere")
    with pytest.raises(TypeError, match="NoneType"):
        api.classify([None])


def test_the_manuals_worker_runs(rig, loaded_once, monkeypatch, capsys):
    manual = (Path(__file__).parents[2] / "docs" / "python.md").read_text(encoding="utf-8")
    code = manual.rpartition("```python")[2].partition("```")[0]
    create = api.create_worker
    # The manual's broker and topics give way to the test's.
    monkeypatch.setattr(api, "create_worker", lambda **given: create(**given | rig.given()))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    rig.send([ticket(1, "I forgot my password")])
    exec(code, {})
    assert [label["label"] for label in rig.labels()] == ["account"]
    assert float(capsys.readouterr().out) == 1


def test_a_small_call_from_python_gives_what_a_large_one_does():
    texts = ["Where is my parcel?", " ", "I was charged twice. " * 3, {"id": 7}, "ok"]
    classifier = api.TextClassifier(threads=1)
    large = classifier.classify(texts * 10)[: len(texts)]
    assert [type(result) for result in large[:2]] == [api.Label, api.Refused]
    assert classifier.classify(texts) == large
    assert [classifier.classify([text])[0] for text in texts] == large
    failing = api.TextClassifier(threads=1, engine="tests.release.engines:Censor")
    assert failing.classify(["poison"])[0].reason == "inference_failed"
