"""Finds the steps and the drift in one series of log times.

Each value is one run's time, in the order of a history. A step is a sudden, lasting change, and
drift is a gradual one. A suspect is a jump too weak to be called a step. Throughout, `x` has the
runs' places in the history, and `y` the logs of their times.

The series is cut where that pays for itself, each piece being level or sloping. A cut is a step
only if the two pieces stand clearly apart there, so a creep that starts or ends is not one. On a
noisy machine that misses large steps, so the best further cut is then tested on its own.
"""

import math
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from throughput.stats import Estimate, around, t_critical_value

# Smaller steps are counted as drift.
MIN_STEP = 0.02
# A short history says little about its own noise, so the expected noise counts as this many runs.
_PRIOR_RUNS = 3
# The most that neighbouring runs' noise is taken to be correlated.
_MAX_CORRELATION = 0.6
_OUTLIER_DEVIATIONS = 5
# A difference between runs of over this many times the median one is a step, and not noise.
_STEP_OVER_MEDIAN = 4
# The chance, to each side, that noise alone passes for one further step.
_RISK = 0.01
# A jump is a suspect if the square of its strength is over this many times the log of the runs.
_SUSPECT_PRICE = 1.3
# A step must fit this much better than a drift, in squared errors.
_MIN_LEAD_OVER_DRIFT = 2
# A suspect may fit at most this much worse than a drift.
_MAX_LEAD_OF_DRIFT = 6
_MIN_RUNS_FOR_SLOPE = 5
_MIN_RUNS_FOR_CORRELATION = 15


class Jump(NamedTuple):
    """A sudden change before the value at `position`. `strength` is its size in standard errors."""

    position: int
    size: Estimate
    strength: float


class Course(NamedTuple):
    """The steps, drift and outliers of a series of times.

    `steps` has each step's ratio, by the position of the first value after it. `drift` is the
    gradual change from first to last, as a ratio. `fitted` has the fit's log time for each run.
    """

    steps: dict[int, Estimate]
    drift: Estimate
    outliers: list[int]
    fitted: np.ndarray
    # A jump that is too weak to be a step, and explains the series about as well as a drift does.
    suspect: Jump | None = None


class _Piece(NamedTuple):
    """The stretch `[start:end]` of a series, to be fitted by a sloping or a level line."""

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
        """Return the line's value at `x`, and the variance of that value."""
        offset = x - self.centre
        value = self.level + self.slope * offset
        variance = self.level_variance + self.slope_variance * offset**2
        return value, variance


def course_of(x: np.ndarray, y: np.ndarray, expected_noise: float) -> Course:
    """Find the steps, the drift and the outliers in a series of at least two runs.

    `x` has the runs' places in the history, and `y` the logs of their times. `expected_noise` is
    the standard deviation of `y` that is assumed until the series shows its own.
    """
    noise = _noise(y, expected_noise)
    outliers = _outliers(y, noise)
    inliers = np.delete(np.arange(len(y)), outliers)

    def steps_without_slope(slope: float) -> dict[int, Estimate]:
        levelled = y - slope * x
        cuts = _clear_steps(x[inliers], levelled[inliers], noise)
        return {int(inliers[cut]): size for cut, size in cuts.items()}

    course = _fit_course(x, y, outliers, noise, steps_without_slope(0))
    low, high = course.drift.interval or (1, 1)
    if course.steps and not low <= 1 <= high:
        # Level pieces follow a drift as a staircase would, so it is taken out for a second look.
        slope = math.log(course.drift.value) / (x[-1] - x[0])
        course = _fit_course(x, y, outliers, noise, steps_without_slope(slope))

    while further := _best_jump(x, y, inliers, course.steps, expected_noise):
        jump, is_sure = further
        if not is_sure:
            return course._replace(suspect=jump)
        steps = course.steps | {jump.position: jump.size}
        course = _fit_course(x, y, outliers, noise, dict(sorted(steps.items())))
    return course


def _fit_course(
    x: np.ndarray, y: np.ndarray, outliers: list[int], noise: float, steps: dict[int, Estimate]
) -> Course:
    """Fit a level, one slope and a shift at each step to the log times `y`, by least squares."""
    inliers = np.delete(np.arange(len(y)), outliers)
    # With `x` scaled to a span of 1, its coefficient is the log of the whole drift.
    scaled_x = x / (x[-1] - x[0])
    is_after_step = [x >= x[position] for position in steps]
    design = np.column_stack([np.ones(len(x)), scaled_x, *is_after_step])
    has_slope = len(inliers) >= design.shape[1]
    if not has_slope:  # There are too few runs to tell a slope from the steps.
        design[:, 1] = 0

    inverse = np.linalg.pinv(design[inliers].T @ design[inliers])
    coefficients = inverse @ design[inliers].T @ y[inliers]
    residuals = y[inliers] - design[inliers] @ coefficients

    freedom = len(inliers) + _PRIOR_RUNS - len(coefficients)
    margin = t_critical_value(freedom) * max(noise, float(residuals.std()))
    drift = math.exp(coefficients[1])
    interval = around(drift, margin * math.sqrt(inverse[1, 1])) if has_slope else None
    return Course(steps, Estimate(drift, interval), outliers, design @ coefficients)


