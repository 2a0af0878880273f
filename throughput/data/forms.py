"""Other forms of the same data, for estimators that can't take it as it is."""

from dataclasses import replace
from typing import Literal

import numpy as np
from msgspec.structs import replace as changed
from scipy import sparse

from throughput.data.arrays import table_of
from throughput.data.dataset import Dataset, require_memory
from throughput.data.encode import encode
from throughput.records.experiment import DataSpec

Form = Literal["encoded", "dense", "filled", "quantities"]


def reshape(data: Dataset, form: Form, available_bytes: int) -> Dataset:
    """Convert once, before the data is shared, so that no model's time includes it."""
    if form == "dense":
        return _dense(data, available_bytes)
    return {"encoded": _encoded, "filled": _filled, "quantities": _quantities}[form](data)


def _encoded(data: Dataset) -> Dataset:
    before = data.summary
    X = data.X.set_axis([c.name for c in before.columns], axis=1) if before.columns else data.X
    spec = DataSpec(task=before.task)
    result = encode(table_of(X, data.y, spec), spec)
    kept = {name: getattr(before, name) for name in ("target", "dropped_rows", "notes")}
    result = replace(result, summary=changed(result.summary, **kept))
    return result.noted("The estimator can't take text, so text was encoded as numbers.", result.X)


def _quantities(data: Dataset) -> Dataset:
    """Give a regressor the values of a target that was taken for classes."""
    y = np.asarray(data.class_values, np.float32)[data.y]
    return Dataset(data.X, y, changed(data.summary, task="regression", classes=None))


def _dense(data: Dataset, available_bytes: int) -> Dataset:
    if not sparse.issparse(data.X):
        return data
    require_memory(
        "the dense matrix that this estimator needs",
        2 * data.X.shape[0] * data.X.shape[1] * data.X.dtype.itemsize,
        available_bytes,
        'drop the columns with many categories, or set categorical = "native"',
    )
    return data.noted("The estimator needs dense input, so it was given that.", data.X.toarray())


def _filled(data: Dataset) -> Dataset:
    from sklearn.impute import SimpleImputer

    if hasattr(data.X, "iloc"):
        numbers = data.X.select_dtypes("number", exclude="timedelta")
        gappy = numbers.loc[:, numbers.isna().any()]
        whole = {name: float for name, column in gappy.items() if column.dtype.kind != "f"}
        X = data.X.astype(whole).fillna(gappy.mean().fillna(0).to_dict())
    else:
        X = SimpleImputer(keep_empty_features=True).fit_transform(data.X)
        X = X.tocsr() if sparse.issparse(X) else np.ascontiguousarray(X)
    return data.noted("The estimator takes no missing values, so each became its column's mean.", X)
