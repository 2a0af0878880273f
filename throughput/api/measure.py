"""`throughput.grid` and `throughput.tune`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from throughput.analysis.bandwidth import Probe
from throughput.api.run import Run, load_measured
from throughput.benchmark import cluster_runs, local_runs
from throughput.errors import InputError, located
from throughput.experiment.setup import ExperimentSetup, setup_of
from throughput.observer import Logging, Observer
from throughput.remote.connect import connected
from throughput.reporting.live_page import live_page
from throughput.units import parse_seconds


def grid(
    experiment: Any,
    X: Any = None,
    y: Any = None,
    *,
    grid: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    measure: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    dry_run: bool = False,
    label: str | None = None,
    dashboard: str | None = None,
    scheduler: Any = None,
) -> Run:
    """Measure every layout of an experiment, and store the run.

    Args:
        experiment: An experiment's file, a dict of the same shape, an estimator, or a callable
            `fit(job)` that trains one model.
        X, y: The data, as a DataFrame, an array or a sparse matrix, in place of `[data]`.
        grid: One `[[grid]]` block or a list of them, in place of the experiment's.
        measure: Keys of `[measure]`, over the experiment's.
        out: The run's folder. By default it is a new one under `reports/`.
        resume: Finish the run in `out`, or this experiment's latest.
        dry_run: Check everything and list the layouts, but measure nothing.
        label: A note to keep with the run.
        dashboard: "HOST:PORT" or "off". By default it is loopback, on port 8787 or a free one.
        scheduler: A Dask cluster whose hosts are measured in place of this machine: a `Client`,
            an address or a scheduler file.

    Raises:
        InputError: The experiment, the data or the folder is not usable.
    """
    setup = setup_of(experiment, X, y, grid, measure, label=label)
    if dry_run and scheduler is not None:
        raise InputError("dry_run checks this machine only; leave out scheduler")
    if dry_run:
        return Run(local_runs.dry_run(setup))
    folder = None if out is None else Path(out)
    run = measure_grid(setup, folder, resume, dashboard, Logging(), scheduler)
    run._write_reports()
    return run


def tune(
    experiment: Any,
    X: Any = None,
    y: Any = None,
    *,
    budget: str | float = "2m",
    out: str | os.PathLike[str] | None = None,
    label: str | None = None,
    dashboard: str | None = None,
    scheduler: Any = None,
) -> Run:
    """Find the best layout within a time budget, and store the run.

    `budget` is seconds or a duration such as "90s". The other arguments are as for `grid`. An
    experiment's `[[grid]]` is not used.
    """
    setup = setup_of(experiment, X, y, blocks={}, label=label).within_budget(budget_seconds(budget))
    folder = None if out is None else Path(out)
    run = measure_grid(setup, folder, False, dashboard, Logging(), scheduler)
    run._write_reports()
    return run


def budget_seconds(budget: str | float) -> float:
    with located("--budget"):
        return parse_seconds(budget)


def measure_grid(
    setup: ExperimentSetup,
    out: Path | None,
    resume: bool,
    dashboard: str | None,
    observer: Observer,
    scheduler: Any = None,
) -> Run:
    if scheduler is None:
        return load_measured(
            local_runs.run_grid(setup, out, resume, dashboard, observer, live_page)
        )
    with connected(scheduler, dashboard, observer) as cluster:
        return load_measured(cluster_runs.run_on_cluster(setup, cluster, out, resume, observer))


def probe_machines(
    sizes: Sequence[int], counts: Sequence[str], scheduler: Any, observer: Observer
) -> Probe:
    if scheduler is None:
        return local_runs.probe_here(sizes, counts, observer)
    with connected(scheduler, "off", observer) as cluster:
        return cluster_runs.probe_cluster(cluster, sizes, counts, observer)
