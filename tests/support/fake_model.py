"""A model without weights, for tests of delivery. Words in a ticket's text steer it."""

import os
import resource
import threading
import time
import zlib

from worker.core.records import Cleaning, Encoded, EngineTraits, ModelIdentity, Predictions
from worker.errors import SlowDownError

LABELS = ("billing", "technical", "account", "shipping", "returns", "other")
RAISE, ABORT, HANG, GATE = (zlib.crc32(word) for word in (b"RAISE", b"ABORT", b"HANG", b"GATE"))
# The first stage answers EASY, and raises on TRIP. The encoder has another label for MOOT.
EASY, TRIP, MOOT = (zlib.crc32(word) for word in (b"EASY", b"TRIP", b"MOOT"))


def tokens_of(text):
    return [zlib.crc32(word.encode()) for word in text.split(maxsplit=512)[:512]]


def label_of(text):
    return LABELS[sum(tokens_of(text)) % len(LABELS)]


def text_for(label, start="where is my parcel"):
    return next(text for n in range(999) if label_of(text := f"{start} {n}") == label)


class FakeModel:
    labels = LABELS
    cleaning = Cleaning()
    max_tokens = 512
    rejected_engines = ()
    has_first_stage = True

    def __init__(
        self, digest="0" * 12, concurrency=2, seconds_per_batch=0.0, languages=(), **traits
    ):
        self.identity = ModelIdentity("fake", digest, "fake", languages=languages)
        limits = {"max_batch_size": 16, "max_batch_tokens": 2048, "max_wait_ms": 2} | traits
        self.traits = EngineTraits("cpu", False, concurrency, **limits)
        self.seconds_per_batch = seconds_per_batch
        self.gate = threading.Event()  # a ticket that says GATE waits for this
        self.at_gate = threading.Event()
        self.broken = False
        self.memory_tokens = float("inf")
        self.batch_sizes = []

    def encode(self, texts):
        if "STALL" in texts:
            self.gate.wait(120)
        if any("UNTOKENIZABLE" in text for text in texts):
            raise ValueError(texts)
        return [Encoded(tokens_of(text), False) for text in texts]

    def answer_early(self, batch):
        if any(TRIP in ticket.token_ids for ticket in batch):
            raise RuntimeError("private words of a ticket")
        places = [n for n, ticket in enumerate(batch) if EASY in ticket.token_ids]
        names = [LABELS[sum(batch[n].token_ids) % len(LABELS)] for n in places]
        return places, Predictions([names], [[0.9] * len(names)], linear=[True] * len(names))

    def predict(self, batch):
        words = {token for ticket in batch for token in ticket.token_ids}
        if ABORT in words:
            os.abort()
        if HANG in words:
            time.sleep(3600)
        if GATE in words:
            self.at_gate.set()
            assert self.gate.wait(120)
        if RAISE in words or self.broken:
            raise RuntimeError("private words of a ticket")
        if sum(len(ticket.token_ids) for ticket in batch) > self.memory_tokens:
            raise SlowDownError
        time.sleep(self.seconds_per_batch)
        self.batch_sizes.append(len(batch))
        names = [LABELS[(sum(ids) + (MOOT in ids)) % len(LABELS)] for ids, _ in batch]
        return Predictions([names], [[0.9] * len(batch)])

    def probe(self):
        self.predict(self.encode(["known good"]))


def load(_):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    return FakeModel(seconds_per_batch=float(os.environ.get("FAKE_BATCH_S", "0")))


if __name__ == "__main__":
    # `ticket-worker`, with this model in place of a real one.
    from tests.support import fake_model  # by the name that a child process can import
    from worker import engines
    from worker.cli import main

    engines.load_model = fake_model.load
    raise SystemExit(main())
