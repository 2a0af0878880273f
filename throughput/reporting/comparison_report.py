"""The report of `compare`, which says how the speed changed from a run A to a run B.

A layout divides a machine among models: 8x2 is 8 workers with 2 threads each. A side is cut short
at a layout if its trial was stopped for being slow, so that its time is only a lower bound.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import asdict

from throughput.analysis.comparison import Change, Comparison, LayoutChange
from throughput.analysis.timings import Difference
from throughput.analysis.warnings import SCORE_TOLERANCE
from throughput.reporting.document import (
    Answered,
    Block,
    Dots,
    Facts,
    Heading,
    Paragraph,
    bulleted,
    tabulate,
)
from throughput.units import bounded, figure, format_if_known, listing, ratio_figure, size, span

# The sign before B÷A, by the side that was cut short and so is slower than its figure.
_BOUND_SIGNS = {None: "", "a": "<", "b": ">"}

_MAX_RATIOS = 24
_NOTABLE_MEMORY_RATIO = 1.25


def comparison_report(result: Comparison, full: bool = False) -> Iterator[Block]:
    """Yield the report of what changed from A to B.

    The `full` report is for a file: it starts with the answer, and has a chart. On a terminal the
    answer comes last.
    """
    answer = " ".join(_comparison_answer(result))
    if full:
        yield Answered("Is B slower than A?", answer, verdict=_overall_verdict(result))
    method = "in pairs, interleaved" if result.interleaved else "at different times"
    yield Facts({"A": result.a, "B": result.b, "Measured": method})
    yield from bulleted("THE WORK ITSELF DIFFERS", describe_differences(result.work))

    if result.layouts:
        yield Heading("Layouts")
        yield _layouts_table(result)
    if any(row.a_memory and row.b_memory for row in result.layouts):
        yield Heading("Memory and score")
        yield _memory_and_score_table(result.layouts)
    if full and result.layouts:
        yield _ratio_plot(result)
    if any(row.phases for row in result.layouts):
        yield Heading("Phases of one model", folded=True)
        yield _phases_table(result.layouts)

    yield from bulleted("Not compared", [f"{row.title}: {row.reason}." for row in result.unmatched])
    environment_changes = describe_differences(result.environment)
    yield from bulleted("Environment, the likeliest causes first", environment_changes)
    yield from bulleted("Warnings", result.warnings)
    if not full:
        yield Paragraph(answer, strong=True)


def _overall_verdict(result: Comparison) -> str | None:
    """Return the answer's colour: "limits" for bad news, "unclear" for doubt, or else None."""
    verdicts = {row.verdict for row in result.layouts}
    if "slower" in verdicts:
        return "limits"
    if "unclear" in verdicts:
        return "unclear"
    return None


class _Phase(NamedTuple):
    """One part of a model's work at one layout, and how its time changed from A to B."""

    layout: str
    name: str
    change: Change


def _phases_table(rows: Sequence[LayoutChange]) -> Block:
    """Tabulate how the time of each phase of a model changed, at each layout."""
    phases = [
        _Phase(row.title, name, change) for row in rows for name, change in row.phases.items()
    ]
    return tabulate(
        phases,
        {
            "layout": lambda phase: phase.layout,
            "phase": lambda phase: phase.name,
            "A, seconds": lambda phase: figure(phase.change.a_seconds),
            "B, seconds": lambda phase: figure(phase.change.b_seconds),
            "B÷A": lambda phase: ratio_figure(phase.change.ratio),
            "95% interval": lambda phase: span(phase.change.ratio_interval, ratio_figure),
            "verdict": lambda phase: phase.change.verdict,
        },
        text=["phase", "verdict"],
    )


def comparison_rows(result: Comparison) -> list[dict[str, Any]]:
    """Return the rows of comparison.csv, one for each layout that both sides timed."""
    rows: list[dict[str, Any]] = [
        asdict(row) | {"variant": str(row.variant)} for row in result.layouts
    ]
    for row in rows:
        row["ratio_low"], row["ratio_high"] = row.pop("ratio_interval") or (None, None)
        # The phases are a nested table, which no cell can hold.
        del row["phases"]
    return rows


def _memory_and_score_table(rows: Sequence[LayoutChange]) -> Block:
    """Tabulate each layout's peak memory and mean score in A and in B."""
    return tabulate(
        rows,
        {
            "layout": lambda row: row.title,
            "A, memory": lambda row: format_if_known(row.a_memory, size),
            "B, memory": lambda row: format_if_known(row.b_memory, size),
            "B÷A": lambda row: format_if_known(_memory_ratio(row), ratio_figure),
            "A, score": lambda row: format_if_known(row.a_score, "{:.4g}".format),
            "B, score": lambda row: format_if_known(row.b_score, "{:.4g}".format),
        },
    )


def _memory_ratio(row: LayoutChange) -> float | None:
    """Return B's peak memory ÷ A's, or None if either is unknown."""
    return row.b_memory / row.a_memory if row.a_memory and row.b_memory else None


