"""Which rows each fold of a sweep trains on, and which it is tested on."""

import warnings

import numpy as np
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    StratifiedKFold,
    TimeSeriesSplit,
)

from throughput.data.columns import Values
from throughput.errors import InputError, located
from throughput.records.experiment import Split, SweepSection
from throughput.units import parse_seconds

Rows = tuple[np.ndarray, np.ndarray]

SEED = 0


def split_column(section: SweepSection) -> str | int | None:
    """Check `split`, and return the column that it names."""
    split = section.split
    if not isinstance(split, Split):
        return None
    if (split.time is None) == (split.groups is None):
        raise InputError('sweep.split: give one of time and groups, as in { time = "date" }')
    if split.groups is not None and split != Split(groups=split.groups):
        raise InputError("sweep.split: gap, test and window are for time, and not for groups")
    return split.groups if split.time is None else split.time


def make_splits(
    section: SweepSection, y: np.ndarray, has_classes: bool, column: Values | None
) -> list[Rows]:
    """`column` is the one that `split_column` named."""
    split, folds = section.split, section.folds
    if isinstance(split, Split):
        if column is None:
            raise InputError("sweep.split: this data has no named columns to split by")
        if gaps := int(column.missing.sum()):
            raise InputError(f'sweep.split: "{column.name}" is missing in {gaps:,} rows')
    try:
        # Whether a class has too few rows depends on the scorer, and is checked with that.
        with warnings.catch_warnings(action="ignore"):
            if isinstance(split, Split) and column:
                if split.time is not None:
                    return _in_time_order(split, folds, column)
                return list(GroupKFold(folds).split(y, y, column.array))
            kind = StratifiedKFold if has_classes else KFold
            splitter = kind(folds) if split else kind(folds, shuffle=True, random_state=SEED)
            return list(splitter.split(y, y))
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"sweep.folds: {error}") from None


def _in_time_order(split: Split, folds: int, column: Values) -> list[Rows]:
    """Test on the last periods, and train on what came before. Rows of one moment stay together."""
    if column.type not in ("date", "number"):
        raise InputError(f'sweep.split.time: "{column.name}" holds neither dates nor numbers')
    # Whole microseconds, so that rounding never moves a row across the edge of a period.
    times = np.round(column.array * 86_400e6) if column.type == "date" else column.array
    gap, test, window = (_length(split, key, column) for key in ("gap", "test", "window"))
    moments = np.unique(times)
    if test:
        ends = moments[-1] - test * np.arange(folds, -1, -1)
        periods = [(times > ends[n]) & (times <= ends[n + 1]) for n in range(folds)]
    else:
        parts = (moments[part] for _, part in TimeSeriesSplit(folds).split(moments))
        periods = [(times >= part[0]) & (times <= part[-1]) for part in parts]

    order, splits = np.argsort(times, kind="stable"), []
    for number, period in enumerate(periods, start=1):
        end = times[period].min(initial=np.inf) - gap
        earlier = (times < end) & (times >= end - (window or np.inf))
        if not period.any() or not earlier.any():
            rows = "train on" if period.any() else "test on"
            raise InputError(
                f"sweep.split: fold {number} of {folds} has no rows to {rows}; use fewer folds, or "
                "another gap, test or window"
            )
        splits.append((order[earlier[order]], order[period[order]]))
    return splits


def _length(split: Split, key: str, column: Values) -> float:
    """Return a length of time in the units of `times`, or 0 if it is not set."""
    if not (value := getattr(split, key)):
        return 0
    with located(f"sweep.split.{key}"):
        if column.type == "date":
            if not isinstance(value, str) or not value.strip()[-1:].isalpha():
                raise InputError('a length of time needs its unit, as in "7d"')
            return round(parse_seconds(value) * 1e6)
        if isinstance(value, str) or not value > 0:
            raise InputError(f'"{column.name}" holds numbers, so give a positive number of those')
        return float(value)
