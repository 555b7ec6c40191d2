"""Each command's own options, and the settings that it takes."""

import os
import sys
import time
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from worker.config.declare import POSITIONAL, Form, Options, at_least, between, settings_of
from worker.config.load import SETTINGS
from worker.config.settings import (
    CLEANING_SETTINGS,
    CONNECTION_SETTINGS,
    DECODING_SETTINGS,
    FILE_SETTINGS,
    TEXT_SETTINGS,
    Count,
    DeskSettings,
    DottedPath,
    End,
    MessageSettings,
    ModelName,
    ModelSettings,
    Start,
    TelemetrySettings,
    Topic,
    parse_start,
    parse_time_ms,
)
from worker.errors import UsageError

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2@1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
DEFAULT_EPOCHS = 4
# The end of a long ticket says more of what is wanted than its middle does.
TAIL_SHARE = 0.75
NO_FIELD = "none"  # in `multi_label`: every head gives one label
TIME_FIELD = "minute|time|timestamp|datetime|start time|interval|hour|date"
COUNT_FIELD = "count|tickets"
LETTERS_SHOWN = 20

_ENCODER_SETTINGS = (*FILE_SETTINGS, *CLEANING_SETTINGS, "device", "threads", "allow_pickle")
_READING_SETTINGS = (*TEXT_SETTINGS, *_ENCODER_SETTINGS, "max_ticket_tokens")
# For a command that finds tickets in their topics by ID.
JOIN_SETTINGS = (
    *(*CONNECTION_SETTINGS, *DECODING_SETTINGS, *_ENCODER_SETTINGS),
    *("input_topic", "output_topic", "group", "model"),
)
CORRECTION_SETTINGS = (
    *("corrections", "corrections_topic", "corrections_field"),
    *("map", "unset_value", "review_value"),
)
_LOCAL_SETTINGS = (
    *(*settings_of(MessageSettings), *settings_of(ModelSettings)),
    *("max_batch_size", "max_batch_tokens", "max_wait_ms"),
)
_WORKER_SETTINGS = tuple(SETTINGS.keys() - settings_of(DeskSettings).keys())
_TOKEN_SETTINGS = ("model", "max_ticket_tokens", *CLEANING_SETTINGS, "allow_pickle")

_USUAL_LABEL_FIELDS = ("label",)
_TUNING_ONLY = ("epochs", "learning_rate", "rank")


def _path(raw: object) -> str:
    if not raw or not isinstance(raw, str):
        raise ValueError(f"expected a path, got {raw!r}")
    return os.path.expanduser(raw)  # noqa: PTH111  # Path would turn `./-` into `-`


def _path_or_content(raw: object) -> object:
    return raw if isinstance(raw, list | dict) else _path(raw)


def _past(raw: object) -> str | int:
    if raw == "latest":
        raise ValueError("this command reads what a topic already holds. Give a time in the past.")
    return parse_start(raw)


_FORMATS = "JSON Lines, JSON, CSV, TSV or xlsx. `-` is standard input."
_OVERWRITE = "Replace a file that exists, and any edits in it. An input is never replaced."

Mode = Literal["quick", "contrastive", "full"]
File = Annotated[str, Form("FILE", _path)]
Folder = Annotated[str, Form("DIR", _path)]
# A file's path or, from Python, each ticket's JSON.
Source = Annotated[str | list[bytes], Form("FILE", _path_or_content)]
Time = Annotated[int, Form("TIME", parse_time_ms)]
PastStart = Annotated[str | int, Form("earliest|TIME", _past)]
Overwrite = Annotated[bool, Form(text=_OVERWRITE)]


class LabelledFileOptions(Options):
    file: Annotated[Source, POSITIONAL, Form(text=_FORMATS)]
    label_field: tuple[DottedPath, ...] = _USUAL_LABEL_FIELDS
    """The column or dotted path that holds a ticket's class, with a head for each. Default: label,
    or in `eval` and `suggest` the model's own."""

    @property
    def named_label_fields(self) -> tuple[str, ...] | None:
        """None if the user named none, which differs from naming `label`."""
        return None if self.label_field is _USUAL_LABEL_FIELDS else self.label_field


