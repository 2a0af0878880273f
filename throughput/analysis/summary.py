"""From a run's raw records to everything that is said about it."""

from collections.abc import Sequence

from msgspec.structs import replace

from throughput.analysis.ranking import best_of, clear_losers, raced_cells, with_race_result
from throughput.analysis.results import Row, Summary
from throughput.analysis.rows import row_of
from throughput.analysis.trial_log import TrialLog
from throughput.analysis.verdict import Case, findings, verdict
from throughput.analysis.warnings import warnings
from throughput.records.experiment import Grid
from throughput.records.layout import ONE_GPU, Cell
from throughput.records.machine import Machine
from throughput.records.run import Manifest
from throughput.records.trial import Trial
from throughput.stats import MIN_REPEATS_FOR_INTERVAL


def summarise(manifest: Manifest, trials: Sequence[Trial], run: str | None) -> Summary:
    grid, machine, log = manifest.experiment.grid, manifest.machine, TrialLog(trials)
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
            own = {cell: with_race_result(row, cell, log) for cell, row in own.items()}
        rows |= own
        best.append(best_of(log, own, grid.baseline(variant), bool(manifest.budget_seconds)))
    if manifest.budget_seconds:
        complete = all(row.status != "planned" for row in rows.values())
    else:
        complete = not any(repeats_left(log, grid).values())
    return Summary(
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
    )


def cases(
    log: TrialLog, grid: Grid, machine: Machine, variant: int
) -> tuple[dict[Cell, Row], dict[Cell, Case]]:
    """Return a variant's rows, and for each that was measured, the case for its verdict."""
    rows = {cell: row_of(log, cell, grid, machine) for cell in grid.cells_of(variant)}
    measured = {cell: row for cell, row in rows.items() if row.status == "ok"}
    baseline, others = rows[grid.baseline(variant)], list(measured.values())
    return rows, {cell: Case(row, baseline, others, machine) for cell, row in measured.items()}


def repeats_due(log: TrialLog, grid: Grid, variant: int) -> dict[Cell, int]:
    """Return how many repeats each of a variant's cells gets. The two references never lose."""
    cells, repeats = grid.cells_of(variant), grid.measure.repeats
    losers = clear_losers(log, cells) - {grid.baseline(variant), Cell(ONE_GPU, variant)}

    def due(cell: Cell) -> int:
        if log.fatal_trial(cell):
            return 0
        if [trial.status for trial in log.of(cell)[:2]] == ["cut", "cut"]:
            return 2  # A bound has no interval to narrow.
        return MIN_REPEATS_FOR_INTERVAL if cell in losers else repeats

    return {cell: due(cell) for cell in cells}


def repeats_left(log: TrialLog, grid: Grid) -> dict[Cell, int]:
    return {
        cell: max(0, due - len(log.repeats_done(cell)))
        for variant in range(len(grid.variants))
        for cell, due in repeats_due(log, grid, variant).items()
    }
