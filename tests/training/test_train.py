import json
import os
import shutil

import pytest
import torch

from tests.support.models import SST2, read
from worker.config.commands import DEFAULT_ENCODER
from worker.errors import StopError
from worker.models.folder import read_folder


@pytest.fixture(scope="module")
def tickets(write_rows, short_tickets):
    return write_rows(short_tickets)


@pytest.fixture(scope="module")
def few_tickets(write_rows, short_tickets):
    return write_rows(short_tickets[::10])


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_from_an_export_to_labels_on_real_weights(cli, write_rows, short_tickets, tmp_path):
    export, model = write_rows(short_tickets[::2]), tmp_path / "desk"
    status, out, _ = cli("train", export, "--out", model)
    manifest = read_folder(model).manifest
    assert status == 0
    assert "Fitted 3 classes to 60 tickets" in out
    assert (manifest.name, manifest.encoder) == ("desk", DEFAULT_ENCODER)
    assert manifest.notes["validation"]["tickets"] == 60
    assert manifest.languages == ("en",)
    stored = b"".join(contents(model).values())
    assert not [row for row in short_tickets if row["text"].encode() in stored]

    # With no flag, the model's own rule must drop the quote.
    quote = (
        "\n\nOn 3 May 2026, Sam wrote:\n> " + "Your parcel is with the courier for delivery. " * 5
    )
    unseen = short_tickets[1::2]
    file = write_rows([*unseen, {"text": "I was charged twice" + quote}])
    status, out, _ = cli("classify", file, "--model", model, "--show-text")
    *labels, last = map(json.loads, out.splitlines())
    assert sum(x["label"] == row["label"] for x, row in zip(labels, unseen, strict=True)) >= 54
    assert (last["label"], last["text"]) == ("billing", "I was charged twice")


@pytest.mark.parametrize(
    ("encoder", "stored", "named"),
    [(SST2, [], ["--no-store-encoder"]), (DEFAULT_ENCODER, ["--store-encoder"], [])],
)
def test_a_stored_encoder_is_the_same_model_and_needs_no_hub(
    cli, few_tickets, tmp_path, monkeypatch, encoder, stored, named
):
    def trained(name, options):
        command = ["train", few_tickets, "--encoder", encoder, "--out", tmp_path / name]
        assert cli(*command, *options)[0] == 0
        return tmp_path / name

    stored, named = trained("stored", stored), trained("named", named)
    digest = read(named).digest
    assert not (named / "encoder").exists()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert read(stored).digest == digest
    with pytest.raises(StopError, match="cannot be downloaded"):
        read(named)


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta", "xlm-roberta"])
def test_full_mode_changes_each_family_and_its_folder_stands_alone(
    cli, evaluate, make_checkpoint, tickets, tmp_path, model_type
):
    from safetensors.torch import load_file

    base, model = make_checkpoint(model_type), tmp_path / "model"
    options = ["--mode", "full", "--epochs", 20, "--learning-rate", 3e-3]
    assert cli("train", tickets, "--encoder", base, "--out", model, *options)[0] == 0
    before, after = (load_file(f / "model.safetensors") for f in (base, model / "encoder"))
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert len(changed) == 6
    assert all(".layer.0." in name for name in changed)
    shutil.rmtree(base)
    assert evaluate(tickets, "--model", model, "--engine", "packed-fp32")["accuracy"] > 0.9


def test_a_delta_of_full_rank_is_the_tuned_encoder(cli, evaluate, encoder, tickets, tmp_path):
    def scored(name, *options):
        cli("train", tickets, "--encoder", encoder, "--out", tmp_path / name, *options)
        return evaluate(tickets, "--model", tmp_path / name, "--engine", "packed-fp32")["ece"]

    tuning = ["--mode", "full", "--learning-rate", 3e-3]
    whole, frozen = scored("whole", *tuning), scored("frozen")
    assert scored("delta", *tuning, "--rank", 64) == pytest.approx(whole, abs=0.002)
    assert frozen != pytest.approx(whole, abs=0.01)
    assert len(read_folder(tmp_path / "delta").delta) == 6


