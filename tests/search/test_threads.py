"""A search that is only xgboost's or LightGBM's own code begins on threads of the caller."""

import gc
import os
import signal
import subprocess
import sys
import threading
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn import model_selection
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import accuracy_score, make_scorer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from support.running import two_cpus
from xgboost import Booster, DMatrix, XGBClassifier, config_context

import throughput
from throughput.records.layout import Layout
from throughput.search.backends import in_process, pool
from throughput.search.cross_validation import CrossValidation

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(200, 4))
y = (X[:, 0] + RANDOM.normal(size=200) > 0).astype(int)
MODEL = XGBClassifier(n_jobs=1, subsample=0.6, colsample_bynode=0.5)
GRID = {"max_depth": [2, 3], "random_state": [1, 2], "n_estimators": [2, 7]}


class WorkersStarted(Exception):
    pass


@pytest.fixture
def no_workers(monkeypatch):
    def refuse(*_):
        raise WorkersStarted

    monkeypatch.setattr(pool.PoolBackend, "start", refuse)
    monkeypatch.setattr(in_process, "WORKERS_START_SECONDS", float("inf"))


@pytest.fixture
def trained(monkeypatch):
    """The tasks that this process trained, each with its thread's CPUs."""
    seen, train = [], CrossValidation.train

    def spy(trainer, task, is_cancelled):
        seen.append((task, sys.platform == "linux" and tuple(os.sched_getaffinity(0))))
        return train(trainer, task, is_cancelled)

    monkeypatch.setattr(CrossValidation, "train", spy)
    return seen


def fold_scores(home, data=X, **options):
    options = {"cv": 2, "scoring": "neg_log_loss", "refit": False} | options
    results = home.GridSearchCV(MODEL, GRID, **options).fit(data, y).cv_results_
    return [list(results[f"split{fold}_test_score"]) for fold in range(2)]


@pytest.mark.parametrize("form", [np.array, pd.DataFrame, sparse.csr_matrix])
def test_threads_that_keep_interrupting_each_other_leave_no_trace(form, no_workers):
    expected, interval = fold_scores(model_selection, form(X)), sys.getswitchinterval()
    before = list(warnings.filters), warnings.showwarning, threading.enumerate()
    sys.setswitchinterval(1e-5)
    try:
        assert fold_scores(throughput, form(X)) == expected
    finally:
        sys.setswitchinterval(interval)
    assert (warnings.filters, warnings.showwarning) == before[:2]
    assert set(threading.enumerate()) <= set(before[2])


@two_cpus
def test_each_thread_has_its_own_cpus_and_the_caller_keeps_all(no_workers, trained):
    cpus = os.sched_getaffinity(0)
    fold_scores(throughput)
    places = {place for _, place in trained}
    taken = Counter(cpu for place in places for cpu in place)
    assert (len(places) > 1, set(taken.values()), os.sched_getaffinity(0)) == (True, {1}, cpus)


def test_the_matrices_are_freed_before_the_refit(no_workers):
    gc.collect()
    gc.disable()
    try:
        before = sum(type(thing) is DMatrix for thing in gc.get_objects())
        fold_scores(throughput, sparse.csr_matrix(X))
        assert sum(type(thing) is DMatrix for thing in gc.get_objects()) == before
    finally:
        gc.enable()


def test_it_never_imports_dasks_scheduler():
    code = (
        "import sys, numpy, throughput, xgboost\n"
        "search = throughput.GridSearchCV(xgboost.XGBRegressor(), {'n_estimators': [1, 2]}, cv=2)\n"
        "search.fit(numpy.eye(8), numpy.arange(8))\n"
        "print('distributed' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(
    "change",
    [
        {"layout": "1x1"},
        {"estimator": make_pipeline(FunctionTransformer(lambda X: X), MODEL), "param_grid": {}},
        {"scoring": {"own": make_scorer(accuracy_score)}},
        {"param_grid": {"booster": ["gbtree", "dart"]}},
        {"X": X.tolist()},
    ],
    ids=lambda change: next(iter(change)),
)
def test_any_other_search_goes_straight_to_workers(change, no_workers, trained):
    options = {"estimator": MODEL, "param_grid": GRID, "refit": False, "X": X, "y": y} | change
    data = options.pop("X"), options.pop("y")
    with pytest.raises(WorkersStarted):
        throughput.GridSearchCV(**options).fit(*data)
    assert not trained


