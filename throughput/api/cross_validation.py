"""`throughput.cross_val_score`, `throughput.cross_validate` and `throughput.cross_val_predict`.

Each calls scikit-learn's own function, and takes over the fits that it asks for. Inside
`fits_run_by`, the fits that scikit-learn hands to joblib go to a `DropInFolds`, which runs them on
this package's workers and answers as joblib would.
"""

import os
from functools import lru_cache
from time import monotonic
from typing import Any

import numpy as np
from sklearn.model_selection import cross_val_predict as sklearn_cross_val_predict
from sklearn.model_selection import cross_val_score as sklearn_cross_val_score
from sklearn.model_selection import cross_validate as sklearn_cross_validate

from throughput.api.estimators import cache_folder, checked_early_stopping_rounds
from throughput.api.workers import machine_and_layout
from throughput.data.dataset import is_full_and_unsorted
from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.search.callers.drop_in.fits import Options
from throughput.search.callers.drop_in.folds import DropInFolds
from throughput.search.callers.drop_in.joblib_fits import fits_run_by
from throughput.search.engine.driver import Where
from throughput.search.training.hold_out import FoldsRule, order_of
from throughput.search.training.predictions import method_named_by
from throughput.system import SYSTEM


def cross_val_score(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    scoring: Any = None,
    cv: Any = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: dict[str, Any] | None = None,
    pre_dispatch: Any = "2*n_jobs",
    error_score: Any = np.nan,
    layout: Layout | str | None = None,
    scheduler: Any = None,
    cache: str | os.PathLike[str] | None = None,
    early_stopping_rounds: int | None = None,
    trial: Any = None,
) -> np.ndarray:
    """Score an estimator on each fold, as scikit-learn's `cross_val_score` does.

    It uses the whole machine. Calls on the same data and folds reuse a Pipeline's fitted steps,
    and a booster's binned rows.

    Parameters
    ----------
    estimator : estimator
        Any estimator or Pipeline with scikit-learn's interface.
    X : array-like, DataFrame or sparse matrix
        The features.
    y : array-like, optional
        The target.
    groups : array-like, optional
        Each row's group, for a splitter that keeps groups whole.
    scoring : str or callable, optional
        How each fit is scored. By default, the estimator's own `score`.
    cv : int, splitter or iterable, optional
        The folds. By default there are five.
    n_jobs : int, optional
        The most CPUs to use. Unlike in scikit-learn, None means all of them, as -1 does.
    verbose : int, default 0
        1 shows a progress bar. 2 and above add a line for each fit.
    params : dict, optional
        What scikit-learn passes on to the estimator's `fit`, the scorer and the splitter.
    pre_dispatch : int or str, default "2*n_jobs"
        How many fits are sent ahead, where they run on joblib's workers.
    error_score : "raise" or float, default nan
        The score of a fit that fails.
    layout : Layout or str, optional
        The workers, threads and GPUs to train on, as in "5x3". By default one is chosen.
    scheduler : distributed.Client, str or path, optional
        A Dask cluster to train on: a client, an address or a scheduler file.
    cache : str or path, optional
        A folder that keeps each fit's scores and any predictions, so that none is trained twice.
    early_stopping_rounds : int, optional
        Stops each boosted fit when a part of its training rows has not gained for so many rounds.
    trial : optuna.Trial, optional
        A trial to race against the others of its study. The objective must return the mean of the
        scores, or the negative of that.

    Returns
    -------
    ndarray
        A score for each fold.

    Raises
    ------
    optuna.TrialPruned
        If the `trial` is losing.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> import throughput
    >>> X, y = load_iris(return_X_y=True)
    >>> throughput.cross_val_score(DecisionTreeClassifier(), X, y, cv=3).shape
    (3,)
    """
    # A race stops the folds early if the trial is losing to the others of its study.
    race = None
    if trial is not None:
        from throughput.search.callers.studies.trial_race import race_for  # It imports Optuna.

        race = race_for(trial, estimator)
    options = Options(
        scoring,
        error_score,
        verbose,
        pre_dispatch,
        _folds_rule(cv, groups, params),
        prune=bool(race),
        cache=cache_folder(cache),
        early_stopping_rounds=checked_early_stopping_rounds(early_stopping_rounds),
    )
    folds = DropInFolds(_where_to_train(layout, scheduler, n_jobs), options, race)
    with fits_run_by(folds.scores):
        scores: np.ndarray = sklearn_cross_val_score(
            estimator,
            _with_sorted_indices(X),
            y,
            groups=groups,
            cv=cv,
            n_jobs=n_jobs,
            verbose=verbose,
            params=params,
            pre_dispatch=pre_dispatch,
            scoring=scoring,
            error_score=error_score,
        )
    return scores


