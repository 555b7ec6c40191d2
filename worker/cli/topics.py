"""The commands that read and write topics: `send`, `tail` and `dlq`."""

import contextlib
import hashlib
import heapq
import logging
import math
import secrets
import signal
import sys
import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import chain, groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import Any

import orjson

from worker.cli import on_signal
from worker.config.commands import (
    LETTERS_SHOWN,
    DlqOptions,
    ExportOptions,
    ListOptions,
    ReplayOptions,
    SendOptions,
    TailOptions,
)
from worker.config.settings import Settings
from worker.core.records import Record
from worker.errors import StopError, UsageError
from worker.files import read_records
from worker.files.output import check_output, writing
from worker.files.samples import SAMPLE_TICKETS
from worker.kafka.client.cluster import Cluster
from worker.kafka.tools.publisher import Publisher
from worker.kafka.tools.reader import read_topic
from worker.kafka.tools.replay import SUPERSEDED, LaterVersions, Replay
from worker.messages.dead_letters import DeadLetter
from worker.messages.labels import require_known_schema
from worker.reports.blocks import one_line, progress, review_note

_log = logging.getLogger(__name__)


def send(options: SendOptions, settings: Settings) -> None:
    if not options.to and len(settings.kafka.input_topic) != 1:
        raise UsageError("There are several input topics. Choose one with --to.")
    topic = options.to or settings.kafka.input_topic[0]
    path = options.file or str(SAMPLE_TICKETS)
    tickets = read_records(path, settings.messages)
    tickets.prepare_for_topic()
    records = iter(tickets)
    first = list(islice(records, 1))  # a wrong file is reported without waiting for Kafka
    cluster = Cluster(settings.kafka)
    if settings.run.create_topics:
        cluster.create_topics([topic], settings.messages.max_value_bytes)
    cluster.require_topics([topic])
    publisher = Publisher(settings.kafka, tickets.settings, topic)
    records = _without_superseded(chain(first, records), settings, cluster, topic)
    if tickets.is_numbered:
        records = _with_unique_ids(records, path, settings.messages.sheet)
    if options.rate:
        records = _paced(records, 1 / options.rate)
    elif Path(path).is_file():  # a pipe's next record may be long in coming
        records = publisher.keyed(records)
    try:
        with progress() as bar:
            for record in bar.track(records, description=f"Sending to {topic}"):
                publisher.publish(record)
    finally:
        _finish(publisher, topic)
    if publisher.too_large:
        lines = ", ".join(map(str, sorted(publisher.too_large)[:10]))
        raise StopError(
            f"{len(publisher.too_large):,} not sent, being over --max-value-bytes or the topic's "
            f"max.message.bytes (line {lines}). Cut them, or raise the limit."
        )


def _with_unique_ids(records: Iterable[Record], path: str, sheet: str | None) -> Iterator[Record]:
    """Every file has a row 2. The same file gets the same IDs, so it is safe to send again."""
    prefix = secrets.token_hex(8)
    if path != "-" and Path(path).is_file():
        with Path(path).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update((sheet or "").encode())
        prefix = digest.hexdigest()[:16]
    print(f"The file has no IDs, so each ticket gets {prefix}-ROW.", file=sys.stderr)
    return (replace(r, fallback_id=f"{prefix}-{r.offset}") if r.fallback_id else r for r in records)


def _without_superseded(
    records: Iterable[Record], settings: Settings, cluster: Cluster, topic: str
) -> Iterator[Record]:
    """Exported dead letters are checked a run at a time, since a check reads whole topics."""
    for is_exported, run in groupby(records, attrgetter("is_exported")):
        if not is_exported:
            yield from run
            continue
        letters = list(run)
        later = LaterVersions(settings, cluster, topic, letters)
        current = [letter for letter in letters if not later.supersede(letter)]
        if skipped := len(letters) - len(current):
            print(f"Skipped {skipped:,} {SUPERSEDED}.", file=sys.stderr)
        yield from current


