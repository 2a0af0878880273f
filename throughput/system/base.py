"""What the package reads from an operating system, with the answers that psutil has on any."""

import platform
import shlex
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from throughput.records.machine import Cpu, GpuSet, Machine

NO_AFFINITY = "This OS has no CPU affinity, so workers were not pinned."
NO_TOPOLOGY = "The CPU topology is not readable, so only the core count is known."
NO_COUNTERS = "There is no /proc, so quotas, thread use, waiting and stolen time are unknown."
SHARED_PAGES = "Memory that workers share is counted once for each, so their total is too high."


class CpuTimes(NamedTuple):
    """How long one CPU has been idle, and how long a hypervisor has given it to other machines."""

    idle_seconds: float
    steal_seconds: float | None = None


class ThreadTimes(NamedTuple):
    """How long a thread has run, and how long it has waited on a run queue for its turn."""

    cpu_seconds: float
    wait_seconds: float


class MemoryUse(NamedTuple):
    """A process's memory: its fair share of all its pages, and those that are its alone."""

    share_bytes: int
    private_bytes: int


class Sensors(NamedTuple):
    """The mean clock speed of some CPUs, and the temperature of the hottest package."""

    clock_hertz: float | None = None
    temperature_celsius: float | None = None


class System:
    """Reads a machine's hardware and counters, in the ways that work on any operating system.

    A subclass overrides what its OS can do better. What can't be read is None, or empty. Any
    process may end while it is being read.
    """

    # Whether `memory_use` is a process's peak. If not, it is the present use, and must be sampled.
    knows_peak_memory = False
    # Whether `cpu_seconds` includes the children that have ended.
    counts_ended_children = False
    # The value of CUDA_VISIBLE_DEVICES that hides every card.
    no_gpus = ""

    def read_machine(self, gpus: GpuSet) -> Machine:
        """Describe the hardware that this process may use.

        `gpus` have been found by the caller. The result's `limitations` tell the user what can't be
        measured here.
        """
        cpus = psutil.cpu_count() or 1
        memory = psutil.virtual_memory()
        cores = psutil.cpu_count(logical=False) or cpus
        return Machine(
            model=platform.processor() or platform.machine(),
            cpus=tuple(Cpu(cpu, core=cpu % cores) for cpu in range(cpus)),
            memory_bytes=memory.total,
            available_bytes=memory.available,
            gpus=gpus,
            can_pin=False,
            limitations=(NO_AFFINITY, NO_TOPOLOGY, NO_COUNTERS, SHARED_PAGES),
        )

    def kernel_id(self) -> str:
        """Return a name that all the containers of one running machine share.

        It shows when two hosts of a cluster are really the same CPUs.
        """
        return platform.node()

    def affinity(self) -> tuple[int, ...] | None:
        """Return the CPUs that the calling thread may run on, or None if the OS can't tell."""
        return None

    def set_affinity(self, cpus: Collection[int]) -> None:
        """Keep the calling thread to these CPUs, if the OS can.

        On Linux, the threads that it starts inherit them. On Windows, the whole process gets them.
        """

    def cpu_times(self) -> dict[int, CpuTimes]:
        """Return each CPU's totals so far, by its id."""
        per_cpu = psutil.cpu_times(percpu=True)
        return {cpu: CpuTimes(times.idle) for cpu, times in enumerate(per_cpu)}

    def throttled_seconds(self) -> float | None:
        """Return how long a CPU quota has held this process's group back, over all its CPUs."""
        return None

    def sensors(self, cpus: Collection[int]) -> Sensors:
        """Return the clock speed of these CPUs and the machine's temperature, if known."""
        return Sensors()

    def process_trees(self, ancestor: int, roots: Collection[int]) -> dict[int, list[int]]:
        """Map each of `roots`, which are children of `ancestor`, to itself and its descendants."""
        trees = {root: [root] for root in roots}
        root_of = {root: root for root in roots}
        with suppress(psutil.Error, OSError):
            for process in psutil.Process(ancestor).children(recursive=True):  # Parents come first.
                if process.pid in root_of:
                    continue
                with suppress(psutil.Error):
                    root = root_of.get(process.ppid())
                    if root:
                        root_of[process.pid] = root
                        trees[root].append(process.pid)
        return trees

    def cpu_seconds(self, tree: Sequence[int]) -> float | None:
        """Return the CPU time of a process and its descendants, given by id, or None if unknown."""
        times = []
        for pid in tree:
            with suppress(psutil.Error, OSError):
                # User and system time, of the process and then of its children that have ended.
                times.append(sum(psutil.Process(pid).cpu_times()[:4]))
        return sum(times) if times else None

    def thread_times(self, pid: int) -> dict[int, ThreadTimes]:
        """Return the totals of each live thread of a process, by the thread's id."""
        return {}

    def memory_use(self, pid: int) -> MemoryUse | None:
        """Return a process's memory, or None if it can't be read. See `knows_peak_memory`."""
        try:
            resident_bytes = psutil.Process(pid).memory_info().rss
        except (psutil.Error, OSError):
            return None
        return MemoryUse(resident_bytes, resident_bytes)

    def own_usage(self) -> dict[str, int]:
        """Return this process's context switches and page faults, by their names in `Telemetry`.

        `Telemetry` is the record of what was counted while models were timed.
        """
        return {}

    def address_space_left(self) -> int | None:
        """Return the bytes that this process may still map, if there is a limit on those."""
        return None

    def quoted(self, word: str) -> str:
        """Return an argument as a user would type it in this system's shell."""
        return shlex.quote(word)

    def command_line(self, words: Iterable[str]) -> str:
        """Return a command as a user would type it in this system's shell."""
        return " ".join(map(self.quoted, words))
