"""Each command's own options, and the settings that it takes."""

import sys
import time
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias

from worker.config.declare import REQUIRED, Options, expanded_path, path, setting, settings_of
from worker.config.load import SETTINGS
from worker.config.settings import (
    CLEANING_SETTINGS,
    CONNECTION_SETTINGS,
    DECODING_SETTINGS,
    FILE_SETTINGS,
    TEXT_SETTINGS,
    DeskSettings,
    MessageSettings,
    ModelSettings,
    TelemetrySettings,
    parse_end,
    parse_start,
    parse_time_ms,
    topic_name,
)
from worker.errors import UsageError

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2@1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
DEFAULT_EPOCHS = 4
# The end of a long ticket says more of what is wanted than its middle does.
TAIL_SHARE = 0.75
NO_FIELD = "none"  # in `multi_label`: every head gives one label
FILE_HELP = "JSON Lines, JSON, CSV, TSV or xlsx. `-` is standard input."
OVERWRITE_HELP = "Replace a file that exists, and any edits in it. An input is never replaced."
_NAME_HELP = "The model's name in each label. Default: the folder's."

Mode: TypeAlias = Literal["quick", "contrastive", "full"]
Source: TypeAlias = str | list[bytes]  # a file's path or, from Python, each ticket's JSON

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

_USUAL_LABEL_FIELDS = ("label",)
_TUNING_ONLY = ("epochs", "learning_rate", "rank")


def _path_or_content(raw: object) -> object:
    return raw if isinstance(raw, list | dict) else expanded_path(raw)


class LabelledFileOptions(Options):
    file: Source = path(REQUIRED, FILE_HELP, positional=True, parse=_path_or_content)
    label_field: tuple[str, ...] = setting(
        _USUAL_LABEL_FIELDS,
        "The column or dotted path that holds a ticket's class, with a head for each. Default: "
        "label, or in `eval` and `suggest` the model's own.",
        metavar="PATH",
    )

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

    out: str = path(REQUIRED, "Where to write. Replaces an earlier model.", "DIR")
    name: str | None = setting(None, _NAME_HELP)
    classes: str | dict[str, str] | None = path(
        None,
        "The classes, in rows with `label` and, if wanted, `description`. The tickets then need "
        "no labels.",
        parse=_path_or_content,
    )
    multi_label: tuple[str, ...] = setting(
        (),
        "A --label-field that may hold several labels, in an array or between `,`, `;` or `|`. "
        f"`{NO_FIELD}` for none. Default: those that clearly do.",
        metavar="PATH",
    )
    target_precision: float | None = setting(
        None,
        "The share of the first head's labels that must be right among those that need no "
        "review. It sets the model's threshold. Default: 0.9.",
        metavar="SHARE",
        minimum=0.5,
        maximum=0.9999,
    )
    encoder: str = setting(
        DEFAULT_ENCODER,
        "Any encoder that transformers loads. Default: all-MiniLM-L6-v2.",
        metavar="NAME[@REVISION]|DIR",
    )
    pooling: Literal["first", "mean"] | None = setting(
        None, "The first token's row, or the mean of all. Default: the encoder's own, or mean."
    )
    prompt: str | None = setting(
        None,
        "Put this before each ticket, such as E5's 'query: '. Default: the encoder's own.",
        metavar="TEXT",
        parse=str,
    )
    store_encoder: bool | None = setting(
        None,
        "Copy the encoder into the folder, which then needs no network. Default: for any encoder "
        "but all-MiniLM-L6-v2, which the image holds.",
    )
    mode: Mode | None = setting(
        None,
        "`quick` fits a head. The others also tune the encoder: `contrastive` is for a few labels "
        "a class, and `full` for many. Default: `contrastive` or `quick`, by the data.",
    )
    self_training: bool = setting(
        True,
        "With --classes, 1,000 tickets or more and no label, first tune the encoder on its surest "
        "guesses.",
    )
    seed: int = setting(0, "For the split and the order.", minimum=0, maximum=2**32 - 1)
    epochs: int | None = setting(
        None, f"Passes over the file in tuning. Default: {DEFAULT_EPOCHS}.", minimum=1, maximum=100
    )
    learning_rate: float | None = setting(
        None,
        "The peak in tuning. Default: 2e-4 for an encoder 384 wide and 5e-5 for one 768 wide, and "
        "half of that in contrastive mode.",
        minimum=1e-7,
        maximum=1e-2,
    )
    rank: int | None = setting(
        None,
        "Store a change of this rank, a few MB, in place of the whole tuned encoder.",
        minimum=1,
        maximum=256,
    )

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

    count: int = setting(150, "How many tickets to pick.", minimum=1)
    out: str | None = path(None, "The suffix chooses xlsx, CSV or JSON Lines.", required=True)
    overwrite: bool = setting(False, OVERWRITE_HELP)


