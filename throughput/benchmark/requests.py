"""Fills in a trial's request from what earlier trials showed, or says why it must be skipped.

A trial times one cell for a few seconds, its window. A cell is one layout (workers × threads) of
one variant (a choice of data size and parameters). Each variant has a baseline cell that its others
are compared with. A slot is one worker's CPUs and GPU. A cutoff stops a trial that is very slow.
`models_per_run` marks a program that starts its own pool of workers, and is timed for one whole
run. `completed_or_raced` gives a cell's whole trials, with the short ones of `tune`.
"""

from collections.abc import Sequence
from itertools import count
from statistics import fmean, median
from typing import NamedTuple

from msgspec.structs import replace

from throughput.analysis.trial_log import TrialLog
from throughput.benchmark.windows import warms_up_at_once
from throughput.placement import BARE_WORKER_BYTES, merged_slot, place
from throughput.records.experiment import Measure
from throughput.records.layout import ONE_GPU, Cell, Layout, Slot
from throughput.records.machine import Machine
from throughput.records.trial import COPIES, CPU_LOAD, MEMORY_LOAD, Cutoff, Request, Trial
from throughput.units import plural, size
from throughput.workloads.base import GpuProblems

# A layout that is this many times slower than the baseline is cut short.
CUTOFF_RATIO = 4
CONTROL_SECONDS = 1.0
PROBE_SECONDS = 0.25
# A window that closes after a few uneven models leaves out the long ones, which are still in
# flight. So each worker then finishes this many, as far as they fit in these seconds.
_UNEVEN_MODELS = 10
_UNEVEN_SECONDS = 60
_MIB = 2**20

USABLE_MEMORY_SHARE = 0.9


def layout_request(
    measure: Measure, machine: Machine, log: TrialLog, cell: Cell, repeat: int
) -> Request:
    """Return the request for an ordinary timed trial of a cell (one layout of one variant).

    The trials in `log` decide how it warms up, which models it trains and when it is cut short.
    """
    baseline = Cell(measure.baseline, cell.variant)
    cell_trials = log.trials_of(cell)
    # Even fast cores differ in speed and in their interrupts, so the baseline takes turns on them.
    turn = len(cell_trials) if cell == baseline else 0
    latencies = [
        worker.seconds / worker.finished
        for trial in log.completed_or_raced(cell)
        for worker in trial.workers
    ]

    models_per_worker = measure.models_per_worker
    # These are the seconds of the baseline's models if they differ widely, and otherwise empty.
    uneven_latencies = log.uneven_latencies(baseline)
    if uneven_latencies:
        models_in_time = int(_UNEVEN_SECONDS / fmean(uneven_latencies))
        models_per_worker = max(models_per_worker, min(_UNEVEN_MODELS, models_in_time))

    cutoff = None
    # A GPU is often far slower on small data, and that figure is just what is being asked for.
    may_cut = measure.cut_short and cell != baseline and not cell.layout.gpus
    recent_baselines = log.completed(baseline)[-3:]
    if may_cut and recent_baselines:
        mean_seconds = fmean(trial.seconds_per_model for trial in recent_baselines)
        baseline_seconds = max([mean_seconds, *uneven_latencies])
        cutoff = cutoff_at(CUTOFF_RATIO * baseline_seconds, recent_baselines)

    return Request(
        kind="layout",
        cell=cell,
        repeat=repeat,
        slots=slots_for(measure, machine, cell.layout, turn),
        seconds=0 if measure.models_per_run else measure.seconds,
        models_per_worker=models_per_worker,
        timeout_seconds=measure.timeout_seconds,
        usual_latency=median(latencies) if latencies else None,
        cutoff=cutoff,
        first_index=_next_model_index(cell_trials[-1]) if cell_trials else 0,
        models_per_run=measure.models_per_run,
        # A card raises its clocks over seconds.
        warms_up_once=not cell.layout.gpus and warms_up_at_once(log.completed_or_raced(baseline)),
    )


def slots_for(measure: Measure, machine: Machine, layout: Layout, turn: int) -> tuple[Slot, ...]:
    """Return each worker's CPUs and GPU. `turn` starts the placing at a later core.

    A program that starts its own pool of workers gets them all as one slot.
    """
    slots = place(machine, layout, turn)
    return (merged_slot(slots),) if measure.models_per_run else slots


