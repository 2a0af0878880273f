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
    """Return a pandas frame that equals `X`, which is left as it is. Other data is returned."""
    pandas = sys.modules.get("pandas")
    if not pandas or type(X) is not pandas.DataFrame or len(X) < _MIN_ROWS:
        return X
    merged = X
    for place, dtype in enumerate(X.dtypes):
        holds_objects = dtype.name == "object" or getattr(dtype, "storage", None) == "python"
        if not holds_objects:
            continue
        column = X.iloc[:, place]
        if not _repeats_strings(column):
            continue
        if merged is X:
            merged = X.copy(deep=False)
        merged.isetitem(place, pandas.Series(_merged(column), index=X.index, dtype=dtype))
    return merged


def _repeats_strings(column: Any) -> bool:
    """Whether a sample has many more objects than values. Those from `read_csv` have not."""
    sample = column.iloc[:: len(column) // _SAMPLE_ROWS].tolist()
    strings = [value for value in sample if type(value) is str]
    return len(set(map(id, strings))) > 2 * len(set(strings))


def _merged(column: Any) -> list[Any]:
    first: dict[str, str] = {}
    return [
        first.setdefault(value, value) if type(value) is str else value for value in column.tolist()
    ]