class TrainOptions(LabelledFileOptions):
    """Fit a model to labelled tickets, or to a list of classes.

    ticket-worker train tickets.jsonl --out my-model
    ticket-worker train export.csv --text-field Description --label-field Group --out my-model
    ticket-worker train export.csv --label-field Group --label-field Priority --out my-model
    ticket-worker train backlog.csv --classes classes.csv --corrections round-1.xlsx --out my-model
    ticket-worker train tickets.jsonl --mode full --target-precision 0.95 --out my-model
    """

    settings = (*_READING_SETTINGS, "corrections", "cascade")

    out: Folder
    """Where to write. Replaces an earlier model."""
    name: str | None = None
    """The model's name in each label. Default: the folder's."""
    classes: Annotated[str | dict[str, str], Form("FILE", _path_or_content)] | None = None
    """The classes, in rows with `label` and, if wanted, `description`. The tickets then need no
    labels."""
    multi_label: tuple[DottedPath, ...] = ()
    """A --label-field that may hold several labels, in an array or between `,`, `;` or `|`.
    `none` for none. Default: those that clearly do."""
    target_precision: Annotated[float, between(0.5, 0.9999), Form("SHARE")] | None = None
    """The share of the first head's labels that must be right among those that need no review. It
    sets the model's threshold. Default: 0.9."""
    encoder: ModelName = DEFAULT_ENCODER
    """Any encoder that transformers loads. Default: all-MiniLM-L6-v2."""
    pooling: Literal["first", "mean"] | None = None
    """The first token's row, or the mean of all. Default: the encoder's own, or mean."""
    prompt: Annotated[str, Form("TEXT", str)] | None = None
    """Put this before each ticket, such as E5's 'query: '. Default: the encoder's own."""
    store_encoder: bool | None = None
    """Copy the encoder into the folder, which then needs no network. Default: for any encoder but
    all-MiniLM-L6-v2, which the image holds."""
    mode: Mode | None = None
    """`quick` fits a head. The others also tune the encoder: `contrastive` is for a few labels a
    class, and `full` for many. Default: `contrastive` or `quick`, by the data."""
    self_training: bool = True
    """With --classes, 1,000 tickets or more and no label, first tune the encoder on its surest
    guesses."""
    seed: Annotated[int, between(0, 2**32 - 1)] = 0
    """For the split and the order."""
    epochs: Annotated[int, between(1, 100)] | None = None
    """Passes over the file in tuning. Default: 4."""
    learning_rate: Annotated[float, between(1e-7, 1e-2)] | None = None
    """The peak in tuning. Default: 2e-4 for an encoder 384 wide and 5e-5 for one 768 wide, and half
    of that in contrastive mode."""
    rank: Annotated[int, between(1, 256)] | None = None
    """Store a change of this rank, a few MB, in place of the whole tuned encoder."""

    def __post_init__(self) -> None:
        for name in _TUNING_ONLY:
            if getattr(self, name) is not None and not self._tunes:
                raise UsageError(f"--{name.replace('_', '-')} needs --mode full or contrastive.")
        if self.multi_label != (NO_FIELD,) and set(self.multi_label) - set(self.label_field):
            raise UsageError(
                f"--multi-label takes a --label-field ({', '.join(self.label_field)}), or "
                f"{NO_FIELD} alone."
            )
        is_tuned_whole = self._tunes and not self.rank
        is_unpublished = is_tuned_whole or Path(self.encoder).expanduser().is_dir()
        if self.store_encoder is False and is_unpublished:
            raise UsageError(
                "--no-store-encoder needs an encoder from Hugging Face, and if that is tuned a "
                "--rank."
            )

    @property
    def _tunes(self) -> bool:
        return self.mode not in (None, "quick")

    def summary(self) -> dict[str, Any]:
        tuning = {name: getattr(self, name) for name in _TUNING_ONLY}
        tuning["epochs"] = self.epochs or DEFAULT_EPOCHS
        chosen = {"label_fields": [*self.label_field], "mode": self.mode, "seed": self.seed}
        return chosen | (tuning if self._tunes else {})


