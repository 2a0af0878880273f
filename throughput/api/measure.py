"""`throughput.grid` and `throughput.tune`."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from throughput.analysis.summary import summarise
from throughput.api.run import Run, load
from throughput.errors import InputError, describe, located
from throughput.experiment.read import read_file, read_mapping, resolve
from throughput.machine.topology import this_machine
from throughput.measurement import grid_run
from throughput.measurement.race_policy import racing_experiment
from throughput.measurement.subject import Subject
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

    Raises:
        InputError: The experiment, the data or the folder is not usable.
    """
    subject = subject_of(experiment, X, y, grid, measure)
    if dry_run:
        return check(subject, label)
    folder = None if out is None else Path(out)
    run = measure_grid(subject, folder, resume, label, dashboard, _Logging())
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
) -> Run:
    """Find the best layout within a time budget, and store the run.

    `budget` is seconds or a duration such as "90s". The other arguments are as for `grid`. An
    experiment's `[[grid]]` is not used.
    """
    subject = within_budget(subject_of(experiment, X, y, blocks={}), budget)
    run = measure_grid(
        subject, None if out is None else Path(out), False, label, dashboard, _Logging()
    )
    run._write_reports()
    return run


def within_budget(subject: Subject, budget: str | float) -> Subject:
    with located("--budget"):
        seconds = parse_seconds(budget)
    experiment = racing_experiment(subject.experiment, subject.machine)
    return replace(subject, experiment=experiment, budget_seconds=seconds)


def check(subject: Subject, label: str | None) -> Run:
    return Run(summarise(*grid_run.dry_run(subject, label), run=None))


def measure_grid(
    subject: Subject,
    out: Path | None,
    resume: bool,
    label: str | None,
    dashboard: str | None,
    observer: grid_run.Observer,
) -> Run:
    return load(grid_run.run_grid(subject, out, resume, label, dashboard, observer, live_page))


class _Logging(grid_run.Observer):
    def dashboard(self, link: str) -> None:
        logging.getLogger("throughput").info("Dashboard: %s", link)


def subject_of(
    experiment: Any, X: Any = None, y: Any = None, blocks: Any = None, measure: Any = None
) -> Subject:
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
        if measure is not None:
            document |= read_mapping({"measure": {**document.get("measure", {}), **measure}})
        machine = this_machine()
        resolved = resolve(document, name, machine)
    return Subject(resolved, machine, source, folder, pickled, None if X is None else (X, y))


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
