"""Rows of stores that differ in size and in slope, and the plain loop that is the reference."""

import numpy as np
import pandas as pd
from sklearn.base import clone

FEATURES = ["a", "b"]


def stores(sizes=(400, 30, 60, 90, 45, 120), seed=0):
    """The features are whole eighths, which a CSV file and float32 both hold exactly."""
    random = np.random.default_rng(seed)
    store = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    a, b = random.integers(-16, 17, (2, len(store))) / 8
    y = (a * (store - 2.5) * 2 + b + random.normal(0, 0.1, len(store))).round(3)
    return pd.DataFrame({"store": [f"s{number}" for number in store], "a": a, "b": b, "y": y})


def by_loop(estimator, frame, features=FEATURES, by="store"):
    predictions = np.empty(len(frame))
    for rows in frame.groupby(by).indices.values():
        own = frame.iloc[rows]
        predictions[rows] = clone(estimator).fit(own[features], own["y"]).predict(own[features])
    return predictions
