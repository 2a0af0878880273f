"""Compares layouts with each other: which is best, which tie with it, and which have lost.

A cell is one layout (a count of workers, threads and GPUs) of one variant (a choice of data size
and parameters). A row has a cell's figures, and a repeat is one trial of every cell. Two layouts
tie if the measurements can't tell which is faster.

A tuning is a run of `tune`. It races many layouts in short trials, and then measures the best few,
its finalists, in full. The race's times only choose those, and are never quoted as results. A trial
that is far too slow is cut short, with the status "cut".
"""

from collections.abc import Collection, Mapping
from statistics import geometric_mean

from msgspec.structs import replace

from throughput.analysis.results import Best, Row
from throughput.analysis.trial_log import TrialLog, peak_memory_of
from throughput.records.experiment import Limits
from throughput.records.layout import Cell
from throughput.stats import MIN_REPEATS_FOR_INTERVAL, Interval, estimate
from throughput.units import figure

# Noise can hide any difference, so a tie must also be close.
TIE_RATIO = 1.15
TIE_RATIO_WITHOUT_INTERVAL = 1.05
# A tuning has so few repeats that most finalists tie, and its purpose is the rate. So it prefers
# the ties that are within this ratio of the fastest.
TUNED_RATIO = 1.03
# No luck makes a trial this many times as fast as its layout is.
_BEYOND_LUCK = 2


def best_of(log: TrialLog, rows: Mapping[Cell, Row], baseline: Cell, tuned: bool) -> Best | None:
    """Choose the best of a variant's rows, or return None if none was timed.

    Of the layouts that tie with the fastest, it is the one that asks least of the machine. `tuned`
    says that the run is one of `tune`, where those that are nearly the fastest come first.
    """
    rivals = with_enough_evidence([row for row in rows.values() if row.timed])
    speeds = {cell: speeds_of(log, cell, baseline) for cell, row in rows.items() if row in rivals}
    if not speeds:
        return None

    mean_speeds = {cell: geometric_mean(speeds[cell].values()) for cell in speeds}
    leader = max(speeds, key=lambda cell: mean_speeds[cell])
    tied = [cell for cell in speeds if ties_with(speeds[cell], speeds[leader])]
    floor = mean_speeds[leader] / TUNED_RATIO if tuned else 0

    def preference(cell: Cell) -> tuple[object, ...]:
        is_slower = mean_speeds[cell] < floor
        return rows[cell].is_oversubscribed, is_slower, rows[cell].tie_break

    chosen, *others = sorted(tied, key=preference)
    return Best(chosen.layout.id, rows[chosen].variant, tuple(cell.layout.id for cell in others))


def with_enough_evidence(rows: Collection[Row]) -> list[Row]:
    """Leave out the rows that lack the repeats for an interval, if their rivals have more.

    Such a row stays if it is faster than all of those by more than luck could explain.
    """
    most_repeats = max((row.repeats for row in rows), default=0)
    enough = min(MIN_REPEATS_FOR_INTERVAL, most_repeats)
    fastest = max((row.speed for row in rows if row.repeats >= enough), default=0)
    return [row for row in rows if row.repeats >= enough or row.speed > _BEYOND_LUCK * fastest]


def is_tie(behind: float, interval: Interval | None) -> bool:
    """Whether a layout is close to the leader, and not surely slower.

    `behind` is its time ÷ the leader's, and `interval` is that ratio's, if it has one.
    """
    if interval is None:
        return behind <= TIE_RATIO_WITHOUT_INTERVAL
    return interval[0] <= 1 and behind <= TIE_RATIO


def speeds_of(log: TrialLog, cell: Cell, baseline: Cell) -> dict[int, float]:
    """Return a cell's speed in each repeat.

    That is its boost: its speed ÷ the baseline layout's at the same moment, so that changes in the
    machine's own speed cancel out. With no baseline, it is its models a second.
    """
    boosts = log.boosts(cell, baseline)
    if boosts:
        return boosts
    return {repeat: 1 / seconds for repeat, seconds in log.seconds(cell).items()}


def ties_with(speeds: Mapping[int, float], leader: Mapping[int, float]) -> bool:
    """Whether a layout ties with the leader, given the speeds of both by repeat."""
    behind = geometric_mean(leader.values()) / geometric_mean(speeds.values())
    ratios = [leader[repeat] / speeds[repeat] for repeat in speeds if repeat in leader]
    interval = estimate(ratios).interval if ratios else None
    return is_tie(behind, interval)


def race_times(log: TrialLog, limits: Limits) -> dict[Cell, float]:
    """Return each cell's seconds per model in `tune`'s race, fastest first.

    Cells that failed, or that need more memory or time for one model than the user's `limits`
    allow, are left out.
    """
    raced = dict.fromkeys(trial.cell for trial in log.trials if trial.request.kind == "race")
    times = {}
    for cell in raced:
        trials = log.trials_of(cell, "race")
        if trials[-1].fatal or log.fatal_trial(cell):
            continue
        seconds = geometric_mean(trial.seconds_per_model for trial in trials)
        latency = seconds * cell.layout.models_at_once
        if limits.allow(peak_memory_of(trials), latency):
            times[cell] = seconds
    return {cell: times[cell] for cell in sorted(times, key=lambda cell: times[cell])}


def raced_cells(log: TrialLog, baseline: Cell) -> tuple[Cell, ...]:
    """Return the cells of a tuning's table: the baseline, and then every other that was tried."""
    others = {trial.cell for trial in log.trials} - {baseline}
    return baseline, *sorted(others, key=lambda cell: cell.layout.table_order)


def with_race_result(row: Row, cell: Cell, log: TrialLog, limits: Limits) -> Row:
    """Return a row with the status and reason of a layout that raced, but was no finalist.

    Any other row is returned as it is.
    """
    trials = log.trials_of(cell, "race")
    if row.status != "planned" or not trials:
        return row
    last = trials[-1]
    if last.status != "ok" and last.status != "cut":
        return replace(row, status=last.status, reason=last.reason, cause=last.cause)
    if not any(trial.request.kind == "layout" for trial in log.trials):
        return row  # The race was interrupted.

    times = race_times(log, limits)
    if cell not in times:
        return replace(row, status="skipped", reason=f"it needs more than {limits}")

    roughly = "over" if last.status == "cut" else "about"
    reason = f"it left the race at {roughly} {figure(times[cell], 2)} s a model"
    leader = next(iter(times))
    if cell != leader:
        reason += f", against {figure(times[leader], 2)} for {leader.layout}"
    return replace(row, status="skipped", reason=reason)
