"""The random searches that `pruning.py` times, and their data.

Three of the data sets are not bundled. Put them in the folder that DATA names: `adult.data` and
`winequality-white.csv` from the UCI repository, and 100,000 rows of the US airline on-time
records as `airline-100k.csv.xz`. Searches on a missing file are skipped.
"""

import os
from pathlib import Path

from benchmarks.searches import everyday_cases
from benchmarks.searches.everyday_cases import Search

DATA = Path(os.environ.get("DATA", "data"))
CENSUS_FILE = DATA / "adult.data"
WINE_FILE = DATA / "winequality-white.csv"
AIRLINE_FILE = DATA / "airline-100k.csv.xz"
FOLDS = 5
# Keeping this share of the delayed flights leaves them 2% of the rows.
SHARE_OF_DELAYS_KEPT = 0.09


def flights():
    return everyday_cases.flights(40_000, "codes")


def census():
    import pandas as pd

    frame = pd.read_csv(CENSUS_FILE, header=None, skipinitialspace=True)
    y = (frame.pop(14) == ">50K").to_numpy(int)
    return pd.get_dummies(frame).to_numpy("float32"), y


def wine():
    import pandas as pd

    frame = pd.read_csv(WINE_FILE, sep=";")
    y = frame.pop("quality").to_numpy(float)
    return frame.to_numpy(), y


def airline(rows=40_000):
    import pandas as pd

    frame = pd.read_csv(AIRLINE_FILE, nrows=rows)
    y = (frame.pop("dep_delayed_15min") == "Y").to_numpy(int)
    dates = {name: frame[name].str[2:].astype(int) for name in frame.columns[:3]}
    codes = {name: pd.factorize(frame[name], sort=True)[0] for name in frame.columns[4:7]}
    return frame.assign(**dates, **codes).to_numpy(float), y


def rare_delays():
    """The airline's flights in the order of their dates, with delays thinned to 2% of the rows."""
    import numpy as np

    X, y = airline(rows=None)
    is_drawn = np.random.default_rng(0).random(len(y)) < SHARE_OF_DELAYS_KEPT
    rows = np.flatnonzero((y == 0) | is_drawn)
    months = X[rows, 0]
    days = X[rows, 1]
    rows = rows[np.lexsort((days, months))]
    return X[rows], y[rows]


def digits():
    return everyday_cases.bundled("digits")


def search_options(scoring, n_iter, cv=None):
    from sklearn.model_selection import KFold

    cv = cv or KFold(FOLDS, shuffle=True, random_state=0)
    return {"n_iter": n_iter, "cv": cv, "scoring": scoring, "random_state": 0}


def xgboost(scoring, n_iter=60, cv=None):
    from scipy.stats import loguniform, randint, uniform
    from xgboost import XGBClassifier, XGBRegressor

    space = {
        "n_estimators": randint(100, 500),
        "learning_rate": loguniform(0.01, 0.3),
        "max_depth": randint(3, 10),
        "min_child_weight": loguniform(1, 30),
        "subsample": uniform(0.6, 0.4),
        "colsample_bytree": uniform(0.5, 0.5),
        "reg_lambda": loguniform(0.1, 30),
    }
    model = (XGBRegressor if scoring == "r2" else XGBClassifier)(random_state=0)
    return Search(model, space, search_options(scoring, n_iter, cv))


def lightgbm(scoring, n_iter=60):
    from lightgbm import LGBMClassifier, LGBMRegressor
    from scipy.stats import loguniform, randint, uniform

    space = {
        "n_estimators": randint(100, 500),
        "learning_rate": loguniform(0.01, 0.3),
        "num_leaves": randint(8, 96),
        "min_child_samples": randint(5, 80),
        "colsample_bytree": uniform(0.5, 0.5),
        "reg_lambda": loguniform(0.1, 30),
    }
    # With its default threads, scikit-learn's workers would each take every core.
    model = (LGBMRegressor if scoring == "r2" else LGBMClassifier)(n_jobs=1, verbose=-1)
    return Search(model, space, search_options(scoring, n_iter))


def forest(scoring):
    from scipy.stats import randint, uniform
    from sklearn.ensemble import RandomForestRegressor

    space = {
        "n_estimators": randint(60, 160),
        "max_depth": randint(6, 30),
        "min_samples_leaf": randint(1, 20),
        "max_features": uniform(0.1, 0.5),
    }
    return Search(RandomForestRegressor(random_state=0), space, search_options(scoring, 60))


def svm(scoring):
    from scipy.stats import loguniform
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVR

    space = {"svr__C": loguniform(0.03, 10), "svr__gamma": loguniform(0.003, 1)}
    return Search(make_pipeline(StandardScaler(), SVR()), space, search_options(scoring, 60))


def in_time_order():
    from sklearn.model_selection import TimeSeriesSplit

    return xgboost("roc_auc", cv=TimeSeriesSplit(FOLDS))


# Each search's data, and what makes it. The rule was chosen on the first three.
BOOSTED = {
    "flights": (flights, lambda: xgboost("roc_auc")),
    "census": (census, lambda: lightgbm("roc_auc")),
    "wine": (wine, lambda: xgboost("r2", 100)),
    "airline": (airline, lambda: lightgbm("roc_auc")),
    "rare-delays": (rare_delays, in_time_order),
    "digits": (digits, lambda: xgboost("roc_auc_ovr")),
}
OTHERS = {"forest": (wine, lambda: forest("r2")), "svm": (wine, lambda: svm("r2"))}
SEARCHES = BOOSTED | OTHERS

FILES_NEEDED = {
    "census": CENSUS_FILE,
    "wine": WINE_FILE,
    "airline": AIRLINE_FILE,
    "rare-delays": AIRLINE_FILE,
    "forest": WINE_FILE,
    "svm": WINE_FILE,
}
PACKAGES_NEEDED = {"census": "lightgbm", "airline": "lightgbm"}


def data_for(name):
    """Return a search's X and y."""
    load, _ = SEARCHES[name]
    return load()


def arguments_for(name):
    """Return a search's model, space and options."""
    _, make = SEARCHES[name]
    return make()
