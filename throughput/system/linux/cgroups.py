"""CPU quotas and memory limits of cgroups v1 and v2, including those set on an ancestor."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from throughput.system.linux.files import ROOT, read_int, read_table, read_text


class Quota(NamedTuple):
    cpus: float
    folder: Path


class MemoryLimit(NamedTuple):
    limit_bytes: int
    available_bytes: int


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
        limit = read_int(folder / "memory.max") or read_int(folder / "memory.limit_in_bytes")
        if limit:
            used = read_int(folder / "memory.current") or read_int(folder / "memory.usage_in_bytes")
            stat = read_table(folder / "memory.stat")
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
