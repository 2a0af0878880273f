"""Gives an array in place of a DataFrame to the estimators that would only convert it.

For a small group, the checks of a DataFrame take longer than a linear model's fit. The model and
its predictions are the same, apart from the names of its features.
"""

from typing import Any

import numpy as np
import sklearn
from sklearn.pipeline import Pipeline

from throughput.data.groups import Rows

_MODULES = ("sklearn.linear_model.", "sklearn.tree.")
_SCALERS = ("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler")


def is_plain_frame(X: Any) -> bool:
    """Whether it is a DataFrame of plain numbers, whose columns have names of their own."""
    names = list(getattr(X, "columns", ()))
    has_names = names and len({name for name in names if type(name) is str}) == len(names)
    return bool(has_names) and all(map(_is_plain_number, X.dtypes))


def as_plain_arrays(estimator: Any, data: Rows) -> Rows | None:
    """Return the rows to fit on as arrays, if that makes no difference to the estimator."""
    if not _converts_first(estimator) or not is_plain_frame(data["X"]):
        return None
    arrays = {**data, "X": data["X"].to_numpy()}
    is_alone = _first_step(estimator) is estimator  # A later step might read the target's index.
    if is_alone and _is_plain_number(getattr(data.get("y"), "dtype", None)):
        arrays["y"] = np.asarray(data["y"])
    return arrays


def in_frame_order(X: np.ndarray) -> np.ndarray:
    """A DataFrame's values lie column by column, and the last digits of a sum depend on that."""
    return np.asfortranarray(X)


def name_features(model: Any, names: np.ndarray) -> None:
    _first_step(model).feature_names_in_ = names


def ready_for_array(model: Any) -> bool:
    """Return whether a fitted model may predict an array. If so, it may have lost its names."""
    if type(model).__module__ == "xgboost.sklearn":
        # In an array, xgboost would take any number for the code of a category.
        has_categories = "c" in (model.get_booster().feature_types or ())
        return model.booster in (None, "gbtree") and not has_categories
    if converts := _converts_first(model):
        vars(_first_step(model)).pop("feature_names_in_", None)  # Or it would warn.
    return converts


def _converts_first(estimator: Any) -> bool:
    first = _first_step(estimator)
    module = type(first).__module__
    if module.startswith("sklearn.") and type(first).__name__ in _SCALERS:
        has_set_output = getattr(first, "_sklearn_output_config", None)
        return not has_set_output and sklearn.get_config()["transform_output"] == "default"
    return first is estimator and module.startswith(_MODULES) and not hasattr(first, "estimator")


def _first_step(estimator: Any) -> Any:
    is_plain = type(estimator) is Pipeline and estimator.steps and not estimator.memory
    return estimator.steps[0][1] if is_plain else estimator


def _is_plain_number(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "if"
