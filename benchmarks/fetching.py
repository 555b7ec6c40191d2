"""What small fetches save in memory on a compressed backlog, and what they cost in speed."""

import argparse
import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import orjson

from benchmarks import live
from benchmarks.backlog import QuietRig, rates_and_costs
from benchmarks.common import add_corpus_argument, describe_hardware, read_corpus
from tests.support.kafka import produce

_ENGINE = ("--engine", "benchmarks.stand_ins:FlatNullEngine")
_FETCHES = {"default": (), "8 MiB": ("-X", f"fetch.max.bytes={8 << 20}")}
# A fetch always brings one whole batch, so its limit matters only when batches are small.
_JAVA_PRODUCERS_BATCH = {"batch.size": 16_384}
_DENSE_TEXT = "help " * 198_000
_DENSE_AT_ONCE = 300  # the producer holds them uncompressed


def memory(brokers: str, count: int) -> dict[str, float]:
    """The built-in model, on a backlog of 990 KB tickets that zstd shrinks as far as it can."""
    kafka = live.create_topics(brokers)
    for start in range(0, count, _DENSE_AT_ONCE):
        numbers = range(start, min(count, start + _DENSE_AT_ONCE))
        values = (orjson.dumps({"id": number, "text": _DENSE_TEXT}) for number in numbers)
        produce(brokers, kafka.input_topic[0], values, {"compression.type": "zstd"})
    with live.WorkerProcess(kafka) as worker:
        worker.wait_until(lambda: worker.metric("labels_total") >= count, 2, count + live.TIMEOUT_S)
        status = Path(f"/proc/{worker.popen.pid}/status").read_text()
    return {"tickets": count, "peak_mib": int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024}


def speed(brokers: str, texts: Sequence[str], rounds: int) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        rigs = {}
        for name, flags in _FETCHES.items():
            kafka = live.create_topics(brokers)
            worker = live.WorkerProcess(kafka, *_ENGINE, *flags)
            rigs[name] = QuietRig(stack, kafka, worker, _JAVA_PRODUCERS_BATCH)
        rates = live.interleaved_rates(rigs, texts, rounds)
    return {
        **rates_and_costs(rigs, rates),
        "default / 8 MiB": live.ratio(rates["default"], rates["8 MiB"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = parser.add_subparsers(dest="what", required=True)
    kinds.add_parser("memory").add_argument("--tickets", type=int, default=3000)
    timed = kinds.add_parser("speed")
    add_corpus_argument(timed)
    timed.add_argument("--tickets", type=int, default=50_000, help="in each round")
    timed.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with live.broker() as brokers:
        if args.what == "memory":
            results = memory(brokers, args.tickets)
        else:
            texts = live.cycle(read_corpus(args.corpus), args.tickets)
            results = speed(brokers, texts, args.rounds)
    live.show({"hardware": describe_hardware(), **results})


if __name__ == "__main__":
    main()
