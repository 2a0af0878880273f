"""Fits an estimator on one group's rows, which may lack some of the classes."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyClassifier
from sklearn.pipeline import Pipeline

from throughput.models.libraries import last_step, library_of
from throughput.models.targets import NumberedClasses
from throughput.workloads.layout_params import device_keys, own_name, parts_of, thread_settings


class ModelFitter:
    """Fits copies of an estimator with other threads and another device, then restores their own.

    A saved model thus predicts as if the user had fitted it.
    """

    def __init__(
        self, estimator: Any, threads: int | None, device: str, wrapper: type | None = None
    ) -> None:
        self._wrapper, given = wrapper, estimator.get_params()
        parts = parts_of(estimator)
        settings: dict[str, Any] = {
            key: count
            for key, count in thread_settings(estimator, threads or 1).items()
            # xgboost follows OpenMP's limit, and a count that it was given can't be taken back.
            if given.get(key) or library_of(parts[key.removesuffix(own_name(key))]) != "xgboost"
        }
        self._own_settings = {key: given.get(key) for key in settings}
        if device == "cuda":
            devices = device_keys(given)
            settings |= dict.fromkeys(devices, "cuda")
            self._own_settings |= {key: given[key] or "cpu" for key in devices}
        self._template = clone(estimator).set_params(**settings)
        self._has_classes = is_classifier(estimator)
        self._prefix, _ = last_step(estimator)
        self._is_multiclass = str(given.get(f"{self._prefix}objective")).startswith("multi")
        self._neighbours = given.get(f"{self._prefix}n_neighbors") or 0

    def fit(
        self,
        X: Any,
        y: Any,
        params: Mapping[str, Any],
        prepare: Callable[[Any], None] | None = None,
    ) -> Any:
        """`prepare` may set parameters of the model, just before that is fitted."""
        model = clone(self._template)
        wrapper = self._wrapper
        if self._has_classes and np.ndim(y) == 1:
            classes = np.unique(y)
            if len(classes) == 1:  # Most classifiers refuse this.
                return DummyClassifier().fit(X, np.asarray(y))
            # A multiclass objective must be told of two classes, and xgboost then predicts oddly.
            must_be_told = self._is_multiclass and len(classes) == 2
            if must_be_told:
                model.set_params(**{f"{self._prefix}num_class": 2})
            are_numbered = np.array_equal(classes, range(len(classes)))
            if not wrapper and (must_be_told or not are_numbered):
                model = _with_numbered_classes(model)
        if prepare:
            prepare(model)
        model = wrapper(model) if wrapper else model
        model.fit(*((X,) if y is None else (X, y)), **params)
        if X.shape[0] < self._neighbours and hasattr(model, "predict"):
            model.predict(X[:1])  # Only this would show that there are too few rows.
        if self._own_settings:
            with suppress(Exception):  # CatBoost refuses once it is fitted.
                (model.estimator_ if wrapper else model).set_params(**self._own_settings)
        return model


def _with_numbered_classes(estimator: Any) -> Any:
    """Wrap the xgboost classifier in an estimator, so that all else still sees the user's labels.

    A search's scorer does, say, whose `pos_label` is one of them.
    """
    if library_of(estimator) == "xgboost":
        return NumberedClasses(estimator) if is_classifier(estimator) else estimator
    if isinstance(estimator, Pipeline):
        name, final = estimator.steps[-1]
        estimator.steps[-1] = name, _with_numbered_classes(final)
    elif "estimator" in getattr(estimator, "__dict__", ()):
        estimator.estimator = _with_numbered_classes(estimator.estimator)
        for name in vars(estimator).keys() & {"param_distributions", "param_grid"}:
            setattr(estimator, name, _with_numbered_classes(getattr(estimator, name)))
    elif type(estimator) is dict:  # A search's values may be whole estimators.
        return {name: _with_numbered_classes(values) for name, values in estimator.items()}
    elif type(estimator) is list:
        return list(map(_with_numbered_classes, estimator))
    return estimator
