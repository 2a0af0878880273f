"""How many repeats each layout of a grid gets: three, and more only while an answer is in doubt.

A cell is one layout (a count of workers, threads and GPUs) of one variant (a choice of data size
and parameters). A repeat is one timed trial of every cell. A boost is a layout's speed ÷ the
baseline layout's. `measure.precision` is the wanted half-width of the best cell's 95% interval, as
a share, and 0 turns the stopping rule off. A close call is a choice of the best cell that may be
notably wrong. A cell is oversubscribed if its threads wait for CPUs. A trial that is sure to be
slower than its cutoff is cut short, and has that cutoff as its time: only a bound.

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

# A layout that takes this many times as long as the fastest has clearly lost.
LOSING_RATIO = 1.25
# A layout that is not the fastest is settled at this multiple of `precision`.
LOOSER_FOR_OTHERS = 2
# The most that a wrong choice among ties may cost, unless `precision` is finer.
MAX_REGRET = 0.05
# A layout is short of CPUs if this many of its threads wait for one, on average.
_WAITING_THREADS = 0.5
# A layout keeps as many CPUs busy as another if it reaches this share of the other's.
_AS_BUSY_SHARE = 0.9
# The standard errors of a one-sided 95% bound.
_ONE_SIDED_Z_95 = 1.645
# A trial that was cut short needs no second if it was this many times slower than its cutoff.
_FAR_BEYOND_CUTOFF = 2

# A cell's boost, by repeat.
_Speeds = Mapping[int, float]


def max_repeats(measure: Measure) -> int:
    """Return the most repeats that any layout can get: double, if a close call may use others'."""
    return 2 * measure.repeats if measure.precision else measure.repeats


def repeats_left(log: TrialLog, grid: Grid) -> dict[Cell, int]:
    """Return how many of the repeats that each cell is due it has yet to get."""
    left = {}
    for variant in range(len(grid.variants)):
        for cell, due in repeats_due(log, grid, variant).items():
            left[cell] = len(set(range(due)) - log.repeats_done(cell))
    return left


def repeats_due(log: TrialLog, grid: Grid, variant: int) -> dict[Cell, int]:
    """Return how many repeats each of a variant's cells gets, as far as that is known by now."""
    cells = grid.cells_of(variant)
    repeats = grid.measure.repeats
    baseline = grid.baseline(variant)
    one_gpu = Cell(ONE_GPU, variant)

    due = dict.fromkeys(cells, repeats)
    for loser in _clear_losers(log, cells) - {baseline, one_gpu}:
        due[loser] = MIN_REPEATS_FOR_INTERVAL
    for cell in cells:
        trials = log.trials_of(cell)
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
    """Return the rows, each boost having the interval that the noise of all layouts supports.

    A few repeats may agree by chance, so each cell's variance is drawn towards the usual one.
    """
    timed = [cell for cell, row in rows.items() if row.boost_interval and cell != baseline]
    boosts = {cell: log.boosts(cell, baseline) for cell in timed}
    changed = dict(rows)
    for cell, noise in _noises(boosts).items():
        interval = around(rows[cell].boost or 0, noise.half_width(len(boosts[cell])))
        changed[cell] = replace(rows[cell], boost_interval=interval)
    return changed


