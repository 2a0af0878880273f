"""What `PerGroup` passes to its groups' models, and offers of theirs."""

import pickle
import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
from lightgbm import LGBMRegressor
from sklearn.base import clone
from sklearn.ensemble import IsolationForest, RandomForestClassifier
from sklearn.exceptions import FitFailedWarning
from sklearn.linear_model import BayesianRidge, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder
from support.groups import FEATURES, stores
from support.running import linux_only
from xgboost import XGBClassifier, XGBRegressor

from throughput import InputError, PerGroup

FRAME = stores()
X, Y = FRAME[["store", *FEATURES]], FRAME["y"]
OWN = (X["store"] == "s2").to_numpy()


@pytest.fixture(autouse=True)
def in_this_process():
    with joblib.parallel_config(backend="sequential"):
        yield


def test_several_targets_have_their_probabilities_each():
    targets = np.c_[Y > 0, np.where(X["store"] == "s2", 1, X.index % 3)]
    forest = RandomForestClassifier(3, random_state=0)
    first, second = PerGroup(forest, "store").fit(X, targets).predict_proba(X)
    own = clone(forest).fit(X[OWN][FEATURES], targets[OWN]).predict_proba(X[OWN][FEATURES])
    assert np.array_equal(first[OWN], own[0])
    assert second[OWN].tolist() == [[0, 1, 0]] * OWN.sum()


def test_a_group_of_one_class_decides_for_it_and_can_be_scored():
    labels = np.where(OWN, "yes", np.where(Y > 0, "yes", "no"))
    model = PerGroup(LogisticRegression(), "store").fit(X, labels)
    assert np.array_equal(model.decision_function(X) > 0, model.predict(X) == "yes")
    assert np.exp(model.predict_log_proba(X)) == pytest.approx(model.predict_proba(X))
    assert cross_val_score(model, X, labels, cv=2, scoring="roc_auc").min() > 0.9


def test_it_transforms_and_scores_outliers_as_each_groups_model_does():
    scaler = StandardScaler().set_output(transform="pandas")
    scaled = PerGroup(scaler, "store").fit(X).transform(X)
    pd.testing.assert_frame_equal(scaled[OWN], clone(scaler).fit_transform(X[OWN][FEATURES]))
    forest = IsolationForest(n_estimators=2, random_state=0)
    expected = clone(forest).fit(X[OWN][FEATURES]).score_samples(X[OWN][FEATURES])
    assert np.array_equal(PerGroup(forest, "store").fit(X).score_samples(X)[OWN], expected)
    assert not hasattr(PerGroup(scaler, "store"), "predict")


def test_groups_that_make_other_columns_are_not_put_in_one_table():
    frame = pd.DataFrame({"store": [1, 1, 2, 2], "colour": ["red", "blue", "red", "green"]})
    with pytest.raises(InputError, match="different columns"):
        PerGroup(OneHotEncoder(), "store").fit(frame).transform(frame)


def test_a_prediction_takes_options_and_each_rows_offset():
    offsets = np.arange(len(X), dtype=float)
    model = PerGroup(XGBRegressor(n_estimators=2), "store").fit(X, Y)
    expected = model.models_["s2"].predict(X[OWN][FEATURES], base_margin=offsets[OWN])
    assert np.array_equal(model.predict(X, base_margin=offsets)[OWN], expected)
    model = PerGroup(BayesianRidge(), "store").fit(X, Y)
    _, expected = model.models_["s2"].predict(X[OWN][FEATURES], return_std=True)
    assert model.predict(X, return_std=True)[1][OWN] == pytest.approx(expected)


def test_routed_weights_reach_each_group():
    weights = np.arange(len(X), dtype=float)
    with sklearn.config_context(enable_metadata_routing=True):
        ridge = Ridge().set_fit_request(sample_weight=True)
        model = make_pipeline(PerGroup(ridge, "store")).fit(X, Y, sample_weight=weights)
    expected = Ridge().fit(X[OWN][FEATURES], Y[OWN], weights[OWN])
    assert model[-1].models_["s2"].coef_ == pytest.approx(expected.coef_)


