"""Fits an estimator on a group's rows, as the user would have."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import joblib
import numpy as np
import sklearn
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyClassifier

from throughput.data.groups import Rows
from throughput.local.preload import Preload
from throughput.models.libraries import last_step, library_of
from throughput.models.plain_arrays import in_frame_order, name_features
from throughput.models.targets import NumberedClasses
from throughput.records.run import ALL_ROWS
from throughput.search.backends import thread_limits
from throughput.search.caught_warnings import filters_kept_from_threads
from throughput.search.groups.trainer import GroupTrainer, Trained
from throughput.search.refit import only_a_forest_takes_threads
from throughput.search.sharing.planner import boosting_of
from throughput.search.tasks import FitTask
from throughput.workloads.layout_params import (
    are_library_values,
    device_keys,
    is_library_code,
    library_modules,
    own_name,
    parts_of,
    thread_settings,
)


class EstimatorTrainer(GroupTrainer):
    """Trains under the caller's settings of scikit-learn."""

    def __init__(self) -> None:
        super().__init__()
        self._config = sklearn.get_config()

    @contextmanager
    def _around(self, task: FitTask) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(sklearn.config_context(**self._config))
            # They are threads: an `n_jobs` of a step must not start processes.
            stack.enter_context(joblib.parallel_config(backend="threading"))
            if task.borrowed_workers:
                stack.enter_context(thread_limits(task.threads or 1))
                stack.enter_context(filters_kept_from_threads())
            yield


class ModelFitter:
    """Fits copies of an estimator with a task's threads and device, and then gives them their own.

    A saved model thus predicts as if the user had fitted it.
    """

    def __init__(self, estimator: Any, task: FitTask, wrapper: type | None = None) -> None:
        self._wrapper, given = wrapper, estimator.get_params()
        parts = parts_of(estimator)
        settings: dict[str, Any] = {
            key: count
            for key, count in thread_settings(estimator, task.threads or 1).items()
            # xgboost follows OpenMP's limit, and a count that it was given can't be taken back.
            if given.get(key) or library_of(parts[key.removesuffix(own_name(key))]) != "xgboost"
        }
        self._own_settings = {key: given.get(key) for key in settings}
        if task.device == "cuda":
            devices = device_keys(given)
            settings |= dict.fromkeys(devices, "cuda")
            self._own_settings |= {key: given[key] or "cpu" for key in devices}
        self._template = clone(estimator).set_params(**settings)
        self._has_classes = is_classifier(estimator)
        self._prefix, final = last_step(estimator)
        searched = last_step(getattr(final, "estimator", final))[1]
        self._needs_numbers = "xgboost" in (library_of(final), library_of(searched))
        self._is_multiclass = str(given.get(f"{self._prefix}objective")).startswith("multi")
        self._neighbours = given.get(f"{self._prefix}n_neighbors") or 0

    def fit(self, X: Any, y: Any, params: Mapping[str, Any]) -> Any:
        wrapper, template = self._wrapper, self._template
        if self._has_classes and np.ndim(y) == 1:
            classes = np.unique(y)
            if len(classes) == 1:  # Most classifiers refuse this.
                return DummyClassifier().fit(X, y)
            # A multiclass objective must be told of two classes, and xgboost then predicts oddly.
            if must_be_told := self._is_multiclass and len(classes) == 2:
                template = clone(template).set_params(**{f"{self._prefix}num_class": 2})
            are_numbered = np.array_equal(classes, range(len(classes)))
            if self._needs_numbers and (must_be_told or not are_numbered):
                wrapper = NumberedClasses
        model = wrapper(template) if wrapper else clone(template)
        model.fit(*((X,) if y is None else (X, y)), **params)
        if X.shape[0] < self._neighbours and hasattr(model, "predict"):
            model.predict(X[:1])  # Only this would show that there are too few rows.
        if self._own_settings:
            with suppress(Exception):  # CatBoost refuses once it is fitted.
                (model.estimator_ if wrapper else model).set_params(**self._own_settings)
        return model


def is_known_code(estimator: Any) -> bool:
    """Whether it is all of known libraries, with no class or function of the user's."""

    def is_known(value: Any) -> bool:
        if isinstance(value, list | tuple | dict):
            return all(map(is_known, value.values() if isinstance(value, dict) else value))
        return is_library_code(value)

    return is_known([estimator, estimator.get_params()])


def takes_threads(estimator: Any, group: int) -> bool:
    """A group gets more threads only if its model stays the same, which a forest does.

    The model of all rows is like a search's refit, so it may also be a boosted one.
    """
    is_boosted = group == ALL_ROWS and boosting_of(last_step(estimator)[1])
    return bool(is_boosted) or only_a_forest_takes_threads(estimator)


def libraries_of(estimator: Any, *modules: str) -> Preload:
    known = library_modules(estimator)
    return Preload(modules=(*modules, "throughput.search.groups.source", *known))


class PlainFits(EstimatorTrainer):
    """Fits an estimator on the rows "X" and "y". Any others are parameters of its `fit`.

    With `feature_names`, "X" is an array that stands for a DataFrame with those columns.
    """

    def __init__(
        self, estimator: Any, fit_params: Mapping[str, Any], feature_names: np.ndarray | None
    ) -> None:
        super().__init__()
        self._feature_names = feature_names
        self._estimator, self._fit_params = estimator, fit_params
        self.is_known_code = is_known_code(estimator) and are_library_values(fit_params)
        self._fitters: dict[tuple[int | None, str], ModelFitter] = {}

    def preload(self) -> Preload:
        return libraries_of(self._estimator, __name__)

    def train_group(self, task: FitTask, is_cancelled: Callable[[], bool]) -> Trained:
        if (placed := (task.threads, task.device)) not in self._fitters:
            self._fitters[placed] = ModelFitter(self._estimator, task)
        rows: Rows = task.group.rows()
        params = {name: value for name, value in rows.items() if name not in ("X", "y")}
        X = rows["X"] if self._feature_names is None else in_frame_order(rows["X"])
        model = self._fitters[placed].fit(X, rows.get("y"), {**self._fit_params, **params})
        if self._feature_names is not None:
            name_features(model, self._feature_names)
        return Trained(None, self.pickled(model))
