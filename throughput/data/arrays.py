"""Data that is already in memory: a DataFrame, an array or a sparse matrix."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace as changed
from pandas.api import types
from scipy import sparse

from throughput.data.cells import read_cells
from throughput.data.columns import Values
from throughput.data.dataset import Dataset, fingerprint, size_of
from throughput.data.dates import days
from throughput.data.encode import encode
from throughput.data.table import checked
from throughput.data.target import read_target
from throughput.errors import InputError
from throughput.records.experiment import DataSpec
from throughput.records.manifest import Column, ColumnType, DataSummary
from throughput.units import plural


def from_arrays(X: Any, y: Any, spec: DataSpec, encode_labels: bool = False) -> Dataset:
    """Keep `X` as the user's own code expects it. Rows with no label are dropped."""
    X = _matrix(X)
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
    if isinstance(data.X, np.ndarray) and data.X.ndim != 2:
        raise InputError(f"X has the shape {data.X.shape}; this workload needs rows and columns")
    if not isinstance(data.X, pd.DataFrame) and data.X.dtype.kind in "biuf":
        result = from_arrays(data.X, data.y, spec, encode_labels=True)
    else:
        frame = pd.DataFrame(data.X)
        names = [column.name for column in data.summary.columns] or list(map(str, frame))
        features = [_feature(name, frame.iloc[:, at], spec) for at, name in enumerate(names)]
        labels = _values(data.summary.target or "y", pd.Series(data.y), spec, as_text=True)
        result = encode(features, labels, spec)
    notes = tuple(dict.fromkeys(data.summary.notes + result.summary.notes))
    summary = changed(result.summary, dropped_rows=data.summary.dropped_rows, notes=notes)
    return replace(result, summary=summary)


def _matrix(X: Any) -> Any:
    if isinstance(X, pd.DataFrame):
        return X
    if not sparse.issparse(X):
        try:
            return np.asarray(X)
        except ValueError:
            raise InputError("the rows of X differ in length; give them all the same") from None
    X = X.tocsr()
    if (
        not X.has_canonical_format
    ):  # Libraries would sort it in place, and shared data is read-only.
        X = X.copy()
        X.sum_duplicates()
    return X


def _with_labels(data: Dataset, y: np.ndarray, spec: DataSpec, encode_labels: bool) -> Dataset:
    if y.shape[:1] != data.X.shape[:1]:
        raise InputError(f"X has {data.X.shape[0]:,} rows, but y has the shape {y.shape}")
    y = y[:, 0] if y.shape[1:] == (1,) else y
    data = replace(data, y=y)
    if y.ndim > 1:  # Several outputs: only the user's estimator knows what they mean.
        return data
    labels = _values("y", pd.Series(y), spec, as_text=True)
    if dropped := int(labels.missing.sum()):
        data, labels = data.take(np.flatnonzero(~labels.missing)), labels.where(~labels.missing)
    if y.dtype == object:  # With None gone, the labels may be plain numbers or booleans.
        data = replace(data, y=pd.Series(data.y).infer_objects().to_numpy())
        labels = _values("y", pd.Series(data.y), spec, as_text=True)
    target = read_target(labels, spec.task)
    summary = changed(
        data.summary,
        task=target.task,
        classes=target.classes,
        dropped_rows=dropped,
        notes=(f"Dropped {plural(dropped, 'row')} with no target.",) if dropped else (),
    )
    if not encode_labels:
        return Dataset(data.X, data.y, summary)
    classes = target.classes and (list(labels.levels) or np.unique(labels.array).tolist())
    return Dataset(data.X, target.y, summary, {"classes": classes})


def _type(column: Any) -> ColumnType:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "categorical"
    if types.is_bool_dtype(column):
        return "boolean"
    if types.is_datetime64_any_dtype(column) or types.is_timedelta64_dtype(column):
        return "date"
    return "number" if types.is_numeric_dtype(column) else "categorical"


def _feature(name: str, column: Any, spec: DataSpec) -> Values:
    as_text = isinstance(column.dtype, pd.CategoricalDtype) or name in spec.text
    try:
        return _values(name, column, spec, as_text)
    except InputError as error:
        raise InputError(
            f'{error} (in a DataFrame, convert it with astype(float) or astype("category"))'
        ) from None


def _values(name: str, column: Any, spec: DataSpec, as_text: bool) -> Values:
    column = column.infer_objects()
    kind = _type(column)
    if kind == "categorical":
        if column.dtype == object:
            column = column.map(str, na_action="ignore")
        return read_cells(name, column.astype("category").array, spec, as_text)
    if types.is_timedelta64_dtype(column):
        column = column / pd.Timedelta(days=1)
    is_moment = types.is_datetime64_any_dtype(column)
    array = days(column) if is_moment else column.to_numpy(float, na_value=np.nan)
    return checked(Values(name, kind, array))
