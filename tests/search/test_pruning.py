"""Pruning and time budgets: the sources on tables of scores, and the classes on real fits."""

import math
import random
import time
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from scipy.stats import loguniform, randint
from sklearn import model_selection
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.datasets import make_classification
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.exceptions import FitFailedWarning
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from support.running import two_cpus
from support.sharing import seeded
from xgboost import XGBClassifier

import throughput
from throughput.records.run import Fitted
from throughput.search.engine.sources.in_stages import InStages
from throughput.search.engine.sources.on_time import OnTime
from throughput.search.engine.sources.race import race
from throughput.search.engine.sources.scoreboard import Scoreboard, Screens
from throughput.search.engine.tasks import FitResult, FitTask
from throughput.search.training.screens import screens_for, typical_fold

X, y = make_classification(400, 10, n_informative=6, random_state=0)


class Table:
    """A search whose scores are known. Each fit takes as many seconds as its cost."""

    def __init__(self, scores, screens=None, costs=None):
        self.scores, self.screens, self.now = np.asarray(scores, float), screens, 0.0
        self.count, folds = self.scores.shape
        self.costs = np.ones(self.count) if costs is None else costs
        screening = None if screens is None else Screens([{}] * self.count, 0)
        self.board = Scoreboard(self.plan, [{}] * self.count, folds, 0, screening)

    def plan(self, candidates, folds, done):
        pairs = ((n, fold) for n in candidates for fold in folds if (n, fold) not in done)
        return [FitTask({n: {}}, fold, cost=self.cost_of(n)) for n, fold in pairs]

    def cost_of(self, number):
        return self.costs[number % self.count] / (1 if number < self.count else 4)

    def run(self, source, workers=1, seed=0):
        """Return the pairs that were stored. Results come back in an order that `seed` sets."""
        running, trained, order = [], [], random.Random(seed)
        source.workers = workers
        while True:
            while len(running) < workers and (task := source.ask(None)):
                running.append(task)
            if not running:
                return trained
            task = running.pop(order.randrange(len(running)))
            (n,), self.now = task.candidates, self.now + task.cost / workers
            score = self.scores[n, task.fold] if n < self.count else self.screens[n - self.count]
            results = {"test_score": None if math.isnan(score) else score, "fit_time": task.cost}
            stored = source.take(FitResult(Fitted(n, task.fold, task.cost, results)))
            trained += [(own.record.candidate, own.record.fold) for own in stored]
            cancelled = source.cancelled()
            running = [task for task in running if task not in cancelled]

    def run_by_the_clock(self, source, ready_at, seconds):
        """Run until the source is done. Each worker joins at its own time, and fits take `seconds`.

        That is a table, by candidate and fold, that the source does not know.
        """
        source.workers = len(ready_at)
        held, running = source.ask(None), {}  # As the engine does, to see if there is any work.
        while held or running:
            assert self.now < 1000, "it waits for a fit that never ends"
            for worker, (task, end) in list(running.items()):
                if end <= self.now:
                    (n,) = task.candidates
                    score, took = self.scores[n, task.fold], seconds[n][task.fold]
                    results = {"test_score": None if math.isnan(score) else score, "fit_time": took}
                    source.take(FitResult(Fitted(n, task.fold, took, results)))
                    del running[worker]
            cancelled = source.cancelled()
            running = {worker: own for worker, own in running.items() if own[0] not in cancelled}
            for worker in (w for w, at in enumerate(ready_at) if at <= self.now):
                if worker not in running and (task := held or source.ask(None)):
                    (n,), held = task.candidates, None
                    running[worker] = task, self.now + seconds[n][task.fold]
            self.now += 0.25

    def raced(self, workers=1, seed=0):
        return self.run(InStages(self.board, race(self.board, workers)), workers, seed)

    def finished(self):
        return [n for n in range(self.count) if self.board.is_finished(n)]


