"""`tune`, `record` and `plan`: from a device and a day's load to the cheapest deployment."""

import math
import statistics
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from worker.capacity.day import Counts, Day, load_trace, read_counts, token_counts, trace_records
from worker.capacity.host import with_host
from worker.capacity.planner import Offer, make_plan
from worker.config.commands import COUNT_FIELD, TIME_FIELD, PlanOptions, RecordOptions, TuneOptions
from worker.config.settings import Settings
from worker.core.records import Record
from worker.engines import load_model
from worker.errors import StopError, UsageError
from worker.files.output import check_output
from worker.kafka.client.cluster import Cluster
from worker.kafka.tools.reader import read_topic
from worker.messages.decode import Decoder
from worker.models.model import open_model
from worker.reports import blocks
from worker.reports import capacity_plan as report
from worker.reports.blocks import Table, one_line, print_blocks, progress, showing_progress
from worker.runtime import profile as profiling
from worker.runtime.limits import Delivery, derive
from worker.runtime.profile import Profile, encode_stored, load_profile, mark_of, save_stored


def tune(options: TuneOptions, settings: Settings) -> None:
    inputs = [options.sample, *settings.files]
    check_output(options.out, inputs, overwrite=options.overwrite, mark=mark_of("profile"))
    sample = profiling.sample_texts(options.sample, settings.messages, settings.model.cleaning())
    model = load_model(settings.model)
    subject = profiling.subject_of(model, settings.model.threads)
    with showing_progress("Timing batches"):
        profile = profiling.measure_engine(model, subject, sample, profiling.FULL)
    profile = with_host(profile, model, sample)
    save_stored(options.out, profile.encode())
    _show_profile(profile, settings)
    if model.has_first_stage:
        share = len(model.answer_early(model.encode(sample))[0]) / len(sample)
        advice = "" if options.sample else " Give your own tickets with --sample."
        print(
            f"The first stage answers {share:.0%} of the sample, which `plan` allows for.{advice}"
        )
    print(f"Saved {options.out}.")


def _show_profile(profile: Profile, settings: Settings) -> None:
    print(one_line(f"{profile.model}: {profile.name}"))
    print_blocks([_rates(profile)])
    knee = profile.knee
    least = derive(profile, 1, Delivery.of(settings), settings.batching).least_budget_ms
    print(f"\nKnee: {knee.size} tickets or {knee.tokens} tokens a batch.")
    print(f"Tokenizer: {1 / profile.host.token_wall_s:,.0f} tokens a second.")
    print(f"Lowest latency budget that leaves headroom for long tickets: {least:.0f} ms.")


def _rates(profile: Profile) -> Table:
    cells = {
        (point.size, point.length): f"{profile.tickets_per_s(point):,.0f}"
        + ("*" if point.size == profile.knee_size(point.length) else "")
        for point in profile.points
    }
    rows = [
        [str(size), *(cells.get((size, length), "-") for length in profile.lengths)]
        for size in sorted({size for size, _ in cells})
    ]
    note = f"* is the smallest batch within {profiling.KNEE_WITHIN:.0%} of the best."
    return Table("Tickets a second", note, ["batch", *(f"{n} tok" for n in profile.lengths)], rows)


def record(options: RecordOptions, settings: Settings) -> None:
    start, until = options.start_from, options.until
    check_output(options.out, settings.files, overwrite=options.overwrite, mark=mark_of("trace"))
    cluster = Cluster(settings.kafka)
    cluster.require_topics(settings.input_topics)
    model = open_model(settings.model)
    decoder = Decoder(settings.messages, model.cleaning, trained_on=model.text_fields)
    with progress() as bar:
        records = bar.track(_records(settings, cluster, start, until), description="Reading")
        trace, passed_over = trace_records(records, decoder, model)
    if passed_over:
        print(f"Passed over {', '.join(f'{n:,} {why}' for why, n in passed_over.most_common())}.")
    if trace is None:
        topics = ", ".join(settings.input_topics)
        raise StopError(
            f"{topics} has no tickets in that time. Check --start-from and --text-field."
        )
    save_stored(options.out, trace.encode())
    print(
        f"Saved {options.out}: {len(trace.tokens):,} tickets over {trace.seconds / 3600:.1f} h, "
        f"of {statistics.fmean(trace.tokens):.0f} tokens on average."
    )


def _records(
    settings: Settings, cluster: Cluster, start: str | int, until: str | int
) -> Iterator[Record]:
    """Senders set timestamps, which need not be in order, so each one is checked."""
    first_ms = start if isinstance(start, int) else -math.inf
    end_ms = until if isinstance(until, int) else math.inf
    for record in read_topic(cluster, settings.input_topics, start):
        if record.timestamp_ms is None or first_ms <= record.timestamp_ms < end_ms:
            yield record


def plan(options: PlanOptions, settings: Settings) -> None:
    if settings.batching.latency_budget_ms is None:
        raise UsageError("Give the p99 to plan for, with --latency-budget-ms.")
    inputs = [options.file, options.sample, *settings.files, *options.profile]
    check_output(options.out, inputs, overwrite=options.overwrite)
    check_output(
        options.page, [*inputs, options.out], overwrite=options.overwrite, mark=blocks.MARK
    )
    priced = zip(options.profile, options.price_per_hour, strict=True)
    offers = [Offer(path, load_profile(path), price) for path, price in priced]
    day, digest = _counted(options, settings) if options.sample else _recorded(options, settings)
    for offer in offers:
        if offer.profile.subject.digest != digest:
            counter = "`plan`" if options.sample else "`record`"
            raise UsageError(
                f"{offer.source} is for another model ({offer.profile.subject.digest}) than the "
                f"one that counted the tokens ({digest}). Give `tune` and {counter} the same "
                "--model, --max-ticket-tokens and cleaning flags."
            )
    with showing_progress("Replaying"):
        best = make_plan(day, offers, options, settings)
    if options.out:
        save_stored(options.out, report.as_config(best).encode())
    if options.page:
        title = f"Capacity plan for {best.chosen.offer.profile.model}"
        blocks.write_page(options.page, title, report.plan_blocks(best))
    if options.json:
        sys.stdout.write(encode_stored("plan", report.as_json(best)).decode())
    else:
        print_blocks(report.plan_blocks(best))


def _recorded(options: PlanOptions, settings: Settings) -> tuple[Day, str]:
    is_table = Path(options.file).suffix.lower() in (".csv", ".tsv", ".xlsx")
    if is_table or options.time_field or options.count_field:
        _read_counts(options, settings)  # a wrong file is the first thing to fix
        raise UsageError("Counts say nothing of tickets' lengths. Add --sample FILE.")
    trace = load_trace(options.file)
    return trace.day(options.scale), trace.digest


def _read_counts(options: PlanOptions, settings: Settings) -> Counts:
    fields = options.time_field or TIME_FIELD, options.count_field or COUNT_FIELD
    return read_counts(options.file, *fields, options.decimal_mark, settings.messages)


def _counted(options: PlanOptions, settings: Settings) -> tuple[Day, str]:
    starts_at_s, per_second = _read_counts(options, settings)
    model = open_model(settings.model)
    messages = replace(settings.messages, sheet=None)  # that one is the counts'
    sample = profiling.sample_texts(options.sample, messages, model.cleaning, model.text_fields)
    return Day(starts_at_s, per_second * options.scale, token_counts(model, sample)), model.digest
