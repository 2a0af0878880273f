"""A matrix with its labels, and the ways it is cut, reshaped and shared."""

import hashlib
import os
from pathlib import Path
from typing import Any, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from scipy import sparse

from throughput.errors import InputError
from throughput.records.run import DataSummary
from throughput.units import size

HOLD_OUT_SHARE = 0.2


class Dataset(Struct, frozen=True):
    """The data that models are timed on, with a summary of it for reports.

    `X` is an array, a CSR matrix or a DataFrame. `y` is an array, or None.
    """

    X: Any
    y: Any
    summary: DataSummary
    # The target's own value for each class in `y`, if those were numbers other than just 0 and 1.
    # A regressor can then be given them back.
    class_values: list[float] | None = None

    def with_converted_X(self, note: str, X: Any) -> Self:
        """Return the dataset with a converted `X`, and a note for reports on what changed."""
        summary = replace(self.summary, notes=(*self.summary.notes, note), size_bytes=size_of(X))
        return replace(self, X=X, summary=summary)

    def take(self, rows: slice | np.ndarray) -> Self:
        """Select rows. A slice is a view, which keeps mapped data shared."""
        X = _take_rows(self.X, rows)
        y = None if self.y is None else self.y[rows]
        return replace(self, X=X, y=y)

    def split(self) -> tuple[Self, Self]:
        """Return the training rows and the hold-out."""
        training_rows = round(self.X.shape[0] * (1 - HOLD_OUT_SHARE))
        return self.take(slice(training_rows)), self.take(slice(training_rows, None))

    def shuffled(self, max_rows: int | None = None) -> Self:
        """Return the rows in a fixed random order, and at most `max_rows` of them."""
        return self.take(self.shuffled_order()[:max_rows])

    def shuffled_order(self) -> np.ndarray:
        """Return the row numbers in a random order that is the same on every call.

        One row of each class comes first, so that even a few leading rows have every class.
        """
        order = np.random.default_rng(0).permutation(self.X.shape[0])
        if self.summary.classes:
            import pandas as pd

            repeated = pd.Series(self.y[order]).duplicated().to_numpy()
            order = np.concatenate([order[~repeated], order[repeated]])
        return order

    def sample(self, rows: int = 500) -> Self:
        """Take a few rows to try a workload on, led by one with a missing value if there is any.

        The missing value makes a small fit show whether the estimator accepts such values.
        """
        row_with_gap = rows_with_gaps(self.X)[:1]
        return self.take(np.concatenate([row_with_gap, self.shuffled_order()[:rows]]))

    def save(self, path: Path) -> None:
        """Write the dataset to a file that workers can map with `open`."""
        import joblib

        with path.open("wb") as file:
            joblib.dump(self, file)
            file.flush()
            os.fsync(file.fileno())  # Or the kernel writes it back while models are timed.

    @classmethod
    def open(cls, path: Path) -> "Dataset":
        """Map a saved dataset read-only, so that all workers hold the same pages."""
        import joblib

        data: Dataset = joblib.load(path, mmap_mode="r")
        return replace(data, X=unmapped(data.X), y=unmapped(data.y))


def unmapped(values: Any) -> Any:
    """Return a memmap as a plain array on the same memory: the subclass slows every operation."""
    return np.asarray(values) if isinstance(values, np.memmap) else values


def _take_rows(X: Any, rows: slice | np.ndarray) -> Any:
    """Select rows of a DataFrame, an array or a CSR matrix. A run of rows is not copied."""
    if hasattr(X, "iloc"):
        return X.iloc[rows]
    if sparse.issparse(X) and isinstance(rows, slice) and rows.step in (None, 1):
        return _sparse_view(X, rows)
    return X[rows]


def _sparse_view(X: Any, rows: slice) -> Any:
    """Return a run of a CSR matrix's rows that shares the matrix's values.

    SciPy's own slicing copies, and so does its constructor when given a small part of an array.
    """
    start, stop, _ = rows.indices(X.shape[0])
    stop = max(start, stop)
    first_entry = X.indptr[start]
    end_entry = X.indptr[stop]

    view = type(X)((stop - start, X.shape[1]), dtype=X.dtype)
    view.data = unmapped(X.data)[first_entry:end_entry]
    view.indices = unmapped(X.indices)[first_entry:end_entry]
    view.indptr = unmapped(X.indptr)[start : stop + 1]
    if first_entry:
        view.indptr = view.indptr - first_entry
    return view


def rows_with_gaps(X: Any) -> np.ndarray:
    """Return the number of each row that has some column's first missing value.

    A gap is a missing value. For a sparse matrix, return only the first row that has any.
    """
    import pandas as pd

    if sparse.issparse(X):
        first_gap = np.flatnonzero(pd.isna(X.data))[:1]
        return np.searchsorted(X.indptr, first_gap, side="right") - 1
    missing = np.asarray(pd.isna(X)).reshape(X.shape[0], -1)
    first_gap_of_column = missing.argmax(axis=0)
    return np.unique(first_gap_of_column[missing.any(axis=0)])


def is_full_and_unsorted(X: Any) -> bool:
    """Whether `X` is a CSR matrix that stores every cell, with some row's columns out of order.

    xgboost's own fit then takes the values for other columns', and may write outside its memory.
    """
    is_full = sparse.issparse(X) and X.format == "csr" and X.nnz >= X.shape[0] * X.shape[1]
    return is_full and not X.has_sorted_indices


def size_of(X: Any) -> int:
    """Return the bytes that a frame, an array or a CSR matrix takes in memory."""
    if hasattr(X, "iloc"):
        return int(X.memory_usage().sum())
    if hasattr(X, "estimated_size"):  # A polars frame.
        return int(X.estimated_size())
    parts = (X.data, X.indices, X.indptr) if sparse.issparse(X) else (X,)
    return sum(part.nbytes for part in parts)


def fingerprint(*matrices: Any) -> str:
    """Return a short hash of the values and shapes of some matrices, of which any may be None.

    The hash shows whether two runs used the same data. Column names, and how a file spelled the
    values, play no part.
    """
    digest = hashlib.sha256()
    for matrix in matrices:
        if matrix is None:
            continue
        digest.update(repr(matrix.shape).encode())
        if sparse.issparse(matrix):
            parts = [matrix.data, matrix.indices, matrix.indptr]
        elif hasattr(matrix, "iloc") or matrix.dtype.kind not in "biuf":
            parts = [_row_hashes(matrix)]
        else:
            parts = [matrix]
        for part in parts:
            digest.update(np.ascontiguousarray(part).data)
    return digest.hexdigest()[:16]


def _row_hashes(matrix: Any) -> Any:
    """Hash each row of a DataFrame or of an array of objects, whose bytes are not their values."""
    import pandas as pd

    frame = pd.DataFrame(matrix if hasattr(matrix, "iloc") else matrix.reshape(len(matrix), -1))
    try:
        return pd.util.hash_pandas_object(frame, index=False).to_numpy()
    except TypeError:  # Some cells are lists or dicts.
        return pd.util.hash_pandas_object(frame.map(repr), index=False).to_numpy()


def require_memory(what: str, needed_bytes: float, available_bytes: float, remedy: str) -> None:
    """Raise an `InputError` that names `what` and a `remedy`, if memory would not suffice."""
    if needed_bytes > available_bytes:
        raise InputError(
            f"{what} is too large for memory: it needs about {size(needed_bytes)}, and "
            f"{size(available_bytes)} is available; {remedy}"
        )
