"""The contract of a sharing strategy. Every strategy passes these tests, on the real library."""

import itertools
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.dummy import DummyRegressor
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.metrics import check_scoring
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.validation import has_fit_parameter
from support.sharing import shared
from support.strategies import EXAMPLES

import throughput
from throughput.search.engine.tasks import Cancelled
from throughput.search.training.cross_validation import Arrays, CrossValidation, Scoring
from throughput.search.training.sharing.planner import all_strategies

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(120, 4))
SIGNAL = X[:, 0] + X[:, 1] * X[:, 2] + RANDOM.normal(size=120) / 2
TARGETS = {"classifier": np.digitize(SIGNAL, [-0.5, 0.5]), "regressor": SIGNAL}

each_example = pytest.mark.parametrize(
    ("name", "role"), [(name, role) for name in EXAMPLES for role in TARGETS]
)


STRATEGIES = {strategy.name: strategy for strategy in all_strategies()}
each_that_can_stop = pytest.mark.parametrize(
    ("name", "role"),
    [(name, role) for name in EXAMPLES for role in TARGETS if STRATEGIES[name].can_stop],
)


def assert_shared(name, sharing, groups, size):
    """Each group of candidates is one fit or, where a strategy saves none, builds its data once."""
    strategy = STRATEGIES[name]
    if strategy.saves:
        assert (sharing.trained, sharing.saved) == (groups, {strategy.saves: groups * (size - 1)})
    else:
        assert sharing.reused[strategy.reuses] == groups * (size - 1)


def one_task(estimator, y, candidates):
    folds = Arrays(X, y, [(np.arange(80), np.arange(80, 120))], {}, {})
    trainer = CrossValidation(estimator, folds, Scoring(check_scoring(estimator), "raise", True))
    (task,) = trainer.planner().tasks(dict(enumerate(candidates)), [0])
    return pickle.loads(pickle.dumps((trainer, task)))


def test_every_strategy_has_examples():
    # These have test files of their own, as their parameters or their library fit no example.
    tested_apart = {"catboost", "stacking", "threshold", "voting"}
    assert STRATEGIES.keys() == EXAMPLES.keys() | tested_apart


@each_example
@pytest.mark.parametrize("weighted", [False, True])
def test_scores_equal_scikit_learns_from_less_work(name, role, weighted):
    example, model = EXAMPLES[name], getattr(EXAMPLES[name], role)
    is_weighted = weighted and has_fit_parameter(model, "sample_weight")
    weights = {"sample_weight": 1 + np.arange(120) % 3} if is_weighted else {}
    scoring = ["accuracy", "f1_macro"] if role == "classifier" and weighted else None
    grid = {example.shared: [5, 2, 9], example.other: [2, 3]}
    sharing = shared(
        model, grid, X, TARGETS[role], weights, scoring=scoring, return_train_score=True
    )
    assert_shared(name, sharing, groups=4, size=3)


@each_example
def test_a_pipelines_other_steps_keep_candidates_apart(name, role):
    example = EXAMPLES[name]
    pipeline = Pipeline([("pick", SelectKBest(f_regression)), ("model", getattr(example, role))])
    grid = {f"model__{example.shared}": [2, 5], "pick__k": [2, 3]}
    assert_shared(name, shared(pipeline, grid, X, TARGETS[role]), groups=4, size=2)


@each_example
def test_an_invalid_value_fails_only_its_own_candidate(name, role):
    example = EXAMPLES[name]
    grid = {example.shared: [2, -1, 5, "3"], example.other: [2, -2.5]}
    assert shared(getattr(example, role), grid, X, TARGETS[role], may_fail=True).fits == 16


