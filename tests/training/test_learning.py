"""`learn`, and the guide that leads to it, with the real default encoder."""

import csv
import json
import logging
import random
import re
import shlex
import shutil
from pathlib import Path

import openpyxl
import pytest

from tests.support.desk import MockDesk
from tests.support.fake_model import FakeModel
from tests.support.kafka import make_topic, produce
from tests.support.rig import Running
from worker import api
from worker.cli import main
from worker.cli.parser import parse
from worker.config.load import load_settings
from worker.core.records import Cleaning
from worker.errors import StopError, UsageError
from worker.kafka.client.cluster import Cluster
from worker.models.folder import BUILTIN_FOLDER, read_folder
from worker.models.scores import NamedHead
from worker.runtime import service
from worker.training import embeddings
from worker.training.corrections import Correction, Corrections, corrections_by_head
from worker.training.join import find_tickets

GUIDE = (Path(__file__).parents[2] / "docs" / "learning.md").read_text()
KNOWN = ("account", "billing", "shipping")


@pytest.fixture(scope="module")
def by_class(examples):
    short = [row for row in examples["train"] if len(row["text"]) < 60]
    return {name: [r["text"] for r in short if r["label"] == name] for name in (*KNOWN, "returns")}


@pytest.fixture(scope="module")
def start(tmp_path_factory, by_class):
    folder = tmp_path_factory.mktemp("start") / "model"
    rows = [{"text": text, "label": name} for name in KNOWN for text in by_class[name][:8]]
    api.train(rows, folder, threads=1)
    return folder


def labelled(by_class, names, first, last):
    return [
        {"id": f"{name}-{n}", "text": by_class[name][n], "label": name}
        for name in names
        for n in range(first, last)
    ]


def records(rows, *keys):
    return [(row["id"], json.dumps({key: row[key] for key in ("id", *keys)})) for row in rows]


def accuracy(rows, model):
    return api.evaluate(rows, model=str(model), threads=1)["accuracy"]


