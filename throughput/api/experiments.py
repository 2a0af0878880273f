"""`throughput.grid`, `throughput.tune` and `throughput.sweep`, which each run an experiment.

An experiment names the data, the model and the layouts to try. A layout is how a machine is divided
among models: "8x2" is 8 workers with 2 threads each. The live page is a web page that shows a run's
progress.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from throughput.api.live_page import live_page
from throughput.api.run import Run, Sweep, load_measured
from throughput.api.timed_groups import with_its_groups
from throughput.api.workers import usable_layout
from throughput.benchmark import runs
from throughput.errors import InputError
from throughput.experiment.read import parse_limits
from throughput.experiment.setup import ExperimentSetup, RunOptions, setup_of
from throughput.machine.environment import restoring_environment
from throughput.records.layout import Layout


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

    A layout is a number of workers, of threads for each model, and of GPUs.

    Parameters
    ----------
    experiment : str, path, dict, estimator or callable
        An experiment's TOML file, a dict of the same shape, an estimator with scikit-learn's
        interface, or a function `fit(job)` that trains one model.
    X : DataFrame, array or sparse matrix, optional
        The features, in place of the experiment's `[data]`.
    y : array-like, optional
        The target, with one value for each row of `X`.
    grid : dict or list of dict, optional
        One `[[grid]]` block or several, in place of the experiment's.
    measure : dict, optional
        Keys of `[measure]`, over the experiment's.
    out : str or path, optional
        The run's folder. By default it is a new one under `reports/`.
    resume : bool, default False
        Finish the run in `out`, or this experiment's latest.
    dry_run : bool, default False
        Check everything and list the layouts, but measure nothing.
    label : str, optional
        A note to keep with the run.
    dashboard : str, optional
        "HOST:PORT", or "off". By default it is on loopback, at port 8787 or a free one.
    scheduler : distributed.Client, str or path, optional
        A Dask cluster to use in place of this machine: a client, an address or a scheduler file.

    Returns
    -------
    Run
        The figures of every layout.

    Raises
    ------
    InputError
        If the experiment, the data or the folder is not usable.

    Examples
    --------
    >>> import throughput
    >>> from sklearn.datasets import make_classification
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> X, y = make_classification(500, random_state=0)
    >>> model, quick = DecisionTreeClassifier(), {"repeats": 1, "seconds": 0.2}
    >>> run = throughput.grid(model, X, y, grid={"workers": [1, 2]}, measure=quick)
    >>> run.table["id"].tolist()
    ['1x1', '2x1']
    """
    setup = setup_of(experiment, X, y, grid, measure, label=label)
    with measured(setup, RunOptions(out, resume, dashboard, scheduler), dry_run) as run:
        run._write_reports()
    return run


def tune(
    experiment: Any,
    X: Any = None,
    y: Any = None,
    *,
    budget: str | float = "2m",
    max_memory: str | float | None = None,
    max_latency: str | float | None = None,
    out: str | os.PathLike[str] | None = None,
    label: str | None = None,
    dashboard: str | None = None,
    scheduler: Any = None,
) -> Run:
    """Find the best layout within a time budget, and store the run.

    Plausible layouts race, and the finalists are measured afresh. The experiment's `[[grid]]` is
    not used.

    Parameters
    ----------
    experiment : str, path, dict, estimator or callable
        An experiment's TOML file, a dict of the same shape, an estimator with scikit-learn's
        interface, or a function `fit(job)` that trains one model.
    X : DataFrame, array or sparse matrix, optional
        The features, in place of the experiment's `[data]`.
    y : array-like, optional
        The target, with one value for each row of `X`.
    budget : str or float, default "2m"
        How long it may take: seconds, or a duration such as "90s".
    max_memory : str or float, optional
        The most memory that the workers may take together: bytes, or a size such as "32GB".
    max_latency : str or float, optional
        The longest that one model may take: seconds, or a duration such as "30s".
    out : str or path, optional
        The run's folder. By default it is a new one under `reports/`.
    label : str, optional
        A note to keep with the run.
    dashboard : str, optional
        "HOST:PORT", or "off". By default it is on loopback, at port 8787 or a free one.
    scheduler : distributed.Client, str or path, optional
        A Dask cluster to use in place of this machine: a client, an address or a scheduler file.

    Returns
    -------
    Run
        The figures of the finalists. Its `best` is the layout to use.

    Raises
    ------
    InputError
        If the experiment, the data or the folder is not usable.

    Examples
    --------
    >>> import throughput
    >>> from sklearn.datasets import make_classification
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> X, y = make_classification(500, random_state=0)
    >>> run = throughput.tune(DecisionTreeClassifier(), X, y, budget="5s")
    >>> run.best.id in run.table["id"].tolist()
    True
    """
    limits = parse_limits(max_memory, max_latency)
    # `blocks={}` sets the experiment's `[[grid]]` aside.
    setup = setup_of(experiment, X, y, blocks={}, label=label).within_budget(budget, limits)
    options = RunOptions(out, dashboard=dashboard, scheduler=scheduler)
    with measured(setup, options) as run:
        run._write_reports()
    return run


