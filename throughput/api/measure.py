"""`throughput.grid` and `throughput.tune`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from throughput.analysis.bandwidth import Probe
from throughput.analysis.summary import summarise
from throughput.api.run import Run, load_measured
from throughput.benchmark import grid_run
from throughput.errors import InputError, describe, located
from throughput.experiment.read import read_file, read_mapping, resolve
from throughput.experiment.setup import ExperimentSetup, racing_experiment
from throughput.local.dashboard import is_off
from throughput.machine.topology import this_machine
from throughput.observer import Logging, Observer
from throughput.remote.client import ClusterClient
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
    setup = setup_of(experiment, X, y, grid, measure)
    if dry_run and scheduler is not None:
        raise InputError("dry_run checks this machine only; leave out scheduler")
    if dry_run:
        return check(setup, label)
    folder = None if out is None else Path(out)
    run = measure_grid(setup, folder, resume, label, dashboard, Logging(), scheduler)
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
    setup = within_budget(setup_of(experiment, X, y, blocks={}), budget)
    folder = None if out is None else Path(out)
    run = measure_grid(setup, folder, False, label, dashboard, Logging(), scheduler)
    run._write_reports()
    return run


def within_budget(setup: ExperimentSetup, budget: str | float) -> ExperimentSetup:
    with located("--budget"):
        seconds = parse_seconds(budget)
    experiment = racing_experiment(setup.experiment, setup.machine)
    return replace(setup, experiment=experiment, budget_seconds=seconds)


def check(setup: ExperimentSetup, label: str | None) -> Run:
    return Run(summarise(*grid_run.dry_run(setup, label), run=None))


def measure_grid(
    setup: ExperimentSetup,
    out: Path | None,
    resume: bool,
    label: str | None,
    dashboard: str | None,
    observer: Observer,
    scheduler: Any = None,
) -> Run:
    if scheduler is None:
        return load_measured(
            grid_run.run_grid(setup, out, resume, label, dashboard, observer, live_page)
        )
    from throughput.benchmark.cluster_run import run_on_cluster

    with cluster_client(scheduler, dashboard, observer) as cluster:
        return load_measured(run_on_cluster(setup, cluster, out, resume, label, observer))


def probe_machines(
    sizes: Sequence[int], counts: Sequence[str], scheduler: Any, observer: Observer
) -> Probe:
    from throughput.benchmark.cluster_probe import probe_cluster
    from throughput.benchmark.probe import run_probe

    if scheduler is None:
        return run_probe(this_machine(), sizes, counts, observer.trial)
    with cluster_client(scheduler, "off", observer) as cluster:
        return probe_cluster(cluster, sizes, counts, observer)


@contextmanager
def cluster_client(
    scheduler: Any, dashboard: str | None, observer: Observer
) -> Iterator[ClusterClient]:
    if dashboard is not None and not is_off(dashboard):
        raise InputError("--dashboard: a cluster has its own; leave this out, or write off")
    with connected(scheduler) as cluster:
        if dashboard is None and (link := cluster.client.dashboard_link):
            observer.dashboard(link)
        yield cluster


def setup_of(
    experiment: Any,
    X: Any = None,
    y: Any = None,
    blocks: Any = None,
    measure: Any = None,
    sweep: Any = None,
) -> ExperimentSetup:
    is_file = isinstance(experiment, str | os.PathLike)
    source = os.fspath(experiment) if is_file else "experiment"
    folder, name, pickled = Path.cwd(), "experiment", None
    with located(source):
        if is_file:
            path = Path(experiment).expanduser()
            document, folder, name = read_file(path), path.absolute().parent, path.stem
        elif isinstance(experiment, Mapping):
            document = read_mapping(experiment)
        else:
            name, document, pickled = _from_object(experiment)
            if hasattr(experiment, "fit") and X is None:
                raise InputError("an estimator needs data; call it as grid(estimator, X, y)")
        if X is None and y is not None:
            raise InputError("y is given without X")
        if blocks is not None:
            document |= read_mapping({"grid": blocks})
        for section, keys in (("measure", measure), ("sweep", sweep)):
            if keys is not None:
                document |= read_mapping({section: {**document.get(section, {}), **keys}})
        machine = this_machine()
        resolved = resolve(document, name, machine)
    arrays = None if X is None else (X, y)
    return ExperimentSetup(resolved, machine, source, folder, document, pickled, arrays)


def _from_object(model: Any) -> tuple[str, dict[str, Any], bytes]:
    """Pickle by value, which reaches functions and classes that were defined in a notebook."""
    import cloudpickle

    name = getattr(model, "__name__", type(model).__name__)
    if isinstance(model, type):
        raise InputError(f"{name} is a class; give an instance, as in {name}()")
    if hasattr(model, "fit") and hasattr(model, "get_params"):
        workload = {"kind": "sklearn", "estimator": name}
    elif callable(model):
        workload = {"kind": "function", "fit": name}
    else:
        raise InputError(f"expected a file, a dict, an estimator or a callable, not a {name}")
    try:
        return name, {"workload": workload}, cloudpickle.dumps(model)
    except Exception as error:
        raise InputError(f"{name} can't be sent to the workers: {describe(error)}") from None
