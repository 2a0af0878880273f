"""Compares layouts with each other: which is best, which tie with it, and which have lost.

The short trials of `tune`'s race only choose its finalists, and are never quoted as results.
"""

from collections.abc import Collection, Mapping
from statistics import geometric_mean

from msgspec.structs import replace

from throughput.analysis.results import Best, Row
from throughput.analysis.trial_log import TrialLog
from throughput.records.experiment import Limits
from throughput.records.layout import Cell
from throughput.stats import MIN_REPEATS_FOR_INTERVAL, Interval, estimate
from throughput.units import figure

# Noise can hide any difference, so a tie must also be close.
TIE_RATIO = 1.15
TIE_RATIO_WITHOUT_INTERVAL = 1.05
# A tuning has so few repeats that most finalists tie, and its purpose is the rate.
TUNED_RATIO = 1.03
# No luck makes a trial this many times as fast as its layout is.
_BEYOND_LUCK = 2


def best_of(log: TrialLog, rows: Mapping[Cell, Row], baseline: Cell, tuned: bool) -> Best | None:
    """Of the layouts that tie with the fastest, prefer the one that asks least of the machine."""
    rivals = with_enough_evidence([row for row in rows.values() if row.timed])
    speeds = {cell: speeds_of(log, cell, baseline) for cell, row in rows.items() if row in rivals}
    if not speeds:
        return None
    leader = max(speeds.values(), key=lambda own: geometric_mean(own.values()))
    tied = [cell for cell, own in speeds.items() if ties_with(own, leader)]
    floor = geometric_mean(leader.values()) / TUNED_RATIO if tuned else 0

    def preference(cell: Cell) -> tuple[object, ...]:
        is_slower = geometric_mean(speeds[cell].values()) < floor
        return rows[cell].is_oversubscribed, is_slower, rows[cell].tie_break

    chosen, *others = sorted(tied, key=preference)
    return Best(chosen.layout.id, rows[chosen].variant, tuple(cell.layout.id for cell in others))


def with_enough_evidence(rows: Collection[Row]) -> list[Row]:
    """Leave out the rows that lack the repeats for an interval, if their rivals have more."""
    enough = min(MIN_REPEATS_FOR_INTERVAL, max((row.repeats for row in rows), default=0))
    fastest = max((row.speed for row in rows if row.repeats >= enough), default=0)
    return [row for row in rows if row.repeats >= enough or row.speed > _BEYOND_LUCK * fastest]


def is_tie(behind: float, interval: Interval | None) -> bool:
    """`behind` is a layout's time ÷ the leader's."""
    if interval is None:
        return behind <= TIE_RATIO_WITHOUT_INTERVAL
    return interval[0] <= 1 and behind <= TIE_RATIO


def speeds_of(log: TrialLog, cell: Cell, baseline: Cell) -> dict[int, float]:
    """Boosts have the drift taken out. Without a baseline, plain rates must do."""
    return log.boosts(cell, baseline) or {repeat: 1 / s for repeat, s in log.seconds(cell).items()}


def ties_with(own: Mapping[int, float], leader: Mapping[int, float]) -> bool:
    behind = geometric_mean(leader.values()) / geometric_mean(own.values())
    ratios = [leader[repeat] / own[repeat] for repeat in own if repeat in leader]
    return is_tie(behind, estimate(ratios).interval if ratios else None)


def race_times(log: TrialLog, limits: Limits) -> dict[Cell, float]:
    """Return the seconds per model of each cell that is sound and within limits, fastest first."""
    times = {}
    for cell in dict.fromkeys(trial.cell for trial in log.trials if trial.request.kind == "race"):
        trials = log.of(cell, "race")
        if not trials[-1].fatal and not log.fatal_trial(cell):
            seconds = geometric_mean(trial.seconds_per_model for trial in trials)
            memory = max(
                (trial.memory.peak_bytes for trial in trials if trial.memory), default=None
            )
            if limits.allow(memory, seconds * cell.layout.models_at_once):
                times[cell] = seconds
    return dict(sorted(times.items(), key=lambda pair: pair[1]))


def raced_cells(log: TrialLog, baseline: Cell) -> tuple[Cell, ...]:
    others = {trial.cell for trial in log.trials} - {baseline}
    return baseline, *sorted(others, key=lambda cell: cell.layout.table_order)


def with_race_result(row: Row, cell: Cell, log: TrialLog, limits: Limits) -> Row:
    """Say what became of a layout that was not measured afresh."""
    trials = log.of(cell, "race")
    if row.status != "planned" or not trials:
        return row
    if (status := trials[-1].status) != "ok" and status != "cut":
        return replace(row, status=status, reason=trials[-1].reason, cause=trials[-1].cause)
    if not any(trial.request.kind == "layout" for trial in log.trials):
        return row  # The race was interrupted.
    if cell not in (times := race_times(log, limits)):
        return replace(row, status="skipped", reason=f"it needs more than {limits}")
    leader = next(iter(times))
    time = f"{'over' if status == 'cut' else 'about'} {figure(times[cell], 2)} s a model"
    against = "" if cell == leader else f", against {figure(times[leader], 2)} for {leader.layout}"
    return replace(row, status="skipped", reason=f"it left the race at {time}{against}")
