"""Draws a chart as SVG."""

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
_GREY, _INK = "#9aa3ad", "#1f2933"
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
_WIDTH_INCHES, _LEGEND_CHARACTERS = 4.8, 62


def draw(chart: Chart) -> str:
    with matplotlib.rc_context():
        matplotlib.rcParams.update(matplotlib.rcParamsDefault.copy() | _STYLE | {"backend": "svg"})
        match chart:
            case Plot():
                figure = _plot(chart)
            case Dots():
                figure = _dots(chart)
            case Bars():
                figure = _bars(chart)
        text = io.StringIO()
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=metadata)
    return text.getvalue()


def _frame(title: str, height: float) -> tuple[Figure, Axes]:
    figure = Figure((_WIDTH_INCHES, height), layout="constrained")
    figure.suptitle(_wrapped(title, 52), x=0.01, ha="left", weight="bold", size=11)
    axes = figure.add_subplot(axisbelow=True)
    axes.tick_params(which="both", length=0, pad=5)
    return figure, axes


def _fix_margins(figure: Figure) -> None:
    """Work them out from the labels, so that none is cut off. Saving would do that twice more."""
    engine = figure.get_layout_engine()
    assert engine
    engine.execute(figure)
    figure.set_layout_engine(None)


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=4, placeholder="…")


def _labels(names: Sequence[str], width: int) -> list[str]:
    """Wrap names, which stay distinct however long they are."""
    return [textwrap.fill(printable(name), width) for name in shortened(names, 3 * width)]


def _legend(figure: Figure, axes: Axes) -> None:
    """Put it below the chart, in as many columns as its longest name allows."""
    handles, names = axes.get_legend_handles_labels()
    longest = max(len(line) for name in names for line in name.splitlines() or [""])
    columns = max(1, _LEGEND_CHARACTERS // (longest + 6))
    spacing: Any = {"columnspacing": 1.0, "handlelength": 1.3, "handletextpad": 0.4}
    figure.legend(handles, names, loc="outside lower left", ncols=columns, fontsize=9, **spacing)
    lines = sum(name.count("\n") + 1 for name in names)
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(lines / columns))


def _plot(plot: Plot) -> Figure:
    figure, axes = _frame(plot.title, 3.2)
    axes.set(xscale="log" if plot.log_x else "linear", yscale="log" if plot.log_y else "linear")
    axes.set(xlabel=_wrapped(plot.x_label, 55), ylabel=_wrapped(plot.y_label, 36))
    axes.grid()
    names = _labels([series.name for series in plot.series], _LEGEND_CHARACTERS - 6)
    for number, (name, series) in enumerate(zip(names, plot.series, strict=True)):
        place = number if series.colour is None else series.colour
        _series(axes, series, name, _COLOURS[place % len(_COLOURS)])
    axes.margins(x=0.05 if plot.whole_x else 0.12, y=0.1)
    if plot.from_zero and not plot.log_y:
        axes.set_ylim(0, 1.1 * axes.dataLim.y1 or 1)
    elif plot.min_span:
        low, high = axes.get_ylim()
        middle, half = (low + high) / 2, max(high - low, plot.min_span * abs(high)) / 2
        axes.set_ylim(middle - half, middle + half)
    if not plot.log_x and not plot.whole_x and plot.from_zero:
        axes.set_xlim(0, 1.15 * axes.dataLim.x1)
    _ticks(axes.xaxis, plot.log_x, plot.whole_x)
    _ticks(axes.yaxis, plot.log_y, whole=False)
    if len(plot.series) > 1 or plot.legend:
        _legend(figure, axes)
    _fix_margins(figure)
    if labelled := [point for series in plot.series for point in series.points if point.label]:
        # A fitted line runs on from each of its steps, so there is more room before them.
        _label_points(axes, labelled, before=any(series.style == "fit" for series in plot.series))
    return figure


def _series(axes: Axes, series: Series, name: str, colour: str) -> None:
    x, y, *_ = zip(*series.points, strict=True)
    if series.style == "guide":
        axes.plot(x, y, "--", color=_GREY, linewidth=1.2, label=f" {name}", zorder=1.9)
        return
    if series.style == "cloud":
        size = 3 if len(x) > 100 else 6
        axes.plot(
            x, y, "o", color=colour, markersize=size, alpha=0.5, markeredgewidth=0, label=f" {name}"
        )
        return
    if series.style == "fit":
        axes.plot(x, y, color=_INK, linewidth=1.5, label=f" {name}")
        return
    if series.style == "line":
        line = series.curve or series.points
        axes.plot([p.x for p in line], [p.y for p in line], color=colour, linewidth=1.5)
    # A legend leaves out a name that starts with an underscore.
    axes.plot(x, y, "o", color=colour, markersize=5, label=f" {name}")
    if ranged := [(p.x, *p.interval) for p in series.points if p.interval]:
        axes.vlines(*zip(*ranged, strict=True), color=colour, linewidth=4, alpha=0.3)


def _ticks(axis: Axis, log: bool, whole: bool) -> None:
    low, high = axis.get_view_interval()
    if log:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axis.set_minor_locator(ticker.NullLocator())
    else:
        axis.set_major_locator(ticker.MaxNLocator(6, integer=whole, steps=(1, 2, 5, 10)))
    axis.set_major_formatter("{x:,.6g}")


def _label_points(axes: Axes, points: Sequence[Point], before: bool) -> None:
    """Label the highest points first, on whichever side is free, and leave out what has no room."""
    places = axes.transData.transform([(point.x, point.y) for point in points])
    taken = [(x - 4, x + 4, y) for x, y in places]
    for point, (x, y) in sorted(zip(points, places, strict=True), key=lambda pair: -pair[0].y):
        width = 7.5 * len(point.label)
        sides = [("left", x + 7, x + 7 + width), ("right", x - 7 - width, x - 7)]
        for side, start, end in sides[::-1] if before else sides:
            inside = axes.bbox.x0 < start and end < axes.figure.bbox.x1
            if inside and not any(
                start < b and a < end and abs(y - height) < 10 for a, b, height in taken
            ):
                offset = (5 if side == "left" else -5, 0)
                axes.annotate(
                    printable(point.label),
                    point[:2],
                    offset,
                    textcoords="offset points",
                    ha=side,
                    va="center",
                    size=8,
                    in_layout=False,
                )
                taken.append((start, end, y))
                break


def _rows(title: str, names: Sequence[str], margin_inches: float) -> tuple[Figure, Axes]:
    """Return a chart with a row for each name, from the top, each as high as the longest needs."""
    labels = _labels(names, 24)
    lines = 1 + max(label.count("\n") for label in labels)
    figure, axes = _frame(title, margin_inches + 0.16 * (lines + 0.6) * len(labels))
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    return figure, axes


def _dots(dots: Dots) -> Figure:
    figure, axes = _rows(dots.title, list(dots.values), 1.1)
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


def _bars(bars: Bars) -> Figure:
    names = bars.names
    figure, axes = _rows(bars.title, names, 0.9)
    ends = [0.0] * len(names)
    for part, shares in bars.parts.items():
        # A part below zero is noise or a gain. The table gives it, and a bar can't.
        widths = [max(0, share) for share in shares]
        colour = _PART_COLOURS.get(part, "#cfd5db")
        axes.barh(range(len(names)), widths, 0.7, ends, color=colour, label=part)
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    axes.set_xlim(0, max(ends))
    axes.xaxis.set_major_formatter("{x:.0f}%")
    _legend(figure, axes)
    _fix_margins(figure)
    return figure
