"""A forest's first n trees give scikit-learn's scores, and a search keeps its usual processes."""

import threading
import warnings
from contextlib import nullcontext

import joblib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy import sparse
from sklearn import ensemble, model_selection
from sklearn.metrics import check_scoring, make_scorer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, TargetEncoder
from support.sharing import seeded
from support.sweeping import sklearn, swept, without_workers

import throughput
from throughput.search.training.cross_validation import Arrays, CrossValidation, Scoring
from throughput.search.training.sharing import forests
from throughput.search.training.sharing.planner import SearchFacts, TaskPlanner, all_strategies

RANDOM = np.random.default_rng(0)
X = np.where(RANDOM.random((90, 4)) < 0.2, 0, RANDOM.normal(size=(90, 4)))
SIGNAL = X[:, 0] + RANDOM.normal(size=90) / 2
LABELS = np.array(["low", "middle", "high"])[np.digitize(SIGNAL, [-0.8, 0.5])]
FORMS = {
    "dense": X,
    "gaps": np.where(X == 0, np.nan, X),
    "sparse": sparse.csr_matrix(X),
    "frame": pd.DataFrame(X, columns=list("abcd"), index=np.arange(90)[::-1]),
    "lists": X.tolist(),
}
# A parameter that is added to the allow-list fails a test until it has values here.
VALUES = {
    **dict.fromkeys(
        ["max_depth", "max_leaf_nodes", "min_samples_split", "min_samples_leaf"], (2, 5)
    ),
    **dict.fromkeys(
        ["ccp_alpha", "min_weight_fraction_leaf", "min_impurity_decrease"], (0.0, 0.05)
    ),
    **dict.fromkeys(["max_features", "max_samples"], (0.5, 3)),
    **dict.fromkeys(["bootstrap", "warm_start"], (False, True)),
    "criterion": ["gini", "entropy"],
    "class_weight": ["balanced", "balanced_subsample", {False: 1, True: 4}],
    "monotonic_cst": [[1, 0, 0, 0]],
    "n_jobs": [None, 1],
    "random_state": [1, 2],
}


