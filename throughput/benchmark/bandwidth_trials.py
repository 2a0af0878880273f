"""The trials with which every grid and tuning finds out whether memory bandwidth is a limit.

The probe gives the machine's bandwidth, from one process to all. A model beside a memory load on
every other core shows how much it depends on that. One load beside many models shows what they
leave of it.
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
_DOUBT = 0.05
# The same models are compared, so a short window will do.
_WINDOW_SECONDS = 0.5
PROBE_TIMEOUT_SECONDS = 600


def process_counts(machine: Machine) -> list[int]:
    """Return 1, 2, 4 and so on, and then one process for each core and for each CPU."""
    doublings = (2**power for power in range(machine.whole_cores.bit_length()))
    return sorted({*doublings, machine.whole_cores, machine.whole_cpus})


class BandwidthTrials(NamedTuple):
    """Each variant's model is timed beside the load `rounds` times, or once if that settles it.

    With `only_ends`, the probe runs on just one core and on all, and the room left is unknown.
    """

    grid: Grid
    machine: Machine
    log: TrialLog
    rounds: int
    only_ends: bool = False

    def after_baseline(self, variant: int) -> Iterator[Step]:
        """If the last trial was a variant's baseline, add what is still due.

        The model beside the load repeats that trial's models on its CPUs, so that neither the
        machine's drift nor the models' own differences pass for a slowdown.
        """
        baseline, last = self.grid.baseline(variant), self.log.trials[-1]
        if not self.is_due(variant) or self.log.completed(baseline)[-1:] != [last]:
            return
        if self._loaded_left(variant):
            yield Step(self._loaded(last))
        for count in self._counts_left():
            slots, cell = place(self.machine, Layout(count)), self.grid.baseline(0)
            request = Request("probe", cell, 0, slots, PROBE_SECONDS, 1, PROBE_TIMEOUT_SECONDS)
            yield Step(replace(request, stream_bytes=self._bytes, warms_up_once=True))
        if spare := self._spare(variant):
            yield Step(spare)

    def is_due(self, variant: int) -> bool:
        if not self.grid.measure.bandwidth or self.log.fatal_trial(self.grid.baseline(variant)):
            return False
        return bool(self._loaded_left(variant) or self._counts_left() or self._spare(variant))

    def seconds_left(self, trial_seconds: float) -> float:
        """Estimate what is still due, given what a trial usually takes."""
        if not self.grid.measure.bandwidth:
            return 0
        trials = sum(map(self._loaded_left, range(len(self.grid.variants))))
        if self.machine.whole_cores > 2 and not self.only_ends and self._counts_left():
            trials += len(self.grid.variants)
        # Each memory load first fills its arrays, and all of them share the memory for that.
        probes = (_PROBE_WALL_SECONDS + _FILL_SECONDS * count for count in self._counts_left())
        return trials * trial_seconds + sum(probes)

    @property
    def _bytes(self) -> int:
        return beyond_cache_bytes(self.machine, self.machine.whole_cpus)

    def _counts_left(self) -> list[int]:
        done = {len(trial.request.slots) for trial in self.log.of(self.grid.baseline(0), "probe")}
        counts = process_counts(self.machine)
        if self.only_ends:
            counts = sorted({1, self.machine.whole_cores})
        return [count for count in counts if count not in done]

    def _loaded_left(self, variant: int) -> int:
        baseline = self.grid.baseline(variant)
        if baseline.layout.gpus or baseline.layout.threads >= self.machine.whole_cores:
            return 0
        done = len(self.log.of(baseline, "loaded"))
        found = beside_load(self.log, baseline, self.grid.variants[variant], ())
        is_in_doubt = found and abs(math.log(found.slowdown / NEIGHBOUR_MARGIN)) < _DOUBT
        return max(0, (self.rounds if is_in_doubt else 1) - done)

    def _loaded(self, alone: Trial) -> Request:
        own = alone.request.slots[:1]
        loads = on_other_cores(self.machine, own, alone.cell.layout.threads)
        return replace(self._short(alone), kind="loaded", slots=(*own, *loads))

    def _spare(self, variant: int) -> Request | None:
        """Request the trial of the bandwidth left over: the widest one-thread layout, and a load.

        If no core is free, the load replaces a worker.
        """
        measured = {trial.cell for trial in self.log.trials if trial.cell.variant == variant}
        cells = [
            c for c in measured if c.layout == Layout(c.layout.workers) and self.log.completed(c)
        ]
        if not cells or any(self.log.of(cell, "spare") for cell in cells):
            return None
        widest = max(cells, key=lambda cell: cell.layout.workers)
        models = min(widest.layout.workers, self.machine.whole_cores - 1)
        # With one model and two cores, this is the same as the model beside the load.
        if models < 2 or self.only_ends or self.grid.measure.models_per_run:
            return None
        slots = place(self.machine, Layout(models + 1))
        return replace(self._short(self.log.completed(widest)[-1]), kind="spare", slots=slots)

    def _short(self, like: Trial) -> Request:
        worker = like.workers[0]
        return replace(
            like.request,
            seconds=min(like.request.seconds, _WINDOW_SECONDS),
            models_per_worker=1,
            usual_latency=worker.seconds / worker.finished,
            cutoff=None,
            stream_bytes=self._bytes,
        )
