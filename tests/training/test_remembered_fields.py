"""A folder's own fields, from `train` to the commands that read a file with it."""

import json

import pytest

from tests.files.helpers import table
from worker import api
from worker.cli import main
from worker.models.folder import read_folder

# `label` and `Description` are decoys, which the usual names would choose.
HEADER = ["Ticket ID", "Remarks", "Description", "Queue", "label"]
ROWS = [
    [f"{queue}-{n}", f"{word} {filler}", "hello", queue, "other"]
    for queue, word in (("billing", "invoice"), ("shipping", "parcel"))
    for n, filler in enumerate(["my", "the", "please", "help", "today", "order"])
]


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "export.csv"
    path.write_text(table([HEADER, *ROWS]))
    return path


@pytest.fixture(scope="module")
def model(export, make_checkpoint):
    out = export.with_name("model")
    flags = ["--text-field", "Remarks", "--label-field", "Queue", "--encoder", make_checkpoint()]
    assert main(list(map(str, ["train", export, *flags, "--out", out, "--threads", 1]))) == 0
    manifest = read_folder(out).manifest
    assert (manifest.text_fields, manifest.label_field) == (("Remarks",), "Queue")
    return ["--model", out, "--engine", "reference"]


def test_eval_and_classify_use_them_unasked(export, model, evaluate, cli):
    report = evaluate(export, *model)
    assert (report["label_field"], report["accuracy"]) == ("Queue", 1)
    _, out, _ = cli("classify", export, *model, "--show-text")
    assert [json.loads(line)["text"] for line in out.splitlines()] == [row[1] for row in ROWS]
    rows = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    assert api.evaluate(rows, model=str(model[1]), engine="reference")["accuracy"] == 1


def test_a_flag_comes_first_and_the_default_names_still_serve(
    export, model, evaluate, cli, write_rows
):
    status, _, err = cli("eval", export, *model, "--label-field", "label")
    assert status == 2 and "'other'" in err
    plain = write_rows([{"text": row[1], "label": row[3]} for row in ROWS])
    assert evaluate(plain, *model)["accuracy"] == 1


def test_python_reads_each_mapping_by_them_unless_told_otherwise(model):
    settings = {"model": str(model[1]), "engine": "reference"}
    classifier = api.TextClassifier(**settings)
    row = {"Remarks": "invoice my", "text": "parcel my"}
    tickets = ["parcel my", row, {"text": "parcel my"}, {"Remarks": "invoice my"}]
    *labels, unread = classifier.classify([*tickets, {"Queue": "billing"}])
    assert [found.label for found in labels] == ["shipping", "billing", "shipping", "billing"]
    assert unread.reason == "missing_text"
    assert api.classify([row], text_field="text", **settings)[0].label == "shipping"
    with pytest.raises(TypeError, match="not one"):
        classifier.classify({"Remarks": "invoice my"})
