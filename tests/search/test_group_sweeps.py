"""Sweeps with `by`, whose workers' code runs in this process."""

import csv
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold
from support.groups import FEATURES, by_loop, stores
from support.sweeping import sklearn, swept, without_workers, xgboost
from xgboost import XGBRegressor

import throughput
from throughput import InputError
from throughput.cli import commands
from throughput.workloads.user_code import forget_file

FRAME = stores()
RIDGE, ALPHAS = sklearn("linear_model.Ridge"), {"alpha": [0.01, 3.0, 1000.0]}


def by_store(folder, workload=RIDGE, params=None, frame=FRAME, **section):
    return swept(folder, frame, workload, params or {}, **{"by": "store"} | section)


def of_function(folder, code, frame=FRAME, options=None, layout="1x1", **section):
    """Return the sweep, and the tasks that it trained. A second call resumes the first."""
    frame.to_csv(folder / "train.csv", index=False)
    (file := folder / "job.py").write_text(code)
    forget_file(file)
    document = {
        "data": {"path": str(folder / "train.csv"), "target": "y"},
        "workload": {"kind": "function", "fit": f"{file}:fit"},
        "sweep": {"by": "store"} | section,
    }
    options = {"out": folder / "run", "resume": True, "dashboard": "off"} | (options or {})
    with without_workers() as trained:
        return throughput.sweep(document, layout=layout, **options), trained


@pytest.mark.parametrize(
    ("workload", "estimator"),
    [(RIDGE, Ridge()), (xgboost(5), XGBRegressor(n_estimators=5))],
    ids=["ridge", "xgboost"],
)
def test_the_saved_models_predict_as_a_loop_does(tmp_path, workload, estimator):
    sweep = throughput.load(by_store(tmp_path, workload).path)
    assert sweep.predict(FRAME) == pytest.approx(by_loop(estimator, FRAME), abs=1e-5)
    assert (sweep.best_params, len(sweep.models)) == (None, 6)


def test_predicting_no_rows_is_refused_clearly(tmp_path):
    with pytest.raises(throughput.InputError, match="no rows"):
        by_store(tmp_path).predict(FRAME.head(0))


def test_each_group_chooses_as_a_search_of_its_own_rows_does(tmp_path):
    noisy = FRAME.assign(y=FRAME["y"].where(FRAME["store"] != "s4", np.sin(FRAME.index**2)))
    table = by_store(tmp_path, params=ALPHAS, frame=noisy, scoring="r2").table.set_index("store")
    for store, own in noisy.groupby("store"):
        search = GridSearchCV(Ridge(), ALPHAS, cv=KFold(3, shuffle=True, random_state=0))
        search.fit(own[FEATURES], own["y"])
        assert table.loc[store, "param_alpha"] == search.best_params_["alpha"]
        assert table.loc[store, "score"] == pytest.approx(search.best_score_, abs=1e-5)
    assert table["param_alpha"].nunique() > 1


@pytest.mark.parametrize(
    "section",
    [
        {"prune": True},
        {"early_stopping_rounds": 2},
        {"split": {"time": "day"}},
        {"split": {"groups": "day"}},
    ],
    ids=str,
)
def test_dividing_a_large_group_among_workers_changes_nothing(tmp_path, section):
    frame = stores((3000, 100, 200)).assign(day=lambda own: own.index % 30, w=[1, 2, 3] * 1100)
    frame.to_csv(tmp_path / "train.csv", index=False)
    params = {"max_depth": [1, 2, 3], "eta": [0.01, 0.5]}
    params |= {} if "early_stopping_rounds" in section else {"rounds": [4, 8]}
    document = {
        "data": {"path": str(tmp_path / "train.csv"), "target": "y", "weight": "w"},
        "workload": xgboost(),
        "sweep": {"by": "store", "params": params} | section,
    }
    sweeps, counts = [], []
    for layout in ("1x1", "8x1"):
        with without_workers() as trained:
            options = {"out": tmp_path / layout, "layout": layout, "dashboard": "off"}
            sweeps.append(throughput.sweep(document, **options))
        counts.append(sum(0 in task.candidates for task in trained))
    whole, divided = (sweep.table.drop(columns="seconds") for sweep in sweeps)
    assert counts[0] == 1 < counts[1]
    assert whole.equals(divided)
    assert set(whole["status"]) == {"ok"}
    assert np.array_equal(*(sweep.predict(frame) for sweep in sweeps))


