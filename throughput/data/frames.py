"""Frames of polars and Arrow, through narwhals.

They are worked on as pandas' own, and turned back just before the user's code gets them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd


def is_other_frame(X: Any) -> bool:
    """Whether it is a frame of another library than pandas."""
    if isinstance(X, pd.DataFrame | np.ndarray):
        return False
    from narwhals.dependencies import is_into_dataframe  # It is slow to import.

    return bool(is_into_dataframe(X))


def as_pandas(X: Any) -> Any:
    """Return another library's frame as a DataFrame, and anything else as it is."""
    return _wrapped(X).to_pandas() if is_other_frame(X) else X


def rows_of_joined(frames: Sequence[Any], rows: np.ndarray) -> Any:
    """Put some frames end to end, and take rows of that."""
    import narwhals

    return narwhals.concat(map(_wrapped, frames))[rows].to_native()


class FrameKind(NamedTuple):
    """A frame's library and types, as a frame with no rows.

    pandas has one missing value where the others have two. `nan_columns` had NaN, and no null.
    """

    empty: Any
    nan_columns: tuple[str, ...]

    @classmethod
    def of(cls, X: Any) -> "FrameKind | None":
        if not is_other_frame(X):
            return None
        frame = _wrapped(X)
        nan_columns = tuple(
            column.name
            for column in frame.iter_columns()
            if column.dtype.is_float() and not column.null_count() and column.is_nan().any()
        )
        return cls(frame[np.arange(0)].to_native(), nan_columns)

    def described(self) -> str:
        return repr((type(self.empty), dict(_wrapped(self.empty).schema), self.nan_columns))

    def of_pandas(self, frame: Any) -> Any:
        """Convert some rows that have any of the columns."""
        import narwhals
        import pyarrow

        like = _wrapped(self.empty)
        table = pyarrow.Table.from_pandas(frame, preserve_index=False)
        converted = narwhals.from_arrow(table, backend=like.implementation)
        changed = []
        for name, dtype in converted.schema.items():
            column = narwhals.col(name)
            trained = like.schema.get(name, dtype)
            # A cast would cut the fractions off, where the model had whole numbers.
            has_fractions = dtype.is_float() and (frame[name].dropna() % 1 != 0).any()
            if trained != dtype and not (trained.is_integer() and has_fractions):
                column = column.cast(trained)
            changed.append(column.fill_null(np.nan) if name in self.nan_columns else column)
        return converted.with_columns(changed).to_native()


def _wrapped(frame: Any) -> Any:
    import narwhals

    return narwhals.from_native(frame, eager_only=True)