@st.composite
def tables(draw):
    random = np.random.default_rng(draw(st.integers(0, 10**6)))
    count, folds = draw(st.integers(1, 70)), draw(st.integers(1, 6))
    levels = random.normal(size=(count, 1)) * draw(st.sampled_from([0, 1]))
    scores = levels + random.normal(size=(count, folds)) * draw(st.sampled_from([0, 0.1, 1]))
    scores[random.random(scores.shape) < draw(st.sampled_from([0, 0.05, 0.5]))] = math.nan
    screens = scores[:, 0] + random.normal(size=count) if draw(st.booleans()) else None
    return scores, screens


@seeded(100)
@given(tables(), st.sampled_from([1, 2, 8, 64]))
def test_a_race_does_not_depend_on_timing_repeats_nothing_and_has_a_winner(table, workers):
    first, second = Table(*table), Table(*table)
    trained = first.raced(workers, seed=1)
    assert sorted(trained) == sorted(set(second.raced(workers, seed=2)))
    could_win = not np.isnan(first.scores).any(axis=1).all()
    assert any(not first.board.has_failed(n) for n in first.finished()) == could_win
    assert all(n in first.finished() for n in range(first.count) if first.board.has_failed(n))


@seeded(100)
@given(tables(), st.sampled_from([2, 8, 64]))
def test_training_ahead_stores_just_what_waiting_at_each_stage_would(table, workers):
    ahead, waiting = Table(*table), Table(*table)
    one_at_a_time = waiting.run(InStages(waiting.board, race(waiting.board, workers)))
    assert sorted(ahead.raced(workers)) == sorted(one_at_a_time)


def test_workers_train_ahead_while_a_stage_waits_for_its_slowest_fit():
    levels = -np.arange(64.0)
    table = Table(np.tile(levels[:, None], 5), screens=levels)
    source = InStages(table.board, race(table.board, 8))
    source.workers = 8
    screens = sorted((source.ask(None) for _ in range(64)), key=lambda task: min(task.candidates))
    for task in screens[:-1]:
        (n,) = task.candidates
        source.take(FitResult(Fitted(n, 0, 1, {"test_score": levels[n - 64]})))
    ahead = [source.ask(None) for _ in range(7)]
    assert [(*task.candidates, task.fold) for task in ahead] == [
        *((n, 1) for n in range(6)),
        (0, 2),
    ]


def test_a_clear_leader_costs_little_and_a_screen_that_misleads_widens_the_field():
    levels = -np.arange(64.0)
    scores = levels[:, None] + np.random.default_rng(0).normal(size=(64, 5)) / 100
    clear = Table(scores, screens=levels)
    assert len(clear.raced()) == 64 + 6 * 2 + 3
    assert clear.finished() == [0]

    misleading = levels / 100
    misleading[:9] = misleading[8::-1].copy()  # The best comes ninth, outside the field of six.
    misled = Table(scores, screens=misleading)
    misled.raced()
    assert 0 in misled.finished()


@seeded(100)
@given(tables(), st.booleans(), st.sampled_from([1, 4]), st.floats(0.1, 2))
def test_a_budget_is_kept_and_one_that_is_ample_trains_everything(table, prunes, workers, share):
    scores, screens = np.nan_to_num(table[0]), table[1] if prunes else None
    costs = np.random.default_rng(0).uniform(1, 3, len(scores))
    own, folds = Table(scores, screens, costs), scores.shape[1]
    budget = 6 * folds + 20 + share * folds * costs.sum() / workers
    stages = race(own.board, workers) if prunes else None
    trained = own.run(OnTime(own.board, stages, budget, 1.5, lambda: own.now), workers)
    best = max(own.finished(), key=own.board.mean)
    assert len(trained) == len(set(trained))
    assert own.now + 1.5 * costs[best] <= budget + 3 / workers
    if share > 1.2 and not prunes:
        assert len(own.finished()) == len(scores)


