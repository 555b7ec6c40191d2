from pathlib import Path

import pytest

from examples.builtin.corpus import labelled, read_rows
from worker.api import TextClassifier
from worker.config.commands import DEFAULT_ENCODER
from worker.errors import StopError
from worker.models.folder import BUILTIN_FOLDER, BUILTIN_NAMES, read_folder
from worker.training.label_cells import loose

HELD_OUT = Path(__file__).parents[2] / "examples" / "builtin" / "heldout.jsonl"
FIRST_DIGEST = "1af26f91680d"
CATEGORIES = {
    *("billing", "technical", "account", "shipping", "returns", "product_info"),
    *("complaint", "compliment", "escalation", "other"),
}
ENGINE = {"engine": "packed-fp32", "device": "cpu", "threads": 1}


@pytest.fixture(scope="module")
def classifier():
    return TextClassifier(**ENGINE)


@pytest.mark.parametrize("name", ["builtin", "builtin-multilingual"])
def test_a_shipped_folder_is_small_and_pinned_and_has_the_three_heads(name):
    folder = BUILTIN_FOLDER.with_name(name)
    manifest = read_folder(folder).manifest
    assert len(manifest.encoder.partition("@")[2]) == 40
    assert set(manifest.labels) == CATEGORIES
    assert [head.name for head in manifest.heads] == ["sentiment", "urgency"]
    assert "en" in manifest.languages
    assert sum(file.stat().st_size for file in folder.iterdir()) < 5_000_000


def test_the_default_shares_its_encoder_with_what_train_writes():
    assert read_folder(BUILTIN_FOLDER).manifest.encoder == DEFAULT_ENCODER


def test_no_held_out_ticket_is_among_the_examples(examples):
    def texts(*names):
        return {loose(row["text"]) for name in names for row in examples[name]}

    held_out = {"heldout", "heldout-languages"}
    assert not texts(*examples.keys() - held_out) & texts(*held_out)


def test_a_deployment_that_pinned_the_first_model_is_told_the_new_digest(classifier):
    with pytest.raises(StopError, match=classifier.model.digest):
        TextClassifier(expect_digest=FIRST_DIGEST, **ENGINE)


@pytest.mark.parametrize("name", BUILTIN_NAMES)
def test_a_shipped_folder_has_a_threshold_and_centres(name):
    folder = read_folder(BUILTIN_FOLDER.with_name(name))
    assert folder.manifest.min_confidence >= 0.85
    assert folder.familiarity


def test_off_topic_text_is_unfamiliar(classifier):
    texts = ["How many moons does Jupiter have?", "I was charged twice for my subscription."]
    reasons = [label.review_reasons for label in classifier.classify(texts)]
    assert ("unfamiliar" in reasons[0], list(reasons[1])) == (True, [])


def test_the_request_decides_wherever_it_stands(classifier):
    request = "My parcel has not arrived and the tracking page has shown nothing for a week."
    story = "We spent the summer by the lake, and the children finally learned to row. " * 60
    thread = "On 3 March 2026, Support <help@example.com> wrote:\n> Your invoice is overdue."
    forms = [request, f"{story}\n\n{request}", f"{request}\n\n{story}", f"{request}\n\n{thread}"]
    labels = classifier.classify(forms)
    assert [label.label for label in labels] == ["shipping"] * 4
    assert [label.truncated for label in labels] == [False, True, True, False]


def test_another_language_is_for_review_or_for_the_multilingual_model(classifier, examples):
    rows = examples["heldout-languages"][::4]
    texts = [row["text"] for row in rows]
    marked = ["language" in label.review_reasons for label in classifier.classify(texts)]
    assert sum(marked) >= 0.97 * len(rows)
    labels = TextClassifier(model="builtin-multilingual", **ENGINE).classify(texts)
    fits = [x.label in (r["label"], *r.get("also", ())) for x, r in zip(labels, rows, strict=True)]
    assert sum(fits) >= 0.85 * len(rows)
    assert sum("language" in label.review_reasons for label in labels) <= 0.05 * len(rows)


def test_it_labels_long_sarcastic_and_off_topic_tickets(evaluate):
    assert evaluate(HELD_OUT)["accuracy"] >= 0.9


def test_it_labels_what_people_wrote(evaluate, shared):
    assert evaluate(shared / "data" / "categories.jsonl")["accuracy"] >= 0.92


def test_it_labels_real_tickets_and_knows_when_it_is_right(classifier, shared):
    real = list(labelled("mixed-tickets", [shared / "data" / "mixed-tickets.jsonl"]))[:300]
    labels = classifier.classify(example.text for example in real)
    right = [x.label in example.categories for x, example in zip(labels, real, strict=True)]
    sure = [hit for hit, label in zip(right, labels, strict=True) if label.confidence >= 0.9]
    assert sum(right) >= 0.82 * len(real)
    assert len(sure) >= 0.55 * len(real)
    assert sum(sure) >= 0.95 * len(sure)


def test_enough_passes_review_on_a_source_that_it_was_not_fitted_on(classifier, shared):
    tweets = list(labelled("tweets", [shared / "data" / "mixed-tickets.jsonl"]))
    labels = classifier.classify(example.text for example in tweets)
    right = [x.label in example.categories for x, example in zip(labels, tweets, strict=True)]
    passed = [hit for hit, label in zip(right, labels, strict=True) if not label.needs_review]
    assert sum(right) >= 0.8 * len(tweets)
    assert len(passed) >= 0.55 * len(tweets)
    assert sum(passed) >= 0.9 * len(passed)


def test_off_topic_questions_are_other_or_for_review(classifier, shared):
    rows = read_rows(shared / "data" / "clinc150" / "oos-test.jsonl")
    labels = classifier.classify(row["text"] for row in rows)
    assert sum(x.label == "other" or x.needs_review for x in labels) >= 0.9 * len(rows)
