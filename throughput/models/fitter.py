"""Fits an estimator on one group's rows, which may lack some of the classes.

A group is the rows with the same values in some columns, and a worker is a process that trains such
groups' models. `NumberedClasses` wraps a classifier and numbers its classes from 0, as xgboost
requires.
"""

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
    """Fits copies of an estimator with a worker's threads and device, then restores the user's.

    A saved model thus predicts as if the user had fitted it. `wrapper` is a class to put round each
    copy, which numbers the classes or shifts the target.
    """

    def __init__(
        self, estimator: Any, threads: int | None, device: str, wrapper: type | None = None
    ) -> None:
        self._wrapper = wrapper
        user_params = estimator.get_params()
        parts = parts_of(estimator)

        settings: dict[str, Any] = {}
        for key, count in thread_settings(estimator, threads or 1).items():
            prefix = key.removesuffix(own_name(key))
            # xgboost follows OpenMP's limit, and a count that it was given can't be taken back.
            if user_params.get(key) or library_of(parts[prefix]) != "xgboost":
                settings[key] = count
        self._user_settings = {key: user_params.get(key) for key in settings}
        if device == "cuda":
            for key in device_keys(user_params):
                settings[key] = "cuda"
                self._user_settings[key] = user_params[key] or "cpu"
        self._template = clone(estimator).set_params(**settings)

        self._has_classes = is_classifier(estimator)
        # The prefix of the final estimator's parameters in a Pipeline, as "forest__".
        self._prefix, _ = last_step(estimator)
        self._is_multiclass = str(user_params.get(f"{self._prefix}objective")).startswith("multi")
        self._neighbours = user_params.get(f"{self._prefix}n_neighbors") or 0

    def fit(
        self,
        X: Any,
        y: Any,
        params: Mapping[str, Any],
        prepare: Callable[[Any], None] | None = None,
    ) -> Any:
        """Return a copy of the estimator, fitted on these rows with the fit parameters `params`.

        `prepare` is called on the copy just before it is fitted, and may set its parameters. Rows
        of only one class get a `DummyClassifier`.
        """
        model = clone(self._template)
        if self._has_classes and np.ndim(y) == 1:
            classes = np.unique(y)
            if len(classes) == 1:  # Most classifiers refuse this.
                return DummyClassifier().fit(X, np.asarray(y))
            model = self._adapt_to_classes(model, classes)
        if prepare:
            prepare(model)
        if self._wrapper:
            model = self._wrapper(model)

        data = (X,) if y is None else (X, y)
        model.fit(*data, **params)
        if X.shape[0] < self._neighbours and hasattr(model, "predict"):
            model.predict(X[:1])  # Too few rows for the neighbours is an error only in `predict`.

        if self._user_settings:
            with suppress(Exception):  # CatBoost refuses once it is fitted.
                unwrapped = model.estimator_ if self._wrapper else model
                unwrapped.set_params(**self._user_settings)
        return model

    def _adapt_to_classes(self, model: Any, classes: np.ndarray) -> Any:
        """Return an unfitted classifier that can learn a group with only these classes."""
        # A multiclass objective must be told that there are two classes. xgboost then predicts a
        # column for each, which `NumberedClasses` turns back into labels.
        needs_num_class = self._is_multiclass and len(classes) == 2
        if needs_num_class:
            model.set_params(**{f"{self._prefix}num_class": 2})

        are_numbered = np.array_equal(classes, range(len(classes)))
        if not self._wrapper and (needs_num_class or not are_numbered):
            return _with_numbered_classes(model)
        return model


def _with_numbered_classes(estimator: Any) -> Any:
    """Return an estimator with each xgboost classifier in it wrapped in `NumberedClasses`.

    Pipelines and searches are changed in place. Only the classifier is wrapped, so that all else
    still sees the user's labels: a search's scorer, say, whose `pos_label` is one of them.
    """
    if library_of(estimator) == "xgboost":
        return NumberedClasses(estimator) if is_classifier(estimator) else estimator

    if isinstance(estimator, Pipeline):
        name, final = estimator.steps[-1]
        estimator.steps[-1] = (name, _with_numbered_classes(final))
    elif "estimator" in getattr(estimator, "__dict__", ()):
        estimator.estimator = _with_numbered_classes(estimator.estimator)
        for name in vars(estimator).keys() & {"param_distributions", "param_grid"}:
            setattr(estimator, name, _with_numbered_classes(getattr(estimator, name)))
    elif type(estimator) is dict:  # A search's grid, whose values may be whole estimators.
        return {name: _with_numbered_classes(values) for name, values in estimator.items()}
    elif type(estimator) is list:
        return [_with_numbered_classes(value) for value in estimator]
    return estimator
