"""No command replaces a person's file unasked, and none leaves tickets lying about."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest

from worker.errors import UsageError
from worker.files.output import check_output, writing
from worker.files.writer import Choices, write_table

TICKETS = "id,text\n1,Hi\n"


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx", "out.jsonl"])
def test_a_file_is_replaced_only_on_request_and_is_private(run, save, model, name):
    path, out = save(TICKETS), Path(save("an afternoon's work", name))
    out.chmod(0o644)
    assert "--overwrite" in run("classify", path, "--out", out, status=2).err
    assert out.read_text() == "an afternoon's work" and not model.batch_sizes
    run("classify", path, "--out", out, "--overwrite")
    assert b"afternoon" not in out.read_bytes() and out.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("way", ["name", "symlink", "hard link", "stdin", "config", "variable"])
def test_an_input_is_never_replaced(run, save, tmp_path, monkeypatch, way):
    content = "# settings\n" if way in ("config", "variable") else TICKETS
    out = Path(save(content, "out.csv"))
    words = {"name": [out], "stdin": ["-"], "config": [save(TICKETS), "--config", out]}
    if way.endswith("link"):
        (os.symlink if way == "symlink" else os.link)(out, tmp_path / "link")
        words[way] = [tmp_path / "link"]
    if way == "variable":
        monkeypatch.setenv("TICKET_WORKER_CONFIG", str(out))
        words[way] = [save(TICKETS)]
    with out.open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        err = run("classify", *words[way], "--out", out, "--overwrite", status=2).err
    assert "also an input" in err and out.read_text() == content


def test_a_command_replaces_its_own_kind_of_file_and_an_empty_one(save):
    check_output(save("<a page>"), overwrite=False, mark=b"a page")
    check_output(save(""), overwrite=False)
    with pytest.raises(UsageError, match="--overwrite"):
        check_output(save(TICKETS), overwrite=False, mark=b"a page")


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_file_with_no_tickets_keeps_its_mode(tmp_path, monkeypatch, has_unnamed_files):
    if not has_unnamed_files:  # opening the folder then fails, as on NFS
        monkeypatch.setattr(os, "O_TMPFILE", 0, raising=False)
    path = tmp_path / "plan.toml"
    for content, private, mode in ((b"a", True, 0o600), (b"b", False, 0o640)):
        with writing(path, private=private) as file:
            file.write(content)
        assert (path.read_bytes(), path.stat().st_mode & 0o777) == (content, mode)
        path.chmod(0o640)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "how"),
    [("a.xlsx", signal.SIGHUP), ("a.xlsx", signal.SIGKILL), ("a.csv", signal.SIGKILL)],
)
def test_a_signal_leaves_no_ticket_on_disk(tmp_path, name, how):
    program = f"""
import os, signal
from worker.files.writer import write_table
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
def rows():
    yield from [["my card number"]] * 5000
    os.kill(os.getpid(), {int(how)})
write_table({str(tmp_path / name)!r}, rows())
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", program]
    assert subprocess.run(command, env=environment, check=False).returncode == -how
    assert not list(tmp_path.iterdir())


def test_a_drop_down_holds_any_classes_and_is_no_table_of_tickets(tmp_path, read):
    labels = ["Loans, leases", '=1+"1"', "007", *(f"A class of number {n}" for n in range(500))]
    path = tmp_path / "round.xlsx"
    choices = Choices(2, labels, several=False)
    write_table(str(path), [["id", "text", "label"], ["1", "Hi", ""]], choices=choices)
    book = openpyxl.load_workbook(path)
    [rule] = book.active.data_validations.dataValidation
    sheet, cells = rule.formula1.split("!")
    assert rule.type == "list" and "C2" in rule and "C1" not in rule
    assert [(c.value, c.data_type) for [c] in book[sheet][cells]] == [(x, "s") for x in labels]
    assert [ticket.text for ticket in read(path.read_bytes())] == ["Hi"]
