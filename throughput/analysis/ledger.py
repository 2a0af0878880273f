"""A run's trials, indexed by what they measured, and paired with each other in time."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import geometric_mean

from throughput.records.layout import Cell
from throughput.records.trial import Kind, Trial


class Ledger:
    def __init__(self, trials: Iterable[Trial] = ()) -> None:
        self.trials: list[Trial] = []
        self._index: dict[tuple[Cell, Kind], list[Trial]] = defaultdict(list)
        for trial in trials:
            self.add(trial)

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self._index[trial.cell, trial.request.kind].append(trial)

    def of(self, cell: Cell, kind: Kind = "layout") -> list[Trial]:
        return self._index.get((cell, kind), [])

    def whole(self, cell: Cell, kind: Kind = "layout") -> list[Trial]:
        """Return the trials that ran to the end of their window."""
        return [trial for trial in self.of(cell, kind) if trial.status == "ok"]

    def ending(self, cell: Cell) -> Trial | None:
        """Return the failure or the skip that ended a cell's measurement, if one did."""
        trials = self.of(cell)
        return trials[-1] if trials and trials[-1].fatal else None

    def counted(self, cell: Cell) -> list[Trial]:
        """Return the trials that make a cell's figures: all but a passing stall.

        A trial that was cut short is a stall if most others were whole, and far from being cut.
        """
        trials, whole = self.of(cell), self.whole(cell)
        cuts = [trial.seconds_per_model for trial in trials if trial.status == "cut"]
        stalled = 0 < len(cuts) < len(whole) and all(
            2 * t.seconds_per_model < min(cuts) for t in whole
        )
        return [] if self.ending(cell) else whole if stalled else trials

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
        return self.by_repeat(cell, lambda trial: trial.seconds_per_model)

    def boosts(self, cell: Cell, baseline: Cell) -> dict[int, float]:
        def boost(trial: Trial) -> float | None:
            base = self.at_time_of(trial, baseline, lambda other: other.seconds_per_model)
            return base and base / trial.seconds_per_model

        return self.by_repeat(cell, boost)

    def at_time_of(
        self, trial: Trial, baseline: Cell, value: Callable[[Trial], float | None]
    ) -> float | None:
        """Interpolate between the baseline's trials on either side, which cancels a slow drift."""
        if self.ending(baseline):
            return None
        if trial.cell == baseline and trial.request.kind == "layout":
            return value(trial)
        # Hours may lie between two sittings, so they are paired only as a last resort.
        trials = self.of(baseline)
        place = bisect(trials, (trial.sitting, trial.at), key=lambda each: (each.sitting, each.at))
        around = trials[max(0, place - 1) : place + 1]
        around = [each for each in around if each.sitting == trial.sitting] or around
        known = [(each.at, found) for each in around if (found := value(each))]
        if len(known) < 2 or known[0][0] >= known[1][0]:
            return known[0][1] if known else None
        (start, before), (end, after) = known
        return float(
            before * (after / before) ** min(1, max(0, (trial.at - start) / (end - start)))
        )
