"""What commands show: a report's blocks, on a terminal or as a page, and the progress of long work.

Users' text stays text. A page is one file, with inline SVG charts, no script and no request.
"""

import contextlib
import io
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import rich.table
from markupsafe import Markup
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from worker.files.output import writing
from worker.progress import Listener, begin, listener

if TYPE_CHECKING:  # matplotlib is slow to import
    from matplotlib.axes import Axes as Axes
else:
    Axes = Any

Report: TypeAlias = dict[str, Any]  # as --json prints it, or a part of that
_NUMBER = re.compile(r"[-+]?[\d,.]+ ?[%×*a-z]{0,2}|-")


class Part(NamedTuple):
    """Starts one of several like parts."""

    title: str


class Table(NamedTuple):
    title: str
    note: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]  # a page takes a cell of `Markup` as it is
    page_only: bool = False

    def holds_numbers(self, column: int) -> bool:
        return all(_NUMBER.fullmatch(row[column]) for row in self.rows)


class Chart(NamedTuple):
    """Only a page shows it. With a title, it starts a section."""

    description: str  # for screen readers
    draw: Callable[[Axes], None]
    inches: tuple[float, float] = (4.9, 3.6)
    title: str = ""
    note: str = ""


# A string is a paragraph, and a dict holds headline figures by name.
Block: TypeAlias = str | dict[str, str] | Part | Table | Chart


def tabulate(
    title: str, note: str, items: Iterable[Mapping[str, Any]], columns: Mapping[str, str]
) -> Table:
    """A row for each item. `columns` gives each header's key and format, as in `share:.1%`."""
    fields = [field.partition(":")[::2] for field in columns.values()]
    rows = [[_cell(item[key], spec) for key, spec in fields] for item in items]
    return Table(title, note, list(columns), rows)


def _cell(value: object, spec: str) -> str:
    if isinstance(value, list):
        return ", ".join(value) or "(none)"
    if isinstance(value, str):
        return value
    return "-" if value is None else format(value, spec)


_CONTROL = re.compile(r"[\s\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]+")
_UNWRAPPED_NAME = 24  # characters
_LOG_EVERY_S = 30


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup, so that `[red]` in a ticket stays text."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def one_line(text: str, width: int = 200) -> str:
    """Text on one line, without the control characters that could drive a terminal."""
    line = _CONTROL.sub(" ", text[: width * 4]).strip()
    return line if len(line) <= width else line[: width - 1] + "…"


def print_blocks(blocks: Iterable[Block]) -> None:
    output, follows_a_table = console(), False
    for block in blocks:
        match block:
            case str():
                output.print("\n" * follows_a_table + one_line(block, 1000))
                follows_a_table = False
            case Part(title):
                output.print(f"\n{one_line(title)}", style="bold underline")
                follows_a_table = False
            case dict():
                for name, figure in block.items():
                    output.print(f"  {name:<22} {figure:>9}", style="bold")
            case Table(page_only=False):
                _print_table(output, block)
                follows_a_table = True


def _print_table(output: Console, table: Table) -> None:
    output.print(f"\n{one_line(table.title)}", style="bold")
    if table.note:
        output.print(one_line(table.note, 1000))
    grid = rich.table.Table(box=None, pad_edge=False)
    for column, name in enumerate(table.header):
        is_number = table.holds_numbers(column)
        is_short_name = not column and all(len(row[0]) <= _UNWRAPPED_NAME for row in table.rows)
        grid.add_column(
            name, justify="right" if is_number else "left", overflow="fold", no_wrap=is_short_name
        )
    for row in table.rows:
        grid.add_row(*(one_line(cell, 400) for cell in row))
    if table.rows:
        output.print(grid)


def progress() -> Progress:
    """A progress bar that shows on a terminal only, and leaves standard output alone."""
    errors = console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.completed:,.0f}"),
        TimeElapsedColumn(),
        console=errors,
        transient=True,
        redirect_stdout=False,
        disable=not errors.is_terminal,
    )


class _OnTerminal(Listener):
    """Without one, a long stage says now and then how far it has got."""

    def __init__(self, bar: Progress) -> None:
        self._bar = bar

    def begin(self, stage: str, total: float | None) -> None:
        self._bar.add_task(one_line(stage), total=total)  # it may hold a model's name
        self._logged_s = time.monotonic()

    def advance(self, amount: int) -> None:
        if not self._bar.tasks or (task := self._bar.tasks[-1]).finished:
            return
        self._bar.advance(task.id, amount)
        if self._bar.disable and task.total and time.monotonic() - self._logged_s >= _LOG_EVERY_S:
            self._logged_s, share = time.monotonic(), task.completed / task.total
            left_s = (task.elapsed or 0) * (1 - share) / share
            self.warn(f"{task.description}: {share:.0%}, about {left_s:,.0f} s left.")

    def warn(self, line: str) -> None:
        print(one_line(line, 1000), file=sys.stderr)


