"""`report` in words, tables and charts."""

from collections.abc import Iterator
from functools import partial
from operator import itemgetter

import numpy as np

from worker.config.commands import ReportOptions
from worker.config.settings import Settings
from worker.files.output import check_output, temporary_database
from worker.reports.blocks import (
    MARK,
    Axes,
    Block,
    Chart,
    Report,
    Table,
    one_line,
    tabulate,
    write_page,
)
from worker.reports.figures import Survey

_MOST_CLASSES = 25
_MOST_MODELS_IN_DETAIL = 3
_WIDE = (9.6, 3.2)  # inches
_COLOURS = ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9")  # C7 is grey, as the rest are
_GREY = "#c8cfd8"
_MOST_TICKS = 7
_AGREEMENT = ("agreement", "known_wrong_share")
_BASES = {
    "marks": "Groups of like tickets that surged, then groups that the worker marked unfamiliar.",
    "model": "Groups of like tickets that surged, then groups that --model finds unfamiliar.",
    "growth": (
        "Groups of like tickets that surged. No label is marked unfamiliar: a trained --model, or "
        "the worker's --review-on unfamiliar, finds more."
    ),
    None: "They were not looked for.",
}


def build_report(options: ReportOptions, settings: Settings) -> Report:
    """What `report --json` prints. It also writes the page."""
    check_output(options.page, settings.files, overwrite=options.overwrite, mark=MARK)
    with temporary_database() as database:
        report = Survey(options, settings, database).figures()
    if options.page:
        title, is_private = f"Report on {report['topic']}", bool(report["emerging_topics"])
        write_page(options.page, title, traffic_blocks(report), quotes_tickets=is_private)
    return report


def traffic_blocks(report: Report) -> Iterator[Block]:
    yield _summary(report)
    yield from report["notes"]
    if not (tickets := report["tickets"]):
        return
    review, surges = report["review"], sum(bool(t["started"]) for t in report["emerging_topics"])
    yield {
        "Tickets": f"{tickets:,}",
        "For review": f"{review['share']:.1%}",
        "With a correction": f"{report['corrections']['matched']:,}",
        "Surges": str(surges) if report["emerging_basis"] else "-",
    }
    yield from _emerging(report)
    yield _label_mix(report)
    yield Chart("Labels over time", partial(_draw_mix, report), _WIDE)
    rows = [
        [why, f"{count:,}", f"{count / tickets:.1%}"] for why, count in review["reasons"].items()
    ]
    note = f"{review['tickets']:,} of {tickets:,} tickets."
    yield Table("For review", note, ["Reason", "Tickets", "Share"], rows)
    if review["tickets"]:
        yield Chart("Share for review over time", partial(_draw_review, report), _WIDE)
    yield from _agreement(report)


def _summary(report: Report) -> str:
    span, left_out = report["span"], report["left_out"]
    if not report["tickets"]:
        return f"{report['topic']} has no labels in that span."
    text = f"Labels in {report['topic']}, for tickets from {span['first']} to {span['last']}."
    if left_out["superseded"] or left_out["deleted"]:
        text += (
            f" Left out: {left_out['superseded']:,} repeated or replaced, and "
            f"{left_out['deleted']:,} of deleted tickets."
        )
    return text


def _label_mix(report: Report) -> Table:
    labels = report["labels"]
    # A small class that moved says more than a large one that did not.
    shown = sorted(labels, key=lambda row: not row["moved"])[:_MOST_CLASSES]
    rows = [row | {"way": ""} for row in labels if row in shown]
    for row in filter(itemgetter("moved"), rows):
        row["way"] = "up" if row["later_share"] > row["earlier_share"] else "down"
    note = (
        f"Half of the tickets are earlier than {report['span']['middle']}, and half later. A "
        f"label has moved if they differ by more than chance.{_cut(labels)}"
    )
    columns = {"Label": "label", "Tickets": "tickets:,", "Share": "share:.1%"}
    columns |= {"Earlier": "earlier_share:.1%", "Later": "later_share:.1%"}
    columns |= {"For review": "review_share:.1%", "Moved": "way"}
    return tabulate("Mix of labels", note, rows, columns)


