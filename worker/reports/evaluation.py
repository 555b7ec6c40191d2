"""An evaluation in words, tables and charts."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from markupsafe import Markup

from worker.config.commands import EvalOptions
from worker.config.settings import Settings
from worker.files.output import check_output
from worker.models.locate import trained_fields
from worker.reports.blocks import (
    MARK,
    Axes,
    Block,
    Chart,
    Part,
    Report,
    Table,
    one_line,
    tabulate,
    write_page,
)
from worker.text.sensitive import masked
from worker.training import metrics
from worker.training.evaluate import Scored, assess
from worker.training.examples import LabelledFile

_MOVES_SHOWN = 15
_MAX_MATRIX_CLASSES = 30
_TICKETS_SHOWN = 50
_TEXT_CHARS = 300


def evaluate(options: EvalOptions, settings: Settings) -> Report:
    """What `eval --json` prints. It also writes the page."""
    own = trained_fields(settings.model)
    file = LabelledFile(options.file, settings.messages, options.named_label_fields, own)
    check_output(options.page, [file.name, *settings.files], overwrite=options.overwrite, mark=MARK)
    report, heads = assess(file, settings, options.against)
    if options.page:
        title = f"Evaluation of {report['model']['name']}"
        blocks = evaluation_blocks(report, heads, options.show_text)
        write_page(options.page, title, blocks, quotes_tickets=options.show_text)
    return report


def evaluation_blocks(
    report: Report, heads: Sequence[Scored] = (), show_text: bool = False
) -> Iterator[Block]:
    """With `heads`, also the charts and the single tickets."""
    yield _summary(report)
    # The first head's part is at the report's top level.
    for number, part in enumerate([report, *report.get("heads", {}).values()]):
        if "heads" in report or part["head"]:
            yield Part(f"Head: {part['head'] or part['label_field'] or 'label'}")
        yield from _of_head(part, heads[number] if heads else None, show_text)


def _of_head(report: Report, scored: Scored | None, show_text: bool) -> Iterator[Block]:
    yield _introduction(report)
    if "accuracy" in report:
        yield from _accuracy(report, scored)
    if "against" in report:
        yield _moves(report)
        if scored:
            yield _changed_tickets(scored, show_text)
    if scored and "accuracy" in report:
        yield _confident_mistakes(scored, show_text)


def _summary(report: Report) -> str:
    """Of the model, and of its heads together."""
    text = f"{_model(report['model'])} on {report['model']['engine']}."
    if (together := report.get("all_heads")) and together["tickets"]:
        text += (
            f" Every head is right for {together['accuracy']:.1%} of the {together['tickets']:,} "
            "tickets that have an answer for each."
        )
    return text


def _introduction(report: Report) -> str:
    text = f"{report['tickets']:,} tickets"
    text += (
        f", {report['truncated']:,} cut to the model's token limit." if report["truncated"] else "."
    )
    if "accuracy" in report:
        low, high = report["accuracy_interval"]
        text += f" The 95% interval of its accuracy is {low:.1%} to {high:.1%}."
        text += " A ticket is right when all its labels are." if report["multi_label"] else ""
    if row := report.get("threshold"):
        text += f" At a threshold of {row['min_confidence']:g}, {row['coverage']:.1%} pass"
        text += f", and {row['accuracy']:.1%} of those are right." if row["coverage"] else "."
    return text


def _accuracy(report: Report, scored: Scored | None) -> Iterator[Block]:
    figures = {"Accuracy": f"{report['accuracy']:.1%}", "Macro F1": f"{report['macro_f1']:.3f}"}
    yield figures | {"Calibration error": f"{report['ece']:.3f}"}
    if report["stages"]:
        columns = {"Stage": "stage", "Tickets": "tickets:,", "Accuracy": "accuracy:.1%"}
        columns |= {"With --no-cascade": "encoder_accuracy:.1%", "Calibration error": "ece:.3f"}
        yield tabulate("Stages", "Each on the tickets that it answers.", report["stages"], columns)
    # Only the first head's confidence sends a ticket to review.
    threshold = "Confidence" if report["head"] else "--min-confidence"
    if scored:
        yield Chart(
            "Reliability plot",
            partial(_draw_reliability, report),
            title="Can you trust its confidence?",
            note="Dots below the diagonal are overconfident, and a larger dot holds more tickets. "
            "The curve shows what each threshold trades.",
        )
        yield Chart("Coverage against accuracy", partial(_draw_coverage, scored.outcome, threshold))
        yield from _confusion_matrix(scored)
    scores = {"Precision": "precision:.3f", "Recall": "recall:.3f", "F1": "f1:.3f"}
    classes = sorted(report["classes"], key=lambda figures: figures["f1"])
    columns = {"Class": "label", "Tickets": "tickets:,", **scores}
    yield tabulate("Classes", "Weakest first.", classes, columns)
    worst = report["confusions"]
    columns = {"True": "label", "Given": "given", "Tickets": "tickets:,"}
    yield tabulate("Worst confusions", "" if worst else "None.", worst, columns)
    passing = "at or above each confidence" if report["head"] else "that would need no review"
    note = f"The share of tickets {passing}, and the accuracy among those."
    columns = {
        threshold: "min_confidence:g",
        "Coverage": "coverage:.1%",
        "Accuracy": "accuracy:.1%",
    }
    yield tabulate("Coverage against accuracy", note, report["coverage"], columns)


def _moves(report: Report) -> Table:
    against = report["against"]
    note = f"{against['changed']:,} of {against['compared']:,} labels would change"
    if "accuracy" in against:
        note += (
            f": {against['fixed']:,} fixed and {against['broken']:,} broken. Accuracy goes from "
            f"{against['accuracy']:.1%} to {report['accuracy']:.1%}"
        )
    title, moves = f"Against {_model(against['model'])}", against["moves"][:_MOVES_SHOWN]
    return tabulate(title, f"{note}.", moves, {"Old": "old", "New": "new", "Tickets": "tickets:,"})


def _draw_reliability(report: Report, axes: Axes) -> None:
    bins = report["reliability"]
    confidence, accuracy = ([b[key] for b in bins] for key in ("confidence", "accuracy"))
    sizes = [12 + 250 * (b["tickets"] / report["tickets"]) ** 0.5 for b in bins]
    axes.plot([0, 1], [0, 1], "--", color="grey", linewidth=1)
    axes.scatter(confidence, accuracy, sizes, alpha=0.75)
    axes.set(title="Reliability", xlabel="Confidence", ylabel="Accuracy")
    axes.yaxis.set_major_formatter("{x:.0%}")


def _draw_coverage(outcome: metrics.Graded, threshold_name: str, axes: Axes) -> None:
    thresholds = np.linspace(0, 1, 101).tolist()
    rows = list(metrics.coverage(outcome, thresholds))
    axes.plot(thresholds, [row["coverage"] for row in rows], label="Tickets at or above it")
    axes.plot(thresholds, [row["accuracy"] for row in rows], label="Accuracy among those")
    axes.set(title="Coverage", xlabel=threshold_name, xlim=(0, 1), ylim=(0, 1.02))
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.grid(alpha=0.25)
    axes.legend(loc="lower left")


def _confusion_matrix(scored: Scored) -> Iterator[Chart]:
    matrix = metrics.confusion_matrix(scored.outcome)
    mistakes = matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * matrix.diagonal()
    present = metrics.per_class(scored.outcome)
    shown = sorted(sorted(present, key=lambda index: -mistakes[index])[:_MAX_MATRIX_CLASSES])
    if not shown:
        return
    note = f"The {len(shown)} of {len(present)} classes with the most mistakes."
    names = [one_line(scored.labels[index], 32) for index in shown]
    side = 2.2 + 0.05 * max(map(len, names)) + 0.24 * len(shown)
    draw = partial(_draw_matrix, matrix[np.ix_(shown, shown)], names)
    title = "Confusion matrix"
    yield Chart(title, draw, (side, side), title, note if len(shown) < len(present) else "")


def _draw_matrix(counts: Any, names: list[str], axes: Axes) -> None:
    shade = np.sqrt(counts / counts.sum(axis=1, keepdims=True).clip(min=1))
    axes.imshow(shade, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    for row, column in np.argwhere(counts):
        colour = "white" if shade[row, column] > 0.6 else "black"
        count = str(counts[row, column])
        axes.text(column, row, count, ha="center", va="center", color=colour, fontsize=8)
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Given", ylabel="True")


def _confident_mistakes(scored: Scored, show_text: bool) -> Table:
    outcome = scored.outcome
    wrong = sorted(np.flatnonzero(~outcome.right).tolist(), key=lambda i: -outcome.confidence[i])
    shown = [
        {
            "line": scored.rows[index].line,
            "true": scored.names(outcome.truth[index]),
            "given": scored.given(index),
            "confidence": outcome.confidence[index],
            "text": show_text and _with_reasons(scored, index),
        }
        for index in wrong[:_TICKETS_SHOWN]
    ]
    note = f"{len(shown)} of {len(wrong):,}. Check these for wrong labels in the file."
    note += " The marked passages did most for the given label." * show_text
    columns = {"Line": "line", "True": "true", "Given": "given", "Confidence": "confidence:.2f"}
    return _quoting("Most confident mistakes", note, shown, columns, show_text)


def _with_reasons(scored: Scored, index: int) -> Markup:
    text = scored.rows[index].text
    wrongly_given = scored.outcome.given[index] & ~scored.outcome.truth[index]
    passages = next(scored.explain((text, name) for name in scored.names(wrongly_given)[:1]), [])
    pieces: list[str] = []
    shown, done, width = masked(text), 0, _TEXT_CHARS // 2 if passages else _TEXT_CHARS
    for passage in sorted(passages, key=lambda passage: passage.start):
        start = shown.index(passage.text, passage.start)
        marked = Markup("<mark>{}</mark>").format(one_line(passage.text, width))
        pieces += one_line(shown[done:start], width), marked
        done = start + len(passage.text)
    return Markup(" ").join([*pieces, one_line(shown[done:], width)])


def _changed_tickets(scored: Scored, show_text: bool) -> Table:
    changes, texts = scored.report["against"]["changes"], {r.record: r.text for r in scored.rows}
    shown = [
        change | {"text": one_line(masked(texts[change["record"]]), _TEXT_CHARS)}
        for change in changes[:_TICKETS_SHOWN]
    ]
    note = f"{len(shown)} of {len(changes):,}. --json lists them all."
    columns = {"Line": "line", "Old": "old", "New": "new"}
    return _quoting("Tickets that would change", note, shown, columns, show_text)


def _quoting(
    title: str, note: str, tickets: list[Report], columns: dict[str, str], show_text: bool
) -> Table:
    """Only on request is each ticket's `text` shown."""
    if not tickets:
        return Table(title, "None.", (), ())
    if show_text:
        return tabulate(title, note, tickets, columns | {"Text": "text"})
    return tabulate(title, f"{note} --show-text quotes them.", tickets, columns)


def _model(model: dict[str, str]) -> str:
    return f"{model['name']} ({model['digest']})"
