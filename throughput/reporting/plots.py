"""What each chart of a run shows. `drawing` decides how it looks.

A layout divides a machine among models: 8x2 is 8 workers with 2 threads each. A row holds the
figures of one layout of one variant, which is a choice of the data's size and the model's
parameters. A boost is a layout's speed ÷ that of the baseline layout. A memory load is a process
that reads and writes large arrays to use up memory bandwidth.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from msgspec.structs import replace

from throughput.analysis.answers import by_size, data_rows_of
from throughput.analysis.curves import AXES, Axis, forecast, line_through
from throughput.analysis.results import BesideLoad, ProbedBandwidth, Row, Summary
from throughput.records.layout import Layout
from throughput.reporting.document import Bars, Dots, Plot, Point, Series
from throughput.reporting.tables import slowdown_beside_copies
from throughput.units import plural

MAX_LINES = 6
MAX_BARS = 24
# A chart of more workers, threads or processes than this has log scales.
_MAX_LINEAR_COUNT = 8
# A forecast curve has at most this many segments between two measured points.
_CURVE_SEGMENTS = 8


def boost_plots(summary: Summary, rows: Sequence[Row]) -> Iterator[Plot | Dots]:
    """Yield the charts of one variant's boosts: against workers, against threads, and on GPUs."""
    yield from _cpu_boost_plots(summary, rows)
    yield from _gpu_boosts(summary, rows)


def _gpu_boosts(summary: Summary, rows: Sequence[Row]) -> Iterator[Dots]:
    """Yield a chart of any GPU layouts, fastest first, beside the fastest CPU layout."""
    boosted = sorted((row for row in rows if row.timed and row.boost), key=lambda row: -row.speed)
    on_gpu = [row for row in boosted if row.gpus]
    if not on_gpu:
        return

    fastest_cpu = next((row for row in boosted if not row.gpus), None)
    shown = [row for row in boosted if row in on_gpu[:MAX_BARS] or row == fastest_cpu]
    caption = "The dashes are the baseline."
    if fastest_cpu:
        caption += f" {fastest_cpu.id} is the fastest CPU layout."
    if len(on_gpu) > MAX_BARS:
        caption += f" These are the fastest {MAX_BARS} of {len(on_gpu):,} GPU layouts."
    yield Dots(
        title="Boost of the GPU layouts",
        x_label=_boost_label(summary),
        values={row.id: (row.boost or 0, row.boost_interval) for row in shown},
        caption=caption,
        reference=1,
    )


def _boost_label(summary: Summary) -> str:
    return f"times as fast as {summary.baseline} (boost)"


def _cpu_boost_plots(summary: Summary, rows: Sequence[Row]) -> Iterator[Plot]:
    """Yield charts of the CPU layouts' boost against workers and against threads, if they vary."""
    boosted = [row for row in rows if row.boost and not row.gpus]
    best = summary.best_of(rows[0].variant)
    for axis in AXES:
        lines = _lines_along(axis, boosted, best)
        if not lines:
            continue

        other_axis = "threads" if axis == "workers" else "workers"
        shown = sorted(lines[:MAX_LINES], key=lambda line: getattr(line[0], other_axis))
        series = [_boost_series(summary, line, axis, other_axis) for line in shown]
        # The default layout is 1x1, from which the guide starts.
        if summary.baseline == Layout().id:
            series.append(_ideal_series(series, summary.cpus, other_axis))

        has_intervals = any(row.boost_interval for row in boosted)
        caption = (
            "Dots are measured, with 95% intervals." if has_intervals else "Dots are measured."
        )
        if any(line.curve for line in series):
            caption += " The curve is a forecast, with gaps where none can be made."
        drawn = sum(len(line) for line in shown)
        if drawn < len(boosted):
            caption += (
                f" These lines hold {drawn} of the {len(boosted):,} CPU layouts; the table has all."
            )

        is_wide = max(point.x for point in series[-1].points) > _MAX_LINEAR_COUNT
        yield Plot(
            title=f"Boost against {axis}",
            x_label="workers" if axis == "workers" else "threads per model",
            y_label=_boost_label(summary),
            series=series,
            caption=caption,
            log_x=is_wide,
            log_y=is_wide,
        )