@pytest.mark.parametrize(
    ("layout", "data_bytes", "variable", "taken"),
    [
        (Layout(8), 32_000_000, None, True),
        (Layout(9), 1, None, False),
        (Layout(2), 129_000_000, None, False),
        (Layout(2), 1, "OMP_NUM_THREADS", True),
        (Layout(2, 2), 1, "OMP_NUM_THREADS", False),
        (Layout(2), 1, "OMP_PROC_BIND", False),
    ],
)
def test_threads_take_only_a_layout_that_they_can_keep(
    layout, data_bytes, variable, taken, monkeypatch
):
    monkeypatch.setattr(os, "environ", {variable: "1"})
    assert in_process.threads_can_take(layout, data_bytes) is taken
    with ThreadPoolExecutor(1) as another:
        assert not another.submit(in_process.threads_can_take, layout, data_bytes).result()


def test_threads_that_wait_hand_the_rest_to_workers_and_nothing_is_repeated(trained, monkeypatch):
    sent, submit, update = [], pool.PoolBackend.submit, Booster.update

    def watched(backend, worker, tasks):
        sent.extend(task.id for task in tasks)
        return submit(backend, worker, tasks)

    def wait_and_update(*arguments):
        threading.Event().wait(0.02)
        update(*arguments)

    expected = fold_scores(model_selection)
    monkeypatch.setattr(pool.PoolBackend, "submit", watched)
    monkeypatch.setattr(Booster, "update", wait_and_update)
    monkeypatch.setattr(in_process, "WORKERS_START_SECONDS", 0.1)
    assert fold_scores(throughput, n_jobs=2) == expected
    here = [task.id for task, _ in trained if task.id not in sent]
    assert 0 < len(here) < 8
    assert len(here) + len(sent) == len({*here, *sent}) == 8


@pytest.fixture
def ctrl_c():
    """A shell starts background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_ends_the_threads_without_waiting_for_their_models(no_workers, ctrl_c, monkeypatch):
    rounds, update, once = [], Booster.update, threading.Lock()

    def interrupt_and_update(booster, matrix, number):
        rounds.append(number)
        if number == 3 and once.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        update(booster, matrix, number)

    monkeypatch.setattr(Booster, "update", interrupt_and_update)
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        throughput.GridSearchCV(MODEL, {"n_estimators": [100_000]}).fit(X, y)
    assert (max(rounds) < 50_000, set(threading.enumerate()) <= before) == (True, True)


def test_a_failing_candidate_is_reported_or_raised_as_in_scikit_learn(no_workers):
    grid = {"max_depth": [2, -1], "n_estimators": [2, 3]}
    with pytest.warns(Warning) as caught:
        search = throughput.GridSearchCV(MODEL, grid, cv=2).fit(X, y)
    assert np.isnan(search.cv_results_["mean_test_score"]).tolist() == [False, False, True, True]
    assert "4 fits failed out of a total of 8" in str(caught.pop(FitFailedWarning).message)
    with pytest.raises(ValueError, match="max_depth") as raised:
        throughput.GridSearchCV(MODEL, grid, cv=2, error_score="raise").fit(X, y)
    assert raised.type.__name__ == "XGBoostError"


def test_xgboost_is_as_quiet_on_the_threads_as_the_caller_has_set_it(no_workers, capfd):
    unused = {"scale_pos_weight": [2]}
    with config_context(verbosity=0), warnings.catch_warnings(action="error"):
        throughput.GridSearchCV(MODEL, unused, cv=2, refit=False).fit(X, np.arange(200) % 3)
    assert capfd.readouterr().err == ""


def test_lightgbm_after_a_librarys_steps_is_exact_on_threads_and_keeps_its_logger(
    no_workers, capsys
):
    model = make_pipeline(StandardScaler(), LGBMClassifier(n_jobs=1, colsample_bytree=0.5))
    grid = {f"lgbmclassifier__{name}": values for name, values in GRID.items()}
    ours = throughput.GridSearchCV(model, grid, scoring="neg_log_loss", refit=False).fit(X, y)
    assert "[LightGBM] [Info]" in capsys.readouterr().out
    theirs = model_selection.GridSearchCV(model, grid, scoring="neg_log_loss").fit(X, y)
    assert list(ours.cv_results_["mean_test_score"]) == list(theirs.cv_results_["mean_test_score"])