def _paced(records: Iterable[Record], interval_s: float) -> Iterator[Record]:
    """After a stall it catches up by a tenth of a second at most."""
    due_s = 0.0
    for record in records:
        now_s = time.monotonic()
        time.sleep(max(0.0, due_s - now_s))
        due_s = max(due_s or now_s, now_s - 0.1) + interval_s
        yield record


def _finish(publisher: Publisher, topic: str) -> None:
    """Also after an error, so that the user knows how far the file got."""
    try:
        publisher.flush()
    finally:
        noun = "record" if publisher.delivered == 1 else "records"
        print(f"Sent {publisher.delivered:,} {noun} to {topic}.", file=sys.stderr)


def tail(options: TailOptions, settings: Settings) -> None:
    as_json = not sys.stdout.isatty() if options.json is None else options.json
    topic, start = settings.kafka.output_topic, options.start_from
    records = read_topic(Cluster(settings.kafka), topic, start, follow=not options.until)
    with on_signal(signal.SIGTERM, sys.exit):
        for as_stored, readable in islice(_label_lines(records, topic), options.limit):
            sys.stdout.buffer.write((as_stored if as_json else readable.encode()) + b"\n")
            sys.stdout.buffer.flush()


def _label_lines(records: Iterator[Record], topic: str) -> Iterator[tuple[bytes, str]]:
    count = others = 0
    for record in records:
        count += 1
        try:
            yield _both_lines(record)
        except (KeyError, TypeError, ValueError):
            if not others:
                first = {"first": record.place}
                _log.warning("Passing over records that are not labels", extra=first)
            others += 1
    if not count:
        print(f"There are no labels in {topic} from that start.", file=sys.stderr)
    elif others == count:
        raise StopError(f"No record in {topic} is a label. Check --output-topic.")


def _both_lines(record: Record) -> tuple[bytes, str]:
    """As JSON, and for people."""

    def readable(ticket_id: object, *facts: str) -> str:
        name = f"{one_line(str(ticket_id), 40):<12}"
        return "  ".join([_clock(record.timestamp_ms), name, *facts])

    if record.value is None:
        key = (record.key or b"").decode(errors="replace")
        return orjson.dumps({"id": key, "deleted": True}), readable(key, "(deleted)")
    label = orjson.loads(record.value)
    require_known_schema(label["schema"], record)
    names = ", ".join(label.get("labels") or [label["label"]])
    facts = [f"{one_line(names, 60):<14} {label['confidence']:4.0%}"]
    heads = dict(label.get("heads") or ())
    facts += [one_line(f"{name}={head['label']}", 60) for name, head in heads.items()]
    if label.get("language"):
        facts.append(one_line(str(label["language"]), 8))
    if label.get("needs_review"):
        facts.append(review_note(label.get("review_reasons") or ()))
    if label.get("truncated"):
        facts.append("truncated")
    # The record's own bytes, since parsing rounds a long integer among the copied fields.
    return b" ".join(record.value.splitlines()), readable(label["id"], *facts)


def _clock(timestamp_ms: int | None) -> str:
    return f"{datetime.fromtimestamp((timestamp_ms or 0) / 1000, UTC):%Y-%m-%d %H:%M:%S}Z"


def dlq(options: ListOptions | ExportOptions | ReplayOptions, settings: Settings) -> None:
    letters = partial(_selected, cluster := Cluster(settings.kafka), options)
    if isinstance(options, ReplayOptions):
        _replay(Replay(options, settings, cluster, letters), options)
        return
    with contextlib.closing(letters()) as selected:
        if isinstance(options, ListOptions):
            _list(selected, options.limit, options.json)
        else:
            check_output(options.file, settings.files, overwrite=options.overwrite)
            _export(selected, options.file)


