"""What this machine has, and the traffic on its disks and its network."""

import re
from collections.abc import Callable
from typing import TypeVar

import psutil

from throughput.records.machine import Machine
from throughput.system import SYSTEM

T = TypeVar("T")
_LOOPBACK = re.compile("lo0?|Loopback Pseudo-Interface .*")


def this_machine() -> Machine:
    """Describe the CPUs, memory and GPUs that this process may use."""
    from throughput.machine.gpus import find_gpus  # NVML's bindings are slow to import.

    return SYSTEM.read_machine(find_gpus())


def room_for_one_process(machine: Machine) -> int:
    """Return the bytes that this process may still take, within any `ulimit -v`."""
    left = SYSTEM.address_space_left()
    return machine.available_bytes if left is None else min(machine.available_bytes, left)


def traffic_bytes() -> dict[str, int]:
    """Return the machine's disk and network totals so far, leaving out any that can't be read.

    Two readings give the traffic while models were timed. Loopback traffic does not count.
    """
    totals: dict[str, int] = {}
    disk = _if_readable(psutil.disk_io_counters)
    if disk:
        totals["disk_read"] = disk.read_bytes
        totals["disk_write"] = disk.write_bytes

    interfaces = _if_readable(lambda: psutil.net_io_counters(pernic=True))
    if interfaces:
        outward = [
            counters for name, counters in interfaces.items() if not _LOOPBACK.fullmatch(name)
        ]
        totals["network_received"] = sum(counters.bytes_recv for counters in outward)
        totals["network_sent"] = sum(counters.bytes_sent for counters in outward)
    return totals


def _if_readable(read: Callable[[], T]) -> T | None:
    """Return what `read` returns, or None if this system can't provide it."""
    try:
        return read()
    except (OSError, NotImplementedError):
        return None
