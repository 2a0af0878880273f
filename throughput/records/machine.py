"""The part of a machine that this process may use, and the software on it."""

from collections.abc import Mapping

from msgspec import Struct, field
from msgspec.structs import replace


class Cpu(Struct, frozen=True):
    """A logical CPU. Siblings share a `core`, which is the lowest CPU id on that core."""

    id: int
    core: int
    socket: int = 0
    node: int = 0


class Cache(Struct, frozen=True):
    """One level of data cache. The usable CPUs reach `count` separate caches of this size."""

    level: int
    size_bytes: int
    count: int


class Gpu(Struct, frozen=True):
    """A card, or one MIG instance of a card.

    `near_cpus` are the ids of the CPUs nearest to it. An `exclusive` card takes one process at a
    time.
    """

    uuid: str
    name: str | None = None
    memory_bytes: int | None = None
    free_bytes: int | None = None
    near_cpus: tuple[int, ...] = ()
    exclusive: bool = False
    other_processes: int | None = None


class GpuSet(Struct, frozen=True):
    """The usable GPUs. `problem` says why there are no more than these."""

    cards: tuple[Gpu, ...] = ()
    driver: str | None = None
    mps: bool = False
    problem: str | None = None


class Machine(Struct, frozen=True):
    """The hardware that this process may use, within its affinity mask and cgroup limits."""

    model: str
    cpus: tuple[Cpu, ...]
    memory_bytes: int
    available_bytes: int
    quota_cpus: float | None = None
    caches: tuple[Cache, ...] = ()
    vector_flags: tuple[str, ...] = ()
    gpus: GpuSet = GpuSet()
    can_pin: bool = True
    # What could not be read or done on this machine, in words.
    limitations: tuple[str, ...] = field(default=(), name="blind_spots")
    # On a chip with two kinds of core, the CPUs of the slower kind.
    slow_cpus: tuple[int, ...] = ()
    # The CPUs of each L3 cache, if there are several.
    l3_groups: tuple[tuple[int, ...], ...] = ()
    # A batch system may allocate some CPUs, and trust the job to take no more.
    enforces_quota: bool = True

    @property
    def cpu_ids(self) -> tuple[int, ...]:
        return tuple(cpu.id for cpu in self.cpus)

    @property
    def cores(self) -> int:
        """The number of physical cores."""
        return len({cpu.core for cpu in self.cpus})

    @property
    def usable_cpus(self) -> float:
        """The number of CPUs, or the CPU quota if that is lower. It may be a fraction."""
        return min(len(self.cpus), self.quota_cpus or len(self.cpus))

    @property
    def usable_cores(self) -> float:
        """The number of cores, or the CPU quota if that is lower. It may be a fraction."""
        return min(self.cores, self.usable_cpus)

    @property
    def whole_cpus(self) -> int:
        """The usable CPUs as a count of processes, since a quota may be a fraction."""
        return max(1, int(self.usable_cpus))

    @property
    def whole_cores(self) -> int:
        """The usable cores, rounded down as in `whole_cpus`."""
        return max(1, int(self.usable_cores))


def with_caches(machine: Machine, levels: Mapping[int, Mapping[tuple[int, ...], int]]) -> Machine:
    """Return the machine with the caches that its usable CPUs reach.

    For each level, `levels` maps the ids of the CPUs that share a cache to its size in bytes.
    """
    usable = set(machine.cpu_ids)
    caches = []
    l3_groups = []
    for level, sizes in sorted(levels.items()):
        reached = [cpus for cpus in sizes if usable.intersection(cpus)]
        if reached:
            largest_bytes = max(sizes[cpus] for cpus in reached)
            caches.append(Cache(level, largest_bytes, len(reached)))
        if level == 3 and len(reached) > 1:
            l3_groups = [tuple(sorted(usable.intersection(cpus))) for cpus in reached]
    return replace(machine, caches=tuple(caches), l3_groups=tuple(sorted(l3_groups)))


class ThreadPool(Struct, frozen=True):
    """A BLAS or OpenMP build that the workload loads. `kernel` is the CPU type it runs code for."""

    api: str
    library: str
    file: str
    version: str | None = None
    kernel: str | None = None
    threading: str | None = None


class Environment(Struct, frozen=True):
    """The software that a run was measured with. `variables` are as the user had set them."""

    os: str
    python: str
    packages: dict[str, str]
    variables: dict[str, str]
    thread_pools: tuple[ThreadPool, ...] = ()


class Offer(Struct, frozen=True):
    """A machine that was not measured. `price` is for an hour, and `memory` is in bytes."""

    cores: int | None
    gpus: int | None
    price: float | None
    name: str | None = None
    vcpus: int | None = None
    memory: int | None = None
