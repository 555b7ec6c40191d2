"""`demo`: a run on an embedded broker, shown in tables."""

import contextlib
import itertools
import logging
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from worker.capacity.measure import profile_for
from worker.config.commands import DemoOptions
from worker.config.settings import KafkaSettings, Settings
from worker.core.records import Ticket
from worker.core.scheduler import BUCKET_NAMES
from worker.errors import StopError
from worker.files import read_records
from worker.files.samples import SAMPLE_TICKETS
from worker.messages.decode import Decoder
from worker.models.model import trained_fields
from worker.reports.blocks import Block, Table, console, one_line, print_blocks, progress
from worker.runtime.demo import DemoResult, run_demo
from worker.runtime.service import load_model
from worker.text.sensitive import masked

_SHOWN_LABELS, _SHOWN_LETTERS, _PREVIEWED = 12, 6, 1000
_EXAMPLE_ROUTES = ("billing", "technical", "escalation")


def demo(options: DemoOptions, settings: Settings) -> int:
    out, path = console(), options.file or str(SAMPLE_TICKETS)
    trained_on = trained_fields(settings.model).texts if options.file else ()
    tickets = read_records(path, settings.messages, (), trained_on)
    rows, settings = iter(tickets), replace(settings, messages=tickets.settings)
    first = list(itertools.islice(rows, _PREVIEWED))
    if not first:
        raise StopError(f"{path} holds no records.")
    out.print("Loading the model. The first run downloads it.")
    model = load_model(settings.model)
    out.print(f"{model.identity.name} on {model.traits.device}, engine {model.identity.engine}.")
    settings = replace(settings, kafka=_with_routes(settings.kafka, model.labels))
    with _without_warnings(), progress() as bar:
        task = bar.add_task("Labelling", total=None)
        records = itertools.chain(first, rows)
        outcome = run_demo(
            records, settings, model, profile_for, lambda n: bar.update(task, completed=n)
        )
    decoder = Decoder(settings.messages, trained_on=trained_on)
    decoded = (content for _, content in decoder.each(first))
    texts = {ticket.id: ticket.text for ticket in decoded if isinstance(ticket, Ticket)}
    order = {ticket_id: index for index, ticket_id in enumerate(texts)}
    outcome.labels.sort(key=lambda label: order.get(label["id"], len(order)))
    print_blocks([*_labels(outcome, texts), *_topics(outcome, settings.kafka), *_batches(outcome)])
    out.print(f"\n{_totals(outcome)}")
    if outcome.too_large:
        lines = ", ".join(map(str, outcome.too_large[:10]))
        raise StopError(f"Not sent, as over --max-value-bytes: line {lines}.")
    return 0


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """The tables say it better."""
    log = logging.getLogger("worker")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def _with_routes(kafka: KafkaSettings, labels: Collection[str]) -> KafkaSettings:
    """The user's own, or else some examples."""
    if kafka.routed_topics:
        return kafka
    routes = tuple((label, f"tickets.{label}") for label in _EXAMPLE_ROUTES if label in labels)
    return replace(kafka, route=routes, review_topic="tickets.review")


def _with_texts(
    title: str, header: list[str], rows: list[list[str]], texts: dict[str, str]
) -> Table:
    """Each row starts with an ID, and gains as much of that ticket's text as fits."""
    header, *cells = [[one_line(cell, 24) for cell in row] for row in (header, *rows)]
    used = sum(max(map(len, column)) + 2 for column in zip(header, *cells, strict=True))
    room = max(10, min(console().width, 120) - used)
    for row, line in zip(rows, cells, strict=True):
        line.append(one_line(masked(texts.get(row[0], "")), room))
    return Table(title, "", [*header, "Ticket"], cells)


def _answers(label: dict[str, Any]) -> list[str]:
    heads = [head["label"] for head in label.get("heads", {}).values()]
    return [label["id"], label["label"], f"{label['confidence']:.2f}", *heads]


def _labels(outcome: DemoResult, texts: dict[str, str]) -> Iterator[Block]:
    """The first few, and an example of each reason for review."""
    if labels := outcome.labels[:_SHOWN_LABELS]:
        header = ["ID", "Label", "Confidence", *map(str.capitalize, labels[0].get("heads", ()))]
        yield _with_texts("Labels", header, list(map(_answers, labels)), texts)
        yield "In all: " + ", ".join(f"{name} {n}" for name, n in outcome.classes.most_common(12))
    examples: dict[str, dict[str, Any]] = {}
    for label in sorted(outcome.labels, key=lambda label: len(label.get("review_reasons", ()))):
        for reason in label.get("review_reasons", ()):
            examples.setdefault(reason, label)
    rows = [[label["id"], reason, label["language"] or ""] for reason, label in examples.items()]
    if rows:
        yield _with_texts("For review", ["ID", "Why", "Language"], rows, texts)


def _topics(outcome: DemoResult, kafka: KafkaSettings) -> Iterator[Block]:
    rows = []
    for topic in kafka.routed_topics:
        labels = [label for label, to in kafka.route if to == topic]
        takes = [f"labelled {' or '.join(labels)}"] * bool(labels)
        takes += ["that need review"] * (topic == kafka.review_topic)
        rows.append([topic, f"{outcome.copies[topic]:,}", ", or ".join(takes)])
    yield Table("Routing", "", ["Topic", "Copies", "Of tickets"], rows)
    if letters := outcome.dead_letters[:_SHOWN_LETTERS]:
        rows = [[headers["dlq.reason"], headers["dlq.detail"]] for headers in letters]
        yield Table("Dead letters", "", ["Reason", "Detail"], rows)


def _batches(outcome: DemoResult) -> Iterator[Block]:
    total, rows = outcome.metrics.total, []
    for bucket in BUCKET_NAMES:
        if batches := total("batch_size_count", bucket=bucket):
            waited = total("queue_wait_seconds_count", bucket=bucket)
            wait_ms = 1000 * total("queue_wait_seconds_sum", bucket=bucket) / max(1, waited)
            size = total("batch_size_sum", bucket=bucket) / batches
            rows.append([bucket, f"{batches:.0f}", f"{size:.1f}", f"{wait_ms:.0f} ms"])
    if processed := total("processed_tokens_total"):
        yield Table("Batches", "", ["Bucket", "Batches", "Mean size", "Mean wait"], rows)
        useful = total("useful_tokens_total")
        yield f"{useful:,.0f} tokens, {1 - useful / processed:.0%} padding"


def _totals(outcome: DemoResult) -> str:
    parts = [f"{outcome.classes.total():,} labels", f"{outcome.reasons.total():,} dead letters"]
    parts += [f"{outcome.tombstones:,} tombstones"] * bool(outcome.tombstones)
    parts += [f"{outcome.skipped:,} skipped"] * bool(outcome.skipped)
    return f"All {outcome.sent:,} records came out in {outcome.seconds:.1f} s: {', '.join(parts)}."
