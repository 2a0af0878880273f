"""`throughput.GridSearchCV` and `throughput.RandomizedSearchCV`.

scikit-learn's own `fit` still runs. A `DropInSearch` takes over the fits that it hands to joblib,
and runs them on this package's workers. Its `results` has a batch for each time that scikit-learn
asked for some candidates to be evaluated. A candidate is unfinished if pruning, the time budget or
Ctrl-C left it without a result on some fold.
"""

import math
import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn import model_selection

from throughput.analysis.sharing import summarise_sharing
from throughput.api.estimators import ChoosesWorkers, cache_folder, checked_early_stopping_rounds
from throughput.api.workers import machine_and_layout
from throughput.data.dataset import is_full_and_unsorted
from throughput.errors import InputError, located
from throughput.migrations import SearchDefaults
from throughput.records.layout import Layout
from throughput.search.callers.drop_in.fits import Options
from throughput.search.callers.drop_in.search import DropInSearch
from throughput.search.engine.driver import Where
from throughput.search.engine.sources.scoreboard import UNNAMED_METRIC
from throughput.search.training.hold_out import FoldsRule, order_of
from throughput.search.training.predictions import method_named_by
from throughput.search.training.sklearn_internals import cv_results, has_callbacks
from throughput.units import parse_seconds


class _OnPlacedWorkers(ChoosesWorkers, SearchDefaults):
    """The base of the search classes, which takes over the fits that scikit-learn asks for.

    Everything else is scikit-learn's own. Placed workers are those that have CPUs or a GPU of their
    own. `SearchDefaults` has the options that a search pickled by an older release lacks.
    """

    cv: Any
    error_score: Any
    n_jobs: int | None
    pre_dispatch: Any
    refit: Any
    scoring: Any
    verbose: int
    cv_results_: dict[str, Any]
    best_index_: int
    best_estimator_: Any
    best_params_: dict[str, Any]

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Cross-validate every candidate, and refit the best.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix
            The features.
        y : array-like, optional
            The target.
        **params
            What scikit-learn passes on to the estimator's `fit`, the scorer and the splitter.

        Returns
        -------
        self
            The fitted search.
        """
        machine, layout = machine_and_layout(self.layout, self.scheduler)
        where = Where(machine, layout, self.scheduler, self.n_jobs)
        # Early stopping holds rows out in the way that `cv` divides them.
        rule = FoldsRule(order_of(self.cv), params.get("groups"))
        search = DropInSearch(self, where, self._options(rule))
        if is_full_and_unsorted(X):  # xgboost would misread such a sparse matrix.
            X = X.sorted_indices()

        # An earlier fit may have left these.
        vars(self).pop("partial_results_", None)
        vars(self).pop("predictions_", None)
        try:
            with search.taking_over_fits():
                super().fit(X, y, **params)  # type: ignore[misc]
        except KeyboardInterrupt:
            self.partial_results_ = self._finished_part(search)
            raise

        self.layout_ = search.layout_used
        self.sharing_ = summarise_sharing(search.records)
        # A worker refitted the best during the search, so scikit-learn timed no real training.
        if search.early_refit:
            self.refit_time_ = search.early_refit.record.seconds
        self._add_columns(search)
        if self.return_predictions:
            self.predictions_ = search.predictions

        if callable(self.refit) and _is_unfinished(search)[self.best_index_]:
            del self.best_estimator_
            raise InputError(
                "refit: it chose a candidate that was not finished, and so has a NaN mean; leave "
                "those out, as np.nanargmax does"
            )
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        """Set an attribute, and let a running search prepare `best_estimator_` for its refit.

        scikit-learn sets that attribute just before it fits the estimator. If a worker has already
        refitted the best candidate, that `fit` is made to take the worker's model and train
        nothing.
        """
        if name == "best_estimator_":
            search = DropInSearch.of(self)
            if search:
                search.before_best_is_fitted(value, self.best_params_)
        super().__setattr__(name, value)

    def _run_search(self, evaluate_candidates: Any, *, callback_ctx: Any = None) -> None:
        """Run scikit-learn's search, and note its candidates before any fit is asked for.

        The `DropInSearch` could otherwise learn them only from every fit's arguments, which is
        slow. They are not noted if a subclass overrides this method, since it may yet change them.
        """
        search = DropInSearch.of(self)
        is_overridden = type(self)._run_search is not _OnPlacedWorkers._run_search
        if search and not is_overridden:
            evaluate_candidates = search.noting_candidates(evaluate_candidates)
        options = {} if callback_ctx is None else {"callback_ctx": callback_ctx}
        super()._run_search(evaluate_candidates, **options)  # type: ignore[misc]

    def _options(self, folds_rule: FoldsRule) -> Options:
        """Check the search's own arguments, and return the options for its fits."""
        if not isinstance(self.prune, bool | np.bool_):
            raise InputError(f"prune: {self.prune!r} is not True or False")
        has_several_metrics = isinstance(self.scoring, list | tuple | set | dict)
        if self.prune and has_several_metrics and not isinstance(self.refit, str):
            raise InputError(UNNAMED_METRIC)  # Pruning follows the one metric that `refit` names.
        with located("time_budget"):
            seconds = None if self.time_budget is None else parse_seconds(self.time_budget)

        return Options(
            self.scoring,
            self.error_score,
            self.verbose,
            self.pre_dispatch,
            folds_rule,
            metric=self.refit,
            has_callbacks=has_callbacks(self),
            method=method_named_by(self.return_predictions),
            prune=bool(self.prune),
            budget_seconds=seconds,
            cache=cache_folder(self.cache),
            early_stopping_rounds=checked_early_stopping_rounds(self.early_stopping_rounds),
        )

    def _add_columns(self, search: DropInSearch) -> None:
        """Add to `cv_results_` what pruning and early stopping have found."""
        columns = self.cv_results_
        if self.prune:
            columns["pruned"] = _is_unfinished(search)
        if self.early_stopping_rounds:
            batches = search.results
            # scikit-learn's own dicts were given their rounds for the refit. These are as asked
            # for.
            columns["params"] = [params for batch in batches for params in batch.candidates]
            mean_rounds = [
                rounds or math.nan for batch in batches for rounds in batch.mean_rounds()
            ]
            columns["mean_rounds"] = np.array(mean_rounds)

    def _finished_part(self, search: DropInSearch) -> dict[str, Any]:
        """Return the `cv_results_` of the candidates that an interrupted search had finished."""
        candidates = []
        scores: list[dict[str, Any]] = []
        folds = 0
        for batch in search.results:
            finished = sorted(set(range(len(batch.candidates))) - set(batch.unfinished()))
            candidates += [batch.candidates[number] for number in finished]
            scores += batch.scores(finished)
            folds = batch.folds
        return cv_results(self, candidates, folds, scores) if candidates else {"params": []}


