"""Reads the CPUs, caches and memory that this process may use from /proc and /sys."""

import platform
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import psutil

from throughput.records.machine import Cache, Cpu, GpuSet, Machine
from throughput.system.base import NO_COUNTERS, NO_TOPOLOGY
from throughput.system.linux import cgroups
from throughput.system.linux.files import read_cpu_list, read_int, read_table, read_text

_VECTOR_FLAGS = ("sse4_2", "avx", "avx2", "avx512f", "asimd", "sve")


def read_machine(root: Path, mask: Collection[int], gpus: GpuSet) -> Machine:
    """Describe the machine whose /proc and /sys are under `root`. A sandbox may hide either."""
    ids = sorted(mask)
    system = root / "sys/devices/system"
    cpus = _read_cpus(system, ids)
    cpuinfo = read_text(root / "proc/cpuinfo")
    flags = (_field(cpuinfo, "flags|Features") or "").split()
    quota = cgroups.cpu_quota(root)
    limits = [_physical_memory(root), *cgroups.memory_limits(root)]

    limitations = []
    if not cpus:
        limitations.append(NO_TOPOLOGY)
    if not cpuinfo:
        limitations.append(NO_COUNTERS)
    return Machine(
        model=_field(cpuinfo, "model name") or platform.processor() or platform.machine(),
        cpus=cpus or tuple(Cpu(cpu, core=cpu) for cpu in ids),
        memory_bytes=min(limit.limit_bytes for limit in limits),
        available_bytes=min(limit.available_bytes for limit in limits),
        quota_cpus=quota.cpus if quota and quota.cpus < len(ids) else None,
        caches=_read_caches(system, ids),
        vector_flags=tuple(flag for flag in _VECTOR_FLAGS if flag in flags),
        gpus=gpus,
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
