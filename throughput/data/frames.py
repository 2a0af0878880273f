"""Frames of polars and Arrow, through narwhals.

They are worked on as pandas' own, and turned back just before the user's code gets them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd


def is_other_frame(X: Any) -> bool:
    """Whether `X` is a frame of a library other than pandas, such as polars or Arrow."""
    if isinstance(X, pd.DataFrame | np.ndarray):
        return False
    from narwhals.dependencies import is_into_dataframe  # It is slow to import.

    return bool(is_into_dataframe(X))


def as_pandas(X: Any) -> Any:
    """Return another library's frame as a DataFrame, and anything else as it is."""
    return _as_narwhals(X).to_pandas() if is_other_frame(X) else X


def rows_of_joined(frames: Sequence[Any], rows: np.ndarray) -> Any:
    """Put some polars or Arrow frames end to end, and return the `rows` at these positions."""
    import narwhals

    return narwhals.concat(map(_as_narwhals, frames))[rows].to_native()


class FrameKind(NamedTuple):
    """The library and the column types of a polars or Arrow frame, to make more frames like it.

    `empty` is that frame with no rows. pandas has one missing value where the others have both NaN
    and null, so `nan_columns` names the columns that had NaN, and no null.
    """

    empty: Any
    nan_columns: tuple[str, ...]

    @classmethod
    def of(cls, X: Any) -> "FrameKind | None":
        """Return the kind of a polars or Arrow frame, or None for any other data."""
        if not is_other_frame(X):
            return None
        frame = _as_narwhals(X)
        nan_columns = tuple(
            column.name
            for column in frame.iter_columns()
            if column.dtype.is_float() and not column.null_count() and column.is_nan().any()
        )
        return cls(frame[np.arange(0)].to_native(), nan_columns)

    def cache_key(self) -> str:
        """Return a text that is the same for equal kinds."""
        schema = dict(_as_narwhals(self.empty).schema)
        return repr((type(self.empty), schema, self.nan_columns))

    def from_pandas(self, frame: Any) -> Any:
        """Convert a DataFrame to this library and these types. It need not have all the columns.

        This gives a model the kind of frame that it was trained on.
        """
        import narwhals
        import pyarrow

        template = _as_narwhals(self.empty)
        table = pyarrow.Table.from_pandas(frame, preserve_index=False)
        converted = narwhals.from_arrow(table, backend=template.implementation)

        columns = []
        for name, dtype in converted.schema.items():
            column = narwhals.col(name)
            trained_dtype = template.schema.get(name, dtype)
            # A cast would cut the fractions off, where the model had whole numbers.
            has_fractions = dtype.is_float() and (frame[name].dropna() % 1 != 0).any()
            if trained_dtype != dtype and not (trained_dtype.is_integer() and has_fractions):
                column = column.cast(trained_dtype)
            if name in self.nan_columns:
                column = column.fill_null(np.nan)
            columns.append(column)
        return converted.with_columns(columns).to_native()


def _as_narwhals(frame: Any) -> Any:
    import narwhals

    return narwhals.from_native(frame, eager_only=True)
