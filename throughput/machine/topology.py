"""The CPUs, caches and memory that this process may use."""

import ctypes
import os
import platform
import re
import resource
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from throughput.machine import cgroups
from throughput.machine.files import ROOT, read_cpu_list, read_int, read_table, read_text
from throughput.machine.gpus import find_gpus
from throughput.records.machine import Cache, Cpu, GpuSet, Machine

_VECTOR_FLAGS = ("sse4_2", "avx", "avx2", "avx512f", "asimd", "sve")


def this_machine() -> Machine:
    return read_machine(ROOT, affinity_mask(), find_gpus())


def room_for_one_process(machine: Machine) -> int:
    """Return the bytes that this process may still take, within any `ulimit -v`."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return machine.available_bytes
    return max(0, min(machine.available_bytes, limit - psutil.Process().memory_info().vms))


def affinity_mask() -> set[int] | None:
    """Return the CPUs of the calling thread, or None where the OS has no such notion."""
    if not hasattr(os, "sched_getaffinity"):
        return None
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


def read_machine(root: Path, mask: Collection[int] | None, gpus: GpuSet) -> Machine:
    """Describe the machine whose /proc and /sys are under `root`."""
    ids = sorted(mask or range(psutil.cpu_count() or 1))
    system = root / "sys/devices/system"
    cpus = _read_cpus(system, ids)
    cpuinfo = read_text(root / "proc/cpuinfo")
    flags = (_field(cpuinfo, "flags|Features") or "").split()
    quota = cgroups.cpu_quota(root)
    limits = [_physical_memory(root), *cgroups.memory_limits(root)]

    limitations = []
    if mask is None:
        limitations.append("This OS has no CPU affinity, so workers were not pinned.")
    if cpus is None:
        limitations.append("The CPU topology is not readable, so only the core count is known.")
        cores = len(ids) if mask else psutil.cpu_count(logical=False) or len(ids)
        cpus = tuple(Cpu(cpu, core=ids[position % cores]) for position, cpu in enumerate(ids))
    if not cpuinfo:
        limitations.append(
            "There is no /proc, so quotas, thread use, waiting and outside load are unknown."
        )
    return Machine(
        model=_field(cpuinfo, "model name") or platform.processor() or platform.machine(),
        cpus=cpus,
        memory_bytes=min(limit.limit_bytes for limit in limits),
        available_bytes=min(limit.available_bytes for limit in limits),
        quota_cpus=quota.cpus if quota and quota.cpus < len(ids) else None,
        caches=_read_caches(system, ids),
        vector_flags=tuple(flag for flag in _VECTOR_FLAGS if flag in flags),
        gpus=gpus,
        can_pin=mask is not None,
        limitations=tuple(limitations),
    )


def _field(cpuinfo: str, name: str) -> str | None:
    match = re.search(rf"^(?:{name})\s*: (.*)$", cpuinfo, re.MULTILINE)
    return match and match[1]


def _physical_memory(root: Path) -> cgroups.MemoryLimit:
    if "MemAvailable" in (meminfo := read_table(root / "proc/meminfo")):
        return cgroups.MemoryLimit(meminfo["MemTotal"], meminfo["MemAvailable"])
    memory = psutil.virtual_memory()
    return cgroups.MemoryLimit(memory.total, memory.available)


def _read_cpus(system: Path, ids: list[int]) -> tuple[Cpu, ...] | None:
    nodes = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in system.glob("node/node[0-9]*")
        for cpu in read_cpu_list(folder / "cpulist")
    }
    cpus = []
    for cpu in ids:
        topology = system / f"cpu/cpu{cpu}/topology"
        # `core_id` repeats across sockets and dies; the sibling list is unambiguous.
        if not (siblings := read_cpu_list(topology / "thread_siblings_list")):
            return None
        socket = read_int(topology / "physical_package_id") or 0
        cpus.append(Cpu(cpu, min(siblings), max(socket, 0), nodes.get(cpu, 0)))
    return tuple(cpus)


def _read_caches(system: Path, ids: list[int]) -> tuple[Cache, ...]:
    levels: dict[int, dict[str, int]] = defaultdict(dict)
    for cpu in ids:
        for folder in system.glob(f"cpu/cpu{cpu}/cache/index*"):
            level, kib = read_int(folder / "level"), read_text(folder / "size").removesuffix("K")
            if level and kib.isdigit() and read_text(folder / "type") != "Instruction":
                levels[level][read_text(folder / "shared_cpu_list")] = int(kib) * 1024
    return tuple(
        Cache(level, max(sizes.values()), len(sizes)) for level, sizes in sorted(levels.items())
    )