def _agreement(report: Report) -> Iterator[Table]:
    corrections, models = report["corrections"], report["models"]
    matched, in_force = corrections["matched"], corrections["in_force"]
    note = f"{matched:,} of {in_force:,} corrections are of these tickets."
    if matched:
        note += f" {corrections['caveat']}"
    if late := sum(model["labelled_after_correction"] for model in models):
        note += f" {late:,} labels came after their correction, which their model may have learned."
    parts = [(m, head, part) for m in models for head, part in [("", m), *m["heads"].items()]]
    rows = [
        [
            model["digest"],
            model["name"] + (head and f": {head}"),
            f"{model['tickets']:,}",
            f"{part['corrections']:,}",
            *(f"{part[key]:.1%}" if part["corrections"] else "-" for key in _AGREEMENT),
        ]
        for model, head, part in parts
    ]
    header = ["Digest", "Model", "Tickets", "Corrections", "Agreement", "Known wrong"]
    yield Table("Agreement with corrections", note, header, rows)
    in_detail = [m for m in models if m["corrections"] or m["heads"]][:_MOST_MODELS_IN_DETAIL]
    for model, head, part in parts:
        if model in in_detail:
            yield from _mistakes(model["digest"] + (head and f", {head}"), part)


def _mistakes(owner: str, part: Report) -> Iterator[Table]:
    if classes := part["classes"]:
        note = f"Corrections to the class, and labels of it that were overruled.{_cut(classes)}"
        columns = {"Class": "label", "Corrections": "corrections:,"}
        columns |= {"Agreement": "agreement:.1%", "Overruled": "given_wrongly:,"}
        yield tabulate(f"By class: {owner}", note, classes[:_MOST_CLASSES], columns)
    if confusions := part["confusions"]:
        columns = {"Given": "given", "Corrected to": "correct", "Tickets": "tickets:,"}
        yield tabulate(f"Worst confusions: {owner}", "", confusions, columns)


def _emerging(report: Report) -> Iterator[Table]:
    topics = [topic | {"number": n} for n, topic in enumerate(report["emerging_topics"], 1)]
    note = _BASES[report["emerging_basis"]]
    if report["emerging_basis"] and not topics:
        note += " There are none."
    for topic in filter(itemgetter("started"), topics):
        topic["trend"] += f", began {topic['started'][:16].replace('T', ' ')} UTC"
    columns = {"": "number", "Keywords": "words", "Tickets": "tickets:,", "Later half": "later:,"}
    columns |= {"Trend": "trend", "Labelled as": "labelled_as"}
    yield tabulate("Emerging topics", note, topics, columns)
    if examples := [[str(t["number"]), text] for t in topics for text in t.get("examples", ())]:
        yield Table("Their most typical tickets", "", ["", "Text"], examples)


def _cut(classes: list[Report]) -> str:
    return f" --json has all {len(classes):,} classes." if len(classes) > _MOST_CLASSES else ""


def _draw_mix(report: Report, axes: Axes) -> None:
    periods = report["timeline"]["periods"]
    places, below = np.arange(len(periods)), np.zeros(len(periods))
    chosen = sorted(report["labels"], key=lambda row: not row["moved"])
    bars, names = [], []
    for row, colour in zip(chosen, _COLOURS, strict=False):
        counts = [period["labels"].get(row["label"], 0) for period in periods]
        bars.append(axes.bar(places, counts, bottom=below, color=colour))
        # matplotlib hides a name that starts with an underscore.
        names.append(" " + one_line(row["label"], 28))
        below = below + counts
    if more := len(chosen) - len(bars):
        rest = [period["tickets"] for period in periods] - below
        bars.append(axes.bar(places, rest, bottom=below, color=_GREY))
        names.append(f" {more:,} more")
    axes.legend(bars[::-1], names[::-1], loc="upper left", bbox_to_anchor=(1, 1))
    axes.locator_params("y", integer=True)
    axes.set(ylabel="Tickets")
    _label_periods(report, axes)


def _draw_review(report: Report, axes: Axes) -> None:
    shares = [p["needs_review"] / (p["tickets"] or np.nan) for p in report["timeline"]["periods"]]
    axes.plot(shares, marker="o")
    axes.set(ylabel="For review", ylim=(0, 1.1 * np.nanmax(shares)))
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.grid(axis="y", alpha=0.25)
    _label_periods(report, axes)


def _label_periods(report: Report, axes: Axes) -> None:
    periods, period_s = report["timeline"]["periods"], report["timeline"]["period_s"]
    length = 10 if period_s >= 86_400 else 16 if period_s >= 60 else 19  # of an ISO time
    places = range(0, len(periods), -(-len(periods) // _MOST_TICKS))
    axes.set_xticks(places, [periods[n]["start"][:length].replace("T", "\n") for n in places])
    axes.set(xlabel="Start of each period, UTC", xlim=(-1, len(periods)))