def _lines_along(axis: Axis, rows: Sequence[Row], best: Row | None) -> list[list[Row]]:
    """Group rows into lines of two or more that differ only in `axis`, the best row's first."""
    best_first = sorted(rows, key=lambda row: row is not best)
    # With `axis` set to 1, all the layouts of one line are the same layout.
    starts = dict.fromkeys(replace(row.layout, **{axis: 1}) for row in best_first)
    lines = [line_through(rows, start, axis) for start in starts]
    return [line for line in lines if len(line) > 1]


def _ideal_series(measured: Sequence[Series], cpus: int | None, other_axis: str) -> Series:
    """Return the guide of perfect scaling from 1x1, which levels off when the CPUs run out.

    The guide is as wide as the `measured` series. `other_axis` is the one of "workers" and
    "threads" that is not on the x axis, and only goes into the guide's name.
    """
    largest = max(point.x for series in measured for point in series.points)
    counts = sorted({1, min(largest, cpus or largest), largest})
    points = [Point(count, min(count, cpus or count)) for count in counts]
    name = f"ideal for 1 {other_axis.removesuffix('s')}" if len(measured) > 1 else "ideal"
    return Series(name, points, "guide")


def _boost_series(summary: Summary, line: Sequence[Row], axis: Axis, other_axis: str) -> Series:
    """Return the boosts of rows that differ only in `axis`, joined by a forecast if one exists."""
    points = [Point(getattr(row, axis), row.boost or 0, row.boost_interval) for row in line]
    # A forecast is of seconds. Made from 1 ÷ boost, its curve goes through the measured boosts.
    rescaled = [replace(row, seconds_per_model=1 / (row.boost or 1)) for row in line]
    curve = []
    for low, high in pairwise(points):
        curve.append(low)
        curve += _forecast_between(summary, rescaled, axis, low.x, high.x)
    curve.append(points[-1])
    has_curve = len(curve) > len(points)

    name = plural(getattr(line[0], other_axis), other_axis.removesuffix("s"))
    if line[0].layout.settings:
        name += f", {line[0].layout.settings}"
    return Series(name, points, curve=curve if has_curve else ())


def _forecast_between(
    summary: Summary, line: Sequence[Row], axis: Axis, low: float, high: float
) -> list[Point]:
    """Forecast 1 ÷ seconds at whole counts of workers or threads between two measured counts.

    If any count has no forecast, the result is one point at NaN, which draws as a gap.
    """
    steps = range(_CURVE_SEGMENTS + 1)
    counts = {round(low + (high - low) * step / _CURVE_SEGMENTS) for step in steps}
    points = []
    for count in sorted(counts - {low, high}):
        result = forecast(summary, line, replace(line[0].layout, **{axis: count}))
        if not result:
            return [Point(low, float("nan"))]
        seconds, _, _ = result
        points.append(Point(count, 1 / seconds))
    return points


def account_bars(rows: Sequence[Row]) -> Iterator[Bars]:
    """Yield a chart of where each layout's CPU time went, if that is known for two or more."""
    accounted = [row for row in rows if row.account]
    accounts = {row.id: row.account for row in accounted[:MAX_BARS]}
    if len(accounts) < 2:
        return

    parts = {}
    for part in ("useful", "slowdown", "throttled", "taken", "idle"):
        percentages = [100 * (getattr(account, part) or 0) for account in accounts.values()]
        if any(percentages):
            parts[part] = percentages
    caption = ""
    if len(accounted) > MAX_BARS:
        caption = f"These are the first {MAX_BARS} of {len(accounted):,} layouts."
    yield Bars("Share of each layout's CPU time", list(accounts), parts, caption)


