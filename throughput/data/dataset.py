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
    """`X` is an array, a CSR matrix or a DataFrame. `y` is an array, or None."""

    X: Any
    y: Any
    summary: DataSummary
    # Where `y` numbers classes that could be quantities, as 0 and 1 are not, the value of each.
    class_values: list[float] | None = None

    def noted(self, note: str, X: Any) -> Self:
        """Return the same data in another form, with a note that says so."""
        notes = (*self.summary.notes, note)
        return replace(self, X=X, summary=replace(self.summary, notes=notes, size_bytes=size_of(X)))

    def take(self, rows: slice | np.ndarray) -> Self:
        """Select rows. A slice is a view, which keeps mapped data shared."""
        return replace(self, X=_take(self.X, rows), y=None if self.y is None else self.y[rows])

    def split(self) -> tuple[Self, Self]:
        """Return the training rows and the hold-out."""
        edge = round(self.X.shape[0] * (1 - HOLD_OUT_SHARE))
        return self.take(slice(edge)), self.take(slice(edge, None))

    def shuffled(self, max_rows: int | None = None) -> Self:
        return self.take(self.mixed_order()[:max_rows])

    def mixed_order(self) -> np.ndarray:
        """Mix the rows, always alike. A row of each class leads, so any cut trains on all."""
        order = np.random.default_rng(0).permutation(self.X.shape[0])
        if self.summary.classes:
            import pandas as pd

            repeated = pd.Series(self.y[order]).duplicated().to_numpy()
            order = np.concatenate([order[~repeated], order[repeated]])
        return order

    def sample(self, rows: int = 500) -> Self:
        """Take a few rows to try a workload on, led by one with a missing value if there is any."""
        return self.take(np.concatenate([rows_with_gaps(self.X)[:1], self.mixed_order()[:rows]]))

    def save(self, path: Path) -> None:
        import joblib

        with path.open("wb") as file:
            joblib.dump(self, file)
            file.flush()
            os.fsync(file.fileno())  # Or the kernel writes it back in the middle of a trial.

    @classmethod
    def open(cls, path: Path) -> "Dataset":
        """Map a saved dataset read-only, so that all workers hold the same pages."""
        import joblib

        data: Dataset = joblib.load(path, mmap_mode="r")
        return replace(data, X=unmapped(data.X), y=unmapped(data.y))


def unmapped(values: Any) -> Any:
    """Drop the memmap subclass, which would slow every operation on it."""
    return np.asarray(values) if isinstance(values, np.memmap) else values


def _take(X: Any, rows: slice | np.ndarray) -> Any:
    if hasattr(X, "iloc"):
        return X.iloc[rows]
    if not (sparse.issparse(X) and isinstance(rows, slice) and rows.step in (None, 1)):
        return X[rows]
    # SciPy's own slicing copies, and so does its constructor when given a small part of an array.
    start, stop, _ = rows.indices(X.shape[0])
    stop = max(start, stop)
    first, last = X.indptr[start], X.indptr[stop]
    view = type(X)((stop - start, X.shape[1]), dtype=X.dtype)
    view.data, view.indices = unmapped(X.data)[first:last], unmapped(X.indices)[first:last]
    view.indptr = unmapped(X.indptr)[start : stop + 1]
    if first:
        view.indptr = view.indptr - first
    return view


def rows_with_gaps(X: Any) -> np.ndarray:
    """Return a row with a missing value in each column that has any or, if sparse, one in all."""
    import pandas as pd

    if sparse.issparse(X):
        return np.searchsorted(X.indptr, np.flatnonzero(pd.isna(X.data))[:1], side="right") - 1
    missing = np.asarray(pd.isna(X)).reshape(X.shape[0], -1)
    return np.unique(missing.argmax(axis=0)[missing.any(axis=0)])


def is_full_and_unsorted(X: Any) -> bool:
    """Whether a CSR matrix stores every cell, and some row's out of order.

    xgboost's own fit then takes the values for other columns', and may write outside its memory.
    """
    is_full = sparse.issparse(X) and X.format == "csr" and X.nnz >= X.shape[0] * X.shape[1]
    return is_full and not X.has_sorted_indices


def size_of(X: Any) -> int:
    if hasattr(X, "iloc"):
        return int(X.memory_usage().sum())
    if hasattr(X, "estimated_size"):  # It is of polars.
        return int(X.estimated_size())
    parts = (X.data, X.indices, X.indptr) if sparse.issparse(X) else (X,)
    return sum(part.nbytes for part in parts)


def fingerprint(*matrices: Any) -> str:
    """Hash values and shapes. Column names and the file's spelling play no part."""
    digest = hashlib.sha256()
    for matrix in (given for given in matrices if given is not None):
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
    import pandas as pd

    frame = pd.DataFrame(matrix if hasattr(matrix, "iloc") else matrix.reshape(len(matrix), -1))
    try:
        return pd.util.hash_pandas_object(frame, index=False).to_numpy()
    except TypeError:  # Some cells are lists or dicts.
        return pd.util.hash_pandas_object(frame.map(repr), index=False).to_numpy()


def require_memory(what: str, needed_bytes: float, available_bytes: float, remedy: str) -> None:
    if needed_bytes > available_bytes:
        raise InputError(
            f"{what} is too large for memory: it needs about {size(needed_bytes)}, and "
            f"{size(available_bytes)} is available; {remedy}"
        )
