"""The report of `history`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from throughput.analysis.history import History, Step, Track
from throughput.analysis.timings import Timed
from throughput.reporting.cells import ratio_figure, span
from throughput.reporting.comparison_report import described
from throughput.reporting.document import (
    Block,
    Bullets,
    Heading,
    Paragraph,
    Plot,
    Point,
    Series,
    tabulate,
)
from throughput.units import listing, plural

MAX_CHARTS = 12


def history_report(result: History, charts: Sequence[Plot] = ()) -> Iterator[Block]:
    """With charts it is for a file, where the answer comes first."""
    answer = Paragraph(" ".join(_answer(result)), strong=True)
    if charts:
        yield answer
        yield from charts
    if result.steps:
        yield Heading("Steps")
        yield tabulate(
            result.steps,
            {
                "layout": lambda step: step.variant.title(step.id),
                "first run": lambda step: step.run,
                "label": lambda step: (step.label or "")[:40],
                "time after÷before": lambda step: ratio_figure(step.ratio),
                "95% interval": lambda step: span(step.ratio_interval, ratio_figure),
            },
            text=["first run", "label"],
        )
        changed = {_name(step): step.changes for step in result.steps if step.changes}
        yield Bullets([f"At {name}, {listing(described(each))}." for name, each in changed.items()])
    yield Heading("Drift from first to last")
    yield tabulate(
        result.drift,
        {
            "layout": lambda row: row.variant.title(row.id),
            "runs": lambda row: f"{row.runs:,}",
            "drift": lambda row: ratio_figure(row.ratio),
            "95% interval": lambda row: span(row.ratio_interval, ratio_figure),
            "verdict": lambda row: row.verdict,
            "with steps": lambda row: ratio_figure(row.total_ratio) if result.steps else None,
        },
        note="Drift is the gradual change in time, with the steps taken out.",
        text=["verdict"],
    )
    if result.warnings:
        yield from (Heading("Warnings"), Bullets(result.warnings))
    if not charts:
        yield answer


def history_charts(runs: Sequence[Timed], tracks: Sequence[Track]) -> list[Plot]:
    """Those with the largest change come first."""
    moved = sorted(tracks, key=lambda each: -abs(each.course.fitted[-1] - each.course.fitted[0]))
    return [_chart(runs, track) for track in moved[:MAX_CHARTS]]


def history_rows(runs: Sequence[Timed], tracks: Sequence[Track]) -> list[dict[str, Any]]:
    rows = [
        {
            "position": place + 1,
            "run": runs[place].run,
            "label": runs[place].label,
            "id": track.id,
            "variant": str(track.variant),
            "seconds_per_model": track.seconds[at],
            "fitted_seconds_per_model": math.exp(track.course.fitted[at]),
            "step_ratio": track.course.steps[at].value if at in track.course.steps else None,
        }
        for track in tracks
        for at, place in enumerate(track.places)
    ]
    return sorted(rows, key=lambda row: row["position"] or 0)


def _chart(runs: Sequence[Timed], track: Track) -> Plot:
    places, fitted = [place + 1 for place in track.places], list(map(math.exp, track.course.fitted))
    series = [
        Series("runs", list(map(Point, places, track.seconds)), "cloud"),
        Series("fit", list(map(Point, places, fitted)), "fit"),
    ]
    if steps := [
        Point(places[at], fitted[at], label=_short(runs[track.places[at]]))
        for at in track.course.steps
    ]:
        series.append(Series("step", steps, "dots"))
    return Plot(
        f"Time at {track.title}",
        "place in the history",
        "seconds per model",
        series,
        from_zero=False,
    )


def _short(run: Timed) -> str:
    return run.label[:16] if run.label else run.run[-16:]


def _answer(result: History) -> Iterator[str]:
    opening = f"In {plural(result.runs, 'run')}"
    if largest := max(result.steps, key=lambda step: abs(math.log(step.ratio)), default=None):
        layout = largest.variant.title(largest.id)
        places = list(dict.fromkeys(map(_name, result.steps)))
        yield (
            f"{opening}, the time stepped at {listing(places)}. The largest step is "
            f"{largest.ratio - 1:+.1%}, for {layout} at {_name(largest)}."
        )
    else:
        yield f"{opening}, no step stands out from the noise."
    drifted = [row for row in result.drift if row.verdict in ("slower", "faster")]
    amounts = [f"{row.ratio - 1:+.1%} at {row.variant.title(row.id)}" for row in drifted]
    yield f"It drifted by {listing(amounts)}." if amounts else "No drift stands out."


def _name(step: Step) -> str:
    return step.label or step.run
