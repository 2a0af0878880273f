"""Gives a group's answers a column for each class of all rows, of which it may lack some."""

from typing import Any

import numpy as np

from throughput.errors import InputError

# The decision for a class that a group never had. A metric would refuse an infinite one.
_NEVER = float(np.finfo(np.float32).min)


def for_every_class(method: str, model: Any, X: Any, classes: Any, params: Any) -> Any:
    """Call one of a classifier's methods. With several targets, `classes` is a list."""
    if isinstance(classes, list):
        answers = getattr(model, method)(X, **params)
        if not isinstance(answers, list):  # It has one column for each target.
            return answers
        parts = zip(answers, model.classes_, classes, strict=True)
        return [_widened(method, *part) for part in parts]
    own = np.asarray(model.classes_)
    if len(own) == 1 and method == "decision_function":
        return _decisions(np.full((X.shape[0], 1), -_NEVER), own, classes)
    if len(own) == 1:
        certain = 0.0 if method == "predict_log_proba" else 1.0
        return _widened(method, np.full((X.shape[0], 1), certain), own, classes)
    answers = np.asarray(getattr(model, method)(X, **params))
    if np.array_equal(own, classes):
        return answers
    if method == "decision_function":
        return _decisions(answers, own, classes)
    if answers.shape[1] > len(own):  # xgboost was told the number of all classes.
        answers = answers[:, : len(own)]
        answers = answers / answers.sum(axis=1, keepdims=True)
    return _widened(method, answers, own, classes)


def _widened(method: str, answers: np.ndarray, own: Any, classes: np.ndarray) -> np.ndarray:
    never = {"predict_proba": 0, "predict_log_proba": -np.inf, "decision_function": _NEVER}[method]
    widened = np.full((len(answers), len(classes)), never, answers.dtype)
    widened[:, np.searchsorted(classes, own)] = answers
    return widened


def _decisions(answers: np.ndarray, own: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """With two classes there is one decision, which is for the second."""
    if answers.ndim == 1:
        answers = np.column_stack([-answers, answers])
    if answers.shape[1] != len(own):
        raise InputError("a group lacks some classes, so its decisions must be one for each class")
    widened = _widened("decision_function", answers, own, classes)
    return widened[:, 1] if len(classes) == 2 else widened
