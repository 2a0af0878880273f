"""A fitted `PerGroup` as a server uses it, and the kinds of frame that a user's steps get."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xgboost
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from support.running import linux_only
from support.sweeping import without_workers
from xgboost import XGBClassifier, XGBRegressor

import throughput
from throughput import InputError, PerGroup
from throughput.models import model_file

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(240, 2)), columns=["a", "b"]).assign(key=np.arange(240) % 4)
y = X["a"] * X["key"] + RANDOM.normal(size=240)


def fitted(estimator, X=X, y=y, **options):
    with without_workers():
        return PerGroup(estimator, "key", layout="1x1", **options).fit(X, y)


def rows_of(key):
    return X[X["key"] == key].drop(columns="key")


@pytest.fixture
def loads(monkeypatch):
    counted, unpickled = [], model_file._unpickled
    monkeypatch.setattr(model_file, "_unpickled", lambda own: counted.append(1) or unpickled(own))
    return counted


def test_a_model_is_loaded_once_and_a_users_copy_is_their_own(loads):
    model = fitted(Ridge())
    expected = model.predict(X)
    model.models_[1].coef_[:] = 0
    assert model.models_[1].feature_names_in_.tolist() == ["a", "b"]
    np.testing.assert_array_equal(model.predict(X), expected)
    assert len(loads) == 4 + 2
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), expected)


def test_the_loaded_models_stay_within_their_bound(loads, monkeypatch):
    model = fitted(Ridge(), fallback=False)
    monkeypatch.setattr(
        model_file, "MAX_LOADED_BYTES", 2.5 * len(pickle.dumps(model.models_[0], 5))
    )
    loads.clear()
    for key in (0, 1, 0, 1, 2, 0):
        model.predict(X.iloc[[key]])
    assert len(loads) == 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("estimator", [Ridge(), XGBRegressor(n_estimators=3)])
def test_many_threads_predict_at_once(estimator):
    model = fitted(estimator)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda row: model.predict(X.iloc[[row]])[0], range(120)))
    np.testing.assert_allclose(found, model.predict(X)[:120], rtol=1e-6)


@linux_only
@pytest.mark.slow
def test_a_process_that_is_forked_after_a_prediction_predicts_too():
    program = """
import os, numpy, pandas, throughput, xgboost, lightgbm
X = pandas.DataFrame(numpy.random.default_rng(0).normal(size=(9000, 2)), columns=["a", "b"])
X["key"] = 0
for kind, quiet in ((xgboost.XGBRegressor, 0), (lightgbm.LGBMRegressor, -1)):
    estimator = kind(n_estimators=3, n_jobs=2, verbosity=quiet)
    model = throughput.PerGroup(estimator, "key").fit(X, X["a"])
    expected = model.predict(X)
    if not (child := os.fork()):
        import signal; signal.alarm(20)
        os._exit(int((model.predict(X) != expected).any()))
    assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


@pytest.mark.parametrize("option", ["pred_contribs", "pred_interactions", "pred_leaf"])
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_the_boosters_own_outputs(option, in_pipeline):
    final = XGBClassifier(n_estimators=3)
    model = fitted(
        make_pipeline(StandardScaler(), final) if in_pipeline else final,
        y=np.where(y > 0, "up", "down"),
    )
    found = model.predict(X, **{option: True})
    rows = StandardScaler().fit_transform(rows_of(2)) if in_pipeline else rows_of(2)
    booster = clone(final).fit(rows, y[X["key"] == 2] > 0).get_booster()
    expected = booster.predict(xgboost.DMatrix(rows), **{option: True})
    np.testing.assert_allclose(found[2::4], expected, atol=1e-6)


def test_early_stopping_finds_each_groups_rounds_and_then_trains_on_all_its_rows():
    model = fitted(XGBRegressor(n_estimators=200), early_stopping_rounds=3)
    for key in range(4):
        rows, target = rows_of(key), y[X["key"] == key]
        stopped = XGBRegressor(n_estimators=200, early_stopping_rounds=3)
        stopped.fit(rows[:-9], target[:-9], eval_set=[(rows[-9:], target[-9:])], verbose=False)
        assert model.results_["rounds"][key] == stopped.best_iteration + 1
        expected = XGBRegressor(n_estimators=stopped.best_iteration + 1).fit(rows, target)
        np.testing.assert_allclose(model.predict(X)[key::4], expected.predict(rows))


