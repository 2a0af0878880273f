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

# Before Linux 5.19 or so, the kernel waits 10 ms for each CPU's speed, so only a few are read.
_CLOCKS_READ = 2
_CPU_SENSORS = ("coretemp", "k10temp", "zenpower", "cpu_thermal")


class Linux(Posix):
    """Reads a Linux machine. `root` holds its /proc and /sys, and tests give recorded ones."""

    knows_peak_memory = True
    counts_ended_children = True

    def __init__(self, root: Path = ROOT) -> None:
        self._root = root

    def read_machine(self, gpus: GpuSet) -> Machine:
        """Describe the hardware that this process may use, within its cgroups and any Slurm job."""
        machine = kernel_files.read_machine(self._root, _usable_cpus(), gpus)
        used_bytes = psutil.Process().memory_info().rss
        return slurm.within_allocation(machine, os.environ, used_bytes)

    def kernel_id(self) -> str:
        """Return a name that all the containers of one running machine share."""
        return read_text("/proc/sys/kernel/random/boot_id") or super().kernel_id()

    def affinity(self) -> tuple[int, ...]:
        return tuple(sorted(os.sched_getaffinity(0)))

    def set_affinity(self, cpus: Collection[int]) -> None:
        os.sched_setaffinity(0, cpus)

    def cpu_times(self) -> dict[int, CpuTimes]:
        """Return each CPU's idle and stolen time so far, by its id, from /proc/stat.

        psutil lists CPUs by position, which fails if one is offline. On a tickless kernel idle time
        is exact and busy time only sampled, so callers work out the busy time from the idle.
        """
        ticks_per_second = os.sysconf("SC_CLK_TCK")
        times = {}
        for line in read_text(self._root / "proc/stat").splitlines():
            name, *fields = line.split(maxsplit=9)
            if not name.startswith("cpu") or name == "cpu":  # The line "cpu" has the sums.
                continue
            ticks = [int(field) for field in fields[:8]]
            if not any(ticks):  # Sandboxes such as gVisor report all zeros.
                continue

            _user, _nice, _system, idle, iowait, _irq, _softirq, steal = ticks
            cpu = int(name.removeprefix("cpu"))
            times[cpu] = CpuTimes((idle + iowait) / ticks_per_second, steal / ticks_per_second)
        return times

    def throttled_seconds(self) -> float | None:
        """Return how long a CPU quota has held this process back, or None if there is no quota."""
        return kernel_files.throttled_seconds(self._quota) if self._quota else None

    @cached_property
    def _quota(self) -> kernel_files.Quota | None:
        return kernel_files.cpu_quota(self._root)

    def sensors(self, cpus: Collection[int]) -> Sensors:
        """Read the clock speed of a few of these CPUs, and the hottest package's temperature.

        They come from cpufreq and hwmon. A VM has only a nominal clock speed, which is left out.
        """
        sampled_cpus = random.sample(sorted(cpus), min(len(cpus), _CLOCKS_READ))
        folder = self._root / "sys/devices/system/cpu"
        kilohertz = mean_known(
            read_int(folder / f"cpu{cpu}/cpufreq/scaling_cur_freq") for cpu in sampled_cpus
        )
        millidegrees = max_known(
            read_int(sensor / "temp1_input")
            for sensor in self._root.glob("sys/class/hwmon/hwmon*")
            if read_text(sensor / "name") in _CPU_SENSORS
        )
        return Sensors(
            clock_hertz=None if kilohertz is None else kilohertz * 1e3,
            temperature_celsius=None if millidegrees is None else millidegrees / 1e3,
        )

    def process_trees(self, ancestor: int, roots: Collection[int]) -> dict[int, list[int]]:
        """Map each of `roots`, which are children of `ancestor`, to itself and its descendants.

        This reads each process's own list of children, where psutil would read every process.
        """
        if not Path("/proc/thread-self/children").exists():  # A kernel can be built without it.
            return super().process_trees(ancestor, roots)
        trees = {root: [root] for root in roots}
        for tree in trees.values():
            for pid in tree:  # It grows as it is walked.
                for thread in _threads_of(pid):
                    children = read_text(f"/proc/{pid}/task/{thread}/children").split()
                    tree.extend(map(int, children))
        return trees

    def thread_times(self, pid: int) -> dict[int, ThreadTimes]:
        """Return how long each thread of a process has run, and waited for a CPU, by its id."""
        times = {}
        for thread in _threads_of(pid):
            nanoseconds = read_text(f"/proc/{pid}/task/{thread}/schedstat").split()
            if nanoseconds:
                cpu_seconds = int(nanoseconds[0]) / 1e9
                wait_seconds = int(nanoseconds[1]) / 1e9
                times[int(thread)] = ThreadTimes(cpu_seconds, wait_seconds)
        return times

    def memory_use(self, pid: int) -> MemoryUse | None:
        """Return a process's peak memory: what it holds now, plus what it has given back since.

        The result has its fair share of all its pages, and then those that are its alone. It is
        None if they can't be read.
        """
        pages = read_table(f"/proc/{pid}/smaps_rollup")
        status = read_table(f"/proc/{pid}/status")
        if "Pss" not in pages or "VmHWM" not in status:
            return None

        released = status["VmHWM"] - status["VmRSS"]  # The peak resident size, less the present.
        # The training data, which workers map from one file, counts as private until a second
        # worker reads it. Its pages are clean or on tmpfs, so both kinds are left out.
        private = pages["Private_Dirty"] - pages.get("Pss_Shmem", 0)
        return MemoryUse(pages["Pss"] + released, max(private, 0) + released)


def _threads_of(pid: int) -> list[str]:
    """Return the ids of a process's threads, or none if it has ended."""
    try:
        return os.listdir(f"/proc/{pid}/task")  # noqa: PTH208
    except OSError:
        return []


def _usable_cpus() -> set[int]:
    """Return the calling thread's CPUs, with any that OpenMP has taken out of its mask."""
    current = os.sched_getaffinity(0)
    openmp_cpus = _openmp_places()
    if openmp_cpus <= current:
        return current

    # GOMP_CPU_AFFINITY may name CPUs that are absent or not ours. The kernel leaves those out.
    os.sched_setaffinity(0, current | openmp_cpus)
    granted = os.sched_getaffinity(0)
    os.sched_setaffinity(0, current)
    return granted


def _openmp_places() -> set[int]:
    """Return the CPUs that GNU OpenMP found when it was loaded, if it binds its threads.

    Under OMP_PROC_BIND it narrows the loading thread to one CPU, so a notebook that has imported
    xgboost would otherwise take the machine for a single CPU.
    """
    cpus: set[int] = set()
    mappings = read_text("/proc/self/maps").splitlines()
    files = {line.split(maxsplit=5)[-1] for line in mappings if "/libgomp" in line}
    libraries = [file for file in files if Path(file).name.startswith("libgomp")]
    for path in libraries:
        with suppress(OSError, AttributeError):  # A build from before GCC 6 can't tell.
            openmp = ctypes.CDLL(path)
            for place in range(openmp.omp_get_num_places()):
                ids = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
                openmp.omp_get_place_proc_ids(place, ids)
                cpus.update(ids)
    return cpus
