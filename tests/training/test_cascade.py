"""A first stage before a tiny random encoder, so that what is right comes from the n-grams."""

import json
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from worker import api
from worker.capacity.day import Arrivals
from worker.capacity.simulate import simulate
from worker.config.settings import ModelSettings, Settings
from worker.core.scheduler import Limits
from worker.engines.load import load_classifier
from worker.models.folder import read_folder
from worker.runtime import profile as profiling
from worker.runtime.limits import Delivery

TOPICS = {
    "billing": "invoice charged payment bill fee price",
    "shipping": "parcel delivery courier tracking driver box",
    "account": "password login email profile locked code",
}
FILLER = "please my the today again help with about still have"
SECRET = "manager"  # a word of the vocabulary that only four tickets have


def tickets(count, seed, topics=TOPICS):
    """A quarter of them name two topics."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        label, other = rng.sample(sorted(topics), 2)
        words = rng.sample(topics[label].split(), 2) + rng.sample(FILLER.split(), 4)
        words += rng.sample(topics[other].split(), 2) if number % 4 == 0 else []
        rng.shuffle(words)
        tags = [word for word in ("today", "again") if word in words]
        rows.append(
            {"id": f"{seed}-{number}", "text": " ".join(words), "label": label, "tags": tags}
        )
    return rows


@pytest.fixture(scope="module")
def trained(encoder, tmp_path_factory):
    rows, folder = tickets(700, 0), tmp_path_factory.mktemp("cascade") / "model"
    for row in rows[:4]:
        row["text"] += f" {SECRET}"
    fields = {"label_field": ["label", "tags"], "multi_label": ["tags"]}
    return folder, api.train(rows, folder, encoder=str(encoder), threads=1, **fields)


@pytest.fixture(scope="module")
def classifier(trained):
    return api.TextClassifier(model=trained[0], threads=1)


def test_easy_tickets_leave_early_with_every_head_right(trained, classifier):
    rows = tickets(200, 1)
    pairs = zip(classifier.classify(rows), rows, strict=True)
    early = [(label, row) for label, row in pairs if label.stage == "linear"]
    assert len(early) / len(rows) == pytest.approx(trained[1]["cascade"]["answered_early"], abs=0.1)
    assert 100 < len(early) < 200
    right = [label.label == row["label"] for label, row in early]
    assert np.mean([label.confidence for label, _ in early]) == pytest.approx(
        np.mean(right), abs=0.05
    )
    assert all(sorted(label.heads["tags"].labels) == sorted(row["tags"]) for label, row in early)


def test_an_answer_depends_on_no_batch_mate_and_an_early_one_on_no_engine(trained, classifier):
    rows = tickets(40, 2)
    together = classifier.classify(rows)
    assert {label.stage for label in together} == {"linear", "encoder"}
    assert [classifier.classify([row])[0] for row in rows] == together
    reference = api.classify(rows, model=trained[0], engine="reference", threads=1)
    for ours, theirs in zip(together, reference, strict=True):
        assert (ours.stage, ours.label) == (theirs.stage, theirs.label)
        assert ours.stage == "encoder" or ours == theirs


@pytest.mark.parametrize(
    "text",
    ["my sister loves the blue garden chair", "invoice payment today " + "сломан " * 30, "☃"],
)
def test_unknown_words_reach_the_encoder(classifier, text):
    assert classifier.classify([text])[0].stage == "encoder"


def test_the_flag_and_the_labels_say_which_stage_answers(cli, trained, write_rows):
    file = write_rows(tickets(20, 3))

    def models(*flags):
        status, out, err = cli("classify", file, "--model", trained[0], *flags)
        assert status == 0, err
        return [json.loads(line)["model"] for line in out.splitlines()]

    with_stage, without = models(), models("--no-cascade")
    assert {model["stage"] for model in with_stage} == {"linear", "encoder"}
    assert {model["stage"] for model in without} == {"encoder"}


def test_eval_reports_each_stage_as_it_is_served(trained, classifier):
    rows = tickets(200, 1)
    linear, encoder = api.evaluate(rows, model=trained[0], threads=1)["stages"]
    pairs = zip(classifier.classify(rows), rows, strict=True)
    right = [label.label == row["label"] for label, row in pairs if label.stage == "linear"]
    assert (linear["tickets"], linear["accuracy"]) == (len(right), pytest.approx(np.mean(right)))
    assert linear["tickets"] + encoder["tickets"] == 200
    alone = api.evaluate(rows, model=trained[0], threads=1, cascade=False)
    hits = sum(stage["tickets"] * stage["encoder_accuracy"] for stage in (linear, encoder))
    assert (alone["stages"], alone["accuracy"]) == ([], pytest.approx(hits / 200))


def test_the_folder_holds_no_rare_word(trained):
    tokenizer = load_classifier(ModelSettings(model=str(trained[0]), threads=1))
    (_, rare, common, _), _ = tokenizer.encode([f"{SECRET} invoice"])[0]
    keys = load_file(trained[0] / "head.safetensors")["first_stage.keys"]
    assert 2 * common in keys and 2 * rare not in keys


def test_the_exit_threshold_is_in_the_digest(trained, classifier, tmp_path):
    manifest = shutil.copytree(trained[0], tmp_path / "model") / "ticket-model.json"
    document = json.loads(manifest.read_text())
    document["first_stage"]["min_margin"] += 0.1
    manifest.write_text(json.dumps(document))
    assert (
        api.TextClassifier(model=manifest.parent, threads=1).model.digest != classifier.model.digest
    )


@pytest.mark.parametrize(("count", "options"), [(400, {}), (600, {"cascade": False})])
def test_few_labels_or_the_flag_give_no_first_stage(encoder, tmp_path, count, options):
    api.train(tickets(count, 0), tmp_path, encoder=str(encoder), threads=1, **options)
    assert json.loads((tmp_path / "ticket-model.json").read_text())["first_stage"] is None


def test_a_backlog_stands_in_for_labels(encoder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    rows = [*tickets(60, 0), *({"text": row["text"]} for row in tickets(700, 6))]
    api.train(rows, model := tmp_path / "model", classes=[*TOPICS], encoder=str(encoder), threads=1)
    later = tickets(200, 1)
    both = (api.classify(later, model=model, threads=1, cascade=on) for on in (True, False))
    early = [(a, b) for a, b in zip(*both, strict=True) if a.stage == "linear"]
    assert len(early) > 40
    assert sum(a.label != b.label for a, b in early) <= 0.02 * len(later)


def test_learn_teaches_both_stages_a_class_with_new_words(trained, write_rows, tmp_path):
    legal = TOPICS | {"legal": "lawyer court legal complaint action letter"}
    corrections = write_rows(tickets(320, 4, legal))
    options = {"model": trained[0], "corrections": [corrections], "threads": 1}
    test = tickets(300, 6, legal)
    result = api.learn(tmp_path / "new", new_class=["legal"], test=test, **options)
    assert result["promoted"]
    served = {"label_field": ["label"], "engine": "packed-fp32", "threads": 1}
    assert result["heads"]["label"]["test"]["accuracy"] == {
        name: pytest.approx(api.evaluate(test, model=folder, **served)["accuracy"], abs=1e-4)
        for name, folder in (("old", trained[0]), ("new", tmp_path / "new"))
    }
    rows = [row for number, row in enumerate(tickets(200, 5, legal)) if number % 4]
    pairs = list(zip(api.classify(rows, model=tmp_path / "new", threads=1), rows, strict=True))
    assert np.mean([label.label == row["label"] for label, row in pairs]) > 0.95
    assert {label.label for label, _ in pairs if label.stage == "linear"} == set(legal)
    assert all(sorted(label.heads["tags"].labels) == sorted(row["tags"]) for label, row in pairs)


def test_a_correction_of_two_heads_is_one_ticket_to_the_exits(trained, write_rows, tmp_path):
    rows = tickets(320, 4, TOPICS | {"legal": "lawyer court legal complaint action letter"})
    margins = []
    for name, heads in (("one", []), ("two", ["tags"])):
        corrections = write_rows(
            {key: row[key] for key in ("id", "text", "label", *heads)} for row in rows
        )
        options = {"model": trained[0], "corrections": [corrections], "threads": 1}
        result = api.learn(tmp_path / name, new_class=["legal"], **options)
        assert result["heads"]["tags"]["corrections"] == len(rows) * len(heads)
        assert result["heads"]["tags"]["reason"] != "better"
        margins.append(read_folder(tmp_path / name).first_stage.min_margin)
    assert margins[0] == margins[1]


def test_a_plan_sends_early_answers_past_the_engine(trained):
    model = load_classifier(ModelSettings(model=str(trained[0]), threads=1))
    texts = [row["text"] for row in tickets(200, 1)]
    effort = profiling.Effort(step=8, reach=1, passes=1, point_s=0.001, sample_s=0.01)
    profile = profiling.measure_engine(model, profiling.subject_of(model, 1), texts, effort)
    encoded = model.encode(texts)
    lengths = np.array([len(ticket.token_ids) for ticket in encoded] * 10)
    arrivals = Arrivals(np.zeros(len(lengths)), lengths)
    run = simulate(profile, Limits(32, 512, 0, False), Delivery.of(Settings()), arrivals)
    late = 1 - len(model.answer_early(encoded)[0]) / len(texts)
    assert run.batched / len(lengths) == pytest.approx(late, abs=0.04)
