"""When xgboost candidates may share boosting rounds and matrices without changing a score.

Whatever is not known to be exact is left out, and gets a plain fit.
"""

import sys
from collections.abc import Hashable, Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import sklearn
from sklearn.pipeline import Pipeline

# These change the trees, but not the matrix, and not what the first n of more rounds are.
BOOSTER_PARAMS = {
    *("n_estimators", "learning_rate", "eta", "max_depth", "max_leaves", "grow_policy"),
    *("min_child_weight", "gamma", "min_split_loss", "max_delta_step", "scale_pos_weight"),
    *("reg_alpha", "alpha", "reg_lambda", "lambda", "base_score", "num_parallel_tree"),
    *("subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode"),
    *("random_state", "seed", "monotone_constraints", "interaction_constraints"),
    *("max_cat_to_onehot", "max_cat_threshold", "objective", "eval_metric", "booster"),
    *("n_jobs", "verbosity", "importance_type", "validate_parameters"),
}
# These change the matrix too.
MATRIX_PARAMS = {"max_bin", "missing", "enable_categorical", "device", "tree_method"}
OBJECTIVES = {
    "XGBClassifier": ("binary:logistic", "multi:softprob"),
    "XGBRegressor": (
        *("reg:squarederror", "reg:squaredlogerror", "reg:pseudohubererror", "reg:absoluteerror"),
        *("reg:logistic", "reg:gamma", "reg:tweedie", "count:poisson"),
    ),
}
_ALLOWED = BOOSTER_PARAMS | MATRIX_PARAMS


class Keys(NamedTuple):
    """Candidates with equal keys can share a booster, or a matrix."""

    booster: Hashable
    matrix: Hashable


def is_plain_scoring(scoring: Any) -> bool:
    """Only scikit-learn's own scorers are known to want nothing of a model but its predictions."""
    return all(
        isinstance(each, str | None) or type(each).__name__ == "_Scorer" for each in _each(scoring)
    )


def is_named_scoring(scoring: Any) -> bool:
    """Whether scoring runs no code of the user's."""
    return all(isinstance(each, str | None) for each in _each(scoring))


def _each(scoring: Any) -> Iterable[Any]:
    if isinstance(scoring, dict):
        return scoring.values()
    return scoring if isinstance(scoring, list | tuple | set) else [scoring]


def search_may_share(fit_params: Mapping[str, Any], y: Any) -> bool:
    """Weights that are not one for each row are left to a plain fit, which knows what to do."""
    weights = fit_params.get("sample_weight")
    return (
        y is not None
        and not sklearn.get_config()["enable_metadata_routing"]
        and fit_params.keys() <= {"sample_weight"}
        and (weights is None or np.shape(weights) == np.shape(y)[:1])
    )


def split_off_booster(model: Any) -> tuple[Any, Any]:
    """Return a Pipeline's earlier steps or None, and its last step."""
    if type(model) is not Pipeline:
        return None, model
    return model[:-1] if len(model) > 1 else None, model.steps[-1][1]


def sharing_keys(
    model: Any,
    settings: Mapping[str, Any],
    params: Mapping[str, Any],
    fit_params: Mapping[str, Any],
) -> Keys | None:
    """`settings` are all of a candidate's parameters, and `params` those that the search sets."""
    name, booster = model.steps[-1] if type(model) is Pipeline else ("", model)
    prefix = name and f"{name}__"
    kind = type(booster).__name__
    if kind not in OBJECTIVES or type(booster) is not getattr(
        sys.modules.get("xgboost"), kind, None
    ):
        return None
    settings = {
        key.removeprefix(prefix): value
        for key, value in settings.items()
        if value is not None and key.startswith(prefix)
    }
    rounds = settings.get("n_estimators", 1)
    if (
        not settings.keys() <= _ALLOWED
        or any(map(callable, settings.values()))
        or settings.get("objective") not in OBJECTIVES[kind]
        or settings.get("booster", "gbtree") != "gbtree"
        or settings.get("tree_method", "hist") not in ("hist", "auto")
        or not (isinstance(rounds, Integral) and int(rounds) > 0)
        or (prefix and fit_params)
    ):
        return None

    def without(names: set[str]) -> Hashable:
        return frozenset(
            (key, _identity(value))
            for key, value in params.items()
            if not (key.startswith(prefix) and key.removeprefix(prefix) in names)
        )

    return Keys(without({"n_estimators"}), without(BOOSTER_PARAMS))


def _identity(value: Any) -> Hashable:
    """A grid hands the same object to every candidate that has that value."""
    return repr(value) if isinstance(value, str | int | float | None) else id(value)
