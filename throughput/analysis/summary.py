"""From a run's raw records to everything that is said about it.

A run is a grid, which times the layouts that it lists, or a tuning, which races layouts in short
trials and then times the best few. A cell is one layout (a count of workers, threads and GPUs) of
one variant (a choice of data size and parameters). A row has a cell's figures, and its verdict
names what limits its scaling. An `int` named `variant` is a position in the grid's variants.
"""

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
    """Return all the figures, verdicts and answers of a grid or a tuning, finished or not.

    `run` is the folder that holds it, if any does.
    """
    grid = manifest.experiment.grid
    machine = manifest.machine
    limits = manifest.limits
    log = TrialLog(trials, grid.measure.baseline)
    # Only a tuning has a budget. It chooses its layouts as it goes.
    is_tuning = bool(manifest.budget_seconds)
    if is_tuning:
        grid = grid._replace(cells=raced_cells(log, grid.baseline(0)))

    rows: dict[Cell, Row] = {}
    bests = []
    for variant in range(len(grid.variants)):
        variant_rows = _rows_with_verdicts(log, grid, machine, variant)
        if is_tuning:
            variant_rows = {
                cell: with_race_result(row, cell, log, limits) for cell, row in variant_rows.items()
            }
        rows |= variant_rows
        allowed = {cell: row for cell, row in variant_rows.items() if row.is_within(limits)}
        bests.append(best_of(log, allowed, grid.baseline(variant), is_tuning))

    if is_tuning:
        complete = all(row.status != "planned" for row in rows.values())
    else:
        complete = not any(repeats_left(log, _as_it_was_run(grid)).values())

    # The machine's memory bandwidth, and how each variant's model fares when others use it up.
    probed = probed_bandwidth(log, grid.baseline(0))
    beside_loads = [
        beside_load(log, grid.baseline(number), variant, probed)
        for number, variant in enumerate(grid.variants)
    ]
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
        best=tuple(best for best in bests if best),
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
        beside_memory_load=tuple(result for result in beside_loads if result),
    )
    return with_answers(summary)


def _rows_with_verdicts(
    log: TrialLog, grid: Grid, machine: Machine, variant: int
) -> dict[Cell, Row]:
    """Return a variant's rows, with what limits each one that was measured."""
    rows, measured_cases = cases(log, grid, machine, variant)
    for cell, case in measured_cases.items():
        limit, evidence = verdict(case)
        rows[cell] = replace(case.row, limit=limit, evidence=evidence)
    return rows


def _as_it_was_run(grid: Grid) -> Grid:
    """Return the grid by which to judge whether a stored run is complete.

    With a `precision`, a layout stops repeating once its interval is narrow enough. An older
    release decided that by another rule. Such a run is asked only for the repeats that both rules
    give every layout.
    """
    measure = grid.measure
    if measure.has_current_rule or not measure.precision:
        return grid
    repeats = min(measure.repeats, MIN_REPEATS_FOR_INTERVAL)
    return grid._replace(measure=replace(measure, repeats=repeats))


def cases(
    log: TrialLog, grid: Grid, machine: Machine, variant: int
) -> tuple[dict[Cell, Row], dict[Cell, Case]]:
    """Return a variant's rows, and for each that was measured, the case for its verdict.

    A `Case` holds all that the verdict's rules read: the row, the other rows and the machine.
    """
    rows = {cell: row_of(log, cell, grid, machine) for cell in grid.cells_of(variant)}
    if grid.measure.precision:
        # Repeats stop when they happen to agree, which would leave the intervals too narrow. So
        # each is judged by the other layouts' noise too.
        rows = with_moderated_intervals(log, rows, grid.baseline(variant))
    measured = {cell: row for cell, row in rows.items() if row.status == "ok"}
    baseline = rows[grid.baseline(variant)]
    others = list(measured.values())
    return rows, {cell: Case(row, baseline, others, machine) for cell, row in measured.items()}