class SuggestOptions(LabelledFileOptions):
    """Pick the tickets most worth labelling.

    ticket-worker suggest backlog.csv --model my-model --count 150 --out round-1.xlsx
    ticket-worker suggest backlog.csv --model my-model --corrections round-1.xlsx --out round-2.csv
    """

    settings = (*_READING_SETTINGS, "corrections", "model", "engine")

    count: Count = 150
    """How many tickets to pick."""
    out: Annotated[File, Form(required=True)] | None = None
    """The suffix chooses xlsx, CSV or JSON Lines."""
    overwrite: Overwrite = False


class LearnOptions(Options):
    """Fit a model to its corrections, and keep the result only if it is better.

    ticket-worker learn --model my-model --out my-model
    ticket-worker learn --corrections fixed.xlsx --out new-model
    ticket-worker learn --model my-model --out candidate --new-class legal --test test.csv --json
    """

    settings = (*JOIN_SETTINGS, *CORRECTION_SETTINGS)

    out: Folder
    """Where to write a better model. One that is there moves to DIR.previous."""
    name: str | None = None
    """The model's name in each label. Default: the folder's."""
    new_class: tuple[Annotated[str, Form("LABEL")], ...] = ()
    """Allow this label to become a class."""
    test: Source | None = None
    """Labelled tickets on which the new model must be no worse."""
    json: bool = False
    """Print the result as one object."""


class RollbackOptions(Options):
    """Put back the model that `train` or `learn` replaced.

    ticket-worker rollback my-model
    """

    folder: Annotated[Folder, POSITIONAL]
    """The --out of `train` or `learn`."""


class PageOptions(Options):
    json: bool = False
    """Print the figures as one object."""
    page: File | None = None
    """Also write a page with charts."""
    overwrite: Overwrite = False


class EvalOptions(PageOptions, LabelledFileOptions):
    """Score a model on labelled tickets, or compare two.

    ticket-worker eval test.csv --model my-model --page report.html
    ticket-worker eval test.csv --model my-model --label-field Group --label-field Priority
    ticket-worker eval test.jsonl --model my-model --json
    ticket-worker eval test.jsonl --model my-model --against builtin
    """

    settings = (*_READING_SETTINGS, "min_confidence", "model", "engine", "expect_digest", "cascade")

    show_text: bool = False
    """Quote the mistaken and changed tickets on the page."""
    against: Annotated[str, Form("OLD")] | None = None
    """Show which labels differ from those of this model, such as `builtin`. The file then needs no
    labels."""


class DemoOptions(Options):
    """See it work, on an embedded broker and sample tickets.

    ticket-worker demo
    ticket-worker demo export.csv --route returns=returns --review-topic unsure --min-confidence 0.8
    ticket-worker demo --model distilbert/distilbert-base-uncased-finetuned-sst-2-english
    """

    settings = (*_LOCAL_SETTINGS, "route", "review_topic")

    file: Annotated[File, POSITIONAL] | None = None
    """Your own tickets. Default: the samples."""


class RunOptions(Options):
    """Label the tickets in a Kafka topic.

    ticket-worker run --create-topics
    ticket-worker run --brokers kafka:9092 --text-field ticket.description --dry-run 20
    ticket-worker run --guarantee exactly-once --model ./my-model
    ticket-worker run --shadow trial --model ./new-model --start-from 1d --until end
    """

    settings = _WORKER_SETTINGS

    dry_run: Annotated[int, between(1, 100_000)] | None = None
    """Show what would happen to N real records. Joins, produces and commits nothing."""
    show_text: bool = False
    """With --dry-run, print each ticket after cleaning, as the model got it."""

    def __post_init__(self) -> None:
        if self.show_text and not self.dry_run:
            raise UsageError("--show-text needs --dry-run: the worker never prints tickets.")


