"""Reads the CPUs, caches and memory that this process may use, from /proc and /sys.

Any of those files may be absent or unreadable. The limits of cgroups v1 and v2 count, including
those that are set on an ancestor.
"""

import platform
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from throughput.records.machine import Cpu, GpuSet, Machine, with_caches
from throughput.system.base import NO_COUNTERS, NO_TOPOLOGY

ROOT = Path("/")

_VECTOR_FLAGS = ("sse4_2", "avx", "avx2", "avx512f", "asimd", "sve")
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
# A chip's favoured cores are up to a tenth quicker than their neighbours, and are not another kind.
_SLOW_SHARE = 0.85


def read_text(path: Path | str) -> str:
    """Return a file's stripped content, or "" if it can't be read."""
    try:
        with open(path, errors="replace") as file:  # noqa: PTH123 (a Path costs as much as the read)
            return file.read().strip()
    except OSError:
        return ""


def read_int(path: Path) -> int | None:
    """Return the integer that a file holds, or None if it holds none or can't be read."""
    text = read_text(path)
    return int(text) if text.lstrip("-").isdigit() else None


def read_table(path: Path | str) -> dict[str, int]:
    """Read lines of a name and a number, as in `cpu.stat` or `meminfo`. Sizes become bytes."""
    table = {}
    for line in read_text(path).splitlines():
        fields = line.split()
        if len(fields) > 1 and fields[1].isdigit():
            unit = 1024 if fields[-1] == "kB" else 1
            table[fields[0].rstrip(":")] = int(fields[1]) * unit
    return table


def read_cpu_list(path: Path) -> list[int]:
    """Return the CPUs in a file that lists them as in "0-3,8"."""
    cpus: list[int] = []
    for span in read_text(path).split(","):
        if span:
            ends = span.split("-")
            cpus.extend(range(int(ends[0]), int(ends[-1]) + 1))
    return cpus


class Quota(NamedTuple):
    """A limit on CPU time, as a number of CPUs, and the folder of the cgroup that sets it."""

    cpus: float
    folder: Path


class MemoryLimit(NamedTuple):
    """A limit on memory, and how much of it is still available."""

    limit_bytes: int
    available_bytes: int


def read_machine(root: Path, mask: Collection[int], gpus: GpuSet) -> Machine:
    """Describe the machine whose /proc and /sys are under `root`. A sandbox may hide either.

    `mask` has the ids of the CPUs that this process may use, and only those are described.
    """
    ids = sorted(mask)
    system = root / "sys/devices/system"
    cpus = _read_cpus(system, ids)
    cpuinfo = read_text(root / "proc/cpuinfo")
    flags = (_cpuinfo_field(cpuinfo, "flags|Features") or "").split()
    quota = cpu_quota(root)
    limits = [_physical_memory(root), *memory_limits(root)]

    limitations = []
    if not cpus:
        limitations.append(NO_TOPOLOGY)
    if not cpuinfo:
        limitations.append(NO_COUNTERS)
    machine = Machine(
        model=_cpuinfo_field(cpuinfo, "model name") or platform.processor() or platform.machine(),
        cpus=cpus or tuple(Cpu(cpu, core=cpu) for cpu in ids),
        memory_bytes=min(limit.limit_bytes for limit in limits),
        available_bytes=min(limit.available_bytes for limit in limits),
        quota_cpus=quota.cpus if quota and quota.cpus < len(ids) else None,
        slow_cpus=_read_slow_cpus(root, ids),
        vector_flags=tuple(flag for flag in _VECTOR_FLAGS if flag in flags),
        gpus=gpus,
        limitations=tuple(limitations),
    )
    return with_caches(machine, _read_caches(system, ids))


def _cpuinfo_field(cpuinfo: str, name_pattern: str) -> str | None:
    """Return the value of the first field of /proc/cpuinfo whose name matches, if any."""
    match = re.search(rf"^(?:{name_pattern})\s*: (.*)$", cpuinfo, re.MULTILINE)
    return match[1] if match else None


def _physical_memory(root: Path) -> MemoryLimit:
    """Return the machine's total and available memory, whatever its cgroups allow."""
    meminfo = read_table(root / "proc/meminfo")
    if "MemAvailable" in meminfo:
        return MemoryLimit(meminfo["MemTotal"], meminfo["MemAvailable"])
    memory = psutil.virtual_memory()
    return MemoryLimit(memory.total, memory.available)


def _read_cpus(system: Path, ids: list[int]) -> tuple[Cpu, ...] | None:
    """Return the core, socket and NUMA node of each of these CPUs, or None if they are hidden.

    `system` is the folder /sys/devices/system.
    """
    node_of = {}
    for folder in system.glob("node/node[0-9]*"):
        for cpu in read_cpu_list(folder / "cpulist"):
            node_of[cpu] = int(folder.name.removeprefix("node"))

    cpus = []
    for cpu in ids:
        topology = system / f"cpu/cpu{cpu}/topology"
        # A core goes by its first CPU, since `core_id` repeats across sockets and dies.
        siblings = read_cpu_list(topology / "thread_siblings_list")
        if not siblings:
            return None
        socket = max(read_int(topology / "physical_package_id") or 0, 0)  # -1 is unknown.
        cpus.append(Cpu(cpu, min(siblings), socket, node_of.get(cpu, 0)))
    return tuple(cpus)


