"""`throughput.plan`."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path

from msgspec.structs import replace

from throughput import store
from throughput.analysis.planning import Plan, Planner, Plans, WhatIf, candidates, ranked
from throughput.analysis.results import Summary
from throughput.analysis.sweep_timing import SweepTiming, timing_of
from throughput.analysis.timings import differences, work_of
from throughput.api.run import Run, Sweep, load
from throughput.errors import InputError, located
from throughput.experiment.prices import offer_of, read_prices
from throughput.experiment.read import parse_layout, parse_limits
from throughput.records.experiment import Limits
from throughput.records.layout import Layout
from throughput.reporting import terminal
from throughput.reporting.document import Block
from throughput.reporting.plan_report import plan_report, plan_rows
from throughput.reporting.redaction import shareable
from throughput.system import SYSTEM
from throughput.units import listing, parse_seconds, plural

MAX_MODELS = 10**12

RunLike = Run | Sweep | str | os.PathLike[str]


class Capacity:
    """`plans` has one for each run, best first. Printing it shows the report."""

    def __init__(self, result: Plans, planners: Sequence[Planner]) -> None:
        self._result, self._planners = result, planners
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
    for name, count in (("models", models), ("machines", 1 if machines is None else machines)):
        if not isinstance(count, Integral) or not 1 <= int(count) <= MAX_MODELS:
            raise InputError(f"--{name}: {count!r} is not a whole number from 1 to {MAX_MODELS:,}")
    if deadline is not None and machines is not None:
        raise InputError("give --deadline or --machines, not both: each decides the other")
    if not isinstance(variant, str | None):
        raise InputError(f'variant: {variant!r} is not text; write one like "rows=10000"')
    with located("--deadline"):
        deadline_seconds = None if deadline is None else parse_seconds(deadline)
    with located("--layout"):
        chosen = None if layout is None else parse_layout(str(layout))

    limits = parse_limits(max_memory, max_latency)
    with located("--what-if"):
        listed = [what_if] if isinstance(what_if, str | Mapping) else what_if
        unmeasured = list(map(offer_of, listed))
    if prices is not None:
        unmeasured += read_prices(Path(prices).expanduser())
    given = [runs] if isinstance(runs, Run | Sweep | str | os.PathLike) else runs
    loaded = [_as_run(run, retrain) for run in given]
    if not loaded or not all(run.path for run in loaded):
        raise InputError("a plan needs a stored run; a dry run has measured nothing")
    loaded = [Run(kind) for run in loaded for kind in run._kinds]
    planners = []
    for run, per_hour in zip(loaded, _prices(loaded, price), strict=True):
        with located(run.path):
            rows = candidates(run._figures, variant, chosen, limits)
        planners.append(Planner(run._figures, rows, int(models), per_hour, deadline_seconds))
    _require_same_work(planners)

    plans = [
        planner.for_deadline() if deadline_seconds else planner.on(int(machines or 1))
        for planner in planners
    ]
    result = Plans(int(models), deadline_seconds, tuple(ranked(plans)), tuple(_warnings(planners)))
    if unmeasured:
        best = result.plans[0]
        summary = (planner := planners[plans.index(best)]).summary
        # A best case may use any layout that was measured, and not only the one asked for.
        planner = replace(planner, rows=candidates(summary, variant, None, Limits()))
        result = replace(
            result,
            what_if=tuple(planner.what_if(machine, best) for machine in unmeasured),
            what_if_command=_command_for_rented(summary),
        )
    if out is not None:
        from throughput.reporting.files import require_unused, write_files

        require_unused(Path(out), "capacity", "plans.csv")
        title, table = f"Capacity for {plural(models, 'model')}", ("plans.csv", plan_rows(result))
        write_files(Path(out), "capacity", title, plan_report(result, planners, full=True), table)
    return Capacity(result, planners)


def _as_run(given: RunLike, retrain: bool) -> Run:
    run = given if isinstance(given, Run | Sweep) else load(given)
    if isinstance(run, Run):
        if retrain:
            raise InputError(f"--retrain: this is for a sweep with by, and {run.path} is no sweep")
        return run
    with located(run.path):
        records = store.read_any_run(run.path)[1]
        return Run(timing_of(run._manifest, records, str(run.path), retrain))


def _command_for_rented(summary: Summary) -> str | None:
    """Return the command whose run can be ranked beside this one. An imported table has none."""
    if summary.source:
        return None
    experiment = summary.experiment_file or "EXPERIMENT"
    words = ["tune", experiment, "--budget", "5m"]
    if isinstance(summary, SweepTiming):
        words = ["sweep", experiment]
        if summary.section.params_from:
            words += ["--params-from", summary.section.params_from]
        if summary.section.retrain:
            words.append("--retrain")
    elif any(str(row.variant) for row in summary.layouts):
        words = ["grid", experiment]  # `tune` knows no variants.
    return SYSTEM.command_line(["throughput", *words, "--out", "reports/rented"])


def _prices(runs: Sequence[Run], price: float | Mapping[str, float] | None) -> list[float | None]:
    """Return each run's price. A run is named by any path to it, or by its folder's name."""
    folders = [run.path.resolve() for run in runs if run.path]
    if price is None:
        return [None] * len(runs)
    named = price if isinstance(price, Mapping) else {"": price}
    prices: dict[Path | None, float] = {}
    for name, per_hour in named.items():
        if not 0 <= per_hour < math.inf:
            raise InputError(f"--price: {per_hour} is not a price")
        if name == "":  # It is for every run that has none of its own.
            prices[None] = per_hour
            continue
        matches = {folder for folder in folders if folder == Path(name).resolve()} or {
            folder for folder in folders if folder.name == str(name)
        }
        if len(matches) != 1:
            choices = listing([str(run.path) for run in runs])
            raise InputError(f'--price: "{name}" is not one of the runs, which are {choices}')
        prices[matches.pop()] = per_hour
    return [prices.get(folder, prices.get(None)) for folder in folders]


def _require_same_work(planners: Sequence[Planner]) -> None:
    first, *others = planners
    for other in others:
        runs = first.summary, other.summary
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
    """Return what else than the workload and the data decides a model's work."""
    if summary.groups:
        return summary.groups.sweep
    return summary.section if isinstance(summary, SweepTiming) else None


def _warnings(planners: Sequence[Planner]) -> Iterator[str]:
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
            yield from (f"{summary.run}: {warning}" for warning in shareable(summary).warnings)
    if 0 < sum(planner.price_per_hour is None for planner in planners) < len(planners):
        yield "Runs without a price are ranked after those with one."
