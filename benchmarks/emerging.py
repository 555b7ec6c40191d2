"""Whether an intent that is held out of training, then added to the stream, is `report`'s first.

python -m benchmarks emerging clinc150/train-10shot.jsonl clinc150/{test,oos-test}.jsonl

One model is trained without some intents, drawn at random. For each, a real worker labels a new
topic of the other intents' tickets, in whose last third are this one's. A last stream has none.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from benchmarks import live
from benchmarks.common import read_labelled
from tests.support.kafka import make_topic, produce
from worker import api

_TICKET_GAP_MS = 60_000


class Row(NamedTuple):
    text: str
    label: str


def read_rows(path: Path) -> list[Row]:
    return [Row(**row) for row in read_labelled(path)]


def stream_of(usual: Sequence[Row], new: Sequence[Row], dice: random.Random) -> list[Row]:
    cut = len(usual) * 2 // 3
    last = [*usual[cut:], *new]
    dice.shuffle(last)
    return [*usual[:cut], *last]


def topics_in(brokers: str, stream: Sequence[Row], model: str, marks: bool) -> list[dict[str, Any]]:
    """A ticket's ID is its place in the stream. Without `marks`, `report` gets no model either."""
    kafka = live.create_topics(brokers, partitions=2)
    start_ms = int(time.time() * 1000) - len(stream) * _TICKET_GAP_MS
    records = (
        {
            "key": str(number),
            "value": orjson.dumps({"text": row.text}),
            "timestamp": start_ms + number * _TICKET_GAP_MS,
        }
        for number, row in enumerate(stream)
    )
    produce(brokers, kafka.input_topic[0], records)
    given = {name: getattr(kafka, name) for name in ("brokers", "input_topic", "output_topic")}
    api.create_worker(
        **given,
        dlq_topic=kafka.dlq_topic,
        group=kafka.group,
        model=model,
        review_on="unfamiliar" if marks else "none",
        until="end",
        http_port=0,
    ).run()
    return api.report(**given, corrections_topic=make_topic(brokers))["emerging_topics"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("stream", type=Path, nargs="+")
    parser.add_argument("--intents", type=int, default=10, help="to hold out")
    parser.add_argument("--tickets", type=int, default=1500, help="of the other intents")
    parser.add_argument("--new", type=int, default=30, help="tickets of the held-out intent")
    parser.add_argument("--marks", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    dice, train = random.Random(args.seed), read_rows(args.train)
    held_out = dice.sample(sorted({row.label for row in train}), args.intents)
    rows = [row for path in args.stream for row in read_rows(path)]
    usual, firsts = [row for row in rows if row.label not in held_out], 0
    print(f"{'held out':<40}{'rank':>5}{'size':>6}{'own':>6}  {'trend':<17}words")
    with tempfile.TemporaryDirectory() as model, live.broker() as brokers:
        api.train([row._asdict() for row in train if row.label not in held_out], model)
        for intent in [*held_out, None]:
            new = [row for row in rows if row.label == intent][: args.new]
            stream = stream_of(dice.sample(usual, args.tickets), new, dice)
            topics = topics_in(brokers, stream, model, args.marks)
            if intent is None:
                rising = sum(topic["trend"] in ("new", "growing") for topic in topics)
                print(
                    f"First: {firsts} of {len(held_out)}. New or growing with none added: {rising}."
                )
                break
            for rank, topic in enumerate(topics, 1):
                own = [stream[int(key)].label == intent for key in topic["ids"]]
                if (share := sum(own) / len(own)) > 0.5:
                    firsts += rank == 1
                    figures = f"{rank:>5}{topic['tickets']:>6}{share:>6.0%}  {topic['trend']:<17}"
                    print(f"{intent:<40}{figures}{', '.join(topic['words'])}", flush=True)
                    break
            else:
                print(f"{intent:<40}{'-':>5}", flush=True)


if __name__ == "__main__":
    main()
