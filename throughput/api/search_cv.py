"""`throughput.GridSearchCV` and `throughput.RandomizedSearchCV`."""

import pickle
import sys
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import joblib
import numpy as np
from msgspec.structs import replace
from sklearn import model_selection
from sklearn.base import BaseEstimator

from throughput.api.workers import usable_layout
from throughput.errors import InputError
from throughput.machine.environment import environment_kept
from throughput.machine.resources import this_machine
from throughput.observer import Logging
from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.remote.connect import connected
from throughput.search import allow_list, plain_fits, relay
from throughput.search.backlog import Backlog
from throughput.search.folds import Arrays, CrossValidation, Scoring
from throughput.search.interception import FitCall, fits_run_by
from throughput.search.refit import only_forests_take_threads
from throughput.search.sitting import Search, first_guess
from throughput.search.thread_crew import threads_can_take
from throughput.search.visit import Visit
from throughput.search.work import FitResult, Unit
from throughput.workloads.layout_params import devices_in


class _OnPlacedWorkers:
    """Decides where a search's fits run. Everything else is scikit-learn's own."""

    error_score: Any
    layout: Layout | str | None
    n_jobs: int | None
    pre_dispatch: Any
    refit: Any
    scheduler: Any
    scoring: Any

    def __sklearn_clone__(self) -> Self:
        """A client can't be copied, so clones share it."""
        plain = object.__new__(type(self))
        vars(plain).update(vars(self), scheduler=None)
        copy: Self = BaseEstimator.__sklearn_clone__(plain)
        copy.scheduler = self.scheduler
        return copy

    def __getstate__(self) -> dict[str, Any]:
        """Nor can it be pickled, so its address stands in for it."""
        state: dict[str, Any] = dict(BaseEstimator.__getstate__(self))
        if hasattr(self.scheduler, "submit"):
            state["scheduler"] = getattr(self.scheduler.scheduler, "address", None)
        return state

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Cross-validate every candidate, and refit the best. `params` are as in scikit-learn."""
        refit_threads = 1

        def run(calls: Sequence[FitCall]) -> list[dict[str, Any]]:
            nonlocal refit_threads
            seed = _seed_of_global_state()
            trainer = _trainer_for(calls, allow_list.is_plain_scoring(self.scoring), seed)
            with environment_kept():
                scores = self._run(calls, trainer, seed)
            if not self.refit and _seed_of_global_state() == seed:
                np.random.random()  # No refit will draw, and the next search must not repeat this.
            if self.scheduler is None and only_forests_take_threads(trainer.settings()):
                used = self.layout_.workers * self.layout_.threads
                refit_threads = min(used, int(this_machine().usable_cpus))
            return scores

        def lend_threads(stack: ExitStack) -> None:
            if refit_threads > 1 and not plain_fits.joblib_is_configured():
                stack.enter_context(joblib.parallel_config("threading", n_jobs=refit_threads))

        with fits_run_by(run, lend_threads):
            super().fit(X, y, **params)  # type: ignore[misc]
        return self

    def _run(self, calls: Sequence[FitCall], trainer: CrossValidation, seed: int) -> list[Any]:
        machine, units = this_machine(), list(trainer.units())
        devices = {device for _, each in trainer.settings() for device in devices_in(each)}
        layout = None
        if self.layout is not None:
            layout = usable_layout(self.layout, None if self.scheduler is not None else machine)
            if contrary := devices & {"cpu" if layout.gpus else "gpu"}:
                raise InputError(
                    f"layout: {layout} contradicts the estimator's own device, which is a "
                    f"{contrary.pop().upper()}; change one of them, or leave the layout out"
                )
        elif self.scheduler is None:
            is_shared = any(unit.matrix is not None for unit in units)
            if "gpu" in devices or not is_shared or getattr(self, "_skl_callbacks", None):
                return self._run_plain(calls, trainer, machine, seed, "gpu" in devices)

        results: list[FitResult] = []

        def keep(finished: list[FitResult]) -> None:
            results.extend(finished)
            for result in finished:
                self._pass_on(result)

        if self.scheduler is None:
            search = Search(machine, trainer, trainer.preload(), Backlog.of(units), keep)
            self.layout_ = self._train_here(search, trainer, units, layout)
        else:
            with connected(self.scheduler, "off", Logging()) as cluster:
                stay, backlog = Visit(cluster, layout, Logging().warn), Backlog.of(units)
                self.layout_ = stay.layout_for(backlog)
                stay.run(trainer, backlog, keep)
        results.sort(key=lambda result: (result.record.candidate, result.record.fold))
        return [result.scores or self._scores_of_lost(result, results) for result in results]

    def _run_plain(
        self,
        calls: Sequence[FitCall],
        trainer: CrossValidation,
        machine: Machine,
        seed: int,
        on_gpu: bool,
    ) -> list[dict[str, Any]]:
        """Use every CPU, unless the user has chosen otherwise or the fits need a card."""
        layout = replace(self._first_guess(machine, len(calls), trainer.data_bytes), pin=False)
        is_free = self.n_jobs is not None or plain_fits.can_be_sent(calls)
        is_configured = plain_fits.joblib_is_configured()
        if on_gpu or is_configured or layout.workers == 1 or not is_free:
            is_room_for_one = layout.workers == 1 < len(calls)
            n_jobs = 1 if is_room_for_one and not is_configured else self.n_jobs
            self.layout_ = Layout(joblib.effective_n_jobs(n_jobs), pin=False)
            return plain_fits.run_with_joblib(calls, n_jobs, None, seed, self.pre_dispatch)
        self.layout_ = layout
        return plain_fits.run_with_joblib(calls, None, layout, seed, self.pre_dispatch)

    def _train_here(
        self, search: Search, trainer: CrossValidation, units: list[Unit], given: Layout | None
    ) -> Layout:
        if given:
            return search.run(given)
        layout = self._first_guess(search.machine, len(units), trainer.data_bytes)
        if (
            threads_can_take(layout, trainer.data_bytes)
            and allow_list.is_named_scoring(self.scoring)
            and trainer.runs_only_xgboost(units)
        ):
            search.begin_on_threads(layout, trainer.twin)
        return search.run(layout, data_bytes=trainer.data_bytes)

    def _first_guess(self, machine: Machine, tasks: int, data_bytes: int) -> Layout:
        if self.n_jobs in (None, -1):
            return first_guess(machine, tasks, data_bytes)
        cpus = min(joblib.effective_n_jobs(self.n_jobs), machine.usable_cpus)
        # Several searches that each take a part of the machine must not all pin to its start.
        return replace(first_guess(replace(machine, quota_cpus=cpus), tasks, data_bytes), pin=False)

    def _pass_on(self, result: FitResult) -> None:
        """Give the caller a fit's output and warnings, and any error that scikit-learn raised."""
        sys.stdout.write(result.output.decode(errors="replace"))
        relay.show(result.warnings)
        if result.exception:
            raise pickle.loads(result.exception)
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


