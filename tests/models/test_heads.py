"""Serving a model with several heads."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.messages.helpers import record, write_label
from tests.support.models import load, read, write_tiny
from tests.support.predictions import rows_of
from tests.support.schemas import check_label
from worker.config.load import load_settings
from worker.core.records import Predictions, Ticket
from worker.errors import StopError
from worker.messages.labels import LabelWriter
from worker.models.folder import MANIFEST_FILE, Manifest, read_folder, write_folder
from worker.models.scores import NamedHead
from worker.models.weights import HeadLayer

MOOD = NamedHead('mo"od', ("sad", "glad"), 0.5)
TAGS = NamedHead("tags", ("x", "y", "z"), 3.0, multi_label=True)
MANIFEST = Manifest("mine", ("a", "b", "c"), None, 48, temperature=2.0, heads=(MOOD, TAGS))
TEXTS = ["my card was charged twice", "hi", "where is it?", "0123456789", "zzz"]
WEIGHT = torch.randn((8, 64), generator=torch.Generator().manual_seed(0)).numpy()


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    encoder = write_tiny(tmp_path_factory.mktemp("encoder"), head=False)

    def write(rows=slice(None), **changes):
        path, layer = tmp_path_factory.mktemp("model"), HeadLayer(WEIGHT[rows], WEIGHT[rows, 0])
        write_folder(
            path,
            replace(MANIFEST, **changes),
            [layer],
            fill=lambda draft: shutil.copytree(encoder, draft / "encoder"),
        )
        return path

    return write


def predict(path, engine="packed-fp32"):
    classifier = load(path, engine=engine)
    return classifier.predict(classifier.encode(TEXTS))


def label(classifier, prediction, **settings):
    writer = LabelWriter(load_settings(settings).messages)
    ticket = Ticket("1", "text", None)
    return check_label(
        write_label(writer, record(), ticket, prediction, model=classifier.identity).value
    )


@pytest.mark.parametrize("engine", ["packed-fp32", "reference", "auto"])
def test_each_head_answers_as_a_model_of_its_own_would(write, engine):
    together = predict(write(), engine)
    own = {MOOD: slice(3, 5), TAGS: slice(5, 8)}
    pairs = [(together, predict(write(slice(3), heads=())))]
    for head, rows in own.items():
        pairs.append((together.heads[head.name], predict(write(rows, heads=(), **vars(head)))))
    for found, alone in pairs:
        assert (found.names[0], found.labels) == (alone.names[0], alone.labels)
        np.testing.assert_allclose(found.scores[0], alone.scores[0], atol=0.03)


def test_a_label_holds_the_additional_heads_by_name(write):
    classifier = load(write(), engine="packed-fp32")
    predictions = classifier.predict(classifier.encode(TEXTS))
    rows = rows_of(predictions)
    assert (
        rows_of(Predictions.join([predictions.take([0, 1]), predictions.take([2, 3, 4])])) == rows
    )
    mood, tags = rows[3].heads.values()
    assert label(classifier, rows[3])["heads"] == {
        MOOD.name: {"label": mood.top[0][0], "confidence": round(mood.top[0][1], 6)},
        "tags": {
            "label": tags.top[0][0],
            "confidence": round(tags.top[0][1], 6),
            "labels": tags.labels,
        },
    }


def test_the_models_threshold_holds_unless_one_is_given(write):
    classifier = load(write(min_confidence=1), engine="packed-fp32")
    (prediction,) = rows_of(classifier.predict(classifier.encode(["hi"])))
    assert label(classifier, prediction)["needs_review"]
    assert not label(classifier, prediction, min_confidence=0)["needs_review"]


def test_the_digest_and_the_format_cover_the_heads(write):
    changes = [{"name": "m"}, {"labels": ("s", "g")}, {"temperature": 1}, {"multi_label": True}]
    paths = [write(), write(min_confidence=0.5)]
    paths += [write(heads=(replace(MOOD, **change), TAGS)) for change in changes]
    assert len({read(path).digest for path in paths}) == len(paths)
    assert read_folder(paths[0]).manifest == MANIFEST
    assert json.loads((paths[0] / MANIFEST_FILE).read_text())["format"] == 3


@pytest.mark.parametrize(
    "heads",
    [(MOOD,), (MOOD, replace(TAGS, name=MOOD.name)), (replace(MOOD, temperature=0), TAGS)],
)
def test_heads_that_do_not_fit_are_refused(write, heads):
    with pytest.raises(StopError, match="damaged"):
        write(heads=heads)


class Own:
    def __init__(self, context):
        self.row = [*range(len(context.labels))]

    def run(self, batch):
        return [self.row] * len(batch)


class OwnForAllHeads(Own):
    def __init__(self, context):
        self.row = [*range(len(context.labels) + sum(len(h.labels) for h in context.heads))]


def test_a_wrapping_engine_gives_every_head(write):
    path = write()
    found, expected = predict(path, "worker.engines.plugin:WrappedEngine"), predict(path, "auto")
    assert found.heads["tags"].scores == expected.heads["tags"].scores


def test_the_width_of_an_engines_logits_says_which_heads_it_gives(write, caplog):
    path = write()
    first = predict(path, f"{__name__}:Own")
    assert (first.names[0][0], first.heads) == ("c", {})
    assert "labels lack mo" in caplog.text
    heads = predict(path, f"{__name__}:OwnForAllHeads").heads
    assert [head.names[0][0] for head in heads.values()] == ["glad", "z"]