def bandwidth_plots(
    probed: Sequence[ProbedBandwidth], rows: Sequence[Row], loaded: BesideLoad | None
) -> Iterator[Plot]:
    """Yield charts of the machine's memory bandwidth, and of how neighbours slow a model.

    `loaded` is the result of timing the model beside a memory load, if that was done.
    """
    if len(probed) > 1:
        yield _probed_plot(probed, loaded)

    alone = Point(1, 1)
    beside_copies = []
    for row in rows:
        slowdown = slowdown_beside_copies(row)
        if slowdown:
            beside_copies.append(Point(row.workers, slowdown))

    series = []
    if beside_copies:
        series.append(Series("beside its copies", [alone, *beside_copies]))
    if loaded:
        beside_load = Point(1 + loaded.loads, loaded.slowdown)
        series.append(Series("beside a memory load", [alone, beside_load]))
    if series:
        yield Plot(
            title="How much a model slows",
            x_label="busy CPUs",
            y_label="time ÷ time alone",
            series=series,
            caption="The lines rise steeply for a job that depends on memory bandwidth.",
            legend=True,
        )


def _probed_plot(probed: Sequence[ProbedBandwidth], loaded: BesideLoad | None) -> Plot:
    """Chart the total memory bandwidth against processes, and what the job leaves for one more.

    `loaded.room` is the bandwidth that one memory load gets beside `loaded.room_models` of the
    job's models, as a share of what it gets alone.
    """
    totals = [Point(row.processes, row.total_bytes_per_second / 1e9) for row in probed]
    first = totals[0]
    perfect = [Point(total.x, total.x * first.y / first.x) for total in totals]
    series = [Series("in all", totals), Series("perfect scaling", perfect, "guide")]
    if loaded and loaded.room:
        left_over = Point(loaded.room_models + 1, loaded.room * first.y, label=f"{loaded.room:.0%}")
        series.append(Series("left for one process beside the job", [left_over], "dots"))

    is_wide = probed[-1].processes > _MAX_LINEAR_COUNT
    return Plot(
        title="What memory gives",
        x_label="processes",
        y_label="GB/s",
        series=series,
        caption="Where the line leaves the dashes, memory can't keep up with more processes.",
        log_x=is_wide,
        log_y=is_wide,
    )


def size_plot(summary: Summary) -> Plot:
    """Chart each layout's boost against the data's rows.

    If there are too many layouts, those that are best at some size are the first to be shown.
    """
    points_by_id = defaultdict(list)
    for rows in by_size(summary):
        for row in rows:
            if row.timed and row.boost:
                point = Point(data_rows_of(summary, row), row.boost, row.boost_interval)
                points_by_id[row.id].append(point)

    best_ids = {best.id for best in summary.best}
    ranked_ids = sorted(points_by_id, key=lambda id: (id not in best_ids, id == summary.baseline))
    shown_ids = ranked_ids[:MAX_LINES]
    caption = "Each line is a layout. The highest at each size is the fastest there."
    if len(shown_ids) < len(ranked_ids):
        caption += f" These are {len(shown_ids)} of {len(ranked_ids):,} layouts."
    return Plot(
        title="Speed as the data grows",
        x_label="rows",
        y_label=_boost_label(summary),
        series=[Series(id, points_by_id[id]) for id in shown_ids],
        caption=caption,
        log_x=True,
        legend=True,
    )


def rate_against_latency(rows: Sequence[Row]) -> Iterator[Plot]:
    """Yield a chart of each layout's models a minute against one model's time, if two have both."""
    by_device = defaultdict(list)
    for row in rows:
        if row.timed and row.latency and row.seconds_per_model:
            point = Point(row.latency.mean, 60 / row.seconds_per_model, label=row.id)
            by_device["GPU" if row.gpus else "CPU"].append(point)
    rates = [point.y for points in by_device.values() for point in points]
    if len(rates) < 2:
        return

    is_wide = max(rates) > 20 * min(rates)
    yield Plot(
        title="Rate against latency",
        x_label="seconds that one model takes",
        y_label="models a minute",
        series=[Series(device, points, "dots") for device, points in sorted(by_device.items())],
        caption="Higher finishes a large batch sooner. Further left returns one model sooner. "
        "A dot is named only where there is room.",
        log_x=is_wide,
        log_y=is_wide,
        whole_x=False,
    )
