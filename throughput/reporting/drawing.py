"""Draws a chart as SVG.

Titles and names may come from the user's data. `printable` spells out their control characters,
most of which SVG forbids.
"""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from throughput.reporting.document import Bars, Chart, Dots, Plot, Point, Series
from throughput.reporting.labels import shortened
from throughput.reporting.terminal import printable

# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")
_GREY = "#9aa3ad"
_LIGHT_GREY = "#cfd5db"
_INK = "#1f2933"
# The parts of a layout's CPU time, which a `Bars` chart stacks. Any other part is light grey.
_PART_COLOURS = dict(zip(("useful", "slowdown", "throttled", "taken"), _COLOURS, strict=False))
_STYLE: Any = {
    "axes.edgecolor": _GREY,
    "axes.labelcolor": _INK,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 10,
    "grid.color": "#e8ebee",
    "legend.frameon": False,
    "svg.fonttype": "none",  # Text stays text, in the reader's own font.
    "svg.hashsalt": "throughput",  # The same chart is always the same file.
    "text.color": _INK,
    "text.parse_math": False,  # A name may hold dollar signs.
    "xtick.color": _INK,
    "ytick.color": _INK,
}
_WIDTH_INCHES = 4.8
# The width of a legend, and of the marker and gaps beside each name, in characters.
_LEGEND_CHARACTERS = 62
_MARKER_CHARACTERS = 6
# The room that a point and its label take, in pixels.
_DOT_RADIUS = 4
_LABEL_GAP = 7
_CHARACTER_WIDTH = 7.5
_LABEL_HEIGHT = 10


def draw(chart: Chart) -> str:
    """Return a chart as the text of an SVG file. The user's own Matplotlib settings are ignored."""
    with matplotlib.rc_context():
        matplotlib.rcParams.update(matplotlib.rcParamsDefault.copy() | _STYLE | {"backend": "svg"})
        match chart:
            case Plot():
                figure = _draw_plot(chart)
            case Dots():
                figure = _draw_dots(chart)
            case Bars():
                figure = _draw_bars(chart)
        svg = io.StringIO()
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(svg, format="svg", metadata=no_metadata)
    return svg.getvalue()


def _new_figure(title: str, height: float) -> tuple[Figure, Axes]:
    """Return a titled figure that is `height` inches high, and its empty axes."""
    figure = Figure((_WIDTH_INCHES, height), layout="constrained")
    figure.suptitle(_wrapped(title, 52), x=0.01, ha="left", weight="bold", size=11)
    axes = figure.add_subplot(axisbelow=True)
    axes.tick_params(which="both", length=0, pad=5)
    return figure, axes


def _fix_margins(figure: Figure) -> None:
    """Fit a figure's margins to its labels, so that none is cut off, and then freeze them.

    Otherwise saving the figure would work them out twice more.
    """
    engine = figure.get_layout_engine()
    assert engine
    engine.execute(figure)
    figure.set_layout_engine(None)


def _wrapped(text: str, width: int) -> str:
    """Wrap text to `width` characters, and cut it off after four lines."""
    return textwrap.fill(printable(text), width, max_lines=4, placeholder="…")


def _wrapped_labels(names: Sequence[str], width: int) -> list[str]:
    """Wrap names to `width` characters. Long ones are shortened, but always stay distinct."""
    return [textwrap.fill(printable(name), width) for name in shortened(names, 3 * width)]


def _add_legend(figure: Figure, axes: Axes) -> None:
    """Put a legend below the chart, in as many columns as its longest name allows."""
    handles, names = axes.get_legend_handles_labels()
    longest = max(len(line) for name in names for line in name.splitlines() or [""])
    columns = max(1, _LEGEND_CHARACTERS // (longest + _MARKER_CHARACTERS))
    spacing: Any = {"columnspacing": 1.0, "handlelength": 1.3, "handletextpad": 0.4}
    figure.legend(handles, names, loc="outside lower left", ncols=columns, fontsize=9, **spacing)

    # The figure grows to hold the legend, so that the chart itself keeps its height.
    lines = sum(name.count("\n") + 1 for name in names)
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(lines / columns))


