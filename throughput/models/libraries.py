"""What the training libraries need of their features and their target."""

from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from throughput.errors import InputError
from throughput.models.encoder import offset_for
from throughput.models.targets import NumberedClasses, ShiftedTarget
from throughput.workloads.layout_params import parts_of

# The characters that each library refuses in a feature's name.
_FORBIDDEN = {"xgboost": r"[\[\]<]", "lightgbm": r'[\[\]{}":,\s]'}
# Adding a number to the target adds the same to these objectives' predictions.
_SHIFTABLE = ("reg:squarederror", "reg:absoluteerror", "reg:pseudohubererror", "reg:quantileerror")


def last_step(model: Any) -> tuple[str, Any]:
    """Return the prefix of the final estimator's parameters, and that estimator."""
    prefix = ""
    while isinstance(model, Pipeline):
        name, model = model.steps[-1]
        prefix += f"{name}__"
    return prefix, model


def library_of(model: Any) -> str:
    """A user's subclass counts as being of the library that it comes from."""
    modules = (kind.__module__.partition(".")[0] for kind in type(model).__mro__)
    return next((name for name in modules if name in (*_FORBIDDEN, "sklearn")), "")


def rounds_to_32_bits(model: Any) -> bool:
    """Whether an estimator, or one inside it, holds its features as 32-bit floats."""
    trees = ("sklearn.tree.", "sklearn.ensemble._forest", "sklearn.ensemble._gb", "xgboost.")
    wrappers = ("sklearn.ensemble._bagging", "sklearn.ensemble._weight_boosting")
    return any(
        kind.__module__.startswith(trees)
        or (kind.__module__ in wrappers and getattr(part, "estimator", None) is None)
        for part in parts_of(model).values()
        for kind in type(part).__mro__
    )


def forbidden_in_names(model: Any) -> str:
    return _FORBIDDEN.get(library_of(model), "")


def wrapper_for(final: Any, y: np.ndarray, has_classes: bool) -> type | None:
    """Return the class that must go round a final estimator for it to learn this target."""
    is_boosting = library_of(final) in ("xgboost", "lightgbm")
    if has_classes:
        is_xgboost_classifier = hasattr(final, "get_booster") and hasattr(final, "predict_proba")
        return NumberedClasses if is_xgboost_classifier else None
    if not offset_for(y) or np.ptp(y) > 1e-3 * np.abs(y).max():  # Rounding then loses very little.
        return None
    if not is_boosting:
        # scikit-learn's trees take a variance from sums of squares, where such values cancel.
        is_tree = rounds_to_32_bits(final)
        return ShiftedTarget if is_tree and getattr(final, "criterion", "") != "poisson" else None
    if final.objective not in (*_SHIFTABLE, None, "regression", "l1", "l2", "huber", "quantile"):
        raise InputError(
            f"data.target: its values are too close for the 32-bit floats of {final.objective}; "
            "subtract a constant from them"
        )
    return ShiftedTarget


def takes_only_32_bits(model: Any) -> bool:
    return library_of(model) == "xgboost"
