"""The report of `history`, which follows each layout's time through a series of runs.

A layout is a division of the machine into workers and threads. A step is a sudden change in its
time, a suspect is a jump too weak to count as a step, and drift is the gradual change that remains.
A track is one layout's times: its `places` are the positions of the runs that timed it, and its
`course` is the steps and drift fitted to them, with `fitted` in log seconds.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from throughput.analysis.history import History, Step, Track
from throughput.analysis.timings import RunTimings
from throughput.reporting.comparison_report import describe_differences
from throughput.reporting.document import (
    Answered,
    Block,
    Bullets,
    Heading,
    Paragraph,
    Plot,
    Point,
    Series,
    bulleted,
    tabulate,
)
from throughput.reporting.labels import shortened
from throughput.units import listing, plural, ratio_figure, span

MAX_CHARTS = 12


def history_report(result: History, charts: Sequence[Plot] = ()) -> Iterator[Block]:
    """Yield the report of how times changed over many runs: sudden steps, and gradual drift.

    With `charts` it is for a file, and starts with the answer. On a terminal the answer comes last.
    """
    names = _run_names([*result.steps, *result.suspects])
    text = " ".join(_answer_sentences(result, names))
    if charts:
        yield Answered("Has it become slower?", text, verdict=_overall_verdict(result))
        yield from charts
    if len(charts) == MAX_CHARTS < len(result.drift):
        yield Paragraph(f"Of {len(result.drift):,} layouts, these {MAX_CHARTS} moved most.")
    yield from _steps_section("Steps", result.steps, names)
    yield from _steps_section("Suspects, which may be noise", result.suspects, names)

    yield Heading("Drift from first to last")
    yield tabulate(
        result.drift,
        {
            "layout": lambda row: row.title,
            "runs": lambda row: f"{row.runs:,}",
            "drift": lambda row: ratio_figure(row.ratio),
            "95% interval": lambda row: span(row.ratio_interval, ratio_figure),
            "verdict": lambda row: row.verdict,
            "with steps": lambda row: ratio_figure(row.total_ratio) if result.steps else None,
            "overall": lambda row: row.total_verdict if row.total_verdict != row.verdict else "",
        },
        note="Drift is the gradual change in time, with the steps taken out. Where a suspect could "
        "explain it, its verdict is unclear.",
        text=["verdict"],
    )
    yield from bulleted("Warnings", result.warnings)
    if not charts:
        yield Paragraph(text, strong=True)


def history_charts(runs: Sequence[RunTimings], tracks: Sequence[Track]) -> list[Plot]:
    """Chart the time of the layouts that changed most, largest first. A track is one layout's."""

    def change(track: Track) -> float:
        return float(track.course.fitted.max() - track.course.fitted.min())

    most_changed = sorted(tracks, key=change, reverse=True)[:MAX_CHARTS]
    return [_track_chart(runs, track) for track in most_changed]


def history_rows(runs: Sequence[RunTimings], tracks: Sequence[Track]) -> list[dict[str, Any]]:
    """Return the rows of history.csv: one for each layout in each run, in the runs' order."""
    rows = [
        {
            "position": place + 1,
            "run": runs[place].run,
            "label": runs[place].label,
            "id": track.id,
            "variant": str(track.variant),
            "seconds_per_model": track.seconds[index],
            "fitted_seconds_per_model": math.exp(track.course.fitted[index]),
            "step_ratio": track.course.steps[index].value if index in track.course.steps else None,
        }
        for track in tracks
        for index, place in enumerate(track.places)
    ]
    return sorted(rows, key=lambda row: row["position"] or 0)


def _run_names(runs: Sequence[Step | RunTimings]) -> dict[str, str]:
    """Return a name for each run, by its folder.

    That is its label, with the folder if another run has the same label, or else just the folder.
    """
    labels = {entry.run: entry.label for entry in runs}
    uses = Counter(labels.values())
    names = {}
    for folder, label in labels.items():
        if not label:
            names[folder] = folder
        elif uses[label] == 1:
            names[folder] = label
        else:
            names[folder] = f"{label} ({folder})"
    return names


def _steps_section(heading: str, steps: Sequence[Step], names: dict[str, str]) -> Iterator[Block]:
    """Yield a table of sudden changes in time, and what else changed in those runs.

    `names` has the name of each run, by its folder.
    """
    if not steps:
        return
    texts = [step.label or "" for step in steps]
    labels = dict(zip(texts, shortened(texts, 40), strict=True))
    yield Heading(heading)
    yield tabulate(
        steps,
        {
            "layout": lambda step: step.title,
            "time after÷before": lambda step: ratio_figure(step.ratio),
            "95% interval": lambda step: span(step.ratio_interval, ratio_figure),
            "first run": lambda step: step.run,
            "label": lambda step: labels[step.label or ""],
        },
        text=["first run", "label"],
    )
    changes_by_run = {names[step.run]: step.changes for step in steps if step.changes}
    yield Bullets(
        [
            f"At {name}, {listing(describe_differences(changes))}."
            for name, changes in changes_by_run.items()
        ]
    )


