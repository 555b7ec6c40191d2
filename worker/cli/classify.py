"""`classify`: label a file, into JSON Lines or a copy of its table."""

import contextlib
import itertools
import signal
import sys
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import orjson
from rich.progress import Progress

from worker.cli import on_signal
from worker.config.commands import ClassifyOptions
from worker.config.settings import Settings
from worker.core.records import Classifier, Job, Record, Rejection, Skipped, Ticket, Tombstone
from worker.engines.explain import explain
from worker.errors import StopError
from worker.files import TicketFile, read_records
from worker.files.output import check_output, writing
from worker.files.tickets import Entry
from worker.files.writer import LabelledCopy, format_of
from worker.messages.labels import LabelWriter
from worker.models.model import trained_fields
from worker.reports.blocks import one_line, progress
from worker.runtime.local import Result, label_records
from worker.runtime.service import load_model
from worker.text.sensitive import masked

_EXPLAINED_AT_ONCE = 256

# Takes each entry of the file in order, with its line of JSON unless it is no record.
Output = Callable[[Entry, bytes | None], None]


def classify(options: ClassifyOptions, settings: Settings) -> int:
    check_output(options.out, [options.file, *settings.files], overwrite=options.overwrite)
    out = None if options.out == "-" else options.out
    if out:
        format_of(out)
    # A file that cannot be read says so before the model loads.
    tickets = read_records(
        options.file, settings.messages, (), trained_fields(settings.model).texts
    )
    settings = replace(settings, messages=tickets.settings)
    entries, ahead = itertools.tee(tickets.entries())
    has_records = any(record for _, record in ahead)
    del ahead
    if not has_records:
        print("ticket-worker: the input holds no records.", file=sys.stderr)
    model = load_model(settings.model) if has_records else None
    refused: Counter[str] = Counter()
    with _opened_output(out, tickets) as output:
        if model:
            refused = _label(entries, tickets, settings, model, output, options)
    if refused:
        reasons = ", ".join(f"{count} {reason}" for reason, count in refused.most_common())
        print(f"ticket-worker: refused {reasons}.", file=sys.stderr)
    return 1 if refused else 0


def _label(
    entries: Iterable[Entry],
    tickets: TicketFile,
    settings: Settings,
    model: Classifier,
    output: Output,
    options: ClassifyOptions,
) -> Counter[str]:
    """Gives the number of refusals for each reason."""
    writer = LabelWriter(settings.messages)
    refused: Counter[str] = Counter()
    waiting: deque[Entry] = deque()  # from the thread that reads

    def records() -> Iterator[Record]:
        for row, record in entries:
            waiting.append((row, record))
            if record:
                yield record

    def convert(jobs: list[Job], records: list[Record]) -> list[bytes]:
        return writer.values(jobs, [{"line": record.offset} for record in records])

    def explained(source: Iterator[Record]) -> Iterator[Result]:
        """In rounds, since an engine takes only so many batches at once."""
        size = 1 if tickets.is_slow else _EXPLAINED_AT_ONCE
        for first in source:
            done: list[Result] = []
            some = itertools.chain([first], itertools.islice(source, size - 1))
            try:
                done.extend(label_records(some, settings, model, convert))
            except StopError:
                yield from _with_reasons(model, done)  # those before a fault in the file
                raise
            yield from _with_reasons(model, done)

    plain = partial(label_records, settings=settings, model=model, convert=convert)
    for result in explained(records()) if options.explain else plain(records()):
        line = result.answer or _line(result.record.offset, result)
        if options.show_text and isinstance(result.content, Ticket):
            line = _with_key(line, "text", masked(result.content.text))
        while (entry := waiting.popleft())[1] is None:
            output(entry, None)
        output(entry, line)
        if isinstance(result.content, Rejection):
            refused[result.content.reason] += 1
    for entry in waiting:
        output(entry, None)
    return refused


def _with_reasons(model: Any, done: list[Result]) -> Iterator[Result]:
    labelled = [(content, line) for _, content, line in done if isinstance(content, Ticket)]
    reasons = explain(model, [(one.text, orjson.loads(line)["label"]) for one, line in labelled])
    for result in done:
        if result.answer:
            because = [{"text": text, "weight": weight} for text, weight, _ in next(reasons)]
            result = result._replace(answer=_with_key(result.answer, "because", because))
        yield result


def _with_key(line: bytes, key: str, value: object) -> bytes:
    return b"%b,%b" % (line[:-1], orjson.dumps({key: value})[1:])


def _line(line: int, result: Result) -> bytes:
    match result.content:
        case Rejection(reason, detail):
            return orjson.dumps({"line": line, "error": reason, "detail": detail})
        case Skipped(reason):
            return orjson.dumps({"line": line, "skipped": reason})
        case Tombstone(ticket_id):
            return orjson.dumps({"line": line, "tombstone": ticket_id})
    raise AssertionError("a ticket has no prediction")


@contextlib.contextmanager
def _opened_output(path: str | None, tickets: TicketFile) -> Iterator[Output]:
    def stop() -> None:
        """By an error, or a draft with tickets in it would stay behind."""
        raise StopError(f"Stopped before the end, so {path} was not written.")

    with progress() as bar, contextlib.ExitStack() as stack:
        task = bar.add_task("Labelling", total=None, visible=bool(path) or not sys.stdout.isatty())
        put: Output = partial(_put_line, sys.stdout.buffer)
        if path:
            stack.enter_context(on_signal(signal.SIGTERM, stop))
            if format_of(path) == "jsonl":
                put = partial(_put_line, stack.enter_context(writing(path)))
            else:
                put = stack.enter_context(_table(path, tickets, bar))

        def output(entry: Entry, line: bytes | None) -> None:
            put(entry, line)
            if not bar.disable:
                bar.update(task, advance=1, total=tickets.expected_count())

        yield output


def _put_line(file: BinaryIO, _: Entry, line: bytes | None) -> None:
    if line:
        file.write(line + b"\n")
        file.flush()


@contextlib.contextmanager
def _table(path: str, tickets: TicketFile, bar: Progress) -> Iterator[Output]:
    try:
        # Beside the result, which shows at once whether that can be written.
        with tempfile.TemporaryFile(dir=Path(path).parent) as spool:
            copy = LabelledCopy(tickets, path, spool)
            yield lambda entry, line: copy.add(*entry, orjson.loads(line) if line else {})
            task = bar.add_task("Writing", total=copy.row_count)
            renamed = copy.write(partial(bar.advance, task))
    except OSError as error:
        raise StopError(f"Cannot write {path}: {error.strerror or error}.") from None
    changes = ", ".join(f"{key} is {name}" for key, name in renamed.items())
    changes = f" Since the file has such names already, our {changes}." if renamed else ""
    print(one_line(f"Wrote {path}.{changes}", 1000), file=sys.stderr)
