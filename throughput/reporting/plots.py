"""What each chart of a run shows. `drawing` decides how it looks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from msgspec.structs import replace

from throughput.analysis.answers import by_size, rows_in
from throughput.analysis.curves import AXES, Axis, forecast, line_through
from throughput.analysis.results import BesideLoad, ProbedBandwidth, Row, Summary
from throughput.records.layout import Layout
from throughput.reporting.document import Bars, Dots, Plot, Point, Series
from throughput.reporting.tables import slowdown_beside_copies
from throughput.units import plural

MAX_LINES, MAX_BARS = 6, 24


def boost_plots(summary: Summary, rows: Sequence[Row]) -> Iterator[Plot | Dots]:
    yield from _cpu_boost_plots(summary, rows)
    yield from _gpu_boosts(summary, rows)


def _gpu_boosts(summary: Summary, rows: Sequence[Row]) -> Iterator[Dots]:
    """Show the GPU layouts, fastest first, beside the fastest CPU layout."""
    boosted = sorted((row for row in rows if row.timed and row.boost), key=lambda row: -row.speed)
    on_gpu = [row for row in boosted if row.gpus]
    if not on_gpu:
        return
    fastest_cpu = [row for row in boosted if not row.gpus][:1]
    shown = [row for row in boosted if row in on_gpu[:MAX_BARS] or row in fastest_cpu]
    caption = [f"{row.id} is the fastest CPU layout." for row in fastest_cpu]
    if len(on_gpu) > MAX_BARS:
        caption.append(f"These are the fastest {MAX_BARS} of {len(on_gpu):,} GPU layouts.")
    yield Dots(
        "Boost of the GPU layouts",
        f"times as fast as {summary.baseline} (boost)",
        {row.id: (row.boost or 0, row.boost_interval) for row in shown},
        " ".join(["The dashes are the baseline.", *caption]),
        reference=1,
    )


def _cpu_boost_plots(summary: Summary, rows: Sequence[Row]) -> Iterator[Plot]:
    boosted = [row for row in rows if row.boost and not row.gpus]
    best = summary.best_of(rows[0].variant)
    for axis in AXES:
        other = "threads" if axis == "workers" else "workers"
        # A line for each number on the other axis and each set of settings, the best's first.
        starts = {
            replace(row.layout, **{axis: 1}): None
            for row in sorted(boosted, key=lambda r: r is not best)
        }
        lines = [line for start in starts if len(line := line_through(boosted, start, axis)) > 1]
        if not lines:
            continue
        shown = sorted(lines[:MAX_LINES], key=lambda line: getattr(line[0], other))
        series = [_boost_series(summary, line, axis, other) for line in shown]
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
        drawn = sum(map(len, shown))
        if drawn < len(boosted):
            caption += (
                f" These lines hold {drawn} of the {len(boosted):,} CPU layouts; the table has all."
            )
        wide = max(point.x for point in series[-1].points) > 8
        label = "workers" if axis == "workers" else "threads per model"
        speed = f"times as fast as {summary.baseline} (boost)"
        yield Plot(f"Boost against {axis}", label, speed, series, caption, wide, wide)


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
    name += f", {line[0].layout.settings}" if line[0].layout.settings else ""
    return Series(name, points, curve=[*curve, points[-1]] if len(curve) >= len(points) else ())


def account_bars(rows: Sequence[Row]) -> Iterator[Bars]:
    accounted = [row for row in rows if row.account]
    accounts = {row.id: row.account for row in accounted[:MAX_BARS]}
    parts = {
        part: [100 * (getattr(account, part) or 0) for account in accounts.values()]
        for part in ("useful", "slowdown", "throttled", "taken", "idle")
    }
    if len(accounts) > 1:
        shown = {part: shares for part, shares in parts.items() if any(shares)}
        caption = ""
        if len(accounted) > MAX_BARS:
            caption = f"These are the first {MAX_BARS} of {len(accounted):,} layouts."
        yield Bars("Share of each layout's CPU time", list(accounts), shown, caption)


def bandwidth_plots(
    probed: Sequence[ProbedBandwidth], rows: Sequence[Row], loaded: BesideLoad | None
) -> Iterator[Plot]:
    if len(probed) > 1:
        totals = [Point(row.processes, row.total_bytes_per_second / 1e9) for row in probed]
        perfect = [Point(total.x, total.x * totals[0].y / totals[0].x) for total in totals]
        series = [Series("in all", totals), Series("perfect scaling", perfect, "guide")]
        if loaded and loaded.room:
            left = Point(
                loaded.room_models + 1, loaded.room * totals[0].y, label=f"{loaded.room:.0%}"
            )
            series.append(Series("left for one process beside the job", [left], "dots"))
        caption = "Where the line leaves the dashes, memory can't keep up with more processes."
        wide = probed[-1].processes > 8
        yield Plot("What memory gives", "processes", "GB/s", series, caption, wide, wide)
    copies = [Point(row.workers, found) for row in rows if (found := slowdown_beside_copies(row))]
    series = [Series("beside its copies", [Point(1, 1), *copies])] if copies else []
    if loaded:
        series.append(
            Series("beside a memory load", [Point(1, 1), Point(1 + loaded.loads, loaded.slowdown)])
        )
    if series:
        caption = "The lines rise steeply for a job that depends on memory bandwidth."
        yield Plot(
            "How much a model slows", "busy CPUs", "time ÷ time alone", series, caption, legend=True
        )


def size_plot(summary: Summary) -> Plot:
    """Show the layouts that are best at some size, and then the others, against the rows."""
    sizes, lines = by_size(summary), defaultdict(list)
    for row in (row for rows in sizes for row in rows if row.timed and row.boost):
        lines[row.id].append(Point(rows_in(summary, row), row.boost or 0, row.boost_interval))
    best = {chosen.id for chosen in summary.best}
    shown = sorted(lines, key=lambda id: (id not in best, id == summary.baseline))[:MAX_LINES]
    caption = "Each line is a layout. The highest at each size is the fastest there."
    if len(shown) < len(lines):
        caption += f" These are {len(shown)} of {len(lines):,} layouts."
    return Plot(
        "Speed as the data grows",
        "rows",
        f"times as fast as {summary.baseline} (boost)",
        [Series(id, lines[id]) for id in shown],
        caption,
        log_x=True,
        legend=True,
    )


def rate_against_latency(rows: Sequence[Row]) -> Iterator[Plot]:
    by_device = defaultdict(list)
    for row in rows:
        if row.timed and row.latency and row.seconds_per_model:
            point = Point(row.latency.mean, 60 / row.seconds_per_model, label=row.id)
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
        "Higher finishes a large batch sooner. Further left returns one model sooner. "
        "A dot is named only where there is room.",
        log_x=wide,
        log_y=wide,
        whole_x=False,
    )
