"""What this machine has, and how much of it processes use. Any may end while it is being read."""

import resource
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TypeVar

import psutil

from throughput.records.machine import Machine
from throughput.system import SYSTEM

T = TypeVar("T")


def this_machine() -> Machine:
    from throughput.machine.gpus import find_gpus  # NVML's bindings are slow to import.

    return SYSTEM.read_machine(find_gpus())


def room_for_one_process(machine: Machine) -> int:
    """Return the bytes that this process may still take, within any `ulimit -v`."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return machine.available_bytes
    return max(0, min(machine.available_bytes, limit - psutil.Process().memory_info().vms))


def process_trees(ancestor: int, roots: Collection[int]) -> dict[int, list[int]]:
    """Map each of `roots`, which are children of `ancestor`, to itself and its descendants."""
    trees = {root: [root] for root in roots}
    root_of = {root: root for root in roots}
    with suppress(psutil.Error, OSError):
        for process in psutil.Process(ancestor).children(recursive=True):  # Parents come first.
            with suppress(psutil.Error):
                if process.pid not in root_of and (root := root_of.get(process.ppid())):
                    root_of[process.pid] = root
                    trees[root].append(process.pid)
    return trees


def cpu_seconds(tree: Collection[int]) -> float | None:
    """Return the CPU time of these processes and of the children that they have waited for."""
    times = []
    for pid in tree:
        with suppress(psutil.Error, OSError):
            times.append(sum(psutil.Process(pid).cpu_times()[:4]))
    return sum(times) if times else None


def traffic_bytes() -> dict[str, int]:
    """Return the disk and network totals that can be read. Loopback traffic is left out."""
    totals: dict[str, int] = {}
    if disk := _if_readable(psutil.disk_io_counters):
        totals |= {"disk_read": disk.read_bytes, "disk_write": disk.write_bytes}
    if interfaces := _if_readable(lambda: psutil.net_io_counters(pernic=True)):
        outward = [counters for name, counters in interfaces.items() if name not in ("lo", "lo0")]
        totals["network_received"] = sum(counters.bytes_recv for counters in outward)
        totals["network_sent"] = sum(counters.bytes_sent for counters in outward)
    return totals


def _if_readable(read: Callable[[], T]) -> T | None:
    try:
        return read()
    except (OSError, NotImplementedError):
        return None
