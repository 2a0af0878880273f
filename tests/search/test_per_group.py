"""`PerGroup` gives what a plain loop over `groupby` gives."""

import os
import pickle
import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.exceptions import DataConversionWarning, FitFailedWarning
from sklearn.linear_model import (
    Lasso,
    LinearRegression,
    LogisticRegression,
    Ridge,
    RidgeCV,
    SGDRegressor,
)
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor
from support.groups import FEATURES, by_loop, stores
from support.sharing import seeded
from xgboost import XGBClassifier, XGBRegressor

import throughput
from throughput import InputError, PerGroup
from throughput.data.groups import Partition
from throughput.models.fitter import ModelFitter
from throughput.search.callers.groups.source import LargestFirst

FRAME = stores()
X, Y = FRAME[["store", *FEATURES]], FRAME["y"]


def fitted(estimator, X=X, y=Y, by="store", fit_params=None, **options):
    """joblib's configuration keeps the work in this process, which is quick."""
    with joblib.parallel_config(backend="sequential"):
        return PerGroup(estimator, by, **options).fit(X, y, **fit_params or {})


class Fragile(RegressorMixin, BaseEstimator):
    """Fails on a group with this many rows, by an error or by ending its process."""

    def __init__(self, rows=0, crashes=False):
        self.rows, self.crashes = rows, crashes

    def fit(self, X, y):
        if len(X) == self.rows:
            if self.crashes:
                os._exit(3)
            raise ValueError("bad store")
        self.mean_ = np.mean(y)
        return self

    def predict(self, X):
        return np.full(len(X), self.mean_)


@pytest.mark.parametrize(
    "estimator",
    [
        Ridge(),
        XGBRegressor(n_estimators=5),
        RandomForestRegressor(5, random_state=0),
        GridSearchCV(Ridge(), {"alpha": [0.1, 100]}, cv=2),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_real_workers_give_the_predictions_of_a_loop(estimator):
    model = PerGroup(estimator, "store", layout="2x1").fit(X, Y)
    assert np.array_equal(model.predict(X), by_loop(estimator, FRAME))
    assert list(model.models_) == sorted(FRAME["store"].unique())
    assert model.results_["rows"].tolist() == FRAME.groupby("store").size().tolist()


@pytest.mark.slow
def test_a_saved_model_predicts_the_same_in_a_new_process(tmp_path):
    text = X.assign(colour=np.where(X["a"] > 0, "red", "blue"))
    encoder = make_column_transformer((OneHotEncoder(), ["colour"]), remainder="passthrough")
    pipeline = make_pipeline(encoder, Ridge())
    joblib.dump((PerGroup(pipeline, "store").fit(text, Y), text), tmp_path / "model")
    code = "import joblib; m, X = joblib.load('model'); joblib.dump(m.predict(X.iloc[::-1]), 'out')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    expected = by_loop(pipeline, text.assign(y=Y), [*FEATURES, "colour"])
    assert joblib.load(tmp_path / "out")[::-1] == pytest.approx(expected, rel=1e-12)


def test_small_failed_and_unseen_groups_take_the_model_of_all_rows():
    sizes = FRAME.groupby("store").size().sort_values()
    with pytest.warns(FitFailedWarning, match=f"(?s)'{sizes.index[-1]}'.*in fit.*bad store"):
        model = fitted(Fragile(sizes.iloc[-1]), min_rows=int(sizes.iloc[1]))
    new = X.head(4).assign(store=[sizes.index[0], sizes.index[-1], "new", sizes.index[1]])
    assert model.fallback_reasons(new).tolist() == ["small", "failed", "unseen", None]
    with pytest.warns(UserWarning, match="1 row whose group training never saw"):
        predictions = model.predict(new)
    own = Y[X["store"] == sizes.index[1]].mean()
    assert predictions == pytest.approx([Y.mean()] * 3 + [own])
    assert "bad store" in model.results_.set_index("store").loc[sizes.index[-1], "error"]
    with pytest.raises(InputError, match=r"no model of all rows, and none for 1 group.*'new'"):
        fitted(Ridge(), fallback=False).predict(new)


def test_a_crash_fails_one_group_and_not_the_caller():
    rows = FRAME.groupby("store").size().min()
    with pytest.warns(FitFailedWarning, match="1 model failed"):
        model = PerGroup(Fragile(rows, crashes=True), "store").fit(X, Y)
    assert model.results_.query("status == 'failed'")["rows"].tolist() == [rows]


@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(),
        XGBClassifier(n_estimators=3),
        XGBClassifier(n_estimators=3, objective="multi:softprob"),
        LGBMClassifier(n_estimators=3, objective="multiclass", verbose=-1),
        GridSearchCV(XGBClassifier(n_estimators=3), {"max_depth": [1]}, cv=2),
    ],
)
def test_a_group_that_lacks_classes_gives_a_probability_for_each(estimator):
    labels = np.array(["high", "low", "middle"])[np.arange(len(X)) % 3]
    labels[(X["store"] == "s0") & (labels == "low")] = "middle"
    labels[X["store"] == "s1"] = "low"
    with pytest.warns(DataConversionWarning):
        model = fitted(estimator, y=pd.DataFrame({"y": labels}))
    probabilities = pd.DataFrame(model.predict_proba(X), X.index, model.classes_)
    assert probabilities.sum(axis=1).to_numpy() == pytest.approx(1, abs=1e-6)
    assert (probabilities[X["store"] == "s0"]["low"] == 0).all()
    assert (probabilities[X["store"] == "s1"]["low"] == 1).all()
    assert (probabilities.idxmax(axis=1) == model.predict(X)).all()


