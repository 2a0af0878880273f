"""Linux: affinity, and the counters in /proc and /sys."""

import ctypes
import os
import random
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil

from throughput.records.machine import GpuSet, Machine
from throughput.stats import max_known, mean_known
from throughput.system.base import CpuTimes, MemoryUse, Sensors, ThreadTimes
from throughput.system.linux import kernel_files, slurm
from throughput.system.linux.kernel_files import ROOT, read_int, read_table, read_text
from throughput.system.posix import Posix

_CLOCKS_READ = 2
_CPU_SENSORS = ("coretemp", "k10temp", "zenpower", "cpu_thermal")


class Linux(Posix):
    """`root` holds the /proc and /sys that describe the machine. Tests give recorded ones."""

    pins_threads = knows_peak_memory = counts_ended_children = True

    def __init__(self, root: Path = ROOT) -> None:
        self._root = root

    def read_machine(self, gpus: GpuSet) -> Machine:
        machine = kernel_files.read_machine(self._root, _usable_cpus(), gpus)
        return slurm.within_allocation(machine, os.environ, psutil.Process().memory_info().rss)

    def kernel_id(self) -> str:
        return read_text("/proc/sys/kernel/random/boot_id") or super().kernel_id()

    def affinity(self) -> tuple[int, ...]:
        return tuple(sorted(os.sched_getaffinity(0)))

    def set_affinity(self, cpus: Collection[int]) -> None:
        os.sched_setaffinity(0, cpus)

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
        # Before Linux 5.19 or so, the kernel waits 10 ms for each CPU's speed.
        cpus = random.sample(sorted(cpus), min(len(cpus), _CLOCKS_READ))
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

    def process_trees(self, ancestor: int, roots: Collection[int]) -> dict[int, list[int]]:
        """Read each process's own list of children, where psutil would read every process."""
        if not Path("/proc/thread-self/children").exists():  # A kernel can be built without it.
            return super().process_trees(ancestor, roots)
        trees = {root: [root] for root in roots}
        for tree in trees.values():
            for pid in tree:  # It grows as it is walked.
                for thread in _threads_of(pid):
                    tree += map(int, read_text(f"/proc/{pid}/task/{thread}/children").split())
        return trees

    def thread_times(self, pid: int) -> dict[int, ThreadTimes]:
        times = {}
        for thread in _threads_of(pid):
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


def _threads_of(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/task")  # noqa: PTH208
    except OSError:
        return []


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
    mappings = read_text("/proc/self/maps").splitlines()
    files = {line.split(maxsplit=5)[-1] for line in mappings if "/libgomp" in line}
    for path in (file for file in files if Path(file).name.startswith("libgomp")):
        with suppress(OSError, AttributeError):  # A build from before GCC 6 can't tell.
            openmp = ctypes.CDLL(path)
            for place in range(openmp.omp_get_num_places()):
                ids = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
                openmp.omp_get_place_proc_ids(place, ids)
                cpus.update(ids)
    return cpus