def _trainer_for(calls: Sequence[FitCall], is_plain: bool, seed: int) -> CrossValidation:
    """scikit-learn lists the calls by candidate, and within each by fold."""
    (estimator, X, y), options = calls[0].arguments, calls[0].options
    folds = options["split_progress"][1]
    splits = [(call.options["train"], call.options["test"]) for call in calls[:folds]]
    return CrossValidation(
        estimator,
        [call.options["parameters"] for call in calls[::folds]],
        Arrays(X, y, splits, options["fit_params"], options["score_params"]),
        Scoring(options["scorer"], options["error_score"], is_plain, options["return_train_score"]),
        seed=seed,
    )


def _seed_of_global_state() -> int:
    """Return a seed that follows from `np.random.seed`, without drawing from that generator."""
    return zlib.crc32(pickle.dumps(np.random.get_state(legacy=False)))


class GridSearchCV(_OnPlacedWorkers, model_selection.GridSearchCV):  # type: ignore[misc]
    """scikit-learn's `GridSearchCV` on placed workers, sharing xgboost's rounds and matrices.

    `layout` is a `Layout` or its id. Without one it picks its own, within `n_jobs` CPUs if that is
    set, and `layout_` says which. A plain xgboost search may then run on threads of this process,
    and one with nothing to share runs on joblib's workers.
    `scheduler` is a Dask `Client`, an address or a scheduler file, to train on that cluster.
    """

    def __init__(
        self,
        estimator: Any,
        param_grid: Any,
        *,
        scoring: Any = None,
        n_jobs: int | None = None,
        refit: Any = True,
        cv: Any = None,
        verbose: int = 0,
        pre_dispatch: Any = "2*n_jobs",
        error_score: Any = np.nan,
        return_train_score: bool = False,
        layout: Layout | str | None = None,
        scheduler: Any = None,
    ) -> None:
        _keep_arguments(self, locals())


class RandomizedSearchCV(_OnPlacedWorkers, model_selection.RandomizedSearchCV):  # type: ignore[misc]
    """scikit-learn's `RandomizedSearchCV`, changed as `throughput.GridSearchCV` is."""

    def __init__(
        self,
        estimator: Any,
        param_distributions: Any,
        *,
        n_iter: int = 10,
        scoring: Any = None,
        n_jobs: int | None = None,
        refit: Any = True,
        cv: Any = None,
        verbose: int = 0,
        pre_dispatch: Any = "2*n_jobs",
        random_state: Any = None,
        error_score: Any = np.nan,
        return_train_score: bool = False,
        layout: Layout | str | None = None,
        scheduler: Any = None,
    ) -> None:
        _keep_arguments(self, locals())


def _keep_arguments(search: object, arguments: Mapping[str, Any]) -> None:
    """An estimator's constructor stores each argument under its own name, and does nothing else."""
    vars(search).update({name: value for name, value in arguments.items() if name != "self"})
