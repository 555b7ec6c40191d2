"""`train --classes`, `suggest` and `--corrections`, with the real default encoder."""

import csv
import json
import sqlite3
from unittest import mock

import openpyxl
import pytest
import torch

from worker import api
from worker.config.settings import MessageSettings
from worker.files import read_records
from worker.training import embeddings
from worker.training.dataset import read_classes
from worker.training.suggest import choose

CLASSES = {
    "Q1": "Signing in, passwords and profile details",
    "Q2": "Charges, invoices and payments",
    "Q3": "Delivery and tracking of parcels",
}
QUEUES = {"account": "Q1", "billing": "Q2", "shipping": "Q3"}


@pytest.fixture(scope="module", autouse=True)
def _own_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(embeddings, "cache_folder", lambda: folder)
        yield


@pytest.fixture(scope="module")
def truth(short_tickets):
    return {
        f"T-{n}": {"text": row["text"], "label": QUEUES[row["label"]]}
        for n, row in enumerate(short_tickets)
    }


@pytest.fixture(scope="module")
def backlog(truth):
    return [{"id": key, "text": row["text"]} for key, row in truth.items()]


@pytest.fixture(scope="module")
def small(tmp_path_factory, backlog, encoder):
    """A model with random weights, for what does not depend on its answers."""
    folder = tmp_path_factory.mktemp("small") / "model"
    api.train(backlog, folder, classes=CLASSES, encoder=encoder, threads=1)
    return folder


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def test_from_a_list_of_queues_to_a_checked_model(cli, tmp_path, truth, backlog, monkeypatch):
    tickets = write_csv(tmp_path / "b.csv", [("id", "text"), *(r.values() for r in backlog)])
    classes = write_csv(tmp_path / "c.csv", [("Label", "Description"), *CLASSES.items()])
    model, sheet = tmp_path / "model", tmp_path / "next.xlsx"
    train = ("train", tickets, "--classes", classes, "--out", model)

    status, out, err = cli(*train)
    assert status == 0, err
    assert "0 labelled tickets and 120 unlabelled" in out
    assert "confidence is unchecked" in out
    classifier = api.TextClassifier(
        model=str(model), review_on=["unfamiliar"], min_confidence=0, threads=1
    )
    *answers, odd = classifier.classify([*backlog, "The otter juggles quartz under Saturn's rings"])
    # The names say nothing, so this comes from the descriptions.
    assert sum(a.label == r["label"] for a, r in zip(answers, truth.values(), strict=True)) > 96
    assert "unfamiliar" in odd.review_reasons

    monkeypatch.setattr(embeddings, "embed", lambda *_: pytest.fail("embedded a ticket again"))
    assert cli("suggest", tickets, "--model", model, "--count", 30, "--out", sheet)[0] == 0
    book = openpyxl.load_workbook(sheet)
    header, *rows = book.active.iter_rows()
    assert [cell.value for cell in header] == ["id", "text", "suggested", "label"]
    picked = [row[0].value for row in rows]
    assert len(set(picked)) == 30
    for key, text, suggested, label in rows:
        assert (text.value, label.value) == (truth[key.value]["text"], None)
        assert suggested.value in CLASSES
        label.value = truth[key.value]["label"].lower()
    book.save(sheet)

    status, out, err = cli(*train, "--corrections", sheet)
    assert "30 labelled tickets and 90 unlabelled" in out, err
    assert "held out" in out
    assert "unchecked" not in out
    again = api.suggest(tickets, count=500, model=str(model), corrections=[str(sheet)], threads=1)
    assert sorted([*picked, *(row["id"] for row in again)]) == sorted(truth)


def test_labels_in_the_file_count_and_an_unlisted_one_stops(backlog, encoder, tmp_path, caplog):
    rows = [backlog[0] | {"label": "q1"}, backlog[1] | {"label": "Q11"}, *backlog[2:]]
    options = {"classes": list(CLASSES), "encoder": encoder, "threads": 1}
    with pytest.raises(api.UsageError, match=r"'Q11' \(1\)"):
        api.train(rows, tmp_path / "m", **options)
    rows[1] = backlog[1]
    notes = api.train(rows, tmp_path / "m", **options)
    assert (notes["tickets"], notes["unlabelled"], notes["validation"]) == (1, 119, None)
    assert json.loads((tmp_path / "m/ticket-model.json").read_text())["labels"] == list(CLASSES)
    assert "unchecked" in caplog.text