def test_the_guide_runs_from_a_list_of_queues_to_a_model_that_learns_from_the_agents(
    rig, cli, by_class, tmp_path, monkeypatch, request
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(embeddings, "cache_folder", lambda: tmp_path / "cache")
    desk = MockDesk()
    request.addfinalizer(desk.shutdown)
    for name, value in rig.given().items():
        value = value[0] if name == "input_topic" else value
        monkeypatch.setenv(f"TICKET_WORKER_{name.upper()}", str(value))
    lines = re.findall(
        "^ticket-worker .*", GUIDE.replace("https://desk.example", desk.address), re.M
    )
    commands = (shlex.split(line)[1:] for line in lines)

    def next_command():
        status, out, err = cli(*next(commands))
        assert status == 0, err
        return out

    Path("classes.csv").write_text(re.search("```csv\n(.*?)```", GUIDE, re.S)[1])
    backlog = labelled(by_class, KNOWN, 0, 15)
    with Path("backlog.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *((r["id"], r["text"]) for r in backlog)])
    assert "unchecked" in next_command()
    next_command()
    book = openpyxl.load_workbook("round-1.xlsx")
    for row in list(book.active.rows)[1:]:
        row[3].value = row[0].value.split("-")[0]
    book.save("round-1.xlsx")
    assert "held out: accuracy" in next_command()

    flags = parse(next(commands)).settings
    values = vars(flags.kafka) | vars(flags.messages) | vars(flags.model) | vars(flags.run)
    given = {name: values[name] for name in flags.stated & values.keys()}
    worker = Running(load_settings(rig.given(**given | {"threads": 1})), service.load_model)
    request.addfinalizer(worker.worker.stop)
    new = labelled(by_class, ["returns"], 0, 30)
    rows = [*labelled(by_class, KNOWN, 15, 40), *new]
    desk.tickets = {r["id"]: {"id": r["id"], "text": r["text"], "group": "triage"} for r in rows}
    desk.tickets["billing-15"]["group"] = "sales"  # an agent was first

    def send_events(ids):
        before = worker.total("labels_total")
        rig.send(records([desk.tickets[n] for n in ids], "text", "group"))
        worker.wait_for("labels_total", before + len(ids))

    send_events(desk.tickets)
    assert main([*next(commands), "--until=end"]) == 0
    sure = {one["id"]: one["label"] for one in rig.labels() if not one["needs_review"]}
    sure.pop("billing-15", None)
    assert {n: update["group"] for n, update in desk.writes} == sure and len(sure) > 50
    send_events(sure)  # these only repeat the labels, and so teach nothing
    for row in new:
        desk.tickets[row["id"]]["group"] = "returns"
    send_events([row["id"] for row in new])
    status, printed, err = cli(*next(commands))
    assert status == 1 and "30 unknown_class" in err and "label 'returns'" in printed
    printed = next_command()
    assert "to learn from: 30." in printed
    assert "New classes: returns." in printed and "old 0.0%" in printed
    worker.wait_for("model_reloads_total", outcome="ok")
    desk.add("later", text="I want to send these boots back for a refund", group="triage")
    send_events(["later"])
    worker.stop()
    assert rig.labels()[-1]["label"] == "returns"
    assert read_folder(Path("my-model.previous")).manifest.labels == KNOWN
    assert worker.total("model_reloads_total") == 1

    next_command()
    assert "returns" in Path("report.html").read_text()
    assert next(commands, None) is None


def test_only_current_corrections_of_living_tickets_are_learned_and_only_once(
    brokers, start, by_class, tmp_path
):
    tickets, corrections = make_topic(brokers, partitions=2), make_topic(brokers, partitions=2)
    new = labelled(by_class, ["returns"], 0, 30)
    deleted, withdrawn = (new[0]["id"], None), (new[1]["id"], None)
    stream = records([*labelled(by_class, KNOWN, 8, 30), *new], "text")
    produce(brokers, tickets, [*stream, deleted])
    outdated = records([row | {"label": "outdated"} for row in new], "label")
    expired = records([{"id": "gone", "label": "billing"}], "label")
    produce(brokers, corrections, [*outdated, *records(new, "label"), withdrawn, *expired])
    shutil.copytree(start, model := tmp_path / "model")
    given = {"input_topic": tickets, "corrections_topic": corrections, "model": str(model)}
    given |= {"new_class": "returns"}

    result = api.learn(model, brokers=brokers, threads=1, **given)
    assert (result["promoted"], result["corrections"]) == (True, 28)
    assert result["left_out"] == {"deleted": 1, "expired": 1}
    assert read_folder(model).manifest.labels == (*KNOWN, "returns")
    assert accuracy(labelled(by_class, ["returns"], 30, 50), model) >= 0.7
    unseen = labelled(by_class, KNOWN, 30, 50)
    assert accuracy(unseen, model) >= accuracy(unseen, start) - 0.1
    stored = b"".join(path.read_bytes() for path in model.iterdir())
    assert not any(row["text"].encode() in stored for row in new)

    again = api.learn(model, brokers=brokers, threads=1, **given)
    assert (again["promoted"], again["heads"]["label"]["reason"]) == (False, "too_few")
    assert read_folder(tmp_path / "model.previous").manifest.labels == KNOWN


def test_tickets_are_read_as_the_worker_read_them(rig, cli, start, by_class, tmp_path):
    rows = labelled(by_class, ["returns"], 0, 30) + labelled(by_class, KNOWN, 8, 20)
    events = [
        {"ref": row["id"], "brand": "ours", "subject": "Hi", "story": row["text"]} for row in rows
    ]
    events += [event | {"brand": "theirs", "story": "Not for us"} for event in events]
    rig.send([(None, json.dumps(event)) for event in events])
    produce(rig.brokers, corrections := make_topic(rig.brokers), records(rows[:30], "label"))
    flags = ["learn", "--brokers", rig.brokers, "--input-topic", rig.topic, "--model", start]
    flags += ["--corrections-topic", corrections, "--out", tmp_path / "m", "--new-class=returns"]

    status, out, err = cli(*flags, "--json")
    assert (status, json.loads(out)["left_out"]) == (1, {"expired": 30}) and "--id-field" in err
    status, _, err = cli(*flags, "--id-field=ref")
    assert status == 2 and "story holds text" in err and "--text-field" in err

    def work(**reading):
        given = rig.given(id_field="ref", text_field="story", until="end", **reading)
        assert Running(load_settings(given), lambda _: FakeModel()).ended() is None

    work(only=["brand=ours"])
    status, _, err = cli(*flags)
    assert status == 0 and "--id-field, --text-field, --only" in err
    assert accuracy(labelled(by_class, ["returns"], 30, 50), tmp_path / "m") >= 0.7

    rig.send([(None, json.dumps(events[0]))])
    work(only=[f"brand={'x' * 50}{n}" for n in range(20)])
    status, _, err = cli(*flags)
    assert status == 2 and "run with --only" in err


def test_a_preset_is_taken_from_the_worker(rig, cli, start, by_class):
    rows = labelled(by_class, KNOWN, 8, 12)
    events = [{"id": row["id"], "subject": "Hi", "description": row["text"]} for row in rows]
    rig.send([(None, json.dumps({"ticket": event})) for event in events])
    given = rig.given(preset="zendesk", until="end")
    assert Running(load_settings(given), lambda _: FakeModel()).ended() is None
    produce(rig.brokers, corrections := make_topic(rig.brokers), records(rows[:3], "label"))
    flags = ["--brokers", rig.brokers, "--input-topic", rig.topic, "--model", start, "--json"]
    flags += ["--corrections-topic", corrections]
    status, out, err = cli("learn", *flags, "--out", start)
    assert (status, json.loads(out)["corrections"]) == (0, 3) and "their --preset" in err
    status, out, _ = cli("report", *flags, "--output-topic", given["output_topic"])
    assert status == 0 and "their --preset" in out and "leave out" not in out


def test_a_label_that_is_no_class_is_named_with_the_nearest(
    cli, start, by_class, write_rows, tmp_path
):
    rows = [row | {"label": "biling"} for row in labelled(by_class, ["billing"], 8, 28)]
    rows += [row | {"label": "junk"} for row in labelled(by_class, ["shipping"], 8, 25)]
    rows += labelled(by_class, ["account"], 8, 10)
    flags = "--model", start, "--corrections", write_rows(rows), "--out", tmp_path / "m"
    status, out, _ = cli("learn", *flags, "--json")
    result = json.loads(out)
    assert (status, result["promoted"], result["left_out"]) == (0, False, {"unknown_class": 37})
    assert result["heads"]["label"]["unknown_classes"] == [
        {"label": "biling", "corrections": 20, "nearest": "billing"},
        {"label": "junk", "corrections": 17, "nearest": "shipping"},
    ]


def test_a_fixed_test_can_keep_the_old_model(cli, start, by_class, write_rows, tmp_path):
    new = labelled(by_class, ["returns"], 0, 50)
    given = {"model": str(start), "corrections": [str(write_rows(new[:30]))], "threads": 1}
    given |= {"new_class": "returns"}
    # This test wants returns to stay where the old model sends them.
    answers = api.classify(new, model=str(start), threads=1)
    as_before = [row | {"label": old.label} for row, old in zip(new, answers, strict=True)]
    head = api.learn(tmp_path / "m", test=as_before, **given)["heads"]["label"]
    assert (head["reason"], head["test"]["tickets"]) == ("class_worse", 20)
    assert any(change["worse"] for change in head["test"]["classes"])
    assert not (tmp_path / "m").exists()
    assert api.learn(tmp_path / "m", test=new[30:], **given)["promoted"]
    with pytest.raises(UsageError, match="Every ticket in --test"):
        api.learn(tmp_path / "m", test=new[:30], **given)


def test_a_file_is_learned_once_and_no_model_is_lost_by_a_slip(
    start, by_class, write_rows, tmp_path
):
    files = [str(write_rows(labelled(by_class, ["returns"], 0, 30)))]
    shutil.copytree(start, model := tmp_path / "model")
    given = {"model": str(model), "corrections": files, "new_class": ["returns"], "threads": 1}
    assert api.learn(model, **given)["promoted"]
    again = api.learn(model, **given)
    assert again["heads"]["label"]["reason"] == "too_few"
    with pytest.raises(UsageError, match="what to start from"):
        api.learn(model, corrections=files)
    with pytest.raises(UsageError, match="would be written over"):
        api.learn(model, model=f"{model}.previous", corrections=files)
    api.rollback(model)
    after = api.learn(model, **given)
    assert (after["promoted"], after["left_out"]) == (False, {"rolled_back": 30})


def test_a_folder_that_is_replaced_meanwhile_is_left_alone(
    start, by_class, write_rows, tmp_path, monkeypatch
):
    rows = [*labelled(by_class, ["returns"], 0, 30), {"id": "blank", "label": ""}]
    shutil.copytree(start, model := tmp_path / "model")
    given = {"model": str(model), "corrections": [str(write_rows(rows))], "threads": 1}

    def replace_it(warning):
        shutil.rmtree(model)
        shutil.copytree(BUILTIN_FOLDER, model)

    monkeypatch.setattr(logging.getLogger("worker"), "filters", [replace_it])
    with pytest.raises(StopError, match="was replaced during this run"):
        api.learn(model, new_class=["returns"], **given)
    assert read_folder(model).manifest == read_folder(BUILTIN_FOLDER).manifest
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(("sample", "error"), [(1000, 0), (200, 0.2)])
def test_a_sample_stands_for_living_tickets_and_not_for_their_updates(rig, sample, error):
    deletions = [(str(n), None) for n in range(100)]
    versions = records([{"id": str(n), "text": "hello"} for n in range(600)] * 3, "text")
    produce(rig.brokers, rig.topic, [*versions, *deletions])
    settings = load_settings(rig.given())
    found = find_tickets(
        settings, Cluster(settings.kafka), {}, Cleaning(), (), is_reading_known=False, others=sample
    )
    assert found.others_count == pytest.approx(500, rel=error)


def test_scrambled_corrections_write_nothing(cli, start, by_class, write_rows, tmp_path):
    dice = random.Random(0)
    rows = [row | {"label": dice.choice(KNOWN)} for row in labelled(by_class, KNOWN, 8, 40)]
    flags = "--model", start, "--corrections", write_rows(rows), "--out", tmp_path / "m"
    status, out, _ = cli("learn", *flags, "--json")
    assert (status, json.loads(out)["promoted"]) == (0, False)
    assert not list(tmp_path.iterdir())


def test_the_built_in_model_learns_a_class_and_keeps_its_other_heads(
    write_rows, tmp_path, by_class
):
    things = ("a job", "an internship", "the open role", "a position", "the vacancy")
    asks = ("How do I apply for", "Here is my CV for", "When is the interview for", "Salary of")
    rows = [{"text": f"{ask} {thing}", "label": "careers"} for ask in asks for thing in things]
    result = api.learn(
        out := tmp_path / "ours",
        corrections=[str(write_rows(rows))],
        new_class="careers",
        threads=1,
    )
    assert [head["reason"] for head in result["heads"].values()] == ["better", "too_few", "too_few"]
    old, new = read_folder(BUILTIN_FOLDER), read_folder(out)
    assert (new.manifest.name, new.manifest.heads) == ("ours", old.manifest.heads)
    assert (new.head.layers[0].weight[-6:] == old.head.layers[0].weight[-6:]).all()
    test = [{"text": "I would like to apply for a job with you", "label": "careers"}]
    assert accuracy(test + labelled(by_class, KNOWN, 0, 3), out) == 1


def test_answers_take_the_models_spelling_and_slips_make_no_class():
    heads = [NamedHead("label", ("Billing", "other")), NamedHead("Tags", ("a", "b"), 1.0, True)]
    given = [
        *([Correction("", ("billing",))] * 6),
        *([Correction("", ("Legal",))] * 4),
        Correction("", ("legal",), {"tags": ("A; b",)}),
        Correction("", ("biling",), {"mood": ("sad",)}),
        Correction("", ("Billing", "other"), {"Tags": ()}),
    ]
    corrections = Corrections({str(n): one for n, one in enumerate(given)})
    first, tags = corrections_by_head(heads, corrections, ["Legal", "biling"], {})
    assert first.new_classes == ("Legal",)
    assert list(first.answers.values()) == [("Billing",)] * 6 + [("Legal",)] * 5
    assert tags.answers == {"10": ("a", "b"), "12": ()}
    assert corrections.left_out == {"unknown_head": 1, "not_one_label": 1, "rare_class": 1}


def test_a_checkpoint_is_refused_with_the_remedy(encoder, tmp_path):
    with pytest.raises(UsageError, match="ticket-worker train"):
        api.learn(tmp_path / "m", model=str(encoder))


def test_a_watched_folder_counts_as_changed_once_it_is_whole_and_still(tmp_path):
    (folder := tmp_path / "m").mkdir()
    (folder / "a").write_text("1")
    watch = service.FolderWatch(str(folder))
    assert not watch.has_changed()
    folder.rename(tmp_path / "old")
    assert not watch.has_changed() and not watch.has_changed()
    shutil.copytree(tmp_path / "old", folder)
    assert [watch.has_changed(), watch.has_changed()] == [False, True]
    watch.mark_loaded()
    assert not watch.has_changed()
    with pytest.raises(UsageError, match="needs a folder"):
        service.FolderWatch("builtin")
