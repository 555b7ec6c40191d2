"""`--review-on unfamiliar`, from the stored centres to a label."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.models import load, read, write_tiny
from tests.support.predictions import Row, columns_of, rows_of
from worker import api
from worker.core.records import Predictions
from worker.engines.choose import embed
from worker.errors import StopError
from worker.models.folder import MANIFEST_FILE, Manifest, read_folder, write_folder
from worker.models.scores import NamedHead
from worker.models.tokens import TokenBatch
from worker.models.weights import Familiarity, HeadLayer, normalized
from worker.training.familiarity import fit_familiarity

MANIFEST = Manifest("mine", ("a", "b"), None, 48, heads=(NamedHead("mood", ("sad", "glad")),))
TEXTS = ["my card was charged twice", "0123456789", "where is it?", "zzz", "!!! ???"]
UNFAMILIAR = [False, True, False, True, True]
WEIGHT = torch.randn((4, 128), generator=torch.Generator().manual_seed(0)).numpy()


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    encoder = write_tiny(tmp_path_factory.mktemp("encoder"), head=False, hidden_size=128)

    def write(familiarity):
        path = tmp_path_factory.mktemp("model")
        write_folder(
            path,
            MANIFEST,
            [HeadLayer(WEIGHT, WEIGHT[:, 0])],
            familiarity=familiarity,
            fill=lambda draft: shutil.copytree(encoder, draft / "encoder"),
        )
        return path

    return write


@pytest.fixture(scope="module")
def folder(write):
    """It knows the first and the third text."""
    model = read(write(None))
    rows = embed(model.checkpoint, model.tokenizer.tokenize(TEXTS)[0], "cpu", 1)
    origin = rows.mean(axis=0)
    return write(Familiarity(origin, normalized(rows[[0, 2]] - origin), 0.8))


@pytest.mark.parametrize("engine", ["auto", "packed-fp32", "packed-bf16", "padded", "reference"])
def test_every_engine_marks_the_same_tickets_and_changes_no_score(folder, engine):
    plain, marking = (load(folder, engine=engine, marks_unfamiliar=x) for x in (False, True))
    tickets = plain.encode(TEXTS)
    marked = marking.predict(tickets)
    assert marked.unfamiliar == UNFAMILIAR
    assert [one._replace(unfamiliar=False) for one in rows_of(marked)] == rows_of(
        plain.predict(tickets)
    )
    assert np.array_equal(marking.scores(tickets), plain.scores(tickets))
    assert marking.identity == plain.identity
    assert plain.engine.run(TokenBatch.of([tickets[0].token_ids])).shape == (1, 4)
    if marking.identity.engine == "packed-int8":
        assert marking.engine.near_ties.leads == plain.engine.near_ties.leads
        assert not marking.engine.near_ties.among(np.float32([[99, 0, 99, 0, 9]])).any()
        assert marking.engine.near_ties.among(np.float32([[99, 0, 99, 0, 0]])).all()


def test_the_reason_reaches_the_label_unless_it_is_turned_off(folder):
    options = {"model": folder, "min_confidence": 0, "threads": 1}
    labels = api.classify(TEXTS, review_on="unfamiliar", **options)
    assert [x.review_reasons for x in labels] == [("unfamiliar",) * x for x in UNFAMILIAR]
    assert not any(x.needs_review for x in api.classify(TEXTS, review_on="none", **options))


def test_marks_stay_with_their_tickets_when_batches_are_cut_and_joined():
    known, new = Row([("a", 1.0)]), Row([("b", 1.0)], unfamiliar=True)
    parts = [columns_of(part) for part in ([known], [new, known, new])]
    assert rows_of(Predictions.join(parts)) == [known, new, known, new]
    assert rows_of(Predictions.join(parts).take([2, 3])) == [known, new]


def test_what_cannot_mark_a_ticket_gives_no_such_reason(write, folder, tiny):
    plug_in = {"engine": "worker.engines.plugin:WrappedEngine"}
    for model, options in ((write(None), {}), (tiny, {}), (folder, plug_in)):
        classifier = load(model, marks_unfamiliar=True, **options)
        assert classifier.predict(classifier.encode(TEXTS)).unfamiliar is None
        assert classifier.identity.digest == read(model).digest


def test_the_digest_covers_the_centres_and_the_threshold(write, folder):
    own = read_folder(folder).familiarity
    others = [None, replace(own, min_similarity=0.0), replace(own, centres=-own.centres)]
    assert read(write(own)).digest == read(folder).digest
    assert len({read(write(known)).digest for known in (own, *others)}) == 4


def test_damaged_centres_are_named(write, folder):
    own = read_folder(folder).familiarity
    for centres in (own.centres[:, :5], own.centres[:0], own.centres * np.nan):
        with pytest.raises(StopError, match="its centres"):
            write(replace(own, centres=centres))
    manifest = write(None) / MANIFEST_FILE
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"min_similarity": 0.5}))
    with pytest.raises(StopError, match="'origin' is missing"):
        read_folder(manifest.parent)


@pytest.mark.parametrize(("topics_a_class", "tickets"), [(1, 200), (8, 2000)])
def test_the_threshold_holds_for_new_tickets_in_narrow_and_broad_classes(topics_a_class, tickets):
    rng = torch.Generator().manual_seed(0)
    topics = torch.randn((41, 64), generator=rng)

    def draw(numbers):
        return topics[numbers] + 0.8 * torch.randn((len(numbers), 64), generator=rng) + 1

    numbers = torch.arange(tickets) % 40
    known = fit_familiarity(draw(numbers), numbers // topics_a_class)
    assert 0.01 < (known(draw(torch.arange(4000) % 40).numpy()) < 0).mean() < 0.07
    assert (known(draw(torch.full((500,), 40)).numpy()) < 0).mean() > 0.8


def test_classes_of_one_ticket_give_no_threshold():
    assert fit_familiarity(torch.eye(3), torch.arange(3)) is None
