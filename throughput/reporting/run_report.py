"""The report of a run, for the terminal, the live page and the stored page alike.

A run times layouts, which divide a machine among models: 8x2 is 8 workers with 2 threads each. It
does so for each variant, which is a choice of the data's size and the model's parameters. A row
holds the figures of one layout of one variant. A boost is a layout's speed ÷ that of the baseline
layout. Controls are extra trials that time one model beside different neighbours, to find the cause
of a loss.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from throughput.analysis.answers import best_sentence
from throughput.analysis.results import Row, Scaling, Summary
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
from throughput.system import SYSTEM
from throughput.units import duration, figure, listing, plural

MAX_CHARTED_VARIANTS = 6
# A fitted scaling law is a poor summary if it misses a measurement by more than this share.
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
    """Yield the report of a grid, tuning or imported table: answers, then each variant's tables."""
    yield from _answers_section(summary)
    yield context.opening_facts(summary)
    yield from bulleted("Warnings", _warnings(summary))
    yield from tables.hosts_section(summary)
    yield from _sizes_section(summary, has_charts)

    variants = summary.by_variant()
    if has_charts and len(variants) > MAX_CHARTED_VARIANTS:
        yield Paragraph(
            f"The first {MAX_CHARTED_VARIANTS} of the {len(variants)} variants have charts."
        )
    for number, rows in enumerate(variants):
        is_charted = has_charts and number < MAX_CHARTED_VARIANTS
        yield from _rates_section(summary, rows)
        yield from _settings_to_copy(rows)
        if is_charted:
            yield from _scaling_section(summary, rows)
        yield from _causes_section(summary, rows, is_charted)
        yield from _details_section(summary, rows, is_charted)
        yield from _models_section(rows, is_charted)

    yield from bulleted("Findings", summary.findings, folded=True)
    if summary.machine and summary.environment:
        yield Heading("Machine", folded=True, only_on_pages=True)
        yield context.machine_facts(summary.machine, summary.environment)
    yield Heading("Method", folded=True, only_on_pages=True)
    yield context.method(summary)


def running_report(summary: Summary) -> Iterator[Block]:
    """Yield the tables and facts of a run in progress. Its answers may yet change, so they wait."""
    for rows in summary.by_variant():
        if any(row.status != "planned" for row in rows):
            yield from _rates_section(summary, rows)
    yield from bulleted("Warnings", _warnings(summary))
    yield context.opening_facts(summary)


def closing_words(summary: Summary) -> Iterator[Block]:
    """Name the best layout again, for the end of a report, where a terminal leaves it in view."""
    variants = summary.by_variant()
    if len(variants) != 1:
        return
    (rows,) = variants
    best = summary.best_of(rows[0].variant)
    if best:
        yield Paragraph(best_sentence(summary, best), strong=True)


def provisional_report(summary: Summary) -> Iterator[Block]:
    """Yield the first variant's tables so far, with no notes and no layout marked as the best."""
    rows = summary.by_variant()[0]
    yield _variant_heading("So far, and provisional", rows)
    # One trial's noise could pass for an efficiency of over 100%.
    on_cpu = [replace(row, efficiency=None) for row in _measured_on_cpu(rows)]
    if on_cpu:
        yield replace(tables.layouts_table(on_cpu, best=None, baseline=summary.baseline), note="")
    on_gpu = _measured_on_gpu(rows)
    if on_gpu:
        yield replace(tables.gpu_table(on_gpu, best=None), note="")


def _answers_section(summary: Summary) -> Iterator[Block]:
    """Yield each of the `QUESTIONS` that the run answers, after a notice if it is unfinished."""
    assert summary.answers
    if not summary.complete:
        yield context.unfinished(summary.run or "", is_tuning=bool(summary.budget_seconds))
    for name, question in QUESTIONS.items():
        answer = getattr(summary.answers, name)
        if answer:
            # With no best layout, the answer gets "limits", which is the colour of bad news.
            has_failed = name == "layout" and not summary.best
            verdict = "limits" if has_failed else answer.verdict
            yield Answered(question, answer.text, answer.command, verdict)
    # A cluster has a run for each kind of host.
    if len(summary.runs) > 1:
        yield Paragraph(
            f"That is for hosts like {summary.host}. The others are in the table of hosts."
        )


