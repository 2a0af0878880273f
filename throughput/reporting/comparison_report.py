"""The report of `compare`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import asdict

from throughput.analysis.comparison import Comparison, LayoutChange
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
from throughput.units import bounded, figure, known, listing, ratio_figure, size, span

_SIGNS = {None: "", "a": "<", "b": ">"}

_MAX_RATIOS = 24
_NOTABLE_MEMORY_RATIO = 1.25


def comparison_report(result: Comparison, full: bool = False) -> Iterator[Block]:
    """The full report is for a file, where the answer comes first."""
    answer = " ".join(_comparison_answer(result))
    if full:
        verdicts = {row.verdict for row in result.layouts}
        colour = "limits" if "slower" in verdicts else "unclear" if "unclear" in verdicts else None
        yield Answered("Is B slower than A?", answer, verdict=colour)
    method = "in pairs, interleaved" if result.interleaved else "at different times"
    yield Facts({"A": result.a, "B": result.b, "Measured": method})
    yield from bulleted("THE WORK ITSELF DIFFERS", described(result.work))
    if result.layouts:
        yield from (Heading("Layouts"), _layouts_table(result))
    if any(row.a_memory and row.b_memory for row in result.layouts):
        yield from (Heading("Memory and score"), _memory_and_score_table(result.layouts))
    if full and result.layouts:
        yield _ratio_plot(result)
    if phases := [(row, *phase) for row in result.layouts for phase in row.phases.items()]:
        yield Heading("Phases of one model", folded=True)
        yield tabulate(
            phases,
            {
                "layout": lambda row: row[0].title,
                "phase": lambda row: row[1],
                "A, seconds": lambda row: figure(row[2].a_seconds),
                "B, seconds": lambda row: figure(row[2].b_seconds),
                "B÷A": lambda row: ratio_figure(row[2].ratio),
                "95% interval": lambda row: span(row[2].ratio_interval, ratio_figure),
                "verdict": lambda row: row[2].verdict,
            },
            text=["phase", "verdict"],
        )
    yield from bulleted("Not compared", [f"{row.title}: {row.reason}." for row in result.unmatched])
    yield from bulleted("Environment, the likeliest causes first", described(result.environment))
    yield from bulleted("Warnings", result.warnings)
    if not full:
        yield Paragraph(answer, strong=True)


def comparison_rows(result: Comparison) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [
        asdict(row) | {"variant": str(row.variant)} for row in result.layouts
    ]
    for row in rows:
        row["ratio_low"], row["ratio_high"] = row.pop("ratio_interval") or (None, None)
        del row["phases"]
    return rows


def _memory_and_score_table(rows: Sequence[LayoutChange]) -> Block:
    return tabulate(
        rows,
        {
            "layout": lambda row: row.title,
            "A, memory": lambda row: known(row.a_memory, size),
            "B, memory": lambda row: known(row.b_memory, size),
            "B÷A": lambda row: known(_memory_ratio(row), ratio_figure),
            "A, score": lambda row: known(row.a_score, "{:.4g}".format),
            "B, score": lambda row: known(row.b_score, "{:.4g}".format),
        },
    )


def _memory_ratio(row: LayoutChange) -> float | None:
    return row.b_memory / row.a_memory if row.a_memory and row.b_memory else None


def _ratio_plot(result: Comparison) -> Dots:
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
        min_span=4 * result.threshold,
    )


def _other_changes(rows: Sequence[LayoutChange]) -> Iterator[str]:
    """Name the largest change of memory and of score, if either is more than noise."""
    ratios = [(ratio, row) for row in rows if (ratio := _memory_ratio(row))]
    ratio, row = max(ratios, key=lambda pair: abs(math.log(pair[0])), default=(1, None))
    if row and not 1 / _NOTABLE_MEMORY_RATIO < ratio < _NOTABLE_MEMORY_RATIO:
        yield f"B takes {ratio_figure(ratio)} times the memory at {row.title}."
    scores = [
        (r.a_score, r.b_score, r.title)
        for r in rows
        if r.a_score is not None and r.b_score is not None
    ]
    before, after, title = max(scores, key=lambda own: abs(own[1] - own[0]), default=(0, 0, ""))
    if abs(after - before) > SCORE_TOLERANCE * max(1, abs(before)):
        moves = "rises" if after > before else "falls"
        yield f"The score {moves} from {before:.4g} to {after:.4g} at {title}."


def described(found: Sequence[Difference]) -> list[str]:
    def value(fact: object) -> str:
        if isinstance(fact, tuple | list):
            return " ".join(map(str, fact))
        return "none" if fact is None else str(fact)

    return [f"{change.key}: {value(change.a)} → {value(change.b)}" for change in found]


def _layouts_table(result: Comparison) -> Block:
    return tabulate(
        result.layouts,
        {
            "layout": lambda row: row.title,
            "B÷A": _ratio,
            "95% interval": lambda row: span(row.ratio_interval, ratio_figure),
            "verdict": lambda row: row.verdict,
            "pairs" if result.interleaved else "repeats": lambda row: str(row.repeats),
            "A, s/model": lambda row: bounded(figure(row.a_seconds), ">", row.bound == "a"),
            "B, s/model": lambda row: bounded(figure(row.b_seconds), ">", row.bound == "b"),
        },
        note=f"Slower and faster need the whole interval beyond {_percent(result)}, and same needs "
        "it within that.",
        text=["verdict"],
    )


def _comparison_answer(result: Comparison) -> Iterator[str]:
    def judged(verdict: str) -> list[LayoutChange]:
        return [row for row in result.layouts if row.verdict == verdict]

    for verdict in ("slower", "faster"):
        if rows := [f"{row.title} ({_ratio(row)}× the time)" for row in judged(verdict)]:
            yield f"B is {verdict} at {listing(rows)}."
    if rows := [row.title for row in judged("same")]:
        yield f"The two are within {_percent(result)} at {listing(rows)}."
    if rows := [row.title for row in judged("unclear")]:
        yield f"It is unclear whether they are within {_percent(result)} at {listing(rows)}."
    yield from _other_changes(result.layouts)
    if failed := [row.title for row in result.unmatched if {row.a, row.b} & {"failed", "timeout"}]:
        yield f"{listing(failed)} failed, and could not be compared."
    if not result.layouts:
        yield "No layout was timed in both, so nothing was compared."
    elif result.work:
        yield "The work itself differs, so this is not a comparison of like with like."
    elif result.environment and (judged("slower") or judged("faster")):
        yield f"The first suspect is {described(result.environment)[0]}."


def _ratio(row: LayoutChange) -> str:
    return _SIGNS[row.bound] + ratio_figure(row.ratio)


def _percent(result: Comparison) -> str:
    return f"{100 * result.threshold:g}%"
