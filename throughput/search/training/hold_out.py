"""Chooses the training rows that early stopping holds out, in the way that the folds were made.

Random rows would share their groups or their moments with the rows that are trained on. Their loss
would then go on falling long after that of the test rows had begun to rise.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from sklearn import model_selection

HELD_OUT_SHARE = 0.15
# Another fold's split is of no use if it leaves less than this share of the rows to train on.
_MIN_KEPT_SHARE = 0.4
_SHUFFLING_SPLITTERS = (
    *(model_selection.ShuffleSplit, model_selection.StratifiedShuffleSplit),
    *(model_selection.RepeatedKFold, model_selection.RepeatedStratifiedKFold),
    *(model_selection.LeaveOneOut, model_selection.LeavePOut),
)

# Two sets of rows, as their numbers or as masks: those to train on, and those to test or hold out.
Split = tuple[np.ndarray, np.ndarray]
RowOrder = Literal["shuffled", "in order", "unknown"]


class FoldsRule(NamedTuple):
    """What is known of how the folds were made. `groups` and `times` have a value for each row."""

    order: RowOrder = "unknown"
    groups: Any = None
    times: Any = None


class HoldOut(NamedTuple):
    """How a fold's training rows are divided: those `kept` to train on, and those `held_out`.

    Both are positions among the fold's training rows. Rows in a gap between the two are in neither.
    """

    kept: np.ndarray
    held_out: np.ndarray


def order_of(cv: Any) -> RowOrder:
    """Say whether a search's `cv` shuffles the rows or takes them in order.

    It is "unknown" unless it is one of scikit-learn's splitters that treat each row alone.
    """
    if cv is None or isinstance(cv, int | np.integer):
        return "in order"
    if type(cv) in (model_selection.KFold, model_selection.StratifiedKFold):
        return "shuffled" if cv.shuffle else "in order"
    return "shuffled" if type(cv) in _SHUFFLING_SPLITTERS else "unknown"


def hold_outs(
    splits: Sequence[tuple[Any, Any]], rows: int, labels: Any, rule: FoldsRule
) -> list[HoldOut | None]:
    """Divide each fold's training rows, or give None for a fold where that can't be done.

    `rows` is the count of all the rows. `labels` are a classifier's, or None. The kept rows have
    every class that the fold trains on.
    """
    row_numbers = np.arange(rows)
    folds = [(row_numbers[train], row_numbers[test]) for train, test in splits]
    classes = _class_numbers(rows, labels)

    # Units are held out whole. They are the groups if the folds keep those whole, or else the rows.
    units = row_numbers
    has_groups = False
    if rule.groups is not None:
        groups = _as_numbers(rule.groups)
        has_groups = all(_keeps_groups_whole(groups, fold) for fold in folds)
        if has_groups:
            units = groups

    # The gap is above zero only if every fold tests on rows that are later than all it trains on.
    times = row_numbers if rule.times is None else np.asarray(rule.times)
    gap = min(times[test].min() - times[train].max() for train, test in folds)

    by_fold = []
    for number, (train, _) in enumerate(folds):
        train_units = units[train]
        train_classes = classes[train]
        if gap > 0:
            kept, held_out = _split_by_time(times[train], gap)
        elif has_groups or rule.order != "unknown":
            is_shuffled = has_groups or rule.order == "shuffled"
            held_out = _some_of_each_class(train_units, train_classes, is_shuffled)
            kept = ~held_out
        else:
            kept, held_out = _as_a_neighbour_splits(folds, number)

        if has_groups:
            kept &= ~np.isin(train_units, train_units[held_out])
        by_fold.append(_with_every_class(kept, held_out, train_units, train_classes))
    return by_fold


def last_rows(rows: int, labels: Any) -> HoldOut | None:
    """Hold out the last rows of each class, where there are no folds to follow.

    `rows` is their count, and `labels` are a classifier's, or None. Return None if they are too
    few.
    """
    row_numbers = np.arange(rows)
    classes = _class_numbers(rows, labels)
    held_out = _some_of_each_class(row_numbers, classes, is_shuffled=False)
    return _with_every_class(~held_out, held_out, row_numbers, classes)


def _class_numbers(rows: int, labels: Any) -> np.ndarray:
    """Return the number of each row's class. With no labels, all the rows are of one class."""
    return np.zeros(rows, int) if labels is None else _as_numbers(labels)