class LearnOptions(Options):
    """Fit a model to its corrections, and keep the result only if it is better.

    ticket-worker learn --model my-model --out my-model
    ticket-worker learn --corrections fixed.xlsx --out new-model
    ticket-worker learn --model my-model --out candidate --new-class legal --test test.csv --json
    """

    settings = (*JOIN_SETTINGS, *CORRECTION_SETTINGS)

    out: str = path(
        REQUIRED, "Where to write a better model. One that is there moves to DIR.previous.", "DIR"
    )
    name: str | None = setting(None, _NAME_HELP)
    new_class: tuple[str, ...] = setting((), "Allow this label to become a class.", metavar="LABEL")
    test: Source | None = path(
        None, "Labelled tickets on which the new model must be no worse.", parse=_path_or_content
    )
    json: bool = setting(False, "Print the result as one object.")


class RollbackOptions(Options):
    """Put back the model that `train` or `learn` replaced.

    ticket-worker rollback my-model
    """

    folder: str = path(REQUIRED, "The --out of `train` or `learn`.", "DIR", positional=True)


class PageOptions(Options):
    json: bool = setting(False, "Print the figures as one object.")
    page: str | None = path(None, "Also write a page with charts.")
    overwrite: bool = setting(False, OVERWRITE_HELP)


class EvalOptions(PageOptions, LabelledFileOptions):
    """Score a model on labelled tickets, or compare two.

    ticket-worker eval test.csv --model my-model --page report.html
    ticket-worker eval test.csv --model my-model --label-field Group --label-field Priority
    ticket-worker eval test.jsonl --model my-model --json
    ticket-worker eval test.jsonl --model my-model --against builtin
    """

    settings = (*_READING_SETTINGS, "min_confidence", "model", "engine", "expect_digest", "cascade")

    show_text: bool = setting(False, "Quote the mistaken and changed tickets on the page.")
    against: str | None = setting(
        None,
        "Show which labels differ from those of this model, such as `builtin`. The file then "
        "needs no labels.",
        metavar="OLD",
    )


TIME_FIELD = "minute|time|timestamp|datetime|start time|interval|hour|date"
COUNT_FIELD = "count|tickets"
LETTERS_SHOWN = 20

_LOCAL_SETTINGS = (
    *(*settings_of(MessageSettings), *settings_of(ModelSettings)),
    *("max_batch_size", "max_batch_tokens", "max_wait_ms"),
)
_WORKER_SETTINGS = tuple(SETTINGS.keys() - settings_of(DeskSettings).keys())
_TOKEN_SETTINGS = ("model", "max_ticket_tokens", *CLEANING_SETTINGS, "allow_pickle")


def _past(raw: object) -> str | int:
    if raw == "latest":
        raise ValueError("this command reads what a topic already holds. Give a time in the past.")
    return parse_start(raw)


class DemoOptions(Options):
    """See it work, on an embedded broker and sample tickets.

    ticket-worker demo
    ticket-worker demo export.csv --route returns=returns --review-topic unsure --min-confidence 0.8
    ticket-worker demo --model distilbert/distilbert-base-uncased-finetuned-sst-2-english
    """

    settings = (*_LOCAL_SETTINGS, "route", "review_topic")

    file: str | None = path(None, "Your own tickets. Default: the samples.", positional=True)