class ClassifyOptions(Options):
    """Label a file of tickets, with no Kafka.

    ticket-worker classify export.xlsx --out labelled.xlsx
    ticket-worker classify tickets.jsonl > labels.jsonl
    ticket-worker classify export.csv --id-field Reference --text-field Remarks
    echo '{"text": "I was charged twice"}' | ticket-worker classify -
    """

    settings = (*_LOCAL_SETTINGS, "max_attempts")

    file: Annotated[File, POSITIONAL, Form(text=_FORMATS)]
    out: File = "-"
    """A .xlsx, .csv or .tsv file gets every row and column, and the answers beside them. A .jsonl
    file gets the labels. Default: standard output."""
    overwrite: Overwrite = False
    show_text: bool = False
    """Add `text` to each label: the ticket after cleaning, as the model got it."""
    explain: bool = False
    """Add `because` to each label: up to three passages that did most for it."""


class SendOptions(Options):
    """Publish a file of tickets.

    ticket-worker send --sample
    ticket-worker send export.csv --to tickets.backlog
    cat tickets.jsonl | ticket-worker send - --rate 50
    """

    settings = (
        *(*CONNECTION_SETTINGS, *DECODING_SETTINGS, *FILE_SETTINGS),
        *("input_topic", "output_topic", "group"),
        *("create_topics", "topic_partitions", "topic_replication"),
    )

    file: Annotated[File, POSITIONAL] | None = None
    """JSON Lines, JSON, CSV, TSV or xlsx. `-` is standard input. It may be from `dlq export`."""
    sample: bool = False
    """Send the built-in sample tickets."""
    to: Topic | None = None
    """Where to send. Default: the input topic."""
    rate: Annotated[float, at_least(0.001)] | None = None
    """Records a second, at most."""

    def __post_init__(self) -> None:
        if self.sample == bool(self.file):
            raise UsageError("Give either a FILE or --sample.")


class TailOptions(Options):
    """Follow the labels.

    ticket-worker tail
    ticket-worker tail --start-from 10m
    ticket-worker tail --until end --json > labels.jsonl
    """

    settings = (*CONNECTION_SETTINGS, "output_topic", "group")

    start_from: Start = "earliest"
    """Where to start. A time may be an age, such as 10m."""
    until: Literal["end"] | None = None
    """Stop at the labels that exist now."""
    limit: Annotated[int, between(1, sys.maxsize)] | None = None
    """Stop after this many."""
    json: bool | None = None
    """Print each label as a line of JSON. Default: unless the output is a terminal."""


class WriteBackOptions(Options):
    r"""Set labels on the help desk's tickets, where no person has chosen.

    ticket-worker write-back --url 'https://desk.example/tickets/{id}' --set queue=label --dry-run
    ticket-worker write-back --desk jira --url https://acme.atlassian.net --set components=label \
      --desk-user bot@acme.example --desk-token-file /run/secrets/jira
    """

    settings = (
        *settings_of(DeskSettings).keys() - {"desk_token"},  # other users can read a command line
        *(*CONNECTION_SETTINGS, *settings_of(TelemetrySettings)),
        *("output_topic", "dlq_topic", "dlq_payload", "group", "model"),
    )

    start_from: Start = "earliest"
    """Where the group GROUP.write-back starts if it has no offset."""
    until: Literal["end"] | None = None
    """Stop at the labels that exist now."""
    dry_run: bool = False
    """Print the updates that wait, and write and commit nothing."""


class IncidentsOptions(Options):
    """Follow the tickets, and say when many customers write about one thing.

    ticket-worker incidents --model my-model
    """

    settings = (*JOIN_SETTINGS, *settings_of(TelemetrySettings))

    incidents_topic: Topic = "tickets.incidents"
    """Where to write. It is created if missing."""
    sample_rate: Annotated[float, at_least(0.1)] = 20.0
    """The records to read a second, on average. The rest are skipped."""


