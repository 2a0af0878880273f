"""Finds the steps and the drift in one series of log times.

The series is cut where that pays for itself, each piece being level or sloping. A cut is a step
only if the two pieces stand clearly apart there, so a creep that starts or ends is not one. On a
noisy machine that misses large steps, so the best further cut is then tested on its own.
"""

import math
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from throughput.stats import Estimate, around, student

# Smaller steps are counted as drift.
MIN_STEP = 0.02
# A short history says little about its own noise, so the expected noise counts as this many runs.
_PRIOR_RUNS = 3
_MAX_CORRELATION = 0.6
_OUTLIER_DEVIATIONS = 5
# The chance, to each side, that noise alone passes for one further step.
_RISK = 0.01
# A jump is a suspect if the square of its strength is over this many times the log of the runs.
_SUSPECT_PRICE = 1.3
# In squared errors: a step must fit this much better than a drift, and a suspect at most this
# much worse.
_MIN_LEAD_OVER_DRIFT, _MAX_LEAD_OF_DRIFT = 2, 6
_MIN_RUNS_FOR_SLOPE, _MIN_RUNS_FOR_CORRELATION = 5, 15


class Jump(NamedTuple):
    """A sudden change before the value at `position`. `strength` is its size in standard errors."""

    position: int
    size: Estimate
    strength: float


class Course(NamedTuple):
    """`steps` are by the position of the first value after each. `fitted` is in logs."""

    steps: dict[int, Estimate]
    drift: Estimate
    outliers: list[int]
    fitted: np.ndarray
    # A jump that is too weak to be a step, and explains the series about as well as a drift does.
    suspect: Jump | None = None


class _Piece(NamedTuple):
    start: int
    end: int
    sloped: bool


class _Line(NamedTuple):
    """A piece's fit, with the variance of each of its terms in units of the noise's."""

    centre: float
    level: float
    slope: float
    level_variance: float
    slope_variance: float

    def at(self, x: float) -> tuple[float, float]:
        away = x - self.centre
        return self.level + self.slope * away, self.level_variance + self.slope_variance * away**2


def course_of(x: np.ndarray, y: np.ndarray, expected_noise: float) -> Course:
    """`x` are the runs' places in the history, of which there must be two, and `y` their logs."""
    noise = _noise(y, expected_noise)
    outliers = _outliers(y, noise)
    kept = np.delete(np.arange(len(y)), outliers)

    def steps_beside(slope: float) -> dict[int, Estimate]:
        cuts = _steps(x[kept], (y - slope * x)[kept], noise)
        return {int(kept[cut]): size for cut, size in cuts.items()}

    course = _fit(x, y, outliers, noise, steps_beside(0))
    low, high = course.drift.interval or (1, 1)
    if course.steps and not low <= 1 <= high:
        # Level pieces follow a drift as a staircase would, so it is taken out for a second look.
        slope = math.log(course.drift.value) / (x[-1] - x[0])
        course = _fit(x, y, outliers, noise, steps_beside(slope))

    while found := _best_jump(x, y, kept, course.steps, expected_noise):
        jump, is_sure = found
        if not is_sure:
            return course._replace(suspect=jump)
        steps = dict(sorted((course.steps | {jump.position: jump.size}).items()))
        course = _fit(x, y, outliers, noise, steps)
    return course


def _fit(
    x: np.ndarray, y: np.ndarray, outliers: list[int], noise: float, steps: dict[int, Estimate]
) -> Course:
    """Fit one slope and a shift at each step, together."""
    kept = np.delete(np.arange(len(y)), outliers)
    terms = np.column_stack(
        [np.ones(len(x)), x / (x[-1] - x[0]), *(x >= x[position] for position in steps)]
    )
    determined = len(kept) >= terms.shape[1]
    terms[:, 1] *= determined
    inverse = np.linalg.pinv(terms[kept].T @ terms[kept])
    values = inverse @ terms[kept].T @ y[kept]
    residuals = y[kept] - terms[kept] @ values
    error = student(len(kept) + _PRIOR_RUNS - len(values)) * max(noise, float(residuals.std()))
    drift = math.exp(values[1])
    interval = around(drift, error * math.sqrt(inverse[1, 1])) if determined else None
    return Course(steps, Estimate(drift, interval), outliers, terms @ values)


def _best_jump(
    x: np.ndarray, y: np.ndarray, kept: np.ndarray, steps: Collection[int], expected_noise: float
) -> tuple[Jump, bool] | None:
    """Find the further cut that fits best. Return it, if it is a suspect, and whether it is sure.

    The noise is what that cut leaves unexplained, so a large step can't hide itself in it.
    """
    count = len(kept)
    freedom = count - len(steps) - 2
    if freedom < 1:
        return None
    pieces = np.split(np.arange(count), np.searchsorted(kept, sorted(steps)))
    residuals = np.concatenate([y[kept[piece]] - y[kept[piece]].mean() for piece in pieces])
    centred_x = np.concatenate([x[kept[piece]] - x[kept[piece]].mean() for piece in pieces])
    # For a cut before each value: the variance of the jump there, in units of the noise's.
    before = np.concatenate([np.arange(len(piece)) for piece in pieces])
    after = np.concatenate([np.arange(len(piece), 0, -1) for piece in pieces])
    variances = np.where(before > 0, (before + after) / np.maximum(before * after, 1), 0)
    sizes = (residuals - np.cumsum(residuals)) * variances
    gains = sizes**2 / np.maximum(variances, 1e-12)
    cut = int(gains.argmax())
    size = float(sizes[cut])
    if abs(size) < math.log1p(MIN_STEP):
        return None

    left, right = slice(cut - before[cut], cut), slice(cut, cut + after[cut])
    slope_gain = float(centred_x @ residuals) ** 2 / float(centred_x @ centred_x)
    for side in (left, right):
        residuals[side] -= residuals[side].mean()
    squares = float(residuals @ residuals) + _PRIOR_RUNS * expected_noise**2
    variance = squares / (freedom + _PRIOR_RUNS)
    # Slow spells make neighbours alike. As much as chance alone would show is not counted.
    correlation = float(residuals[1:] @ residuals[:-1]) / squares - 1 / math.sqrt(count)
    correlation = min(max(correlation, 0), _MAX_CORRELATION)
    error = math.sqrt(variance * variances[cut] * (1 + correlation) / (1 - correlation))
    strength = abs(size) / error
    over_drift = (gains[cut] - slope_gain) / variance
    if strength**2 < _SUSPECT_PRICE * math.log(count) or over_drift < -_MAX_LEAD_OF_DRIFT:
        return None
    ratio = math.exp(size)
    interval = around(ratio, student(freedom + _PRIOR_RUNS) * error)
    # Bonferroni's bound, since every position was tried.
    is_sure = strength > student(freedom + _PRIOR_RUNS, _RISK / count)
    is_sure &= over_drift > _MIN_LEAD_OVER_DRIFT
    return Jump(int(kept[cut]), Estimate(ratio, interval), strength), bool(is_sure)


