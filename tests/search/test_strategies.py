"""The contract of a sharing strategy. Every strategy passes these tests, on the real library."""

import logging
import pickle
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from sklearn import model_selection
from sklearn.base import clone
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.metrics import check_scoring
from sklearn.pipeline import Pipeline
from support.strategies import EXAMPLES
from support.sweeping import without_workers

import throughput
from throughput.search.cross_validation import Arrays, CrossValidation, Scoring
from throughput.search.sharing.planner import all_strategies
from throughput.search.tasks import Cancelled

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(120, 4))
SIGNAL = X[:, 0] + X[:, 1] * X[:, 2] + RANDOM.normal(size=120) / 2
TARGETS = {"classifier": np.digitize(SIGNAL, [-0.5, 0.5]), "regressor": SIGNAL}

each_example = pytest.mark.parametrize(
    ("name", "role"), [(name, role) for name in EXAMPLES for role in TARGETS]
)


def scores_of(home, estimator, grid, y, fit_params=None, **options):
    search = home.GridSearchCV(estimator, grid, cv=2, refit=False, return_train_score=True)
    results = search.set_params(**options).fit(X, y, **(fit_params or {})).cv_results_
    return {key: list(results[key]) for key in results if "_test_" in key or "_train_" in key}


def assert_shared_exactly(estimator, grid, y, fit_params=None, **options):
    """Return the tasks."""
    with without_workers() as tasks, patch.object(logging.getLogger("throughput"), "debug") as log:
        ours = scores_of(throughput, estimator, grid, y, fit_params, layout="1x1", **options)
    assert not log.called, "it fell back on plain fits"
    assert ours == scores_of(model_selection, estimator, grid, y, fit_params, **options)
    return tasks


def one_task(estimator, y, candidates):
    folds = Arrays(X, y, [(np.arange(80), np.arange(80, 120))], {}, {})
    trainer = CrossValidation(estimator, folds, Scoring(check_scoring(estimator), "raise", True))
    (task,) = trainer.planner().tasks(dict(enumerate(candidates)), [0])
    return pickle.loads(pickle.dumps((trainer, task)))


def test_every_strategy_has_examples():
    assert {strategy.name for strategy in all_strategies()} == EXAMPLES.keys()


@each_example
@pytest.mark.parametrize("weighted", [False, True])
def test_scores_equal_scikit_learns_from_fewer_fits(name, role, weighted):
    example, weights = EXAMPLES[name], {"sample_weight": 1 + np.arange(120) % 3} if weighted else {}
    scoring = {"classifier": ["accuracy", "neg_log_loss"], "regressor": None}[role]
    grid = {example.shared: [5, 2, 9], example.other: [2, 3]}
    tasks = assert_shared_exactly(
        getattr(example, role), grid, TARGETS[role], weights, scoring=scoring
    )
    assert [(task.sharing.strategy, len(task.candidates)) for task in tasks] == [(name, 3)] * 4


@each_example
def test_a_pipelines_other_steps_keep_candidates_apart(name, role):
    example = EXAMPLES[name]
    pipeline = Pipeline([("pick", SelectKBest(f_regression)), ("model", getattr(example, role))])
    grid = {f"model__{example.shared}": [2, 5], "pick__k": [1, 3]}
    tasks = assert_shared_exactly(pipeline, grid, TARGETS[role])
    assert [len(task.candidates) for task in tasks] == [2] * 4


@pytest.mark.parametrize(
    ("name", "params"),
    [(name, params) for name, example in EXAMPLES.items() for params in example.refused],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_what_it_refuses_gets_plain_fits_and_a_reason_that_names_it(name, params, caplog):
    example = EXAMPLES[name]
    estimator = clone(example.regressor).set_params(**params)
    with caplog.at_level(logging.INFO, "throughput"):
        tasks = assert_shared_exactly(estimator, {example.shared: [20, 25]}, SIGNAL)
    assert [task.sharing for task in tasks] == [None] * 4
    assert f"No work is shared for 2 candidates, because {next(iter(params))} " in caplog.text


@each_example
def test_a_subclass_gets_plain_fits(name, role):
    example = EXAMPLES[name]
    estimator = clone(getattr(example, role))
    estimator.__class__ = type(type(estimator).__name__, (type(estimator),), {})
    tasks = assert_shared_exactly(estimator, {example.shared: [2, 3]}, TARGETS[role])
    assert [task.sharing for task in tasks] == [None] * 4


@each_example
def test_a_fit_can_be_cancelled_midway(name, role):
    example, answers = EXAMPLES[name], iter([False, False, True])
    candidates = [{example.shared: count} for count in (10**6, 10**7)]
    trainer, task = one_task(getattr(example, role), TARGETS[role], candidates)
    with pytest.raises(Cancelled):
        trainer.train(task, answers.__next__)


@each_example
def test_only_the_candidates_that_pass_the_timeout_fail(name, role):
    example = EXAMPLES[name]
    candidates = [{example.shared: count} for count in (10**7, 2)]
    trainer, task = one_task(getattr(example, role), TARGETS[role], candidates)
    trainer.timeout_seconds = 0.5
    errors = [result.record.error for result in trainer.train(task, lambda: False)]
    assert errors == ["it ran past its timeout", None]


def test_no_strategy_imports_a_library_before_it_is_needed():
    code = (
        "import sys\nfrom throughput.search.sharing.planner import all_strategies\n"
        "all_strategies()\nprint({'xgboost', 'lightgbm', 'sklearn.ensemble'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_only_its_strategy_knows_of_xgboost():
    folder = Path(throughput.__file__).parent / "search"
    naming = [path for path in folder.rglob("*.py") if re.search("(?i)xgb", path.read_text())]
    assert {path.parent for path in naming} == {folder / "sharing/xgboost"}
