"""Duplicates, and parameters without effect."""

import numpy as np
import pytest
from lightgbm import LGBMRegressor
from sklearn import ensemble, linear_model
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import Pipeline
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeRegressor
from support.sharing import shared, table

from throughput.search.training.cross_validation import DUPLICATE

X, y = table(0, task="regression")
TREE = DecisionTreeRegressor(random_state=0, max_features=2)
LIGHTGBM = {"n_estimators": 5, "n_jobs": 1, "verbose": -1, "min_child_samples": 2}


@pytest.mark.parametrize(
    ("model", "grid", "distinct"),
    [
        (
            SVR(),
            {"kernel": ["linear"], "gamma": ["scale", 1], "degree": [2, 3], "coef0": [0, 1]},
            1,
        ),
        (SVR(), {"kernel": ["rbf"], "gamma": [0.1, 1], "degree": [2, 3], "coef0": [0, 1]}, 2),
        (SVR(), {"kernel": ["sigmoid", "poly"], "degree": [2, 3], "coef0": [0, 1]}, 6),
        (TREE, {"min_samples_split": [2, 8, 9], "min_samples_leaf": [1, 4]}, 5),
        (TREE, {"min_samples_split": [2, 0.1], "min_samples_leaf": [0.05]}, 2),
        (TREE, {"max_features": [1, 1.0, np.int64(1)]}, 2),
        (TREE, [{"min_samples_leaf": [1, 2]}, {}, {"min_samples_leaf": [2]}], 2),
        (LGBMRegressor(**LIGHTGBM), {"subsample": [0.5, 1.0], "subsample_freq": [0, 1]}, 3),
        (LGBMRegressor(**LIGHTGBM, bagging_freq=1), {"subsample": [0.5, 1.0]}, 2),
        (LGBMRegressor(**LIGHTGBM, subsample_freq=0, bagging_seed=1), {"subsample": [0.5, 1.0]}, 2),
        (LGBMRegressor(**LIGHTGBM), {"num_leaves": [7, 8, 31], "max_depth": [3, -1]}, 5),
        (
            ensemble.HistGradientBoostingRegressor(max_iter=5, max_features=0.5, random_state=0),
            {"max_leaf_nodes": [3, 4, 31], "max_depth": [2], "min_samples_leaf": [2]},
            2,
        ),
        (
            KNeighborsRegressor(),
            {"p": [1, 2], "metric": ["minkowski", "manhattan", "euclidean"]},
            2,
        ),
        (
            MLPRegressor(hidden_layer_sizes=(4,), max_iter=5, random_state=0),
            {
                "solver": ["adam", "sgd"],
                "learning_rate": ["constant", "invscaling"],
                "momentum": [0.5, 0.9],
            },
            5,
        ),
        (
            Pipeline([("model", TREE)]),
            [
                {
                    "model": [TREE, ExtraTreeRegressor(random_state=0)],
                    "model__min_samples_leaf": [2, 2],
                }
            ],
            2,
        ),
    ],
    ids=lambda value: type(value).__name__ if hasattr(value, "fit") else "",
)
def test_candidates_that_are_the_same_model_are_trained_once(model, grid, distinct):
    sharing = shared(model, grid, X, y, return_train_score=True)
    assert sharing.fits - sharing.saved.get(DUPLICATE, 0) == 2 * distinct


def test_values_that_are_objects_keep_candidates_apart():
    model = DecisionTreeClassifier(random_state=0, max_depth=2, class_weight={"a": 9, "c": 1})
    grid = [{}, {"class_weight": [None, {"a": 1, "c": 9}]}, {"criterion": ["entropy", "log_loss"]}]
    assert shared(model, grid, *table(0)).trained == 2 * 4


@pytest.mark.parametrize(
    ("model", "name", "values"),
    [
        (SVR(kernel="linear"), "gamma", [1, -1, "wide", None, np.nan]),
        (SVR(), "degree", [3, -1, 2.5]),
        (SVR(), "coef0", [0, "1", np.inf]),
        (
            DecisionTreeRegressor(min_samples_leaf=5, random_state=0),
            "min_samples_split",
            [2, 1, 2.0],
        ),
        (LGBMRegressor(**LIGHTGBM), "subsample", [1, 0, 1.5]),
        (LGBMRegressor(**LIGHTGBM, max_depth=2), "num_leaves", [4, 10**6, 5.5]),
        (KNeighborsRegressor(metric="euclidean"), "p", [2, 0]),
        (TREE, "max_depth", [None, 0, 90.5]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_value_without_effect_still_fails(model, name, values):
    sharing = shared(model, {name: values}, X, y, may_fail=True)
    assert sharing.not_saved["they failed"] == 2 * (len(values) - 1)


def test_the_users_own_estimator_is_trained_for_each_repeat():
    class Noisy(linear_model.Ridge):
        """It might draw from a generator of its own."""

    assert shared(Noisy(), {"alpha": [1, 1]}, X, y).trained == 4
