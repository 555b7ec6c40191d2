"""The commands that only look at a deployment: `doctor`, `run --dry-run` and `status`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import timedelta
from itertools import chain
from pathlib import Path

import orjson
from rich.text import Text

from worker.config.commands import DoctorOptions, StatusOptions
from worker.config.settings import Settings
from worker.core.records import Decoded, Record, Rejection, Skipped, Ticket
from worker.engines import load_model
from worker.errors import UsageError
from worker.kafka.tools.checkup import (
    Finding,
    Status,
    advice_on_fields,
    attempt,
    check_cluster,
    group_status,
)
from worker.kafka.tools.reader import sample_records
from worker.messages.decode import Decoder
from worker.messages.routing import Routes
from worker.models.locate import trained_fields
from worker.progress import advance
from worker.reports.blocks import (
    Table,
    console,
    one_line,
    print_blocks,
    review_note,
    showing_progress,
)
from worker.runtime.local import Result, label_records
from worker.text.sensitive import masked

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "bold red"}


def doctor(options: DoctorOptions, settings: Settings) -> int:
    of_model = () if options.skip_model else attempt("model", lambda: _check_model(settings))
    of_settings = attempt("settings", lambda: _check_settings(settings))
    # A folder's own text fields count even so, but nothing is downloaded.
    is_away = options.skip_model and not Path(settings.model.model or "").expanduser().is_dir()
    known = replace(settings, model=replace(settings.model, model=None)) if is_away else settings
    of_cluster = check_cluster(known, options.replicas)
    failed = False
    for finding in chain(of_settings, of_cluster, of_model):
        failed |= finding.verdict == "fail"
        if options.json:
            print(orjson.dumps({"schema": 1, **asdict(finding)}).decode(), flush=True)
        else:
            _show_finding(finding)
    return int(failed)


def _check_settings(settings: Settings) -> list[Finding]:
    settings.check_topics()
    Decoder(settings.messages)  # builds the schema registry's client, and asks it nothing
    if settings.batching.profile:
        from worker.runtime.profile import load_profile  # imports numpy

        load_profile(settings.batching.profile)
    return []


def _check_model(settings: Settings) -> Iterator[Finding]:
    from worker.engines.load import load_classifier

    classifier = load_classifier(settings.model)
    routes = Routes(settings.kafka)
    routes.check(classifier.labels)
    if gaps := routes.gaps(classifier.labels):
        yield Finding("routes", "warn", gaps)
    model, device = classifier.identity, classifier.traits.device
    detail = f"{model.name}, digest {model.digest}, {len(classifier.labels)} labels."
    yield Finding("model", "ok", detail)
    detail = f"{device}, with the {model.engine} engine."
    if rejected := ", ".join(classifier.rejected_engines):
        remedy = f"It fell back from {rejected}; name that with --engine to see why."
        yield Finding("device", "warn", f"{detail} {remedy}")
    else:
        yield Finding("device", "ok", detail)


def _show_finding(finding: Finding) -> None:
    verdict = (f"{finding.verdict:<5}", _COLOURS[finding.verdict])
    line = Text.assemble(verdict, f"{finding.check:<13}", one_line(finding.detail, 1000))
    console().print(line, soft_wrap=True)


def dry_run(settings: Settings, count: int, *, show_text: bool) -> None:
    if settings.run.skip or settings.run.until is not None:
        raise UsageError("--dry-run reads the next N records. Drop --skip and --until.")
    settings.check_topics()
    sample, routes = sample_records(settings, count), Routes(settings.kafka)
    if not sample.records:
        print(f"There are no records in {', '.join(settings.input_topics)}.")
        return
    if not sample.pending:
        print(f"Group {settings.kafka.group} has nothing left to read. These are recent records.")
    counts: Counter[str] = Counter()
    decoder = Decoder(settings.messages, trained_on=trained_fields(settings.model).texts)
    decoded = [content for _, content in decoder.each(sample.records)]
    for result in _previews(sample.records, decoded, settings, routes):
        record, content, _ = result
        kind, detail = _describe(result, routes)
        counts[kind] += 1
        print(one_line(f"{record.place} {kind}: {detail}", 600))
        if show_text and isinstance(content, Ticket):
            for line in filter(None, masked(content.text).splitlines()):
                print(f"    {one_line(line, len(line))}")
    print(f"\n{len(sample.records)} records; nothing was joined, produced or committed.")
    for kind, number in counts.most_common():
        print(f"{number:>8}  {one_line(kind)}")
    if advice := advice_on_fields(sample.records, decoded, settings.messages):
        print(f"\n{one_line(advice, 1000)}")


def _previews(
    records: list[Record], decoded: list[Decoded], settings: Settings, routes: Routes
) -> list[Result]:
    if not any(isinstance(content, Ticket) for content in decoded):
        # With a wrong --text-field, the answer need not wait for a model.
        return list(map(Result, records, decoded))
    previews: list[Result] = []
    model = load_model(settings.model)
    routes.check(model.labels)
    if gaps := routes.gaps(model.labels):
        print(one_line(gaps, 1000))
    with showing_progress("Labelling", len(records)):
        for result in label_records(records, settings, model):
            previews.append(result)
            advance()
    return previews


def _describe(result: Result, routes: Routes) -> tuple[str, str]:
    _, content, label = result
    if isinstance(content, Rejection):
        return f"dead letter {content.reason}", content.detail
    if isinstance(content, Skipped):
        return f"skipped {content.reason}", "only counted"
    if label is None:
        return "tombstone", f"ID {content.id}"
    details = [f"ID {content.id}", f"confidence {label.confidence:.2f}"]
    details += [f"{name} {head.label}" for name, head in label.heads.items()]
    if label.language:
        details.append(f"language {label.language}")
    if label.review_reasons:
        details.append(review_note(label.review_reasons))
    if topic := routes.topic_for(label.label, label.review_reasons):
        details.append(f"copied to {topic}")
    return f"label {label.label}", ", ".join(details)


def status(options: StatusOptions, settings: Settings) -> None:
    now = group_status(settings, options.interval_s)
    if options.json:
        print(orjson.dumps({"schema": 1, **asdict(now)}).decode())
    else:
        _print_tables(now)


def _print_tables(now: Status) -> None:
    out = console()
    out.print(f"Group {one_line(now.group)}: {now.state}. Workers: {len(now.workers)}.")
    for worker in now.workers:
        held = f"{worker.partitions} of {len(now.partitions)} partitions"
        out.print(" ", one_line(f"{worker.client_id} on {worker.host}: {held}"), soft_wrap=True)
    rows = []
    for one in now.partitions:
        committed = "-" if one.committed is None else str(one.committed)
        owner = one_line(one.worker or "-").removeprefix("ticket-worker-")
        rows.append([one.topic, str(one.partition), committed, str(one.end), f"{one.lag:,}", owner])
    header = ["topic", "partition", "committed", "end", "lag", "worker"]
    print_blocks([Table("Partitions", "", header, rows)])
    out.print(
        f"\nLag {now.lag:,}. Arriving {now.arriving_per_s:,.1f}/s, finished "
        f"{now.finished_per_s:,.1f}/s. {_outlook(now)}",
        soft_wrap=True,
    )


def _outlook(now: Status) -> str:
    if not now.lag:
        return "Nothing is waiting."
    if now.lag <= now.finished_per_s:
        return "Under a second's work is waiting."
    if now.drain_s is not None:
        return f"Time to drain: {timedelta(seconds=round(now.drain_s))}."
    return "The lag is not falling." if now.workers else "No worker is running."
