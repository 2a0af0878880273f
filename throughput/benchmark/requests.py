"""Fills in a trial's request from what earlier trials showed, or says why it must be skipped."""

from collections.abc import Sequence
from itertools import count
from statistics import fmean, median

from msgspec.structs import replace

from throughput.analysis.trial_log import TrialLog
from throughput.benchmark.windows import warms_up_at_once
from throughput.placement import BARE_WORKER_BYTES, as_one, place
from throughput.records.experiment import Measure
from throughput.records.layout import ONE_GPU, Cell, Layout, Slot
from throughput.records.machine import Machine
from throughput.records.trial import COPIES, CPU_LOAD, MEMORY_LOAD, Cutoff, Request, Trial
from throughput.units import plural, size
from throughput.workloads.base import GpuProblems

# A layout that is this many times slower than the baseline is cut short.
CUTOFF_RATIO = 4
CONTROL_SECONDS, PROBE_SECONDS = 1.0, 0.25
# A window that closes after a few uneven models leaves out the long ones, which are still in
# flight. So each worker then finishes this many, as far as they fit in these seconds.
_UNEVEN_MODELS, _UNEVEN_SECONDS = 10, 60

USABLE_MEMORY_SHARE = 0.9


def layout_request(
    measure: Measure, machine: Machine, log: TrialLog, cell: Cell, repeat: int
) -> Request:
    baseline = Cell(measure.baseline, cell.variant)
    # Even fast cores differ in speed and in their interrupts, so the baseline takes turns on them.
    turn = len(log.of(cell)) if cell == baseline else 0
    earlier = log.completed_or_raced(cell)
    latencies = [worker.seconds / worker.finished for trial in earlier for worker in trial.workers]
    cutoff, models = None, measure.models_per_worker
    uneven = log.uneven_latencies(baseline)
    if uneven:
        models = max(models, min(_UNEVEN_MODELS, int(_UNEVEN_SECONDS / fmean(uneven))))
    # A GPU is often far slower on small data, and that figure is just what is being asked for.
    may_cut = measure.cut_short and cell != baseline and not cell.layout.gpus
    if may_cut and (trials := log.completed(baseline)[-3:]):
        usual = max([fmean(trial.seconds_per_model for trial in trials), *uneven])
        cutoff = cutoff_at(CUTOFF_RATIO * usual, trials)
    return Request(
        kind="layout",
        cell=cell,
        repeat=repeat,
        slots=slots_for(measure, machine, cell.layout, turn),
        seconds=0 if measure.models_per_run else measure.seconds,
        models_per_worker=models,
        timeout_seconds=measure.timeout_seconds,
        usual_latency=median(latencies) if latencies else None,
        cutoff=cutoff,
        first_index=_next_index(log.of(cell)[-1]) if log.of(cell) else 0,
        models_per_run=measure.models_per_run,
        # A card raises its clocks over seconds.
        warms_up_once=not cell.layout.gpus and warms_up_at_once(log.completed_or_raced(baseline)),
    )


def slots_for(measure: Measure, machine: Machine, layout: Layout, turn: int) -> tuple[Slot, ...]:
    slots = place(machine, layout, turn)
    return (as_one(slots),) if measure.models_per_run else slots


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
    first = max(warm_up.setup_seconds + warm_up.first_seconds for warm_up in warm_ups)
    return Cutoff(seconds_per_model, seconds_per_model + first)


def control_requests(layout: Request, machine: Machine, threads: int) -> list[Request]:
    """Return one round of controls for a layout, in its real slots, and the probe beside them."""
    first, *rest = layout.slots
    # A neighbour has one thread, so there is one for each thread of the workers that it replaces.
    own, neighbours = _per_thread([first], threads), _per_thread(rest, threads)
    stream_bytes = beyond_cache_bytes(machine, len(own + neighbours))
    control = replace(layout, seconds=min(layout.seconds, CONTROL_SECONDS), cutoff=None)
    beside = replace(control, slots=(first, *neighbours), stream_bytes=stream_bytes)
    probe = replace(beside, kind="probe", seconds=PROBE_SECONDS, warms_up_once=True)
    # Contention that comes or goes in mid-round must not pass for a difference between neighbours.
    # So the CPU-only load runs between the copies and the memory load.
    return [
        replace(control, kind="alone", slots=(first,)),
        replace(control, kind=COPIES),
        replace(beside, kind=CPU_LOAD),
        replace(beside, kind=MEMORY_LOAD),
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
        Slot((slot.cpus[thread],) if len(slot.cpus) == threads else slot.cpus)
        for slot in slots
        for thread in range(threads)
    )


