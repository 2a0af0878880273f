"""A search of the drop-in classes: chooses where scikit-learn's fits run, and runs them there."""

import logging
import pickle
import sys
import zlib
from collections.abc import Generator, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import joblib
import numpy as np
from msgspec.structs import replace

from throughput.errors import InputError
from throughput.machine.environment import environment_kept
from throughput.observer import Logging
from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.remote.client import connected
from throughput.search import caught_warnings, joblib_fits
from throughput.search.backends import Backend
from throughput.search.backends.cluster import ClusterBackend, checked_workers
from throughput.search.backends.in_process import CallerBackend, ThreadBackend, threads_can_take
from throughput.search.backends.local import LocalBackend, guess_layout
from throughput.search.cross_validation import Arrays, CrossValidation, Scoring, raise_pickled
from throughput.search.engine import run_search
from throughput.search.joblib_fits import FitCall, joblib_is_configured
from throughput.search.progress import Progress
from throughput.search.refit import refitting
from throughput.search.sharing import split_off_final
from throughput.search.sharing.planner import settings_of
from throughput.search.sources import TaskSource
from throughput.search.sources.all_candidates import AllCandidates
from throughput.search.tasks import FitResult, FitTask
from throughput.units import plural
from throughput.workloads.layout_params import devices_in


