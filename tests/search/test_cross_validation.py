"""The three functions: their predictions, their CPUs, and what one call leaves for the next."""

import os
import signal
import threading
import time
from _thread import interrupt_main
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import optuna
import pandas as pd
import psutil
import pytest
from lightgbm import LGBMRegressor
from scipy import sparse
from sklearn import model_selection as ms
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.exceptions import FitFailedWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.random_projection import GaussianRandomProjection
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeClassifier
from support.running import eventually, linux_only, two_cpus
from support.sharing import table
from xgboost import XGBRegressor

import throughput
from throughput import InputError
from throughput.machine.thread_pools import stop_openmp_threads
from throughput.records.run import Fitted
from throughput.search.callers.drop_in import folds, reuse
from throughput.search.engine.backends.threads import CpuThreadBackend
from throughput.search.engine.own_cpus import own_cpus
from throughput.search.engine.sources.fold_by_fold import FoldByFold
from throughput.search.engine.tasks import FitResult, FitTask
from throughput.search.training.sharing.kept_work import KeptStore
from throughput.search.training.sharing.shared_fits import FIRST_STEPS

X, y = table(0, task="regression")
LABELS = table(0, task="classes")[1]
BINS = "a fold's binned data"
SETTINGS = {"factor": 1}


@pytest.fixture(autouse=True)
def records(monkeypatch):
    """Begin with nothing kept, and collect the records of the latest call's fits."""
    latest = []
    note_seconds = folds._note_seconds

    def note(fits):
        latest[:] = fits.results.records()
        note_seconds(fits)

    monkeypatch.setattr(folds, "_note_seconds", note)
    monkeypatch.setattr(folds, "_last_seconds", {})
    monkeypatch.setattr(reuse, "_store", KeptStore())
    return latest


def reused(records):
    """Return what every fold of the latest call took from an earlier one."""
    (kinds,) = {record.reused for record in records}
    return set(kinds)


def same_scores(model, X=X, y=y, params=None, **own):
    found = throughput.cross_val_score(model, X, y, params=params, **own)
    np.testing.assert_allclose(found, ms.cross_val_score(model, X, y, params=params), atol=1e-9)


def scaled(X):
    return X * SETTINGS["factor"]


@pytest.mark.parametrize(
    "where", [{}, {"n_jobs": 1}, pytest.param({"layout": "2x1"}, marks=two_cpus)]
)
def test_a_later_call_reuses_the_steps_in_which_it_agrees(records, where):
    def model(components, alpha):
        return make_pipeline(FunctionTransformer(scaled), PCA(components), Ridge(alpha))

    same_scores(model(2, 1), **where)
    assert reused(records) == set()
    same_scores(model(2, 50), **where)
    assert reused(records) == {FIRST_STEPS}
    same_scores(model(3, 50), **where)
    assert len(reuse._store._entries) == 3 * 5


@pytest.mark.parametrize("kind", [XGBRegressor, LGBMRegressor])
@pytest.mark.parametrize("steps", [[], [StandardScaler()]])
def test_a_later_call_reuses_the_bins_unless_they_differ(records, kind, steps):
    def model(**params):
        final = kind(n_estimators=4, verbosity=0 if kind is XGBRegressor else -1, **params)
        return make_pipeline(*steps, final) if steps else final

    for depth in (1, 2, 3):
        same_scores(model(max_depth=depth))
    assert BINS in reused(records)
    same_scores(model(max_bin=4))
    assert BINS not in reused(records)


@pytest.mark.parametrize("final", [Ridge(), XGBRegressor(n_estimators=3)])
@pytest.mark.parametrize("form", [np.array, pd.DataFrame, sparse.csr_matrix])
@pytest.mark.parametrize("changed", ["X", "y", "weights", "a variable"])
def test_a_change_in_place_is_noticed(records, monkeypatch, final, form, changed):
    model = make_pipeline(FunctionTransformer(scaled), final)
    features, target, weights = form(X.copy()), y.copy(), np.ones(120)
    params = {f"{model.steps[-1][0]}__sample_weight": weights}
    same_scores(model, features, target, params, n_jobs=1)
    if changed == "a variable":
        monkeypatch.setitem(SETTINGS, "factor", 0.01)
    else:
        values = {"X": getattr(features, "iloc", features), "y": target, "weights": weights}
        values[changed][(7, 0) if changed == "X" else 7] = 40
    same_scores(model, features, target, params, n_jobs=1)
    assert reused(records) == set()


