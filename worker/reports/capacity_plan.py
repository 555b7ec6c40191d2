"""A plan as JSON, as a config file, and in words, tables and charts."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from worker.capacity.planner import Hour, Offer, Option, Plan, ReplicaCapacity
from worker.config.settings import CLEANING_SETTINGS, ENGINES
from worker.reports.blocks import Axes, Block, Chart, Report, Table, tabulate

_BUDGETS_SHOWN = 2


def as_json(plan: Plan) -> Report:
    return {
        "latency_budget_ms": plan.budget_ms,
        "tickets": round(plan.tickets),
        "mean_tokens": float(plan.day.lengths.mean()),
        "lag_threshold": plan.lag_threshold,
        "plan": _option(plan, plan.chosen),
        "baselines": [_option(plan, option) for option in plan.baselines],
        "other_profiles": [_option(plan, option) for option in plan.other_profiles],
        "settings_tried": [_capacity(capacity) for capacity in plan.tried],
        "notes": [{"kind": kind, "text": text} for kind, text in plan.notes()],
    }


def as_config(plan: Plan) -> str:
    """All that the plan rests on, for `run --config`."""
    subject, settings = plan.chosen.offer.profile.subject, plan.settings
    values = {
        "model": settings.model.model,
        "max_ticket_tokens": settings.model.max_ticket_tokens,
        **{name: getattr(settings.model, name) for name in CLEANING_SETTINGS},
        # A profile names its model only by this, so without it the file could run another.
        "expect_digest": subject.digest,
        # Other names belong to an engine that `auto` fell back to, or to a user's own.
        "engine": subject.engine if subject.engine in ENGINES else None,
        "device": subject.device,
        "threads": subject.threads,
        "processes": plan.chosen.processes,
        "guarantee": settings.run.guarantee,
        "commit_interval_ms": settings.run.commit_interval_ms,
        "delivery_ms": settings.batching.delivery_ms,
        "latency_budget_ms": plan.budget_ms,
        **({} if subject.batches_itself else plan.chosen.capacity.limits.as_settings()),
        "topic_partitions": min(10_000, plan.chosen.partitions),
    }
    lines = [
        f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in values.items() if v is not None
    ]
    about = f"# From `ticket-worker plan`, for {json.dumps(plan.chosen.offer.profile.name)}."
    if subject.engine not in ENGINES:
        about += "\n# Add the `engine` that the profile was taken with."
    return "\n".join([about, *lines, ""])


def plan_blocks(plan: Plan) -> Iterator[Block]:
    day, chosen = plan.day, plan.chosen
    limits, peak_per_s = chosen.capacity.limits, max(map(day.peak_per_s, day.hours))
    yield (
        f"{plan.tickets:,.0f} tickets of {day.lengths.mean():.0f} tokens on average, over "
        f"{len(day.per_second) / 3600:.3g} h, with a peak of {peak_per_s:,.1f} a second. The "
        f"cheapest way to a p99 of {plan.budget_ms:g} ms is {chosen.offer.profile.name} "
        f"({chosen.offer.source}), with batches of up to {limits.max_batch_size} tickets or "
        f"{limits.max_batch_tokens} tokens and a wait of {limits.max_wait_ms:g} ms."
    )
    fewest = min(hour.replicas for hour in chosen.hours)
    yield {
        "Cost per 1,000 tickets": _price(1000 * chosen.cost / plan.tickets),
        "p99": f"{chosen.p99_ms:,.0f} ms",
        "Replicas": " to ".join(map(str, dict.fromkeys([fewest, chosen.peak_replicas]))),
        "Processes a replica": str(chosen.processes),
        "Partitions": str(chosen.partitions),
        "Lag threshold": f"{plan.lag_threshold:,}",
    }
    yield from (text for _, text in plan.notes())
    yield _comparison(plan)
    title = "The day's load and its replicas"
    yield Chart("Tickets a second and replicas by hour", partial(_day, plan), (10, 3.4), title)
    yield Chart(
        "p99 against utilisation",
        partial(_by_utilisation, plan),
        title="Latency, against utilisation and cost",
        note="One replica under a steady load. The dot is the most that it is given.",
    )
    yield Chart("p99 against cost", partial(_by_cost, plan))
    title = "Measured throughput"
    note = "The engine alone, with every stream busy. A ring marks the knee."
    for option in (chosen, *plan.other_profiles):
        draw = partial(_throughput, option.offer)
        yield Chart(f"Throughput for {option.offer.source}", draw, title=title, note=note)
        title = note = ""
    yield _settings_tried(plan)
    columns = {
        "Hour": "start",
        "Tickets": "tickets:,",
        "Peak a second": "peak_per_s:,.1f",
        "Replicas": "replicas",
        "p99 ms": "p99_ms:,.0f",
        "Mean batch": "mean_batch_size:.1f",
    }
    yield tabulate("Replicas by hour", "", (_hour(plan, hour) for hour in chosen.hours), columns)


def _comparison(plan: Plan) -> Table:
    options = [_option(plan, option) for option in _options(plan)]
    columns = {
        "Settings": "name",
        "Tickets/s a replica": "within_budget_per_s:,.0f",
        "p99 ms": "p99_ms:,.0f",
        "Peak replicas": "peak_replicas",
        "Device hours": "device_hours:,.1f",
        "Cost per 1,000": "price",
        "Hours if held at peak": "device_hours_at_peak:,.1f",
    }
    priced = (option | {"price": _price(option["cost_per_1000"])} for option in options)
    return tabulate("Scaled by the hour", "", priced, columns)


def _settings_tried(plan: Plan) -> Table:
    rows = [
        [
            *(f"{value:,.0f}" for value in capacity.limits.as_settings().values()),
            f"{capacity.max_per_s:,.0f}",
            f"{capacity.safe_per_s:,.0f}" if capacity.safe_per_s else "-",
            f"{capacity.p99_ms:,.0f}",
            "chosen" if capacity is plan.chosen.capacity else "",
        ]
        for capacity in plan.tried
    ]
    header = ["Size", "Tokens", "Wait ms", "Tickets/s, backlog", "Tickets/s, in budget", "p99 ms"]
    return Table("Settings tried, on one replica", "", [*header, ""], rows, page_only=True)


def _option(plan: Plan, option: Option) -> Report:
    return {
        "name": option.name,
        "profile": option.offer.source,
        "subject": dataclasses.asdict(option.offer.profile.subject),
        "price_per_hour": option.offer.price_per_hour,
        **_capacity(option.capacity),
        "meets_budget": option.meets_budget,
        "p99_ms": option.p99_ms,
        "partitions": option.partitions,
        "processes": option.processes,
        "peak_replicas": option.peak_replicas,
        "device_hours": option.device_hours,
        "device_hours_at_peak": option.device_hours_at_peak,
        "cost": option.cost,
        "cost_per_1000": 1000 * option.cost / plan.tickets,
        "p99_by_utilisation": [{"utilisation": u, "p99_ms": ms} for u, ms in option.curve],
        "hours": [_hour(plan, hour) for hour in option.hours],
    }


def _capacity(capacity: ReplicaCapacity) -> Report:
    return {
        "settings": capacity.limits.as_settings(),
        "capacity_per_s": capacity.max_per_s,
        "within_budget_per_s": capacity.safe_per_s,
        "p99_ms": capacity.p99_ms,
    }


def _hour(plan: Plan, hour: Hour) -> Report:
    replayed, batches = len(hour.replay.latencies_s), hour.replay.batches
    return {
        "start": plan.day.clock(hour.span.start_s),
        "tickets": round(plan.day.tickets(hour.span)),
        "peak_per_s": plan.day.peak_per_s(hour.span),
        "replicas": hour.replicas,
        "replayed": replayed,
        "p99_ms": hour.replay.p99_ms if replayed else None,
        "mean_batch_size": hour.replay.batched / batches if batches else None,
    }


def _price(amount: float) -> str:
    """Three significant digits, with no exponent."""
    exponent = int(f"{amount:e}".partition("e")[2])
    return f"{amount:,.{max(2, 2 - exponent)}f}"


def _day(plan: Plan, axes: Axes) -> None:
    day, hours = plan.day, plan.chosen.hours
    per_minute = day.per_second.reshape(-1, 60).mean(axis=1)
    edges = [0, *(hour.span.end_s / 3600 for hour in hours)]
    minutes = np.arange(len(per_minute) + 1) / 60
    load = axes.stairs(per_minute, minutes, fill=True, color="#c9d6e4", label="load")
    axes.set(ylabel="tickets a second", xlim=(0, edges[-1]))
    ticks = hours[:: max(1, len(hours) // 8)]
    axes.set_xticks([h.span.start_s / 3600 for h in ticks], [day.clock(h.span[0]) for h in ticks])
    right = axes.twinx()
    lines = [
        right.stairs(
            [hour.replicas for hour in option.hours],
            edges,
            baseline=None,
            color=f"C{number}",
            linestyle="--" if number else "-",
            linewidth=1.2 if number else 2.2,
            label=f"replicas: {option.name}",
        )
        for number, option in enumerate([plan.chosen, *plan.baselines])
    ]
    right.set(ylabel="replicas", ylim=(0, 1.05 * right.get_ylim()[1]))
    right.spines["right"].set_visible(True)
    right.locator_params("y", integer=True)
    right.legend(handles=[load, *lines], ncols=4, loc="lower left", bbox_to_anchor=(0, 1))


def _latency(plan: Plan, axes: Axes, place: Callable[[Option, float], float]) -> None:
    """Each option's p99, against what `place` makes of its utilisation."""
    for number, option in enumerate(_options(plan)):
        places = [place(option, load) for load, _ in option.curve]
        axes.plot(places, [ms for _, ms in option.curve], color=f"C{number}", label=option.name)
        if safe := option.capacity.safe_per_s / option.capacity.max_per_s:
            axes.plot(place(option, safe), option.capacity.p99_ms, "o", color=f"C{number}")
    axes.axhline(plan.budget_ms, color="#4b5868", linestyle=":", label="budget")
    axes.set(ylabel="p99, ms", ylim=(0, _BUDGETS_SHOWN * plan.budget_ms))
    axes.legend(loc="upper center")


