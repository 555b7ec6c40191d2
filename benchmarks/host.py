"""Can the host side feed a GPU? The worker with an idle engine, against a bare loop."""

import argparse
import contextlib
import subprocess
import sys
from pathlib import Path

from benchmarks import live
from benchmarks.common import describe_hardware, read_corpus, spread
from worker.engines.hardware import usable_cores

NULL_ENGINE = ("--engine", "benchmarks.null_engine:NullEngine")
_TOKENIZE = """
import sys, time
from pathlib import Path
from benchmarks.common import read_corpus
from worker.models.model import open_model
from worker.models.tokenizing import limit_tokenizer_threads
from worker.settings.model import ModelSettings

limit_tokenizer_threads(int(sys.argv[2]))
tokenizer, texts, rates = open_model(ModelSettings()).tokenizer, read_corpus(Path(sys.argv[1])), []
for _ in range(3):
    started = time.perf_counter()
    for start in range(0, len(texts), 512):
        tokenizer.encode(texts[start : start + 512])
    rates.append(len(texts) / (time.perf_counter() - started))
print(sorted(rates)[1])
"""


def tokenizer_rate(corpus: Path, threads: int) -> float:
    """In a process of its own, since the tokenizer's pool is sized once."""
    return float(subprocess.check_output([sys.executable, "-c", _TOKENIZE, corpus, str(threads)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--tickets", type=int, default=12_000, help="in each round")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    texts = live.cycle(read_corpus(args.corpus), args.tickets)
    with live.broker() as brokers, contextlib.ExitStack() as stack:
        bare, ours, once = (live.create_topics(brokers) for _ in range(3))
        loop = live.Process(
            "benchmarks.systems.bare_loop", brokers, *bare.input_topic, bare.output_topic
        )
        exactly_once = ("--guarantee", "exactly-once", "--commit-interval-ms", 100)
        rigs = {
            "bare loop": live.Rig(stack, bare, loop),
            "at-least-once": live.Rig(stack, ours, live.WorkerProcess(ours, *NULL_ENGINE)),
            "exactly-once": live.Rig(
                stack, once, live.WorkerProcess(once, *NULL_ENGINE, *exactly_once)
            ),
        }
        rates = live.interleaved_rates(rigs, texts, args.rounds)
    results = {
        "hardware": describe_hardware(),
        "tickets_per_s": {name: spread(values) for name, values in rates.items()},
        "worker / bare loop": live.ratio(rates["at-least-once"], rates["bare loop"]),
        "exactly-once / at-least-once": live.ratio(rates["exactly-once"], rates["at-least-once"]),
        "tokenizer_tickets_per_s_by_threads": {
            threads: tokenizer_rate(args.corpus, threads) for threads in sorted({1, usable_cores()})
        },
    }
    live.show(results)


if __name__ == "__main__":
    main()
