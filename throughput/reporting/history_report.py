"""The report of `history`."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from throughput.analysis.history import History, Step, Track
from throughput.analysis.timings import Timed
from throughput.reporting.comparison_report import described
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
    """With charts it is for a file, where the answer comes first."""
    names = _run_names([*result.steps, *result.suspects])
    text = " ".join(_answer(result, names))
    if charts:
        yield Answered("Has it become slower?", text, verdict=_colour(result))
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


def history_charts(runs: Sequence[Timed], tracks: Sequence[Track]) -> list[Plot]:
    """Those with the largest change come first."""
    moved = sorted(tracks, key=lambda track: track.course.fitted.min() - track.course.fitted.max())
    return [_chart(runs, track) for track in moved[:MAX_CHARTS]]


def history_rows(runs: Sequence[Timed], tracks: Sequence[Track]) -> list[dict[str, Any]]:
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


def _run_names(runs: Sequence[Step | Timed]) -> dict[str, str]:
    """Name each run by its label and, where another run has the same, by its folder too."""
    labels = {own.run: own.label for own in runs}
    uses = Counter(labels.values())
    return {
        run: run if not label else label if uses[label] == 1 else f"{label} ({run})"
        for run, label in labels.items()
    }


def _steps_section(heading: str, steps: Sequence[Step], names: dict[str, str]) -> Iterator[Block]:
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
    changed = {names[step.run]: step.changes for step in steps if step.changes}
    yield Bullets([f"At {name}, {listing(described(found))}." for name, found in changed.items()])


def _chart(runs: Sequence[Timed], track: Track) -> Plot:
    course = track.course
    places = [place + 1 for place in track.places]
    fitted = list(map(math.exp, course.fitted))
    suspected = [course.suspect.position] if course.suspect else []
    marked = {position: runs[track.places[position]] for position in (*course.steps, *suspected)}
    names = shortened(list(_run_names(list(marked.values())).values()), 20)
    # A folder may have been given twice.
    labels = dict(zip(dict.fromkeys(run.run for run in marked.values()), names, strict=True))

    def marks(positions: Sequence[int], heights: Sequence[float]) -> list[Point]:
        return [Point(places[at], heights[at], label=labels[marked[at].run]) for at in positions]

    series = [
        Series("runs", list(map(Point, places, track.seconds)), "cloud"),
        # A sloping line would show a suspected jump as a drift.
        Series("fit", [] if suspected else list(map(Point, places, fitted)), "fit"),
        Series("step", marks(list(course.steps), fitted), "dots", colour=4),
        Series("suspect", marks(suspected, track.seconds), "dots", colour=1),
    ]
    return Plot(
        f"Time at {track.title}",
        "place in the history",
        "seconds per model",
        [own for own in series if own.points],
        from_zero=False,
        min_span=0.2,
    )


def _colour(result: History) -> str | None:
    overall = {row.total_verdict for row in result.drift}
    if "slower" in overall or result.newest_failures:
        return "limits"
    if any(step.ratio > 1 for step in (*result.steps, *result.suspects)):
        return "unclear"
    return None if "unclear" in overall else "does-not-limit"


def _answer(result: History, names: dict[str, str]) -> Iterator[str]:
    opening = f"In {plural(result.runs, 'run')}"
    if result.newest_failures:
        yield f"The newest run failed or was cut short at {listing(result.newest_failures)}."
    for verdict in ("slower", "faster"):
        rows = [row for row in result.drift if row.total_verdict == verdict]
        if changes := [
            f"{row.title} ({ratio_figure(row.total_ratio)} times as long)" for row in rows
        ]:
            yield f"It has become {verdict} at {listing(changes)}."
    if result.steps:
        places = dict.fromkeys(names[step.run] for step in result.steps)
        yield f"{opening}, the time stepped at {listing(list(places))}."
        yield _main_step(result.steps, names)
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


def _main_step(steps: Sequence[Step], names: dict[str, str]) -> str:
    """Name the largest slowdown, and its fix. With no slowdown, name the largest gain."""
    slowdowns = [step for step in steps if step.ratio > 1]
    main = max(slowdowns or steps, key=lambda step: abs(math.log(step.ratio)))
    text = (
        f"The largest {'slowdown' if slowdowns else 'step'} is {main.ratio - 1:+.1%}, for "
        f"{main.title} at {names[main.run]}."
    )
    later = [step for step in steps[steps.index(main) + 1 :] if step.title == main.title]
    if slowdowns and (fix := next((step for step in later if step.ratio < 1), None)):
        text += f" Its time fell again at {names[fix.run]}, by {1 - fix.ratio:.1%}."
    return text
