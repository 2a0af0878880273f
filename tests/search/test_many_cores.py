"""What keeps many CPUs busy: refits that begin early, spare threads, and planning in blocks."""

import random

import numpy as np
import pytest
import sklearn.base
from hypothesis import given
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from msgspec.structs import replace
from sklearn import model_selection
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import check_scoring
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from support.machines import machine
from support.running import linux_only
from support.sharing import seeded, shared, table
from xgboost import XGBClassifier

import throughput
from throughput.api import search_cv
from throughput.records.run import Fitted
from throughput.search.callers.drop_in import search as drop_in
from throughput.search.engine import choice, driver
from throughput.search.engine.backends import pool
from throughput.search.engine.sources.early_refits import EarlyRefits
from throughput.search.engine.sources.in_stages import InStages
from throughput.search.engine.sources.longest_first import LongestFirst
from throughput.search.engine.sources.race import race
from throughput.search.engine.sources.scoreboard import Scoreboard
from throughput.search.engine.tasks import FitResult, FitTask
from throughput.search.training.cross_validation import Arrays, CrossValidation, Scoring
from throughput.search.training.sharing import planner


@seeded(100)
@given(st.integers(1, 8), st.integers(1, 4), st.sampled_from([2, 5, 64]), st.integers(0, 99))
def test_only_the_best_candidates_refit_is_waited_for(count, folds, workers, seed):
    scores, order = np.random.default_rng(seed).random((count, folds)), random.Random(seed)
    fits = LongestFirst(FitTask({n: {}}, fold) for n in range(count) for fold in range(folds))
    board = Scoreboard(None, [{}] * count, folds, 0)
    source = EarlyRefits(fits, board, lambda number: FitTask({number: {}}, -1))
    best = scores.mean(axis=1).argmax()
    stored = run_in_any_order(source, scores, workers, order)
    assert len(stored) == count * folds and min(own.record.fold for own in stored) == 0
    if source.best_refit or workers == 64:
        assert source.best_refit.record.candidate == best


def run_in_any_order(source, scores, workers, order):
    """Return the results to store. Once the last has come, only the best's refit may still run."""
    source.workers, running, stored, since_last = workers, [], [], []
    while True:
        while len(running) < workers and (task := source.ask(None)):
            running.append(task)
        if not running:
            break
        task = running.pop(order.randrange(len(running)))
        (n,) = task.candidates
        result = FitResult(Fitted(n, task.fold, 1, {"test_score": scores[n, task.fold]}))
        taken = source.take(result)
        stored += taken
        since_last = [] if taken else [*since_last, result]
        cancelled = source.cancelled()
        running = [task for task in running if task not in cancelled]
    assert since_last in ([], [getattr(source, "best_refit", None)])
    return stored


@seeded(60)
@given(st.integers(1, 30), st.integers(1, 5), st.sampled_from([2, 16, 200]), st.integers(0, 99))
def test_a_race_refits_its_leaders_early_and_prunes_the_same(count, folds, workers, seed):
    scores = np.random.default_rng(seed).random((count, folds))

    def plan(candidates, folds, done):
        return [
            FitTask({n: {}}, fold) for n in candidates for fold in folds if (n, fold) not in done
        ]

    def raced(refits):
        board = Scoreboard(plan, [{}] * count, folds, 0)
        board.prunes = True
        source = InStages(board, race(board, workers))
        if refits:
            source = EarlyRefits(source, board, lambda number: FitTask({number: {}}, -1))
        stored = run_in_any_order(source, scores, workers, random.Random(seed))
        return source, board, sorted((own.record.candidate, own.record.fold) for own in stored)

    source, board, fits = raced(refits=True)
    assert fits == raced(refits=False)[2]
    best = max(filter(board.is_finished, range(count)), key=board.mean)
    assert not source.best_refit or source.best_refit.record.candidate == best
    assert source.best_refit or workers < 200 or folds == 1


