"""The tokenizer's rate on a number of threads, and what a huge ticket costs it."""

import argparse
import timeit
from functools import partial
from pathlib import Path

from benchmarks.common import SST2, read_corpus, spread
from worker.engines.hardware import usable_cores
from worker.models.checkpoint import open_checkpoint
from worker.models.tokenizing import limit_tokenizer_threads

_SIZE = 900_000
_HUGE = {"dots": "." * _SIZE, "one word": "a" * _SIZE, "spaces": "a" + " " * _SIZE + "b"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks tokenizing", description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default=SST2, help="A transformers checkpoint.")
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()
    limit_tokenizer_threads(args.threads)
    tokenizer, corpus = open_checkpoint(args.model).tokenizer(), read_corpus(args.corpus)

    def seconds(texts: list[str]) -> float:
        return spread(timeit.repeat(partial(tokenizer.encode, texts), number=1, repeat=5))["median"]

    print(f"{args.threads} threads: {len(corpus) / seconds(corpus):,.0f} tickets/s")
    print(f"the corpus's longest ticket: {seconds([max(corpus, key=len)]) * 1000:.1f} ms")
    for name, text in _HUGE.items():
        print(f"{_SIZE:,} characters, {name}: {seconds([text]) * 1000:.1f} ms")


if __name__ == "__main__":
    main()
