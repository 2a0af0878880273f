"""The rule: a fit, a scorer or an objective gives what it would give in the caller."""

import importlib
import json
import os
import pickle
import random
import sqlite3
import subprocess
import sys
from functools import cache

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from sklearn import model_selection
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support import stateful_program
from support.running import linux_only, two_cpus

import throughput
from throughput.system import PROCESSES

pytestmark = [linux_only, two_cpus]

ENTRY_POINTS = ["search", "n_jobs", "layout", "time_budget", "PerGroup", "optimize", "sweep"]
WAYS = {
    "forked": [*ENTRY_POINTS, "sweep of a function"],
    "fresh": ENTRY_POINTS,
    "thread": ["search", "time_budget", "PerGroup", "optimize"],
    "cluster": ["search", "PerGroup", "optimize", "sweep", "sweep of a function"],
    "joblib": ["search"],
}
X = pd.DataFrame({"store": np.arange(40) % 4, "price": np.arange(40.0)})
y = 2 * X.price


@pytest.fixture(scope="module")
def program_run(tmp_path_factory):
    @cache
    def run(way):
        command = [sys.executable, stateful_program.__file__, way, *WAYS[way]]
        return subprocess.run(
            command, cwd=tmp_path_factory.mktemp(way), capture_output=True, text=True, timeout=600
        )

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("way", "entry"), [(way, own) for way in WAYS for own in WAYS[way]])
def test_fits_on_workers_see_every_kind_of_state(way, entry, program_run):
    done = program_run(way)
    assert (done.returncode, "trains alone" in done.stderr) == (0, False), done.stderr
    assert json.loads(done.stdout.splitlines()[-1])[entry] == {"missed": [], "on workers": True}


@pytest.fixture(params=["as it can", pytest.param("fresh", marks=pytest.mark.slow)])
def way(request, monkeypatch):
    monkeypatch.setattr(PROCESSES, "can_fork", request.param != "fresh")
    return request.param


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    """A function that writes and imports a module."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(code):
        (tmp_path / "steps.py").write_text(code)
        importlib.invalidate_caches()
        return importlib.import_module("steps")

    yield write
    sys.modules.pop("steps", None)


def pipeline(step):
    return make_pipeline(FunctionTransformer(step), LinearRegression())


def test_a_file_that_is_edited_after_its_import_changes_no_model(way, own_module, caplog):
    steps = own_module("RATE = 1\ndef convert(X):\n    return X * RATE\n")
    for edit in (
        "RATE = 9\ndef convert(X):\n    return X * RATE\n",
        "def convert(X): return X / 9",
    ):
        own_module(edit)
        model = throughput.PerGroup(pipeline(steps.convert), "store", layout="1x1").fit(X, y)
        np.testing.assert_allclose(model.predict(X), y, atol=1e-9)
    assert way != "fresh" or "steps.convert is not as its file has it" in caplog.text


def test_what_another_state_gave_is_not_taken_from_a_cache(way, own_module, tmp_path):
    steps = own_module("RATE = 1\ndef convert(X):\n    return X * RATE\n")
    model = make_pipeline(FunctionTransformer(steps.convert), Ridge(1000))
    for steps.RATE in (100, 1):
        ours = throughput.GridSearchCV(model, {}, cache=tmp_path / "cache", layout="1x1").fit(X, y)
        assert ours.best_score_ == model_selection.GridSearchCV(model, {}).fit(X, y).best_score_


def test_a_model_comes_back_with_the_scripts_own_classes_and_leaves_them_alone(way, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", script := type(sys)("__main__"))
    code = (
        "from sklearn.linear_model import LinearRegression\nRATE = 1\n"
        "class Own(LinearRegression):\n"
        "    def predict(self, X):\n        return RATE * super().predict(X)"
    )
    exec(code, vars(script))
    fitted = throughput.PerGroup(script.Own(), "store", layout="1x1").fit(X, y)
    assert type(pickle.loads(pickle.dumps(fitted.models_[0]))) is script.Own
    elsewhere = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer).models_[0]).__name__)"
    if way == "fresh":
        command = [sys.executable, "-c", elsewhere]
        assert subprocess.check_output(command, input=cloudpickle.dumps(fitted)) == b"Own\n"
    script.RATE = 3
    np.testing.assert_allclose(fitted.predict(X), 3 * y, atol=1e-9)


def test_a_fit_that_calls_hash_gives_what_it_gives_here(way, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    search = throughput.GridSearchCV(Ridge(), {}, scoring=lambda *_: hash("a") % 999, layout="1x1")
    assert search.fit(X, y).best_score_ == hash("a") % 999


def test_pythons_own_seed_makes_a_search_repeat():
    def draws():
        search = throughput.GridSearchCV(
            Ridge(), {}, scoring=lambda *_: random.random(), refit=False
        )
        return search.fit(X, y).best_score_

    random.seed(0)
    first, second = draws(), draws()
    random.seed(0)
    np.random.seed()
    assert draws() == first != second


def test_fits_that_draw_from_a_modules_generator_draw_as_in_scikit_learn(own_module, caplog):
    steps = own_module("def jitter(X):\n    return X + NOISE.normal(size=X.shape)")

    def scores(home, **options):
        steps.NOISE = np.random.default_rng(0)
        grid = {"linearregression__fit_intercept": [True, False]}
        search = home.GridSearchCV(pipeline(steps.jitter), grid, **options)
        return search.fit(X, y).cv_results_["mean_test_score"].tolist()

    assert scores(throughput) == scores(throughput, layout="2x1") == scores(model_selection)
    assert "steps.NOISE is a random generator" in caplog.text


def test_what_a_scorer_collects_is_kept_unless_workers_were_asked_for(way, caplog):
    collected = []

    def score(model, X, y):
        collected.append(len(y))
        return os.getpid()

    search = throughput.GridSearchCV(Ridge(), {"alpha": [1, 2]}, scoring=score, refit=False)
    search.fit(X, y)
    assert collected == [8] * 10
    assert search.set_params(n_jobs=2).fit(X, y).best_score_ != os.getpid()


@pytest.mark.parametrize("kind", ["file", "connection"])
def test_no_two_workers_share_an_open_file_or_connection(kind, tmp_path, caplog):
    (tmp_path / "numbers").write_text("\n".join(map(str, range(10))))
    with (tmp_path / "numbers").open() as file:
        source = file
        if kind == "connection":
            values = ", ".join(f"({number})" for number in range(10))
            source = sqlite3.connect(":memory:").execute(f"values {values}")

        def score(*_):
            return float(next(source)[0])

        search = throughput.GridSearchCV(Ridge(), {"alpha": [1, 2]}, scoring=score, n_jobs=2)
        assert search.fit(X, y).cv_results_["mean_test_score"].tolist() == [2, 7]
    assert "because source " in caplog.text