def _ratio_plot(result: Comparison) -> Dots:
    """Chart B's time ÷ A's for the layouts that changed most, in either direction."""
    rows = sorted(result.layouts, key=lambda row: -abs(math.log(row.ratio)))[:_MAX_RATIOS]
    caption = "Bars are 95% intervals, and the dashes are no change."
    if len(rows) < len(result.layouts):
        caption += f" These {len(rows)} of {len(result.layouts):,} layouts changed most."
    return Dots(
        "B's time ÷ A's",
        "above 1, B is slower",
        {row.title: (row.ratio, row.ratio_interval) for row in rows},
        caption,
        reference=1,
        # The axis reaches twice the threshold on each side, so that noise looks small.
        min_span=4 * result.threshold,
    )


def _other_changes(rows: Sequence[LayoutChange]) -> Iterator[str]:
    """Name the largest change of memory and of score, if either is more than noise."""
    memory_changes = []
    score_changes = []
    for row in rows:
        ratio = _memory_ratio(row)
        if ratio:
            memory_changes.append((ratio, row.title))
        if row.a_score is not None and row.b_score is not None:
            score_changes.append((row.a_score, row.b_score, row.title))

    if memory_changes:
        ratio, title = max(memory_changes, key=lambda change: abs(math.log(change[0])))
        if not 1 / _NOTABLE_MEMORY_RATIO < ratio < _NOTABLE_MEMORY_RATIO:
            yield f"B takes {ratio_figure(ratio)} times the memory at {title}."

    if score_changes:
        before, after, title = max(score_changes, key=lambda change: abs(change[1] - change[0]))
        if abs(after - before) > SCORE_TOLERANCE * max(1, abs(before)):
            moves = "rises" if after > before else "falls"
            yield f"The score {moves} from {before:.4g} to {after:.4g} at {title}."


def describe_differences(differences: Sequence[Difference]) -> list[str]:
    """Write each difference between two runs as "key: before → after"."""

    def as_text(value: object) -> str:
        if isinstance(value, tuple | list):
            return " ".join(map(str, value))
        return "none" if value is None else str(value)

    return [f"{change.key}: {as_text(change.a)} → {as_text(change.b)}" for change in differences]


def _layouts_table(result: Comparison) -> Block:
    """Tabulate each layout's time in A and in B, with their ratio and its verdict."""
    return tabulate(
        result.layouts,
        {
            "layout": lambda row: row.title,
            "B÷A": _ratio_text,
            "95% interval": lambda row: span(row.ratio_interval, ratio_figure),
            "verdict": lambda row: row.verdict,
            "pairs" if result.interleaved else "repeats": lambda row: str(row.repeats),
            "A, s/model": lambda row: bounded(figure(row.a_seconds), ">", row.bound == "a"),
            "B, s/model": lambda row: bounded(figure(row.b_seconds), ">", row.bound == "b"),
        },
        note=f"Slower and faster need the whole interval beyond {_threshold_text(result)}, "
        "and same needs it within that.",
        text=["verdict"],
    )


def _comparison_answer(result: Comparison) -> Iterator[str]:
    """Yield the sentences that say where B is slower, faster or the same, and what may be why."""

    def with_verdict(verdict: str) -> list[LayoutChange]:
        return [row for row in result.layouts if row.verdict == verdict]

    for verdict in ("slower", "faster"):
        changed = [f"{row.title} ({_ratio_text(row)}× the time)" for row in with_verdict(verdict)]
        if changed:
            yield f"B is {verdict} at {listing(changed)}."

    threshold = _threshold_text(result)
    same = [row.title for row in with_verdict("same")]
    if same:
        yield f"The two are within {threshold} at {listing(same)}."
    unclear = [row.title for row in with_verdict("unclear")]
    if unclear:
        yield f"It is unclear whether they are within {threshold} at {listing(unclear)}."
    yield from _other_changes(result.layouts)

    # An unmatched layout lacks a time on one side or both. Its `a` and `b` are their statuses.
    failed = [row.title for row in result.unmatched if {row.a, row.b} & {"failed", "timeout"}]
    if failed:
        yield f"{listing(failed)} failed, and could not be compared."
    if not result.layouts:
        yield "No layout was timed in both, so nothing was compared."
    elif result.work:
        yield "The work itself differs, so this is not a comparison of like with like."
    elif result.environment and (with_verdict("slower") or with_verdict("faster")):
        yield f"The first suspect is {describe_differences(result.environment)[0]}."


def _ratio_text(row: LayoutChange) -> str:
    """Write B's time ÷ A's, after "<" or ">" if a side was cut short."""
    return _BOUND_SIGNS[row.bound] + ratio_figure(row.ratio)


def _threshold_text(result: Comparison) -> str:
    """Write the change in time that counts as slower or faster, as a percentage."""
    return f"{100 * result.threshold:g}%"
