"""Draws a chart as SVG."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

from throughput.reporting.document import Bars, Chart, Plot, Point, Series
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
_WIDTH_INCHES = 4.8


def draw(chart: Chart) -> str:
    with matplotlib.rc_context():
        matplotlib.rcParams.update(matplotlib.rcParamsDefault.copy() | _STYLE | {"backend": "svg"})
        figure = _plot(chart) if isinstance(chart, Plot) else _bars(chart)
        figure.text(
            0.01, 1 - 0.22 / figure.get_figheight(), printable(chart.title), weight="bold", size=11
        )
        text = io.StringIO()
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        FigureCanvasSVG(figure).print_svg(text, metadata=metadata)  # type: ignore[no-untyped-call]
    return text.getvalue()


def _frame(height: float, left: float, bottom: float) -> tuple[Figure, Axes]:
    """Margins are in inches, and fixed, because working them out takes longer than drawing."""
    figure = Figure((_WIDTH_INCHES, height))
    box = (
        left / _WIDTH_INCHES,
        bottom / height,
        0.96 - left / _WIDTH_INCHES,
        1 - (bottom + 0.7) / height,
    )
    axes = figure.add_axes(box, axisbelow=True)
    axes.tick_params(which="both", length=0, pad=5)
    return figure, axes


def _legend(figure: Figure, axes: Axes) -> None:
    place = (0, 1 - 0.28 / figure.get_figheight())
    spacing: Any = {"columnspacing": 1.0, "handlelength": 1.3, "handletextpad": 0.4}
    figure.legend(
        *axes.get_legend_handles_labels(),
        loc="upper left",
        bbox_to_anchor=place,
        ncols=5,
        fontsize=9,
        **spacing,
    )


def _plot(plot: Plot) -> Figure:
    figure, axes = _frame(3.5, left=0.7, bottom=0.55)
    axes.set(xscale="log" if plot.log_x else "linear", yscale="log" if plot.log_y else "linear")
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
    axes.grid()
    for number, series in enumerate(plot.series):
        _series(axes, series, _COLOURS[number % len(_COLOURS)])
    axes.margins(x=0.05 if plot.whole_x else 0.12, y=0.1)
    if plot.from_zero and not plot.log_y:
        axes.set_ylim(0, 1.1 * axes.dataLim.y1 or 1)
    if not plot.log_x and not plot.whole_x:
        axes.set_xlim(0, 1.15 * axes.dataLim.x1)
    _ticks(axes.xaxis, plot.log_x, plot.whole_x)
    _ticks(axes.yaxis, plot.log_y, whole=False)
    labelled = [point for series in plot.series for point in series.points if point.label]
    # A fitted line runs on from each of its steps, so there is more room before them.
    _label_points(axes, labelled, before=any(series.style == "fit" for series in plot.series))
    if len(plot.series) > 1:
        _legend(figure, axes)
    return figure


def _series(axes: Axes, series: Series, colour: str) -> None:
    name, (x, y, *_) = printable(series.name)[:28], zip(*series.points, strict=True)
    if series.style == "guide":
        axes.plot(x, y, "--", color=_GREY, linewidth=1.2, label=name, zorder=1.9)
        return
    if series.style == "cloud":
        size = 3 if len(x) > 100 else 6
        axes.plot(
            x, y, "o", color=colour, markersize=size, alpha=0.5, markeredgewidth=0, label=name
        )
        return
    if series.style == "fit":
        axes.plot(x, y, color=_INK, linewidth=1.5, label=name)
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
    places: Any = (
        axes.transData.transform([(point.x, point.y) for point in points]) if points else []
    )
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
                )
                taken.append((start, end, y))
                break


def _bars(bars: Bars) -> Figure:
    names = [
        name if len(name) <= 22 else f"{name[:10]}…{name[-11:]}"
        for name in map(printable, bars.names)
    ]
    figure, axes = _frame(1.1 + 0.3 * len(names), 0.25 + 0.09 * max(map(len, names)), bottom=0.35)
    ends = [0.0] * len(names)
    for part, shares in bars.parts.items():
        # A part below zero is noise or a gain. The table gives it, and a bar can't.
        widths = [max(0, share) for share in shares]
        colour = _PART_COLOURS.get(part, "#cfd5db")
        axes.barh(range(len(names)), widths, 0.7, ends, color=colour, label=part)
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(0, max(ends)), ylim=(len(names) - 0.5, -0.5))
    axes.xaxis.set_major_formatter("{x:.0f}%")
    _legend(figure, axes)
    return figure
