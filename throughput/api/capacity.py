"""`throughput.plan`: the time, machines and cost of a job, going by stored measurements.

A layout is how a machine is divided among models: "8x2" is 8 workers with 2 threads each. A run is
a folder with the timings of several layouts, and a variant is one choice of rows and parameters
that it timed. A sweep is a real training job, at one layout. A run whose summary has a `source` was
imported from a table that was measured elsewhere.
"""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path

from msgspec.structs import replace

from throughput import store
from throughput.analysis.planning import Plan, Planner, Plans, WhatIf, ranked, rows_to_plan_with
from throughput.analysis.results import Summary
from throughput.analysis.sweep_timing import SweepTiming, sweep_timing_of
from throughput.analysis.timings import differences, work_of
from throughput.api.run import Run, Sweep, load
from throughput.errors import InputError, located
from throughput.experiment.prices import offer_of, read_prices
from throughput.experiment.read import parse_layout, parse_limits
from throughput.records.experiment import Limits
from throughput.records.layout import Layout
from throughput.records.machine import Offer
from throughput.reporting import terminal
from throughput.reporting.document import Block
from throughput.reporting.plan_report import plan_report, plan_rows
from throughput.reporting.redaction import shareable
from throughput.system import SYSTEM
from throughput.units import listing, parse_seconds, plural

MAX_MODELS = 10**12

RunLike = Run | Sweep | str | os.PathLike[str]


class Capacity:
    """The result of `throughput.plan`. Printing it shows the report.

    `plans` has a plan for each run, best first. `what_if` has the best case of each machine that
    was not measured.
    """

    def __init__(self, result: Plans, planners: Sequence[Planner]) -> None:
        self._result = result
        self._planners = planners
        self.plans: tuple[Plan, ...] = result.plans
        self.what_if: tuple[WhatIf, ...] = result.what_if

    def _document(self) -> Iterator[Block]:
        return plan_report(self._result, self._planners)

    def __repr__(self) -> str:
        return terminal.render(self._document())


def plan(
    runs: RunLike | Sequence[RunLike],
    models: int,
    *,
    deadline: str | float | None = None,
    machines: int | None = None,
    price: float | Mapping[str, float] | None = None,
    layout: Layout | str | None = None,
    variant: str | None = None,
    max_memory: str | float | None = None,
    max_latency: str | float | None = None,
    what_if: Sequence[Mapping[str, float | str] | str] = (),
    prices: str | os.PathLike[str] | None = None,
    retrain: bool = False,
    out: str | os.PathLike[str] | None = None,
) -> Capacity:
    """Plan the layout, time, machines and cost for a number of models.

    Parameters
    ----------
    runs : Run, Sweep, str, path, or a list of them
        A run, a finished sweep, or the folder of one. Of several that did the same work, each
        stands for a kind of machine.
    models : int
        How many models there are to train.
    deadline : str or float, optional
        Seconds, or a duration such as "2h". The fewest machines that meet it are used.
    machines : int, optional
        How many machines there are, if there is no deadline. By default, one.
    price : float or dict, optional
        One machine's price for an hour, or such a price for each run's folder.
    layout : Layout or str, optional
        The layout to use, measured or between two that were. By default, the quickest.
    variant : str, optional
        Which variant to plan for, as in "rows=10000", if the runs have several. The rows may lie
        between two sizes that were measured.
    max_memory : str or float, optional
        The most memory that a machine's workers may take: bytes, or a size such as "32GB".
    max_latency : str or float, optional
        The longest that one model may take: seconds, or a duration such as "30s".
    what_if : list of dict or str, optional
        Machines that were not measured, such as {"cores": 64, "price": 3.06}. The other keys are
        "name", "vcpus", "gpus" and "memory".
    prices : str or path, optional
        A table of such machines, with a column for each key.
    retrain : bool, default False
        For a sweep with `by`, whether a model is one group's final fit, without its search.
    out : str or path, optional
        A folder for the capacity report.

    Returns
    -------
    Capacity
        Its `plans` has one for each run, best first, with the fields of the command's JSON.
        Its `what_if` has the best case of each such machine. Printing it shows the report.

    Raises
    ------
    InputError
        If an argument is not usable, or the runs timed different work.

    Examples
    --------
    >>> import throughput
    >>> run = throughput.load("reports/example-ml-perf")
    >>> best = throughput.plan(run, models=5000, deadline="10m").plans[0]
    >>> best.machines, best.meets_deadline
    (4, True)
    """
    _require_count("models", models)
    if machines is not None:
        _require_count("machines", machines)
    if deadline is not None and machines is not None:
        raise InputError("give --deadline or --machines, not both: each decides the other")
    if not isinstance(variant, str | None):
        raise InputError(f'variant: {variant!r} is not text; write one like "rows=10000"')

    with located("--deadline"):
        deadline_seconds = None if deadline is None else parse_seconds(deadline)
    with located("--layout"):
        chosen_layout = None if layout is None else parse_layout(str(layout))
    limits = parse_limits(max_memory, max_latency)
    offers = _read_offers(what_if, prices)
    machine_runs = _run_for_each_machine(runs, retrain)

    planners = []
    for run, per_hour in zip(machine_runs, _price_of_each(machine_runs, price), strict=True):
        with located(run.path):
            rows = rows_to_plan_with(run._figures, variant, chosen_layout, limits)
        planners.append(Planner(run._figures, rows, int(models), per_hour, deadline_seconds))
    _require_same_work(planners)

    plans = [
        planner.for_deadline() if deadline_seconds else planner.plan_on(int(machines or 1))
        for planner in planners
    ]
    best_first = tuple(ranked(plans))
    result = Plans(int(models), deadline_seconds, best_first, tuple(_plan_warnings(planners)))
    if offers:
        best_planner = planners[plans.index(best_first[0])]
        result = _with_what_if(result, best_planner, offers, variant)

    if out is not None:
        from throughput.reporting.files import require_unused, write_files

        require_unused(Path(out), "capacity", "plans.csv")
        title = f"Capacity for {plural(models, 'model')}"
        table = ("plans.csv", plan_rows(result))
        write_files(Path(out), "capacity", title, plan_report(result, planners, full=True), table)
    return Capacity(result, planners)


