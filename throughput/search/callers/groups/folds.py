"""The folds of a sweep by groups, as the role that each row has in each fold.

A group's own models and the model of all rows thus train and test on the same rows of it.

A group is the rows that share a key, and has its own model. The model of all rows is trained on
every group at once. A row's role in a fold is to be trained on, tested on, or unused.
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
    """Return each row's role in each fold, as a matrix with a column for each fold.

    Folds by time or by a `column` are made over all rows, or the model of all rows would learn one
    group's future from another. Otherwise each group is split as a sweep of it alone would be. A
    group with fewer rows than there are folds is only trained on.
    """
    if isinstance(section.split, Split):
        return _roles_in(evaluation.make_splits(section, y, has_classes, column), len(y))

    roles = np.full((len(y), section.folds), _TRAIN, np.int8)
    # Groups with the same labels, or in a regression with the same size, are split in the same way.
    cached_roles: dict[Hashable, np.ndarray] = {}
    for group, size in enumerate(partition.sizes):
        if size < section.folds:
            continue
        rows = partition.rows_of(group)
        group_y = y[rows]
        key = group_y.tobytes() if has_classes else size
        if key not in cached_roles:
            try:
                splits = evaluation.make_splits(section, group_y, has_classes, None)
            except InputError:  # No class has a row for each fold, so they can't be stratified.
                splits = evaluation.make_splits(section, group_y, False, None)
            cached_roles[key] = _roles_in(splits, size)
        roles[rows] = cached_roles[key]
    return roles


def _roles_in(splits: list[evaluation.Rows], rows: int) -> np.ndarray:
    """Turn the splits of so many rows into a matrix of each row's role in each fold."""
    roles = np.full((rows, len(splits)), _UNUSED, np.int8)
    for fold, (train, test) in enumerate(splits):
        roles[train, fold] = _TRAIN
        roles[test, fold] = _TEST
    return roles


def usable_splits(rows: Rows) -> dict[int, evaluation.Rows]:
    """Return a group's training and test rows by fold, for each fold in which it has both.

    `rows` has the group's arrays by name. The result is read from its "roles", which come from
    `fold_roles`, and is in order of its "time", if it has one.
    """
    time = rows.get("time")
    order = np.arange(len(rows["y"])) if time is None else np.argsort(time, kind="stable")
    splits = {}
    for fold, roles in enumerate(rows["roles"][order].T):
        train = order[roles == _TRAIN]
        test = order[roles == _TEST]
        if len(train) and len(test):
            splits[fold] = train, test
    return splits
