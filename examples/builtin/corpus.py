"""The texts that the built-in models are fitted on: ours, and public ones joined to our labels."""

import csv
import hashlib
import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).parent
# Public files that we labelled text by text, under the name of their file in `labels/`.
LABELLED = {
    "banking77": ["banking77/train.csv"],
    "cfpb": ["cfpb/complaints.csv"],
    "chats": ["nlupp/banking.jsonl", "nlupp/hotels.jsonl", "multidogo/train.jsonl"],
}
REAL_TICKETS = tuple(LABELLED)
_MEASURING_ONLY = ("mixed-tickets.jsonl", "categories.jsonl")
_SHINGLE_WORDS = 12
_MOST_SHARED = 0.4  # complaints are often form letters, so a near copy leaks as an exact one does


class Example(NamedTuple):
    source: str
    text: str
    categories: tuple[str, ...]  # the best first; any of them counts as right
    sentiment: str | None = None
    urgency: str | None = None


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def is_held_out(text: str) -> bool:
    return int(text_hash(text), 16) % 8 == 0


def read_rows(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def written(name: str) -> Iterator[Example]:
    for row in read_rows(HERE / f"{name}.jsonl"):
        categories = (row["label"], *row.get("also", ()))
        yield Example(name, row["text"], categories, row.get("sentiment"), row.get("urgency"))


def labelled(name: str, paths: list[Path]) -> Iterator[Example]:
    texts = {text_hash(row["text"]): row["text"] for path in paths for row in read_rows(path)}
    for row in read_rows(HERE / "labels" / f"{name}.csv"):
        categories = tuple(row["categories"].split())
        yield Example(name, texts[row["hash"]], categories, row["sentiment"], row["urgency"])


def public(data: Path) -> list[Example]:
    examples = [*_assistant_requests(data), *_reviews(data)]
    for name, files in LABELLED.items():
        examples += labelled(name, [data / file for file in files])
    return examples


def without_test_texts(examples: list[Example], data: Path) -> list[Example]:
    rows = (row for name in _MEASURING_ONLY for row in read_rows(data / name))
    taken = {shingle for row in rows for shingle in _shingles(row["text"])}

    def is_new(example: Example) -> bool:
        own = _shingles(example.text)
        return len(own & taken) < _MOST_SHARED * len(own)

    return list(filter(is_new, examples))


def _shingles(text: str) -> set[str]:
    words = re.findall(r"\w+", text.casefold())
    starts = range(max(1, len(words) - _SHINGLE_WORDS + 1))
    return {" ".join(words[start : start + _SHINGLE_WORDS]) for start in starts}


def _assistant_requests(data: Path) -> Iterator[Example]:
    mapping = tomllib.loads((HERE / "labels" / "intents.toml").read_text())
    categories = {intent: tuple(key.split("-")) for key in mapping for intent in mapping[key]}
    for name in ("clinc150", "hwu64"):
        for row in read_rows(data / name / "train.jsonl"):
            found = categories.get(row["label"])
            if found is None:
                yield Example("off-topic", row["text"], ("other",), "neutral", "low")
            elif found != ("unclear",):
                yield Example("assistant", row["text"], found)


def _reviews(data: Path) -> Iterator[Example]:
    for row in read_rows(data / "sentiment" / "train.jsonl"):
        categories: tuple[str, ...] = ("compliment",)
        if row["label"] == "negative":  # of a gadget, that is often a fault
            categories = ("complaint",) if row["source"] == "yelp" else ("complaint", "technical")
        yield Example("reviews", row["text"], categories, row["label"], "low")
