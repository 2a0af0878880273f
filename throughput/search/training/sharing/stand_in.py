"""What scikit-learn scores in place of a candidate whose work was shared.

A candidate is one combination of a search's parameters. Where one fit answers for several, by a
sharing strategy, a candidate has predictions but may have no fitted model of its own.
"""

import copy
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier, is_regressor
from sklearn.utils.metaestimators import available_if

from throughput.models.targets import estimator_has
from throughput.search.training.sharing import Predict
from throughput.search.training.sharing.steps import FoldData, Part


class StandIn(BaseEstimator):  # type: ignore[misc]
    """An estimator that answers scikit-learn's scorers with a candidate's shared predictions.

    It has the same predicting methods as the candidate's `estimator`, and its `fit` does nothing.
    Its X is a column of row numbers, which only says whether the test or the training rows are
    meant. `predict_rows` then makes the predictions.

    With `has_own_fit`, that estimator has been fitted, and so gives its own `score`. The estimators
    of all strategies have the usual one: accuracy, or R².
    """

    has_own_fit = False
    classes_: np.ndarray

    def __init__(self, estimator: Any, predict_rows: Predict, data: FoldData) -> None:
        self.estimator = estimator
        self.predict_rows = predict_rows
        self.data = data
        self._predicted: dict[tuple[str, Part], Any] = {}

    def __sklearn_clone__(self) -> Self:
        """Return this same stand-in, since a clone would copy the fold's data."""
        return self

    def fit(self, X: np.ndarray, y: Any = None) -> Self:
        return self

    def predict(self, X: np.ndarray) -> Any:
        return self._predictions("predict", X)

    @available_if(estimator_has("predict_proba"))  # type: ignore[untyped-decorator]
    def predict_proba(self, X: np.ndarray) -> Any:
        return self._predictions("predict_proba", X)

    @available_if(estimator_has("predict_log_proba"))  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: np.ndarray) -> Any:
        return self._predictions("predict_log_proba", X)

    @available_if(estimator_has("decision_function"))  # type: ignore[untyped-decorator]
    def decision_function(self, X: np.ndarray) -> Any:
        return self._predictions("decision_function", X)

    def score(self, X: np.ndarray, y: Any = None, **params: Any) -> Any:
        """Return the usual accuracy or R², unless a fitted estimator has another `score`."""
        mixin = ClassifierMixin if is_classifier(self) else RegressorMixin
        if self.has_own_fit and getattr(self.estimator.score, "__func__", None) is not mixin.score:
            features = self.data.features_for(self.estimator, self._part_of(X))
            return self.estimator.score(features, y, **params)
        return mixin.score(self, X, y, **params)

    def _part_of(self, X: np.ndarray) -> Part:
        """Say which part of the fold a column of row numbers stands for."""
        return "test" if np.array_equal(X[:, 0], self.data.test_rows) else "train"

    def _predictions(self, method: str, X: np.ndarray) -> Any:
        """Return a copy of a method's predictions for the row numbers X, made only once."""
        part = self._part_of(X)
        if (method, part) not in self._predicted:
            self._predicted[method, part] = self.predict_rows(method, part)
        return copy.deepcopy(self._predicted[method, part])  # A metric may write on it.


class _Classifier(ClassifierMixin, StandIn):  # type: ignore[misc]
    """A stand-in that scikit-learn takes for a classifier."""

    score = StandIn.score


class _Regressor(RegressorMixin, StandIn):  # type: ignore[misc]
    """A stand-in that scikit-learn takes for a regressor."""

    score = StandIn.score


def stand_in_for(estimator: Any, predict_rows: Predict, data: FoldData) -> StandIn:
    """Return a stand-in of the estimator's own kind: a classifier, a regressor, or neither."""
    if not is_classifier(estimator):
        stand_in_class = _Regressor if is_regressor(estimator) else StandIn
        return stand_in_class(estimator, predict_rows, data)

    classifier = _Classifier(estimator, predict_rows, data)
    # A strategy may not have fitted the candidate's own estimator.
    classifier.classes_ = estimator.classes_ if hasattr(estimator, "classes_") else data.classes
    return classifier
