"""The report of a run, for the terminal, the live page and the stored page alike."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from throughput.analysis.answers import best_sentence
from throughput.analysis.results import Row, Summary
from throughput.reporting import context, plots, tables
from throughput.reporting.document import (
    Answered,
    Block,
    Bullets,
    Code,
    Heading,
    Paragraph,
    bulleted,
    tabulate,
)
from throughput.reporting.tables import hosts_section
from throughput.system import SYSTEM
from throughput.units import duration, figure, listing, plural

MAX_CHARTED_VARIANTS = 6
POOR_FIT = 0.25
QUESTIONS = {
    "layout": "Which layout should you use?",
    "oversubscription": "Do more threads than CPUs (oversubscription) hurt?",
    "memory_bandwidth": "Does memory bandwidth limit this job?",
    "data_size": "What changes as the data grows?",
}


def title_of(summary: Summary) -> str:
    return f"{summary.name}: {summary.label}" if summary.label else summary.name


def run_report(summary: Summary, has_charts: bool = True) -> Iterator[Block]:
    yield from _answers_section(summary)
    yield context.opening_facts(summary)
    yield from bulleted("Warnings", _warnings(summary))
    yield from hosts_section(summary)
    yield from _sizes_section(summary, has_charts)
    variants = summary.by_variant()
    if has_charts and len(variants) > MAX_CHARTED_VARIANTS:
        yield Paragraph(
            f"The first {MAX_CHARTED_VARIANTS} of the {len(variants)} variants have charts."
        )
    for number, rows in enumerate(variants):
        charts = has_charts and number < MAX_CHARTED_VARIANTS
        yield from _rates_section(summary, rows)
        yield from _settings_to_copy(rows)
        if charts and (curves := list(plots.boost_plots(summary, rows))):
            yield _heading("Scaling", rows)
            yield from curves
        yield from _causes_section(summary, rows, charts)
        yield from _details_section(summary, rows, charts)
        yield from _models_section(rows, charts)
    yield from bulleted("Findings", summary.findings, folded=True)
    if summary.machine and summary.environment:
        yield Heading("Machine", folded=True, only_on_pages=True)
        yield context.machine_facts(summary.machine, summary.environment)
    yield from (Heading("Method", folded=True, only_on_pages=True), context.method(summary))


def running_report(summary: Summary) -> Iterator[Block]:
    """Yield the parts of `run_report` that hold before a run has ended. Its answers may not."""
    for rows in summary.by_variant():
        if any(row.status != "planned" for row in rows):
            yield from _rates_section(summary, rows)
    yield from bulleted("Warnings", _warnings(summary))
    yield context.opening_facts(summary)


def closing_words(summary: Summary) -> Iterator[Block]:
    """Name the best layout again at the end, where a terminal leaves it in view."""
    variants = summary.by_variant()
    if len(variants) == 1 and (best := summary.best_of(variants[0][0].variant)):
        yield Paragraph(best_sentence(summary, best), strong=True)


def provisional_report(summary: Summary) -> Iterator[Block]:
    rows = summary.by_variant()[0]
    yield _heading("So far, and provisional", rows)
    # One trial's noise could pass for an efficiency of over 100%.
    if on_cpu := [replace(row, efficiency=None) for row in _on_cpu(rows)]:
        yield replace(tables.layouts_table(on_cpu, None, summary.baseline), note="")
    if on_gpu := [row for row in rows if row.status == "ok" and row.gpus]:
        yield replace(tables.gpu_table(on_gpu, None), note="")


def _answers_section(summary: Summary) -> Iterator[Block]:
    assert summary.answers
    if not summary.complete:
        yield context.unfinished(summary.run or "", is_tuning=bool(summary.budget_seconds))
    for name, question in QUESTIONS.items():
        if answer := getattr(summary.answers, name):
            has_failed = name == "layout" and not summary.best
            verdict = "limits" if has_failed else answer.verdict
            yield Answered(question, answer.text, answer.command, verdict)
    if len(summary.runs) > 1:
        yield Paragraph(
            f"That is for hosts like {summary.host}. The others are in the table of hosts."
        )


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
                "streams": lambda row: str(row.streams if row.streams > 1 else ""),
                "variant": lambda row: str(row.variant),
            },
            text=["variant"],
        )
    yield from (_not_measured(summary.layouts), Bullets(summary.warnings))
    assert summary.measure
    repeats, seconds = plural(summary.measure.repeats, "time"), duration(summary.measure.seconds)
    yield Paragraph(
        f"Nothing was measured. A run would time {plural(len(planned), 'layout')}, each about "
        f"{repeats} for at least {seconds}."
    )


def _rates_section(summary: Summary, rows: Sequence[Row]) -> Iterator[Block]:
    on_gpu, best = (
        [r for r in rows if r.status == "ok" and r.gpus],
        summary.best_of(rows[0].variant),
    )
    yield _heading("Layouts, as workers x threads", rows)
    if summary.variant_answers and best:
        yield Paragraph(best_sentence(summary, best))
    if on_cpu := _on_cpu(rows):
        yield tables.layouts_table(on_cpu, best, summary.baseline)
    if on_gpu:
        yield tables.gpu_table(on_gpu, best)
    if any(row.telemetry.gpus for row in on_gpu):
        yield tables.cards_table(on_gpu)
    if alone := next((row for row in on_gpu if row.host_share is not None), None):
        yield Paragraph(_time_on_the_host(alone))
    yield _not_measured(rows)
    if uneven := [row for row in rows if row.has_slow_worker]:
        widest = max(uneven, key=lambda row: row.workers)
        yield from (_heading(f"The workers of {widest.id}", rows), tables.workers_table(widest))


def _time_on_the_host(row: Row) -> str:
    text = (
        f"At {row.id}, {row.host_share:.0%} of a model's time goes on the host, with the GPU idle."
    )
    if row.latency and "matrix" in row.phases:
        share = row.phases["matrix"] / row.latency.mean
        text += f" Making its matrix takes {share:.0%}, and a search does that once for each fold."
    return text


def _settings_to_copy(rows: Sequence[Row]) -> Iterator[Block]:
    with_settings = [row for row in rows if row.status == "ok" and row.layout.settings]
    if options := [f"--layout {SYSTEM.quoted(row.id)}" for row in with_settings]:
        yield Code("The layouts with settings, as options", "\n".join(options))


def _models_section(rows: Sequence[Row], charts: bool) -> Iterator[Block]:
    measured = [row for row in rows if row.status == "ok"]
    if measured:
        yield _heading("How long one model takes", rows, folded=True, only_on_pages=True)
        yield from plots.rate_against_latency(measured) if charts else ()
    if any(row.latency and row.latency.max for row in measured):
        yield tables.latency_table(measured)
    if any(row.busy_cpus is not None for row in measured):
        yield _heading("Telemetry", rows, folded=True, only_on_pages=True)
        yield tables.telemetry_table(measured)


def _sizes_section(summary: Summary, charts: bool) -> Iterator[Block]:
    if summary.answers and summary.answers.data_size:
        yield from (Heading("As the data grows"), tables.sizes_table(summary))
        if charts and (plot := plots.size_plot(summary)).series:
            yield plot


def _causes_section(summary: Summary, rows: Sequence[Row], charts: bool) -> Iterator[Block]:
    on_cpu, variant = _on_cpu(rows), rows[0].variant
    if crowded := tables.oversubscription_table(summary, on_cpu):
        yield from (_heading("Oversubscription", rows), crowded)
    loaded = next((own for own in summary.beside_memory_load if own.variant == variant), None)
    # The machine's own bandwidth is the same for every variant.
    probed = summary.bandwidth if variant == summary.layouts[0].variant else ()
    neighbours = tables.neighbours_table(on_cpu, loaded)
    if probed or neighbours:
        yield _heading("Memory bandwidth", rows)
        yield from plots.bandwidth_plots(probed, on_cpu, loaded) if charts else ()
        yield from filter(None, [tables.probed_table(probed) if probed else None, neighbours])


def _details_section(summary: Summary, rows: Sequence[Row], charts: bool) -> Iterator[Block]:
    on_cpu = _on_cpu(rows)
    if controls := tables.controls_table(on_cpu):
        yield from (_heading("Controls", rows, folded=True), controls)
    if matrix := tables.boost_matrix(on_cpu):
        yield from (_heading("Boost by workers and threads", rows, folded=True), matrix)
    for law in summary.scaling:
        if law.variant == rows[0].variant:
            alpha, beta = (figure(v) if v > 1e-9 else "0" for v in (law.contention, law.coherency))
            fit = "is a poor summary" if law.worst_error > POOR_FIT else "sums the curve up"
            yield Paragraph(
                f"Along {law.axis}, the Universal Scalability Law {fit}: contention α = {alpha} "
                f"and coherency β = {beta}. Its worst error is {law.worst_error:.0%}."
            )
    if any(row.busy_cpus is not None for row in on_cpu):
        yield _heading("Where the CPU time went", rows, folded=True)
        yield from plots.account_bars(on_cpu) if charts else ()
        yield tables.account_table(on_cpu)


def _heading(text: str, rows: Sequence[Row], **shown: bool) -> Heading:
    return Heading(rows[0].variant.title(text), **shown)


def _warnings(summary: Summary) -> Sequence[str]:
    return (*(summary.data.notes if summary.data else ()), *summary.warnings)


def _on_cpu(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.status == "ok" and not row.gpus]


def _not_measured(rows: Sequence[Row]) -> Bullets:
    ids: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for row in rows:
        if row.reason:
            ids[row.status, row.reason][row.id] = None
    verbs = {"skipped": "Skipped", "failed": "Failed at", "timeout": "Timed out at"}
    return Bullets(
        [f"{verbs[status]} {listing(list(own), 8)}: {why}" for (status, why), own in ids.items()]
    )
