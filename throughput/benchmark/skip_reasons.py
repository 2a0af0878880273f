"""Why a layout can't be measured on this machine, if it can't."""

from throughput.analysis.trial_log import TrialLog
from throughput.local.fork_server import BARE_WORKER_BYTES
from throughput.records.layout import ONE_GPU, Cell
from throughput.records.machine import Machine
from throughput.units import plural, size

USABLE_MEMORY_SHARE = 0.9


def skip_reason(
    cell: Cell, baseline: Cell, machine: Machine, log: TrialLog, gpu_problem: str | None
) -> str | None:
    one_gpu = Cell(ONE_GPU, cell.variant)
    if cell.layout.gpus and (reason := _gpu_skip_reason(cell, one_gpu, machine, log, gpu_problem)):
        return reason
    return _memory_skip_reason(cell, one_gpu if cell.layout.gpus else baseline, machine, log)


def _gpu_skip_reason(
    cell: Cell, one_gpu: Cell, machine: Machine, log: TrialLog, gpu_problem: str | None
) -> str | None:
    layout, gpus = cell.layout, machine.gpus
    if not gpus.cards:
        return f"no usable GPU: {gpus.problem}"
    if gpu_problem:
        return gpu_problem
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
        for trial in log.whole(one_gpu) + log.whole(one_gpu, "race")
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
    shared, each, _ = _memory_use(reference, log)
    return max(1, int((USABLE_MEMORY_SHARE * machine.available_bytes - shared) // each))


def _memory_use(reference: Cell, log: TrialLog) -> tuple[int, int, bool]:
    """Return the bytes that workers share, those of each, and whether they were measured."""
    trials = log.whole(reference) + log.whole(reference, "race")
    if not (measured := [trial.memory for trial in trials if trial.memory]):
        return 0, BARE_WORKER_BYTES, False
    each = max(1, *(memory.worker_bytes for memory in measured))
    return (
        max(memory.peak_bytes for memory in measured) - reference.layout.workers * each,
        each,
        True,
    )


def _memory_skip_reason(cell: Cell, reference: Cell, machine: Machine, log: TrialLog) -> str | None:
    shared, each, measured = _memory_use(reference, log)
    seen_to_fit = log.of(cell) or (measured and cell.layout.workers <= reference.layout.workers)
    if seen_to_fit or cell.layout.workers <= workers_that_fit(reference, machine, log):
        return None
    return (
        f"needs {'about' if measured else 'at least'} {size(shared + cell.layout.workers * each)} "
        f"of memory ({size(each)} a worker), and {size(machine.available_bytes)} is available"
    )