class ReportOptions(PageOptions):
    """Show the mix of labels, agreement with corrections and emerging topics.

    ticket-worker report --start-from 7d --page report.html
    ticket-worker report --model my-model --show-text
    ticket-worker report --start-from 2026-03-01 --until 2026-04-01 --json
    """

    settings = (*JOIN_SETTINGS, *CORRECTION_SETTINGS)

    start_from: PastStart = "earliest"
    """The span's start, by the tickets' times. It may be an age."""
    until: End = "end"
    """The span's end."""
    show_text: bool = False
    """Quote each emerging topic's most typical tickets."""
    emerging: bool = True
    """Look for emerging topics, which reads the tickets and loads a model."""

    def __post_init__(self) -> None:
        start_ms = self.start_from if isinstance(self.start_from, int) else 0
        if isinstance(self.until, int) and self.until <= start_ms:
            raise UsageError(
                "--until is not after --start-from. An age, such as 7d, is before now."
            )
        if self.show_text and not self.emerging:
            raise UsageError("--show-text quotes emerging topics, which --no-emerging leaves out.")


class DlqOptions(Options):
    """List, export and replay dead letters.

    ticket-worker dlq list --since 2h
    ticket-worker dlq replay --reason inference_failed --to tickets --dry-run
    ticket-worker dlq export fix.jsonl --reason invalid_json && ticket-worker send fix.jsonl
    """

    settings: ClassVar[tuple[str, ...]] = (*CONNECTION_SETTINGS, "dlq_topic", "group")

    reason: tuple[Annotated[str, Form("REASON")], ...] = ()
    """Only dead letters with this reason."""
    stage: Literal["rejected", "failed"] | None = None
    """Only those from this stage."""
    id: tuple[Annotated[str, Form("ID")], ...] = ()
    """Only those for this ticket."""
    since: Time | None = None
    """Only those from this time or age (2h) on."""
    until: Time | None = None
    """Only those written before this time or age."""


class ListOptions(DlqOptions):
    """Count dead letters by reason, and show the newest."""

    limit: Annotated[int, at_least(0)] | None = None
    """Show the newest N. Default: 20, or all with --json."""
    json: bool = False
    """Print a line of JSON for each."""


class ExportOptions(DlqOptions):
    """Save dead letters, to be fixed and sent again."""

    file: Annotated[File, POSITIONAL]
    """A new file. `-` is standard output."""
    overwrite: Overwrite = False


class ReplayOptions(DlqOptions):
    """Publish the original records again, once each, unless a newer version has come."""

    settings = (*DlqOptions.settings, "output_topic", *DECODING_SETTINGS)

    to: Topic
    """Where to publish them."""
    dry_run: bool = False
    """Count, and write nothing."""
    max_replays: Count = 3
    """Refuse a ticket that has come back this often."""
    again: bool = False
    """Also send what was replayed before."""


class DoctorOptions(Options):
    """Check a deployment's settings, and say how to fix them.

    ticket-worker doctor
    ticket-worker doctor --config worker.toml --replicas 4 --device cuda
    ticket-worker doctor --brokers kafka:9093 --kafka-config client.properties --skip-model
    """

    settings = _WORKER_SETTINGS

    replicas: Count | None = None
    """The workers that you mean to run. Default: those that run now."""
    skip_model: bool = False
    """Check only Kafka."""
    json: bool = False
    """Print a JSON object for each check."""


class StatusOptions(Options):
    """Show the group's workers, lag and time to drain.

    ticket-worker status
    ticket-worker status --group relabel-march --interval-s 10
    ticket-worker status --json | jq .lag
    """

    settings = (*CONNECTION_SETTINGS, "group", "input_topic")

    interval_s: Annotated[float, between(0.1, 3600)] = 2.0
    """Measure the rates over this long."""
    json: bool = False
    """Print one JSON object."""


class TuneOptions(Options):
    """Measure this device, and save a profile.

    ticket-worker tune --out cpu.json
    ticket-worker tune --device cuda --sample tickets.jsonl --out gpu.json
    ticket-worker run --profile cpu.json --latency-budget-ms 500
    """

    settings = (*settings_of(ModelSettings), "id_field", *TEXT_SETTINGS, *FILE_SETTINGS)

    out: File = "profile.json"
    """Where to save the profile."""
    sample: File | None = None
    """Tickets like yours to measure with; none of their text is saved. Default: built in."""
    overwrite: Overwrite = False


