"""Which task a target column poses, and its labels as a model takes them."""

from typing import Any, NamedTuple

import numpy as np

from throughput.data.columns import Values
from throughput.errors import InputError
from throughput.records.experiment import Task
from throughput.units import plural

FEWEST_ROWS = 5
MOST_CLASSES = 1000
# Whole numbers with up to this many distinct values are taken for classes.
MOST_INFERRED_CLASSES = 20


class Target(NamedTuple):
    y: np.ndarray
    task: Task
    classes: int | None


def read_target(column: Values, task: Task | None, dtype: Any = np.float32) -> Target:
    """Number the classes from 0 in sorted order, or keep the values for a regression."""
    where = f'the target "{column.name}"' if column.name else "the target"
    if len(column.array) < FEWEST_ROWS:
        raise InputError(
            f"{where} has a value in {plural(len(column.array), 'row')}, "
            f"and at least {FEWEST_ROWS} are needed"
        )
    distinct, codes = np.unique(column.array, return_inverse=True)
    if len(distinct) == 1:
        only = column.levels[0] if column.levels else f"{distinct[0]:g}"
        only = only if column.type != "boolean" else str(bool(distinct[0])).lower()
        raise InputError(f"{where} has only one class, {only}; choose a column that varies")

    task = task or _infer(column, distinct)
    if task == "regression":
        if column.type == "categorical":
            raise InputError(f"{where} is text, so a regression is not possible")
        return Target(column.array.astype(dtype), task, None)
    if task == "binary" and len(distinct) > 2:
        raise InputError(f'{where} has {len(distinct):,} values; use task = "multiclass"')
    if len(distinct) > min(MOST_CLASSES, max(MOST_INFERRED_CLASSES, len(codes) // 2)):
        raise InputError(
            f"{where} has {len(distinct):,} classes in {len(codes):,} rows (the limits are "
            f"{MOST_CLASSES:,}, and half of the rows); check that it is the right column"
        )
    return Target(codes.astype(np.int32), task, len(distinct))


def _infer(column: Values, distinct: np.ndarray) -> Task:
    if len(distinct) == 2:
        return "binary"
    whole = column.type == "number" and bool((distinct == np.round(distinct)).all())
    few = len(distinct) <= min(MOST_INFERRED_CLASSES, len(column.array) // 2)
    return "multiclass" if column.type == "categorical" or (whole and few) else "regression"
