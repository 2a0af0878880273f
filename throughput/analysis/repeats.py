"""How many repeats each layout of a grid gets: few once it is settled, and more for close calls.

Every decision looks only at the repeats before it, so a resumed run makes the same ones.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, geometric_mean, median_high

from msgspec.structs import replace

from throughput.analysis.ranking import is_tie, speeds_of
from throughput.analysis.results import Row
from throughput.analysis.trial_log import TrialLog
from throughput.records.experiment import Grid, Measure
from throughput.records.layout import ONE_GPU, Cell
from throughput.stats import MIN_REPEATS_FOR_INTERVAL, around, half_width, student

LOSING_RATIO = 1.25
# A layout that is not the fastest is settled at this multiple of `precision`.
LOOSER_FOR_OTHERS = 2
# A lone layout's boosts each share a baseline trial with the next. That correlates them by a sixth,
# so that their mean is this much less certain than their spread suggests.
SHARED_BASELINE_FACTOR = 1.15

# The log of a figure, by repeat.
_Logs = Mapping[int, float]


def max_repeats(measure: Measure) -> int:
    return 2 * measure.repeats if measure.precision else measure.repeats


def repeats_left(log: TrialLog, grid: Grid) -> dict[Cell, int]:
    return {
        cell: len(set(range(due)) - log.repeats_done(cell))
        for variant in range(len(grid.variants))
        for cell, due in repeats_due(log, grid, variant).items()
    }


def repeats_due(log: TrialLog, grid: Grid, variant: int) -> dict[Cell, int]:
    """Return how many repeats each of a variant's cells gets, as far as that is known by now."""
    cells, repeats = grid.cells_of(variant), grid.measure.repeats
    baseline, one_gpu = grid.baseline(variant), Cell(ONE_GPU, variant)
    due = dict.fromkeys(cells, repeats)
    due |= dict.fromkeys(_clear_losers(log, cells) - {baseline, one_gpu}, MIN_REPEATS_FOR_INTERVAL)
    for cell in cells:
        if log.fatal_trial(cell):
            due[cell] = 0
        elif [trial.status for trial in log.of(cell)[:2]] == ["cut", "cut"]:
            due[cell] = min(2, repeats)  # A bound has no interval to narrow.
    if grid.measure.precision and repeats > MIN_REPEATS_FOR_INTERVAL:
        due |= _by_precision(log, grid.measure, due, baseline)
        # The others' boosts are over these two, so they go on for as long as any of those does.
        if due[baseline]:
            due[baseline] = max(due.values())
        if due.get(one_gpu):
            due[one_gpu] = max(count for cell, count in due.items() if cell.layout.gpus)
    return due


def with_usual_noise(rows: Mapping[Cell, Row], baseline: Cell) -> dict[Cell, Row]:
    """Widen each boost's interval to the noise of the median layout, if its own is less.

    A layout stops when its repeats agree, and a few may agree by luck.
    """

    def reach(row: Row) -> float:
        return student(row.repeats - 1) / math.sqrt(row.repeats)

    noises = {
        cell: half_width(row.boost_interval) / reach(row)
        for cell, row in rows.items()
        if row.boost_interval and cell != baseline
    }
    usual, widened = median_high(noises.values() or [0]), dict(rows)
    if len(noises) == 1:
        usual *= SHARED_BASELINE_FACTOR
    for cell, noise in noises.items():
        if noise < usual and (boost := rows[cell].boost):
            interval = around(boost, usual * reach(rows[cell]))
            widened[cell] = replace(rows[cell], boost_interval=interval)
    return widened