def _best_jump(
    x: np.ndarray, y: np.ndarray, inliers: np.ndarray, steps: Collection[int], expected_noise: float
) -> tuple[Jump, bool] | None:
    """Find the one further cut in the log times `y` that fits best, beside the known `steps`.

    Return the jump there and whether it is surely a step, or None if it is not even a suspect.
    The noise is what that cut leaves unexplained, so a large step can't hide itself in it.
    """
    count = len(inliers)
    freedom = count - len(steps) - 2
    if freedom < 1:
        return None

    # Each piece between the known steps has its own mean taken out.
    pieces = np.split(inliers, np.searchsorted(inliers, sorted(steps)))
    residuals = np.concatenate([y[piece] - y[piece].mean() for piece in pieces])
    centred_x = np.concatenate([x[piece] - x[piece].mean() for piece in pieces])

    # For a cut before each value: the runs of its piece on either side, the variance of the jump
    # in units of the noise's, the jump's size, and the squared error that the cut removes.
    before = np.concatenate([np.arange(len(piece)) for piece in pieces])
    after = np.concatenate([np.arange(len(piece), 0, -1) for piece in pieces])
    variances = np.where(before > 0, (before + after) / np.maximum(before * after, 1), 0)
    sizes = (residuals - np.cumsum(residuals)) * variances
    gains = sizes**2 / np.maximum(variances, 1e-12)
    cut = int(gains.argmax())
    size = float(sizes[cut])
    if abs(size) < math.log1p(MIN_STEP):
        return None

    # The squared error that a slope would remove instead.
    slope_gain = float(centred_x @ residuals) ** 2 / float(centred_x @ centred_x)

    left = slice(cut - before[cut], cut)
    right = slice(cut, cut + after[cut])
    for side in (left, right):
        residuals[side] -= residuals[side].mean()
    squares = float(residuals @ residuals) + _PRIOR_RUNS * expected_noise**2
    variance = squares / (freedom + _PRIOR_RUNS)
    # Slow spells make neighbours alike, and so widen the error.
    correlation = _beyond_chance(float(residuals[1:] @ residuals[:-1]) / squares, count)
    error = math.sqrt(variance * variances[cut] * (1 + correlation) / (1 - correlation))

    strength = abs(size) / error
    lead_over_drift = (gains[cut] - slope_gain) / variance
    if strength**2 < _SUSPECT_PRICE * math.log(count) or lead_over_drift < -_MAX_LEAD_OF_DRIFT:
        return None

    ratio = math.exp(size)
    interval = around(ratio, t_critical_value(freedom + _PRIOR_RUNS) * error)
    # Bonferroni's bound, since every position was tried.
    is_significant = strength > t_critical_value(freedom + _PRIOR_RUNS, _RISK / count)
    is_sure = bool(is_significant and lead_over_drift > _MIN_LEAD_OVER_DRIFT)
    return Jump(int(inliers[cut]), Estimate(ratio, interval), strength), is_sure


def _beyond_chance(correlation: float, runs: int) -> float:
    """Return a correlation less what chance would show in so many runs, kept within its limits."""
    excess = correlation - 1 / math.sqrt(runs)
    return min(max(excess, 0), _MAX_CORRELATION)


def _noise(y: np.ndarray, expected: float) -> float:
    """Estimate the standard deviation of the log times `y`, drawn towards the `expected` one.

    It comes from differences between runs, which a few steps don't move. If those two runs apart
    are larger than those of neighbours, the machine has slow spells. The result is then raised, so
    that those are not taken for steps.
    """

    def deviation(lag: int) -> float:
        differences = np.abs(y[lag:] - y[:-lag]) / math.sqrt(2)
        sizes = np.append(differences, [expected] * _PRIOR_RUNS)
        usual_sizes = sizes[sizes <= _STEP_OVER_MEDIAN * max(np.median(sizes), 1e-3)]
        least_variance = expected**2 * _PRIOR_RUNS / len(sizes)
        return math.sqrt(max(float(np.mean(usual_sizes**2)), least_variance))

    of_neighbours = deviation(1)
    if len(y) < _MIN_RUNS_FOR_CORRELATION:
        return of_neighbours
    correlation = _beyond_chance((deviation(2) / of_neighbours) ** 2 - 1, len(y))
    return of_neighbours * math.sqrt(1 + correlation) / (1 - correlation)


