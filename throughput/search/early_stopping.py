"""Stops a boosted fit when a part of its own training rows no longer gains from more rounds."""

from collections.abc import Callable
from inspect import signature
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.utils import _safe_indexing, get_tags  # The first is public, despite its name.
from sklearn.utils.metaestimators import available_if

from throughput.search.sharing import is_one_of, split_off_final
from throughput.search.sharing.gradient_boosting import GRADIENT_BOOSTING, HISTOGRAM_BOOSTING
from throughput.search.sharing.lightgbm import LIGHTGBM
from throughput.search.sklearn_internals import count_rows, params_of_rows

HELD_OUT_SHARE = 0.15
NO_BOOSTING = "early_stopping_rounds: this is for xgboost, LightGBM and scikit-learn's boosting"
# LightGBM's other names for `n_estimators`, which overrule it.
ROUNDS_ALIASES = (
    *("n_iter", "nrounds", "num_boost_round", "num_iteration", "num_iterations"),
    *("num_round", "num_rounds", "num_tree", "num_trees"),
)
_XGBOOST = ("XGBClassifier", "XGBRegressor")
# What makes each library stop by its own rule, and the value that keeps it from that.
_OWN_STOPPING = {"early_stopping": False, "early_stopping_rounds": None, "n_iter_no_change": None}


def rounds_param(estimator: Any) -> str | None:
    """Name the parameter that counts an estimator's rounds, if it is known to be boosted."""
    if is_one_of(estimator, "sklearn.ensemble", HISTOGRAM_BOOSTING):
        return "max_iter"
    others = {"xgboost": _XGBOOST, "lightgbm": LIGHTGBM, "sklearn.ensemble": GRADIENT_BOOSTING}
    is_boosted = any(is_one_of(estimator, *known) for known in others.items())
    return "n_estimators" if is_boosted else None


def stopping_early(model: Any, patience: int) -> Any:
    """Have a candidate's final estimator stop early, if it is boosted."""
    prefix, final = split_off_final(model)
    if not rounds_param(final):
        return model
    stopped = EarlyStopped(final, patience)
    return model.set_params(**{prefix.removesuffix("__"): stopped}) if prefix else stopped


def rounds_of(fitted: Any) -> int | None:
    """Return the rounds at which a model stopped, whatever it is wrapped in."""
    final = split_off_final(fitted)[1]
    if isinstance(final, EarlyStopped):
        return getattr(final, "rounds_", None)
    return rounds_of(final.estimator_) if "estimator_" in vars(final) else None


def params_for_rounds(model: Any, rounds: int) -> dict[str, Any]:
    """Return what makes a candidate train just so many rounds, as its refit does."""
    prefix, final = split_off_final(model)
    own, name = final.get_params(), rounds_param(final)
    # Histogram boosting has a switch, and needs its patience to stay a number.
    switches = ["early_stopping"] if name == "max_iter" else _OWN_STOPPING
    off = {prefix + key: _OWN_STOPPING[key] for key in switches if own.get(key)}
    names = [name, *(alias for alias in ROUNDS_ALIASES if alias in own)]
    return {f"{prefix}{key}": rounds for key in names} | off


def _estimator_has(method: str) -> Callable[[Any], bool]:
    return lambda stopped: hasattr(stopped.estimator, method)


class EarlyStopped(BaseEstimator):  # type: ignore[misc]
    """Stops after `patience` rounds with no gain. `rounds_` is how many its predictions use."""

    def __init__(self, estimator: Any, patience: int) -> None:
        self.estimator, self.patience = estimator, patience

    def __sklearn_tags__(self) -> Any:
        return get_tags(self.estimator)

    def get_metadata_routing(self) -> Any:
        return self.estimator.get_metadata_routing()

    def fit(self, X: Any, y: Any, **params: Any) -> Self:
        self.estimator_ = model = clone(self.estimator)
        if type(model).__module__.startswith("sklearn."):
            model.set_params(n_iter_no_change=self.patience, validation_fraction=HELD_OUT_SHARE)
            if is_histogram := rounds_param(model) == "max_iter":
                model.set_params(early_stopping=True)
            model.fit(X, y, **params)
            self.rounds_ = int(model.n_iter_ if is_histogram else model.n_estimators_)
            return self

        kept, held_out = _split(
            count_rows(X), y if is_classifier(model) and np.ndim(y) == 1 else None
        )
        X_kept, y_kept, X_out, y_out = (
            _safe_indexing(data, rows) for rows in (kept, held_out) for data in (X, y)
        )
        weights = params_of_rows(X, params, held_out).get("sample_weight")
        params = params_of_rows(X, params, kept)
        if is_one_of(model, "xgboost", _XGBOOST):
            params |= {} if weights is None else {"sample_weight_eval_set": [weights]}
            model.set_params(early_stopping_rounds=self.patience)
            model.fit(X_kept, y_kept, eval_set=[(X_out, y_out)], **{"verbose": False} | params)
            self.rounds_ = int(model.best_iteration) + 1
        else:
            from lightgbm import early_stopping

            params |= {} if weights is None else {"eval_sample_weight": [weights]}
            if "eval_X" in signature(model.fit).parameters:  # From 4.7, it warns of an eval_set.
                params |= {"eval_X": X_out, "eval_y": y_out}
            else:
                params |= {"eval_set": [(X_out, y_out)]}
            callbacks = [*params.pop("callbacks", ()), early_stopping(self.patience, verbose=False)]
            model.fit(X_kept, y_kept, callbacks=callbacks, **params)
            self.rounds_ = int(model.best_iteration_ or model.n_estimators)
        return self

    def __getattr__(self, name: str) -> Any:
        """A scorer may read what the estimator has learned, such as `classes_`."""
        if "estimator_" not in vars(self) or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.estimator_, name)

    def predict(self, X: Any) -> Any:
        return self.estimator_.predict(X)

    @available_if(_estimator_has("predict_proba"))  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Any:
        return self.estimator_.predict_proba(X)

    @available_if(_estimator_has("decision_function"))  # type: ignore[untyped-decorator]
    def decision_function(self, X: Any) -> Any:
        return self.estimator_.decision_function(X)

    def score(self, X: Any, y: Any, **params: Any) -> Any:
        return self.estimator_.score(X, y, **params)


def _split(rows: int, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """Hold out a share of each class, rounded down, so that training keeps even the rarest."""
    classes = np.zeros(rows) if labels is None else np.asarray(labels)
    is_held_out, random = np.zeros(rows, bool), np.random.default_rng(0)
    for label in np.unique(classes):
        own = np.flatnonzero(classes == label)
        is_held_out[random.choice(own, int(HELD_OUT_SHARE * len(own)), replace=False)] = True
    if not is_held_out.any():
        raise ValueError(f"{rows} rows are too few to hold some out for early stopping")
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
