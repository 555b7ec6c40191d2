"""The tokenizer's CPU time against that of `tokenizers`, and what a huge ticket costs it."""

import argparse
import time

from tokenizers import Tokenizer

from benchmarks.common import SST2, add_corpus_argument, read_corpus, spread
from worker.models.checkpoint import open_checkpoint
from worker.models.tokenizing import TicketTokenizer, limit_tokenizer_threads

_CHUNK = 512
_SIZE = 900_000
_HUGE = {"dots": "." * _SIZE, "one word": "a" * _SIZE, "spaces": "a" + " " * _SIZE + "b"}


def cpu_seconds(work, texts: list[str]) -> float:
    """Of all the process's threads, so that a rate is for one core however the work is spread."""
    start = time.process_time()
    for first in range(0, len(texts), _CHUNK):
        work(texts[first : first + _CHUNK])
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks tokenizing", description=__doc__)
    add_corpus_argument(parser)
    parser.add_argument("--model", default=SST2, help="A transformers checkpoint.")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    limit_tokenizer_threads(1)
    checkpoint, corpus = open_checkpoint(args.model), read_corpus(args.corpus)
    backend = Tokenizer.from_str(checkpoint.tokenizer_json)
    plain = TicketTokenizer(backend, checkpoint.max_tokens, fast=False)
    ours = checkpoint.tokenizer()
    pairs = zip(ours.encode(corpus), plain.encode(corpus), strict=True)
    print(f"{sum(a != b for a, b in pairs)} of {len(corpus):,} tickets differ from tokenizers")

    rounds = []
    for _ in range(args.rounds):
        ours = checkpoint.tokenizer()
        contenders = {
            "tokenizers, encode_batch_fast alone": backend.encode_batch_fast,
            f"ours ({ours.library}), first pass with an empty cache": ours.tokenize,
            f"ours ({ours.library}), second pass": ours.tokenize,
        }
        rounds.append([cpu_seconds(work, corpus) for work in contenders.values()])
    for place, name in enumerate(contenders):
        rate = spread(len(corpus) / seconds[place] for seconds in rounds)["median"]
        ratio = spread(seconds[0] / seconds[place] for seconds in rounds)
        times = "{median:.1f} times ({min:.1f} to {max:.1f})".format(**ratio)
        print(f"{name}: {rate:,.0f} tickets a CPU-second" + (f", {times}" if place else ""))

    long_texts = {"the corpus's longest ticket": max(corpus, key=len)}
    long_texts |= {f"{_SIZE:,} characters, {name}": text for name, text in _HUGE.items()}
    for name, text in long_texts.items():
        seconds = spread(cpu_seconds(ours.tokenize, [text]) for _ in range(args.rounds))["median"]
        print(f"{name}: {seconds * 1000:.2f} ms")


if __name__ == "__main__":
    main()
