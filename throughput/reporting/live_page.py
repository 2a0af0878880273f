"""The dashboard's page: progress, the current layout and the table so far."""

from collections.abc import Sequence

from throughput.analysis.results import Summary
from throughput.reporting.context import opening_facts
from throughput.reporting.document import Block, Paragraph, Progress
from throughput.reporting.redaction import shareable
from throughput.reporting.run_report import rates_section, title_of
from throughput.units import duration


def live_page(summary: Summary, running: str, seconds_spent: float, seconds_left: float) -> str:
    summary = shareable(summary)
    blocks: list[Block] = [opening_facts(summary)]
    for rows in summary.by_variant():
        if any(row.status != "planned" for row in rows):
            blocks += rates_section(rows, summary.best_of(rows[0].variant))
    return progress_page(
        title_of(summary), f"Measuring {running}", seconds_spent, seconds_left, blocks
    )


def progress_page(
    title: str, doing: str, seconds_spent: float, seconds_left: float, blocks: Sequence[Block] = ()
) -> str:
    from throughput.reporting import html

    share = seconds_spent / (seconds_spent + seconds_left)
    status = f"{doing}. {share:.0%} done, with about {duration(seconds_left)} left."
    head: list[Block] = [Paragraph(status, strong=True), Progress(share)]
    return html.render(title, [*head, *blocks], {}, live=True)