def test_a_short_budget_tries_the_cheap_first_and_finishes_the_best_of_those():
    scores = np.tile(np.arange(40.0)[:, None], 5)
    own = Table(scores, costs=np.where(np.arange(40) < 20, 1, 30))
    own.run(OnTime(own.board, None, 39, 1, lambda: own.now))
    assert own.finished() == [16, 17, 18, 19]


def test_a_budget_that_is_too_short_still_gives_one_candidate():
    own = Table(np.ones((9, 3)))
    own.run(OnTime(own.board, None, 0.1, 1, lambda: own.now))
    assert len(own.finished()) == 1


@seeded(200)
@given(
    st.lists(st.sampled_from([1, math.inf]), min_size=1, max_size=8),
    st.lists(st.integers(0, 40), min_size=1, max_size=4),
    st.integers(2, 5),
    st.booleans(),
)
def test_endless_fits_do_not_hold_up_a_quick_candidate(others, ready_at, folds, prunes):
    own, budget = Table(np.ones((1 + len(others), folds))), 30
    source = OnTime(own.board, race(own.board, 1) if prunes else None, budget, 1, lambda: own.now)
    own.run_by_the_clock(source, ready_at, [[seconds] * folds for seconds in [1, *others]])
    assert own.finished()
    assert own.now <= max(budget, min(ready_at) + folds + 1) + 1


def test_a_spare_worker_finishes_another_candidate_if_a_later_fold_never_ends():
    own = Table(np.ones((2, 2)))
    source = OnTime(own.board, None, 3, 1, lambda: own.now)
    own.run_by_the_clock(source, [0, 0], [[1, math.inf], [1.25, 1.25]])
    assert own.finished() == [1]


def test_a_stopped_candidate_has_another_turn_if_the_quick_one_fails():
    own = Table([[1, math.nan], [1, 1]])
    own.run_by_the_clock(OnTime(own.board, None, 10, 1, lambda: own.now), [0], [[1, 1], [20, 20]])
    assert own.board.mean(1) == 1
    assert own.board.is_finished(1)


def test_each_kind_of_estimator_has_its_screen():
    def screen(model, params=None):
        screens = screens_for(model, [params or {}], [(range(100), range(10))] * 3)
        return screens and (screens.candidates[0], screens.fold)

    assert screen(XGBClassifier()) == ({"n_estimators": 25, "learning_rate": 0.5}, 0)
    boosted = Pipeline([("scale", StandardScaler()), ("h", HistGradientBoostingClassifier())])
    assert screen(boosted, {"h__max_iter": 400}) == (
        {"h__max_iter": 100, "h__learning_rate": 0.4},
        0,
    )
    assert screen(LGBMClassifier(boosting_type="dart")) is None
    assert screen(RandomForestClassifier(500)) == ({"n_estimators": 30}, 0)
    assert screen(SVC()) is None
    assert typical_fold(list(model_selection.TimeSeriesSplit(5).split(X))) == 2


RATES = {"learning_rate": loguniform(0.01, 0.3), "n_estimators": randint(20, 60)}
SEARCHES = {
    "xgboost": (XGBClassifier(max_depth=2), RATES, None),
    "xgboost on workers": (XGBClassifier(max_depth=2), RATES, "2x1"),
    "lightgbm": (LGBMClassifier(verbose=-1, num_leaves=4, n_jobs=1), RATES, None),
    "svm": (
        Pipeline([("scale", StandardScaler()), ("svm", SVC())]),
        {"svm__C": loguniform(0.01, 100), "svm__gamma": loguniform(0.001, 1)},
        None,
    ),
    "tree": (DecisionTreeClassifier(random_state=0), {"min_samples_leaf": randint(1, 90)}, None),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SEARCHES)
