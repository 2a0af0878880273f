"""Why a layout can't be measured on this machine, if it can't."""

from throughput.analysis.ledger import Ledger
from throughput.records.layout import ONE_GPU, Cell
from throughput.records.machine import Machine
from throughput.units import plural, size

# What a forked worker holds before it trains, and so the estimate until one has been measured.
BARE_WORKER_BYTES = 20_000_000
USABLE_MEMORY_SHARE = 0.9


def obstacle(
    cell: Cell, baseline: Cell, machine: Machine, ledger: Ledger, gpu_problem: str | None
) -> str | None:
    one_gpu = Cell(ONE_GPU, cell.variant)
    if cell.layout.gpus and (reason := _gpu_obstacle(cell, one_gpu, machine, ledger, gpu_problem)):
        return reason
    return _memory_obstacle(cell, one_gpu if cell.layout.gpus else baseline, machine, ledger)


def _gpu_obstacle(
    cell: Cell, one_gpu: Cell, machine: Machine, ledger: Ledger, gpu_problem: str | None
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
        for trial in ledger.whole(one_gpu)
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


def _memory_obstacle(cell: Cell, reference: Cell, machine: Machine, ledger: Ledger) -> str | None:
    if ledger.of(cell):  # It has been seen to fit.
        return None
    measured = [trial.memory for trial in ledger.whole(reference) if trial.memory]
    each = max((memory.worker_bytes for memory in measured), default=BARE_WORKER_BYTES)
    first = max((memory.peak_bytes for memory in measured), default=each)
    further = cell.layout.workers - (reference.layout.workers if measured else 1)
    needed = first + further * each
    if further <= 0 or needed <= USABLE_MEMORY_SHARE * machine.available_bytes:
        return None
    return (
        f"needs {'about' if measured else 'at least'} {size(needed)} of memory "
        f"({size(each)} a worker), and {size(machine.available_bytes)} is available"
    )
