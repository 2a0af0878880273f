"""CatBoost's shared iterations, its screens and its early stopping, on the real library."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier, CatBoostRegressor, Pool
from sklearn.base import clone
from sklearn.model_selection import KFold
from support.sharing import shared, table
from support.sweeping import without_workers

import throughput
from throughput import InputError
from throughput.search.training.early_stopping import params_for_rounds
from throughput.search.training.screens import screens_for

QUIET = {"depth": 3, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
CATEGORIES = {"cat_features": ["a", "b"]}


def frame_and_target(task):
    X, y = table(0, task=task)
    levels = np.round(X[:, :2] * 3).astype(int).astype(str)
    frame = pd.DataFrame(X).add_prefix("x").assign(a=levels[:, 0], b=levels[:, 1])
    return frame, y


def model_for(task, **params):
    return (CatBoostRegressor if task == "regression" else CatBoostClassifier)(**QUIET, **params)


@pytest.mark.parametrize("task", ["binary", "classes", "regression"])
def test_iterations_are_shared_on_each_side_of_where_its_defaults_change(task):
    grid = {"iterations": [3, 199, 200, 203]}
    scoring = "r2" if task == "regression" else ["neg_log_loss", "accuracy"]
    model = model_for(task, learning_rate=0.1)
    sharing = shared(model, grid, *frame_and_target(task), CATEGORIES, scoring=scoring)
    assert (sharing.trained, sharing.fits) == (4, 8)


@pytest.mark.parametrize(
    ("params", "reason"),
    [
        ({}, "learning_rate is not set"),
        ({"learning_rate": 0.1, "model_shrink_rate": 0.1}, "model_shrink_rate is set"),
        ({"learning_rate": 0.1, "loss_function": "Huber:delta=1"}, "loss_function is"),
    ],
)
def test_what_depends_on_the_iterations_gets_plain_fits(params, reason):
    model = model_for("regression", **params)
    sharing = shared(model, {"n_estimators": [3, 6]}, *table(0, task="regression"))
    assert sharing.trained == 4
    assert all(own.startswith(reason) for own in sharing.not_saved)


@pytest.mark.parametrize(
    ("params", "screen"),
    [
        ({"iterations": 400, "learning_rate": 0.05}, {"iterations": 100, "learning_rate": 0.2}),
        ({"n_estimators": 400}, {"n_estimators": 100}),
        ({"l2_leaf_reg": 3}, {"l2_leaf_reg": 3, "iterations": 250, "learning_rate": 0.12}),
    ],
)
def test_screens(params, screen):
    splits = list(KFold(2).split(range(10)))
    assert screens_for(CatBoostClassifier(), [params], splits).candidates == [screen]


@pytest.mark.parametrize(
    ("task", "loss"),
    [
        ("binary", None),
        ("binary", "CrossEntropy"),
        ("classes", None),
        ("regression", "RMSE"),
        ("regression", "MAE"),
        ("regression", "Poisson"),
    ],
)
def test_a_short_refit_is_the_first_trees_of_the_long_model(task, loss):
    X, y = frame_and_target(task)
    y = np.exp(y / 3) if task == "regression" else np.unique(y, return_inverse=True)[1]
    model = model_for(task, iterations=200, learning_rate=0.1, loss_function=loss)
    short = clone(model).set_params(**params_for_rounds(model, 7, y)).fit(X, y, **CATEGORIES)
    expected = model.fit(X, y, **CATEGORIES).predict(X, "RawFormulaVal", ntree_end=7)
    np.testing.assert_allclose(short.predict(X, "RawFormulaVal"), expected, atol=1e-12)


# scikit-learn warns, as it would itself, that CatBoost's `score` takes no weights.
@pytest.mark.filterwarnings("ignore:The scoring .* does not support sample_weight")
def test_early_stopping_is_its_own_on_the_last_rows():
    X, y = frame_and_target("regression")
    weights = 1 + np.arange(120) % 3
    model = model_for("regression", iterations=300, learning_rate=0.5)
    search = throughput.GridSearchCV(model, {}, cv=2, early_stopping_rounds=3, layout="1x1")
    with without_workers():
        search.fit(X, y, sample_weight=weights, **CATEGORIES)

    stops = []
    for fold, (train, test) in enumerate(KFold(2).split(X)):
        kept, held_out = (
            Pool(X.iloc[rows], y[rows], weight=weights[rows], **CATEGORIES)
            for rows in (train[:-9], train[-9:])
        )
        own = clone(model).fit(kept, eval_set=held_out, early_stopping_rounds=3)
        stops.append(own.tree_count_)
        score = own.score(X.iloc[test], y[test])
        assert search.cv_results_[f"split{fold}_test_score"][0] == pytest.approx(score)
    assert search.best_estimator_.tree_count_ == round(np.mean(stops)) < 100


def test_early_stopping_needs_a_rate():
    with pytest.raises(InputError, match="give it a learning_rate"):
        throughput.cross_val_score(model_for("binary"), *table(0), early_stopping_rounds=3)
