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
    """Return the stripped content, or "" if there is none to be had."""
    try:
        with open(path, errors="replace") as file:  # noqa: PTH123 (a Path costs as much as the read)
            return file.read().strip()
    except OSError:
        return ""


def read_int(path: Path) -> int | None:
    text = read_text(path)
    return int(text) if text.lstrip("-").isdigit() else None


def read_table(path: Path | str) -> dict[str, int]:
    """Read lines of a name and a number, as in `cpu.stat` or `meminfo`. Sizes become bytes."""
    rows = (line.split() for line in read_text(path).splitlines())
    return {
        row[0].rstrip(":"): int(row[1]) * (1024 if row[-1] == "kB" else 1)
        for row in rows
        if len(row) > 1 and row[1].isdigit()
    }


def read_cpu_list(path: Path) -> list[int]:
    """Read a list such as "0-3,8"."""
    spans = (part.split("-") for part in read_text(path).split(",") if part)
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]


class Quota(NamedTuple):
    cpus: float
    folder: Path


class MemoryLimit(NamedTuple):
    limit_bytes: int
    available_bytes: int


def read_machine(root: Path, mask: Collection[int], gpus: GpuSet) -> Machine:
    """Describe the machine whose /proc and /sys are under `root`. A sandbox may hide either."""
    ids = sorted(mask)
    system = root / "sys/devices/system"
    cpus = _read_cpus(system, ids)
    cpuinfo = read_text(root / "proc/cpuinfo")
    flags = (_field(cpuinfo, "flags|Features") or "").split()
    quota = cpu_quota(root)
    limits = [_physical_memory(root), *memory_limits(root)]

    limitations = []
    if not cpus:
        limitations.append(NO_TOPOLOGY)
    if not cpuinfo:
        limitations.append(NO_COUNTERS)
    machine = Machine(
        model=_field(cpuinfo, "model name") or platform.processor() or platform.machine(),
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


def _field(cpuinfo: str, name: str) -> str | None:
    match = re.search(rf"^(?:{name})\s*: (.*)$", cpuinfo, re.MULTILINE)
    return match and match[1]


def _physical_memory(root: Path) -> MemoryLimit:
    if "MemAvailable" in (meminfo := read_table(root / "proc/meminfo")):
        return MemoryLimit(meminfo["MemTotal"], meminfo["MemAvailable"])
    memory = psutil.virtual_memory()
    return MemoryLimit(memory.total, memory.available)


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


def _read_slow_cpus(root: Path, ids: list[int]) -> tuple[int, ...]:
    """Intel lists its efficient cores. Arm gives each core's capacity, and AMD its top speed."""
    if efficient := set(read_cpu_list(root / "sys/devices/cpu_atom/cpus")):
        return () if efficient.issuperset(ids) else tuple(sorted(efficient.intersection(ids)))
    for name in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        speeds = [read_int(root / f"sys/devices/system/cpu/cpu{cpu}/{name}") or 0 for cpu in ids]
        if 0 < min(speeds) < (limit := _SLOW_SHARE * max(speeds)):
            return tuple(cpu for cpu, speed in zip(ids, speeds, strict=True) if speed < limit)
    return ()


def _read_caches(system: Path, ids: list[int]) -> dict[int, dict[tuple[int, ...], int]]:
    levels: dict[int, dict[tuple[int, ...], int]] = defaultdict(dict)
    for cpu in ids:
        for folder in system.glob(f"cpu/cpu{cpu}/cache/index*"):
            level, kib = read_int(folder / "level"), read_text(folder / "size").removesuffix("K")
            if level and kib.isdigit() and read_text(folder / "type") != "Instruction":
                levels[level][tuple(read_cpu_list(folder / "shared_cpu_list"))] = int(kib) * 1024
    return levels


def cpu_quota(root: Path = ROOT) -> Quota | None:
    """Return the tightest quota over this process, and the cgroup that sets it."""
    quotas = []
    for folder in _ancestry("cpu", root):
        allowed, period = read_text(folder / "cpu.max").split() or (
            read_text(folder / "cpu.cfs_quota_us"),
            read_text(folder / "cpu.cfs_period_us"),
        )
        if allowed.isdigit():  # No quota reads "max" in v2 and -1 in v1.
            quotas.append(Quota(int(allowed) / int(period), folder))
    return min(quotas, default=None)


def throttled_seconds(quota: Quota) -> float | None:
    """Return how long the cgroup has been held back so far, summed over its CPUs."""
    counters = read_table(quota.folder / "cpu.stat")
    if "throttled_usec" in counters:
        return counters["throttled_usec"] / 1e6
    return counters["throttled_time"] / 1e9 if "throttled_time" in counters else None


def memory_limits(root: Path = ROOT) -> Iterator[MemoryLimit]:
    """Yield each memory limit over this process. Page cache counts as available."""
    for folder in _ancestry("memory", root):
        stat = read_table(folder / "memory.stat")
        # Past `memory.high` a process is all but stopped. In v1, an ancestor's limit is also in
        # the statistics, which is the only place to see it from inside a container.
        limits = [read_int(folder / name) for name in _MEMORY_LIMITS]
        limit = min(filter(None, [*limits, stat.get("hierarchical_memory_limit")]), default=None)
        if limit:
            used = read_int(folder / "memory.current") or read_int(folder / "memory.usage_in_bytes")
            cache = sum(
                stat.get(f"total_{name}", stat.get(name, 0))
                for name in ("active_file", "inactive_file")
            )
            yield MemoryLimit(limit, max(0, limit - (used or 0) + cache))


def _ancestry(controller: str, root: Path) -> Iterator[Path]:
    """Yield this process's cgroup folder and those above it, in every hierarchy that may apply."""
    memberships = {}
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            memberships["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)

    for line in read_text(root / "proc/self/mountinfo").splitlines():
        fields = line.split()
        kind, options = fields[fields.index("-") + 1], fields[-1].split(",")
        if kind not in memberships or (kind == "cgroup" and controller not in options):
            continue
        # A container mounts its own cgroup as the top, but may be told the host's name for it.
        own, top = memberships[kind], fields[3]
        inside = own.relative_to(top) if own.is_relative_to(top) else PurePosixPath()
        for level in (inside, *inside.parents):
            yield root / fields[4].lstrip("/") / level
