"""What scikit-learn scores in place of a candidate whose work was shared."""

import copy
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier, is_regressor
from sklearn.utils.metaestimators import available_if

from throughput.models.targets import estimator_has
from throughput.search.training.sharing import Predict
from throughput.search.training.sharing.steps import FoldData, Part


class StandIn(BaseEstimator):  # type: ignore[misc]
    """It has the methods of a candidate's `estimator`, and its X is a column of row numbers.

    With `has_own_fit`, that estimator has been fitted, and so gives its own `score`. The
    estimators of all strategies have the usual one: accuracy, or R².
    """

    has_own_fit = False
    classes_: np.ndarray

    def __init__(self, estimator: Any, predict_rows: Predict, data: FoldData) -> None:
        self.estimator = estimator
        self.predict_rows = predict_rows
        self.data = data
        self._predicted: dict[tuple[str, Part], Any] = {}

    def __sklearn_clone__(self) -> Self:
        return self

    def fit(self, X: np.ndarray, y: Any = None) -> Self:
        return self

    def predict(self, X: np.ndarray) -> Any:
        return self._call("predict", X)

    @available_if(estimator_has("predict_proba"))  # type: ignore[untyped-decorator]
    def predict_proba(self, X: np.ndarray) -> Any:
        return self._call("predict_proba", X)

    @available_if(estimator_has("predict_log_proba"))  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: np.ndarray) -> Any:
        return self._call("predict_log_proba", X)

    @available_if(estimator_has("decision_function"))  # type: ignore[untyped-decorator]
    def decision_function(self, X: np.ndarray) -> Any:
        return self._call("decision_function", X)

    def score(self, X: np.ndarray, y: Any = None, **params: Any) -> Any:
        usual = ClassifierMixin if is_classifier(self) else RegressorMixin
        if self.has_own_fit and getattr(self.estimator.score, "__func__", None) is not usual.score:
            features = self.data.features_for(self.estimator, self._part(X))
            return self.estimator.score(features, y, **params)
        return usual.score(self, X, y, **params)

    def _part(self, X: np.ndarray) -> Part:
        return "test" if np.array_equal(X[:, 0], self.data.test_rows) else "train"

    def _call(self, method: str, X: np.ndarray) -> Any:
        asked = method, self._part(X)
        if asked not in self._predicted:
            self._predicted[asked] = self.predict_rows(*asked)
        return copy.deepcopy(self._predicted[asked])  # A metric may write on it.


class _Classifier(ClassifierMixin, StandIn):  # type: ignore[misc]
    score = StandIn.score


class _Regressor(RegressorMixin, StandIn):  # type: ignore[misc]
    score = StandIn.score


def stand_in_for(estimator: Any, predict_rows: Predict, data: FoldData) -> StandIn:
    if not is_classifier(estimator):
        return (_Regressor if is_regressor(estimator) else StandIn)(estimator, predict_rows, data)
    classifier = _Classifier(estimator, predict_rows, data)
    # A strategy may not have fitted the candidate's own estimator.
    classifier.classes_ = estimator.classes_ if hasattr(estimator, "classes_") else data.classes
    return classifier
