"""The shape of scaling: forecasts between measured layouts, and the Universal Scalability Law."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from throughput.analysis.results import Row, Scaling, Summary
from throughput.records.layout import Layout

Axis = Literal["workers", "threads"]
AXES: tuple[Axis, ...] = ("workers", "threads")
MIN_POINTS_FOR_LAW = 5  # It has three parameters.


def line_through(rows: Sequence[Row], layout: Layout, axis: Axis) -> list[Row]:
    """Return the timed rows that differ from a layout only along one axis, in its order."""
    other = "threads" if axis == "workers" else "workers"
    same = (getattr(layout, other), layout.gpus, layout.settings)
    line = [r for r in rows if r.timed and (getattr(r, other), r.gpus, r.layout.settings) == same]
    return sorted(line, key=lambda row: getattr(row, axis))


def forecast(
    summary: Summary, rows: Sequence[Row], layout: Layout
) -> tuple[float, Row, Row] | None:
    """Return seconds per model at an unmeasured layout, and the measured rows on either side.

    The curve bends where threads start to share cores, and again where they start to share CPUs.
    So only rows on the same side of both are used, and nothing is extrapolated.
    """

    def regime(threads: int) -> int:
        quota = summary.machine.quota_cpus if summary.machine else None
        return sum(threads > edge for edge in (summary.cores, summary.cpus, quota) if edge)

    for axis in AXES:
        line = line_through(rows, layout, axis)
        line = [r for r in line if regime(r.layout.cpus) == regime(layout.cpus)]
        counts, wanted = [getattr(row, axis) for row in line], getattr(layout, axis)
        if counts and counts[0] < wanted < counts[-1]:
            seconds = interpolate(counts, [row.seconds_per_model or 0 for row in line], wanted)
            above = int(np.searchsorted(counts, wanted))
            return seconds, line[above - 1], line[above]
    return None


def interpolate(counts: Sequence[float], seconds: Sequence[float], count: float) -> float:
    """Follow a shape-preserving curve on logs, which never overshoots the points beside it."""
    from scipy.interpolate import PchipInterpolator

    return float(np.exp(PchipInterpolator(np.log(counts), np.log(seconds))(np.log(count))))


def scaling_of(summary: Summary) -> Iterator[Scaling]:
    for rows in summary.by_variant():
        for axis in AXES:
            line = [r for r in line_through(rows, Layout(), axis) if not r.is_oversubscribed]
            # Threads that were asked for and not had would flatten the curve.
            line = [row for row in line if row.demand == row.workers * row.threads]
            if len(line) >= MIN_POINTS_FOR_LAW:
                rates = [1 / (row.seconds_per_model or 1) for row in line]
                fit = fit_law([getattr(row, axis) for row in line], rates)
                yield Scaling(axis, rows[0].variant, len(line), *fit)


def fit_law(counts: Sequence[float], rates: Sequence[float]) -> tuple[float, float, float, float]:
    """Return α, β, γ and the worst relative error, by unweighted least squares on the rates."""
    from scipy.optimize import least_squares

    n, unit = np.array(counts, float), rates[0] / counts[0]
    measured = np.array(rates) / unit

    def errors(law: np.ndarray) -> np.ndarray:
        contention, coherency, gamma = law
        return np.asarray(
            gamma * n / (1 + contention * (n - 1) + coherency * n * (n - 1)) - measured
        )

    bounds = ([0, 0, 0], [1, 1, np.inf])
    fit = least_squares(
        errors, [0.05, 1e-4, 1], bounds=bounds, x_scale="jac", ftol=1e-14, xtol=1e-14, gtol=1e-14
    )
    contention, coherency, gamma = (round(float(value), 12) for value in fit.x)
    return contention, coherency, gamma * unit, float(np.abs(fit.fun / measured).max())
