"""What a checkpoint declares about how to read it is followed, or refused by name."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch

from tests.support.models import MINILM, TINY_WINDOW, load, read
from worker.errors import StopError, UsageError
from worker.models.checkpoint import (
    Conventions,
    conventions_of,
    open_checkpoint,
    quiet_transformers,
)
from worker.models.folder import read_folder
from worker.models.locate import Location

PROMPTS = {"prompts": {"query": "query: ", "passage": "passage: "}}
QUERY = PROMPTS | {"default_prompt_name": "query"}
LONG = "the parcel never came, " * 30 + "so refund me"


@pytest.fixture
def encoder(tiny, tmp_path):
    """Lays out the tiny checkpoint as sentence-transformers saves one."""

    def make(pooling=None, modules=(), options=None, prompts=None, config=None, **tokenizer):
        folder = shutil.copytree(tiny, tmp_path / "encoder")
        (folder / "1_Pooling").mkdir()
        paths = {"Transformer": "", "Pooling": "1_Pooling"} | {m: f"2_{m}" for m in modules}
        listed = [
            {"type": f"sentence_transformers.models.{k}", "path": p} for k, p in paths.items()
        ]
        (folder / "modules.json").write_text(json.dumps(listed))
        for name, changes in {
            "1_Pooling/config.json": pooling,
            "sentence_bert_config.json": options,
            "config_sentence_transformers.json": prompts,
            "config.json": config,
            "tokenizer_config.json": tokenizer,
        }.items():
            before = json.loads(file.read_text()) if (file := folder / name).exists() else {}
            file.write_text(json.dumps(before | (changes or {})))
        return str(folder)

    return make


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ({}, ("mean", "", TINY_WINDOW)),
        (
            {"pooling": {"pooling_mode": "cls"}, "modules": ["Normalize"]},
            ("first", "", TINY_WINDOW),
        ),
        (
            {"pooling": {"pooling_mode_cls_token": True, "include_prompt": True}, "prompts": QUERY},
            ("first", "query: ", TINY_WINDOW),
        ),
        ({"options": {"max_seq_length": 32, "do_lower_case": True}}, ("mean", "", 32)),
        ({"options": {"max_seq_length": 8192}}, ("mean", "", TINY_WINDOW)),
    ],
)
def test_what_an_encoder_declares(encoder, declared, expected):
    assert conventions_of(open_checkpoint(encoder(**declared))) == Conventions(*expected)


@pytest.mark.parametrize(
    ("declared", "name"),
    [
        ({"pooling": {"pooling_mode_max_tokens": True}}, "max_tokens pooling"),
        ({"pooling": {"pooling_mode": "lasttoken"}}, "lasttoken pooling"),
        ({"pooling": {"pooling_mode": ["cls", "mean"]}}, "cls and mean pooling"),
        ({"modules": ["Dense"]}, "Dense"),
        ({"pooling": {"include_prompt": False}, "prompts": QUERY}, "include_prompt"),
        ({"options": {"do_lower_case": True}, "do_lower_case": False}, "do_lower_case"),
    ],
)
def test_the_rest_is_refused_by_name_with_a_remedy_that_works(encoder, declared, name):
    checkpoint = open_checkpoint(encoder(**declared))
    with pytest.raises(UsageError, match=f"{name}.*--pooling"):
        conventions_of(checkpoint)
    assert conventions_of(checkpoint, "first").pooling == "first"


def test_prompts_with_no_default_must_be_chosen_from(encoder):
    checkpoint = open_checkpoint(encoder(prompts=PROMPTS))
    assert conventions_of(checkpoint, prompt="passage: ").prompt == "passage: "
    assert conventions_of(checkpoint, prompt="").prompt == ""
    with pytest.raises(UsageError, match=r"'query: '.*--prompt"):
        conventions_of(checkpoint)


def test_a_real_encoders_declarations_come_from_the_hub():
    checkpoint = open_checkpoint(MINILM)
    assert (checkpoint.max_tokens, conventions_of(checkpoint)) == (
        512,
        Conventions("mean", "", 256),
    )


def test_declarations_that_cannot_be_fetched_are_not_passed_over_in_silence(tiny, monkeypatch):
    def away(*_, **__):
        raise ConnectionError("no route to host")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", away)
    checkpoint = open_checkpoint(Location(tiny, "a/b", "a/b@1"))
    with pytest.raises(StopError, match="--pooling"):
        conventions_of(checkpoint)
    assert conventions_of(checkpoint, "first").pooling == "first"


@pytest.mark.parametrize("mode", [(), ("--mode=full", "--epochs=1")], ids=["quick", "full"])
def test_a_model_is_fitted_and_served_as_its_encoder_asks(
    encoder, cli, write_rows, short_tickets, tmp_path, mode
):
    source = encoder({"pooling_mode": "cls"}, (), {"max_seq_length": 64}, QUERY)
    rows, out = short_tickets[::3], tmp_path / "model"
    status, _, err = cli("train", write_rows(rows), "--encoder", source, "--out", out, *mode)
    assert status == 0, err
    folder, library = read_folder(out), quiet_transformers()
    assert folder.manifest.max_tokens == 64

    texts = [row["text"] for row in rows]
    tokenizer = library.AutoTokenizer.from_pretrained(out / "encoder")
    tokens = tokenizer([f"query: {text}" for text in texts], padding=True, return_tensors="pt")
    with torch.no_grad():
        first = library.AutoModel.from_pretrained(out / "encoder")(**tokens).last_hidden_state[:, 0]
    scores = torch.tensor(folder.head(first.numpy()) / folder.manifest.temperature).softmax(1)
    truth = torch.eye(3)[[folder.manifest.labels.index(row["label"]) for row in rows]]
    assert scores.argmax(1).eq(truth.argmax(1)).float().mean() > 0.6
    classifier = load(out, engine="packed-fp32")
    served = classifier.scores(classifier.encode(texts))
    assert np.allclose(served, scores, atol=1e-3)


def test_flags_overrule_what_an_encoder_declares(encoder, cli, write_rows, short_tickets, tmp_path):
    source = encoder(
        {"pooling_mode": "max"}, (), {"max_seq_length": 32}, QUERY, truncation_side="left"
    )
    flags = ("--pooling=mean", "--prompt=", "--max-ticket-tokens=80", "--out", tmp_path / "model")
    assert cli("train", write_rows(short_tickets[::8]), "--encoder", source, *flags)[0] == 0
    stored = read_folder(tmp_path / "model").manifest
    assert (stored.pooling, stored.prompt, stored.max_tokens) == ("mean", "", 80)
    assert stored.tail_share == 1


@pytest.mark.parametrize("share", [0, 0.75, 1])
def test_a_prompt_is_never_cut_and_counts_in_the_digest(tiny, share):
    checkpoint = open_checkpoint(str(tiny))
    plain, prompted = (checkpoint.tokenizer(16, share, prompt) for prompt in ("", "query: "))
    opening = plain.encode(["query:"])[0].token_ids[:-1]
    (ticket,) = prompted.encode([LONG])
    assert (ticket.token_ids[: len(opening)], len(ticket.token_ids)) == (opening, 16)
    assert plain.fingerprint() != prompted.fingerprint()
    with pytest.raises(UsageError, match="prompt fills"):
        checkpoint.tokenizer(8, share, "query: ")


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_classifier_is_cut_on_the_side_that_transformers_cuts(encoder, side):
    source, texts = encoder(truncation_side=side), [LONG, "short"]
    theirs = quiet_transformers().AutoTokenizer.from_pretrained(source)
    expected = theirs(texts, truncation=True, max_length=TINY_WINDOW).input_ids
    assert [ticket.token_ids for ticket in read(source).tokenizer.encode(texts)] == expected


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (dict(enumerate("abcd", start=1)), "no name for output 0"),
        ({0: "a", 1: "b", 2: "c", 4: "d"}, "no name for output 3"),
        (dict(enumerate(["a", None, "c", "d"])), "no name for output 1"),
        (dict(enumerate("abad")), "repeats 'a', for outputs 0 and 2"),
    ],
)
def test_an_id2label_that_would_misname_an_output_is_refused(encoder, names, cause):
    with pytest.raises(StopError, match=f"id2label.*{cause}"):
        read(encoder(config={"id2label": names}))
