"""Wrappers that let xgboost learn the user's own labels, and answer in them."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone


class NumberedClasses(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Numbers the classes from 0, for a classifier that takes no other labels."""

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def fit(self, X: Any, y: Any, **params: Any) -> Self:
        self.classes_, numbers = np.unique(y, return_inverse=True)
        for name in params:
            if name.endswith("eval_set") and params[name]:
                params[name] = [self._numbered(*pair) for pair in params[name]]
        self.estimator_ = clone(self.estimator).fit(X, numbers, **params)
        return self

    def _numbered(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        """Leave out the rows of classes that the training rows lack."""
        is_known = np.isin(y := np.ravel(y), self.classes_)
        return X[is_known], np.searchsorted(self.classes_, y[is_known])

    def predict(self, X: Any) -> np.ndarray:
        numbers = np.asarray(self.estimator_.predict(X))
        # With a multiclass objective and two classes, xgboost marks the winning column.
        return np.asarray(self.classes_[numbers.argmax(axis=1) if numbers.ndim > 1 else numbers])

    def predict_proba(self, X: Any) -> np.ndarray:
        return np.asarray(self.estimator_.predict_proba(X))


class ShiftedTarget(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Subtracts the least value from a target whose values 32-bit floats would merge."""

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def fit(self, X: Any, y: Any, **params: Any) -> Self:
        self.offset_ = float(np.min(y))
        self.estimator_ = clone(self.estimator).fit(X, y - self.offset_, **params)
        return self

    def predict(self, X: Any) -> np.ndarray:
        return np.asarray(self.estimator_.predict(X), np.float64) + self.offset_
