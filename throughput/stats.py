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


class Estimate(NamedTuple):
    value: float
    interval: Interval | None


def estimate(values: Sequence[float]) -> Estimate:
    """Return the geometric mean, with Student's t interval on the logs if there are enough."""
    logs = [math.log(value) for value in values]
    centre = fmean(logs)
    if len(logs) < MIN_REPEATS_FOR_INTERVAL:
        return Estimate(math.exp(centre), None)
    half = student(len(logs) - 1) * stdev(logs) / math.sqrt(len(logs))
    return Estimate(math.exp(centre), around(math.exp(centre), half))


def ratio_of(above: Sequence[float], below: Sequence[float]) -> Estimate:
    """Return the ratio of two unpaired samples' geometric means, with Welch's interval."""
    ratio = geometric_mean(above) / geometric_mean(below)
    if min(len(above), len(below)) < MIN_REPEATS_FOR_INTERVAL:
        return Estimate(ratio, None)
    samples = [
        (variance(map(math.log, sample)) / len(sample), len(sample)) for sample in (above, below)
    ]
    if not (total := sum(share for share, _ in samples)):
        return Estimate(ratio, (ratio, ratio))
    freedom = total**2 / sum(share**2 / (count - 1) for share, count in samples)
    return Estimate(ratio, around(ratio, student(freedom) * math.sqrt(total)))


def student(freedom: float, risk: float = 0.025) -> float:
    """Return the standard errors that leave this `risk` on one side: 95% on both, by default."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - risk))


def around(value: float, half_width: float) -> Interval:
    """Return an interval whose half-width is given on the log scale."""
    return value * math.exp(-half_width), value * math.exp(half_width)


def half_width(interval: Interval) -> float:
    return math.log(interval[1] / interval[0]) / 2


def mean_known(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that could be read, or None if none could."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def max_known(values: Iterable[float | None]) -> float | None:
    """Return the largest of the values that could be read, or None if none could."""
    return max((value for value in values if value is not None), default=None)


def sum_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
