"""Data that is in memory, as a DataFrame or a matrix, and its other forms that estimators need."""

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

Form = Literal["encoded", "dense", "filled", "quantities"]


def from_arrays(X: Any, y: Any, spec: DataSpec) -> Dataset:
    """Keep `X` and `y` as the user's own code expects them. Rows with no label are dropped."""
    X, y = _checked(X, y)
    summary = DataSummary(X.shape[0], int(np.prod(X.shape[1:])), None, None, "", 0)
    if y is not None and y.ndim == 1:  # With several outputs, only the estimator knows the task.
        table = Table([], _labels(y, spec), matrix=np.arange(len(y))).labelled()
        if table.dropped_rows:
            X, y = Dataset(X, None, summary).take(table.matrix).X, y[table.matrix]
        y = pd.Series(y).infer_objects().to_numpy() if y.dtype == object else y
        _, task, classes = read_target(table.target, spec.task)
        summary = replace(
            summary, task=task, classes=classes, dropped_rows=table.dropped_rows, notes=table.notes
        )
    columns = X.items() if isinstance(X, pd.DataFrame) else ()
    summary = replace(
        summary,
        rows=X.shape[0],
        fingerprint=fingerprint(X, y),
        size_bytes=size_of(X),
        columns=tuple(Column(str(n), type_of(c), 1, int(c.isna().sum())) for n, c in columns),
    )
    return Dataset(X, y, summary)


def table_of(
    X: Any, y: Any, spec: DataSpec, split_by: str | int | None = None, by: Sequence[str | int] = ()
) -> Table:
    """Type in-memory data as if it had been read from a file. A frame may hold its own target."""
    X, y = _checked(X, y)
    keys = _keys_of(X, by) if by else []
    if (y is None and spec.target is None) or (y is not None and y.ndim != 1):
        raise InputError("this workload needs y, with one label for each row")
    if X.ndim != 2:
        raise InputError(f"X has the shape {X.shape}; this workload needs rows and columns")
    if y is not None and not isinstance(X, pd.DataFrame) and X.dtype.kind in "biuf":
        if spec.drop or spec.text or spec.weight is not None:
            raise InputError("data: drop, text and weight need columns; give X as a DataFrame")
        return Table([], _labels(y, spec), matrix=X).labelled()
    raw = RawTable.of_frame(pd.DataFrame(X), spec)
    text = [n for n, column in enumerate(raw.columns, start=1) if column.dtype == "category"]
    text = [number for number in text if number - 1 not in keys]
    if y is not None:
        raw.names.append("y")
        raw.columns.append(pd.Series(y))
        spec = replace(spec, target=len(raw.names))
        text += [len(raw.names)] if _labels(y, spec).type == "categorical" else []
    try:
        return read_table(raw._replace(spec=replace(spec, text=(*spec.text, *text))), split_by, by)
    except InputError as error:
        error.add_note('In a DataFrame, convert a column with astype(float) or astype("category").')
        raise


def frame_of(X: Any, y: Any, spec: DataSpec, by: Sequence[str | int]) -> KeyedFrame:
    """Keep a DataFrame's columns just as they are. It may hold its own target."""
    X, values = _checked(X, y)
    keys, names = X.columns[_keys_of(X, by)].tolist(), list(map(str, X))
    dropped = X.columns[[find_column(names, name, "drop") for name in spec.drop]]
    keyed = KeyedFrame(X.drop(columns=dropped.difference(keys, sort=False)), keys)
    if y is not None or spec.target is None:
        return keyed._replace(y=y if hasattr(y, "iloc") else values)
    target = X.columns[find_column(names, spec.target, "target")]
    return keyed._replace(target=target, y=X[target])


def _keys_of(X: Any, by: Sequence[str | int]) -> list[int]:
    if not isinstance(X, pd.DataFrame):
        raise InputError("sweep.by: this needs named columns; give X as a DataFrame")
    return find_keys(list(map(str, X)), by, None)


def _labels(y: np.ndarray, spec: DataSpec) -> Values:
    """Labels that are given as text stay text."""
    series = pd.Series(y).infer_objects()
    is_text = any(isinstance(label, str) for label in series.dropna().head(1))
    return typed_column("y", series, spec, "categorical" if is_text else None)


def _checked(X: Any, y: Any) -> tuple[Any, np.ndarray | None]:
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
    if y is not None and (y := np.asarray(y)).shape[:1] != X.shape[:1]:
        raise InputError(f"X has {X.shape[0]:,} rows, but y has the shape {y.shape}")
    return X, y[:, 0] if y is not None and y.shape[1:] == (1,) else y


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
    result = replace(result, summary=replace(result.summary, **kept))
    return result.noted("The estimator can't take text, so text was encoded as numbers.", result.X)


def _quantities(data: Dataset) -> Dataset:
    """Give a regressor the values of a target that was taken for classes."""
    y = np.asarray(data.class_values, np.float32)[data.y]
    return Dataset(data.X, y, replace(data.summary, task="regression", classes=None))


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
