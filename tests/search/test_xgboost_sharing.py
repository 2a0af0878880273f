"""xgboost's shared work gives scikit-learn's scores. These run a worker's code in this process."""

import logging
import warnings
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import xgboost
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support.sharing import seeded
from support.sweeping import without_workers
from xgboost import Booster, XGBClassifier, XGBRegressor
from xgboost.callback import LearningRateScheduler

import throughput
from throughput.search.training.sharing import xgboost as allow_list

RANDOM = np.random.default_rng(0)
FEATURES = np.where(RANDOM.random((240, 5)) < 0.1, 0, RANDOM.normal(size=(240, 5)))
SIGNAL = FEATURES[:, 0] + FEATURES[:, 1] * FEATURES[:, 2] + RANDOM.normal(size=240) / 2
FORMS = {
    "dense": FEATURES,
    "gaps": np.where(FEATURES == 0, np.nan, FEATURES),
    "sparse": sparse.csr_matrix(FEATURES),
    "sparse array": sparse.csr_array(FEATURES),
    "frame": pd.DataFrame(FEATURES, columns=list("abcde")).assign(
        e=pd.Categorical(np.digitize(FEATURES[:, 0], [-1, 0, 1]))
    ),
}
TASKS = {
    "binary": (XGBClassifier, (SIGNAL > 0).astype(int), [None, "roc_auc", ["f1", "neg_log_loss"]]),
    "classes": (XGBClassifier, np.digitize(SIGNAL, [-0.5, 0.5]), [None, "neg_log_loss"]),
    "regression": (XGBRegressor, SIGNAL, [None, "neg_mean_absolute_error"]),
}
AXES = {
    "max_depth": [2, 4],
    "learning_rate": [0.1, 0.5],
    "subsample": [0.5, 1],
    "colsample_bynode": [0.5],
    "num_parallel_tree": [1, 2],
    "random_state": [1, 2],
    # These change the matrix.
    "max_bin": [4, 256],
    "missing": [np.nan, 0.0],
    # With these, a prefix of a longer model is not the shorter model, or can't be had.
    "booster": ["gbtree", "dart", "gblinear"],
    "rate_drop": [0.5],
    "tree_method": ["hist", "approx", "exact"],
    "callbacks": [None, [LearningRateScheduler([0.3, 0.2, 0.1] * 3)]],
    "early_stopping_rounds": [None, 2],
}


