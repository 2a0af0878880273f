"""The report of a run, and of a dry run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from throughput.analysis.results import Row, Summary
from throughput.records.experiment import Experiment
from throughput.reporting import context, tables
from throughput.reporting.answer import answers
from throughput.reporting.document import Block, Bullets, Facts, Heading, Paragraph, tabulate
from throughput.units import duration, listing, plural


def run_report(summary: Summary, experiment: Experiment) -> Iterator[Block]:
    """The answer comes last, where a terminal leaves it in view."""
    yield from _opening(summary, experiment)
    for rows in summary.by_variant():
        yield from _variant(rows, summary.best_of(rows[0].variant))
    if summary.findings:
        yield from (Heading("Findings"), Bullets(summary.findings))
    if warnings := (*(summary.data.notes if summary.data else ()), *summary.warnings):
        yield from (Heading("Warnings"), Bullets(warnings))
    yield from (Paragraph(answer, strong=True) for answer in answers(summary))
    if not summary.complete:
        yield Paragraph("This run is unfinished; `grid --resume` completes it.", strong=True)


def dry_run_report(summary: Summary, experiment: Experiment) -> Iterator[Block]:
    yield from _opening(summary, experiment)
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
    yield _not_measured(summary.layouts)
    yield Bullets(summary.warnings)
    measure = experiment.measure
    yield Paragraph(
        f"Nothing was measured. A run would time {plural(len(planned), 'layout')}, each up to "
        f"{plural(measure.repeats, 'time')} for at least {duration(measure.seconds)}."
    )


def _opening(summary: Summary, experiment: Experiment) -> Iterator[Block]:
    yield Heading(f"{summary.name}: {summary.label}" if summary.label else summary.name)
    facts = {
        "Model": context.describe_workload(experiment.workload),
        "Data": summary.data and context.describe_data(summary.data),
        "Machine": context.describe_machine(summary.machine),
        "Run": summary.run,
    }
    yield Facts([(name, value) for name, value in facts.items() if value])


def _variant(rows: Sequence[Row], best: Row | None) -> Iterator[Block]:
    measured = [row for row in rows if row.status == "ok"]
    on_cpu, on_gpu = [r for r in measured if not r.gpus], [r for r in measured if r.gpus]
    suffix = f" ({rows[0].variant})" if str(rows[0].variant) else ""
    yield Heading(f"Layouts, as workers x threads{suffix}")
    if on_cpu:
        yield tables.layouts_table(on_cpu, best)
    yield _not_measured(rows)
    if matrix := tables.boost_matrix(on_cpu):
        yield from (Heading(f"Boost{suffix}"), matrix)
    if on_gpu:
        yield from (Heading(f"GPUs{suffix}"), tables.gpu_table(on_gpu, best))
        yield tables.cards_table(on_gpu)
    if any(row.busy_cpus is not None for row in on_cpu):
        yield from (Heading(f"Where the CPU time went{suffix}"), tables.account_table(on_cpu))
    if crowded := tables.oversubscription_table(on_cpu, best):
        yield from (Heading(f"Oversubscription{suffix}"), crowded)
    if bandwidth := tables.bandwidth_table(on_cpu):
        yield from (Heading(f"Memory bandwidth{suffix}"), bandwidth)


def _not_measured(rows: Sequence[Row]) -> Bullets:
    ids: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for row in rows:
        if row.reason:
            ids[row.status, row.reason][row.id] = None
    verbs = {"skipped": "Skipped", "failed": "Failed at", "timeout": "Timed out at"}
    return Bullets(
        [f"{verbs[status]} {listing(list(each), 8)}: {why}" for (status, why), each in ids.items()]
    )
