"""One side of `groups.py`, in the working folder. Arguments: SIDE CASE. It reads CASE.csv."""

import sys

import joblib
import pandas as pd

LARGE_MODEL_BYTES = 100_000


def estimator_for(case):
    if case == "unequal":
        from xgboost import XGBClassifier

        return XGBClassifier(n_estimators=100, n_jobs=1)
    from sklearn.linear_model import Ridge

    return Ridge()


def train_peer(estimator, frame):
    from sklearn.base import clone

    def fit(key, rows):
        return key, clone(estimator).fit(rows.drop(columns=["key", "y"]), rows["y"])

    fits = (joblib.delayed(fit)(*group) for group in frame.groupby("key"))
    joblib.dump(dict(joblib.Parallel(n_jobs=-1)(fits)), "peer.joblib")


def predict_peer(X):
    models = joblib.load("peer.joblib")
    predictions = pd.Series(0.0, X.index)
    for key, rows in X.groupby("key"):
        predictions.loc[rows.index] = models[key].predict(rows.drop(columns="key"))
    joblib.dump(predictions.to_numpy(), "peer.predictions")


def train_ours(estimator, X, y):
    import throughput

    joblib.dump(throughput.PerGroup(estimator, "key").fit(X, y), "ours.joblib")


def predict_ours(X):
    joblib.dump(joblib.load("ours.joblib").predict(X), "ours.predictions")


def train_padded(estimator, X, y, padding_bytes):
    """Make a model for each group that learns nothing, and holds some bytes."""
    import throughput

    class Padded(type(estimator)):
        def fit(self, X, y):
            self.padding_ = bytes(padding_bytes)
            return self

    throughput.PerGroup(Padded(), "key").fit(X, y)


def main(side, case):
    frame = pd.read_csv(f"{case}.csv")
    X = frame.drop(columns="y")
    estimator = estimator_for(case)

    sides = {
        "peer": lambda: train_peer(estimator, frame),
        "peer-predict": lambda: predict_peer(X),
        "ours": lambda: train_ours(estimator, X, frame["y"]),
        "ours-predict": lambda: predict_ours(X),
        "small-models": lambda: train_padded(estimator, X, frame["y"], 0),
        "large-models": lambda: train_padded(estimator, X, frame["y"], LARGE_MODEL_BYTES),
    }
    sides[side]()


if __name__ == "__main__":
    main(*sys.argv[1:])