def dry_run_report(summary: Summary) -> Iterator[Block]:
    """Yield the report of `grid --dry-run`: the data, and the layouts that a run would time."""
    yield Heading(title_of(summary))
    yield context.opening_facts(summary)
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
    yield _not_measured(summary.layouts)
    yield Bullets(summary.warnings)

    assert summary.measure
    repeats = plural(summary.measure.repeats, "time")
    seconds = duration(summary.measure.seconds)
    yield Paragraph(
        f"Nothing was measured. A run would time {plural(len(planned), 'layout')}, each about "
        f"{repeats} for at least {seconds}."
    )


def _rates_section(summary: Summary, rows: Sequence[Row]) -> Iterator[Block]:
    """Yield the main tables of one variant's `rows`: how fast each layout was, or why unknown."""
    best = summary.best_of(rows[0].variant)
    yield _variant_heading("Layouts, as workers x threads", rows)
    if summary.variant_answers and best:
        yield Paragraph(best_sentence(summary, best))
    on_cpu = _measured_on_cpu(rows)
    if on_cpu:
        yield tables.layouts_table(on_cpu, best, summary.baseline)

    on_gpu = _measured_on_gpu(rows)
    if on_gpu:
        yield tables.gpu_table(on_gpu, best)
    if any(row.telemetry.gpus for row in on_gpu):
        yield tables.cards_table(on_gpu)
    with_host_share = [row for row in on_gpu if row.host_share is not None]
    if with_host_share:
        yield Paragraph(_time_on_the_host(with_host_share[0]))
    yield _not_measured(rows)

    with_slow_worker = [row for row in rows if row.has_slow_worker]
    if with_slow_worker:
        widest = max(with_slow_worker, key=lambda row: row.workers)
        yield _variant_heading(f"The workers of {widest.id}", rows)
        yield tables.workers_table(widest)


def _scaling_section(summary: Summary, rows: Sequence[Row]) -> Iterator[Block]:
    """Yield the charts of one variant's boosts under a heading, if there are any."""
    charts = list(plots.boost_plots(summary, rows))
    if charts:
        yield _variant_heading("Scaling", rows)
        yield from charts


def _time_on_the_host(row: Row) -> str:
    """Say for how much of a model's time a GPU layout's card waits for the CPU."""
    text = (
        f"At {row.id}, {row.host_share:.0%} of a model's time goes on the host, with the GPU idle."
    )
    # That phase builds xgboost's training matrix from the data.
    if row.latency and "matrix" in row.phases:
        share = row.phases["matrix"] / row.latency.mean
        text += f" Making its matrix takes {share:.0%}, and a search does that once for each fold."
    return text


def _settings_to_copy(rows: Sequence[Row]) -> Iterator[Block]:
    """Yield a `--layout` option, quoted for the shell, for each measured layout with settings.

    Settings follow a comma in a layout's id, as in `2x2,pin=false`.
    """
    with_settings = [row for row in rows if row.status == "ok" and row.layout.settings]
    if with_settings:
        options = [f"--layout {SYSTEM.quoted(row.id)}" for row in with_settings]
        yield Code("The layouts with settings, as options", "\n".join(options))


def _models_section(rows: Sequence[Row], has_charts: bool) -> Iterator[Block]:
    """Yield one variant's latencies and telemetry, which only pages show."""
    measured = [row for row in rows if row.status == "ok"]
    if measured:
        yield _variant_heading("How long one model takes", rows, folded=True, only_on_pages=True)
        if has_charts:
            yield from plots.rate_against_latency(measured)
    if any(row.latency and row.latency.max for row in measured):
        yield tables.latency_table(measured)
    if any(row.busy_cpus is not None for row in measured):
        yield _variant_heading("Telemetry", rows, folded=True, only_on_pages=True)
        yield tables.telemetry_table(measured)


def _sizes_section(summary: Summary, has_charts: bool) -> Iterator[Block]:
    """Yield what changes with the data's size, if the run measured several sizes."""
    if not summary.answers or not summary.answers.data_size:
        return
    yield Heading("As the data grows")
    yield tables.sizes_table(summary)
    if has_charts:
        plot = plots.size_plot(summary)
        if plot.series:
            yield plot


