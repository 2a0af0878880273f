"""Compares a search's scores with scikit-learn's, with a worker's code in this process."""

import os
import warnings

import numpy as np
from hypothesis import HealthCheck, settings
from sklearn import model_selection
from support.sweeping import without_workers

import throughput
from throughput.search.engine.backends import thread_limits


def seeded(examples):
    """With `EXAMPLES=12` in the environment, a test draws at most that many."""
    examples = min(examples, int(os.environ.get("EXAMPLES", examples)))
    checks = list(HealthCheck)
    return settings(
        derandomize=True, max_examples=examples, deadline=None, suppress_health_check=checks
    )


def shared(estimator, grid, X, y, fit_params=None, memory=10**10, may_fail=False, **options):
    """Return `sharing_`, once every score and rank has been found equal to scikit-learn's."""
    options = {"cv": 2, "refit": False, "error_score": np.nan if may_fail else "raise"} | options
    ours = throughput.GridSearchCV(estimator, grid, layout="1x1", **options)
    theirs = model_selection.GridSearchCV(estimator, grid, **options)
    with without_workers(memory), warnings.catch_warnings(action="ignore"), thread_limits(1):
        results, expected = (
            one.fit(X, y, **(fit_params or {})).cv_results_ for one in (ours, theirs)
        )
    assert results.keys() == expected.keys()
    for key in expected:
        if "_test_" in key or "_train_" in key:
            np.testing.assert_allclose(results[key], expected[key], rtol=0, atol=1e-9, err_msg=key)
    assert may_fail or not [why for why in ours.sharing_.not_saved if "raised" in why]
    return ours.sharing_


def table(seed, rows=120, columns=4, task="binary", levels=None):
    """Return X and y. With few `levels` in each column, many rows are equal or equally far."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, columns))
    X = np.round(X * levels / 4) if levels else X
    signal = X[:, 0] + X[:, 1] * X[:, 2] + random.normal(size=rows)
    cuts = {"binary": [0.5], "classes": [0.33, 0.66]}.get(task)
    return X, np.array(list("cab"))[
        np.digitize(signal, np.quantile(signal, cuts))
    ] if cuts else signal


SCORINGS = {
    "binary": [None, ["accuracy", "roc_auc", "neg_log_loss"]],
    "classes": [None, ["f1_macro", "neg_log_loss"]],
    "regression": [None, ["r2", "neg_mean_absolute_error"]],
}
