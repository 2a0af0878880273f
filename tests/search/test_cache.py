"""`cache=` and Ctrl-C: nothing is trained twice, and no score is stale."""

import functools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse
from sklearn.datasets import make_classification
from sklearn.linear_model import Ridge
from sklearn.metrics import f1_score, make_scorer
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier
from support.running import ROOT
from xgboost import XGBClassifier

import throughput
from throughput.search.cache.scores import read_entries
from throughput.search.training.cross_validation import CrossValidation

X, y = make_classification(200, 6, random_state=0)
TREE, LEAVES = DecisionTreeClassifier(random_state=0), {"min_samples_leaf": [1, 5, 20]}


def search(folder, model=TREE, grid=LEAVES, data=(X, y), fit_params=None, **options):
    options = {"cv": 2, "n_jobs": 1} | options
    own = throughput.GridSearchCV(model, grid, cache=folder, **options)
    return own.fit(*data, **fit_params or {})


def scores(own):
    return {k: list(v) for k, v in own.cv_results_.items() if k.startswith(("split", "rank"))}


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix, pd.DataFrame])
def test_a_repeat_trains_nothing_and_a_wider_grid_only_what_is_new(tmp_path, form):
    options = {"scoring": ["accuracy", "f1"], "refit": "f1", "return_train_score": True}
    options["data"] = form(X), y
    first, again = (search(tmp_path, **options) for _ in range(2))
    assert (first.sharing_.trained, again.sharing_.trained) == (6, 0)
    assert scores(again) == scores(first)
    wider = {"min_samples_leaf": np.array([1, 3, 5, 20]), "criterion": ["gini"]}
    widened = search(tmp_path, grid=wider, **options)
    assert widened.sharing_.trained == 2
    assert scores(widened) == scores(search(None, grid=wider, **options))


def test_a_pruned_search_finds_its_screens_there_too(tmp_path):
    grid = {"learning_rate": [0.02, 0.05, 0.1], "max_depth": [1, 2, 3]}
    first = search(tmp_path, XGBClassifier(n_estimators=40), grid, cv=3, prune=True)
    files = list(tmp_path.rglob("*.jsonl"))
    again = search(tmp_path, XGBClassifier(n_estimators=40), grid, cv=3, prune=True)
    assert (again.best_params_, list(tmp_path.rglob("*.jsonl"))) == (first.best_params_, files)