def ours(estimator, grid, X, y, fit_params=None, cache=None, **options):
    """Return `cv_results_`, the tasks, and whether any of them had to give up sharing."""
    search = throughput.GridSearchCV(estimator, grid, cv=2, refit=False, layout="1x1", **options)
    with (
        without_workers(cache or 10**10) as tasks,
        patch.object(logging.getLogger("throughput"), "debug") as gave_up,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        search.fit(X, y, **(fit_params or {}))
    # Sharing must add no warning of its own, such as that a call is deprecated.
    assert not [str(warning.message) for warning in caught if warning.category is FutureWarning]
    assert not [warning for warning in caught if "sparse_threshold" in str(warning.message)]
    return search.cv_results_, tasks, gave_up.called


def assert_same(results, estimator, grid, X, y, fit_params=None, **options):
    with warnings.catch_warnings(action="ignore"):
        search = GridSearchCV(estimator, grid, cv=2, refit=False, **options)
        expected = search.fit(X, y, **(fit_params or {})).cv_results_
    assert results.keys() == expected.keys()
    for key in expected:
        if "_test_" in key or "_train_" in key:
            np.testing.assert_allclose(results[key], expected[key], rtol=0, atol=1e-9, err_msg=key)


@seeded(30)
@given(
    data=st.data(),
    task=st.sampled_from(sorted(TASKS)),
    form=st.sampled_from(sorted(FORMS)),
    axes=st.sets(st.sampled_from(list(AXES)), max_size=2),
    rounds=st.sampled_from([[2, 5], [6, 1, 3], [0, 4], [3]]),
    extra=st.sampled_from(["", "weights", "pipeline", "train scores", "small cache"]),
)
def test_every_score_equals_scikit_learns(data, task, form, axes, rounds, extra):
    kind, y, scorings = TASKS[task]
    estimator = kind(n_jobs=1, enable_categorical=form == "frame")
    grid = {name: AXES[name] for name in sorted(axes)} | {"n_estimators": rounds}
    if extra == "pipeline":
        estimator = make_pipeline(SimpleImputer(), SelectKBest(f_regression), estimator)
        grid = {f"{kind.__name__.lower()}__{name}": values for name, values in grid.items()}
        grid["selectkbest__k"] = [1, 3]
    fit_params = {"sample_weight": 1 + np.arange(240) % 3} if extra == "weights" else {}
    options = {
        "scoring": data.draw(st.sampled_from(scorings)),
        "return_train_score": extra == "train scores",
    }
    arguments = (estimator, grid, FORMS[form], y, fit_params)
    try:
        results, _, _ = ours(*arguments, cache=extra == "small cache", **options)
    except ValueError:
        with pytest.raises(ValueError, match="fits failed"):
            assert_same({}, *arguments, **options)
    else:
        assert_same(results, *arguments, **options)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("task", TASKS)
def test_rounds_and_matrices_really_are_shared(task, form):
    kind, y, _ = TASKS[task]
    estimator = kind(n_jobs=1, subsample=0.7, enable_categorical=form == "frame")
    grid = {"n_estimators": [2, 4, 6], "max_depth": [2, 3], "max_bin": [8, 64]}
    results, tasks, gave_up = ours(estimator, grid, FORMS[form], y)
    assert (len(tasks), len({fit.sharing.data_key for fit in tasks}), gave_up) == (
        2 * 2 * 2,
        2,
        False,
    )
    assert_same(results, estimator, grid, FORMS[form], y)


def assert_shared(estimator, grid, X, y, shares_a_matrix=False, **options):
    grid = grid | {"n_estimators": [2, 5]}
    results, tasks, gave_up = ours(estimator, grid, X, y, **options)
    assert ({len(fit.candidates) for fit in tasks}, gave_up) == ({2}, False)
    assert (tasks[0].sharing.data_key is not None) == shares_a_matrix
    assert np.isfinite(results["mean_test_score"]).all()
    assert_same(results, estimator, grid, X, y, **options)


@pytest.mark.parametrize("form", ["gaps", "sparse"])
@pytest.mark.parametrize(
    ("kind", "objective"),
    [(kind, name) for kind, names in allow_list.OBJECTIVES.items() for name in names],
)
def test_each_objective_on_the_allow_list_is_shared_exactly(kind, objective, form):
    y = 1 / (1 + np.exp(-SIGNAL))  # Every regression objective takes values from 0 to 1.
    scoring = "neg_mean_absolute_error"
    if kind == "XGBClassifier":
        y = TASKS["binary" if objective.startswith("binary") else "classes"][1]
        scoring = "neg_log_loss"
    estimator = getattr(xgboost, kind)(objective=objective, n_jobs=1, subsample=0.8)
    assert_shared(estimator, {}, FORMS[form], y, scoring=scoring)


# A parameter that is added to the allow-list fails the next test until it has values here.
VALUES = {
    "n_estimators": [2, 5],
    **dict.fromkeys(["learning_rate", "eta", "base_score", "subsample"], (0.3, 0.6)),
    **dict.fromkeys(["colsample_bytree", "colsample_bylevel", "colsample_bynode"], (0.4, 0.8)),
    **dict.fromkeys(["gamma", "min_split_loss", "max_delta_step", "scale_pos_weight"], (0.2, 2)),
    **dict.fromkeys(["reg_alpha", "alpha", "reg_lambda", "lambda", "min_child_weight"], (0.1, 5)),
    **dict.fromkeys(["max_depth", "max_leaves", "num_parallel_tree", "max_bin"], (2, 4)),
    **dict.fromkeys(["random_state", "seed", "max_cat_to_onehot", "max_cat_threshold"], (1, 9)),
    "grow_policy": ["depthwise", "lossguide"],
    "monotone_constraints": ["(1,0,0,0,0)", "(-1,1,0,0,0)"],
    "interaction_constraints": ["[[0,1]]", "[[0],[1,2]]"],
    "objective": ["binary:logistic"],
    "eval_metric": ["auc", "logloss"],
    "booster": ["gbtree"],
    "n_jobs": [1, 2],
    "verbosity": [0, 1],
    "importance_type": ["gain", "weight"],
    "validate_parameters": [False, True],
    "missing": [np.nan, 0.0],
    "enable_categorical": [False, True],
    "device": ["cpu"],
    "tree_method": ["hist", "auto"],
}


@pytest.mark.parametrize("name", sorted(allow_list.BOOSTER_PARAMS | allow_list.MATRIX_PARAMS))
def test_each_parameter_on_the_allow_list_is_shared_exactly(name):
    has_categories = "_cat_" in name
    estimator = XGBClassifier(n_jobs=1, subsample=0.8, enable_categorical=has_categories)
    shares = name in allow_list.BOOSTER_PARAMS and name != "n_estimators" and len(VALUES[name]) > 1
    X, y = FORMS["frame" if has_categories else "dense"], TASKS["binary"][1]
    assert_shared(estimator, {name: VALUES[name]}, X, y, shares, scoring="neg_log_loss")


@pytest.mark.parametrize("weighted", [False, True])
def test_a_large_sparse_matrix_gets_the_same_quantiles(weighted):
    """With this many distinct values the sketch is pruned, so its order of work matters."""
    X = sparse.random(40_000, 12, density=0.1, format="csr", random_state=0)
    y = X @ np.arange(12) + np.random.default_rng(0).normal(size=40_000)
    fit_params = {"sample_weight": 1 + np.arange(40_000) % 5} if weighted else {}
    arguments = (
        XGBRegressor(n_jobs=1),
        {"n_estimators": [1, 2, 6], "max_bin": [16]},
        X,
        y,
        fit_params,
    )
    results, _, gave_up = ours(*arguments)
    assert not gave_up
    assert_same(results, *arguments)


class Subclass(XGBClassifier):
    """It could override any step of a fit."""


@pytest.mark.parametrize(
    ("estimator", "scoring"),
    [
        (XGBClassifier(booster="dart"), None),
        (XGBClassifier(rate_drop=0.3), None),
        (XGBClassifier(objective="binary:logitraw"), None),
        (XGBClassifier(objective=lambda y, margin: (margin - y, np.ones_like(y))), None),
        (Subclass(), None),
        (XGBClassifier(), lambda model, X, y: model.get_booster().num_boosted_rounds()),
    ],
)
def test_what_is_not_known_to_be_exact_is_not_shared(estimator, scoring):
    _, tasks, _ = ours(
        estimator, {"n_estimators": [1, 2]}, FEATURES, TASKS["binary"][1], scoring=scoring
    )
    assert [(len(fit.candidates), fit.sharing) for fit in tasks] == [(1, None)] * 4


def test_if_the_longest_fails_the_shorter_ones_are_tried(monkeypatch):
    def update(booster, matrix, iteration, real=Booster.update, **options):
        if iteration >= 3:
            raise MemoryError("too many trees")
        real(booster, matrix, iteration, **options)

    monkeypatch.setattr(Booster, "update", update)
    results, _, gave_up = ours(XGBRegressor(), {"n_estimators": [2, 9]}, FEATURES, SIGNAL)
    assert (np.isnan(results["mean_test_score"]).tolist(), gave_up) == ([False, True], True)


@pytest.mark.parametrize("form", [sparse.csc_matrix, sparse.coo_array, np.ndarray.tolist])
def test_any_form_that_a_pipeline_hands_on_is_scored(form):
    estimator = make_pipeline(FunctionTransformer(form), XGBRegressor(n_jobs=1))
    arguments = estimator, {"xgbregressor__n_estimators": [2, 5]}, FEATURES, SIGNAL
    assert_same(ours(*arguments, return_train_score=True)[0], *arguments, return_train_score=True)


def test_a_prefix_that_cant_predict_gets_a_plain_fit_and_not_the_error_score(monkeypatch):
    def refuse(*_, **__):
        raise TypeError("this type is not supported in place")

    monkeypatch.setattr(Booster, "inplace_predict", refuse)
    arguments = XGBRegressor(n_jobs=1), {"n_estimators": [2, 5]}, FEATURES, SIGNAL
    results, _, gave_up = ours(*arguments)
    assert (gave_up, np.isnan(results["mean_test_score"]).any()) == (True, False)
    assert_same(results, *arguments)


@pytest.mark.parametrize("tree_method", ["hist", "exact"])
def test_a_candidates_generator_gives_the_seed_that_it_would_in_scikit_learn(tree_method):
    grid = {"n_estimators": [2, 5], "random_state": [np.random.RandomState(0)]}
    estimator = XGBRegressor(n_jobs=1, subsample=0.5, tree_method=tree_method)
    assert_same(ours(estimator, grid, FEATURES, SIGNAL)[0], estimator, grid, FEATURES, SIGNAL)
