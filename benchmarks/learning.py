"""What `learn` gains from corrections on real Kafka, and what it refuses.

python -m benchmarks learning banking77/{train-5shot.jsonl,train.csv,test.csv}

A model is trained on the first file. The second is its stream of tickets, whose own labels stand in
for the people who correct. Each trial runs `learn` in a process of its own, and scores the result
on the third file.

  mistakes   only the model's mistakes are corrected
  any        tickets are checked at random, so most corrections confirm the model
  scrambled  the corrections of `mistakes`, with their labels shuffled
  padded     `mistakes` again, once the topic holds --padding more tickets
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import orjson

from benchmarks import live
from benchmarks.common import describe_hardware, read_labelled
from tests.support.kafka import make_topic, produce
from worker import api


def topic_of(brokers: str, documents: Iterable[dict[str, str]], topic: str | None = None) -> str:
    topic = topic or make_topic(brokers, partitions=2)
    produce(brokers, topic, ((one["id"], orjson.dumps(one)) for one in documents))
    return topic


def learned(arguments: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "worker", "learn", "--json", *arguments]
    started_s = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        result = json.loads(process.stdout.read())
        usage = os.wait4(process.pid, 0)[2]
    cost = {"wall_s": round(time.monotonic() - started_s), "peak_mib": usage.ru_maxrss >> 10}
    return {"promoted": result["promoted"], **result["heads"]["label"], **cost}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("train", "stream", "test"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--corrections", type=int, default=2000)
    parser.add_argument("--padding", type=int, default=500_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    dice, train, test = random.Random(args.seed), *map(read_labelled, (args.train, args.test))
    seen = {row["text"] for row in train}
    stream = [row for row in read_labelled(args.stream) if row["text"] not in seen]
    dice.shuffle(stream)
    truths = [{"id": f"T{n}", "label": row["label"]} for n, row in enumerate(stream)]
    tickets = [{"id": f"T{n}", "text": row["text"]} for n, row in enumerate(stream)]

    def scores(model: str) -> dict[str, float]:
        report = api.evaluate(test, model=model)
        return {f"test_{key}": round(report[key], 4) for key in ("accuracy", "ece")}

    print(json.dumps({"tickets": len(stream), "hardware": describe_hardware()}))
    with tempfile.TemporaryDirectory() as scratch, live.broker() as brokers:
        api.train(train, model := f"{scratch}/start")
        print(json.dumps({"trial": "start", **scores(model)}), flush=True)
        given = (getattr(answer, "label", None) for answer in api.classify(tickets, model=model))
        wrong = [
            truth for truth, label in zip(truths, given, strict=True) if truth["label"] != label
        ]
        wrong = wrong[: args.corrections]
        shuffled = zip(wrong, dice.sample(wrong, len(wrong)), strict=True)
        trials = {
            "mistakes": wrong,
            "any": truths[: args.corrections],
            "scrambled": [one | {"label": other["label"]} for one, other in shuffled],
            "padded": wrong,
        }
        topic = topic_of(brokers, tickets)
        for trial, corrections in trials.items():
            if trial == "padded":
                more = (dice.choice(tickets) | {"id": f"P{n}"} for n in range(args.padding))
                topic_of(brokers, more, topic)
            flags = {"brokers": brokers, "input-topic": topic, "model": model}
            flags |= {"corrections-topic": topic_of(brokers, corrections)}
            flags |= {"out": f"{scratch}/{trial}"}
            result = learned([f"--{name}={value}" for name, value in flags.items()])
            result |= scores(flags["out"]) if result["promoted"] else {}
            print(json.dumps({"trial": trial, **result}), flush=True)


if __name__ == "__main__":
    main()
