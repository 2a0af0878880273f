"""Picks a table's target and features by name, whatever it was read from."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from throughput.data.columns import Values, find_column
from throughput.data.dataset import Dataset
from throughput.data.encode import encode
from throughput.errors import InputError, suggest
from throughput.records.experiment import DataSpec

# Reads the column at a position; the flag says that the user wants it kept as text.
ColumnReader = Callable[[int, bool], Values]

_LARGEST = float(np.finfo(np.float32).max)


def read_table(
    names: Sequence[str], read: ColumnReader, spec: DataSpec, target: str | int | None
) -> Dataset:
    if target is None:
        raise InputError(f"target: say which column to predict; {suggest('', names)}")
    target_at = find_column(names, target, "target")
    dropped = {find_column(names, name, "drop") for name in spec.drop}
    as_text = {find_column(names, name, "text") for name in spec.text}
    if target_at in dropped:
        raise InputError(f'drop: "{names[target_at]}" is the target; take it out of the list')

    listed = pd.to_numeric(
        [text.replace(spec.decimal or ".", ".") for text in spec.missing], "coerce"
    )

    def values(at: int) -> Values:
        column = read(at, at in as_text)
        return checked(_plain(column, listed) if column.type == "number" else column)

    labels = replace(values(target_at), name=names[target_at] or str(target_at + 1))
    features = []
    for at in range(len(names)):
        if at != target_at and at not in dropped:
            column = values(at)
            # A separator at the end of every line makes a column with no name and no values.
            if column.name or not column.missing.all():
                features.append(_compact(replace(column, name=column.name or str(at + 1))))
    return encode(features, labels, spec)


def checked(column: Values) -> Values:
    """Refuse the values that no model can take."""
    if (huge := np.abs(column.array) > _LARGEST).any():
        row = int(huge.argmax())
        raise InputError(
            f'column "{column.name}", data row {row + 1}: {column.array[row]:g} is too large for '
            'a model; list it as in missing = ["inf", "-inf"], or drop the column'
        )
    return column


def _plain(column: Values, missing: np.ndarray) -> Values:
    """Give zero and NaN one bit pattern each, and blank the numbers that stand for no value."""
    array = column.array + 0.0
    array[np.isnan(array) | np.isin(array, missing)] = np.nan
    return replace(column, array=array)


def _compact(column: Values) -> Values:
    """Halve a float column as soon as it is read, unless that would merge large whole numbers."""
    if column.type == "categorical" or (np.abs(column.array[:1000]) > 2**24).any():
        return column
    return replace(column, array=column.array.astype(np.float32))
