"""A fold's rows after a Pipeline's first steps."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, reduce
from threading import RLock
from time import perf_counter
from typing import Any, Literal, NamedTuple, Self

import joblib
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing  # Public and documented, despite its name.

from throughput.data.dataset import size_of
from throughput.models.targets import NumberedClasses
from throughput.search.engine.tasks import Fold
from throughput.search.training.sklearn_internals import count_rows, params_of_rows
from throughput.state import seeds
from throughput.state.libraries import is_library_code
from throughput.workloads.layout_params import own_name

# The rows of a fold that are being predicted.
Part = Literal["train", "test", "held_out"]
_DRAWS = "a step of the Pipeline draws random numbers without a seed"


class NotShared(Exception):
    """The data has shown that some work can't be shared. The message says why."""


class Rows(NamedTuple):
    """Some of a fit's rows, and the parameters of `fit` for them."""

    X: Any
    y: Any
    params: dict[str, Any]


class FoldData:
    """What the next step of a Pipeline is given of one fold. It belongs to many candidates.

    `X`, `y` and `fit_params` are of the training rows. `y` is the `labels` or, with
    `encodes_labels`, each label's place among the classes. `seconds` is the time that the steps so
    far took to fit, and `has_drawn` says whether any of them drew from a global generator.

    It refers to none of the caller's arrays, which may have changed by its next use. So `on_fold`
    must give it the fold before it can predict.
    """

    _fold: Fold
    # The data of an earlier step that is kept too, and so need not be transformed again.
    _before: "FoldData | None" = None

    def __init__(self, fold: Fold, encodes_labels: bool, predicts_rows_again: bool) -> None:
        self.X = _safe_indexing(fold.X, fold.train)
        self.labels: Any = None if fold.y is None else _safe_indexing(fold.y, fold.train)
        self.y: Any = self.labels
        self.encodes_labels = encodes_labels
        if encodes_labels:
            self.y = np.searchsorted(self.classes, np.asarray(self.y))
        self.fit_params = params_of_rows(fold.X, dict(fold.fit_params), fold.train)
        self.row_numbers = np.arange(count_rows(fold.X))[:, None]
        self.test_rows = self.row_numbers[np.asarray(fold.test), 0]
        self.seconds = 0.0
        self.has_drawn = False
        self._predicts_rows_again = predicts_rows_again
        self._steps: list[Any] = []
        # Each fitted `TransformedTargetRegressor` that has changed `y`, the outermost first.
        self._targets: tuple[Any, ...] = ()
        self._features: dict[Part, Any] = {}
        self._lock = _Lock()  # Streams share it.

    def on_fold(self, fold: Fold, before: "FoldData | None" = None) -> Self:
        """Return the same data, ready to use. `before` is what its last steps were fitted on."""
        data = copy.copy(self)
        data._fold = fold
        data._before = before
        return data

    @cached_property
    def classes(self) -> np.ndarray:
        return np.unique(np.asarray(self.labels))

    @property
    def has_steps(self) -> bool:
        return bool(self._steps)

    @property
    def weights(self) -> Any:
        """The final estimator's, once no other step is left."""
        return self.fit_params.get("sample_weight")

    @property
    def size_bytes(self) -> float:
        """A guess that allows for the rows that are scored, and is infinite for an unknown type."""
        try:
            return 2 * size_of(self.X) + 3 * self.row_numbers.nbytes
        except AttributeError:
            return math.inf

    def features(self, part: Part) -> Any:
        """Return the rows to predict. For training rows, a step may give other values than `X`."""
        if part == "train" and not self._steps and not self._before:
            return self.X
        with self._lock.lock:
            if part not in self._features:
                if self._before:
                    X = _own_copy(self._steps, self._before.features(part))
                else:
                    X = _safe_indexing(self._fold.X, getattr(self._fold, part))
                self._features[part] = self._transformed(X)
            return self._features[part]

    def _transformed(self, X: Any) -> Any:
        def transform() -> Any:
            with no_global_draws():
                return reduce(lambda rows, step: step.transform(rows), self._steps, X)

        features = transform()
        # scikit-learn would call the steps again, on rows that they may have written on.
        may_differ = self._predicts_rows_again and not all(map(_leaves_input_alone, self._steps))
        if may_differ and joblib.hash(features) != joblib.hash(transform()):
            raise NotShared("a step of the Pipeline gives other values when it is called again")
        # A strategy may predict without the estimator's own check of the columns.
        if _columns_of(features) != _columns_of(self.X):
            raise NotShared("the training rows and the test rows have different columns")
        return features

    def features_for(self, estimator: Any, part: Part) -> Any:
        return _own_copy([estimator], self.features(part))

    def held_out_rows(self, prefix: str) -> Rows:
        """Return what early stopping watches. `prefix` is that of the last step's parameters."""
        fold = self._fold
        y = _safe_indexing(fold.y, fold.held_out)
        if self.encodes_labels:
            y = NumberedClasses.as_learned(y, self.classes)
        given = {name: fold.fit_params[prefix + name] for name in self.fit_params}
        return Rows(self.features("held_out"), y, params_of_rows(fold.X, given, fold.held_out))

    def fit(self, estimator: Any) -> None:
        """Fit a final estimator as its Pipeline would."""
        X, params = _own_copy([estimator], self.X), dict(self.fit_params)
        estimator.fit(X, copy.deepcopy(self.labels), **params)

    def after(self, model: Pipeline, start: int, end: int, may_draw: bool = False) -> Self:
        """Fit some steps of a Pipeline, whose earlier steps have given this data."""
        began = perf_counter()
        steps = model.steps[start:end]
        params = _params_of(self.fit_params, [name for name, _ in steps])
        # The last step keeps its name, so that every step before it is fitted as a transformer.
        part = Pipeline([*steps, (model.steps[-1][0], "passthrough")])
        part.set_params(memory=model.memory, verbose=model.verbose)
        X = _own_copy([step for _, step in steps], self.X) if start else self.X
        random_state = seeds.global_state()
        X = part.fit_transform(X, copy.deepcopy(self.y), **params)
        has_drawn = not _are_equal(seeds.global_state(), random_state)
        if has_drawn and not may_draw:
            raise NotShared(_DRAWS)

        data = copy.copy(self)
        vars(data).pop("_fold", None)
        data._before = None
        data.X = X
        data.seconds += perf_counter() - began
        data.has_drawn |= has_drawn
        data._steps = [step for _, step in part.steps if step not in (None, "passthrough")]
        data._features = {}
        data.fit_params = {
            key: value for key, value in self.fit_params.items() if key not in params
        }
        return data

    def for_last_step(self, prefix: str) -> Self:
        """Return the same data, with the fit parameters under the names that this step knows."""
        if not all(key.startswith(prefix) for key in self.fit_params):
            raise NotShared("a fit parameter is for no step of the Pipeline")
        fold = self._fold
        given = {key.removeprefix(prefix): fold.fit_params[key] for key in self.fit_params}
        data = copy.copy(self)
        data.fit_params = params_of_rows(fold.X, given, fold.train)
        return data

    def with_target_of(self, wrapper: Any) -> Self:
        """Return the data that a `TransformedTargetRegressor` gives to its regressor."""
        fitted = copy.copy(wrapper)
        fitted.regressor = _TargetRecorder()
        with no_global_draws():
            fitted.fit(None, copy.deepcopy(self.labels))
        data = copy.copy(self)
        data.y = data.labels = fitted.regressor_.y_
        data._targets = (*self._targets, fitted)
        return data

    def in_users_units(self, predictions: Any) -> Any:
        """Undo each `with_target_of` in a final estimator's predictions."""
        for wrapper in reversed(self._targets):
            predictions = wrapper.predict(predictions)
        return predictions


