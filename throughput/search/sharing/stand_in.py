"""What scikit-learn scores in place of a candidate whose work was shared."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier, is_regressor
from sklearn.utils.metaestimators import available_if

from throughput.search.sharing import Part, Predict
from throughput.search.sharing.steps import FoldData


def _like_has(method: str) -> Callable[[Any], bool]:
    return lambda stand_in: hasattr(stand_in.like, method)


class StandIn(BaseEstimator):  # type: ignore[misc]
    """It has the methods of the estimator `like`, and its X is a column of row numbers.

    With `has_own_fit`, that estimator has been fitted, and so gives its own `score`. The
    estimators of all strategies have the usual one: accuracy, or R².
    """

    has_own_fit = False
    error: Exception | None = None
    classes_: np.ndarray

    def __init__(self, like: Any, answer: Predict, data: FoldData) -> None:
        self.like, self.answer, self.data = like, answer, data

    def __sklearn_clone__(self) -> Self:
        return self

    def fit(self, X: np.ndarray, y: Any = None) -> Self:
        return self

    def predict(self, X: np.ndarray) -> Any:
        return self._call("predict", X)

    @available_if(_like_has("predict_proba"))  # type: ignore[untyped-decorator]
    def predict_proba(self, X: np.ndarray) -> Any:
        return self._call("predict_proba", X)

    @available_if(_like_has("predict_log_proba"))  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: np.ndarray) -> Any:
        return self._call("predict_log_proba", X)

    @available_if(_like_has("decision_function"))  # type: ignore[untyped-decorator]
    def decision_function(self, X: np.ndarray) -> Any:
        return self._call("decision_function", X)

    def score(self, X: np.ndarray, y: Any = None, **params: Any) -> Any:
        if self.has_own_fit:
            return self.like.score(self.data.features_for(self.like, self._part(X)), y, **params)
        usual = ClassifierMixin if is_classifier(self) else RegressorMixin
        return usual.score(self, X, y, **params)

    def _part(self, X: np.ndarray) -> Part:
        return "test" if np.array_equal(X[:, 0], self.data.test_rows) else "train"

    def _call(self, method: str, X: np.ndarray) -> Any:
        try:
            return self.answer(method, self._part(X))
        except Exception as error:
            self.error = error  # scikit-learn would take it for an error of the scorer's.
            raise


class _Classifier(ClassifierMixin, StandIn):  # type: ignore[misc]
    score = StandIn.score


class _Regressor(RegressorMixin, StandIn):  # type: ignore[misc]
    score = StandIn.score


def stand_in_for(estimator: Any, answer: Predict, data: FoldData) -> StandIn:
    if not is_classifier(estimator):
        return (_Regressor if is_regressor(estimator) else StandIn)(estimator, answer, data)
    classifier = _Classifier(estimator, answer, data)
    # A strategy may not have fitted the candidate's own estimator.
    classifier.classes_ = estimator.classes_ if hasattr(estimator, "classes_") else data.classes
    return classifier
