"""The order of trials when two experiments are compared: in pairs, until the answer is clear."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from throughput.analysis.comparison import judge
from throughput.analysis.timings import key_of, timing_of
from throughput.analysis.trial_log import TrialLog
from throughput.benchmark.requests import layout_request, skip_reason, slots_for
from throughput.benchmark.trial_loop import Step
from throughput.records.experiment import Grid
from throughput.records.layout import Cell
from throughput.records.machine import Machine
from throughput.workloads.base import GpuProblems

# The verdicts are looked at after these multiples of the first count of pairs. Each look is a
# chance of a false one, so they are few.
MIN_PAIRS, CHECKPOINTS = 6, (1, 2, 4, 8)


class Side(NamedTuple):
    grid: Grid
    log: TrialLog
    gpu_problems: GpuProblems = GpuProblems()


def shared_cells(*grids: Grid) -> list[tuple[Cell, Cell]]:
    a, b = (
        {key_of(grid.variants[cell.variant], cell.layout): cell for cell in grid.cells}
        for grid in grids
    )
    return [(cell, b[key]) for key, cell in a.items() if key in b]


class ComparePolicy(Struct):
    sides: Sequence[Side]
    machine: Machine
    threshold: float
    _pairs_left: int = 1

    def steps(self) -> Iterator[Step]:
        due, done = shared_cells(*(side.grid for side in self.sides)), 0
        for number, side in enumerate(self.sides):
            shared = {pair[number] for pair in due}
            for cell in side.grid.cells:
                if cell not in shared:
                    yield Step.skip(cell, "the other experiment does not have it", run=number)
        first = max(MIN_PAIRS, *(side.grid.measure.repeats for side in self.sides))
        for look in CHECKPOINTS:
            self._pairs_left = len(due) * (first * look - done)
            for repeat in range(done, first * look):
                for pair in due:
                    yield from self._pair(pair, repeat)
                    self._pairs_left -= 1
            due, done = self._still_due(due), first * look

    def title(self, step: Step) -> str:
        title = self.sides[step.run].grid.title(step.request.cell)
        return f"{title} of {'AB'[step.run]}, pair {step.request.repeat + 1}"

    def seconds_left(self) -> float:
        """Estimate the time to the next look. Whether more will follow can't be foreseen."""
        trials = [trial for side in self.sides for trial in side.log.trials if not trial.fatal]
        usual = self.sides[0].grid.measure.seconds + 1
        return 2 * self._pairs_left * fmean([trial.wall_seconds for trial in trials] or [usual])

    def _pair(self, pair: tuple[Cell, Cell], repeat: int) -> Iterator[Step]:
        """The two get the same CPUs and models, and take turns to go first, to cancel a drift."""
        requests = [
            layout_request(side.grid.measure, self.machine, side.log, cell, repeat)
            for side, cell in zip(self.sides, pair, strict=True)
        ]
        first_index = min(request.first_index for request in requests)
        for number in (0, 1) if repeat % 2 == 0 else (1, 0):
            (grid, log, gpu_problems), cell = self.sides[number], pair[number]
            if log.fatal_trial(cell):
                continue
            if self.sides[1 - number].log.fatal_trial(pair[1 - number]) and repeat:
                continue
            baseline = grid.baseline(cell.variant)
            if not repeat and (why := skip_reason(cell, baseline, self.machine, log, gpu_problems)):
                yield Step.skip(cell, why, run=number)
                continue
            # A trial that was cut short would give a bound, and no ratio.
            slots = slots_for(grid.measure, self.machine, cell.layout, repeat // 2)
            request = replace(requests[number], cutoff=None, first_index=first_index, slots=slots)
            yield Step(request, run=number)

    def _still_due(self, pairs: Sequence[tuple[Cell, Cell]]) -> list[tuple[Cell, Cell]]:
        """Return those that are unclear, with the baselines that their boosts are paired with."""
        unclear = [pair for pair in pairs if self._is_unclear(pair)]
        baselines = {self.sides[0].grid.baseline(a.variant) for a, _ in unclear}
        return [pair for pair in pairs if pair in unclear or pair[0] in baselines]

    def _is_unclear(self, pair: tuple[Cell, Cell]) -> bool:
        a, b = (
            timing_of(side.log, cell, side.grid.variants[cell.variant]).seconds
            for side, cell in zip(self.sides, pair, strict=True)
        )
        return bool(a and b) and judge(a, b, None, self.threshold).verdict == "unclear"