class GridSearchCV(_OnPlacedWorkers, model_selection.GridSearchCV):  # type: ignore[misc]
    """Cross-validate every combination of parameters, as scikit-learn's `GridSearchCV` does.

    The scores are the same. It uses the whole machine, and trains once what candidates have in
    common, such as a Pipeline's first steps or the first trees of a forest.

    Parameters
    ----------
    estimator : estimator
        Any estimator or Pipeline with scikit-learn's interface.
    param_grid : dict or list of dict
        The values to try for each parameter.
    scoring : str, callable, list or dict, optional
        How each fit is scored. By default, the estimator's own `score`.
    n_jobs : int, optional
        The most CPUs to use. Unlike in scikit-learn, None means all of them, as -1 does.
    refit : bool, str or callable, default True
        Whether to fit the best candidate on all rows, and how to choose it among several scores.
    cv : int, splitter or iterable, optional
        The folds. By default there are five.
    verbose : int, default 0
        1 shows a progress bar, with the time left and the best score so far. 2 and above add a
        line for each fit.
    pre_dispatch : int or str, default "2*n_jobs"
        How many fits are sent ahead, where the search runs on joblib's workers.
    error_score : "raise" or float, default nan
        The score of a fit that fails.
    return_train_score : bool, default False
        Whether `cv_results_` also has the scores on the training rows.
    layout : Layout or str, optional
        The workers, threads and GPUs to train on, as in "8x2". By default one is chosen.
    scheduler : distributed.Client, str or path, optional
        A Dask cluster to train on: a client, an address or a scheduler file.
    prune : bool, default False
        Whether to drop candidates that are losing, which may miss the best. They get a NaN mean,
        and are True in `cv_results_["pruned"]`. The other rows are those of the full search.
    time_budget : str or float, optional
        The time to end in, refit included, as "10m" or in seconds. Candidates that were not
        finished get a NaN mean.
    cache : str or path, optional
        A folder that keeps each fit's scores and any predictions, so that a later search trains
        only what is missing.
    early_stopping_rounds : int, optional
        Stops each boosted fit when a part of its training rows has not gained for so many rounds.
        That part is chosen as the folds are: whole groups, say, or the latest rows.
        The refit, and `best_params_`, get the mean of the rounds at which the folds stopped.
    return_predictions : bool or str, default False
        True, or the name of a method such as "predict_proba", keeps each candidate's predictions.

    Attributes
    ----------
    cv_results_ : dict of ndarray
        The parameters, scores, times and rank of each candidate.
    best_estimator_ : estimator
        The best candidate, fitted on all rows.
    best_params_ : dict
        Its parameters.
    best_score_ : float
        Its mean score over the folds.
    layout_ : Layout
        The layout that was used.
    sharing_ : SharingSummary
        How many fits were asked for and how many were trained, what was shared, and why the rest
        was not. Print it to read that.
    predictions_ : list
        Only with `return_predictions`: each candidate's out-of-fold predictions, in the order of
        the rows, or None if it did not finish.
    partial_results_ : dict of ndarray
        Only after Ctrl-C: the `cv_results_` of the candidates that had finished.

    Notes
    -----
    It also has all the other attributes and methods of scikit-learn's class.

    Examples
    --------
    >>> from sklearn.datasets import make_classification
    >>> from xgboost import XGBClassifier
    >>> X, y = make_classification(300, random_state=0)
    >>> from throughput import GridSearchCV
    >>> search = GridSearchCV(XGBClassifier(), {"n_estimators": [5, 10, 20]}, cv=3).fit(X, y)
    >>> search.cv_results_["mean_test_score"].shape
    (3,)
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
        prune: bool = False,
        time_budget: str | float | None = None,
        cache: str | os.PathLike[str] | None = None,
        early_stopping_rounds: int | None = None,
        return_predictions: bool | str = False,
    ) -> None:
        _keep_arguments(self, locals())


class RandomizedSearchCV(_OnPlacedWorkers, model_selection.RandomizedSearchCV):  # type: ignore[misc]
    """Cross-validate random candidates, as scikit-learn's `RandomizedSearchCV` does.

    The candidates and the scores are the same. It runs as `throughput.GridSearchCV` does.

    Parameters
    ----------
    estimator : estimator
        Any estimator or Pipeline with scikit-learn's interface.
    param_distributions : dict or list of dict
        A list of values, or a distribution with an `rvs` method, for each parameter.
    n_iter : int, default 10
        How many candidates to draw.
    scoring : str, callable, list or dict, optional
        How each fit is scored. By default, the estimator's own `score`.
    n_jobs : int, optional
        The most CPUs to use. Unlike in scikit-learn, None means all of them, as -1 does.
    refit : bool, str or callable, default True
        Whether to fit the best candidate on all rows, and how to choose it among several scores.
    cv : int, splitter or iterable, optional
        The folds. By default there are five.
    verbose : int, default 0
        1 shows a progress bar, with the time left and the best score so far. 2 and above add a
        line for each fit.
    pre_dispatch : int or str, default "2*n_jobs"
        How many fits are sent ahead, where the search runs on joblib's workers.
    random_state : int or RandomState, optional
        The seed for drawing the candidates.
    error_score : "raise" or float, default nan
        The score of a fit that fails.
    return_train_score : bool, default False
        Whether `cv_results_` also has the scores on the training rows.
    layout : Layout or str, optional
        The workers, threads and GPUs to train on, as in "8x2". By default one is chosen.
    scheduler : distributed.Client, str or path, optional
        A Dask cluster to train on: a client, an address or a scheduler file.
    prune : bool, default False
        Whether to drop candidates that are losing, which may miss the best. They get a NaN mean,
        and are True in `cv_results_["pruned"]`. The other rows are those of the full search.
    time_budget : str or float, optional
        The time to end in, refit included, as "10m" or in seconds. Candidates that were not
        finished get a NaN mean.
    cache : str or path, optional
        A folder that keeps each fit's scores and any predictions, so that a later search trains
        only what is missing.
    early_stopping_rounds : int, optional
        Stops each boosted fit when a part of its training rows has not gained for so many rounds.
        That part is chosen as the folds are: whole groups, say, or the latest rows.
        The refit, and `best_params_`, get the mean of the rounds at which the folds stopped.
    return_predictions : bool or str, default False
        True, or the name of a method such as "predict_proba", keeps each candidate's predictions.

    Attributes
    ----------
    cv_results_ : dict of ndarray
        The parameters, scores, times and rank of each candidate.
    best_estimator_ : estimator
        The best candidate, fitted on all rows.
    best_params_ : dict
        Its parameters.
    best_score_ : float
        Its mean score over the folds.
    layout_ : Layout
        The layout that was used.
    sharing_ : SharingSummary
        How many fits were asked for and how many were trained, what was shared, and why the rest
        was not. Print it to read that.
    predictions_ : list
        Only with `return_predictions`: each candidate's out-of-fold predictions, in the order of
        the rows, or None if it did not finish.
    partial_results_ : dict of ndarray
        Only after Ctrl-C: the `cv_results_` of the candidates that had finished.

    Notes
    -----
    It also has all the other attributes and methods of scikit-learn's class.

    Examples
    --------
    >>> from sklearn.datasets import make_classification
    >>> from xgboost import XGBClassifier
    >>> X, y = make_classification(300, random_state=0)
    >>> from scipy.stats import loguniform
    >>> from throughput import RandomizedSearchCV
    >>> space = {"learning_rate": loguniform(0.01, 0.3)}
    >>> search = RandomizedSearchCV(XGBClassifier(n_estimators=5), space, n_iter=4).fit(X, y)
    >>> list(search.best_params_)
    ['learning_rate']
    """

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
        prune: bool = False,
        time_budget: str | float | None = None,
        cache: str | os.PathLike[str] | None = None,
        early_stopping_rounds: int | None = None,
        return_predictions: bool | str = False,
    ) -> None:
        _keep_arguments(self, locals())


def _is_unfinished(search: DropInSearch) -> np.ndarray:
    """Return for each candidate, in the order of `cv_results_`, whether it was left unfinished."""
    by_batch = [
        np.isin(range(len(batch.candidates)), batch.unfinished()) for batch in search.results
    ]
    return np.concatenate(by_batch)


def _keep_arguments(search: object, arguments: Mapping[str, Any]) -> None:
    """Store each argument of a constructor under its own name, as scikit-learn requires."""
    vars(search).update({name: value for name, value in arguments.items() if name != "self"})