@dataclass
class DropInSearch:
    """Runs the fits of one call of a search class's `fit`.

    The fields are the search's own arguments. After its fits, `layout` is the one that was used.
    scikit-learn's callbacks reach only the fits that scikit-learn makes itself.
    """

    machine: Machine
    layout: Layout | None
    scheduler: Any
    n_jobs: int | None
    pre_dispatch: Any
    scoring: Any
    error_score: Any
    refits: bool
    has_callbacks: bool

    def taking_over_fits(self) -> AbstractContextManager[None]:
        """Return the context in which to call scikit-learn's `fit`."""
        self._models: Iterable[Any] = ()
        return joblib_fits.fits_run_by(self._run, self._before_refit)

    def _run(self, calls: Sequence[FitCall]) -> list[dict[str, Any]]:
        """Run the collected fits, and return their scores in their order: by candidate and fold."""
        seed = _seed_of_global_state()
        self._trainer = trainer = _trainer_for(calls, _needs_only_predictions(self.scoring), seed)
        folds, planner = range(len(trainer.folds.splits)), trainer.planner()
        candidates = [call.options["parameters"] for call in calls[:: len(folds)]]
        tasks = planner.tasks(dict(enumerate(candidates)), folds)
        for reason, count in planner.refusals.items():
            message = "No work is shared for %s, because %s."
            logging.getLogger("throughput").info(message, plural(count, "candidate"), reason)
        described = list(settings_of(trainer.estimator, candidates))
        self._models = {id(model): model for model, _ in described}.values()
        devices = {device for _, settings in described for device in devices_in(settings)}
        if self.layout and (contrary := devices & {"cpu" if self.layout.gpus else "gpu"}):
            raise InputError(
                f"layout: {self.layout} contradicts the estimator's own device, which is a "
                f"{contrary.pop().upper()}; change one of them, or leave the layout out"
            )
        with environment_kept():
            if self._needs_engine(tasks, "gpu" in devices):
                scores = self._run_tasks(tasks, calls)
            else:
                scores = self._run_plain(tasks, calls, seed, "gpu" in devices)
        if not self.refits and _seed_of_global_state() == seed:
            np.random.random()  # No refit will draw, and the next search must not repeat this one.
        return scores

    def _before_refit(self, stack: ExitStack) -> None:
        if self.layout and self.scheduler is None:
            cpus = min(self.layout.workers * self.layout.threads, int(self.machine.usable_cpus))
            stack.enter_context(refitting(self._models, cpus))

    def _needs_engine(self, tasks: Sequence[FitTask], on_gpu: bool) -> bool:
        if self.layout or self.scheduler is not None:
            return True
        # The user may have given joblib a cluster, or a part of this machine.
        has_own_workers = joblib_is_configured() and joblib.effective_n_jobs(self.n_jobs) > 1
        is_shared = any(task.sharing for task in tasks)
        return is_shared and not (on_gpu or has_own_workers or self.has_callbacks)

    def _run_plain(
        self, tasks: Sequence[FitTask], calls: Sequence[FitCall], seed: int, on_gpu: bool
    ) -> list[dict[str, Any]]:
        """Use every CPU, unless the user has chosen otherwise or the fits need a card."""
        layout, is_configured = replace(self._guess(len(calls)), pin=False), joblib_is_configured()
        may_leave_process = self.n_jobs is not None or joblib_fits.can_be_sent(calls)
        if layout.workers > 1 and may_leave_process and not on_gpu and not is_configured:
            self.layout = layout
            folds = len(self._trainer.folds.splits)
            costs = {n * folds + task.fold: task.cost for task in tasks for n in task.candidates}
            order = sorted(range(len(calls)), key=lambda number: -costs[number])
            longest_first = [calls[number] for number in order]
            scores = joblib_fits.run_with_joblib(
                longest_first, None, layout, seed, self.pre_dispatch
            )
            return [own for _, own in sorted(zip(order, scores, strict=True), key=itemgetter(0))]
        has_room_for_only_one = layout.workers == 1 < len(calls)
        n_jobs = 1 if has_room_for_only_one and not is_configured else self.n_jobs
        self.layout = Layout(joblib.effective_n_jobs(n_jobs), pin=False)
        return joblib_fits.run_with_joblib(calls, n_jobs, None, seed, self.pre_dispatch)

    def _run_tasks(
        self, tasks: Sequence[FitTask], calls: Sequence[FitCall]
    ) -> list[dict[str, Any]]:
        source, progress = AllCandidates.longest_first(tasks), Progress()
        results: list[FitResult] = []

        def store(finished: list[FitResult]) -> None:
            results.extend(finished)
            for result in finished:
                self._pass_on(result)

        with closing(self._backends(source, tasks, calls)) as backends:
            for backend in backends:
                run_search(source, backend, store, progress)
        results.sort(key=lambda result: (result.record.candidate, result.record.fold))
        return [result.scores or self._scores_of_lost(result, results) for result in results]

    def _backends(
        self, source: TaskSource, tasks: Sequence[FitTask], calls: Sequence[FitCall]
    ) -> Generator[Backend, None, None]:
        """Yield the backends to use, each for what the one before has left, and note the layout."""
        trainer, machine, given = self._trainer, self.machine, self.layout
        if self.scheduler is not None:
            with connected(self.scheduler, "off", observer := Logging()) as cluster:
                workers = checked_workers(cluster, given, observer.warn)
                remote = ClusterBackend(cluster, workers, given, trainer, len(tasks), observer.warn)
                self.layout = remote.layout
                source.set_layout(remote.layout)
                yield remote
            return

        layout = given or self._guess(len(tasks))
        must_stay = not given and (joblib_is_configured() or self.n_jobs == 1)
        if not given and not must_stay and self._suits_threads(layout, tasks):
            source.set_layout(layout)
            yield ThreadBackend(machine, layout, trainer.in_caller)
        elif must_stay or (not given and not joblib_fits.can_be_sent(calls)):
            # As in scikit-learn, the fits stay in this process, and keep their own threads.
            self.layout, trainer.memory_limit_bytes = Layout(pin=False), machine.available_bytes
            yield CallerBackend(trainer.in_caller())
            return
        source.set_layout(layout)
        yield (local := LocalBackend(machine, layout, trainer, is_guess=not given))
        self.layout = local.layout

    def _suits_threads(self, layout: Layout, tasks: Sequence[FitTask]) -> bool:
        """Whether none of the user's own code runs, and every strategy `suits_threads`."""
        trainer = self._trainer
        return (
            threads_can_take(layout, trainer.data_bytes)
            and all(isinstance(scorer, str | None) for scorer in _scorers(self.scoring))
            and split_off_final(trainer.estimator)[2] is trainer.estimator
            and all(
                task.sharing and trainer.strategies[task.sharing.strategy].suits_threads
                for task in tasks
            )
        )

    def _guess(self, tasks: int) -> Layout:
        machine, data_bytes = self.machine, self._trainer.data_bytes
        if self.n_jobs in (None, -1):
            return guess_layout(machine, tasks, data_bytes)
        cpus = min(joblib.effective_n_jobs(self.n_jobs), machine.usable_cpus)
        # Several searches that each take a part of the machine must not all pin to its start.
        return replace(
            guess_layout(replace(machine, quota_cpus=cpus), tasks, data_bytes), pin=False
        )

    def _pass_on(self, result: FitResult) -> None:
        """Give the caller a fit's output and warnings, and any error that scikit-learn raised."""
        sys.stdout.write(result.output.decode(errors="replace"))
        caught_warnings.show(result.warnings)
        if result.exception:
            raise_pickled(result.exception)
        if result.record.error and self.error_score == "raise":
            raise RuntimeError(f"a fit failed: {result.record.error}")

    def _scores_of_lost(self, lost: FitResult, results: Sequence[FitResult]) -> dict[str, Any]:
        """Describe a fit whose worker died as scikit-learn describes one that raised."""
        like = next((result.scores for result in results if result.scores), {"test_scores": None})
        scores: dict[str, Any] = {"fit_error": lost.record.error, "fit_time": 0, "score_time": 0}
        for key in like.keys() & {"test_scores", "train_scores"}:
            names = like[key] if isinstance(like[key], dict) else None
            scores[key] = dict.fromkeys(names, self.error_score) if names else self.error_score
        return like | scores


def _trainer_for(
    calls: Sequence[FitCall], needs_only_predictions: bool, seed: int
) -> CrossValidation:
    (estimator, X, y), options = calls[0].arguments, calls[0].options
    folds = options["split_progress"][1]
    splits = [(call.options["train"], call.options["test"]) for call in calls[:folds]]
    return CrossValidation(
        estimator,
        Arrays(X, y, splits, options["fit_params"], options["score_params"]),
        Scoring(
            options["scorer"],
            options["error_score"],
            needs_only_predictions,
            options["return_train_score"],
        ),
        seed=seed,
    )


def _needs_only_predictions(scoring: Any) -> bool:
    """Only scikit-learn's own scorers are known to want nothing of a model but its predictions."""
    return all(
        isinstance(scorer, str | None) or type(scorer).__name__ == "_Scorer"
        for scorer in _scorers(scoring)
    )


def _scorers(scoring: Any) -> Iterable[Any]:
    if isinstance(scoring, dict):
        return scoring.values()
    return scoring if isinstance(scoring, list | tuple | set) else [scoring]


def _seed_of_global_state() -> int:
    """Return a seed that follows from `np.random.seed`, without drawing from that generator."""
    return zlib.crc32(pickle.dumps(np.random.get_state(legacy=False)))
