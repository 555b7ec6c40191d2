"""Accuracy against speed for trained models: the cascade, our encoder alone, and peers.

Each is trained and tested on one thread, from text to label. It needs `make bench-install`.
DATA holds the public data sets that docs/accuracy.md lists.
"""

import argparse
import json
import logging
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.accuracy.sets import SETS, Row, Split
from benchmarks.common import describe_hardware, write_json
from benchmarks.engines.contenders import CONTENDERS
from benchmarks.engines.measure import say, set_up
from benchmarks.engines.task import Task
from worker import api
from worker.config.commands import DEFAULT_ENCODER
from worker.config.settings import ModelSettings
from worker.engines.protocol import run_all
from worker.models.model import open_model

Predict = Callable[[list[str]], Any]  # gives a label for each text

CASCADE, NO_EXITS, ENCODER = "cascade", "served with --no-cascade", "trained with --no-cascade"
INT8_PEER = "openvino-int8"
_ENCODER_NAME, _, _REVISION = DEFAULT_ENCODER.partition("@")
_SETFIT_TICKETS = 1000  # to draw pairs from; it lists every pair first
_SLOW_S = 10  # one pass of this long is timed only once
_LEAST_S = 0.5  # of a timing


def _columns(rows: list[Row]) -> tuple[list[str], list[str]]:
    return [row["text"] for row in rows], [row["label"] for row in rows]


def _served(folder: Path, **settings: Any) -> Predict:
    classifier = api.TextClassifier(model=folder, threads=1, **settings)
    return lambda texts: [getattr(one, "label", None) for one in classifier.classify(texts)]


def _int8_peer(folder: Path, rows: list[Row]) -> Predict:
    """The fastest peer of `benchmarks engines`, on our weights and our tokenizer."""
    model = open_model(settings := ModelSettings(str(folder), device="cpu", threads=1))
    texts = _columns(random.Random(0).sample(rows, 100))[0]
    task = Task(settings, model, "cpu", 1, model.tokenizer.tokenize(texts)[0])
    engine = set_up(task, next(one for one in CONTENDERS if one.name == INT8_PEER), texts).engine
    return lambda texts: [model.labels[n] for n in run_all(engine, task.tokens(texts)).argmax(1)]


def _tf_idf(rows: list[Row], _: argparse.Namespace) -> Predict:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    return make_pipeline(words, LinearSVC()).fit(*_columns(rows)).predict


def _model2vec(rows: list[Row], args: argparse.Namespace) -> Predict:
    from model2vec.train import StaticModelForClassification

    model = StaticModelForClassification.from_static_model(model=args.static_model)
    return model.fit(*_columns(rows), max_epochs=args.epochs, device="cpu").to_pipeline().predict


def _setfit(rows: list[Row], args: argparse.Namespace) -> Predict:
    from setfit import SetFitModel, Trainer, TrainingArguments

    model = SetFitModel.from_pretrained(_ENCODER_NAME, revision=_REVISION, device="cpu")
    texts, labels = _columns(random.Random(0).sample(rows, min(len(rows), _SETFIT_TICKETS)))
    with tempfile.TemporaryDirectory() as scratch:
        quiet = {"save_strategy": "no", "report_to": "none", "show_progress_bar": False}
        options = TrainingArguments(scratch, max_steps=args.setfit_steps, **quiet)
        trainer, numbers = Trainer(model, options), sorted(set(labels))
        trainer.train_embeddings(texts, [numbers.index(label) for label in labels])
        trainer.train_classifier(*_columns(rows))
    return partial(model.predict, use_labels=False)


PEERS = {"TF-IDF": _tf_idf, "model2vec": _model2vec, "SetFit": _setfit}


def _cpu_s(work: Callable[[], Any]) -> tuple[float, Any]:
    started_s = time.process_time()
    result = work()
    return time.process_time() - started_s, result


