"""Data that is already in memory: a DataFrame, an array or a sparse matrix."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace as changed
from pandas.api import types
from scipy import sparse

from throughput.data.cells import days, read_cells
from throughput.data.columns import Values
from throughput.data.dataset import Dataset, fingerprint, size_of
from throughput.data.encode import encode
from throughput.data.table import checked
from throughput.data.target import read_target
from throughput.errors import InputError
from throughput.records.experiment import DataSpec
from throughput.records.manifest import Column, ColumnType, DataSummary
from throughput.units import plural


def from_arrays(X: Any, y: Any, spec: DataSpec, encode_labels: bool = False) -> Dataset:
    """Keep `X` as the user's own code expects it. Rows with no label are dropped."""
    if sparse.issparse(X):
        X = X.tocsr()
    elif not isinstance(X, pd.DataFrame):
        X = np.asarray(X)
    if X.ndim == 0 or X.shape[0] == 0:
        raise InputError("X has no rows; give a DataFrame, an array or a sparse matrix")
    summary = DataSummary(X.shape[0], int(np.prod(X.shape[1:])), None, None, "", 0)
    data = Dataset(X, None, summary)
    if y is not None:
        data = _with_labels(data, np.asarray(y), spec, encode_labels)
    columns = X.items() if isinstance(X, pd.DataFrame) else ()
    summary = changed(
        data.summary,
        rows=data.X.shape[0],
        fingerprint=fingerprint(data.X, data.y),
        size_bytes=size_of(data.X),
        columns=tuple(Column(str(n), _type(c), 1, int(c.isna().sum())) for n, c in columns),
    )
    return replace(data, summary=summary)


def encoded(data: Dataset, spec: DataSpec) -> Dataset:
    """Encode in-memory data as if it had been read from a file."""
    if data.y is None or data.y.ndim != 1:
        raise InputError("this workload needs y, with one label for each row")
    spec = changed(spec, task=data.summary.task)
    if not isinstance(data.X, pd.DataFrame):
        return from_arrays(data.X, data.y, spec, encode_labels=True)
    features = [_values(str(name), column, spec) for name, column in data.X.items()]
    return encode(features, _values("y", pd.Series(data.y), spec), spec)


def _with_labels(data: Dataset, y: np.ndarray, spec: DataSpec, encode_labels: bool) -> Dataset:
    if y.shape[:1] != data.X.shape[:1]:
        raise InputError(f"X has {data.X.shape[0]:,} rows, but y has the shape {y.shape}")
    y = y[:, 0] if y.shape[1:] == (1,) else y
    data = replace(data, y=y)
    if y.ndim > 1:  # Several outputs: only the user's estimator knows what they mean.
        return data
    labels = _values("y", pd.Series(y), spec)
    if dropped := int(labels.missing.sum()):
        data, labels = data.take(np.flatnonzero(~labels.missing)), labels.where(~labels.missing)
    target = read_target(labels, spec.task)
    summary = changed(
        data.summary,
        task=target.task,
        classes=target.classes,
        dropped_rows=dropped,
        notes=(f"Dropped {plural(dropped, 'row')} with no target.",) if dropped else (),
    )
    return Dataset(data.X, target.y if encode_labels else data.y, summary)


def _type(column: Any) -> ColumnType:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "categorical"
    if types.is_bool_dtype(column):
        return "boolean"
    if types.is_datetime64_any_dtype(column):
        return "date"
    return "number" if types.is_numeric_dtype(column) else "categorical"


def _values(name: str, column: Any, spec: DataSpec) -> Values:
    column = column.infer_objects()
    kind = _type(column)
    if kind == "categorical":
        return read_cells(name, column.astype("category").array, spec, as_text=True)
    array = days(column) if kind == "date" else column.to_numpy(float, na_value=np.nan)
    return checked(Values(name, kind, array))