def _require_count(option: str, count: object) -> None:
    if not isinstance(count, Integral) or not 1 <= int(count) <= MAX_MODELS:
        raise InputError(f"--{option}: {count!r} is not a whole number from 1 to {MAX_MODELS:,}")


def _read_offers(
    what_if: Sequence[Mapping[str, float | str] | str], prices: str | os.PathLike[str] | None
) -> list[Offer]:
    """Return the unmeasured machines of `what_if`, and then those in the table `prices`."""
    descriptions = [what_if] if isinstance(what_if, str | Mapping) else what_if
    with located("--what-if"):
        offers = [offer_of(description) for description in descriptions]
    if prices is not None:
        offers += read_prices(Path(prices).expanduser())
    return offers


def _run_for_each_machine(runs: RunLike | Sequence[RunLike], retrain: bool) -> list[Run]:
    """Load some runs or sweeps. A cluster's run becomes one for each kind of host in it."""
    sources = [runs] if isinstance(runs, Run | Sweep | str | os.PathLike) else runs
    loaded = [_as_run(source, retrain) for source in sources]
    if not loaded or not all(run.path for run in loaded):
        raise InputError("a plan needs a stored run; a dry run has measured nothing")
    return [Run(figures) for run in loaded for figures in run._kinds]


def _as_run(source: RunLike, retrain: bool) -> Run:
    """Load a run. A sweep becomes a run that timed the one layout at which it trained.

    With `retrain`, a sweep's model is one group's final fit, without its search.
    """
    run = source if isinstance(source, Run | Sweep) else load(source)
    if isinstance(run, Run):
        if retrain:
            raise InputError(f"--retrain: this is for a sweep with by, and {run.path} is no sweep")
        return run

    with located(run.path):
        _, records = store.read_any_run(run.path)
        return Run(sweep_timing_of(run._manifest, records, str(run.path), retrain))


def _with_what_if(
    result: Plans, best_planner: Planner, offers: Sequence[Offer], variant: str | None
) -> Plans:
    """Return the plans with each unmeasured machine's best case, going by the best plan's run."""
    summary = best_planner.summary
    # A best case may use any layout that was measured, and not only the one asked for.
    planner = replace(best_planner, rows=rows_to_plan_with(summary, variant, None, Limits()))
    return replace(
        result,
        what_if=tuple(planner.what_if(offer, result.plans[0]) for offer in offers),
        what_if_command=_command_for_rented(summary),
    )


