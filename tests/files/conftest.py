import pytest

from tests.support.fake_model import FakeModel
from worker.cli import main
from worker.config.settings import MessageSettings
from worker.files import read_records
from worker.messages.decode import Decoder


@pytest.fixture
def save(tmp_path):
    def save(content, name="tickets"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return save


@pytest.fixture
def read(save):
    def read(content, name="tickets", trained_on=(), **options):
        tickets = read_records(save(content, name), MessageSettings(**options), (), trained_on)
        decoder = Decoder(tickets.settings, trained_on=trained_on)
        return [content for _, content in decoder.each(tickets)]

    return read


@pytest.fixture
def model(monkeypatch):
    model = FakeModel()
    for command in ("classify", "checks"):
        monkeypatch.setattr(f"worker.cli.{command}.load_model", lambda _: model)
    return model


@pytest.fixture
def run(model, capsys):
    def run(*words, status=0):
        assert main(list(map(str, words))) == status, capsys.readouterr()
        return capsys.readouterr()

    return run