def test_what_is_kept_does_not_depend_on_the_arrays_of_an_earlier_call(records):
    model = make_pipeline(StandardScaler(), Ridge())
    first = X.copy()
    throughput.cross_validate(model, first, y, return_train_score=True, n_jobs=1)
    first[:] = 0
    found = throughput.cross_validate(model, X.copy(), y, return_train_score=True, n_jobs=1)
    expected = ms.cross_validate(model, X, y, return_train_score=True)
    np.testing.assert_allclose(found["train_score"], expected["train_score"])
    assert reused(records) == {FIRST_STEPS}


def test_a_step_that_draws_without_a_seed_draws_again_in_each_call():
    model = make_pipeline(GaussianRandomProjection(2), XGBRegressor(n_estimators=3))

    def three_calls():
        np.random.seed(0)
        return [tuple(throughput.cross_val_score(model, X, y)) for _ in range(3)]

    scores = three_calls()
    assert len(set(scores)) == 3
    assert scores == three_calls()


def test_a_step_that_reads_a_file_is_fitted_again(records, tmp_path):
    file = tmp_path / "factor"
    model = make_pipeline(FunctionTransformer(lambda X: X * float(file.read_text())), Ridge())
    for factor in ("1", "0.01"):
        file.write_text(factor)
        same_scores(model)
    assert reused(records) == set()


def test_what_is_kept_stays_within_its_bound(monkeypatch):
    monkeypatch.setattr(reuse, "MAX_KEPT_BYTES", 50_000)
    for shift in range(4):
        same_scores(make_pipeline(StandardScaler(), Ridge()), X + shift, n_jobs=1)
    sizes = [entry.size_bytes for entry in reuse._store._entries.values()]
    assert 25_000 < sum(sizes) <= 50_000


def test_large_data_is_kept_only_once_it_comes_again(monkeypatch):
    monkeypatch.setattr(reuse, "MAX_UNSEEN_DATA_BYTES", 100)
    counts = []
    for _ in range(2):
        same_scores(make_pipeline(StandardScaler(), Ridge()), X + 9, n_jobs=1)
        counts.append(len(reuse._store._entries))
    assert counts == [0, 5]


@pytest.mark.filterwarnings("ignore:Number of classes")
@pytest.mark.parametrize(
    ("model", "features", "target", "method"),
    [
        (LogisticRegression(), X, np.r_[["b2"], LABELS[1:]], "predict_proba"),
        (LogisticRegression(), X, pd.Series(LABELS, dtype=object), "predict"),
        (SVC(kernel="precomputed"), X @ X.T, LABELS, "decision_function"),
        (DecisionTreeClassifier(random_state=0), X, np.c_[LABELS, LABELS[::-1]], "predict_proba"),
        (Ridge(), X, np.c_[y, -y], "predict"),
    ],
    ids=["a class that a fold lacks", "text", "a kernel", "two sets of classes", "two targets"],
)
def test_predictions_are_those_of_cross_val_predict_from_the_cache_too(
    records, tmp_path, model, features, target, method
):
    def constant(model, X, y):
        return 0.5

    scoring = constant if np.ndim(target) > 1 else None
    options = {"cv": ms.KFold(3, shuffle=True, random_state=0)}
    expected = ms.cross_val_predict(model, features, target, method=method, **options)
    options |= {"scoring": scoring, "return_predictions": method, "cache": tmp_path}
    for trained in (3, 0):
        np.random.seed(0)  # What may draw is cached for the generator's state.
        found = throughput.cross_validate(model, features, target, **options)["predictions"]
        assert (type(found), type(found[0])) == (type(expected), type(expected[0]))
        np.testing.assert_array_equal(found, expected)
        assert sum(not record.saved_by for record in records) == trained


def test_a_fit_whose_cached_predictions_are_missing_or_damaged_is_trained_again(records, tmp_path):
    def trained(**options):
        found = throughput.cross_validate(Ridge(), X, y, cache=tmp_path, **options)
        if options:
            np.testing.assert_allclose(found["predictions"], ms.cross_val_predict(Ridge(), X, y))
        return sum(not record.saved_by for record in records)

    assert [trained(), trained(return_predictions=True), trained()] == [5, 5, 0]
    gone, cut, changed, *_ = tmp_path.rglob("*.npz")
    gone.unlink()
    cut.write_bytes(cut.read_bytes()[:100])
    content = bytearray(changed.read_bytes())
    content[250] ^= 1
    changed.write_bytes(content)
    assert [trained(return_predictions=True), trained(return_predictions=True)] == [3, 0]


