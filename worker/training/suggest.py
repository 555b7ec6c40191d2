"""`suggest`: the tickets that would teach a model most, unsure ones that each stand for others."""

from collections.abc import Iterator, Sequence
from itertools import compress

import torch
from torch import Tensor
from torch.nn import functional

from worker.config.settings import ModelSettings, Settings
from worker.engines.hardware import limited_threads
from worker.engines.load import MULTI_LABEL_THRESHOLD, load_classifier
from worker.engines.protocol import run_all
from worker.errors import StopError, UsageError
from worker.files.writer import Choices, format_of, write_table
from worker.models.model import Model, open_model
from worker.models.scores import Logits
from worker.models.tokens import TokenBatch
from worker.progress import begin, warn
from worker.text.sensitive import masked
from worker.training.corrections import Corrections, corrected, corrections_of
from worker.training.dataset import MOST_UNLABELLED, unlabelled
from worker.training.embeddings import embedded_once
from worker.training.examples import Example, LabelledFile

COLUMNS = ("id", "text", "suggested", "label")
# Of each end of a ticket: more than a model reads, and two fit in a workbook's cell.
_SHOWN_CHARS = 7000

_CANDIDATES_EACH = 25  # of the least sure tickets, for each one that is chosen
_MOST_CANDIDATES = 5000  # each is compared with every other


def suggest(
    file: LabelledFile, count: int, out: str | None, settings: Settings
) -> list[dict[str, str]]:
    """The rows that it writes to `out`, best first."""
    if type(count) is not int or count < 1:
        raise UsageError(f"--count: expected 1 or more, got {count!r}")
    if out is not None:
        format_of(out)
    model = open_model(settings.model)
    examples = file.examples(model.cleaning, need_labels=False, classes=model.labels)
    corrections = corrections_of(file, settings, model.cleaning)
    rows = corrected(examples.rows, corrections, file)
    warn([*examples.warnings(), *corrections.warnings()])
    labelled = [row for row in rows if row.answers[0] is not None]
    waiting = _one_for_each_id(unlabelled(rows, max(count, MOST_UNLABELLED)), corrections)
    if not waiting:
        raise UsageError(
            f"Every ticket in {file.name} has a label in {file.label_fields[0]} or a correction. "
            "If that field holds something else, name another with --label-field."
        )
    if len(waiting) < count:
        warn([f"Only {len(waiting):,} different tickets have no label yet."])
    with limited_threads(settings.model.threads):
        texts = [row.text for row in (*waiting, *labelled[-MOST_UNLABELLED:])]
        picks = dict(_pick(model, texts, len(waiting), count, settings.model))
    table = [(_id_of(waiting[n]), _shown(masked(texts[n])), picks[n], "") for n in picks]
    if out is not None:
        choices = Choices(COLUMNS.index("label"), model.labels, model.scoring.heads[0].multi_label)
        write_table(out, [COLUMNS, *table], choices=choices)
    return [dict(zip(COLUMNS, cells, strict=True)) for cells in table]


def _pick(
    model: Model, texts: list[str], waiting: int, count: int, settings: ModelSettings
) -> Iterator[tuple[int, str]]:
    """Each place, with the model's answer. The texts after the `waiting` ones have labels."""
    tickets, first = model.tokenizer.tokenize(texts)[0], model.scoring.heads[0]
    pooling = model.head.pooling if model.head else "mean"
    embeddings = embedded_once(model.checkpoint, pooling, tickets, settings)
    rows, known = embeddings[:waiting], embeddings[waiting:]
    logits = _logits(model, rows, tickets.take(range(waiting)), settings)
    scores = torch.tensor(first(logits[:, : len(first.labels)])).float()
    if not scores.isfinite().all():
        raise StopError(f"The model {model.name} gives values that overflow.")
    best = scores.argmax(dim=1, keepdim=True) == torch.arange(len(first.labels))
    given = scores >= MULTI_LABEL_THRESHOLD if first.multi_label else best
    for place in choose(rows, doubts(scores, multi_label=first.multi_label), known, count):
        yield place, "; ".join(compress(first.labels, given[place].tolist()))


def _logits(model: Model, rows: Tensor, tickets: TokenBatch, settings: ModelSettings) -> Logits:
    """A model that `train` fitted needs only the embeddings."""
    head = model.head
    if head and head.normalize and [layer.activation for layer in head.layers] == ["none"]:
        logits = rows.numpy() @ head.layers[0].weight.T + head.layers[0].bias
    else:
        engine = load_classifier(settings).engine
        begin("Scoring", len(tickets))
        logits = run_all(engine, tickets)
    return model.first_stage.joined(tickets, logits) if model.first_stage else logits


def _one_for_each_id(rows: Sequence[Example], corrections: Corrections) -> list[Example]:
    """Of corrections with one ID only the last counts, so a second would undo the first."""
    by_id = {_id_of(row): row for row in rows}
    return [row for key, row in by_id.items() if key not in corrections.by_id]


def _id_of(row: Example) -> str:
    """A ticket that lacks one, among others that have, is found again by its text."""
    return row.id or f"line-{row.line}"


def _shown(text: str) -> str:
    if len(text) <= 2 * _SHOWN_CHARS:
        return text
    return f"{text[:_SHOWN_CHARS]} [...] {text[-_SHOWN_CHARS:]}"


def doubts(scores: Tensor, *, multi_label: bool) -> Tensor:
    """From 0 to 1: how near each ticket is to getting another answer."""
    if multi_label:
        return 1 - (2 * scores - 1).abs().min(dim=1).values
    best = scores.topk(2).values
    return 1 - (best[:, 0] - best[:, 1])


def choose(rows: Tensor, doubt: Tensor, labelled: Tensor, count: int) -> list[int]:
    """The places of `count` of `rows`, best first. `labelled` holds the rows that have answers.

    A labelled ticket settles the doubt of those like it. So each choice is the one that settles
    the most that is left, which passes over both near copies and oddities.
    """
    by_doubt = doubt.argsort(descending=True, stable=True)
    candidates = by_doubt[: min(count * _CANDIDATES_EACH, _MOST_CANDIDATES)]
    origin, weights = rows.mean(dim=0), doubt[candidates].clamp(min=1e-6)
    points = rows[candidates] - origin
    likeness, settled = _likeness(points, points), torch.zeros(len(points))
    for part in torch.split(labelled, _MOST_CANDIDATES) if len(labelled) else ():
        settled = settled.maximum(_likeness(points, part - origin).amax(dim=1))
    gains = (likeness - settled).clamp(min=0) @ weights
    chosen = []
    for _ in range(min(count, len(candidates))):
        best = int(gains.argmax())
        chosen.append(int(candidates[best]))
        moved = likeness[best] > settled
        before, after = settled[moved, None], likeness[best, moved, None]
        gains -= weights[moved] @ (likeness[moved].clamp(before, after) - before)
        settled[moved], gains[best] = likeness[best, moved], -torch.inf
    return chosen + by_doubt[len(chosen) : count].tolist()


def _likeness(these: Tensor, those: Tensor) -> Tensor:
    return (functional.normalize(these) @ functional.normalize(those).T).clamp_(min=0).square_()
