"""The report of `compare`."""

from collections.abc import Iterator, Sequence

from throughput.analysis.comparison import Comparison, LayoutChange
from throughput.analysis.conditions import Difference
from throughput.reporting.cells import ratio_figure, span
from throughput.reporting.document import Block, Bullets, Facts, Heading, Paragraph, tabulate
from throughput.units import figure, listing

_SIGNS = {None: "", "a": "<", "b": ">"}


def comparison_report(result: Comparison) -> Iterator[Block]:
    method = "in pairs, interleaved" if result.interleaved else "at different times"
    yield Facts([("A", result.a), ("B", result.b), ("Measured", method)])
    if result.work:
        yield from (Heading("THE WORK ITSELF DIFFERS"), Bullets(described(result.work)))
    if result.layouts:
        yield from (Heading("Layouts"), _layouts_table(result))
    if phases := [(row, *phase) for row in result.layouts for phase in row.phases.items()]:
        yield Heading("Phases of one model")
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
    if result.unmatched:
        yield Heading("Not compared")
        yield Bullets([f"{row.variant.title(row.id)}: {row.reason}." for row in result.unmatched])
    if result.environment:
        yield Heading("Environment, the likeliest causes first")
        yield Bullets(described(result.environment))
    if result.warnings:
        yield from (Heading("Warnings"), Bullets(result.warnings))
    yield Paragraph(" ".join(_answer(result)), strong=True)


def described(found: Sequence[Difference]) -> list[str]:
    def value(fact: object) -> str:
        return (
            "none"
            if fact is None
            else " ".join(map(str, fact))
            if isinstance(fact, tuple | list)
            else str(fact)
        )

    return [f"{each.key}: {value(each.a)} → {value(each.b)}" for each in found]


def _layouts_table(result: Comparison) -> Block:
    return tabulate(
        result.layouts,
        {
            "layout": lambda row: row.title,
            "pairs" if result.interleaved else "repeats": lambda row: str(row.repeats),
            "A, s/model": lambda row: ">" * (row.bound == "a") + figure(row.a_seconds),
            "B, s/model": lambda row: ">" * (row.bound == "b") + figure(row.b_seconds),
            "B÷A": _ratio,
            "95% interval": lambda row: span(row.ratio_interval, ratio_figure),
            "verdict": lambda row: row.verdict,
        },
        note=f"Slower and faster need the whole interval beyond {_percent(result)}, and same needs "
        "it within that.",
        text=["verdict"],
    )


def _answer(result: Comparison) -> Iterator[str]:
    def at(verdict: str) -> list[LayoutChange]:
        return [row for row in result.layouts if row.verdict == verdict]

    for verdict in ("slower", "faster"):
        if rows := [f"{row.title} ({_ratio(row)}× the time)" for row in at(verdict)]:
            yield f"B is {verdict} at {listing(rows)}."
    if rows := [row.title for row in at("same")]:
        yield f"The two are within {_percent(result)} at {listing(rows)}."
    if rows := [row.title for row in at("unclear")]:
        yield f"It is unclear whether they are within {_percent(result)} at {listing(rows)}."
    if not result.layouts:
        yield "No layout was timed in both, so nothing was compared."
    elif result.work:
        yield "The work itself differs, so this is not a comparison of like with like."
    elif result.environment and (at("slower") or at("faster")):
        yield f"The first suspect is {described(result.environment)[0]}."


def _ratio(row: LayoutChange) -> str:
    return _SIGNS[row.bound] + ratio_figure(row.ratio)


def _percent(result: Comparison) -> str:
    return f"{100 * result.threshold:g}%"