KEYS = [
    ["../up", "a/b", "", "=1+1", "NUL", "é\n", None],
    [1.5, -0.0, np.inf, np.nan],
    [2**62, 2**62 + 1],
    list(pd.to_datetime(["2024-01-31", "2024-02-01 03:00", None], format="ISO8601")),
    [1, "1", pd.Timestamp("2024-01-01"), None],
]


@pytest.mark.parametrize("keys", KEYS)
def test_any_value_is_a_key(keys, tmp_path):
    frame = pd.DataFrame({"key": keys * 2, "a": 1.0})
    model = fitted(Ridge(), frame, [*range(len(keys))] * 2, "key", cache=tmp_path)
    model = pickle.loads(pickle.dumps(model))
    assert model.predict(frame).tolist() == [*range(len(keys))] * 2
    assert [model.models_[key].intercept_ for key in keys] == list(range(len(keys)))
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {".bin", ".jsonl"}


@seeded(50)
@given(st.lists(st.tuples(st.sampled_from(["b", "a", None]), st.integers(0, 2)), min_size=1))
def test_the_groups_are_those_of_pandas(pairs):
    frame = pd.DataFrame(pairs)
    partition = Partition.by([frame[0], frame[1]])
    groups = frame.groupby([0, 1], dropna=False).ngroup()
    assert partition.group_of_each_row().tolist() == groups.tolist()
    assert [partition.keys[group] for group in groups] == pairs


def test_each_group_gets_its_own_weights():
    weights = np.random.default_rng(0).random(len(X))
    model = fitted(Ridge(), fit_params={"sample_weight": weights})
    own = X["store"] == "s2"
    expected = Ridge().fit(X[own][FEATURES], Y[own], weights[own])
    assert np.array_equal(model.models_["s2"].coef_, expected.coef_)


def test_a_cache_trains_only_what_changed_or_is_damaged(tmp_path, monkeypatch):
    sizes = []
    fit = ModelFitter.fit
    monkeypatch.setattr(ModelFitter, "fit", lambda *given: sizes.append(1) or fit(*given))

    def trained(y):
        sizes.clear()
        model = fitted(Ridge(), y=y, cache=tmp_path, fallback=False)
        count = len(sizes)
        assert np.array_equal(model.predict(X), by_loop(Ridge(), X.assign(y=y)))
        return count

    assert [trained(Y), trained(Y)] == [6, 0]
    (file,) = tmp_path.rglob("*.bin")
    os.truncate(file, file.stat().st_size - 1)
    assert [trained(Y), trained(Y.where(X["store"] != "s3", 0))] == [1, 1]


