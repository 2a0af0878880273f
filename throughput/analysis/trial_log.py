"""A run's trials, indexed by what they measured, and paired with each other in time."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from statistics import fmean, geometric_mean

from throughput.records.layout import Cell, Layout
from throughput.records.trial import Kind, Trial

# Models are uneven if their times' standard deviation is over this share of their mean.
UNEVEN_SPREAD = 0.5


class TrialLog:
    """With the `baseline` layout, it knows which trials a failed baseline left without a pair."""

    def __init__(self, trials: Iterable[Trial] = (), baseline: Layout | None = None) -> None:
        self._baseline = baseline
        self.trials: list[Trial] = []
        self._index: dict[tuple[Cell, Kind], list[Trial]] = defaultdict(list)
        self._uneven: dict[Cell, list[float]] = {}
        for trial in trials:
            self.add(trial)

    def add(self, trial: Trial) -> None:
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
        """Drop a failure. If it was a baseline's, drop what was measured after it too."""
        first = next(index for index, trial in enumerate(self.trials) if trial is failed)
        later = self.trials[first + 1 :]
        if failed.cell.layout == self._baseline:
            later = [trial for trial in later if trial.cell.variant != failed.cell.variant]
        self.trials[first:] = later
        self._uneven.clear()
        self._index.clear()
        for trial in self.trials:
            self._index[trial.cell, trial.request.kind].append(trial)

    def of(self, cell: Cell, kind: Kind = "layout") -> list[Trial]:
        return self._index.get((cell, kind), [])

    def completed(self, cell: Cell, kind: Kind = "layout") -> list[Trial]:
        """Return the trials that ran to the end of their window."""
        return [trial for trial in self.of(cell, kind) if trial.status == "ok"]

    def completed_or_raced(self, cell: Cell) -> list[Trial]:
        return self.completed(cell) + self.completed(cell, "race")

    def fatal_trial(self, cell: Cell) -> Trial | None:
        """Return the failure or the skip that ended a cell's measurement, if one did."""
        trials = self.of(cell)
        return trials[-1] if trials and trials[-1].fatal else None

    def counted(self, cell: Cell) -> list[Trial]:
        """Return the trials that make a cell's figures: all but a passing stall.

        A trial that was cut short is a stall if most others were whole, and far from being cut.
        """
        trials, whole = self.of(cell), self.completed(cell)
        cuts = [trial.seconds_per_model for trial in trials if trial.status == "cut"]
        stalled = 0 < len(cuts) < len(whole) and all(
            2 * t.seconds_per_model < min(cuts) for t in whole
        )
        return [] if self.fatal_trial(cell) else whole if stalled else trials

    def repeats_done(self, cell: Cell) -> set[int]:
        return {trial.request.repeat for trial in self.of(cell)}

    def by_repeat(self, cell: Cell, value: Callable[[Trial], float | None]) -> dict[int, float]:
        """Return one value for each repeat. The baseline has several trials in one."""
        values = defaultdict(list)
        for trial in self.counted(cell):
            if found := value(trial):
                values[trial.request.repeat].append(found)
        return {repeat: geometric_mean(found) for repeat, found in values.items()}

    def seconds(self, cell: Cell) -> dict[int, float]:
        seconds = self.by_repeat(cell, lambda trial: trial.seconds_per_model)
        return (
            _centred(seconds, self._overall_seconds(cell)) if self._needs_totals(cell) else seconds
        )

    def boosts(self, cell: Cell, baseline: Cell) -> dict[int, float]:
        def boost(trial: Trial) -> float | None:
            base = self.at_time_of(trial, baseline, lambda other: other.seconds_per_model)
            return base and base / trial.seconds_per_model

        boosts = self.by_repeat(cell, boost)
        if boosts and self._needs_totals(baseline) and self.counted(cell) == self.completed(cell):
            return _centred(boosts, self._overall_seconds(baseline) / self._overall_seconds(cell))
        return boosts

    def scores(self, cell: Cell) -> dict[int, float]:
        """Return the score of each of a cell's models, by its index."""
        workers = (worker for trial in self.completed(cell) for worker in trial.workers)
        return {m.index: m.score for w in workers for m in w.models if m.score is not None}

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
        """Whether the repeats sample uneven work, whose long models a mean of logs would lose."""
        trials = self.completed(cell)
        sampled = any(trial.request.first_index for trial in trials)
        return sampled and bool(self.uneven_latencies(cell)) and trials == self.counted(cell)

    def _overall_seconds(self, cell: Cell) -> float:
        """Return all of a cell's seconds ÷ all of its models."""
        trials = self.completed(cell)
        models = [sum(worker.finished for worker in trial.workers) for trial in trials]
        return fmean([trial.seconds_per_model for trial in trials], models)

    def at_time_of(
        self, trial: Trial, baseline: Cell, value: Callable[[Trial], float | None]
    ) -> float | None:
        """Interpolate between the baseline's trials on either side, which cancels a slow drift."""
        if self.fatal_trial(baseline):
            return None
        if trial.cell == baseline and trial.request.kind == "layout":
            return value(trial)
        # Hours may lie between two invocations, so they are paired only as a last resort.
        trials = self.of(baseline)
        place = bisect(
            trials,
            (trial.invocation, trial.timestamp),
            key=lambda other: (other.invocation, other.timestamp),
        )
        around = trials[max(0, place - 1) : place + 1]
        around = [other for other in around if other.invocation == trial.invocation] or around
        known = [(other.timestamp, found) for other in around if (found := value(other))]
        if len(known) < 2 or known[0][0] >= known[1][0]:
            return known[0][1] if known else None
        (start, before), (end, after) = known
        return float(
            before * (after / before) ** min(1, max(0, (trial.timestamp - start) / (end - start)))
        )


def _are_uneven(by_trial: list[list[float]]) -> bool:
    # Where the models of each trial agree with each other, it is the machine that varies.
    ratios = [max(own) / min(own) for own in by_trial if len(own) > 1 and min(own) > 0]
    if ratios and max(ratios) < 1 + UNEVEN_SPREAD:
        return False
    seconds = list(chain(*by_trial)) or [0]
    mean = fmean(seconds)
    return fmean((value - mean) ** 2 for value in seconds) > (UNEVEN_SPREAD * mean) ** 2


def _centred(values: dict[int, float], mean: float) -> dict[int, float]:
    """Scale values to have this geometric mean. Their spread, and so the interval, stays."""
    factor = mean / geometric_mean(values.values())
    return {repeat: value * factor for repeat, value in values.items()}