def test_a_step_before_xgboost_sees_the_users_labels():
    class Seeing(StandardScaler):
        def fit(self, X, y):
            self.labels_ = set(y)
            return super().fit(X)

    labels = np.where(Y > 0, "up", "down")
    model = PerGroup(make_pipeline(Seeing(), XGBClassifier(n_estimators=2)), "store").fit(X, labels)
    assert model.models_["s2"][0].labels_ == {"up", "down"}


def test_xgboost_among_a_searchs_values_is_scored_whatever_the_labels():
    grid = {"logisticregression": [XGBClassifier(n_estimators=2)]}
    search = GridSearchCV(make_pipeline(LogisticRegression()), grid, cv=2, error_score="raise")
    labels = np.where(Y > 0, 2, 0)
    assert PerGroup(search, "store").fit(X, labels).score(X, labels) > 0.8


def test_margins_are_given_only_where_every_group_has_every_class():
    labels = np.where(Y > 0, 2, 1)
    model = PerGroup(XGBClassifier(n_estimators=2), "store").fit(X, labels)
    assert np.array_equal(model.predict(X, output_margin=True) > 0, model.predict(X) == 2)
    model.fit(X, np.where(OWN, 2, labels))
    assert set(model.predict(X, iteration_range=(0, 1))[OWN]) == {2}
    with pytest.raises(InputError, match="output_margin: a group lacks some classes"):
        model.predict(X, output_margin=True)


def test_it_can_be_a_step_unless_that_would_leak_the_target():
    model = make_pipeline(PerGroup(StandardScaler(), "store"), Ridge()).set_output(
        transform="pandas"
    )
    assert list(model.fit(X, Y)[-1].feature_names_in_) == FEATURES
    with pytest.raises(InputError, match="its own target"):
        make_pipeline(PerGroup(TargetEncoder(), "store"), Ridge()).fit(X, Y)


def test_an_eval_set_needs_the_key_and_rows_of_each_group():
    model = PerGroup(XGBRegressor(n_estimators=3, early_stopping_rounds=1), "store")
    with pytest.raises(InputError, match='eval_set: X has no column "store"'):
        model.fit(X, Y, eval_set=[(X[FEATURES], Y)])
    with pytest.warns(FitFailedWarning, match="(?s)1 model failed: 's2'.*no rows of this group"):
        model.fit(X, Y, eval_set=[(X[~OWN], Y[~OWN])], verbose=False)


@pytest.mark.parametrize("trained", [np.float32, np.float64])
def test_a_key_of_32_bits_is_the_same_key_with_64(trained):
    keys = np.array([1.1, 2.2], trained)
    model = PerGroup(Ridge(), "key").fit(pd.DataFrame({"key": keys, "a": 0}), [1, 2])
    for new in ([2.2, 1.1], np.float32([2.2, 1.1]), np.float32([2.2, 1.1]).astype(float)):
        assert model.predict(pd.DataFrame({"key": new, "a": 0})).tolist() == [2, 1]
    near = pd.DataFrame({"key": [1.10000001], "a": 0})
    assert model.fallback_reasons(near).tolist() == ["unseen"]


def test_a_time_with_no_zone_is_not_taken_for_a_new_key():
    plain = pd.DataFrame({"day": pd.to_datetime(["2024-01-01", "2024-01-02"]), "a": 0})
    zoned = plain.assign(day=plain["day"].dt.tz_localize("Asia/Tokyo"))
    for trained, new in ((plain, zoned), (zoned, plain)):
        with pytest.raises(InputError, match=r'column "day", data row 1: .* time zone'):
            PerGroup(Ridge(), "day").fit(trained, [1, 2]).predict(new)


@linux_only
@pytest.mark.slow
def test_boosters_of_one_thread_start_no_other_to_predict(tmp_path):
    boosters = XGBRegressor(n_jobs=1), LGBMRegressor(n_jobs=1, verbose=-1)
    models = [PerGroup(booster, "store").fit(X, Y) for booster in boosters]
    (tmp_path / "models").write_bytes(pickle.dumps((X, models)))
    code = """
import pickle, psutil
X, models = pickle.load(open("models", "rb"))
before = psutil.Process().num_threads()
for model in models:
    model.predict(X)
print(psutil.Process().num_threads() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)) == 0
