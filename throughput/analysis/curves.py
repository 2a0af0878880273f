"""The shape of scaling: forecasts between measured layouts, and the Universal Scalability Law.

A layout divides a machine among models, as `8x2` is 8 workers with 2 threads each. A row has one
layout's figures for one variant of the work, and is `timed` if its time was measured in full.
"""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from throughput.analysis.results import Row, Scaling, Summary
from throughput.records.layout import Layout

Axis = Literal["workers", "threads"]
AXES: tuple[Axis, ...] = ("workers", "threads")
MIN_POINTS_FOR_LAW = 5  # It has three parameters.


def line_through(rows: Sequence[Row], layout: Layout, axis: Axis) -> list[Row]:
    """Return the timed rows that differ from a layout only along one axis, sorted along it."""
    other_axis = "threads" if axis == "workers" else "workers"
    line = [
        row
        for row in rows
        if row.timed
        and getattr(row, other_axis) == getattr(layout, other_axis)
        and row.gpus == layout.gpus
        and row.layout.settings == layout.settings
    ]
    return sorted(line, key=lambda row: getattr(row, axis))


def forecast(
    summary: Summary, rows: Sequence[Row], layout: Layout
) -> tuple[float, Row, Row] | None:
    """Return seconds per model at an unmeasured layout, and the measured rows on either side.

    The curve bends where threads start to share cores, and again where they start to share CPUs.
    So only rows on the same side of both are used. Nothing is extrapolated: without such rows on
    both sides, the result is None.
    """

    def regime(threads: int) -> int:
        """Count how many of the cores, the CPUs and the quota are fewer than these threads."""
        quota = summary.machine.quota_cpus if summary.machine else None
        return sum(threads > edge for edge in (summary.cores, summary.cpus, quota) if edge)

    for axis in AXES:
        line = line_through(rows, layout, axis)
        line = [row for row in line if regime(row.layout.cpus) == regime(layout.cpus)]
        counts = [getattr(row, axis) for row in line]
        wanted = getattr(layout, axis)
        if counts and counts[0] < wanted < counts[-1]:
            seconds = interpolate(counts, [row.seconds_per_model or 0 for row in line], wanted)
            above = int(np.searchsorted(counts, wanted))
            return seconds, line[above - 1], line[above]
    return None


def interpolate(counts: Sequence[float], seconds: Sequence[float], count: float) -> float:
    """Return the seconds at `count`, given those at other `counts` of workers or threads.

    It follows a shape-preserving curve on logs, which never overshoots the points beside it.
    """
    from scipy.interpolate import PchipInterpolator

    curve = PchipInterpolator(np.log(counts), np.log(seconds))
    return float(np.exp(curve(np.log(count))))


def scaling_of(summary: Summary) -> Iterator[Scaling]:
    """Fit the Universal Scalability Law to each variant, on each axis that has enough layouts."""
    for rows in summary.by_variant():
        for axis in AXES:
            line = [row for row in line_through(rows, Layout(), axis) if not row.is_oversubscribed]
            # Threads that were asked for and not had would flatten the curve.
            line = [row for row in line if row.demand == row.workers * row.threads]
            if len(line) >= MIN_POINTS_FOR_LAW:
                counts = [getattr(row, axis) for row in line]
                rates = [1 / (row.seconds_per_model or 1) for row in line]
                yield Scaling(axis, rows[0].variant, len(line), *fit_law(counts, rates))


def fit_law(counts: Sequence[float], rates: Sequence[float]) -> tuple[float, float, float, float]:
    """Fit the Universal Scalability Law to the rates at some counts of workers or threads.

    The law is rate = γN ÷ (1 + α(N − 1) + βN(N − 1)), and the fit is by unweighted least squares.
    Return α (contention), β (coherency), γ and the worst relative error.
    """
    from scipy.optimize import least_squares

    n = np.array(counts, float)
    # In this unit γ is near 1, whatever the workload.
    unit_rate = rates[0] / counts[0]
    measured = np.array(rates) / unit_rate

    def errors(law: np.ndarray) -> np.ndarray:
        contention, coherency, gamma = law
        predicted = gamma * n / (1 + contention * (n - 1) + coherency * n * (n - 1))
        return np.asarray(predicted - measured)

    first_guess = [0.05, 1e-4, 1]
    bounds = ([0, 0, 0], [1, 1, np.inf])
    fit = least_squares(
        errors, first_guess, bounds=bounds, x_scale="jac", ftol=1e-14, xtol=1e-14, gtol=1e-14
    )
    contention, coherency, gamma = (round(float(value), 12) for value in fit.x)
    worst_error = float(np.abs(fit.fun / measured).max())
    return contention, coherency, gamma * unit_rate, worst_error