class _Stopping:
    """Goes through the repeats so far, and stops each cell at the first that settles it.

    `most` has the repeats that each cell would get with no regard to precision. In the methods,
    `speeds` has each cell's boosts by repeat, and `contenders` are the cells that may be the best.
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
        self._oversubscribed = {cell for cell in most if _waits_for_cpus(log.trials_of(cell)[:1])}
        self._no_busier = {cell for cell in self._oversubscribed if self._is_no_busier(cell)}

    def counts(self) -> dict[Cell, int]:
        """Return the repeats that each timed cell is due, as far as the trials so far can say."""
        repeats = self._measure.repeats
        counts = dict.fromkeys(self._timed, MIN_REPEATS_FOR_INTERVAL)
        running = {cell for cell in self._timed if self._most[cell] == repeats}
        done = MIN_REPEATS_FOR_INTERVAL
        while running and self._all_have_run(running, done):
            speeds = self._speeds_within(counts)
            if not speeds:
                break
            noises = _noises({cell: speeds[cell] for cell in speeds if cell != self._baseline})
            contenders = self._contenders(speeds)
            is_close = self._is_close_call(contenders, speeds, noises)

            if done < repeats:
                running = self._unsettled(running, speeds, noises, contenders)
                if is_close:
                    running |= contenders
            else:
                # A close call gets the repeats that the others have saved.
                saved = sum(repeats - counts[cell] for cell in counts if cell != self._baseline)
                has_more = saved >= len(contenders) and done < max_repeats(self._measure)
                running = contenders if is_close and has_more else set()

            done += 1
            # Whichever contender wins must have as much evidence as the rest.
            counts |= dict.fromkeys(contenders, max(counts[cell] for cell in contenders))
            counts |= dict.fromkeys(running, done)
        return counts

    def _all_have_run(self, cells: set[Cell], repeats: int) -> bool:
        """Whether each of these cells has had all of its first `repeats` repeats."""
        return all(self._log.repeats_done(cell) >= set(range(repeats)) for cell in cells)

    def _speeds_within(self, counts: Mapping[Cell, int]) -> dict[Cell, _Speeds]:
        """Return each cell's speeds in only its first `counts[cell]` repeats, if it has any."""
        speeds = {cell: _first_repeats(self._speeds[cell], counts[cell]) for cell in self._timed}
        return {cell: by_repeat for cell, by_repeat in speeds.items() if by_repeat}

    def _contenders(self, speeds: Mapping[Cell, _Speeds]) -> set[Cell]:
        """Return the fastest and its ties, less those that only queue for the same busy CPUs.

        If that leaves none, return all the cells that have not clearly lost.
        """
        leader = max(speeds.values(), key=_mean_log)
        tied = {cell for cell in speeds if ties_with(speeds[cell], leader)}
        contenders = tied - self._no_busier
        if contenders:
            return contenders
        return {cell for cell in speeds if _speed_ratio(leader, speeds[cell]) < LOSING_RATIO}

    def _is_close_call(
        self,
        contenders: Collection[Cell],
        speeds: Mapping[Cell, _Speeds],
        noises: Mapping[Cell, Noise],
    ) -> bool:
        """Whether another contender may be notably faster than the one that would be named best.

        The best is the contender that asks least of the machine, and so may not be the fastest.
        """
        chosen = min(
            contenders, key=lambda cell: (cell in self._oversubscribed, cell.layout.table_order)
        )

        def standard_error(cell: Cell) -> float:
            return noises[cell].deviation / math.sqrt(len(speeds[cell])) if cell in noises else 0

        def worst_regret(rival: Cell) -> float:
            """Return the most by which a rival may lead the chosen cell, on the log scale."""
            lead = _mean_log(speeds[rival]) - _mean_log(speeds[chosen])
            error = math.hypot(standard_error(rival), standard_error(chosen))
            return lead + _ONE_SIDED_Z_95 * error

        allowed = math.log1p(min(MAX_REGRET, self._measure.precision))
        return any(worst_regret(rival) > allowed for rival in contenders if rival != chosen)

    def _unsettled(
        self,
        running: set[Cell],
        speeds: Mapping[Cell, _Speeds],
        noises: Mapping[Cell, Noise],
        contenders: set[Cell],
    ) -> set[Cell]:
        """Return the cells that need another repeat, for precision or to judge oversubscription.

        `running` are the cells that have not been stopped yet.
        """
        widths = {cell: noise.half_width(len(speeds[cell])) for cell, noise in noises.items()}
        allowed = math.log1p(self._measure.precision)
        unsettled = {cell for cell in running if widths.get(cell, 0) > LOOSER_FOR_OTHERS * allowed}

        # The leader needs the full precision, in its seconds as well as its boost.
        leader = max(contenders, key=lambda cell: _mean_log(speeds[cell]))
        seconds = _first_repeats(self._log.seconds(leader), len(speeds[leader]))
        logs = [math.log(value) for value in seconds.values()]
        seconds_width = 0.0
        if len(logs) > 1:
            seconds_width = Noise(stdev(logs), len(logs) - 1).half_width(len(logs))
        if max(widths.get(leader, 0), seconds_width) > allowed:
            unsettled |= contenders

        return unsettled | self._unclear_oversubscription(speeds, widths)

    def _unclear_oversubscription(
        self, speeds: Mapping[Cell, _Speeds], widths: Mapping[Cell, float]
    ) -> set[Cell]:
        """Return the oversubscribed cells of unknown harm, and the cells they are compared with.

        `widths` are the half-widths of the speeds' intervals. The result is empty once any such
        cell is known to do harm, which is enough for the answer.
        """
        within_cpus = sorted(
            speeds.keys() - self._oversubscribed, key=lambda cell: -_mean_log(speeds[cell])
        )
        # A cell that is due only one or two repeats was cut short, and so is known to do harm.
        was_cut_short = any(
            0 < self._most[cell] < MIN_REPEATS_FOR_INTERVAL for cell in self._oversubscribed
        )
        if was_cut_short or not within_cpus:
            return set()

        unclear = set()
        for cell in self._oversubscribed & speeds.keys():
            threads = cell.layout.threads
            same_threads = [other for other in within_cpus if other.layout.threads == threads]
            counterpart = same_threads[0] if same_threads else within_cpus[0]
            ratio = _speed_ratio(speeds[counterpart], speeds[cell])
            interval = around(ratio, math.hypot(widths.get(cell, 0), widths.get(counterpart, 0)))
            if is_harmful(ratio, interval):
                return set()
            if not is_harmless(ratio, interval):
                unclear |= {cell, counterpart}
        return unclear

    def _is_no_busier(self, cell: Cell) -> bool:
        """Whether fewer such workers keep as many CPUs busy, so that these have nothing to gain.

        An oversubscribed cell of that kind is no contender, even if it ties.
        """

        def busy_cpus(of_cell: Cell) -> float:
            return _busy_cpus(self._log.trials_of(of_cell)[:MIN_REPEATS_FOR_INTERVAL])

        with_fewer_workers = [
            other
            for other in self._timed
            if other.layout.workers < cell.layout.workers
            and other.layout.threads == cell.layout.threads
            and not other.layout.gpus
        ]
        most_with_fewer = max((busy_cpus(other) for other in with_fewer_workers), default=0)
        busy = busy_cpus(cell)
        return busy > 0 and most_with_fewer >= _AS_BUSY_SHARE * busy


