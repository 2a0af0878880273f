"""Other forms of the same data, for estimators that can't take it as it is."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import numpy as np
from scipy import sparse

from throughput.data.dataset import Dataset, require_memory
from throughput.records.experiment import DataSpec

Form = Literal["encoded", "dense", "filled"]


def reshape(data: Dataset, form: Form, available_bytes: int) -> Dataset:
    """Convert once, before the data is shared, so that no model's time includes it."""
    return _CONVERTERS[form](data, available_bytes)


def _encoded(data: Dataset, available_bytes: int) -> Dataset:
    from throughput.data.arrays import encoded

    result = encoded(data, DataSpec())
    return result.noted("The estimator can't take text, so text was encoded as numbers.", result.X)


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


def _filled(data: Dataset, available_bytes: int) -> Dataset:
    from sklearn.impute import SimpleImputer

    if hasattr(data.X, "iloc"):
        numbers = data.X.select_dtypes("number", exclude="timedelta")
        gappy = numbers.loc[:, numbers.isna().any()]
        whole = [name for name, column in gappy.items() if column.dtype.kind != "f"]
        means = gappy.mean().fillna(0).to_dict()
        X = data.X.astype(dict.fromkeys(whole, float)).fillna(means)
    else:
        imputer = SimpleImputer(keep_empty_features=True)
        X, means = imputer.fit_transform(data.X), imputer.statistics_.tolist()
        X = X.tocsr() if sparse.issparse(X) else np.ascontiguousarray(X)
    data = replace(data, legend=(data.legend or {}) | {"filled_with": means})
    where = " in a sparse matrix" * sparse.issparse(X)
    note = f"The estimator takes no missing values{where}, so each became its column's mean."
    return data.noted(note, X)


_CONVERTERS: dict[Form, Callable[[Dataset, int], Dataset]] = {
    "encoded": _encoded,
    "dense": _dense,
    "filled": _filled,
}