def _next_model_index(last: Trial) -> int:
    """Return the index of the first model that a trial did not finish.

    The cell's next trial starts there, so that each trial times new models.
    """
    first_index = last.request.first_index
    finished = sum(worker.finished for worker in last.workers)
    listed_indices = {model.index for worker in last.workers for model in worker.models}
    if not listed_indices:  # The trial was cut short, perhaps for one long model.
        return first_index + _UNEVEN_MODELS * len(last.request.slots)
    if len(listed_indices) < finished:  # A worker lists only its first models.
        return first_index + finished
    return next(index for index in count(first_index) if index not in listed_indices)


def cutoff_at(seconds_per_model: float, baselines: Sequence[Trial]) -> Cutoff:
    """Return the limits that cut a trial short once it is slower than `seconds_per_model`.

    Its warm-up is also allowed the longest time that a baseline's set-up and first model took.
    """
    warm_ups = [worker.warm_up for trial in baselines for worker in trial.workers]
    start_seconds = max(warm_up.setup_seconds + warm_up.first_seconds for warm_up in warm_ups)
    return Cutoff(seconds_per_model, seconds_per_model + start_seconds)


def control_requests(layout: Request, machine: Machine, threads: int) -> list[Request]:
    """Return one round of controls, which are the trials that show why a layout scales poorly.

    They time one model alone and beside three kinds of neighbour, and then probe the memory
    bandwidth of all the layout's CPUs and of one. `layout` is the layout's ordinary request,
    whose slots they use, and `threads` is how many threads one model really has.
    """
    model_slot, *other_slots = layout.slots
    # A neighbour has one thread, so there is one for each thread of the workers that it replaces.
    model_threads = _slot_for_each_thread([model_slot], threads)
    neighbours = _slot_for_each_thread(other_slots, threads)
    stream_bytes = beyond_cache_bytes(machine, len(model_threads + neighbours))

    control = replace(layout, seconds=min(layout.seconds, CONTROL_SECONDS), cutoff=None)
    beside_load = replace(control, slots=(model_slot, *neighbours), stream_bytes=stream_bytes)
    probe = replace(beside_load, kind="probe", seconds=PROBE_SECONDS, warms_up_once=True)
    # Contention that comes or goes in mid-round must not pass for a difference between neighbours.
    # So the CPU-only load runs between the copies and the memory load.
    return [
        replace(control, kind="alone", slots=(model_slot,)),
        replace(control, kind=COPIES),
        replace(beside_load, kind=CPU_LOAD),
        replace(beside_load, kind=MEMORY_LOAD),
        replace(probe, slots=model_threads + neighbours),
        replace(probe, slots=model_threads[:1]),
    ]


def beyond_cache_bytes(machine: Machine, processes: int) -> int:
    """Return a working set for each process that no cache can hold, and that memory can.

    It is eight times the last cache, within 64 MiB to 1 GiB, or less if the processes would
    take more than a quarter of the available memory.
    """
    cache_bytes = machine.caches[-1].size_bytes if machine.caches else 32 * _MIB
    wanted_bytes = min(max(8 * cache_bytes, 64 * _MIB), 1024 * _MIB)
    affordable_bytes = machine.available_bytes // (4 * processes)
    return max(_MIB, min(wanted_bytes, affordable_bytes))


def _slot_for_each_thread(slots: list[Slot], threads: int) -> tuple[Slot, ...]:
    """Split each slot into `threads` slots, which get a CPU each if it has exactly that many."""
    return tuple(
        Slot((slot.cpus[thread],) if len(slot.cpus) == threads else slot.cpus)
        for slot in slots
        for thread in range(threads)
    )


def skip_reason(
    cell: Cell, baseline: Cell, machine: Machine, log: TrialLog, gpu_problems: GpuProblems
) -> str | None:
    """Say why the machine lacks the CPUs, GPUs or memory for a cell, or return None if it fits."""
    # A batch system may allot a job some CPUs, and trust it to take no more.
    if not machine.enforces_quota and cell.layout.cpus > machine.usable_cpus and cell != baseline:
        return f"would take other jobs' CPUs, as this one has only {machine.usable_cpus:g}"
    if not cell.layout.gpus:
        return _memory_skip_reason(cell, baseline, machine, log)

    # A GPU layout's memory is estimated from that of one process on one card.
    one_gpu = Cell(ONE_GPU, cell.variant)
    return (
        _gpu_skip_reason(cell.layout, machine, gpu_problems)
        or _gpu_memory_skip_reason(cell, one_gpu, machine, log)
        or _memory_skip_reason(cell, one_gpu, machine, log)
    )


