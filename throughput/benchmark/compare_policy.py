"""The order of trials when two experiments are compared: in pairs, until the answer is clear.

Like the other policies it reads only the logs, which the runner adds to between two steps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from msgspec.structs import replace

from throughput.analysis.comparison import judge
from throughput.analysis.timings import key_of, timing_of
from throughput.analysis.trial_log import TrialLog
from throughput.benchmark.requests import layout_request
from throughput.benchmark.skip_reasons import skip_reason
from throughput.benchmark.trial_loop import Step
from throughput.placement import place
from throughput.records.experiment import Experiment
from throughput.records.layout import Cell
from throughput.records.machine import Machine
from throughput.records.trial import Request, Trial

# The verdicts are looked at after these multiples of the first count of pairs. Each look is a
# chance of a false one, so they are few.
MIN_PAIRS, LOOKS = 6, (1, 2, 4, 8)


class Side(NamedTuple):
    experiment: Experiment
    log: TrialLog
    gpu_problem: str | None = None


def shared_cells(*experiments: Experiment) -> list[tuple[Cell, Cell]]:
    a, b = (
        {key_of(each.variants[cell.variant], cell.layout): cell for cell in each.cells}
        for each in experiments
    )
    return [(cell, b[key]) for key, cell in a.items() if key in b]


@dataclass
class ComparePolicy:
    sides: Sequence[Side]
    machine: Machine
    threshold: float
    _pairs_left: int = 1

    def steps(self) -> Iterator[tuple[int, Step]]:
        """Yield each step with the number of the side that it is for."""
        due, done = shared_cells(*(side.experiment for side in self.sides)), 0
        for number, side in enumerate(self.sides):
            shared = {pair[number] for pair in due}
            for cell in side.experiment.cells:
                if cell not in shared:
                    yield number, _skipped(cell, "the other experiment does not have it")
        first = max(MIN_PAIRS, *(side.experiment.measure.repeats for side in self.sides))
        for look in LOOKS:
            self._pairs_left = len(due) * (first * look - done)
            for repeat in range(done, done := first * look):
                for pair in due:
                    yield from self._pair(pair, repeat)
                    self._pairs_left -= 1
            due = self._still_due(due)

    def seconds_left(self) -> float:
        """Estimate the time to the next look. Whether more will follow can't be foreseen."""
        trials = [trial for side in self.sides for trial in side.log.trials if not trial.fatal]
        usual = self.sides[0].experiment.measure.seconds + 1
        return 2 * self._pairs_left * fmean([trial.wall_seconds for trial in trials] or [usual])

    def _pair(self, pair: tuple[Cell, Cell], repeat: int) -> Iterator[tuple[int, Step]]:
        """The two get the same CPUs and models, and take turns to go first, to cancel a drift."""
        requests = [
            layout_request(side.experiment, self.machine, side.log, cell, repeat)
            for side, cell in zip(self.sides, pair, strict=True)
        ]
        shared: dict[str, Any] = {
            "first_index": min(request.first_index for request in requests),
            "slots": place(self.machine, pair[0].layout, repeat // 2),
        }
        for number in (0, 1) if repeat % 2 == 0 else (1, 0):
            (experiment, log, gpu_problem), cell = self.sides[number], pair[number]
            if log.ending(cell):
                continue
            if self.sides[1 - number].log.ending(pair[1 - number]) and repeat:
                continue
            baseline = experiment.baseline(cell.variant)
            if not repeat and (why := skip_reason(cell, baseline, self.machine, log, gpu_problem)):
                yield number, _skipped(cell, why)
                continue
            # A trial that was cut short would give a bound, and no ratio.
            yield number, replace(requests[number], cutoff=None, **shared)

    def _still_due(self, pairs: Sequence[tuple[Cell, Cell]]) -> list[tuple[Cell, Cell]]:
        """Return those that are unclear, with the baselines that their boosts are paired with."""
        unclear = [pair for pair in pairs if self._is_unclear(pair)]
        baselines = {self.sides[0].experiment.baseline(a.variant) for a, _ in unclear}
        return [pair for pair in pairs if pair in unclear or pair[0] in baselines]

    def _is_unclear(self, pair: tuple[Cell, Cell]) -> bool:
        a, b = (
            timing_of(side.log, cell, side.experiment.variants[cell.variant]).seconds
            for side, cell in zip(self.sides, pair, strict=True)
        )
        return bool(a and b) and judge(a, b, None, self.threshold).verdict == "unclear"


def _skipped(cell: Cell, reason: str) -> Trial:
    return Trial(Request("layout", cell, 0, (), 0, 0, 0), "skipped", reason)
