"""CPU time, threads and memory of other processes, any of which may end while it is read."""

import os
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import psutil

from throughput.machine.files import read_table, read_text


class ThreadTimes(NamedTuple):
    cpu_seconds: float
    wait_seconds: float


class MemoryUse(NamedTuple):
    """Peak memory: the process's fair share of all its pages, and those that are its alone."""

    share_bytes: int
    private_bytes: int


def process_trees(ancestor: int, heads: Collection[int]) -> dict[int, list[int]]:
    """Map each of `heads`, which are children of `ancestor`, to itself and its descendants."""
    members = {head: [head] for head in heads}
    head_of = {head: head for head in heads}
    with suppress(psutil.Error, OSError):
        for process in psutil.Process(ancestor).children(recursive=True):  # Parents come first.
            with suppress(psutil.Error):
                if process.pid not in head_of and (head := head_of.get(process.ppid())):
                    head_of[process.pid] = head
                    members[head].append(process.pid)
    return members


def cpu_seconds(family: Collection[int]) -> float | None:
    """Return the CPU time of these processes and of the children that they have waited for."""
    times = []
    for pid in family:
        with suppress(psutil.Error, OSError):
            times.append(sum(psutil.Process(pid).cpu_times()[:4]))
    return sum(times) if times else None


def thread_times(pid: int) -> dict[int, ThreadTimes]:
    """Return how long each live thread has run, and has waited on a run queue for its turn."""
    times = {}
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208
            if fields := read_text(f"/proc/{pid}/task/{thread}/schedstat").split():
                times[int(thread)] = ThreadTimes(int(fields[0]) / 1e9, int(fields[1]) / 1e9)
    return times


def memory_use(pid: int) -> MemoryUse | None:
    """Return what the process holds now, plus what it has given back since its peak."""
    pages, status = read_table(f"/proc/{pid}/smaps_rollup"), read_table(f"/proc/{pid}/status")
    if "Pss" not in pages or "VmHWM" not in status:
        return None
    released = status["VmHWM"] - status["VmRSS"]
    # The mapped data is private only until a second worker reads it. It is clean, or on a tmpfs.
    private = pages["Private_Dirty"] - pages.get("Pss_Shmem", 0)
    return MemoryUse(pages["Pss"] + released, max(private, 0) + released)
