"""Each private name of scikit-learn, Dask and Optuna that we use, on the real libraries."""

import asyncio
import inspect
import re
import socket
import ssl
from pathlib import Path

import numpy as np
import optuna
import pytest
from distributed import Client, LocalCluster, Security
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn import model_selection
from sklearn.datasets import make_classification
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.metrics import check_scoring, make_scorer
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from support.running import eventually
from threadpoolctl import threadpool_info
from tornado.iostream import SSLIOStream

import throughput
from throughput.local import dask_internals
from throughput.machine.thread_pools import thread_pools
from throughput.remote.client import ClusterClient
from throughput.search.callers.drop_in import joblib_fits
from throughput.search.callers.studies import optuna_internals
from throughput.search.training import sklearn_internals
from throughput.search.training.sharing.lightgbm import LightgbmStrategy

X, y = make_classification(60, 5, random_state=0)


@pytest.mark.parametrize("module", [sklearn_internals, dask_internals, optuna_internals])
def test_each_name_has_a_test_here(module):
    names = re.findall(
        r"(?m)^(?:(?:async )?def |class )?([a-zA-Z]\w+)(?:\(| =)", inspect.getsource(module)
    )
    here, short = Path(__file__).read_text(), module.__name__.rpartition(".")[2]
    assert names
    assert [name for name in names if f"{short}.{name}" not in here] == []


def test_no_other_module_imports_a_private_name():
    private = re.compile(
        r"from (sklearn[\w.]*\._|sklearn\S* import .*\b_(?!safe_indexing)|distributed\.)"
    )
    sources = Path(throughput.__file__).parent.rglob("*.py")
    users = {path.stem for path in sources if private.search(path.read_text())}
    assert users == {"sklearn_internals", "dask_internals"}


def test_what_a_search_passes_to_each_fit():
    seen = []

    def run(calls):
        calls = list(calls)
        seen.extend(calls)
        return [call.function(*call.arguments, **call.options) for call in calls]

    search = model_selection.GridSearchCV(
        DecisionTreeClassifier(random_state=0), {"max_depth": [1, 2]}, cv=3
    )
    with joblib_fits.fits_run_by(run, lambda stack: None):
        search.fit(X, y, sample_weight=np.ones(60))
    call = seen[4]
    assert isinstance(call, sklearn_internals.FitCall)
    assert call.function.__wrapped__ is sklearn_internals.fit_and_score
    assert (call.candidate, call.fold_and_count) == ({"max_depth": 2}, (1, 3))
    assert [len(rows) for rows in call.split] == [40, 20]
    assert (list(call.metadata[0]), call.scores_training_rows) == (["sample_weight"], False)
    assert call.scorer(search.best_estimator_, X, y) == search.score(X, y)
    results = sklearn_internals.cv_results(search, [call.candidate], 3, run(seen[3:]))
    assert results["mean_test_score"][0] == search.cv_results_["mean_test_score"][1]
    assert not sklearn_internals.has_callbacks(search)
    if hasattr(search, "set_callbacks"):
        from sklearn.callback import ProgressBar

        assert sklearn_internals.has_callbacks(search.set_callbacks(ProgressBar()))
        assert call.callback_options["caller"] is search


def test_what_the_functions_pass_to_each_fit():
    seen = []

    def run(calls):
        seen[:] = calls
        return [call.function(*call.arguments, **call.options) for call in seen]

    with joblib_fits.fits_run_by(run):
        scores = model_selection.cross_val_score(SVC(), X, y, cv=3)
    assert list(scores) == list(model_selection.cross_val_score(SVC(), X, y, cv=3))
    assert [len(rows) for rows in seen[2].split] == [40, 20]
    assert not sklearn_internals.has_several_metrics(seen[2].scorer)
    assert sklearn_internals.has_several_metrics(check_scoring(SVC(), ["f1", "accuracy"]))

    with joblib_fits.fits_run_by(run):
        model_selection.cross_val_predict(SVC(), X, y, params={"sample_weight": np.ones(60)})
    call = sklearn_internals.as_fit_call(seen[4], "a scorer")
    assert [len(rows) for rows in call.split] == [48, 12]
    assert (list(call.metadata[0]), call.scorer) == (["sample_weight"], "a scorer")


def test_a_folds_rows_and_columns_of_predictions():
    rows = sklearn_internals.rows_to_predict(SVC(kernel="precomputed"), X @ X.T, [0, 1, 2], [5])
    np.testing.assert_allclose(rows, X[5:6] @ X[:3].T)
    with pytest.warns(RuntimeWarning, match="Number of classes"):
        wider = sklearn_internals.with_every_class(
            np.array([0, 2]), np.array([[0.25, 0.75]]), 3, "predict_proba"
        )
    assert wider.tolist() == [[0.25, 0, 0.75]]


def test_leaving_out_extension_modules_loses_no_thread_pool():
    assert thread_pools().info() == threadpool_info()


def test_rows_are_counted_and_taken_from_parameters():
    assert sklearn_internals.count_rows(sparse.csr_matrix(X)) == 60
    taken = sklearn_internals.params_of_rows(X, {"weights": np.arange(60), "flag": 1}, [3, 5])
    assert (list(taken["weights"]), taken["flag"]) == ([3, 5], 1)


def test_kinds_of_scorer():
    own = make_scorer(lambda truth, predicted: 1 / 0)
    model = DecisionTreeClassifier().fit(X, y)
    several = check_scoring(model, {"own": own}, raise_exc=False)
    assert [sklearn_internals.is_from_make_scorer(it) for it in (own, several)] == [True, False]
    assert [sklearn_internals.is_multimetric(it) for it in (own, several)] == [False, True]
    with pytest.raises(ZeroDivisionError):
        sklearn_internals.strict_scorer(several)(model, X, y)
    assert "ZeroDivisionError" in several(model, X, y)["own"]


