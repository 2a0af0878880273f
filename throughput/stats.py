"""Means and 95% intervals for times and ratios, which are all handled as logarithms."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, geometric_mean, stdev, variance
from typing import NamedTuple

Interval = tuple[float, float]

MIN_REPEATS_FOR_INTERVAL = 3
# How much the log of a time varies from one run to the next, beyond what either run can see.
# Five-repeat runs of unchanged code on a shared 2-core VM varied by this much.
BETWEEN_RUN_DEVIATION = 0.1
# The standard deviations to each side that hold 95% of a normal distribution.
Z_95 = 1.96


class Estimate(NamedTuple):
    """A value with its 95% interval, which is None if there are too few samples for one."""

    value: float
    interval: Interval | None


def estimate(values: Sequence[float]) -> Estimate:
    """Return the geometric mean, with Student's t interval on the logs if there are enough."""
    logs = [math.log(value) for value in values]
    centre = fmean(logs)
    if len(logs) < MIN_REPEATS_FOR_INTERVAL:
        return Estimate(math.exp(centre), None)

    margin = t_critical_value(len(logs) - 1) * stdev(logs) / math.sqrt(len(logs))
    return Estimate(math.exp(centre), around(math.exp(centre), margin))


def ratio_of(above: Sequence[float], below: Sequence[float]) -> Estimate:
    """Return the ratio of two unpaired samples' geometric means, with Welch's interval."""
    ratio = geometric_mean(above) / geometric_mean(below)
    if min(len(above), len(below)) < MIN_REPEATS_FOR_INTERVAL:
        return Estimate(ratio, None)

    # The variance of each sample's mean log, and so of their difference.
    above_variance = variance(map(math.log, above)) / len(above)
    below_variance = variance(map(math.log, below)) / len(below)
    total = above_variance + below_variance
    if not total:
        return Estimate(ratio, (ratio, ratio))

    # The Welch–Satterthwaite degrees of freedom.
    above_term = above_variance**2 / (len(above) - 1)
    below_term = below_variance**2 / (len(below) - 1)
    freedom = total**2 / (above_term + below_term)
    return Estimate(ratio, around(ratio, t_critical_value(freedom) * math.sqrt(total)))


def t_critical_value(freedom: float, risk: float = 0.025) -> float:
    """Return the critical value of Student's t, for these degrees of freedom.

    `risk` is the chance left on one side, so the default gives a two-sided 95% interval.
    """
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - risk))


def around(value: float, half_width: float) -> Interval:
    """Return the interval around a value, given its half-width on the log scale."""
    return value * math.exp(-half_width), value * math.exp(half_width)


def half_width(interval: Interval) -> float:
    """Return half of an interval's width on the log scale."""
    return math.log(interval[1] / interval[0]) / 2


def mean_known(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that could be read, or None if none could."""
    readings = [value for value in values if value is not None]
    return fmean(readings) if readings else None


def max_known(values: Iterable[float | None]) -> float | None:
    """Return the largest of the values that could be read, or None if none could."""
    return max((value for value in values if value is not None), default=None)


def sum_known(values: Iterable[float | None]) -> float | None:
    """Return the sum of the values that could be read, or None if none could."""
    readings = [value for value in values if value is not None]
    return sum(readings) if readings else None
