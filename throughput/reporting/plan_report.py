"""The report of `plan`: the time, machines and cost of training a number of models.

A plan is for one kind of machine, which a measured run stands for, and has a layout (workers ×
threads on each machine). `result.plans` is best first. A what-if is a machine that was not
measured, and so has only a best case. An answer's verdict only sets its colour: "limits" is bad
news, "does-not-limit" is good news, and "unclear" is doubt.
"""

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
from throughput.units import duration, figure, format_if_known, plural, size, span, time_unit

_NOTABLE_TAKEN_SHARE = 0.1
# Of the machines that were not measured: how many the answer describes, and the table lists.
_MAX_DESCRIBED = 2
_MAX_LISTED = 20
_JOULES_PER_KWH = 3.6e6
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
    """Yield the report of the time, machines and cost that a number of models will take.

    There is a planner for each kind of machine that was measured. The `full` report is a page to
    send on: it adds what limits the speed, other numbers of machines, and the method.
    """
    best = result.plans[0]
    summaries = [planner.summary for planner in planners]
    summary = next(summary for summary in summaries if summary.run == best.run)
    misses_deadline = bool(result.deadline_seconds) and not best.meets_deadline

    text = _plan_sentences(result, summary) + _interference_caveat(best)
    yield Answered("What will it take?", text, verdict="limits" if misses_deadline else None)
    yield _certainty_answer(result, summary)
    if result.what_if:
        yield _should_we_rent(result)
    yield from bulleted("Warnings", result.warnings)

    yield Heading("The plan")
    yield _plans_table(result.plans, result.deadline_seconds)
    if len(summaries) > 1:
        yield Bullets(
            [f"{kind.run}: {describe_hardware(kind) or 'not known'}." for kind in summaries]
        )
    if result.what_if:
        yield Heading("Machines that were not measured")
        yield _what_if_table(result)

    if full and summary.answers:
        yield Heading("What limits the speed")
        yield from _cause_answers(summary, best)
    if not misses_deadline:
        yield from _settings_section(result, summary, full)
    if full:
        yield from _other_counts_section(result, planners)
        yield Heading("What was measured, and how", folded=True)
        for kind in summaries:
            # `shareable` hides the workload's possible secrets.
            yield opening_facts(shareable(kind))
        yield Bullets(_METHOD)


def _settings_section(result: Plans, summary: Summary, full: bool) -> Iterator[Block]:
    """Yield the code that runs the best plan: for throughput itself, and then for other tools.

    `full` is true for the page that people send on, and false for the terminal.
    """
    best = result.plans[0]
    yield Heading(f"Settings for {best.layout}")
    # `models_per_run` marks a program that starts its own pool of workers.
    if not full and summary.measure and summary.measure.models_per_run:
        yield own_command(best, summary)  # It may hold secrets, so it is not for the page.

    advice, for_throughput, *for_other_tools = settings(best, result.models, summary)
    yield advice
    yield for_throughput
    if for_other_tools:
        yield Heading("Settings for other tools", folded=True)
        yield from for_other_tools


def _cause_answers(summary: Summary, plan: Plan) -> Iterator[Block]:
    """Yield the run's answers on oversubscription and memory bandwidth, for the plan's variant.

    A variant is one choice of the data's size and the model's parameters. A run with only one has
    no `variant_answers`.
    """
    matching = (answers for answers in summary.variant_answers if answers.variant == plan.variant)
    answers = next(matching, summary.answers)
    for name in ("oversubscription", "memory_bandwidth"):
        answer = getattr(answers, name)
        yield Answered(QUESTIONS[name], answer.text, answer.command, answer.verdict)


def _other_counts_section(result: Plans, planners: Sequence[Planner]) -> Iterator[Block]:
    """Yield charts and a table of the time and cost with fewer and with more machines."""
    best = result.plans[0]
    planned_counts = {plan.machines for plan in result.plans}
    largest = min(result.models, max(8, 2 * max(planned_counts)))
    # Eight counts from 1 to the largest, evenly spaced on a log scale.
    counts = {round(largest ** (step / 7)) for step in range(8)}
    # `safe_machines` is the fewest whose whole interval meets the deadline.
    counts |= planned_counts | {best.safe_machines or 1}

    curves = [[planner.plan_on(count) for count in sorted(counts)] for planner in planners]
    if len(counts) > 1:
        yield Heading("Time and cost with other numbers of machines", folded=True)
        yield from _machine_count_plots(curves, result.deadline_seconds)
        best_curve = next(curve for curve in curves if curve[0].run == best.run)
        yield _plans_table(best_curve, result.deadline_seconds, marked=best.machines)


