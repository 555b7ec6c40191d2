"""`classify --out`."""

import csv
import json
import os
import signal
from datetime import datetime
from pathlib import Path

import openpyxl
import pytest

from tests.files.helpers import table, workbook
from tests.support.fake_model import label_of
from tests.support.predictions import Row, columns_of
from worker.files.tables import PASSED_OVER

ROWS = [
    ["Export of March"],
    [],
    ["Ticket ID", "Description", "Note"],
    ["007", "Charged twice,\nin März", "=1+1"],
    ["008", "", "@home"],
    [],
    ["009", "Where is it?", "-5"],
    ["Total", "3"],
]


def cells(path):
    """As a spreadsheet shows them."""
    if path.suffix == ".xlsx":
        rows = list(openpyxl.load_workbook(path).active.iter_rows())
        assert not any(cell.data_type == "f" for row in rows for cell in row)
        return [["" if cell.value is None else cell.value for cell in row] for row in rows]
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def records(path):
    header, *rows = cells(path)
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.parametrize("saved", [table, workbook])
@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_every_row_and_column_stays_and_text_stays_text(run, save, tmp_path, saved, suffix):
    out = tmp_path / f"out{suffix}"
    assert run("classify", save(saved(ROWS)), "--out", out, status=1).out == ""
    found, mark = cells(out), "'" if suffix == ".csv" else ""
    for before, after in zip(ROWS, found, strict=True):
        expected = [mark * c.startswith(("=", "@")) + c for c in before]
        assert list(map(str, after[: len(before)])) == expected
    first, refused, last = (dict(zip(found[2], found[n], strict=True)) for n in (3, 4, 6))
    assert (first["label"], first["error"]) == (label_of(ROWS[3][1]), "")
    assert (float(first["confidence"]), str(first["needs_review"]).lower()) == (0.9, "false")
    assert (refused["label"], refused["error"]) == ("", "missing_text")
    assert last["label"] == label_of("Where is it?")
    assert [cell for cell in found[7][2:] if cell] == [PASSED_OVER]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx"])
def test_the_result_reads_back_as_the_same_tickets(run, save, read, tmp_path, suffix):
    texts = ["=SUM(A1)", "'=quoted", "+1 555", "#N/A", "a\x07b _x0041_", 'a "b"\tc;d', "1,2\n3,4"]
    content, out = table([["id", "text"], *enumerate(texts)]), tmp_path / f"out{suffix}"
    run("classify", save(content), "--out", out)
    assert read(out.read_bytes()) == read(content)


def test_a_workbooks_numbers_and_dates_keep_their_types(run, save, tmp_path):
    row, out = [7, "Hi", 49.99, datetime(2026, 3, 4, 9, 15), True], tmp_path / "out.xlsx"
    run("classify", save(workbook([["id", "text", "a", "b", "c"], row])), "--out", out)
    assert cells(out)[1][:5] == row


def test_a_csvs_numbers_are_numbers_where_that_loses_nothing(run, save, read, tmp_path):
    numbers = {"42": 42, "-5.25": -5.25, "19.90": 19.9, "1,200.50": 1200.5, "9" * 15: 10**15 - 1}
    texts = ["007", "+49", "1e5", "-0", "9" * 16, "1.200", "1,2", "٤٢", "1.2.3"]
    rows = [[f"{n / 10:.2f}", "Hi", cell] for n, cell in enumerate([*numbers, *texts])]
    content, out = table([["id", "text", "n"], *rows]), tmp_path / "out.xlsx"
    run("classify", save(content), "--out", out)
    assert [row["n"] for row in records(out)] == [*numbers.values(), *texts]
    assert openpyxl.load_workbook(out).active["C4"].number_format == "0.00"
    assert read(out.read_bytes()) == read(content)


