import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from safetensors.numpy import save

from tests.support.models import load, read, write_tiny
from worker.config.settings import FOR_NEW_MODELS, ModelSettings
from worker.core.records import Cleaning
from worker.engines.choose import embed
from worker.errors import StopError, UsageError
from worker.models.checkpoint import open_checkpoint
from worker.models.files import read_tensors, write_tensors
from worker.models.folder import MANIFEST_FILE, LowRank, Manifest, read_folder, write_folder
from worker.models.model import open_model
from worker.models.weights import HeadLayer

MANIFEST = Manifest("mine", ("a", "b", "ç"), None, 48, normalize=True)
TEXTS = ["my card was charged twice", "hi"]
QUERY = "encoder.layer.0.attention.self.query"


def numbers(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).numpy()


def head(seed=0):
    return [
        HeadLayer(numbers(8, 64, seed=seed), numbers(8), "gelu"),
        HeadLayer(numbers(3, 8), numbers(3)),
    ]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("encoder"), head=False)


@pytest.fixture
def write(tmp_path, encoder):
    def write(layers=None, delta=None, **changes):
        def fill(draft):
            shutil.copytree(encoder, draft / "encoder")

        path = tmp_path / "model"
        write_folder(path, replace(MANIFEST, **changes), layers or head(), delta=delta, fill=fill)
        return path

    return write


def test_a_head_fitted_on_embeddings_scores_the_same_in_the_worker(write, encoder):
    delta = {QUERY: LowRank(numbers(64, 2), numbers(2, 64) / 10)}
    path = write(delta=delta, temperature=2.0, cleaning=Cleaning(html=False))
    checkpoint = open_checkpoint(str(encoder))
    tickets = [ticket.token_ids for ticket in checkpoint.tokenizer(48).encode(TEXTS)]
    rows = embed(checkpoint.with_delta(delta), tickets, "cpu")
    assert np.abs(rows - embed(checkpoint, tickets, "cpu")).max() > 0.005
    expected = torch.tensor(read_folder(path).head(rows) / 2).softmax(-1)
    for engine in ("packed", "reference"):
        classifier = load(path, engine=engine)
        np.testing.assert_allclose(classifier.scores(classifier.encode(TEXTS)), expected, atol=0.01)
    assert (classifier.identity.name, classifier.labels) == ("mine", MANIFEST.labels)
    assert (classifier.cleaning, classifier.max_tokens) == (Cleaning(html=False), 48)


def test_the_digest_follows_all_that_changes_an_answer_and_nothing_else(write):
    changes = [
        {},
        {"layers": head(seed=1)},
        {"delta": {QUERY: LowRank(numbers(64, 1), numbers(1, 64))}},
        {"labels": ("b", "a", "ç")},
        {"max_tokens": 40},
        {"pooling": "first"},
        {"normalize": False},
        {"temperature": 1.5},
        {"multi_label": True},
        {"cleaning": Cleaning(drop_quotes=True)},
        {"cleaning": FOR_NEW_MODELS},
        {"languages": ("en",)},
        {"languages": ("en", "de")},
    ]
    digests = [read(write(**change)).digest for change in changes]
    assert len(set(digests)) == len(changes)
    assert read(write(name="other", notes={"seed": 3})).digest == digests[0]


def test_a_second_load_sees_the_new_folder_while_the_first_keeps_serving(write):
    path = write()
    old = load(path)
    write(head(seed=1))
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load, path)
        while not loading.done():
            old.probe()
    new = loading.result()
    assert new.identity.digest != old.identity.digest
    assert new.predict(new.encode(TEXTS)) != old.predict(old.encode(TEXTS))


def test_overwriting_the_weights_in_place_does_not_touch_a_running_model(write):
    path = write()
    classifier = load(path, engine="packed")
    weights = path / "encoder/model.safetensors"
    weights.write_bytes(bytes(weights.stat().st_size))
    classifier.probe()
    with pytest.raises(StopError, match=r"encoder/model\.safetensors is not the file"):
        load(path)


