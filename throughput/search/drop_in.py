"""A search of the drop-in classes: chooses where scikit-learn's fits run, and runs them there."""

import logging
import multiprocessing
import pickle
import threading
import zlib
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import joblib
import numpy as np
from msgspec.structs import replace

from throughput.analysis.sharing import summarise_sharing
from throughput.errors import InputError
from throughput.machine.environment import environment_kept
from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.records.run import Fitted
from throughput.search import joblib_fits
from throughput.search.backends import Backend
from throughput.search.backends.in_process import CallerBackend, ThreadBackend, threads_can_take
from throughput.search.backends.pool import PoolBackend
from throughput.search.backends.processes import guess_layout
from throughput.search.cross_validation import Arrays, CrossValidation, Scoring
from throughput.search.engine import run_search
from throughput.search.joblib_fits import joblib_is_configured
from throughput.search.module_state import own_modules_state
from throughput.search.refit import refitting
from throughput.search.results import SearchResults
from throughput.search.sharing.planner import TaskPlanner, is_plain
from throughput.search.sklearn_internals import FitCall, is_from_make_scorer
from throughput.search.sources import WorkLeft
from throughput.search.sources.longest_first import LongestFirst
from throughput.search.tasks import FitResult, FitTask
from throughput.search.verbose import VerboseProgress
from throughput.system import SYSTEM
from throughput.units import plural
from throughput.workloads.layout_params import is_library_code

# Larger data is held for one fold at a time, so that a search needs no more memory than its fits.
MAX_CACHE_BYTES = 128_000_000
_MAX_SPARE_THREADS = 3


