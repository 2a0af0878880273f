"""Turns a typed table into the dataset that is timed: a feature matrix, its labels and its task.

Each column of a `Table` is a `Values`. Its `array` has floats with NaN for a missing value or, if
it is categorical, positions in its `levels` with -1 for missing. `spec` is the user's `[data]`
settings.
"""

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
    """Turn a typed table into a dataset: a feature matrix, labels, and a summary of both.

    The matrix is sparse if any column is one-hot, and a DataFrame if categories are kept as such.
    Classes are numbered from 0.
    """
    target = table.target
    y, task, classes = read_target(target, spec.task)
    if not classes:
        y = y.astype(dtype)

    features = table.features
    one_hot = spec.categorical == "one-hot"
    columns = summarise_columns(table, one_hot)
    # Data that came as a matrix, as libsvm's does, has no columns to encode.
    if table.matrix is not None:
        X = table.matrix.astype(dtype, copy=False)
    elif all(column.type != "categorical" for column in features):
        X = dense_matrix(features, dtype)
    elif one_hot:
        X = one_hot_matrix(features, dtype)
    else:
        X = _frame_with_categories(features, dtype)

    id_notes = [_ID_NOTE.format(name, Setting("drop", [name])) for name in table.ids]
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
        notes=(*table.notes, *id_notes),
    )

    # Classes that are numbers may be a quantity after all, unless they are just 0 and 1. Their
    # values are kept, so that a regressor can be given them back.
    class_values = np.unique(target.array).tolist() if classes and target.type == "number" else None
    if class_values == [0, 1]:
        class_values = None
    return Dataset(X, y, summary, class_values)


def summarise_columns(table: Table, one_hot: bool) -> tuple[Column, ...]:
    """Describe each feature column for reports, and refuse a table in which all are empty.

    `one_hot` says whether a categorical column counts as a feature for each level, or as one.
    """
    if table.matrix is None and all(column.missing.all() for column in table.features):
        raise InputError("there is no column with values besides the target; a model needs one")

    summaries = []
    for column in table.features:
        width = width_of(column) if one_hot else 1
        missing_rows = int(column.missing.sum())
        summaries.append(Column(column.name, column.type, width, missing_rows))
    return tuple(summaries)


def width_of(column: Values) -> int:
    """Return how many features a column becomes in one-hot encoding."""
    return len(column.levels) if column.type == "categorical" else 1


def dense_matrix(features: Sequence[Values], dtype: Any) -> np.ndarray:
    """Return columns of numbers side by side."""
    matrix = np.empty((len(features[0].array), len(features)), dtype)
    for rows in _blocks_of(matrix):
        matrix[rows] = np.array([column.array[rows] for column in features], dtype).T
    return matrix


def one_hot_matrix(features: Sequence[Values], dtype: Any) -> Any:
    """Return a CSR matrix of some columns, with a feature for each level of the categorical ones.

    Each cell is one stored entry, even a number's zero: xgboost takes an absent entry for missing.
    A missing category has no entry.
    """
    row_count = len(features[0].array)
    column_count = len(features)
    index_type = np.int32 if row_count * column_count < 2**31 else np.int64
    data = np.ones((row_count, column_count), dtype)
    indices = np.empty((row_count, column_count), index_type)
    # A column's offset is the index of its first feature.
    *offsets, width = accumulate(map(width_of, features), initial=0)

    has_gaps = False
    for rows in _blocks_of(data):
        for position, (column, offset) in enumerate(zip(features, offsets, strict=True)):
            values = column.array[rows]
            if column.type != "categorical":
                indices[rows, position] = offset
                data[rows, position] = values
            elif values.min() < 0:  # Missing categories are marked -1, and taken out below.
                indices[rows, position] = np.where(values < 0, -1, values + offset)
                has_gaps = True
            else:
                indices[rows, position] = values + offset

    indptr = np.arange(0, data.size + 1, column_count, dtype=index_type)
    if has_gaps:
        present = indices >= 0
        indptr[1:] = present.sum(axis=1).cumsum()
        data = data[present]
        indices = indices[present]
    return sparse.csr_matrix((data.ravel(), indices.ravel(), indptr), shape=(row_count, width))


def _blocks_of(matrix: np.ndarray) -> Iterator[slice]:
    """Yield slices of a few rows, which stay in the CPU's cache while each column is written."""
    rows = max(_MIN_BLOCK_ROWS, _BLOCK_CELLS // matrix.shape[1])
    return (slice(start, start + rows) for start in range(0, len(matrix), rows))


def _frame_with_categories(features: Sequence[Values], dtype: Any) -> Any:
    """Return a DataFrame of some columns, in which the categorical ones are pandas categories.

    Libraries forbid some characters, so the columns are named f0, f1, ... and levels are numbers.
    """
    columns = {}
    for position, column in enumerate(features):
        if column.type == "categorical":
            values = pd.Categorical.from_codes(column.array, np.arange(len(column.levels)))
        else:
            values = column.array.astype(dtype)
        columns[f"f{position}"] = values
    return pd.DataFrame(columns)


def read_target(column: Values, task: Task | None) -> tuple[np.ndarray, Task, int | None]:
    """Check a target column, and return its labels, the task and the number of classes.

    If `task` is None, it is inferred. Classes count from 0 in sorted order. For a regression, the
    number of classes is None.
    """
    where = f'the target "{column.name}"' if column.name else "the target"
    rows = len(column.array)
    if rows < MIN_ROWS:
        raise InputError(f"{where} has a value in {rows} rows; at least {MIN_ROWS} are needed")
    distinct = np.unique(column.array)
    if len(distinct) == 1:
        raise InputError(f"{where} has only one class; choose a column that varies")

    task = task or _infer_task(column, distinct)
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


def _infer_task(column: Values, distinct: np.ndarray) -> Task:
    """Guess the task from a target's `distinct` values. Text, or a few integers, are classes."""
    if len(distinct) == 2:
        return "binary"
    if column.type == "categorical":
        return "multiclass"
    are_whole = column.type == "number" and bool((distinct == np.round(distinct)).all())
    are_few = len(distinct) <= min(MAX_INFERRED_CLASSES, len(column.array) // 2)
    return "multiclass" if are_whole and are_few else "regression"
