"""Data that is in memory, as a DataFrame or a matrix, and its other forms that estimators need.

A `Dataset` is the `X` and `y` that models are timed on. A `Table` has typed columns that are yet to
be encoded, from which a sweep trains real models. `spec` is the user's `[data]` settings.
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from msgspec.structs import replace
from scipy import sparse

from throughput.data.cells import type_of
from throughput.data.columns import RawTable, Values, find_column
from throughput.data.dataset import Dataset, fingerprint, require_memory, size_of
from throughput.data.encode import encode, read_target
from throughput.data.table import KeyedFrame, Table, find_keys, read_table, typed_column
from throughput.errors import InputError
from throughput.records.experiment import DataSpec
from throughput.records.run import Column, DataSummary

# A conversion that an estimator may need: text to numbers, sparse to dense, missing values to
# their columns' means, or classes back to the numbers that they were made from.
Form = Literal["encoded", "dense", "filled", "quantities"]


def from_arrays(X: Any, y: Any, spec: DataSpec) -> Dataset:
    """Make a dataset of `X` and `y`, in the types that the user's own code expects.

    Nothing is encoded, but rows with no label are dropped. `y` may be None.
    """
    X, y = _checked_inputs(X, y)
    features = int(np.prod(X.shape[1:]))
    # The fingerprint and the size are filled in below, once unlabelled rows have gone.
    summary = DataSummary(
        X.shape[0], features, task=None, classes=None, fingerprint="", size_bytes=0
    )

    if y is not None and y.ndim == 1:  # With several outputs, only the estimator knows the task.
        # Row numbers stand in for X, to show which rows have a label.
        table = Table([], _typed_labels(y, spec), matrix=np.arange(len(y))).labelled()
        if table.dropped_rows:
            labelled_rows = table.matrix
            X = Dataset(X, None, summary).take(labelled_rows).X
            y = y[labelled_rows]
        if y.dtype == object:
            y = pd.Series(y).infer_objects().to_numpy()
        _, task, classes = read_target(table.target, spec.task)
        summary = replace(
            summary, task=task, classes=classes, dropped_rows=table.dropped_rows, notes=table.notes
        )

    named_columns = X.items() if isinstance(X, pd.DataFrame) else ()
    summary = replace(
        summary,
        rows=X.shape[0],
        fingerprint=fingerprint(X, y),
        size_bytes=size_of(X),
        columns=tuple(
            Column(str(name), type_of(cells), 1, int(cells.isna().sum()))
            for name, cells in named_columns
        ),
    )
    return Dataset(X, y, summary)


def table_of(
    X: Any, y: Any, spec: DataSpec, split_by: str | int | None = None, by: Sequence[str | int] = ()
) -> Table:
    """Make a typed table of in-memory data, as if it had been read from a file.

    If `y` is None, `spec.target` names the column of `X` to predict. `split_by` names the column
    that a sweep's folds follow, and `by` the columns that divide the rows into groups.
    """
    X, y = _checked_inputs(X, y)
    key_positions = _key_positions(X, by) if by else []
    if (y is None and spec.target is None) or (y is not None and y.ndim != 1):
        raise InputError("this workload needs y, with one label for each row")
    if X.ndim != 2:
        raise InputError(f"X has the shape {X.shape}; this workload needs rows and columns")

    is_numeric_matrix = not isinstance(X, pd.DataFrame) and X.dtype.kind in "biuf"
    if y is not None and is_numeric_matrix:
        if spec.drop or spec.text or spec.weight is not None:
            raise InputError("data: drop, text and weight need columns; give X as a DataFrame")
        return Table([], _typed_labels(y, spec), matrix=X).labelled()

    raw = RawTable.of_frame(pd.DataFrame(X), spec)
    # These stay categories even if they look like numbers. A spec counts columns from 1.
    text_columns = [
        position + 1
        for position, column in enumerate(raw.columns)
        if column.dtype == "category" and position not in key_positions
    ]
    if y is not None:
        raw.names.append("y")
        raw.columns.append(pd.Series(y))
        target_number = len(raw.names)
        spec = replace(spec, target=target_number)
        if _typed_labels(y, spec).type == "categorical":
            text_columns.append(target_number)
    spec = replace(spec, text=(*spec.text, *text_columns))

    try:
        return read_table(raw._replace(spec=spec), split_by, by)
    except InputError as error:
        error.add_note('In a DataFrame, convert a column with astype(float) or astype("category").')
        raise


def frame_of(X: Any, y: Any, spec: DataSpec, by: Sequence[str | int]) -> KeyedFrame:
    """Prepare a DataFrame for a function that is called on each group, with no change of types.

    `by` names the key columns, which are kept even if `spec.drop` lists them. If `y` is None,
    `spec.target` may name the column to predict. The result has the frame, the labels of its keys
    and its target, and `y`.
    """
    X, y_array = _checked_inputs(X, y)
    keys = X.columns[_key_positions(X, by)].tolist()
    names = list(map(str, X))
    dropped = X.columns[[find_column(names, name, "drop") for name in spec.drop]]
    frame = X.drop(columns=dropped.difference(keys, sort=False))

    if y is not None or spec.target is None:
        return KeyedFrame(frame, keys, y=y if hasattr(y, "iloc") else y_array)
    target = X.columns[find_column(names, spec.target, "target")]
    return KeyedFrame(frame, keys, target=target, y=X[target])


def _key_positions(X: Any, by: Sequence[str | int]) -> list[int]:
    """Return the positions of the columns that `by` names, which divide the rows into groups."""
    if not isinstance(X, pd.DataFrame):
        raise InputError("sweep.by: this needs named columns; give X as a DataFrame")
    return find_keys(list(map(str, X)), by, None)


def _typed_labels(y: np.ndarray, spec: DataSpec) -> Values:
    """Return `y` as a typed column. Labels that are given as text stay text, even "1" and "2"."""
    series = pd.Series(y).infer_objects()
    is_text = any(isinstance(label, str) for label in series.dropna().head(1))
    return typed_column("y", series, spec, "categorical" if is_text else None)


def _checked_inputs(X: Any, y: Any) -> tuple[Any, np.ndarray | None]:
    """Return `X` as a DataFrame, a CSR matrix or an array, and `y` as an array or None.

    They must have the same number of rows. A `y` of one column is flattened.
    """
    if sparse.issparse(X):
        X = X.tocsr()
        if not X.has_canonical_format:  # Libraries would sort it in place, and it is read-only.
            X = X.copy()
            X.sum_duplicates()
    elif not isinstance(X, pd.DataFrame):
        try:
            X = np.asarray(X)
        except ValueError:
            raise InputError("the rows of X differ in length; give them all the same") from None
    if X.ndim == 0 or X.shape[0] == 0:
        raise InputError("X has no rows; give a DataFrame, an array or a sparse matrix")
    if y is None:
        return X, None

    y = np.asarray(y)
    if y.shape[:1] != X.shape[:1]:
        raise InputError(f"X has {X.shape[0]:,} rows, but y has the shape {y.shape}")
    if y.shape[1:] == (1,):
        y = y[:, 0]
    return X, y


def convert(data: Dataset, form: Form, available_bytes: int) -> Dataset:
    """Convert a dataset to a form that an estimator needs. A dense one must fit `available_bytes`.

    This is done once, before the data is shared, so that no model's time includes it.
    """
    if form == "dense":
        return _as_dense(data, available_bytes)
    conversions = {
        "encoded": _with_text_encoded,
        "filled": _with_gaps_filled,
        "quantities": _with_target_as_quantity,
    }
    return conversions[form](data)


def _with_text_encoded(data: Dataset) -> Dataset:
    """Encode a dataset's text as numbers, as a file's would be."""
    before = data.summary
    X = data.X
    # The summary has each column's name as text.
    if before.columns:
        X = X.set_axis([column.name for column in before.columns], axis=1)
    spec = DataSpec(task=before.task)
    encoded = encode(table_of(X, data.y, spec), spec)

    summary = replace(
        encoded.summary, target=before.target, dropped_rows=before.dropped_rows, notes=before.notes
    )
    note = "The estimator can't take text, so text was encoded as numbers."
    return replace(encoded, summary=summary).with_converted_X(note, encoded.X)


def _with_target_as_quantity(data: Dataset) -> Dataset:
    """Turn class numbers back into the target's own values, for a regressor.

    A target with a few whole values was taken for classes, and `class_values` has each one's value.
    """
    y = np.asarray(data.class_values, np.float32)[data.y]
    return Dataset(data.X, y, replace(data.summary, task="regression", classes=None))


def _as_dense(data: Dataset, available_bytes: int) -> Dataset:
    """Make a sparse dataset dense, or refuse if two copies of that would not fit in memory."""
    if not sparse.issparse(data.X):
        return data
    require_memory(
        "the dense matrix that this estimator needs",
        2 * data.X.shape[0] * data.X.shape[1] * data.X.dtype.itemsize,
        available_bytes,
        'drop the columns with many categories, or set categorical = "native"',
    )
    return data.with_converted_X(
        "The estimator needs dense input, so it was given that.", data.X.toarray()
    )


def _with_gaps_filled(data: Dataset) -> Dataset:
    """Replace each missing number with its column's mean, or with 0 if the column is empty."""
    from sklearn.impute import SimpleImputer

    if hasattr(data.X, "iloc"):
        numbers = data.X.select_dtypes("number", exclude="timedelta")
        with_gaps = numbers.loc[:, numbers.isna().any()]
        # A column of integers could not hold its mean.
        to_float = {name: float for name, column in with_gaps.items() if column.dtype.kind != "f"}
        means = with_gaps.mean().fillna(0).to_dict()
        X = data.X.astype(to_float).fillna(means)
    else:
        X = SimpleImputer(keep_empty_features=True).fit_transform(data.X)
        X = X.tocsr() if sparse.issparse(X) else np.ascontiguousarray(X)
    return data.with_converted_X(
        "The estimator takes no missing values, so each became its column's mean.", X
    )
