import argparse
import itertools
import sys
from collections import Counter

import orjson

from worker.app.local import Result, label_records
from worker.app.reload import load_model
from worker.delivery.model import ModelIdentity
from worker.delivery.records import Record, Rejection, Skipped, Ticket, Tombstone
from worker.files import read_records
from worker.messages.labels import LabelWriter
from worker.reports.terminal import progress
from worker.settings import Settings
from worker.settings.messages import MessageSettings
from worker.settings.model import ModelSettings

SETTINGS = (
    MessageSettings,
    ModelSettings,
    "max_batch_size",
    "max_batch_tokens",
    "max_wait_ms",
    "max_attempts",
)
EXAMPLES = """\
  ticket-worker classify tickets.jsonl > labels.jsonl
  ticket-worker classify export.csv --id-field "Ticket ID" --text-field Description
  echo '{"text": "I was charged twice"}' | ticket-worker classify -"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="JSON Lines, JSON, CSV, TSV or xlsx. `-` is standard input.")
    parser.add_argument(
        "--show-text",
        action="store_true",
        help="Add `text` to each label: the ticket after cleaning, as the model got it.",
    )


def main(args: argparse.Namespace, settings: Settings) -> int:
    rows = read_records(args.file, settings.messages)
    # A file that cannot be read says so before the model loads.
    first = list(itertools.islice(rows, 1))
    if not first:
        print("ticket-worker: the input holds no records.", file=sys.stderr)
        return 0
    records = (Record("", 0, r.line, None, r.key, r.value) for r in itertools.chain(first, rows))
    model = load_model(settings.model)
    writer = LabelWriter(settings.messages)
    refused: Counter[str] = Counter()
    with progress() as bar:
        task = bar.add_task("Labelling", total=None, visible=not sys.stdout.isatty())

        def emit(record: Record, result: Result) -> None:
            line = _line(writer, model.identity, record.offset, result)
            if args.show_text and isinstance(result.content, Ticket):
                line = b'%b,"text":%b}' % (line[:-1], orjson.dumps(result.content.text))
            sys.stdout.buffer.write(line + b"\n")
            sys.stdout.buffer.flush()
            if isinstance(result.content, Rejection):
                refused[result.content.reason] += 1
            bar.advance(task)

        label_records(records, settings, model, emit, offset_as_id=True)
    if refused:
        reasons = ", ".join(f"{count} {reason}" for reason, count in refused.most_common())
        print(f"ticket-worker: refused {reasons}.", file=sys.stderr)
    return 1 if refused else 0


def _line(writer: LabelWriter, model: ModelIdentity, line: int, result: Result) -> bytes:
    match result.content:
        case Ticket() as ticket if result.prediction:
            return writer.value(ticket, result.prediction, result.truncated, model, {"line": line})
        case Rejection(reason, detail):
            return orjson.dumps({"line": line, "error": reason, "detail": detail})
        case Skipped(reason):
            return orjson.dumps({"line": line, "skipped": reason})
        case Tombstone(ticket_id):
            return orjson.dumps({"line": line, "tombstone": ticket_id})
    raise AssertionError("a ticket has no prediction")