def plan_rows(result: Plans) -> list[dict[str, Any]]:
    """Return the rows of plans.csv, best first, with two columns for each interval."""
    rows: list[dict[str, Any]] = [
        asdict(plan) | {"variant": str(plan.variant)} for plan in result.plans
    ]
    for row in rows:
        for name in ("seconds", "cost"):
            row[f"{name}_low"], row[f"{name}_high"] = row.pop(f"{name}_interval") or (None, None)
    return rows


def _plan_sentences(result: Plans, summary: Summary) -> str:
    """Say what the best plan takes and costs, on what machine, and if it meets the deadline."""
    plan = result.plans[0]
    deadline = result.deadline_seconds
    verb = "takes" if result.models == 1 else "take"
    time = _distinct_duration(plan.seconds, deadline)
    machines = plural(plan.machines, "machine")
    if len(result.plans) > 1:
        machines += f" like {plan.run}"
    text = (
        f"{plural(result.models, 'model')} {verb} about {time} on {machines} at "
        f"{plan.layout} ({in_words(Layout.parse(plan.layout))})."
    )
    if plan.cost is not None:
        text += f" At {_money(plan.price_per_hour or 0)} an hour for each machine, that costs "
        text += f"{_money(plan.cost)} in the same currency."

    hardware = describe_hardware(summary)
    machine = f" Each machine has: {hardware}." if hardware else ""
    if not deadline:
        return text + machine
    due = f"the deadline of {_distinct_duration(deadline, plan.seconds)}"
    if not plan.meets_deadline:
        return (
            f"No number of machines meets {due}. At best, {text}{machine} To meet it, each model "
            "must be quicker: measure more threads for each, a GPU or a faster machine."
        )
    return f"{text} That is {1 - plan.seconds / deadline:.0%} under {due}.{machine}"


def _distinct_duration(seconds: float, beside: float | None) -> str:
    """Write a duration with enough digits, from 2 to 6, to tell it from the duration `beside`."""
    digits = 2
    if beside and beside != seconds:
        while digits < 6 and duration(seconds, digits) == duration(beside, digits):
            digits += 1
    return duration(seconds, digits)


def _certainty_answer(result: Plans, summary: Summary) -> Answered:
    """Answer how sure the best plan is, with a command that would make it surer if there is one."""
    question = "How sure is that?"
    plan = result.plans[0]
    deadline = result.deadline_seconds
    experiment = summary.experiment_file or "EXPERIMENT"
    if summary.groups and summary.groups.lacks_all_rows:
        text = (
            "It will take longer. A sweep also trains a model of all rows, which was not timed, "
            "unless it has fallback = false. To count that, plan from a sweep of some groups."
        )
        words = ["throughput", "sweep", experiment, "--layout", plan.layout]
        return Answered(question, text, SYSTEM.command_line(words), "unclear")

    text = "" if plan.measured else "That layout or size was not measured: this is a forecast. "
    if not plan.seconds_interval:
        text += (
            "Its certainty is unknown. The time rests on fewer than three measurements, "
            f"and runs on a shared machine often differ by {BETWEEN_RUN_DEVIATION:.0%}"
        )
        if deadline and plan.meets_deadline:
            text += f", so a margin of {1 - plan.seconds / deadline:.0%} may not hold"
        words = ["throughput", "grid", experiment, "--layout", plan.layout, "--repeats", "5"]
        # An imported table has no experiment to measure again.
        command = SYSTEM.command_line(words) if summary.measure else None
        return Answered(question, f"{text}.", command, "unclear")

    low, high = plan.seconds_interval
    text += f"The time is very likely from {duration(low)} to {_distinct_duration(high, deadline)}"
    if plan.cost_interval:
        low_cost, high_cost = plan.cost_interval
        text += f", and the cost from {_money(low_cost)} to {_money(high_cost)}"
    text += "."
    if not deadline or not plan.meets_deadline:
        return Answered(question, text)
    if high <= deadline:
        text += " So the deadline is safely met."
        return Answered(question, text, verdict="does-not-limit")

    text += " So the deadline is met, but not safely."
    if plan.safe_machines:
        text += f" {plural(plan.safe_machines, 'machine')} would be safe."
    else:
        text += " No number of machines is safe."
    return Answered(question, text, verdict="unclear")


