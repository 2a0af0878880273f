"""The order of `tune`'s trials: explore, race, then measure the finalists afresh.

A trial times one cell, which here is just a layout: workers × threads, on any GPUs. Streams are the
models that one GPU process trains at once. A boost is a layout's speed ÷ that of the baseline
layout. A tuning has only one variant of the work, whose number is 0.

Exploring and racing make short trials of the kind "race", and the finals make full ones of the kind
"layout". `race_times` gives each raced cell's seconds per model, fastest first, without those that
failed or broke the user's limits on memory and latency. An empty `Limits()` sets none.
"""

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
MAX_RACES = 6
MAX_FINALISTS = 3
# Exploring stops at 60% of the budget. Racing stops at 55%, or sooner if the finals and the causes
# need the time, so a long exploration leaves it none.
EXPLORING_SHARE = 0.6
RACING_SHARE = 0.55
# A race's trial is cut short once it is this many times slower than the leader.
_RACE_CUTOFF_RATIO = 2
# More models at once on a GPU must be this many times as fast, or no more are tried.
_MIN_GPU_GAIN = 1.1


class TunePolicy(Struct, frozen=True):
    """Decides the trials of `tune`, which looks for the best layout within a time budget.

    Short trials explore plausible layouts and race the best of them. The finalists are then
    measured afresh, and only those trials are quoted. Any time that is left goes to the causes of
    poor scaling: memory bandwidth and oversubscription. `time_left` returns the seconds to go.
    """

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

        seconds_after_race = self._seconds_for_finals() + self._seconds_for_causes()
        yield from self._race(reserve=max(seconds_after_race, (1 - RACING_SHARE) * budget))

        # A finalist that fails leaves the standings, and the next fastest then takes its place.
        standings = None
        while standings != race_times(self.log, self.limits):
            standings = race_times(self.log, self.limits)
            yield from self._finals()
            # One finalist with a result is an answer.
            if any(self.log.counted(cell) for cell in standings if cell != self._baseline):
                return

    def title(self, step: Step) -> str:
        return step.title(self.grid)

    def tables_due(self, seconds_spent: float) -> int:
        """Return 1 if the only provisional table can be shown, and otherwise 0.

        It waits for the finals' second repeat, when each finalist has a trial between baselines.
        """
        requests = (trial.request for trial in self.log.trials)
        return int(any(request.kind == "layout" and request.repeat > 0 for request in requests))

    def likely_layouts(self) -> list[Layout]:
        """Return the layouts that a host should get ready for, starting with the first to run."""
        # The layouts are chosen as the tuning goes, so one with two threads stands in for them.
        threads = min(2, self.machine.whole_cpus)
        return [self._baseline.layout, Layout(threads=threads)]

    def seconds_left(self) -> float:
        return max(1, self.time_left())

    @property
    def _baseline(self) -> Cell:
        return self.grid.baseline(0)

    def _explore(self, reserve: float) -> Iterator[Step]:
        """Yield a first short trial of each plausible layout, until `reserve` seconds are left.

        The lines of layouts take turns, and a line is dropped once it has fallen well behind.
        """
        lines = [[Cell(layout) for layout in line] for line in self._lines()]
        longest = max(map(len, lines), default=0)
        for position in range(longest):
            for line in list(lines):
                cell = line[position]
                if not self.log.trials_of(cell, "race"):
                    # An answer needs one layout besides the baseline, whatever it costs.
                    has_answer = len(race_times(self.log, Limits())) > 1
                    if has_answer and self.time_left() - self._trial_seconds(cell) < reserve:
                        return
                    yield self._race_trial(cell)
                if position + 1 == len(line) or self._is_past_its_peak(line, position):
                    lines.remove(line)

    def _lines(self) -> list[list[Layout]]:
        """Return the lines to explore. A line is a series of layouts, its likeliest winner first.

        Each moves away from a full machine in one way, such as fewer workers or more threads.
        """
        cores = self.machine.whole_cores
        cpus = max(1, math.ceil(self.machine.usable_cpus))
        max_workers = min(cpus, self._workers_within_memory())
        core_workers = min(max_workers, cores)

        worker_counts = [round(core_workers / 1.5**step) for step in range(12)]
        fewer_workers = [Layout(workers) for workers in worker_counts if workers > 1]

        # When memory is short, the workers that fit share all the CPUs, or all the cores.
        filling = [
            Layout(max_workers, cpus // max_workers),
            Layout(core_workers, cores // core_workers),
        ]
        doubling_threads = [
            Layout(min(max_workers, cpus // 2**power), 2**power)
            for power in range(1, cpus.bit_length())
        ]
        more_threads = [layout for layout in filling if layout.threads > 1]
        more_threads += [
            layout for layout in doubling_threads if layout.threads > cpus // max_workers
        ]

        lines = [fewer_workers, [Layout(max_workers)], *self._gpu_lines(cpus), more_threads]
        if cpus >= 4 * max_workers:  # `more_threads` then starts at four threads or more.
            lines.append([Layout(core_workers, 2)])
        if self._baseline.layout.gpus:  # The program needs a GPU.
            lines = [line for line in lines if line and line[0].gpus]
        return [list(dict.fromkeys(line)) for line in lines if line]

    def _workers_within_memory(self) -> int:
        """Return how many workers fit both in the machine's memory and in the user's limit."""
        # `workers_that_fit` uses only a share of what is available, but the limit may be used up.
        allowed_bytes = (self.limits.memory_bytes or math.inf) / USABLE_MEMORY_SHARE
        available_bytes = int(min(self.machine.available_bytes, allowed_bytes))
        limited_machine = replace(self.machine, available_bytes=available_bytes)
        return workers_that_fit(self._baseline, limited_machine, self.log)

    def _gpu_lines(self, cpus: int) -> list[list[Layout]]:
        """Return a line of ever more streams on each card, and one of ever more processes."""
        cards = len(self.machine.gpus.cards)
        # `any_gpu` is the reason why the workload can't use a GPU at all, if there is one.
        if not cards or self.gpu_problems.any_gpu:
            return []
        counts = [count for count in (2, 4, 8) if cards * count <= cpus]
        start = [ONE_GPU, Layout(cards, gpus=cards)]
        processes = [*start, *(Layout(cards * count, gpus=cards) for count in counts)]
        streams = [*start, *(Layout(cards, gpus=cards, streams=count) for count in counts)]
        return [streams, processes]

    def _is_past_its_peak(self, line: list[Cell], position: int) -> bool:
        """Whether the layouts after `position` in a line can't be expected to beat the leader."""
        times = race_times(self.log, self.limits)
        cell = line[position]
        layout = cell.layout
        if cell not in times:
            # It failed or broke a limit. Fewer workers may yet fit, or work; more on a GPU won't.
            return bool(layout.gpus)

        seconds = times[cell]
        leader_seconds = min(times.values())
        previous_seconds = times.get(line[position - 1], math.inf) if position else math.inf
        if layout.gpus:
            # The line ends at its most models, which at best scale perfectly from here.
            best_case = seconds * layout.models_at_once / line[-1].layout.models_at_once
            shares_cards = layout.models_at_once > layout.gpus
            gained_little = seconds > previous_seconds / _MIN_GPU_GAIN
            return best_case > leader_seconds or (shares_cards and gained_little)

        # At best, the next layout scales perfectly from the baseline.
        next_layout = line[position + 1].layout
        best_case = times.get(self._baseline, 0) / (next_layout.workers * next_layout.threads)
        if best_case > MARGIN * leader_seconds:
            return True
        return seconds > MARGIN * leader_seconds and seconds > previous_seconds

    def _race(self, reserve: float) -> Iterator[Step]:
        """Yield short trials of the contenders, each time of the one that has had the fewest.

        The race ends when one is left, each has had `MAX_RACES`, or `reserve` seconds are left.
        """
        while len(contenders := self._contenders()) > 1:
            cell = min(contenders, key=self._races_run)
            if self._races_run(cell) >= MAX_RACES:
                return
            if self.time_left() - self._trial_seconds(cell) < reserve:
                return
            yield self._race_trial(cell)

    def _races_run(self, cell: Cell) -> int:
        return len(self.log.trials_of(cell, "race"))

    def _contenders(self) -> list[Cell]:
        """Return the cells that are close enough to the leader that they may win, fastest first."""
        times = race_times(self.log, self.limits)
        leader_seconds = min(times.values(), default=0)
        contenders = []
        for cell, seconds in times.items():
            races = self.log.trials_of(cell, "race")
            margin = MARGIN ** (len(races) ** -0.5)
            if seconds <= leader_seconds * margin and races[-1].status == "ok":
                contenders.append(cell)
        return contenders

    def _finals(self) -> Iterator[Step]:
        """Yield full trials of the finalists and the baseline, and the trials of the causes."""
        baseline = self._baseline
        repeats = self.grid.measure.repeats
        references, finalists = self._choose_finalists()
        for repeat in range(repeats):
            # The finalists' order alternates, which cancels a drift in the machine's speed.
            order = references + (finalists if repeat % 2 else finalists[::-1])
            order = [cell for cell in order if not self.log.fatal_trial(cell)]
            if repeat > 0 and self._trial_seconds(*order) > self.time_left():
                break

            # The repeats that give an interval come before the causes.
            causes_may_run = repeat + 1 >= min(MIN_REPEATS_FOR_INTERVAL, repeats)
            spare_seconds = self.time_left() - self._trial_seconds(*order)
            for cell in order:
                yield Step(self._request(cell, repeat))
                if (
                    cell == baseline
                    and causes_may_run
                    and spare_seconds > self._bandwidth_seconds()
                ):
                    yield from self._bandwidth.after_baseline(0)
            if causes_may_run:
                yield from self._oversubscribed_trial(finalists[0] if finalists else baseline)

        # End on a baseline, so that every finalist's trial lies between two.
        baseline_repeats = self.log.seconds(baseline).keys() if finalists else ()
        if baseline_repeats and self._trial_seconds(baseline) < self.time_left():
            yield Step(self._request(baseline, max(baseline_repeats)))

    def _choose_finalists(self) -> tuple[list[Cell], list[Cell]]:
        """Return the cells that boosts are measured against, and the finalists, fastest first.

        There are as many finalists as have time for three repeats each, but the first always stays.
        """
        baseline = self._baseline
        finalists = [cell for cell in self._contenders() if cell != baseline][:MAX_FINALISTS]
        references = [baseline] if baseline in race_times(self.log, Limits()) else []

        available_seconds = self.time_left() - self._seconds_for_causes()
        while len(finalists) > 1:
            repeat_seconds = self._trial_seconds(*references, *finalists)
            if MIN_REPEATS_FOR_INTERVAL * repeat_seconds <= available_seconds:
                break
            finalists.pop()

        # A GPU boost is over one process on one GPU.
        needs_one_gpu = any(cell.layout.gpus and cell.layout != ONE_GPU for cell in finalists)
        if needs_one_gpu and Cell(ONE_GPU) not in references + finalists:
            references.append(Cell(ONE_GPU))
        return references, finalists

    def _oversubscribed_trial(self, leader: Cell) -> Iterator[Step]:
        """Yield one trial in which each of the leader's workers has a thread for every CPU.

        Most libraries do that by default, so the report says what it costs. Nothing is yielded if
        the trial has been made, can't be made, or has no time.
        """
        cpus = len(self.machine.cpus)
        cell = Cell(Layout(max(2, leader.layout.workers), cpus))
        leader_trials = self.log.completed(leader)
        baseline_trials = self.log.completed(self._baseline)
        if not leader_trials or not baseline_trials or leader.layout.gpus or cpus == 1:
            return
        if self.log.trials_of(cell) or self.time_left() < self._oversubscribed_seconds():
            return
        if skip_reason(cell, self._baseline, self.machine, self.log, self.gpu_problems):
            return

        cutoff_seconds = CUTOFF_RATIO * leader_trials[-1].seconds_per_model
        request = self._request(cell, repeat=0)
        yield Step(replace(request, cutoff=Cutoff(cutoff_seconds, cutoff_seconds)))

    @property
    def _bandwidth(self) -> BandwidthTrials:
        """The planner of the trials of memory bandwidth.

        It makes them all if there is twice the time for that, and otherwise only the fewest,
        which is what `only_ends` asks for.
        """
        trials = BandwidthTrials(self.grid, self.machine, self.log, rounds=1)
        seconds_for_all = trials.seconds_left(self._trial_seconds(self._baseline))
        needed = 2 * seconds_for_all + self._oversubscribed_seconds() + self._seconds_for_finals()
        return trials._replace(only_ends=self.time_left() < needed)

    def _bandwidth_seconds(self) -> float:
        """Estimate the time of the trials of memory bandwidth that are still due."""
        return self._bandwidth.seconds_left(self._trial_seconds(self._baseline))

    def _oversubscribed_seconds(self) -> float:
        """Estimate the time of the oversubscribed trial.

        It is cut short after a few of the baseline's latencies, and not before three seconds.
        """
        return max(3.5, CUTOFF_RATIO * self._trial_seconds(self._baseline) / 2)

    def _seconds_for_causes(self) -> float:
        """Estimate the time of the fewest trials that test bandwidth and oversubscription."""
        fewest_trials = self._bandwidth._replace(only_ends=True)
        bandwidth_seconds = fewest_trials.seconds_left(self._trial_seconds(self._baseline))
        return bandwidth_seconds + self._oversubscribed_seconds()

    def _seconds_for_finals(self) -> float:
        """Estimate the shortest finals: repeats of the baseline and one finalist, then a baseline.

        The finalist's trial is taken to last 1.5 times the baseline's, so a repeat costs 2.5.
        """
        return (2.5 * MIN_REPEATS_FOR_INTERVAL + 1) * self._trial_seconds(self._baseline)

    def _request(self, cell: Cell, repeat: int) -> Request:
        return layout_request(self.grid.measure, self.machine, self.log, cell, repeat)

    def _race_trial(self, cell: Cell, warms_up_fully: bool = False) -> Step:
        """Return a short trial of a cell for the race, or a skip if the machine can't run it.

        Its warm-up is one block of models, unless `warms_up_fully`. The baseline's first trial has
        a full one, which shows whether later trials need more than a block.
        """
        reason = skip_reason(cell, self._baseline, self.machine, self.log, self.gpu_problems)
        if reason:
            return Step.skip(cell, reason, "race")

        request = self._request(cell, repeat=self._races_run(cell))
        cutoff = None
        may_cut = self.grid.measure.cut_short and not cell.layout.gpus
        baseline_races = self.log.completed(self._baseline, "race")
        if may_cut and baseline_races:
            leader_seconds = min(race_times(self.log, self.limits).values(), default=math.inf)
            cutoff = cutoff_at(_RACE_CUTOFF_RATIO * leader_seconds, baseline_races)
        race = replace(
            request,
            kind="race",
            seconds=RACE_SECONDS,
            cutoff=cutoff,
            warms_up_once=not warms_up_fully,
        )
        return Step(race)

    def _trial_seconds(self, *cells: Cell) -> float:
        """Estimate the total time of one trial of each cell.

        A cell takes as long as its last trial did or, if it has had none, as the median trial.
        """
        all_seconds = [trial.wall_seconds for trial in self.log.trials if trial.wall_seconds]
        usual_seconds = median_high(all_seconds or [0])
        trials_by_cell = [
            self.log.trials_of(cell) or self.log.trials_of(cell, "race") for cell in cells
        ]
        return sum(
            trials[-1].wall_seconds if trials else usual_seconds for trials in trials_by_cell
        )