def test_a_row_number_from_another_export_labels_no_other_ticket(small, backlog, write_rows):
    texts = [{"text": row["text"]} for row in backlog[:4]]
    moved = write_rows([{"id": "1", "text": texts[2]["text"], "label": "Q1"}])
    rows = api.suggest(texts, model=str(small), corrections=[str(moved)], threads=1)
    # The third is the labelled one. A label for the first would replace its correction.
    assert sorted(row["id"] for row in rows) == ["2", "4"]


def test_the_sheet_masks_a_card_and_still_finds_its_ticket(small, backlog, write_rows):
    texts = [{"text": "Charge 4111 1111 1111 1111 again"}, {"text": backlog[0]["text"]}]
    [row] = [r for r in api.suggest(texts, model=str(small), threads=1) if r["id"] == "1"]
    assert row["text"] == "Charge **** **** **** 1111 again"
    filled = [str(write_rows([row | {"id": "9", "label": "Q2"}]))]
    assert [r["id"] for r in api.suggest(texts, model=str(small), corrections=filled)] == ["2"]


def test_corrections_replace_labels_and_add_tickets(truth, encoder, write_rows, tmp_path, caplog):
    rows = [row | {"id": key} for key, row in truth.items()][::10]
    given = [{"id": "T-0", "label": "Q4"}, {"id": "new", "text": "Hello", "label": "Q5"}]
    corrections = [str(write_rows([*given, {"id": "gone", "label": "Q6"}]))]
    notes = api.train(rows, tmp_path / "m", corrections=corrections, encoder=encoder, threads=1)
    assert notes["tickets"] == len(rows) + 1
    labels = json.loads((tmp_path / "m/ticket-model.json").read_text())["labels"]
    assert labels == ["Q1", "Q2", "Q3", "Q4", "Q5"]
    assert "1 correction for unknown_id" in caplog.text


def test_a_long_ticket_fits_a_cell_and_is_not_picked_again(small, tmp_path, write_rows):
    tickets, options = [{"text": "=word " * 9000}, {"text": "hello"}], {"model": str(small)}
    rows = api.suggest(tickets, tmp_path / "a.xlsx", threads=1, **options)
    filled = write_rows([row | {"label": "Q1"} for row in rows if row["id"] == "1"])
    rows = api.suggest(tickets, corrections=[str(filled)], threads=1, **options)
    assert [row["text"] for row in rows] == ["hello"]


def test_a_persons_labels_are_never_written_over(small, backlog, tmp_path):
    filled = write_csv(tmp_path / "next.csv", [("id", "label"), ("T-1", "Q1")])
    before = filled.read_bytes()
    with pytest.raises(api.UsageError, match="add --overwrite"):
        api.suggest(backlog, filled, model=str(small))
    with pytest.raises(api.UsageError, match="also an input"):
        api.suggest(backlog, filled, model=str(small), corrections=[str(filled)])
    assert filled.read_bytes() == before


@pytest.mark.parametrize("row", ["1.23457E+11,hello,Q1", "T-1,hello, you,Q1", ",,Q1"])
def test_nor_are_labels_that_cannot_be_read(small, backlog, tmp_path, row):
    (out := tmp_path / "next.csv").write_text(f"id,text,label\n{row}\n")
    with pytest.raises(api.UsageError, match="add --overwrite"):
        api.suggest(backlog, out, model=str(small))


@pytest.mark.parametrize("name", ["next.csv", "next.xlsx", "next.jsonl"])
def test_a_round_is_replaced_only_on_request(small, backlog, tmp_path, name):
    out, options = tmp_path / name, {"model": str(small), "threads": 1}
    api.suggest(backlog, out, count=2, **options)
    before = out.read_bytes()
    with pytest.raises(api.UsageError, match="add --overwrite"):
        api.suggest(backlog, out, count=3, **options)
    assert out.read_bytes() == before
    api.suggest(backlog, out, count=3, overwrite=True, **options)
    assert len(list(read_records(str(out), MessageSettings()))) == 3


def test_any_classifier_can_suggest(make_checkpoint, backlog):
    model = make_checkpoint(bias=[0.0, 1.0])
    rows = api.suggest(backlog, count=3, model=str(model), engine="packed-fp32", threads=1)
    assert [row["suggested"] for row in rows] == ["LABEL_1"] * 3


