"""Every way to train on a GPU, on a real card. These skip where there is none."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.running import MACHINE
from xgboost import XGBClassifier

import throughput

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not MACHINE.gpus.cards, reason=f"no GPU: {MACHINE.gpus.problem}"),
]
X, y = make_classification(5000, flip_y=0.1, random_state=0)
FRAME = pd.DataFrame(X).add_prefix("x")
OPTIONS = {"scoring": "roc_auc", "cv": 2}


def on_card(**params):
    return XGBClassifier(**{"device": "cuda", "n_estimators": 10} | params)


def device_of(model):
    return json.loads(model.get_booster().save_config())["learner"]["generic_param"]["device"]


SEARCHES = {
    "sampled": (on_card(subsample=0.7), {"n_estimators": [5, 10], "max_depth": [2, 4]}),
    "pipeline": (
        make_pipeline(StandardScaler(), on_card()),
        {"xgbclassifier__n_estimators": [5, 10]},
    ),
    "wrapped": (CalibratedClassifierCV(on_card(), cv=2), {"estimator__max_depth": [2, 4]}),
}


@pytest.mark.parametrize("layout", [None, "2x1@1gpu", "1x1@1gpu,streams=4"])
@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_scores_as_scikit_learns_does(name, layout):
    ours = throughput.GridSearchCV(*SEARCHES[name], **OPTIONS, layout=layout).fit(X, y)
    theirs = GridSearchCV(*SEARCHES[name], **OPTIONS).fit(X, y)
    expected = pytest.approx(theirs.cv_results_["mean_test_score"], abs=1e-9)
    assert ours.cv_results_["mean_test_score"] == expected
    assert ours.predict_proba(X) == pytest.approx(theirs.predict_proba(X), abs=1e-6)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("classes", [2, 3])
def test_eight_streams_score_as_scikit_learn_with_categories_weights_and_sampling(
    classes, weighted
):
    features, target = make_classification(
        50_000, n_informative=6, n_classes=classes, random_state=0
    )
    frame = pd.DataFrame(features).add_prefix("x")
    frame["x0"] = pd.qcut(frame["x0"], 12, labels=list("abcdefghijkl"))
    grid = {"n_estimators": [20, 40], "subsample": [0.7, 1], "colsample_bynode": [0.5, 1]}
    weights = {"sample_weight": np.arange(len(frame)) % 3 + 1.0} if weighted else {}
    options = {"scoring": "neg_log_loss", "cv": 4, "error_score": "raise"}
    model = on_card(enable_categorical=True)
    ours = throughput.GridSearchCV(model, grid, **options).fit(frame, target, **weights)
    theirs = GridSearchCV(model, grid, **options).fit(frame, target, **weights)
    expected = pytest.approx(theirs.cv_results_["mean_test_score"], abs=1e-7)
    assert ours.cv_results_["mean_test_score"] == expected
    assert ours.sharing_.trained == 16
    assert ours.layout_.streams == min(8, MACHINE.whole_cores // ours.layout_.gpus)


def test_no_candidate_is_lost_on_a_card_that_is_nearly_full():
    cupy = pytest.importorskip("cupy")
    features, target = make_classification(200_000, 100, random_state=0)
    grid = {"max_depth": [10, 11, 12, 13]}
    theirs = GridSearchCV(on_card(), grid, **OPTIONS).fit(features, target)
    free_bytes, _ = cupy.cuda.runtime.memGetInfo()
    taken = cupy.cuda.runtime.malloc(free_bytes - 3 * 2**30)
    try:
        search = throughput.GridSearchCV(on_card(), grid, **OPTIONS).fit(features, target)
    finally:
        cupy.cuda.runtime.free(taken)
    expected = pytest.approx(theirs.cv_results_["mean_test_score"], abs=1e-7)
    assert search.cv_results_["mean_test_score"] == expected


def test_candidates_for_the_cpu_and_for_the_card_each_keep_their_device():
    grid = {"device": ["cpu", "cuda"], "n_estimators": [5, 10]}
    ours = throughput.GridSearchCV(on_card(subsample=0.7), grid, **OPTIONS).fit(X, y)
    theirs = GridSearchCV(on_card(subsample=0.7), grid, **OPTIONS).fit(X, y)
    expected = theirs.cv_results_["mean_test_score"]
    assert ours.cv_results_["mean_test_score"] == pytest.approx(expected, abs=1e-9)
    assert expected[0] != expected[2]


def test_data_that_is_already_on_the_card_is_searched():
    cupy = pytest.importorskip("cupy")
    grid = {"n_estimators": [5, 10]}
    ours = throughput.GridSearchCV(on_card(), grid, **OPTIONS).fit(cupy.asarray(X), y)
    theirs = GridSearchCV(on_card(), grid, **OPTIONS).fit(cupy.asarray(X), y)
    expected = pytest.approx(theirs.cv_results_["mean_test_score"], abs=1e-9)
    assert ours.cv_results_["mean_test_score"] == expected


@pytest.mark.parametrize("layout", [None, "2x1@1gpu"])
def test_a_pruned_searchs_pick_has_its_full_score(layout):
    grid = {"learning_rate": [0.001, 0.01, 0.1, 0.3], "max_depth": [1, 2, 4]}
    model, options = on_card(n_estimators=100), {"scoring": "roc_auc", "cv": 3}
    ours = throughput.GridSearchCV(model, grid, **options, prune=True, layout=layout).fit(X, y)
    theirs = GridSearchCV(model, grid, **options).fit(X, y).cv_results_["mean_test_score"]
    assert ours.best_score_ == pytest.approx(theirs[ours.best_index_], abs=1e-9)
    assert device_of(ours.best_estimator_) == "cuda:0"


@pytest.mark.parametrize("layout", [None, "2x1@1gpu"])
def test_each_groups_model_is_the_one_that_a_loop_trains_on_the_card(layout):
    store = np.arange(len(X)) % 3
    model = throughput.PerGroup(on_card(subsample=0.7), by="store", layout=layout)
    predicted = model.fit(FRAME.assign(store=store), y).predict_proba(FRAME.assign(store=store))
    for own in (store == number for number in range(3)):
        expected = on_card(subsample=0.7).fit(FRAME[own], y[own]).predict_proba(FRAME[own])
        assert predicted[own] == pytest.approx(expected, abs=1e-6)


def test_a_studys_trials_get_the_card():
    optuna = pytest.importorskip("optuna")

    def objective(trial):
        model = on_card(max_depth=trial.suggest_int("depth", 2, 4)).fit(X, y)
        trial.set_user_attr("device", device_of(model))
        return model.score(X, y)

    study = optuna.create_study()
    throughput.optimize(study, objective, n_trials=4, layout="2x1@1gpu")
    assert [trial.user_attrs["device"] for trial in study.trials] == ["cuda:0"] * 4


def test_a_model_that_a_sweep_trained_on_the_card_predicts_without_one(tmp_path, monkeypatch):
    FRAME.assign(label=y).to_csv(tmp_path / "train.csv", index=False)
    document = {
        "data": {"path": str(tmp_path / "train.csv"), "target": "label"},
        "workload": {"kind": "xgboost", "rounds": 5},
        "sweep": {"params": {"max_depth": [2, 4]}},
    }
    sweep = throughput.sweep(document, layout="2x1@1gpu", out=tmp_path / "run", dashboard="off")
    expected = sweep.predict(FRAME)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = ["-m", "throughput", "predict", "run", "train.csv", "--out", "predicted.csv"]
    done = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "GPU" not in done.stderr
    assert list(pd.read_csv(tmp_path / "predicted.csv")["prediction"]) == list(expected)


def test_a_program_that_is_run_gets_the_card():
    code = (
        "import sys, xgboost; from throughput.workloads.gpu_threads import require_gpu; "
        "require_gpu(xgboost.train(dict(device=sys.argv[1]), xgboost.DMatrix([[0]], [0]), 1))"
    )
    command = ["-m", "throughput", "run", "--layout", "2x1@1gpu", "--", sys.executable, "-c", code]
    assert subprocess.run([sys.executable, *command, "{device}"]).returncode == 0
