"""What a race's short trials say. They choose the finalists, and are never quoted as results."""

from statistics import geometric_mean

from msgspec.structs import replace

from throughput.analysis.ledger import Ledger
from throughput.analysis.results import Row
from throughput.records.experiment import Experiment
from throughput.records.layout import Cell
from throughput.units import figure


def standings(ledger: Ledger) -> dict[Cell, float]:
    """Return the seconds per model of each cell that is still sound, fastest first."""
    cells = dict.fromkeys(trial.cell for trial in ledger.trials if trial.request.kind == "race")
    paces = {
        cell: geometric_mean(trial.seconds_per_model for trial in trials)
        for cell in cells
        if not (trials := ledger.of(cell, "race"))[-1].fatal and not ledger.ending(cell)
    }
    return dict(sorted(paces.items(), key=lambda pair: pair[1]))


def raced_cells(ledger: Ledger, experiment: Experiment) -> tuple[Cell, ...]:
    baseline = experiment.baseline(0)
    others = {trial.cell for trial in ledger.trials} - {baseline}
    return baseline, *sorted(
        others, key=lambda c: (c.layout.gpus, c.layout.threads, c.layout.workers)
    )


def with_race_result(row: Row, cell: Cell, ledger: Ledger) -> Row:
    """Say what became of a layout that was not measured afresh."""
    trials = ledger.of(cell, "race")
    if row.status != "planned" or not trials:
        return row
    if (status := trials[-1].status) != "ok" and status != "cut":
        return replace(row, status=status, reason=trials[-1].reason)
    if not any(trial.request.kind == "layout" for trial in ledger.trials):
        return row  # The race was interrupted.
    paces = standings(ledger)
    leader = next(iter(paces))
    pace = f"{'over' if status == 'cut' else 'about'} {figure(paces[cell], 2)} s a model"
    against = "" if cell == leader else f", against {figure(paces[leader], 2)} for {leader.layout}"
    return replace(row, status="skipped", reason=f"it left the race at {pace}{against}")
