"""Gives an array in place of a DataFrame to the estimators that would only convert it.

For a small group, the checks of a DataFrame take longer than a linear model's fit. The model and
its predictions are the same, apart from the names of its features.
"""

from typing import Any

import numpy as np
import sklearn
from sklearn.pipeline import Pipeline

from throughput.data.groups import Rows

# The estimators of these modules, and these scalers, begin by making an array of their input.
_CONVERTING_MODULES = ("sklearn.linear_model.", "sklearn.tree.")
_SCALERS = ("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler")


def is_plain_frame(X: Any) -> bool:
    """Whether X is a DataFrame of NumPy's integers and floats, with distinct text as its labels."""
    labels = list(getattr(X, "columns", ()))
    distinct_texts = {label for label in labels if type(label) is str}
    if not labels or len(distinct_texts) != len(labels):
        return False
    return all(map(_is_plain_number, X.dtypes))


def as_plain_arrays(estimator: Any, data: Rows) -> Rows | None:
    """Return the rows to fit on as arrays, or None if that might matter to the estimator.

    `data` has "X", any "y", and any fit parameters with a value for each row.
    """
    if not _converts_to_array_first(estimator) or not is_plain_frame(data["X"]):
        return None
    arrays = {**data, "X": data["X"].to_numpy()}
    is_alone = _first_step(estimator) is estimator  # A later step might read the target's index.
    if is_alone and _is_plain_number(getattr(data.get("y"), "dtype", None)):
        arrays["y"] = np.asarray(data["y"])
    return arrays


def in_frame_order(X: np.ndarray) -> np.ndarray:
    """Return an array with its values column by column in memory, as a DataFrame has them.

    The last digits of a sum depend on that order.
    """
    return np.asfortranarray(X)


def name_features(model: Any, names: np.ndarray) -> None:
    """Give a model that was fitted on an array the names that a DataFrame would have given it."""
    _first_step(model).feature_names_in_ = names


def prepare_for_array(model: Any) -> bool:
    """Return whether a fitted model may be given an array in place of a DataFrame.

    If so, a model of scikit-learn's loses its features' names here, or it would warn.
    """
    if type(model).__module__ == "xgboost.sklearn":
        # In an array, xgboost would take any number for the code of a category.
        has_categories = "c" in (model.get_booster().feature_types or ())
        return model.booster in (None, "gbtree") and not has_categories

    if not _converts_to_array_first(model):
        return False
    vars(_first_step(model)).pop("feature_names_in_", None)
    return True


def _converts_to_array_first(estimator: Any) -> bool:
    """Whether an estimator is known to begin by making an array of a DataFrame."""
    first = _first_step(estimator)
    module = type(first).__module__
    if module.startswith("sklearn.") and type(first).__name__ in _SCALERS:
        # A scaler that is set to return a frame would pass the names on.
        has_set_output = getattr(first, "_sklearn_output_config", None)
        return not has_set_output and sklearn.get_config()["transform_output"] == "default"
    if first is not estimator:
        return False
    # One that wraps another estimator, as RANSAC does, is not known to.
    return module.startswith(_CONVERTING_MODULES) and not hasattr(first, "estimator")


def _first_step(estimator: Any) -> Any:
    """Return the first step of a Pipeline that has no cache, or else the estimator itself."""
    is_plain = type(estimator) is Pipeline and estimator.steps and not estimator.memory
    return estimator.steps[0][1] if is_plain else estimator


def _is_plain_number(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "if"