def test_it_learns_from_the_end_of_a_long_ticket(cli, evaluate, encoder, write_rows, tmp_path):
    pairs = [(a, b) for a in ("please", "help", "my", "order") for b in ("invoice", "parcel")]
    training = write_rows([{"text": f"{a} " * 99 + f"{b} " * 30, "label": b} for a, b in pairs])
    assert cli("train", training, "--encoder", encoder, "--out", tmp_path)[0] == 0
    report = evaluate(training, "--model", tmp_path, "--engine", "packed-fp32")
    assert (report["truncated"], report["accuracy"]) == (8, 1)


def test_the_seed_decides_every_byte(cli, encoder, tickets, tmp_path):
    def trained(seed):
        options = ["--encoder", encoder, "--mode", "full", "--epochs", 1, "--seed", seed]
        assert cli("train", tickets, "--out", tmp_path / "model", *options)[0] == 0
        return {k: v for k, v in contents(tmp_path / "model").items() if k.suffix != ".json"}

    assert trained(1) == trained(1) != trained(2)


@pytest.mark.parametrize("mode", ["quick", "full"])
def test_two_tickets_train_and_it_admits_to_no_validation(cli, encoder, write_rows, tmp_path, mode):
    file = write_rows([{"text": "my bill", "label": "a"}, {"text": "my parcel", "label": "b"}])
    status, out, err = cli("train", file, "--encoder", encoder, "--out", tmp_path, "--mode", mode)
    assert status == 0
    assert "uncalibrated" in out
    assert "'a' (1), 'b' (1)" in err


def test_a_failed_write_leaves_the_earlier_model(cli, encoder, few_tickets, tmp_path, monkeypatch):
    command = ["train", few_tickets, "--encoder", encoder, "--out", tmp_path / "model"]
    cli(*command)
    earlier = contents(tmp_path)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", full_disk)
    status, _, err = cli(*command, "--name", "newer")
    assert (status, "No space left" in err) == (1, True)
    assert contents(tmp_path) == earlier != {}


def test_an_encoder_that_overflows_writes_nothing(cli, make_checkpoint, few_tickets, tmp_path):
    encoder = make_checkpoint(initializer_range=1e30)
    status, _, err = cli("train", few_tickets, "--encoder", encoder, "--out", tmp_path / "model")
    assert (status, "gives values that overflow" in err) == (1, True)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--epochs", 2], "--epochs needs --mode full"),
        (["--mode", "full", "--learning-rate", "nan"], "--learning-rate: expected"),
        (["--mode", "full", "--rank", 0], "--rank: expected 1 to 256"),
        (["--no-store-encoder"], "needs an encoder from Hugging Face"),
        (["--seed", -1], "--seed: expected"),
        (["--max-ticket-tokens", 100], "above the model's token limit of 66"),
        (["--device", "cuda:63"], "is not there"),
    ],
)
def test_wrong_options(cli, encoder, tickets, tmp_path, options, message):
    status, _, err = cli("train", tickets, "--encoder", encoder, "--out", tmp_path / "m", *options)
    assert (status, message in err) == (2, True), err
    assert not list(tmp_path.iterdir())


def test_it_never_replaces_other_files(cli, encoder, few_tickets, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    model = tmp_path / "model"
    assert cli("train", few_tickets, "--encoder", encoder, "--out", model)[0] == 0
    inside = shutil.copy(few_tickets, model)
    before = contents(tmp_path)
    for file, out in [
        (few_tickets, tmp_path),
        (few_tickets, tmp_path / "notes.txt/m"),
        (inside, model),
    ]:
        assert cli("train", file, "--encoder", encoder, "--out", out)[0] == 2
    assert contents(tmp_path) == before


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_full_mode_on_a_gpu(cli, evaluate, tickets, tmp_path):
    carried = os.environ.get("GPU_TEST_MODEL", "builtin")  # by `benchmarks gpu`
    flags = ["--mode", "full", "--device", "cuda"]
    flags += [] if carried == "builtin" else ["--encoder", f"{carried}/encoder"]
    assert cli("train", tickets, "--out", tmp_path, *flags)[0] == 0
    assert evaluate(tickets, "--model", tmp_path)["accuracy"] > 0.95
