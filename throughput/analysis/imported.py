"""The figures of an imported table. It holds only times, so no cause in it has been measured.

The table has seconds per model that were timed elsewhere, by layout (a count of workers, threads
and GPUs) and variant (a choice of data size and parameters). A boost is a layout's speed ÷ that of
`Layout()`, one worker with one thread. Efficiency is the boost as a share of perfect scaling. Two
layouts tie if the times can't tell which is faster.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from msgspec.structs import replace

from throughput.analysis.answers import with_answers
from throughput.analysis.ranking import is_tie
from throughput.analysis.results import GOOD_EFFICIENCY, Best, Latency, Limit, Row, Summary
from throughput.records.layout import ONE_GPU, Layout
from throughput.records.run import ImportedManifest, Reported
from throughput.stats import Estimate, around, estimate, half_width, ratio_of
from throughput.units import figure, listing

# For one variant: each layout's seconds per model, in every row that the table has for it.
_Times = dict[Layout, list[float]]
# Rows that differ by more than this may be different work, and not repeats.
_MAX_REPEAT_RATIO = 2


def summarise_imported(manifest: ImportedManifest, table: Sequence[Reported], run: str) -> Summary:
    """Summarise an imported table. Its rows for the same layout and variant count as repeats."""
    variants: dict[str, dict[Layout, list[Reported]]] = defaultdict(lambda: defaultdict(list))
    for record in table:
        variants[str(record.variant)][record.layout].append(record)

    rows: list[Row] = []
    best = []
    for by_layout in variants.values():
        times = {
            layout: [record.seconds_per_model for record in repeats]
            for layout, repeats in by_layout.items()
        }
        layouts = sorted(by_layout, key=lambda layout: layout.table_order)
        variant_rows = [_row(by_layout[layout], times, manifest) for layout in layouts]
        rows += variant_rows
        marked = {layout for layout, repeats in by_layout.items() if repeats[0].best}
        best.append(_best(variant_rows, times, marked))

    summary = Summary(
        format=manifest.format,
        run=run,
        name=PurePath(manifest.source).stem,
        label=manifest.label,
        created=manifest.created,
        complete=True,
        baseline=Layout().id,
        cores=manifest.cores,
        cpus=manifest.cpus,
        best=tuple(best),
        layouts=tuple(rows),
        findings=tuple(_findings(rows, manifest)),
        warnings=(*manifest.notes, *_warnings(rows, manifest)),
        source=manifest.source,
    )
    return with_answers(summary)


def _row(repeats: Sequence[Reported], times: _Times, manifest: ImportedManifest) -> Row:
    """Return one layout's figures and verdict, given the imported table's `repeats` of it."""
    layout = repeats[0].layout
    layout_times = times[layout]
    cpus = manifest.cpus

    def boost_over(reference: Layout) -> Estimate | tuple[None, None]:
        if reference == layout:
            return Estimate(1.0, None)
        if reference not in times:
            return None, None
        return ratio_of(times[reference], layout_times)

    seconds, interval = estimate(layout_times)
    boost, boost_interval = boost_over(Layout())
    gpu_boost, gpu_interval = boost_over(ONE_GPU) if layout.gpus else (None, None)
    if layout.gpus:
        efficiency = gpu_boost / layout.gpus if gpu_boost is not None else None
    else:
        cpus_used = min(layout.cpus, cpus) if cpus else layout.cpus
        efficiency = boost / cpus_used if boost is not None else None

    model_counts = [record.models for record in repeats if record.models is not None]
    row = Row.of(
        layout,
        repeats[0].variant,
        oversubscription=layout.cpus / cpus if cpus else None,
        repeats=len(layout_times),
        models=sum(model_counts) if len(model_counts) == len(repeats) else None,
        seconds_per_model=seconds,
        seconds_per_model_interval=interval or repeats[0].interval,
        seconds_per_model_range=(min(layout_times), max(layout_times)),
        boost=boost,
        boost_interval=boost_interval,
        gpu_boost=gpu_boost,
        gpu_boost_interval=gpu_interval,
        efficiency=efficiency,
        latency=Latency(seconds * layout.models_at_once),
    )
    limit, evidence = _verdict(row, manifest)
    return replace(row, limit=limit, evidence=evidence)


def _verdict(row: Row, manifest: ImportedManifest) -> tuple[Limit, str]:
    """Return what limits a row, as far as times alone can show, and the evidence for that."""
    if row.is_oversubscribed:
        return "oversubscription", f"it asks for {row.demand} threads on {manifest.cpus} CPUs"
    if row.efficiency is None:
        return "unexplained", "the table has no baseline to compare it with"
    reached = f"it reached {row.efficiency:.0%} of perfect scaling"
    if row.efficiency >= GOOD_EFFICIENCY:
        return "none", reached
    return "unexplained", f"{reached}; suspected, not measured: {_suspected_cause(row, manifest)}"


def _suspected_cause(row: Row, manifest: ImportedManifest) -> str:
    """Name the likeliest cause of a row's poor scaling, from the shape of its layout alone."""
    if row.procs_per_gpu > 1:
        return "that processes take turns on a GPU"
    if row.gpus:
        return "the CPUs or the bus that feed the GPUs"
    if row.threads > 1:
        return "the overhead of threads within a model"
    if manifest.cores and row.demand > manifest.cores:
        return f"sibling CPUs sharing {manifest.cores} cores"
    return "memory bandwidth, a shared cache or lower clock speeds"


