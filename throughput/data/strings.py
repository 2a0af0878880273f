"""Makes the equal strings of a frame one object, so that workers need no copies of them.

Python counts the references to each object that it reads. So a forked worker writes to, and thereby
copies, the page of every string that it touches.
"""

import sys
from typing import Any

# Fewer strings than this take under a megabyte.
_MIN_ROWS = 10_000
_SAMPLE_ROWS = 1_000


def with_equal_strings_merged(X: Any) -> Any:
    """Return a copy of a large pandas frame in which each column's equal strings are one object.

    `X` is left as it is. Other data, and a frame that has little to merge, is returned itself.
    """
    pandas = sys.modules.get("pandas")
    if not pandas or type(X) is not pandas.DataFrame or len(X) < _MIN_ROWS:
        return X
    merged = X
    for position, dtype in enumerate(X.dtypes):
        holds_objects = dtype.name == "object" or getattr(dtype, "storage", None) == "python"
        if not holds_objects:
            continue
        column = X.iloc[:, position]
        if not _repeats_strings(column):
            continue
        if merged is X:
            merged = X.copy(deep=False)
        shared = pandas.Series(_sharing_strings(column), index=X.index, dtype=dtype)
        merged.isetitem(position, shared)
    return merged


def _repeats_strings(column: Any) -> bool:
    """Whether a sample of a Series has over twice as many string objects as distinct strings.

    A column from `read_csv` has not, since that shares equal strings itself.
    """
    sample = column.iloc[:: len(column) // _SAMPLE_ROWS].tolist()
    strings = [value for value in sample if type(value) is str]
    return len(set(map(id, strings))) > 2 * len(set(strings))


def _sharing_strings(column: Any) -> list[Any]:
    """Return a Series's values, with each string replaced by the first object that equals it."""
    first_objects: dict[str, str] = {}
    return [
        first_objects.setdefault(value, value) if type(value) is str else value
        for value in column.tolist()
    ]
