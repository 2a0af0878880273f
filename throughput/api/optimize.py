"""`throughput.optimize`."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from throughput.api.workers import usable_layout
from throughput.errors import InputError
from throughput.machine.environment import environment_kept
from throughput.machine.resources import this_machine
from throughput.records.layout import Layout
from throughput.search.backends import Backend
from throughput.search.backends.pool import PoolBackend
from throughput.search.backends.processes import guess_layout
from throughput.search.engine import run_search
from throughput.search.objective import Objective
from throughput.search.progress import Progress
from throughput.search.sources.trials import Trials, WorkerDied

# With no number of trials, a layout is chosen as if for this many.
_MANY_TRIALS = 10_000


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
        Takes a trial and returns its value or values. It is sent to the workers with the data that
        it refers to, whose arrays they can only read.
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
    machine, source = this_machine(), Trials()
    given = (
        None if layout is None else usable_layout(layout, machine if scheduler is None else None)
    )
    trainer, trials = Objective(objective, source.take_request), n_trials or _MANY_TRIALS
    with environment_kept(), ExitStack() as stack:
        backend: Backend
        if scheduler is None:
            chosen = given or Layout(guess_layout(machine, trials, 0).workers)
            backend, workers = PoolBackend(machine, chosen, trainer, not given), chosen.workers
        else:
            from throughput.search.backends.cluster import on_cluster

            backend = cluster = stack.enter_context(on_cluster(scheduler, given, trainer, trials))
            chosen, workers = cluster.layout, cluster.models_at_once
        source.set_layout(chosen)
        # The engine has this thread, so that Ctrl-C need not wait for Optuna's trials to end.
        loop = stack.enter_context(ThreadPoolExecutor(1, "throughput-study")).submit(
            study.optimize,
            source.run,
            n_trials,
            timeout,
            n_jobs=workers,
            catch=(WorkerDied, *([catch] if isinstance(catch, type) else catch)),
            callbacks=callbacks,
            show_progress_bar=show_progress_bar,
        )
        loop.add_done_callback(lambda _: source.end())
        try:
            run_search(source, backend, lambda results: None, Progress())
        except BaseException as error:
            source.end(error)
            raise
        loop.result()
