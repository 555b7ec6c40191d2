"""Which encoder carries English training over to other languages, on text that people translated.

python -m benchmarks.encoders XSID_FOLDER NAME[:first|mean] ...

A head is fitted on the frozen encoder and `train-en.jsonl`, and scored on each `test-*.jsonl`.
"""

import argparse
import json
import time
from pathlib import Path

import torch

from worker.engines.bulk import run_all
from worker.engines.choose import float_engine
from worker.models.checkpoint import open_checkpoint
from worker.models.weights import Head, Pooling
from worker.training.head import USUAL_LOOSENESS, regress


def measure(folder: Path, name: str, pooling: Pooling) -> dict[str, float]:
    checkpoint = open_checkpoint(name)
    tokenizer = checkpoint.tokenizer()
    engine = float_engine(checkpoint, Head(pooling, normalize=True), "cpu", 1)

    def read(path: Path) -> tuple[torch.Tensor, list[str]]:
        rows = list(map(json.loads, path.read_bytes().splitlines()))
        tokens, _ = tokenizer.tokenize([row["text"] for row in rows])
        return torch.tensor(run_all(engine, tokens)), [row["label"] for row in rows]

    started_s = time.process_time()
    embeddings, labels = read(folder / "train-en.jsonl")
    names = sorted(set(labels))
    head = regress(embeddings, torch.tensor(list(map(names.index, labels))), USUAL_LOOSENESS)
    figures = {}
    for path in sorted(folder.glob("test-*.jsonl")):
        embeddings, labels = read(path)
        given = (embeddings @ head.weight.T + head.bias).argmax(dim=1).tolist()
        right = sum(names[index] == label for index, label in zip(given, labels, strict=True))
        figures[path.stem.removeprefix("test-")] = round(right / len(labels), 3)
    others = [accuracy for language, accuracy in figures.items() if language != "en"]
    figures["others"] = round(sum(others) / len(others), 3)
    return figures | {"cpu_s": round(time.process_time() - started_s, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("encoders", nargs="+")
    args = parser.parse_args()
    for encoder in args.encoders:
        name, _, pooling = encoder.partition(":")
        figures = measure(args.folder, name, "first" if pooling == "first" else "mean")
        print(json.dumps({"encoder": encoder, **figures}), flush=True)


if __name__ == "__main__":
    main()
