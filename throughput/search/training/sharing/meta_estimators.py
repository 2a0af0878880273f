"""Stacks, votes and thresholds: candidates that differ only in what follows their inner models.

The inner models are fitted once, and each predicts a fold's rows once.
"""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial, wraps
from numbers import Real
from time import perf_counter
from typing import Any, ClassVar, Self

from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    RegressorMixin,
    clone,
    is_classifier,
    is_regressor,
)

from throughput.search.training import sharing
from throughput.search.training.sharing import (
    FitGroup,
    Settings,
    SharedFit,
    SharingKeys,
    SharingStrategy,
)
from throughput.search.training.sharing.steps import FoldData, Part, no_global_draws

_PREDICTING_METHODS = ("predict", "predict_proba", "predict_log_proba", "decision_function")


class _SameInnerModels(SharingStrategy):
    """Candidates may differ in the parameter that is `free`, and in those inside it."""

    free: ClassVar[str]
    saves = "the inner models of another candidate"
    can_stop = False
    fit_params = ("sample_weight",)

    def keys(self, settings: Mapping[str, Hashable]) -> SharingKeys:
        free = [name for name in settings if name.partition("__")[0] == self.free]
        return SharingKeys(fit=sharing.without(settings, free))

    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        start = perf_counter()
        shared = self._model_to_fit(next(iter(group.estimators.values())))
        with no_global_draws():
            group.data.fit(shared)
        self._remember_predictions(shared, group.data)
        seconds = perf_counter() - start
        for number, candidate in group.estimators.items():
            start = perf_counter()
            model = copy.copy(shared)
            setattr(model, self.free, getattr(candidate, self.free))
            self._finish(model)
            predict = partial(_predict, model, group.data)
            yield SharedFit(number, predict, seconds + perf_counter() - start)

    def _model_to_fit(self, candidate: Any) -> Any:
        return copy.copy(candidate)

    def _remember_predictions(self, fitted: Any, data: FoldData) -> None:
        fitted.estimators_ = [_Remembering(inner, data) for inner in fitted.estimators_]

    def _finish(self, model: Any) -> None:
        """Fit what is a candidate's own."""


class StackingStrategy(_SameInnerModels):
    name = "stacking"
    module = "sklearn.ensemble"
    classes = ("StackingClassifier", "StackingRegressor")
    free = "final_estimator"

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        is_of_its_kind = is_classifier if is_classifier(estimator) else is_regressor
        final = estimator.final_estimator
        if not hasattr(final, "__sklearn_tags__") or not is_of_its_kind(final):
            return "final_estimator is not set to an estimator of the stack's own kind"
        if getattr(estimator.cv, "shuffle", False) and estimator.cv.random_state is None:
            return "cv shuffles without a seed"
        return None

    def _model_to_fit(self, candidate: Any) -> Any:
        stack = copy.copy(candidate)
        stack.final_estimator = _Classifier() if is_classifier(candidate) else _Regressor()
        return stack

    def _finish(self, model: Any) -> None:
        X, y, params = copy.deepcopy(model.final_estimator_.given_)
        model.final_estimator_ = clone(model.final_estimator)
        with no_global_draws():
            model.final_estimator_.fit(X, y, **params)


class VotingStrategy(_SameInnerModels):
    name = "voting"
    module = "sklearn.ensemble"
    classes = ("VotingClassifier", "VotingRegressor")
    free = "weights"

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        weights = estimator.weights
        is_valid = weights is None or (
            hasattr(weights, "__len__")
            and hasattr(estimator.estimators, "__len__")
            and not isinstance(weights, str | dict | set)
            and len(weights) == len(estimator.estimators)
        )
        return None if is_valid else "weights has not one value for each estimator"


class ThresholdStrategy(_SameInnerModels):
    name = "threshold"
    module = "sklearn.model_selection"
    classes = ("FixedThresholdClassifier",)
    free = "threshold"

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        threshold = settings.get("threshold")
        is_valid = isinstance(threshold, Real) or (
            isinstance(threshold, str) and threshold == "auto"
        )
        return None if is_valid else "threshold is not a number"

    def _remember_predictions(self, fitted: Any, data: FoldData) -> None:
        fitted.estimator_ = _Remembering(fitted.estimator_, data)


def _predict(model: Any, data: FoldData, method: str, part: Part) -> Any:
    return getattr(model, method)(data.features(part))


class _Remembering:
    """A fitted estimator that works out each of its predictions of a fold's rows only once."""

    def __init__(self, estimator: Any, data: FoldData) -> None:
        self._estimator = estimator
        self._data = data
        self._predicted: dict[tuple[str, Part], Any] = {}

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._estimator, name)
        if name not in _PREDICTING_METHODS:
            return attribute
        return wraps(attribute)(partial(self._predict, name, attribute))

    def _predict(self, name: str, method: Callable[[Any], Any], X: Any) -> Any:
        part: Part = "test" if X is self._data.features("test") else "train"
        if (name, part) not in self._predicted:
            self._predicted[name, part] = method(self._data.features_for(self._estimator, part))
        return copy.deepcopy(self._predicted[name, part])


class _Recorder(BaseEstimator):  # type: ignore[misc]
    """In the place of a stack's final estimator, it keeps what that would be fitted on."""

    def fit(self, X: Any, y: Any, **params: Any) -> Self:
        self.given_ = X, y, params
        return self


class _Classifier(ClassifierMixin, _Recorder):  # type: ignore[misc]
    pass


class _Regressor(RegressorMixin, _Recorder):  # type: ignore[misc]
    pass


STRATEGIES = [StackingStrategy, VotingStrategy, ThresholdStrategy]
