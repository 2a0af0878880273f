"""Sweeps with ranges and pruning, and resumes with more candidates or other code."""

import math

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import make_classification
from support import sweeping
from support.sharing import seeded

import throughput
from throughput.analysis.candidates import Candidates
from throughput.experiment.schema import validate
from throughput.workloads.user_code import forget_file

X, y = make_classification(300, 6, random_state=0)
RANGES = {
    "eta": {"log": [0.01, 0.3]},
    "subsample": {"uniform": [0.6, 1]},
    "max_depth": {"int": [1, 3]},
}


def drawn(params, samples):
    sweep = {"params": params, "samples": samples}
    return list(Candidates(validate({"workload": {"kind": "xgboost"}, "sweep": sweep}).sweep))


def sweep(folder, workload=None, options=None, **section):
    """Return the sweep, and the tasks that it trained."""
    document = {"workload": workload or sweeping.xgboost(rounds=40), "sweep": section}
    data = () if workload else (X, y)
    options = {"out": folder / "run", "resume": True, "dashboard": "off"} | (options or {})
    with sweeping.without_workers() as trained:
        return throughput.sweep(document, *data, layout="1x1", **options), trained


def test_ranges_are_drawn_evenly_and_more_samples_begin_with_the_same():
    table = pd.DataFrame(drawn(RANGES | {"max_bin": [32, 64]}, 3000))
    assert table["eta"].median() == pytest.approx(math.sqrt(0.01 * 0.3), rel=0.1)
    assert table["subsample"].mean() == pytest.approx(0.8, abs=0.01)
    assert sorted(table["max_depth"].unique()) == [1, 2, 3]
    assert abs(table.corr()).stack().sort_values().iloc[-5] < 0.06
    assert drawn(RANGES, 20)[:10] == drawn(RANGES, 10)


@seeded(100)
@given(st.sampled_from(["log", "uniform"]), st.floats(1e-9, 1e9), st.floats(1e-6, 1e6))
def test_a_value_is_within_its_range(kind, low, factor):
    high = low * (1 + factor)
    assert all(low <= own["x"] <= high for own in drawn({"x": {kind: [low, high]}}, 20))


@pytest.mark.parametrize(
    ("values", "samples", "message"),
    [
        ({"log": [0, 1]}, 5, "keep it above zero"),
        ({"uniform": [2, 1]}, 5, "lower end first"),
        ({"int": [1.5, 3]}, 5, "write a range as"),
        ({"log": 0.1}, 5, "write a range as"),
        ({"log": [1, 2], "step": 1}, 5, "write a range as"),
        ({"log": [1, 2]}, None, "say how many candidates"),
    ],
)
def test_a_bad_range_is_refused(values, samples, message):
    with pytest.raises(throughput.InputError, match=message):
        drawn({"eta": values}, samples)


def test_a_pruned_sweep_has_the_full_sweeps_scores_and_a_resume_trains_nothing(tmp_path):
    section = {"params": RANGES, "samples": 20, "scoring": "roc_auc"}
    pruned, _ = sweep(tmp_path, prune=True, **section)
    kept = pruned.table[pruned.table["status"] == "ok"]
    assert set(pruned.table["status"]) == {"ok", "pruned"}
    assert pruned.table["score"].notna().sum() == len(kept) < 6
    assert list(pruned.table["seconds"].notna()) == list(pruned.table["status"] == "ok")
    assert pruned._summary.complete
    assert "of 20 were pruned" in repr(throughput.load(pruned.path))
    assert sweep(tmp_path, prune=True, **section)[1] == []

    full, trained = sweep(tmp_path, **section)
    assert 30 < len(trained) < 60
    fresh, _ = sweep(tmp_path / "fresh", **section)
    columns = ["score", "param_eta", "status"]
    assert full.table[columns].equals(fresh.table[columns])


def test_a_wider_grid_trains_only_its_new_candidates_and_refits_the_new_best(tmp_path):
    sweep(tmp_path, params={"max_depth": [1, 2], "eta": [0.001]}, scoring="roc_auc")
    wider = {"params": {"eta": [0.001, 0.2], "max_depth": [2, 1]}, "scoring": "roc_auc"}
    widened, trained = sweep(tmp_path, **wider)
    assert {own["learning_rate"] for task in trained for own in task.candidates.values()} == {0.2}
    fresh, _ = sweep(tmp_path / "fresh", **wider)
    assert widened.best_params == fresh.best_params
    assert list(throughput.load(widened.path).table["score"]) == list(fresh.table["score"])
    assert (widened.predict_proba(X) == fresh.predict_proba(X)).all()


@pytest.mark.parametrize(
    "change",
    [
        {"params": {"max_depth": [1, 3]}},
        {"params": {"max_depth": [1, 2], "eta": [0.1]}},
        {"folds": 4},
    ],
)
def test_any_other_change_of_the_sweep_is_refused(tmp_path, change):
    sweep(tmp_path, params={"max_depth": [1, 2]})
    with pytest.raises(throughput.InputError, match="the experiment has changed"):
        sweep(tmp_path, **{"params": {"max_depth": [1, 2]}} | change)


@pytest.mark.slow
def test_a_change_of_code_is_accepted_on_request_and_recorded(tmp_path):
    file = tmp_path / "job.py"
    workload = {"kind": "function", "fit": f"{file}:fit"}
    file.write_text("def fit(job): return 1 / job.index")
    sweep(tmp_path, workload, models=3)
    file.write_text("def fit(job): return 1 / (job.index or 4)")
    forget_file(file)
    with pytest.raises(throughput.InputError, match="--accept-code-change"):
        sweep(tmp_path, workload, models=3)
    fixed, trained = sweep(tmp_path, workload, {"accept_code_change": True}, models=4)
    assert (len(trained), sorted(fixed.table["score"])) == (2, [0.25, 1 / 3, 0.5, 1])
    assert "The code was changed on a resume, after 2 fits." in repr(throughput.load(fixed.path))
    assert sweep(tmp_path, workload, models=4)[1] == []


def test_values_that_json_would_change_survive_a_resume(tmp_path):
    def resumed(weights):
        section = {"params": {"class_weight": weights, "C": [1.0, math.inf]}}
        document = {
            "workload": sweeping.sklearn("linear_model.LogisticRegression"),
            "sweep": section,
        }
        with sweeping.without_workers() as trained:
            options = {"out": tmp_path, "resume": True, "dashboard": "off", "layout": "1x1"}
            return throughput.sweep(document, X, y, **options), len(trained)

    first = [{0: 1, 1: 5}]
    assert [resumed(first)[1] for _ in range(2)] == [6, 0]
    widened, trained = resumed([{0: 1, 1: 50}, *first])
    assert (trained, len(widened.table)) == (6, 4)
    assert (widened.best_params["class_weight"], len(widened.predict(X))) == (first[0], 300)
