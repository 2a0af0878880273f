"""The order of a full grid's trials."""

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
from throughput.records.trial import CONTROLS, Request, Trial
from throughput.stats import MIN_REPEATS_FOR_INTERVAL
from throughput.workloads.base import GpuProblems

# On a shared machine, a baseline says little about a trial that is further from it than this.
PAIRING_SECONDS = 12
FIRST_TABLE_SECONDS = 12
CONTROL_ROUNDS, LOADED_ROUNDS = 3, 2
# A control and its share of the probes take about this many of the baseline's trials.
_CONTROL_COST = 1.5
_GPU_START_SECONDS = 1.5


@dataclass(frozen=True)
class GridPolicy:
    grid: Grid
    machine: Machine
    log: TrialLog
    invocation: int = 0
    gpu_problems: GpuProblems = GpuProblems()  # noqa: RUF009 (it is immutable)
    # As they were last worked out, for the estimate of the time left.
    _due: dict[Cell, int] = field(default_factory=dict)
    _needing_controls: set[Cell] = field(default_factory=set)

    def steps(self) -> Iterator[Step]:
        variants = range(len(self.grid.variants))
        for repeat in range(max_repeats(self.grid.measure)):
            for variant in variants:
                if repeat >= max(self._update_due(variant).values()):
                    continue
                yield from self._repeat(variant, repeat)
                # With one variant, the next repeat's first baseline closes this one.
                if len(variants) > 1 or max(self._update_due(variant).values()) <= repeat + 1:
                    yield from self._close(variant, repeat)
                # On a shared VM, other tenants use memory bandwidth too, so a loss may last only
                # seconds. Controls therefore follow straight after a repeat that shows one.
                if not self._resumed_past(repeat):
                    yield from self._controls(variant, repeat + 1, fresh=repeat)
        yield from self._what_is_owed()
        # When a leader fails late, those that had lost to it are owed the repeats they missed.
        while any(repeats_left(self.log, self.grid).values()):
            yield from self._what_is_owed()

    def _what_is_owed(self) -> Iterator[Step]:
        for variant in range(len(self.grid.variants)):
            for repeat in range(max(self._update_due(variant).values())):
                yield from self._repeat(variant, repeat)
            yield from self._close(variant, self._last_repeat(variant))
            if self.log.trials:
                yield from self._bandwidth.after_baseline(variant)
            while self._bandwidth.is_due(variant):
                yield Step(self._request(self.grid.baseline(variant), self._last_repeat(variant)))
                yield from self._bandwidth.after_baseline(variant)
            for rounds in range(1, CONTROL_ROUNDS + 1):
                yield from self._controls(variant, rounds)

    def title(self, step: Step) -> str:
        return step.title(self.grid)

    def tables_due(self, seconds_spent: float) -> int:
        """Count the provisional tables: a first one soon, and a second once it has every row.

        Each waits for a baseline, since a boost over only the one before it would hold any drift.
        """
        if self.log.trials[-1:] != self.log.of(self.grid.baseline(0))[-1:]:
            return 0
        measured = [bool(self.log.of(cell)) for cell in self.grid.cells_of(0)]
        if all(measured):
            return 2
        return int(sum(measured) > 1 and seconds_spent > FIRST_TABLE_SECONDS)

    def likely_layouts(self) -> list[Layout]:
        """Return the layouts to get ready for, the first one first."""
        skipped = {skip.cell for skip in self.known_skips}
        return [cell.layout for cell in self.grid.cells if cell not in skipped]

    def seconds_left(self) -> float:
        """Estimate the trials that are known to be due."""
        fewest = min(self.grid.measure.repeats, MIN_REPEATS_FOR_INTERVAL)
        usual = fewest if self.grid.measure.precision else self.grid.measure.repeats
        due = dict.fromkeys(self.grid.cells, usual) | self._due
        due |= {skip.cell: 0 for skip in self.known_skips}
        total = sum(
            self._seconds_left_of(variant, due) for variant in range(len(self.grid.variants))
        )
        short_trial = self._trial_seconds(self.grid.baseline(0))
        total += self._bandwidth.seconds_left(short_trial)
        for cell in self._needing_controls:
            done = sum(len(self.log.of(cell, kind)) for kind in CONTROLS)
            total += max(0, CONTROL_ROUNDS * len(CONTROLS) - done) * short_trial * _CONTROL_COST
        return max(total, short_trial)

    def _seconds_left_of(self, variant: int, due: dict[Cell, int]) -> float:
        baseline = self.grid.baseline(variant)
        left = {
            cell: len(set(range(due[cell])) - self.log.repeats_done(cell))
            for cell in self.grid.cells_of(variant)
        }
        repeats = left.pop(baseline)
        others = sum(count * self._trial_seconds(cell) for cell, count in left.items() if count)
        # A baseline begins each repeat, comes again in a long one, and ends the last.
        baselines = max(repeats + bool(others), others / PAIRING_SECONDS + repeats / 2)
        return others + baselines * self._trial_seconds(baseline)

    def _trial_seconds(self, cell: Cell) -> float:
        """Estimate a cell's next trial, from its own or else from its baseline's."""
        baseline = self.grid.baseline(cell.variant)
        own = [trial for trial in self.log.of(cell) if not trial.fatal]
        if own[1:] or (own and own[0].status == "cut"):
            return fmean(trial.wall_seconds for trial in own[1:] or own)
        known = own or self.log.completed(baseline) or self.log.completed(self.grid.baseline(0))
        if not known:
            return self.grid.measure.seconds + 0.5
        if cell.layout.gpus or self.grid.measure.models_per_run:
            return known[0].wall_seconds + (0 if own else _GPU_START_SECONDS * cell.layout.gpus)
        latency = max(1 / worker.rate for worker in known[0].workers)
        crowding = 1 if own else max(1, cell.layout.cpus / self.machine.usable_cpus)
        request = self._request(cell, 0)
        if crowding > 1 and cell.layout.threads > 1 and request.cutoff:
            # Its threads will probably spin against each other until it is cut short, once.
            cut_seconds = cell.layout.workers * request.cutoff.warm_up_seconds_per_model
            return max(3, cut_seconds) / MIN_REPEATS_FOR_INTERVAL
        return expected_wall_seconds(request, known[0], crowding * latency)

    @cached_property
    def known_skips(self) -> list[Trial]:
        """The skips that could be foreseen when this was first asked."""
        return [skip.skipped_trial() for cell in self.grid.cells if (skip := self._skip(cell))]

    def _repeat(self, variant: int, repeat: int) -> Iterator[Step]:
        baseline, due = self.grid.baseline(variant), self._update_due(variant)
        order = [cell for cell in due if cell != baseline]
        random.Random(f"{variant} {repeat}").shuffle(order)
        if repeat == 0:  # The other GPU layouts' memory is estimated from this one's.
            order.sort(key=lambda cell: cell.layout != ONE_GPU)
        for cell in (baseline, *order):
            if repeat >= due[cell] or repeat in self.log.repeats_done(cell):
                continue
            if repeat == 0 and (skip := self._skip(cell)):
                yield skip
                continue
            if cell != baseline and self._baseline_is_stale(baseline):
                yield Step(self._request(baseline, repeat))
            yield Step(self._request(cell, repeat))
            if cell == baseline and repeat:
                yield from self._bandwidth.after_baseline(variant)
                due = self._update_due(variant)  # The last repeat's trials now have both baselines.

    def _update_due(self, variant: int) -> dict[Cell, int]:
        self._due.update(due := repeats_due(self.log, self.grid, variant))
        return due

    def _last_repeat(self, variant: int) -> int:
        return max(self.log.repeats_done(self.grid.baseline(variant)), default=0)

    @property
    def _bandwidth(self) -> BandwidthTrials:
        rounds = max(1, min(LOADED_ROUNDS, self.grid.measure.repeats - 1))
        return BandwidthTrials(self.grid, self.machine, self.log, rounds)

    def _close(self, variant: int, repeat: int) -> Iterator[Step]:
        """End on a baseline, so that every trial lies between two."""
        baseline = self.grid.baseline(variant)
        since = self._since(baseline)
        unpaired = [t for t in since if t.cell.variant == variant and t.status in ("ok", "cut")]
        if not self.log.fatal_trial(baseline) and any(
            t.invocation == self.invocation and t.request.kind == "layout" for t in unpaired
        ):
            yield Step(self._request(baseline, repeat))

    def _controls(self, variant: int, rounds: int, fresh: int | None = None) -> Iterator[Step]:
        """Add a round for each cell that needs controls and has had fewer than `rounds`.

        With `fresh`, the cell's loss must show in the repeat of that number.
        """
        if self.grid.measure.models_per_run:
            return  # A program's own pool has no worker that could be given other neighbours.
        _, found = cases(self.log, self.grid, self.machine, variant)
        needing = {cell: case for cell, case in found.items() if needs_controls(case)}
        self._needing_controls.difference_update(found)
        self._needing_controls.update(needing)
        repeat = self._last_repeat(variant)
        for cell, case in needing.items():
            if fresh is not None and not self._lost_in(fresh, cell, case.row):
                continue
            begun = {t.request.repeat for kind in CONTROLS for t in self.log.of(cell, kind)}
            done = case.row.controls.rounds if case.row.controls else 0
            # A round that was interrupted or that failed is tried again, but not for ever.
            if done < min(rounds, CONTROL_ROUNDS) and len(begun) <= CONTROL_ROUNDS:
                yield from self._close(variant, repeat)
                layout = layout_request(self.grid.measure, self.machine, self.log, cell, len(begun))
                threads = case.row.effective_threads or 1
                yield from map(Step, control_requests(layout, self.machine, threads))

    def _lost_in(self, repeat: int, cell: Cell, row: Row) -> bool:
        """The first repeat has no other to confirm it, so its loss must be a large one."""
        boost = self.log.boosts(cell, self.grid.baseline(cell.variant)).get(repeat)
        if not (boost and row.boost and row.efficiency):
            return False
        return row.efficiency * boost / row.boost < (GOOD_EFFICIENCY if repeat else POOR_EFFICIENCY)

    def _resumed_past(self, repeat: int) -> bool:
        trials = self.log.trials
        return any(t.request.kind == "layout" and t.request.repeat > repeat for t in trials)

    def _baseline_is_stale(self, baseline: Cell) -> bool:
        if self.log.fatal_trial(baseline):
            return False
        since = [
            trial.wall_seconds
            for trial in self._since(baseline)
            if trial.wall_seconds and trial.cell != baseline
        ]
        resumed = self.log.of(baseline)[-1].invocation != self.invocation
        # With long models it would be due after every trial, and take half of the run.
        return resumed or (len(since) >= 2 and sum(since) >= PAIRING_SECONDS)

    def _since(self, baseline: Cell) -> list[Trial]:
        since = []
        for trial in reversed(self.log.trials):
            if trial.cell == baseline and trial.request.kind == "layout":
                break
            since.append(trial)
        return since

    def _request(self, cell: Cell, repeat: int) -> Request:
        request = layout_request(self.grid.measure, self.machine, self.log, cell, repeat)
        baseline = self.grid.baseline(cell.variant)
        if not self.grid.measure.shortens_windows or self.log.uneven_latencies(baseline):
            return request
        return shortened(request, self.log.completed(baseline), self.machine.usable_cpus)

    def _skip(self, cell: Cell) -> Step | None:
        baseline = self.grid.baseline(cell.variant)
        reason = skip_reason(cell, baseline, self.machine, self.log, self.gpu_problems)
        return Step.skip(cell, reason) if reason else None
