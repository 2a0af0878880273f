"""A fold's rows after a Pipeline's first steps.

A search's candidates that agree in those steps share one fit of them. That must give exactly the
scores of separate fits. Where it might not, `NotShared` is raised, and each is fitted on its own.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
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

# Which rows of a fold are being predicted. The "held_out" ones are what early stopping watches.
Part = Literal["train", "test", "held_out"]
_DRAWS = "a step of the Pipeline draws random numbers without a seed"


class NotShared(Exception):
    """The data has shown that some work can't be shared. The message says why."""


class FitRows(NamedTuple):
    """Some of a fit's rows, and the parameters of `fit` for them."""

    X: Any
    y: Any
    params: dict[str, Any]


class FoldData:
    """One fold's data, as the next step of a Pipeline is given it. Many candidates share it.

    `X`, `y` and `fit_params` are of the training rows, and `features` gives the rows to predict.
    `y` is the `labels` or, with `encodes_labels`, each label's position among the classes.
    `seconds` is the time that the steps so far took to fit, and `has_drawn` says whether any of
    them drew from a global random generator.

    A cached one refers to none of the caller's arrays, which may have changed by its next use. So
    `on_fold` must give it the fold before it can predict.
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

        # A column that numbers all the rows, which a `StandIn` is given in the place of X.
        self.row_numbers = np.arange(count_rows(fold.X))[:, None]
        self.test_rows = self.row_numbers[np.asarray(fold.test), 0]
        self.seconds = 0.0
        self.has_drawn = False

        self._predicts_rows_again = predicts_rows_again
        # The fitted steps that made this data from that of `_before`, or else from the raw rows.
        self._steps: list[Any] = []
        # Each fitted `TransformedTargetRegressor` that has changed `y`, the outermost first.
        self._targets: tuple[Any, ...] = ()
        self._features: dict[Part, Any] = {}
        self._lock = _Lock()  # The threads that train on one GPU share this data.

    def on_fold(self, fold: Fold, before: "FoldData | None" = None) -> Self:
        """Return a shallow copy that has its fold, and so can predict.

        `before` is the data that its latest steps were fitted on, if earlier steps made that.
        """
        data = copy.copy(self)
        data._fold = fold
        data._before = before
        return data

    @cached_property
    def classes(self) -> np.ndarray:
        """The sorted classes of the training rows."""
        return np.unique(np.asarray(self.labels))

    @property
    def has_steps(self) -> bool:
        """Whether fitted steps made this data, and it is not just the raw rows."""
        return bool(self._steps)

    @property
    def weights(self) -> Any:
        """The final estimator's `sample_weight`, or None. Ask only when no other step is left."""
        return self.fit_params.get("sample_weight")

    @property
    def size_bytes(self) -> float:
        """A guess at the memory that this data takes, or infinity if X is of an unknown type.

        It allows for the rows that are scored too.
        """
        try:
            return 2 * size_of(self.X) + 3 * self.row_numbers.nbytes
        except AttributeError:
            return math.inf

    def features(self, part: Part) -> Any:
        """Return a part's rows after the steps so far, to be predicted. Never write on them.

        For the training rows they may differ from `X`, since a step's `transform` may give other
        values than its `fit_transform`.
        """
        if part == "train" and not self._steps and not self._before:
            return self.X
        with self._lock.lock:
            if part not in self._features:
                if self._before:
                    X = _copy_if_needed(self._steps, self._before.features(part))
                else:
                    X = _safe_indexing(self._fold.X, getattr(self._fold, part))
                self._features[part] = self._checked_transform(X)
            return self._features[part]

    def _checked_transform(self, X: Any) -> Any:
        """Put rows through the fitted steps. Raise `NotShared` if the result can't be shared."""
        features = self._transform(X)

        # scikit-learn would call the steps again, on rows that they may have written on.
        may_differ = self._predicts_rows_again and not all(map(_leaves_input_alone, self._steps))
        if may_differ and joblib.hash(features) != joblib.hash(self._transform(X)):
            raise NotShared("a step of the Pipeline gives other values when it is called again")

        # A strategy may predict without the estimator's own check of the columns.
        if _columns_of(features) != _columns_of(self.X):
            raise NotShared("the training rows and the test rows have different columns")
        return features

    def _transform(self, X: Any) -> Any:
        """Put rows through the fitted steps, and raise `NotShared` if one draws unseeded."""
        with no_global_draws():
            for step in self._steps:
                X = step.transform(X)
        return X

    def features_for(self, estimator: Any, part: Part) -> Any:
        """Return a part's `features`, as a copy if this estimator might write on them."""
        return _copy_if_needed([estimator], self.features(part))

    def held_out_rows(self, prefix: str) -> FitRows:
        """Return the rows that early stopping watches, as the last step would be given them.

        `prefix` leads the names of that step's parameters of `fit`.
        """
        fold = self._fold
        y = _safe_indexing(fold.y, fold.held_out)
        if self.encodes_labels:
            y = NumberedClasses.as_learned(y, self.classes)

        params_of_all_rows = {name: fold.fit_params[prefix + name] for name in self.fit_params}
        X = self.features("held_out")
        return FitRows(X, y, params_of_rows(fold.X, params_of_all_rows, fold.held_out))

    def fit(self, estimator: Any) -> None:
        """Fit a final estimator as its Pipeline would, on copies of whatever it might write on."""
        X = _copy_if_needed([estimator], self.X)
        estimator.fit(X, copy.deepcopy(self.labels), **self.fit_params)

    def after(self, model: Pipeline, start: int, end: int, may_draw: bool = False) -> Self:
        """Fit `model.steps[start:end]` on this data, and return the data that those steps give.

        The Pipeline's earlier steps must have given this data. Unless they `may_draw`, steps that
        draw from a global random generator raise `NotShared`.
        """
        start_time = perf_counter()
        steps = model.steps[start:end]
        params = _params_for_steps(self.fit_params, [name for name, _ in steps])
        # The last step keeps its name, so that every step before it is fitted as a transformer.
        last_name, _ = model.steps[-1]
        stage = Pipeline([*steps, (last_name, "passthrough")])
        stage.set_params(memory=model.memory, verbose=model.verbose)

        # Nothing else shares the raw rows that the very first step gets.
        X = _copy_if_needed([step for _, step in steps], self.X) if start else self.X
        random_state = seeds.global_state()
        X = stage.fit_transform(X, copy.deepcopy(self.y), **params)
        has_drawn = not _are_same_random_states(seeds.global_state(), random_state)
        if has_drawn and not may_draw:
            raise NotShared(_DRAWS)

        data = copy.copy(self)
        vars(data).pop("_fold", None)  # It will be cached, so it must not hold the caller's arrays.
        data._before = None
        data.X = X
        data.seconds += perf_counter() - start_time
        data.has_drawn |= has_drawn
        data._steps = [step for _, step in stage.steps if step not in (None, "passthrough")]
        data._features = {}
        data.fit_params = {
            key: value for key, value in self.fit_params.items() if key not in params
        }
        return data

    def for_last_step(self, prefix: str) -> Self:
        """Return a shallow copy whose `fit_params` have lost the last step's `prefix`."""
        if not all(key.startswith(prefix) for key in self.fit_params):
            raise NotShared("a fit parameter is for no step of the Pipeline")
        fold = self._fold
        params_of_all_rows = {
            key.removeprefix(prefix): fold.fit_params[key] for key in self.fit_params
        }
        data = copy.copy(self)
        data.fit_params = params_of_rows(fold.X, params_of_all_rows, fold.train)
        return data

    def with_target_of(self, wrapper: Any) -> Self:
        """Return the data that a `TransformedTargetRegressor` would give to its regressor."""
        fitted = copy.copy(wrapper)
        fitted.regressor = _TargetRecorder()
        with no_global_draws():
            fitted.fit(None, copy.deepcopy(self.labels))

        data = copy.copy(self)
        data.labels = fitted.regressor_.y_
        data.y = data.labels
        data._targets = (*self._targets, fitted)
        return data

    def in_users_units(self, predictions: Any) -> Any:
        """Undo each `with_target_of` in a final estimator's predictions."""
        for wrapper in reversed(self._targets):
            # Its regressor predicts just what it is given, so this only undoes the transform.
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
    """Return the names of X's columns and its shape beyond the rows, as far as it has those."""
    names = tuple(getattr(X, "columns", ()))
    shape = getattr(X, "shape", ())
    return names, tuple(shape[1:])


