"""Stacks, votes and thresholds: candidates that differ only in what follows their inner models.

The inner models are fitted once, and each predicts a fold's rows once.

A candidate is one combination of a search's parameters. A strategy's `refusal` says why a candidate
must have a plain fit of its own, or is None. Candidates with equal `keys` go to one call of `fit`.
A part is a fold's "train" or "test" rows.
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
    """A strategy for a meta-estimator whose candidates have the same inner models.

    They may differ only in `varying_param`, and in the parameters inside that one.
    """

    varying_param: ClassVar[str]
    saves = "the inner models of another candidate"
    can_stop = False
    fit_params = ("sample_weight",)

    def keys(self, settings: Mapping[str, Hashable]) -> SharingKeys:
        varying = [name for name in settings if name.partition("__")[0] == self.varying_param]
        return SharingKeys(fit=sharing.key_without(settings, varying))

    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        """Fit the inner models once, and give each candidate a shallow copy of the result."""
        start = perf_counter()
        any_candidate = next(iter(group.estimators.values()))
        shared = self._model_to_fit(any_candidate)
        # Unseeded models would differ from one candidate to the next, so a draw ends the sharing.
        with no_global_draws():
            group.data.fit(shared)
        self._remember_predictions(shared, group.data)
        shared_seconds = perf_counter() - start

        for number, candidate in group.estimators.items():
            start = perf_counter()
            model = copy.copy(shared)
            setattr(model, self.varying_param, getattr(candidate, self.varying_param))
            self._finish(model)
            predict = partial(_predict, model, group.data)
            yield SharedFit(number, predict, shared_seconds + perf_counter() - start)

    def _model_to_fit(self, candidate: Any) -> Any:
        """Return the meta-estimator that is fitted once for all the candidates."""
        return copy.copy(candidate)

    def _remember_predictions(self, fitted: Any, data: FoldData) -> None:
        """Wrap a fitted meta-estimator's inner models, so that each predicts only once."""
        fitted.estimators_ = [_Remembering(inner, data) for inner in fitted.estimators_]

    def _finish(self, model: Any) -> None:
        """Fit any part that is a candidate's own, in its copy of the fitted meta-estimator."""


class StackingStrategy(_SameInnerModels):
    """Fits a stack's base estimators once, and each `final_estimator` on their output."""

    name = "stacking"
    module = "sklearn.ensemble"
    classes = ("StackingClassifier", "StackingRegressor")
    varying_param = "final_estimator"

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        is_of_its_kind = is_classifier if is_classifier(estimator) else is_regressor
        final = estimator.final_estimator
        if not hasattr(final, "__sklearn_tags__") or not is_of_its_kind(final):
            return "final_estimator is not set to an estimator of the stack's own kind"
        if getattr(estimator.cv, "shuffle", False) and estimator.cv.random_state is None:
            return "cv shuffles without a seed"
        return None

    def _model_to_fit(self, candidate: Any) -> Any:
        """Return a stack whose final estimator only records what it would be fitted on."""
        stack = copy.copy(candidate)
        stack.final_estimator = (
            _RecordingClassifier() if is_classifier(candidate) else _RecordingRegressor()
        )
        return stack

    def _finish(self, model: Any) -> None:
        """Fit the candidate's own final estimator on what was recorded."""
        X, y, params = copy.deepcopy(model.final_estimator_.fit_arguments_)
        model.final_estimator_ = clone(model.final_estimator)
        # An unseeded draw would differ from a plain fit's, so it ends the sharing.
        with no_global_draws():
            model.final_estimator_.fit(X, y, **params)


class VotingStrategy(_SameInnerModels):
    """Fits a vote's estimators once, for candidates that differ only in their `weights`."""

    name = "voting"
    module = "sklearn.ensemble"
    classes = ("VotingClassifier", "VotingRegressor")
    varying_param = "weights"

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        """Refuse invalid `weights`, so that the candidate's own fit gives scikit-learn's error."""
        weights = estimator.weights
        is_valid = weights is None or (
            hasattr(weights, "__len__")
            and hasattr(estimator.estimators, "__len__")
            and not isinstance(weights, str | dict | set)
            and len(weights) == len(estimator.estimators)
        )
        return None if is_valid else "weights has not one value for each estimator"


class ThresholdStrategy(_SameInnerModels):
    """Fits a classifier once, for candidates that differ only in their `threshold`."""

    name = "threshold"
    module = "sklearn.model_selection"
    classes = ("FixedThresholdClassifier",)
    varying_param = "threshold"

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        threshold = settings.get("threshold")
        is_auto = isinstance(threshold, str) and threshold == "auto"
        return None if is_auto or isinstance(threshold, Real) else "threshold is not a number"

    def _remember_predictions(self, fitted: Any, data: FoldData) -> None:
        fitted.estimator_ = _Remembering(fitted.estimator_, data)


def _predict(model: Any, data: FoldData, method: str, part: Part) -> Any:
    """Call a fitted model's `method`, such as "predict_proba", on a part of the fold."""
    return getattr(model, method)(data.features(part))


class _Remembering:
    """Wraps a fitted estimator, and makes each of its predictions of a fold's rows only once."""

    def __init__(self, estimator: Any, data: FoldData) -> None:
        self._estimator = estimator
        self._data = data
        self._predicted: dict[tuple[str, Part], Any] = {}

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        """Return the estimator's own attribute or, for a predicting method, one that remembers."""
        attribute = getattr(self._estimator, name)
        if name not in _PREDICTING_METHODS:
            return attribute
        return wraps(attribute)(partial(self._predict, name, attribute))

    def _predict(self, name: str, method: Callable[[Any], Any], X: Any) -> Any:
        """Return a copy of what `method` predicts for X, which is the test or the training rows."""
        part: Part = "test" if X is self._data.features("test") else "train"
        if (name, part) not in self._predicted:
            self._predicted[name, part] = method(self._data.features_for(self._estimator, part))
        return copy.deepcopy(self._predicted[name, part])


class _Recorder(BaseEstimator):  # type: ignore[misc]
    """Stands in for a stack's final estimator, and keeps what that would be fitted on."""

    def fit(self, X: Any, y: Any, **params: Any) -> Self:
        self.fit_arguments_ = X, y, params
        return self


class _RecordingClassifier(ClassifierMixin, _Recorder):  # type: ignore[misc]
    pass


class _RecordingRegressor(RegressorMixin, _Recorder):  # type: ignore[misc]
    pass


STRATEGIES = [StackingStrategy, VotingStrategy, ThresholdStrategy]
