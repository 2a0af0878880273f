"""Compares layouts with each other: which is best, which tie with it, and which have lost.

The short trials of `tune`'s race only choose its finalists, and are never quoted as results.
"""

from collections.abc import Mapping, Sequence
from statistics import geometric_mean

from msgspec.structs import replace

from throughput.analysis.results import Best, Row
from throughput.analysis.trial_log import TrialLog
from throughput.records.layout import Cell
from throughput.stats import MIN_REPEATS_FOR_INTERVAL, Interval, estimate
from throughput.units import figure

LOSING_RATIO = 1.25
# Noise can hide any difference, so a tie must also be close.
TIE_RATIO = 1.15
TIE_RATIO_WITHOUT_INTERVAL = 1.05
# A tuning has so few repeats that most finalists tie, and its purpose is the rate.
TUNED_RATIO = 1.03


def best_of(log: TrialLog, rows: Mapping[Cell, Row], baseline: Cell, tuned: bool) -> Best | None:
    """Of the layouts that tie with the fastest, prefer the one that asks least of the machine."""
    speeds = {cell: _speeds(log, cell, baseline) for cell, row in rows.items() if row.timed}
    if not speeds:
        return None
    leader = max(speeds.values(), key=lambda own: geometric_mean(own.values()))
    tied = [cell for cell, own in speeds.items() if _ties(own, leader)]
    floor = geometric_mean(leader.values()) / TUNED_RATIO if tuned else 0
    chosen, *others = sorted(
        tied, key=lambda cell: (geometric_mean(speeds[cell].values()) < floor, rows[cell].tie_break)
    )
    return Best(chosen.layout.id, rows[chosen].variant, tuple(cell.layout.id for cell in others))


def is_tie(behind: float, interval: Interval | None) -> bool:
    """`behind` is a layout's time ÷ the leader's."""
    if interval is None:
        return behind <= TIE_RATIO_WITHOUT_INTERVAL
    return interval[0] <= 1 and behind <= TIE_RATIO


def clear_losers(log: TrialLog, cells: Sequence[Cell]) -> set[Cell]:
    """Return the cells that were far behind the leader in each of the first three repeats."""
    first = range(MIN_REPEATS_FOR_INTERVAL)
    timed = {cell: log.seconds(cell) for cell in cells}
    times = {
        c: [seconds[repeat] for repeat in first]
        for c, seconds in timed.items()
        if seconds.keys() >= set(first)
    }
    leader = min(times.values(), key=geometric_mean, default=[])
    return {
        cell
        for cell, own in times.items()
        if all(mine >= LOSING_RATIO * theirs for mine, theirs in zip(own, leader, strict=True))
    }


def _speeds(log: TrialLog, cell: Cell, baseline: Cell) -> dict[int, float]:
    """Boosts have the drift taken out. Without a baseline, plain rates must do."""
    return log.boosts(cell, baseline) or {repeat: 1 / s for repeat, s in log.seconds(cell).items()}


def _ties(own: Mapping[int, float], leader: Mapping[int, float]) -> bool:
    behind = geometric_mean(leader.values()) / geometric_mean(own.values())
    ratios = [leader[repeat] / own[repeat] for repeat in own if repeat in leader]
    return is_tie(behind, estimate(ratios).interval if ratios else None)


def race_times(log: TrialLog) -> dict[Cell, float]:
    """Return the seconds per model of each cell that is still sound, fastest first."""
    cells = dict.fromkeys(trial.cell for trial in log.trials if trial.request.kind == "race")
    times = {
        cell: geometric_mean(trial.seconds_per_model for trial in trials)
        for cell in cells
        if not (trials := log.of(cell, "race"))[-1].fatal and not log.fatal_trial(cell)
    }
    return dict(sorted(times.items(), key=lambda pair: pair[1]))


def raced_cells(log: TrialLog, baseline: Cell) -> tuple[Cell, ...]:
    others = {trial.cell for trial in log.trials} - {baseline}
    return baseline, *sorted(
        others, key=lambda c: (c.layout.gpus, c.layout.threads, c.layout.workers)
    )


def with_race_result(row: Row, cell: Cell, log: TrialLog) -> Row:
    """Say what became of a layout that was not measured afresh."""
    trials = log.of(cell, "race")
    if row.status != "planned" or not trials:
        return row
    if (status := trials[-1].status) != "ok" and status != "cut":
        return replace(row, status=status, reason=trials[-1].reason, cause=trials[-1].cause)
    if not any(trial.request.kind == "layout" for trial in log.trials):
        return row  # The race was interrupted.
    times = race_times(log)
    leader = next(iter(times))
    time = f"{'over' if status == 'cut' else 'about'} {figure(times[cell], 2)} s a model"
    against = "" if cell == leader else f", against {figure(times[leader], 2)} for {leader.layout}"
    return replace(row, status="skipped", reason=f"it left the race at {time}{against}")
