"""Random tables, estimators and forms of new rows, for the tests against plain equivalents.

A draw follows from its seed. `DRAWS=500 pytest tests/differential` makes that many of each test.
"""

import io
import os
import random

import numpy as np
import pandas as pd
import polars as pl
import pytest
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble, linear_model, svm, tree
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from xgboost import XGBClassifier, XGBRegressor


def draws(usual):
    return pytest.mark.parametrize("seed", range(int(os.environ.get("DRAWS", usual))))


class Draw(random.Random):
    """Prints each choice, which pytest shows if the test fails."""

    def __init__(self, seed):
        super().__init__(seed)
        self.numpy = np.random.default_rng(seed)

    def pick(self, name, choices):
        chosen = self.choice(list(choices))
        print(f"{name}: {chosen}")
        return choices[chosen] if isinstance(choices, dict) else chosen

    def maybe(self, name, share=0.5):
        chosen = self.random() < share
        print(f"{name}: {chosen}")
        return chosen


def _times(numbers, zone=None):
    return pd.Series(pd.Timestamp("2024-03-29 23:00", tz=zone) + pd.to_timedelta(numbers * 25, "h"))


def _among(values, dtype=None):
    return lambda numbers: pd.Series(np.array(values, object)[numbers], dtype=dtype).infer_objects()


def _category(values, ordered=False):
    return lambda numbers: pd.Series(pd.Categorical.from_codes(numbers, values, ordered))


# Each turns the numbers from 0 to 3 into a column.
KEYS = {
    "text": _among(["north", "south east", "Łódź", "=x"]),
    "integers": _among([7, 3, 12, 0]),
    "float32": _among([1.1, 2.2, 0.3, 4.0], np.float32),
    "float64": _among([1.1, 2.2, 0.3, 4.0]),
    "with a gap": _among([5.0, np.nan, 1.0, 2.0]),
    "category": _category(["d", "b", "c", "a"]),
    "times": _times,
    "zoned times": lambda numbers: _times(numbers, "Europe/Paris"),
}
LEVELS = {
    "text": _among(["red", "dark  green", "blue", "Łódź"]),
    "codes": _among(["007", "010", "123", "020"]),
    "integers": _among([12, 1, 6, 11]),
    "category of text": _category(["m", "xl", "s", "l"]),
    "ordered category": _category(["s", "m", "l", "xl"], ordered=True),
    "category of integers": _category([12, 1, 6, 11]),
    "truths": _among([True, False, False, True]),
    "truths with gaps": _among([True, False, np.nan, True]),
    "days": lambda numbers: _times(numbers).dt.date,
}
LABELS = {
    "from 0": [0, 1, 2],
    "from 1": [1, 2, 3],
    "text": ["late", "early", "on time"],
    "signs": [-1, 1, 5],
    "truths": [False, True],
}


def target(draw, signal):
    """Return a quantity, or two or three classes, and the number of those or 0."""
    count = draw.pick("classes", [0, 0, 2, 2, 3])
    if not count:
        return signal, 0
    labels = np.array(draw.pick("labels", LABELS)[:count])
    shares = [0.7] if len(labels) == 2 else [0.4, 0.75]
    return labels[np.digitize(signal, np.quantile(signal, shares))], len(labels)


def features(draw, rows, kinds=LEVELS):
    """Return a frame of two numbers, a level and a time, and a signal that depends on them all."""
    random = draw.numpy
    levels, days = random.integers(4, size=(2, rows))
    frame = pd.DataFrame(
        {
            "price": (random.integers(-40, 40, rows) / 8).astype(draw.pick("price", ["f4", "f8"])),
            "count": random.integers(9, size=rows),
            "level": draw.pick("level", kinds)(levels),
            "time": _times(days, draw.pick("zone", [None, "Europe/Paris"])),
        }
    )
    signal = frame["price"] + frame["count"] / 3 + 2 * levels + days + random.normal(size=rows)
    return frame, signal.to_numpy(float)


def hours(frame):
    return frame["time"].dt.hour.to_frame()


