"""A run's trials, indexed by what they measured, and paired with each other in time.

A trial times one cell: a layout of workers and threads, for one variant of the work. A repeat is
one trial of every cell. The baseline is the layout that the others are compared with, and is timed
again and again among them. A trial is whole if its status is "ok". One that is sure to be slower
than its cutoff is cut short, and has that cutoff as its time. An invocation is one command's work
on the run, so each resume begins another.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from statistics import fmean, geometric_mean

from throughput.records.layout import Cell, Layout
from throughput.records.trial import Kind, Trial

# Models are uneven if their times' standard deviation is over this share of their mean.
UNEVEN_SPREAD = 0.5
# A trial that was cut short may be a stall if its cutoff is over this many times each whole one.
_STALL_RATIO = 2


class TrialLog:
    """A run's trials in order, indexed by cell (a layout of a variant) and by kind.

    Given the `baseline` layout, it knows which trials a failed baseline left without a pair.
    """

    def __init__(self, trials: Iterable[Trial] = (), baseline: Layout | None = None) -> None:
        self._baseline = baseline
        self.trials: list[Trial] = []
        self._index: dict[tuple[Cell, Kind], list[Trial]] = defaultdict(list)
        self._uneven: dict[Cell, list[float]] = {}
        for trial in trials:
            self.add(trial)

    def add(self, trial: Trial) -> None:
        """Append a trial. A later command's retry of a failed layout replaces the failure."""
        failed = self.fatal_trial(trial.cell) if trial.request.kind == "layout" else None
        if failed and failed.invocation < trial.invocation:
            self._forget(failed)
        self.trials.append(trial)
        self._uneven.pop(trial.cell, None)
        self._index[trial.cell, trial.request.kind].append(trial)

    def forget_failures(self) -> None:
        """Make the layouts that failed or timed out due again, as for a resumed run."""
        for trial in list(self.trials):
            if trial.status in ("failed", "timeout") and trial is self.fatal_trial(trial.cell):
                self._forget(trial)

    def _forget(self, failed: Trial) -> None:
        """Drop a failure. If it was a baseline's, drop its variant's later trials too.

        Those had no baseline to be paired with, and so must be measured again.
        """
        position = next(index for index, trial in enumerate(self.trials) if trial is failed)
        later = self.trials[position + 1 :]
        if failed.cell.layout == self._baseline:
            later = [trial for trial in later if trial.cell.variant != failed.cell.variant]
        self.trials[position:] = later

        self._uneven.clear()
        self._index.clear()
        for trial in self.trials:
            self._index[trial.cell, trial.request.kind].append(trial)

    def trials_of(self, cell: Cell, kind: Kind = "layout") -> list[Trial]:
        """Return a cell's trials of one kind, in order, whatever their status."""
        return self._index.get((cell, kind), [])

    def completed(self, cell: Cell, kind: Kind = "layout") -> list[Trial]:
        """Return the trials that ran to the end of their window."""
        return [trial for trial in self.trials_of(cell, kind) if trial.status == "ok"]

    def completed_or_raced(self, cell: Cell) -> list[Trial]:
        """Return a cell's whole trials, followed by its whole trials in `tune`'s race.

        The race is the short trials by which `tune` chooses the layouts to measure in full.
        """
        return self.completed(cell) + self.completed(cell, "race")

    def fatal_trial(self, cell: Cell) -> Trial | None:
        """Return the failure or the skip that ended a cell's measurement, if one did."""
        trials = self.trials_of(cell)
        return trials[-1] if trials and trials[-1].fatal else None

    def counted(self, cell: Cell) -> list[Trial]:
        """Return the trials that make a cell's figures: all but passing stalls.

        A trial that was cut short is a stall if most others were whole, and far from being cut.
        A cell that failed or was skipped has none.
        """
        if self.fatal_trial(cell):
            return []
        trials = self.trials_of(cell)
        whole = self.completed(cell)
        cutoffs = [trial.seconds_per_model for trial in trials if trial.status == "cut"]
        are_stalls = 0 < len(cutoffs) < len(whole) and all(
            _STALL_RATIO * trial.seconds_per_model < min(cutoffs) for trial in whole
        )
        return whole if are_stalls else trials

    def repeats_done(self, cell: Cell) -> set[int]:
        """Return the numbers of the repeats in which a cell has had a trial."""
        return {trial.request.repeat for trial in self.trials_of(cell)}

    def by_repeat(self, cell: Cell, value: Callable[[Trial], float | None]) -> dict[int, float]:
        """Return the `value` of a cell's counted trials by repeat, leaving out None and 0.

        The baseline has several trials in a repeat, and gets their geometric mean.
        """
        readings = defaultdict(list)
        for trial in self.counted(cell):
            reading = value(trial)
            if reading:
                readings[trial.request.repeat].append(reading)
        return {repeat: geometric_mean(values) for repeat, values in readings.items()}

    def seconds(self, cell: Cell) -> dict[int, float]:
        """Return a cell's seconds per model, by repeat.

        For uneven models they are scaled to agree with the total seconds ÷ the total models.
        """
        seconds = self.by_repeat(cell, lambda trial: trial.seconds_per_model)
        if self._needs_totals(cell):
            return _scaled_to_mean(seconds, self._overall_seconds(cell))
        return seconds

    def boosts(self, cell: Cell, baseline: Cell) -> dict[int, float]:
        """Return, by repeat, how many times as fast a cell was as the baseline at that time.

        For uneven models they are scaled to agree with the two cells' overall rates.
        """

        def boost(trial: Trial) -> float | None:
            baseline_seconds = self.at_time_of(trial, baseline, lambda base: base.seconds_per_model)
            return baseline_seconds / trial.seconds_per_model if baseline_seconds else None

        boosts = self.by_repeat(cell, boost)
        if boosts and self._needs_totals(baseline) and self.counted(cell) == self.completed(cell):
            overall_boost = self._overall_seconds(baseline) / self._overall_seconds(cell)
            return _scaled_to_mean(boosts, overall_boost)
        return boosts

    def scores(self, cell: Cell) -> dict[int, float]:
        """Return the score of each of a cell's models, by its index."""
        workers = (worker for trial in self.completed(cell) for worker in trial.workers)
        models = (model for worker in workers for model in worker.models)
        return {model.index: model.score for model in models if model.score is not None}

    def uneven_latencies(self, cell: Cell) -> list[float]:
        """Return the seconds of a cell's models if they differ widely, and otherwise nothing."""
        if cell not in self._uneven:
            by_trial = [
                [model.seconds for worker in trial.workers for model in worker.models]
                for trial in self.completed(cell)
            ]
            self._uneven[cell] = list(chain(*by_trial)) if _are_uneven(by_trial) else []
        return self._uneven[cell]

    def _needs_totals(self, cell: Cell) -> bool:
        """Whether the repeats sample uneven work, whose long models a mean of logs would lose.

        If so, the cell's figure must come from its total seconds ÷ its total models. `first_index`
        is above 0 where a trial went on to new models, and did not train the first ones again.
        """
        trials = self.completed(cell)
        repeats_train_other_models = any(trial.request.first_index for trial in trials)
        if not repeats_train_other_models or not self.uneven_latencies(cell):
            return False
        return trials == self.counted(cell)

    def _overall_seconds(self, cell: Cell) -> float:
        """Return all of a cell's seconds ÷ all of its models."""
        trials = self.completed(cell)
        models = [sum(worker.finished for worker in trial.workers) for trial in trials]
        return fmean([trial.seconds_per_model for trial in trials], models)

    def at_time_of(
        self, trial: Trial, baseline: Cell, value: Callable[[Trial], float | None]
    ) -> float | None:
        """Return what `value` would have been for the baseline at the time of another trial.

        It is interpolated on logs between the baseline's trials on either side, which cancels a
        slow drift. Return None if the baseline failed, or neither of those trials has the value.
        """
        if self.fatal_trial(baseline):
            return None
        if trial.cell == baseline and trial.request.kind == "layout":
            return value(trial)

        readings = []
        for neighbour in self._neighbours_in_time(trial, baseline):
            reading = value(neighbour)
            if reading:
                readings.append((neighbour.timestamp, reading))
        if not readings:
            return None

        start, before = readings[0]
        end, after = readings[-1]
        if start >= end:  # There is only one reading, or the clock went back.
            return before
        share = min(1, max(0, (trial.timestamp - start) / (end - start)))
        return float(before * (after / before) ** share)

    def _neighbours_in_time(self, trial: Trial, baseline: Cell) -> list[Trial]:
        """Return the baseline's trials just before and just after a trial, where it has them."""
        trials = self.trials_of(baseline)
        place = bisect(
            trials,
            (trial.invocation, trial.timestamp),
            key=lambda other: (other.invocation, other.timestamp),
        )
        neighbours = trials[max(0, place - 1) : place + 1]
        # Hours may lie between two invocations, so they are paired only as a last resort.
        same_invocation = [other for other in neighbours if other.invocation == trial.invocation]
        return same_invocation or neighbours


def peak_memory_of(trials: Iterable[Trial]) -> int | None:
    """Return the workers' highest memory in any of the trials, or None if it was never read."""
    return max((trial.memory.peak_bytes for trial in trials if trial.memory), default=None)


def _are_uneven(by_trial: list[list[float]]) -> bool:
    """Whether the models themselves differ widely, given their seconds in each trial."""
    # Where the models of each trial agree with each other, it is the machine that varies.
    ratios = [max(times) / min(times) for times in by_trial if len(times) > 1 and min(times) > 0]
    if ratios and max(ratios) < 1 + UNEVEN_SPREAD:
        return False

    seconds = list(chain(*by_trial))
    if not seconds:
        return False
    mean = fmean(seconds)
    variance = fmean((value - mean) ** 2 for value in seconds)
    return variance > (UNEVEN_SPREAD * mean) ** 2


def _scaled_to_mean(values: dict[int, float], mean: float) -> dict[int, float]:
    """Scale values to have this geometric mean. Their spread, and so the interval, stays."""
    factor = mean / geometric_mean(values.values())
    return {repeat: value * factor for repeat, value in values.items()}
