"""The order of `tune`'s trials: explore, race, then measure the finalists afresh."""

import math
from collections.abc import Callable, Iterator
from statistics import median_high

from msgspec import Struct
from msgspec.structs import replace

from throughput.analysis.ranking import race_times
from throughput.analysis.trial_log import TrialLog
from throughput.benchmark.bandwidth_trials import BandwidthTrials
from throughput.benchmark.requests import (
    CUTOFF_RATIO,
    USABLE_MEMORY_SHARE,
    cutoff_at,
    layout_request,
    skip_reason,
    workers_that_fit,
)
from throughput.benchmark.trial_loop import Step
from throughput.records.experiment import Grid, Limits
from throughput.records.layout import ONE_GPU, Cell, Layout
from throughput.records.machine import Machine
from throughput.records.trial import Cutoff, Request
from throughput.stats import MIN_REPEATS_FOR_INTERVAL
from throughput.workloads.base import GpuProblems

RACE_SECONDS = 0.3
# After one trial a layout this far behind is out. The margin shrinks with the root of the trials.
MARGIN = 1.3
MAX_RACES, MAX_FINALISTS = 6, 3
# Exploring stops at 60% of the budget. Racing stops at 55%, or sooner if the finals and the causes
# need the time, so a long exploration leaves it none.
EXPLORING_SHARE, RACING_SHARE = 0.6, 0.55


