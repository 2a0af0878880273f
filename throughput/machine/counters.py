"""Machine-wide counters and sensors, read at the two ends of a window."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

from throughput.machine.files import ROOT, read_int, read_text
from throughput.stats import max_known, mean_known

T = TypeVar("T")

_CPU_SENSORS = ("coretemp", "k10temp", "zenpower", "cpu_thermal")


class CpuTimes(NamedTuple):
    idle_seconds: float
    steal_seconds: float


def cpu_times(root: Path = ROOT) -> dict[int, CpuTimes]:
    """Return each CPU's idle and stolen time, by id.

    Idle time is exact on a tickless kernel, whereas busy time is sampled, so callers derive the
    one from the other. psutil lists CPUs by position, which is wrong when one is offline.
    """
    ticks_per_second = os.sysconf("SC_CLK_TCK")
    times = {}
    for line in read_text(root / "proc/stat").splitlines():
        name, *fields = line.split(maxsplit=9)
        if name.startswith("cpu") and name != "cpu":
            ticks = [int(field) for field in fields[:8]]
            if any(ticks):  # Sandboxes such as gVisor report all zeros.
                idle, steal = ticks[3] + ticks[4], ticks[7]
                times[int(name[3:])] = CpuTimes(idle / ticks_per_second, steal / ticks_per_second)
    return times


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


def clock_hertz(cpus: Collection[int], root: Path = ROOT) -> float | None:
    """Return the mean clock speed. A VM has only a nominal one, which is not worth reporting."""
    folder = root / "sys/devices/system/cpu"
    kilohertz = mean_known(read_int(folder / f"cpu{cpu}/cpufreq/scaling_cur_freq") for cpu in cpus)
    return kilohertz and kilohertz * 1e3


def temperature_celsius(root: Path = ROOT) -> float | None:
    """Return the hottest CPU package."""
    millidegrees = max_known(
        read_int(folder / "temp1_input")
        for folder in root.glob("sys/class/hwmon/hwmon*")
        if read_text(folder / "name") in _CPU_SENSORS
    )
    return millidegrees and millidegrees / 1e3


def _if_readable(read: Callable[[], T]) -> T | None:
    try:
        return read()
    except (OSError, NotImplementedError):
        return None