def _draw_plot(plot: Plot) -> Figure:
    """Draw a chart of series on two axes, with its legend and its points' labels."""
    figure, axes = _new_figure(plot.title, height=3.2)
    axes.set(xscale="log" if plot.log_x else "linear", yscale="log" if plot.log_y else "linear")
    axes.set(xlabel=_wrapped(plot.x_label, 55), ylabel=_wrapped(plot.y_label, 36))
    axes.grid()

    names = [series.name for series in plot.series]
    labels = _wrapped_labels(names, _LEGEND_CHARACTERS - _MARKER_CHARACTERS)
    for number, (label, series) in enumerate(zip(labels, plot.series, strict=True)):
        colour_number = number if series.colour is None else series.colour
        _draw_series(axes, series, label, _COLOURS[colour_number % len(_COLOURS)])

    _set_limits(axes, plot)
    _set_ticks(axes.xaxis, plot.log_x, plot.whole_x)
    _set_ticks(axes.yaxis, plot.log_y, whole=False)
    if len(plot.series) > 1 or plot.legend:
        _add_legend(figure, axes)
    _fix_margins(figure)

    labelled = [point for series in plot.series for point in series.points if point.label]
    if labelled:
        # A fitted line runs on from each of its steps, so there is more room before them.
        has_fit = any(series.style == "fit" for series in plot.series)
        _label_points(axes, labelled, prefer_left=has_fit)
    return figure


def _set_limits(axes: Axes, plot: Plot) -> None:
    """Set the ranges of both axes, once the series are drawn."""
    axes.margins(x=0.05 if plot.whole_x else 0.12, y=0.1)
    if plot.from_zero and not plot.log_y:
        top = 1.1 * axes.dataLim.y1
        axes.set_ylim(0, top or 1)
    # The axis spans at least this share of its values, so that noise looks flat.
    elif plot.min_span:
        low, high = axes.get_ylim()
        middle = (low + high) / 2
        half_span = max(high - low, plot.min_span * abs(high)) / 2
        axes.set_ylim(middle - half_span, middle + half_span)
    if not plot.log_x and not plot.whole_x and plot.from_zero:
        axes.set_xlim(0, 1.15 * axes.dataLim.x1)


def _draw_series(axes: Axes, series: Series, name: str, colour: str) -> None:
    """Draw one series in its style, under `name` in the legend."""
    x, y, *_ = zip(*series.points, strict=True)
    label = f" {name}"  # Without the space, a name that starts with "_" would be left out.
    # A guide is a reference line, such as ideal scaling. A cloud is many faint dots, and a fit is a
    # fitted line. The other two styles are "dots" and "line", which joins its dots.
    if series.style == "guide":
        axes.plot(x, y, "--", color=_GREY, linewidth=1.2, label=label, zorder=1.9)
        return
    if series.style == "cloud":
        size = 3 if len(x) > 100 else 6
        axes.plot(
            x, y, "o", color=colour, markersize=size, alpha=0.5, markeredgewidth=0, label=label
        )
        return
    if series.style == "fit":
        axes.plot(x, y, color=_INK, linewidth=1.5, label=label)
        return

    if series.style == "line":
        # A `curve` is a finer path than straight lines between the dots.
        line = series.curve or series.points
        line_x = [point.x for point in line]
        line_y = [point.y for point in line]
        axes.plot(line_x, line_y, color=colour, linewidth=1.5)
    axes.plot(x, y, "o", color=colour, markersize=5, label=label)

    intervals = [(point.x, *point.interval) for point in series.points if point.interval]
    if intervals:
        positions, lows, highs = zip(*intervals, strict=True)
        axes.vlines(positions, lows, highs, color=colour, linewidth=4, alpha=0.3)


def _set_ticks(axis: Axis, log: bool, whole: bool) -> None:
    """Put an axis's ticks at round numbers. With `whole`, a linear axis gets only integers."""
    low, high = axis.get_view_interval()
    if log:
        ticks_per_decade = (1, 2, 5) if high < 300 * low else (1,)
        axis.set_major_locator(ticker.LogLocator(subs=ticks_per_decade))
        axis.set_minor_locator(ticker.NullLocator())
    else:
        axis.set_major_locator(ticker.MaxNLocator(6, integer=whole, steps=(1, 2, 5, 10)))
    axis.set_major_formatter("{x:,.6g}")