class RecordOptions(Options):
    """Save a topic's arrival times and token lengths, with no text.

    ticket-worker record --out day.json
    ticket-worker record --start-from 2026-03-02T00:00:00Z --until 2026-03-03T00:00:00Z
    """

    settings = (*CONNECTION_SETTINGS, *DECODING_SETTINGS, *_TOKEN_SETTINGS, "input_topic", "group")

    out: File = "trace.json"
    """Where to save it."""
    start_from: PastStart = "24h"
    """Where to start. A time may be an age."""
    until: End = "end"
    """Where to stop."""
    overwrite: Overwrite = False

    def __post_init__(self) -> None:
        if isinstance(self.until, int) and self.until > time.time() * 1000:
            raise UsageError("`record` reads what a topic already holds. Give times in the past.")


class PlanOptions(PageOptions):
    r"""Find the cheapest settings and replicas for a day's load.

    ticket-worker plan day.json --latency-budget-ms 500 --profile cpu.json --price-per-hour 0.08
    ticket-worker plan counts.csv --sample tickets.jsonl --latency-budget-ms 500 \
      --profile cpu.json --price-per-hour 0.08 --profile gpu.json --price-per-hour 0.80 \
      --out plan.toml --page plan.html
    """

    settings = (
        *(*TEXT_SETTINGS, *FILE_SETTINGS, *_TOKEN_SETTINGS, "id_field"),
        *("latency_budget_ms", "delivery_ms", "guarantee", "commit_interval_ms", "processes"),
    )

    file: Annotated[File, POSITIONAL]
    """A trace from `record`; or, with --sample, a table of counts per minute."""
    out: File | None = None
    """Save the settings as TOML, for `run --config`."""
    sample: File | None = None
    """Tickets whose lengths go with the counts."""
    time_field: Annotated[str | None, Form(text=f"The counts' times. Default: {TIME_FIELD}.")] = (
        None
    )
    count_field: Annotated[str | None, Form(text=f"The counts. Default: {COUNT_FIELD}.")] = None
    decimal_mark: Literal["point", "comma"] | None = None
    """The counts' decimal mark, where 12.345 could be read both ways."""
    profile: tuple[File, ...]
    """From `tune`."""
    price_per_hour: tuple[Annotated[float, between(1e-9, 10**9)], ...]
    """What one replica costs, in any currency. Give one for each --profile, in order."""
    scale: Annotated[float, between(1e-9, 10**6)] = 1.0
    """Multiply the load by this."""
    # Above the default, a slightly slower machine queues far longer.
    max_utilisation: Annotated[float, between(0.05, 0.95)] = 0.7
    """Of any replica."""
    min_replicas: Annotated[int, between(1, 10_000)] = 1
    """Never run fewer."""
    startup_s: Annotated[float, between(0, 3600)] = 120
    """A new replica is paid this long unused."""
    replay_tickets: Annotated[int, between(10_000, 10**8)] = 1_100_000
    """Past this, replay pieces."""
    partitions: Annotated[int, between(1, 100_000)] | None = None
    """The topic's partitions. Default: what the plan needs."""

    def __post_init__(self) -> None:
        if len(self.profile) != len(self.price_per_hour):
            raise UsageError("Give one --price-per-hour for each --profile, in the same order.")
        if self.partitions and self.min_replicas > self.partitions:
            raise UsageError("--min-replicas is over --partitions, so some would get no tickets.")


class CompletionOptions(Options):
    """Print a script for the shell's tab completion.

    source <(ticket-worker completion bash)
    ticket-worker completion zsh > ~/.zfunc/_ticket-worker
    """

    shell: Annotated[Literal["bash", "zsh", "tcsh", "fish", "powershell"], POSITIONAL]
    """The shell."""
