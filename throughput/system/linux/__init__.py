"""Linux: affinity, `prctl`, and the counters in /proc and /sys."""

import ctypes
import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from throughput.records.machine import GpuSet, Machine
from throughput.stats import max_known, mean_known
from throughput.system.base import CpuTimes, MemoryUse, Sensors, System, ThreadTimes
from throughput.system.linux import kernel_files
from throughput.system.linux.kernel_files import ROOT, read_int, read_table, read_text

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_CPU_SENSORS = ("coretemp", "k10temp", "zenpower", "cpu_thermal")


class Linux(System):
    """`root` holds the /proc and /sys that describe the machine. Tests give recorded ones."""

    can_fork = adopts_orphans = True

    def __init__(self, root: Path = ROOT) -> None:
        self._root = root

    def read_machine(self, gpus: GpuSet) -> Machine:
        return kernel_files.read_machine(self._root, _usable_cpus(), gpus)

    def kernel_id(self) -> str:
        return read_text("/proc/sys/kernel/random/boot_id") or super().kernel_id()

    def affinity(self) -> tuple[int, ...]:
        return tuple(sorted(os.sched_getaffinity(0)))

    def set_affinity(self, cpus: Collection[int]) -> None:
        os.sched_setaffinity(0, cpus)

    def follow_parent(self, signal_number: int) -> None:
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        libc.prctl(_PR_SET_PDEATHSIG, int(signal_number), 0, 0, 0)

    def has_other_threads(self) -> bool:
        names = [read_text(path) for path in Path("/proc/self/task").glob("*/comm")]
        # Arrow's allocator keeps a thread, and handles forks by itself.
        return sum(name != "jemalloc_bg_thd" for name in names) != 1

    def cpu_times(self) -> dict[int, CpuTimes]:
        """Read idle and stolen time. psutil lists CPUs by position, which fails if one is offline.

        On a tickless kernel idle time is exact and busy time only sampled, so callers work out
        the busy time from the idle.
        """
        ticks_per_second = os.sysconf("SC_CLK_TCK")
        times = {}
        for line in read_text(self._root / "proc/stat").splitlines():
            name, *fields = line.split(maxsplit=9)
            if name.startswith("cpu") and name != "cpu":
                ticks = [int(field) for field in fields[:8]]
                if any(ticks):  # Sandboxes such as gVisor report all zeros.
                    idle, steal = ticks[3] + ticks[4], ticks[7]
                    times[int(name[3:])] = CpuTimes(
                        idle / ticks_per_second, steal / ticks_per_second
                    )
        return times

    def throttled_seconds(self) -> float | None:
        return kernel_files.throttled_seconds(self._quota) if self._quota else None

    @cached_property
    def _quota(self) -> kernel_files.Quota | None:
        return kernel_files.cpu_quota(self._root)

    def sensors(self, cpus: Collection[int]) -> Sensors:
        """Read cpufreq and hwmon. A VM has only a nominal clock speed, which is left out."""
        folder = self._root / "sys/devices/system/cpu"
        kilohertz = mean_known(
            read_int(folder / f"cpu{cpu}/cpufreq/scaling_cur_freq") for cpu in cpus
        )
        millidegrees = max_known(
            read_int(sensor / "temp1_input")
            for sensor in self._root.glob("sys/class/hwmon/hwmon*")
            if read_text(sensor / "name") in _CPU_SENSORS
        )
        return Sensors(kilohertz and kilohertz * 1e3, millidegrees and millidegrees / 1e3)

    def thread_times(self, pid: int) -> dict[int, ThreadTimes]:
        times = {}
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208
                if fields := read_text(f"/proc/{pid}/task/{thread}/schedstat").split():
                    times[int(thread)] = ThreadTimes(int(fields[0]) / 1e9, int(fields[1]) / 1e9)
        return times

    def memory_use(self, pid: int) -> MemoryUse | None:
        """Add what the process has given back since its peak to what it holds now."""
        pages, status = read_table(f"/proc/{pid}/smaps_rollup"), read_table(f"/proc/{pid}/status")
        if "Pss" not in pages or "VmHWM" not in status:
            return None
        released = status["VmHWM"] - status["VmRSS"]
        # The mapped data is private only until a second worker reads it. It is clean, or on tmpfs.
        private = pages["Private_Dirty"] - pages.get("Pss_Shmem", 0)
        return MemoryUse(pages["Pss"] + released, max(private, 0) + released)


def _usable_cpus() -> set[int]:
    """Return the calling thread's CPUs, with any that OpenMP has taken out of its mask."""
    own = os.sched_getaffinity(0)
    if (places := _openmp_places()) <= own:
        return own
    # GOMP_CPU_AFFINITY may name CPUs that are absent or not ours. The kernel leaves those out.
    os.sched_setaffinity(0, own | places)
    granted = os.sched_getaffinity(0)
    os.sched_setaffinity(0, own)
    return granted


def _openmp_places() -> set[int]:
    """Return the mask that libgomp found when it was loaded.

    Under OMP_PROC_BIND it narrows the loading thread to one CPU, so a notebook that has imported
    xgboost would otherwise take the machine for a single CPU.
    """
    cpus: set[int] = set()
    for path in set(re.findall(r"/.*/libgomp[^/\s]*$", read_text("/proc/self/maps"), re.MULTILINE)):
        with suppress(OSError, AttributeError):  # A build from before GCC 6 can't tell.
            openmp = ctypes.CDLL(path)
            for place in range(openmp.omp_get_num_places()):
                ids = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
                openmp.omp_get_place_proc_ids(place, ids)
                cpus.update(ids)
    return cpus