def test_the_report_says_whether_groups_beat_one_model(tmp_path):
    unlike = by_store(tmp_path, scoring="neg_mean_squared_error")
    assert unlike._summary.by.comparison.verdict == "better"
    assert "Yes. They scored" in repr(unlike)

    random = np.random.default_rng(0)
    alike = stores([8] * 80).assign(y=lambda own: own["a"] + random.normal(size=len(own)))
    comparison = by_store(tmp_path, frame=alike, scoring="neg_mean_squared_error")._summary.by
    assert comparison.comparison.verdict == "worse"
    assert comparison.comparison.all_rows_score == pytest.approx(-1, abs=0.15)


def test_the_model_of_all_rows_is_scored_on_each_groups_own_test_rows(tmp_path):
    table = by_store(tmp_path, scoring="neg_mean_absolute_error").table.set_index("store")
    fold = pd.Series(0, FRAME.index)
    for _, own in FRAME.groupby("store"):
        for number, (_, test) in enumerate(KFold(3, shuffle=True, random_state=0).split(own)):
            fold[own.index[test]] = number
    errors = pd.Series(0.0, FRAME.index)
    for number in range(3):
        train, test = FRAME[fold != number], FRAME[fold == number]
        predictions = Ridge().fit(train[FEATURES], train["y"]).predict(test[FEATURES])
        errors[test.index] = abs(predictions - test["y"])
    expected = -errors.groupby([FRAME["store"], fold]).mean().groupby("store").mean()
    assert table["all_rows_score"].to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-5)


def test_a_later_sweep_takes_each_groups_parameters(tmp_path):
    first = by_store(tmp_path, params=ALPHAS)
    new_rows = stores((50,) * 7, seed=1).assign(y=lambda own: np.sin(own.index**2))
    later = by_store(tmp_path, frame=new_rows, params_from=str(first.path))
    assert later.table["param_alpha"][:6].equals(first.table["param_alpha"])
    assert later.models["s6"].alpha == first._summary.by.all_rows.params["alpha"]
    with pytest.raises(InputError, match="has other groups, by store"):
        by_store(tmp_path, by="a", params_from=str(first.path))
    with pytest.raises(InputError, match="another kind of model"):
        by_store(tmp_path, xgboost(), params_from=str(first.path))


def test_predict_names_the_rows_that_took_the_model_of_all_rows(tmp_path):
    labels = np.where(FRAME["y"] > 0, "up", np.where(FRAME["store"] == "s0", "down", "flat"))
    sweep = by_store(tmp_path, xgboost(), frame=FRAME.assign(y=labels), min_rows=40)
    FRAME.head(3).assign(store=["s1", "other", "s2"]).to_csv(tmp_path / "new.csv", index=False)
    done = CliRunner().invoke(commands, ["predict", str(sweep.path), str(tmp_path / "new.csv")])
    rows = list(csv.DictReader(done.stdout.splitlines()))
    assert [row["fallback_reason"] for row in rows] == ["small", "unseen", ""]
    assert [float(row["probability_down"]) > 0 for row in rows] == [True, True, False]
    assert "1 row whose group was too small and 1 row whose group training" in done.stderr


@pytest.mark.parametrize(
    ("written", "keys"),
    [
        (["007", "7", "7.0"], ["007", "7", "7.0"]),
        (["10", "9", ""], [9, 10, None]),
        (["9007199254740993", "9007199254740992"], ["9007199254740992", "9007199254740993"]),
        (["2024-02-01", "2024-01-31", ""], ["2024-01-31", "2024-02-01", None]),
        (["../x", "<b>", "=1+1"], ["../x", "<b>", "=1+1"]),
    ],
)
def test_keys_stay_as_they_were_written(tmp_path, written, keys):
    frame = pd.DataFrame({"store": written * 6, "a": 1.0, "y": [0.5, 1.5, 2.5][: len(written)] * 6})
    sweep = by_store(tmp_path, frame=frame.assign(a=frame.index), data={"task": "regression"})
    assert [group.key for group in sweep._summary.groups] == keys
    done = CliRunner().invoke(
        commands, ["predict", str(sweep.path), str(tmp_path / "train.csv"), "--json"]
    )
    predictions = [row["prediction"] for row in json.loads(done.stdout)["predictions"]]
    assert predictions == pytest.approx(frame["y"].tolist())
    page = sweep._write_reports().read_text()
    assert "<td><b>" not in page
    assert "\n=1+1" not in (sweep.path / "groups.csv").read_text()


def test_a_function_gets_its_groups_raw_rows_and_what_it_returns_is_kept(tmp_path):
    code = "def fit(job): return job.group, job.frame, list(job.X), job.y"
    sweep, _ = of_function(tmp_path, code, by=["store"])
    key, frame, names, y = throughput.load(sweep.path).models["s1",]
    own = FRAME[FRAME["store"] == "s1"]
    assert (key, names, list(y)) == (("s1",), FEATURES, own["y"].tolist())
    assert frame.to_dict("list") == own.to_dict("list")
    with pytest.raises(InputError, match=r"\.models"):
        sweep.predict(FRAME)