def sweep(
    experiment: Any,
    X: Any = None,
    y: Any = None,
    *,
    sweep: Mapping[str, Any] | None = None,
    layout: Layout | str | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    dashboard: str | None = None,
    scheduler: Any = None,
    accept_code_change: bool = False,
) -> Sweep:
    """Train the real models of an experiment's `[sweep]` section, and store them.

    For an estimator that is a cross-validated search, whose best model is saved. For a function or
    a command it is a model for each index.

    Parameters
    ----------
    experiment : str, path, dict, estimator or callable
        An experiment's TOML file, a dict of the same shape, an estimator with scikit-learn's
        interface, or a function `fit(job)` that trains one model.
    X : DataFrame, array or sparse matrix, optional
        The features, in place of the experiment's `[data]`.
    y : array-like, optional
        The target, with one value for each row of `X`.
    sweep : dict, optional
        Keys of `[sweep]`, over the experiment's.
    layout : Layout or str, optional
        The layout to train at, such as a run's `best`. By default it is a worker for each CPU.
    out : str or path, optional
        The run's folder. By default it is a new one under `reports/`.
    resume : bool, default False
        Finish the run in `out`, or this experiment's latest.
    dashboard : str, optional
        "HOST:PORT", or "off". By default it is on loopback, at port 8787 or a free one.
    scheduler : distributed.Client, str or path, optional
        A Dask cluster to use in place of this machine: a client, an address or a scheduler file.
    accept_code_change : bool, default False
        With `resume`, keep the finished models although the workload's code has changed.

    Returns
    -------
    Sweep
        The ranked candidates, and the best model.

    Raises
    ------
    InputError
        If the experiment, the data or the folder is not usable.

    Examples
    --------
    >>> import throughput
    >>> from sklearn.datasets import make_classification
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> X, y = make_classification(500, random_state=0)
    >>> section = {"params": {"max_depth": [1, 3]}, "scoring": "roc_auc"}
    >>> throughput.sweep(DecisionTreeClassifier(), X, y, sweep=section).best_params
    {'max_depth': 3}
    """
    # `blocks={}` sets the experiment's `[[grid]]` aside.
    setup = setup_of(experiment, X, y, blocks={}, sweep=sweep)
    machine = setup.machine if scheduler is None else None
    checked_layout = None if layout is None else usable_layout(layout, machine)
    options = RunOptions(out, resume, dashboard, scheduler)
    with (
        restoring_environment(),  # Importing scikit-learn adds variables to `os.environ`.
        swept(setup, checked_layout, options, accept_code_change) as result,
    ):
        result._write_reports()
    return result


@contextmanager
def measured(setup: ExperimentSetup, options: RunOptions, dry_run: bool = False) -> Iterator[Run]:
    """Measure an experiment, here or on a cluster, and yield the finished run.

    The live page stays up during the block, in which the caller writes the reports. A `dry_run`
    checks everything and measures nothing. A page's `listener` is its socket, on which Dask's pages
    are served too.
    """
    if dry_run and options.scheduler is not None:
        raise InputError("a dry run checks this machine only; leave out the scheduler")
    setup = with_its_groups(setup)  # With `by` in `[sweep]`, each timed model is one group's.
    if dry_run:
        yield Run(runs.dry_run(setup))
    elif options.scheduler is not None:
        yield load_measured(runs.run_on_cluster(setup, options))
    else:
        with live_page(options.dashboard, options.observer, setup, "Measuring ") as page:
            options = options._replace(observer=page or options.observer)
            listener = page.listener if page else None
            folder = runs.run_grid(setup, options, listener)
            run = load_measured(folder)
            if page:
                page.finishing(run)
            yield run


@contextmanager
def swept(
    setup: ExperimentSetup, layout: Layout | None, options: RunOptions, accept_code_change: bool
) -> Iterator[Sweep]:
    """Train an experiment's sweep, and yield the result.

    The live page stays up during the block, in which the caller writes the reports. With no
    `layout`, one is chosen. `accept_code_change` lets a resumed sweep keep models that older code
    trained.
    """
    from throughput.search.callers.sweeps.run import run_sweep

    # A cluster has a dashboard of its own.
    address = options.dashboard if options.scheduler is None else "off"
    with live_page(address, options.observer, setup) as page:
        options = options._replace(observer=page or options.observer)
        listener = page.listener if page else None
        manifest, summary = run_sweep(setup, layout, options, listener, accept_code_change)
        result = Sweep(manifest, summary)
        if page:
            page.finishing(result)
        yield result
