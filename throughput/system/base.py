"""What the package asks of an operating system, with the answers that hold on any of them."""

import platform
from collections.abc import Collection
from typing import NamedTuple

import psutil

from throughput.records.machine import Cpu, GpuSet, Machine

NO_AFFINITY = "This OS has no CPU affinity, so workers were not pinned."
NO_TOPOLOGY = "The CPU topology is not readable, so only the core count is known."
NO_COUNTERS = "There is no /proc, so quotas, thread use, waiting and outside load are unknown."


class CpuTimes(NamedTuple):
    idle_seconds: float
    steal_seconds: float


class ThreadTimes(NamedTuple):
    """How long a thread has run, and how long it has waited on a run queue for its turn."""

    cpu_seconds: float
    wait_seconds: float


class MemoryUse(NamedTuple):
    """A process's peak memory: its fair share of all its pages, and those that are its alone."""

    share_bytes: int
    private_bytes: int


class Sensors(NamedTuple):
    """The mean clock speed of some CPUs, and the temperature of the hottest package."""

    clock_hertz: float | None = None
    temperature_celsius: float | None = None


class System:
    """A subclass overrides what its OS can do better. What can't be read is None, or empty."""

    # Whether a process that has imported a training library can fork workers.
    can_fork = False
    # Whether `follow_parent` also makes a process the parent of its orphaned descendants.
    adopts_orphans = False

    def read_machine(self, gpus: GpuSet) -> Machine:
        """Describe the hardware that this process may use."""
        cpus, memory = psutil.cpu_count() or 1, psutil.virtual_memory()
        cores = psutil.cpu_count(logical=False) or cpus
        return Machine(
            model=platform.processor() or platform.machine(),
            cpus=tuple(Cpu(cpu, core=cpu % cores) for cpu in range(cpus)),
            memory_bytes=memory.total,
            available_bytes=memory.available,
            gpus=gpus,
            can_pin=False,
            limitations=(NO_AFFINITY, NO_TOPOLOGY, NO_COUNTERS),
        )

    def kernel_id(self) -> str:
        """Return a name that all the containers of one running machine share."""
        return platform.node()

    def affinity(self) -> tuple[int, ...] | None:
        """Return the CPUs that the calling thread may run on."""
        return None

    def set_affinity(self, cpus: Collection[int]) -> None:
        """Keep the calling thread, and the threads that it starts from now on, to these CPUs."""

    def follow_parent(self, signal_number: int) -> None:
        """Have this process sent a signal when its parent dies."""

    def has_other_threads(self) -> bool:
        """Whether this process has a thread that a forked child would miss."""
        return True

    def cpu_times(self) -> dict[int, CpuTimes]:
        """Return each CPU's totals so far, by its id."""
        return {}

    def throttled_seconds(self) -> float | None:
        """Return how long a CPU quota has held this process's group back, over all its CPUs."""
        return None

    def sensors(self, cpus: Collection[int]) -> Sensors:
        return Sensors()

    def thread_times(self, pid: int) -> dict[int, ThreadTimes]:
        """Return the totals of each live thread of a process, by the thread's id."""
        return {}

    def memory_use(self, pid: int) -> MemoryUse | None:
        return None
