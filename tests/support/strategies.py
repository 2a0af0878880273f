"""What the contract suite tries each sharing strategy on."""

from typing import Any, NamedTuple

from numpy.random import RandomState
from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier
from xgboost import XGBClassifier, XGBRegressor


class Example(NamedTuple):
    """Candidates that differ only in `shared` are one fit, and those with another `other` are not.

    Each of `refused` is some parameters with which nothing may be shared, led by the cause.
    """

    classifier: Any
    regressor: Any
    shared: str
    other: str
    refused: list[dict[str, Any]]


EXAMPLES = {
    "forests": Example(
        RandomForestClassifier(random_state=0),
        ExtraTreesRegressor(random_state=0, bootstrap=True),
        shared="n_estimators",
        other="max_depth",
        refused=[{"oob_score": True}, {"random_state": RandomState(0)}],
    ),
    "xgboost": Example(
        XGBClassifier(n_jobs=1, subsample=0.7),
        XGBRegressor(n_jobs=1, subsample=0.7),
        shared="n_estimators",
        other="max_depth",
        refused=[{"booster": "dart"}, {"tree_method": "exact"}, {"sampling_method": "uniform"}],
    ),
}