@pytest.mark.parametrize(
    ("name", "params"),
    [(name, params) for name, example in EXAMPLES.items() for params in example.refused],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_what_it_refuses_gets_plain_fits_and_a_reason_that_names_it(name, params):
    example = EXAMPLES[name]
    estimator = clone(example.regressor).set_params(**params)
    sharing = shared(estimator, {example.shared: [20, 25]}, X, SIGNAL)
    ((reason, count),) = sharing.not_saved.items()
    assert (reason.split()[0], count, sharing.reused) == (next(iter(params)), 4, {})


@each_example
def test_a_subclass_gets_plain_fits(name, role):
    example = EXAMPLES[name]
    estimator = clone(getattr(example, role))
    estimator.__class__ = type(type(estimator).__name__, (type(estimator),), {})
    sharing = shared(estimator, {example.shared: [2, 3]}, X, TARGETS[role])
    assert (sharing.trained, sharing.reused) == (4, {})


@pytest.mark.parametrize("name", [name for name in EXAMPLES if not STRATEGIES[name].can_stop])
def test_one_that_cannot_stop_midway_is_not_used_with_a_timeout(name):
    example, folds = EXAMPLES[name], Arrays(X, SIGNAL, [(range(80), range(80, 120))], {}, {})
    trainer = CrossValidation(example.regressor, folds, Scoring(None, "raise", True))
    trainer.timeout_seconds = 1
    tasks = trainer.planner().tasks({n: {example.shared: n} for n in (2, 3)}, [0])
    assert [(task.sharing, task.reason) for task in tasks] == [(None, "a timeout is set")] * 2


@each_that_can_stop
def test_a_fit_can_be_cancelled_midway(name, role):
    example, answers = EXAMPLES[name], iter([False, False, True])
    candidates = [{example.shared: count} for count in (10**5, 10**6)]
    trainer, task = one_task(getattr(example, role), TARGETS[role], candidates)
    with pytest.raises(Cancelled):
        trainer.train(task, answers.__next__)


@each_that_can_stop
def test_only_the_candidates_that_pass_the_timeout_fail(name, role, monkeypatch):
    # Each look at the clock takes a second, however busy the machine is.
    clock = itertools.count()
    (strategy,) = (strategy for strategy in all_strategies() if strategy.name == name)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(strategy.__module__) and hasattr(module, "perf_counter"):
            monkeypatch.setattr(module, "perf_counter", clock.__next__)
    example = EXAMPLES[name]
    candidates = [{example.shared: count} for count in (10**6, 2)]
    trainer, task = one_task(getattr(example, role), TARGETS[role], candidates)
    trainer.timeout_seconds = 5
    errors = [result.record.error for result in trainer.train(task, lambda: False)]
    assert errors == ["it ran past its timeout", None]


@pytest.mark.slow
def test_no_strategy_imports_a_library_before_it_is_needed():
    code = (
        "import sys\nfrom throughput.search.training.sharing.planner import all_strategies\n"
        "all_strategies()\nprint({'xgboost', 'lightgbm', 'sklearn.ensemble'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_only_its_strategy_knows_of_xgboost():
    folder = Path(throughput.__file__).parent / "search"
    naming = [path for path in folder.rglob("*.py") if re.search("(?i)xgb", path.read_text())]
    # The cache lists the libraries that it knows.
    assert {path.parent for path in naming} == {
        folder / "training/sharing/xgboost",
        folder / "cache",
    }


@each_example
def test_a_test_fold_may_have_one_row(name, role):
    example, y = EXAMPLES[name], TARGETS[role] if role == "regressor" else (SIGNAL > 0).astype(int)
    options = {"cv": [(np.arange(1, 120), [0])], "scoring": "neg_mean_absolute_error"}
    assert_shared(
        name, shared(getattr(example, role), {example.shared: [2, 4]}, X, y, **options), 1, 2
    )


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("trap", ["columns", "weights"])
def test_what_an_estimator_would_refuse_is_not_scored(name, trap):
    def by_first_value(frame):
        return frame[frame.iloc[0].sort_values().index] if trap == "columns" else frame

    steps = [("sort", FunctionTransformer(by_first_value)), ("model", EXAMPLES[name].regressor)]
    grid = [{f"model__{EXAMPLES[name].shared}": [2, 4]}, {"model": [DummyRegressor()]}]
    weights = {"model__sample_weight": 1 + np.arange(120) % 3} if trap == "weights" else {}
    frame = pd.DataFrame(X, columns=list("abcd"))
    assert shared(Pipeline(steps), grid, frame, SIGNAL, weights, may_fail=True).fits == 6
