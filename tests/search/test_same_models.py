"""Duplicates, parameters without effect, and limits that were never reached."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightgbm import LGBMRegressor
from sklearn import ensemble, linear_model
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import Pipeline
from sklearn.svm import SVR, LinearSVR
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeRegressor
from support.sharing import seeded, shared, table

from throughput.search.cross_validation import DUPLICATE, WITHIN_LIMIT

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


@seeded(25)
@given(
    model=st.sampled_from(
        [
            TREE,
            ExtraTreeRegressor(),
            DecisionTreeRegressor(max_features=2, max_leaf_nodes=9),
            ensemble.RandomForestRegressor(3, max_features=2),
            ensemble.GradientBoostingRegressor(n_estimators=3, max_features=2),
            ensemble.HistGradientBoostingRegressor(max_iter=3, max_features=0.5),
        ]
    ),
    depths=st.lists(st.integers(2, 9), min_size=3, max_size=5, unique=True),
    leaf=st.integers(2, 8),
    seed=st.integers(0, 99),
)
def test_a_tree_that_stays_within_a_depth_answers_for_it(model, depths, leaf, seed):
    grid = {"max_depth": [*depths, 40, None], "min_samples_leaf": [leaf], "random_state": [seed]}
    assert shared(model, grid, *table(seed, task="regression")).saved[WITHIN_LIMIT] >= 2


def test_a_pruned_tree_does_not_show_how_deep_it_grew():
    grid = {"max_depth": [*range(2, 9), None], "ccp_alpha": [0.15]}
    assert shared(TREE, grid, X, y).saved == {}


@pytest.mark.parametrize(
    "model",
    [
        *(
            linear_model.LogisticRegression(solver=name)
            for name in ("lbfgs", "liblinear", "saga", "newton-cg")
        ),
        linear_model.Lasso(0.01, selection="random"),
        linear_model.SGDRegressor(),
        LinearSVR(C=0.05),
        MLPRegressor(hidden_layer_sizes=(3,), tol=0.1, n_iter_no_change=2),
    ],
    ids=repr,
)
def test_a_solver_that_converged_answers_for_every_max_iter_above_that(model):
    is_classifier = isinstance(model, linear_model.LogisticRegression)
    data = table(0) if is_classifier else (X, y)
    needed = int(np.max(model.set_params(random_state=0).fit(data[0][60:], data[1][60:]).n_iter_))
    grid = {"max_iter": [*range(max(1, needed - 2), needed + 4), 4000, 5000]}
    scoring = "neg_log_loss" if is_classifier else None
    assert shared(model, grid, *data, scoring=scoring).saved[WITHIN_LIMIT] >= 2
