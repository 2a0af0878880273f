"""The capacity report."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import asdict

from throughput.analysis.planning import Plan, Planner, Plans
from throughput.records.layout import Layout
from throughput.reporting.context import opening_facts
from throughput.reporting.document import (
    Block,
    Bullets,
    Heading,
    Paragraph,
    Plot,
    Point,
    Series,
    Table,
    bulleted,
    tabulate,
)
from throughput.reporting.redaction import shareable
from throughput.reporting.run_report import in_words
from throughput.reporting.settings import settings
from throughput.stats import BETWEEN_RUN_DEVIATION
from throughput.units import duration, figure, known, plural, size, time_unit

_NOTABLE_TAKEN_SHARE = 0.1
_METHOD = (
    "A plan is start-up, where it was measured, plus whole waves of models × their latency, with "
    "an allowance for the spread of latencies. Models are divided evenly among the machines.",
    f"An interval is the run's own, widened for the {BETWEEN_RUN_DEVIATION:.0%} by which one run "
    "differs from another on a shared machine. With fewer than three repeats there is none.",
    "Cost is machines × time × price. It leaves out booting and minimum charges. Shipping the "
    "data is counted only for a run on a cluster, where transfers were measured.",
)


def plan_report(result: Plans, planners: Sequence[Planner], full: bool = False) -> Iterator[Block]:
    """The full report is for a file, and shows other numbers of machines too."""
    best = result.plans[0]
    yield Paragraph(_answer(result) + _interference(best), strong=True)
    yield _plans_table(result.plans)
    yield Bullets(result.warnings)
    if full:
        max_machines = min(result.models, max(8, 2 * max(plan.machines for plan in result.plans)))
        counts = {round(max_machines ** (step / 7)) for step in range(8)} | {
            p.machines for p in result.plans
        }
        curves = [[planner.on(count) for count in sorted(counts)] for planner in planners]
        if len(counts) > 1:
            yield Heading("Time and cost against machines")
            yield from _plots(curves, result.deadline_seconds)
            yield _plans_table(next(curve for curve in curves if curve[0].run == best.run), best)
        yield Heading("What was measured")
        yield from (opening_facts(shareable(planner.summary)) for planner in planners)
        yield from bulleted("Method", _METHOD)
    yield Heading(f"Settings for {best.layout}")
    summary = next(planner.summary for planner in planners if planner.summary.run == best.run)
    yield from settings(best, result.models, summary)


def plan_rows(result: Plans) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [
        asdict(plan) | {"variant": str(plan.variant)} for plan in result.plans
    ]
    for row in rows:
        row["seconds_low"], row["seconds_high"] = row.pop("seconds_interval") or (None, None)
    return rows


def _answer(result: Plans) -> str:
    plan, deadline = result.plans[0], result.deadline_seconds
    kind = f" like {plan.run}" if len(result.plans) > 1 else ""
    sentence = (
        f"{plural(result.models, 'model')} {'takes' if result.models == 1 else 'take'} about "
        f"{duration(plan.seconds)} on {plural(plan.machines, 'machine')}{kind} at {plan.layout} "
        f"({in_words(Layout.parse(plan.layout))})"
    )
    if plan.cost is not None:
        sentence += f", at a cost of {_money(plan.cost)}"
    sentence += "." if plan.measured else ". That layout was not measured: this is a forecast."
    if not deadline:
        return sentence
    if not plan.meets_deadline:
        return (
            f"No number of machines meets the deadline of {duration(deadline)}. At best, {sentence}"
        )
    sentence += f" That meets the deadline of {duration(deadline)}"
    if plan.seconds_interval and plan.seconds_interval[1] > deadline:
        return f"{sentence}, but not safely: it could take {duration(plan.seconds_interval[1])}."
    return f"{sentence}."


def _interference(plan: Plan) -> str:
    if not plan.taken_share or plan.taken_share < _NOTABLE_TAKEN_SHARE:
        return ""
    return (
        f" But other work took {plan.taken_share:.0%} of the CPUs' time while that was measured. "
        f"A quiet machine may need only {duration(plan.seconds * (1 - plan.taken_share))}; measure "
        "again on one."
    )


def _money(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 0.1 or not amount else figure(amount, 2)


def _plans_table(plans: Sequence[Plan], marked: Plan | None = None) -> Table:
    several = len({plan.run for plan in plans}) > 1
    verdicts = {True: "met", False: "missed", None: None}
    return tabulate(
        plans,
        {
            "run": lambda plan: plan.run if several else None,
            "machines": lambda plan: f"{plan.machines:,}",
            "layout": lambda plan: plan.layout + ("" if plan.measured else " (forecast)"),
            "time": lambda plan: duration(plan.seconds),
            "95% interval": lambda plan: (
                " – ".join(map(duration, plan.seconds_interval or ())) or None
            ),
            "of it shipping": lambda plan: known(plan.shipping_seconds, duration),
            "memory of each": lambda plan: known(plan.memory, size),
            "cost": lambda plan: known(plan.cost, _money),
            "per 1,000 models": lambda plan: known(plan.cost_per_1000_models, _money),
            "GPU kWh": lambda plan: known(plan.gpu_joules, lambda joules: figure(joules / 3.6e6)),
            "deadline": lambda plan: verdicts[plan.meets_deadline],
        },
        marked=next((plan for plan in plans if plan == marked), None),
    )


def _plots(curves: Sequence[Sequence[Plan]], deadline: float | None) -> Iterator[Plot]:
    scale, unit = time_unit(max(curve[0].seconds for curve in curves))
    max_machines = curves[0][-1].machines

    def time(plan: Plan) -> Point:
        low, high = plan.seconds_interval or (0, 0)
        return Point(
            plan.machines, plan.seconds / scale, (low / scale, high / scale) if low else None
        )

    times = [Series(curve[0].run, list(map(time, curve))) for curve in curves]
    if deadline:
        times.append(
            Series("deadline", [Point(n, deadline / scale) for n in (1, max_machines)], "guide")
        )
    is_wide = max_machines > 16
    yield Plot("Time against machines", "machines", f"time ({unit})", times, "", is_wide, is_wide)
    costs = [
        Series(curve[0].run, [Point(plan.machines, plan.cost or 0) for plan in curve])
        for curve in curves
        if curve[0].cost
    ]
    if costs:
        caption = "More machines cost more only through start-up and part-empty last waves."
        yield Plot("Cost against machines", "machines", "cost", costs, caption, log_x=is_wide)