def test_a_model_predicts_once_for_both_its_score_and_its_predictions(monkeypatch):
    calls, predict = [], SVR.predict
    monkeypatch.setattr(SVR, "predict", lambda *given: calls.append(1) or predict(*given))
    throughput.cross_validate(SVR(), X, y, return_predictions=True, n_jobs=1)
    assert len(calls) == 5


def test_each_candidate_has_its_own_predictions_or_none():
    grid = {"n_neighbors": [1, -1, 3, 9], "p": [1, 2]}
    search = throughput.GridSearchCV(KNeighborsRegressor(), grid, return_predictions=True)
    with pytest.warns((FitFailedWarning, UserWarning)):
        search.fit(X, y)
    for params, found in zip(search.cv_results_["params"], search.predictions_, strict=True):
        if params["n_neighbors"] < 0:
            assert found is None
        else:
            expected = ms.cross_val_predict(KNeighborsRegressor(**params), X, y)
            np.testing.assert_allclose(found, expected)
    assert not hasattr(
        search.set_params(return_predictions=False, param_grid={}).fit(X, y), "predictions_"
    )


def test_a_pruned_candidate_has_no_predictions():
    grid = {"max_depth": list(range(1, 12))}
    model = XGBRegressor(n_estimators=4)
    search = throughput.GridSearchCV(model, grid, prune=True, return_predictions=True, n_jobs=1)
    pruned = search.fit(X, y).cv_results_["pruned"].tolist()
    assert [own is None for own in search.predictions_] == pruned != [False] * 11


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"return_predictions": "proba"}, "is not True, False or one of"),
        ({"return_predictions": "predict_proba"}, "Ridge has no predict_proba"),
        ({"return_predictions": True, "cv": ms.ShuffleSplit()}, "each row exactly once"),
        ({"early_stopping_rounds": 0}, "above zero"),
        ({"early_stopping_rounds": 3}, "for boosted models"),
        ({"cache": 3}, "not a folder's path"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(InputError, match=message):
        throughput.cross_validate(Ridge(), X, y, **options)


@two_cpus
def test_a_model_from_a_worker_has_the_users_own_threads_and_seed():
    model = make_pipeline(FunctionTransformer(scaled), RandomForestClassifier(2, n_jobs=3))
    found = throughput.cross_validate(model, X, LABELS, return_estimator=True, layout="2x1")
    for fitted in found["estimator"]:
        assert (fitted[0].func, fitted[1].n_jobs, fitted[1].random_state) == (scaled, 3, None)
        assert len(fitted[1].estimators_) == 2


def test_early_stopping_is_that_of_the_search_classes():
    model = XGBRegressor(n_estimators=200)
    search = throughput.GridSearchCV(model, {}, early_stopping_rounds=3, n_jobs=1).fit(X, y)
    found = throughput.cross_validate(model, X, y, early_stopping_rounds=3, return_estimator=True)
    assert found["test_score"].mean() == pytest.approx(search.best_score_)
    rounds = [own.best_iteration + 1 for own in found["estimator"]]
    assert np.mean(rounds) == search.cv_results_["mean_rounds"][0]


class ScoresItsThreads(RegressorMixin, BaseEstimator):
    def __init__(self, n_jobs=None):
        self.n_jobs = n_jobs

    def fit(self, X, y):
        self.process_ = os.getpid()
        return self

    def score(self, X, y):
        return self.n_jobs * 10**8 + self.process_


def threads_and_whether_here(*_):
    scores = throughput.cross_val_score(ScoresItsThreads(n_jobs=-1), X, y, n_jobs=-1)
    return sorted({(int(own) // 10**8, int(own) % 10**8 == os.getpid()) for own in scores})


@two_cpus
@pytest.mark.parametrize("backend", ["threading", pytest.param("loky", marks=pytest.mark.slow)])
def test_a_call_in_a_worker_of_joblibs_keeps_to_its_cpus(backend):
    with joblib.parallel_config(
        backend, **({"inner_max_num_threads": 1} if backend == "loky" else {})
    ):
        seen = joblib.Parallel(2)(joblib.delayed(threads_and_whether_here)() for _ in range(2))
    assert seen == [[(1, True)]] * 2


@two_cpus
@pytest.mark.parametrize("threads", [1, 2])
def test_a_call_in_a_worker_of_optimize_keeps_to_its_cpus(threads):
    def objective(trial):
        trial.set_user_attr("seen", threads_and_whether_here())
        return 0

    study = optuna.create_study()
    throughput.optimize(study, objective, 1, layout=f"1x{threads}")
    assert study.trials[0].user_attrs["seen"] == [(threads, True)]


def test_threads_that_call_at_once_divide_the_cpus():
    together = threading.Barrier(4)

    def second_share(_):
        with own_cpus(16):
            together.wait()
        with own_cpus(16) as cpus:
            together.wait()
            return cpus

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(second_share, range(4))) == [4] * 4
    with own_cpus(16) as cpus:
        assert cpus is None


@pytest.mark.parametrize(
    ("workers", "max_threads", "stages"),
    [
        (2, 8, [[1, 1, 1, 1], [2]]),
        (4, 8, [[1, 1, 1, 1], [4]]),
        (4, 3, [[1, 1, 1, 1], [3]]),
        (3, 8, [[1] * 5]),
        (5, 8, [[1] * 5]),
        (2, 1, [[1] * 5]),
    ],
)
def test_the_last_folds_get_the_idle_workers_cpus(workers, max_threads, stages):
    source = FoldByFold([FitTask({0: {}}, fold) for fold in range(5)], lambda _: None, max_threads)
    source.workers = source.lendable_cpus = workers
    given = []
    while stage := list(iter(lambda: source.ask(None), None)):
        given.append([1 + task.borrowed_workers for task in stage])
        for task in stage:
            source.tell(FitResult(Fitted(0, task.fold, 0)))
    assert given == stages


@pytest.mark.parametrize(
    "model",
    [
        XGBRegressor(n_estimators=9, subsample=0.7, n_jobs=1),
        LGBMRegressor(n_estimators=9, subsample=0.7, subsample_freq=1, verbose=-1, n_jobs=1),
        RandomForestRegressor(4, max_depth=4, random_state=0),
    ],
)
def test_a_fold_that_is_lent_threads_has_the_same_score(model):
    same_scores(model, *table(1, rows=8000, task="regression"))


@linux_only
@two_cpus
def test_the_workers_of_repeated_calls_see_each_calls_data_and_soon_end(monkeypatch):
    monkeypatch.setattr("throughput.search.engine.choice.WARM_START_SECONDS", 0)
    monkeypatch.setattr("throughput.search.engine.driver.fork_hazard", lambda _: None)
    monkeypatch.setattr("throughput.search.engine.backends.pool.fork_hazard", lambda _: None)
    monkeypatch.setattr("throughput.search.engine.backends.pool_worker._FORKED_IDLE_SECONDS", 1)
    before = set(psutil.Process().children())
    for shift in range(4):
        same_scores(SVR(C=1 + shift), X + shift)
    workers = set(psutil.Process().children()) - before
    assert 1 <= len(workers) <= 2
    eventually(lambda: all(own.status() == psutil.STATUS_ZOMBIE for own in workers))
    same_scores(SVR())


@linux_only
@two_cpus
def test_no_openmp_threads_outlive_a_fold(monkeypatch):
    """Idle teams that outnumber the CPUs make OpenMP sleep at each barrier."""
    monkeypatch.setattr(folds, "_MIN_THREAD_BYTES", 1)
    run = CpuThreadBackend._run
    teams_left = []

    def run_and_look(backend, task):
        results = run(backend, task)
        if task.threads == 2:
            time.sleep(0.05)  # A thread that was told to stop takes a moment to end.
            threads = psutil.Process().num_threads()
            stop_openmp_threads()
            time.sleep(0.05)
            teams_left.append(threads - psutil.Process().num_threads())
        return results

    monkeypatch.setattr(CpuThreadBackend, "_run", run_and_look)
    same_scores(LGBMRegressor(n_estimators=5, verbose=-1), n_jobs=2)
    assert teams_left == [0]


def test_ctrl_c_stops_the_folds_on_threads():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        throughput.cross_val_score(XGBRegressor(n_estimators=10**6), X, y)
    signal.signal(signal.SIGINT, before)
    assert not [own for own in threading.enumerate() if own.name.startswith("fold")]