def _params_for_steps(params: Mapping[str, Any], step_names: list[str]) -> dict[str, Any]:
    """Return those of a Pipeline's fit parameters that are for the named steps."""
    return {key: value for key, value in params.items() if key.partition("__")[0] in step_names}


def _copy_if_needed(estimators: list[Any], X: Any) -> Any:
    """Return a copy of shared rows, or X itself if the estimators are known not to write on it.

    scikit-learn's write to a dense input only when told not to copy, but may sort a sparse one.
    """
    is_dense = isinstance(X, np.ndarray) or hasattr(X, "iloc")
    if is_dense and all(map(_leaves_input_alone, estimators)):
        return X
    return copy.deepcopy(X)


def _leaves_input_alone(estimator: Any) -> bool:
    """Whether an estimator is known not to write on a dense X. The user's own code never is."""
    if estimator in (None, "passthrough"):
        return True
    if not is_library_code(estimator):
        return False
    settings = estimator.get_params()
    return all(map(is_library_code, settings.values())) and not is_told_not_to_copy(settings)


def is_told_not_to_copy(settings: Mapping[str, Any]) -> bool:
    """Whether any of a model's deep parameters is one like `copy=False` or `copy_X=False`."""
    return any(
        value is False and own_name(key).startswith("copy") for key, value in settings.items()
    )


@contextmanager
def no_global_draws() -> Iterator[None]:
    """Raise `NotShared` after a block that drew from NumPy's or Python's global generator.

    Separate fits would each have had other draws, so one result can't serve them all.
    """
    random_state = seeds.global_state()
    yield
    if not _are_same_random_states(seeds.global_state(), random_state):
        raise NotShared(_DRAWS)


def _are_same_random_states(states: tuple[Any, Any], others: tuple[Any, Any]) -> bool:
    """Whether two results of `seeds.global_state` are equal."""
    numpy_state, python_state = states
    other_numpy_state, other_python_state = others
    return python_state == other_python_state and _have_equal_values(numpy_state, other_numpy_state)


def _have_equal_values(state: Any, other: Any) -> bool:
    """Compare two states of a NumPy generator, which are nested dictionaries that hold arrays."""
    if isinstance(state, dict):
        return all(_have_equal_values(state[key], other[key]) for key in state)
    return np.array_equal(state, other)