def test_trees_that_are_made_quickly_are_the_same():
    quick, usual = (RandomForestClassifier(5, random_state=0) for _ in range(2))
    with sklearn_internals.trees_made_quickly(quick):
        quick.fit(X, y)
    assert np.array_equal(quick.predict_proba(X), usual.fit(X, y).predict_proba(X))


def test_a_trial_that_has_run_is_finished_by_optunas_own_loop():
    study, told = optuna.create_study(), []
    optuna_internals.enter_loop(study)
    trial = optuna_internals.begin_trial(study)
    with optuna_internals.heartbeat(study, trial):
        study.stop()
    optuna_internals.finish_trial(study, trial, lambda: 3, callbacks=[lambda _, t: told.append(t)])
    assert ([own.value for own in told], len(study.trials)) == ([3], 1)
    assert (optuna_internals.is_stopped(study), "ask" in vars(study)) == (True, False)
    with pytest.raises(RuntimeError, match="Nested"):
        study.optimize(lambda _: 0, 1)
    optuna_internals.leave_loop(study)
    study.optimize(lambda _: 0, 1)
    bar = optuna_internals.ProgressBar(False, 2, None)
    bar.update(1.0, study)
    bar.close()


@pytest.mark.parametrize("sampler", ["RandomSampler", "TPESampler", "NSGAIISampler"])
def test_a_trials_own_generators_make_its_draws_independent_of_the_others(sampler):
    def draws(order):
        study = optuna.create_study(sampler=getattr(optuna.samplers, sampler)(seed=0))
        trials = [(study.ask(), optuna_internals.OwnGenerators(study.sampler)) for _ in order]
        for trial, generators in (trials[number] for number in order):
            with generators.in_use():
                trial.suggest_float("x", 0, 1)
        return [trial.params["x"] for trial, _ in trials]

    assert draws([0, 1, 2]) == draws([2, 0, 1])
    assert len(set(draws([0, 1, 2]))) == 3


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_an_svm_gets_its_kernel_back(form):
    svm = SVC(kernel="precomputed").fit(rbf_kernel(X, gamma=0.3), y)
    sklearn_internals.restore_kernel(svm, form(X), "rbf", 0.3)
    expected = SVC(gamma=0.3).fit(X, y).decision_function(X)
    np.testing.assert_allclose(svm.decision_function(form(X)), expected, atol=1e-6)


@pytest.fixture(scope="module")
def client():
    """The scheduler and the workers are in this process, where the tests can reach them."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    options |= {"scheduler_kwargs": {"dashboard": False}, "memory_limit": "20GB"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=3, processes=False, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_what_is_read_of_a_scheduler(client):
    scheduler, addresses = client.cluster.scheduler, set(client.nthreads())
    assert [dask_internals.has_joined(scheduler, name) for name in (1, "none")] == [True, False]
    assert dask_internals.count_running(scheduler) == 2
    assert client.sync(dask_internals.unpaused_workers, client) == addresses
    assert asyncio.run(dask_internals.server_type(scheduler.address, Security(), 5)) == "Scheduler"


def test_a_schedulers_pages(client):
    scheduler, (address, _) = client.cluster.scheduler, client.nthreads()
    assert dask_internals.http_server(scheduler).request_callback is dask_internals.http_pages(
        scheduler
    )
    client.run_on_scheduler(lambda dask_scheduler: dask_internals.add_charts(dask_scheduler))
    assert len(dask_internals.http_pages(scheduler).applications) == 1
    dask_internals.forget_services(scheduler, address)
    assert client.scheduler_info()["workers"][address]["services"] == {}


def test_what_is_read_of_a_worker(client):
    first, second = client.cluster.workers.values()
    assert dask_internals.thread_count(first) == 3
    assert 0 < dask_internals.memory_limit_bytes(first) <= 20 * 10**9
    assert dask_internals.extensions(first) is dask_internals.extensions(first)
    (placed,) = client.scatter(["text"], workers=[first.address])
    assert [dask_internals.holds_key(own, placed.key) for own in (first, second)] == [True, False]
    assert list(client.sync(dask_internals.fetch, second, first.address, placed.key)) == [
        placed.key
    ]
    placed.release()
    eventually(lambda: not dask_internals.holds_key(first, placed.key))

    client.run(lambda dask_worker: dask_internals.slow_heartbeat(dask_worker))
    assert not first.periodic_callbacks["heartbeat"].is_running()


def test_a_tls_connection_finds_the_certificates_loaded(monkeypatch):
    async def open_and_close():
        SSLIOStream(socket.socket()).close()

    dask_internals.load_certificates()
    monkeypatch.setattr(ssl.SSLContext, "load_default_certs", lambda *_: pytest.fail("loaded"))
    asyncio.run(open_and_close())


def test_waiting_tasks_raise_an_adaptive_clusters_target(client):
    """`Demand` needs `dask_internals.set_task_seconds`, or each would count as 0.5 s."""

    def target():
        return client.sync(client.scheduler.adaptive_target, target_duration="10m")

    demand = ClusterClient(client).demand
    eventually(lambda: demand.request_threads(60, seconds_each=300) or target() == 10)
    demand.withdraw()
    eventually(lambda: target() == 0)


def test_gradient_boostings_loss():
    model = GradientBoostingClassifier(n_estimators=3).fit(X, y)
    loss = sklearn_internals.boosting_loss(model, y, model.decision_function(X), np.ones(60))
    assert loss == pytest.approx(model.train_score_[-1])


def test_lightgbms_table_of_aliases():
    strategy = LightgbmStrategy()
    assert strategy.rounds_params(LGBMClassifier(max_iter=5)) == ["max_iter", "n_estimators"]