def test_a_write_replaces_the_whole_folder_or_nothing(write):
    write(name="first")
    path = write(name="second")

    def full_disk(draft):
        raise OSError(28, "No space left on device")

    with pytest.raises(StopError, match="No space left"):
        write_folder(path, MANIFEST, head(), fill=full_disk)
    assert read_folder(path).manifest.name == "second"
    assert read_folder(path.with_name("model.previous")).manifest.name == "first"
    assert sorted(entry.name for entry in path.parent.iterdir()) == ["model", "model.previous"]


def test_a_folder_of_other_things_is_not_replaced(write, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/thesis.txt").write_text("years of work")
    with pytest.raises(UsageError, match="not part of a model"):
        write()
    assert (tmp_path / "model/thesis.txt").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 4, "labels": {}}, "has format 4.*Upgrade"),
        ({"cleaning": {"rules": "email-9"}}, "email-9.*Upgrade"),
        ({"labels": ["a", "b"]}, "differ in number"),
        ({"labels": ["a", "a", "b"]}, "`labels`"),
        ({"languages": ["English"]}, "`languages`"),
        ({"languages": "en"}, "`languages`"),
        ({"temperature": 0}, "`temperature`"),
        ({"temperature": float("nan")}, "`temperature`"),
        ({"temperature": float("inf")}, "`temperature`"),
        ({"format": "1"}, "`format`"),
        ({"max_tokens": True}, "`max_tokens`"),
        ({"heads": [{"name": "tone"}]}, "`heads`"),
        ({"pooling": "max"}, "`pooling`"),
        ({"cleaning": {"stem": True}}, "stem"),
        ({"delta": True}, "delta.safetensors"),
        ({"head_activations": ["none"] * 3}, "2.weight"),
    ],
)
def test_a_wrong_manifest_is_refused_with_its_cause(write, change, cause):
    file = write() / MANIFEST_FILE
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(StopError, match=cause):
        load(file.parent)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_by_a_windows_editor_is_the_same_model(write, encoding):
    file = write() / MANIFEST_FILE
    digest = read(file.parent).digest
    file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert read(file.parent).digest == digest


def test_parts_fitted_on_another_encoder_are_refused(write):
    with pytest.raises(StopError, match="another encoder"):
        load(write([HeadLayer(numbers(3, 32), numbers(3))]))
    with pytest.raises(StopError, match="does not fit"):
        load(write(delta={QUERY: LowRank(numbers(32, 2), numbers(2, 32))}))


def test_a_cleaning_flag_overrides_the_folder_and_shows_in_the_digest(write):
    path = str(write(cleaning=Cleaning(html=False, drop_quotes=True)))
    flags = [{}, {"html": False}, {"html": True}, {"drop_quotes": False}]
    models = [open_model(ModelSettings(model=path, **given)) for given in flags]
    rules = [(model.cleaning.html, model.cleaning.drop_quotes) for model in models]
    assert rules == [(False, True), (False, True), (True, True), (False, False)]
    assert models[0].digest == models[1].digest
    assert len({model.digest for model in models}) == 3


def test_cleaning_rules_give_one_digest_from_the_folder_or_from_a_flag(write):
    flagged = open_model(ModelSettings(model=str(write()), cleaning_rules="email-1")).digest
    path = write(cleaning=FOR_NEW_MODELS)
    assert (read(path).cleaning, read(path).digest) == (FOR_NEW_MODELS, flagged)


def test_a_folder_that_also_holds_other_files_is_not_replaced(write):
    path = write()
    (path / ".DS_Store").touch()
    write()
    (path / "report.html").write_text("mine")
    with pytest.raises(UsageError, match=r"holds report\.html"):
        write()
    assert (path / "report.html").read_text() == "mine"


def test_damage_that_no_check_foresaw_is_still_a_message(write, tmp_path):
    encoder = shutil.copytree(write() / "encoder", tmp_path / "checkpoint")
    (encoder / "model.safetensors").unlink()
    (encoder / "model.safetensors.index.json").write_text("{}")
    with pytest.raises(StopError, match=r"Cannot load .*weight_map"):
        open_model(ModelSettings(model=str(encoder)))


