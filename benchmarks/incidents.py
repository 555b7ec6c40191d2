"""False alarms and delay of the detector behind `incidents`, and what it finds in real order.

python -m benchmarks incidents mixed-tickets.jsonl --arrivals arrivals-per-minute.csv \
  --outages clinc150/test.jsonl
python -m benchmarks incidents desks/thunderbird-{train,test}.jsonl --real-order

Each file has `text`, and for --real-order `time`. An outage is the tickets of one label of
--outages, as a tenth of the traffic after 1,500 usual tickets.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import orjson

from benchmarks.common import read_labelled
from worker.capacity.day import read_counts
from worker.config.settings import ModelSettings
from worker.models.model import open_model
from worker.reports.incidents import LONGEST_ONSET_MS
from worker.reports.keywords import Vocabulary
from worker.reports.surges import (
    FOR_AN_ALARM,
    Detector,
    Embeddings,
    Sighting,
    Surge,
    iso,
    plain_encoder,
)

_BEFORE, _ONE_IN, _OUTAGE_TICKETS = 1500, 10, 30


def watch(rows: Embeddings, times_ms: Sequence[int] = ()) -> dict[Surge, int]:
    """Each surge, and the tickets that had come when it opened. A ticket's ID is its place."""
    detector, opened = Detector(FOR_AN_ALARM, LONGEST_ONSET_MS), dict[Surge, int]()
    tickets = [Sighting(str(n), ms, "") for n, ms in enumerate(times_ms or range(len(rows)))]
    for start in range(0, len(rows), 10):
        detector.watch(tickets[start : start + 10], rows[start : start + 10])
        opened = dict.fromkeys(detector.surges, start + 10) | opened
    return opened


def replay(tickets: list[dict[str, str]], rows: Embeddings) -> None:
    moments = [datetime.fromisoformat(ticket["time"]) for ticket in tickets]
    times_ms = np.array(
        [int(m.replace(tzinfo=m.tzinfo or UTC).timestamp() * 1000) for m in moments]
    )
    order = np.argsort(times_ms, kind="stable")
    everything = Vocabulary(ticket["text"] for ticket in tickets)
    print(f"In real order, {iso(times_ms.min())} to {iso(times_ms.max())}:")
    for surge, opened in watch(rows[order], times_ms[order].tolist()).items():
        places = [int(ticket.id) for ticket in surge.joined]
        words = Vocabulary(tickets[order[n]]["text"] for n in places).keywords(everything)
        hours = (max(ticket.time_ms for ticket in surge.joined) - surge.started_ms) / 3.6e6
        print(
            f"  {iso(surge.started_ms)}: {len(places)} tickets over {hours:.0f} h, opened at "
            f"number {sum(n < opened for n in places)}: {', '.join(words)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--shuffles", type=int, default=10)
    parser.add_argument("--arrivals", help="counts per minute, for a day of 50,000 tickets")
    parser.add_argument("--outages", type=Path, help="labelled tickets")
    parser.add_argument("--real-order", action="store_true")
    args, rng, settings = parser.parse_args(), np.random.default_rng(0), ModelSettings()
    model = open_model(settings)
    encode = plain_encoder(model, settings)
    tickets = [orjson.loads(line) for path in args.files for line in path.read_bytes().splitlines()]
    started_s = time.process_time()
    rows = encode([ticket["text"] for ticket in tickets])
    embedded_s = time.process_time()
    alarms = [len(watch(rng.permutation(rows))) for _ in range(args.shuffles)]
    scan_s = (time.process_time() - embedded_s) / max(1, args.shuffles)
    print(f"Incidents in shuffled streams of {len(rows):,}: {alarms}")
    costs_ms = 1000 * np.array([embedded_s - started_s, scan_s]) / len(rows)
    print("CPU a ticket: {:.1f} ms to embed, {:.1f} ms to scan.".format(*costs_ms))
    if args.arrivals:
        per_second = read_counts(args.arrivals).per_second
        seconds = np.sort(rng.choice(len(per_second), 50_000, p=per_second / per_second.sum()))
        found = watch(rng.choice(rows, len(seconds)), (1000 * seconds).tolist())
        print(f"Incidents in a day of swinging volume: {len(found)}")
    if args.outages:
        texts, delays = defaultdict(list), []
        for row in read_labelled(args.outages):
            texts[row["label"]].append(row["text"])
        for label in rng.choice(sorted(texts), 40, replace=False):
            own = encode(texts[label][:_OUTAGE_TICKETS])
            stream = rng.permutation(rows)[: _BEFORE + _ONE_IN * len(own)]
            places = _BEFORE + rng.choice(_ONE_IN * len(own), len(own), replace=False)
            stream[places] = own
            opened = min(watch(stream).values(), default=None)
            delays.append(np.inf if opened is None else (places < opened).sum())
        print(f"Tickets until an outage opened: median {np.median(delays)}.")
        print(
            f"Of {len(delays)} outages, {sum(delay <= 20 for delay in delays)} opened by their "
            f"20th ticket, and {np.isfinite(delays).sum()} by their last."
        )
    if args.real_order:
        replay(tickets, rows)


if __name__ == "__main__":
    main()