def _gpu_skip_reason(layout: Layout, machine: Machine, gpu_problems: GpuProblems) -> str | None:
    """Say why a GPU layout can't use the cards that it needs, or return None if it can.

    `gpu_problems` has any reasons why the workload itself can't run on a GPU. MPS is NVIDIA's
    Multi-Process Service, through which processes share a card.
    """
    gpus = machine.gpus
    if not gpus.cards:
        return f"no usable GPU: {gpus.problem}"
    problem = gpu_problems.at(layout)
    if problem:
        return problem
    if layout.gpus > len(gpus.cards):
        why = f" ({gpus.problem})" if gpus.problem else ""
        return f"needs {plural(layout.gpus, 'GPU')}, and {len(gpus.cards)} can be used{why}"

    for card in gpus.cards[: layout.gpus]:
        processes = layout.procs_per_gpu + (card.other_processes or 0)
        if card.exclusive and not gpus.mps and processes > 1:
            return f"{card.uuid} is in exclusive mode, which allows one process unless MPS runs"
    return None


def _gpu_memory_skip_reason(
    cell: Cell, one_gpu: Cell, machine: Machine, log: TrialLog
) -> str | None:
    """Say why a cell's processes won't fit in a card's memory, or return None if they may.

    Each is taken to need what the single process of the cell `one_gpu` was measured to take.
    """
    taken_bytes = [
        reading.memory_bytes - reading.memory_before_bytes
        for trial in log.completed_or_raced(one_gpu)
        for reading in (trial.telemetry.gpus if trial.telemetry else ())
        if reading.memory_bytes is not None and reading.memory_before_bytes is not None
    ]
    cards = machine.gpus.cards[: cell.layout.gpus]
    free_bytes = [card.free_bytes for card in cards if card.free_bytes is not None]
    if cell == one_gpu or not taken_bytes or not free_bytes:
        return None

    needed_bytes = cell.layout.procs_per_gpu * max(taken_bytes)
    if needed_bytes > min(free_bytes):
        return (
            f"needs about {size(needed_bytes)} of GPU memory "
            f"({size(max(taken_bytes))} a process), and {size(min(free_bytes))} is free"
        )
    return None


def workers_that_fit(reference: Cell, machine: Machine, log: TrialLog) -> int:
    """Return how many workers like those of the cell `reference` fit in memory, and at least 1."""
    use = _memory_use(reference, log)
    room_bytes = USABLE_MEMORY_SHARE * machine.available_bytes - use.shared_bytes
    return max(1, int(room_bytes // use.worker_bytes))


class _MemoryUse(NamedTuple):
    """The memory that a layout's workers share, and what each worker adds to that."""

    shared_bytes: int
    worker_bytes: int
    is_measured: bool


def _memory_use(reference: Cell, log: TrialLog) -> _MemoryUse:
    """Return the memory that a cell's trials used or, with no reading, that of an idle worker."""
    readings = [trial.memory for trial in log.completed_or_raced(reference) if trial.memory]
    if not readings:
        return _MemoryUse(0, BARE_WORKER_BYTES, is_measured=False)

    worker_bytes = max(1, *(memory.worker_bytes for memory in readings))
    peak_bytes = max(memory.peak_bytes for memory in readings)
    shared_bytes = peak_bytes - reference.layout.workers * worker_bytes
    return _MemoryUse(shared_bytes, worker_bytes, is_measured=True)


def _memory_skip_reason(cell: Cell, reference: Cell, machine: Machine, log: TrialLog) -> str | None:
    """Say why a cell's workers won't fit in memory, judging by `reference`, or return None."""
    use = _memory_use(reference, log)
    workers = cell.layout.workers
    seen_to_fit = log.trials_of(cell) or (use.is_measured and workers <= reference.layout.workers)
    if seen_to_fit or workers <= workers_that_fit(reference, machine, log):
        return None

    needed_bytes = use.shared_bytes + workers * use.worker_bytes
    return (
        f"needs {'about' if use.is_measured else 'at least'} {size(needed_bytes)} of memory "
        f"({size(use.worker_bytes)} a worker), and {size(machine.available_bytes)} is available"
    )
