"""A sweep and its saved model against scikit-learn's search, with new rows in every form."""

import io

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder
from support import draws
from support.draws import Draw, assert_same
from support.sweeping import without_workers

import throughput
from throughput.cli import commands

ROWS = 200
GRIDS = {
    "linear": {"tol": [1e-4]},
    "tree": {"max_depth": [2, 5]},
    "histograms": {"max_iter": [2, 5]},
    "xgboost": {"n_estimators": [2, 5]},
    "lightgbm": {"n_estimators": [2, 5]},
    "catboost": {"l2_leaf_reg": [1, 30]},
}


def predicted_by_the_command(draw, run, rows, folder):
    if draw.maybe("Parquet"):
        rows.to_parquet(folder / "new", index=False)
    else:
        rows.to_csv(folder / "new", index=False, sep=draw.pick("separator", ",;\t"))
    arguments = ["predict", str(run), str(folder / "new")]
    output = CliRunner().invoke(commands, arguments, catch_exceptions=False).stdout
    return pd.read_csv(io.StringIO(output))["prediction"].to_numpy()


def one_hot_first(final):
    """What a sweep does for a bare estimator, whose features keep the order of their columns."""
    steps = ("passthrough", ["price", "count"]), (OneHotEncoder(sparse_output=False), ["level"])
    return Pipeline([("columns", make_column_transformer(*steps)), ("last", final)])


@pytest.mark.filterwarnings("ignore")
@draws.draws(12)
def test_a_sweep_saves_the_model_of_scikit_learns_search(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(throughput.Sweep, "_write_reports", lambda sweep: None)
    draw = Draw(seed)
    name = draw.pick("estimator", list(GRIDS))
    has_own_steps = draw.maybe("own steps", 0.6)
    # A bare estimator's levels are sorted as text, and so must those of the plain one be.
    as_text = {
        kind: draws.LEVELS[kind] for kind in ("text", "category of text", "ordered category")
    }
    X, signal = draws.features(draw, ROWS, draws.LEVELS if has_own_steps else as_text)
    y, classes = draws.target(draw, signal)
    final = draws.estimators(classes)[name]
    grid = {f"last__{key}": values for key, values in GRIDS[name].items()}
    if has_own_steps:
        estimator = plain = draws.own_steps(final)
        section = {"params": grid}
    else:
        X = X.drop(columns="time").astype({"price": float})
        estimator, plain = final, one_hot_first(final)
        section = {"params": GRIDS[name]}
    groups = np.zeros(ROWS, int)
    table = X
    if draw.maybe("by", 0.4):
        groups = np.arange(ROWS) % 2
        table = X.assign(key=draw.pick("key", draws.KEYS)(groups))
        section |= {"by": "key", "fallback": False}
    train, test = np.arange(160), np.arange(160, ROWS)
    given = table.iloc[train]
    if X["level"].dtype != "category" and draw.maybe("trained on polars", 0.3):
        given = pl.from_pandas(given)
    section |= {"split": "file-order", "folds": 2}
    with without_workers():
        options = {"layout": "1x1", "out": tmp_path / "run", "dashboard": "off"}
        sweep = throughput.sweep(estimator, given, y[train], sweep=section, **options)

    expected = np.empty(len(test), y.dtype)
    for group in np.unique(groups):
        own = train[groups[train] == group]
        labels, numbers = np.unique(y[own], return_inverse=True)
        search = GridSearchCV(clone(plain), grid, cv=2)
        search.fit(X.iloc[own], numbers if classes else y[own])
        answers = np.ravel(search.predict(X.iloc[test[groups[test] == group]]))
        expected[groups[test] == group] = labels[answers] if classes else answers
        if "by" not in section:
            assert sweep.table["score"].max() == pytest.approx(search.best_score_, abs=1e-5)

    new = table.iloc[test]
    if has_own_steps and draw.maybe("a gap"):
        new = draws.with_a_gap(new)
    way = draw.pick("way", ["Python", "command"] + ([] if "by" in section else ["joblib"]))
    if way == "command":
        found = predicted_by_the_command(draw, sweep.path, new, tmp_path)
    else:
        model = (
            throughput.load(sweep.path)
            if way == "Python"
            else joblib.load(sweep.path / "model.joblib")
        )
        found = np.ravel(model.predict(draw.pick("form", draws.FORMS)(new)))
    assert_same(found[: len(test)], expected)