def test_the_choice_is_unsure_varied_and_away_from_labelled_tickets():
    topics = torch.eye(8)[:4].repeat_interleave(10, dim=0)
    rows = topics + 0.01 * torch.randn(40, 8, generator=torch.Generator().manual_seed(0))
    doubt = torch.tensor([1.0, 0.9, 0.8, 0.01]).repeat_interleave(10)
    assert [place // 10 for place in choose(rows, doubt, topics[:0], 3)] == [0, 1, 2]
    assert [place // 10 for place in choose(rows, doubt, topics[:1], 2)] == [1, 2]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("c.csv", "label\na\nb\n", {"a": "", "b": ""}),
        ("c.csv", "Queue;Description\nä;x, y\n2;\n", {"ä": "x, y", "2": ""}),
        ("c.jsonl", '{"label": "a", "description": "x"}\n{"label": 2}\n', {"a": "x", "2": ""}),
        ("c.json", '["a", "b"]', {"a": "", "b": ""}),
        ("c.csv", "label\na\n", "2 to 1,000 classes"),
        ("c.csv", "", "lists 0"),
        ("c.csv", "a\nb\n", "add a header row"),
        ("c.csv", "label\na\nb\nA\n", "Row 4 .* repeats 'A' from row 2"),
        ("c.csv", "label,description\na,x\n,y\n", "Row 3 .* needs one `label`"),
        ("c.csv", "label\na\nb\n```\n", "Row 4 .* says nothing in words"),
        ("c.jsonl", '{"label": "a"}\n{"label"\n', "Row 2 .* not JSON"),
    ],
)
def test_a_list_of_classes(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    if isinstance(expected, dict):
        assert read_classes(str(tmp_path / name)) == expected
    else:
        with pytest.raises(api.StopError, match=expected):
            read_classes(str(tmp_path / name))


@mock.patch("worker.training.train._BACKLOG_WORTH_TUNING_ON", 100)
def test_a_large_backlog_with_no_label_tunes_the_encoder(backlog, truth, tmp_path):
    notes = api.train(backlog, tmp_path, classes=CLASSES, threads=1)
    assert (notes["mode"], notes["epochs"], notes["validation"]) == ("contrastive", 1, None)
    assert api.evaluate(truth.values(), model=str(tmp_path), threads=1)["accuracy"] > 0.85
    plain = api.train(backlog, tmp_path, classes=CLASSES, self_training=False, threads=1)
    assert plain["mode"] == "quick"
    one_label = [*backlog, {"id": "x", "text": "my invoice is wrong", "label": "Q2"}]
    assert api.train(one_label, tmp_path, classes=CLASSES, threads=1)["mode"] == "quick"


def test_embeddings_age_out_of_the_cache(small, backlog, tmp_path, monkeypatch):
    monkeypatch.setattr(embeddings, "cache_folder", lambda: tmp_path)
    (undated := tmp_path / "embeddings-1.sqlite").touch()
    api.suggest(backlog[:20], count=5, model=str(small), threads=1)
    path = tmp_path / embeddings.FILE_NAME
    with sqlite3.connect(path) as database:
        old = [row for (row,) in database.execute("SELECT row FROM embeddings")]
        database.execute("UPDATE embeddings SET written = written - 8 * 86400")
    database.close()
    api.suggest(backlog[20:30], count=5, model=str(small), threads=1)
    assert old and not any(row[:64] in path.read_bytes() for row in old)
    assert not undated.exists()


def test_the_cache_is_bounded_private_and_safe_to_damage(small, backlog, tmp_path, monkeypatch):
    monkeypatch.setattr(embeddings, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(embeddings, "MAX_BYTES", 10_000)
    path = tmp_path / embeddings.FILE_NAME

    def suggested():
        return api.suggest(backlog, count=5, model=str(small), threads=1)

    first = suggested()
    assert path.stat().st_mode & 0o077 == 0
    assert not any(row["text"].encode() in path.read_bytes() for row in backlog)
    with sqlite3.connect(path) as database:
        assert (
            9000
            < database.execute("SELECT sum(length(row)) FROM embeddings").fetchone()[0]
            < 10_001
        )
        database.execute("UPDATE embeddings SET row = zeroblob(length(row))")
    database.close()
    assert suggested() == first
    path.write_bytes(b"not a database" * 100)
    assert suggested() == first
    assert path.read_bytes().startswith(b"SQLite")
    monkeypatch.setattr(embeddings, "cache_folder", lambda: path)  # no folder can be made there
    assert suggested() == first
