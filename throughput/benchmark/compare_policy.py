"""The order of trials when two experiments are compared: in pairs, until the answer is clear.

A cell is one layout (workers × threads) of one variant (a choice of data size and parameters). A
trial is a few seconds of timed training at one cell, and is fatal if it failed or was skipped,
which ends that cell. A boost is a cell's speed ÷ that of its variant's baseline. A step's `run` is
0 for A and 1 for B.
"""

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
CHECKPOINTS = (1, 2, 4, 8)
MIN_PAIRS = 6


class Side(NamedTuple):
    """One of the two experiments that are compared, with its trials so far."""

    grid: Grid
    log: TrialLog
    gpu_problems: GpuProblems = GpuProblems()


def shared_cells(*grids: Grid) -> list[tuple[Cell, Cell]]:
    """Return the layouts and variants that two grids share, as (cell in A, cell in B)."""
    cells_of_a, cells_of_b = (
        {key_of(grid.variants[cell.variant], cell.layout): cell for cell in grid.cells}
        for grid in grids
    )
    return [(cell, cells_of_b[key]) for key, cell in cells_of_a.items() if key in cells_of_b]


class ComparePolicy(Struct):
    """Decides the trials of `compare`, which times each layout of A and of B back to back.

    `sides` are A and B. `threshold` is the change in time that counts, as a share.
    """

    sides: Sequence[Side]
    machine: Machine
    threshold: float
    _pairs_left: int = 1

    def steps(self) -> Iterator[Step]:
        """Yield pairs of trials up to each checkpoint, and go on with the layouts still unclear."""
        due = shared_cells(*(side.grid for side in self.sides))
        for number, side in enumerate(self.sides):
            shared = {pair[number] for pair in due}
            for cell in side.grid.cells:
                if cell not in shared:
                    yield Step.skip(cell, "the other experiment does not have it", run=number)

        first_checkpoint = max(MIN_PAIRS, *(side.grid.measure.repeats for side in self.sides))
        repeats_done = 0
        for multiple in CHECKPOINTS:
            checkpoint = first_checkpoint * multiple
            self._pairs_left = len(due) * (checkpoint - repeats_done)
            for repeat in range(repeats_done, checkpoint):
                for pair in due:
                    yield from self._steps_of_pair(pair, repeat)
                    self._pairs_left -= 1
            due = self._still_due(due)
            repeats_done = checkpoint

    def title(self, step: Step) -> str:
        title = self.sides[step.run].grid.title(step.request.cell)
        return f"{title} of {'AB'[step.run]}, pair {step.request.repeat + 1}"

    def seconds_left(self) -> float:
        """Estimate the time to the next checkpoint. Whether more will follow can't be foreseen."""
        trial_seconds = [
            trial.wall_seconds
            for side in self.sides
            for trial in side.log.trials
            if not trial.fatal
        ]
        # Until a trial has been timed, allow a second for its start and its warm-up.
        first_guess = self.sides[0].grid.measure.seconds + 1
        return 2 * self._pairs_left * fmean(trial_seconds or [first_guess])

    def _steps_of_pair(self, pair: tuple[Cell, Cell], repeat: int) -> Iterator[Step]:
        """Yield one trial of a layout for A and one for B, unless either side can't run it.

        The two get the same CPUs and models, and take turns to go first, so that a gradual change
        in the machine's speed favours neither.
        """
        requests = [
            layout_request(side.grid.measure, self.machine, side.log, cell, repeat)
            for side, cell in zip(self.sides, pair, strict=True)
        ]
        first_index = min(request.first_index for request in requests)
        order = (0, 1) if repeat % 2 == 0 else (1, 0)
        for number in order:
            grid, log, gpu_problems = self.sides[number]
            cell = pair[number]
            other = 1 - number
            if log.fatal_trial(cell):
                continue
            if repeat > 0 and self.sides[other].log.fatal_trial(pair[other]):
                continue
            if repeat == 0:
                baseline = grid.baseline(cell.variant)
                reason = skip_reason(cell, baseline, self.machine, log, gpu_problems)
                if reason:
                    yield Step.skip(cell, reason, run=number)
                    continue

            # The workers move to other cores only once A and B have each gone first on these.
            slots = slots_for(grid.measure, self.machine, cell.layout, turn=repeat // 2)
            # A trial that was cut short would give a bound, and no ratio.
            request = replace(requests[number], cutoff=None, first_index=first_index, slots=slots)
            yield Step(request, run=number)

    def _still_due(self, pairs: Sequence[tuple[Cell, Cell]]) -> list[tuple[Cell, Cell]]:
        """Return the pairs whose verdict is unclear, and the baselines that their boosts need."""
        unclear = [pair for pair in pairs if self._is_unclear(pair)]
        baselines = {self.sides[0].grid.baseline(cell_in_a.variant) for cell_in_a, _ in unclear}
        return [pair for pair in pairs if pair in unclear or pair[0] in baselines]

    def _is_unclear(self, pair: tuple[Cell, Cell]) -> bool:
        """Whether both sides timed a layout, and the times don't yet show if it changed."""
        a_seconds, b_seconds = (
            timing_of(side.log, cell, side.grid.variants[cell.variant]).seconds
            for side, cell in zip(self.sides, pair, strict=True)
        )
        if not a_seconds or not b_seconds:
            return False
        # None says that the trials are pairs, so no allowance is made for noise between runs.
        return judge(a_seconds, b_seconds, None, self.threshold).verdict == "unclear"
