"""Keeps the CPUs of a search busy during its refit, where that can't change the model."""

import sys
from collections.abc import Iterable
from typing import Any

from sklearn.pipeline import Pipeline

# These seed every tree before they grow any, and grow them on threads. Elsewhere `n_jobs` may start
# processes, or change the order of a sum.
_FORESTS = (
    *("ExtraTreesClassifier", "ExtraTreesRegressor"),
    *("RandomForestClassifier", "RandomForestRegressor"),
)


def only_forests_take_threads(settings: Iterable[tuple[Any, dict[str, Any]]]) -> bool:
    """Whether every model ends in a forest, and has no other step that would take joblib's."""
    forests = [getattr(sys.modules.get("sklearn.ensemble"), name, None) for name in _FORESTS]
    for model, params in settings:
        last = model.steps[-1][1] if type(model) is Pipeline else model
        steps = [part for part in params.values() if hasattr(part, "fit") and part is not last]
        is_safe = (
            type(step).__name__ == "ColumnTransformer" or not hasattr(step, "n_jobs")
            for step in steps
        )
        if type(last) not in forests or not all(is_safe):
            return False
    return True