def _command_for_rented(summary: Summary) -> str | None:
    """Return the command to run on a rented machine, so that its run can be ranked beside this one.

    An imported table has no such command, and gives None.
    """
    if summary.source:
        return None

    experiment = summary.experiment_file or "EXPERIMENT"
    if isinstance(summary, SweepTiming):
        words = ["sweep", experiment]
        if summary.section.params_from:
            words += ["--params-from", summary.section.params_from]
        if summary.section.retrain:
            words.append("--retrain")
    elif any(str(row.variant) for row in summary.layouts):
        words = ["grid", experiment]  # `tune` knows no variants.
    else:
        words = ["tune", experiment, "--budget", "5m"]
    return SYSTEM.command_line(["throughput", *words, "--out", "reports/rented"])


def _price_of_each(
    runs: Sequence[Run], price: float | Mapping[str, float] | None
) -> list[float | None]:
    """Return each run's price for an hour, or None where it has none.

    A mapping names a run by any path to it, or by its folder's name. The name "" stands for every
    run that has no price of its own.
    """
    folders = [run.path.resolve() for run in runs if run.path]
    if price is None:
        return [None] * len(runs)

    price_by_name = price if isinstance(price, Mapping) else {"": price}
    price_by_folder = {}
    default_price = None
    for name, per_hour in price_by_name.items():
        if not 0 <= per_hour < math.inf:
            raise InputError(f"--price: {per_hour} is not a price")
        if name == "":
            default_price = per_hour
            continue

        matches = {folder for folder in folders if folder == Path(name).resolve()}
        if not matches:
            matches = {folder for folder in folders if folder.name == str(name)}
        if len(matches) != 1:
            choices = listing([str(run.path) for run in runs])
            raise InputError(f'--price: "{name}" is not one of the runs, which are {choices}')
        price_by_folder[matches.pop()] = per_hour
    return [price_by_folder.get(folder, default_price) for folder in folders]


def _require_same_work(planners: Sequence[Planner]) -> None:
    """Refuse to rank runs that timed different work, or that may have."""
    first, *others = planners
    for other in others:
        runs = (first.summary, other.summary)
        names = f"{first.summary.run} and {other.summary.run}"
        if bool(first.summary.source) != bool(other.summary.source):
            raise InputError(
                f"{names} may be different work: an imported table doesn't say what it timed. If "
                "the work is the same, import the measured run's layouts.csv and plan with that"
            )

        works = [work_of(run.workload, run.workload_fingerprint, run.data) for run in runs]
        unlike = [change.key for change in differences(*works)]
        if str(first.rows[0].variant) != str(other.rows[0].variant):
            unlike.append("the variant")
        if _sweep_of(first.summary) != _sweep_of(other.summary):
            unlike.append("the sweep")
        if unlike:
            raise InputError(
                f"{names} timed different work (they differ in {listing(unlike)}), so they "
                "can't be ranked; plan each by itself"
            )


def _sweep_of(summary: Summary) -> object:
    """Return a value that stands for the `[sweep]` whose models a run timed, or None.

    The value is only for comparing runs. A run has `groups` if each model that it timed was one
    group's.
    """
    if summary.groups:
        return summary.groups.sweep
    return summary.section if isinstance(summary, SweepTiming) else None


def _plan_warnings(planners: Sequence[Planner]) -> Iterator[str]:
    """Yield the caveats of a plan, with the warnings of the runs that it rests on."""
    summaries = [planner.summary for planner in planners]
    if any(summary.source for summary in summaries):
        yield "An imported table gives no start-up time or memory, so the plan leaves them out."
        if len(summaries) > 1:
            yield "Imported tables don't say what they timed. They are taken to be the same work."

    for summary in summaries:
        if summary.transfer and summary.data and not summary.transfer.between_hosts:
            yield f"{summary.run} timed transfers within one host, so shipping may take longer."
        if isinstance(summary, SweepTiming):
            yield (
                f"In {summary.run}, a model is {summary.unit}. Yours are taken to be like its "
                f"{summary.models:,} on average."
            )
        if summary.groups and summary.groups.lacks_all_rows and len(summaries) > 1:
            yield f"{summary.run} leaves out the model of all rows, which a sweep also trains."
        if not summary.complete:
            yield f"{summary.run} is unfinished, so a better layout may not have been measured yet."
        if not summary.source:
            # `shareable` removes what may be secret, since people send the report on.
            yield from (f"{summary.run}: {warning}" for warning in shareable(summary).warnings)

    without_price = sum(planner.price_per_hour is None for planner in planners)
    if 0 < without_price < len(planners):
        yield "Runs without a price are ranked after those with one."
