"""When xgboost candidates may share boosting rounds and matrices without changing a score.

Whatever is not known to be exact is left out, and gets a plain fit.
"""

import sys
from collections.abc import Hashable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import sklearn
from sklearn.pipeline import Pipeline

# These change the trees, but not the matrix, and not what the first n of more rounds are.
_BOOSTER_PARAMS = {
    *("n_estimators", "learning_rate", "eta", "max_depth", "max_leaves", "grow_policy"),
    *("min_child_weight", "gamma", "min_split_loss", "max_delta_step", "scale_pos_weight"),
    *("reg_alpha", "alpha", "reg_lambda", "lambda", "base_score", "num_parallel_tree"),
    *("subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode"),
    *("random_state", "seed", "monotone_constraints", "interaction_constraints"),
    *("max_cat_to_onehot", "max_cat_threshold", "objective", "eval_metric", "booster"),
    *("n_jobs", "verbosity", "importance_type", "validate_parameters"),
}
# These change the matrix too.
_MATRIX_PARAMS = {"max_bin", "missing", "enable_categorical", "device", "tree_method"}
_OBJECTIVES = {
    "XGBClassifier": ("binary:logistic", "multi:softprob"),
    "XGBRegressor": (
        *("reg:squarederror", "reg:squaredlogerror", "reg:pseudohubererror", "reg:absoluteerror"),
        *("reg:logistic", "reg:gamma", "reg:tweedie", "count:poisson"),
    ),
}


class Keys(NamedTuple):
    """Candidates with equal keys can share a booster, or a matrix."""

    booster: Hashable
    matrix: Hashable


def search_may_share(scoring: Any, fit_params: Mapping[str, Any]) -> bool:
    """Only scikit-learn's own scorers are known to want nothing of a model but its predictions."""
    scorers = list(scoring.values()) if isinstance(scoring, dict) else [scoring]
    plain = all(
        isinstance(each, str | list | tuple | set | None) or type(each).__name__ == "_Scorer"
        for each in scorers
    )
    routed = sklearn.get_config()["enable_metadata_routing"]
    return plain and not routed and fit_params.keys() <= {"sample_weight"}


def split_off_booster(model: Any) -> tuple[Any, Any, str]:
    """Return a Pipeline's earlier steps or None, its last step, and that step's prefix."""
    if type(model) is not Pipeline:
        return None, model, ""
    name, last = model.steps[-1]
    return model[:-1] if len(model) > 1 else None, last, f"{name}__"


def sharing_keys(
    model: Any, params: Mapping[str, Any], fit_params: Mapping[str, Any]
) -> Keys | None:
    """`params` are those that tell this candidate from the others."""
    _, booster, prefix = split_off_booster(model)
    kind = type(booster).__name__
    if kind not in _OBJECTIVES or type(booster) is not getattr(
        sys.modules.get("xgboost"), kind, None
    ):
        return None
    settings = {name: value for name, value in booster.get_params().items() if value is not None}
    rounds = settings.get("n_estimators", 1)
    if (
        not settings.keys() <= _BOOSTER_PARAMS | _MATRIX_PARAMS
        or any(map(callable, settings.values()))
        or settings.get("objective") not in _OBJECTIVES[kind]
        or settings.get("booster", "gbtree") != "gbtree"
        or settings.get("tree_method", "hist") not in ("hist", "auto")
        or not (isinstance(rounds, Integral) and int(rounds) > 0)
        or (prefix and fit_params)
    ):
        return None

    def without(names: set[str]) -> Hashable:
        left_out = {prefix + name for name in names}
        return frozenset((k, _identity(value)) for k, value in params.items() if k not in left_out)

    return Keys(without({"n_estimators"}), without(_BOOSTER_PARAMS))


def _identity(value: Any) -> Hashable:
    """A grid hands the same object to every candidate that has that value."""
    return repr(value) if isinstance(value, str | int | float | None) else id(value)
