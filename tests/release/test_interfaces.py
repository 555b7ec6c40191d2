"""Programs written against release 0.1.0 keep working. Fix the code, never the fixtures."""

from pathlib import Path

import pytest

from tests.release import program, surface
from tests.release.compare import assert_same_bytes
from tests.release.inputs import CHECKPOINT

LISTS = {
    "flags": surface.flags,
    "settings": surface.settings,
    "metrics": surface.metrics,
    "python-names": lambda: surface.python_names("model-whole"),
}


@pytest.mark.parametrize("name", LISTS)
def test_nothing_that_was_released_is_gone(name):
    today = set(LISTS[name]())
    released = Path(f"{name}.txt").read_text().splitlines()
    assert [line for line in released if line not in today] == []


def test_a_program_with_its_own_engines_prints_what_it_did(capsys):
    program.main(CHECKPOINT)
    assert capsys.readouterr().out == Path("program-output.txt").read_text()


def test_classify_prints_the_same_bytes(cli):
    own = ("--model", CHECKPOINT, "--engine", program.CHECKSUM, "--device=cpu", "--threads=1")
    today = cli("classify", "tickets.jsonl", *own).splitlines()
    released = Path("classify-output.jsonl").read_bytes().splitlines()
    for pair in zip(today, released, strict=True):
        assert_same_bytes(*pair)