def _causes_section(summary: Summary, rows: Sequence[Row], has_charts: bool) -> Iterator[Block]:
    """Yield one variant's evidence on oversubscription and on memory bandwidth."""
    on_cpu = _measured_on_cpu(rows)
    oversubscription = tables.oversubscription_table(summary, on_cpu)
    if oversubscription:
        yield _variant_heading("Oversubscription", rows)
        yield oversubscription

    variant = rows[0].variant
    # `loaded` is the model's slowdown beside processes that use up memory bandwidth.
    loaded = next((load for load in summary.beside_memory_load if load.variant == variant), None)
    # The machine's own bandwidth is the same for every variant, so only the first shows it.
    probed = summary.bandwidth if variant == summary.layouts[0].variant else ()
    neighbours = tables.neighbours_table(on_cpu, loaded)
    if not probed and not neighbours:
        return

    yield _variant_heading("Memory bandwidth", rows)
    if has_charts:
        yield from plots.bandwidth_plots(probed, on_cpu, loaded)
    if probed:
        yield tables.probed_table(probed)
    if neighbours:
        yield neighbours


def _details_section(summary: Summary, rows: Sequence[Row], has_charts: bool) -> Iterator[Block]:
    """Yield one variant's controls, heat map of boosts, scaling laws and use of CPU time."""
    on_cpu = _measured_on_cpu(rows)
    controls = tables.controls_table(on_cpu)
    if controls:
        yield _variant_heading("Controls", rows, folded=True)
        yield controls
    matrix = tables.boost_matrix(on_cpu)
    if matrix:
        yield _variant_heading("Boost by workers and threads", rows, folded=True)
        yield matrix
    for law in summary.scaling:
        if law.variant == rows[0].variant:
            yield Paragraph(_describe_scaling_law(law))

    if any(row.busy_cpus is not None for row in on_cpu):
        yield _variant_heading("Where the CPU time went", rows, folded=True)
        if has_charts:
            yield from plots.account_bars(on_cpu)
        yield tables.account_table(on_cpu)


def _describe_scaling_law(law: Scaling) -> str:
    """Give a fitted law's two coefficients, and say how well it fits. A tiny one is written 0."""
    alpha = figure(law.contention) if law.contention > 1e-9 else "0"
    beta = figure(law.coherency) if law.coherency > 1e-9 else "0"
    fit = "is a poor summary" if law.worst_error > POOR_FIT else "sums the curve up"
    return (
        f"Along {law.axis}, the Universal Scalability Law {fit}: contention α = {alpha} "
        f"and coherency β = {beta}. Its worst error is {law.worst_error:.0%}."
    )


def _variant_heading(text: str, rows: Sequence[Row], **heading_options: bool) -> Heading:
    """Return a heading that also names the variant of `rows`, if the run has variants."""
    return Heading(rows[0].variant.title(text), **heading_options)


def _warnings(summary: Summary) -> Sequence[str]:
    """Return the notes on the data, and then the warnings about the measurement."""
    data_notes = summary.data.notes if summary.data else ()
    return (*data_notes, *summary.warnings)


def _measured_on_cpu(rows: Sequence[Row]) -> list[Row]:
    """Return the rows of the CPU layouts that gave a time, or a bound on one."""
    return [row for row in rows if row.status == "ok" and not row.gpus]


def _measured_on_gpu(rows: Sequence[Row]) -> list[Row]:
    """Return the rows of the GPU layouts that gave a time, or a bound on one."""
    return [row for row in rows if row.status == "ok" and row.gpus]


def _not_measured(rows: Sequence[Row]) -> Bullets:
    """Return a bullet for each reason why layouts were skipped, failed or timed out."""
    ids_by_outcome = defaultdict(list)
    for row in rows:
        if row.reason:
            ids_by_outcome[row.status, row.reason].append(row.id)

    verbs = {"skipped": "Skipped", "failed": "Failed at", "timeout": "Timed out at"}
    bullets = []
    for (status, reason), ids in ids_by_outcome.items():
        distinct_ids = list(dict.fromkeys(ids))  # Each variant has the same ids.
        bullets.append(f"{verbs[status]} {listing(distinct_ids, max_names=8)}: {reason}")
    return Bullets(bullets)