def cross_validate(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    scoring: Any = None,
    cv: Any = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: dict[str, Any] | None = None,
    pre_dispatch: Any = "2*n_jobs",
    return_train_score: bool = False,
    return_estimator: bool = False,
    return_indices: bool = False,
    error_score: Any = np.nan,
    layout: Layout | str | None = None,
    scheduler: Any = None,
    cache: str | os.PathLike[str] | None = None,
    early_stopping_rounds: int | None = None,
    return_predictions: bool | str = False,
) -> dict[str, Any]:
    """Score and time an estimator on each fold, as scikit-learn's `cross_validate` does.

    It runs as `throughput.cross_val_score` does, and can return the same fits' predictions too.

    Parameters
    ----------
    estimator : estimator
        Any estimator or Pipeline with scikit-learn's interface.
    X : array-like, DataFrame or sparse matrix
        The features.
    y : array-like, optional
        The target.
    groups : array-like, optional
        Each row's group, for a splitter that keeps groups whole.
    scoring : str, callable, list or dict, optional
        How each fit is scored. By default, the estimator's own `score`.
    cv : int, splitter or iterable, optional
        The folds. By default there are five.
    n_jobs : int, optional
        The most CPUs to use. Unlike in scikit-learn, None means all of them, as -1 does.
    verbose : int, default 0
        1 shows a progress bar. 2 and above add a line for each fit.
    params : dict, optional
        What scikit-learn passes on to the estimator's `fit`, the scorer and the splitter.
    pre_dispatch : int or str, default "2*n_jobs"
        How many fits are sent ahead, where they run on joblib's workers.
    return_train_score : bool, default False
        Whether to score the training rows too.
    return_estimator : bool, default False
        Whether to return each fold's fitted model.
    return_indices : bool, default False
        Whether to return the numbers of each fold's rows.
    error_score : "raise" or float, default nan
        The score of a fit that fails.
    layout : Layout or str, optional
        The workers, threads and GPUs to train on, as in "5x3". By default one is chosen.
    scheduler : distributed.Client, str or path, optional
        A Dask cluster to train on: a client, an address or a scheduler file.
    cache : str or path, optional
        A folder that keeps each fit's scores and any predictions, so that none is trained twice.
    early_stopping_rounds : int, optional
        Stops each boosted fit when a part of its training rows has not gained for so many rounds.
    return_predictions : bool or str, default False
        True, or the name of a method such as "predict_proba", adds the out-of-fold predictions.

    Returns
    -------
    dict
        scikit-learn's keys. With `return_predictions`, "predictions" has what `cross_val_predict`
        gives, or None if a fold failed.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> import throughput
    >>> X, y = load_iris(return_X_y=True)
    >>> model = DecisionTreeClassifier()
    >>> found = throughput.cross_validate(model, X, y, return_predictions="predict_proba")
    >>> found["test_score"].shape, found["predictions"].shape
    ((5,), (150, 3))
    """
    options = Options(
        scoring,
        error_score,
        verbose,
        pre_dispatch,
        _folds_rule(cv, groups, params),
        method=method_named_by(return_predictions),
        returns_models=return_estimator,
        cache=cache_folder(cache),
        early_stopping_rounds=checked_early_stopping_rounds(early_stopping_rounds),
    )
    folds = DropInFolds(_where_to_train(layout, scheduler, n_jobs), options)
    with fits_run_by(folds.scores):
        results: dict[str, Any] = sklearn_cross_validate(
            estimator,
            _with_sorted_indices(X),
            y,
            groups=groups,
            cv=cv,
            n_jobs=n_jobs,
            verbose=verbose,
            params=params,
            pre_dispatch=pre_dispatch,
            scoring=scoring,
            return_train_score=return_train_score,
            return_estimator=return_estimator,
            return_indices=return_indices,
            error_score=error_score,
        )
    if options.method:
        results["predictions"] = folds.predictions
    return results