def _label_points(axes: Axes, points: Sequence[Point], prefer_left: bool) -> None:
    """Write each point's label on whichever side is free, and leave out what has no room.

    The highest points go first. The right side is tried first, unless `prefer_left`.
    """
    pixels = axes.transData.transform([(point.x, point.y) for point in points])
    # The left end, right end and height of each dot, and of each label so far.
    occupied = [(x - _DOT_RADIUS, x + _DOT_RADIUS, y) for x, y in pixels]

    def is_free(left: float, right: float, y: float) -> bool:
        is_inside = axes.bbox.x0 < left and right < axes.figure.bbox.x1
        return is_inside and not any(
            left < other_right and other_left < right and abs(y - other_y) < _LABEL_HEIGHT
            for other_left, other_right, other_y in occupied
        )

    highest_first = sorted(zip(points, pixels, strict=True), key=lambda pair: -pair[0].y)
    for point, (x, y) in highest_first:
        width = _CHARACTER_WIDTH * len(point.label)
        # Each side has the text's alignment, and its two ends.
        on_right = ("left", x + _LABEL_GAP, x + _LABEL_GAP + width)
        on_left = ("right", x - _LABEL_GAP - width, x - _LABEL_GAP)
        sides = (on_left, on_right) if prefer_left else (on_right, on_left)
        for alignment, left, right in sides:
            if is_free(left, right, y):
                axes.annotate(
                    printable(point.label),
                    xy=(point.x, point.y),
                    xytext=(5 if alignment == "left" else -5, 0),
                    textcoords="offset points",
                    ha=alignment,
                    va="center",
                    size=8,
                    in_layout=False,
                )
                occupied.append((left, right, y))
                break


def _figure_with_rows(
    title: str, names: Sequence[str], margin_inches: float
) -> tuple[Figure, Axes]:
    """Return an empty chart with a row for each name, from the top.

    Every row is as high as the longest name needs, and `margin_inches` is added for the rest.
    """
    labels = _wrapped_labels(names, 24)
    lines = 1 + max(label.count("\n") for label in labels)
    figure, axes = _new_figure(title, margin_inches + 0.16 * (lines + 0.6) * len(labels))
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    return figure, axes


def _draw_dots(dots: Dots) -> Figure:
    """Draw a row for each name, with a dot at its value and a bar along its interval."""
    figure, axes = _figure_with_rows(dots.title, list(dots.values), margin_inches=1.1)
    axes.set(xlabel=_wrapped(dots.x_label, 40))
    axes.grid()
    for row, (value, interval) in enumerate(dots.values.values()):
        axes.plot(value, row, "o", color=_COLOURS[0], markersize=5)
        if interval:
            axes.hlines(row, *interval, color=_COLOURS[0], linewidth=4, alpha=0.3)
    if dots.reference is not None:
        axes.axvline(dots.reference, linestyle="--", color=_GREY, linewidth=1.2)
        low, high = axes.get_xlim()
        half = dots.min_span / 2
        axes.set_xlim(min(low, dots.reference - half), max(high, dots.reference + half))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4, steps=(1, 2, 5, 10)))
    axes.xaxis.set_major_formatter("{x:,.6g}")
    _fix_margins(figure)
    return figure


def _draw_bars(bars: Bars) -> Figure:
    """Draw a horizontal bar of percentages for each name, with its parts stacked."""
    figure, axes = _figure_with_rows(bars.title, bars.names, margin_inches=0.9)
    rows = range(len(bars.names))
    ends = [0.0] * len(rows)
    for part, shares in bars.parts.items():
        # A part below zero is noise or a gain. The table gives it, and a bar can't.
        widths = [max(0, share) for share in shares]
        colour = _PART_COLOURS.get(part, _LIGHT_GREY)
        axes.barh(rows, widths, height=0.7, left=ends, color=colour, label=part)
        ends = [end + width for end, width in zip(ends, widths, strict=True)]

    axes.set_xlim(0, max(ends))
    axes.xaxis.set_major_formatter("{x:.0f}%")
    _add_legend(figure, axes)
    _fix_margins(figure)
    return figure