def own_steps(final):
    """A user's Pipeline, which is right only if each column has the type that it had."""
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["level"]),
        (FunctionTransformer(hours), ["time"]),
        (make_pipeline(SimpleImputer(), StandardScaler()), ["price", "count"]),
    )
    return Pipeline([("columns", columns), ("last", final)])


def estimators(has_classes, rounds=6):
    """Return small estimators of all four libraries, by name."""
    lightgbm = {"min_child_samples": 3, "verbose": -1, "n_jobs": 1}
    catboost = {"depth": 3, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
    pairs = {
        "linear": (linear_model.Ridge(), linear_model.LogisticRegression()),
        "svm": (svm.SVR(), svm.SVC()),
        "tree": (tree.DecisionTreeRegressor(), tree.DecisionTreeClassifier()),
        "forest": (ensemble.ExtraTreesRegressor(rounds), ensemble.RandomForestClassifier(rounds)),
        "boosting": (ensemble.GradientBoostingRegressor(), ensemble.GradientBoostingClassifier()),
        "histograms": (
            ensemble.HistGradientBoostingRegressor(max_iter=rounds, min_samples_leaf=3),
            ensemble.HistGradientBoostingClassifier(max_iter=rounds, min_samples_leaf=3),
        ),
        "xgboost": [
            kind(max_depth=3, n_jobs=1, enable_categorical=True)
            for kind in (XGBRegressor, XGBClassifier)
        ],
        "lightgbm": (LGBMRegressor(**lightgbm), LGBMClassifier(**lightgbm)),
        "catboost": [
            kind(iterations=rounds, **catboost) for kind in (CatBoostRegressor, CatBoostClassifier)
        ],
    }
    chosen = {name: pair[bool(has_classes)] for name, pair in pairs.items()}
    for model in chosen.values():
        settings = {"random_state": 0, "n_estimators": rounds}
        model.set_params(**{name: settings[name] for name in settings.keys() & model.get_params()})
    return chosen


def with_a_gap(frame):
    """Add a row with no level and no count, which turns columns of integers into floats."""
    last = frame.tail(1).assign(level=np.nan, count=np.nan)
    plain = frame.astype({"level": object})
    return pd.concat([plain, last[frame.columns]], ignore_index=True).infer_objects()


def through_csv(frame):
    """pandas reads no times by itself, and keys must be those, so that column is put back."""
    read = pd.read_csv(io.StringIO(frame.to_csv(index=False)))
    if "key" in frame and frame["key"].dtype.kind == "M":
        read["key"] = frame["key"].array
    return read


def in_utc(frame):
    zoned = frame.select_dtypes("datetimetz")
    return frame.assign(**{name: column.dt.tz_convert("UTC") for name, column in zoned.items()})


def with_own_categories(frame):
    levels = frame.select_dtypes("category")
    return frame.astype(dict.fromkeys(levels, object)).astype(dict.fromkeys(levels, "category"))


# The same rows, as they may come back to a model.
FORMS = {
    "as they were": lambda frame: frame,
    "other order": lambda frame: frame[frame.columns[::-1]].assign(other=1),
    "through CSV": through_csv,
    "through Parquet": lambda frame: pd.read_parquet(io.BytesIO(frame.to_parquet())),
    "polars": lambda frame: pl.from_pandas(through_parquet_types(frame)),
    "nullable": lambda frame: frame.convert_dtypes(),
    "UTC": in_utc,
    "own categories": with_own_categories,
}


def through_parquet_types(frame):
    """polars has categories of text alone."""
    levels = frame.select_dtypes("category")
    numbers = [name for name, column in levels.items() if column.cat.categories.dtype.kind != "O"]
    return frame.astype(dict.fromkeys(numbers, object)).infer_objects()


def assert_same(found, expected):
    expected = np.asarray(expected)
    assert np.shape(found) == expected.shape
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(np.asarray(found, float), expected, rtol=1e-5, atol=1e-5)
    else:
        assert np.asarray(found).tolist() == expected.tolist()