def _should_we_rent(result: Plans) -> Block:
    """Answer whether a machine that was not measured could be cheaper, from its best case."""
    machines = _cheapest_first(result.what_if)
    sentences = []
    if len(machines) > _MAX_DESCRIBED:
        best_name = _machine_name(machines[0])
        sentences.append(f"Of the {len(machines):,} machines, {best_name} looks best.")
        machines = machines[:1]
    for machine in machines:
        sentences.extend(_what_if_sentences(machine, result))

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
    """Sort unmeasured machines by their best-case cost, and then by their best-case time.

    Those that lack the memory go last.
    """

    def order(machine: WhatIf) -> tuple[float, ...]:
        cost = math.inf if machine.best_case_cost is None else round(machine.best_case_cost, 2)
        return machine.fits_memory is False, cost, machine.best_case_seconds or math.inf

    return sorted(machines, key=order)


def _what_if_sentences(machine: WhatIf, result: Plans) -> Iterator[str]:
    """Describe an unmeasured machine's best case, and how fast it must be to be cheaper."""
    name = _machine_name(machine)
    seconds = machine.best_case_seconds
    if seconds is None:
        yield f"Nothing like {name} was measured, so there is no best case for that."
    else:
        cost = ""
        if machine.best_case_cost is not None:
            cost = f" and cost {_money(machine.best_case_cost)}"
        yield f"At the very best, {name} would take {duration(seconds)}{cost}."
    if machine.best_case_machines:
        yield f"The deadline needs at least {machine.best_case_machines:,} of those."
    if machine.fits_memory is False:
        yield "But it lacks the memory to keep all of its cores or cards busy."

    break_even = machine.break_even_seconds_per_model
    if break_even:
        yield f"To be cheaper, it must take under {figure(break_even)} s a model."
        if seconds and seconds / result.models > break_even:
            yield "Even its best case does not, unless it is faster core for core."


def _machine_name(machine: WhatIf) -> str:
    return machine.name or _machine_size(machine)


def _machine_size(machine: WhatIf) -> str:
    """Write a machine's size, such as "64 cores and 2 GPUs"."""
    parts = ((machine.cores, "core"), (machine.gpus, "GPU"))
    return " and ".join(plural(count, noun) for count, noun in parts if count)


def _what_if_table(result: Plans) -> Table:
    """Tabulate the best cases of the machines that were not measured, cheapest first."""
    machines = _cheapest_first(result.what_if)
    note = "These are bounds, each for one machine. Two vCPUs are taken to be one core."
    if len(machines) > _MAX_LISTED:
        note += f" They are the first {_MAX_LISTED} of {len(machines):,}; --json has all."
    return tabulate(
        machines[:_MAX_LISTED],
        {
            "machine": _machine_name,
            "has": lambda row: _machine_size(row) if row.name else None,
            "price an hour": lambda row: format_if_known(row.price, _money),
            "best case": lambda row: format_if_known(row.best_case_seconds, duration) or "unknown",
            "best-case cost": lambda row: format_if_known(row.best_case_cost, _money),
            "fewest machines": lambda row: format_if_known(row.best_case_machines, "{:,}".format),
            "enough memory": lambda row: _YES_OR_NO.get(row.fits_memory),
            "breaks even at": lambda row: format_if_known(
                row.break_even_seconds_per_model, lambda seconds: f"{figure(seconds)} s/model"
            ),
        },
        note=note,
    )


