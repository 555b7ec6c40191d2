import pytest

from tests.release.inputs import FIXTURES
from worker.cli import main


@pytest.fixture(autouse=True)
def _among_the_fixtures(monkeypatch):
    """A plan names its model by a relative path."""
    monkeypatch.chdir(FIXTURES)


@pytest.fixture
def cli(capsysbinary):
    """Run a command in this process, require success, and give its standard output."""

    def run(*arguments):
        capsysbinary.readouterr()
        status = main(list(map(str, arguments)))
        out, err = capsysbinary.readouterr()
        assert status == 0, err
        return out

    return run
