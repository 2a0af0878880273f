"""Sharing strategies, which let one fit answer for several candidates with the very same scores.

Each module of this package that has a `STRATEGY` is used, so a new one needs no other change.
Whatever a strategy does not know to be exact, it refuses, and that candidate gets a plain fit.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from msgspec import Struct
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing  # Public and documented, despite its name.
from sklearn.utils.metaestimators import available_if

from throughput.search.tasks import Fold


class SharingKeys(NamedTuple):
    """Candidates with equal `fit` keys are trained as one.

    Those with equal `data` keys can reuse what `FitGroup.cached` holds for a fold.
    """

    fit: Hashable
    data: Hashable | None = None


class SharingStrategy(ABC):
    """A strategy is for a final estimator, which may stand alone or end a Pipeline.

    It is made in the caller, and pickled to the workers. Its module must not import a library
    that the user may lack, or may not have loaded.
    """

    # The estimators that it is for: the public module that has them, and their names.
    module: ClassVar[str]
    classes: ClassVar[Collection[str]]
    name: ClassVar[str]
    # Whether its fits are safe and quick on threads of the caller.
    suits_threads: ClassVar[bool] = False
    # Its own parameters that a fit's time is in proportion to, with the value to assume for None.
    costly_params: ClassVar[Mapping[str, int]] = {}

    def is_for(self, estimator: Any) -> bool:
        """Whether this is one of its classes. A subclass is not, as it could change any step."""
        name = type(estimator).__name__
        is_own = type(estimator) is getattr(sys.modules.get(self.module), name, None)
        return is_own and name in self.classes

    @abstractmethod
    def refusal(self, estimator: Any, settings: Mapping[str, Any]) -> str | None:
        """Say why a candidate can't share work, given all its parameters that are not None."""

    @abstractmethod
    def keys(self, searched: Mapping[str, Hashable]) -> SharingKeys:
        """Key a candidate by the parameters that the search sets."""

    @abstractmethod
    def fit(self, group: "FitGroup") -> "Iterator[SharedFit]":
        """Train, and yield each candidate. It is scored before this goes on.

        Candidates that are left out have run past their timeout. After an exception, each
        candidate gets a plain fit, which succeeds or gives its own error.
        """

    def around_fits(self, device: str) -> AbstractContextManager[None]:
        """Return what its library needs in a worker during every task, shared or not."""
        return nullcontext()


class TrainingData(NamedTuple):
    """A fold's training rows, after a Pipeline's earlier steps.

    `features` gives the same for any rows, by their numbers. `classes` are the labels to answer in.
    """

    X: Any
    y: Any
    weights: Any
    classes: np.ndarray
    features: Callable[[np.ndarray], Any]


class FitGroup(Struct, frozen=True):
    """The candidates of one task, each as a final estimator that has its threads and device.

    With `numbers_classes`, the estimator is to be given each class's number from 0. `may_go_on`
    takes the seconds of training so far, and says whether they are within the timeout. It raises
    if the task has been cancelled. `cached` returns what a function built for this fold, for the
    first task that had the same data key.
    """

    estimators: Mapping[int, Any]
    earlier_steps: Any
    fold: Fold
    numbers_classes: bool
    may_go_on: Callable[[float], bool]
    cached: Callable[[Callable[[], Any]], Any]

    def training_data(self) -> TrainingData:
        """Fit the earlier steps, if there are any."""
        steps, all_X, rows = self.earlier_steps, self.fold.X, self.fold.train
        X, y = _safe_indexing(all_X, rows), _safe_indexing(self.fold.y, rows)
        classes = np.unique(y)
        if self.numbers_classes:
            y = np.searchsorted(classes, y)
        weights = self.fold.fit_params.get("sample_weight")

        def features(rows: np.ndarray) -> Any:
            part = _safe_indexing(all_X, rows)
            return steps.transform(part) if steps else part

        return TrainingData(
            steps.fit_transform(X, y) if steps else X,
            y,
            None if weights is None else _safe_indexing(weights, rows),
            classes,
            features,
        )


def _like_has(method: str) -> Callable[[Any], bool]:
    return lambda stand_in: hasattr(stand_in.like, method)


class StandIn(BaseEstimator):  # type: ignore[misc]
    """What scikit-learn scores in place of a candidate. Its X is a column of row numbers.

    It has the methods of the estimator `like`. `predict_rows` takes such a method's name and some
    row numbers, and returns what that method would.
    """

    error: Exception | None = None
    classes_: np.ndarray

    def __init__(self, like: Any, predict_rows: Callable[[str, np.ndarray], Any]) -> None:
        self.like, self.predict_rows = like, predict_rows

    def __sklearn_clone__(self) -> Self:
        return self

    def fit(self, X: np.ndarray, y: Any, sample_weight: Any = None) -> Self:
        return self

    def predict(self, X: np.ndarray) -> Any:
        return self._answer("predict", X)

    @available_if(_like_has("predict_proba"))  # type: ignore[untyped-decorator]
    def predict_proba(self, X: np.ndarray) -> Any:
        return self._answer("predict_proba", X)

    @available_if(_like_has("predict_log_proba"))  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: np.ndarray) -> Any:
        return self._answer("predict_log_proba", X)

    @available_if(_like_has("decision_function"))  # type: ignore[untyped-decorator]
    def decision_function(self, X: np.ndarray) -> Any:
        return self._answer("decision_function", X)

    def _answer(self, method: str, X: np.ndarray) -> Any:
        try:
            return self.predict_rows(method, X[:, 0])
        except Exception as error:
            self.error = error  # scikit-learn would take it for an error of the scorer's.
            raise


class _Classifier(ClassifierMixin, StandIn):  # type: ignore[misc]
    pass


class _Regressor(RegressorMixin, StandIn):  # type: ignore[misc]
    pass


def stand_in_for(
    estimator: Any, classes: np.ndarray, predict_rows: Callable[[str, np.ndarray], Any]
) -> StandIn:
    if not is_classifier(estimator):
        return _Regressor(estimator, predict_rows)
    classifier = _Classifier(estimator, predict_rows)
    classifier.classes_ = classes
    return classifier


class SharedFit(NamedTuple):
    """A candidate that is ready to be scored, with the time that its own fit would have taken."""

    candidate: int
    stand_in: StandIn
    fit_seconds: float
    predict_seconds: float = 0


def split_off_final(model: Any) -> tuple[Any, str, Any]:
    """Return a Pipeline's earlier steps or None, the prefix of its last step, and that step."""
    if type(model) is not Pipeline:
        return None, "", model
    name, final = model.steps[-1]
    return model[:-1] if len(model) > 1 else None, f"{name}__", final


def without(params: Mapping[str, Hashable], names: Collection[str]) -> Hashable:
    """Return a key that is made of all the parameters but some."""
    return frozenset((name, value) for name, value in params.items() if name not in names)