def assert_same(estimator, grid, X, y, fit_params=None, **options):
    """Return the sizes of the tasks."""
    options |= {"cv": 2, "refit": False, "error_score": "raise"}
    ours = throughput.GridSearchCV(estimator, grid, layout="1x1", **options)
    theirs = model_selection.GridSearchCV(estimator, grid, **options)
    with (
        without_workers() as tasks,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        results = ours.fit(X, y, **(fit_params or {})).cv_results_
    assert not [warning for warning in caught if "warm_start" in str(warning.message)]
    for key, expected in theirs.fit(X, y, **(fit_params or {})).cv_results_.items():
        if "_test_" in key or "_train_" in key:
            np.testing.assert_array_equal(results[key], expected, key)
    return {len(task.candidates) for task in tasks}


@seeded(25)
@given(
    kind=st.sampled_from(forests.FORESTS),
    form=st.sampled_from(sorted(FORMS)),
    sizes=st.lists(st.integers(1, 20), min_size=2, max_size=3),
    seed=st.integers(0, 1000),
    weighted=st.booleans(),
    train_scores=st.booleans(),
)
def test_every_score_equals_scikit_learns(kind, form, sizes, seed, weighted, train_scores):
    is_classifier = kind.endswith("Classifier")
    scoring = ["f1_macro", "neg_log_loss", "roc_auc_ovr"] if is_classifier else None
    assert {len(sizes)} == assert_same(
        getattr(ensemble, kind)(random_state=seed, max_depth=3),
        {"n_estimators": sizes},
        FORMS[form],
        LABELS if is_classifier else SIGNAL,
        {"sample_weight": 1 + np.arange(90) % 3} if weighted else {},
        scoring=scoring,
        return_train_score=train_scores,
    )


@pytest.mark.parametrize("name", sorted(forests.TREE_PARAMS))
def test_each_parameter_on_the_allow_list_is_shared_exactly(name):
    grid = {name: VALUES[name], "n_estimators": [3, 11]}
    forest = ensemble.RandomForestClassifier(random_state=0)
    assert assert_same(forest, grid, X, SIGNAL > 0.5, scoring="neg_brier_score") == {2}


@pytest.mark.filterwarnings("ignore:`TargetEncoder.shuffle`")
def test_a_step_that_transforms_its_training_rows_differently_is_fitted_as_in_a_pipeline():
    model = make_pipeline(
        TargetEncoder(random_state=0), ensemble.RandomForestRegressor(random_state=0)
    )
    grid = {"randomforestregressor__n_estimators": [2, 4]}
    assert assert_same(model, grid, X.round(), SIGNAL, return_train_score=True) == {2}


def test_a_scorer_gets_the_method_that_it_asks_for():
    scorer = make_scorer(lambda y, logs: logs.max(), response_method=["predict_log_proba"])
    forest = ensemble.RandomForestClassifier(random_state=0, min_samples_leaf=15)
    assert assert_same(forest, {"n_estimators": [2, 4]}, X, SIGNAL > 0, scoring=scorer) == {2}


def test_a_sweep_shares_trees_too(tmp_path):
    frame = pd.DataFrame(X).assign(y=LABELS)
    forest = sklearn("ensemble.RandomForestClassifier")
    together = swept(tmp_path, frame, forest, {"n_estimators": [3, 9]}).table
    apart = [swept(tmp_path, frame, forest, {"n_estimators": [n]}).table.score[0] for n in (3, 9)]
    assert together.sort_values("param_n_estimators").score.tolist() == apart


@pytest.mark.parametrize("reason", ["n_jobs", "joblib's backend", "it can't be pickled"])
def test_a_search_that_scikit_learn_would_keep_in_this_process_shares_here(reason):
    seen, lock = [], threading.Lock() if reason == "it can't be pickled" else None

    def note(X):
        seen.append(lock)
        return X

    forest = ensemble.RandomForestRegressor(random_state=0, n_jobs=2)
    model, grid = make_pipeline(FunctionTransformer(note), forest), [2, 4, 6]
    search = throughput.GridSearchCV(model, {"randomforestregressor__n_estimators": grid}, cv=2)
    search.set_params(n_jobs=1 if reason == "n_jobs" else None, refit=False)
    with joblib.parallel_config("threading") if reason == "joblib's backend" else nullcontext():
        search.fit(X, SIGNAL)
    # Each fold's training rows and test rows pass through once, for all three candidates.
    assert (len(seen), search.layout_.id) == (4, "1x1,pin=false")


def test_workers_that_the_user_gave_joblib_get_the_fits():
    seen = []
    step = FunctionTransformer(lambda X: seen.append(threading.current_thread()) or X)
    model = make_pipeline(step, ensemble.RandomForestRegressor())
    search = throughput.GridSearchCV(model, {"randomforestregressor__n_estimators": [2, 4]}, cv=2)
    with joblib.parallel_config("threading", n_jobs=2):
        search.set_params(refit=False).fit(X, SIGNAL)
    assert (len(seen), threading.main_thread() in seen) == (8, False)


def test_numpy_integers_from_a_sampler_share_and_cost_as_plain_ones():
    space = {"max_depth": np.arange(2, 4), "n_estimators": np.array([5, 10, 20])}
    candidates = dict(enumerate(model_selection.ParameterSampler(space, 6, random_state=0)))
    planner = TaskPlanner(
        ensemble.RandomForestClassifier(), all_strategies(), SearchFacts((90,), {})
    )
    tasks = planner.tasks(candidates, [0])
    assert sorted((len(task.candidates), task.cost) for task in tasks) == [(3, 40), (3, 60)]


def test_ctrl_c_in_the_caller_starts_no_further_fit(monkeypatch):
    fits = []

    def interrupted(self, *arguments, **options):
        fits.append(self)
        raise KeyboardInterrupt

    monkeypatch.setattr(ensemble.RandomForestClassifier, "fit", interrupted)
    grid = [{"n_estimators": [2, 3]}, {"n_estimators": [50], "oob_score": [True]}]
    search = throughput.GridSearchCV(ensemble.RandomForestClassifier(), grid, n_jobs=1)
    with pytest.raises(KeyboardInterrupt):
        search.fit(X, LABELS)
    assert len(fits) == 1


def test_data_that_cannot_be_pickled_stays_in_the_caller():
    class Locked:
        def __init__(self, rows):
            self.rows, self.shape, self.lock = rows, rows.shape, threading.Lock()

        def __getitem__(self, index):
            return self.rows[index]

        def __array__(self, *arguments, **options):
            return self.rows

    model, grid = ensemble.RandomForestClassifier(3, random_state=0), {"max_depth": [2, 3]}
    ours, theirs = (
        module.GridSearchCV(model, grid).fit(Locked(X), LABELS)
        for module in (throughput, model_selection)
    )
    assert ours.best_score_ == theirs.best_score_


def test_spare_threads_change_no_score():
    forest = ensemble.RandomForestRegressor(random_state=0)
    folds = Arrays(X, SIGNAL, [(np.arange(60), np.arange(60, 90))], {}, {})
    trainer = CrossValidation(forest, folds, Scoring(check_scoring(forest), "raise", True))
    (task,) = trainer.planner().tasks({0: {"n_estimators": 40}, 1: {"n_estimators": 90}}, [0])
    alone, helped = (
        [r.scores["test_scores"] for r in trainer.train(replace(task, spare_threads=n), bool)]
        for n in (0, 3)
    )
    assert alone == helped
