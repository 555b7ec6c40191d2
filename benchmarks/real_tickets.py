"""A model with the ten default categories, through `classify`, on tickets as desks get them.

python -m benchmarks.real_tickets DATA_FOLDER [--model NAME]
"""

import argparse
import json
import random
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

from examples.builtin import corpus
from examples.builtin.corpus import Example
from examples.builtin.forms import wrappers

Label = dict[str, Any]
_WRAPPED_TICKETS = 200
_SHORT_CHARACTERS = 400
_WINDOW_CHARACTERS = 3000  # more than 512 tokens
_THREADS = (
    "{new}\n\nOn Tue, 3 Mar 2026 at 09:14, Support <help@example.com> wrote:\n> {old}",
    "{new}\n\n-----Original Message-----\nFrom: Support <help@example.com>\n"
    "Sent: Tuesday, March 3, 2026 9:14 AM\nTo: Customer\nSubject: RE: Your request\n\n{old}",
    "<div>{new}</div><div class='gmail_quote'><blockquote>{old}</blockquote></div>",
)


def share(hits: Iterable[bool]) -> float:
    return round(fmean(list(hits) or [0]), 3)


def is_right(label: Label, example: Example) -> bool:
    return label["label"] in example.categories


def wrapped_forms(others: list[Example]) -> dict[str, Callable[[Example], str]]:
    """With the wrappers that no model was fitted on."""
    dice, pieces = random.Random(0), wrappers(held_out=True)

    def mail(example: Example) -> str:
        greeting, *ending = (dice.choice(pieces[k]) for k in ("greeting", "signature", "footer"))
        return "\n\n".join([greeting, example.text, *ending])

    def thread(example: Example) -> str:
        old = dice.choice([e for e in others if not set(e.categories) & set(example.categories)])
        return dice.choice(_THREADS).format(new=example.text, old=" ".join(old.text.split()))

    def after(kind: str) -> Callable[[Example], str]:
        def form(example: Example) -> str:
            text, wanted = "", dice.uniform(0.25, 1.5) * _WINDOW_CHARACTERS
            while len(text) < wanted:
                text += dice.choice(pieces[kind]) + "\n\n"
            return text + example.text

        return form

    return {"mail": mail, "thread": thread, "story": after("story"), "log": after("log")}


class Measurer:
    def __init__(self, data: Path, model: str) -> None:
        self._data, self._model = data, model

    def classify(self, texts: Iterable[str]) -> list[Label]:
        command = [sys.executable, "-m", "worker", "classify", "-", "--model", self._model]
        lines = "".join(json.dumps({"id": n, "text": t}) + "\n" for n, t in enumerate(texts))
        done = subprocess.run(command, input=lines.encode(), stdout=subprocess.PIPE, check=True)
        return list(map(json.loads, done.stdout.splitlines()))

    def real(self) -> dict[str, Any]:
        examples = list(corpus.labelled("mixed-tickets", [self._data / "mixed-tickets.jsonl"]))
        pairs = list(zip(self.classify(e.text for e in examples), examples, strict=True))
        sure = [pair for pair in pairs if pair[0]["confidence"] >= 0.9]
        short = [pair for pair in pairs if len(pair[1].text) < _SHORT_CHARACTERS]
        figures = {
            "tickets": len(pairs),
            "right": share(is_right(*pair) for pair in pairs),
            "right_of_short": share(is_right(*pair) for pair in short),
            "right_of_long": share(is_right(*pair) for pair in pairs if pair not in short),
            "at_0.9": round(len(sure) / len(pairs), 3),
            "right_at_0.9": share(is_right(*pair) for pair in sure),
            "for_review": share(label["needs_review"] for label, _ in pairs),
        }
        for head in pairs[0][0].get("heads", ()):
            figures[head] = share(x["heads"][head]["label"] == getattr(e, head) for x, e in pairs)
            truths = [getattr(example, head) for example in examples]
            figures[f"{head}_commonest"] = round(max(map(truths.count, truths)) / len(truths), 3)
        kept = [example for label, example in short if is_right(label, example)][:_WRAPPED_TICKETS]
        for name, form in wrapped_forms(examples).items():
            figures[f"survives_{name}"] = share(map(is_right, self.classify(map(form, kept)), kept))
        return figures

    def public(self) -> dict[str, float]:
        def answers(file: str) -> Iterable[tuple[Label, dict[str, Any]]]:
            rows = corpus.read_rows(self._data / file)
            return zip(self.classify(row["text"] for row in rows), rows, strict=True)

        reviews = [(x["heads"], row) for x, row in answers("sentiment/test.jsonl") if "heads" in x]
        figures = {
            "categories": share(x["label"] == r["label"] for x, r in answers("categories.jsonl")),
            "off_topic": share(
                x["label"] == "other" for x, _ in answers("clinc150/oos-test.jsonl")
            ),
        }
        if reviews:
            figures["sentiment"] = share(x["sentiment"]["label"] == r["label"] for x, r in reviews)
        return figures

    def written(self, name: str, key: str) -> dict[str, float]:
        rows = corpus.read_rows(corpus.HERE / f"{name}.jsonl")
        labels = self.classify(row["text"] for row in rows)
        hits = list(zip(rows, map(is_right, labels, corpus.written(name)), strict=True))
        groups = sorted({row[key] for row in rows})
        return {group: share(hit for row, hit in hits if row[key] == group) for group in groups}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="builtin")
    args = parser.parse_args()
    measurer = Measurer(args.data, args.model)
    figures = {
        "real": measurer.real(),
        "public": measurer.public(),
        "written": measurer.written("heldout", "kind"),
        "languages": measurer.written("heldout-languages", "language"),
    }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