def test_pruned_rows_rank_last_and_every_score_is_the_full_searchs(name):
    model, space, layout = SEARCHES[name]
    options = {"n_iter": 16, "cv": 4, "random_state": 0, "refit": "auc"}
    options["scoring"] = {"accuracy": "accuracy", "auc": "roc_auc"}
    full = model_selection.RandomizedSearchCV(model, space, **options).fit(X, y)
    search = throughput.RandomizedSearchCV(model, space, prune=True, layout=layout, **options)
    ours, theirs = search.fit(X, y).cv_results_, full.cv_results_
    pruned = ours["pruned"]
    assert 10 <= pruned.sum() < 16
    assert np.array_equal(np.isnan(ours["mean_test_auc"]), pruned)
    assert ours["rank_test_auc"][pruned].min() > ours["rank_test_auc"][~pruned].max()
    for key in (key for key in theirs if key.startswith("split")):
        known = ~np.isnan(ours[key])
        np.testing.assert_allclose(ours[key][known], theirs[key][known], atol=1e-9)
    assert search.best_score_ > np.median(theirs["mean_test_auc"])
    assert search.sharing_.fits == 64


def test_a_candidate_that_fails_is_reported_as_failed_and_not_as_pruned():
    grid = {"max_depth": [-5, 1, 2, 3], "learning_rate": [0.1, 0.2, 0.3]}
    search = throughput.GridSearchCV(XGBClassifier(n_estimators=20), grid, cv=3, prune=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = search.fit(X, y).cv_results_
    assert not results["pruned"][results["param_max_depth"] == -5].any()
    (failures,) = (str(own.message) for own in caught if own.category is FitFailedWarning)
    assert "9 fits failed" in failures


@pytest.mark.slow
@two_cpus
@pytest.mark.parametrize("layout", [None, "1x1"])
def test_a_budget_stops_fits_that_would_run_for_ever(layout):
    class Slow(RegressorMixin, BaseEstimator):
        def __init__(self, seconds=0):
            self.seconds = seconds

        def fit(self, X, y):
            time.sleep(self.seconds)
            return self

        def predict(self, X):
            return np.zeros(len(X))

    grid = {"seconds": [0, 100]}
    search = throughput.GridSearchCV(Slow(), grid, cv=2, time_budget="3s", layout=layout)
    assert search.fit(X, y).best_params_ == {"seconds": 0}
    assert list(search.cv_results_["rank_test_score"]) == [1, 2]
    assert search.sharing_.saved == {"the time ran out": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prune": "yes"}, "prune: 'yes' is not True or False"),
        ({"prune": True, "scoring": ["accuracy", "f1"], "refit": False}, "name the one to follow"),
        ({"time_budget": "soon"}, "time_budget: "),
        ({"time_budget": 0}, "above zero"),
        ({"cache": True}, "is not a folder's path"),
        ({"early_stopping_rounds": 0.5}, "not a whole number"),
        ({"early_stopping_rounds": 5}, "this is for boosted models"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(throughput.InputError, match=message):
        throughput.GridSearchCV(DecisionTreeClassifier(), {}, **options).fit(X, y)


def test_a_rule_for_the_refit_may_not_choose_a_pruned_candidate():
    grid = {"min_samples_leaf": [150, *range(1, 12)]}
    options = {"prune": True, "refit": lambda results: int(np.argmax(results["mean_test_score"]))}
    with pytest.raises(throughput.InputError, match="a candidate that was not finished"):
        throughput.GridSearchCV(DecisionTreeClassifier(), grid, n_jobs=1, **options).fit(X, y)


def test_pruning_does_not_guess_which_of_a_scorers_metrics_to_follow():
    def scorer(model, X, y):
        return {"depth": model.get_depth(), "accuracy": model.score(X, y)}

    def best(results):
        return np.nanargmax(results["mean_test_accuracy"])

    grid = {"max_depth": list(range(1, 9))}
    options = {"scoring": scorer, "refit": best, "prune": True, "n_jobs": 1}
    search = throughput.GridSearchCV(DecisionTreeClassifier(), grid, **options)
    with pytest.raises(throughput.InputError, match="name the one to follow"):
        search.fit(*make_classification(100, random_state=0))
