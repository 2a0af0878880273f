"""Work is shared through fit parameters, transformed targets, stacks, votes and thresholds."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from lightgbm import LGBMRegressor
from sklearn import ensemble
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import TransformedTargetRegressor
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier, KFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import QuantileTransformer, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from support.sharing import shared, table
from xgboost import XGBRegressor

X, SIGNAL = table(0, task="regression")
POSITIVE = np.exp(SIGNAL)
LABELS = table(0)[1]
WEIGHTS = 1 + np.arange(120) % 3
CLASSIFIERS = [
    ("tree", DecisionTreeClassifier(max_depth=3, random_state=0)),
    ("line", LogisticRegression()),
]
REGRESSORS = [("tree", DecisionTreeRegressor(max_depth=3, random_state=0)), ("line", Ridge())]


def test_xgboost_shares_with_verbose_given_to_fit():
    grid = {"n_estimators": [2, 5]}
    assert shared(XGBRegressor(), grid, X, SIGNAL, {"verbose": False}).trained == 2


@pytest.mark.parametrize(
    ("form", "params"),
    [
        (np.asarray, {"categorical_feature": [0]}),
        (np.asarray, {"categorical_feature": ["a"], "feature_name": list("abcd")}),
        (lambda X: pd.DataFrame(X, columns=list("abcd")), {"categorical_feature": ["a"]}),
    ],
)
def test_lightgbm_shares_with_its_categories_given_to_fit(form, params):
    levels = np.arange(120) % 7
    y = SIGNAL + 3 * (levels % 2)
    model = LGBMRegressor(verbose=-1, min_child_samples=3)
    features = form(np.column_stack([levels, X[:, :3]]))
    sharing = shared(model, {"n_estimators": [2, 5], "max_depth": [2, 3]}, features, y, params)
    assert sharing.trained == 4


def logarithm_of(regressor):
    return TransformedTargetRegressor(regressor, func=np.log, inverse_func=np.exp)


def picking(final):
    """The step depends on the target, and so shows which target it was given."""
    return Pipeline([("transformer", SelectKBest(f_regression, k=2)), ("last", final)])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("model", "prefix", "weights_key"),
    [
        (logarithm_of(XGBRegressor()), "regressor__", "sample_weight"),
        (logarithm_of(picking(XGBRegressor())), "regressor__last__", "last__sample_weight"),
        (picking(logarithm_of(XGBRegressor())), "last__regressor__", "last__sample_weight"),
    ],
    ids=["alone", "round a Pipeline", "in a Pipeline"],
)
def test_rounds_are_shared_through_a_transformed_target(model, prefix, weights_key, weighted):
    grid = {f"{prefix}n_estimators": [2, 5], f"{prefix}max_depth": [1, 3]}
    weights = {weights_key: WEIGHTS} if weighted else {}
    scoring = None if weighted else ["r2", "neg_mean_absolute_error"]
    sharing = shared(model, grid, X, POSITIVE, weights, scoring=scoring, return_train_score=True)
    assert sharing.trained == 4


@pytest.mark.parametrize("final", [XGBRegressor(n_estimators=3), Ridge()])
@pytest.mark.parametrize("around", [picking, lambda final: Pipeline([("last", final)])])
def test_candidates_with_other_targets_share_nothing(final, around):
    transformers = [StandardScaler(), QuantileTransformer(n_quantiles=9)]
    grid = {"transformer": transformers, "regressor__last__random_state": [0, 1]}
    assert shared(TransformedTargetRegressor(around(final)), grid, X, POSITIVE).trained == 8


def test_routed_weights_reach_a_transformed_targets_regressor():
    with sklearn.config_context(enable_metadata_routing=True):
        model = logarithm_of(XGBRegressor().set_fit_request(sample_weight="weights"))
        grid = {"regressor__n_estimators": [2, 5]}
        assert shared(model, grid, X, POSITIVE, {"weights": WEIGHTS}).trained == 4


@pytest.mark.parametrize("in_pipeline", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("model", "grid", "y"),
    [
        (
            ensemble.StackingClassifier(CLASSIFIERS, LogisticRegression(), cv=2),
            {"final_estimator__C": [0.01, 1, 100], "tree__max_depth": [1, 2]},
            table(0, task="classes")[1],
        ),
        (
            ensemble.StackingRegressor(REGRESSORS, cv=2),
            {
                "final_estimator": [Ridge(), Ridge(50), DecisionTreeRegressor(random_state=0)],
                "passthrough": [False, True],
            },
            SIGNAL,
        ),
        (
            ensemble.VotingClassifier(CLASSIFIERS),
            {"weights": [None, [1, 3], (3, 1)], "voting": ["soft", "hard"]},
            LABELS,
        ),
        (
            ensemble.VotingRegressor([*REGRESSORS, ("none", "drop")]),
            {"weights": [None, [1, 3, 9], np.array([3, 1, 9])], "line__alpha": [1, 50]},
            SIGNAL,
        ),
    ],
    ids=["stack of classifiers", "stack of regressors", "vote", "mean"],
)
def test_inner_models_are_fitted_once(model, grid, y, weighted, in_pipeline):
    prefix = "last__" if in_pipeline else ""
    if in_pipeline:
        model = Pipeline([("scale", StandardScaler()), ("last", model)])
    grid = {prefix + name: values for name, values in grid.items()}
    weights = {f"{prefix}sample_weight": WEIGHTS} if weighted else {}
    sharing = shared(model, grid, X, y, weights, return_train_score=True)
    assert (sharing.trained, sharing.fits) == (4, 12)


@pytest.mark.parametrize(
    "inner",
    [
        make_pipeline(StandardScaler(), LogisticRegression()),
        SVC(),
        FrozenEstimator(LogisticRegression().fit(X, LABELS)),
    ],
)
def test_thresholds_share_their_classifier(inner):
    grid = {"threshold": ["auto", 0.2, 0.7], "pos_label": ["a", "c"]}
    scoring = ["balanced_accuracy", "roc_auc"]
    assert shared(FixedThresholdClassifier(inner), grid, X, LABELS, scoring=scoring).trained == 4


@pytest.mark.parametrize(
    ("model", "grid"),
    [
        (FixedThresholdClassifier(LogisticRegression()), {"threshold": [0.2, "high", None, 0.6]}),
        (ensemble.VotingClassifier(CLASSIFIERS), {"weights": [[1, 2], [1], "ab", [2, 1], 3]}),
        (
            ensemble.StackingClassifier(CLASSIFIERS, cv=2),
            {"final_estimator": [LogisticRegression(C=-1), Ridge(), None, LogisticRegression()]},
        ),
    ],
)
def test_an_invalid_value_fails_only_its_own_candidate(model, grid):
    (values,) = grid.values()
    assert shared(model, grid, X, LABELS, may_fail=True).fits == 2 * len(values)


class WritesOnItsRows(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.mean_ = y.mean()
        return self

    def predict(self, X):
        X += 1
        return self.mean_ + X[:, 0]


def test_an_inner_model_that_writes_on_its_rows_leaves_the_next_candidates_alone():
    model = ensemble.VotingRegressor([("line", Ridge()), ("writer", WritesOnItsRows())])
    assert shared(model, {"weights": [[1, 2], [2, 1]]}, X, SIGNAL).trained == 2


def test_a_stack_whose_own_folds_are_random_is_not_shared():
    model = ensemble.StackingRegressor(REGRESSORS[1:], Ridge(), cv=KFold(60, shuffle=True))
    sharing = shared(model, {"final_estimator__alpha": [1, 2]}, X, SIGNAL)
    assert sharing.trained == 4