def cross_val_predict(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    cv: Any = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: dict[str, Any] | None = None,
    pre_dispatch: Any = "2*n_jobs",
    method: str = "predict",
    layout: Layout | str | None = None,
    scheduler: Any = None,
    cache: str | os.PathLike[str] | None = None,
    early_stopping_rounds: int | None = None,
) -> Any:
    """Predict each row by a model that was not trained on it, as scikit-learn's function does.

    It runs as `throughput.cross_val_score` does.

    Parameters
    ----------
    estimator : estimator
        Any estimator or Pipeline with scikit-learn's interface.
    X : array-like, DataFrame or sparse matrix
        The features.
    y : array-like, optional
        The target.
    groups : array-like, optional
        Each row's group, for a splitter that keeps groups whole.
    cv : int, splitter or iterable, optional
        The folds. By default there are five.
    n_jobs : int, optional
        The most CPUs to use. Unlike in scikit-learn, None means all of them, as -1 does.
    verbose : int, default 0
        1 shows a progress bar. 2 and above add a line for each fit.
    params : dict, optional
        What scikit-learn passes on to the estimator's `fit`, the scorer and the splitter.
    pre_dispatch : int or str, default "2*n_jobs"
        How many fits are sent ahead, where they run on joblib's workers.
    method : str, default "predict"
        "predict", "predict_proba", "predict_log_proba" or "decision_function".
    layout : Layout or str, optional
        The workers, threads and GPUs to train on, as in "5x3". By default one is chosen.
    scheduler : distributed.Client, str or path, optional
        A Dask cluster to train on: a client, an address or a scheduler file.
    cache : str or path, optional
        A folder that keeps each fit's scores and any predictions, so that none is trained twice.
    early_stopping_rounds : int, optional
        Stops each boosted fit when a part of its training rows has not gained for so many rounds.

    Returns
    -------
    ndarray
        The predictions, in the order of the rows.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> import throughput
    >>> X, y = load_iris(return_X_y=True)
    >>> throughput.cross_val_predict(DecisionTreeClassifier(), X, y).shape
    (150,)
    """
    options = Options(
        scoring=None,
        error_score="raise",
        verbose=verbose,
        pre_dispatch=pre_dispatch,
        folds_rule=_folds_rule(cv, groups, params),
        method=method,
        cache=cache_folder(cache),
        early_stopping_rounds=checked_early_stopping_rounds(early_stopping_rounds),
    )
    folds = DropInFolds(_where_to_train(layout, scheduler, n_jobs), options)
    with fits_run_by(folds.fold_predictions):
        return sklearn_cross_val_predict(
            estimator,
            _with_sorted_indices(X),
            y,
            groups=groups,
            cv=cv,
            n_jobs=n_jobs,
            verbose=verbose,
            params=params,
            pre_dispatch=pre_dispatch,
            method=method,
        )


def _where_to_train(layout: Layout | str | None, scheduler: Any, n_jobs: int | None) -> Where:
    """Return where a call's fits may run: this machine, and the call's checked options."""
    if layout is not None:
        machine, checked_layout = machine_and_layout(layout, scheduler)
        return Where(machine, checked_layout, scheduler, n_jobs)
    machine = _machine_at(int(monotonic()), os.getpid(), SYSTEM.affinity())
    return Where(machine, None, scheduler, n_jobs)


@lru_cache(maxsize=1)
def _machine_at(second: int, process: int, cpus: Any) -> Machine:
    """Return this machine. The arguments are only the key of the cache.

    Reading the machine takes as long as a small fit, so the calls of one second share one reading.
    """
    machine, _ = machine_and_layout(None, None)
    return machine


def _folds_rule(cv: Any, groups: Any, params: Any) -> FoldsRule:
    """Return how `cv` divides the rows, so that early stopping can hold some out likewise."""
    if groups is None and isinstance(params, dict):
        groups = params.get("groups")  # They are there with metadata routing.
    return FoldsRule(order_of(cv), groups)


def _with_sorted_indices(X: Any) -> Any:
    """Return X, sorted if it is a sparse matrix that stores every cell out of order.

    xgboost would misread such a matrix.
    """
    return X.sorted_indices() if is_full_and_unsorted(X) else X
