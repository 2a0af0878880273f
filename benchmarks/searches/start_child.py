"""Prints one figure of `start.py`, in seconds. Its argument is the figure's name."""

import os
import sys
import time
from importlib import import_module
from tempfile import TemporaryFile
from unittest.mock import patch

import numpy as np
from xgboost import XGBClassifier

X = np.random.default_rng(0).normal(size=(10_000, 20))
y = X[:, 0] > 0


def until_all_train(layout=None):
    """Return the seconds from the call of `fit` until every worker has begun its first task.

    Each task notes when it began, and then sleeps, so that 2 cores can hold 16 workers.
    """
    from throughput import GridSearchCV
    from throughput.search.training.cross_validation import CrossValidation

    def note_and_train(*arguments, train=CrossValidation.train):
        os.write(notes.fileno(), f"{time.time()}\n".encode())
        time.sleep(1)
        return train(*arguments)

    workers = int(layout.partition("x")[0]) if layout else len(os.sched_getaffinity(0))
    grid = {"max_depth": range(1, 1 + workers // 2)}
    search = GridSearchCV(XGBClassifier(n_estimators=1), grid, cv=2, layout=layout)
    with TemporaryFile("a+b", 0) as notes, patch.object(CrossValidation, "train", note_and_train):
        start = time.time()
        search.fit(X, y)
        notes.seek(0)
        return max(map(float, notes.readlines())) - start


def first_beyond_second():
    """Return how much longer a process's first search takes than its second."""
    from throughput import GridSearchCV

    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        GridSearchCV(XGBClassifier(n_estimators=10), {"max_depth": [2, 3, 4]}, cv=2).fit(X, y)
        seconds.append(time.perf_counter() - start)
    return seconds[0] - seconds[1]


def before_first_of_many(module):
    """Return the CPU seconds that a search of 100,000 candidates takes before its first fit."""

    class Began(BaseException):
        pass

    def stop(*_, **__):
        raise Began

    grid = {
        "learning_rate": np.linspace(0.01, 0.3, 100),
        "max_depth": range(1, 11),
        "n_estimators": range(50, 550, 50),
        "subsample": np.linspace(0.55, 1, 10),
    }
    search = import_module(module).GridSearchCV(XGBClassifier(), grid)
    first_fit = "xgboost.XGBClassifier.fit"
    if module == "throughput":
        first_fit = "throughput.search.engine.backends.pool.PoolBackend.submit"
    with patch(first_fit, stop):
        start = time.process_time()
        try:
            search.fit(X, y)
        except Began:
            return time.process_time() - start


# Each figure's function, and that function's arguments.
FIGURES = {
    "until every CPU trains": (until_all_train,),
    "until 16 workers train": (until_all_train, "16x1"),
    "the first search beyond the second": (first_beyond_second,),
    "CPU time before the first of 100,000 candidates": (before_first_of_many, "throughput"),
    "the same for scikit-learn": (before_first_of_many, "sklearn.model_selection"),
}

if __name__ == "__main__":
    measure, *arguments = FIGURES[sys.argv[1]]
    print(measure(*arguments))
