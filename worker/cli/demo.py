"""`demo`: a file goes through the embedded cluster and the real worker, and is shown in tables."""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import orjson

from worker.config.commands import DemoOptions
from worker.config.settings import KafkaSettings, Settings
from worker.core.records import Classifier, Record, Ticket
from worker.core.scheduler import BUCKET_NAMES
from worker.engines import load_model
from worker.errors import StopError
from worker.files import read_records
from worker.files.samples import SAMPLE_TICKETS
from worker.kafka.client.cluster import Cluster
from worker.kafka.tools.publisher import Publisher
from worker.kafka.tools.reader import TopicReader
from worker.messages.decode import Decoder
from worker.messages.routing import Routes
from worker.metrics import Metrics
from worker.models.locate import trained_fields
from worker.reports.blocks import Block, Table, console, one_line, print_blocks, progress
from worker.runtime.service import embedded_worker
from worker.text.sensitive import masked

_KEPT = 200  # labels and dead letters kept for showing
# Well inside what the embedded cluster keeps of a partition.
_ROUND_RECORDS, _ROUND_BYTES = 1000, 1 << 20
_SILENCE_S = 120
_SHOWN_LABELS, _SHOWN_LETTERS, _PREVIEWED = 12, 6, 1000
_EXAMPLE_ROUTES = ("billing", "technical", "escalation")


class _Outcome:
    def __init__(self, kafka: KafkaSettings, metrics: Metrics) -> None:
        self.metrics = metrics
        self.sent = self.tombstones = 0
        self.too_large: list[int] = []  # lines that were not sent
        self.seconds = 0.0
        self.labels: list[dict[str, Any]] = []
        self.dead_letters: list[dict[str, str]] = []  # their headers
        self.classes, self.reasons = Counter[str](), Counter[str]()
        self.copies, self.due_copies = Counter[str](), Counter[str]()  # by routed topic
        self.sources: set[tuple[int, int]] = set()  # partition and offset, in this round
        self._routes, self._dlq_topic = Routes(kafka), kafka.dlq_topic

    @property
    def skipped(self) -> int:
        return int(self.metrics.total("skipped_total"))

    @property
    def accounted_for(self) -> int:
        return self.classes.total() + self.reasons.total() + self.tombstones + self.skipped

    def count(self, record: Record) -> None:
        if record.topic == self._dlq_topic:
            headers = {k: v.decode() for k, v in record.headers or () if v and k.startswith("dlq.")}
            self._first_time(int(headers["dlq.partition"]), int(headers["dlq.offset"]))
            self.reasons[headers["dlq.reason"]] += 1
            self.dead_letters += [headers] * (len(self.dead_letters) < _KEPT)
        elif record.topic in self._routes.topics:
            self.copies[record.topic] += record.value is not None
        elif record.value is None:
            self.tombstones += 1
        else:
            label = orjson.loads(record.value)
            self._first_time(label["source"]["partition"], label["source"]["offset"])
            self.classes[label["label"]] += 1
            self.labels += [label] * (len(self.labels) < _KEPT)
            reasons = tuple(label.get("review_reasons", ()))
            if topic := self._routes.topic_for(label["label"], reasons):
                self.due_copies[topic] += 1

    def _first_time(self, partition: int, offset: int) -> None:
        if (partition, offset) in self.sources:
            raise StopError(f"The record at {partition}:{offset} came out twice.")
        self.sources.add((partition, offset))


def _run(records: Iterable[Record], settings: Settings, model: Classifier) -> _Outcome:
    """Raises StopError unless every record that was sent came out once, with its copy."""

    def catch_up() -> None:
        publisher.flush()
        seen.sent, seen.too_large = publisher.delivered, publisher.too_large
        seen.sources, heard_s = set(), time.monotonic()
        while (done := seen.accounted_for) < seen.sent or seen.copies != seen.due_copies:
            check_worker()
            bar.update(task, completed=done)
            while record := reader.poll(0.02):
                seen.count(record)
                heard_s = time.monotonic()
            if seen.accounted_for == done and time.monotonic() - heard_s > _SILENCE_S:
                raise StopError(
                    f"{done} of {seen.sent} records came out, and "
                    f"{seen.copies.total()} of {seen.due_copies.total()} copies."
                )

    with progress() as bar, embedded_worker(settings, model) as (worker, check_worker):
        task, kafka = bar.add_task("Labelling", total=None), worker.settings.kafka
        publisher, seen = Publisher(kafka, settings.messages), _Outcome(kafka, worker.metrics)
        reader = TopicReader(Cluster(kafka), kafka.written_topics, "earliest", follow=True)
        with contextlib.closing(reader):
            started_s, size = time.monotonic(), 0
            for number, record in enumerate(records, 1):
                publisher.publish(record)
                size += len(record.value or b"")
                if number % _ROUND_RECORDS == 0 or size >= _ROUND_BYTES:
                    catch_up()
                    size = 0
            catch_up()
            seen.seconds = time.monotonic() - started_s
    return seen


def demo(options: DemoOptions, settings: Settings) -> None:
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
    outcome = _run(itertools.chain(first, rows), settings, model)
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


def _labels(outcome: _Outcome, texts: dict[str, str]) -> Iterator[Block]:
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


def _topics(outcome: _Outcome, kafka: KafkaSettings) -> Iterator[Block]:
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


def _batches(outcome: _Outcome) -> Iterator[Block]:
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


def _totals(outcome: _Outcome) -> str:
    parts = [f"{outcome.classes.total():,} labels", f"{outcome.reasons.total():,} dead letters"]
    parts += [f"{outcome.tombstones:,} tombstones"] * bool(outcome.tombstones)
    parts += [f"{outcome.skipped:,} skipped"] * bool(outcome.skipped)
    return f"All {outcome.sent:,} records came out in {outcome.seconds:.1f} s: {', '.join(parts)}."
