"""A fold's rows after a Pipeline's first steps, and the cache that keeps them for other fits."""

import copy
import math
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, reduce
from threading import RLock
from time import perf_counter
from typing import Any, Literal, NamedTuple, Self

import joblib
import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing  # Public and documented, despite its name.

from throughput.data.dataset import size_of
from throughput.models.targets import NumberedClasses
from throughput.search.engine.tasks import Fold
from throughput.search.training.sklearn_internals import count_rows, params_of_rows
from throughput.state.libraries import is_library_code
from throughput.workloads.layout_params import own_name

# The rows of a fold that are being predicted.
Part = Literal["train", "test", "held_out"]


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
    far took to fit.
    """

    def __init__(self, fold: Fold, encodes_labels: bool, predicts_rows_again: bool) -> None:
        self.X, self.seconds = _safe_indexing(fold.X, fold.train), 0.0
        self.labels: Any = None if fold.y is None else _safe_indexing(fold.y, fold.train)
        self.y: Any = self.labels
        self.encodes_labels, self._predicts_rows_again = encodes_labels, predicts_rows_again
        if encodes_labels:
            self.y = np.searchsorted(self.classes, np.asarray(self.y))
        self.fit_params = params_of_rows(fold.X, dict(fold.fit_params), fold.train)
        self.row_numbers = np.arange(count_rows(fold.X))[:, None]
        self.test_rows = _safe_indexing(self.row_numbers, fold.test)[:, 0]
        self._fold, self._steps = fold, list[Any]()
        self._features: dict[Part, Any] = {}
        self._lock = RLock()  # Streams share it.
        # The data of an earlier step that is kept too, and so need not be transformed again.
        self._before: FoldData | None = None

    @cached_property
    def classes(self) -> np.ndarray:
        return np.unique(np.asarray(self.labels))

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
        with self._lock:
            if part not in self._features:
                if self._before:
                    X = _own_copy(self._steps, self._before.features(part))
                else:
                    X = _safe_indexing(self._fold.X, getattr(self._fold, part))
                self._features[part] = self._transformed(X)
            return self._features[part]

    def _transformed(self, X: Any) -> Any:
        def transform() -> Any:
            with _no_global_draws():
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

    def after(self, model: Pipeline, start: int, end: int) -> Self:
        """Fit some steps of a Pipeline, whose earlier steps have given this data."""
        steps, began = model.steps[start:end], perf_counter()
        params = _params_of(self.fit_params, [name for name, _ in steps])
        # The last step keeps its name, so that every step before it is fitted as a transformer.
        part = Pipeline([*steps, (model.steps[-1][0], "passthrough")])
        part.set_params(memory=model.memory, verbose=model.verbose)
        X = _own_copy([step for _, step in steps], self.X) if start else self.X
        with _no_global_draws():
            X = part.fit_transform(X, copy.deepcopy(self.y), **params)
        data = copy.copy(self)
        data.X, data.seconds = X, self.seconds + perf_counter() - began
        data._steps = [step for _, step in part.steps if step not in (None, "passthrough")]
        data._before, data._features = self if start else None, {}
        data.fit_params = {
            key: value for key, value in self.fit_params.items() if key not in params
        }
        return data

    def for_last_step(self, prefix: str) -> Self:
        """Return the same data, with the fit parameters under the names that this step knows."""
        if not all(key.startswith(prefix) for key in self.fit_params):
            raise NotShared("a fit parameter is for no step of the Pipeline")
        data = copy.copy(self)
        data.fit_params = {k.removeprefix(prefix): value for k, value in self.fit_params.items()}
        return data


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
def _no_global_draws() -> Iterator[None]:
    """Refuse steps that draw from NumPy's or Python's global generator."""
    numpys: Any = np.random.get_state(legacy=False)
    pythons = random.getstate()
    yield
    if random.getstate() != pythons or not _are_equal(np.random.get_state(legacy=False), numpys):
        raise NotShared("a step of the Pipeline draws random numbers without a seed")


def _are_equal(state: Any, other: Any) -> bool:
    if isinstance(state, dict):
        return all(_are_equal(state[key], other[key]) for key in state)
    return np.array_equal(state, other)