@dataclass
class DropInSearch:
    """Runs the fits of one call of a search class's `fit`.

    The fields are the search's own arguments. After its fits, `layout_used` and `records` say how
    they ran. A subclass's `_run_search` may ask for fits several times.
    """

    machine: Machine
    layout: Layout | None
    scheduler: Any
    n_jobs: int | None
    pre_dispatch: Any
    scoring: Any
    error_score: Any
    refit: Any
    verbose: int
    has_callbacks: bool
    layout_used: Layout | None = None
    records: list[Fitted] = field(default_factory=list)
    _models: list[Any] = field(default_factory=list)

    def taking_over_fits(self) -> AbstractContextManager[None]:
        """Return the context in which to call scikit-learn's `fit`."""
        return joblib_fits.fits_run_by(self._run, self._before_refit)

    def _run(self, calls: Sequence[FitCall]) -> list[dict[str, Any]]:
        """Run the collected fits, and return their scores in their order: by candidate and fold."""
        seed, machine = _seed_of_global_state(), self.machine
        trainer = _trainer_for(calls, self.scoring, self.error_score, seed, self.has_callbacks)
        folds = len(trainer.folds.splits)
        candidates = [call.candidate for call in calls[::folds]]
        planner = trainer.planner(machine.available_bytes / machine.whole_cpus)
        tasks = planner.tasks(dict(enumerate(candidates)), range(folds))
        values = (value for params in candidates for value in params.values())
        trainer.searched_objects = [value for value in values if not is_plain(value)]
        self._models += planner.models.values()
        if self.layout and (contrary := planner.devices & {"cpu" if self.layout.gpus else "gpu"}):
            raise InputError(
                f"layout: {self.layout} contradicts the estimator's own device, which is a "
                f"{contrary.pop().upper()}; change one of them, or leave the layout out"
            )
        with environment_kept(), ExitStack() as stack:
            shown = None
            if self.verbose:
                shown = VerboseProgress(self.verbose, candidates, folds, self.refit)
                stack.callback(shown.close)
            results = SearchResults(shown, self.error_score)
            must_stay, on_gpu = self._must_stay(calls), "gpu" in planner.devices
            if on_gpu and not must_stay and not self._has_own_workers:
                self.layout = self._worker_for_each_card(calls[0], planner, len(tasks))
            if self.scheduler is not None:
                self._run_on_cluster(trainer, tasks, results, on_gpu)
            elif reason := self._reason_for_joblib(tasks, on_gpu, must_stay):
                self._run_with_joblib(calls, seed, reason, results, on_gpu)
            else:
                is_known = planner.are_library_code and not self.has_callbacks
                is_known = is_known and _is_library_call(calls[0], self.scoring)
                self._run_here(trainer, tasks, results, must_stay, is_known)
        self.records += results.records()
        for reason, count in summarise_sharing(results.records()).not_saved.items():
            message = "%s trained, because %s."
            logging.getLogger("throughput").info(message, plural(count, "fit"), reason)
        if not self.refit and _seed_of_global_state() == seed:
            np.random.random()  # No refit will draw, and the next search must not repeat this one.
        return results.scores()

    def _before_refit(self, stack: ExitStack) -> None:
        if (layout := self.layout_used) and self.scheduler is None:
            cpus = min(layout.workers * layout.threads, int(self.machine.usable_cpus))
            stack.enter_context(refitting(self._models, cpus))

    @property
    def _has_own_workers(self) -> bool:
        return bool(self.layout) or self.scheduler is not None

    def _must_stay(self, calls: Sequence[FitCall]) -> bool:
        """Whether the fits belong in this process, as they would in scikit-learn."""
        # A callback may keep state, and a process of a pool has only a share of the machine.
        is_bound_here = self.has_callbacks or multiprocessing.parent_process() is not None
        return not self._has_own_workers and (
            self.n_jobs == 1
            or (self.n_jobs is None and is_bound_here)
            or joblib_is_configured()
            or not joblib_fits.can_be_sent(calls)
        )

    def _worker_for_each_card(
        self, call: FitCall, planner: TaskPlanner, tasks: int
    ) -> Layout | None:
        """Return None where this process can do as well, by training one model at a time."""
        from throughput.machine.gpus import find_gpus

        is_on_a_card = any(hasattr(data, "__cuda_array_interface__") for data in call.arguments)
        if planner.devices != {"gpu"} or planner.name_a_card or is_on_a_card:
            return None
        self.machine = machine = replace(self.machine, gpus=find_gpus())
        cpus = (
            machine.whole_cores if self._has_whole_machine else joblib.effective_n_jobs(self.n_jobs)
        )
        cards = min(len(machine.gpus.cards), cpus, tasks)
        return Layout(cards, cpus // cards, cards, pin=False) if cards > 1 else None

    def _reason_for_joblib(self, tasks: Sequence[FitTask], on_gpu: bool, must_stay: bool) -> str:
        """Say why the fits are made just as scikit-learn would make them, if they are."""
        if self._has_own_workers:
            return ""
        # The user may have given joblib a cluster, or a part of this machine.
        if joblib_is_configured() and joblib.effective_n_jobs(self.n_jobs) > 1:
            return "they ran on the backend that joblib was given"
        if on_gpu:
            return "the estimator has a GPU, and the search has no layout"
        return tasks[0].reason if must_stay and not any(task.shares_work for task in tasks) else ""

    def _run_with_joblib(
        self, calls: Sequence[FitCall], seed: int, reason: str, results: SearchResults, on_gpu: bool
    ) -> None:
        n_jobs = self.n_jobs
        if n_jobs not in (None, 1) and not joblib_is_configured():
            # Processes would all take the same card, and each a share of its memory.
            n_jobs = 1 if on_gpu or not joblib_fits.can_be_sent(calls) else n_jobs
        self.layout_used = Layout(joblib.effective_n_jobs(n_jobs), pin=False)
        results.progress.set_capacity(self.layout_used.workers)
        folds = calls[0].fold_and_folds[1]
        for number, scores in enumerate(
            joblib_fits.run_with_joblib(calls, n_jobs, seed, self.pre_dispatch)
        ):
            seconds, left = scores["fit_time"] + scores["score_time"], len(calls) - number - 1
            record = Fitted(number // folds, number % folds, seconds, not_saved=reason)
            results.progress.record([FitTask({})], seconds, WorkLeft(left, left))
            results.add([FitResult(record, scores)], with_lines=False)
            results.progress.report()

    def _run_here(
        self,
        trainer: CrossValidation,
        tasks: Sequence[FitTask],
        results: SearchResults,
        must_stay: bool,
        is_known_code: bool,
    ) -> None:
        source, machine, given = LongestFirst(tasks), self.machine, self.layout

        def run_on(backend: Backend) -> None:
            run_search(source, backend, results.add, results.progress)

        if must_stay:  # The fits also keep their own threads.
            self.layout_used, trainer.memory_limit_bytes = (
                Layout(pin=False),
                machine.available_bytes,
            )
            run_on(CallerBackend(trainer.in_caller()))
            return

        self.layout_used = layout = given or self._guess(len(tasks), trainer.data_bytes)
        source.set_layout(layout)
        if not given and is_known_code and _suits_threads(trainer, layout, tasks):
            placed = replace(layout, pin=self._has_whole_machine and SYSTEM.pins_threads)
            run_on(ThreadBackend(machine, placed, trainer.in_caller))
            if not source.remaining().tasks:
                self.layout_used = placed
                return
        if not given and self._has_whole_machine:
            source.last_tasks = layout.workers
            source.spare_threads = min(layout.workers - 1, _MAX_SPARE_THREADS)
        # With an `n_jobs`, scikit-learn spares the caller from a crash of the user's code.
        may_train = not given and (self.n_jobs is None or is_known_code)
        is_main = threading.current_thread() is threading.main_thread()
        callers_trainer = trainer.in_caller() if may_train and is_main else None
        state = own_modules_state() if callers_trainer and not is_known_code else {}
        pool = PoolBackend(machine, layout, trainer, not given, callers_trainer, state)
        results.in_caller = pool.in_caller
        pool.run(partial(run_on, pool))
        self.layout_used = pool.layout

    def _run_on_cluster(
        self,
        trainer: CrossValidation,
        tasks: Sequence[FitTask],
        results: SearchResults,
        on_gpu: bool,
    ) -> None:
        from throughput.observer import Logging
        from throughput.remote.client import connected
        from throughput.search.backends.cluster import ClusterBackend
        from throughput.search.backends.cluster_layout import one_for_each_card
        from throughput.search.backends.cluster_start import first_workers

        given, source, warn = self.layout, LongestFirst(tasks), cache(Logging().warn)
        with connected(self.scheduler, "off", Logging()) as cluster:
            workers = first_workers(cluster, given, len(tasks), warn)
            if on_gpu and not given:
                given = one_for_each_card(workers)
            backend = ClusterBackend(cluster, workers, given, trainer, len(tasks), warn)
            source.set_layout(backend.layout)
            run_search(source, backend, results.add, results.progress)
            self.layout_used = backend.layout

    @property
    def _has_whole_machine(self) -> bool:
        return self.n_jobs in (None, -1)

    def _guess(self, tasks: int, data_bytes: int) -> Layout:
        """Workers are not pinned, since other searches may run beside this one."""
        machine = self.machine
        if not self._has_whole_machine:
            cpus = min(joblib.effective_n_jobs(self.n_jobs), machine.usable_cpus)
            machine = replace(machine, quota_cpus=cpus)
        return replace(guess_layout(machine, tasks, data_bytes), pin=False)


def _trainer_for(
    calls: Sequence[FitCall], scoring: Any, error_score: Any, seed: int, has_callbacks: bool
) -> CrossValidation:
    first = calls[0]
    estimator, X, y = first.arguments
    folds = first.fold_and_folds[1]
    splits = [call.split for call in calls[:folds]]
    # Only scikit-learn's own scorers are known to want nothing of a model but its predictions.
    needs_only_predictions = all(
        isinstance(scorer, str | None) or is_from_make_scorer(scorer)
        for scorer in _scorers(scoring)
    )
    callbacks = {
        divmod(number, folds): call.callback_options
        for number, call in enumerate(calls if has_callbacks else ())
    }
    trainer = CrossValidation(
        estimator,
        Arrays(X, y, splits, *first.metadata),
        Scoring(first.scorer, error_score, needs_only_predictions, first.scores_training_rows),
        seed=seed,
        callbacks=callbacks,
    )
    trainer.max_cache_bytes = MAX_CACHE_BYTES
    return trainer


def _is_library_call(call: FitCall, scoring: Any) -> bool:
    """Whether the scorers are given by name, and no function of the user's is given to the fits."""
    return all(isinstance(scorer, str | None) for scorer in _scorers(scoring)) and all(
        is_library_code(value) and not isinstance(value, list | tuple | dict)
        for value in call.metadata[0].values()
    )


def _suits_threads(trainer: CrossValidation, layout: Layout, tasks: Sequence[FitTask]) -> bool:
    names = {task.sharing and task.sharing.strategy for task in tasks}
    return threads_can_take(layout, trainer.data_bytes) and all(
        name and trainer.strategies[name].suits_threads for name in names
    )


def _scorers(scoring: Any) -> Iterable[Any]:
    if isinstance(scoring, dict):
        return scoring.values()
    return scoring if isinstance(scoring, list | tuple | set) else [scoring]


def _seed_of_global_state() -> int:
    """Return a seed that follows from `np.random.seed`, without drawing from that generator."""
    return zlib.crc32(pickle.dumps(np.random.get_state(legacy=False)))
