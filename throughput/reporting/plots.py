"""What each chart of a run shows. `drawing` decides how it looks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from msgspec.structs import replace

from throughput.analysis.curves import AXES, Axis, forecast, line_through
from throughput.analysis.results import Row, Summary
from throughput.records.layout import Layout
from throughput.reporting.document import Bars, Plot, Point, Series
from throughput.units import plural

MAX_LINES, MAX_BARS = 3, 24


def boost_plots(summary: Summary, rows: Sequence[Row]) -> Iterator[Plot]:
    boosted = [row for row in rows if row.boost and not row.gpus]
    for axis in AXES:
        other = "threads" if axis == "workers" else "workers"
        starts = [Layout(**{other: n}) for n in sorted({getattr(row, other) for row in boosted})]
        lines = [line for start in starts if len(line := line_through(boosted, start, axis)) > 1]
        if not lines:
            continue
        series = [_boost_series(summary, line, axis, other) for line in lines[:MAX_LINES]]
        if summary.baseline == Layout().id:
            largest = max(point.x for line in series for point in line.points)
            counts = sorted({1, min(largest, summary.cpus or largest), largest})
            ideal = [Point(count, min(count, summary.cpus or count)) for count in counts]
            name = f"ideal for 1 {other.removesuffix('s')}" if series[1:] else "ideal"
            series.append(Series(name, ideal, "guide"))
        has_intervals = any(row.boost_interval for row in boosted)
        caption = "Dots are measured" + (", with 95% intervals." if has_intervals else ".")
        if any(line.curve for line in series):
            caption += " The curve is a forecast, with gaps where none can be made."
        wide = max(point.x for point in series[-1].points) > 8
        label = "workers" if axis == "workers" else "threads per model"
        yield Plot(f"Boost against {axis}", label, "boost", series, caption, wide, wide)


def _boost_series(summary: Summary, line: Sequence[Row], axis: Axis, other: str) -> Series:
    points = [Point(getattr(row, axis), row.boost or 0, row.boost_interval) for row in line]
    # The curve goes through the paired boosts, so it is made of their reciprocals.
    paired = [replace(row, seconds_per_model=1 / (row.boost or 1)) for row in line]
    curve = []
    for low, high in pairwise(points):
        counts = sorted(
            {round(low.x + (high.x - low.x) * step / 8) for step in range(9)} - {low.x, high.x}
        )
        found = {n: forecast(summary, paired, replace(line[0].layout, **{axis: n})) for n in counts}
        between = [Point(count, 1 / result[0]) for count, result in found.items() if result]
        # Where no forecast may be made, the curve has a gap.
        curve += [low, *(between if len(between) == len(counts) else [Point(low.x, float("nan"))])]
    name = plural(getattr(line[0], other), other.removesuffix("s"))
    return Series(name, points, curve=[*curve, points[-1]] if len(curve) >= len(points) else ())


def account_bars(rows: Sequence[Row]) -> Iterator[Bars]:
    accounts = {row.id: row.account for row in rows[:MAX_BARS] if row.account}
    parts = {
        part: [100 * (getattr(account, part) or 0) for account in accounts.values()]
        for part in ("useful", "slowdown", "throttled", "taken", "idle")
    }
    if len(accounts) > 1:
        shown = {part: shares for part, shares in parts.items() if any(shares)}
        yield Bars("Share of each layout's CPU time", list(accounts), shown)


def bandwidth_plot(rows: Sequence[Row]) -> Iterator[Plot]:
    probes = {row.controls.processes: row.controls for row in rows if row.controls}
    if probes:
        totals = [Point(1, next(iter(probes.values())).one_process_bytes_per_second / 1e9)]
        totals += [Point(n, probes[n].total_bytes_per_second / 1e9) for n in sorted(probes)]
        shares = [Point(total.x, total.y / total.x) for total in totals]
        series = [Series("in all", totals), Series("each process", shares)]
        yield Plot("Memory bandwidth", "processes", "GB/s", series)


def rate_against_latency(rows: Sequence[Row]) -> Iterator[Plot]:
    by_device = defaultdict(list)
    for row in rows:
        if row.timed and row.latency and row.seconds_per_model:
            point = Point(row.latency.mean, 60 / row.seconds_per_model, label=row.layout.shape)
            by_device["GPU" if row.gpus else "CPU"].append(point)
    series = [Series(name, own, "dots") for name, own in sorted(by_device.items())]
    if len(points := [point for own in by_device.values() for point in own]) < 2:
        return
    wide = max(p.y for p in points) > 20 * min(p.y for p in points)
    yield Plot(
        "Rate against latency",
        "seconds that one model takes",
        "models a minute",
        series,
        "Higher finishes a large batch sooner. Further left returns one model sooner.",
        log_x=wide,
        log_y=wide,
        whole_x=False,
    )
