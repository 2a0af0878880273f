"""The time from the call of `fit` until a search is training on every CPU, in one process.

Usage: search_start.py [SEARCHES]. Each class runs in a process of its own. Its first search starts
the workers, and the later ones find them warm.
"""

import os
import subprocess
import sys
import time
from importlib import import_module
from statistics import median

import numpy as np
from sklearn.base import BaseEstimator

CPUS = len(os.sched_getaffinity(0))
CONTESTANTS = {
    "ours": ("throughput", {}),
    "ours, n_jobs=-1": ("throughput", {"n_jobs": -1}),
    "ours, with a layout": ("throughput", {"layout": f"{CPUS}x1"}),
    "scikit-learn, n_jobs=-1": ("sklearn.model_selection", {"n_jobs": -1}),
}


class Clock(BaseEstimator):
    """Its score is the moment at which its fit began. A fit is long enough to hold its CPU."""

    def __init__(self, seconds=0, number=0):
        self.seconds, self.number = seconds, number

    def fit(self, X, y):
        self.began_ = time.time()
        time.sleep(self.seconds)
        return self

    def score(self, X, y):
        return self.began_


def delays(name, searches):
    (module, options), X = CONTESTANTS[name], np.random.default_rng(0).normal(size=(10_000, 20))
    options |= {"cv": [(np.arange(8000), np.arange(8000, 10_000))], "refit": False}
    for number in range(searches):
        model, grid = Clock(0.4 if number else 3), {"number": list(range(CPUS))}
        search, start = import_module(module).GridSearchCV(model, grid, **options), time.time()
        yield search.fit(X, X[:, 0]).cv_results_["mean_test_score"].max() - start


if sys.argv[1:2] == ["--one"]:
    first, *later = delays(sys.argv[2], int(sys.argv[3]))
    print(f"{sys.argv[2]}: first {first:.2f} s, second {later[0]:.3f} s, ", end="")
    print(f"later ones {median(later):.3f} s (at most {max(later):.3f} s)")
else:
    for name in CONTESTANTS:
        subprocess.run(
            [sys.executable, __file__, "--one", name, *(sys.argv[1:] or ["8"])], check=True
        )
