"""Runs copies of a user's program in a layout, with no Dask: what `throughput run` does.

A layout is how a machine is divided among models: "8x2" is 8 workers with 2 threads each. A slot is
one worker's CPUs and GPU. Streams are several models at once on the threads of one GPU worker.
"""

import shutil
import subprocess
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from throughput.errors import InputError, describe_exit
from throughput.machine.environment import layout_variables
from throughput.placement import merged_slot, place
from throughput.records.layout import Layout, Slot
from throughput.records.machine import Machine
from throughput.system import PROCESSES
from throughput.system.processes import GRACE_SECONDS, ProcessGroup
from throughput.workloads.base import NO_THREADS
from throughput.workloads.placeholders import fill_placeholders, names_workers


class Ran(NamedTuple):
    """How many times a program was run, how many of those failed, and the time for all."""

    runs: int
    failures: int
    seconds: float


def run_copies(
    argv: Sequence[str],
    machine: Machine,
    layout: Layout,
    count: int | None,
    tell: Callable[[str], None],
) -> Ran:
    """Run a program `count` times, or by default once in each slot of a layout.

    Each copy starts in the first free slot. A program whose arguments have `{workers}` starts its
    own workers, so it gets all the slots as one. `tell` is called with a sentence for each failure.
    """
    if layout.streams > 1:
        raise InputError(f"{layout} has streams, and {NO_THREADS}; choose a layout without them")

    slots = place(machine, layout)
    free_slots = [merged_slot(slots)] if names_workers(argv) else list(reversed(slots))
    count = count or len(free_slots)
    values = {"workers": layout.workers, "threads": layout.threads, "device": layout.device}
    program = fill_placeholders(argv, values | {"index": 0})[0]
    if not shutil.which(program):
        raise InputError(f'"{program}" is not a program that can be run; there is no shell')

    # The variables mark the copies and all that they start, to be killed if this process dies.
    with PROCESSES.guarding_programs() as marker_variables:

        def start_copy(index: int, slot: Slot) -> ProcessGroup:
            env = {**layout_variables(layout, slot), **marker_variables}
            return _start(fill_placeholders(argv, values | {"index": index}), env, slot)

        return _run_all(start_copy, free_slots, count, tell)


def _run_all(
    start_copy: Callable[[int, Slot], ProcessGroup],
    free_slots: list[Slot],
    count: int,
    tell: Callable[[str], None],
) -> Ran:
    """Keep every slot busy until `count` copies have ended. On any exception, stop them all."""
    running: dict[ProcessGroup, tuple[int, Slot]] = {}
    start = monotonic()
    started = 0
    failures = 0
    try:
        while running or started < count:
            while free_slots and started < count:
                slot = free_slots.pop()
                copy = start_copy(started, slot)
                running[copy] = started, slot
                started += 1

            copy = PROCESSES.wait_for_any(running)
            index, slot = running.pop(copy)
            copy.close()
            free_slots.append(slot)
            status = copy.leader.returncode
            if status:
                failures += 1
                tell(f"Run {index} {describe_exit(status)}.")
        return Ran(count, failures, monotonic() - start)
    except BaseException:
        _stop(running)  # Even if it is empty: a copy may have started and not yet be in it.
        raise


def _start(argv: list[str], env: Mapping[str, str], slot: Slot) -> ProcessGroup:
    """Start one copy, pinned to a slot's CPUs."""
    try:
        return PROCESSES.start_program(argv, env, slot.cpus)
    except OSError as error:
        raise InputError(f"{argv[0]} could not be started: {error.strerror}") from None


def _stop(copies: Collection[ProcessGroup]) -> None:
    """Ask the copies to end, and after a few seconds kill whatever is left."""
    deadline = monotonic() + GRACE_SECONDS
    for copy in copies:
        copy.terminate()
    for copy in copies:
        with suppress(subprocess.TimeoutExpired):
            copy.leader.wait(max(0, deadline - monotonic()))
    PROCESSES.kill_descendants()