def skip_reason(
    cell: Cell, baseline: Cell, machine: Machine, log: TrialLog, gpu_problems: GpuProblems
) -> str | None:
    if not machine.enforces_quota and cell.layout.cpus > machine.usable_cpus and cell != baseline:
        return f"would take other jobs' CPUs, as this one has only {machine.usable_cpus:g}"
    one_gpu = Cell(ONE_GPU, cell.variant)
    if cell.layout.gpus and (reason := _gpu_skip_reason(cell, one_gpu, machine, log, gpu_problems)):
        return reason
    return _memory_skip_reason(cell, one_gpu if cell.layout.gpus else baseline, machine, log)


def _gpu_skip_reason(
    cell: Cell, one_gpu: Cell, machine: Machine, log: TrialLog, gpu_problems: GpuProblems
) -> str | None:
    layout, gpus = cell.layout, machine.gpus
    if not gpus.cards:
        return f"no usable GPU: {gpus.problem}"
    if problem := gpu_problems.at(layout):
        return problem
    if layout.gpus > len(gpus.cards):
        why = f" ({gpus.problem})" if gpus.problem else ""
        return f"needs {plural(layout.gpus, 'GPU')}, and {len(gpus.cards)} can be used{why}"
    cards = gpus.cards[: layout.gpus]
    for card in cards:
        if (
            card.exclusive
            and not gpus.mps
            and layout.procs_per_gpu + (card.other_processes or 0) > 1
        ):
            return f"{card.uuid} is in exclusive mode, which allows one process unless MPS runs"

    growth = [
        reading.memory_bytes - reading.memory_before_bytes
        for trial in log.completed_or_raced(one_gpu)
        for reading in (trial.telemetry.gpus if trial.telemetry else ())
        if reading.memory_bytes is not None and reading.memory_before_bytes is not None
    ]
    free = min((card.free_bytes for card in cards if card.free_bytes is not None), default=None)
    if (
        cell != one_gpu
        and growth
        and free is not None
        and layout.procs_per_gpu * max(growth) > free
    ):
        return (
            f"needs about {size(layout.procs_per_gpu * max(growth))} of GPU memory "
            f"({size(max(growth))} a process), and {size(free)} is free"
        )
    return None


def workers_that_fit(reference: Cell, machine: Machine, log: TrialLog) -> int:
    """Return how many workers like those of a measured cell the memory has room for."""
    shared, per_worker, _ = _memory_use(reference, log)
    return max(1, int((USABLE_MEMORY_SHARE * machine.available_bytes - shared) // per_worker))


def _memory_use(reference: Cell, log: TrialLog) -> tuple[int, int, bool]:
    """Return the bytes that workers share, those of each, and whether they were measured."""
    trials = log.completed_or_raced(reference)
    if not (measured := [trial.memory for trial in trials if trial.memory]):
        return 0, BARE_WORKER_BYTES, False
    per_worker = max(1, *(memory.worker_bytes for memory in measured))
    peak = max(memory.peak_bytes for memory in measured)
    return peak - reference.layout.workers * per_worker, per_worker, True


def _memory_skip_reason(cell: Cell, reference: Cell, machine: Machine, log: TrialLog) -> str | None:
    shared, per_worker, measured = _memory_use(reference, log)
    seen_to_fit = log.of(cell) or (measured and cell.layout.workers <= reference.layout.workers)
    if seen_to_fit or cell.layout.workers <= workers_that_fit(reference, machine, log):
        return None
    needed = shared + cell.layout.workers * per_worker
    return (
        f"needs {'about' if measured else 'at least'} {size(needed)} "
        f"of memory ({size(per_worker)} a worker), and {size(machine.available_bytes)} is available"
    )