PARTS = [MANIFEST_FILE, "head.safetensors", "delta.safetensors", "encoder/model.safetensors"]


def as_released(path):
    """Format 2 had no checksums, and nothing but tensors in its files."""
    document = json.loads((path / MANIFEST_FILE).read_text()) | {"format": 2}
    del document["checksums"]
    (path / MANIFEST_FILE).write_text(json.dumps(document))
    for name in PARTS[1:]:
        (path / name).write_bytes(save(read_tensors(path / name)))


def write_whole(path, encoder, seed):
    def fill(draft):
        weights = shutil.copytree(encoder, draft / "encoder") / "model.safetensors"
        write_tensors(weights, {name: t + seed for name, t in read_tensors(weights).items()})

    delta = {QUERY: LowRank(numbers(64, 1, seed=seed), numbers(1, 64))}
    write_folder(path, MANIFEST, head(seed), delta=delta, fill=fill)
    return path


@pytest.mark.parametrize("is_released", [False, True])
def test_a_copy_that_stalls_after_any_files_is_refused(tmp_path, encoder, is_released):
    old, new = write_whole(tmp_path / "old", encoder, 0), write_whole(tmp_path / "new", encoder, 1)
    digest = read(old).digest
    if is_released:
        as_released(old)
    assert read(old).digest == digest
    for copied in (parts for n in (1, 2, 3) for parts in combinations(PARTS, n)):
        mix = shutil.copytree(old, tmp_path / "mix", dirs_exist_ok=True)
        for name in copied:
            shutil.copyfile(new / name, mix / name)
        with pytest.raises(StopError, match="is not the file that"):
            read(mix)


def test_the_encoders_tokenizer_is_tied_to_the_manifest_and_litter_is_not(write):
    encoder = write() / "encoder"
    (encoder / ".DS_Store").touch()
    (encoder / "._config.json").touch()
    read(encoder.parent)
    (encoder / "added_tokens.json").write_text("{}")
    with pytest.raises(StopError, match=r"added_tokens\.json is not the file"):
        read(encoder.parent)
    (write() / "encoder/tokenizer.json").unlink()
    with pytest.raises(StopError, match=r"tokenizer\.json is missing"):
        read(encoder.parent)


def test_weights_that_change_between_two_reads_of_one_load_are_refused(
    tmp_path, encoder, monkeypatch
):
    old, new = write_whole(tmp_path / "old", encoder, 0), write_whole(tmp_path / "new", encoder, 1)

    def open_after_a_copy(*arguments, **options):
        shutil.copytree(new, old, dirs_exist_ok=True)
        return open_checkpoint(*arguments, **options)

    monkeypatch.setattr("worker.models.model.open_checkpoint", open_after_a_copy)
    with pytest.raises(StopError, match="replaced while it was being read"):
        read(old)


def test_a_head_is_not_written_with_another_encoder_than_was_read(tmp_path, encoder):
    folder = read_folder(write_whole(tmp_path / "source", encoder, 0))
    write_folder(tmp_path / "copy", MANIFEST, head(), delta=folder.delta, fill=folder.copy_encoder)
    assert read(tmp_path / "copy").digest == read(tmp_path / "source").digest
    write_whole(tmp_path / "source", encoder, 1)
    with pytest.raises(StopError, match="replaced during this run"):
        write_folder(tmp_path / "out", MANIFEST, head(), fill=folder.copy_encoder)
    assert not (tmp_path / "out").exists()


def test_writers_take_turns(write):
    with ThreadPoolExecutor(4) as pool:
        path, *_ = pool.map(lambda name: write(name=name), "abcd")
    kept = {read_folder(folder).manifest.name for folder in path.parent.iterdir()}
    assert len(kept) == 2


@pytest.mark.parametrize("has_base", [True, False])
def test_an_adapter_is_refused_by_name(tmp_path, encoder, has_base):
    if has_base:
        shutil.copytree(encoder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(UsageError, match=r"LoRA.*adapter_config\.json.*merge_and_unload"):
        read(tmp_path)
