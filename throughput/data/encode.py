"""Turns a typed table into the dataset that is timed: a feature matrix, its labels and its task."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from throughput.data.columns import Values
from throughput.data.dataset import Dataset, fingerprint, size_of
from throughput.data.remedies import Setting
from throughput.data.table import Table
from throughput.errors import InputError
from throughput.records.experiment import DataSpec, Task
from throughput.records.run import Column, DataSummary

_ID_NOTE = '"{}" looks like an id: nearly every row has its own value. Leave it out with {}.'

_BLOCK_CELLS = 2**17
_MIN_BLOCK_ROWS = 1000

MIN_ROWS = 5
MAX_CLASSES = 1000
# Whole numbers with up to this many distinct values are taken for classes.
MAX_INFERRED_CLASSES = 20


def encode(table: Table, spec: DataSpec, dtype: Any = np.float32) -> Dataset:
    """Build the matrix, sparse if anything is one-hot, and number the classes from 0."""
    y, task, classes = read_target(table.target, spec.task)
    y = y if classes else y.astype(dtype)
    features, target, one_hot = table.features, table.target, spec.categorical == "one-hot"
    columns = summarise_columns(table, one_hot)
    if table.matrix is not None:
        X = table.matrix.astype(dtype, copy=False)
    elif all(column.type != "categorical" for column in features):
        X = dense_matrix(features, dtype)
    elif one_hot:
        X = one_hot_matrix(features, dtype)
    else:  # Libraries forbid some characters, so the names and the levels are plain.
        X = pd.DataFrame({f"f{n}": _coded(column, dtype) for n, column in enumerate(features)})
    summary = DataSummary(
        rows=X.shape[0],
        features=X.shape[1],
        task=task,
        classes=classes,
        fingerprint=fingerprint(X, y),
        size_bytes=size_of(X),
        target=target.name or None,
        columns=columns,
        dropped_rows=table.dropped_rows,
        notes=(*table.notes, *(_ID_NOTE.format(n, Setting("drop", [n])) for n in table.ids)),
    )
    values = np.unique(target.array).tolist() if classes and target.type == "number" else []
    return Dataset(X, y, summary, None if values in ([], [0, 1]) else values)


def summarise_columns(table: Table, one_hot: bool) -> tuple[Column, ...]:
    if table.matrix is None and all(column.missing.all() for column in table.features):
        raise InputError("there is no column with values besides the target; a model needs one")
    return tuple(
        Column(
            column.name, column.type, width_of(column) if one_hot else 1, int(column.missing.sum())
        )
        for column in table.features
    )


def width_of(column: Values) -> int:
    return len(column.levels) if column.type == "categorical" else 1


def dense_matrix(features: Sequence[Values], dtype: Any) -> np.ndarray:
    """Return columns of numbers side by side."""
    matrix = np.empty((len(features[0].array), len(features)), dtype)
    for rows in _blocks_of(matrix):
        matrix[rows] = np.array([column.array[rows] for column in features], dtype).T
    return matrix


def one_hot_matrix(features: Sequence[Values], dtype: Any) -> Any:
    """Store an entry for each cell, even a number's zero: xgboost takes a gap for missing."""
    shape = (len(features[0].array), len(features))
    index_type = np.int32 if shape[0] * shape[1] < 2**31 else np.int64
    data = np.ones(shape, dtype)
    indices = np.empty(shape, index_type)
    *offsets, width = accumulate(map(width_of, features), initial=0)
    has_gaps = False
    for rows in _blocks_of(data):
        for number, (column, offset) in enumerate(zip(features, offsets, strict=True)):
            values = column.array[rows]
            if column.type != "categorical":
                indices[rows, number] = offset
                data[rows, number] = values
            elif values.min() < 0:
                indices[rows, number] = np.where(values < 0, -1, values + offset)
                has_gaps = True
            else:
                indices[rows, number] = values + offset
    indptr = np.arange(0, data.size + 1, shape[1], dtype=index_type)
    if has_gaps:
        present = indices >= 0
        indptr[1:] = present.sum(axis=1).cumsum()
        data = data[present]
        indices = indices[present]
    return sparse.csr_matrix((data.ravel(), indices.ravel(), indptr), shape=(shape[0], width))


def _blocks_of(matrix: np.ndarray) -> Iterator[slice]:
    """Yield a few rows at a time, which stay in the CPU's cache while each column is written."""
    rows = max(_MIN_BLOCK_ROWS, _BLOCK_CELLS // matrix.shape[1])
    return (slice(start, start + rows) for start in range(0, len(matrix), rows))


def _coded(column: Values, dtype: Any) -> Any:
    if column.type != "categorical":
        return column.array.astype(dtype)
    return pd.Categorical.from_codes(column.array, np.arange(len(column.levels)))


def read_target(column: Values, task: Task | None) -> tuple[np.ndarray, Task, int | None]:
    """Return the labels, the task and the number of classes. Classes count from 0, in order."""
    where = f'the target "{column.name}"' if column.name else "the target"
    if (rows := len(column.array)) < MIN_ROWS:
        raise InputError(f"{where} has a value in {rows} rows; at least {MIN_ROWS} are needed")
    distinct = np.unique(column.array)
    if len(distinct) == 1:
        raise InputError(f"{where} has only one class; choose a column that varies")

    task = task or _infer(column, distinct)
    if task == "regression":
        if column.type == "categorical":
            raise InputError(f"{where} is text, so a regression is not possible")
        return column.array, task, None
    if task == "binary" and len(distinct) > 2:
        raise InputError(f'{where} has {len(distinct):,} values; use task = "multiclass"')
    if len(distinct) > min(MAX_CLASSES, max(MAX_INFERRED_CLASSES, rows // 2)):
        raise InputError(
            f"{where} has {len(distinct):,} classes in {rows:,} rows (the limits are "
            f"{MAX_CLASSES:,}, and half of the rows); check that it is the right column"
        )
    return np.searchsorted(distinct, column.array).astype(np.int32), task, len(distinct)


def _infer(column: Values, distinct: np.ndarray) -> Task:
    if len(distinct) == 2:
        return "binary"
    whole = column.type == "number" and bool((distinct == np.round(distinct)).all())
    few = len(distinct) <= min(MAX_INFERRED_CLASSES, len(column.array) // 2)
    return "multiclass" if column.type == "categorical" or (whole and few) else "regression"