def _track_chart(runs: Sequence[RunTimings], track: Track) -> Plot:
    """Chart one layout's time in each run, with the fitted line and its labelled steps.

    A position counts only the runs that timed the layout, and a place counts all of them.
    """
    course = track.course
    places = [place + 1 for place in track.places]
    fitted_seconds = [math.exp(value) for value in course.fitted]
    step_positions = list(course.steps)
    suspect_positions = [course.suspect.position] if course.suspect else []

    marked_runs = {
        position: runs[track.places[position]] for position in step_positions + suspect_positions
    }
    names = _run_names(list(marked_runs.values()))
    labels = dict(zip(names, shortened(list(names.values()), 20), strict=True))

    def labelled_points(positions: Sequence[int], seconds: Sequence[float]) -> list[Point]:
        return [
            Point(places[position], seconds[position], label=labels[marked_runs[position].run])
            for position in positions
        ]

    # A sloping line would show a suspected jump as a drift.
    fitted_line = [] if suspect_positions else list(map(Point, places, fitted_seconds))
    all_series = [
        Series("runs", list(map(Point, places, track.seconds)), "cloud"),
        Series("fit", fitted_line, "fit"),
        Series("step", labelled_points(step_positions, fitted_seconds), "dots", colour=4),
        Series("suspect", labelled_points(suspect_positions, track.seconds), "dots", colour=1),
    ]
    return Plot(
        title=f"Time at {track.title}",
        x_label="place in the history",
        y_label="seconds per model",
        series=[series for series in all_series if series.points],
        from_zero=False,
        min_span=0.2,
    )


def _overall_verdict(result: History) -> str | None:
    """Return the verdict that colours the answer: "limits" is bad, and "does-not-limit" good."""
    overall = {row.total_verdict for row in result.drift}
    if "slower" in overall or result.newest_failures:
        return "limits"
    if any(step.ratio > 1 for step in (*result.steps, *result.suspects)):
        return "unclear"
    return None if "unclear" in overall else "does-not-limit"


def _answer_sentences(result: History, names: dict[str, str]) -> Iterator[str]:
    """Yield the sentences that say whether the time changed, at which runs, and by what drift.

    `names` has the name of each run, by its folder.
    """
    opening = f"In {plural(result.runs, 'run')}"
    if result.newest_failures:
        yield f"The newest run failed or was cut short at {listing(result.newest_failures)}."
    for verdict in ("slower", "faster"):
        rows = [row for row in result.drift if row.total_verdict == verdict]
        changes = [f"{row.title} ({ratio_figure(row.total_ratio)} times as long)" for row in rows]
        if changes:
            yield f"It has become {verdict} at {listing(changes)}."

    if result.steps:
        stepped_runs = list(dict.fromkeys(names[step.run] for step in result.steps))
        yield f"{opening}, the time stepped at {listing(stepped_runs)}."
        yield _describe_main_step(result.steps, names)
    else:
        yield f"{opening}, no step stands out from the noise."
    if result.suspects:
        first = result.suspects[0]
        yield (
            f"The first suspect is {names[first.run]}, with {first.ratio - 1:+.0%} for "
            f"{first.title}. That may be noise: check it with `compare`."
        )

    drifted = [row for row in result.drift if row.verdict in ("slower", "faster")]
    amounts = [f"{row.ratio - 1:+.1%} at {row.title}" for row in drifted]
    yield f"It drifted by {listing(amounts)}." if amounts else "No drift stands out."


def _describe_main_step(steps: Sequence[Step], names: dict[str, str]) -> str:
    """Name the largest slowdown, and its fix. With no slowdown, name the largest gain.

    The fix is the first later step at which the same layout became faster.
    """
    slowdowns = [step for step in steps if step.ratio > 1]
    main = max(slowdowns or steps, key=lambda step: abs(math.log(step.ratio)))
    text = (
        f"The largest {'slowdown' if slowdowns else 'step'} is {main.ratio - 1:+.1%}, for "
        f"{main.title} at {names[main.run]}."
    )
    later = [step for step in steps[steps.index(main) + 1 :] if step.title == main.title]
    fix = next((step for step in later if step.ratio < 1), None)
    if slowdowns and fix:
        text += f" Its time fell again at {names[fix.run]}, by {1 - fix.ratio:.1%}."
    return text