def _best(rows: Sequence[Row], times: _Times, marked: set[Layout]) -> Best:
    """Choose a variant's best layout from those that tie with the fastest.

    A table that a run exported has `marked` its best. That choice stands, as the run made it with
    all of its trials in hand.
    """
    fastest = min(rows, key=lambda row: row.seconds_per_model or 0)

    def ties_with_fastest(row: Row) -> bool:
        behind, interval = ratio_of(times[row.layout], times[fastest.layout])
        row_interval = row.seconds_per_model_interval
        fastest_interval = fastest.seconds_per_model_interval
        # With too few repeats for an interval, use those that the table itself gives.
        if not interval and row_interval and fastest_interval:
            width = math.hypot(half_width(row_interval), half_width(fastest_interval))
            interval = around(behind, width)
        return is_tie(behind, interval)

    tied = [row for row in rows if ties_with_fastest(row) or row.layout in marked]
    chosen, *others = sorted(tied, key=lambda row: (row.layout not in marked, row.tie_break))
    return Best(chosen.id, chosen.variant, tuple(row.id for row in others))


def _findings(rows: Sequence[Row], manifest: ImportedManifest) -> Iterator[str]:
    """Yield a sentence on the oversubscribed layouts, and one on each suspected cause of loss."""
    oversubscribed = [row.title for row in rows if row.limit == "oversubscription"]
    if oversubscribed:
        yield f"There are more threads than the {manifest.cpus} CPUs at {listing(oversubscribed)}."
    suspects = defaultdict(list)
    for row in rows:
        if row.limit == "unexplained" and row.efficiency is not None:
            suspects[_suspected_cause(row, manifest)].append(row)
    for suspect, affected in suspects.items():
        lowest = min(row.efficiency or 0 for row in affected)
        preposition = "as low as" if len(affected) > 1 else "of"
        yield (
            f"Scaling falls short at {listing([row.title for row in affected])}, with an "
            f"efficiency {preposition} {figure(100 * lowest, 2)}%. The suspect is {suspect}."
        )
    if suspects:
        yield (
            "A table of times can't show a cause. To check these, run `throughput grid` on that "
            "machine: it measures where the CPU time goes, and runs controls."
        )


def _warnings(rows: Sequence[Row], manifest: ImportedManifest) -> Iterator[str]:
    """Yield what an imported table lacks, and which of its repeats may be different work."""
    if any(row.boost is None for row in rows):
        yield "There is no 1x1 row, so there are no boosts."
    if not manifest.cpus:
        yield "Without --cores and --cpus, oversubscription and sibling CPUs can't be seen."

    spans = {row.title: row.seconds_per_model_range for row in rows}
    apart = [
        title for title, span in spans.items() if span and span[1] > _MAX_REPEAT_RATIO * span[0]
    ]
    if apart:
        yield (
            f"Rows for {listing(apart)} were taken as repeats, but differ over twofold. If they "
            "are different work, tell them apart in a column named variant."
        )
