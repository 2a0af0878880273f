"""Many runs in order: where each layout's time stepped, and how far it drifted.

A series of log times is cut where that pays for itself, each piece being level or sloping. A cut is
a step only if the two pieces stand clearly apart there, so a creep that starts or ends is not one.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from throughput.analysis.comparison import (
    METHOD_CHANGED,
    Verdict,
    between_runs,
    spread_of,
    verdict_of,
)
from throughput.analysis.timings import (
    CODE,
    Difference,
    Key,
    Timed,
    environment_changes,
    work_changes,
)
from throughput.records.layout import OfLayout
from throughput.stats import BETWEEN_RUN_DEVIATION, Estimate, Interval, around, student
from throughput.units import listing, plural

_FEW_RUNS = 10

# Smaller steps are counted as drift.
MIN_STEP = 0.02
# A short history says little about its own noise, so the expected noise counts as this many runs.
_PRIOR_RUNS = 3
_MAX_CORRELATION = 0.6
_OUTLIER_DEVIATIONS = 5
_MIN_RUNS_FOR_SLOPE, _MIN_RUNS_FOR_CORRELATION = 5, 15


class Step(OfLayout, frozen=True):
    """`run` is the first with the new time, and `changes` are from `previous`, the last without."""

    run: str
    label: str | None
    ratio: float
    ratio_interval: Interval | None
    previous: str
    changes: tuple[Difference, ...]


class Drift(OfLayout, frozen=True):
    """`ratio` is the gradual change from first to last. `total_ratio` has the steps too."""

    ratio: float
    ratio_interval: Interval | None
    verdict: Verdict
    total_ratio: float
    runs: int
    # Of `total_ratio`, allowing for the noise between runs.
    total_verdict: Verdict


class History(Struct, frozen=True):
    """The JSON of `history`."""

    runs: int
    steps: tuple[Step, ...]
    drift: tuple[Drift, ...]
    warnings: tuple[str, ...]
    # The layouts that failed, timed out or were cut short in the newest run.
    newest_failures: tuple[str, ...] = ()


class Course(NamedTuple):
    """`steps` are by the position of the first value after each. `fitted` is in logs."""

    steps: dict[int, Estimate]
    drift: Estimate
    outliers: list[int]
    fitted: np.ndarray


class Track(OfLayout, frozen=True):
    """One layout through the history. `places` are those of the runs that timed it."""

    places: list[int]
    seconds: list[float]
    course: Course
    noise: float


def tracks_of(runs: Sequence[Timed]) -> list[Track]:
    """Return a track for each layout that at least two runs timed."""
    keys = {key: None for run in runs for key in run.layouts}
    return [track for key in keys if (track := _track(runs, key))]


def history_of(runs: Sequence[Timed], tracks: Sequence[Track]) -> History:
    steps, drift = [], []
    for track in tracks:
        course = track.course
        for index, (ratio, interval) in course.steps.items():
            before, after = runs[track.places[index - 1]], runs[track.places[index]]
            step = Step(
                *(track.id, track.variant, after.run, after.label, ratio, interval),
                previous=before.run,
                changes=(*work_changes(before, after), *environment_changes(before, after)),
            )
            steps.append((track.places[index], step))
        total = math.exp(course.fitted[-1] - course.fitted[0])
        verdict = verdict_of(course.drift.interval, MIN_STEP)
        # Steps have been shown to be real, and so has a drift with a verdict.
        is_shown = course.steps or verdict in ("slower", "faster")
        error = 0 if is_shown else 1.96 * math.sqrt(2) * track.noise
        overall = verdict_of(around(total, error), MIN_STEP)
        if overall == "unclear" and verdict == "same":
            overall = verdict
        runs_timed = len(track.places)
        drift.append(
            Drift(track.id, track.variant, *course.drift, verdict, total, runs_timed, overall)
        )
    steps.sort(key=lambda pair: pair[0])
    warnings = tuple(_warnings(runs, tracks))
    newest = runs[-1].layouts.values()
    failures = tuple(
        row.title for row in newest if row.status in ("failed", "timeout") or row.bound
    )
    return History(len(runs), tuple(step for _, step in steps), tuple(drift), warnings, failures)


def name_of(run: Timed) -> str:
    return run.label or run.run


def _track(runs: Sequence[Timed], key: Key) -> Track | None:
    found = {place: run.layouts.get(key) for place, run in enumerate(runs)}
    timings = {
        place: timing
        for place, timing in found.items()
        if timing and timing.seconds and not timing.bound
    }
    if len(timings) < 2:
        return None
    seconds = [geometric_mean(timing.seconds.values()) for timing in timings.values()]
    spreads = [
        spread_of([timing.seconds]) for timing in timings.values() if len(timing.seconds) > 1
    ]
    expected = between_runs(median(spreads)) if spreads else BETWEEN_RUN_DEVIATION / 2
    course = course_of(np.array(list(timings), float), np.log(seconds), expected)
    first = next(iter(timings.values()))
    return Track(first.id, first.variant, list(timings), seconds, course, expected)


def _warnings(runs: Sequence[Timed], tracks: Sequence[Track]) -> Iterator[str]:
    # The code is what a history is of, so it is expected to change.
    changed = {
        name_of(b): keys
        for a, b in pairwise(runs)
        if (keys := {change.key for change in work_changes(a, b)} - {CODE})
    }
    if changed:
        what = listing(sorted(set().union(*changed.values())))
        yield f"The work itself changes at {listing(list(changed))}: {what}."
    if len({run.stops_early for run in runs if run.work}) > 1:
        yield METHOD_CHANGED.format(listing([name_of(run) for run in runs if run.stops_early]))
    if len(runs) < _FEW_RUNS and any(track.course.steps for track in tracks):
        yield "So few runs say little about the noise between runs. Confirm a step with `compare`."
    for track in tracks:
        if odd := [name_of(runs[track.places[index]]) for index in track.course.outliers]:
            yield f"At {track.title}, single runs stand apart, and are left out: {listing(odd)}."
        for index, end in ((1, 0), (len(track.places) - 1, -1)):
            if index in track.course.steps:
                name = name_of(runs[track.places[end]])
                yield f"A step at {track.title} rests on the one run {name}; measure that again."
        if missing := [
            name_of(runs[place]) for place in sorted(set(range(len(runs))) - {*track.places})
        ]:
            yield (
                f"{track.title} is absent, failed or was cut short in "
                f"{plural(len(missing), 'run')}: {listing(missing)}."
            )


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
    course = _fit(x, y, outliers, noise, slope=0)
    low, high = course.drift.interval or (1, 1)
    if course.steps and not low <= 1 <= high:
        # Level pieces follow a drift as a staircase would, so it is taken out for a second look.
        return _fit(x, y, outliers, noise, math.log(course.drift.value) / (x[-1] - x[0]))
    return course


def _fit(x: np.ndarray, y: np.ndarray, outliers: list[int], noise: float, slope: float) -> Course:
    kept = np.delete(np.arange(len(y)), outliers)
    cuts = _steps(x[kept], (y - slope * x)[kept], noise)

    # One slope and a shift at each step, fitted together.
    places = [int(kept[cut]) for cut in cuts]
    terms = np.column_stack(
        [np.ones(len(x)), x / (x[-1] - x[0]), *(x >= x[place] for place in places)]
    )
    determined = len(kept) >= terms.shape[1]
    terms[:, 1] *= determined
    inverse = np.linalg.pinv(terms[kept].T @ terms[kept])
    values = inverse @ terms[kept].T @ y[kept]
    residuals = y[kept] - terms[kept] @ values
    error = student(len(kept) + _PRIOR_RUNS - len(values)) * max(noise, float(residuals.std()))
    drift = math.exp(values[1])
    interval = around(drift, error * math.sqrt(inverse[1, 1])) if determined else None
    steps = dict(zip(places, cuts.values(), strict=True))
    return Course(steps, Estimate(drift, interval), outliers, terms @ values)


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
