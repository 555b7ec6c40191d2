"""The results as a Markdown table and as a chart."""

from pathlib import Path
from typing import Any

_COLOURS = {"naive": "#b8bec7", "peer": "#7d8794", "ours": "#1f6feb"}


def title(row: dict[str, Any]) -> str:
    return f"{row['name']} ({row['engine']})" if row["role"] == "ours" else row["name"]


def speed(row: dict[str, Any]) -> float:
    return row["tickets_per_s"]["median"]


def ratios(rows: list[dict[str, Any]]) -> dict[str, float]:
    """Ours against the naive recipe, the fastest peer, and transformers at the same precision."""
    by_name = {row["name"]: row for row in rows}
    fastest = max((row for row in rows if row["role"] == "peer"), key=speed, default=None)
    return {
        f"{ours['name']} / {other['name']}": speed(ours) / speed(other)
        for ours in rows
        if ours["role"] == "ours"
        for other in (
            by_name.get("naive"),
            by_name.get(f"transformers-{ours['precision']}"),
            fastest,
        )
        if other
    }


def table(result: dict[str, Any]) -> str:
    lines = [
        f"{result['model']['name']}: {result['timed_tickets']} tickets a round, "
        f"{result['mean_tokens']:.0f} tokens on average\n",
        "| Engine | Tickets/s (range) | Of the library limit | Labels equal to fp32 "
        "| Score change from batch-mates |",
        "|---|--:|--:|--:|--:|",
    ]
    for row in result["engines"]:
        rate, limit = row["tickets_per_s"], row.get("limit_tickets_per_s")
        share = f"{speed(row) / limit:.0%}" if limit else ""
        lines.append(
            f"| {title(row)} | {speed(row):.1f} ({rate['min']:.1f} to {rate['max']:.1f}) | {share} "
            f"| {row['labels_equal_to_fp32']} of {row['scored_tickets']} "
            f"| {row['batch_mate_score_change']:.1g} |"
        )
    lines += ["", *(f"{name}: {ratio:.2f}" for name, ratio in result["ratios"].items())]
    lines += [f"Skipped {name}: {reason}." for name, reason in result["skipped"].items()]
    return "\n".join(lines) + "\n"


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    models, hardware = results["models"], results["hardware"]
    bars = sum(len(model["engines"]) for model in models)
    figure = Figure(figsize=(9, 0.3 * bars + 0.9 * len(models) + 0.3), layout="constrained")
    for axes, model in zip(figure.subplots(len(models), squeeze=False).flat, models, strict=True):
        _draw_model(axes, model)
    place = hardware.get("gpu") or f"{results['threads']} cores of {hardware['cpu']}"
    figure.supxlabel(f"Tickets a second, median and range, on {place}", fontsize=10)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "engines"}):
        figure.savefig(path, metadata={"Date": None})


def _draw_model(axes: Any, model: dict[str, Any]) -> None:
    rows = sorted(model["engines"], key=speed)
    rates = [row["tickets_per_s"] for row in rows]
    bars = axes.barh(
        [title(row) for row in rows],
        [speed(row) for row in rows],
        xerr=[[r["median"] - r["min"] for r in rates], [r["max"] - r["median"] for r in rates]],
        color=[_COLOURS[row["role"]] for row in rows],
    )
    notes = [
        f"{speed(row):,.1f}   {row['labels_equal_to_fp32']} of {row['scored_tickets']} labels kept"
        for row in rows
    ]
    axes.bar_label(bars, notes, padding=6, fontsize=9)
    axes.set_xlim(0, 1.45 * max(rate["max"] for rate in rates))
    axes.set_title(model["model"]["name"], loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
