"""What the contract suite tries each sharing strategy on."""

from typing import Any, NamedTuple

import numpy as np
from lightgbm import LGBMClassifier, LGBMRegressor
from numpy.random import RandomState
from sklearn import ensemble, neighbors, svm
from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier
from xgboost import XGBClassifier, XGBRegressor


class Example(NamedTuple):
    """Candidates that differ only in `shared` share work, and another `other` keeps them apart.

    Each of `refused` is some parameters with which nothing may be shared, led by the cause.
    """

    classifier: Any
    regressor: Any
    shared: str
    other: str
    refused: list[dict[str, Any]]


# By the strategy's `name`.
EXAMPLES = {
    "forests": Example(
        RandomForestClassifier(random_state=0),
        ExtraTreesRegressor(random_state=0, bootstrap=True),
        shared="n_estimators",
        other="max_depth",
        refused=[{"oob_score": True}, {"random_state": RandomState(0)}],
    ),
    "gradient boosting": Example(
        ensemble.GradientBoostingClassifier(random_state=0, subsample=0.7),
        ensemble.GradientBoostingRegressor(random_state=0, max_features=2),
        shared="n_estimators",
        other="max_depth",
        refused=[{"init": "zero"}, {"random_state": RandomState(0)}],
    ),
    "histogram boosting": Example(
        ensemble.HistGradientBoostingClassifier(random_state=0, min_samples_leaf=3),
        ensemble.HistGradientBoostingRegressor(random_state=0, min_samples_leaf=3),
        shared="max_iter",
        other="max_leaf_nodes",
        refused=[{"verbose": 1}, {"random_state": RandomState(0)}],
    ),
    "lightgbm": Example(
        LGBMClassifier(n_jobs=1, verbose=-1, min_child_samples=3, colsample_bytree=0.7),
        LGBMRegressor(n_jobs=1, verbose=-1, min_child_samples=3),
        shared="n_estimators",
        other="max_depth",
        refused=[{"boosting_type": "dart"}, {"linear_tree": True}],
    ),
    "neighbours": Example(
        neighbors.KNeighborsClassifier(),
        neighbors.KNeighborsRegressor(),
        shared="n_neighbors",
        other="p",
        refused=[{"metric": "cosine"}, {"weights": np.ones_like}],
    ),
    "svm": Example(
        svm.SVC(),
        svm.SVR(),
        shared="C",
        other="gamma",
        refused=[{"kernel": "poly"}],
    ),
    "xgboost": Example(
        XGBClassifier(n_jobs=1, subsample=0.7),
        XGBRegressor(n_jobs=1, subsample=0.7),
        shared="n_estimators",
        other="max_depth",
        refused=[{"booster": "dart"}, {"tree_method": "exact"}, {"sampling_method": "uniform"}],
    ),
}
