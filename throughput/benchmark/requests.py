"""Fills in a request from what `[measure]` says and what earlier trials showed."""

from collections.abc import Sequence
from itertools import count
from statistics import fmean, median

from msgspec.structs import replace

from throughput.analysis.trial_log import TrialLog
from throughput.placement import place
from throughput.records.experiment import Measure
from throughput.records.layout import Cell, Slot
from throughput.records.machine import Machine
from throughput.records.trial import Cutoff, Request, Trial

# A layout that is this many times slower than the baseline is cut short.
CUTOFF_RATIO = 4
CONTROL_SECONDS, PROBE_SECONDS = 1.0, 0.25
# A window that closes after a few uneven models leaves out the long ones, which are still in
# flight. So each worker then finishes this many, as far as they fit in these seconds.
_UNEVEN_MODELS, _UNEVEN_SECONDS = 10, 60


def layout_request(
    measure: Measure, machine: Machine, log: TrialLog, cell: Cell, repeat: int
) -> Request:
    baseline = Cell(measure.baseline, cell.variant)
    # Cores differ in speed and in the interrupts that they serve, so the baseline visits them all.
    turn = len(log.of(cell)) if cell == baseline else 0
    earlier = log.whole(cell) + log.whole(cell, "race")
    latencies = [worker.seconds / worker.finished for trial in earlier for worker in trial.workers]
    cutoff, models = None, measure.models_per_worker
    uneven = log.uneven_latencies(baseline)
    if uneven:
        models = max(models, min(_UNEVEN_MODELS, int(_UNEVEN_SECONDS / fmean(uneven))))
    # A GPU is often far slower on small data, and that figure is just what is being asked for.
    if cell != baseline and not cell.layout.gpus and (trials := log.whole(baseline)[-3:]):
        usual = max([fmean(trial.seconds_per_model for trial in trials), *uneven])
        cutoff = cutoff_at(CUTOFF_RATIO * usual, trials)
    return Request(
        kind="layout",
        cell=cell,
        repeat=repeat,
        slots=place(machine, cell.layout, turn),
        seconds=measure.seconds,
        models_per_worker=models,
        timeout_seconds=measure.timeout_seconds,
        usual_latency=median(latencies) if latencies else None,
        cutoff=cutoff,
        first_index=_next_index(log.of(cell)[-1]) if log.of(cell) else 0,
    )


def _next_index(last: Trial) -> int:
    """Go on from the first model that the last trial did not finish, so that each sees new ones."""
    first, finished = last.request.first_index, sum(worker.finished for worker in last.workers)
    listed = {model.index for worker in last.workers for model in worker.models}
    if not listed:  # It was cut short, perhaps for one long model.
        return first + _UNEVEN_MODELS * len(last.request.slots)
    if len(listed) < finished:
        return first + finished
    return next(index for index in count(first) if index not in listed)


def cutoff_at(seconds_per_model: float, baselines: Sequence[Trial]) -> Cutoff:
    """A warm-up is also allowed what the baseline's set-up and first model took."""
    warm_ups = [worker.warm_up for trial in baselines for worker in trial.workers]
    first = max(each.setup_seconds + each.first_seconds for each in warm_ups)
    return Cutoff(seconds_per_model, seconds_per_model + first)


def control_requests(layout: Request, machine: Machine, threads: int) -> list[Request]:
    """Return one round of controls for a layout, in its real slots, and the probe beside them."""
    first, *rest = layout.slots
    # A neighbour has one thread, so there is one for each thread of the workers that it replaces.
    own, neighbours = _per_thread([first], threads), _per_thread(rest, threads)
    stream_bytes = beyond_cache_bytes(machine, len(own + neighbours))
    control = replace(layout, seconds=min(layout.seconds, CONTROL_SECONDS), cutoff=None)
    beside = replace(control, slots=(first, *neighbours), stream_bytes=stream_bytes)
    probe = replace(beside, kind="probe", seconds=PROBE_SECONDS, usual_latency=None)
    # Contention that comes or goes in mid-round must not pass for a difference between neighbours.
    # So each kind that may clear a cause lies between two trials that must both show it.
    return [
        replace(control, kind="alone", slots=(first,)),
        replace(control, kind="twins"),
        replace(beside, kind="spinners"),
        replace(beside, kind="streamers"),
        replace(probe, slots=own + neighbours),
        replace(probe, slots=own[:1]),
    ]


def beyond_cache_bytes(machine: Machine, processes: int) -> int:
    """Return a working set for each process that no cache can hold, and that memory can."""
    cache_bytes = machine.caches[-1].size_bytes if machine.caches else 2**25
    wanted = min(max(8 * cache_bytes, 2**26), 2**30)
    return max(2**20, min(wanted, machine.available_bytes // (4 * processes)))


def _per_thread(slots: list[Slot], threads: int) -> tuple[Slot, ...]:
    return tuple(
        Slot((slot.cpus[at],) if len(slot.cpus) == threads else slot.cpus)
        for slot in slots
        for at in range(threads)
    )