@pytest.mark.parametrize(
    "change",
    [
        {"data": (X + np.eye(200, 6), y)},
        {"data": (X, 1 - y)},
        {"data": (X.astype(np.float32), y)},
        {"model": DecisionTreeClassifier(random_state=1)},
        {"cv": KFold(2, shuffle=True, random_state=0)},
        {"scoring": "f1"},
        {"scoring": make_scorer(f1_score, pos_label=0)},
        {"fit_params": {"sample_weight": np.arange(200.0)}},
        {"return_train_score": True},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_change_trains_everything_again(tmp_path, change):
    search(tmp_path)
    assert search(tmp_path, **change).sharing_.trained == 6


def test_another_version_of_a_library_trains_everything_again(tmp_path, monkeypatch):
    search(tmp_path)
    monkeypatch.setattr(sklearn, "__version__", sklearn.__version__ + ".1")
    assert search(tmp_path).sharing_.trained == 6


def reads_a_variable(X):
    return X * float(os.environ.get("SCALE", 1))


def test_a_search_with_no_key_is_trained_again_and_says_why(tmp_path, caplog):
    model = make_pipeline(FunctionTransformer(reads_a_variable), Ridge())
    searches = [search(tmp_path, model, {"ridge__alpha": [1]}) for _ in range(2)]
    assert [own.sharing_.trained for own in searches] == [2, 2]
    assert "not cached, because reads_a_variable uses os" in caplog.text


def test_other_groups_stop_early_on_other_rows(tmp_path):
    def trained(groups):
        cv = [(np.arange(50, 200), np.arange(50))]
        options = {"cv": cv, "early_stopping_rounds": 2, "fit_params": {"groups": groups}}
        return search(tmp_path, XGBClassifier(), {}, **options).sharing_.trained

    assert [trained(np.arange(200) // size) for size in (5, 5, 10)] == [1, 0, 1]


@pytest.mark.slow
def test_an_unseeded_model_counts_by_the_seed_of_the_program_if_it_has_one(tmp_path):
    code = """
import numpy as np, throughput
from sklearn import datasets, ensemble, feature_selection, linear_model, model_selection, pipeline
def trained(model, seed=None):
    np.random.random() if seed is None else np.random.seed(seed)
    search = throughput.GridSearchCV(model, {}, cv=2, cache="fits")
    print(search.fit(*datasets.load_diabetes(return_X_y=True)).sharing_.trained)
for seed in (None, None, 1, 2, 1):
    trained(ensemble.ExtraTreesRegressor(2), seed)
for seed in (1, 2):
    trained(linear_model.Ridge(), seed)
select = feature_selection.SelectKBest(feature_selection.mutual_info_regression, k=2)
shuffled = model_selection.KFold(2, shuffle=True)
selecting = pipeline.make_pipeline(select, linear_model.Ridge())
for model in (selecting, linear_model.RidgeCV(cv=shuffled)):
    for seed in (1, 2):
        trained(model, seed)
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert output.split() == list("20220" + "20" + "2222")


@pytest.mark.slow
def test_a_script_finds_the_fits_of_its_last_run(tmp_path):
    code = """
import throughput
from sklearn import datasets, linear_model, pipeline, preprocessing
def squared(X): return X ** 2 if "a" in {"a", "b", "c", "d", "e"} else X
model = pipeline.make_pipeline(preprocessing.FunctionTransformer(squared), linear_model.Ridge())
search = throughput.GridSearchCV(model, {"ridge__alpha": [1, 2]}, n_jobs=1, cache="fits")
print(search.fit(*datasets.load_diabetes(return_X_y=True, as_frame=True)).sharing_.trained)
"""
    run = functools.partial(subprocess.check_output, [sys.executable, "-c", code], cwd=tmp_path)
    assert [int(run()) for _ in range(2)] == [10, 0]


def test_two_searches_share_a_folder_and_a_torn_line_costs_one_fit(tmp_path):
    grids = [{"min_samples_leaf": [1, 2, 3]}, {"min_samples_leaf": [3, 4, 5]}]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda grid: search(tmp_path, grid=grid), grids))
    assert search(tmp_path, grid={"min_samples_leaf": [1, 2, 3, 4, 5]}).sharing_.trained == 0

    search(tmp_path / "other")
    (file,) = (tmp_path / "other").rglob("*.jsonl")
    file.write_bytes(file.read_bytes()[:-9])
    assert search(tmp_path / "other").sharing_.trained == 1


def test_ctrl_c_leaves_the_finished_candidates_and_their_fits(tmp_path, monkeypatch):
    train, fits = CrossValidation.train, []

    def train_until_interrupted(*arguments):
        if len(fits) == 5:
            raise KeyboardInterrupt
        fits.append(train(*arguments))
        return fits[-1]

    own = throughput.GridSearchCV(TREE, LEAVES, cv=2, n_jobs=1, cache=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CrossValidation, "train", train_until_interrupted)
        own.fit(X, y)
    partial = own.partial_results_
    assert partial["params"] == [{"min_samples_leaf": 1}, {"min_samples_leaf": 5}]
    assert own.fit(X, y).sharing_.trained == 1
    assert list(partial["mean_test_score"]) == list(own.cv_results_["mean_test_score"][:2])
    assert not hasattr(own, "partial_results_")


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(throughput.InputError, match="cache: can't use"):
        search(tmp_path / "file")


def test_the_first_format_is_read_whole():
    (file,) = (ROOT / "tests/fixtures/cache").rglob("*.jsonl")
    lines = map(json.loads, file.read_text().splitlines())
    entries = read_entries((file, line) for line in file.read_bytes().splitlines())
    found = {fit: entry.scores for fit, entry in entries.items()}
    assert found == {line["fit"]: line["scores"] for line in lines}
    assert [sorted(own["test_scores"]) for own in found.values()] == [["accuracy", "f1"]] * 4


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("error_score", [np.nan, -1])
def test_a_scorers_failure_is_not_kept(tmp_path, monkeypatch, error_score):
    with monkeypatch.context() as patch:
        patch.setattr("sklearn.metrics.accuracy_score", lambda *_, **__: 1 / 0)
        search(tmp_path, error_score=error_score)
    assert search(tmp_path, error_score=error_score).best_score_ > 0.5
