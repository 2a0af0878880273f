"""The figures of an imported table. It holds only times, so no cause in it has been measured."""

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

_Times = dict[Layout, list[float]]
_MAX_REPEAT_RATIO = 2


def summarise_imported(manifest: ImportedManifest, table: Sequence[Reported], run: str) -> Summary:
    variants: dict[str, dict[Layout, list[Reported]]] = defaultdict(lambda: defaultdict(list))
    for record in table:
        variants[str(record.variant)][record.layout].append(record)
    rows, best = list[Row](), []
    for groups in variants.values():
        times = {layout: [r.seconds_per_model for r in group] for layout, group in groups.items()}
        order = sorted(groups, key=lambda layout: layout.table_order)
        own = [_row(groups[layout], times, manifest) for layout in order]
        rows += own
        marked = {layout for layout, group in groups.items() if group[0].best}
        best.append(_best(own, times, marked))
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


def _row(group: Sequence[Reported], times: _Times, manifest: ImportedManifest) -> Row:
    layout, cpus = group[0].layout, manifest.cpus
    own, demand = times[layout], layout.cpus

    def boost_over(reference: Layout) -> Estimate | tuple[None, None]:
        if reference == layout:
            return Estimate(1.0, None)
        return ratio_of(times[reference], own) if reference in times else (None, None)

    seconds, interval = estimate(own)
    boost, boost_interval = boost_over(Layout())
    gpu_boost, gpu_interval = boost_over(ONE_GPU) if layout.gpus else (None, None)
    gained, spent = (
        (gpu_boost, layout.gpus) if layout.gpus else (boost, min(demand, cpus or demand))
    )
    counts = [record.models for record in group]
    row = Row.of(
        layout,
        group[0].variant,
        oversubscription=demand / cpus if cpus else None,
        repeats=len(own),
        models=None if None in counts else sum(filter(None, counts)),
        seconds_per_model=seconds,
        seconds_per_model_interval=interval or group[0].interval,
        seconds_per_model_range=(min(own), max(own)),
        boost=boost,
        boost_interval=boost_interval,
        gpu_boost=gpu_boost,
        gpu_boost_interval=gpu_interval,
        efficiency=gained and gained / spent,
        latency=Latency(seconds * layout.models_at_once),
    )
    limit, evidence = _verdict(row, manifest)
    return replace(row, limit=limit, evidence=evidence)


def _verdict(row: Row, manifest: ImportedManifest) -> tuple[Limit, str]:
    if row.is_oversubscribed:
        return "oversubscription", f"it asks for {row.demand} threads on {manifest.cpus} CPUs"
    if row.efficiency is None:
        return "unexplained", "the table has no baseline to compare it with"
    reached = f"it reached {row.efficiency:.0%} of perfect scaling"
    if row.efficiency >= GOOD_EFFICIENCY:
        return "none", reached
    return "unexplained", f"{reached}; suspected, not measured: {_suspect(row, manifest)}"


def _suspect(row: Row, manifest: ImportedManifest) -> str:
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
    """A run's own table has `marked` its best, which it chose with all of its trials in hand."""
    fastest = min(rows, key=lambda row: row.seconds_per_model or 0)

    def ties(row: Row) -> bool:
        behind, interval = ratio_of(times[row.layout], times[fastest.layout])
        own, leaders = row.seconds_per_model_interval, fastest.seconds_per_model_interval
        if own and leaders and not interval:
            interval = around(behind, math.hypot(half_width(own), half_width(leaders)))
        return is_tie(behind, interval) or row.layout in marked

    tied = filter(ties, rows)
    chosen, *others = sorted(tied, key=lambda row: (row.layout not in marked, row.tie_break))
    return Best(chosen.id, chosen.variant, tuple(row.id for row in others))


def _findings(rows: Sequence[Row], manifest: ImportedManifest) -> Iterator[str]:
    if crowded := [row.title for row in rows if row.limit == "oversubscription"]:
        yield f"There are more threads than the {manifest.cpus} CPUs at {listing(crowded)}."
    suspects = defaultdict(list)
    for row in rows:
        if row.limit == "unexplained" and row.efficiency is not None:
            suspects[_suspect(row, manifest)].append(row)
    for suspect, affected in suspects.items():
        lowest = min(row.efficiency or 0 for row in affected)
        yield (
            f"Scaling falls short at {listing([row.title for row in affected])}, with an "
            f"efficiency {'as low as' if affected[1:] else 'of'} {figure(100 * lowest, 2)}%. "
            f"The suspect is {suspect}."
        )
    if suspects:
        yield (
            "A table of times can't show a cause. To check these, run `throughput grid` on that "
            "machine: it measures where the CPU time goes, and runs controls."
        )


def _warnings(rows: Sequence[Row], manifest: ImportedManifest) -> Iterator[str]:
    if any(row.boost is None for row in rows):
        yield "There is no 1x1 row, so there are no boosts."
    if not manifest.cpus:
        yield "Without --cores and --cpus, oversubscription and sibling CPUs can't be seen."
    spans = {row.title: row.seconds_per_model_range for row in rows}
    if apart := [
        title for title, span in spans.items() if span and span[1] > _MAX_REPEAT_RATIO * span[0]
    ]:
        yield (
            f"Rows for {listing(apart)} were taken as repeats, but differ over twofold. If they "
            "are different work, tell them apart in a column named variant."
        )
