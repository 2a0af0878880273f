"""Gives a group's answers a column for each class of all rows, of which it may lack some.

Each group of rows has a classifier of its own, which knows only the classes in that group. Their
answers, such as probabilities, need the same columns to be joined into one array.
"""

from typing import Any

import numpy as np

from throughput.errors import InputError

# The decision for a class that a group never had. A metric would refuse an infinite one.
_LOWEST_DECISION = float(np.finfo(np.float32).min)
# What each method gives for a class that a group never had, and for a group's only class.
_IMPOSSIBLE = {
    "predict_proba": 0,
    "predict_log_proba": -np.inf,
    "decision_function": _LOWEST_DECISION,
}
_CERTAIN = {"predict_proba": 1.0, "predict_log_proba": 0.0, "decision_function": -_LOWEST_DECISION}


def for_every_class(method: str, model: Any, X: Any, classes: Any, params: Any) -> Any:
    """Call a classifier's method, such as `predict_proba`, and give each of `classes` a column.

    `classes` are those of all rows, sorted, and the model may know only some of them. With several
    targets it is a list of such arrays. `params` are passed to the method.
    """
    if isinstance(classes, list):
        answers = getattr(model, method)(X, **params)
        if not isinstance(answers, list):  # It has one column for each target.
            return answers
        targets = zip(answers, model.classes_, classes, strict=True)
        return [_widened(method, *target) for target in targets]

    model_classes = np.asarray(model.classes_)
    if len(model_classes) == 1:
        answers = np.full((X.shape[0], 1), _CERTAIN[method])
    else:
        answers = np.asarray(getattr(model, method)(X, **params))
        if np.array_equal(model_classes, classes):
            return answers

    if method == "decision_function":
        return _widened_decisions(answers, model_classes, classes)
    if answers.shape[1] > len(model_classes):  # xgboost was told the number of all classes.
        answers = answers[:, : len(model_classes)]
        answers = answers / answers.sum(axis=1, keepdims=True)
    return _widened(method, answers, model_classes, classes)


def _widened(
    method: str, answers: np.ndarray, model_classes: Any, classes: np.ndarray
) -> np.ndarray:
    """Spread a column for each of `model_classes` over all `classes`. The rest are impossible."""
    widened = np.full((len(answers), len(classes)), _IMPOSSIBLE[method], answers.dtype)
    widened[:, np.searchsorted(classes, model_classes)] = answers
    return widened


def _widened_decisions(
    decisions: np.ndarray, model_classes: np.ndarray, classes: np.ndarray
) -> np.ndarray:
    """Spread the result of a model's `decision_function` over all `classes`.

    As in scikit-learn, two classes have only one decision, which is for the second.
    """
    if decisions.ndim == 1:
        decisions = np.column_stack([-decisions, decisions])
    if decisions.shape[1] != len(model_classes):
        raise InputError("a group lacks some classes, so its decisions must be one for each class")
    widened = _widened("decision_function", decisions, model_classes, classes)
    return widened[:, 1] if len(classes) == 2 else widened