@pytest.mark.slow
def test_a_resume_after_a_fix_trains_only_what_failed(tmp_path):
    code = "def fit(job): return 1 / int(job.group[1])"
    broken, _ = of_function(tmp_path, code)
    (failed,) = (group for group in broken._summary.groups if group.status == "failed")
    assert failed.key == "s0"
    assert 'job.py", line 1, in fit' in failed.error
    assert "1 failed (store=s0)" in repr(broken)
    broken._write_reports()
    assert 'job.py"' not in (broken.path / "groups.csv").read_text()

    accepted = {"accept_code_change": True}
    fixed, trained = of_function(tmp_path, "def fit(job): return 7", options=accepted)
    assert len(trained) == 1
    assert fixed.table["score"].tolist() == [7, 1, 1 / 2, 1 / 3, 1 / 4, 1 / 5]


@pytest.mark.slow
def test_a_plan_from_a_sweep_gives_its_time_for_its_own_models(tmp_path):
    code = "import time\ndef fit(job): time.sleep(len(job.frame) / 2000)"
    sweep, _ = of_function(tmp_path, code)

    def seconds(models, machines=1):
        return throughput.plan(sweep, models, machines=machines).plans[0].seconds

    training = (seconds(66) - seconds(6)) / 10
    assert seconds(6) == pytest.approx(sweep._summary.seconds)
    assert sum(sweep.table["seconds"]) <= training <= sweep._summary.seconds
    assert seconds(6, machines=6) - (seconds(6) - training) >= 0.2  # The largest group's time.
    throughput.plan(sweep.path, 6, out=tmp_path / "plan")
    assert "a model is one group" in (tmp_path / "plan/capacity.md").read_text()


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"by": "stroe"}, 'did you mean "store"'),
        ({"by": "y"}, "target"),
        ({"by": ["store", "store"]}, "named twice"),
        ({"min_rows": 401}, "the largest group has only 400"),
        ({"split": {"groups": "store"}}, "no rows to test on"),
        ({"models": 3}, "with by there is one for each group"),
        ({"params_from": "nowhere"}, "sweep.params_from"),
    ],
)
def test_bad_input_is_refused(tmp_path, section, message):
    with pytest.raises(InputError, match=message):
        by_store(tmp_path, **section)


def test_a_code_is_not_the_group_of_the_number_that_it_looks_like(tmp_path):
    sweep = by_store(tmp_path, frame=FRAME.assign(store=np.where(FRAME.index % 2, 7, 1.1)))
    for keys in (["7", "7.0", "1.1", "007", "1.10"], ["7", "7.0", "1.1", "007", "x", None]):
        reasons = sweep.fallback_reasons(pd.DataFrame({"store": keys}))
        assert list(reasons) == [None] * 3 + ["unseen"] * (len(keys) - 3)
    assert list(sweep.fallback_reasons(pd.DataFrame({"store": [7, 1.1, np.nan]}))) == [
        None,
        None,
        "unseen",
    ]
    assert list(sweep.fallback_reasons(pd.DataFrame({"store": [np.nan]}))) == ["unseen"]


def test_groups_that_lack_classes_count_in_the_comparison(tmp_path):
    logistic, number = sklearn("linear_model.LogisticRegression"), FRAME["store"].str[1].astype(int)
    one_each = by_store(tmp_path, logistic, frame=FRAME.assign(y=number % 2), scoring="accuracy")
    assert one_each.table["score"].tolist() == [1] * 6
    assert (one_each._summary.by.comparison.verdict, one_each.table["note"].any()) == ("better", 0)
    two_each = FRAME.assign(y=(number + (FRAME["a"] > 0)) % 3)
    sweep = by_store(tmp_path, logistic, frame=two_each, scoring="neg_log_loss")
    assert (sweep._summary.by.comparison.better, sweep.table["gain"].min() > 0.1) == (6, True)


@pytest.mark.slow
def test_a_function_is_swept_without_importing_scikit_learn(tmp_path):
    (tmp_path / "job.py").write_text("def fit(job):\n    return len(job.X)")
    script = (
        "import sys, pandas, throughput\n"
        "rows = pandas.DataFrame({'store': [1, 1, 2], 'x': [1, 2, 3]})\n"
        "experiment = {'workload': {'kind': 'function', 'fit': 'job.py:fit'}}\n"
        "run = throughput.sweep(experiment, rows, sweep={'by': 'store'}, dashboard='off')\n"
        "print(sorted(run.table['score']), 'sklearn' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.strip() == "[1.0, 2.0] False"
