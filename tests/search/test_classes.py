"""The search classes and `cluster`, on real workers."""

import os
import pickle

import dask
import joblib
import numpy as np
import pandas as pd
import psutil
import pytest
import sklearn
from scipy.stats import loguniform
from sklearn import model_selection
from sklearn.base import clone, is_classifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import FitFailedWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import make_scorer, mean_absolute_error
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC
from support.running import two_cpus
from xgboost import XGBClassifier

import throughput

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(150, 4)), columns=list("abcd"))
y = (X.a + RANDOM.normal(size=150) > 0).astype(int)
WEIGHTS, GROUPS = RANDOM.random(150) + 0.1, np.arange(150) % 7


def both(name, *arguments, data=(X, y), fit=None, layout=None, **options):
    searches = [
        getattr(home, name)(*arguments, **options) for home in (throughput, model_selection)
    ]
    searches[0].set_params(layout=layout)
    ours, theirs = (clone(search).fit(*data, **(fit or {})) for search in searches)
    assert list(ours.cv_results_) == list(theirs.cv_results_)
    for key, expected in theirs.cv_results_.items():
        if "_test_" in key or "_train_" in key:
            np.testing.assert_allclose(ours.cv_results_[key], expected, rtol=0, atol=1e-9)
        elif key.startswith("param"):
            assert repr(ours.cv_results_[key]) == repr(expected)
    fitted = [{name for name in vars(search) if name.endswith("_")} for search in (ours, theirs)]
    assert fitted[0] == fitted[1] | {"layout_", "sharing_"}
    for name in ("best_index_", "best_score_", "n_splits_", "multimetric_"):
        assert getattr(ours, name, None) == pytest.approx(getattr(theirs, name, None))
    return ours, theirs


@pytest.mark.parametrize("layout", [None, "2x1"], ids=["as it chooses", "with a layout"])
def test_xgboost_with_groups_weights_and_several_scorers(layout):
    environment = dict(os.environ)
    ours, theirs = both(
        "GridSearchCV",
        XGBClassifier(n_jobs=1),
        {"max_depth": [2, 3], "n_estimators": [3, 8]},
        cv=model_selection.GroupKFold(3),
        scoring={"auc": "roc_auc", "hits": "accuracy"},
        refit="auc",
        return_train_score=True,
        layout=layout,
        fit={"groups": GROUPS, "sample_weight": WEIGHTS},
    )
    assert dict(os.environ) == environment
    copy = pickle.loads(pickle.dumps(ours))
    assert (copy.sharing_, copy.sharing_.trained) == (ours.sharing_, 6)
    assert np.array_equal(copy.predict_proba(X), theirs.predict_proba(X))
    assert (copy.score(X, y), copy.best_params_) == (theirs.score(X, y), theirs.best_params_)
    assert (is_classifier(copy), list(copy.classes_), copy.n_features_in_) == (True, [0, 1], 4)


def test_a_pipeline_with_local_code_swapped_steps_and_a_failing_candidate():
    pipeline = Pipeline([("scale", FunctionTransformer(lambda X: X * 2)), ("model", Ridge())])
    grid = [
        {"model": [LogisticRegression()], "model__C": [0.01, 1, -1]},
        {"model": [SVC()], "scale": [StandardScaler(), "passthrough"], "model__kernel": ["linear"]},
    ]
    with pytest.warns((FitFailedWarning, UserWarning)) as caught:
        both("GridSearchCV", pipeline, grid, cv=3, scoring="accuracy", n_jobs=1)
    messages = [str(warning.message) for warning in caught if warning.category is FitFailedWarning]
    assert "3 fits failed out of a total of 15" in messages[0]
    assert "The 'C' parameter of LogisticRegression" in messages[0]


def test_a_random_search_with_routed_metadata_and_a_refit_rule():
    with sklearn.config_context(enable_metadata_routing=True):
        scorer = make_scorer(mean_absolute_error).set_score_request(sample_weight="late")
        ours, _ = both(
            "RandomizedSearchCV",
            Ridge().set_fit_request(sample_weight=True),
            {"alpha": loguniform(0.1, 100)},
            n_iter=4,
            random_state=3,
            scoring=scorer,
            cv=model_selection.GroupKFold(2),
            refit=lambda results: 2,
            fit={"groups": GROUPS, "sample_weight": WEIGHTS, "late": WEIGHTS[::-1]},
        )
    assert ours.best_estimator_.alpha == ours.cv_results_["params"][2]["alpha"]


