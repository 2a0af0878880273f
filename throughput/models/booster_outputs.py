"""The outputs that xgboost's booster gives, and its scikit-learn estimators don't."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from sklearn.pipeline import Pipeline

from throughput.models.targets import NumberedClasses

BOOSTER_OPTIONS = ("pred_contribs", "pred_interactions", "pred_leaf")


def booster_output(model: Any, X: Any, params: Mapping[str, Any]) -> Any:
    """Return the output of xgboost's booster that `params` ask for, such as `pred_contribs`.

    The booster may be inside a Pipeline, a search or a wrapper. The result is None if `params` ask
    for no such output, or if the model does not end in xgboost.
    """
    if not any(params.get(option) for option in BOOSTER_OPTIONS):
        return None

    if isinstance(model, Pipeline):
        features = model[:-1].transform(X) if len(model) > 1 else X
        return booster_output(model[-1], features, params)
    # This wrapper only renumbers the classes.
    if isinstance(model, NumberedClasses):
        return booster_output(model.estimator_, X, params)
    if hasattr(model, "best_estimator_"):
        return booster_output(model.best_estimator_, X, params)
    if not hasattr(model, "get_booster"):
        return None

    options = dict(params)
    matrix = import_module("xgboost").DMatrix(
        X,
        base_margin=options.pop("base_margin", None),
        missing=model.missing,
        enable_categorical=model.enable_categorical,
        nthread=model.n_jobs,
    )
    options.setdefault("validate_features", hasattr(X, "columns"))
    if hasattr(model, "best_iteration"):  # After early stopping, its own `predict` ends there.
        options.setdefault("iteration_range", (0, model.best_iteration + 1))
    return model.get_booster().predict(matrix, **options)