def measure(split: Split, scratch: Path, args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    train_s, predictors = {}, {}
    for name, cascade in ((ENCODER, False), (CASCADE, True)):
        train = partial(api.train, split.train, scratch / name, threads=1, cascade=cascade)
        train_s[name] = _cpu_s(train)[0]
        predictors[name] = _served(scratch / name)
    predictors[NO_EXITS] = _served(scratch / CASCADE, cascade=False)
    for name in args.peers:
        say(f"Setting up {name}")
        if name == INT8_PEER:
            predictors[name] = _int8_peer(scratch / ENCODER, split.train)
        else:
            train_s[name], predictors[name] = _cpu_s(partial(PEERS[name], split.train, args))
    texts, truth = _columns(split.test)
    passes_s: dict[str, list[float]] = {name: [] for name in predictors}
    accuracy = {}
    for _ in range(args.rounds):
        for name, predict in predictors.items():
            spent_s = 0.0
            while spent_s < _LEAST_S and min(passes_s[name], default=0) < _SLOW_S:
                seconds, labels = _cpu_s(partial(predict, texts))
                passes_s[name].append(seconds)
                spent_s += seconds
                accuracy[name] = statistics.fmean(map(str.__eq__, truth, map(str, labels)))
    return {
        name: {
            "accuracy": round(accuracy[name], 4),
            "tickets_per_cpu_s": round(len(texts) / statistics.median(seconds), 1),
            "train_cpu_s": round(train_s[name], 1) if name in train_s else None,
        }
        for name, seconds in passes_s.items()
    }


def ratios(sets: dict[str, Any]) -> dict[str, float]:
    """Geometric means over the sets."""

    def ratio(key: str, one: str, other: str) -> float:
        each = (rows[one][key] / rows[other][key] for rows in sets.values())
        return round(statistics.geometric_mean(each), 2)

    speed = partial(ratio, "tickets_per_cpu_s")
    found = {"cascade_gain": speed(CASCADE, NO_EXITS)}
    found["train_time"] = ratio("train_cpu_s", CASCADE, ENCODER)
    if all(INT8_PEER in rows for rows in sets.values()):
        found |= {"engine_lead": speed(ENCODER, INT8_PEER), "both": speed(CASCADE, INT8_PEER)}
    return found


def draw(sets: dict[str, Any], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2.6 * len(sets), 3.4), layout="constrained")
    panels = figure.subplots(1, len(sets), squeeze=False)[0]
    for axes, (title, rows) in zip(panels, sets.items(), strict=True):
        for (name, row), marker in zip(rows.items(), "s*oD^vP", strict=False):
            point = row["tickets_per_cpu_s"], 100 * row["accuracy"]
            ours, size = name in (CASCADE, NO_EXITS, ENCODER), 160 if name == CASCADE else 40
            axes.scatter(*point, size, "#1f6feb" if ours else "#7d8794", marker=marker, label=name)
        axes.set(title=title, xscale="log", xlabel="Tickets a CPU-second")
        axes.margins(0.12)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Accuracy, %")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "cascade"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, peers = parser.add_argument, [INT8_PEER, *PEERS]
    add("data", type=Path, metavar="DATA")
    add("--sets", nargs="+", choices=SETS, default=["banking77", "it-desk", "cfpb", "thunderbird"])
    add("--peers", nargs="*", choices=peers, default=peers)
    add("--rounds", type=int, default=3)
    add("--setfit-steps", type=int, default=500)
    add("--epochs", type=int, default=20, help="The most for model2vec, which also stops early.")
    add("--model2vec", metavar="NAME", help="Its weights. Default: distilled from our encoder.")
    add("--json", type=Path, metavar="FILE")
    add("--chart", type=Path, metavar="FILE")
    args = parser.parse_args()
    logging.getLogger("worker").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    if "model2vec" in args.peers:
        from model2vec import StaticModel
        from model2vec.distill import distill

        load = StaticModel.from_pretrained if args.model2vec else partial(distill, device="cpu")
        args.static_model = load(args.model2vec or _ENCODER_NAME)
    sets = {}
    for name in args.sets:
        with tempfile.TemporaryDirectory() as scratch:
            sets[name] = measure(SETS[name](args.data), Path(scratch), args)
        print(json.dumps({name: sets[name]}), flush=True)
    print(json.dumps(summary := {"hardware": describe_hardware(), "ratios": ratios(sets)}))
    if args.json:
        write_json(args.json, summary | {"sets": sets})
    if args.chart:
        draw(sets, args.chart)


if __name__ == "__main__":
    main()