@two_cpus
@pytest.mark.parametrize(("own", "threads"), [(None, 2), (1, 1)])
def test_a_forest_is_refitted_on_the_searchs_cpus_and_is_the_same(own, threads, monkeypatch):
    lent, fit = [], RandomForestClassifier.fit
    forest = RandomForestClassifier(8, random_state=0, n_jobs=own)
    pipeline = Pipeline([("scale", StandardScaler()), ("forest", forest)])
    search = throughput.GridSearchCV(pipeline, {"forest__max_depth": [3]}, cv=2, layout="2x1")
    expected = clone(pipeline).set_params(forest__max_depth=3).fit(X, y).predict_proba(X)
    monkeypatch.setattr(
        RandomForestClassifier,
        "fit",
        lambda self, *data: lent.append(joblib.effective_n_jobs(self.n_jobs)) or fit(self, *data),
    )
    assert np.array_equal(search.fit(X, y).predict_proba(X), expected)
    assert (lent, search.best_estimator_[-1].n_jobs) == ([threads], own)
    assert joblib.effective_n_jobs(None) == 1


def test_error_score_raise_gives_the_fits_own_exception():
    search = throughput.GridSearchCV(Ridge(), {"alpha": [1, -1]}, error_score="raise", layout="1x1")
    with pytest.raises(ValueError, match="The 'alpha' parameter of Ridge") as raised:
        search.fit(X, y)
    assert raised.type.__name__ == "InvalidParameterError"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"param_grid": {"alhpa": [1]}}, "Invalid parameter 'alhpa'"),
        ({"scoring": ["r2", "neg_max_error"]}, "the parameter refit must be set"),
        ({"error_score": "skip"}, "The 'error_score' parameter"),
        ({"layout": "64x1@64gpu"}, "needs more GPUs"),
    ],
)
def test_a_mistake_is_refused_before_any_worker_starts(options, message, monkeypatch):
    monkeypatch.setattr("throughput.search.engine.backends.pool.WorkerProcess", None)
    with pytest.raises(ValueError, match=message):
        throughput.GridSearchCV(Ridge(), **{"param_grid": {"alpha": [1]}} | options).fit(X, y)


@pytest.mark.slow
@two_cpus
def test_a_cluster_serves_dask_joblib_and_optuna_and_replaces_a_dead_worker():
    import optuna

    def place(_=None):
        import os

        return tuple(os.sched_getaffinity(0)), os.environ["OMP_NUM_THREADS"]

    before = dask.config.get("scheduler", None), psutil.Process().children()
    with throughput.cluster("2x1") as client:
        places = set(client.run(place).values())
        assert sorted((len(cpus), threads) for cpus, threads in places) == [(1, "1"), (1, "1")]
        with joblib.parallel_config(backend="dask"):
            assert set(joblib.Parallel()(joblib.delayed(place)(n) for n in range(6))) <= places

        def objective(trial):
            return client.submit(abs, trial.suggest_int("x", -9, 9)).result()

        study = optuna.create_study()
        study.optimize(objective, n_trials=6, n_jobs=2)
        assert [trial.value for trial in study.trials] == [abs(t.params["x"]) for t in study.trials]

        victim = psutil.Process(next(iter(client.run(os.getpid).values())))
        victim.kill()
        victim.wait(30)
        client.wait_for_workers(2, timeout=300)
        assert set(client.run(place).values()) == places
    assert (dask.config.get("scheduler", None), psutil.Process().children()) == before


def test_one_generator_for_the_model_the_samples_and_the_folds_is_drawn_from_in_order():
    def search(home):
        random = np.random.RandomState(0)
        model = XGBClassifier(n_jobs=1, n_estimators=5, subsample=0.5, random_state=random)
        folds = model_selection.KFold(2, shuffle=True, random_state=random)
        options = {"n_iter": 3, "cv": folds, "random_state": random, "scoring": "neg_log_loss"}
        rates = {"learning_rate": loguniform(0.1, 1)}
        return home.RandomizedSearchCV(model, rates, **options).fit(X, y)

    ours, theirs = search(throughput), search(model_selection)
    for key in ("params", "split0_test_score", "split1_test_score"):
        assert list(ours.cv_results_[key]) == list(theirs.cv_results_[key])
    assert np.array_equal(ours.predict_proba(X), theirs.predict_proba(X))
