"""Wrappers that let an estimator learn the user's own target, and answer in it."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone
from sklearn.utils import _safe_indexing, get_tags  # The first is public, despite its name.
from sklearn.utils.metaestimators import available_if


def one_label_a_row(predictions: np.ndarray) -> np.ndarray:
    """Return predictions that are one column as a flat array, and any others as they are.

    CatBoost gives its labels as a column, but only if there are more than two classes.
    """
    return predictions[:, 0] if predictions.shape[1:] == (1,) else predictions


def estimator_has(method: str) -> Callable[[Any], bool]:
    """Return the check with which a wrapper offers a method only if its `estimator` does."""
    return lambda wrapper: hasattr(wrapper.estimator, method)


class NumberedClasses(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Numbers the classes from 0, for a classifier that takes no other labels.

    It takes that classifier's parameters and has its attributes, so it can stand in a search.
    """

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    @staticmethod
    def as_learned(y: Any, trained_y: Any) -> np.ndarray:
        """Return some labels as the classifier sees them, if it is trained on `trained_y`.

        This is for code that fits or scores the inner classifier without the wrapper.
        """
        return np.searchsorted(np.unique(trained_y), np.ravel(y))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(self.estimator).input_tags
        return tags

    def __getattr__(self, name: str) -> Any:
        """Once fitted, pass on the classifier's public attributes, such as `get_booster`."""
        if "estimator_" not in vars(self) or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.estimator_, name)

    def set_params(self, **params: Any) -> Self:
        """Set the classifier's parameters, with or without `estimator__`, fitted or not."""
        self.estimator = params.pop("estimator", self.estimator)
        inner = {name.removeprefix("estimator__"): value for name, value in params.items()}
        self.estimator.set_params(**inner)
        if "estimator_" in vars(self):
            self.estimator_.set_params(**inner)
        return self

    def get_metadata_routing(self) -> Any:
        return self.estimator.get_metadata_routing()

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Fit a clone on numbered labels, and number those of any `eval_set` in the same way."""
        self.classes_, numbers = np.unique(np.ravel(y), return_inverse=True)
        if sample_weight is not None:
            params["sample_weight"] = sample_weight
        for name in params:
            if name.rpartition("__")[2] == "eval_set" and params[name]:
                params[name] = [self._numbered_eval_set(*pair) for pair in params[name]]
        self.estimator_ = clone(self.estimator).fit(X, numbers, **params)
        return self

    def _numbered_eval_set(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        """Return an `eval_set` pair with numbered labels, less the rows of untrained classes."""
        labels = np.ravel(y)
        rows = np.flatnonzero(np.isin(labels, self.classes_))
        return _safe_indexing(X, rows), np.searchsorted(self.classes_, labels[rows])

    def predict(self, X: Any, **params: Any) -> np.ndarray:
        """Return the user's own labels or, with xgboost's `output_margin`, the raw margins."""
        if params.get("output_margin"):
            return np.asarray(self.estimator_.predict(X, **params))

        numbers = one_label_a_row(np.asarray(self.estimator_.predict(X, **params)))
        # With a multiclass objective and two classes, xgboost marks the winning column.
        if numbers.ndim > 1:
            numbers = numbers.argmax(axis=1)
        return np.asarray(self.classes_[numbers])

    @available_if(estimator_has("predict_proba"))  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any, **params: Any) -> np.ndarray:
        return np.asarray(self.estimator_.predict_proba(X, **params))


class ShiftedTarget(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Subtracts the least value from a target whose values 32-bit floats would merge."""

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    @staticmethod
    def as_learned(y: Any, trained_y: Any) -> np.ndarray:
        """Return some values as the regressor sees them, if it is trained on `trained_y`.

        This is for code that fits or scores the inner regressor without the wrapper.
        """
        return np.asarray(y - np.min(trained_y))

    def fit(self, X: Any, y: Any, **params: Any) -> Self:
        self.offset_ = float(np.min(y))
        self.estimator_ = clone(self.estimator).fit(X, y - self.offset_, **params)
        return self

    def predict(self, X: Any) -> np.ndarray:
        return np.asarray(self.estimator_.predict(X), np.float64) + self.offset_
