"""Searches in a process that has used a library with threads of its own.

Usage: busy_callers.py LIBRARY REPEATS [library|own]. It prints "done" if none hung or left a child.
Each search uses that library again, in the caller and, with the user's own code, in its fits.
"""

import logging
import logging.handlers
import queue
import sys
import threading
import time

import numpy as np
import psutil
from sklearn import model_selection
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import throughput
from throughput.search.engine.backends import worker_process

X = np.random.default_rng(0).normal(size=(300, 4))
y = X.sum(axis=1)
LOG = logging.getLogger("busy")


def openmp(X):
    import lightgbm
    import xgboost

    HistGradientBoostingRegressor(max_iter=2).fit(X, X[:, 0])
    xgboost.XGBRegressor(n_estimators=2, n_jobs=2).fit(X, X[:, 0])
    lightgbm.LGBMRegressor(n_estimators=2, n_jobs=2, verbose=-1).fit(X, X[:, 0])
    return X


def openblas(X):
    import scipy.linalg

    scipy.linalg.lu(np.ones((400, 400)) @ np.eye(400) + np.eye(400))
    return X


def polars(X):
    import polars

    polars.DataFrame({"key": np.arange(100_000) % 7}).group_by("key").len().sort("key")
    return X


def arrow(X):
    import pyarrow

    table = pyarrow.table({"key": np.arange(100_000) % 7})
    table.group_by("key").aggregate([("key", "count")]).to_pandas()
    return X


def duckdb(X):
    import duckdb

    duckdb.sql("select range % 7, count(*) from range(500000) group by 1").fetchall()
    return X


def logging_thread(X):
    LOG.warning("a fit")
    return X


def nothing(X):
    return X


def log_for_ever():
    records = queue.SimpleQueue()
    LOG.addHandler(logging.handlers.QueueHandler(records))
    LOG.propagate = False
    logging.handlers.QueueListener(records, logging.NullHandler()).start()

    def chatter():
        while True:
            LOG.warning("still here")
            threading.Event().wait(0.001) if time.time() % 1 < 0.9 else time.sleep(0.001)

    threading.Thread(target=chatter, daemon=True).start()


LIBRARIES = {own.__name__: own for own in (openmp, openblas, polars, arrow, duckdb, logging_thread)}


def search(library, repeats, *codes):
    use = LIBRARIES.get(library, nothing)
    if use is logging_thread:
        log_for_ever()
    final = HistGradientBoostingRegressor(max_iter=3) if use is openmp else Ridge()
    for code in codes or ("library", "own"):
        model = make_pipeline(FunctionTransformer(use if code == "own" else None), final)
        expected = model_selection.cross_val_score(model, X, y, cv=2).mean()
        for repeat in range(int(repeats)):
            use(X)
            layout = "1x2" if repeat % 2 == 0 else "2x1"
            found = throughput.GridSearchCV(model, {}, cv=2, layout=layout).fit(X, y)
            assert abs(found.best_score_ - expected) < 1e-9
            assert found.layout_.id == layout
            worker_process.close_warm()
            assert not psutil.Process().children(recursive=True)
    print("done")


if __name__ == "__main__":
    search(*sys.argv[1:])
