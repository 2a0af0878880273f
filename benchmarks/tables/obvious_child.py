"""The obvious pandas and scikit-learn code for each job of `reading.py`.

Arguments: JOB FILE. A job imports only what it needs, since imports are part of its time.
"""

import sys

import joblib
import pandas as pd

ALPHAS = {"alpha": [0.1, 1, 10]}
MODEL = "obvious.joblib"
PREDICTIONS = "obvious.csv"


def one_hot(frame):
    from sklearn.compose import make_column_transformer
    from sklearn.preprocessing import OneHotEncoder

    text = list(frame.select_dtypes(exclude="number"))
    encoder = OneHotEncoder(handle_unknown="ignore")
    return make_column_transformer((encoder, text), remainder="passthrough")


def ridge():
    from sklearn.linear_model import Ridge

    return Ridge()


def load(frame):
    features = frame.drop(columns="delayed")
    one_hot(features).fit_transform(features)


def sweep(frame):
    from sklearn.model_selection import GridSearchCV

    y = frame.pop("y")
    joblib.dump(GridSearchCV(ridge(), ALPHAS, cv=3, n_jobs=-1).fit(frame, y), MODEL)


def fit(frame):
    y = frame.pop("y")
    joblib.dump(ridge().fit(frame, y), MODEL)


def predict(frame):
    predictions = joblib.load(MODEL).predict(frame.drop(columns="y"))
    pd.DataFrame({"prediction": predictions}).to_csv(PREDICTIONS, index=False)


def fit_flights(frame):
    from sklearn.pipeline import make_pipeline
    from xgboost import XGBClassifier

    y = frame.pop("delayed") == "Y"
    joblib.dump(make_pipeline(one_hot(frame), XGBClassifier(n_estimators=50)).fit(frame, y), MODEL)


def predict_flights(frame):
    predictions = pd.DataFrame(joblib.load(MODEL).predict_proba(frame), columns=["N", "Y"])
    predictions.assign(prediction=predictions.idxmax(axis=1)).to_csv(PREDICTIONS, index=False)


def save_one_for_each_group(frame, make_model):
    def fit_group(key, rows):
        return key, make_model().fit(rows.drop(columns=["key", "y"]), rows["y"])

    fits = (joblib.delayed(fit_group)(*group) for group in frame.groupby("key"))
    joblib.dump(dict(joblib.Parallel(n_jobs=-1)(fits)), MODEL)


def fit_groups(frame):
    save_one_for_each_group(frame, ridge)


def sweep_groups(frame):
    from sklearn.model_selection import GridSearchCV

    save_one_for_each_group(frame, lambda: GridSearchCV(ridge(), ALPHAS, cv=3))


def predict_groups(frame):
    models = joblib.load(MODEL)
    parts = [
        pd.Series(models[key].predict(rows.drop(columns=["key", "y"])), rows.index)
        for key, rows in frame.groupby("key")
    ]
    pd.concat(parts).sort_index().to_csv(PREDICTIONS, index=False)


if __name__ == "__main__":
    job, file = sys.argv[1:]
    globals()[job](pd.read_csv(file))
