"""Small real sweeps, each of which has something that its report must say."""

import numpy as np
import pandas as pd
from support.running import function
from support.sweeping import sklearn, swept, xgboost

STORE = "a store with a very long name, in the region numbered {} of the western district"


def table(rows=600):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, 4))).add_prefix("x")
    frame["y"] = 3 * frame["x0"] + frame["x1"] * frame["x2"] + random.normal(size=rows)
    return frame


def tied(folder):
    params = {"alpha": [0.01, 0.1, 1, 2], "fit_intercept": [True, False]}
    return swept(folder, table(), sklearn("linear_model.Ridge"), params)


def with_a_trend(folder):
    return swept(folder, table(), xgboost(50, eta=0.1), {"rounds": [2, 5, 20], "seed": [1, 2]})


def pruned(folder):
    params = {"eta": [0.003, 0.01, 0.03, 0.1], "max_depth": [1, 2, 3], "subsample": [0.5, 1]}
    return swept(folder, table(2000), xgboost(40), params, prune=True)


def all_failed(folder):
    return swept(folder, table(), function("first_label"), {"size": [-1, -2]})


def by_store(folder):
    """The last of the stores is too small for a model of its own, and follows another rule."""
    frame = table(420)
    frame["store"] = [STORE.format(row // 100) for row in range(len(frame))]
    frame.loc[400:, "y"] *= -1
    workload = sklearn("linear_model.Ridge")
    return swept(folder, frame, workload, {"alpha": [0.1, 1, 3]}, by="store", min_rows=50)