@contextlib.contextmanager
def showing_progress(stage: str | None = None, total: float | None = None) -> Iterator[None]:
    """Of the stages that begin within the block, and of this one."""
    with progress() as bar:
        token = listener.set(_OnTerminal(bar))
        try:
            if stage:
                begin(stage, total)
            yield
        finally:
            listener.reset(token)


def review_note(reasons: Sequence[str]) -> str:
    """A label from release 0.1.0 gives no reasons."""
    words = one_line(", ".join(reasons).replace("_", " "), 60)
    return f"needs review ({words})" if words else "needs review"


# By which `check_output` knows a page of ours.
MARK = b"default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_CHART_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # the browser draws the text, so every script shows
    "svg.hashsalt": "ticket-worker",  # the same figures give the same bytes
    "text.parse_math": False,  # `$5 or $6` is not a formula
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])
_PAGE = Markup("""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<title>{title}</title>
<style>{style}</style>
<h1>{title}</h1>
{body}
</html>
""")
_STYLE = Markup("""
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
  max-width: 64rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h1 { font-size: 1.6rem; } h2 { font-size: 1.15rem; margin: 2.2rem 0 .4rem; }
dl { display: flex; flex-wrap: wrap; gap: .75rem; }
dl div { flex: 1 1 8rem; background: #f1f5f9; border-radius: 6px; padding: .6rem .9rem; }
dt { color: #4b5868; font-size: .85rem; } dd { margin: 0; font-size: 1.5rem; font-weight: 600; }
figure { display: inline-block; margin: .5rem 1rem .5rem 0; max-width: 100%; }
svg { max-width: 100%; height: auto; }
.table { overflow-x: auto; } table { border-collapse: collapse; margin: .5rem 0; }
th, td { text-align: left; vertical-align: top; padding: .25rem .9rem .25rem 0;
  border-bottom: 1px solid #dde3ea; unicode-bidi: isolate; max-width: 36rem; }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
""")


def write_page(
    path: str | Path, title: str, blocks: Iterable[Block], *, quotes_tickets: bool = False
) -> None:
    body = Markup("\n").join(part for block in blocks for part in _html(block))
    with writing(path, private=quotes_tickets) as file:
        file.write(_PAGE.format(title=title, style=_STYLE, body=body).encode(errors="replace"))


def _html(block: Block) -> Iterator[Markup]:
    match block:
        case str():
            yield Markup("<p>{}</p>").format(one_line(block, 1000))
        case Part(title):
            yield Markup("<hr>\n<h1>{}</h1>").format(title)
        case dict():
            card = Markup("<div><dt>{}</dt><dd>{}</dd></div>")
            yield Markup("<dl>{}</dl>").format(
                Markup().join(card.format(*p) for p in block.items())
            )
        case Table() | Chart():
            if block.title:
                yield Markup("<h2>{}</h2>").format(one_line(block.title))
            if block.note:
                yield from _html(block.note)
            if isinstance(block, Chart):
                yield _figure(block)
            elif block.rows:
                yield _grid(block)


def _grid(table: Table) -> Markup:
    """Columns of numbers are set to the right."""
    kinds = ["number" if table.holds_numbers(i) else "text" for i in range(len(table.header))]

    def line(tag: str, cells: Sequence[str]) -> Markup:
        cell = Markup('<{0} class="{1}">{2}</{0}>')
        texts = (text if isinstance(text, Markup) else one_line(text, 400) for text in cells)
        filled = (cell.format(tag, *pair) for pair in zip(kinds, texts, strict=True))
        return Markup("<tr>{}</tr>\n").format(Markup().join(filled))

    lines = Markup().join([line("th", table.header), *(line("td", row) for row in table.rows)])
    return Markup('<div class="table"><table>{}</table></div>').format(lines)


def _figure(chart: Chart) -> Markup:
    import matplotlib  # slow to import
    from matplotlib.figure import Figure

    output = io.StringIO()
    with matplotlib.rc_context(_CHART_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=chart.inches, layout="constrained")
        chart.draw(figure.add_subplot())
        figure.savefig(output, format="svg", metadata=_NO_METADATA)
    svg = Markup("<svg" + output.getvalue().partition("<svg")[2])  # matplotlib escapes its text
    return Markup('<figure role="img" aria-label="{}">{}</figure>').format(chart.description, svg)