class _Lock:
    """A lock that can be pickled, as a new one."""

    def __init__(self) -> None:
        self.lock = RLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Lock, ()


class _TargetRecorder(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Keeps the target that it is fitted on, and predicts just what it is given."""

    def fit(self, X: Any, y: Any) -> Self:
        self.y_ = y
        return self

    def predict(self, X: Any) -> Any:
        return X


def _columns_of(X: Any) -> tuple[object, ...]:
    return tuple(getattr(X, "columns", ())), tuple(getattr(X, "shape", ())[1:])


def _params_of(params: Mapping[str, Any], steps: list[str]) -> dict[str, Any]:
    return {key: value for key, value in params.items() if key.partition("__")[0] in steps}


def _own_copy(estimators: list[Any], X: Any) -> Any:
    """Copy shared data, unless the estimators are known to leave it as it is.

    scikit-learn's write to a dense input only when told not to copy, but may sort a sparse one.
    """
    is_dense = isinstance(X, np.ndarray) or hasattr(X, "iloc")
    return X if is_dense and all(map(_leaves_input_alone, estimators)) else copy.deepcopy(X)


def _leaves_input_alone(estimator: Any) -> bool:
    if estimator in (None, "passthrough"):
        return True
    settings = estimator.get_params() if is_library_code(estimator) else {"": estimator}
    return all(map(is_library_code, settings.values())) and not is_told_not_to_copy(settings)


def is_told_not_to_copy(settings: Mapping[str, Any]) -> bool:
    return any(
        value is False and own_name(key).startswith("copy") for key, value in settings.items()
    )


@contextmanager
def no_global_draws() -> Iterator[None]:
    """Refuse code that draws from NumPy's or Python's global generator."""
    random_state = seeds.global_state()
    yield
    if not _are_equal(seeds.global_state(), random_state):
        raise NotShared(_DRAWS)


def _are_equal(states: tuple[Any, Any], others: tuple[Any, Any]) -> bool:
    """Compare two states of both global generators."""
    return states[1] == others[1] and _have_equal_values(states[0], others[0])


def _have_equal_values(state: Any, other: Any) -> bool:
    if isinstance(state, dict):
        return all(_have_equal_values(state[key], other[key]) for key in state)
    return np.array_equal(state, other)