def test_the_largest_start_first_and_a_giant_forest_gets_more_threads():
    partition = Partition.by([pd.Series(np.repeat([0, 1, 2], [10, 50_000, 900]))])
    source = LargestFirst(partition, {}, range(3), 8, takes_threads=lambda group: True)
    source.lendable_cpus = 8
    tasks = [source.ask(None) for _ in range(3)]
    assert [(*task.candidates, task.borrowed_workers) for task in tasks] == [(1, 6), (2, 0), (0, 0)]


def test_a_task_carries_only_its_own_rows():
    partition = Partition.by([X["store"]])
    source = LargestFirst(partition, {"X": X}, range(6), 2)
    (task,) = source.with_data([source.ask(None)])
    assert task.work.batch_rows["X"].equals(X[X["store"] == task.work.key[0]])


def test_it_is_an_estimator_to_scikit_learn():
    with joblib.parallel_config(backend="sequential"):
        assert cross_val_score(clone(PerGroup(Ridge(), ["store"])), X, Y, cv=2).min() > 0.9
    assert not hasattr(PerGroup(Ridge(), "store"), "predict_proba")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "stroe"}, 'no column "stroe"; did you mean "store"'),
        ({"by": []}, "give a column's name"),
        ({"X": X.to_numpy()}, "give a DataFrame"),
        ({"y": Y[1:]}, "but y has the shape"),
        ({"fit_params": {"sample_weight": [1, 2]}}, "but sample_weight has 2"),
        ({"min_rows": 0}, "not a whole number above zero"),
        ({"X": X.assign(a="text")}, "7 models failed"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(throughput.InputError, match=message):
        fitted(Ridge(), **arguments)


def test_early_stopping_is_the_same_whatever_the_classes_are_called():
    def rounds(first):
        estimator = XGBClassifier(n_estimators=8, early_stopping_rounds=2)
        y, own = (X["a"] > 0) + first, {"verbose": False}
        model = fitted(estimator, y=y, fit_params=own | {"eval_set": [(X, y)]})
        return getattr(model.models_["s0"], "estimator_", model.models_["s0"]).best_iteration

    assert rounds(0) == rounds(1) == 7


def test_a_group_with_too_few_neighbours_fails_in_fit_and_not_in_predict():
    with pytest.warns(FitFailedWarning, match="1 model failed: 's1'"):
        assert len(fitted(KNeighborsRegressor(31)).predict(X)) == len(X)


def test_keys_of_another_type_are_not_taken_for_new_groups():
    model = fitted(Ridge(), X.assign(store=X.index % 2))
    assert list(model.fallback_reasons(X.head(2).assign(store=[1.0, np.nan]))) == [None, "unseen"]
    with pytest.raises(InputError, match="held numbers in training, but holds str values"):
        model.predict(X.assign(store="1"))


@pytest.mark.parametrize(
    "estimator",
    [
        LinearRegression(),
        Lasso(0.01),
        RidgeCV(),
        SGDRegressor(random_state=0),
        DecisionTreeRegressor(random_state=0),
        XGBRegressor(n_estimators=3),
        XGBRegressor(n_estimators=3, booster="gblinear", n_jobs=1),
        make_pipeline(StandardScaler(), Ridge()),
        make_pipeline(StandardScaler().set_output(transform="pandas"), Ridge()),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error")
def test_a_model_that_is_given_arrays_is_the_one_that_a_frame_gives(estimator):
    thirds = FRAME["a"] / 3
    for a, b in [(thirds, FRAME["b"]), (thirds.astype("float32"), FRAME.index % 7)]:
        frame = FRAME.assign(a=a, b=b)
        model = fitted(estimator, frame.drop(columns="y"))
        assert np.array_equal(model.predict(frame), by_loop(estimator, frame))
        assert list(model.models_["s0"].feature_names_in_) == FEATURES
