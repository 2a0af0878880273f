"""A search of the drop-in classes: chooses where scikit-learn's fits run, and runs them there."""

import logging
import multiprocessing
import pickle
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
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
from throughput.search import caught_warnings, joblib_fits
from throughput.search.backends import Backend
from throughput.search.backends.in_process import CallerBackend, ThreadBackend, threads_can_take
from throughput.search.backends.pool import PoolBackend
from throughput.search.backends.processes import guess_layout
from throughput.search.cross_validation import Arrays, CrossValidation, Scoring
from throughput.search.engine import run_search
from throughput.search.joblib_fits import FitCall, joblib_is_configured
from throughput.search.module_state import own_modules_state
from throughput.search.progress import Progress
from throughput.search.refit import refitting
from throughput.search.sharing.planner import is_plain
from throughput.search.sklearn_internals import is_from_make_scorer
from throughput.search.sources import WorkLeft
from throughput.search.sources.longest_first import LongestFirst
from throughput.search.tasks import FitResult, FitTask
from throughput.search.verbose import VerboseProgress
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
        trainer = _trainer_for(calls, self.scoring, seed, self.has_callbacks)
        folds = len(trainer.folds.splits)
        candidates = [call.options["parameters"] for call in calls[::folds]]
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
            results = _Results(shown, self.error_score)
            must_stay = self._must_stay(calls)
            if reason := self._reason_for_joblib(tasks, "gpu" in planner.devices, must_stay):
                self._run_with_joblib(calls, seed, reason, results)
            else:
                is_known = planner.are_library_code and not self.has_callbacks
                is_known = is_known and _is_library_call(calls[0], self.scoring)
                self._run_tasks(trainer, tasks, results, must_stay, is_known)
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

    def _reason_for_joblib(self, tasks: Sequence[FitTask], on_gpu: bool, must_stay: bool) -> str:
        """Say why the fits are made just as scikit-learn would make them, if they are."""
        if self._has_own_workers:
            return ""
        if on_gpu:
            return "the estimator has a GPU, and the search has no layout"
        # The user may have given joblib a cluster, or a part of this machine.
        if joblib_is_configured() and joblib.effective_n_jobs(self.n_jobs) > 1:
            return "they ran on the backend that joblib was given"
        return tasks[0].reason if must_stay and not any(task.shares_work for task in tasks) else ""

    def _run_with_joblib(
        self, calls: Sequence[FitCall], seed: int, reason: str, results: "_Results"
    ) -> None:
        needs_no_check = self.n_jobs in (None, 1) or joblib_is_configured()
        n_jobs = self.n_jobs if needs_no_check or joblib_fits.can_be_sent(calls) else 1
        self.layout_used = Layout(joblib.effective_n_jobs(n_jobs), pin=False)
        results.progress.set_capacity(self.layout_used.workers)
        folds = calls[0].options["split_progress"][1]
        for number, scores in enumerate(
            joblib_fits.run_with_joblib(calls, n_jobs, seed, self.pre_dispatch)
        ):
            seconds, left = scores["fit_time"] + scores["score_time"], len(calls) - number - 1
            record = Fitted(number // folds, number % folds, seconds, not_saved=reason)
            results.progress.record([FitTask({})], seconds, WorkLeft(left, left))
            results.add([FitResult(record, scores)], with_lines=False)
            results.progress.report()

    def _run_tasks(
        self,
        trainer: CrossValidation,
        tasks: Sequence[FitTask],
        results: "_Results",
        must_stay: bool,
        is_known_code: bool,
    ) -> None:
        source, machine, given = LongestFirst(tasks), self.machine, self.layout

        def run_on(backend: Backend) -> None:
            run_search(source, backend, results.add, results.progress)

        if self.scheduler is not None:
            self._run_on_cluster(trainer, source, run_on)
            return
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
            placed = replace(layout, pin=self._has_whole_machine)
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
        self, trainer: CrossValidation, source: LongestFirst, run_on: Callable[[Backend], None]
    ) -> None:
        from throughput.observer import Logging
        from throughput.remote.client import connected
        from throughput.search.backends.cluster import ClusterBackend, checked_workers

        given, tasks = self.layout, source.remaining().tasks
        with connected(self.scheduler, "off", observer := Logging()) as cluster:
            workers = checked_workers(cluster, given, observer.warn)
            backend = ClusterBackend(cluster, workers, given, trainer, tasks, observer.warn)
            self.layout_used = backend.layout
            source.set_layout(backend.layout)
            run_on(backend)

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


