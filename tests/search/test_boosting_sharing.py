"""The first rounds of LightGBM and of scikit-learn's boosting give scikit-learn's scores."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy import sparse
from sklearn import ensemble
from support.sharing import SCORINGS, seeded, shared, table

from throughput.search.engine.backends import thread_limits
from throughput.search.training.sharing import gradient_boosting, lightgbm

ROUNDS = "the first rounds of a longer model"
# A parameter that is added to an allow-list fails a test until it has values here.
VALUES = {
    **dict.fromkeys(["learning_rate", "subsample", "colsample_bytree", "alpha"], (0.4, 0.8)),
    **dict.fromkeys(
        ["feature_fraction", "bagging_fraction", "max_features", "quantile"], (0.4, 0.8)
    ),
    **dict.fromkeys(["max_depth", "num_leaves", "max_leaf_nodes", "max_bin", "max_bins"], (2, 3)),
    **dict.fromkeys(["min_samples_leaf", "min_child_samples", "min_data_in_leaf"], (2, 25)),
    **dict.fromkeys(["min_samples_split", "subsample_for_bin"], (30, 50)),
    **dict.fromkeys(["random_state", "subsample_freq", "bagging_freq", "n_iter_no_change"], (1, 2)),
    **dict.fromkeys(["reg_alpha", "reg_lambda", "lambda_l1", "lambda_l2"], (0.1, 2)),
    **dict.fromkeys(["l2_regularization", "min_child_weight", "scale_pos_weight"], (0.1, 2)),
    **dict.fromkeys(["ccp_alpha", "min_weight_fraction_leaf", "min_impurity_decrease"], (0.0, 0.1)),
    **dict.fromkeys(["tol", "validation_fraction", "min_split_gain"], (0.2, 0.4)),
    **dict.fromkeys(
        ["warm_start", "early_stopping", "is_unbalance", "deterministic"], (False, True)
    ),
    **dict.fromkeys(["force_col_wise", "force_row_wise"], (True,)),
    **dict.fromkeys(["verbose", "verbosity"], (-1,)),
    "n_estimators": [2, 9],
    "loss": ["log_loss"],
    "criterion": ["squared_error"],
    "class_weight": ["balanced", {0: 1, 1: 3}],
    "scoring": ["loss", "accuracy"],
    "categorical_features": [[3]],
    "monotonic_cst": [[1, 0, 0, 0]],
    "interaction_cst": ["pairwise", "no_interactions"],
    "boosting_type": ["gbdt"],
    "objective": [None, "binary"],
    "metric": ["auc"],
    "n_jobs": [1, -1],
    "importance_type": ["gain", "split"],
}


def model_of(kind, task, **params):
    role = "Regressor" if task == "regression" else "Classifier"
    if kind == "LightGBM":
        own = {
            "n_jobs": 1,
            "verbose": -1,
            "min_child_samples": 3,
            "subsample": 0.6,
            "subsample_freq": 1,
        }
        return {"Regressor": LGBMRegressor, "Classifier": LGBMClassifier}[role](**own | params)
    return getattr(ensemble, kind + role)(**{"random_state": 0, "min_samples_leaf": 3} | params)


def rounds_of(kind, counts):
    return {"max_iter" if kind == "HistGradientBoosting" else "n_estimators": counts}


@seeded(36)
@given(
    data=st.data(),
    kind=st.sampled_from(["LightGBM", "GradientBoosting", "HistGradientBoosting"]),
    task=st.sampled_from(sorted(SCORINGS)),
    counts=st.lists(st.integers(1, 12), min_size=2, max_size=3, unique=True),
    seed=st.integers(0, 99),
    extra=st.sampled_from(["", "weights", "train scores", "frame", "other form"]),
)
def test_every_score_equals_scikit_learns(data, kind, task, counts, seed, extra):
    X, y = table(seed, task=task)
    if extra == "frame":
        X = pd.DataFrame(X, columns=list("abcd"), index=np.arange(120)[::-1])
        X = X if kind == "GradientBoosting" else X.assign(d=pd.Categorical(X.d.round()))
    elif extra == "other form":
        X = (
            sparse.csr_matrix(X.round())
            if kind != "HistGradientBoosting"
            else np.where(X > 1, np.nan, X)
        )
    sharing = shared(
        model_of(kind, task, random_state=seed),
        rounds_of(kind, counts),
        X,
        y,
        {"sample_weight": 1 + np.arange(120) % 3} if extra == "weights" else {},
        scoring=data.draw(st.sampled_from(SCORINGS[task])),
        return_train_score=extra == "train scores",
    )
    assert sharing.trained == 2


@pytest.mark.parametrize(
    ("kind", "name"),
    [("LightGBM", name) for name in sorted(lightgbm.BOOSTER_PARAMS | lightgbm.DATASET_PARAMS)]
    + [("GradientBoosting", name) for name in sorted(gradient_boosting.GRADIENT_PARAMS)]
    + [("HistGradientBoosting", name) for name in sorted(gradient_boosting.HISTOGRAM_PARAMS)],
)
def test_each_parameter_on_an_allow_list_is_shared_exactly(kind, name):
    X, y = table(0)
    X[:, 3] = np.abs(X[:, 3]).round()
    is_for_regression = name in ("alpha", "quantile")
    y = (y == "a") + X[:, 0] if is_for_regression else y
    y = (y == "a").astype(int) if name == "class_weight" else y
    model = model_of(kind, "regression" if is_for_regression else "binary")
    grid = {name: VALUES[name]} | rounds_of(kind, [2, 9])
    sharing = shared(model, grid, X, y, scoring=None if is_for_regression else "neg_log_loss")
    assert sharing.saved[ROUNDS] == sharing.trained


@pytest.mark.parametrize("objective", lightgbm.OBJECTIVES["LGBMRegressor"])
def test_each_objective_of_lightgbm_is_shared_exactly(objective):
    X, y = table(0, task="regression")
    model = model_of("LightGBM", "regression", objective=objective)
    assert shared(model, {"n_estimators": [2, 9]}, X, np.exp(y / 4)).trained == 2


@pytest.mark.parametrize("task", sorted(SCORINGS))
def test_lightgbms_trees_are_added_up_across_several_calls(task):
    model, grid = model_of("LightGBM", task, num_leaves=4), {"n_estimators": [7, 21, 66]}
    assert shared(model, grid, *table(0, task=task), scoring=SCORINGS[task][1]).trained == 2


def test_lightgbms_bins_are_kept_apart_by_all_that_binning_reads():
    X, y = table(0, rows=400)
    X[:, 3] = np.where(np.arange(400) % 12, 0, y == "a")  # Too rare for large leaves.
    grid = {"min_child_samples": [40, 2], "random_state": [1, 2], "learning_rate": [0.1, 0.3]}
    model = model_of("LightGBM", "binary", n_estimators=5, subsample_for_bin=100)
    sharing = shared(model, grid, X, y, scoring="neg_log_loss")
    assert (sharing.trained, sharing.reused) == (16, {"a fold's binned data": 8})


def test_a_round_of_lightgbm_that_adds_no_tree_still_counts():
    X, y = table(0, task="regression")
    model = model_of("LightGBM", "regression", colsample_bytree=0.25, min_split_gain=8)
    assert model.fit(X[:60], y[:60]).booster_.num_trees() < 50
    assert shared(model, {"n_estimators": [3, 6, 12, 50]}, X, y).trained == 2


@pytest.mark.parametrize("kind", ["GradientBoosting", "HistGradientBoosting"])
def test_a_model_that_stops_early_is_each_longer_candidate_too(kind):
    """Above 10,000 rows, histogram boosting stops early unless it is told not to."""
    rows = 20_100 if kind == "HistGradientBoosting" else 200
    (X, y), model = table(0, rows), model_of(kind, "binary", n_iter_no_change=2, learning_rate=0.9)
    with thread_limits(1):
        assert 1 < len(model.fit(X[: rows // 2], y[: rows // 2]).train_score_) < 60
    assert shared(model, rounds_of(kind, [1, 4, 60, 90]), X, y, scoring="neg_log_loss").trained == 2
