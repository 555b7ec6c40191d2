import json
from dataclasses import replace

import pytest

from tests.support.fake_model import FakeModel
from tests.support.predictions import Row, columns_of
from tests.support.schemas import check_label
from worker import api
from worker.cli import classify, main
from worker.config.load import load_settings
from worker.core.records import Encoded, Record
from worker.errors import UsageError
from worker.metrics import Metrics
from worker.runtime.local import label_records

TEXTS = {
    "Where is my parcel?": "en",
    "Wo bleibt mein Paket?": "de",
    "Saya tidak bisa masuk ke akun saya": "ms",  # Indonesian
    "12345": None,
    "ខ្ញុំមិនអាចចូលគណនីរបស់ខ្ញុំបានទេ": None,  # a script that the detector lacks
    "Ich warte seit drei Wochen auf meine Bestellung und niemand antwortet": "de",
}


class ShortModel(FakeModel):
    def encode(self, texts):
        return [Encoded(ids[:8], len(ids) > 8) for ids, _ in super().encode(texts)]


@pytest.mark.parametrize(
    ("languages", "settings", "expected"),
    [
        (("en",), {}, ["", "language", "language", "", "language", "language truncated"]),
        (("en", "de", "id"), {}, ["", "", "", "", "language", "truncated"]),
        (("de",), {"review_on": "language"}, ["language", "", "language", "", "language", ""]),
        ((), {}, [""] * 5 + ["truncated"]),
        (("en",), {"review_on": "none"}, [""] * 6),
        (("en",), {"review_on": "truncated"}, [""] * 5 + ["truncated"]),
        (("en",), {"review_on": "none", "min_confidence": 0.95}, ["low_confidence"] * 6),
        (
            ("en", "id"),
            {"review_on": ["truncated", "language"], "min_confidence": 0.9},
            ["", "language", "", "", "language", "language truncated"],
        ),
    ],
)
def test_every_way_in_gives_the_same_reasons(
    monkeypatch, tmp_path, capsys, languages, settings, expected
):
    expected = [reasons.split() for reasons in expected]
    for module in (api, classify):
        monkeypatch.setattr(module, "load_model", lambda _: ShortModel(languages=languages))
    labels = api.classify(list(TEXTS), **settings)
    assert [label.language for label in labels] == list(TEXTS.values())
    assert [list(label.review_reasons) for label in labels] == expected
    assert [label.needs_review for label in labels] == list(map(bool, expected))

    path = tmp_path / "tickets.jsonl"
    path.write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    for name, value in settings.items():
        written = ",".join(value) if isinstance(value, list) else str(value)
        monkeypatch.setenv(f"TICKET_WORKER_{name.upper()}", written)
    assert main(["classify", str(path)]) == 0
    lines = [check_label(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["language"] for line in lines] == list(TEXTS.values())
    assert [line.get("review_reasons") for line in lines] == [found or None for found in expected]
    assert [line["needs_review"] for line in lines] == list(map(bool, expected))


def test_the_metrics_count_a_label_once_and_each_of_its_reasons():
    records = [Record("", 0, 0, None, b"k", json.dumps({"text": text}).encode()) for text in TEXTS]
    settings, metrics = load_settings({"review_on": ["language", "truncated"]}), Metrics()
    list(label_records(records, settings, ShortModel(languages=("en",)), metrics=metrics))
    assert metrics.total("needs_review_total") == 4
    counts = {"language": 4, "truncated": 1, "low_confidence": 0}
    assert {name: metrics.total("review_reasons_total", reason=name) for name in counts} == counts


@pytest.mark.parametrize("reasons", [["none", "language"], ["spam"], []])
def test_a_wrong_list_of_reasons_is_refused(reasons):
    with pytest.raises(UsageError, match="review-on"):
        load_settings({"review_on": reasons})


@pytest.mark.parametrize(
    ("score", "stored", "given", "is_flagged"),
    [
        (0.49, 0, {}, True),
        (0.5, 0, {}, False),
        (0.7, 0.8, {}, True),
        (0.7, 0.8, {"min_confidence": 0.6}, False),
        (0.0, 0.8, {"min_confidence": 0}, False),
        (1.0, 0, {"min_confidence": 1}, True),
        (0.9999999, 1, {}, True),
    ],
)
def test_the_threshold_is_the_settings_or_the_models_or_a_half(score, stored, given, is_flagged):
    model = FakeModel()
    model.identity = replace(model.identity, min_confidence=stored)
    model.predict = lambda batch: columns_of([Row([("billing", score)])] * len(batch))
    record = Record("", 0, 0, None, b"k", b'{"text": "Hello"}')
    [result] = label_records([record], load_settings(given), model)
    assert result.answer.review_reasons == ("low_confidence",) * is_flagged