def _noise(y: np.ndarray, expected: float) -> float:
    """Return the deviation that means of neighbours behave as having.

    Differences are not moved by a few steps. If those two runs apart are larger than those of
    neighbours, the machine has slow spells, which must not be taken for steps.
    """

    def deviation(lag: int) -> float:
        sizes = np.append(np.abs(y[lag:] - y[:-lag]) / math.sqrt(2), [expected] * _PRIOR_RUNS)
        usual = sizes[sizes <= 4 * max(np.median(sizes), 1e-3)]  # The others are steps.
        return math.sqrt(max(float(np.mean(usual**2)), expected**2 * _PRIOR_RUNS / len(sizes)))

    near = deviation(1)
    if len(y) < _MIN_RUNS_FOR_CORRELATION:
        return near
    # As much as chance alone would show is not counted.
    correlation = (deviation(2) / near) ** 2 - 1 - 1 / math.sqrt(len(y))
    correlation = min(max(correlation, 0), _MAX_CORRELATION)
    return near * math.sqrt(1 + correlation) / (1 - correlation)


def _outliers(y: np.ndarray, noise: float) -> list[int]:
    """Return the single runs that stand far above both neighbours, or far below."""
    middle = np.median([y[:-2], y[1:-1], y[2:]], axis=0)
    far = np.abs(y[1:-1] - middle) > _OUTLIER_DEVIATIONS * noise
    return [int(index) + 1 for index in np.flatnonzero(far)]


def _steps(x: np.ndarray, y: np.ndarray, noise: float) -> dict[int, Estimate]:
    pieces = _pieces(x, y / noise)
    steps, reach = {}, noise * student(len(y) + _PRIOR_RUNS - len(pieces))
    for pair in pairwise(pieces):
        jump, error = _jump(x, y, *pair)
        if abs(jump) > max(math.log1p(MIN_STEP), 2 * reach * error):
            # A creep too slight to pay for a slope would still be counted into the step's size.
            left, right = (_Piece(a, b, b - a >= _MIN_RUNS_FOR_SLOPE) for a, b, _ in pair)
            jump, error = _jump(x, y, left, right)
            steps[right.start] = Estimate(math.exp(jump), around(math.exp(jump), reach * error))
    return steps


def _jump(x: np.ndarray, y: np.ndarray, left: _Piece, right: _Piece) -> tuple[float, float]:
    """Return how far apart two pieces stand where they meet, and its error in units of noise."""
    cut = right.start
    (before, a), (after, b) = (
        _line(x[start:end], y[start:end], sloped).at((x[cut - 1] + x[cut]) / 2)
        for start, end, sloped in (left, right)
    )
    return after - before, math.sqrt(a + b)


def _pieces(x: np.ndarray, y: np.ndarray) -> list[_Piece]:
    """Return the pieces of the best cutting.

    That has the least squared error plus a price for each cut and each slope, as in Schwarz's
    criterion. Dynamic programming finds it exactly. `y` is in units of its noise.
    """
    count, x, y = len(y), x - x.mean(), y - y.mean()
    cut_price = 2 * math.log(count) + 4
    slope_price = cut_price - 2
    sums = np.pad(np.cumsum([np.ones(count), x, y, x * x, x * y, y * y], axis=1), ((0, 0), (1, 0)))
    least, last = np.zeros(count + 1), [(0, False)] * (count + 1)
    for end in range(1, count + 1):
        n, sx, sy, sxx, sxy, syy = sums[:, end, None] - sums[:, :end]
        explained = (sxy - sx * sy / n) ** 2 / np.maximum(sxx - sx * sx / n, 1e-9)
        gain = np.where(n >= _MIN_RUNS_FOR_SLOPE, explained - slope_price, 0)
        costs = least[:end] + cut_price + syy - sy * sy / n - np.maximum(gain, 0)
        start = int(costs.argmin())
        least[end], last[end] = costs[start], (start, bool(gain[start] > 0))
    pieces, end = [], count
    while end:
        start, sloped = last[end]
        pieces.append(_Piece(start, end, sloped))
        end = start
    return pieces[::-1]


def _line(x: np.ndarray, y: np.ndarray, sloped: bool) -> _Line:
    away = x - x.mean()
    slope_variance = 1 / float(away @ away) if sloped else 0
    slope = float(away @ y) * slope_variance
    return _Line(float(x.mean()), float(y.mean()), slope, 1 / len(y), slope_variance)
