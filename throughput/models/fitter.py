"""Fits an estimator on one group's rows, which may lack some of the classes."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyClassifier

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