class TunePolicy(Struct, frozen=True):
    grid: Grid
    machine: Machine
    log: TrialLog
    time_left: Callable[[], float]
    gpu_problems: GpuProblems = GpuProblems()
    limits: Limits = Limits()

    def steps(self) -> Iterator[Step]:
        budget = self.time_left()
        yield self._race_trial(self._baseline, warms_up_fully=True)
        yield from self._explore(reserve=(1 - EXPLORING_SHARE) * budget)
        needed = self._seconds_for_finals() + self._seconds_for_causes()
        yield from self._race(reserve=max(needed, (1 - RACING_SHARE) * budget))
        raced = None
        # A finalist that fails leaves the race, and the next fastest then takes its place.
        while raced != race_times(self.log, self.limits):
            raced = race_times(self.log, self.limits)
            yield from self._finals()
            if any(self.log.counted(cell) for cell in raced if cell != self._baseline):
                return

    def title(self, step: Step) -> str:
        return step.title(self.grid)

    def tables_due(self, seconds_spent: float) -> int:
        """There is one provisional table, once each finalist has a trial between two baselines."""
        return int(any(t.request.kind == "layout" and t.request.repeat for t in self.log.trials))

    def likely_layouts(self) -> list[Layout]:
        """Return the layouts to get ready for, the first one first."""
        threads = min(2, self.machine.whole_cpus)
        return [self._baseline.layout, Layout(threads=threads)]

    def seconds_left(self) -> float:
        return max(1, self.time_left())

    @property
    def _baseline(self) -> Cell:
        return self.grid.baseline(0)

    def _explore(self, reserve: float) -> Iterator[Step]:
        """Take a step along each line in turn, and leave a line once it has fallen well behind."""
        lines = [[Cell(layout) for layout in line] for line in self._lines()]
        for position in range(max(map(len, lines), default=0)):
            for line in list(lines):
                if not self.log.of(cell := line[position], "race"):
                    # An answer needs one layout besides the baseline, whatever it costs.
                    answered = len(race_times(self.log, Limits())) > 1
                    if answered and self.time_left() - self._cost(cell) < reserve:
                        return
                    yield self._race_trial(cell)
                if position + 1 == len(line) or self._is_past_its_peak(line, position):
                    lines.remove(line)

    def _lines(self) -> list[list[Layout]]:
        """Return the ways to move away from a full machine, the likeliest winner of each first."""
        machine = self.machine
        cores, cpus = machine.whole_cores, max(1, math.ceil(machine.usable_cpus))
        room = min(
            machine.available_bytes, (self.limits.memory_bytes or math.inf) / USABLE_MEMORY_SHARE
        )
        limited = replace(machine, available_bytes=int(room))
        max_workers = min(cpus, workers_that_fit(self._baseline, limited, self.log))
        top = min(max_workers, cores)
        fewer = [round(top / 1.5**step) for step in range(12)]
        lines = [[Layout(workers) for workers in fewer if workers > 1], [Layout(max_workers)]]
        # When memory is short, the workers that fit share all the CPUs, or all the cores.
        shared = [Layout(max_workers, cpus // max_workers), Layout(top, cores // top)]
        wider = [
            Layout(min(max_workers, cpus // 2**power), 2**power)
            for power in range(1, cpus.bit_length())
        ]
        mixes = [layout for layout in shared if layout.threads > 1]
        mixes += [layout for layout in wider if layout.threads > cpus // max_workers]
        lines.append(mixes)
        if cpus >= 4 * max_workers:
            lines.append([Layout(top, 2)])
        lines[2:2] = self._gpu_lines(cpus)
        if self._baseline.layout.gpus:  # The program needs a GPU.
            lines = [line for line in lines if line and line[0].gpus]
        return [list(dict.fromkeys(line)) for line in lines if line]

    def _gpu_lines(self, cpus: int) -> list[list[Layout]]:
        """Return a line of ever more streams on each card, and one of ever more processes."""
        cards = len(self.machine.gpus.cards)
        if not cards or self.gpu_problems.any_gpu:
            return []
        counts = [count for count in (2, 4, 8) if cards * count <= cpus]
        start = [ONE_GPU, Layout(cards, gpus=cards)]
        processes = [*start, *(Layout(cards * count, gpus=cards) for count in counts)]
        streams = [*start, *(Layout(cards, gpus=cards, streams=count) for count in counts)]
        return [streams, processes]

    def _is_past_its_peak(self, line: list[Cell], position: int) -> bool:
        times = race_times(self.log, self.limits)
        layout, following = line[position].layout, line[position + 1].layout
        if line[position] not in times:  # Fewer workers may yet fit, or work; more on a GPU won't.
            return bool(layout.gpus)
        seconds, leader = times[line[position]], min(times.values())
        before = times.get(line[position - 1], math.inf) if position else math.inf
        if layout.gpus:
            # The line ends at its most models, which at best scale perfectly from here.
            hopeless = seconds * layout.models_at_once / line[-1].layout.models_at_once > leader
            return hopeless or (layout.models_at_once > layout.gpus and seconds > before / 1.1)
        # Could the next layout win, even if it scaled perfectly from the baseline?
        if times.get(self._baseline, 0) / (following.workers * following.threads) > MARGIN * leader:
            return True
        return seconds > MARGIN * leader and seconds > before

    def _race(self, reserve: float) -> Iterator[Step]:
        """Give the next trial to the contender that has had the fewest."""
        while len(contenders := self._contenders()) > 1:
            cell = min(contenders, key=lambda contender: len(self.log.of(contender, "race")))
            tried = len(self.log.of(cell, "race"))
            if tried >= MAX_RACES or self.time_left() - self._cost(cell) < reserve:
                return
            yield self._race_trial(cell)

    def _contenders(self) -> list[Cell]:
        times = race_times(self.log, self.limits)
        leader = min(times.values(), default=0)
        return [
            cell
            for cell, seconds in times.items()
            if seconds <= leader * MARGIN ** (len(self.log.of(cell, "race")) ** -0.5)
            and self.log.of(cell, "race")[-1].status == "ok"
        ]

    def _finals(self) -> Iterator[Step]:
        """Take as many finalists as can have three repeats each, beside the baseline."""
        baseline = self._baseline
        finalists = [cell for cell in self._contenders() if cell != baseline][:MAX_FINALISTS]
        references = [baseline] if baseline in race_times(self.log, Limits()) else []
        for_finals = self.time_left() - self._seconds_for_causes()
        while (
            finalists[1:]
            and MIN_REPEATS_FOR_INTERVAL * self._cost(*references, *finalists) > for_finals
        ):
            finalists.pop()
        if any(cell.layout.gpus and cell.layout != ONE_GPU for cell in finalists):
            # A GPU boost is over one process on one GPU.
            references += {Cell(ONE_GPU)} - {*references, *finalists}
        for repeat in range(self.grid.measure.repeats):
            order = references + (finalists if repeat % 2 else finalists[::-1])
            order = [cell for cell in order if not self.log.fatal_trial(cell)]
            if repeat and self._cost(*order) > self.time_left():
                break
            # The repeats that give an interval come before the causes.
            is_last = repeat + 1 >= min(MIN_REPEATS_FOR_INTERVAL, self.grid.measure.repeats)
            spare_seconds = self.time_left() - self._cost(*order)
            for cell in order:
                yield Step(self._request(cell, repeat))
                if cell == baseline and is_last and spare_seconds > self._bandwidth_seconds():
                    yield from self._bandwidth.after_baseline(0)
            if is_last:
                yield from self._oversubscribe(finalists[0] if finalists else baseline)
        if finalists and self.log.seconds(baseline) and self._cost(baseline) < self.time_left():
            last = max(self.log.seconds(baseline))
            yield Step(self._request(baseline, last))

    def _oversubscribe(self, leader: Cell) -> Iterator[Step]:
        """Let each of the leader's workers take every CPU, as most libraries do by default."""
        cpus, timed = len(self.machine.cpus), self.log.completed(leader)
        cell = Cell(Layout(max(2, leader.layout.workers), cpus))
        baselines = self.log.completed(self._baseline)
        if not timed or not baselines or leader.layout.gpus or cpus == 1:
            return
        if self.log.of(cell) or self.time_left() < self._oversubscribed_seconds():
            return
        if not skip_reason(cell, self._baseline, self.machine, self.log, self.gpu_problems):
            seconds = CUTOFF_RATIO * timed[-1].seconds_per_model
            request = self._request(cell, 0)
            yield Step(replace(request, cutoff=Cutoff(seconds, seconds)))

    @property
    def _bandwidth(self) -> BandwidthTrials:
        """With time for twice what the whole probe takes, it is the whole probe."""
        whole = BandwidthTrials(self.grid, self.machine, self.log, rounds=1)
        needed = 2 * whole.seconds_left(self._cost(self._baseline)) + self._oversubscribed_seconds()
        return whole._replace(only_ends=self.time_left() < needed + self._seconds_for_finals())

    def _bandwidth_seconds(self) -> float:
        return self._bandwidth.seconds_left(self._cost(self._baseline))

    def _oversubscribed_seconds(self) -> float:
        """It is cut short after a few of the baseline's latencies, and not before three seconds."""
        return max(3.5, CUTOFF_RATIO * self._cost(self._baseline) / 2)

    def _seconds_for_causes(self) -> float:
        lean = self._bandwidth._replace(only_ends=True)
        return lean.seconds_left(self._cost(self._baseline)) + self._oversubscribed_seconds()

    def _seconds_for_finals(self) -> float:
        """For the baseline and one finalist, which is taken to cost half as much again."""
        return (2.5 * MIN_REPEATS_FOR_INTERVAL + 1) * self._cost(self._baseline)

    def _request(self, cell: Cell, repeat: int) -> Request:
        return layout_request(self.grid.measure, self.machine, self.log, cell, repeat)

    def _race_trial(self, cell: Cell, warms_up_fully: bool = False) -> Step:
        repeat = len(self.log.of(cell, "race"))
        if reason := skip_reason(cell, self._baseline, self.machine, self.log, self.gpu_problems):
            return Step.skip(cell, reason, "race")
        request = self._request(cell, repeat)
        cutoff = None
        may_cut = self.grid.measure.cut_short and not cell.layout.gpus
        if may_cut and (baselines := self.log.completed(self._baseline, "race")):
            cutoff = cutoff_at(
                2 * min(race_times(self.log, self.limits).values(), default=math.inf), baselines
            )
        once = not warms_up_fully
        return Step(
            replace(request, kind="race", seconds=RACE_SECONDS, cutoff=cutoff, warms_up_once=once)
        )

    def _cost(self, *cells: Cell) -> float:
        """Return what a trial of each should take: as its last did, or as trials usually do."""
        usual = median_high([t.wall_seconds for t in self.log.trials if t.wall_seconds] or [0])
        lasts = [(self.log.of(cell) or self.log.of(cell, "race"))[-1:] for cell in cells]
        return sum(last[0].wall_seconds if last else usual for last in lasts)
