"""From a run's raw records to everything that is said about it."""

from collections.abc import Sequence

from msgspec.structs import replace

from throughput.analysis.answers import with_answers
from throughput.analysis.bandwidth import beside_load, probed_bandwidth
from throughput.analysis.ranking import best_of, raced_cells, with_race_result
from throughput.analysis.repeats import repeats_left, with_moderated_intervals
from throughput.analysis.results import Row, Summary
from throughput.analysis.rows import row_of
from throughput.analysis.trial_log import TrialLog
from throughput.analysis.verdict import Case, findings, verdict
from throughput.analysis.warnings import warnings
from throughput.records.experiment import Grid
from throughput.records.layout import Cell
from throughput.records.machine import Machine
from throughput.records.run import Manifest
from throughput.records.trial import Trial
from throughput.stats import MIN_REPEATS_FOR_INTERVAL


def summarise(manifest: Manifest, trials: Sequence[Trial], run: str | None) -> Summary:
    grid, machine = manifest.experiment.grid, manifest.machine
    log, limits = TrialLog(trials, grid.measure.baseline), manifest.limits
    if manifest.budget_seconds:
        grid = grid._replace(cells=raced_cells(log, grid.baseline(0)))
    rows: dict[Cell, Row] = {}
    best = []
    for variant in range(len(grid.variants)):
        own, found = cases(log, grid, machine, variant)
        for cell, case in found.items():
            limit, evidence = verdict(case)
            own[cell] = replace(case.row, limit=limit, evidence=evidence)
        if manifest.budget_seconds:
            own = {cell: with_race_result(row, cell, log, limits) for cell, row in own.items()}
        rows |= own
        allowed = {cell: row for cell, row in own.items() if row.is_within(limits)}
        best.append(best_of(log, allowed, grid.baseline(variant), bool(manifest.budget_seconds)))
    if manifest.budget_seconds:
        complete = all(row.status != "planned" for row in rows.values())
    else:
        complete = not any(repeats_left(log, _as_it_was_run(grid)).values())
    probed = probed_bandwidth(log, grid.baseline(0))
    loaded = (
        beside_load(log, grid.baseline(number), variant, probed)
        for number, variant in enumerate(grid.variants)
    )
    summary = Summary(
        format=manifest.format,
        run=run,
        name=manifest.experiment.name,
        label=manifest.label,
        created=manifest.created,
        complete=complete,
        baseline=grid.measure.baseline.id,
        cores=machine.cores,
        cpus=len(machine.cpus),
        best=tuple(filter(None, best)),
        layouts=tuple(rows.values()),
        findings=tuple(findings(list(rows.values()), machine)),
        warnings=tuple(warnings(manifest, log, rows)),
        workload=manifest.experiment.workload,
        workload_fingerprint=manifest.workload_fingerprint,
        data=manifest.data,
        measure=grid.measure,
        budget_seconds=manifest.budget_seconds,
        startup_seconds=manifest.startup_seconds,
        machine=machine,
        environment=manifest.environment,
        host=manifest.host,
        transfer=manifest.transfer,
        experiment_file=manifest.experiment_file,
        limits=limits,
        groups=manifest.groups,
        bandwidth=probed,
        beside_memory_load=tuple(filter(None, loaded)),
    )
    return with_answers(summary)


def _as_it_was_run(grid: Grid) -> Grid:
    """Ask no more of a run that stopped by an earlier rule than both rules give every layout."""
    measure = grid.measure
    if measure.has_current_rule or not measure.precision:
        return grid
    repeats = min(measure.repeats, MIN_REPEATS_FOR_INTERVAL)
    return grid._replace(measure=replace(measure, repeats=repeats))


def cases(
    log: TrialLog, grid: Grid, machine: Machine, variant: int
) -> tuple[dict[Cell, Row], dict[Cell, Case]]:
    """Return a variant's rows, and for each that was measured, the case for its verdict."""
    rows = {cell: row_of(log, cell, grid, machine) for cell in grid.cells_of(variant)}
    if grid.measure.precision:
        rows = with_moderated_intervals(log, rows, grid.baseline(variant))
    measured = {cell: row for cell, row in rows.items() if row.status == "ok"}
    baseline, others = rows[grid.baseline(variant)], list(measured.values())
    return rows, {cell: Case(row, baseline, others, machine) for cell, row in measured.items()}
