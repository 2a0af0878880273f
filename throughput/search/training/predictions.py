"""Out-of-fold predictions, in the form that scikit-learn's `cross_val_predict` gives them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from throughput.errors import InputError
from throughput.search.engine.tasks import Fold
from throughput.search.training.sklearn_internals import (
    count_rows,
    rows_to_predict,
    with_every_class,
)

METHODS = ("predict", "predict_proba", "predict_log_proba", "decision_function")


def method_named_by(return_predictions: Any) -> str | None:
    """Return the method that the user's `return_predictions` asks for, or None for False."""
    if isinstance(return_predictions, bool | np.bool_):
        return "predict" if return_predictions else None
    if isinstance(return_predictions, str) and return_predictions in METHODS:
        return return_predictions
    names = ", ".join(f'"{name}"' for name in METHODS)
    raise InputError(
        f"return_predictions: {return_predictions!r} is not True, False or one of {names}"
    )


def require_method(models: Sequence[Any], method: Any) -> None:
    """Refuse a method that no candidate has, before any is trained for it."""
    if not any(hasattr(model, method) for model in models):
        raise InputError(f"return_predictions: this {type(models[0]).__name__} has no {method}")


def predict_fold(model: Any, fold: Fold, method: str) -> Any:
    """Predict a fold's test rows with a fitted model's `method`.

    A class that the training rows lack has a column all the same.
    """
    predictions = getattr(model, method)(rows_to_predict(model, fold.X, fold.train, fold.test))
    if method == "predict" or fold.y is None:
        return predictions

    y = np.asarray(fold.y)
    if isinstance(predictions, list):  # It has several targets.
        by_target = zip(predictions, model.classes_, y.T, strict=True)
        return [
            _with_all_classes(predicted, classes, labels, method)
            for predicted, classes, labels in by_target
        ]
    # `with_every_class` is scikit-learn's own way to add a column for each class that is missing.
    if y.shape[1:] > (1,):  # The target has several columns, and each is a class.
        return with_every_class(np.asarray(model.classes_), predictions, y.shape[1], method)
    return _with_all_classes(predictions, model.classes_, y, method)


def _with_all_classes(
    predictions: Any, trained_classes: Any, labels: np.ndarray, method: str
) -> Any:
    """Widen predictions with a column for each trained class to one for each class in `labels`."""
    classes = np.unique(labels)
    trained_columns = np.searchsorted(classes, trained_classes)
    return with_every_class(trained_columns, predictions, len(classes), method)


def order_of_rows(X: Any, splits: Sequence[tuple[Any, Any]]) -> np.ndarray:
    """Return where each row is among the folds' test rows, when those are put end to end."""
    rows = np.arange(count_rows(X))
    tested = np.concatenate([rows[test] for _, test in splits])
    order = np.argsort(tested)
    if not np.array_equal(tested[order], rows):
        raise InputError(
            "return_predictions: the folds must test each row exactly once, as KFold's do"
        )
    return order


def join_in_row_order(by_fold: Sequence[Any], order: np.ndarray) -> Any:
    """Join the folds' predictions, and put them in the rows' own order, from `order_of_rows`."""
    if sparse.issparse(by_fold[0]):
        return sparse.vstack(by_fold, format=by_fold[0].format)[order]
    if isinstance(by_fold[0], list) and np.ndim(by_fold[0][0]):  # It has several targets.
        return [join_in_row_order(of_target, order) for of_target in zip(*by_fold, strict=True)]
    return np.concatenate(by_fold)[order]