def test_early_stopping_takes_any_labels_and_tiny_groups_and_only_boosters():
    keys = X.assign(key=np.r_[7, 8, 8, X["key"][3:]])
    labels = np.r_[["up", "up", "down"], np.where(y[3:] > 0, "up", "down")]
    model = fitted(XGBClassifier(n_estimators=50), keys, labels, early_stopping_rounds=2)
    assert model.results_["rounds"].isna().tolist() == [False] * 4 + [True] * 2
    assert set(model.predict(keys)) == {"up", "down"}
    with pytest.raises(InputError, match="for boosted models"):
        fitted(Ridge(), early_stopping_rounds=3)


def test_results_have_each_searchs_choice_and_say_what_was_cached(tmp_path):
    search = GridSearchCV(Ridge(), {"alpha": [0.1, 1000]}, cv=2)
    fitted(search, cache=tmp_path)
    changed = y.where(X["key"] != 3, -y)
    results = fitted(search, y=changed, cache=tmp_path).results_
    assert results["cached"].tolist() == [True, True, True, False]
    for key in range(4):
        expected = clone(search).fit(rows_of(key), changed[X["key"] == key])
        assert results["params"][key] == expected.best_params_
        assert results["score"][key] == pytest.approx(expected.best_score_)


def polars_frame():
    """A frame starts polars' threads, so none is made while the tests are only being collected."""
    return pl.DataFrame(
        {
            "a": X["a"].where(X.index % 9 > 0).to_numpy(),
            "count": [None if n % 7 == 0 else n % 5 for n in range(240)],
            "day": [date(2024, 1, 1 + n % 9) for n in range(240)],
            "size": pl.Series(["s", "m", "l"] * 80, dtype=pl.Enum(["s", "m", "l"])),
            "key": X["key"].to_numpy(),
        }
    )


def arrow_table():
    return polars_frame().drop("size").to_arrow()


def with_polars(frame):
    return frame.select(
        pl.col("a").fill_nan(0),
        pl.col("count").fill_null(-1) & 3,
        pl.col("day").dt.weekday(),
        pl.col("size").to_physical(),
    )


def with_arrow(table):
    assert isinstance(table, pa.Table)
    assert table["day"].type == pa.date32()
    return np.c_[table["count"].fill_null(-1), np.nan_to_num(table["a"].to_pylist())]


FRAMES = pytest.mark.parametrize(
    ("make_frame", "step"),
    [(polars_frame, with_polars), (arrow_table, with_arrow)],
    ids=["polars", "Arrow"],
)


@FRAMES
def test_a_groups_pipeline_gets_the_kind_of_frame_that_was_given(make_frame, step, tmp_path):
    frame = make_frame()
    pipeline = make_pipeline(FunctionTransformer(step), Ridge())
    model = pickle.loads(pickle.dumps(fitted(pipeline, frame, cache=tmp_path)))
    own = frame[1::4] if isinstance(frame, pl.DataFrame) else frame.take(np.arange(1, 240, 4))
    expected = clone(pipeline).fit(own, y[1::4]).predict(own)
    np.testing.assert_allclose(model.predict(frame)[1::4], expected)
    np.testing.assert_allclose(model.predict(frame.to_pandas())[1::4], expected)


def test_transformed_rows_are_polars_too():
    frame = polars_frame()
    found = fitted(FunctionTransformer(with_polars), frame).transform(frame)
    assert found.equals(with_polars(frame))


@FRAMES
def test_a_sweeps_pipeline_gets_the_kind_of_frame_that_was_given(make_frame, step, tmp_path):
    frame = make_frame()
    pipeline = make_pipeline(FunctionTransformer(step), Ridge())
    options = {"sweep": {"params": {"ridge__alpha": [2]}}, "dashboard": "off", "layout": "1x1"}
    with without_workers():
        sweep = throughput.sweep(pipeline, frame, y, out=tmp_path / "run", **options)
    expected = pipeline.set_params(ridge__alpha=2).fit(frame, y).predict(frame)
    np.testing.assert_allclose(throughput.load(sweep.path).predict(frame), expected)


@pytest.mark.slow
def test_a_grids_pipeline_gets_polars(tmp_path):
    pipeline = make_pipeline(
        FunctionTransformer(lambda rows: rows.select("count").fill_null(0)), Ridge()
    )
    measure = {"repeats": 1, "seconds": 0.05, "bandwidth": False}
    options = {"measure": measure, "dashboard": "off", "out": tmp_path / "run"}
    run = throughput.grid(pipeline, polars_frame(), y, grid={"workers": [1]}, **options)
    assert run.table["status"].tolist() == ["ok"]


def test_cross_validation_passes_polars_on():
    pipeline = make_pipeline(FunctionTransformer(with_polars), Ridge())
    frame = polars_frame()
    found = throughput.cross_val_predict(pipeline, frame, y, cv=2, n_jobs=1)
    expected = clone(pipeline).fit(frame[120:], y[120:]).predict(frame[:120])
    np.testing.assert_allclose(found[:120], expected)