def _by_utilisation(plan: Plan, axes: Axes) -> None:
    _latency(plan, axes, lambda _, load: load)
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.set(xlabel="utilisation", xlim=(0, 1))


def _by_cost(plan: Plan, axes: Axes) -> None:
    def cost(option: Option, load: float) -> float:
        return 1e6 * option.offer.price_per_hour / 3600 / (load * option.capacity.max_per_s)

    _latency(plan, axes, cost)
    axes.set(xlabel="cost per million tickets", xscale="log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.xaxis.get_major_locator().set_params(subs=(1, 2, 5))  # type: ignore[call-arg]


def _throughput(offer: Offer, axes: Axes) -> None:
    profile = offer.profile
    for length in profile.lengths:
        rates = {p.size: profile.tickets_per_s(p) for p in profile.points if p.length == length}
        [line] = axes.plot(list(rates), list(rates.values()), ".-", label=f"{length} tokens")
        knee = profile.knee_size(length)
        axes.plot(knee, rates[knee], "o", markersize=9, fillstyle="none", color=line.get_color())
    axes.set(title=offer.source, xlabel="batch size", ylabel="tickets a second", yscale="log")
    axes.set_xscale("log", base=2)
    axes.yaxis.get_major_locator().set_params(subs=(1, 2, 5))  # type: ignore[call-arg]
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.0f}")
        axis.set_minor_formatter("")
    axes.legend(loc="lower right")


def _options(plan: Plan) -> list[Option]:
    return [plan.chosen, *plan.baselines, *plan.other_profiles]
