"""The order of a full grid's trials.

A grid is the layouts (workers × threads) to time for each variant (a choice of data size and
parameters). A trial times one of them for a few seconds, its window, and a repeat is one trial of
each. An ordinary trial has the kind "layout". A fatal one failed or was skipped, and a "cut" one
was stopped for being slow.

A boost is a layout's speed ÷ that of the baseline layout, and efficiency is the boost ÷ the CPUs
used. A machine's speed drifts over time, so each trial is paired with the baseline trials on either
side. Controls time one model beside different neighbours.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

from throughput.analysis.repeats import max_repeats, repeats_due, repeats_left
from throughput.analysis.results import GOOD_EFFICIENCY, Row
from throughput.analysis.summary import cases
from throughput.analysis.trial_log import TrialLog
from throughput.analysis.verdict import POOR_EFFICIENCY, needs_controls
from throughput.benchmark.bandwidth_trials import BandwidthTrials
from throughput.benchmark.requests import control_requests, layout_request, skip_reason
from throughput.benchmark.trial_loop import Step
from throughput.benchmark.windows import expected_wall_seconds, shortened
from throughput.records.experiment import Grid
from throughput.records.layout import ONE_GPU, Cell, Layout
from throughput.records.machine import Machine
from throughput.records.trial import CONTROLS, MIN_SECONDS_BEFORE_CUT, Request, Trial
from throughput.stats import MIN_REPEATS_FOR_INTERVAL
from throughput.workloads.base import GpuProblems

# On a shared machine, a baseline says little about a trial that is further from it than this.
PAIRING_SECONDS = 12
# After this long, a provisional table is shown even though some layouts have had no trial.
FIRST_TABLE_SECONDS = 12
CONTROL_ROUNDS = 3
LOADED_ROUNDS = 2
# A control and its share of the probes take about this many of the baseline's trials.
_CONTROL_COST = 1.5
_GPU_START_SECONDS = 1.5
# What a trial is taken to cost beyond its window, until one has been timed.
_OVERHEAD_SECONDS = 0.5


@dataclass(frozen=True)
class GridPolicy:
    """Decides the trials of `grid`: repeats of every layout, shuffled, between baseline trials.

    A cell is one layout of one variant, and a variant is given by its position in the grid. Trials
    of memory bandwidth are added, and so are controls, which show why a cell scales poorly.
    `invocation` counts the earlier commands that wrote to the run.
    """

    grid: Grid
    machine: Machine
    log: TrialLog
    invocation: int = 0
    gpu_problems: GpuProblems = GpuProblems()  # noqa: RUF009 (it is immutable)
    # Each cell's number of repeats, and the cells that need controls, as last worked out.
    # They are kept for the estimate of the time left.
    _due: dict[Cell, int] = field(default_factory=dict)
    _needing_controls: set[Cell] = field(default_factory=set)

    def steps(self) -> Iterator[Step]:
        """Yield each repeat of each variant in turn, and then whatever is still outstanding."""
        variants = range(len(self.grid.variants))
        for repeat in range(max_repeats(self.grid.measure)):
            for variant in variants:
                if repeat >= self._most_repeats_due(variant):
                    continue
                yield from self._steps_of_repeat(variant, repeat)
                # With one variant, the next repeat's first baseline closes this one.
                if len(variants) > 1 or self._most_repeats_due(variant) <= repeat + 1:
                    yield from self._closing_baseline(variant, repeat)
                # On a shared VM, other tenants use memory bandwidth too, so a loss may last only
                # seconds. Controls therefore follow straight after a repeat that shows one.
                if not self._resumed_past(repeat):
                    yield from self._control_steps(
                        variant, rounds=repeat + 1, poor_in_repeat=repeat
                    )

        yield from self._outstanding_steps()
        # When a leader fails late, those that had lost to it are owed the repeats they missed.
        while any(repeats_left(self.log, self.grid).values()):
            yield from self._outstanding_steps()

    def _outstanding_steps(self) -> Iterator[Step]:
        """Yield the repeats, bandwidth trials and controls that each variant still lacks."""
        for variant in range(len(self.grid.variants)):
            for repeat in range(self._most_repeats_due(variant)):
                yield from self._steps_of_repeat(variant, repeat)
            yield from self._closing_baseline(variant, self._last_repeat(variant))

            if self.log.trials:
                yield from self._bandwidth.after_baseline(variant)
            # Bandwidth trials can only come straight after a trial of the baseline.
            while self._bandwidth.is_due(variant):
                yield Step(self._request(self.grid.baseline(variant), self._last_repeat(variant)))
                yield from self._bandwidth.after_baseline(variant)

            for rounds in range(1, CONTROL_ROUNDS + 1):
                yield from self._control_steps(variant, rounds)

    def title(self, step: Step) -> str:
        return step.title(self.grid)

    def tables_due(self, seconds_spent: float) -> int:
        """Return which provisional table can be shown now: 1 soon, 2 once it has every row, or 0.

        Each waits for a baseline, since a boost over only the one before it would hold any drift.
        """
        ends_on_baseline = self.log.trials[-1:] == self.log.trials_of(self.grid.baseline(0))[-1:]
        if not ends_on_baseline:
            return 0

        has_trial = [bool(self.log.trials_of(cell)) for cell in self.grid.cells_of(0)]
        if all(has_trial):
            return 2
        if sum(has_trial) > 1 and seconds_spent > FIRST_TABLE_SECONDS:
            return 1
        return 0

    def likely_layouts(self) -> list[Layout]:
        """Return the layouts that a host should get ready for, starting with the first to run."""
        skipped = {skip.cell for skip in self.known_skips}
        return [cell.layout for cell in self.grid.cells if cell not in skipped]

    def seconds_left(self) -> float:
        """Estimate the time of the trials that are known to be due, and at least that of one."""
        measure = self.grid.measure
        usual_repeats = measure.repeats
        if measure.precision:  # Most layouts then stop as soon as they have an interval.
            usual_repeats = min(measure.repeats, MIN_REPEATS_FOR_INTERVAL)
        due = dict.fromkeys(self.grid.cells, usual_repeats) | self._due
        due |= {skip.cell: 0 for skip in self.known_skips}

        variants = range(len(self.grid.variants))
        total = sum(self._variant_seconds_left(variant, due) for variant in variants)
        baseline_seconds = self._trial_seconds(self.grid.baseline(0))
        total += self._bandwidth.seconds_left(baseline_seconds)
        for cell in self._needing_controls:
            controls_done = sum(len(self.log.trials_of(cell, kind)) for kind in CONTROLS)
            controls_left = max(0, CONTROL_ROUNDS * len(CONTROLS) - controls_done)
            total += controls_left * baseline_seconds * _CONTROL_COST
        return max(total, baseline_seconds)

    def _variant_seconds_left(self, variant: int, due: dict[Cell, int]) -> float:
        """Estimate the time of a variant's remaining repeats. `due` has each cell's total."""
        baseline = self.grid.baseline(variant)
        trials_left = {
            cell: len(set(range(due[cell])) - self.log.repeats_done(cell))
            for cell in self.grid.cells_of(variant)
        }
        repeats = trials_left.pop(baseline)
        other_seconds = sum(
            count * self._trial_seconds(cell) for cell, count in trials_left.items() if count
        )
        # A baseline begins each repeat, comes again in a long one, and ends the last.
        closing_trials = 1 if other_seconds else 0
        baseline_trials = max(
            repeats + closing_trials, other_seconds / PAIRING_SECONDS + repeats / 2
        )
        return other_seconds + baseline_trials * self._trial_seconds(baseline)

    def _trial_seconds(self, cell: Cell) -> float:
        """Estimate the whole time of a cell's next trial, from its earlier ones or a baseline's."""
        earlier = [trial for trial in self.log.trials_of(cell) if not trial.fatal]
        if len(earlier) > 1:  # The first is left out, since it warms up for longer.
            return fmean(trial.wall_seconds for trial in earlier[1:])
        if earlier and earlier[0].status == "cut":
            return earlier[0].wall_seconds

        similar_trials = (
            earlier
            or self.log.completed(self.grid.baseline(cell.variant))
            or self.log.completed(self.grid.baseline(0))
        )
        if not similar_trials:
            return self.grid.measure.seconds + _OVERHEAD_SECONDS
        similar = similar_trials[0]
        # A GPU, or a program with its own pool, is taken to need as long as the similar trial.
        if cell.layout.gpus or self.grid.measure.models_per_run:
            gpu_start_seconds = 0 if earlier else _GPU_START_SECONDS * cell.layout.gpus
            return similar.wall_seconds + gpu_start_seconds

        latency = max(1 / worker.rate for worker in similar.workers)
        # The cell's own trial already shows how much sharing CPUs slows a model.
        crowding = 1 if earlier else max(1, cell.layout.cpus / self.machine.usable_cpus)
        request = self._request(cell, repeat=0)
        if crowding > 1 and cell.layout.threads > 1 and request.cutoff:
            # Its threads will probably spin against each other until it is cut short, once.
            # That one trial's time is spread over the repeats that the caller counts.
            cut_seconds = cell.layout.workers * request.cutoff.warm_up_seconds_per_model
            return max(MIN_SECONDS_BEFORE_CUT, cut_seconds) / MIN_REPEATS_FOR_INTERVAL
        return expected_wall_seconds(request, similar, crowding * latency)

    @cached_property
    def known_skips(self) -> list[Trial]:
        """A skipped trial for each cell that was known not to fit when this was first read."""
        skips = (self._skip_step(cell) for cell in self.grid.cells)
        return [skip.skipped_trial() for skip in skips if skip]

    def _steps_of_repeat(self, variant: int, repeat: int) -> Iterator[Step]:
        """Yield the trials that one repeat still lacks: the baseline, then the rest shuffled."""
        baseline = self.grid.baseline(variant)
        due = self._update_due(variant)
        others = [cell for cell in due if cell != baseline]
        # The seed is fixed, so that a resumed run has the same order.
        random.Random(f"{variant} {repeat}").shuffle(others)
        if repeat == 0:  # The other GPU layouts' memory is estimated from this one's.
            others.sort(key=lambda cell: cell.layout != ONE_GPU)

        for cell in (baseline, *others):
            if repeat >= due[cell] or repeat in self.log.repeats_done(cell):
                continue
            skip = self._skip_step(cell) if repeat == 0 else None
            if skip:
                yield skip
                continue
            if cell != baseline and self._baseline_is_stale(baseline):
                yield Step(self._request(baseline, repeat))
            yield Step(self._request(cell, repeat))
            if cell == baseline and repeat > 0:
                yield from self._bandwidth.after_baseline(variant)
                due = self._update_due(variant)  # The last repeat's trials now have both baselines.

    def _update_due(self, variant: int) -> dict[Cell, int]:
        """Work out, remember and return how many repeats each of a variant's cells gets."""
        due = repeats_due(self.log, self.grid, variant)
        self._due.update(due)
        return due

    def _most_repeats_due(self, variant: int) -> int:
        """Return the most repeats that any of a variant's cells gets, by the trials so far."""
        return max(self._update_due(variant).values())

    def _last_repeat(self, variant: int) -> int:
        """Return the number of the latest repeat that a variant has begun, or 0."""
        return max(self.log.repeats_done(self.grid.baseline(variant)), default=0)

    @property
    def _bandwidth(self) -> BandwidthTrials:
        """The planner of the trials that show whether memory bandwidth is a limit."""
        # A doubtful trial beside a memory load gets this many rounds, one in each later repeat.
        rounds = max(1, min(LOADED_ROUNDS, self.grid.measure.repeats - 1))
        return BandwidthTrials(self.grid, self.machine, self.log, rounds)

    def _closing_baseline(self, variant: int, repeat: int) -> Iterator[Step]:
        """Yield a baseline trial if one is needed for every timed trial to lie between two."""
        baseline = self.grid.baseline(variant)
        has_unpaired_trial = any(
            trial.cell.variant == variant
            and trial.status in ("ok", "cut")
            and trial.invocation == self.invocation
            and trial.request.kind == "layout"
            for trial in self._trials_since(baseline)
        )
        if has_unpaired_trial and not self.log.fatal_trial(baseline):
            yield Step(self._request(baseline, repeat))

    def _control_steps(
        self, variant: int, rounds: int, poor_in_repeat: int | None = None
    ) -> Iterator[Step]:
        """Yield a round of controls for each cell that needs them and has had under `rounds`.

        With `poor_in_repeat`, only cells that scaled poorly in the repeat of that number get one.
        """
        measure = self.grid.measure
        if measure.models_per_run:
            return  # A program's own pool has no worker that could be given other neighbours.

        # A case is the figures of one measured cell, with what is needed to judge them.
        _, measured = cases(self.log, self.grid, self.machine, variant)
        needing = {cell: case.row for cell, case in measured.items() if needs_controls(case)}
        self._needing_controls.difference_update(measured)
        self._needing_controls.update(needing)

        repeat = self._last_repeat(variant)
        for cell, row in needing.items():
            if poor_in_repeat is not None and not self._scaled_poorly_in(poor_in_repeat, cell, row):
                continue
            controls = [trial for kind in CONTROLS for trial in self.log.trials_of(cell, kind)]
            rounds_begun = len({trial.request.repeat for trial in controls})
            rounds_done = row.controls.rounds if row.controls else 0
            # A round that was interrupted or that failed is tried again, but not for ever.
            if rounds_done < min(rounds, CONTROL_ROUNDS) and rounds_begun <= CONTROL_ROUNDS:
                yield from self._closing_baseline(variant, repeat)
                request = layout_request(measure, self.machine, self.log, cell, rounds_begun)
                threads = row.effective_threads or 1
                yield from map(Step, control_requests(request, self.machine, threads))

    def _scaled_poorly_in(self, repeat: int, cell: Cell, row: Row) -> bool:
        """Whether a cell's efficiency was low in one repeat. `row` has its figures over all.

        The first repeat has no other to confirm it, so its loss must be a large one.
        """
        boost = self.log.boosts(cell, self.grid.baseline(cell.variant)).get(repeat)
        if not (boost and row.boost and row.efficiency):
            return False
        efficiency = row.efficiency * boost / row.boost
        threshold = POOR_EFFICIENCY if repeat == 0 else GOOD_EFFICIENCY
        return efficiency < threshold

    def _resumed_past(self, repeat: int) -> bool:
        """Whether the log already has a later repeat, as that of a resumed run may."""
        return any(
            trial.request.kind == "layout" and trial.request.repeat > repeat
            for trial in self.log.trials
        )

    def _baseline_is_stale(self, baseline: Cell) -> bool:
        """Whether the baseline's last trial is too long ago to pair the next trial with."""
        if self.log.fatal_trial(baseline):
            return False
        if self.log.trials_of(baseline)[-1].invocation != self.invocation:  # The run was resumed.
            return True

        seconds_since = [
            trial.wall_seconds
            for trial in self._trials_since(baseline)
            if trial.wall_seconds and trial.cell != baseline
        ]
        # Two trials must have passed, or with long models the baseline would take half of the run.
        return len(seconds_since) >= 2 and sum(seconds_since) >= PAIRING_SECONDS

    def _trials_since(self, baseline: Cell) -> list[Trial]:
        """Return the trials after the baseline's last ordinary trial, newest first."""
        trials = []
        for trial in reversed(self.log.trials):
            if trial.cell == baseline and trial.request.kind == "layout":
                break
            trials.append(trial)
        return trials

    def _request(self, cell: Cell, repeat: int) -> Request:
        """Return the request for a cell's trial, with a short window where that is safe."""
        request = layout_request(self.grid.measure, self.machine, self.log, cell, repeat)
        baseline = self.grid.baseline(cell.variant)
        # Windows stay whole if the user set them, or if the models' times differ widely.
        if not self.grid.measure.shortens_windows or self.log.uneven_latencies(baseline):
            return request
        return shortened(request, self.log.completed(baseline), self.machine.usable_cpus)

    def _skip_step(self, cell: Cell) -> Step | None:
        """Return the step that records a cell as skipped, or None if the machine can run it."""
        baseline = self.grid.baseline(cell.variant)
        reason = skip_reason(cell, baseline, self.machine, self.log, self.gpu_problems)
        return Step.skip(cell, reason) if reason else None
