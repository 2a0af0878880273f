"""The report of a run: short for a terminal, in full for a file, and live for the dashboard."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from throughput.analysis.results import Row, Scaling, Summary
from throughput.records.layout import Layout
from throughput.reporting import context, plots, tables
from throughput.reporting.context import opening_facts
from throughput.reporting.document import (
    Block,
    Bullets,
    Heading,
    Paragraph,
    Progress,
    bulleted,
    tabulate,
)
from throughput.reporting.redaction import shareable
from throughput.reporting.tables import hosts_section
from throughput.units import duration, figure, listing, plural, ratio_figure, span

MAX_CHARTED_VARIANTS = 6
POOR_FIT = 0.25


def title_of(summary: Summary) -> str:
    return f"{summary.name}: {summary.label}" if summary.label else summary.name


def run_report(summary: Summary) -> Iterator[Block]:
    """The answer comes last, where a terminal leaves it in view."""
    yield from (Heading(title_of(summary)), context.opening_facts(summary))
    for rows in summary.by_variant():
        best = summary.best_of(rows[0].variant)
        yield from rates_section(rows, best)
        yield from _matrix_section(rows, summary.scaling)
        yield from _causes_section(rows, best, charts=False)
    yield from hosts_section(summary)
    yield from _findings_and_warnings(summary)
    yield from _answer(summary)


def full_report(summary: Summary) -> Iterator[Block]:
    yield from _answer(summary)
    yield context.opening_facts(summary)
    yield from _findings_and_warnings(summary)
    yield from hosts_section(summary)
    for number, rows in enumerate(summary.by_variant()):
        best, charts = summary.best_of(rows[0].variant), number < MAX_CHARTED_VARIANTS
        measured = [row for row in rows if row.status == "ok"]
        if charts and (curves := list(plots.boost_plots(summary, rows))):
            yield _heading("Scaling", rows)
            yield from curves
        yield from rates_section(rows, best)
        yield from _matrix_section(rows, summary.scaling)
        yield from _causes_section(rows, best, charts)
        if measured:
            yield _heading("Latency", rows)
            yield from plots.rate_against_latency(measured) if charts else ()
        if any(row.latency and row.latency.max for row in measured):
            yield tables.latency_table(measured)
        if any(row.busy_cpus is not None for row in measured):
            yield from (_heading("Telemetry", rows), tables.telemetry_table(measured))
    if summary.machine and summary.environment:
        yield from (Heading("Machine"), context.machine_facts(summary.machine, summary.environment))
    yield from (Heading("Method"), context.method(summary))


def dry_run_report(summary: Summary) -> Iterator[Block]:
    yield from (Heading(title_of(summary)), context.opening_facts(summary))
    if summary.data:
        yield from context.columns_section(summary.data)
    planned = [row for row in summary.layouts if row.status == "planned"]
    if planned:
        yield tabulate(
            planned,
            {
                "layout": lambda row: row.id,
                "workers": lambda row: str(row.workers),
                "threads": lambda row: str(row.threads),
                "GPUs": lambda row: str(row.gpus or ""),
                "variant": lambda row: str(row.variant),
            },
            text=["variant"],
        )
    yield from (_not_measured(summary.layouts), Bullets(summary.warnings))
    assert summary.measure
    repeats, seconds = plural(summary.measure.repeats, "time"), duration(summary.measure.seconds)
    yield Paragraph(
        f"Nothing was measured. A run would time {plural(len(planned), 'layout')}, each up to "
        f"{repeats} for at least {seconds}."
    )


def rates_section(rows: Sequence[Row], best: Row | None) -> Iterator[Block]:
    on_gpu = [row for row in rows if row.status == "ok" and row.gpus]
    yield _heading("Layouts, as workers x threads", rows)
    if on_cpu := _on_cpu(rows):
        yield tables.layouts_table(on_cpu, best)
    yield _not_measured(rows)
    if on_gpu:
        yield from (_heading("GPUs", rows), tables.gpu_table(on_gpu, best))
    if any(row.telemetry.gpus for row in on_gpu):
        yield tables.cards_table(on_gpu)


def _matrix_section(rows: Sequence[Row], laws: Sequence[Scaling]) -> Iterator[Block]:
    if matrix := tables.boost_matrix(_on_cpu(rows)):
        yield from (_heading("Boost", rows), matrix)
    for law in laws:
        if law.variant == rows[0].variant:
            alpha, beta = (figure(v) if v > 1e-9 else "0" for v in (law.contention, law.coherency))
            fit = "is a poor summary" if law.worst_error > POOR_FIT else "sums the curve up"
            yield Paragraph(
                f"Along {law.axis}, the Universal Scalability Law {fit}: contention α = {alpha} "
                f"and coherency β = {beta}. Its worst error is {law.worst_error:.0%}."
            )


def _causes_section(rows: Sequence[Row], best: Row | None, charts: bool) -> Iterator[Block]:
    on_cpu = _on_cpu(rows)
    if any(row.busy_cpus is not None for row in on_cpu):
        yield _heading("Where the CPU time went", rows)
        yield from plots.account_bars(on_cpu) if charts else ()
        yield tables.account_table(on_cpu)
    if crowded := tables.oversubscription_table(on_cpu, best):
        yield from (_heading("Oversubscription", rows), crowded)
    if bandwidth := tables.bandwidth_table(on_cpu):
        yield _heading("Memory bandwidth", rows)
        yield from plots.bandwidth_plot(on_cpu) if charts else ()
        yield bandwidth


def _findings_and_warnings(summary: Summary) -> Iterator[Block]:
    yield from bulleted("Findings", summary.findings)
    yield from bulleted(
        "Warnings", (*(summary.data.notes if summary.data else ()), *summary.warnings)
    )


def _answer(summary: Summary) -> Iterator[Block]:
    sentences = list(answers(summary))
    if len(summary.runs) > 1:
        sentences.append(
            f"That is for hosts like {summary.host}. The others are in the table of hosts."
        )
    if not summary.complete:
        remedy = "run `tune` again" if summary.budget_seconds else "`grid --resume` completes it"
        sentences.append(f"This run is unfinished; {remedy}.")
    yield from (Paragraph(sentence, strong=True) for sentence in sentences)


def _on_cpu(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.status == "ok" and not row.gpus]


def _heading(text: str, rows: Sequence[Row]) -> Heading:
    return Heading(rows[0].variant.title(text))


def _not_measured(rows: Sequence[Row]) -> Bullets:
    ids: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for row in rows:
        if row.reason:
            ids[row.status, row.reason][row.id] = None
    verbs = {"skipped": "Skipped", "failed": "Failed at", "timeout": "Timed out at"}
    return Bullets(
        [f"{verbs[status]} {listing(list(own), 8)}: {why}" for (status, why), own in ids.items()]
    )


def answers(summary: Summary) -> Iterator[str]:
    for rows in summary.by_variant():
        if best := summary.best_of(rows[0].variant):
            ties = next(found.ties for found in summary.best if found.variant == best.variant)
            tied = [row for id in ties for row in rows if row.id == id]
            yield _best(best, tied, summary.baseline) + _gpu_against_cpu(rows)


def in_words(row: Row | Layout) -> str:
    words = f"{plural(row.workers, 'worker')} with {plural(row.threads, 'thread')}"
    words += " each" if row.workers > 1 else ""
    return words + (f" on {plural(row.gpus, 'GPU')}" if row.gpus else "")


def _best(best: Row, ties: Sequence[Row], baseline: str) -> str:
    assert best.seconds_per_model
    opening = f"For {best.variant}, the" if str(best.variant) else "The"
    sentence = (
        f"{opening} best layout is {best.id} ({in_words(best)}): "
        f"{figure(best.seconds_per_model)} s a model"
    )
    if best.boost and best.id != baseline:
        interval = span(best.boost_interval, ratio_figure)
        sentence += f", a boost of {ratio_figure(best.boost)} over {baseline}"
        sentence += f" (95% interval {interval})" if interval else ""
    if ties:
        sentence += f". It ties with {listing([row.id for row in ties])}"
        if all(best.tie_break <= row.tie_break for row in ties):
            sentence += ", and asks least of the machine"
    return f"{sentence}."


def _gpu_against_cpu(rows: Sequence[Row]) -> str:
    def speed(row: Row) -> float:
        return row.boost or 1 / (row.seconds_per_model or 1)

    timed = [row for row in rows if row.timed]
    gpu = max((row for row in timed if row.gpus), key=speed, default=None)
    cpu = max((row for row in timed if not row.gpus), key=speed, default=None)
    if not gpu or not cpu:
        return ""
    return (
        f" The fastest GPU layout, {gpu.id}, has {ratio_figure(speed(gpu) / speed(cpu))}× the rate "
        f"of the fastest CPU layout, {cpu.id}."
    )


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
    from throughput.reporting.files import render_html

    share = seconds_spent / (seconds_spent + seconds_left)
    status = f"{doing}. {share:.0%} done, with about {duration(seconds_left)} left."
    head: list[Block] = [Paragraph(status, strong=True), Progress(share)]
    return render_html(title, [*head, *blocks], {}, live=True)