def _as_numbers(values: Any) -> np.ndarray:
    """Replace each value by its position among the sorted distinct values."""
    _, positions = np.unique(np.asarray(values), return_inverse=True)
    return positions.ravel()


def _keeps_groups_whole(groups: np.ndarray, fold: Split) -> bool:
    """Whether no group has both training rows and test rows in a fold."""
    train, test = fold
    return not np.isin(groups[test], groups[train]).any()


def _split_by_time(times: np.ndarray, gap: float) -> Split:
    """Return masks of the rows to keep, and of the latest rows, which are held out.

    At least `gap` of time lies between the two, as it does between a fold's training and test rows.
    """
    count = max(1, int(HELD_OUT_SHARE * len(times)))
    first_held_out_time = np.sort(times)[-count]
    return times <= first_held_out_time - gap, times >= first_held_out_time


def _some_of_each_class(units: np.ndarray, classes: np.ndarray, is_shuffled: bool) -> np.ndarray:
    """Return a mask that holds out a share of each class's units: random ones, or the last.

    `units` and `classes` have a number for each row. A unit is a row or a group, and a group counts
    for the rarest class that it has. The largest class always gives at least one unit.
    """
    class_size_of_each_row = np.bincount(classes)[classes]
    rarest_first = np.argsort(class_size_of_each_row, kind="stable")
    distinct_units, first_rows = np.unique(units[rarest_first], return_index=True)
    class_of_each_unit = classes[rarest_first][first_rows]
    units_by_class = [
        distinct_units[class_of_each_unit == label] for label in np.unique(class_of_each_unit)
    ]

    largest = max(units_by_class, key=len)
    random = np.random.default_rng(0)
    chosen = []
    for members in units_by_class:
        count = int(HELD_OUT_SHARE * len(members))
        if members is largest:
            count = max(1, count)
        ordered = random.permutation(members) if is_shuffled else members[::-1]
        chosen.append(ordered[:count])
    return np.isin(units, np.concatenate(chosen))


def _as_a_neighbour_splits(folds: Sequence[Split], number: int) -> Split:
    """Return masks that divide a fold's training rows as the fold before or after it does.

    Whatever an unknown splitter keeps apart, it kept apart in that fold too. If neither fold will
    do, nothing is held out.
    """
    train, _ = folds[number]
    for neighbour in (number - 1, (number + 1) % len(folds)):
        neighbours_train, neighbours_test = folds[neighbour]
        kept = np.isin(train, neighbours_train)
        held_out = np.isin(train, neighbours_test)
        if held_out.any() and kept.mean() >= _MIN_KEPT_SHARE:
            return kept, held_out
    return np.ones(len(train), bool), np.zeros(len(train), bool)


def _with_every_class(
    kept: np.ndarray, held_out: np.ndarray, units: np.ndarray, classes: np.ndarray
) -> HoldOut | None:
    """Make a `HoldOut` of two masks, keeping one more unit for each class that the kept rows lack.

    A unit is a row or a group. Return None if no row is kept, or none is left to hold out.
    """
    if not kept.any():
        return None
    for missing_class in np.setdiff1d(classes, classes[kept]):
        first_unit = units[classes == missing_class][0]
        kept = kept | (units == first_unit)

    held_out = held_out & ~kept
    if not held_out.any():
        return None
    return HoldOut(np.flatnonzero(kept), np.flatnonzero(held_out))
