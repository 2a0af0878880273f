"""Which task a target column poses, and its labels as a model takes them."""

import numpy as np

from throughput.data.columns import Values
from throughput.errors import InputError
from throughput.records.experiment import Task

MIN_ROWS = 5
MAX_CLASSES = 1000
# Whole numbers with up to this many distinct values are taken for classes.
MAX_INFERRED_CLASSES = 20


def read_target(column: Values, task: Task | None) -> tuple[np.ndarray, Task, int | None]:
    """Return the labels, the task and the number of classes. Classes count from 0, in order."""
    where = f'the target "{column.name}"' if column.name else "the target"
    if (rows := len(column.array)) < MIN_ROWS:
        raise InputError(f"{where} has a value in {rows} rows; at least {MIN_ROWS} are needed")
    distinct, codes = np.unique(column.array, return_inverse=True)
    if len(distinct) == 1:
        raise InputError(f"{where} has only one class; choose a column that varies")

    task = task or _infer(column, distinct)
    if task == "regression":
        if column.type == "categorical":
            raise InputError(f"{where} is text, so a regression is not possible")
        return column.array, task, None
    if task == "binary" and len(distinct) > 2:
        raise InputError(f'{where} has {len(distinct):,} values; use task = "multiclass"')
    if len(distinct) > min(MAX_CLASSES, max(MAX_INFERRED_CLASSES, len(codes) // 2)):
        raise InputError(
            f"{where} has {len(distinct):,} classes in {len(codes):,} rows (the limits are "
            f"{MAX_CLASSES:,}, and half of the rows); check that it is the right column"
        )
    return codes.astype(np.int32), task, len(distinct)


def _infer(column: Values, distinct: np.ndarray) -> Task:
    if len(distinct) == 2:
        return "binary"
    whole = column.type == "number" and bool((distinct == np.round(distinct)).all())
    few = len(distinct) <= min(MAX_INFERRED_CLASSES, len(column.array) // 2)
    return "multiclass" if column.type == "categorical" or (whole and few) else "regression"