def _selected(cluster: Cluster, options: DlqOptions) -> Generator[DeadLetter, None, None]:
    topic, ids, since_ms = cluster.kafka.dlq_topic, set(options.id), max(0, options.since or 0)
    until_ms = math.inf if options.until is None else options.until
    others: Counter[str] = Counter()
    found = False
    are_ours: set[bool] = set()
    records = read_topic(cluster, topic, since_ms or "earliest")
    with progress() as bar:
        for letter in map(DeadLetter, bar.track(records, description="Reading dead letters")):
            are_ours.add("reason" in letter.facts)
            if (
                (not options.reason or letter.reason in options.reason)
                and (not ids or letter.facts.get("id") in ids)
                and options.stage in (None, letter.facts.get("stage"))
                and since_ms <= (letter.record.timestamp_ms or 0) < until_ms
            ):
                found = True
                yield letter
            else:
                others[letter.reason] += 1
    if are_ours == {False}:
        raise StopError(f"No record in {topic} is a dead letter. Check --dlq-topic.")
    if others and not found:
        print(f"The filters match none of these dead letters: {_counted(others)}.", file=sys.stderr)


def _list(letters: Iterator[DeadLetter], limit: int | None, as_json: bool) -> None:
    counts: Counter[str] = Counter()
    rows = _summaries(letters, counts)
    if as_json:
        for row in rows if limit is None else _newest(rows, limit):
            sys.stdout.buffer.write(orjson.dumps(row) + b"\n")
        return
    shown = _newest(rows, LETTERS_SHOWN if limit is None else limit)
    for row in shown:
        print(_described(row))
    for reason, count in counts.most_common():
        print(f"{count:>9,}  {one_line(reason, 40)}")
    more = f", of which the newest {len(shown)} are shown" if len(shown) < counts.total() else ""
    print(f"{counts.total():>9,}  in all{more}")


def _summaries(letters: Iterator[DeadLetter], counts: Counter[str]) -> Iterator[dict[str, Any]]:
    for letter in letters:
        counts[letter.reason] += 1
        yield letter.summary()


def _newest(rows: Iterator[dict[str, Any]], limit: int) -> list[dict[str, Any]]:
    # One more than needed, because asking for none would read, and so count, none.
    kept = heapq.nlargest(
        limit + 1, enumerate(rows), key=lambda item: (item[1]["timestamp_ms"] or 0, item[0])
    )
    return [row for _, row in reversed(kept[:limit])]


def _described(row: dict[str, Any]) -> str:
    source = "{topic}:{partition}:{offset}".format_map(row["source"])
    facts = [
        _clock(row["timestamp_ms"]),
        row["reason"],
        row["id"] and f"ID {row['id']}",
        row["source"]["topic"] and f"from {source}",
        row["replays"] and f"replay {row['replays']}",
        not row["whole"] and "(no whole copy)",
    ]
    title = "  ".join(one_line(fact, 80) for fact in facts if fact)
    return f"{title}\n    {one_line(row['detail'] or '', 600)}\n"


def _export(letters: Iterator[DeadLetter], path: str) -> None:
    count, refused = 0, Counter[str]()
    with contextlib.nullcontext(sys.stdout.buffer) if path == "-" else writing(path) as file:
        for letter in letters:
            if letter.defect:
                refused[letter.defect] += 1
                continue
            file.write(letter.exported())
            count += 1
    next_step = " Fix each `value`, then publish the file with `send`." if count else ""
    print(f"Exported {count:,}.{next_step}", file=sys.stderr)
    _fail_if_refused(refused)


def _replay(replay: Replay, options: ReplayOptions) -> None:
    try:
        (replay.rehearse if options.dry_run else replay.run)()
    finally:
        verb = "Would replay" if options.dry_run else "Replayed"
        reasons = f" ({_counted(replay.sent)})" if replay.sent else ""
        print(f"{verb} {replay.sent.total():,} to {options.to}{reasons}.")
        if replay.sent_before:
            print(f"Passed over {replay.sent_before:,} already replayed there.")
        if replay.superseded:
            print(f"Skipped {replay.superseded:,} {SUPERSEDED}.")
    _fail_if_refused(replay.refused)


def _fail_if_refused(refused: Counter[str]) -> None:
    if refused:
        raise StopError(f"Refused: {_counted(refused)}. `dlq list` shows where each came from.")


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {one_line(name, 300)}" for name, count in counts.most_common(20))