def _by_precision(
    log: TrialLog, measure: Measure, due: Mapping[Cell, int], baseline: Cell
) -> dict[Cell, int]:
    """Stop each cell once it is precise. Close calls get the repeats that this saves."""
    timed = [cell for cell, count in due.items() if count >= MIN_REPEATS_FOR_INTERVAL]
    speeds = {cell: _logs(speeds_of(log, cell, baseline)) for cell in timed}
    seconds = {cell: _logs(log.seconds(cell)) for cell in timed}
    going = {cell for cell in timed if due[cell] == measure.repeats}
    counts, done = {}, MIN_REPEATS_FOR_INTERVAL
    saved = sum(measure.repeats - due[cell] for cell in timed)
    while going and all(log.repeats_done(cell) >= set(range(done)) for cell in going):
        so_far = {cell: own for cell in timed if (own := _before(speeds[cell], done))}
        if not so_far:
            break
        leader = max(so_far, key=lambda cell: fmean(so_far[cell].values()))
        # The baseline's boost is always 1, and its noise is a part of the others'.
        noises = {cell: _deviation(own) for cell, own in so_far.items() if cell != baseline}
        if len(noises) < 2 and baseline in seconds:
            noises[baseline] = _deviation(_before(seconds[baseline], done))
        # A cell whose few repeats agree by luck must not stop with too narrow an interval.
        usual = median_high(noises.values())
        close = _close_calls(so_far, leader, usual, measure.precision)
        for cell in list(going):
            noise, allowed = max(usual, noises.get(cell, 0)), math.log1p(measure.precision)
            if cell == leader:
                noise = max(noise, _deviation(_before(seconds[cell], done)))
            else:
                allowed *= LOOSER_FOR_OTHERS
            is_precise = student(done - 1) * noise / math.sqrt(done) <= allowed
            if cell not in close and (is_precise or done >= measure.repeats):
                going.remove(cell)
                counts[cell] = done
                saved += max(0, measure.repeats - done) if cell != baseline else 0
        if done >= measure.repeats:
            saved -= len(going - {baseline})
            if saved < 0 or done >= max_repeats(measure):
                return counts | dict.fromkeys(going, done)
        done += 1
    return counts | dict.fromkeys(going, max(done, measure.repeats))


def _close_calls(
    speeds: Mapping[Cell, _Logs], leader: Cell, noise: float, precision: float
) -> set[Cell]:
    """Return the leader and its ties, if a wrong choice among them could cost over `precision`."""
    close = set()
    for cell, own in speeds.items():
        gap = fmean(speeds[leader].values()) - fmean(own.values())
        error = 1.96 * noise * math.sqrt(1 / len(own) + 1 / len(speeds[leader]))
        ties = cell != leader and is_tie(math.exp(gap), around(math.exp(gap), error))
        # It may be the faster by that much, or be preferred as a tie when it is that much slower.
        if ties and max(error - gap, gap) > math.log1p(precision):
            close |= {cell, leader}
    return close


def _clear_losers(log: TrialLog, cells: Sequence[Cell]) -> set[Cell]:
    """Return the cells that were far behind the leader in each of the first three repeats."""
    first = range(MIN_REPEATS_FOR_INTERVAL)
    # A stalled trial counts here, since a layout is a loser only if it was behind every time.
    timed = {
        cell: {t.request.repeat: t.seconds_per_model for t in log.of(cell) if not t.fatal}
        for cell in cells
        if not log.fatal_trial(cell)
    }
    times = {
        cell: [own[repeat] for repeat in first]
        for cell, own in timed.items()
        if own.keys() >= set(first)
    }
    leader = min(times.values(), key=geometric_mean, default=[])
    return {
        cell
        for cell, own in times.items()
        if all(mine >= LOSING_RATIO * theirs for mine, theirs in zip(own, leader, strict=True))
    }


def _logs(values: Mapping[int, float]) -> _Logs:
    return {repeat: math.log(value) for repeat, value in values.items()}


def _before(values: _Logs, repeats: int) -> _Logs:
    return {repeat: value for repeat, value in values.items() if repeat < repeats}


def _deviation(values: _Logs) -> float:
    mean = fmean(values.values()) if values else 0
    return math.sqrt(
        sum((value - mean) ** 2 for value in values.values()) / max(1, len(values) - 1)
    )