def _is_surely_slow(trial: Trial) -> bool:
    """Whether a trial was cut short because of its own threads, and not a stall or other work.

    The estimate is of its true time, from the part that it did finish. Such a cell needs no second
    trial.
    """
    estimate = trial.estimated_seconds_per_model
    if not estimate or estimate < _FAR_BEYOND_CUTOFF * trial.seconds_per_model:
        return False
    return _waits_for_cpus([trial])


def _waits_for_cpus(trials: Sequence[Trial]) -> bool:
    """Whether a CPU layout's threads wait for CPUs more than other processes' work explains."""
    windows = [
        trial.telemetry for trial in trials if trial.telemetry and not trial.cell.layout.gpus
    ]
    waiting_threads = per_second(windows, "wait_seconds") or 0
    others_cpus = per_second(windows, "outside_seconds") or 0
    return waiting_threads - others_cpus > _WAITING_THREADS


def _busy_cpus(trials: Sequence[Trial]) -> float:
    """Return how many CPUs the trials kept busy, with the time that the hypervisor took."""
    windows = [trial.telemetry for trial in trials if trial.telemetry]
    return sum(per_second(windows, name) or 0 for name in ("cpu_seconds", "steal_seconds"))


def _clear_losers(log: TrialLog, cells: Sequence[Cell]) -> set[Cell]:
    """Return the cells that were far behind the leader in each of the first three repeats."""
    first_repeats = range(MIN_REPEATS_FOR_INTERVAL)
    times = {}
    for cell in cells:
        if log.fatal_trial(cell):
            continue
        # A stalled trial counts here, since a layout is a loser only if it was behind every time.
        by_repeat = {
            trial.request.repeat: trial.seconds_per_model
            for trial in log.trials_of(cell)
            if not trial.fatal
        }
        if by_repeat.keys() >= set(first_repeats):
            times[cell] = [by_repeat[repeat] for repeat in first_repeats]

    leader = min(times.values(), key=geometric_mean, default=[])
    return {
        cell
        for cell, seconds in times.items()
        if all(seconds[repeat] >= LOSING_RATIO * leader[repeat] for repeat in first_repeats)
    }


def _noises(speeds: Mapping[Cell, _Speeds]) -> dict[Cell, Noise]:
    """Return the noise of each cell that has two repeats, moderated by that of the others."""
    logs = {cell: [math.log(speed) for speed in speeds[cell].values()] for cell in speeds}
    return moderated(logs)


def _first_repeats(values: _Speeds, repeats: int) -> _Speeds:
    return {repeat: value for repeat, value in values.items() if repeat < repeats}


def _mean_log(speeds: _Speeds) -> float:
    return fmean(map(math.log, speeds.values()))


def _speed_ratio(above: _Speeds, below: _Speeds) -> float:
    """Return the ratio of two cells' geometric mean speeds."""
    return math.exp(_mean_log(above) - _mean_log(below))