class RunOptions(Options):
    """Label the tickets in a Kafka topic.

    ticket-worker run --create-topics
    ticket-worker run --brokers kafka:9092 --text-field ticket.description --dry-run 20
    ticket-worker run --guarantee exactly-once --model ./my-model
    ticket-worker run --shadow trial --model ./new-model --start-from 1d --until end
    """

    settings = _WORKER_SETTINGS

    dry_run: int | None = setting(
        None,
        "Show what would happen to N real records. Joins, produces and commits nothing.",
        minimum=1,
        maximum=100_000,
    )
    show_text: bool = setting(
        False, "With --dry-run, print each ticket after cleaning, as the model got it."
    )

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

    file: str = path(REQUIRED, FILE_HELP, positional=True)
    out: str = path(
        "-",
        "A .xlsx, .csv or .tsv file gets every row and column, and the answers beside them. A "
        ".jsonl file gets the labels. Default: standard output.",
    )
    overwrite: bool = setting(False, OVERWRITE_HELP)
    show_text: bool = setting(
        False, "Add `text` to each label: the ticket after cleaning, as the model got it."
    )
    explain: bool = setting(
        False, "Add `because` to each label: up to three passages that did most for it."
    )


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

    file: str | None = path(None, f"{FILE_HELP} It may be from `dlq export`.", positional=True)
    sample: bool = setting(False, "Send the built-in sample tickets.")
    to: str | None = setting(
        None, "Where to send. Default: the input topic.", metavar="TOPIC", parse=topic_name
    )
    rate: float | None = setting(None, "Records a second, at most.", minimum=0.001)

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

    start_from: str | int = setting(
        "earliest",
        "Where to start. A time may be an age, such as 10m.",
        metavar="earliest|latest|TIME",
        parse=parse_start,
    )
    until: Literal["end"] | None = setting(None, "Stop at the labels that exist now.")
    limit: int | None = setting(None, "Stop after this many.", minimum=1, maximum=sys.maxsize)
    json: bool | None = setting(
        None, "Print each label as a line of JSON. Default: unless the output is a terminal."
    )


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

    start_from: str | int = setting(
        "earliest",
        "Where the group GROUP.write-back starts if it has no offset.",
        metavar="earliest|latest|TIME",
        parse=parse_start,
    )
    until: Literal["end"] | None = setting(None, "Stop at the labels that exist now.")
    dry_run: bool = setting(False, "Print the updates that wait, and write and commit nothing.")


class IncidentsOptions(Options):
    """Follow the tickets, and say when many customers write about one thing.

    ticket-worker incidents --model my-model
    """

    settings = (*JOIN_SETTINGS, *settings_of(TelemetrySettings))

    incidents_topic: str = setting(
        "tickets.incidents",
        "Where to write. It is created if missing.",
        metavar="TOPIC",
        parse=topic_name,
    )
    sample_rate: float = setting(
        20.0, "The records to read a second, on average. The rest are skipped.", minimum=0.1
    )


class ReportOptions(PageOptions):
    """Show the mix of labels, agreement with corrections and emerging topics.

    ticket-worker report --start-from 7d --page report.html
    ticket-worker report --model my-model --show-text
    ticket-worker report --start-from 2026-03-01 --until 2026-04-01 --json
    """

    settings = (*JOIN_SETTINGS, *CORRECTION_SETTINGS)

    start_from: str | int = setting(
        "earliest",
        "The span's start, by the tickets' times. It may be an age.",
        metavar="earliest|TIME",
        parse=_past,
    )
    until: str | int = setting("end", "The span's end.", metavar="end|TIME", parse=parse_end)
    show_text: bool = setting(False, "Quote each emerging topic's most typical tickets.")
    emerging: bool = setting(
        True, "Look for emerging topics, which reads the tickets and loads a model."
    )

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

    reason: tuple[str, ...] = setting((), "Only dead letters with this reason.", metavar="REASON")
    stage: Literal["rejected", "failed"] | None = setting(None, "Only those from this stage.")
    id: tuple[str, ...] = setting((), "Only those for this ticket.", metavar="ID")
    since: int | None = setting(
        None, "Only those from this time or age (2h) on.", metavar="TIME", parse=parse_time_ms
    )
    until: int | None = setting(
        None, "Only those written before this time or age.", metavar="TIME", parse=parse_time_ms
    )


class ListOptions(DlqOptions):
    """Count dead letters by reason, and show the newest."""

    limit: int | None = setting(
        None, f"Show the newest N. Default: {LETTERS_SHOWN}, or all with --json.", minimum=0
    )
    json: bool = setting(False, "Print a line of JSON for each.")


class ExportOptions(DlqOptions):
    """Save dead letters, to be fixed and sent again."""

    file: str = path(REQUIRED, "A new file. `-` is standard output.", positional=True)
    overwrite: bool = setting(False, OVERWRITE_HELP)


class ReplayOptions(DlqOptions):
    """Publish the original records again, once each, unless a newer version has come."""

    settings = (*DlqOptions.settings, "output_topic", *DECODING_SETTINGS)

    to: str = setting(REQUIRED, "Where to publish them.", metavar="TOPIC", parse=topic_name)
    dry_run: bool = setting(False, "Count, and write nothing.")
    max_replays: int = setting(3, "Refuse a ticket that has come back this often.", minimum=1)
    again: bool = setting(False, "Also send what was replayed before.")


