"""`throughput.GridSearchCV` and `throughput.RandomizedSearchCV`."""

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from time import perf_counter
from typing import Any, Self

import numpy as np
import sklearn
from joblib import effective_n_jobs
from msgspec.structs import replace
from sklearn import model_selection
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.metrics import check_scoring
from sklearn.utils import indexable
from sklearn.utils.metadata_routing import get_routing_for_object, process_routing

from throughput.api.workers import tuned_layout, usable_layout
from throughput.errors import InputError
from throughput.machine.environment import environment_kept
from throughput.machine.topology import this_machine
from throughput.measurement.observer import Logging, Observer
from throughput.records.layout import Layout
from throughput.records.sweep import Fitted
from throughput.remote.connect import connected
from throughput.search.backlog import Backlog
from throughput.search.cv_results import cv_results
from throughput.search.folds import Arrays, CrossValidation
from throughput.search.refit import forest_on_threads
from throughput.search.sitting import Search, first_guess
from throughput.search.thread_crew import threads_can_take
from throughput.search.visit import Visit
from throughput.search.work import Unit


class _OnPlacedWorkers:
    """Replaces `fit`. Everything that uses the fitted attributes is scikit-learn's own."""

    cv: Any
    error_score: Any
    estimator: Any
    layout: Layout | str | None
    n_jobs: int | None
    refit: Any
    return_train_score: bool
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

    def _candidates(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Cross-validate every candidate, and refit the best. `params` are as in scikit-learn."""
        self.scorer_ = self._scorers()
        X, y = indexable(X, y)
        for_splitter, for_folds, for_refit = self._route(params)
        splitter = model_selection.check_cv(self.cv, y, classifier=is_classifier(self.estimator))
        # All three may draw from one generator, so they keep scikit-learn's order.
        estimator, candidates = clone(self.estimator), self._candidates()
        splits = list(splitter.split(X, y, **for_splitter))
        if not splits or not candidates:
            raise InputError("No fits were performed: there is no fold, or no candidate")

        fits = self._cross_validate(estimator, candidates, Arrays(X, y, splits, for_folds))
        self.cv_results_ = cv_results(candidates, len(splits), fits, self.error_score)
        self.n_splits_ = len(splits)
        # A callable scorer may return several scores too, which shows only now.
        metrics = [key[10:] for key in self.cv_results_ if key.startswith("rank_test_")]
        self.multimetric_ = isinstance(self.scorer_, dict) or metrics != ["score"]
        if self.multimetric_:
            self._require_refit_among(metrics)
        if self.refit or not self.multimetric_:
            self._choose_best(self.refit if self.multimetric_ else "score")
        if self.refit:
            start = perf_counter()
            model = clone(estimator).set_params(**clone(self.best_params_, safe=False))
            with forest_on_threads(model, self._cpus_here()):
                model.fit(*((X,) if y is None else (X, y)), **for_refit)
            self.best_estimator_, self.refit_time_ = model, perf_counter() - start
            if hasattr(model, "feature_names_in_"):
                self.feature_names_in_ = model.feature_names_in_
        return self

    def _scorers(self) -> Any:
        if self.error_score != "raise" and not isinstance(self.error_score, Real):
            raise InputError(f"error_score must be 'raise' or a number, not {self.error_score!r}")
        scorer = check_scoring(self.estimator, self.scoring)
        if not isinstance(self.scoring, list | tuple | set | dict):
            return scorer
        named = self.scoring if isinstance(self.scoring, dict) else {n: n for n in self.scoring}
        self._require_refit_among(list(named))
        return {name: check_scoring(self.estimator, each) for name, each in named.items()}

    def _require_refit_among(self, metrics: list[str]) -> None:
        if self.refit is not False and not callable(self.refit) and self.refit not in metrics:
            raise InputError(
                f"For multi-metric scoring, refit must be one of {metrics}, a callable or False, "
                f"not {self.refit!r}"
            )

    def _route(self, params: dict[str, Any]) -> tuple[Mapping[str, Any], ...]:
        """Return the parameters for the splitter, for each fold, and for the refit."""
        rest = {name: value for name, value in params.items() if name != "groups"}
        if not sklearn.get_config()["enable_metadata_routing"]:
            return {"groups": params.get("groups")}, rest, rest
        routed = process_routing(self, "fit", **params)
        nested = get_routing_for_object(self.estimator).consumes("fit", ["groups"])
        return routed.splitter.split, params if nested else rest, routed.estimator.fit

    def _cross_validate(
        self, estimator: Any, candidates: list[dict[str, Any]], arrays: Arrays
    ) -> list[Fitted]:
        options = {
            name: getattr(self, name) for name in ("scoring", "error_score", "return_train_score")
        }
        trainer = CrossValidation(estimator, candidates, arrays, options)
        units, fits = list(trainer.units()), list[Fitted]()

        def keep(fitted: list[Fitted]) -> None:
            fits.extend(fitted)
            if self.error_score == "raise" and (failed := [fit for fit in fitted if fit.error]):
                trainer.raise_error_of(failed[0])

        with environment_kept():
            if self.scheduler is None:
                self.layout_ = self._train_here(trainer, units, keep, len(candidates) // 2)
            else:
                layout = None if self.layout is None else usable_layout(self.layout, None)
                with connected(self.scheduler) as guest:
                    stay, backlog = Visit(guest, layout, Logging().warn), Backlog.of(units)
                    self.layout_ = stay.layout_for(backlog)
                    stay.run(trainer, backlog, keep)
        return fits

    def _train_here(
        self,
        trainer: CrossValidation,
        units: list[Unit],
        keep: Callable[[list[Fitted]], None],
        middle: int,
    ) -> Layout:
        machine, arrays, backlog = this_machine(), trainer.arrays, Backlog.of(units)

        def tune(budget_seconds: float) -> Layout | None:
            from throughput.api.measure import subject_of  # Slow to import, and seldom needed.

            typical = trainer.model(middle)
            return tuned_layout(
                subject_of(typical, arrays.X, arrays.y, {}), budget_seconds, Observer()
            )

        limited = self.n_jobs not in (None, -1)
        if self.layout is not None:
            layout = usable_layout(self.layout, machine)
        else:
            cpus = min(effective_n_jobs(self.n_jobs), machine.usable_cpus) if limited else None
            share = replace(machine, quota_cpus=cpus or machine.quota_cpus)
            # Several searches that each take a part of the machine must not all pin to its start.
            layout = replace(first_guess(share, backlog.count, trainer.data_bytes), pin=not limited)
        free = self.layout is None and not limited
        search = Search(machine, trainer, trainer.preload(), backlog, keep, tune if free else None)
        if (
            self.layout is None
            and threads_can_take(layout, trainer.data_bytes)
            and trainer.runs_only_xgboost(units)
        ):
            search.begin_on_threads(layout, trainer.twin)
        return search.run(layout)

    def _cpus_here(self) -> int:
        """Return how many of this machine's CPUs the search has had."""
        if self.scheduler is not None:
            return 1
        return min(self.layout_.workers * self.layout_.threads, int(this_machine().usable_cpus))

    def _choose_best(self, metric: str) -> None:
        results = self.cv_results_
        if callable(self.refit):
            self.best_index_ = self.refit(results)
            if not isinstance(self.best_index_, Integral):
                raise TypeError("the best index that refit returned is not an integer")
            if not 0 <= int(self.best_index_) < len(results["params"]):
                raise IndexError("the best index that refit returned is out of range")
        else:
            self.best_index_ = results[f"rank_test_{metric}"].argmin()
            self.best_score_ = results[f"mean_test_{metric}"][self.best_index_]
        self.best_params_ = results["params"][self.best_index_]


class GridSearchCV(_OnPlacedWorkers, model_selection.GridSearchCV):  # type: ignore[misc]
    """scikit-learn's `GridSearchCV` on placed workers, sharing xgboost's rounds and matrices.

    `layout` is a `Layout` or its id. Without one it picks its own, within `n_jobs` CPUs if that is
    set, and `layout_` says which; a plain xgboost search may then run on threads of this process.
    `scheduler` is a Dask `Client`, an address or a scheduler file, to train on that cluster.
    `verbose` and `pre_dispatch` have no effect.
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

    def _candidates(self) -> list[dict[str, Any]]:
        return list(model_selection.ParameterGrid(self.param_grid))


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

    def _candidates(self) -> list[dict[str, Any]]:
        sampler, seed = model_selection.ParameterSampler, self.random_state
        return list(sampler(self.param_distributions, self.n_iter, random_state=seed))


def _keep_arguments(search: object, arguments: Mapping[str, Any]) -> None:
    """An estimator's constructor stores each argument under its own name, and does nothing else."""
    vars(search).update({name: value for name, value in arguments.items() if name != "self"})
