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

Split = tuple[np.ndarray, np.ndarray]
RowOrder = Literal["shuffled", "in order", "unknown"]


class FoldsRule(NamedTuple):
    """What is known of how the folds were made. `groups` and `times` have a value for each row."""

    order: RowOrder = "unknown"
    groups: Any = None
    times: Any = None


class HoldOut(NamedTuple):
    """Positions among a fold's training rows. Those in a gap between the two are in neither."""

    kept: np.ndarray
    held_out: np.ndarray


def order_of(cv: Any) -> RowOrder:
    """Say how a search's `cv` takes rows, if it is a splitter that treats each row alone."""
    if cv is None or isinstance(cv, int | np.integer):
        return "in order"
    if type(cv) in (model_selection.KFold, model_selection.StratifiedKFold):
        return "shuffled" if cv.shuffle else "in order"
    return "shuffled" if type(cv) in _SHUFFLING_SPLITTERS else "unknown"


def hold_outs(
    splits: Sequence[tuple[Any, Any]], rows: int, labels: Any, rule: FoldsRule
) -> list[HoldOut | None]:
    """Divide each fold's training rows, or give None for a fold where that can't be done.

    `labels` are a classifier's, or None. The kept rows have every class that the fold trains on.
    """
    numbers = np.arange(rows)
    folds = [(numbers[train], numbers[test]) for train, test in splits]
    classes = np.zeros(rows, int) if labels is None else _codes(labels)
    groups = None if rule.groups is None else _codes(rule.groups)
    has_groups = groups is not None and all(_keeps_whole(groups, fold) for fold in folds)
    units = groups if has_groups and groups is not None else numbers
    times = numbers if rule.times is None else np.asarray(rule.times)
    gap = min(times[test].min() - times[train].max() for train, test in folds)

    found = []
    for number, (train, _) in enumerate(folds):
        if gap > 0:
            kept, held_out = _latest(times[train], gap)
        elif has_groups or rule.order != "unknown":
            is_shuffled = has_groups or rule.order == "shuffled"
            held_out = _some_of_each_class(units[train], classes[train], is_shuffled)
            kept = ~held_out
        else:
            kept, held_out = _as_a_neighbour_splits(folds, number)
        if has_groups:
            kept &= ~np.isin(units[train], units[train][held_out])
        found.append(_with_every_class(kept, held_out, units[train], classes[train]))
    return found


def last_rows(rows: int, labels: Any) -> HoldOut | None:
    """Hold out the last rows of each class, where there are no folds to follow."""
    numbers = np.arange(rows)
    classes = np.zeros(rows, int) if labels is None else _codes(labels)
    held_out = _some_of_each_class(numbers, classes, is_shuffled=False)
    return _with_every_class(~held_out, held_out, numbers, classes)


def _codes(values: Any) -> np.ndarray:
    return np.unique(np.asarray(values), return_inverse=True)[1].ravel()


def _keeps_whole(groups: np.ndarray, fold: Split) -> bool:
    train, test = fold
    return not np.isin(groups[test], groups[train]).any()


def _latest(times: np.ndarray, gap: float) -> Split:
    """Hold out the latest rows. As much time parts them from the kept rows as parts the folds."""
    count = max(1, int(HELD_OUT_SHARE * len(times)))
    start = np.sort(times)[-count]
    return times <= start - gap, times >= start


def _some_of_each_class(units: np.ndarray, classes: np.ndarray, is_shuffled: bool) -> np.ndarray:
    """Hold out a share of each class's units, which are rows or groups: random ones, or the last.

    A group counts for the rarest class that it has.
    """
    rarest_first = np.argsort(np.bincount(classes)[classes], kind="stable")
    distinct, first_rows = np.unique(units[rarest_first], return_index=True)
    their_classes = classes[rarest_first][first_rows]
    by_class = [distinct[their_classes == label] for label in np.unique(their_classes)]
    largest = max(by_class, key=len)
    random = np.random.default_rng(0)
    chosen = []
    for members in by_class:
        count = max(int(HELD_OUT_SHARE * len(members)), int(members is largest))
        ordered = random.permutation(members) if is_shuffled else members[::-1]
        chosen.append(ordered[:count])
    return np.isin(units, np.concatenate(chosen))


def _as_a_neighbour_splits(folds: Sequence[Split], number: int) -> Split:
    """Whatever an unknown splitter keeps apart, it kept apart in the next fold too."""
    train, _ = folds[number]
    for neighbour in (number - 1, (number + 1) % len(folds)):
        kept, held_out = (np.isin(train, rows) for rows in folds[neighbour])
        if held_out.any() and kept.mean() >= _MIN_KEPT_SHARE:
            return kept, held_out
    return np.ones(len(train), bool), np.zeros(len(train), bool)


def _with_every_class(
    kept: np.ndarray, held_out: np.ndarray, units: np.ndarray, classes: np.ndarray
) -> HoldOut | None:
    if not kept.any():
        return None
    for label in np.setdiff1d(classes, classes[kept]):
        kept = kept | (units == units[classes == label][0])
    held_out = held_out & ~kept
    return HoldOut(np.flatnonzero(kept), np.flatnonzero(held_out)) if held_out.any() else None