def _read_slow_cpus(root: Path, ids: list[int]) -> tuple[int, ...]:
    """Return those of these CPUs that are of a slower kind than the others, on a hybrid chip.

    Intel lists its efficient cores. Arm gives each core's capacity, and AMD its top speed.
    """
    efficient = set(read_cpu_list(root / "sys/devices/cpu_atom/cpus"))
    if efficient:
        return () if efficient.issuperset(ids) else tuple(sorted(efficient.intersection(ids)))

    for name in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        speeds = [read_int(root / f"sys/devices/system/cpu/cpu{cpu}/{name}") or 0 for cpu in ids]
        slow_below = _SLOW_SHARE * max(speeds)
        if 0 < min(speeds) < slow_below:
            return tuple(cpu for cpu, speed in zip(ids, speeds, strict=True) if speed < slow_below)
    return ()


def _read_caches(system: Path, ids: list[int]) -> dict[int, dict[tuple[int, ...], int]]:
    """Return the bytes of each data cache of these CPUs, by level and by the CPUs that share it."""
    levels: dict[int, dict[tuple[int, ...], int]] = defaultdict(dict)
    for cpu in ids:
        for folder in system.glob(f"cpu/cpu{cpu}/cache/index*"):
            level = read_int(folder / "level")
            kibibytes = read_text(folder / "size").removesuffix("K")
            if level and kibibytes.isdigit() and read_text(folder / "type") != "Instruction":
                sharing_cpus = tuple(read_cpu_list(folder / "shared_cpu_list"))
                levels[level][sharing_cpus] = int(kibibytes) * 1024
    return levels


def cpu_quota(root: Path = ROOT) -> Quota | None:
    """Return the tightest limit that a cgroup puts on this process's CPU time, or None.

    `root` is the folder that holds /proc and /sys. Tests give a recorded one.
    """
    quotas = []
    for folder in _cgroup_folders("cpu", root):
        v2_quota = read_text(folder / "cpu.max")
        if v2_quota:
            allowed, period = v2_quota.split()
        else:
            allowed = read_text(folder / "cpu.cfs_quota_us")
            period = read_text(folder / "cpu.cfs_period_us")
        if allowed.isdigit():  # No quota reads "max" in v2 and -1 in v1.
            quotas.append(Quota(int(allowed) / int(period), folder))
    return min(quotas, default=None)


def throttled_seconds(quota: Quota) -> float | None:
    """Return how long the cgroup has been held back so far, summed over its CPUs."""
    counters = read_table(quota.folder / "cpu.stat")
    if "throttled_usec" in counters:  # cgroups v2.
        return counters["throttled_usec"] / 1e6
    if "throttled_time" in counters:  # cgroups v1, in nanoseconds.
        return counters["throttled_time"] / 1e9
    return None


def memory_limits(root: Path = ROOT) -> Iterator[MemoryLimit]:
    """Yield the memory limit of each cgroup over this process. Page cache counts as available."""
    for folder in _cgroup_folders("memory", root):
        stat = read_table(folder / "memory.stat")
        # Past `memory.high` a process is all but stopped. In v1, an ancestor's limit is also in
        # the statistics, which is the only place to see it from inside a container.
        readings = [read_int(folder / name) for name in _MEMORY_LIMITS]
        readings.append(stat.get("hierarchical_memory_limit"))
        limits = [reading for reading in readings if reading]
        if not limits:
            continue

        limit = min(limits)
        used = read_int(folder / "memory.current") or read_int(folder / "memory.usage_in_bytes")
        page_cache = sum(
            stat.get(f"total_{name}", stat.get(name, 0))
            for name in ("active_file", "inactive_file")
        )
        yield MemoryLimit(limit, max(0, limit - (used or 0) + page_cache))


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """Yield this process's cgroup folder and those above it, in every hierarchy that may apply.

    `controller` is "cpu" or "memory". In cgroups v1 each has a hierarchy of its own.
    """
    # By the type of its file system, which is "cgroup" for v1 and "cgroup2" for v2.
    own_cgroups = {}
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            own_cgroups["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            own_cgroups["cgroup"] = PurePosixPath(path)

    for line in read_text(root / "proc/self/mountinfo").splitlines():
        fields = line.split()
        file_system = fields[fields.index("-") + 1]
        if file_system not in own_cgroups:
            continue
        mount_options = fields[-1].split(",")
        if file_system == "cgroup" and controller not in mount_options:
            continue

        # A container mounts its own cgroup as the top, but may be told the host's name for it.
        cgroup = own_cgroups[file_system]
        top = fields[3]
        below_top = cgroup.relative_to(top) if cgroup.is_relative_to(top) else PurePosixPath()
        mount_point = root / fields[4].lstrip("/")
        for level in (below_top, *below_top.parents):
            yield mount_point / level
