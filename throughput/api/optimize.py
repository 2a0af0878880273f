"""`throughput.optimize`."""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

from throughput.api.workers import machine_and_layout
from throughput.errors import InputError
from throughput.records.layout import Layout


def optimize(
    study: Any,
    objective: Callable[[Any], Any],
    n_trials: int | None = None,
    timeout: float | None = None,
    layout: Layout | str | None = None,
    scheduler: Any = None,
    *,
    catch: Iterable[type[Exception]] | type[Exception] = (),
    callbacks: Iterable[Callable[[Any, Any], None]] | None = None,
    show_progress_bar: bool = False,
) -> None:
    """Run an Optuna study, with each trial's objective in a worker that has its own CPUs or card.

    The study, its sampler, its pruner and its storage stay in this process, and behave as in
    `study.optimize`. A worker that crashes fails only its own trial.

    Parameters
    ----------
    study : optuna.Study
        The study to add trials to.
    objective : callable
        Takes a trial and returns its value or values. It sees your modules and their values as
        they are. One that writes to a global variable runs in this process, with a warning.
    n_trials : int, optional
        How many trials to run.
    timeout : float, optional
        The seconds after which no new trial starts.
    layout : Layout or str, optional
        The workers, threads and GPUs to train on, as in "8x2". By default, a worker for each CPU.
    scheduler : distributed.Client, str or path, optional
        A Dask cluster to train on: a client, an address or a scheduler file.
    catch : exception class or tuple of them, optional
        Errors that fail only their own trial, as in `study.optimize`.
    callbacks : list of callable, optional
        Called in this process after each trial, as in `study.optimize`.
    show_progress_bar : bool, default False
        Whether to show Optuna's progress bar.

    Examples
    --------
    >>> import optuna
    >>> import throughput
    >>> study = optuna.create_study()
    >>> throughput.optimize(study, lambda trial: trial.suggest_float("x", -5, 5) ** 2, n_trials=10)
    >>> len(study.trials)
    10
    """
    if not hasattr(study, "optimize") or not callable(objective):
        raise InputError("optimize: give a study from optuna.create_study, and then its objective")
    from throughput.search.callers.studies.trials import Limits, Trials  # It imports Optuna.
    from throughput.search.engine import driver

    machine, checked_layout = machine_and_layout(layout, scheduler)
    where = driver.Where(machine, checked_layout, scheduler)
    caught = (catch,) if isinstance(catch, type) else tuple(catch)
    limits = Limits(n_trials, timeout)
    # `Trials` turns the study's trials into tasks, which the driver runs on workers. An error that
    # ends the study is held until the workers have stopped.
    with closing(Trials(study, objective, limits, caught, callbacks, show_progress_bar)) as trials:
        driver.train(trials.work(), where)
    trials.raise_any_error()