class _Results:
    """Collects fits' results, and gives the caller their output, warnings and errors."""

    def __init__(self, shown: VerboseProgress | None, error_score: Any) -> None:
        self._shown, self._error_score, self.progress = shown, error_score, shown or Progress()
        self._results: list[FitResult] = []
        # Makes a call on the caller's own thread, where a fit may have the warnings redirected.
        self.in_caller: Callable[[Callable[[], object]], object] = lambda call: call()

    def add(self, results: Iterable[FitResult], with_lines: bool = True) -> None:
        for result in results:
            self._results.append(result)
            for stream, text in ((sys.stdout, result.output), (sys.stderr, result.error_output)):
                if text:
                    print(text.decode(errors="replace"), end="", file=stream)
            if result.warnings:
                self.in_caller(partial(caught_warnings.show, result.warnings))
            if error := result.exception:
                raise pickle.loads(error) if isinstance(error, bytes) else error
            if result.record.error and self._error_score == "raise":
                raise RuntimeError(f"a fit failed: {result.record.error}")
            if self._shown:
                scores = result.scores or self._scores_of_lost(result)
                self._shown.add(result.record.candidate, result.record.fold, scores, with_lines)

    def records(self) -> list[Fitted]:
        return [result.record for result in self._results]

    def scores(self) -> list[dict[str, Any]]:
        ordered = sorted(self._results, key=lambda own: (own.record.candidate, own.record.fold))
        return [result.scores or self._scores_of_lost(result) for result in ordered]

    def _scores_of_lost(self, lost: FitResult) -> dict[str, Any]:
        """Describe a fit whose worker died as scikit-learn describes one that raised."""
        like = next((own.scores for own in self._results if own.scores), {"test_scores": None})
        scores: dict[str, Any] = {"fit_error": lost.record.error, "fit_time": 0, "score_time": 0}
        for key in like.keys() & {"test_scores", "train_scores"}:
            names = like[key] if isinstance(like[key], dict) else None
            scores[key] = dict.fromkeys(names, self._error_score) if names else self._error_score
        return like | scores


def _trainer_for(
    calls: Sequence[FitCall], scoring: Any, seed: int, has_callbacks: bool
) -> CrossValidation:
    (estimator, X, y), options = calls[0].arguments, calls[0].options
    folds = options["split_progress"][1]
    splits = [(call.options["train"], call.options["test"]) for call in calls[:folds]]
    # Only scikit-learn's own scorers are known to want nothing of a model but its predictions.
    needs_only_predictions = all(
        isinstance(scorer, str | None) or is_from_make_scorer(scorer)
        for scorer in _scorers(scoring)
    )
    callbacks = {
        divmod(number, folds): {name: call.options[name] for name in ("caller", "callback_ctx")}
        for number, call in enumerate(calls if has_callbacks else ())
    }
    trainer = CrossValidation(
        estimator,
        Arrays(X, y, splits, options["fit_params"], options["score_params"]),
        Scoring(
            options["scorer"],
            options["error_score"],
            needs_only_predictions,
            options["return_train_score"],
        ),
        seed=seed,
        callbacks=callbacks,
    )
    trainer.max_cache_bytes = MAX_CACHE_BYTES
    return trainer


def _is_library_call(call: FitCall, scoring: Any) -> bool:
    """Whether the scorers are given by name, and no function of the user's is given to the fits."""
    return all(isinstance(scorer, str | None) for scorer in _scorers(scoring)) and all(
        is_library_code(value) and not isinstance(value, list | tuple | dict)
        for value in call.options["fit_params"].values()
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
