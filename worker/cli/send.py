"""`send`: publish a file of tickets."""

import argparse
import sys
from itertools import chain, islice

from worker.errors import StopError, UsageError
from worker.files import read_records
from worker.kafka.client.cluster import Cluster
from worker.kafka.tools.publisher import Publisher, RateLimiter
from worker.reports.terminal import progress
from worker.samples import SAMPLE_TICKETS
from worker.settings import Settings
from worker.settings.kafka import CONNECTION_SETTINGS, KafkaSettings, topic_name
from worker.settings.messages import FILE_SETTINGS

SETTINGS = (
    *CONNECTION_SETTINGS,
    "input_topic",
    "create_topics",
    "topic_partitions",
    "topic_replication",
    "preset",
    "id_field",
    "text_field",
    "max_value_bytes",
    *FILE_SETTINGS,
)
EXAMPLES = """\
  ticket-worker send --sample
  ticket-worker send export.csv --to tickets.backlog
  cat tickets.jsonl | ticket-worker send - --rate 50"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "file",
        nargs="?",
        metavar="FILE",
        help="JSON Lines, a JSON array, CSV, TSV, xlsx, or exported dead letters. - is standard "
        "input.",
    )
    source.add_argument("--sample", action="store_true", help="Send the built-in sample tickets.")
    parser.add_argument(
        "--to", type=topic_name, metavar="TOPIC", help="Where to send. Default: the input topic."
    )
    parser.add_argument("--rate", type=float, metavar="N", help="Records a second, at most.")


def main(args: argparse.Namespace, settings: Settings) -> int:
    if args.rate is not None and not args.rate >= 0.001:
        raise UsageError(f"--rate: expected at least 0.001, got {args.rate:g}")
    topic = args.to or _input_topic(settings.kafka)
    tickets = read_records(str(SAMPLE_TICKETS) if args.sample else args.file, settings.messages)
    tickets.prepare_for_topic()
    records = iter(tickets)
    first = list(islice(records, 1))  # a wrong file is reported without waiting for Kafka
    cluster = Cluster(settings.kafka)
    if settings.run.create_topics:
        cluster.create_topics([topic], settings.messages.max_value_bytes)
    cluster.require_topics([topic])
    publisher, pace = Publisher(settings.kafka, tickets.settings, topic), RateLimiter(args.rate)
    try:
        with progress() as bar:
            for record in bar.track(chain(first, records), description=f"Sending to {topic}"):
                pace.wait()
                publisher.publish(record)
    finally:
        _finish(publisher, topic)
    if publisher.too_large:
        lines = ", ".join(map(str, sorted(publisher.too_large)[:10]))
        raise StopError(
            f"{len(publisher.too_large):,} not sent, being over --max-value-bytes or the topic's "
            f"max.message.bytes (line {lines}). Cut them, or raise the limit."
        )
    return 0


def _input_topic(kafka: KafkaSettings) -> str:
    if len(kafka.input_topic) != 1:
        raise UsageError("There are several input topics. Choose one with --to.")
    return kafka.input_topic[0]


def _finish(publisher: Publisher, topic: str) -> None:
    """Also after an error, so that the user knows how far the file got."""
    try:
        publisher.flush()
    finally:
        noun = "record" if publisher.delivered == 1 else "records"
        print(f"Sent {publisher.delivered:,} {noun} to {topic}.", file=sys.stderr)