class DoctorOptions(Options):
    """Check a deployment's settings, and say how to fix them.

    ticket-worker doctor
    ticket-worker doctor --config worker.toml --replicas 4 --device cuda
    ticket-worker doctor --brokers kafka:9093 --kafka-config client.properties --skip-model
    """

    settings = _WORKER_SETTINGS

    replicas: int | None = setting(
        None, "The workers that you mean to run. Default: those that run now.", minimum=1
    )
    skip_model: bool = setting(False, "Check only Kafka.")
    json: bool = setting(False, "Print a JSON object for each check.")


class StatusOptions(Options):
    """Show the group's workers, lag and time to drain.

    ticket-worker status
    ticket-worker status --group relabel-march --interval-s 10
    ticket-worker status --json | jq .lag
    """

    settings = (*CONNECTION_SETTINGS, "group", "input_topic")

    interval_s: float = setting(2.0, "Measure the rates over this long.", minimum=0.1, maximum=3600)
    json: bool = setting(False, "Print one JSON object.")


class TuneOptions(Options):
    """Measure this device, and save a profile.

    ticket-worker tune --out cpu.json
    ticket-worker tune --device cuda --sample tickets.jsonl --out gpu.json
    ticket-worker run --profile cpu.json --latency-budget-ms 500
    """

    settings = (*settings_of(ModelSettings), "id_field", *TEXT_SETTINGS, *FILE_SETTINGS)

    out: str = path("profile.json", "Where to save the profile.")
    sample: str | None = path(
        None, "Tickets like yours to measure with; none of their text is saved. Default: built in."
    )
    overwrite: bool = setting(False, OVERWRITE_HELP)


class RecordOptions(Options):
    """Save a topic's arrival times and token lengths, with no text.

    ticket-worker record --out day.json
    ticket-worker record --start-from 2026-03-02T00:00:00Z --until 2026-03-03T00:00:00Z
    """

    settings = (*CONNECTION_SETTINGS, *DECODING_SETTINGS, *_TOKEN_SETTINGS, "input_topic", "group")

    out: str = path("trace.json", "Where to save it.")
    start_from: str | int = setting(
        "24h", "Where to start. A time may be an age.", metavar="earliest|TIME", parse=_past
    )
    until: str | int = setting("end", "Where to stop.", metavar="end|TIME", parse=parse_end)
    overwrite: bool = setting(False, OVERWRITE_HELP)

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

    file: str = path(
        REQUIRED,
        "A trace from `record`; or, with --sample, a table of counts per minute.",
        positional=True,
    )
    out: str | None = path(None, "Save the settings as TOML, for `run --config`.")
    sample: str | None = path(None, "Tickets whose lengths go with the counts.")
    time_field: str | None = setting(None, f"The counts' times. Default: {TIME_FIELD}.")
    count_field: str | None = setting(None, f"The counts. Default: {COUNT_FIELD}.")
    decimal_mark: Literal["point", "comma"] | None = setting(
        None, "The counts' decimal mark, where 12.345 could be read both ways."
    )
    profile: tuple[str, ...] = path(REQUIRED, "From `tune`.")
    price_per_hour: tuple[float, ...] = setting(
        REQUIRED,
        "What one replica costs, in any currency. Give one for each --profile, in order.",
        minimum=1e-9,
        maximum=10**9,
    )
    scale: float = setting(1.0, "Multiply the load by this.", minimum=1e-9, maximum=10**6)
    # Above the default, a slightly slower machine queues far longer.
    max_utilisation: float = setting(0.7, "Of any replica.", minimum=0.05, maximum=0.95)
    min_replicas: int = setting(1, "Never run fewer.", minimum=1, maximum=10_000)
    startup_s: float = setting(
        120, "A new replica is paid this long unused.", minimum=0, maximum=3600
    )
    replay_tickets: int = setting(
        1_100_000, "Past this, replay pieces.", minimum=10_000, maximum=10**8
    )
    partitions: int | None = setting(
        None, "The topic's partitions. Default: what the plan needs.", minimum=1, maximum=100_000
    )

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

    shell: Literal["bash", "zsh", "tcsh", "fish", "powershell"] = setting(
        REQUIRED, "The shell.", positional=True
    )
