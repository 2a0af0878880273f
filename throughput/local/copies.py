"""Runs copies of a user's program in a layout, with no Dask: what `throughput run` does."""

import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from throughput.errors import InputError, describe_exit
from throughput.local.children import follow_parent, kill_descendants
from throughput.machine.environment import layout_variables
from throughput.placement import as_one, place
from throughput.records.layout import Layout, Slot
from throughput.records.machine import Machine
from throughput.system import SYSTEM
from throughput.workloads.placeholders import filled, names_workers

# After Ctrl-C, the copies have this long to end by themselves.
_GRACE_SECONDS = 5


class Ran(NamedTuple):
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
    """Run a program `count` times, each in the first free slot. `tell` hears of failures."""
    slots = place(machine, layout)
    free = [as_one(slots)] if names_workers(argv) else list(reversed(slots))
    count = count or len(free)
    values = {"workers": layout.workers, "threads": layout.threads, "device": layout.device}
    if not shutil.which(program := filled(argv, values | {"index": 0})[0]):
        raise InputError(f'"{program}" is not a program that can be run; there is no shell')
    # From now on the copies' orphans become this process's children, so that none is left behind.
    SYSTEM.follow_parent(0)
    running: dict[int, tuple[int, Slot, subprocess.Popen[bytes]]] = {}
    start, started, failures = monotonic(), 0, 0
    try:
        while running or started < count:
            while free and started < count:
                slot = free.pop()
                process = _start(filled(argv, values | {"index": started}), layout, slot)
                running[process.pid] = started, slot, process
                started += 1
            pid, status = os.wait()
            if pid in running:
                index, slot, process = running.pop(pid)
                process.returncode = os.waitstatus_to_exitcode(status)
                free.append(slot)
                if process.returncode:
                    failures += 1
                    tell(f"Run {index} {describe_exit(process.returncode)}.")
        return Ran(count, failures, monotonic() - start)
    finally:
        if running:
            _stop([process for _, _, process in running.values()])


def _start(argv: list[str], layout: Layout, slot: Slot) -> "subprocess.Popen[bytes]":
    parent = os.getpid()

    def settle() -> None:
        SYSTEM.set_affinity(slot.cpus)
        follow_parent(parent, signal.SIGKILL)

    try:
        env = layout_variables(layout, slot)
        return subprocess.Popen(argv, stdin=subprocess.DEVNULL, env=env, preexec_fn=settle)
    except OSError as error:
        raise InputError(f"{argv[0]} could not be started: {error.strerror}") from None


def _stop(processes: Sequence["subprocess.Popen[bytes]"]) -> None:
    deadline = monotonic() + _GRACE_SECONDS
    for process in processes:
        process.terminate()
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - monotonic()))
    kill_descendants()
