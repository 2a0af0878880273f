"""How many repeats each layout of a grid gets: three, and more only while an answer is in doubt.

The decisions depend on nothing but the trials, so a resumed run makes the same ones.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean, geometric_mean, stdev

from msgspec.structs import replace

from throughput.analysis.answers import is_harmful, is_harmless
from throughput.analysis.noise import Noise, moderated
from throughput.analysis.ranking import speeds_of, ties_with
from throughput.analysis.results import Row
from throughput.analysis.trial_log import TrialLog
from throughput.records.experiment import Grid, Measure
from throughput.records.layout import ONE_GPU, Cell
from throughput.records.trial import Trial, per_second
from throughput.stats import MIN_REPEATS_FOR_INTERVAL, around

LOSING_RATIO = 1.25
# A layout that is not the fastest is settled at this multiple of `precision`.
LOOSER_FOR_OTHERS = 2
# The most that a wrong choice among ties may cost, unless `precision` is finer.
MAX_REGRET = 0.05
# A layout is short of CPUs if this many of its threads wait for one, on average.
_WAITING_THREADS = 0.5
_AS_BUSY_SHARE = 0.9
# A trial that was cut short needs no second if it was this many times slower than its cutoff.
_FAR_BEYOND_CUTOFF = 2

# A cell's boost, by repeat.
_Speeds = Mapping[int, float]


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
    cells = grid.cells_of(variant)
    repeats = grid.measure.repeats
    baseline = grid.baseline(variant)
    one_gpu = Cell(ONE_GPU, variant)
    due = dict.fromkeys(cells, repeats)
    due |= dict.fromkeys(_clear_losers(log, cells) - {baseline, one_gpu}, MIN_REPEATS_FOR_INTERVAL)
    for cell in cells:
        trials = log.of(cell)
        if log.fatal_trial(cell):
            due[cell] = 0
        elif trials and _is_surely_slow(trials[0]):
            due[cell] = 1
        elif [trial.status for trial in trials[:2]] == ["cut", "cut"]:
            due[cell] = min(2, repeats)  # A bound has no interval to narrow.
    if grid.measure.precision and repeats > MIN_REPEATS_FOR_INTERVAL:
        due |= _Stopping(log, grid.measure, due, baseline).counts()
        # The others' boosts are over these two, so they go on for as long as any of those does.
        if due[baseline]:
            due[baseline] = max(due.values())
        if due.get(one_gpu):
            due[one_gpu] = max(count for cell, count in due.items() if cell.layout.gpus)
    return due


def with_moderated_intervals(
    log: TrialLog, rows: Mapping[Cell, Row], baseline: Cell
) -> dict[Cell, Row]:
    """Give each boost the interval that the noise of all the layouts supports."""
    timed = [cell for cell, row in rows.items() if row.boost_interval and cell != baseline]
    boosts = {cell: log.boosts(cell, baseline) for cell in timed}
    changed = dict(rows)
    for cell, noise in _noises(boosts).items():
        interval = around(rows[cell].boost or 0, noise.half_width(len(boosts[cell])))
        changed[cell] = replace(rows[cell], boost_interval=interval)
    return changed


class _Stopping:
    """Goes through the repeats so far, and stops each cell at the first that settles it.

    `most` has the repeats that each cell would get with no regard to precision.
    """

    def __init__(
        self, log: TrialLog, measure: Measure, most: Mapping[Cell, int], baseline: Cell
    ) -> None:
        self._log = log
        self._measure = measure
        self._baseline = baseline
        self._most = most
        self._timed = [cell for cell, count in most.items() if count >= MIN_REPEATS_FOR_INTERVAL]
        self._speeds = {cell: speeds_of(log, cell, baseline) for cell in self._timed}
        self._crowded = {cell for cell in most if _waits_for_cpus(log.of(cell)[:1])}
        self._no_busier = {cell for cell in self._crowded if self._is_no_busier(cell)}

    def counts(self) -> dict[Cell, int]:
        repeats = self._measure.repeats
        going = {cell for cell in self._timed if self._most[cell] == repeats}
        counts = dict.fromkeys(self._timed, MIN_REPEATS_FOR_INTERVAL)
        done = MIN_REPEATS_FOR_INTERVAL
        while going and all(self._log.repeats_done(cell) >= set(range(done)) for cell in going):
            speeds = {cell: _first(self._speeds[cell], counts[cell]) for cell in self._timed}
            speeds = {cell: own for cell, own in speeds.items() if own}
            if not speeds:
                break
            noises = _noises({c: own for c, own in speeds.items() if c != self._baseline})
            contenders = self._contenders(speeds)
            is_close = self._is_close_call(contenders, speeds, noises)
            # A close call gets the repeats that the others have saved.
            others = [cell for cell in self._timed if cell != self._baseline]
            saved = sum(repeats - counts[cell] for cell in others)
            has_more = saved >= len(contenders) and done < max_repeats(self._measure)
            if done < repeats:
                going = self._unsettled(going, speeds, noises, contenders)
                going |= contenders if is_close else set()
            else:
                going = contenders if is_close and has_more else set()
            done += 1
            # Whichever of them wins must have as much evidence as the rest.
            counts |= dict.fromkeys(contenders, max(counts[cell] for cell in contenders))
            counts |= dict.fromkeys(going, done)
        return counts

    def _contenders(self, speeds: Mapping[Cell, _Speeds]) -> set[Cell]:
        """Return the fastest and its ties, less those that only queue for the same busy CPUs."""
        leader = max(speeds.values(), key=_mean_log)
        tied = {cell for cell, own in speeds.items() if ties_with(own, leader)}
        if tied - self._no_busier:
            return tied - self._no_busier
        return {cell for cell, own in speeds.items() if _ratio(leader, own) < LOSING_RATIO}

    def _is_close_call(
        self,
        contenders: Collection[Cell],
        speeds: Mapping[Cell, _Speeds],
        noises: Mapping[Cell, Noise],
    ) -> bool:
        """Whether another may be notably faster than the one that would be named the best."""
        chosen = min(contenders, key=lambda cell: (cell in self._crowded, cell.layout.table_order))

        def error(cell: Cell) -> float:
            return noises[cell].deviation / math.sqrt(len(speeds[cell])) if cell in noises else 0

        def worst_regret(rival: Cell) -> float:
            lead = _mean_log(speeds[rival]) - _mean_log(speeds[chosen])
            return lead + 1.645 * math.hypot(error(rival), error(chosen))

        allowed = math.log1p(min(MAX_REGRET, self._measure.precision))
        return any(worst_regret(rival) > allowed for rival in contenders if rival != chosen)

    def _unsettled(
        self,
        going: set[Cell],
        speeds: Mapping[Cell, _Speeds],
        noises: Mapping[Cell, Noise],
        contenders: set[Cell],
    ) -> set[Cell]:
        """Return those that lack their precision, or that the answer on oversubscription needs."""
        widths = {cell: noise.half_width(len(speeds[cell])) for cell, noise in noises.items()}
        allowed = math.log1p(self._measure.precision)
        unsettled = {cell for cell in going if widths.get(cell, 0) > LOOSER_FOR_OTHERS * allowed}
        leader = max(contenders, key=lambda cell: _mean_log(speeds[cell]))
        seconds = _first(self._log.seconds(leader), len(speeds[leader]))
        logs = list(map(math.log, seconds.values()))
        in_seconds = Noise(stdev(logs), len(logs) - 1).half_width(len(logs)) if logs[1:] else 0
        if max(widths.get(leader, 0), in_seconds) > allowed:
            unsettled |= contenders
        return unsettled | self._unclear_oversubscription(speeds, widths)

    def _unclear_oversubscription(
        self, speeds: Mapping[Cell, _Speeds], widths: Mapping[Cell, float]
    ) -> set[Cell]:
        """Return the crowded cells of unknown harm, each with the cell that it is compared with."""
        within = sorted(speeds.keys() - self._crowded, key=lambda cell: -_mean_log(speeds[cell]))
        was_cut = any(0 < self._most[cell] < MIN_REPEATS_FOR_INTERVAL for cell in self._crowded)
        if was_cut or not within:
            return set()
        unclear = set()
        for cell in self._crowded & speeds.keys():
            like = next((c for c in within if c.layout.threads == cell.layout.threads), within[0])
            ratio = _ratio(speeds[like], speeds[cell])
            interval = around(ratio, math.hypot(widths.get(cell, 0), widths.get(like, 0)))
            if is_harmful(ratio, interval):
                return set()  # One is enough for the answer.
            if not is_harmless(ratio, interval):
                unclear |= {cell, like}
        return unclear

    def _is_no_busier(self, cell: Cell) -> bool:
        """Whether fewer such workers keep as many CPUs busy, so that these have nothing to gain."""
        layout = cell.layout
        fewer = (
            other
            for other in self._timed
            if other.layout.workers < layout.workers
            and (other.layout.threads, other.layout.gpus) == (layout.threads, 0)
        )
        most_busy = max((_busy_cpus(self._log.of(other)[:3]) for other in fewer), default=0)
        return most_busy >= _AS_BUSY_SHARE * _busy_cpus(self._log.of(cell)[:3]) > 0


def _is_surely_slow(trial: Trial) -> bool:
    """Whether it was cut short for its own threads, and not for a stall or for other work."""
    estimate = trial.estimated_seconds_per_model
    if not estimate or estimate < _FAR_BEYOND_CUTOFF * trial.seconds_per_model:
        return False
    return _waits_for_cpus([trial])


def _waits_for_cpus(trials: Sequence[Trial]) -> bool:
    """Whether a CPU layout's threads wait for each other."""
    windows = [t.telemetry for t in trials if t.telemetry and not t.cell.layout.gpus]
    waiting = per_second(windows, "wait_seconds") or 0
    others = per_second(windows, "outside_seconds") or 0
    return waiting - others > _WAITING_THREADS


def _busy_cpus(trials: Sequence[Trial]) -> float:
    """Count the time that the hypervisor took from them too."""
    windows = [trial.telemetry for trial in trials if trial.telemetry]
    return sum(per_second(windows, name) or 0 for name in ("cpu_seconds", "steal_seconds"))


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


def _noises(speeds: Mapping[Cell, _Speeds]) -> dict[Cell, Noise]:
    return moderated({cell: list(map(math.log, own.values())) for cell, own in speeds.items()})


def _first(values: _Speeds, repeats: int) -> _Speeds:
    return {repeat: value for repeat, value in values.items() if repeat < repeats}


def _mean_log(speeds: _Speeds) -> float:
    return fmean(map(math.log, speeds.values()))


def _ratio(above: _Speeds, below: _Speeds) -> float:
    return math.exp(_mean_log(above) - _mean_log(below))
