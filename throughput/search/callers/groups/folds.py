"""The folds of a sweep by groups, as the role that each row has in each fold.

A group's own models and the model of all rows thus train and test on the same rows of it.
"""

from collections.abc import Hashable

import numpy as np

from throughput.data.columns import Values
from throughput.data.groups import Partition, Rows
from throughput.errors import InputError
from throughput.records.experiment import Split, SweepSection
from throughput.search.callers.sweeps import evaluation

_UNUSED, _TRAIN, _TEST = range(3)


def fold_roles(
    section: SweepSection,
    partition: Partition,
    y: np.ndarray,
    has_classes: bool,
    column: Values | None,
) -> np.ndarray:
    """Return a matrix with a row for each row and a column for each fold.

    Folds by time or by a column are made over all rows, or the model of all rows would learn one
    group's future from another. Otherwise each group is split as a sweep of it alone would be.
    """
    if isinstance(section.split, Split):
        return _roles(evaluation.make_splits(section, y, has_classes, column), len(y))
    roles = np.full((len(y), section.folds), _TRAIN, np.int8)
    known: dict[Hashable, np.ndarray] = {}
    for group, size in enumerate(partition.sizes):
        if size < section.folds:
            continue
        own_y = y[rows := partition.rows_of(group)]
        if (key := own_y.tobytes() if has_classes else size) not in known:
            try:
                splits = evaluation.make_splits(section, own_y, has_classes, None)
            except InputError:  # No class has a row for each fold.
                splits = evaluation.make_splits(section, own_y, False, None)
            known[key] = _roles(splits, size)
        roles[rows] = known[key]
    return roles


def _roles(splits: list[evaluation.Rows], rows: int) -> np.ndarray:
    roles = np.full((rows, len(splits)), _UNUSED, np.int8)
    for fold, (train, test) in enumerate(splits):
        roles[train, fold], roles[test, fold] = _TRAIN, _TEST
    return roles


def usable_splits(rows: Rows) -> dict[int, evaluation.Rows]:
    """Return, by their numbers, the folds in which these rows have something to learn and test."""
    time = rows.get("time")
    order = np.arange(len(rows["y"])) if time is None else np.argsort(time, kind="stable")
    splits = {}
    for fold, roles in enumerate(rows["roles"][order].T):
        train, test = order[roles == _TRAIN], order[roles == _TEST]
        if len(train) and len(test):
            splits[fold] = train, test
    return splits