def _interference_caveat(plan: Plan) -> str:
    """Return sentences to append if other work took much of the measured machine, or else ""."""
    if not plan.taken_share or plan.taken_share < _NOTABLE_TAKEN_SHARE:
        return ""
    return (
        f" But other work took {plan.taken_share:.0%} of the CPUs' time while that was measured. "
        f"A quiet machine may need only {duration(plan.seconds * (1 - plan.taken_share))}; measure "
        "again on one."
    )


def _money(amount: float) -> str:
    """Write an amount with two decimals or, if it is below 0.1, with two significant digits."""
    return f"{amount:,.2f}" if amount >= 0.1 or not amount else figure(amount, 2)


def _plans_table(plans: Sequence[Plan], deadline: float | None, marked: int | None = None) -> Table:
    """Tabulate plans' times and costs. The first plan with `marked` machines is highlighted."""

    def deadline_cell(plan: Plan) -> str | None:
        """Say how surely a plan meets the deadline, or return None if there is no deadline."""
        if not deadline:
            return None
        if not plan.meets_deadline:
            return "missed"
        if not plan.seconds_interval:
            return "unsure"
        _, longest_seconds = plan.seconds_interval
        return "safe" if longest_seconds <= deadline else "likely"

    def interval_cell(plan: Plan) -> str | None:
        if not plan.seconds_interval:
            return None
        low, high = plan.seconds_interval
        return f"{duration(low)} – {duration(high)}"

    has_several_runs = len({plan.run for plan in plans}) > 1
    return tabulate(
        plans,
        {
            "run": lambda plan: plan.run if has_several_runs else None,
            "machines": lambda plan: f"{plan.machines:,}",
            # A phone shows only the first few columns.
            "cost": lambda plan: format_if_known(plan.cost, _money),
            "time": lambda plan: _distinct_duration(plan.seconds, deadline),
            "95% interval": interval_cell,
            "layout": lambda plan: plan.layout + ("" if plan.measured else " (forecast)"),
            "of it shipping": lambda plan: format_if_known(plan.shipping_seconds, duration),
            "memory of each": lambda plan: format_if_known(plan.memory, size),
            "price an hour": lambda plan: format_if_known(plan.price_per_hour, _money),
            "cost, 95% interval": lambda plan: span(plan.cost_interval, _money),
            "per 1,000 models": lambda plan: format_if_known(plan.cost_per_1000_models, _money),
            "GPU kWh": lambda plan: format_if_known(
                plan.gpu_joules, lambda joules: figure(joules / _JOULES_PER_KWH)
            ),
            "deadline": deadline_cell,
        },
        marked=next((plan for plan in plans if plan.machines == marked), None),
    )


def _machine_count_plots(
    curves: Sequence[Sequence[Plan]], deadline: float | None
) -> Iterator[Plot]:
    """Yield charts of the time, and of any cost, against the number of machines.

    Each curve is the plans for one kind of machine, from the fewest machines to the most.
    """
    unit_seconds, unit = time_unit(max(curve[0].seconds for curve in curves))
    max_machines = curves[0][-1].machines
    is_wide = max_machines > 16

    def time_point(plan: Plan) -> Point:
        low, high = plan.seconds_interval or (0, 0)
        interval = (low / unit_seconds, high / unit_seconds) if low else None
        return Point(plan.machines, plan.seconds / unit_seconds, interval)

    times = [Series(curve[0].run, [time_point(plan) for plan in curve]) for curve in curves]
    if deadline:
        ends = [Point(machines, deadline / unit_seconds) for machines in (1, max_machines)]
        times.append(Series("deadline", ends, "guide"))
    yield Plot(
        title="Time against machines",
        x_label="machines",
        y_label=f"time ({unit})",
        series=times,
        log_x=is_wide,
        log_y=is_wide,
    )

    costs = []
    for number, curve in enumerate(curves):
        if curve[0].cost:
            points = [Point(plan.machines, plan.cost or 0) for plan in curve]
            costs.append(Series(curve[0].run, points, colour=number))
    if costs:
        yield Plot(
            title="Cost against machines",
            x_label="machines",
            y_label="cost",
            series=costs,
            caption="More machines cost more only through start-up and part-empty last waves.",
            log_x=is_wide,
            legend=len(curves) > 1,
        )
