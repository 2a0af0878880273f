"""The capacity report."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import asdict

from throughput.analysis.answers import in_words
from throughput.analysis.planning import Plan, Planner, Plans, WhatIf
from throughput.analysis.results import Summary
from throughput.records.layout import Layout
from throughput.reporting.context import describe_hardware, opening_facts
from throughput.reporting.document import (
    Answered,
    Block,
    Bullets,
    Heading,
    Plot,
    Point,
    Series,
    Table,
    bulleted,
    tabulate,
)
from throughput.reporting.redaction import shareable
from throughput.reporting.run_report import QUESTIONS
from throughput.reporting.settings import own_command, settings
from throughput.stats import BETWEEN_RUN_DEVIATION
from throughput.system import SYSTEM
from throughput.units import duration, figure, known, plural, size, span, time_unit

_NOTABLE_TAKEN_SHARE = 0.1
_MAX_DESCRIBED, _MAX_LISTED = 2, 20
_YES_OR_NO: dict[bool | None, str] = {True: "yes", False: "no"}
_METHOD = (
    "A plan is start-up, where it was measured, plus whole waves of models × their latency, with "
    "an allowance for the spread of latencies. Models are divided evenly among the machines.",
    f"An interval is the run's own, widened for the {BETWEEN_RUN_DEVIATION:.0%} by which one run "
    "differs from another on a shared machine. With fewer than three repeats there is none.",
    "Cost is machines × time × price. It leaves out booting and minimum charges. Shipping the "
    "data is counted only for a run on a cluster, where transfers were measured.",
)


def plan_report(result: Plans, planners: Sequence[Planner], full: bool = False) -> Iterator[Block]:
    """The full report is a page to send on. It adds the causes, and other numbers of machines."""
    best = result.plans[0]
    summary = next(planner.summary for planner in planners if planner.summary.run == best.run)
    is_missed = bool(result.deadline_seconds) and not best.meets_deadline
    text = _answer(result, summary) + _interference(best)
    yield Answered("What will it take?", text, verdict="limits" if is_missed else None)
    yield Answered("How sure is that?", *_certainty(result, summary))
    if result.what_if:
        yield _should_we_rent(result)
    yield from bulleted("Warnings", result.warnings)
    yield from (Heading("The plan"), _plans_table(result.plans, result.deadline_seconds))
    if len(planners) > 1:
        summaries = [planner.summary for planner in planners]
        yield Bullets([f"{own.run}: {describe_hardware(own) or 'not known'}." for own in summaries])
    if result.what_if:
        yield from (Heading("Machines that were not measured"), _what_if_table(result))
    if full and summary.answers:
        yield Heading("What limits the speed")
        yield from _causes(summary, best)
    if not is_missed:
        yield from _settings_section(result, summary, full)
    if full:
        yield from _other_counts(result, planners)
        yield Heading("What was measured, and how", folded=True)
        yield from (opening_facts(shareable(planner.summary)) for planner in planners)
        yield Bullets(_METHOD)


def _settings_section(result: Plans, summary: Summary, full: bool) -> Iterator[Block]:
    best = result.plans[0]
    yield Heading(f"Settings for {best.layout}")
    if not full and summary.measure and summary.measure.models_per_run:
        yield own_command(best, summary)  # It may hold secrets, so it is not for the page.
    first, *others = settings(best, result.models, summary)
    yield from (first, *others[:1])
    if others[1:]:
        yield from (Heading("Settings for other tools", folded=True), *others[1:])


def _causes(summary: Summary, plan: Plan) -> Iterator[Block]:
    own = (answers for answers in summary.variant_answers if answers.variant == plan.variant)
    answers = next(own, summary.answers)
    for name in ("oversubscription", "memory_bandwidth"):
        answer = getattr(answers, name)
        yield Answered(QUESTIONS[name], answer.text, answer.command, answer.verdict)


def _other_counts(result: Plans, planners: Sequence[Planner]) -> Iterator[Block]:
    best, deadline = result.plans[0], result.deadline_seconds
    largest = min(result.models, max(8, 2 * max(plan.machines for plan in result.plans)))
    counts = {round(largest ** (step / 7)) for step in range(8)}
    counts |= {plan.machines for plan in result.plans} | {best.safe_machines or 1}
    curves = [[planner.on(count) for count in sorted(counts)] for planner in planners]
    if len(counts) > 1:
        yield Heading("Time and cost with other numbers of machines", folded=True)
        yield from _plots(curves, deadline)
        own = next(curve for curve in curves if curve[0].run == best.run)
        yield _plans_table(own, deadline, marked=best.machines)


def plan_rows(result: Plans) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [
        asdict(plan) | {"variant": str(plan.variant)} for plan in result.plans
    ]
    for row in rows:
        for name in ("seconds", "cost"):
            row[f"{name}_low"], row[f"{name}_high"] = row.pop(f"{name}_interval") or (None, None)
    return rows


def _answer(result: Plans, summary: Summary) -> str:
    plan, deadline = result.plans[0], result.deadline_seconds
    kind = f" like {plan.run}" if len(result.plans) > 1 else ""
    text = (
        f"{plural(result.models, 'model')} {'takes' if result.models == 1 else 'take'} about "
        f"{_time(plan.seconds, deadline)} on {plural(plan.machines, 'machine')}{kind} at "
        f"{plan.layout} ({in_words(Layout.parse(plan.layout))})."
    )
    if plan.cost is not None:
        text += f" At {_money(plan.price_per_hour or 0)} an hour for each machine, that costs "
        text += f"{_money(plan.cost)} in the same currency."
    machine = f" Each machine has: {hardware}." if (hardware := describe_hardware(summary)) else ""
    if not deadline:
        return text + machine
    due = f"the deadline of {_time(deadline, plan.seconds)}"
    if not plan.meets_deadline:
        return (
            f"No number of machines meets {due}. At best, {text}{machine} To meet it, each model "
            "must be quicker: measure more threads for each, a GPU or a faster machine."
        )
    return f"{text} That is {1 - plan.seconds / deadline:.0%} under {due}.{machine}"


def _time(seconds: float, beside: float | None) -> str:
    """Write a duration with enough digits to tell it from the one that it stands beside."""
    for digits in range(2, 7):
        if not beside or beside == seconds or duration(seconds, digits) != duration(beside, digits):
            break
    return duration(seconds, digits)


def _certainty(result: Plans, summary: Summary) -> tuple[str, str | None, str | None]:
    """Return the text, a command that would make the plan surer, and a verdict for its colour."""
    plan, deadline = result.plans[0], result.deadline_seconds
    forecast = "" if plan.measured else "That layout or size was not measured: this is a forecast. "
    if summary.groups and summary.groups.lacks_all_rows:
        text = (
            "It will take longer. A sweep also trains a model of all rows, which was not timed, "
            "unless it has fallback = false. To count that, plan from a sweep of some groups."
        )
        words = ["throughput", "sweep", summary.experiment_file or "EXPERIMENT"]
        return text, SYSTEM.command_line([*words, "--layout", plan.layout]), "unclear"
    if not plan.seconds_interval:
        margin = (
            f", so a margin of {1 - plan.seconds / deadline:.0%} may not hold"
            if deadline and plan.meets_deadline
            else ""
        )
        text = (
            f"{forecast}Its certainty is unknown. The time rests on fewer than three measurements, "
            f"and runs on a shared machine often differ by {BETWEEN_RUN_DEVIATION:.0%}{margin}."
        )
        command = SYSTEM.command_line(
            [
                "throughput",
                "grid",
                summary.experiment_file or "EXPERIMENT",
                "--layout",
                plan.layout,
                "--repeats",
                "5",
            ]
        )
        return text, command if summary.measure else None, "unclear"
    low, high = plan.seconds_interval
    text = f"{forecast}The time is very likely from {duration(low)} to {_time(high, deadline)}"
    if plan.cost_interval:
        text += f", and the cost from {' to '.join(map(_money, plan.cost_interval))}"
    if not deadline or not plan.meets_deadline:
        return f"{text}.", None, None
    if high <= deadline:
        return f"{text}. So the deadline is safely met.", None, "does-not-limit"
    safe = (
        f"{plural(plan.safe_machines, 'machine')} would be"
        if plan.safe_machines
        else "No number of machines is"
    )
    return f"{text}. So the deadline is met, but not safely. {safe} safe.", None, "unclear"


def _should_we_rent(result: Plans) -> Block:
    machines = _cheapest_first(result.what_if)
    sentences = []
    if len(machines) > _MAX_DESCRIBED:
        sentences.append(f"Of the {len(machines):,} machines, {_name(machines[0])} looks best.")
        machines = machines[:1]
    sentences += (sentence for machine in machines for sentence in _what_if(machine, result))
    if not result.plans[0].price_per_hour:
        sentences.append("Give --price for the measured machine, to see where they break even.")
    sentences.append(
        "A best case is no forecast: it takes each core or card to be as fast as here, with no "
        "loss to memory or start-up. Real machines can be several times slower."
    )
    if result.what_if_command:
        sentences.append("To know, rent one, run this there, and give both runs to `plan`.")
    else:
        sentences.append("To know, measure both machines on the same experiment.")
    return Answered(
        "Should you rent another machine?", " ".join(sentences), result.what_if_command, "unclear"
    )


def _cheapest_first(machines: Sequence[WhatIf]) -> list[WhatIf]:
    """Those that lack the memory go last. Of the same cost, the fewest machines go first."""

    def order(machine: WhatIf) -> tuple[float, ...]:
        cost = math.inf if machine.best_case_cost is None else round(machine.best_case_cost, 2)
        return machine.fits_memory is False, cost, machine.best_case_seconds or math.inf

    return sorted(machines, key=order)


def _what_if(machine: WhatIf, result: Plans) -> Iterator[str]:
    name, seconds = _name(machine), machine.best_case_seconds
    if seconds is None:
        yield f"Nothing like {name} was measured, so there is no best case for that."
    else:
        cost = (
            "" if machine.best_case_cost is None else f" and cost {_money(machine.best_case_cost)}"
        )
        yield f"At the very best, {name} would take {duration(seconds)}{cost}."
    if machine.best_case_machines:
        yield f"The deadline needs at least {machine.best_case_machines:,} of those."
    if machine.fits_memory is False:
        yield "But it lacks the memory to keep all of its cores or cards busy."
    if even := machine.break_even_seconds_per_model:
        yield f"To be cheaper, it must take under {figure(even)} s a model."
        if seconds and seconds / result.models > even:
            yield "Even its best case does not, unless it is faster core for core."


def _name(machine: WhatIf) -> str:
    return machine.name or _size(machine)


def _size(machine: WhatIf) -> str:
    parts = ((machine.cores, "core"), (machine.gpus, "GPU"))
    return " and ".join(plural(count, noun) for count, noun in parts if count)


def _what_if_table(result: Plans) -> Table:
    machines = _cheapest_first(result.what_if)
    note = "These are bounds, each for one machine. Two vCPUs are taken to be one core."
    if len(machines) > _MAX_LISTED:
        note += f" They are the first {_MAX_LISTED} of {len(machines):,}; --json has all."
    return tabulate(
        machines[:_MAX_LISTED],
        {
            "machine": _name,
            "has": lambda row: _size(row) if row.name else None,
            "price an hour": lambda row: known(row.price, _money),
            "best case": lambda row: known(row.best_case_seconds, duration) or "unknown",
            "best-case cost": lambda row: known(row.best_case_cost, _money),
            "fewest machines": lambda row: known(row.best_case_machines, "{:,}".format),
            "enough memory": lambda row: _YES_OR_NO.get(row.fits_memory),
            "breaks even at": lambda row: known(
                row.break_even_seconds_per_model, lambda s: f"{figure(s)} s/model"
            ),
        },
        note=note,
    )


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


def _plans_table(plans: Sequence[Plan], deadline: float | None, marked: int | None = None) -> Table:
    def verdict(plan: Plan) -> str | None:
        if not deadline or not plan.meets_deadline:
            return "missed" if deadline else None
        if not plan.seconds_interval:
            return "unsure"
        return "safe" if plan.seconds_interval[1] <= deadline else "likely"

    several = len({plan.run for plan in plans}) > 1
    return tabulate(
        plans,
        {
            "run": lambda plan: plan.run if several else None,
            "machines": lambda plan: f"{plan.machines:,}",
            # A phone shows only the first few columns.
            "cost": lambda plan: known(plan.cost, _money),
            "time": lambda plan: _time(plan.seconds, deadline),
            "95% interval": lambda plan: (
                " – ".join(map(duration, plan.seconds_interval or ())) or None
            ),
            "layout": lambda plan: plan.layout + ("" if plan.measured else " (forecast)"),
            "of it shipping": lambda plan: known(plan.shipping_seconds, duration),
            "memory of each": lambda plan: known(plan.memory, size),
            "price an hour": lambda plan: known(plan.price_per_hour, _money),
            "cost, 95% interval": lambda plan: span(plan.cost_interval, _money),
            "per 1,000 models": lambda plan: known(plan.cost_per_1000_models, _money),
            "GPU kWh": lambda plan: known(plan.gpu_joules, lambda joules: figure(joules / 3.6e6)),
            "deadline": verdict,
        },
        marked=next((plan for plan in plans if plan.machines == marked), None),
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
        Series(
            curve[0].run, [Point(plan.machines, plan.cost or 0) for plan in curve], colour=number
        )
        for number, curve in enumerate(curves)
        if curve[0].cost
    ]
    if costs:
        caption = "More machines cost more only through start-up and part-empty last waves."
        yield Plot(
            "Cost against machines",
            "machines",
            "cost",
            costs,
            caption,
            log_x=is_wide,
            legend=len(curves) > 1,
        )
