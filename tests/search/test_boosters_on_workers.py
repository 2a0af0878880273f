"""xgboost and LightGBM, whose errors, settings and logs pass through their C libraries."""

import gc
import subprocess
import sys
import threading
import warnings

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn import model_selection
from sklearn.exceptions import FitFailedWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import DMatrix, QuantileDMatrix, XGBClassifier, config_context

import throughput

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(200, 4))
y = (X[:, 0] + RANDOM.normal(size=200) > 0).astype(int)
MODEL = XGBClassifier(n_jobs=1, subsample=0.6, colsample_bynode=0.5)
GRID = {"max_depth": [2, 3], "random_state": [1, 2], "n_estimators": [2, 7]}


@pytest.mark.parametrize("form", [np.array, pd.DataFrame, sparse.csr_matrix])
def test_a_search_has_scikit_learns_scores_and_leaves_no_matrix_or_thread(form):
    def fold_scores(home):
        search = home.GridSearchCV(MODEL, GRID, cv=2, scoring="neg_log_loss", refit=False)
        results = search.fit(form(X), y).cv_results_
        return [list(results[f"split{fold}_test_score"]) for fold in range(2)]

    def traces():
        gc.collect()
        matrices = sum(type(thing) in (DMatrix, QuantileDMatrix) for thing in gc.get_objects())
        return matrices, list(warnings.filters), warnings.showwarning, threading.enumerate()

    expected = fold_scores(model_selection)
    before = traces()
    assert fold_scores(throughput) == expected
    assert traces() == before


@pytest.mark.slow
def test_it_never_imports_dasks_scheduler():
    code = (
        "import sys, numpy, throughput, xgboost\n"
        "search = throughput.GridSearchCV(xgboost.XGBRegressor(), {'n_estimators': [1, 2]}, cv=2)\n"
        "search.fit(numpy.eye(8), numpy.arange(8))\n"
        "print('distributed' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_a_failing_candidate_is_reported_or_raised_as_in_scikit_learn():
    grid = {"max_depth": [2, -1], "n_estimators": [2, 3]}
    with pytest.warns(Warning) as caught:
        search = throughput.GridSearchCV(MODEL, grid, cv=2).fit(X, y)
    assert np.isnan(search.cv_results_["mean_test_score"]).tolist() == [False, False, True, True]
    assert "4 fits failed out of a total of 8" in str(caught.pop(FitFailedWarning).message)
    with pytest.raises(ValueError, match="max_depth") as raised:
        throughput.GridSearchCV(MODEL, grid, cv=2, error_score="raise").fit(X, y)
    assert raised.type.__name__ == "XGBoostError"


def test_xgboost_is_as_quiet_on_workers_as_the_caller_has_set_it(capfd):
    unused = {"scale_pos_weight": [2]}
    with config_context(verbosity=0), warnings.catch_warnings(action="error"):
        throughput.GridSearchCV(MODEL, unused, cv=2, refit=False).fit(X, np.arange(200) % 3)
    assert capfd.readouterr().err == ""


def test_lightgbm_after_a_librarys_steps_is_exact_on_workers_and_keeps_its_logger(capsys):
    # Unless it is told, LightGBM is as quiet as the last model of this process was.
    model = make_pipeline(
        StandardScaler(), LGBMClassifier(n_jobs=1, colsample_bytree=0.5, verbose=1)
    )
    grid = {f"lgbmclassifier__{name}": values for name, values in GRID.items()}
    ours = throughput.GridSearchCV(model, grid, scoring="neg_log_loss", refit=False).fit(X, y)
    assert "[LightGBM] [Info]" in capsys.readouterr().out
    theirs = model_selection.GridSearchCV(model, grid, scoring="neg_log_loss").fit(X, y)
    assert list(ours.cv_results_["mean_test_score"]) == list(theirs.cv_results_["mean_test_score"])
