"""`classify`: label a file, into JSON Lines or a copy of its table."""

import contextlib
import itertools
import signal
import sys
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import orjson
from rich.progress import Progress

from worker.cli import on_signal
from worker.config.commands import ClassifyOptions
from worker.config.settings import Settings
from worker.core.records import Job, Record, Rejection, Skipped, Ticket, Tombstone
from worker.engines import load_model
from worker.engines.explain import explain
from worker.errors import StopError
from worker.files import TicketFile, read_records
from worker.files.output import check_output, writing
from worker.files.tickets import Entry
from worker.files.writer import LabelledCopy, format_of
from worker.messages.labels import LabelWriter
from worker.models.locate import trained_fields
from worker.reports.blocks import one_line, progress
from worker.runtime.local import Result, label_records
from worker.text.sensitive import masked

_EXPLAINED_AT_ONCE = 256

# An entry of the file, with its line of JSON unless it is no record.
Answered = tuple[Entry, bytes | None]


def classify(options: ClassifyOptions, settings: Settings) -> None:
    check_output(options.out, [options.file, *settings.files], overwrite=options.overwrite)
    if options.out != "-":
        format_of(options.out)
    # A file that cannot be read says so before the model loads.
    trained_on = trained_fields(settings.model).texts
    tickets = read_records(options.file, settings.messages, (), trained_on)
    settings = replace(settings, messages=tickets.settings)
    entries, ahead = itertools.tee(tickets.entries())
    has_records = any(record for _, record in ahead)
    del ahead
    if not has_records:
        print("ticket-worker: the input holds no records.", file=sys.stderr)
        _write(options.out, tickets, ())
        return
    model, writer = load_model(settings.model), LabelWriter(settings.messages)
    refused: Counter[str] = Counter()
    waiting: deque[Entry] = deque()  # from the thread that reads

    def records() -> Iterator[Record]:
        for row, record in entries:
            waiting.append((row, record))
            if record:
                yield record

    def convert(jobs: list[Job], records: list[Record]) -> list[bytes]:
        return writer.values(jobs, [{"line": record.offset} for record in records])

    def answered(results: Iterable[Result]) -> Iterator[Answered]:
        for result in results:
            while (entry := waiting.popleft())[1] is None:
                yield entry, None
            yield entry, _line(result, show_text=options.show_text)
            if isinstance(result.content, Rejection):
                refused[result.content.reason] += 1
        yield from ((entry, None) for entry in waiting)

    label = partial(label_records, settings=settings, model=model, convert=convert)
    at_once = 1 if tickets.is_slow else _EXPLAINED_AT_ONCE
    results = _explained(records(), label, model, at_once) if options.explain else label(records())
    with contextlib.closing(results):
        _write(options.out, tickets, answered(results))
    if refused:
        reasons = ", ".join(f"{count} {reason}" for reason, count in refused.most_common())
        raise StopError(f"refused {reasons}.")


def _explained(
    records: Iterator[Record], label: Callable[..., Iterable[Result]], model: Any, at_once: int
) -> Generator[Result, None, None]:
    """In rounds, since an engine takes only so many batches at once."""
    for first in records:
        done: list[Result] = []
        try:
            done.extend(label(itertools.chain([first], itertools.islice(records, at_once - 1))))
        except StopError:
            yield from _with_reasons(model, done)  # those before a fault in the file
            raise
        yield from _with_reasons(model, done)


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


def _line(result: Result, *, show_text: bool) -> bytes:
    place = {"line": result.record.offset}
    match result.content:
        case Rejection(reason, detail):
            return orjson.dumps(place | {"error": reason, "detail": detail})
        case Skipped(reason):
            return orjson.dumps(place | {"skipped": reason})
        case Tombstone(ticket_id):
            return orjson.dumps(place | {"tombstone": ticket_id})
    label: bytes = result.answer
    return _with_key(label, "text", masked(result.content.text)) if show_text else label


def _write(path: str, tickets: TicketFile, answers: Iterable[Answered]) -> None:
    def stop() -> None:
        """By an error, or a draft with tickets in it would stay behind."""
        raise StopError(f"Stopped before the end, so {path} was not written.")

    def counted() -> Iterator[Answered]:
        task = bar.add_task("Labelling", total=None, visible=path != "-" or not sys.stdout.isatty())
        for answer in answers:
            yield answer
            if not bar.disable:
                bar.update(task, advance=1, total=tickets.expected_count())

    with progress() as bar:
        if path == "-":
            _write_lines(sys.stdout.buffer, counted())
        elif format_of(path) == "jsonl":
            with on_signal(signal.SIGTERM, stop), writing(path) as file:
                _write_lines(file, counted())
        else:
            with on_signal(signal.SIGTERM, stop):
                _write_table(path, tickets, counted(), bar)


def _write_lines(file: BinaryIO, answers: Iterable[Answered]) -> None:
    for _, line in answers:
        if line:
            file.write(line + b"\n")
            file.flush()


def _write_table(
    path: str, tickets: TicketFile, answers: Iterable[Answered], bar: Progress
) -> None:
    try:
        # Beside the result, which shows at once whether that can be written.
        with tempfile.TemporaryFile(dir=Path(path).parent) as spool:
            copy = LabelledCopy(tickets, path, spool)
            for entry, line in answers:
                copy.add(*entry, orjson.loads(line) if line else {})
            task = bar.add_task("Writing", total=copy.row_count)
            renamed = copy.write(partial(bar.advance, task))
    except OSError as error:
        raise StopError(f"Cannot write {path}: {error.strerror or error}.") from None
    changes = ", ".join(f"{key} is {name}" for key, name in renamed.items())
    changes = f" Since the file has such names already, our {changes}." if renamed else ""
    print(one_line(f"Wrote {path}.{changes}", 1000), file=sys.stderr)