@linux_only
@pytest.mark.parametrize(
    ("model", "grid"),
    [
        (GradientBoostingClassifier(n_estimators=5, subsample=0.5), {"max_depth": [1, 2]}),
        (make_pipeline(PCA(3), LogisticRegression()), {"logisticregression__C": [0.01, 1]}),
        (SVC(), {"C": [0.1, 1]}),
        (XGBClassifier(n_estimators=5, n_jobs=1, subsample=0.5), {"max_depth": [1, 2]}),
        (LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1), {"max_depth": [1, 2]}),
    ],
)
def test_an_early_refit_is_the_callers_own_model_and_draws_as_that_would(model, grid, monkeypatch):
    X, y = table(0)
    y = y == "a"
    taken, take = [], drop_in.take_early_refit
    many = replace(machine(8), can_pin=False)
    monkeypatch.setattr(search_cv, "machine_and_layout", lambda *_: (many, None))
    monkeypatch.setattr(drop_in, "take_early_refit", lambda *given: taken.append(take(*given)))
    # Every worker is there before the first result, as with slower fits.
    monkeypatch.setattr(pool.PoolBackend, "start", start_all(pool.PoolBackend.start))
    monkeypatch.setattr(choice, "TINY_DATA_BYTES", 0)
    monkeypatch.setattr(driver, "fork_hazard", lambda references: None)
    np.random.seed(0)
    search = throughput.GridSearchCV(model, grid, cv=2).fit(X, y)
    next_draw = np.random.random()
    np.random.seed(0)
    own = sklearn.base.clone(model).set_params(**search.best_params_).fit(X, y)
    method = "decision_function" if hasattr(own, "decision_function") else "predict_proba"
    assert np.array_equal(getattr(search, method)(X), getattr(own, method)(X))
    assert (len(taken), next_draw) == (1, np.random.random())
    assert vars(search.best_estimator_).keys() == vars(own).keys()


def start_all(start):
    def patched(backend):
        start(backend)
        while backend._wants_a_worker():
            backend._add_worker()
        while not all(worker.is_ready for worker in backend._processes.values()):
            backend.wait(0.1)

    return patched


def test_a_neighbours_query_is_the_same_on_spare_threads():
    X, y = table(0, rows=300, task="regression", levels=8)
    model = KNeighborsRegressor()
    folds = Arrays(X, y, list(model_selection.KFold(2).split(X)), {}, {})
    trainer = CrossValidation(model, folds, Scoring(check_scoring(model), "raise", True))
    (task,) = trainer.planner().tasks({k: {"n_neighbors": k} for k in (1, 4, 9)}, [0])
    alone, with_spare = (
        [own.score() for own in trainer.train(replace(task, spare_threads=spare), bool)]
        for spare in (0, 3)
    )
    assert alone == with_spare


def test_a_search_that_is_planned_in_blocks_still_shares_its_rounds(monkeypatch):
    monkeypatch.setattr(planner, "BLOCK_CANDIDATES", 3)
    X, y = table(0)
    grid = {"max_depth": [1, 2], "n_estimators": [1, 2, 3], "subsample": [0.5, 0.7, 1.0]}
    assert shared(XGBClassifier(n_jobs=1), grid, X, y == "a").trained == 2 * 3 * 2


def test_a_large_search_clones_and_plans_only_a_little_before_its_first_fit(monkeypatch):
    calls = []

    def counting(function):
        return lambda *given, **options: calls.append(function) or function(*given, **options)

    def first_fit(*_):
        raise TimeoutError

    monkeypatch.setattr(model_selection._search, "clone", counting(sklearn.base.clone))
    monkeypatch.setattr(planner.TaskPlanner, "_plan", counting(planner.TaskPlanner._plan))
    monkeypatch.setattr(driver, "train", first_fit)
    grid = {"learning_rate": np.linspace(0.01, 1, 2000), "max_depth": range(1, 11)}
    with pytest.raises(TimeoutError):
        throughput.GridSearchCV(XGBClassifier(), grid).fit(*table(0))
    assert len(calls) < planner.BLOCK_CANDIDATES + 10
