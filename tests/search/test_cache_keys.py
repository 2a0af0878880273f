"""A key changes with all that a fit depends on, and there is none where that can't be known."""

import collections
import dataclasses
import datetime
import enum
import functools
import importlib
import os
import re
import sys
import threading
import time

import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.special
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge
from sklearn.preprocessing import FunctionTransformer
from xgboost import XGBRegressor

from throughput.errors import Unkeyable
from throughput.search.cache.keys import Keys
from throughput.search.cache.library_files import library_digest

key_of = Keys().key_for

CODE = """
import functools
import numpy as np
import helpers
SCALE = np.array([{scale}])
class Step:
    power = {power}
    def __call__(self, X):
        return inner(X) ** self.power + helpers.shift() + self.more + disguised(X)
    @property
    def more(self):
        return {member}
def inner(X, offset={offset}):
    return X * SCALE + offset + {constant}
@functools.wraps(np.mean)
def disguised(X):
    return {wrapped}
"""
PARTS = ["scale", "power", "offset", "constant", "shift", "member", "wrapped"]


@pytest.mark.parametrize("name", PARTS)
def test_a_change_anywhere_in_the_users_code_changes_the_key(tmp_path, monkeypatch, name):
    def key(**values):
        values = dict.fromkeys(PARTS, 1) | values
        # Only what is used of a module counts, so a function that reads a file does no harm.
        code = f"def shift(): return {values['shift']}\ndef load(): return open('x')\n"
        (tmp_path / "helpers.py").write_text(code)
        monkeypatch.delitem(sys.modules, "helpers", raising=False)
        importlib.invalidate_caches()
        exec(CODE.format(**values), notebook := {"__name__": "__main__"})
        return key_of(FunctionTransformer(notebook["Step"]()))

    monkeypatch.syspath_prepend(tmp_path)
    assert key() == key() != key(**{name: 22})


def installed(tmp_path, monkeypatch, name, code):
    folder = tmp_path / "site-packages" / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "__init__.py").write_text(f"__version__ = '1.0'\n{code}\n")
    os.utime(folder / "__init__.py", (1e9, 1e9))
    monkeypatch.syspath_prepend(folder.parent)
    monkeypatch.delitem(sys.modules, name, raising=False)
    importlib.invalidate_caches()
    return importlib.import_module(name)


def test_an_installed_package_of_the_users_counts_by_its_code(tmp_path, monkeypatch):
    def key(body):
        return key_of(installed(tmp_path, monkeypatch, "ours", f"def step(X): return {body}").step)

    assert key("X") != key("X + 1")
    with pytest.raises(Unkeyable, match="step uses"):
        key("open(X).read()")


def test_a_library_counts_by_its_files_and_not_only_by_its_version(tmp_path, monkeypatch):
    def digest(code):
        installed(tmp_path, monkeypatch, "checkout", code)
        return library_digest("checkout")

    assert digest("A = 1") == digest("A = 1") != digest("A = 22")
    (tmp_path / "site-packages/checkout/later.py").touch()
    os.utime(tmp_path / "site-packages/checkout/later.py", (time.time() + 9,) * 2)
    with pytest.raises(Unkeyable, match="has changed since this process began"):
        library_digest("checkout")


def test_a_patched_method_of_a_library_counts(monkeypatch):
    before = key_of(Ridge())
    monkeypatch.setattr(Ridge, "predict", functools.wraps(Ridge.predict)(lambda self, X: X))
    assert key_of(Ridge()) != before


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"low": 0, "high": 1}, {"high": 1, "low": 0}),
        (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[1, 0])),
        (np.datetime64(1, "ns"), np.timedelta64(1, "ns")),
        (np.log, np.log1p),
        ("a".upper, "a".lower),
    ],
    ids=["order", "mask", "unit", "ufunc", "method"],
)
def test_values_that_differ_have_other_keys(one, other):
    assert key_of(one) != key_of(other)


def test_a_fitted_booster_counts_by_its_trees():
    X = np.arange(60.0).reshape(-1, 1)
    for model in (XGBRegressor(n_estimators=1), lightgbm.LGBMRegressor(n_estimators=1, verbose=-1)):
        assert key_of(model.fit(X, X[:, 0])) != key_of(model.fit(X, -X[:, 0]))


def imports_as_it_runs(X):
    from support import jobs

    return X + len(jobs.COMPILED)


def imports_a_reader(X):
    import pandas.io.parsers as parsers

    return parsers.read_csv(X)


@functools.cache
def is_wrapped(number):
    return number


LIMIT = 3
OUTSIDE = {
    "a vectorizer of files": CountVectorizer(input="filename"),
    "a parameter that names a file": lightgbm.LGBMRegressor(forcedbins_filename=__file__),
    "a model to go on from": {"last__init_model": __file__},
    "a reader as a step": FunctionTransformer(np.load),
    "a partial": functools.partial(pd.read_csv, "x"),
    "a lock": threading.Lock(),
    "a cached function": is_wrapped,
    "a ufunc of the user's": np.frompyfunc(lambda cell: cell, 1, 1),
    "a module of the user's": imports_as_it_runs,
    "a local import": imports_a_reader,
    "open": lambda X: open(X),  # noqa: PTH123, SIM115
    "SciPy": lambda X: scipy.io.loadmat(X),
    "NumPy": lambda X: np.fromfile(X),
    "a mapped file": lambda X: np.memmap(X),
    "a workbook": lambda X: pd.ExcelFile(X),
    "an option": lambda X: pd.get_option(X),
    "getattr": lambda X: getattr(pd, f"read_{X}")("x"),
    "a booster": lambda X: lightgbm.Booster(model_file=X),
    "a saved model": lambda X: XGBRegressor().load_model(X),
    "a query": lambda X: X.query("a < @LIMIT"),
    "the environment": lambda X: os.getenv(X),
    "the clock": lambda X: time.time(),
    "today": lambda X: datetime.date.today(),
    "now": lambda X: pd.Timestamp("now"),
    "hash": lambda X: hash(X),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_what_may_read_something_outside_has_no_key(name):
    with pytest.raises(Unkeyable):
        key_of(OUTSIDE[name])


class Size(enum.Enum):
    SMALL = 1


@dataclasses.dataclass(frozen=True)
class Settings:
    size: Size = Size.SMALL


Point = collections.namedtuple("Point", "x y")
WORD = re.compile(r"\w+")


class Features(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None, sample_weight=None):
        self.options = X.mean(numeric_only=True).to_dict()
        return self

    def transform(self, X):
        from sklearn.preprocessing import scale

        load = X.load_factor * X["query"].map(lambda text: len(WORD.findall(text)))
        days = pd.to_datetime(X["filename"]) - pd.Timedelta(days=getattr(self, "days", 1))
        values = np.column_stack([np.log1p(load), scipy.special.expit(load), days.dt.dayofweek])
        print(Point(1, 2), Settings(), np.linalg.norm(values), np.where(values > np.pi, 1, 0))
        return pd.DataFrame(scale(values)).astype(np.float32)


def test_ordinary_code_and_data_have_a_key():
    times = pd.date_range("2024-01-01", periods=2, tz="Europe/Paris")
    frame = pd.DataFrame({"a": ["x", None], "b": pd.Categorical([1, 2]), "c": times})
    frame = frame.assign(d=pd.array([1, None]), e=times.date, f=pd.cut([1, 2], 2))
    assert key_of((Features(), frame)) == key_of((Features(), frame))