def _outliers(y: np.ndarray, noise: float) -> list[int]:
    """Return the positions of single runs that stand far above both neighbours, or far below."""
    median_of_three = np.median([y[:-2], y[1:-1], y[2:]], axis=0)
    is_far = np.abs(y[1:-1] - median_of_three) > _OUTLIER_DEVIATIONS * noise
    return [int(index) + 1 for index in np.flatnonzero(is_far)]


def _clear_steps(x: np.ndarray, y: np.ndarray, noise: float) -> dict[int, Estimate]:
    """Cut the log times `y` into pieces, and return the cuts at which two stand clearly apart.

    Each step's ratio is under the position of the first value after it.
    """
    pieces = _best_pieces(x, y / noise)
    margin = noise * t_critical_value(len(y) + _PRIOR_RUNS - len(pieces))

    def sloped_if_long(piece: _Piece) -> _Piece:
        return piece._replace(sloped=piece.end - piece.start >= _MIN_RUNS_FOR_SLOPE)

    steps = {}
    for left, right in pairwise(pieces):
        jump, error = _jump_between(x, y, left, right)
        if abs(jump) > max(math.log1p(MIN_STEP), 2 * margin * error):
            # A creep too slight to pay for a slope would still be counted into the step's size.
            jump, error = _jump_between(x, y, sloped_if_long(left), sloped_if_long(right))
            ratio = math.exp(jump)
            steps[right.start] = Estimate(ratio, around(ratio, margin * error))
    return steps


def _jump_between(x: np.ndarray, y: np.ndarray, left: _Piece, right: _Piece) -> tuple[float, float]:
    """Return how far apart two pieces stand where they meet, and its error in units of noise."""
    meeting = (x[right.start - 1] + x[right.start]) / 2
    before, before_variance = _fit_line(x, y, left).at(meeting)
    after, after_variance = _fit_line(x, y, right).at(meeting)
    return after - before, math.sqrt(before_variance + after_variance)


def _best_pieces(x: np.ndarray, y: np.ndarray) -> list[_Piece]:
    """Cut a series into the level or sloping pieces that fit it best. `y` is in units of its noise.

    The best have the least squared error plus a price for each cut and each slope, as in Schwarz's
    criterion. Dynamic programming finds them exactly.
    """
    count = len(y)
    x = x - x.mean()
    y = y - y.mean()
    cut_price = 2 * math.log(count) + 4
    slope_price = cut_price - 2
    # Running sums from a first column of zeros, so that any piece's sums are one subtraction.
    sums = np.cumsum([np.ones(count), x, y, x * x, x * y, y * y], axis=1)
    sums = np.pad(sums, ((0, 0), (1, 0)))

    # For the series up to each end: the least cost, and the last piece of the cutting that has it.
    least_cost = np.zeros(count + 1)
    last_piece = {}
    for end in range(1, count + 1):
        # Each of these has a value for every start that the last piece could have.
        length, sum_x, sum_y, sum_xx, sum_xy, sum_yy = sums[:, end, None] - sums[:, :end]
        covariation = sum_xy - sum_x * sum_y / length
        x_variation = np.maximum(sum_xx - sum_x * sum_x / length, 1e-9)
        explained_by_slope = covariation**2 / x_variation
        slope_gain = np.where(length >= _MIN_RUNS_FOR_SLOPE, explained_by_slope - slope_price, 0)
        costs_if_level = least_cost[:end] + cut_price + sum_yy - sum_y * sum_y / length
        costs = costs_if_level - np.maximum(slope_gain, 0)

        start = int(costs.argmin())
        least_cost[end] = costs[start]
        last_piece[end] = _Piece(start, end, sloped=bool(slope_gain[start] > 0))

    pieces = []
    end = count
    while end:
        pieces.append(last_piece[end])
        end = last_piece[end].start
    return pieces[::-1]


def _fit_line(x: np.ndarray, y: np.ndarray, piece: _Piece) -> _Line:
    """Fit a line to one piece of a series by least squares, with a slope only if it is sloped."""
    x = x[piece.start : piece.end]
    y = y[piece.start : piece.end]
    offsets = x - x.mean()
    slope_variance = 1 / float(offsets @ offsets) if piece.sloped else 0
    return _Line(
        centre=float(x.mean()),
        level=float(y.mean()),
        slope=float(offsets @ y) * slope_variance,
        level_variance=1 / len(y),
        slope_variance=slope_variance,
    )
