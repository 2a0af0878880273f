"""Means and 95% intervals for times and ratios, which are all handled as logarithms."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

Interval = tuple[float, float]

FEWEST_FOR_INTERVAL = 3


class Estimate(NamedTuple):
    value: float
    interval: Interval | None


def estimate(values: Sequence[float]) -> Estimate:
    """Return the geometric mean, with Student's t interval on the logs if there are enough."""
    logs = [math.log(value) for value in values]
    centre = fmean(logs)
    if len(logs) < FEWEST_FOR_INTERVAL:
        return Estimate(math.exp(centre), None)
    from scipy.special import stdtrit

    half = float(stdtrit(len(logs) - 1, 0.975)) * stdev(logs) / math.sqrt(len(logs))
    return Estimate(math.exp(centre), (math.exp(centre - half), math.exp(centre + half)))


def mean_known(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that could be read, or None if none could."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def max_known(values: Iterable[float | None]) -> float | None:
    """Return the largest of the values that could be read, or None if none could."""
    return max((value for value in values if value is not None), default=None)
