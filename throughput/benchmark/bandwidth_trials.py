"""The trials with which every grid and tuning finds out whether memory bandwidth is a limit.

The probe gives the machine's bandwidth, from one process to all. A model beside a memory load on
every other core shows how much it depends on that. One load beside many models shows what they
leave of it.

A memory load is a process that reads and writes large arrays as fast as it can. A cell is one
layout (workers × threads) of one variant (a choice of data size and parameters). Variants are given
by number, and each has a baseline cell that its others are compared with. A slot is one worker's
CPUs.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from throughput.analysis.bandwidth import beside_load
from throughput.analysis.results import NEIGHBOUR_MARGIN
from throughput.analysis.trial_log import TrialLog
from throughput.benchmark.requests import PROBE_SECONDS, beyond_cache_bytes
from throughput.benchmark.trial_loop import Step
from throughput.placement import on_other_cores, place
from throughput.records.experiment import Grid
from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.records.trial import Request, Trial

# About what a probe takes, with its start and its warm-up.
_PROBE_WALL_SECONDS = 0.7
_FILL_SECONDS = 0.05
# A slowdown this near to the one that counts, on the log scale, is measured again.
_DOUBT_MARGIN = 0.05
# The same models are compared, so a short window will do.
_WINDOW_SECONDS = 0.5
PROBE_TIMEOUT_SECONDS = 600


def process_counts(machine: Machine) -> list[int]:
    """Return 1, 2, 4 and so on, and then one process for each core and for each CPU."""
    doublings = (2**power for power in range(machine.whole_cores.bit_length()))
    return sorted({*doublings, machine.whole_cores, machine.whole_cpus})


class BandwidthTrials(NamedTuple):
    """Decides which of the three kinds of bandwidth trial are still due.

    A "probe" trial runs only memory loads. A "loaded" trial times a variant's model beside loads:
    once, or `rounds` times if the result is in doubt. A "spare" trial times a load beside models.
    With `only_ends`, the probe runs on just one core and on all, and there is no spare trial.
    """

    grid: Grid
    machine: Machine
    log: TrialLog
    rounds: int
    only_ends: bool = False

    def after_baseline(self, variant: int) -> Iterator[Step]:
        """Yield the bandwidth trials that are due, if the last trial was the variant's baseline.

        The model beside the load repeats that trial's models on its CPUs, so that neither the
        machine's drift nor the models' own differences pass for a slowdown.
        """
        baseline = self.grid.baseline(variant)
        last_trial = self.log.trials[-1]
        if not self.is_due(variant) or self.log.completed(baseline)[-1:] != [last_trial]:
            return

        if self._loaded_trials_left(variant):
            yield Step(self._loaded_request(last_trial))
        for count in self._probe_counts_left():
            yield Step(self._probe_request(count))
        spare = self._spare_request(variant)
        if spare:
            yield Step(spare)

    def is_due(self, variant: int) -> bool:
        """Whether any bandwidth trial is still to be made for a variant."""
        if not self.grid.measure.bandwidth or self.log.fatal_trial(self.grid.baseline(variant)):
            return False
        return bool(
            self._loaded_trials_left(variant)
            or self._probe_counts_left()
            or self._spare_request(variant)
        )

    def seconds_left(self, trial_seconds: float) -> float:
        """Estimate the time of the bandwidth trials still due, given that of an ordinary trial."""
        if not self.grid.measure.bandwidth:
            return 0
        variants = range(len(self.grid.variants))
        probe_counts = self._probe_counts_left()
        model_trials = sum(self._loaded_trials_left(variant) for variant in variants)
        if self.machine.whole_cores > 2 and not self.only_ends and probe_counts:
            model_trials += len(variants)  # Each variant also gets a spare trial.

        # Each memory load first fills its arrays, and all of them share the memory for that.
        probe_seconds = sum(_PROBE_WALL_SECONDS + _FILL_SECONDS * count for count in probe_counts)
        return model_trials * trial_seconds + probe_seconds

    @property
    def _stream_bytes(self) -> int:
        """The working set of each memory load."""
        return beyond_cache_bytes(self.machine, self.machine.whole_cpus)

    def _probe_counts_left(self) -> list[int]:
        """Return the numbers of processes at which the bandwidth has yet to be probed."""
        probes = self.log.trials_of(self.grid.baseline(0), "probe")
        probed_counts = {len(trial.request.slots) for trial in probes}
        counts = process_counts(self.machine)
        if self.only_ends:
            counts = sorted({1, self.machine.whole_cores})
        return [count for count in counts if count not in probed_counts]

    def _probe_request(self, processes: int) -> Request:
        """Request a trial of only memory loads. It is logged under the first variant's baseline."""
        return Request(
            kind="probe",
            cell=self.grid.baseline(0),
            repeat=0,
            slots=place(self.machine, Layout(processes)),
            seconds=PROBE_SECONDS,
            models_per_worker=1,
            timeout_seconds=PROBE_TIMEOUT_SECONDS,
            stream_bytes=self._stream_bytes,
            warms_up_once=True,
        )

    def _loaded_trials_left(self, variant: int) -> int:
        """Return how many more times a variant's model is to be timed beside a memory load."""
        baseline = self.grid.baseline(variant)
        # The trial is for a model on the CPU that leaves some cores free for the loads.
        if baseline.layout.gpus or baseline.layout.threads >= self.machine.whole_cores:
            return 0
        so_far = beside_load(self.log, baseline, self.grid.variants[variant], ())
        # `NEIGHBOUR_MARGIN` is the least slowdown that counts as an effect of the load.
        is_in_doubt = so_far and abs(math.log(so_far.slowdown / NEIGHBOUR_MARGIN)) < _DOUBT_MARGIN
        trials_due = self.rounds if is_in_doubt else 1
        return max(0, trials_due - len(self.log.trials_of(baseline, "loaded")))

    def _loaded_request(self, alone: Trial) -> Request:
        """Request the first worker of the trial `alone` again, with a load on every other core."""
        model_slots = alone.request.slots[:1]
        load_slots = on_other_cores(self.machine, model_slots, alone.cell.layout.threads)
        return replace(self._short_request(alone), kind="loaded", slots=(*model_slots, *load_slots))

    def _spare_request(self, variant: int) -> Request | None:
        """Request the trial of the bandwidth left over, or return None if it is not due.

        It runs the widest one-thread layout that was measured, plus one memory load. If no core is
        free, the load replaces a worker.
        """
        tried_cells = {trial.cell for trial in self.log.trials if trial.cell.variant == variant}
        one_thread_cells = [
            cell
            for cell in tried_cells
            if cell.layout == Layout(cell.layout.workers) and self.log.completed(cell)
        ]
        if not one_thread_cells or any(
            self.log.trials_of(cell, "spare") for cell in one_thread_cells
        ):
            return None

        widest = max(one_thread_cells, key=lambda cell: cell.layout.workers)
        models = min(widest.layout.workers, self.machine.whole_cores - 1)
        # With one model and two cores, this is the same as the model beside the load. A program
        # that starts its own pool (`models_per_run`) has no worker for a load to replace.
        if models < 2 or self.only_ends or self.grid.measure.models_per_run:
            return None
        slots = place(self.machine, Layout(models + 1))
        last_trial = self.log.completed(widest)[-1]
        return replace(self._short_request(last_trial), kind="spare", slots=slots)

    def _short_request(self, like: Trial) -> Request:
        """Return a request that repeats the trial `like` briefly, and is never cut short.

        Telling it the latency that `like` measured shortens its warm-up.
        """
        worker = like.workers[0]
        return replace(
            like.request,
            seconds=min(like.request.seconds, _WINDOW_SECONDS),
            models_per_worker=1,
            usual_latency=worker.seconds / worker.finished,
            cutoff=None,
            stream_bytes=self._stream_bytes,
        )