def test_a_file_with_decimal_commas_gets_them_back(run, save, tmp_path):
    kept = ["-5,25", "1.200,50", "-1 200,50 €", "+49 30 5550100", "+1 (555) 010-0100", "-3,5%"]
    formulas = ["=1+1", "-2+3", "+1+1", "-1+cmd|' /C calc'!A0", "+SUM(1)", "-1-A1", "@A1"]
    rows = [["id", "text", "n"], *([n, "Hi", c] for n, c in enumerate([*kept, *formulas]))]
    path = save(table(rows, delimiter=";"))
    for name in ("out.csv", "out.xlsx"):
        run("classify", path, "--out", tmp_path / name)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        found = list(csv.DictReader(file, delimiter=";"))
    assert [row["n"] for row in found] == [*kept, *(f"'{cell}" for cell in formulas)]
    assert {row["confidence"] for row in found} == {"0,9"}
    assert [row["n"] for row in records(tmp_path / "out.xlsx")[:3]] == [-5.25, 1200.5, kept[2]]


def test_other_heads_get_columns_and_no_column_is_overwritten(run, save, model, tmp_path):
    heads = {"Priority": Row([("high", 0.7)]), "tags": Row([("a", 0.8)], ["a", "b"])}
    model.predict = lambda batch: columns_of([Row([("billing", 0.9)], None, heads)] * len(batch))
    out = tmp_path / "out.csv"
    err = run("classify", save("id,text,Label,priority\n1,Hi,mine,low\n"), "--out", out).err
    [row] = records(out)
    assert (row["Label"], row["model_label"]) == ("mine", "billing")
    assert (row["priority"], row["model_Priority"], row["tags"]) == ("low", "high", "a;b")
    assert row["Priority_confidence"] == "0.7" and "label is model_label" in err


def test_json_becomes_a_column_for_each_field(run, save, tmp_path):
    lines = '{"id":12345678901234567890,"text":"a"}\noops\n{"id":2,"text":"b","by":{"name":"Al"}}'
    run("classify", save(lines), "--out", tmp_path / "out.xlsx", status=1)
    first, bad, last = records(tmp_path / "out.xlsx")
    assert (first["id"], last["by.name"]) == ("12345678901234567890", "Al")
    assert (bad["unreadable_record"], bad["error"]) == ("oops", "invalid_json")


def test_json_lines_holds_what_would_be_printed(run, save, tmp_path):
    path, out = save("id,text\n1,Hi\n"), tmp_path / "out.jsonl"
    run("classify", path, "--out", out)
    assert out.read_text() == run("classify", path).out and json.loads(out.read_text())["id"] == "1"


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".jsonl"])
@pytest.mark.parametrize("fault", ["a bad row", "SIGTERM"])
def test_the_file_appears_whole_or_not_at_all(run, save, model, tmp_path, suffix, fault):
    out = save("earlier", f"out{suffix}")
    content = "id,text\n" + "1,Hi\n" * 1100 + ("2,a,b\n" if fault == "a bad row" else "")
    if fault == "SIGTERM":
        predict, signals = model.predict, [signal.SIGTERM, 0]
        model.predict = lambda batch: (
            os.kill(os.getpid(), signals.pop(0) if signals else 0) or predict(batch)
        )
    run("classify", save(content), "--out", out, "--overwrite", status=1)
    assert Path(out).read_text() == "earlier"
    assert {path.name for path in tmp_path.iterdir()} == {"tickets", f"out{suffix}"}


def test_a_cell_too_long_for_a_workbook_is_not_cut(run, save, tmp_path):
    path = save(f"id,text\n1,{'word ' * 7000}\n")
    err = run("classify", path, "--out", tmp_path / "out.xlsx", status=1).err
    assert "row 2 has a cell over" in err and "Write a .csv" in err


@pytest.mark.parametrize("out", ["in.csv", "out.xls", "absent/out.csv"])
def test_a_wrong_place_is_refused_before_any_work(run, save, model, tmp_path, out):
    run("classify", save("id,text\n1,Hi\n", "in.csv"), "--out", tmp_path / out, status=2)
    assert not model.batch_sizes
